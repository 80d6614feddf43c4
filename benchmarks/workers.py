"""Collating in a DataLoader's worker, and getting the batch to the training loop."""

import mmap
from collections.abc import Callable, Iterable
from typing import Any

import torch
from spdl.pipeline import PipelineBuilder
from speechbrain.dataio.batch import PaddedBatch
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, default_collate

import padcollate as pc
from benchmarks import report
from benchmarks.collation import by_hand
from benchmarks.measure import OURS, race
from benchmarks.report import LIMIT
from benchmarks.samples import dicts_to_pad, large_batches, pairs_to_stack

_BATCH = 32
Collate = Callable[[list[Any]], Any]


def _dicts_by_hand(samples: list[dict[str, Any]]) -> dict[str, Any]:
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    return {k: torch.tensor(v) if k == "label" else by_hand(v) for k, v in columns.items()}


def _consume(batches: Iterable[Any]) -> None:
    """Read a byte from every page, as a model would have to."""
    for batch in batches:
        for leaf in tree_leaves(list(batch) if isinstance(batch, PaddedBatch) else batch):
            if isinstance(leaf, torch.Tensor) and leaf.nbytes > mmap.PAGESIZE:
                leaf.view(-1).view(torch.uint8)[:: mmap.PAGESIZE].max()


def _through_worker(dataset: list[Any], collate: Collate) -> Callable[[], None]:
    loader = DataLoader(dataset, _BATCH, num_workers=1, persistent_workers=True, collate_fn=collate)
    return lambda: _consume(loader)


def _through_thread(dataset: list[Any], collate: Collate) -> Callable[[], None]:
    batches = [dataset[start : start + _BATCH] for start in range(0, len(dataset), _BATCH)]

    def epoch() -> None:
        builder = PipelineBuilder().add_source(batches).pipe(collate).add_sink(2)
        pipeline = builder.build(num_threads=1)
        with pipeline.auto_stop():
            _consume(pipeline.get_iterator(timeout=60))

    return epoch


def _per_batch(epochs: dict[str, Callable[[], None]], batches: int) -> dict[str, float]:
    return {name: taken / batches for name, taken in race(epochs, rounds=9).items()}


def _small(work: str, samples: list[Any], collates: dict[str, Collate], least: float) -> None:
    batches = 200
    dataset = samples * (batches * _BATCH // len(samples))
    # The limit is a loader that collates nothing and sends one number.
    epochs = {name: _through_worker(dataset, c) for name, c in {**collates, LIMIT: len}.items()}
    times = _per_batch(epochs, batches)
    report.speed_row(work, times, ("torch", "speechbrain"), report.faster(times, "torch", least))


def _large(work: str, samples: list[Any], ours: Collate, theirs: Collate) -> dict[str, float]:
    batches = 60
    dataset = samples * (batches * _BATCH // len(samples))
    source = ours(samples[:_BATCH])[0]
    target = torch.empty_like(source)
    epochs = {
        OURS: _through_worker(dataset, ours),
        "torch": _through_worker(dataset, theirs),
        "SPDL": _through_thread(dataset, theirs),
        LIMIT: lambda: _consume(target.copy_(source)[:0] for _ in range(batches)),
    }
    return _per_batch(epochs, batches)


def run() -> None:
    peers = ("torch", "SPDL")
    report.speed_table("Large batches through one worker, per batch", peers)
    (stacking, images), (padding, frames) = large_batches().items()
    for work, ours in ((stacking, pc.Collate("stack")), ("The same, drop-in", pc.default_collate)):
        times = _large(work, images, ours, default_collate)
        near = report.verdict("2x the limit", times[OURS] <= 2 * times[LIMIT])
        report.speed_row(work, times, peers, f"{report.faster(times, 'torch', 6)}; {near}")
    times = _large(padding, frames, pc.Collate(pc.Pad(dim=0)), by_hand)
    ahead = report.verdict("ahead of SPDL", times[OURS] < times["SPDL"])
    report.speed_row(padding, times, peers, f"{report.faster(times, 'torch', 7)}; {ahead}")

    report.speed_table("Small batches through one worker, per batch", ("torch", "speechbrain"))
    dicts = {OURS: pc.Collate(pc.Pad(dim=0)), "torch": _dicts_by_hand, "speechbrain": PaddedBatch}
    for (work, samples), least in zip(dicts_to_pad().items(), (3, 3.5)):
        _small(work, samples, dicts, least)
    for work, (samples, _) in list(pairs_to_stack().items())[1:]:  # the first is large
        _small(work, samples, {OURS: pc.Collate("stack"), "torch": default_collate}, 1)
