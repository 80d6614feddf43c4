"""Time and peak memory at ten times the size, and on data larger than the memory it is given."""

import csv
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch.utils.data import DataLoader

import padcollate as pc
from benchmarks import data, measure, report
from benchmarks.measure import footprint

Work = Callable[[], Any]

_COLUMNS = 25_000
_FILES = 8
_REPEATS = 20


def _padding(count: int) -> Work:
    samples = [torch.ones(n, 80) for n in np.random.default_rng(0).integers(200, 1601, count)]
    collate = pc.Collate(pc.Pad(dim=0))
    return lambda: deque((collate(samples) for _ in range(_REPEATS)), maxlen=0)


def _log_mel(count: int) -> Work:
    clips = [torch.randn(n) for n in np.random.default_rng(0).integers(32_000, 256_001, count)]
    collate = pc.audio.PadFeatures(pc.audio.LogMel(16_000, hop_length=160, n_mels=80))
    return lambda: deque((collate(clips) for _ in range(_REPEATS)), maxlen=0)


def _bucketing(count: int) -> Work:
    lengths, sampler = data.many_lengths(count), pc.BucketBatchSampler
    return lambda: deque(sampler(lengths, budget=200 * 16_000), maxlen=0)


def _packing(count: int) -> Work:
    lengths, pack = data.tokens("wikipedia-bert-512.txt")[:count].copy(), pc.pack_lengths
    return lambda: int(pack(lengths, 512).max())


def _sparse(rows: int) -> Work:
    random, cells = np.random.default_rng(0), 20 * rows
    where = (np.repeat(np.arange(rows), 20), random.integers(0, _COLUMNS, cells))
    matrix = scipy.sparse.csr_matrix((np.ones(cells, np.float32), where), (rows, _COLUMNS))
    loader = pc.make_loader(pc.SparseRows(matrix), "stack", batch_size=256, shuffle=True)

    def epoch() -> None:
        assert sum(int(batch.sum()) for batch in loader) == cells

    return epoch


def _read(path: Path) -> Iterator[dict[str, Any]]:
    with open(path, newline="") as file:
        for number, text in csv.reader(file):
            yield {"id": int(number), "text": np.frombuffer(text.encode(), np.uint8)}


def _length(sample: dict[str, Any]) -> int:
    return len(sample["text"])


class _Metered:
    """Collates, and adds how far this worker's memory has grown."""

    def __init__(self) -> None:
        self.start = 0.0

    def begin(self, worker: int) -> None:
        self.start = measure.reset_peak()

    def __call__(self, samples: list[Any]) -> tuple[Any, float]:
        return pc.Collate()(samples), measure.peak() - self.start


def _streaming(folder: str, rows: int) -> Work:
    sizes = np.random.default_rng(0).integers(100, 4000, rows).tolist()
    files = [Path(folder) / f"{number}.csv" for number in range(_FILES)]
    for number, path in enumerate(files):
        with open(path, "w") as file:
            file.writelines(f"{i},{'x' * sizes[i]}\n" for i in range(number, rows, _FILES))
    stream = pc.BucketStream(files, _length, budget=200_000, reader=_read)
    metered = _Metered()
    options: Any = {"worker_init_fn": metered.begin, "multiprocessing_context": "fork"}
    loader = DataLoader(stream, None, num_workers=2, collate_fn=metered, **options)

    def epoch() -> float:
        seen, most = np.zeros(rows, np.uint8), 0.0
        for batch, grown in loader:
            np.add.at(seen, batch["id"].numpy(), 1)
            most = max(most, grown)
        assert (seen == 1).all()
        return most

    return epoch


def _row(work: str, size: int, prepare: Callable[..., Work], *arguments: Any) -> None:
    cells, times = [], []
    for count in (size, 10 * size):
        seconds, megabytes, result = footprint(prepare, *arguments, count)
        worker = f", and {result:.0f} MB in a worker" if isinstance(result, float) else ""
        cells.append(f"{count:,}: {report.seconds(seconds)}, {megabytes:.0f} MB{worker}")
        times.append(seconds)
    report.row(work, *cells, report.ratio(times[1] / times[0]))


def run() -> None:
    report.table(
        "Growth: time and added peak memory", "Work", "Size", "Ten times the size", "Time grows"
    )
    _row(f"Pad `[200-1600, 80]` samples, {_REPEATS} times", 64, _padding)
    _row(f"LogMel of 2-16 s clips, {_REPEATS} times", 32, _log_mel)
    _row("Bucket lengths", 10**6, _bucketing)
    _row("Pack lengths", 1_600_000, _packing)
    _row("`SparseRows`: rows of 100 kB dense (10 GB in all)", 10_000, _sparse)
    with tempfile.TemporaryDirectory() as folder:
        _row(
            "`BucketStream`: CSV rows of 2 kB (4 GB in all), 2 workers", 200_000, _streaming, folder
        )
