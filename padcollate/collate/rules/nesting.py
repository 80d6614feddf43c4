"""What `Each` and `Maybe` share: they collate a field's contents by rules of their own."""

from __future__ import annotations

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from padcollate._util.formatting import call_code
from padcollate.collate.registry import AUTO
from padcollate.collate.rules.base import ArrayRule, Rule
from padcollate.collate.rules.dense import Stack
from padcollate.collate.rules.function import FunctionRule, Keep
from padcollate.collate.ruleset import Rules, RuleSet, RuleSpec
from padcollate.structure.kinds import CONTAINERS, is_number_tuple, kind_of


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
        # Options are compared by repr, so that a fill of NaN equals itself.
        return type(other) is type(self) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash((type(self), frozenset(self._rules.named())))

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (type(self), self._options())

    def _key(self) -> tuple[Any, ...]:
        return self.rule, self.default, repr(self._own_options())

    def _own_options(self) -> dict[str, Any]:
        return {k: v for k, v in self._options().items() if k not in ("rule", "default")}

    def _code(self) -> str:
        return call_code(type(self).__name__, self._own_options(), *self._rules.arguments())

    def _alters(self) -> bool:
        routes, default = self._rules
        inner = [rule for rule in (*(route.rule for route in routes), default) if rule]
        # A user's own rule may be meant to change its values, so assume that it does.
        return any(rule._alters() or not is_built_in(rule) for rule in inner)

    @abstractmethod
    def _takes(self, values: Sequence[Any], root: bool) -> bool:
        """Whether, as the default rule, it applies to a field with these values."""

    @abstractmethod
    def _contents(self, values: Sequence[Any]) -> list[Any]:
        """The values that its inner rules receive."""

    def _with_rules(self, rules: RuleSet) -> NestingRule:
        """A copy with other inner rules."""
        return dataclasses.replace(self, **as_options(rules))


def inner_rules(rule: NestingRule) -> RuleSet:
    return rule._rules


def is_built_in(rule: Rule) -> bool:
    return type(rule).__module__.startswith("padcollate.") and not isinstance(rule, FunctionRule)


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
