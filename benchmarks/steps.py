"""How well the ranks of a step are balanced, how few shapes it takes, and what planning costs."""

from collections.abc import Callable
from typing import Any

import numpy as np
from transformers.trainer_pt_utils import BatchRebalanceSampler

import padcollate as pc
from benchmarks import data, report
from benchmarks.bucketing import SECONDS, Lengths, by_epoch, length_sets, quality
from benchmarks.measure import footprint, race
from benchmarks.revision import RELEASE, package_at

CONTEXT = 32_768
MANY = 10**7

# Each step's batch on each rank.
Steps = list[list[list[int]]]


def cost(lengths: Any) -> Any:
    """A transformer's work for one sample: its linear layers, and its attention."""
    return 24_576.0 * lengths + 2.0 * lengths * lengths


def _useful(lengths: Lengths, steps: Steps, is_packed: bool = False) -> float:
    """The samples' own cost, over what all ranks spend if each step waits for its slowest."""

    def spent(batch: list[int]) -> float:
        own = lengths[batch]
        return float(cost(own).sum() if is_packed else len(own) * cost(own.max()))

    return float(cost(lengths).sum()) / sum(len(step) * max(map(spent, step)) for step in steps)


def _on_ranks(make: Callable[..., Any], ranks: int) -> Steps:
    return list(map(list, zip(*(make(rank=rank, world_size=ranks) for rank in range(ranks)))))


def _rebalanced(lengths: Lengths, ranks: int, samples: int) -> Steps:
    """It has no budget, so it is given the samples that padcollate has in a mean step."""
    listed = lengths.tolist()

    def make(rank: int, world_size: int) -> BatchRebalanceSampler:
        return BatchRebalanceSampler(listed, samples, world_size, 1, rank=rank, drop_last=False)

    return _on_ranks(make, ranks)


def _useful_compute() -> None:
    title = f"Useful compute, with AMI scaled to {CONTEXT:,} tokens"
    columns = ("Ranks", "Steps", "Bucketed", "Packed", "transformers", "Its batches over budget")
    report.table(title, *columns, "Target")
    turns = data.corpus("AMI")[0]
    scaled = np.ceil(turns * (CONTEXT / turns.max())).astype(np.int64)
    for ranks, times, target in ((8, 1, 0.97), (64, 4, 0.95)):
        lengths = np.tile(scaled, times)
        ours = _on_ranks(
            lambda n=lengths, **at: pc.BucketBatchSampler(n, budget=CONTEXT, **at), ranks
        )
        packed = _on_ranks(lambda n=lengths, **at: pc.PackingBatchSampler(n, CONTEXT, **at), ranks)
        theirs = _rebalanced(lengths, ranks, round(len(lengths) / len(ours)))
        over = np.mean([len(b) * lengths[b].max() > CONTEXT for step in theirs for b in step])
        found = [_useful(lengths, ours), _useful(lengths, packed, True), _useful(lengths, theirs)]
        cells = [*(f"{share:.3f}" for share in found), f"{over:.0%}"]
        report.row(ranks, len(ours), *cells, report.verdict(str(target), found[0] >= target))


def _shapes() -> None:
    title = "LibriSpeech with boundaries, over 5 epochs"
    report.table(title, "Boundaries", "Ranks", "Waste", "Shapes on rank 0", "Target")
    lengths, rate = data.corpus("LibriSpeech")
    for count, ranks in ((7, 1), (7, 8), (15, 1), (15, 8)):
        boundaries = np.array(pc.bucket_boundaries(lengths, count))
        sampler = pc.BucketBatchSampler(
            lengths, budget=SECONDS * rate, boundaries=boundaries, rank=0, world_size=ranks
        )
        waste, buckets = sampler.stats().waste, np.searchsorted(boundaries, lengths)
        shapes = {(len(batch), buckets[batch].max()) for _ in range(5) for batch in sampler}
        met = waste <= 0.08 and len(shapes) <= count + 2
        verdict = report.verdict(f"8%, {count + 2} shapes", met)
        report.row(count, ranks, f"{waste:.1%}", len(shapes), verdict)


def _on_one_rank(before: Any) -> None:
    title = f'One rank, beside "tight" at {RELEASE}: waste / repeat / batches'
    report.table(title, "Lengths", "Now", "Then", "Target")
    for name, (lengths, budget) in length_sets().items():
        samplers = [
            pc.BucketBatchSampler(lengths, budget=budget),
            before.BucketBatchSampler(lengths, budget=budget, method="tight"),
        ]
        now, then = both = [quality(by_epoch(sampler), lengths, budget) for sampler in samplers]
        met = now.waste <= 1.1 * then.waste and now.repeat <= 1.1 * then.repeat
        cells = [f"{q.waste:.2%} / {q.repeat:.1%} / {q.batches:,}" for q in both]
        report.row(name, *cells, report.verdict("within a tenth", met))


def _planning(kind: Any) -> Callable[[], Any]:
    """Building a sampler, and planning two epochs."""
    lengths = data.many_lengths(MANY)

    def plan() -> None:
        sampler = kind(lengths, budget=SECONDS * 16_000, method="tight")
        for epoch in range(2):
            sampler.set_epoch(epoch)
            next(iter(sampler))

    return plan


def _planning_alone(is_release: bool) -> Callable[[], Any]:
    with package_at(RELEASE) as before:
        return _planning((before if is_release else pc).BucketBatchSampler)


def _planning_cost(before: Any) -> None:
    title = f'Planning two epochs of {MANY:,} lengths, beside "tight" at {RELEASE}'
    report.table(title, "Time", "Time / its time", "MB", "MB / its MB", "Target")
    times = race(
        {"now": _planning(pc.BucketBatchSampler), "then": _planning(before.BucketBatchSampler)},
        rounds=3,
    )
    now, then = (footprint(_planning_alone, is_release)[1] for is_release in (False, True))
    ratios = [times["now"] / times["then"], now / then]
    cells = [report.seconds(times["now"]), report.ratio(ratios[0]), f"{now:.0f}"]
    report.row(*cells, report.ratio(ratios[1]), report.verdict("1.5x", max(ratios) <= 1.5))


def run() -> None:
    _useful_compute()
    _shapes()
    with package_at(RELEASE) as before:
        _on_one_rank(before)
        _planning_cost(before)
