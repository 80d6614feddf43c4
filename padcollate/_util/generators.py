"""Seed the global random generators of torch, NumPy and `random`, and put them back afterwards."""

import functools
import hashlib
import random
import struct
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from padcollate._compat.numpy_private import cached_normal

# One for each generator. With the same seed, their Mersenne Twisters would draw alike.
Seeds = tuple[int, ...]


def hashed(*facts: Any) -> bytes:
    return hashlib.blake2b(repr(facts).encode(), digest_size=12).digest()


def seeds_for(key: bytes, number: int) -> Seeds:
    return struct.unpack("<3I", hashlib.blake2s(b"%b%d" % (key, number), digest_size=12).digest())


def seed_generators(seeds: Seeds) -> None:
    torch.default_generator.manual_seed(seeds[0])
    set_bit_generator(_numpys_stand_in())
    np.random.seed(seeds[1])
    random.seed(seeds[2])


class KeptGenerators:
    """A context in which `seed_generators` may be called, and the program's draws are unharmed."""

    def __enter__(self) -> None:
        self._torchs = torch.default_generator.get_state()
        self._pythons = random.getstate()
        self._numpys = get_bit_generator()
        self._normal = cached_normal()

    def __exit__(self, *error: object) -> None:
        torch.default_generator.set_state(self._torchs)
        random.setstate(self._pythons)
        set_bit_generator(self._numpys)
        if self._normal is not None:
            kept = {"has_gauss": 1, "gauss": self._normal}
            np.random.set_state(np.random.get_state(False) | kept)


@functools.cache
def _numpys_stand_in() -> np.random.MT19937:
    """Swapping NumPy's generator is many times as fast as saving and restoring it."""
    return np.random.MT19937(0)
