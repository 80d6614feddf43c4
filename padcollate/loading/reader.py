"""Read the batches that a `Loader` has chosen, in this process or in workers."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from padcollate._compat import torch_private
from padcollate.structure.kinds import Batch

# The options of `DataLoader` that say how batches are read, and not which.
_CHOOSING = ("dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")
_READING = inspect.signature(DataLoader).parameters.keys() - {*_CHOOSING, "generator"}


class Reader:
    """Keeps a plain `DataLoader` with the loader's options, and so its persistent workers."""

    def __init__(self) -> None:
        self._options: dict[str, Any] = {}
        self._source = _Source()
        self._generator = torch.Generator()
        # How many times it has started. Each start takes persistent workers from the one before.
        self.starts = 0

    def start(self, loader: Any, batches: Iterator[list[int]], seed: int) -> Iterator[Batch]:
        """The batches with these indices. `seed` becomes the workers' own."""
        self.starts += 1
        if not loader.num_workers and not loader.pin_memory:
            # torch's iterator would take as long as the seeding does.
            return map(torch_private.map_fetcher(loader.dataset, loader.collate_fn), batches)
        options = {name: getattr(loader, name) for name in _READING}
        if options != self._options:
            self._loader = DataLoader(
                loader.dataset, batch_sampler=self._source, generator=self._generator, **options
            )
            self._options = options
        self._source.batches = batches
        self._generator.manual_seed(seed)
        return iter(self._loader)

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, ()  # a copy starts its own workers


class _Source:
    """The batch sampler. Were it the reader, a reference cycle would keep the workers alive."""

    batches: Iterator[list[int]]

    def __iter__(self) -> Iterator[list[int]]:
        return self.batches
