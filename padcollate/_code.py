"""Write values as the Python code that makes them."""

import json
import math
from enum import Enum
from typing import Any

_WIDEST = 1200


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
    if isinstance(value, Enum):
        return f"{kind.__name__}.{value.name}"
    return repr(value)


def call_code(name: str, options: dict[str, Any], *arguments: str) -> str:
    """`arguments` are code already, and come first."""
    keywords = [f"{key}={literal(value)}" for key, value in options.items()]
    return f"{name}({', '.join([*arguments, *keywords])})"


def is_pasteable(text: str) -> bool:
    """False if it is too long to read, or has a part, such as a lambda, that is not Python."""
    if len(text) > _WIDEST:
        return False
    try:
        compile(text, "<fix>", "eval")
    except (SyntaxError, ValueError):
        return False
    return True
