"""Number the keys that `groups` and `distinct` give the samples."""

from collections.abc import Hashable, Iterable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from padcollate._util.formatting import shortened
from padcollate.sampling.lengths import Indices, positions


class Keys(NamedTuple):
    """Each sample's key, as its place in `names`."""

    numbers: Indices
    names: list[Hashable]

    def name(self, number: int) -> str:
        return shortened(repr(self.names[number]), 80)

    def commonest(self, samples: Indices) -> tuple[str, int]:
        """The key that most of these samples have, and how many do."""
        numbers, counts = np.unique(self.numbers[samples], return_counts=True)
        return self.name(numbers[counts.argmax()]), int(counts.max())

    def occurrences(self, samples: Indices) -> Indices:
        """For each of these samples, how many before it have its key."""
        order = np.argsort(numbers := self.numbers[samples], kind="stable")
        before = np.empty(len(samples), np.int64)
        before[order] = positions(len(samples)) - np.searchsorted(numbers[order], numbers[order])
        return before


def equal_keys_together(keys: Indices) -> Indices:
    """An order in which equal keys follow each other, at the place of the first of them."""
    _, firsts, own = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(firsts[own], kind="stable")


def as_keys(option: str, given: Any, count: int) -> Keys | None:
    """Keys are numbered as they first appear, so every process numbers them alike."""
    if given is None:
        return None
    if isinstance(given, str | bytes | Mapping | Set) or not isinstance(given, Iterable):
        raise ValueError(
            f"{option} must list one key for each sample, in dataset order, and this is a "
            f"{type(given).__name__}. Only make_loader takes a field's name."
        )
    listed = given.tolist() if hasattr(given, "tolist") else list(given)
    if len(listed) != count:
        raise ValueError(
            f"{option} has {len(listed):,} keys for {count:,} samples. Give one for each sample, "
            "in dataset order."
        )
    places: dict[Hashable, int] = {}
    numbers = []
    for index, value in enumerate(listed):
        key = value if type(value) in (int, str) else _checked(option, index, value)
        numbers.append(places.setdefault(key, len(places)))
    return Keys(np.array(numbers, np.int64), list(places))


def _checked(option: str, index: int, value: Any) -> Hashable:
    """Tensors and arrays become tuples of numbers, since they do not compare by value."""
    key = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(key, list | tuple):
        return tuple(_checked(option, index, part) for part in key)
    if not isinstance(key, Hashable) or (key == key) is not True:  # NaN equals no other key
        raise ValueError(
            f"In {option}, the key of sample {index} is {value!r:.60}. A key must equal itself and "
            "be hashable, as a number, a text or a tuple of those is."
        )
    return key
