"""Read every sample once, here or in workers, and record a few numbers for each of its fields."""

import array
import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from padcollate._util.checks import checking_dataset
from padcollate._util.packed import Strings
from padcollate._util.progress import track
from padcollate.check.describe import ITEM, Fields, Signature, describe
from padcollate.errors import Advice
from padcollate.fields.sample_origin import file_of
from padcollate.sampling.lengths import Indices
from padcollate.streams.datasets import Stream
from padcollate.streams.source import is_iterable
from padcollate.structure.kinds import Kind, Sample, StreamBatch
from padcollate.structure.walk import FieldPath

_CHUNK = 64
# An iterator that fails this many times in a row is assumed never to recover.
_MAX_CONSECUTIVE_FAILURES = 100
# A cap on what is recorded. Samples keyed by an id would otherwise each add a field and a
# signature.
_MOST = 1000
_OVERFLOW = Signature(Kind.MAPPING, "dict", keys=frozenset(["..."]))


class Failure(NamedTuple):
    """What went wrong as a sample was read or collated."""

    # As in `Problem`.
    kind: str
    cause: str
    path: FieldPath = ()
    advice: Sequence[Advice] = ()
    # The exception's text and the sample's file, if it could not be read.
    message: str = ""
    file: str | None = None

    def key(self) -> Hashable:
        """It is the same for failures that differ only in their numbers."""
        return self.path, re.sub(r"\d[\d,]*", "", self.cause)


class Observation(NamedTuple):
    """What was learned from reading one sample, and from collating it if that was asked for."""

    fields: Fields
    file: str | None = None
    failure: Failure | None = None
    # Its length in each field that the collate function padded.
    padded_lengths: Mapping[FieldPath, int] = {}


Observe = Callable[[Sample], Observation]


def observe(sample: Sample) -> Observation:
    return Observation(describe(sample), file_of(sample))


class Group:
    """The samples in which a field has one signature. List items have an entry per item."""

    def __init__(self) -> None:
        self._indices = array.array("q")
        self._shapes = array.array("q")

    def __len__(self) -> int:
        return len(self._indices)

    def add(self, index: int, shape: tuple[int, ...]) -> None:
        self._indices.append(index)
        self._shapes.extend(shape)

    def indices(self) -> Indices:
        return np.frombuffer(self._indices, np.int64)

    def shapes(self) -> Indices:
        """`[count, rank]`."""
        return np.frombuffer(self._shapes, np.int64).reshape(len(self), -1)


class ScanRecord:
    """What a scan remembers of the samples."""

    def __init__(self, *, indexed: bool) -> None:
        self.indexed = indexed
        self.count = 0
        self.files = Strings()
        self.fields: dict[FieldPath, dict[Signature, Group]] = defaultdict(dict)
        # The index, lowest and highest number of each value that has finite numbers.
        self.extents: dict[FieldPath, Any] = defaultdict(functools.partial(array.array, "d"))
        # Pairs of an index and that sample's length in a batch.
        self.padded_lengths: dict[FieldPath, Any] = defaultdict(functools.partial(array.array, "q"))
        # The first failure of each sort, and the indices of all.
        self.failures: dict[Hashable, tuple[Failure, list[int]]] = {}
        self.messages: dict[int, str] = {}

    def add(self, observation: Observation) -> None:
        index = self.count
        self.count += 1
        self.files.append(observation.file or "")
        if failure := observation.failure:
            key = failure.key() if len(self.failures) < _MOST else None
            _, indices = self.failures.setdefault(key, (failure, []))
            indices.append(index)
            if failure.kind == "exception" and len(indices) <= _MOST:
                self.messages[index] = failure.message
        for path, length in observation.padded_lengths.items():
            self.padded_lengths[path].extend((index, length))
        self._add_fields(index, observation.fields)

    def _add_fields(self, index: int, fields: Fields) -> None:
        for path, (signature, shape, extent) in fields:
            if len(self.fields) >= _MOST and index and path not in self.fields:
                continue
            groups = self.fields[path]
            group = groups.get(signature)
            if group is None:
                is_crowded = len(groups) >= _MOST and signature.keys is not None
                group = groups.setdefault(_OVERFLOW if is_crowded else signature, Group())
            group.add(index, shape)
            if extent is not None and ITEM not in path:
                self.extents[path].extend((index, *extent))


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
    if record.indexed:
        limit = min(len(dataset), limit or len(dataset))
    elif not isinstance(dataset, IterableDataset):
        workers = 0
    elif not isinstance(dataset, Stream):
        # Each worker would read the whole of a dataset that does not split itself.
        workers = min(workers, 1)
    chunks: Iterable[list[Observation]] = _Chunks(dataset, limit, observe)
    if workers:
        chunks = DataLoader(chunks, None, num_workers=workers, collate_fn=list)  # type: ignore[arg-type]
    observations = islice(chain.from_iterable(chunks), limit)
    for observation in track(observations, "Reading samples", limit, show=progress):
        record.add(observation)
    return record


class _Chunks(IterableDataset[list[Observation]]):
    """This process's share of the observations, several at a time."""

    def __init__(self, dataset: Any, limit: int | None, observe: Observe) -> None:
        self._dataset = dataset
        self._limit = limit
        self._observe = observe

    def __iter__(self) -> Iterator[list[Observation]]:
        worker = 0
        workers = 1
        if info := get_worker_info():
            # A dataset may look for its own attributes on `get_worker_info().dataset`.
            object.__setattr__(info, "dataset", self._dataset)
            worker = info.id
            workers = info.num_workers
        if not is_map_style(self._dataset):
            observations = map(self._observed, islice(read_stream(self._dataset), self._limit))
            while chunk := list(islice(observations, _CHUNK)):
                yield chunk
            return
        # The loader takes a chunk from each worker in turn, which restores the order.
        indices = range(self._limit or 0)
        size = max(1, min(_CHUNK, len(indices) // _CHUNK))
        for start in indices[worker * size :: workers * size]:
            yield [self._observed(_read(self._dataset, i)) for i in indices[start : start + size]]

    def _observed(self, sample: Sample) -> Observation:
        if type(sample) is not Failure:
            try:
                return self._observe(sample)
            except Exception as error:
                sample = _failure(error)
        return Observation([], sample.file, sample)


def _failure(error: Exception, file: str | None = None) -> Failure:
    cause = f"reading raises {type(error).__name__}"
    return Failure("exception", cause, message=str(error)[:500], file=file)


def _read(dataset: Any, index: int) -> Sample:
    """A sample, or a `Failure` if reading it raised."""
    try:
        return _strictly(dataset.__getitem__, index)
    except Exception as error:
        # Only after a failure, since it loads the decoders.
        from padcollate.audio.corpora.files import AudioFiles, path_at

        return _failure(error, path_at(dataset, index) if isinstance(dataset, AudioFiles) else None)


def _strictly(read: Callable[[Any], Sample], argument: Any) -> Sample:
    token = checking_dataset.set(True)
    try:
        return read(argument)
    finally:
        checking_dataset.reset(token)


def read_stream(dataset: Any) -> Iterator[Sample]:
    """An iterable's samples, with a `Failure` wherever reading one raised."""
    try:
        items = iter(dataset)
    except Exception as error:
        yield _failure(error)
        return
    failures = 0
    while failures < _MAX_CONSECUTIVE_FAILURES:
        try:
            item = _strictly(next, items)
            failures = 0
        except StopIteration:
            return
        except Exception as error:
            item = _failure(error)
            failures += 1
        yield from item if type(item) is StreamBatch else [item]
