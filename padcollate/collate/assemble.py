"""Apply each field's rule and build the batch."""

from typing import Any

from padcollate.collate.containers import rebuild
from padcollate.collate.walk import Branch, Leaf
from padcollate.errors import CollateError
from padcollate.fields.field import KEEP
from padcollate.memory.allocate import in_worker
from padcollate.memory.transport import rehearse, sendable
from padcollate.structure.kinds import children_of, type_name


def assemble(tree: Leaf | Branch) -> Any:
    if not in_worker():
        return _build(tree, False)
    batch = _build(tree, True)
    failure = _failure(batch)
    if failure is not None:
        raise _unsendable(tree, batch, failure) from failure
    return batch


def _build(node: Leaf | Branch, outbound: bool) -> Any:
    if isinstance(node, Branch):
        parts = [_build(child, outbound) for child in node.children]
        return rebuild(node.field, node.kind, node.keys, parts)
    field, rule = node
    try:
        result = rule._run(field)
        return sendable(result) if outbound else result
    except CollateError:
        raise
    # StopIteration among them, which would end the epoch without a word.
    except Exception as error:
        reason = f"the rule {rule._code()} raised {type(error).__name__}: {error}"
        raise field._fault(CollateError, reason, fixes=KEEP) from error


def _failure(value: Any) -> Exception | None:
    try:
        rehearse(value)
    except Exception as error:
        return error
    return None


def _unsendable(node: Leaf | Branch, value: Any, failure: Exception) -> CollateError:
    """Blame the innermost part of the batch that cannot be sent."""
    field = node.field
    lines = []
    if isinstance(node, Branch):
        for child, (_, part) in zip(node.children, children_of(value, node.kind)):
            if (inner := _failure(part)) is not None:
                return _unsendable(child, part, inner)
    elif isinstance(value, list) and len(value) == len(field._values):
        guilty = [position for position, item in enumerate(value) if _failure(item) is not None]
        lines = field._naming(guilty, lambda i: f"has type {type_name(value[i])}")
    return field._fault(
        CollateError,
        f"a worker cannot send it to the training loop ({type(failure).__name__}: {failure})",
        lines,
        advice="A batch must pickle and fit in shared memory (/dev/shm). Return plain data from "
        "the dataset, define its classes at the top level of a module, or use num_workers=0.",
    )
