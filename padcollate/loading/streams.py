"""Bucket and pack data that does not fit in memory."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from padcollate import _frames
from padcollate._options import check_choice, check_int
from padcollate.errors import CollateError
from padcollate.loading.sources import Source
from padcollate.loading.splitting import Splitter
from padcollate.rules import PackRows
from padcollate.sampling.bucketing import BucketLimits, BucketPlanner
from padcollate.sampling.lengths import Lengths, Namer, Oversized, as_lengths
from padcollate.sampling.packing import PackingLimits, PackingPlanner
from padcollate.sampling.plan import Random, random_for
from padcollate.structure.kinds import StreamBatch

Samples = Iterable[Any] | Callable[[], Iterable[Any]]

_WORKER_SLOTS = 512
_CHOSEN = -1


class Stream(IterableDataset[list[Any]]):
    def __init__(
        self, source: Source, length_fn: Callable[[Any], float], buffer_size: int, seed: int
    ) -> None:
        if not callable(length_fn):
            raise TypeError(f"length_fn must be a function of one sample, not {length_fn!r}.")
        self._source = source
        self._length_fn = length_fn
        self._buffer_size = check_int("buffer_size", buffer_size)
        self._seed = check_int("seed", seed, least=0)
        # Each worker's count of passes, then the chosen epoch. Workers hold copies of the stream,
        # so only shared memory carries these from one epoch to the next.
        self._epochs = torch.tensor([0] * _WORKER_SLOTS + [-1], device="cpu")
        self._share()

    @abstractmethod
    def _planner(self, lengths: Lengths, name: Namer) -> BucketPlanner | PackingPlanner: ...

    def set_epoch(self, epoch: int) -> None:
        """Choose the shuffle. Until this is called, each pass has a new one."""
        self._epochs[_CHOSEN] = check_int("epoch", epoch, least=0)

    def __iter__(self) -> Iterator[list[Any]]:
        if _frames.read_by_batching_loader():
            raise CollateError(StreamBatch.BATCHED_AGAIN)
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        random = random_for(self._seed, self._next_epoch(worker), self._source.rank(), worker)
        yield from self._batches(self._source.read(random, worker, workers), random)

    def _batches(self, samples: Iterator[Any], random: Random) -> Iterator[list[Any]]:
        buffer: list[Any] = []
        lengths: list[float] = []
        ended = False
        while not ended:
            held = len(buffer)
            with self._source.unsplit():
                buffer += islice(samples, self._buffer_size - held)
            ended = len(buffer) < self._buffer_size
            lengths += [self._length_fn(sample) for sample in buffer[held:]]
            name = _namer(buffer)
            planner = self._planner(as_lengths(lengths, name), name)
            plan = planner.plan(random, planner.pools)
            # The emptiest batch waits for more samples.
            waits = int(planner.fullness(plan).argmin()) if plan.batches > 1 and not ended else None
            for number in random.permutation(plan.batches).tolist():
                if number != waits:
                    yield StreamBatch(buffer[i] for i in plan.batch(number))
            left = [] if waits is None else plan.batch(waits)
            buffer[:], lengths[:] = [buffer[i] for i in left], [lengths[i] for i in left]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._share()

    def _share(self) -> None:
        with contextlib.suppress(RuntimeError):  # with no shared memory there are no workers
            self._epochs.share_memory_()

    def _next_epoch(self, worker: int) -> int:
        chosen, passes = int(self._epochs[_CHOSEN]), int(self._epochs[worker % _WORKER_SLOTS])
        self._epochs[worker % _WORKER_SLOTS] = passes + 1
        return passes if chosen < 0 else chosen


def _namer(buffer: list[Any]) -> Namer:
    return lambda index: f"the sample {buffer[index]!r:.120}"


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
        reader: Yields one file's samples. Workers and ranks then read different files.

    The other options are those of `BucketBatchSampler`.
    """

    def __init__(
        self,
        source: Samples,
        length_fn: Callable[[Any], float],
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
    ) -> None:
        self._limits = BucketLimits(
            budget, batch_size, multiple_of=multiple_of, boundaries=boundaries, oversized=oversized
        )
        super().__init__(Source(source, reader, shard), length_fn, buffer_size, seed)

    def _planner(self, lengths: Lengths, name: Namer) -> BucketPlanner:
        return BucketPlanner(lengths, self._limits, name)


class PackingStream(Stream):
    """Choose batches from a stream that fill `rows` rows of `capacity`.

    >>> [sum(map(len, batch)) for batch in PackingStream(["ab", "c", "de", "f"], len, 3)]
    [3, 3]

    `split=True` fills every row but the last, by cutting samples across rows. Each piece is a
    sample of its own, with all its per-token fields cut alike. The other options are those of
    `BucketStream` and `PackingBatchSampler`.
    """

    _split = False

    def __init__(
        self,
        source: Samples,
        length_fn: Callable[[Any], float],
        capacity: float,
        *,
        rows: int = 1,
        buffer_size: int = 10_000,
        seed: int = 0,
        shard: bool | None = None,
        reader: Callable[[Any], Iterable[Any]] | None = None,
        oversized: Oversized = "error",
        split: bool = False,
    ) -> None:
        self._limits = PackingLimits(capacity, rows, oversized)
        check_choice("split", split, (False, True))
        if split:
            self._split = True
            check_int("With split=True, capacity", self._limits.capacity)
            if oversized != "error":
                raise ValueError("With split=True no sample is too long. Leave oversized out.")
        super().__init__(Source(source, reader, shard), length_fn, buffer_size, seed)

    def rule(self, **options: Any) -> PackRows:
        """The `PackRows` that lays these batches out."""
        return self._limits.rule(options)

    def _batches(self, samples: Iterator[Any], random: Random) -> Iterator[list[Any]]:
        if not self._split:
            yield from super()._batches(samples, random)
            return
        splitter = Splitter(int(self._limits.capacity), self._limits.rows)
        while True:
            with self._source.unsplit():
                buffer = list(islice(samples, self._buffer_size))
            name = _namer(buffer)
            lengths = as_lengths([self._length_fn(sample) for sample in buffer], name)
            yield from splitter.fill(
                buffer, lengths, random.permutation(len(buffer)).tolist(), name
            )
            if len(buffer) < self._buffer_size:
                yield from splitter.finish()
                return

    def _planner(self, lengths: Lengths, name: Namer) -> PackingPlanner:
        return PackingPlanner(lengths, self._limits, name)
