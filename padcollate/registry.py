"""Rules by name: those registered here, and those that installed packages offer."""

import difflib
import importlib
import inspect
from collections.abc import Callable
from importlib import metadata
from typing import Any, TypeVar

from padcollate.errors import CollateError

ENTRY_POINT_GROUP = "padcollate.rules"
# Not a rule but `Collate()`'s own choice between two.
AUTO = "auto"

T = TypeVar("T", bound=Callable[..., Any])

_rules: dict[str, Callable[..., Any]] = {}
# Built-in rules whose modules load on first use.
_DEFERRED = {"audio_features": "padcollate.audio.pad_features"}


def register(name: str, *, replace: bool = False) -> Callable[[T], T]:
    """Decorate a `Rule` subclass, or a function of the list of values, to give it a name.

    A taken name is an error. `replace=True` lets a notebook cell run twice.
    """
    if not isinstance(name, str) or not name:
        raise TypeError('register needs a name: write @register("name").')

    def add(rule: T) -> T:
        if not callable(rule) or (inspect.isclass(rule) and not hasattr(rule, "_prepare")):
            raise TypeError(f"Only a Rule subclass or a function can be a rule, not {rule!r}.")
        holder = _rules.get(name, rule)
        built_in = _DEFERRED.get(name) or (holder.__module__ if holder is not rule else "")
        if name == AUTO or (built_in.startswith("padcollate.") and built_in != rule.__module__):
            raise CollateError(f"The rule name {name!r} is taken by padcollate. Choose another.")
        if holder is not rule and not replace:
            raise CollateError(
                f"The rule name {name!r} is taken by {holder!r}. "
                "Choose another, or pass replace=True."
            )
        _rules[name] = rule
        if inspect.isclass(rule):
            rule._registered_as = name  # type: ignore[attr-defined]
        return rule

    return add


def available() -> list[str]:
    """The names of all rules, sorted. No plug-in is imported to list it."""
    offered = metadata.entry_points(group=ENTRY_POINT_GROUP).names
    return sorted({*_rules, *_DEFERRED, *offered})


def lookup(name: str) -> Callable[..., Any]:
    if name not in _rules and name in _DEFERRED:
        importlib.import_module(_DEFERRED[name])
    if name not in _rules:
        _load_entry_point(name)
    return _rules[name]


def name_of(function: Callable[..., Any]) -> str | None:
    return next((name for name, rule in _rules.items() if rule is function), None)


def _load_entry_point(name: str) -> None:
    points = {p.value: p for p in metadata.entry_points(group=ENTRY_POINT_GROUP, name=name)}
    if not points:
        names = available()
        nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise CollateError(f"No rule is named {name!r}.{hint} The rules are: {', '.join(names)}.")
    if len(points) > 1:
        raise CollateError(
            f"The rule name {name!r} is offered by {' and '.join(sorted(points))}. "
            "Uninstall one, or import the rule you want and pass it directly."
        )
    (point,) = points.values()
    try:
        rule = point.load()
    except Exception as error:
        raise CollateError(
            f"The plug-in rule {name!r} ({point.value}) failed to load: {error!r}. "
            "Reinstall or update the package that provides it."
        ) from error
    register(name)(rule)
