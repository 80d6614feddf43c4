"""Seed the global random generators for each batch, in a worker or in the training process."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from padcollate._util.generators import KeptGenerators, Seeds, hashed, seed_generators
from padcollate.structure.kinds import Batch

_loaders = itertools.count()


class BaseSeed:
    """The text that all of one loader's draws come from."""

    def __init__(self, generator: torch.Generator | None) -> None:
        generator = generator or torch.default_generator
        drawn = torch.randint(2**62, (), generator=generator, device=generator.device)
        self._value = hashed(int(drawn)).hex()
        # Until a program seeds it, torch has a random seed of 64 bits.
        self._is_unseeded = generator is torch.default_generator and torch.initial_seed() >= 2**32
        self._number = next(_loaders)

    @property
    def value(self) -> str:
        # A program that seeds torch only after it has made its loaders must be repeatable too.
        if self._is_unseeded and torch.initial_seed() < 2**32:
            self._value = hashed(torch.initial_seed(), self._number).hex()
        self._is_unseeded = False
        return self._value

    @value.setter
    def value(self, value: str) -> None:
        self._value = value
        self._is_unseeded = False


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
    seed_generators(seeds)
    return indices


def read_seeded(batches: Iterator[Batch], seeds: Seeds) -> Batch:
    """Read one batch in this process, and leave the training loop's generators as they were."""
    with KeptGenerators():
        seed_generators(seeds)
        return next(batches)
