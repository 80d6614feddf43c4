"""Every timed work of the other sections, beside the same work at another commit.

That commit's package is loaded under another name, so that both take turns in one process.
"""

import contextlib
import importlib
import io
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch.utils.data import DataLoader

import padcollate
from benchmarks import data, report, samples
from benchmarks.measure import race

RELEASE = "bdaea19"

_OTHER = "padcollate_before"

# Makes the work to time, given either version of the package.
Prepare = Callable[[Any], Callable[[], Any]]


@contextlib.contextmanager
def package_at(commit: str) -> Iterator[Any]:
    command = ["git", "archive", commit, "--", "padcollate"]
    archive = subprocess.run(command, cwd=data.ROOT, check=True, capture_output=True).stdout
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        for member in tar:
            if member.name.endswith(".py") and (source := tar.extractfile(member)):
                path = Path(folder, _OTHER, *Path(member.name).parts[1:])
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(re.sub(rb"\bpadcollate\b", _OTHER.encode(), source.read()))
        sys.path.insert(0, folder)
        yield importlib.import_module(_OTHER)


def _collating(make: Callable[[Any], Any], batch: list[Any]) -> Prepare:
    def prepare(pc: Any) -> Callable[[], Any]:
        collate = make(pc)
        return lambda: collate(batch)

    return prepare


def _loading(make: Callable[[Any], DataLoader[Any]]) -> Prepare:
    def prepare(pc: Any) -> Callable[[], Any]:
        loader = make(pc)
        return lambda: deque(loader, maxlen=0)

    return prepare


def _through_a_worker(collate: Callable[[Any], Any], rows: list[Any], batches: int) -> Prepare:
    dataset = rows * (batches * 32 // len(rows))
    options: Any = {"num_workers": 1, "persistent_workers": True}
    return _loading(lambda pc: DataLoader(dataset, 32, collate_fn=collate(pc), **options))


def _pad(pc: Any) -> Any:
    return pc.Collate(pc.Pad(dim=0))


def _stack(pc: Any) -> Any:
    return pc.Collate(pc.Stack())


def _log_mel(settings: dict[str, int]) -> Callable[[Any], Any]:
    return lambda pc: pc.Collate(pc.audio.PadFeatures(pc.audio.LogMel(**settings)))


def _fsdd_epoch(**options: Any) -> Prepare:
    def make(pc: Any) -> DataLoader[Any]:
        files = pc.audio.AudioFiles(data.fsdd(), mono=True)
        lengths = None if options.get("num_workers") else files.lengths
        collate = _log_mel(samples.DIGITS)(pc)
        return pc.make_loader(
            files, collate, batch_size=32, shuffle=True, lengths=lengths, **options
        )

    return _loading(make)


def _scanning_fsdd(pc: Any) -> Callable[[], Any]:
    files = pc.audio.AudioFiles(data.fsdd(), mono=True, transform=pc.audio.LogMel(**samples.DIGITS))
    return lambda: pc.check_dataset(files)


def _text_stream(pc: Any) -> DataLoader[Any]:
    sizes = np.random.default_rng(0).integers(100, 4000, 20_000)
    rows = [{"id": i, "text": np.zeros(size, np.uint8)} for i, size in enumerate(sizes)]
    stream = pc.BucketStream(rows, lambda row: len(row["text"]), budget=200_000)
    return DataLoader(stream, None, collate_fn=pc.Collate())


def _works() -> Iterator[tuple[str, Prepare]]:
    for name, batch in samples.to_pad().items():
        yield name, _collating(_pad, batch)
    for name, batch in samples.to_stack().items():
        yield name, _collating(_stack, batch)
    for name, rows in samples.dicts_to_pad().items():
        yield f"1 worker: {name}", _through_a_worker(_pad, rows, 200)
    for name, (rows, batches) in samples.pairs_to_stack().items():
        yield f"1 worker: {name}", _through_a_worker(_stack, rows, batches)
    (_, images), (name, frames) = samples.large_batches().items()
    yield (
        "1 worker: the 19 MB, drop-in",
        _through_a_worker(lambda pc: pc.default_collate, images, 20),
    )
    yield f"1 worker: {name}", _through_a_worker(_pad, frames, 20)
    yield "LogMel, 32 FSDD clips", _collating(_log_mel(samples.DIGITS), samples.digits()[:32])
    yield "LogMel, 32 long clips", _collating(_log_mel(samples.SPEECH), samples.speech())
    yield "FSDD epoch, 2 persistent workers", _fsdd_epoch(num_workers=2, persistent_workers=True)
    yield "FSDD epoch, starting the workers", _fsdd_epoch(num_workers=2)
    yield "FSDD epoch, bucketed, no workers", _fsdd_epoch()
    for lengths in (data.corpus("LibriSpeech")[0], data.many_lengths(10**7)):
        yield (
            f"Bucket {len(lengths):,} lengths",
            lambda pc, n=lengths: (
                lambda: deque(pc.BucketBatchSampler(n, budget=3_200_000, method="tight"), 0)
            ),
        )
    tokens = data.tokens("wikipedia-bert-512.txt")[:1_600_000].copy()
    yield "`pack_lengths`", lambda pc: lambda: pc.pack_lengths(tokens, 512, method="tight")
    yield (
        "`PackingBatchSampler`",
        lambda pc: lambda: next(iter(pc.PackingBatchSampler(tokens, 512, method="tight"))),
    )
    yield "Scan FSDD spectrograms", _scanning_fsdd
    small = samples.Small(30_000)
    yield "Scan small samples", lambda pc: lambda: repr(pc.check_dataset(small, progress=False))
    matrix = scipy.sparse.eye(2560, 25_000, dtype="float32")
    yield (
        "`SparseRows`",
        _loading(lambda pc: pc.make_loader(pc.SparseRows(matrix), "stack", batch_size=256)),
    )
    yield "`BucketStream`", _loading(_text_stream)


def run() -> None:
    commit = os.environ.get("PADCOLLATE_COMMIT", RELEASE)
    report.table(f"Against commit {commit}", "Work", "Time", "Time / its time", "Target")
    torch.manual_seed(0)
    with package_at(commit) as before:
        for name, prepare in _works():
            works = {"now": prepare(padcollate), "before": prepare(before)}
            quick = race(works, rounds=1)["now"] < 0.25
            times = race(works, rounds=61 if quick else 9)
            share = times["now"] / times["before"]
            verdict = report.verdict("at most 1.1x", share <= 1.1)
            report.row(name, report.seconds(times["now"]), report.ratio(share), verdict)
