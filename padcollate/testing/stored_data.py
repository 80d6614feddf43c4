"""Look at what a dataset stores: data that reading changes, and random generators."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import torch

from padcollate._util.generators import KeptGenerators, seed_generators
from padcollate.check.scan import is_map_style
from padcollate.structure.kinds import inherits
from padcollate.testing.compare import digest

_SAMPLES = 16
_DEEPEST = 6
_WIDEST = 50
_CONTAINERS = (list, tuple, dict)
_GENERATORS = (np.random.Generator, np.random.RandomState, torch.Generator, random.Random)


def check_reads_change_nothing(dataset: Any) -> None:
    """Random augmentation hides such a change in the samples, so this looks at what is stored."""
    if type(dataset) in (list, tuple) or not is_map_style(dataset) or not len(dataset):
        return
    indices = np.unique(np.linspace(0, len(dataset) - 1, _SAMPLES).astype(int)).tolist()
    if _read(dataset, indices) == _read(dataset, indices):
        return  # whatever changes, such as a counter or a cache, does not reach a sample
    before = dict(_data_digests(dataset, "dataset"))
    _read(dataset, indices)
    for name, after in _data_digests(dataset, "dataset"):
        if before.get(name, after) != after:
            raise AssertionError(
                f"Reading a sample changes the stored data: {name:.200} differs after it is read "
                "again. Each epoch, or each worker, would then train on other data. In "
                "__getitem__, copy before you change: x / 255 in place of x.div_(255) or x /= 255, "
                "tokens + [end] in place of append, and a new dict in place of the stored one."
            )


def _read(dataset: Any, indices: list[int]) -> list[bytes]:
    """The samples' digests, with the global generators seeded alike for every call."""
    found = []
    with KeptGenerators():
        seed_generators((0, 1, 2))
        for index in indices:
            with contextlib.suppress(Exception):  # the caller reports it
                found.append(digest(dataset[index]))
    return found


def _data_digests(
    value: Any, name: str, count: int = 0, depth: int = 0
) -> Iterator[tuple[str, bytes]]:
    """Those of each array or table, and of each container with an entry for all `count` samples."""
    is_array = isinstance(value, torch.Tensor | np.ndarray)
    is_table = inherits(type(value), "pandas", "NDFrame")
    # A user's object may fail to give its length or to pickle.
    with contextlib.suppress(Exception):
        if is_array or is_table or (isinstance(value, _CONTAINERS) and len(value) == count):
            yield name, digest(value)
            return
        if is_map_style(value) and not isinstance(value, _CONTAINERS):
            count = len(value)  # a Subset or a ConcatDataset has others inside
    # A transform's own state, such as a running mean, is not the dataset's data.
    if depth < _DEEPEST and not isinstance(value, torch.nn.Module):
        for label, child in _children(value):
            yield from _data_digests(child, name + label, count, depth + 1)


def generators(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The name and state of each random generator that `value` stores."""
    if isinstance(value, torch.Generator):
        yield name, value.get_state()
    elif isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
        yield name, value
    elif depth < _DEEPEST - 2:  # less far, since this runs for every batch
        for label, child in _children(value):
            yield from generators(child, name + label, depth + 1)


def _children(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, type | ModuleType):
        return ()
    if isinstance(value, _CONTAINERS):
        items: Any = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"[{key!r}]", item) for key, item in islice(items, _WIDEST)]
    return [(f".{key}", item) for key, item in getattr(value, "__dict__", {}).items()]
