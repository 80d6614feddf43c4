"""`RuleSet`: rules by field name and a default, as `Collate`, `Each` and `Maybe` take them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from padcollate._code import literal
from padcollate.collate.routing import Route, name_for
from padcollate.collate.specs import RuleSpec, resolve
from padcollate.registry import AUTO
from padcollate.rules import Rule, Stack
from padcollate.rules.base import code_of
from padcollate.structure.paths import Path

Rules = RuleSpec | Mapping[Any, RuleSpec] | None


class TakesAbsent:
    """The base of a rule whose field may be absent from a sample."""


def is_optional(rule: Rule | None) -> bool:
    return TakesAbsent in type(rule).__mro__


class RuleSet(NamedTuple):
    routes: tuple[Route, ...] = ()
    # None pads one-axis fields and stacks the others.
    default: Rule | None = None

    @classmethod
    def of(cls, rules: Rules, default: RuleSpec | None = None) -> RuleSet:
        routes: tuple[Route, ...] = ()
        if isinstance(rules, Mapping):
            routes = tuple(Route.start(name, resolve(rule)) for name, rule in rules.items())
            default = Stack() if default is None else default
        elif rules is not None:
            if default is not None:
                raise TypeError("A single rule is already the default. Give one or the other.")
            default = rules
        return cls(routes, None if default is None or default == AUTO else resolve(default))

    def named(self) -> dict[Hashable, Rule]:
        return {route.name: route.rule for route in self.routes}

    def own_rule(self) -> Rule | None:
        """The rule that names the field which these routes have reached."""
        return next((route.rule for route in self.routes if route.rest == ()), None)

    def arguments(self) -> list[str]:
        """Code for the arguments that make this."""
        default = literal(AUTO) if self.default is None else code_of(self.default)
        if not self.routes:
            return [] if self.default is None else [default]
        named = f"{{{entries_code(self.named())}}}"
        return [named] if default == "Stack()" else [named, f"default={default}"]

    def replaced(self, changes: Mapping[Path, Rule], samples: Sequence[Any]) -> RuleSet:
        """With these rules for these fields, in place of any for them or for their parts."""
        located = {route.resolve(samples): route.rule for route in self.routes}
        kept = {
            path: rule
            for path, rule in located.items()
            if not any(path[: len(changed)] == changed for changed in changes)
        }
        names = {path: route.name for path, route in zip(located, self.routes)}
        routes = []
        for path, rule in {**kept, **changes}.items():
            given = names.get(path)
            is_kept = type(given) in (str, int) and path not in changes
            name = given if is_kept else name_for(path, samples, rule, optional=is_optional(rule))
            routes.append(Route.start(name, rule))
        return RuleSet(tuple(routes), self.default)

    def below(self, path: Path, samples: Sequence[Any]) -> list[Route]:
        """The routes that lead into `path`, with what is left of each from there."""
        located = [(route.resolve(samples), route) for route in self.routes]
        return [
            Route(route.name, found[len(path) :], route.rule)
            for found, route in located
            if found[: len(path)] == path
        ]


class HasRules:
    """The base of `Collate`, so that `Each` and `Maybe` can take one."""

    __slots__ = ()

    def _inner_rules(self) -> RuleSet:
        raise NotImplementedError


def inner_rules(rules: Rules, default: RuleSpec | None) -> RuleSet:
    if isinstance(rules, HasRules) and default is None:
        return rules._inner_rules()
    return RuleSet.of(rules, default)


def entries_code(named: Mapping[Hashable, Rule]) -> str:
    return ", ".join(f"{literal(name)}: {code_of(rule)}" for name, rule in named.items())
