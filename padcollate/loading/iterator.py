"""One pass of a `Loader`: read each batch, count it, and agree with the other ranks."""

import functools
import inspect
import warnings
import zlib
from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.utils.data import DataLoader, Subset, get_worker_info

from padcollate._compat import torch_private
from padcollate._util.generators import KeptGenerators, Seeds, hashed, seed_generators, seeds_for
from padcollate._util.loader_wrapper import Rewindable
from padcollate.collate import default_collate
from padcollate.collate.collator import is_own, may_draw
from padcollate.frameworks import accelerate, lightning
from padcollate.loading.columnar import ByColumns, by_columns, is_deterministic
from padcollate.loading.meeting import meeting_for
from padcollate.loading.progress import Progress
from padcollate.sampling.ranks import process_group
from padcollate.structure.kinds import Batch
from padcollate.structure.rates import note_batch_rate

# The options of `DataLoader` that say how batches are read, and not which.
_CHOOSING = ("batch_size", "shuffle", "sampler", "batch_sampler", "drop_last")
_READING = inspect.signature(DataLoader).parameters.keys() - {*_CHOOSING, "generator"}

# So many peeks in a row at a shuffled loader are probably meant as random batches.
_MANY_PEEKS = 20


class Reader:
    """Keeps a plain `DataLoader` with the loader's options, and so its persistent workers."""

    def __init__(self) -> None:
        self._options: dict[str, Any] = {}
        self._source = _Source()
        self._generator = torch.Generator()
        # How many times it has started. Each start takes persistent workers from the one before.
        self.starts = 0
        # Whether reading and collating may draw random numbers.
        self.may_draw = True

    def start(
        self, loader: Any, batches: Iterator[Any], seed: int, **changed: Any
    ) -> Iterator[Any]:
        """The batches with these indices. `seed` becomes the workers' own."""
        self.starts += 1
        options = {name: changed.get(name, getattr(loader, name)) for name in _READING}
        reading = _by_columns(options)
        self.may_draw = may_draw(reading["collate_fn"]) or not is_deterministic(reading["dataset"])
        if not loader.num_workers and not loader.pin_memory:
            # torch's iterator would take as long as the seeding does.
            fetch = torch_private.map_fetcher(reading["dataset"], reading["collate_fn"])
            return map(fetch, batches)
        if options != self._options or not loader.persistent_workers:
            self._loader = DataLoader(
                batch_sampler=self._source, generator=self._generator, **reading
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


def _by_columns(options: dict[str, Any]) -> dict[str, Any]:
    """A DataLoader's options, with a dataset that reads whole columns if it and the collate can."""
    dataset, collate = options["dataset"], options["collate_fn"]
    # A user's function or subclass may need a list of samples.
    is_ours = collate is default_collate or is_own(collate)
    if not is_ours or (columnar := by_columns(dataset)) is dataset:
        return options
    if not options["num_workers"]:
        return options | {"dataset": columnar}
    start = functools.partial(start_worker, dataset, options["worker_init_fn"])
    return options | {"dataset": ByColumns(dataset), "worker_init_fn": start}


def start_worker(dataset: Any, worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    """Let the user's code find its own dataset in `get_worker_info()`."""
    object.__setattr__(get_worker_info(), "dataset", dataset)
    if worker_init_fn is not None:
        worker_init_fn(worker)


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


class PassIterator(Rewindable):
    """What `iter(loader)` returns.

    It does nothing until its first batch, since Lightning chooses the epoch after `iter()`. That
    batch may be a peek. Only asking for another uses the epoch up.
    """

    _pass: Any
    _status: accelerate.PassStatus | None = None
    _is_open = False

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._progress = loader._progress
        self._trainer = lightning.calling_trainer()
        self._is_begun = False

    def __iter__(self) -> "PassIterator":
        return self

    def __next__(self) -> Batch:
        if not self._is_open:
            self._hold()
            begins = self._counts_at_once()
        elif self._loads != self._progress.loads:
            raise RuntimeError(
                "A state was loaded in the middle of this loop. Leave it, and loop over the loader "
                "again."
            )
        else:
            begins = not self._is_begun and not self._progress.is_in_first_step
        if begins:
            self._begin()
            self._is_begun = True
        self._progress.reading = self._pass
        batch = accelerate.on_device(self._loader, self._next_batch())
        if self._loader._rate is not None:
            note_batch_rate(batch, self._loader._rate)
        return batch

    def __del__(self) -> None:
        if self._is_open:
            self._pass.is_held = False
            if self._progress.reading is self._pass:
                self._progress.reading = self._interrupted
            self._close()

    @abstractmethod
    def _open(self) -> None:
        """Make `_pass`."""

    @abstractmethod
    def _counts_at_once(self) -> bool:
        """Whether the first batch cannot be a peek."""

    @abstractmethod
    def _begin(self) -> None:
        """Use the epoch up."""

    @abstractmethod
    def _next_batch(self) -> Batch: ...

    def _hold(self) -> None:
        progress = self._progress
        self._interrupted = progress.held_pass()  # if this is a peek inside a loop
        self._loads = progress.loads
        self._open()
        if accelerate.is_prepared(self._loader):
            self._status = accelerate.PassStatus(self._pass)
        self._pass.is_held = self._is_open = True
        progress.peeks += 1
        if progress.peeks == _MANY_PEEKS and self._loader._shuffles:
            warnings.warn(
                "next(iter(loader)) gives the same batch every time, since a peek uses up no "
                "epoch. For other batches, loop over the loader, or keep one iterator.",
                stacklevel=3,
            )

    def _bookmark(self) -> Callable[[], None] | None:
        return self._pass.bookmark() if self._is_open else None

    def _end(self) -> NoReturn:
        self._pass.has_ended = True
        self._close()
        raise StopIteration

    def _close(self) -> None:
        if self._status is not None:
            self._status.close()
            self._status = None


class LoaderIterator(PassIterator):
    """A pass over a map-style dataset. Like torch's, it can go on after an error in a batch."""

    _progress: Progress
    _start = 0  # the number of the reader's start that was for this pass

    def __len__(self) -> int:
        return len(self._loader)

    def _counts_at_once(self) -> bool:
        # A trainer never peeks, and may never ask for a second batch.
        return self._trainer is not None or self._next >= len(self._own)

    def _next_batch(self) -> Batch:
        if self._next >= len(self._own):
            self._end()
        batch = self._read()
        self._pass.position = self._next
        return batch

    def _open(self) -> None:
        loader, progress = self._loader, self._progress
        loader._follow_dataset()
        place = progress.schedule.ranks.place()
        if self._trainer is not None:
            lightning.check_ranks(self._trainer, place.world_size)
        self._meeting = meeting_for(place)
        self._pass = progress.upcoming()
        self._own: list[int] = progress.schedule.own(self._pass.steps).tolist()
        self._indices_of = progress.schedule.indices_of(self._pass.steps)
        self._next = self._pass.position
        self._base_seed = progress.base_seed.value
        # With shard=False too, each rank draws its own numbers.
        job = process_group()
        self._rank = job.rank if job and progress.schedule.ranks.is_whole else place.rank or 0
        self._batches: Iterator[Batch] | None = None
        if accelerate.is_prepared(loader):
            self._pass.remainder = progress.schedule.remainder(self._pass.steps)
        lightning.record_indices(loader.batch_sampler, map(self._indices_of, self._own))

    def _begin(self) -> None:
        accelerate.check_unprepared_length(self._loader)
        if self._meeting is not None:
            base_seed = self._meeting.agree(self._facts(), self._base_seed)
            # All take rank 0's, so that its state serves for all. Batches read ahead had another.
            if base_seed != self._base_seed:
                self._base_seed = self._progress.base_seed.value = base_seed
                if self._progress.arrives_in_order:
                    self._batches = None
        self._progress.follow(self._pass)

    def _facts(self) -> dict[str, Any]:
        """What every rank must have alike."""
        schedule, dataset = self._progress.schedule, self._loader.dataset
        subset = None
        if isinstance(dataset, Subset):  # ranks may have split a dataset with different seeds
            subset = zlib.crc32(repr(list(dataset.indices[:100])).encode())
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
        loader = self._loader
        if self._meeting is not None:
            self._meeting.forget_failure()
        # A peek in the middle of this pass takes persistent workers away from it.
        has_lost_workers = loader.persistent_workers and self._start != loader._reader.starts
        if self._batches is None or has_lost_workers:
            self._batches = self._start_reading()
        try:
            if loader.num_workers or not self._may_draw:
                batch = next(self._batches)
            else:
                with KeptGenerators():  # the training loop's are left as they were
                    seed_generators(seeds_for(self._key, self._next))
                    batch = next(self._batches)
        except Exception as error:
            self._next += 1  # the batch is left behind
            if loader.timeout:
                self._batches = None  # or it might still come, in the place of the next
            if self._meeting is not None:
                self._meeting.report_failure(error)
            if isinstance(error, StopIteration):  # it would silently end the epoch
                raise RuntimeError("A dataset or collate function raised StopIteration.") from error
            raise
        except KeyboardInterrupt:
            self._batches = None  # if the loop goes on, the batch is read again
            raise
        self._next += 1
        return batch

    def _start_reading(self) -> Iterator[Batch]:
        loader, running, first = self._loader, self._pass, self._next
        key = hashed(self._base_seed, running.epoch, self._rank, running.earlier_steps)
        indices: Iterator[list[int]] = map(self._indices_of, self._own[first:])
        if loader.num_workers:
            numbered = enumerate(indices, first)
            indices = (SeededIndices(batch, seeds_for(key, step)) for step, batch in numbered)
        batches: Iterator[Batch] = loader._reader.start(loader, indices, seeds_for(key, -1)[0])
        self._key = key
        self._may_draw = loader._reader.may_draw
        self._start = loader._reader.starts
        return batches

    def _close(self) -> None:
        self._batches = None  # which stops the workers
        super()._close()
