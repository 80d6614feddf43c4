"""A `Collate` as strict JSON.

Values that JSON lacks are objects with one key: {"tuple": [...]}, {"float": "-inf"},
{"complex": [re, im]}, {"dtype": "float32"} and {"dict": [[key, value], ...]}.
"""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from padcollate.collate.specs import build
from padcollate.errors import CollateError
from padcollate.fields import dtypes
from padcollate.registry import AUTO
from padcollate.rules import Rule

FORMAT_VERSION = 1

_KEYS = {"version", "fields", "default", "skip_none", "max_bytes"}


def dump(
    rules: Mapping[Hashable, Rule], default: Rule | None, skip_none: bool, max_bytes: int
) -> dict[str, Any]:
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
    if config.get("version") != FORMAT_VERSION:
        raise CollateError(
            f"The config has version {config.get('version')!r}, and this padcollate reads version "
            f"{FORMAT_VERSION}. If a newer padcollate wrote it, upgrade."
        )
    try:
        _only(config, _KEYS)
        arguments = {key: config[key] for key in ("skip_none", "max_bytes") if key in config}
        fields = config.get("fields", [])
        arguments["rules"] = {_decode(entry["field"]): _load_rule(entry) for entry in fields}
        arguments["default"] = _load_rule(config.get("default", {"rule": "stack"}))
    except (KeyError, TypeError, AttributeError) as error:
        raise CollateError(
            f"The config is malformed ({error!r}). Compare it with the output of to_config()."
        ) from error
    return arguments


def _only(entry: Mapping[str, Any], keys: set[str]) -> None:
    if unknown := sorted(set(entry) - keys):
        raise CollateError(f"The config has unknown keys {unknown}. Expected: {sorted(keys)}.")


def _dump_rule(rule: Rule, label: str, **extra: Hashable) -> dict[str, Any]:
    name, options = rule._name(), rule._options()
    try:
        if name is None:
            raise ValueError("it is not registered; decorate it with @padcollate.register(name)")
        entry = {key: _encode(value) for key, value in extra.items()}
        entry |= {"rule": name, "options": {key: _encode(value) for key, value in options.items()}}
        rebuilt = _load_rule(entry)
        if type(rebuilt) is not type(rule) or repr(vars(rebuilt)) != repr(vars(rule)):
            raise ValueError("its options do not rebuild it; make it a dataclass")
    except (ValueError, TypeError) as error:
        raise CollateError(f"Cannot write a config for {label}, {rule!r}: {error}") from None
    return entry


def _load_rule(entry: Mapping[str, Any]) -> Rule | str:
    _only(entry, {"field", "rule", "options"})
    if entry["rule"] == AUTO:
        return AUTO
    return build(entry["rule"], {k: _decode(v) for k, v in entry.get("options", {}).items()})


def _encode(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, str):
        return value
    if kind is float:
        return value if math.isfinite(value) else {"float": str(value)}
    if kind is list:
        return [_encode(item) for item in value]
    if kind is tuple:
        return {"tuple": _encode(list(value))}
    if kind is complex:
        return {"complex": _encode([value.real, value.imag])}
    if kind is dict:
        return {"dict": _encode([list(pair) for pair in value.items()])}
    if kind is torch.dtype:
        return {"dtype": dtypes.name(value)}
    raise ValueError(f"JSON cannot hold a {kind.__name__}; pickle the Collate instead")


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if len(value) != 1:
        raise TypeError(f"{value} is not a tagged value")
    ((tag, content),) = value.items()
    makers: dict[str, Any] = {
        "tuple": tuple,
        "float": float,
        "complex": lambda parts: complex(*parts),
        "dict": dict,
        "dtype": dtypes.parse,
    }
    return makers[tag](_decode(content))
