"""Walk all samples together, and choose a rule for each field."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from padcollate.collate import containers, names
from padcollate.collate.names import Route
from padcollate.errors import CollateError, StructureMismatchError
from padcollate.fields.field import KEEP, Field, path_label
from padcollate.rules import ArrayRule, Keep, Pad, Rule, Sparse, Stack
from padcollate.rules.sparse import StackSparse, is_sparse
from padcollate.structure.kinds import (
    CONTAINERS,
    MAX_DEPTH,
    Kind,
    has_axes,
    is_scipy_sparse,
    kind_of,
    kind_of_type,
    type_name,
)

_SCALARS = {int, float, bool}
_KEEP, _PAD, _STACK = Keep(), Pad(), Stack()


class Leaf(NamedTuple):
    field: Field
    rule: Rule


class Branch(NamedTuple):
    field: Field
    kind: Kind
    keys: Sequence[Hashable]
    children: list["Leaf | Branch"]


def walk(
    field: Field, routes: Sequence[Route], default: Rule | None, above: tuple[Field, ...] = ()
) -> Leaf | Branch:
    """The tree of fields under `field`. A `default` of None pads one-axis arrays."""
    field._scope.fields[field.path] = field._values
    if routes and any(route.rest == () for route in routes):
        if len(routes) > 1:
            raise CollateError(
                f"The rules for {routes[0].name!r} and {routes[1].name!r} both apply to "
                f"{path_label(field.path)}. A named field is handed whole to its rule, so keep one."
            )
        return Leaf(field, _for_layout(routes[0].rule, field))
    kind = _common_kind(field, indexed=bool(routes))
    if kind not in CONTAINERS:
        if routes:
            raise names.unmatched(routes[0].name, (above[0] if above else field)._values[0])
        return Leaf(field, _choose(field, kind, default))
    if len(above) >= MAX_DEPTH:
        raise _too_deep((*above, field))

    keys, columns = containers.columns(field, kind)
    onward: dict[Hashable, list[Route]] = {}
    above = (*above, field)
    for route in routes:
        found = names.step(route, keys, kind)
        if found is None:
            raise names.unmatched(route.name, above[0]._values[0])
        onward.setdefault(found[0], []).append(found[1])
    children = [
        walk(Field((*field.path, key), column, field._scope), onward.get(key, ()), default, above)
        for key, column in zip(keys, columns)
    ]
    return Branch(field, kind, keys, children)


def _common_kind(field: Field, *, indexed: bool) -> Kind:
    """`indexed` says that a rule names something inside the field."""
    values, types, root = field._values, field._types, not field.path
    if len(types) == 1:
        kind = kind_of_type(type(values[0]))
        if kind is not None:
            return kind
        if root and indexed:
            return Kind.SEQUENCE
        if root:
            # Lists that differ from this one fail when they are read, so one full scan is enough.
            kind = kind_of(max(values, key=bool), root=True)
            if kind in (Kind.NUMERIC, Kind.SEQUENCE):
                return kind
    kinds = [kind_of(value, root=root) for value in values]
    found = set(kinds)
    if Kind.NUMERIC in found or found <= {Kind.NONE, Kind.EMPTY_LIST}:
        # Whether None is allowed is for the rule to say.
        found -= {Kind.NONE, Kind.EMPTY_LIST}
        if not found:
            return Kind.NUMERIC if Kind.EMPTY_LIST in kinds else Kind.NONE
    elif found & {Kind.TEXT_LIST, Kind.OTHER}:
        found.discard(Kind.EMPTY_LIST)
    if len(found) == 1 and (len(types) == 1 or kinds[0] not in CONTAINERS):
        return found.pop()
    traits: list[Any] = [type(v) if kind in CONTAINERS else kind for v, kind in zip(values, kinds)]
    shown = [type_name(value) for value in values]
    reason = "the type differs between samples"
    raise field._mismatch(StructureMismatchError, reason, "type", traits, shown, KEEP)


def _choose(field: Field, kind: Kind, default: Rule | None) -> Rule:
    values = field._values
    if kind is Kind.NUMERIC:
        if field._types <= _SCALARS:
            return _STACK
        if isinstance(values[0], np.ndarray) and all(map(_is_text_array, values)):
            return _KEEP
        if not any(map(has_axes, values)):
            return _STACK
        if default is None:
            default = _PAD if _has_one_axis(values) else _STACK
        return _for_layout(default, field)
    if kind in (Kind.TEXT, Kind.TEXT_LIST):
        return _KEEP
    if isinstance(default, Keep):
        return default
    if kind is Kind.NONE and isinstance(default, ArrayRule) and default.none == "empty":
        return default
    fixes = KEEP
    if is_scipy_sparse(values[0]):
        if isinstance(default, Sparse):
            return default
        fixes = {"To batch sparse rows:": "Sparse()", **KEEP}
    named = max(values, key=lambda value: not isinstance(value, list) or bool(value))
    reason = f"there is no rule for values of type {type_name(named)}"
    raise field._fault(CollateError, reason, fixes=fixes)


def _is_text_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "US"


def _has_one_axis(values: Sequence[Any]) -> bool:
    for value in values:
        if isinstance(value, list | tuple):
            if value:
                return not isinstance(value[0], list | tuple)
        elif value is not None:
            return getattr(value, "ndim", 0) == 1 and not is_sparse(value)
    return True


def _for_layout(rule: Rule, field: Field) -> Rule:
    first = field._values[0]
    if type(rule) is Stack and isinstance(first, Tensor) and is_sparse(first):
        return StackSparse(dtype=rule.dtype)
    return rule


def _too_deep(chain: tuple[Field, ...]) -> CollateError:
    for position in range(len(chain[0]._values)):
        seen = set()
        for field in chain:
            if id(field._values[position]) in seen:
                lines = field._naming([position], lambda _: "contains itself")
                return field._fault(CollateError, "it refers back to its own parent", lines, KEEP)
            seen.add(id(field._values[position]))
    reason = f"containers are nested more than {MAX_DEPTH} deep"
    return chain[1]._fault(CollateError, reason, fixes=KEEP)
