"""What `Each` and `Maybe` share: they collate a field's contents by rules of their own."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from padcollate.collate.field_tree import leaf, walk
from padcollate.collate.registry import AUTO
from padcollate.collate.rules.base import ArrayRule, Rule
from padcollate.collate.rules.dense import Stack
from padcollate.collate.rules.function import FunctionRule, Keep
from padcollate.collate.rules.inner_functions import keeps_structure_with_nothing
from padcollate.collate.rules.spreading import Spreader
from padcollate.collate.ruleset import Rules, RuleSet, RuleSpec
from padcollate.errors import StructureMismatchError
from padcollate.fields.column import Column, Fault, OuterField
from padcollate.results.nested import as_fields
from padcollate.structure.containers import container_of
from padcollate.structure.kinds import CONTAINERS, is_number_tuple, kind_of
from padcollate.structure.walk import FieldPath, path_label


@dataclass(frozen=True, repr=False, eq=False)
class NestingRule(Rule):
    rule: Rules = None
    default: RuleSpec | None = dataclasses.field(default=None, kw_only=True)

    # Set on each instance. It is no field, since it is not one of the rule's options.
    _rules: ClassVar[RuleSet]

    def __post_init__(self) -> None:
        rules_of_collate = getattr(self.rule, "_inner_rules", None)
        if rules_of_collate is not None and self.default is None:
            rules = rules_of_collate()
        else:
            rules = RuleSet.of(self.rule, self.default)
        self._set("_rules", rules)
        for option, value in as_options(rules).items():
            self._set(option, value)

    def __repr__(self) -> str:
        return self._code()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, NestingRule) or type(other) is not type(self):
            return False
        # By repr, so that a fill of NaN equals itself.
        same_options = repr(self._own_options()) == repr(other._own_options())
        return same_options and self.rule == other.rule and self.default == other.default

    def __hash__(self) -> int:
        return hash((type(self), frozenset(self._rules.named())))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (type(self), self._options())

    def _own_options(self) -> dict[str, Any]:
        return {k: v for k, v in self._options().items() if k not in ("rule", "default")}

    def _code(self) -> str:
        return self._rules.code(self._own_options(), type(self).__name__)

    def _alters(self) -> bool:
        # A user's own rule may be meant to change its values, so assume that it does.
        return any(rule._alters() or not rule._is_built_in() for rule in self._rules.given())

    @abstractmethod
    def _contents(self, values: Sequence[Any]) -> list[Any]:
        """The values that its inner rules receive."""

    def _with_rules(self, rules: RuleSet) -> NestingRule:
        """A copy with other inner rules."""
        return dataclasses.replace(self, **as_options(rules))


def inner_rules(rule: NestingRule) -> RuleSet:
    return rule._rules


def as_options(rules: RuleSet) -> dict[str, Any]:
    if not rules.routes:
        return {"rule": rules.default, "default": None}
    default = AUTO if rules.default is None else rules.default
    return {"rule": rules.named(), "default": None if default == Stack() else default}


def _unpickle(kind: type[NestingRule], options: dict[str, Any]) -> NestingRule:
    return kind(**options)


def takes_whole(rule: Rule, contents: Sequence[Any], root: bool) -> bool:
    """Whether a single inner rule gets the contents themselves, and not each of their fields."""
    if isinstance(rule, Keep | FunctionRule | NestingRule):
        return True
    has_fields = any(kind_of(value, root=root) in CONTAINERS for value in contents[:1])
    return not has_fields or all(map(_is_numbers, contents))


def _is_numbers(value: Any) -> bool:
    """Whether it is a tuple of numbers, such as a point, or a list of such tuples."""
    return is_number_tuple(value) or (type(value) is list and all(map(is_number_tuple, value)))


def knows_structure(rule: Rule | None) -> bool:
    """Whether the rule can build its output for a batch that has no values."""
    if isinstance(rule, NestingRule):
        routes, default = rule._rules
        if routes:
            return all(knows_structure(r.rule) for r in routes)
        return knows_structure(default)
    if isinstance(rule, ArrayRule):
        return rule.shape is not None and rule.dtype is not None
    return isinstance(rule, Keep | FunctionRule)


def walk_contents(outer: OuterField, contents: Sequence[Any]) -> Column:
    """The tree of the items of a field's lists, or of its values that are not None."""
    context = outer.column.context.inside(outer, contents)
    column = Column(context.base, contents, context)
    routes, default = outer.rule._rules
    if not routes and default and takes_whole(default, contents, context.is_root(column.path)):
        return leaf(column, default)
    walk(column, routes, default)
    if routes:
        _order_by_rules(column, [(*column.path, *route.literal_path()) for route in routes])
    return column


def _order_by_rules(column: Column, named: list[FieldPath]) -> None:
    """Order dict keys as the rules list them, which is the only order an empty batch can have."""
    if column.children is None:
        return

    def rank(key: Hashable) -> int:
        path = (*column.path, key)
        return next((i for i, found in enumerate(named) if found[: len(path)] == path), len(named))

    if _gives_dict(column.values[0]):
        column.children = {key: column.children[key] for key in sorted(column.children, key=rank)}
    for child in column.children.values():
        _order_by_rules(child, named)


def _gives_dict(container: Any) -> bool:
    is_mapping = isinstance(container, Mapping)
    return type(container) is dict or (is_mapping and container_of(container).kept_whole)


def collate_nothing(outer: OuterField, spreader: Spreader, fact: str) -> Any:
    """Build a batch of `spreader.count` empty entries from the rules alone."""
    context = outer.column.context.inside(outer, [])
    routes, default = outer.rule._rules
    rules = {route.literal_path(): route.rule for route in routes} or {(): default}
    if any(map(_needs_values, rules.values())):
        example = f"{type(outer.rule).__name__}(Pad(shape=(None, 4), dtype=torch.float32))"
        error = outer.column.make_error(
            StructureMismatchError,
            f"{fact}, so the batch's structure is unknown",
            advice=f"Give the inner rule a shape and a dtype, as in {example}, or return an empty "
            "array of the right shape from the dataset.",
        )
        context.faults[error] = Fault(outer.column, needs_shapes=True)
        raise error

    def part(path: FieldPath) -> Any:
        if path in rules:
            return spreader.collate(leaf(Column((*context.base, *path), [], context), rules[path]))
        below = (found[len(path)] for found in rules if found[: len(path)] == path)
        parts = {key: part((*path, key)) for key in dict.fromkeys(below)}
        if parts.keys() == set(range(len(parts))):
            return as_fields(*[parts[key] for key in range(len(parts))])
        return parts

    return part(())


def _needs_values(rule: Rule | None) -> bool:
    # A user's own Rule or function may be able to handle an empty list of values.
    is_own = rule is not None and not isinstance(rule, ArrayRule) and not rule._is_built_in()
    return not is_own and not knows_structure(rule)


def warn_unless_shapes_are_known(outer: OuterField, tree: Column, fact: str) -> None:
    """Warn early if a batch with no contents at all would fail, or have another structure.

    A `Collate` checks each field once, since that may call a user's function twice more.
    """
    made, check = tree.context.checks_made, (tree.path, id(outer.rule))
    if made is None or check in made:
        return
    if risk := _risk_with_nothing(outer.rule, tree):
        text = f"In {path_label(tree.path)}, {fact}. A batch of only such samples {risk}."
        tree.context.warn(text, Fault(outer.column, needs_shapes=True))
    made.add(check)


def _risk_with_nothing(rule: NestingRule, tree: Column) -> str | None:
    named = {route.literal_path() for route in rule._rules.routes} or {()}
    all_named = all(column.path[len(tree.path) :] in named for column in tree.leaves())
    if not all_named or not knows_structure(rule):
        return "needs the inner rule's shape and dtype"
    for column in tree.leaves():
        if isinstance(column.rule, FunctionRule) and not keeps_structure_with_nothing(column):
            return (
                f"fails or has another structure when {column.rule!r} gets an empty list. Handle "
                "that list, or use a rule with shape and dtype"
            )
    return _risk_of_another_container(tree)


def _risk_of_another_container(tree: Column) -> str | None:
    """Only dicts and tuples can be rebuilt from the fields' names."""
    for path, values in tree.context.values.items():
        model, is_container = values[0], path not in tree.context.rules
        if is_container and not _gives_dict(model) and type(model) not in (tuple, list):
            return (
                f"gives a dict where this one gives a {type(model).__name__}. Return dicts from "
                "the dataset to get one type in every batch"
            )
    return None
