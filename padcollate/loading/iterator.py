"""One pass of a `Loader`: read each batch, count it, and agree with the other ranks."""

import inspect
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset

from padcollate._compat import torch_private
from padcollate.frameworks import accelerate, lightning
from padcollate.loading.draws import SeededIndices, pass_key, read_seeded, seeds_for
from padcollate.loading.meeting import meeting_for
from padcollate.loading.progress import Progress
from padcollate.sampling.ranks import process_group
from padcollate.structure.kinds import Batch

_CHOOSING = {
    "dataset",
    "batch_size",
    "shuffle",
    "sampler",
    "batch_sampler",
    "drop_last",
    "generator",
}
# The options of `DataLoader` that say how batches are read, and not which.
_READING = [name for name in inspect.signature(DataLoader).parameters if name not in _CHOOSING]


class Reader:
    """Reads the batches that it is given, through a plain `DataLoader`. It keeps its workers."""

    def __init__(self, loader: Any) -> None:
        self.options = {name: getattr(loader, name) for name in _READING}
        self._generator = torch.Generator()
        # Not this object, since a reference cycle would keep the workers alive.
        self._source = _Source()
        self._loader = DataLoader(
            loader.dataset, batch_sampler=self._source, generator=self._generator, **self.options
        )

    def read(self, batches: Iterator[list[int]], seed: int) -> Iterator[Batch]:
        loader = self._loader
        if not loader.num_workers and not loader.pin_memory:
            # torch's iterator would take as long as the seeding does.
            return map(torch_private.map_fetcher(loader.dataset, loader.collate_fn), batches)
        self._source.batches = batches
        self._generator.manual_seed(seed)
        return iter(loader)


class _Source:
    batches: Iterator[list[int]]

    def __iter__(self) -> Iterator[list[int]]:
        return self.batches


class LoaderIterator:
    """What `iter(loader)` returns. Like torch's, it can go on after an error in a batch.

    It does nothing until its first batch, since Lightning chooses the epoch after `iter()`. That
    batch may be a peek. Only asking for another uses the epoch up, and needs the other ranks.
    """

    _status: accelerate.PassStatus | None = None
    _is_open = False

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._progress: Progress = loader._progress
        self._trainer = lightning.calling_trainer()
        self._is_begun = False
        self._has_failed = False

    def __iter__(self) -> "LoaderIterator":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Batch:
        if not self._is_open:
            self._open()
            # A trainer never peeks, and may never ask for a second batch.
            if self._trainer is not None or self._next >= len(self._own):
                self._begin()
        elif self._loads != self._progress.loads:
            raise RuntimeError(
                "A state was loaded in the middle of this loop. Leave it, and loop over the loader "
                "again."
            )
        elif not self._is_begun:
            self._begin()

        self._progress.reading = self._pass
        if self._next >= len(self._own):
            self._pass.has_ended = True
            self._close()
            raise StopIteration
        batch = self._read()
        self._pass.position = self._next
        return batch

    def __del__(self) -> None:
        if self._is_open:
            self._pass.is_held = False
            if self._progress.reading is self._pass:
                self._progress.reading = self._interrupted
            self._close()

    def _bookmark(self) -> Callable[[], None] | None:
        return self._pass.bookmark() if self._is_open else None

    def _open(self) -> None:
        loader, progress = self._loader, self._progress
        loader._follow_dataset()
        place = progress.schedule.ranks.place()
        if self._trainer is not None:
            lightning.check_ranks(self._trainer, place.world_size)
        self._meeting = meeting_for(place)
        self._interrupted = progress.held_pass()  # if this is a peek inside a loop
        self._pass = progress.upcoming()
        self._own: list[int] = progress.schedule.own(self._pass.steps).tolist()
        self._next = self._pass.position
        self._loads = progress.loads
        self._base_seed = progress.base_seed.value
        # With shard=False too, each rank draws its own numbers.
        job = process_group()
        self._rank = job.rank if job and progress.schedule.ranks.is_whole else place.rank or 0
        self._batches: Iterator[Batch] | None = None
        self._pass.is_held = self._is_open = True

        if self._meeting is not None:
            self._meeting.forget_failure()
        if loader._preparation is not None:
            remainder = progress.schedule.remainder(self._pass.steps)
            self._status = accelerate.PassStatus(self._pass, remainder)
        lightning.record_indices(loader.batch_sampler, map(self._pass.steps.plan.batch, self._own))

    def _begin(self) -> None:
        self._loader._check_unprepared_length()
        if self._meeting is not None:
            base_seed = self._meeting.agree(self._facts(), self._base_seed)
            # All take rank 0's, so that its state serves for all. Batches read ahead had another.
            if base_seed != self._base_seed:
                self._base_seed = self._progress.base_seed.value = base_seed
                if self._progress.arrives_in_order:
                    self._batches = None
        self._progress.follow(self._pass)
        self._is_begun = True

    def _facts(self) -> dict[str, Any]:
        """What every rank must have alike."""
        schedule, dataset = self._progress.schedule, self._loader.dataset
        subset = None
        if isinstance(dataset, Subset):
            subset = zlib.crc32(np.ascontiguousarray(dataset.indices, "<i8").data)
        return {
            "the number of samples": len(schedule.layout.lengths),
            **schedule.identity,
            **schedule.layout.settings(),
            "the digest of the Subset's indices": subset,
            "the epoch": self._pass.epoch,
            "the first step": self._pass.start,
            "the digest of the batches": self._pass.steps.digest,
        }

    def _read(self) -> Batch:
        loader, step = self._loader, self._next
        if self._has_failed and self._meeting is not None:
            self._meeting.forget_failure()
        self._has_failed = False
        # A peek in the middle of this pass takes persistent workers away from it.
        has_lost_workers = loader.persistent_workers and loader._reader_user != id(self)
        try:
            if self._batches is None or has_lost_workers:
                self._batches = None  # stop the workers first
                self._batches = self._start_reading(step)
            self._next += 1
            if loader.num_workers:
                batch = next(self._batches)
            else:
                batch = read_seeded(self._batches, seeds_for(self._key, step))
        except StopIteration as error:  # it would silently end the epoch
            raise RuntimeError("The dataset or collate function raised StopIteration.") from error
        except Exception as error:
            self._has_failed = True
            if self._meeting is not None:
                self._meeting.report_failure(error)
            raise
        return batch if loader._preparation is None else loader._preparation.moved(batch)

    def _start_reading(self, first: int) -> Iterator[Batch]:
        loader, running = self._loader, self._pass
        key = self._key = pass_key(
            self._base_seed, running.epoch, self._rank, running.earlier_steps
        )
        batches: Iterator[list[int]] = map(running.steps.plan.batch, self._own[first:])
        if loader.num_workers:
            batches = (
                SeededIndices(batch, seeds_for(key, step))
                for step, batch in enumerate(batches, first)
            )
        options = {name: getattr(loader, name) for name in _READING}
        if loader._reader is None or loader._reader.options != options:
            loader._reader = Reader(loader)
        loader._reader_user = id(self)
        reader: Reader = loader._reader
        return reader.read(batches, seeds_for(key, -1)[0])

    def _close(self) -> None:
        self._batches = None  # which stops the workers
        if self._status is not None:
            self._status.close()
            self._status = None
