"""Write values as the Python code that makes them."""

import json
import math
from typing import Any


def literal(value: Any) -> str:
    kind = type(value)
    if kind is str and value.isprintable():
        return json.dumps(value, ensure_ascii=False)
    if kind is float and not math.isfinite(value):
        return f'float("{value}")'
    if kind is tuple:
        return f"({', '.join(map(literal, value))}{',' if len(value) == 1 else ''})"
    if kind is list:
        return f"[{', '.join(map(literal, value))}]"
    if kind is dict:
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    return repr(value)


def call(name: str, options: dict[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={literal(value)}' for key, value in options.items())})"


def by_name(name: str, options: dict[str, Any]) -> str:
    """A plug-in by its registry name, which needs no import where the code is pasted."""
    return literal((name, options) if options else name)
