"""Read every sample once, in this process or in workers."""

import os
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import chain, islice, zip_longest
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from padcollate._util.progress import track
from padcollate.check.observation import Observation, failure, observe
from padcollate.check.record import ScanRecord
from padcollate.check.refusals import Trial
from padcollate.streams.datasets import Stream
from padcollate.streams.source import is_iterable
from padcollate.structure.kinds import Batch, Sample, StreamBatch, inherits

Observe = Callable[[Any], Observation]

# A stream's usual samples are found among this many, which are held in memory.
_HEAD = 256
_CHUNK = 64
# An iterator that fails this many times in a row is assumed never to recover.
_MAX_CONSECUTIVE_FAILURES = 100


def is_dataset(value: Any) -> bool:
    return is_iterable(value) and not isinstance(value, str | bytes | os.PathLike | type)


def is_map_style(dataset: Any) -> bool:
    indexed = hasattr(dataset, "__getitem__") and isinstance(dataset, Sized)
    return indexed and not isinstance(dataset, IterableDataset)


def scan_with(
    collate: Callable[[list[Sample]], Batch],
    dataset: Any,
    workers: int,
    limit: int | None,
    progress: bool,
) -> tuple[ScanRecord, Callable[[list[Sample]], Batch]]:
    """Scan, and try each sample with `collate`. Also return it, with shapes for empty batches."""
    trial = Trial(collate)
    if is_map_style(_checked(dataset)):
        trial.choose_usual(scan(dataset, workers, limit, progress), dataset.__getitem__)
        record = scan(dataset, workers, limit, progress, trial)
    else:
        samples = islice(_read_stream(dataset), limit)
        head = list(islice(samples, _HEAD))
        trial.choose_usual(
            _recorded(_observed(head, observe), False, None, False), head.__getitem__
        )
        record = _recorded(_observed(chain(head, samples), trial), False, limit, progress)
    return record, trial.completed()


def _checked(dataset: Any) -> Any:
    if not is_dataset(dataset):
        raise TypeError(
            f"A dataset has __getitem__ and __len__, or __iter__, and this is {dataset!r:.80}. "
            "For a folder or manifest of audio, pass padcollate.audio.AudioFiles(path)."
        )
    return dataset


def scan(
    dataset: Any, workers: int, limit: int | None, progress: bool, observe: Observe = observe
) -> ScanRecord:
    total = limit
    observations: Iterable[Observation]
    if is_map_style(_checked(dataset)):
        total = min(len(dataset), limit or len(dataset))
        chunks = _Chunks(dataset, total, observe)
        observations = (
            chain.from_iterable(_loader(chunks, workers)) if workers else chunks.read(0, total)
        )
    elif workers and isinstance(dataset, IterableDataset):
        # Each worker would read the whole of a dataset that does not split itself.
        workers = workers if isinstance(dataset, Stream) else 1
        observations = _in_turn(_loader(_Shares(dataset), workers))
    else:
        observations = _observed(_read_stream(dataset), observe)
    return _recorded(islice(observations, limit), is_map_style(dataset), total, progress)


def _recorded(
    observations: Iterable[Observation], indexed: bool, total: int | None, progress: bool
) -> ScanRecord:
    record = ScanRecord(indexed=indexed)
    for observation in track(observations, "Reading samples", total, show=progress):
        record.add(observation)
    return record


class _Chunks:
    def __init__(self, dataset: Any, total: int, observe: Observe) -> None:
        self._observe = observe
        self._dataset = dataset
        self._total = total
        self._size = max(1, min(_CHUNK, total // _CHUNK))

    def __len__(self) -> int:
        return -(-self._total // self._size)

    def __getitem__(self, number: int) -> list[Observation]:
        return list(self.read(number * self._size, min((number + 1) * self._size, self._total)))

    def read(self, start: int, end: int) -> Iterator[Observation]:
        for index in range(start, end):
            try:
                observation = self._observe(self._dataset[index])
            except Exception as error:
                observation = failure(error, _file_at(self._dataset, index))
            yield observation


class _Shares(IterableDataset[tuple[int, list[Observation]]]):
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[tuple[int, list[Observation]]]:
        info, observations = get_worker_info(), _observed(_read_stream(self._dataset), observe)
        assert info is not None
        # A stream may look for its own attributes on `get_worker_info().dataset`.
        object.__setattr__(info, "dataset", self._dataset)
        while chunk := list(islice(observations, _CHUNK)):
            yield info.id, chunk


def _in_turn(chunks: Iterable[tuple[int, list[Observation]]]) -> Iterator[Observation]:
    """One sample from each worker in turn, as a DataLoader with batch_size=None gives them."""
    waiting: dict[int, list[Observation]] = {}
    for worker, chunk in chain(chunks, [(-1, [])]):
        if waiting and worker <= max(waiting):
            yield from filter(None, chain.from_iterable(zip_longest(*waiting.values())))
            waiting = {}
        waiting[worker] = chunk


def _file_at(dataset: Any, index: int) -> str | None:
    is_audio = inherits(type(dataset), "padcollate", "AudioFiles")
    return dataset._path_at(index) if is_audio else None


class _Failed(NamedTuple):
    error: Exception


def _read_stream(dataset: Any) -> Iterator[Any]:
    """Its samples, with a `_Failed` wherever reading one raised."""
    try:
        items = iter(dataset)
    except Exception as error:
        yield _Failed(error)
        return
    failures = 0
    while failures < _MAX_CONSECUTIVE_FAILURES:
        try:
            item, failures = next(items), 0
        except StopIteration:
            return
        except Exception as error:
            item, failures = _Failed(error), failures + 1
        yield from item if type(item) is StreamBatch else [item]


def _observed(samples: Iterable[Sample], observe: Observe) -> Iterator[Observation]:
    for sample in samples:
        try:
            observation = failure(sample.error) if type(sample) is _Failed else observe(sample)
        except Exception as error:
            observation = failure(error)
        yield observation


def _loader(dataset: Any, workers: int) -> DataLoader[Any]:
    return DataLoader(dataset, batch_size=None, num_workers=workers, collate_fn=_as_is)


def _as_is(value: Any) -> Any:
    return value
