"""Read the batches that a `Loader` has chosen, in this process or in workers."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from padcollate._compat import torch_private
from padcollate._util.generators import Seeds, seed_generators

# The options of `DataLoader` that say how batches are read, and not which.
_CHOOSING = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")
_READING = inspect.signature(DataLoader).parameters.keys() - {*_CHOOSING, "generator"}


class Reader:
    """Keeps a plain `DataLoader` with the loader's options, and so its persistent workers."""

    def __init__(self) -> None:
        self._options: dict[str, Any] = {}
        self._source = _Source()
        self._generator = torch.Generator()
        # How many times it has started. Each start takes persistent workers from the one before.
        self.starts = 0

    def start(
        self, loader: Any, batches: Iterator[Any], seed: int, **changed: Any
    ) -> Iterator[Any]:
        """The batches with these indices. `seed` becomes the workers' own."""
        self.starts += 1
        options = {name: changed.get(name, getattr(loader, name)) for name in _READING}
        if not loader.num_workers and not loader.pin_memory:
            # torch's iterator would take as long as the seeding does.
            fetch = torch_private.map_fetcher(options["dataset"], options["collate_fn"])
            return map(fetch, batches)
        if options != self._options:
            self._loader = DataLoader(
                batch_sampler=self._source, generator=self._generator, **options
            )
            self._options = options
        self._source.batches = batches
        self._generator.manual_seed(seed)
        return iter(self._loader)

    def forget_workers(self) -> None:
        """Have the next pass start new ones."""
        self._options = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, ()  # a copy starts its own workers


class _Source:
    """The batch sampler. Were it the reader, a reference cycle would keep the workers alive."""

    batches: Iterator[list[int]]

    def __iter__(self) -> Iterator[list[int]]:
        return self.batches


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
