"""Apply each field's rule, build the batch, and check that a worker can send it."""

from collections.abc import Callable
from typing import Any

from padcollate.collate.columns import rebuild
from padcollate.collate.field_tree import Branch, Leaf
from padcollate.errors import CollateError
from padcollate.fields.column import Column
from padcollate.fields.context import Context, Remedy
from padcollate.memory.allocate import in_worker
from padcollate.memory.transport import check_picklable, sendable
from padcollate.structure.kinds import Batch, type_name
from padcollate.structure.paths import FieldPath
from padcollate.structure.walk import leaves


def assemble(tree: Leaf | Branch) -> Any:
    if not in_worker():
        return build(tree, run)
    batch = build(
        tree, lambda leaf: call_with_context(leaf.column, "sending it", sendable, run(leaf))
    )
    check_sendable(batch, tree.column.context)
    return batch


def build(node: Leaf | Branch, run: Callable[[Leaf], Any]) -> Any:
    if isinstance(node, Leaf):
        return run(node)
    parts = [build(child, run) for child in node.children]
    return rebuild(node.column, node.container, node.keys, parts)


def run(leaf: Leaf) -> Any:
    try:
        return leaf.rule._run(leaf.column)
    except CollateError:
        raise
    except Exception as error:
        raise _crashed(leaf.column, f"the rule {leaf.rule._code()}", error) from error


def call_with_context(
    column: Column, name: str, function: Callable[..., Any], *arguments: Any
) -> Any:
    try:
        return function(*arguments)
    except CollateError:
        raise
    except Exception as error:
        raise _crashed(column, name, error) from error


def _crashed(column: Column, name: str, error: Exception) -> CollateError:
    """Wrap any exception, since a StopIteration would silently end the epoch."""
    reason = f"{name} raised {type(error).__name__}: {error}"
    return column.make_error(CollateError, reason, (), Remedy.KEEP)


def check_sendable(batch: Batch, context: Context) -> None:
    failure = _failure(batch)
    if failure is None:
        return
    # The fields that were walked into, as opposed to those that a rule was given.
    containers = {path[:-1] for path in context.walked.values if path}
    failures = ((*leaf, _failure(leaf[1])) for leaf in leaves(batch, lambda p, _: p in containers))
    whole: tuple[FieldPath, Any, Exception] = ((), None, failure)
    path, part, cause = next((found for found in failures if found[2] is not None), whole)
    column = Column(path, context.walked.values.get(path, ()), context)
    lines = []
    if isinstance(part, list | tuple) and len(part) == len(column.values):
        failing = [position for position, item in enumerate(part) if _failure(item) is not None]
        lines = column.describe_samples(failing, lambda i: f"has type {type_name(part[i])}")
    raise column.make_error(
        CollateError,
        f"a worker cannot send it to the training loop ({type(cause).__name__}: {cause})",
        lines,
        advice="A batch must pickle and fit in shared memory (/dev/shm). Return plain data from "
        "the dataset, define its classes at the top level of a module, or use num_workers=0.",
    ) from failure


def _failure(value: Any) -> Exception | None:
    try:
        check_picklable(value)
    except Exception as error:
        return error
    return None
