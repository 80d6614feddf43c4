"""Put users' text in a message."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

_LISTED = 8


def printable(text: str) -> str:
    """`text` with control characters and undecodable bytes spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width // 2]}...{text[3 - width // 2 :]}"


def listed(values: Iterable[Any], most: int = _LISTED) -> str:
    """The first few values' reprs, and a count of the rest."""
    rest = iter(values)
    shown = ", ".join(shortened(repr(value), 60) for value in islice(rest, most))
    more = sum(1 for _ in rest)
    return f"{shown} and {more:,} more" if more else shown
