"""Seed the global random generators of torch, NumPy and `random`, and put them back afterwards."""

import functools
import hashlib
import random
import struct
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from padcollate._compat.numpy_private import cached_normal, has_seed_sequence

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


def start_generators(seeds: Seeds) -> None:
    """Seed them for draws that go on later, in a way that `reseed_untouched` can recognise."""
    torch.default_generator.manual_seed(seeds[0])
    set_bit_generator(np.random.MT19937(seeds[1]))
    random.seed(seeds[2])
    random.gauss(0, 1)  # this keeps a second value, which seeding clears


def reseed_untouched(first: Seeds, seeds: Seeds) -> None:
    """Seed those that nothing else has seeded since `start_generators(first)`."""
    if torch.initial_seed() == first[0]:
        torch.default_generator.manual_seed(seeds[0])
    if has_seed_sequence():
        np.random.seed(seeds[1])
    if random.getstate()[-1] is not None:
        random.seed(seeds[2])


class KeptGenerators:
    """The generators as they are now. As a context, it puts them back at its end."""

    def __init__(self) -> None:
        self._torchs = torch.default_generator.get_state()
        self._pythons = random.getstate()
        self._numpys = get_bit_generator()
        self._normal = cached_normal()

    def restore(self) -> None:
        torch.default_generator.set_state(self._torchs)
        random.setstate(self._pythons)
        set_bit_generator(self._numpys)
        if self._normal is not None:
            kept = {"has_gauss": 1, "gauss": self._normal}
            np.random.set_state(np.random.get_state(False) | kept)

    def digest(self) -> bytes:
        """It changes with any draw. It takes many times as long as keeping them does."""
        numpys: Any = self._numpys.state["state"]
        words = self._torchs.numpy().tobytes(), numpys["key"].tobytes()
        return hashed(*words, numpys["pos"], self._pythons)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.restore()


@functools.cache
def _numpys_stand_in() -> np.random.MT19937:
    """Swapping NumPy's generator is many times as fast as saving and restoring it."""
    return np.random.MT19937(0)
