"""Number the keys that `groups` and `distinct` give the samples."""

import math
from collections.abc import Hashable, Iterable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np

from padcollate._util.formatting import shortened
from padcollate.sampling.lengths import Indices


class Keys(NamedTuple):
    """Each sample's key, as its place in `names`."""

    numbers: Indices
    names: list[Hashable]

    def name(self, number: int) -> str:
        return shortened(repr(self.names[number]), 80)

    def check_separable(self, samples: Indices, load: float) -> None:
        """`load` is how many batches these samples fill."""
        numbers, counts = np.unique(self.numbers[samples], return_counts=True)
        if counts.max() > (batches := max(1, math.ceil(load - 1e-6))):
            raise ValueError(
                f"distinct cannot part the {counts.max():,} samples with the key "
                f"{self.name(numbers[counts.argmax()])}: the samples that they may share a batch "
                f"with fill only {batches:,} batches. Make the batches smaller, or leave out some "
                "samples with that key."
            )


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
