"""Look at what a dataset stores: data that reading changes, and random generators."""

import contextlib
import random
import zlib
from collections.abc import Iterator, Sized
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import torch

from padcollate.check.scan import is_map_style
from padcollate.structure.kinds import NUMBERS, inherits

_SAMPLES = 16
# A mapped file may be larger than memory. The first sample is among those that are read.
_MAPPED_VALUES = 2**24
_DEEPEST = 8
_WIDEST = 200_000
# Generators are looked for with every batch, and so less far.
_GENERATOR_DEPTH = 4
_GENERATOR_WIDTH = 50
_SCALARS = (*NUMBERS, str, bytes)
# A transform's own state, such as a running mean, is not the dataset's data.
_NOT_DATA = (type, ModuleType, torch.nn.Module)


def check_reads_change_nothing(dataset: Any) -> None:
    """Random augmentation hides such a change in the samples, so this looks at what is stored."""
    if type(dataset) in (list, tuple) or not is_map_style(dataset) or not len(dataset):
        return
    indices = np.unique(np.linspace(0, len(dataset) - 1, _SAMPLES).astype(int)).tolist()
    first = _read(dataset, indices)  # this may also fill a cache
    before = dict(_fingerprints(dataset))
    if _read(dataset, indices) == first:
        return  # whatever changes, such as a counter or a scratch buffer, does not reach a sample
    for name, after in _fingerprints(dataset):
        if before.get(name, after) != after:
            raise AssertionError(
                f"Reading a sample changes the stored data: {name:.200} differs after it is read "
                "again. Each epoch, or each worker, would then train on other data. In "
                "__getitem__, copy before you change: x / 255 in place of x.div_(255) or x /= 255, "
                "tokens + [end] in place of append, and a new dict in place of the stored one."
            )


def _read(dataset: Any, indices: list[int]) -> list[Any]:
    """The samples' fingerprints, with the global generators seeded alike for every call."""
    states = random.getstate(), np.random.get_state()
    found: list[Any] = []
    with torch.random.fork_rng(devices=[]):
        for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            seed(0)
        for index in indices:
            with contextlib.suppress(Exception):  # the caller reports it
                found += _fingerprints([dataset[index]])
    random.setstate(states[0])
    np.random.set_state(states[1])
    return found


def _fingerprints(dataset: Any) -> Iterator[tuple[str, Any]]:
    """Every array, and every number or text in a container that has an entry for each sample."""
    seen: set[int] = set()

    def visit(value: Any, name: str, count: int, is_data: bool, depth: int) -> Iterator[Any]:
        if isinstance(value, _SCALARS):
            if is_data:
                yield name, repr(value)
        elif isinstance(value, torch.Tensor | np.ndarray):
            yield name, _checksum(value)
        elif inherits(type(value), "pandas", "DataFrame"):
            yield from ((f"{name}[{k!r}]", _checksum(np.array(v))) for k, v in value.items())
        elif inherits(type(value), "pandas", "Series"):
            yield name, _checksum(np.array(value))
        elif depth < _DEEPEST and id(value) not in seen and not isinstance(value, _NOT_DATA):
            seen.add(id(value))
            if isinstance(value, list | tuple | dict):
                is_data = is_data or len(value) == count
            elif is_map_style(value):  # a Subset or a ConcatDataset has others inside
                count = _size(value)
            if is_data and isinstance(value, list) and value and isinstance(value[0], _SCALARS):
                yield name, zlib.crc32(ascii(value).encode())
                return
            for label, child in islice(_children(value), _WIDEST):
                yield from visit(child, name + label, count, is_data, depth + 1)

    return visit(dataset, "dataset", len(dataset), False, 0)


def generators(value: Any, name: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """The name and state of each random generator that `value` stores."""
    if isinstance(value, np.random.Generator):
        yield name, repr(value.bit_generator.state)
    elif isinstance(value, np.random.RandomState | torch.Generator):
        yield name, value.get_state()
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        yield name, repr(value.getstate())
    elif depth < _GENERATOR_DEPTH and not isinstance(value, type | ModuleType):
        for label, child in islice(_children(value), _GENERATOR_WIDTH):
            yield from generators(child, name + label, depth + 1)


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple):
        return ((f"[{number}]", item) for number, item in enumerate(value))
    if isinstance(value, dict):
        return ((f"[{key!r}]", item) for key, item in value.items())
    return ((f".{key}", item) for key, item in getattr(value, "__dict__", {}).items())


def _size(value: Sized) -> int:
    with contextlib.suppress(Exception):
        return len(value)
    return -1


def _checksum(value: torch.Tensor | np.ndarray[Any, Any]) -> Any:
    """None for an array that cannot change, or cannot be read as bytes."""
    if isinstance(value, torch.Tensor):
        if (
            value.layout is not torch.strided
            or value.is_meta
            or value.is_nested
            or value.is_quantized
        ):
            return None
        flat = value.detach().resolve_conj().cpu().reshape(-1).contiguous()
        if len(flat):
            return zlib.crc32(flat.view(torch.uint8).numpy().data)
        return None
    if not value.flags.writeable:
        return None
    if isinstance(value, np.memmap):
        value = value.flat[:_MAPPED_VALUES]
    if value.dtype.hasobject:
        return [_checksum(item) for item in value.flat if isinstance(item, np.ndarray)]
    return zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
