"""A `Collate` as strict JSON.

Values that JSON lacks are objects with one key: {"tuple": [...]}, {"float": "-inf"},
{"complex": [re, im]}, {"dtype": "float32"}, {"dict": [[key, value], ...]} and, for a rule inside
another, {"rule": {"rule": name, "options": {...}}}.
"""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from padcollate._util.checks import check_choice, check_int
from padcollate._util.formatting import listed, shortened
from padcollate.collate.registry import AUTO
from padcollate.collate.rules.base import Rule
from padcollate.collate.ruleset import RuleSet, build
from padcollate.errors import CollateError
from padcollate.fields import dtypes

FORMAT_VERSION = 1

_KEYS = {"version", "fields", "default", "skip_none", "max_bytes"}
# 0.2.0 and 0.3.0 wrote these where a user's own rule had taken the short name.
_OLD_NAMES = {"padcollate.each": "each", "padcollate.maybe": "maybe"}
_MAKERS: dict[str, Any] = {
    "tuple": tuple,
    "float": float,
    "complex": lambda parts: complex(*parts),
    "dict": dict,
    "dtype": dtypes.parse,
}


def dump(ruleset: RuleSet, skip_none: bool, max_bytes: int) -> dict[str, Any]:
    rules, default = ruleset.named(), ruleset.default
    return {
        "version": FORMAT_VERSION,
        "fields": [_dump_rule(rule, f"field {name!r}", field=name) for name, rule in rules.items()],
        "default": _dump_rule(default, "the default rule") if default else {"rule": AUTO},
        "skip_none": skip_none,
        "max_bytes": max_bytes,
    }


def load(config: Any) -> dict[str, Any]:
    """The arguments of the `Collate` that `config` describes."""
    if not isinstance(config, Mapping):
        raise CollateError(
            f"A config is the dict that to_config() returns, not a {type(config).__name__}. "
            "Parse JSON text with json.loads first."
        )
    version = config.get("version")
    if not isinstance(version, int | float) or version != FORMAT_VERSION:
        raise CollateError(
            f"The config has version {version!r:.40}, and this padcollate reads version "
            f"{FORMAT_VERSION}. If a newer padcollate wrote it, upgrade."
        )
    try:
        _only(config, _KEYS)
        arguments = {key: config[key] for key in ("skip_none", "max_bytes") if key in config}
        check_choice("skip_none", arguments.get("skip_none", False), (False, True))
        check_int("max_bytes", arguments.get("max_bytes", 1))
        entries = config.get("fields", [])
        rules = {_decode(entry["field"]): _load_rule(entry) for entry in entries}
        if len(rules) < len(entries):
            raise ValueError("a field has a rule already")
        default = _load_rule(config.get("default", {"rule": "stack"}))
    except Exception as error:  # its values may be of any type
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise CollateError(f"Cannot read the config: {shortened(cause, 600)}.") from error
    return {**arguments, "rules": rules, "default": default}


def _only(entry: Mapping[str, Any], keys: set[str]) -> None:
    if unknown := listed(key for key in entry if key not in keys):
        raise ValueError(f"it has unknown keys {unknown}. Expected: {sorted(keys)}")


def _dump_rule(rule: Rule, label: str, **extra: Hashable) -> dict[str, Any]:
    try:
        return {**{key: _encode(value) for key, value in extra.items()}, **_entry(rule)}
    except (ValueError, TypeError) as error:
        raise CollateError(f"Cannot write a config for {label}, {rule!r}: {error}") from None


def _entry(rule: Rule) -> dict[str, Any]:
    name = rule._name()
    if name is None:
        raise ValueError("it is not registered; decorate it with @padcollate.register(name)")
    entry = {"rule": name, "options": {k: _encode(v) for k, v in rule._config_options().items()}}
    rebuilt = _load_rule(entry)
    if type(rebuilt) is not type(rule) or repr(vars(rebuilt)) != repr(vars(rule)):
        raise ValueError("its options do not rebuild it; make it a dataclass")
    return entry


def _load_rule(entry: Mapping[str, Any]) -> Rule | str:
    _only(entry, {"field", "rule", "options"})
    if not isinstance(entry["rule"], str):
        raise TypeError(f"a rule's name is a string, not a {type(entry['rule']).__name__}")
    if entry["rule"] == AUTO and "field" not in entry:
        return AUTO
    name = _OLD_NAMES.get(entry["rule"], entry["rule"])
    return build(name, {k: _decode(v) for k, v in entry.get("options", {}).items()})


def _encode(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        if math.isfinite(value):
            return value
        return {"float": str(value)}
    if kind is list:
        return [_encode(item) for item in value]
    return _tagged(value)


def _tagged(value: Any) -> dict[str, Any]:
    """A value of a type that JSON lacks."""
    kind = type(value)
    if kind is tuple:
        return {"tuple": _encode(list(value))}
    if kind is complex:
        return {"complex": _encode([value.real, value.imag])}
    if kind is dict:
        return {"dict": _encode([list(pair) for pair in value.items()])}
    if kind is torch.dtype:
        return {"dtype": dtypes.name(value)}
    if isinstance(value, Rule):
        return {"rule": _entry(value)}
    raise ValueError(f"JSON cannot hold a {kind.__name__}; pickle the Collate instead")


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    ((tag, content),) = value.items()
    if tag == "rule":
        return _load_rule(content)
    if tag not in _MAKERS:
        raise ValueError(f"{tag!r} is not a tag for a value")
    return _MAKERS[tag](_decode(content))
