"""The ways to name a rule: an instance, a registry name, a name with options, or a function."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from padcollate import registry
from padcollate.errors import CollateError
from padcollate.rules import Rule
from padcollate.rules.function import FunctionRule

RuleSpec = Rule | str | tuple[str, Mapping[str, Any]] | Callable[[list[Any]], Any]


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
        'the list of values. Name a nested field with a dotted string: {"target.boxes": "ragged"}.'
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
