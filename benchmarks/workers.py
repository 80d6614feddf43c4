"""Collating in a DataLoader's worker, and getting the batch to the training loop."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from speechbrain.dataio.batch import PaddedBatch
from torch.utils.data import DataLoader, default_collate

import padcollate as pc
from benchmarks import report
from benchmarks.collation import by_hand
from benchmarks.measure import OURS, race
from benchmarks.report import LIMIT
from benchmarks.samples import dicts_to_pad, pairs_to_stack

PEERS = ("torch", "speechbrain")
_BATCH = 32


def _dicts_by_hand(samples: list[dict[str, Any]]) -> dict[str, Any]:
    columns = {key: [sample[key] for sample in samples] for key in samples[0]}
    return {k: torch.tensor(v) if k == "label" else by_hand(v) for k, v in columns.items()}


def _compare(
    work: str, samples: list[Any], batches: int, collates: dict[str, Any], least: float
) -> None:
    def epoch(collate: Callable[[list[Any]], Any]) -> Callable[[], Any]:
        dataset = samples * (batches * _BATCH // len(samples))
        loader = DataLoader(
            dataset, _BATCH, num_workers=1, persistent_workers=True, collate_fn=collate
        )
        return lambda: deque(loader, maxlen=0)

    # The limit is a loader that collates nothing and sends one number.
    times = race({name: epoch(c) for name, c in {**collates, LIMIT: len}.items()}, rounds=9)
    times = {name: taken / batches for name, taken in times.items()}
    report.speed_row(work, times, PEERS, report.faster(times, "torch", least))


def run() -> None:
    report.speed_table("Through one worker, per batch", PEERS)
    padding = {OURS: pc.Collate(pc.Pad(dim=0)), "torch": _dicts_by_hand, "speechbrain": PaddedBatch}
    for (work, samples), least in zip(dicts_to_pad().items(), (3, 1.7)):
        _compare(work, samples, 200, padding, least)
    stacking = {OURS: pc.Collate("stack"), "torch": default_collate}
    for work, (samples, batches) in pairs_to_stack().items():
        _compare(work, samples, batches, stacking, 1)
