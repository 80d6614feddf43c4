"""Infer rules, with explicit shapes and dtypes, that accept a batch's values."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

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
from padcollate.fields.arrays import Arrays, ArraySpec
from padcollate.fields.column import Column, Context
from padcollate.fields.field import validate_arrays
from padcollate.structure.kinds import CONTAINERS, Kind, is_array_like, kind_of
from padcollate.structure.walk import FieldPath, exact_names, loose_columns

# Deeper or wider than this, the code for a rule would not be worth reading.
_DEEPEST = 6
_MOST_FIELDS = 40


def as_arrays(values: Sequence[Any], rule: Rule | None = None) -> Arrays | None:
    """The values as `rule` would read them, or None if it would refuse them.

    Where it would warn of rounding, they have the dtype that the warning offers.
    """
    offered: list[dict[str, Any]] = []
    context = Context(values, warn=lambda text, fault: offered.extend(fault.fixes.values()))
    column = Column((), values, context)
    spec = ArraySpec.of(rule if isinstance(rule, ArrayRule) else None)
    try:
        arrays = validate_arrays(column, spec)
        if offered:
            return validate_arrays(column, spec._replace(**offered[-1]))
    except CollateError:
        return None
    return arrays


def with_explicit_shapes(rule: Rule, values: Sequence[Any], root: bool, depth: int = 0) -> Rule:
    """`rule`, with the shape and dtype of these values wherever it has none."""
    if isinstance(rule, NestingRule):
        return _with_explicit_inner_shapes(rule, values, root or not is_optional(rule), depth)
    if not isinstance(rule, ArrayRule) or (arrays := as_arrays(values, rule)) is None:
        return rule
    shape = rule.shape
    if shape is None:
        free = _free_axes(rule, arrays)
        shape = tuple(None if axis in free else size for axis, size in enumerate(arrays.shape(0)))
    return with_options(rule, {"dtype": arrays.dtype, "shape": shape}) or rule


def _with_explicit_inner_shapes(
    rule: NestingRule, values: Sequence[Any], root: bool, depth: int
) -> Rule:
    contents = rule._contents(values)
    if not contents:
        return rule
    routes, default = rule._rules
    if not routes and default is not None and takes_whole(default, contents, root):
        routes = (Route((), (), default),)
    return _nested(rule, contents, RuleSet(routes, default), root, depth)


def _free_axes(rule: ArrayRule, arrays: Arrays) -> set[int]:
    """The axes that vary or are empty, and those that the rule pads or joins."""
    free = set(arrays.varying()) | {axis for axis, size in enumerate(arrays.shape(0)) if not size}
    leaves_dim_open = getattr(rule, "dim", 0) is None
    if isinstance(rule, Stack) or not arrays.rank or (leaves_dim_open and free):
        return free
    return free | {dim % arrays.rank for dim in ArraySpec.of(rule).dims() if isinstance(dim, int)}


def as_maybe(values: Sequence[Any], rules: RuleSet, root: bool, depth: int = 0) -> Rule:
    """`rules` are those that lead into the field, and the default."""
    present = [value for value in values if value is not None]
    if not present:
        named = rules.own_rule()
        return Maybe(Keep() if named is None else named)
    return _nested(Maybe(), present, rules, root, depth)


def as_each(values: Sequence[Any], rules: RuleSet, depth: int = 0) -> Rule | None:
    """None unless the values are lists of something other than numbers."""
    if not all(isinstance(value, list | tuple) for value in values):
        return None
    items = Each()._contents(values)
    if all(kind_of(item) is Kind.NUMERIC and not hasattr(item, "__len__") for item in items):
        return None
    named = rules.own_rule()
    default = named if isinstance(named, ArrayRule) else rules.default
    return _nested(Each(), items, RuleSet((), default), True, depth)


def _nested(
    owner: NestingRule, contents: list[Any], rules: RuleSet, root: bool, depth: int
) -> Rule:
    fields = dict(_fields((), contents, rules, root, depth + 1))
    if not fields or (() in fields and takes_whole(fields[()], contents, root)):
        return owner._with_rules(RuleSet((), fields.get((), Keep())))
    return owner._with_rules(RuleSet.of(dict(zip(exact_names(fields), fields.values()))))


def _fields(
    path: FieldPath, values: Sequence[Any], rules: RuleSet, root: bool, depth: int
) -> Iterator[tuple[FieldPath, Rule]]:
    named = rules.own_rule()
    has_none = any(value is None for value in values)
    if depth > _DEEPEST:
        yield path, Keep()
    elif named is not None and not (has_none and _refuses_none(named)):
        yield path, with_explicit_shapes(named, values, root, depth)
    elif has_none:
        yield path, as_maybe(values, rules, root, depth)
    elif (columns := _columns(values, root)) is None:
        yield path, _guess(values, rules, root, depth)
    else:
        yield from _inner_fields(path, columns, isinstance(values[0], list | tuple), rules, depth)


def _inner_fields(
    path: FieldPath,
    columns: dict[Hashable, list[Any]],
    is_sequence: bool,
    rules: RuleSet,
    depth: int,
) -> Iterator[tuple[FieldPath, Rule]]:
    steps = [step(route, columns, is_sequence) for route in rules.routes]
    for key, column in columns.items():
        routes = tuple(found[1] for found in steps if found and found[0] == key)
        yield from _fields((*path, key), column, RuleSet(routes, rules.default), False, depth + 1)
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
    return columns if 0 < len(columns) <= _MOST_FIELDS else None


def _guess(values: Sequence[Any], rules: RuleSet, root: bool, depth: int) -> Rule:
    kinds = set(map(kind_of, values))
    if kinds & {Kind.TEXT, Kind.TEXT_LIST} or any(map(is_text_array, values)):
        return Keep()
    default = None if isinstance(rules.default, Keep | NestingRule) else rules.default
    if (arrays := as_arrays(values, default)) is not None:
        return with_explicit_shapes(_rule_for(arrays, default), values, root, depth)
    if each := as_each(values, rules, depth):
        return each
    if kinds == {Kind.NUMERIC} or all(map(is_array_like, values)):
        return default or Stack()
    return Keep()


def _rule_for(arrays: Arrays, default: Rule | None) -> Rule:
    if not arrays.rank:
        return Stack()
    if default is not None and not isinstance(default, Stack):
        return default
    varies = arrays.varying() or not arrays.sizes.all()
    if varies or (default is None and arrays.rank == 1):
        return Pad()
    return default or Stack()
