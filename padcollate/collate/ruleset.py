"""`RuleSet`: rules by field name and a default, as `Collate`, `Each` and `Maybe` take them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from padcollate._util.formatting import call_code, literal
from padcollate.collate import registry
from padcollate.collate.registry import AUTO
from padcollate.collate.routing import Route, name_for
from padcollate.collate.rules.base import Rule
from padcollate.collate.rules.dense import Stack
from padcollate.collate.rules.function import FunctionRule
from padcollate.errors import CollateError
from padcollate.structure.kinds import Sample
from padcollate.structure.walk import FieldPath

RuleSpec = Rule | str | tuple[str, Mapping[str, Any]] | Callable[[list[Any]], Any]
Rules = RuleSpec | Mapping[Any, RuleSpec] | None


def is_optional(rule: Rule | None) -> bool:
    """Whether the rule's field may be absent from a sample."""
    return rule is not None and rule._is_optional


class RuleSet(NamedTuple):
    """The rules that name a field, and the rule for the other array fields."""

    routes: tuple[Route, ...] = ()
    # None pads one-axis fields and stacks the others.
    default: Rule | None = None

    @classmethod
    def of(cls, rules: Rules, default: RuleSpec | None = None) -> RuleSet:
        routes: tuple[Route, ...] = ()
        if isinstance(rules, Mapping):
            routes = tuple(Route.start(name, resolve(rule)) for name, rule in _flattened(rules))
            if default is None:
                default = Stack()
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

    def given(self) -> list[Rule]:
        rules = [route.rule for route in self.routes]
        if self.default is None:
            return rules
        return [*rules, self.default]

    def code(self, options: dict[str, Any], name: str = "Collate") -> str:
        """Code for a `Collate`, an `Each` or a `Maybe` with these rules."""
        default = literal(AUTO) if self.default is None else self.default._code()
        if not self.routes:
            arguments = [] if self.default is None else [default]
        else:
            arguments = [f"{{{entries_code(self.named())}}}"]
            if default != "Stack()":
                arguments.append(f"default={default}")
        return call_code(name, options, *arguments)

    def replaced(self, changes: Mapping[FieldPath, Rule], samples: Sequence[Sample]) -> RuleSet:
        """With these rules for these fields, in place of any for them or for their parts."""
        routes = []
        for route in self.routes:
            path = route.resolve(samples)
            if not any(path[: len(changed)] == changed for changed in changes):
                routes.append(route)
        for path, rule in changes.items():
            routes.append(Route.start(name_for(path, samples, rule, exact=is_optional(rule)), rule))
        return RuleSet(tuple(routes), self.default)

    def below(self, path: FieldPath, samples: Sequence[Sample]) -> RuleSet:
        """Only the routes that lead into `path`, with what is left of each from there."""
        routes = []
        for route in self.routes:
            found = route.resolve(samples)
            if found[: len(path)] == path:
                routes.append(route._replace(rest=found[len(path) :]))
        return RuleSet(tuple(routes), self.default)


def _flattened(rules: Mapping[Any, Any]) -> Iterator[tuple[Hashable, Any]]:
    """Each name and rule. A dict inside the dict names the fields inside that field."""
    for name, rule in rules.items():
        if not isinstance(rule, Mapping) or not rule:
            yield name, rule
            continue
        for inner, inner_rule in _flattened(rule):
            if type(name) is str and type(inner) is str:
                yield f"{name}.{inner}", inner_rule
            else:
                outer_path, inner_path = (
                    Route.start(n, Stack()).literal_path() for n in (name, inner)
                )
                yield (*outer_path, *inner_path), inner_rule


def entries_code(named: Mapping[Hashable, Rule]) -> str:
    return ", ".join(f"{literal(name)}: {rule._code()}" for name, rule in named.items())


def resolve(spec: Any) -> Rule:
    if isinstance(spec, Rule):
        return spec
    if isinstance(spec, str):
        return build(spec, {})
    if isinstance(spec, tuple) and len(spec) == 2 and isinstance(spec[1], Mapping):
        return build(*spec)
    if inspect.isclass(spec) and issubclass(spec, Rule):
        raise TypeError(f"{spec.__name__} is a class. Pass an instance: {spec.__name__}().")
    if callable(spec):
        return FunctionRule(spec, registry.name_of(spec))
    raise TypeError(
        f'{spec!r} is not a rule. Pass one such as Pad(), a name such as "pad", or a function of '
        "the list of values."
    )


def build(name: str, options: Mapping[str, Any]) -> Rule:
    maker = registry.lookup(name)
    is_class = inspect.isclass(maker)
    try:
        signature = inspect.signature(maker)
    except ValueError:  # some built-in functions have none
        signature = None
    if signature is not None:
        try:
            signature.bind(*([] if is_class else [None]), **options)
        except TypeError as error:
            known = ", ".join(list(signature.parameters)[0 if is_class else 1 :]) or "none"
            raise CollateError(
                f"Cannot make the rule {name!r}: {error}. Its options are: {known}."
            ) from None
    rule: Rule = maker(**options) if is_class else FunctionRule(maker, name, tuple(options.items()))
    return rule
