"""Walk all samples together, and choose a rule for each field."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from padcollate.collate import columns, routing
from padcollate.collate.nesting_rule import NestingRule
from padcollate.collate.routing import Route
from padcollate.collate.ruleset import is_optional
from padcollate.errors import CollateError, StructureMismatchError
from padcollate.fields.column import Column
from padcollate.fields.context import Context, Remedy
from padcollate.fields.convert import has_none
from padcollate.rules import ArrayRule, Keep, Pad, Rule, Sparse, Stack
from padcollate.rules.sparse import StackSparse
from padcollate.structure.containers import Container, Keys, container_of
from padcollate.structure.kinds import (
    CONTAINERS,
    MAX_DEPTH,
    SPARSE_LAYOUTS,
    Kind,
    has_axes,
    is_array_like,
    is_scipy_sparse,
    is_sparse,
    kind_of,
    kind_of_type,
    type_name,
)
from padcollate.structure.paths import path_label

_SCALARS = {int, float, bool}
# The most common types of default rule, which can skip a slow check against an abstract class.
_FIELD_BY_FIELD = {type(None), Stack, Pad}
_KEEP, _PAD, _STACK = Keep(), Pad(), Stack()


@dataclass(slots=True)
class Leaf:
    column: Column
    rule: Rule


@dataclass(slots=True)
class Branch:
    column: Column
    container: Container
    keys: Keys
    children: list["Leaf | Branch"]


def walk(column: Column, routes: Sequence[Route], default: Rule | None) -> Leaf | Branch:
    """The tree of fields under `column`. `routes` are the named rules that lead into it."""
    path, context = column.path, column.context
    context.walked.values[path] = column.values
    if routes:
        if (named := _named_rule(column, routes)) is not None:
            return leaf(column, named)
    elif type(default) not in _FIELD_BY_FIELD and _takes_whole(default, column):
        return leaf(column, default)  # type: ignore[arg-type]
    # Unless the values are lists, one type settles the kind.
    kind = kind_of_type(type(column.examples[0])) if len(column.types) == 1 else None
    kind = kind or _common_kind(column, context.is_root(path), indexed=bool(routes))
    if kind in CONTAINERS:
        return _branch(column, kind, routes, default)
    if routes:
        raise has_none(column) if kind is Kind.NONE else _unmatched(routes[0], context)
    return leaf(column, _choose(column, kind, default))


def _named_rule(column: Column, routes: Sequence[Route]) -> Rule | None:
    """The rule that names this very field, if there is one."""
    if not any(route.rest == () for route in routes):
        return None
    if len(routes) > 1:
        raise CollateError(
            f"The rules for {routes[0].name!r} and {routes[1].name!r} both apply to "
            f"{path_label(column.path)}. A named field is handed whole to its rule, so keep one."
        )
    return routes[0].rule


def _branch(column: Column, kind: Kind, routes: Sequence[Route], default: Rule | None) -> Branch:
    path, context = column.path, column.context
    container = container_of(column.examples[0])
    if len(path) - len(context.base) >= MAX_DEPTH:
        raise too_deep(column)
    optional = _optional_keys(column, container, routes) if routes else None
    if optional:
        keys, values = columns.split_optional(column, container, optional)
    else:
        keys, values = columns.split(column, container)
    onward = _onward(routes, dict.fromkeys(keys), kind, context) if routes else {}
    children = []
    for key, child in zip(keys, values):
        children.append(walk(Column((*path, key), child, context), onward.get(key, ()), default))
    return Branch(column, container, keys, children)


def leaf(column: Column, rule: Rule) -> Leaf:
    column.context.walked.rules[column.path] = rule
    first = column.examples[0]
    if type(rule) is Stack and isinstance(first, Tensor) and first.layout in SPARSE_LAYOUTS:
        return Leaf(column, StackSparse(rule.dtype, rule.shape))
    return Leaf(column, rule)


def leaves_of(node: Leaf | Branch) -> Iterator[Leaf]:
    if isinstance(node, Leaf):
        yield node
    else:
        for child in node.children:
            yield from leaves_of(child)


def _onward(
    routes: Sequence[Route], keys: Collection[Hashable], kind: Kind, context: Context
) -> dict[Hashable, list[Route]]:
    onward: dict[Hashable, list[Route]] = {}
    for route in routes:
        found = routing.step(route, keys, kind is Kind.SEQUENCE)
        if found is None:
            raise _unmatched(route, context)
        onward.setdefault(found[0], []).append(found[1])
    return onward


def _unmatched(route: Route, context: Context) -> CollateError:
    error = routing.unmatched(route.name, context.first_sample, context.noun)
    if is_optional(route.rule) and isinstance(route.rest, str) and "." in route.rest:
        return CollateError(
            f"{error} If {route.rest!r:.80} is one key that may be absent, name it by a tuple: "
            f"({route.rest!r:.80},). If its parent may be absent, give the parent the Maybe."
        )
    return error


def _optional_keys(column: Column, container: Container, routes: Sequence[Route]) -> list[Hashable]:
    """The keys of this container that a `Maybe` names, whether or not any sample has them."""
    maybes = [route for route in routes if is_optional(route.rule)]
    if not maybes or container.kind is Kind.SEQUENCE:
        return []
    known = {key: None for value in column.examples for key in container.keys(value)}
    optional: dict[Hashable, None] = {}
    for route in maybes:
        found = routing.step(route, known, False)
        if found is not None and found[1].rest == ():
            optional[found[0]] = None
        elif found is None and len(path := route.literal_path()) == 1:
            optional[path[0]] = None
            _warn_of_typo(column, path[0], known.keys() - {route.rest for route in routes})
    return list(optional)


def _warn_of_typo(column: Column, absent: Hashable, unnamed: Collection[Hashable]) -> None:
    def letters(key: Hashable) -> list[str]:
        return sorted(filter(str.isalpha, str(key).lower().rstrip("s"))) + [
            c for c in str(key) if c.isdigit()
        ]

    for key in unnamed:
        if isinstance(key, str) and letters(key) == letters(absent):
            column.warn(
                f"no sample of this batch has {absent!r:.60}, which Maybe allows, but some have "
                f"{key!r:.60}. Correct the name, or give {key!r:.60} a rule if it is another field"
            )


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


def _takes_whole(default: Rule | None, column: Column) -> bool:
    """Whether the default rule gets this field, whatever its kind."""
    if isinstance(default, NestingRule):
        return default._takes(column.examples, column.context.is_root(column.path))
    return isinstance(default, Keep) and all(map(_is_kept_whole, column.examples))


def _is_kept_whole(value: Any) -> bool:
    if type(value) is list:
        return not value
    kind = kind_of_type(type(value))
    return container_of(value).kept_whole if kind in CONTAINERS else kind is Kind.OTHER


def different_types(column: Column, traits: Sequence[Hashable]) -> CollateError:
    shown = [type_name(value) for value in column.values]
    remedies = (Remedy.MAYBE, Remedy.EACH, Remedy.KEEP)
    return column.mismatch(
        StructureMismatchError, "the type differs", "type", traits, shown, *remedies
    )


def _choose(column: Column, kind: Kind, default: Rule | None) -> Rule:
    values = column.examples
    if kind is Kind.NUMERIC:
        return _STACK if column.types <= _SCALARS else _choose_for_arrays(values, default)
    if kind in (Kind.TEXT, Kind.TEXT_LIST):
        return _KEEP
    if isinstance(default, Keep):
        return default
    if kind is Kind.NONE and isinstance(default, ArrayRule) and default.none == "empty":
        return default
    if is_scipy_sparse(values[0]) and isinstance(default, Sparse):
        return default
    raise no_rule(column)


def _choose_for_arrays(values: Sequence[Any], default: Rule | None) -> Rule:
    if isinstance(values[0], np.ndarray) and all(map(is_text_array, values)):
        return _KEEP
    if not any(map(has_axes, values)):
        return _STACK
    if default is not None:
        return default
    return _PAD if _has_one_axis(values) else _STACK


def no_rule(column: Column) -> CollateError:
    values = column.values
    fixes = {"To batch sparse rows": Sparse()} if is_sparse(values[0]) else {}
    if is_array_like(values[0]):
        fixes = {"To read them as arrays": _STACK}  # type: ignore[dict-item]
    named = max(values, key=lambda value: not isinstance(value, list) or bool(value))
    reason = f"there is no rule for values of type {type_name(named)}"
    remedies = (Remedy.MAYBE, Remedy.EACH, Remedy.KEEP)
    return column.make_error(CollateError, reason, (), *remedies, fixes=fixes)


def is_text_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "US"


def _has_one_axis(values: Sequence[Any]) -> bool:
    for value in values:
        if isinstance(value, list | tuple):
            if value:
                return not isinstance(value[0], list | tuple)
        elif value is not None:
            return getattr(value, "ndim", 0) == 1 and not is_sparse(value)
    return True


def too_deep(column: Column) -> CollateError:
    context, paths = column.context, (column.path[:end] for end in range(len(column.path) + 1))
    chain = [
        Column(path, context.walked.values[path], context)
        for path in paths
        if path in context.walked.values
    ]
    for position in range(len(column.values)):
        seen = set()
        for link in chain:
            if id(link.values[position]) in seen:
                lines = link.describe_samples([position], lambda _: "contains itself")
                reason = "it refers back to its own parent"
                return link.make_error(CollateError, reason, lines, Remedy.KEEP)
            seen.add(id(link.values[position]))
    reason = f"containers are nested more than {MAX_DEPTH} deep"
    return chain[min(1, len(chain) - 1)].make_error(CollateError, reason, (), Remedy.KEEP)
