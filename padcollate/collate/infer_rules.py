"""Infer rules, with explicit shapes and dtypes, that accept a batch's values."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from padcollate.collate.chosen_padding import IGNORED, label_options
from padcollate.collate.field_tree import is_text_array
from padcollate.collate.routing import Route, step
from padcollate.collate.rules.base import ArrayRule, Rule, with_options
from padcollate.collate.rules.dense import Pad, Stack
from padcollate.collate.rules.each import Each
from padcollate.collate.rules.function import Keep
from padcollate.collate.rules.maybe import Maybe
from padcollate.collate.rules.nesting import NestingRule, takes_whole
from padcollate.collate.ruleset import RuleSet, is_optional
from padcollate.errors import CollateError
from padcollate.fields.arrays import KEEP_EXACT, NO_OPTIONS, ArrayOptions, Arrays, free_dims
from padcollate.fields.column import Column, Context
from padcollate.fields.field import validate_arrays
from padcollate.structure.kinds import CONTAINERS, Kind, is_array_like, kind_of
from padcollate.structure.walk import FieldPath, exact_names, loose_columns

# The keys on the way to a value, with None for each step into an `Each` or a `Maybe`.
Trail = tuple[Hashable, ...]

# Deeper or wider than this, the code for a rule would not be worth reading.
_DEEPEST = 7
_MOST_FIELDS = 40


def as_arrays(values: Sequence[Any], rule: Any = None) -> Arrays | None:
    """The values as `rule` would read them, or None if it would refuse them.

    Where it would round Python's numbers, they have the dtype that keeps them.
    """
    context = Context(values)
    options = rule if isinstance(rule, ArrayOptions) else NO_OPTIONS
    try:
        return validate_arrays(Column((), values, context), options)
    except CollateError as error:
        fault = context.faults.pop(error, None)
    exact = fault and fault.fixes.get(KEEP_EXACT)
    if exact and options.dtype is None:
        return as_arrays(values, with_options(options, exact))
    return None


def with_explicit_shapes(rule: Rule, values: Sequence[Any], root: bool, trail: Trail = ()) -> Rule:
    """`rule`, with the shape and dtype of these values wherever it has none."""
    if isinstance(rule, NestingRule):
        return _with_inner_shapes(rule, values, root or not is_optional(rule), trail)
    if not isinstance(rule, ArrayRule) or (arrays := as_arrays(values, rule)) is None:
        return rule
    shape = rule.shape
    if shape is None:
        free = _free_axes(rule, arrays)
        shape = tuple(None if axis in free else size for axis, size in enumerate(arrays.shape(0)))
    return with_options(rule, {"dtype": arrays.dtype, "shape": shape}) or rule


def _with_inner_shapes(rule: NestingRule, values: Sequence[Any], root: bool, trail: Trail) -> Rule:
    contents = rule._contents(values)
    if not contents:
        return rule
    routes, default = rule._rules
    if not routes and default is not None and takes_whole(default, contents, root):
        routes = (Route((), (), default),)
    return _nested(rule, contents, RuleSet(routes, default), root, trail)


def _free_axes(rule: ArrayRule, arrays: Arrays) -> set[int]:
    """The axes that vary or are empty, and those that the rule pads or joins."""
    free = set(arrays.varying()) | {axis for axis, size in enumerate(arrays.shape(0)) if not size}
    leaves_dim_open = getattr(rule, "dim", 0) is None
    if isinstance(rule, Stack) or not arrays.rank or (leaves_dim_open and free):
        return free
    return free | {dim % arrays.rank for dim in free_dims(rule) if isinstance(dim, int)}


def as_maybe(values: Sequence[Any], rules: RuleSet, root: bool, trail: Trail = ()) -> Rule:
    """`rules` are those that lead into the field, and the default."""
    present = [value for value in values if value is not None]
    if not present:
        named = rules.own_rule()
        return Maybe(Keep() if named is None else named)
    maybe = _nested(Maybe(), present, rules, root, trail)
    inner = maybe.rule
    if isinstance(inner, Stack) and label_options(trail, inner.dtype) == {"value": IGNORED}:
        return Maybe(inner, fill=IGNORED)
    return maybe


def as_each(values: Sequence[Any], rules: RuleSet, trail: Trail = ()) -> Rule | None:
    """None unless the values are lists of something other than numbers."""
    if not all(isinstance(value, list | tuple) for value in values):
        return None
    items = Each()._contents(values)
    if all(kind_of(item) is Kind.NUMERIC and not hasattr(item, "__len__") for item in items):
        return None
    named = rules.own_rule()
    default = named if isinstance(named, ArrayRule) else rules.default
    return _nested(Each(), items, RuleSet((), default), True, trail)


def _nested(
    owner: NestingRule, contents: list[Any], rules: RuleSet, root: bool, trail: Trail
) -> NestingRule:
    fields = dict(_fields((), contents, rules, root, (*trail, None)))
    if not fields or (() in fields and takes_whole(fields[()], contents, root)):
        return owner._with_rules(RuleSet((), fields.get((), Keep())))
    return owner._with_rules(RuleSet.of(dict(zip(exact_names(fields), fields.values()))))


def _fields(
    path: FieldPath, values: Sequence[Any], rules: RuleSet, root: bool, trail: Trail
) -> Iterator[tuple[FieldPath, Rule]]:
    named = rules.own_rule()
    has_none = any(value is None for value in values)
    if len(trail) > _DEEPEST:
        yield path, Keep()
    elif named is not None and not (has_none and _refuses_none(named)):
        yield path, with_explicit_shapes(named, values, root, trail)
    elif has_none:
        yield path, as_maybe(values, rules, root, trail)
    elif (columns := _columns(values, root)) is None:
        yield path, _guess(values, rules, root, trail)
    else:
        yield from _inner_fields(path, columns, isinstance(values[0], list | tuple), rules, trail)


def _inner_fields(
    path: FieldPath, columns: dict[Any, list[Any]], indexed: bool, rules: RuleSet, trail: Trail
) -> Iterator[tuple[FieldPath, Rule]]:
    steps = [step(route, columns, indexed) for route in rules.routes]
    for key, column in columns.items():
        inner = rules._replace(routes=tuple(s[1] for s in steps if s and s[0] == key))
        yield from _fields((*path, key), column, inner, False, (*trail, key))
    for route, found in zip(rules.routes, steps):
        if found is None:  # a Maybe for a key that none of these has
            yield (*path, *route.literal_path()), route.rule


def _refuses_none(rule: Rule) -> bool:
    if isinstance(rule, ArrayRule):
        return rule.none != "empty"
    return isinstance(rule, NestingRule) and not is_optional(rule)


def _columns(values: Sequence[Any], root: bool) -> dict[Hashable, list[Any]] | None:
    kinds = {kind_of(value, root=root) for value in values}
    if len(set(map(type, values))) > 1 or not kinds <= set(CONTAINERS):
        return None
    if Kind.SEQUENCE in kinds and len(set(map(len, values))) > 1:
        return None
    columns = loose_columns(values)
    if 0 < len(columns) <= _MOST_FIELDS:
        return columns
    return None


def _guess(values: Sequence[Any], rules: RuleSet, root: bool, trail: Trail) -> Rule:
    kinds = set(map(kind_of, values))
    if kinds & {Kind.TEXT, Kind.TEXT_LIST} or any(map(is_text_array, values)):
        return Keep()
    default = None if isinstance(rules.default, Keep | NestingRule) else rules.default
    if (arrays := as_arrays(values, default)) is not None:
        return with_explicit_shapes(_rule_for(arrays, default, trail), values, root, trail)
    if each := as_each(values, rules, trail):
        return each
    if kinds == {Kind.NUMERIC} or all(map(is_array_like, values)):
        return default or Stack()
    return Keep()


def _rule_for(arrays: Arrays, default: Rule | None, trail: Trail) -> Rule:
    if not arrays.rank:
        return Stack()
    varies = arrays.varying() or not all(map(all, arrays.sizes))
    if default is None:
        default = Pad() if varies or arrays.rank == 1 else Stack()
    elif varies and isinstance(default, Stack):
        default = Pad()
    if isinstance(default, Pad) and default.value == 0:
        return dataclasses.replace(default, **label_options(trail, arrays.dtype))
    return default
