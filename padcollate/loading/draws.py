"""Seed the global random generators for each batch, in a worker or in the training process."""

import functools
import hashlib
import itertools
import random
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from padcollate._compat.numpy_private import cached_normal
from padcollate.structure.kinds import Batch

# For torch, NumPy and `random`. With one seed, their Mersenne Twisters would draw alike.
Seeds = tuple[int, ...]

_loaders = itertools.count()


class BaseSeed:
    """The text that all of one loader's draws come from."""

    def __init__(self, generator: torch.Generator | None) -> None:
        generator = generator or torch.default_generator
        drawn = torch.randint(2**62, (), generator=generator, device=generator.device)
        self._value = _hashed(int(drawn)).hex()
        # Until a program seeds it, torch has a random seed of 64 bits.
        self._is_unseeded = generator is torch.default_generator and torch.initial_seed() >= 2**32
        self._number = next(_loaders)

    @property
    def value(self) -> str:
        # A program that seeds torch only after it has made its loaders must be repeatable too.
        if self._is_unseeded and torch.initial_seed() < 2**32:
            self._value = _hashed(torch.initial_seed(), self._number).hex()
        self._is_unseeded = False
        return self._value

    @value.setter
    def value(self, value: str) -> None:
        self._value = value
        self._is_unseeded = False


def _hashed(*key: Any) -> bytes:
    return hashlib.blake2b(repr(key).encode(), digest_size=12).digest()


def pass_key(*facts: Any) -> bytes:
    """With a step's number, this decides its seeds."""
    return _hashed(*facts)


def seeds_for(key: bytes, step: int) -> Seeds:
    return struct.unpack("<3I", hashlib.blake2s(b"%b%d" % (key, step), digest_size=12).digest())


class SeededIndices(list[int]):
    """A batch's indices. A worker that unpickles them is about to read them, and is seeded.

    A wrapper around the dataset would hide it from `get_worker_info().dataset`.
    """

    def __init__(self, indices: list[int], seeds: Seeds) -> None:
        super().__init__(indices)
        self._seeds = seeds

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_worker, (list(self), self._seeds)


def _in_worker(indices: list[int], seeds: Seeds) -> list[int]:
    _seed(seeds)
    return indices


def read_seeded(batches: Iterator[Batch], seeds: Seeds) -> Batch:
    """Read one batch in this process, and leave the training loop's generators as they were."""
    torchs, pythons = torch.default_generator.get_state(), random.getstate()
    numpys, normal = get_bit_generator(), cached_normal()
    try:
        _seed(seeds)
        return next(batches)
    finally:
        torch.default_generator.set_state(torchs)
        random.setstate(pythons)
        set_bit_generator(numpys)
        if normal is not None:
            np.random.set_state(np.random.get_state(False) | {"has_gauss": 1, "gauss": normal})


def _seed(seeds: Seeds) -> None:
    torch.default_generator.manual_seed(seeds[0])
    set_bit_generator(_numpys_stand_in())
    np.random.seed(seeds[1])
    random.seed(seeds[2])


@functools.cache
def _numpys_stand_in() -> np.random.MT19937:
    """Swapping NumPy's generator is many times as fast as saving and restoring it."""
    return np.random.MT19937(0)
