"""Read every sample once, here or in workers, and record a few numbers for each of its fields."""

import array
import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from padcollate._util.checks import checking_dataset
from padcollate._util.packed import Strings
from padcollate._util.progress import track
from padcollate.check.describe import ITEM, Observation, Refusal, Signature, observe
from padcollate.sampling.lengths import Indices
from padcollate.streams.datasets import Stream
from padcollate.streams.source import is_iterable
from padcollate.structure.kinds import Kind, Sample, StreamBatch
from padcollate.structure.walk import FieldPath

Observe = Callable[[Any], Observation]

_CHUNK = 64
# An iterator that fails this many times in a row is assumed never to recover.
_MAX_CONSECUTIVE_FAILURES = 100
# A cap on what is recorded. Samples keyed by an id would otherwise each add a field and a
# signature.
_MOST = 1000
_OVERFLOW = Signature(Kind.MAPPING, "dict", keys=frozenset(["..."]))


class Group:
    """The samples in which a field has one signature. List items have an entry per item."""

    def __init__(self) -> None:
        self.count = 0
        self._runs = array.array("q")  # the start and end of each run of indices
        self._shapes = array.array("q")

    def add(self, index: int, shape: tuple[int, ...] = ()) -> None:
        runs = self._runs
        if runs and runs[-1] == index:
            runs[-1] = index + 1
        else:
            runs.extend((index, index + 1))
        if shape:
            self._shapes.extend(shape)
        self.count += 1

    def indices(self) -> Indices:
        starts, ends = np.array(self._runs, np.int64).reshape(-1, 2).T
        sizes = ends - starts
        indices: Indices = np.repeat(ends - sizes.cumsum(), sizes) + np.arange(self.count)
        return indices

    def shapes(self) -> Indices:
        """`[count, rank]`."""
        return np.frombuffer(self._shapes, np.int64).reshape(self.count, -1)


class ScanRecord:
    """What a scan remembers of the samples."""

    def __init__(self, *, indexed: bool) -> None:
        self.indexed = indexed
        self.count = 0
        self.fields: dict[FieldPath, dict[Signature, Group]] = {}
        # The index, lowest and highest number of each value that has finite numbers.
        self.extents: dict[FieldPath, Any] = defaultdict(functools.partial(array.array, "d"))
        # By exception type.
        self.failed: dict[str, Group] = {}
        self.messages: dict[int, str] = {}
        self.refused: dict[tuple[FieldPath, str], tuple[Refusal, Group]] = {}
        self.rounded: set[FieldPath] = set()
        # Pairs of an index and that sample's length in a batch.
        self.padded_lengths: dict[FieldPath, Any] = defaultdict(functools.partial(array.array, "q"))
        self.files = Strings()

    def add(self, observation: Observation) -> None:
        index = self.count
        self.count += 1
        self.files.append(observation.file or "")
        self.rounded |= observation.rounded
        if observation.error:
            name, message = observation.error
            group = self.failed.setdefault(name, Group())
            group.add(index)
            if group.count <= _MOST:
                self.messages[index] = message
        if observation.refusal:
            key = cause_of(observation.refusal) if len(self.refused) < _MOST else ((), "")
            self.refused.setdefault(key, (observation.refusal, Group()))[1].add(index)
        for path, length in observation.padded_lengths.items():
            self.padded_lengths[path].extend((index, length))
        self._add_fields(index, observation)

    def _add_fields(self, index: int, observation: Observation) -> None:
        for path, (signature, shape, extent) in observation.fields:
            groups = self.fields.get(path)
            if groups is None:
                if len(self.fields) >= _MOST and index:
                    continue
                groups = self.fields[path] = {}
            found = groups.get(signature)
            if found is None:
                crowded = len(groups) >= _MOST and signature.keys is not None
                found = groups.setdefault(_OVERFLOW if crowded else signature, Group())
            found.add(index, shape)
            if extent is not None and ITEM not in path:
                self.extents[path].extend((index, *extent))


def cause_of(refusal: Refusal) -> tuple[FieldPath, str]:
    """A key that is the same for refusals that differ only in their numbers."""
    return refusal.path, re.sub(r"\d[\d,]*", "", refusal.cause)


def is_dataset(value: Any) -> bool:
    return is_iterable(value) and not isinstance(value, str | bytes | os.PathLike | type)


def is_map_style(dataset: Any) -> bool:
    indexed = hasattr(dataset, "__getitem__") and isinstance(dataset, Sized)
    return indexed and not isinstance(dataset, IterableDataset)


def scan(
    dataset: Any, workers: int, limit: int | None, progress: bool, observe: Observe = observe
) -> ScanRecord:
    """Read up to `limit` samples, and record what `observe` makes of each."""
    record = ScanRecord(indexed=is_map_style(dataset))
    observations: Iterable[Observation]
    if record.indexed:
        limit = min(len(dataset), limit or len(dataset))
    elif not isinstance(dataset, IterableDataset):
        workers = 0
    elif not isinstance(dataset, Stream):
        # Each worker would read the whole of a dataset that does not split itself.
        workers = min(workers, 1)
    if workers:
        chunks = _Chunks(dataset, limit or 0, observe)
        loader = DataLoader(chunks, batch_size=None, num_workers=workers, collate_fn=list)
        observations = chain.from_iterable(loader)
    elif record.indexed:
        observations = _observed(_read_indices(dataset, range(limit or 0)), observe)
    else:
        observations = _observed(read_stream(dataset), observe)
    for observation in track(islice(observations, limit), "Reading samples", limit, show=progress):
        record.add(observation)
    return record


class _Chunks(IterableDataset[list[Observation]]):
    """A worker's observations, several at a time. `total` applies to a map-style dataset."""

    def __init__(self, dataset: Any, total: int, observe: Observe) -> None:
        self._dataset = dataset
        self._total = total
        self._observe = observe

    def __iter__(self) -> Iterator[list[Observation]]:
        info = get_worker_info()
        assert info is not None
        # A dataset may look for its own attributes on `get_worker_info().dataset`.
        object.__setattr__(info, "dataset", self._dataset)
        if is_map_style(self._dataset):
            # The loader takes a chunk from each worker in turn, which restores the order.
            size = max(1, min(_CHUNK, self._total // _CHUNK))
            for start in range(info.id * size, self._total, info.num_workers * size):
                indices = range(start, min(start + size, self._total))
                yield list(_observed(_read_indices(self._dataset, indices), self._observe))
        else:
            observations = _observed(read_stream(self._dataset), self._observe)
            while chunk := list(islice(observations, _CHUNK)):
                yield chunk


class _Failed(NamedTuple):
    """Stands for a sample that could not be read."""

    error: Exception
    file: str | None = None


def _read_indices(dataset: Any, indices: range) -> Iterator[Sample]:
    for index in indices:
        try:
            sample = _strictly(dataset.__getitem__, index)
        except Exception as error:
            sample = _Failed(error, _file_at(dataset, index))
        yield sample


def _strictly(read: Callable[[Any], Sample], argument: Any) -> Sample:
    token = checking_dataset.set(True)
    try:
        return read(argument)
    finally:
        checking_dataset.reset(token)


def _file_at(dataset: Any, index: int) -> str | None:
    # Only after a failure, since it loads the decoders.
    from padcollate.audio.corpora.files import AudioFiles, path_at

    if isinstance(dataset, AudioFiles):
        return path_at(dataset, index)
    return None


def read_stream(dataset: Any) -> Iterator[Sample]:
    """An iterable's samples, with a `_Failed` wherever reading one raised."""
    try:
        items = iter(dataset)
    except Exception as error:
        yield _Failed(error)
        return
    failures = 0
    while failures < _MAX_CONSECUTIVE_FAILURES:
        try:
            item, failures = _strictly(next, items), 0
        except StopIteration:
            return
        except Exception as error:
            item, failures = _Failed(error), failures + 1
        yield from item if type(item) is StreamBatch else [item]


def _observed(samples: Iterable[Sample], observe: Observe) -> Iterator[Observation]:
    for sample in samples:
        if type(sample) is not _Failed:
            try:
                observation = observe(sample)
            except Exception as error:
                sample = _Failed(error)
        if type(sample) is _Failed:
            cause = type(sample.error).__name__, str(sample.error)[:500]
            observation = Observation([], sample.file, cause)
        yield observation
