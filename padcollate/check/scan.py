"""Read every sample once, in this process or in workers."""

import os
from collections.abc import Iterable, Iterator, Sized
from itertools import chain, islice, zip_longest
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from padcollate._progress import track
from padcollate.check.observe import Observation, failure, observe
from padcollate.check.record import ScanRecord
from padcollate.loading.sources import asks_for_worker, is_iterable
from padcollate.loading.streams import Stream
from padcollate.structure.kinds import StreamBatch

_CHUNK = 64
# An iterator that fails this many times in a row is taken never to recover.
_HOPELESS = 100


def is_dataset(value: Any) -> bool:
    return is_iterable(value) and not isinstance(value, str | bytes | os.PathLike | type)


def is_map_style(dataset: Any) -> bool:
    indexed = hasattr(dataset, "__getitem__") and isinstance(dataset, Sized)
    return indexed and not isinstance(dataset, IterableDataset)


def scan(dataset: Any, workers: int, limit: int | None, progress: bool) -> ScanRecord:
    if not is_dataset(dataset):
        raise TypeError(
            f"A dataset has __getitem__ and __len__, or __iter__, and this is {dataset!r:.80}. "
            "For a folder or manifest of audio, pass padcollate.audio.AudioFiles(path)."
        )
    total = limit
    observations: Iterable[Observation]
    if is_map_style(dataset):
        total = min(len(dataset), limit or len(dataset))
        chunks = _Chunks(dataset, total)
        observations = (
            chain.from_iterable(_loader(chunks, workers)) if workers else chunks.read(0, total)
        )
    elif workers and (isinstance(dataset, Stream) or asks_for_worker(dataset)):
        observations = _in_turn(_loader(_Shares(dataset), workers))
    else:
        # Each worker would read the whole of a stream that does not split itself.
        observations = _streamed(dataset)
    record = ScanRecord(indexed=is_map_style(dataset))
    for observation in track(islice(observations, limit), "Reading samples", total, show=progress):
        record.add(observation)
    return record


class _Chunks:
    def __init__(self, dataset: Any, total: int) -> None:
        self._dataset = dataset
        self._total = total
        self._size = max(1, min(_CHUNK, total // _CHUNK))

    def __len__(self) -> int:
        return -(-self._total // self._size)

    def __getitem__(self, number: int) -> list[Observation]:
        return list(self.read(number * self._size, min((number + 1) * self._size, self._total)))

    def read(self, start: int, end: int) -> Iterator[Observation]:
        file = getattr(type(self._dataset), "_file_at", None)
        for index in range(start, end):
            try:
                observation = observe(self._dataset[index])
            except Exception as error:
                observation = failure(error, file(self._dataset, index) if file else None)
            yield observation


class _Shares(IterableDataset[tuple[int, list[Observation]]]):
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[tuple[int, list[Observation]]]:
        info, observations = get_worker_info(), _streamed(self._dataset)
        assert info is not None
        # A stream may look for its own attributes there.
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


def _streamed(dataset: Any) -> Iterator[Observation]:
    try:
        items = iter(dataset)
    except Exception as error:
        yield failure(error)
        return
    failures = 0
    while failures < _HOPELESS:
        try:
            item = next(items)
            found = [observe(sample) for sample in (item if type(item) is StreamBatch else [item])]
            failures = 0
        except StopIteration:
            return
        except Exception as error:
            found = [failure(error)]
            failures += 1
        yield from found


def _loader(dataset: Any, workers: int) -> DataLoader[Any]:
    return DataLoader(dataset, batch_size=None, num_workers=workers, collate_fn=_as_is)


def _as_is(value: Any) -> Any:
    return value
