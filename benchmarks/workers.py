"""Collating in a DataLoader's worker, and getting the batch to the training loop."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from speechbrain.dataio.batch import PaddedBatch
from torch.utils.data import DataLoader, default_collate

import padcollate as pc
from benchmarks import report
from benchmarks.collation import by_hand
from benchmarks.measure import OURS, race
from benchmarks.report import LIMIT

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
    random = np.random.default_rng(0)
    report.speed_table("Through one worker, per batch", PEERS)
    padding = {OURS: pc.Collate(pc.Pad(dim=0)), "torch": _dicts_by_hand, "speechbrain": PaddedBatch}
    tokens = [
        {
            "input_ids": torch.randint(30_000, (n,)),
            "labels": torch.randint(30_000, (n,)),
            "label": 1,
        }
        for n in random.integers(8, 257, 320)
    ]
    _compare("32 dicts: two token fields, a label", tokens, 200, padding, 3)
    orb = [
        {
            "descriptors": torch.randint(256, (n, 32), dtype=torch.uint8),
            "keypoints": torch.rand(n, 2),
            "label": 1,
        }
        for n in random.integers(50, 501, 320)
    ]
    _compare("32 dicts: ORB descriptors, keypoints, a label", orb, 200, padding, 1.7)
    stacking = {OURS: pc.Collate("stack"), "torch": default_collate}
    for shape, batches in (([3, 224, 224], 20), ([3, 32, 32], 200), ([16], 200)):
        samples = [(torch.randn(shape), label) for label in range(64)]
        _compare(f"Stack 32 `({shape}, int)`", samples, batches, stacking, 1)
