"""How full packed rows are, and how long packing takes."""

import numpy as np

import padcollate as pc
from benchmarks import data, report
from benchmarks.measure import race

CORPORA = {
    "Wikipedia": ("wikipedia-bert-512.txt", 512, 0.9994),
    "SQuAD": ("squad-1.1-384.txt", 384, 0.9773),
    "OpenChat": ("openchat-v1-2048.txt", 2048, 0.9948),
}


def _compare(name: str, file: str, capacity: int, target: float) -> None:
    lengths = data.tokens(file)
    used = np.bincount(pc.pack_lengths(lengths, capacity), lengths)
    assert used.max() <= capacity
    fills = [used.mean() / capacity, 1 - pc.PackingBatchSampler(lengths, capacity).stats().waste]
    times = race(
        {
            "pack_lengths": lambda: pc.pack_lengths(lengths, capacity),
            # The whole epoch is planned before its first batch comes.
            "sampler": lambda: next(iter(pc.PackingBatchSampler(lengths, capacity))),
            "argsort": lambda: np.argsort(lengths, kind="stable"),
        },
        rounds=3,
    )
    ratios = [times[key] / times["argsort"] for key in ("pack_lengths", "sampler")]
    verdicts = [report.verdict(f"{target:.2%}", min(fills) >= target)]
    if name == "Wikipedia":
        verdicts.append(report.verdict("3x", max(ratios) <= 3))
    cells = [f"{fill:.3%} in {report.ratio(ratio)}" for fill, ratio in zip(fills, ratios)]
    report.row(f"{name}, {len(lengths):,} into {capacity}", *cells, "; ".join(verdicts))


def run() -> None:
    title = "Packing: cells filled, and time as a multiple of one stable argsort"
    report.table(title, "Lengths", "`pack_lengths`", "`PackingBatchSampler`", "Target")
    for name, settings in CORPORA.items():
        _compare(name, *settings)
