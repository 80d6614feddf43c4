"""Write users' values into messages: shortened, listed, or as Python code to paste."""

import json
import math
from collections.abc import Iterable
from enum import Enum
from itertools import islice
from typing import Any

_LISTED = 8
_WIDEST = 1200


def printable(text: str) -> str:
    """`text` with control characters and undecodable bytes spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shortened(text: str, width: int) -> str:
    if len(text) <= width:
        return text
    return f"{text[: width // 2]}...{text[3 - width // 2 :]}"


def listed(values: Iterable[Any], most: int = _LISTED) -> str:
    """The first few values' reprs, and a count of the rest."""
    rest = iter(values)
    shown = ", ".join(shortened(repr(value), 60) for value in islice(rest, most))
    more = sum(1 for _ in rest)
    if more:
        return f"{shown} and {more:,} more"
    return shown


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
