"""Put a set's items in an order that every process agrees on."""

import contextlib
import numbers
from collections.abc import Iterable
from operator import itemgetter
from typing import Any


def has_fixed_hash(item: Any) -> bool:
    return all(map(has_fixed_hash, item)) if type(item) is tuple else isinstance(item, numbers.Real)


def in_one_order(items: set[Any] | frozenset[Any], *, must_agree: bool) -> Iterable[Any]:
    """A set's order depends on how it was built, and on hashes that differ between processes."""
    if all(map(has_fixed_hash, items)):
        # Sorting numbers needlessly would move the positions that users have stored.
        with contextlib.suppress(TypeError):  # numbers beside tuples
            return sorted(items) if must_agree else items
    names = list(map(repr, items))
    is_stable = not any(" at 0x" in name or "frozenset(" in name for name in names)
    if is_stable and len(set(names)) == len(names):
        return [item for _, item in sorted(zip(names, items), key=itemgetter(0))]
    if must_agree:
        raise ValueError(
            "The source is a set, which each process may order in its own way, and its items "
            "cannot be sorted by their repr. Pass a list in a fixed order."
        )
    return items
