"""How well a stream's ranks are balanced, how fast it is read, and how large its state is."""

import gc
import json
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
from torch.utils.data import IterableDataset

import padcollate as pc
from benchmarks import data, report
from benchmarks.measure import race
from benchmarks.revision import RELEASE, package_at
from benchmarks.steps import CONTEXT, cost
from padcollate.loading.streaming.positions import Position, saved, settings_of
from padcollate.streams.reading import Seat, ShareReader
from padcollate.streams.shares import work_left

_SAMPLES, _FILES = 40_000, 8


def _useful(package: Any, kind: str, ranks: int, documents: list[range]) -> float:
    """Over the steps in which every rank has a batch of its own."""

    def stream(rank: int) -> Any:
        place = {"rank": rank, "world_size": ranks}
        if kind == "Bucketed":
            return package.BucketStream(documents, len, budget=CONTEXT, **place)
        return package.PackingStream(documents, len, CONTEXT, split=kind == "Split", **place)

    own = spent = 0.0
    for step in zip(*map(stream, range(ranks))):
        costs = [cost(np.array(list(map(len, batch)))) for batch in step]
        own += sum(each.sum() for each in costs)
        spent += ranks * max(len(c) * c.max() if kind == "Bucketed" else c.sum() for c in costs)
    return own / spent


def _useful_compute(before: Any) -> None:
    title = f"Useful compute, with AMI scaled to {CONTEXT:,} tokens"
    report.table(title, "Stream", "Ranks", "Useful", f"At {RELEASE}", "Target")
    turns = data.corpus("AMI")[0]
    scaled = np.ceil(turns * (CONTEXT / turns.max())).astype(np.int64)
    for kind in ("Packed", "Bucketed", "Split"):
        for ranks, times in ((8, 1), (64, 4)):
            lengths = np.random.default_rng(0).permutation(np.tile(scaled, times))
            documents = list(map(range, lengths.tolist()))
            now, then = (_useful(package, kind, ranks, documents) for package in (pc, before))
            target = report.verdict("0.85", now >= 0.85) if (kind, ranks) == ("Packed", 8) else ""
            report.row(kind, ranks, f"{now:.2f}", f"{then:.2f}", target)


def _read(file: Path) -> Iterator[list[int]]:
    with open(file) as lines:
        yield from map(json.loads, lines)


class _Plain(IterableDataset[Any]):
    def __init__(self, files: list[Path]) -> None:
        self._files = files

    def __iter__(self) -> Iterator[Any]:
        return (row for file in self._files for row in _read(file))


def _sources(folder: Path) -> dict[str, Callable[..., Any]]:
    """Each makes a loader, with either version of the package."""
    lengths = np.random.default_rng(0).integers(20, 200, _SAMPLES).tolist()
    rows = [list(range(length)) for length in lengths]
    tensors = list(map(torch.tensor, rows))
    files = [folder / f"{number}.jsonl" for number in range(_FILES)]
    for number, file in enumerate(files):
        file.write_text("\n".join(map(json.dumps, rows[number::_FILES])))
    table = datasets.Dataset.from_dict({"x": rows}).to_iterable_dataset(num_shards=_FILES)
    streams: dict[str, Callable[[Any], Any]] = {
        "Tensors in a list, bucketed": lambda p: p.BucketStream(tensors, len, budget=4096),
        "JSON files, bucketed": lambda p: p.BucketStream(files, len, reader=_read, budget=4096),
        "JSON files, packed": lambda p: p.PackingStream(files, len, 4096, reader=_read),
        "JSON files, split": lambda p: p.PackingStream(files, len, 4096, reader=_read, split=True),
        "A table, bucketed": lambda p: p.BucketStream(table, lambda r: len(r["x"]), budget=4096),
    }
    loaders: dict[str, Callable[..., Any]] = {
        name: lambda p, make=make, **options: p.make_loader(make(p), **options)
        for name, make in streams.items()
    }
    plain = _Plain(files)
    return loaders | {"A plain dataset": lambda p, **o: p.make_loader(plain, batch_size=32, **o)}


def _throughput(before: Any) -> None:
    title = f"An epoch of {_SAMPLES:,} token rows, against commit {RELEASE}"
    report.table(title, "Source", "Workers", "Samples a second", "Over its", "Target")
    with tempfile.TemporaryDirectory() as folder:
        sources = _sources(Path(folder))
        # Otherwise whichever goes second in a round pays for a full collection of these objects.
        gc.freeze()
        for name, make in sources.items():
            for workers in (0, 1):
                packages = {"now": pc, "before": before}
                loaders = {key: make(p, num_workers=workers) for key, p in packages.items()}
                times = race({k: lambda x=x: deque(x, maxlen=0) for k, x in loaders.items()}, 9)
                share = times["before"] / times["now"]
                figures = f"{_SAMPLES / times['now']:,.0f}", report.ratio(share)
                report.row(name, workers, *figures, report.verdict("1x", share >= 1))


def _state() -> None:
    """All 512 readers run in this process, each to the middle of its second buffer."""
    report.table("The state of 64 ranks of 8 workers", "Files", "Megabytes", "Target", "Time")
    lengths = data.tokens(data.TOKEN_SETS["Wikipedia"][0])[:100_000].tolist()
    seats = [seat for rank in range(64) for seat in Seat(rank, 64, 0, 8).of_workers()]
    for count, size in ((2048, 10_000), (20_480, 1_000)):

        def read(file: int, size: int = size) -> list[int]:
            return lengths[file % 9 * size :][:size]

        recipe = pc.BucketStream(range(count), abs, reader=read, budget=16_384).recipe
        layout = recipe.layout(seats[0], 0, 0)
        work = None
        for name in (f"{count:,} of {size:,} samples", "The same, dealt a second time"):
            marks = []
            for seat in seats:
                start = recipe.first_mark(layout, seat, 0, work)
                reader, given = ShareReader(recipe, start, seat, 0), 0
                while given < 15_000:
                    given += len(reader.next_batch() or ())
                marks.append(reader.mark)
            by_rank = [marks[first : first + 8] for first in range(0, 512, 8)]
            position = Position(0, 1, by_rank, [0] * 64, [([], recipe.source.sizes())])
            started = time.perf_counter()
            text = json.dumps(saved(position, settings_of(recipe, seats[0]), ""))
            seconds, megabytes = time.perf_counter() - started, len(text) / 1e6
            verdict = report.verdict("under 5", megabytes < 5)
            report.row(name, f"{megabytes:.2f}", verdict, report.seconds(seconds))
            work = work_left(marks)


def run() -> None:
    with package_at(RELEASE) as before:
        _useful_compute(before)
        _throughput(before)
    _state()
