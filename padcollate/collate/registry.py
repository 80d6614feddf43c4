"""Rules by name: those registered here, and those that installed packages offer."""

import difflib
import importlib
import inspect
from collections.abc import Callable
from importlib import metadata
from typing import Any, TypeVar

from padcollate.collate.rules.base import Rule
from padcollate.errors import CollateError

ENTRY_POINT_GROUP = "padcollate.rules"
# This name is not a rule. It stands for `Collate()`'s own choice between padding and stacking.
AUTO = "auto"

T = TypeVar("T", bound=Callable[..., Any])

_rules: dict[str, Callable[..., Any]] = {}
# The built-in rules outside this folder, which are registered when their module is imported.
_ELSEWHERE = {"audio_features": "padcollate.audio.features.pad_features"}


def register(name: str, *, replace: bool = False) -> Callable[[T], T]:
    """Return a decorator that registers a rule under `name`, for use in `Collate` and in configs.

    It decorates a `Rule` subclass, or a function that takes the list of a field's values.

    Args:
        name: The rule's name. A name that is already taken raises `CollateError`.
        replace: Replace an earlier rule of this name, so that a notebook cell can run twice.
    """
    if not isinstance(name, str) or not name:
        raise TypeError('register needs a name: write @register("name").')

    def add(rule: T) -> T:
        is_other_class = inspect.isclass(rule) and not issubclass(rule, Rule)
        if not callable(rule) or is_other_class:
            raise TypeError(f"Only a Rule subclass or a function can be a rule, not {rule!r}.")
        holder = _rules.get(name, rule)
        is_reserved = name == AUTO or name in _ELSEWHERE or _is_ours(holder)
        if is_reserved and not _is_ours(rule):
            raise CollateError(f"The rule name {name!r} is taken by padcollate. Choose another.")
        if holder is not rule and not replace and not is_reserved:
            raise CollateError(
                f"The rule name {name!r} is taken by {holder!r}. "
                "Choose another, or pass replace=True."
            )
        _rules[name] = rule
        if inspect.isclass(rule):
            # It keeps the name even after a notebook cell has registered a replacement.
            rule._registered_as = name  # type: ignore[attr-defined]
        return rule

    return add


def _is_ours(rule: Any) -> bool:
    return inspect.isclass(rule) and rule.__module__.startswith("padcollate.")


def available() -> list[str]:
    """Return the sorted names of all rules, without importing any installed plug-in."""
    offered = metadata.entry_points(group=ENTRY_POINT_GROUP).names
    return sorted({*_rules, *_ELSEWHERE, *offered})


def lookup(name: str) -> Callable[..., Any]:
    if name not in _rules and name in _ELSEWHERE:
        importlib.import_module(_ELSEWHERE[name])
    if name not in _rules:
        _load_entry_point(name)
    return _rules[name]


def name_of(maker: Callable[..., Any]) -> str | None:
    """The name under which a function is registered."""
    return next((name for name, rule in _rules.items() if rule is maker), None)


def _load_entry_point(name: str) -> None:
    points = {p.value: p for p in metadata.entry_points(group=ENTRY_POINT_GROUP, name=name)}
    if not points:
        names = available()
        nearest = difflib.get_close_matches(name[:80].lower(), names, n=1, cutoff=0.5)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise CollateError(
            f"No rule is named {name!r:.80}.{hint} The rules are: {', '.join(names)}."
        )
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
