"""Walk all samples together into a tree of columns, and build the batch from that tree."""

import pickle
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from padcollate._util.formatting import listed
from padcollate.collate import routing
from padcollate.collate.chosen_padding import check_side, for_labels
from padcollate.collate.routing import Route
from padcollate.collate.rules.base import Rule
from padcollate.collate.rules.dense import Pad, Stack, holds_labels
from padcollate.collate.rules.function import Keep
from padcollate.collate.rules.sparse import Sparse, stack_sparse
from padcollate.errors import CollateError, StructureMismatchError
from padcollate.fields.column import Column
from padcollate.fields.convert import has_none
from padcollate.fields.field import field_of
from padcollate.memory.allocate import in_worker
from padcollate.memory.transport import check_picklable
from padcollate.results.nested import as_fields
from padcollate.structure.containers import Container, Keys, container_of, is_tensordict
from padcollate.structure.gathered import GatheredFields
from padcollate.structure.kinds import (
    CONTAINERS,
    MAX_DEPTH,
    SPARSE_LAYOUTS,
    Batch,
    Kind,
    has_axes,
    is_array_like,
    is_sparse,
    kind_of,
    kind_of_type,
    type_name,
)
from padcollate.structure.walk import equal, loose_columns, path_label

# Puts a list with an entry for each container into the order and length of the batch.
Arrange = Callable[[list[Any]], list[Any]]

_PLAIN = (dict, tuple, list)
_SCALARS = {int, float, bool}
_KEEP = Keep()
_PAD = Pad()
_STACK = Stack()
_TO_KEEP = {"To get the values as a list": _KEEP}


def walk(column: Column, routes: Sequence[Route], default: Rule | None) -> Column:
    """Give `column` its rule, or its children and theirs. `routes` are the named rules in it."""
    path, context = column.path, column.context
    context.values[path] = column.values
    for route in routes:
        if route.rest == ():
            return leaf(column, _only_rule(column, routes))
    root = context.is_root(path)
    if not routes and default is not None and default._claims(column.examples, root):
        return leaf(column, default)
    # Unless the values are lists, one type settles the kind.
    kind = kind_of_type(type(column.examples[0])) if len(column.types) == 1 else None
    kind = kind or _common_kind(column, root, indexed=bool(routes))
    if kind in CONTAINERS:
        return _branch(column, kind, routes, default)
    if not routes:
        return leaf(column, _choose(column, kind, default))
    if kind is Kind.NONE:
        raise has_none(column)
    raise routing.unmatched(routes[0], context)


def _only_rule(column: Column, routes: Sequence[Route]) -> Rule:
    if len(routes) > 1:
        raise CollateError(
            f"The rules for {routes[0].name!r} and {routes[1].name!r} both apply to "
            f"{path_label(column.path)}. A named field is handed whole to its rule, so keep one."
        )
    return routes[0].rule


def leaf(column: Column, rule: Rule) -> Column:
    """Give `column` this rule."""
    column.context.rules[column.path] = rule
    return column


def _branch(column: Column, kind: Kind, routes: Sequence[Route], default: Rule | None) -> Column:
    path, context = column.path, column.context
    container = container_of(column.examples[0])
    if len(path) - len(context.base) >= MAX_DEPTH:
        raise too_deep(column)
    if routes and (optional := routing.optional_keys(column, container, routes)):
        keys, values = split_optional(column, container, optional)
    else:
        keys, values = split(column, container)
    onward = routing.onward(routes, dict.fromkeys(keys), kind, context) if routes else {}
    column.children = {}
    for key, part in zip(keys, values):
        child = Column((*path, key), part, context)
        column.children[key] = walk(child, onward.get(key, ()), default)
    if routes and default is None:
        for key, child in column.children.items():
            if key not in onward and isinstance(child.rule, Pad):
                check_side(child)
    return column


def split(column: Column, container: Container) -> tuple[Keys, list[Sequence[Any]]]:
    """The containers' keys, and under each key the values of all samples."""
    keys = container.keys(column.examples[0])
    if type(column.values) is GatheredFields:
        return keys, list(column.values.columns().values())
    columns = container.columns(column.values, keys)
    if columns is not None:
        return keys, columns
    if container.kind is not Kind.SEQUENCE:
        raise _different_keys(column, ())
    raise column.mismatch(
        StructureMismatchError,
        f"each item of a {type(column.values[0]).__name__} is a field, and their number differs",
        "length",
        [len(value) for value in column.values],
    )


def split_optional(
    column: Column, container: Container, optional: Sequence[Hashable]
) -> tuple[Keys, list[Sequence[Any]]]:
    """As `split`, with None where a sample lacks an optional key.

    Those keys come last, so that the batch's order of keys does not depend on its first sample.
    """
    values = column.values
    required = [key for key in container.keys(column.examples[0]) if key not in optional]
    expected = {*required, *optional}
    if any({*container.keys(value), *optional} != expected for value in column.examples):
        raise _different_keys(column, optional)
    columns = values.columns() if type(values) is GatheredFields else loose_columns(values)
    keys = [*required, *optional]
    return keys, [columns.get(key, [None] * len(values)) for key in keys]


def _common_kind(column: Column, root: bool, *, indexed: bool) -> Kind:
    """`indexed` says that a rule names something inside the field."""
    values = column.examples
    if root and len(column.types) == 1:
        # Any list that differs from this one fails when it is read, so scanning one is enough.
        kind = Kind.SEQUENCE if indexed else kind_of(max(values, key=bool), root=True)
        if kind in (Kind.NUMERIC, Kind.SEQUENCE):
            return kind
    kinds = [kind_of(value, root=root) for value in values]
    found = _telling_kinds(set(kinds))
    # By name, since a named tuple that is defined inside __getitem__ is a new class each time.
    traits = [_identity(v) if kind in CONTAINERS else kind for v, kind in zip(values, kinds)]
    if len(found) == 1 and (kinds[0] not in CONTAINERS or len(set(traits)) == 1):
        return found.pop()
    raise different_types(column, traits)


def _telling_kinds(kinds: set[Kind]) -> set[Kind]:
    """Without those that may stand for an empty value. The rule decides if None is allowed."""
    blanks = {Kind.NONE, Kind.EMPTY_LIST}
    if kinds <= blanks:
        return {Kind.NUMERIC if Kind.EMPTY_LIST in kinds else Kind.NONE}
    if Kind.NUMERIC in kinds:
        return kinds - blanks
    if kinds & {Kind.TEXT_LIST, Kind.OTHER}:
        return kinds - {Kind.EMPTY_LIST}
    return kinds


def _identity(value: Any) -> Hashable:
    cls = type(value)
    return cls.__module__, cls.__qualname__, getattr(cls, "_fields", None)


def _choose(column: Column, kind: Kind, default: Rule | None) -> Rule:
    """The rule for a field that no rule names."""
    values = column.examples
    if kind is not Kind.NUMERIC:
        if kind in (Kind.TEXT, Kind.TEXT_LIST):
            return _KEEP
        raise no_rule(column)
    if column.types <= _SCALARS:
        return _STACK
    if isinstance(values[0], np.ndarray) and all(map(is_text_array, values)):
        return _KEEP
    if not getattr(values[0], "ndim", 0) and not any(map(has_axes, values)):
        return _STACK
    if default is None:
        default = _automatic(values)
    if default._takes_one_field:
        _check_is_only_field(column, default)
    if holds_labels(column.path) and isinstance(default, Pad):
        return for_labels(column, default)
    return default


def _check_is_only_field(column: Column, default: Rule) -> None:
    context = column.context
    first = context.notes.setdefault((id(default), context.base), column.path)
    if first != column.path:
        name = type(default).__name__
        raise column.make_error(
            CollateError,
            f"{name} has no field's name, and has taken {path_label(first)} already",
            fixes={"If this field is something else": Pad(dim=-1), "If it is for both": default},
        )


def is_text_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "US"


def _automatic(values: Sequence[Any]) -> Rule:
    """Pad arrays that have one axis, and stack any others."""
    for value in values:
        if isinstance(value, list | tuple):
            if value:
                if isinstance(value[0], list | tuple):
                    return _STACK
                return _PAD
        elif value is not None:
            if getattr(value, "ndim", 0) == 1 and not is_sparse(value):
                return _PAD
            return _STACK
    return _PAD


def apply_rule(column: Column) -> Any:
    """The batched value of a column that has a rule."""
    rule = column.context.rules[column.path]
    try:
        if type(rule) is not Stack:
            return rule._run(column)
        first = column.examples[0]
        if isinstance(first, Tensor) and first.layout in SPARSE_LAYOUTS:
            return stack_sparse(field_of(column), rule)
        # This validates as it copies, which is quicker than validating first.
        return field_of(column, rule).stack()
    except CollateError:
        raise
    except Exception as error:
        raise _crashed(column, f"the rule {rule._code()}", error) from error


def build(
    column: Column, apply: Callable[[Column], Any] = apply_rule, arrange: Arrange = list
) -> Any:
    """The batch of a column that has been walked, in the samples' own containers."""
    if column.children is None:
        return apply(column)
    keys = list(column.children)
    parts = [build(child, apply, arrange) for child in column.children.values()]
    model, is_nested = column.examples[0], column.context.outer is not None
    # Inside `Each` and `Maybe`, whether a TensorDict can hold the parts varies by batch.
    if is_nested and is_tensordict(model):
        return dict(zip(keys, parts))
    container = container_of(model)
    try:
        batch = container.rebuild(model, keys, parts)
    except Exception as error:
        raise column.make_error(
            CollateError,
            f"a {type(model).__name__} could not be made to hold the batch ({error!r})",
            infer=True,
            advice="Return a plain dict or tuple from the dataset.",
        ) from error
    if type(model) not in _PLAIN:
        carry_attributes(column, container, batch, arrange)
    # There a list means one entry for each value, so fields go in a tuple.
    if is_nested and container.kind is Kind.SEQUENCE and not hasattr(batch, "_fields"):
        return as_fields(*batch)
    return batch


def carry_attributes(
    column: Column, container: Container, batch: Batch, arrange: Arrange = list
) -> None:
    """Give the batch the attributes of all samples, since `rebuild` copies only the first's."""
    found = [container.attributes(v) if type(v) is type(batch) else {} for v in column.values]
    for name in dict.fromkeys(chain.from_iterable(found)):
        values: list[Any] = [attributes.get(name) for attributes in found]
        if _is_derived(container, batch, name, values[0]):
            continue
        may_be_shared = not container.is_always_per_sample(name)
        if may_be_shared and all(equal(values[0], value) for value in values):
            container.set_attribute(batch, name, values[0])
        elif not _is_sendable(values):
            container.set_attribute(batch, name, None)
            column.warn(f"the attribute {name!r:.60} does not pickle, so a worker sends None")
        else:
            container.set_per_sample(batch, name, arrange(values))
            if may_be_shared:
                column.warn(
                    f"the attribute {name!r:.60} differs between samples, so this batch has a "
                    "list of them in its place. Make it a key, to get a list in every batch"
                )


def _is_derived(container: Container, batch: Batch, name: str, first: Any) -> bool:
    """Whether the container derived this attribute from its items, such as its inner storage."""
    own = container.attributes(batch).get(name, first)
    # A plain value that differs from the sample's is only the constructor's default.
    return own is not first and not isinstance(own, str | int | float | None)


def _is_sendable(values: list[Any]) -> bool:
    try:
        if in_worker():
            pickle.loads(pickle.dumps(values))
            check_picklable(values)
    except Exception:  # users' types fail to pickle in any way
        return False
    return True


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
    return column.make_error(CollateError, reason, fixes=_TO_KEEP)


def _different_keys(column: Column, optional: Collection[Hashable]) -> CollateError:
    ordered = [[k for k in container_of(v).keys(v) if k not in optional] for v in column.values]
    sets = list(map(frozenset, ordered))
    usual, count = Counter(sets).most_common(1)[0]
    usual_keys = ordered[sets.index(usual)]

    def difference(position: int) -> str:
        extra = listed(key for key in ordered[position] if key not in usual)
        missing = listed(key for key in usual_keys if key not in sets[position])
        parts = {"also has": extra, "lacks": missing}
        return " and ".join(f"{verb} {keys}" for verb, keys in parts.items() if keys)

    odd = [position for position, keys in enumerate(sets) if keys != usual]
    return column.make_error(
        StructureMismatchError,
        f"the keys differ between {column.context.noun}s",
        [
            f"{column.share(count)} keys {listed(usual_keys) or '(none)'}",
            *column.describe_samples(odd, difference),
        ],
        infer=True,
    )


def different_types(column: Column, traits: Sequence[Hashable]) -> CollateError:
    if type(None) in column.types:
        return has_none(column)
    shown = [type_name(value) for value in column.values]
    return column.mismatch(StructureMismatchError, "the type differs", "type", traits, shown)


def no_rule(column: Column) -> CollateError:
    values = column.values
    if type(None) in column.types:
        return has_none(column)
    fixes: dict[str, Rule] = {}
    if is_sparse(values[0]):
        fixes["To batch sparse rows"] = Sparse()
    if is_array_like(values[0]):
        fixes["To read them as arrays"] = _STACK
    named = max(values, key=lambda value: not isinstance(value, list) or bool(value))
    reason = f"there is no rule for values of type {type_name(named)}"
    return column.make_error(CollateError, reason, fixes=fixes, infer=True)


def too_deep(column: Column) -> CollateError:
    """An error about the outermost field on the way to this column."""
    path = column.path[: len(column.context.base) + 1]
    field = Column(path, column.context.values.get(path, column.values), column.context)
    reason = f"it contains itself, or its containers are nested more than {MAX_DEPTH} deep"
    return field.make_error(CollateError, reason, fixes=_TO_KEEP)
