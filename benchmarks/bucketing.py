"""Padding against randomness, beside the other samplers, and the time to plan an epoch."""

import os
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from lhotse import CutSet, MonoCut
from lhotse.dataset import DynamicBucketingSampler
from matplotlib.figure import Figure
from numpy.typing import NDArray
from speechbrain.dataio.sampler import DynamicBatchSampler
from transformers.trainer_pt_utils import LengthGroupedSampler

import padcollate as pc
from benchmarks import data, report
from benchmarks.measure import OURS, footprint, race

SECONDS = 200
CORPORA = ("LibriSpeech", "LJSpeech", "AMI")
# lhotse's waste, repeat and batches with 100 buckets, as first measured. Its run here must be
# beaten too.
TARGETS = {
    "LibriSpeech": (0.0098, 0.048, 1941),
    "LJSpeech": (0.0089, 0.214, 479),
    "AMI": (0.0269, 0.088, 1509),
}

Lengths = NDArray[np.int64]
Epochs = Callable[[int], list[list[int]]]


class Quality(NamedTuple):
    waste: float
    repeat: float
    batches: int
    over: int
    # The repeat five epochs later.
    later: float


def repeat(first: list[list[int]], second: list[list[int]]) -> float:
    later = np.empty(sum(map(len, second)), np.int64)
    for number, batch in enumerate(second):
        later[batch] = number
    together = [np.unique(later[batch], return_counts=True)[1] for batch in first]
    again = sum(int((counts * (counts - 1)).sum()) for counts in together)
    return again / sum(len(batch) * (len(batch) - 1) for batch in first)


def quality(epochs: Epochs, lengths: Lengths, budget: int) -> Quality:
    first = epochs(0)
    assert sorted(index for batch in first for index in batch) == list(range(len(lengths)))
    cells = np.array([len(batch) * lengths[batch].max() for batch in first])
    waste, over = 1 - lengths.sum() / cells.sum(), int((cells > budget).sum())
    return Quality(waste, repeat(first, epochs(1)), len(first), over, repeat(first, epochs(5)))


def by_epoch(sampler: Any, read: Callable[[Any], list[int]] = list) -> Epochs:
    def epoch(number: int) -> list[list[int]]:
        sampler.set_epoch(number)
        return [read(batch) for batch in sampler]

    return epoch


def _fast(lengths: Lengths, rate: int, pool: int) -> Epochs:
    return by_epoch(pc.BucketBatchSampler(lengths, budget=SECONDS * rate, pool_batches=pool))


def _tight(lengths: Lengths, rate: int, _: int) -> Epochs:
    return by_epoch(pc.BucketBatchSampler(lengths, budget=SECONDS * rate, method="tight"))


def _lhotse(lengths: Lengths, rate: float, buckets: int) -> Epochs:
    cuts = CutSet.from_cuts(MonoCut(str(i), 0, n / rate, 0) for i, n in enumerate(lengths.tolist()))
    sampler = DynamicBucketingSampler(cuts, max_duration=SECONDS, num_buckets=buckets, shuffle=True)
    return by_epoch(sampler, lambda batch: [int(cut.id) for cut in batch])


def _speechbrain_sampler(lengths: list[int], rate: int, buckets: int) -> DynamicBatchSampler:
    return DynamicBatchSampler(lengths, SECONDS * rate, buckets, lengths_list=lengths)


def _speechbrain(lengths: Lengths, rate: int, buckets: int) -> Epochs:
    return by_epoch(_speechbrain_sampler(lengths.tolist(), rate, buckets))


def _transformers(lengths: Lengths, rate: int, _: int) -> Epochs:
    """It has no budget, so it gets the batch size that spends the budget on average."""
    size = round(SECONDS * rate / lengths.mean())

    def epoch(number: int) -> list[list[int]]:
        generator = torch.Generator().manual_seed(number)
        order = list(LengthGroupedSampler(size, lengths=lengths.tolist(), generator=generator))
        return [order[start : start + size] for start in range(0, len(order), size)]

    return epoch


# Each sampler's settings to plot. The table shows the setting 100.
SAMPLERS = {
    OURS: (_tight, (100,)),
    f"{OURS} fast": (_fast, (10, 30, 100, 300)),
    "lhotse": (_lhotse, (10, 30, 100, 300)),
    "speechbrain": (_speechbrain, (10, 30, 100, 300)),
    "transformers": (_transformers, (100,)),
}


def _qualities() -> None:
    report.table(
        f"Bucketing with a {SECONDS} s budget: waste / repeat / batches / over budget",
        "Lengths",
        *SAMPLERS,
        "Target",
    )
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    for name, axes in zip(CORPORA, figure.subplots(1, len(CORPORA))):
        lengths, rate = data.corpus(name)
        shown = {}
        for sampler, (make, settings) in SAMPLERS.items():
            found = {s: quality(make(lengths, rate, s), lengths, SECONDS * rate) for s in settings}
            shown[sampler] = found[100]
            points = [(100 * q.repeat, 100 * q.waste) for q in found.values()]
            axes.loglog(*zip(*points), "o-", label=sampler)
        axes.set(title=name, xlabel="pairs that meet again (%)", ylabel="padding (%)")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
        ours = shown[f"{OURS} fast"]
        met = not ours.over and all(
            ours.waste <= waste and ours.repeat <= repeat and ours.batches < batches
            for waste, repeat, batches in (TARGETS[name], shown["lhotse"][:3])
        )
        cells = [
            f"{q.waste:.2%} / {q.repeat:.1%} / {q.batches:,} / {q.over}" for q in shown.values()
        ]
        report.row(name, *cells, report.verdict("lhotse's or better", met))
    figure.axes[0].legend()
    os.makedirs(data.ROOT / "build", exist_ok=True)
    figure.savefig(data.ROOT / "build" / "waste-against-repeat.png", dpi=90)


def length_sets() -> dict[str, tuple[Lengths, int]]:
    """Lengths of several kinds, each with its budget."""
    sets = {name: (data.corpus(name)[0], SECONDS * data.corpus(name)[1]) for name in CORPORA}
    sets["Two humps"] = data.two_humps(), SECONDS * 1000
    for name, (file, longest) in data.TOKEN_SETS.items():
        sets[name] = data.tokens(file)[:100_000], 16 * longest
    return sets


def _tight_qualities() -> None:
    title = 'method="tight" beside lhotse: waste / repeat / five epochs later / batches'
    report.table(title, "Lengths", "tight", "lhotse", "Waste over lhotse's", "Target")
    for name, (lengths, budget) in length_sets().items():
        tight = by_epoch(pc.BucketBatchSampler(lengths, budget=budget, method="tight"))
        both = [
            quality(e, lengths, budget) for e in (tight, _lhotse(lengths, budget / SECONDS, 100))
        ]
        ours, theirs = both
        met = ours.waste <= theirs.waste / 2 and ours.batches <= theirs.batches and not ours.over
        met = met and ours.repeat <= theirs.repeat and ours.later <= theirs.later
        cells = [f"{q.waste:.2%} / {q.repeat:.1%} / {q.later:.1%} / {q.batches:,}" for q in both]
        report.row(name, *cells, f"{ours.waste / theirs.waste:.2f}", report.verdict("0.5", met))


def _planning_times() -> None:
    title = "A million lengths: time as a multiple of one stable argsort"
    report.table(title, "Planner", "Building", "An epoch", "MB for 1 / 4 million", "Target")
    lengths = data.many_lengths(10**6)
    for name, most in (("tight", 3), ("two fields", 20)):
        build = _builder(name, 10**6)
        sampler = build()
        contenders = {
            "build": build,
            # Each pass is a new epoch, and all of it is planned before its first batch comes.
            "epoch": lambda sampler=sampler: next(iter(sampler)),
            "argsort": lambda: np.argsort(lengths, kind="stable"),
        }
        next(iter(sampler))  # the first is planned already
        times = race(contenders, 5)
        ratios = [times[key] / times["argsort"] for key in ("build", "epoch")]
        sizes = [footprint(_sizing, name, count)[1] for count in (10**6, 4 * 10**6)]
        met = ratios[0] <= 20 and ratios[1] <= most and sizes[1] <= 4.4 * sizes[0]
        memory = " / ".join(f"{size:.0f}" for size in sizes)
        report.row(name, *map(report.ratio, ratios), memory, report.verdict(f"20x, {most}x", met))


def _builder(planner: str, count: int) -> Callable[[], pc.BucketBatchSampler]:
    audio, budget = data.many_lengths(count), SECONDS * 16_000
    if planner == "tight":
        return lambda: pc.BucketBatchSampler(audio, budget=budget, method="tight")
    lengths = {"audio": audio, "text": data.transcripts(audio, 16_000)}
    return lambda: pc.BucketBatchSampler(lengths, budget={"audio": budget, "text": 4000})


def _sizing(planner: str, count: int) -> Callable[[], int]:
    build = _builder(planner, count)
    return lambda: len(build())


def planning(count: int) -> Callable[[], Any]:
    lengths = data.many_lengths(count)
    return lambda: deque(
        pc.BucketBatchSampler(lengths, budget=SECONDS * 16_000, method="fast"), maxlen=0
    )


def _speed() -> None:
    peers = ("speechbrain", "lhotse", "transformers")
    report.speed_table(
        'Building a "fast" sampler and listing an epoch (the limit is one stable argsort)', peers
    )
    lengths, rate = data.corpus("LibriSpeech")
    listed = lengths.tolist()
    lhotse = _lhotse(lengths, rate, 100)
    contenders = {
        OURS: lambda: list(pc.BucketBatchSampler(lengths, budget=SECONDS * rate, method="fast")),
        "speechbrain": lambda: list(_speechbrain_sampler(listed, rate, 100)),
        "lhotse": lambda: lhotse(0),
        "transformers": lambda: _transformers(lengths, rate, 0)(0),
        report.LIMIT: lambda: np.argsort(lengths, kind="stable"),
    }
    times = race(contenders, rounds=5)
    report.speed_row("LibriSpeech", times, peers, report.faster(times, "speechbrain", 20))
    many = data.many_lengths(10**7)
    times = race({OURS: planning(10**7), report.LIMIT: lambda: np.argsort(many, kind="stable")}, 3)
    megabytes = footprint(planning, 10**7)[1]
    met = times[OURS] <= 3 * times[report.LIMIT] and megabytes <= 1000
    work = f"10 million lengths, in {megabytes:.0f} MB"
    report.speed_row(work, times, peers, report.verdict("3x the limit, 1 GB", met))


def run() -> None:
    _qualities()
    _tight_qualities()
    _speed()
    _planning_times()
