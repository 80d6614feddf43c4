"""Bucket and pack data that does not fit in memory."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset

from padcollate._util.checks import check_choice, check_int
from padcollate.frameworks import torchdata
from padcollate.rules import PackRows
from padcollate.sampling.lengths import Oversized
from padcollate.sampling.planners.packing import PackingLimits
from padcollate.sampling.sizes import BucketLimits
from padcollate.streams.batchers import Batcher, PlannedBatcher, bucketed, packed
from padcollate.streams.iterator import (
    CHOSEN,
    CHOSEN_FOR,
    ReplayedIterator,
    StreamIterator,
)
from padcollate.streams.pass_reader import Recipe
from padcollate.streams.source import StreamSource
from padcollate.streams.splitting import Splitter
from padcollate.streams.worker_state import WORKER_SLOTS, shared
from padcollate.structure.kinds import Sample

Samples = Iterable[Any] | Callable[[], Iterable[Any]]


class Stream(IterableDataset[list[Any]]):
    def __init__(
        self,
        source: StreamSource,
        length_fn: Callable[[Sample], float],
        buffer_size: int,
        seed: int,
    ) -> None:
        if not callable(length_fn):
            raise TypeError(f"length_fn must be a function of one sample, not {length_fn!r}.")
        self._source = source
        self._length_fn = length_fn
        self._buffer_size = check_int("buffer_size", buffer_size)
        self._seed = check_int("seed", seed, least=0)
        self._epochs = shared(torch.tensor([0] * WORKER_SLOTS + [-1, 0], device="cpu"))

    @abstractmethod
    def _batcher(self) -> Batcher: ...

    @abstractmethod
    def _settings(self) -> dict[str, Any]: ...

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's shuffle. Each pass after it has the next epoch's."""
        self._epochs[CHOSEN] = epoch = check_int("epoch", epoch, least=0)
        self._epochs[CHOSEN_FOR] = self._source.passes.number(0)
        self._source.set_epoch(epoch)

    def __iter__(self) -> Iterator[list[Any]]:
        options = (self._buffer_size, self._seed, self._settings(), self._epochs)
        batches = StreamIterator(Recipe(self._source, self._length_fn, self._batcher, *options))
        return ReplayedIterator(batches) if torchdata.is_restoring_by_replay() else batches

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        shared(self._epochs)


class BucketStream(Stream):
    """Batch a stream by length, for `DataLoader(stream, batch_size=None, collate_fn=...)`.

    >>> sorted(BucketStream(["a", "bbbb", "ccc"], len, budget=4))
    [['a'], ['bbbb'], ['ccc']]

    Args:
        source: An iterable, or a function that returns one. Every worker reads all of it and keeps
            its share, so it must give each the same order. With `reader`, a list of files.
        length_fn: Gives one sample's length.
        buffer_size: The most samples that one worker holds.
        shard: False if the source already splits itself between ranks and workers.
        reader: Yields one file's samples. Workers and ranks then read different files. With fewer
            files than workers, the workers that share a file take its samples in turn.
        forward_epoch: True calls `set_epoch` on the source, or on the reader, before each pass.
            With several ranks, or workers that get the same seeds in every pass, that epoch changes
            only when you call the stream's `set_epoch`, and a warning says so. False says that you
            set the source's epoch yourself. If this is unset and the source has `set_epoch`, the
            second pass warns.
        interleave: How many of its files a worker keeps open. It takes their samples in turn, so
            that batches mix files, and when one ends the next takes its place. A worker mixes only
            its own files, so you need several for each worker of each rank.
        rank, world_size: Shard as this rank of so many, whatever the process group.

    The other options are those of `BucketBatchSampler`.

    **How a source is shared out**

    - A set is sorted first. One that cannot be sorted is refused wherever processes could disagree
      about its order.
    - A streaming `datasets` table splits itself between ranks only after `split_dataset_by_node`.
      Without that call all ranks would get the same samples, which gives a warning. After it,
      `shard=True` or `rank` is an error.
    - Any other source that splits itself needs `shard=False`. With `shard=True`, or behind a
      wrapper, it is shared out as an ordinary iterable is.
    - With `shard=False`, a list, array or other container is taken to be this rank's own. It is
      shared out between the workers, unless a `worker_init_fn` has made it shorter.
    - Unless the source splits itself, `get_worker_info()` returns None inside it. A source that
      fails on that is started again as worker 0 of 1, with a `seed` that all workers share and that
      changes with each epoch.
    - It is an error if a source that gave samples before is empty, or if two workers find different
      numbers of samples in it. Different orders of the same number cannot be detected.

    **Resuming**

    Under torchdata's `StatefulDataLoader` a stream resumes at the exact batch, given the same
    numbers of workers and ranks. The state is that of the stream's iterator. It is JSON with
    `version` 2, and version 1 also loads. It holds no samples: it records where the current buffer
    began, and where the few samples held over from earlier buffers came from. Those are read again,
    and the samples passed on the way are neither measured nor collated. How much is read depends on
    the source:

    - For a list of files, it is the files that those samples came from, each from its start.
    - For a source with `state_dict` and `load_state_dict`, such as a streaming `datasets` table, it
      is the buffer and a short stretch before each held sample. A `map(batched=True)` repeats a
      whole batch for each stretch. The source's state must be JSON of at most 100 kB, and is loaded
      into a deep copy of the source, for one pass. If that fails, or gives other samples, the
      source is read from its start.
    - Any other source is read from its start. So is a table after `shuffle()`, because its state
      leaves out its shuffle buffer.

    A resume has these conditions:

    - The source must give the same samples in the same order for the same epoch. In a worker it may
      draw from the global random generators if nothing else does, but finished files are then read
      again.
    - The source should take its epoch from `set_epoch`. One that counts its own epochs is not
      restored by a checkpoint from between two epochs.
    - A state from a stream with other options or file names is an error, though the folder that
      holds all the files may move. So is a buffer whose lengths have changed. Where all lengths are
      equal, changed contents give a warning.
    - Each rank has its own state. Another rank's works too, as when a trainer saves only rank 0's:
      the stream then plans every batch from the start of the epoch to find its place. With several
      workers that is an error once one of them has run out of samples, and under `even_steps` it is
      always an error.
    - A checkpoint from release 0.1.0 has no state, so torchdata replays its batches. If it is from
      a later epoch than the first, call `set_epoch` before resuming.
    """

    def __init__(
        self,
        source: Samples,
        length_fn: Callable[[Sample], float],
        *,
        budget: float | None = None,
        batch_size: int | None = None,
        buffer_size: int = 10_000,
        seed: int = 0,
        shard: bool | None = None,
        reader: Callable[[Any], Iterable[Any]] | None = None,
        multiple_of: int | None = None,
        boundaries: Iterable[float] | None = None,
        oversized: Oversized = "error",
        forward_epoch: bool | None = None,
        interleave: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._limits = BucketLimits(
            budget, batch_size, multiple_of=multiple_of, boundaries=boundaries, oversized=oversized
        )
        samples = StreamSource(
            source,
            reader,
            interleave=interleave,
            forward_epoch=forward_epoch,
            shard=shard,
            rank=rank,
            world_size=world_size,
        )
        super().__init__(samples, length_fn, buffer_size, seed)

    def _batcher(self) -> Batcher:
        return PlannedBatcher(functools.partial(bucketed, self._limits))

    def _settings(self) -> dict[str, Any]:
        return {"stream": "bucket", **dataclasses.asdict(self._limits)}


class PackingStream(Stream):
    """Choose batches from a stream that fill `rows` rows of `capacity`.

    >>> [sum(map(len, batch)) for batch in PackingStream(["ab", "c", "de", "f"], len, 3)]
    [3, 3]

    `split=True` fills every row but each worker's last, by cutting samples across rows. Each piece
    is a sample of its own. Fields whose first axis has the sample's length throughout the buffer
    are cut alike, and the others, text included, are copied to each piece.

    The other options are those of `BucketStream` and `PackingBatchSampler`.
    """

    def __init__(
        self,
        source: Samples,
        length_fn: Callable[[Sample], float],
        capacity: float,
        *,
        rows: int = 1,
        buffer_size: int = 10_000,
        seed: int = 0,
        shard: bool | None = None,
        reader: Callable[[Any], Iterable[Any]] | None = None,
        oversized: Oversized = "error",
        forward_epoch: bool | None = None,
        split: bool = False,
        interleave: int = 1,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._limits = PackingLimits(capacity, rows, oversized)
        check_choice("split", split, (False, True))
        self._split = bool(split)
        if split:
            check_int("With split=True, capacity", self._limits.capacity)
            if oversized != "error":
                raise ValueError("With split=True no sample is too long. Leave oversized out.")
        samples = StreamSource(
            source,
            reader,
            interleave=interleave,
            forward_epoch=forward_epoch,
            shard=shard,
            rank=rank,
            world_size=world_size,
        )
        super().__init__(samples, length_fn, buffer_size, seed)

    def rule(self, **options: Any) -> PackRows:
        """The `PackRows` that lays these batches out."""
        return self._limits.rule(options)

    def _batcher(self) -> Batcher:
        if self._split:
            return Splitter(int(self._limits.capacity), self._limits.rows)
        return PlannedBatcher(functools.partial(packed, self._limits))

    def _settings(self) -> dict[str, Any]:
        return {"stream": "packing", **dataclasses.asdict(self._limits), "split": self._split}
