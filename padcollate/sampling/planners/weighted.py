"""Epochs in which each sample comes in proportion to its weight."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from padcollate._util.checks import check_int
from padcollate.sampling.lengths import Indices, Lengths, digest, longest_first
from padcollate.sampling.planners.plan import Plan, Random, random_for, shuffled
from padcollate.sampling.planners.planner import BatchPlanner

_MOST_SAMPLES = 2**31
# Expected counts are fixed-point numbers, so that they add up exactly.
_FRACTION_BITS = 31
_ONE = 1 << _FRACTION_BITS
# Samples are rounded up in strata of similar length, with about this many picks in each. Every
# epoch then has nearly the same lengths, and so needs nearly the same number of batches.
_STRATUM_PICKS = 8
# How many of the very longest samples an epoch must have room for, however rarely they come.
_RARE_PICKS = 3


def prepared(
    planner: BatchPlanner, weights: Any, samples_per_epoch: int | None, shuffle: bool
) -> BatchPlanner:
    """The planner, tuned, and drawing by weight if either option is given."""
    if weights is None and samples_per_epoch is None:
        planner.tune_to_all()
        return planner
    if not shuffle:
        option = "samples_per_epoch" if weights is None else "weights"
        raise ValueError(f"With {option}, samples are drawn at random. Pass shuffle=True.")
    count = len(planner.lengths)
    checked = np.ones(count) if weights is None else _as_weights(weights, count)
    if samples_per_epoch is None:
        return WeightedPlanner(planner, checked, planner.samples)
    if (samples := check_int("samples_per_epoch", samples_per_epoch)) >= _MOST_SAMPLES:
        raise ValueError(f"samples_per_epoch must be below {_MOST_SAMPLES:,}, not {samples:,}.")
    return WeightedPlanner(planner, checked, samples)


class WeightedPlanner(BatchPlanner):
    """Draws an epoch's samples, and has another planner group them."""

    def __init__(self, inner: BatchPlanner, weights: NDArray[np.float64], samples: int) -> None:
        self._inner, self._samples, self._digest = inner, samples, digest(weights)
        self.lengths, self.skipped = inner.lengths, inner.skipped
        weights[self.skipped] = 0
        if not weights.any():
            left = " once the oversized samples are skipped" if len(self.skipped) else ""
            raise ValueError(f"No sample has a weight above zero{left}, so none can be drawn.")
        weights /= weights.max()
        expected = np.rint(weights * (samples / math.fsum(weights.data) * _ONE)).astype(np.int64)
        self._certain = expected >> _FRACTION_BITS
        self._aside = np.concatenate([inner.skipped, inner.alone])
        self._is_alone = np.zeros(len(weights), bool)
        self._is_alone[inner.alone] = True
        # The samples that may come once more, from the longest down.
        uncertain = np.flatnonzero(expected % _ONE)
        self._uncertain = uncertain[longest_first(self.lengths[uncertain])]
        self._chances = expected[self._uncertain] % _ONE
        self._picks = samples - int(self._certain.sum())
        stratum = _ONE * max(_STRATUM_PICKS, -(-self._picks // (2**16 - 2)))
        self._strata = (self._chances.cumsum() // stratum).astype(np.uint16)

        typical = self._copies(self._counts(self._picked(random_for(0))))
        inner.tune(typical)
        self._least_pools = inner.pools_for(typical)
        # With padding there are more batches than the load says. If they are about as many as any
        # sample's copies, every copy gets a pool of its own.
        self._most_pools, most = 0, int(-(-expected.max() // _ONE))
        if inner.fixed_batch_size is None and most > inner.load(typical) / 2:
            batches = self.plan(None, 1).batches
            self._most_pools = most if most <= 1.25 * batches + 1 else 0
        self.pools = 2  # an epoch that needs too many batches can only be drawn again

    @property
    def samples(self) -> int:
        return self._samples

    @property
    def fixed_batch_count(self) -> bool:
        return self._inner.fixed_batch_size is not None and not self._is_alone.any()

    def plan(self, random: Random | None, pools: int) -> Plan:
        random = random or random_for(0)
        return self._plan(self._picked(random), random)

    def group(self, indices: Indices, random: Random | None, pools: int) -> Plan:
        return self._spread(np.bincount(indices, minlength=len(self.lengths)), random, 1)

    def batch_count(self, epoch: Callable[[int], Plan], pools: int) -> int:
        if self.fixed_batch_count:
            return epoch(0).batches
        # Redrawing an epoch that does not fit would make long samples rarer than their weights say.
        random = random_for(0)
        picked = np.sort(self._picked(random))
        rare = np.setdiff1d(np.arange(min(_RARE_PICKS, len(picked))), picked)
        heavy = self._plan(np.concatenate([rare, picked])[: len(picked)], random)
        counts = [heavy.batches, self.plan(None, 1).batches, *self.trial_counts(epoch, 2)]
        slack = max(counts[1:]) - min(counts[1:])
        return min(max(counts) + slack + self.spare_batches(epoch(0)), self._samples)

    def fewest_batches(self, usual: int) -> int:
        return usual

    def cells(self, plan: Plan) -> Lengths:
        return self._inner.cells(plan)

    def load(self, indices: Indices) -> float:
        return self._inner.load(indices)

    def work(self, plan: Plan) -> Lengths:
        return self._inner.work(plan)

    def sizes(self, plan: Plan) -> dict[str | None, tuple[Lengths, Lengths]]:
        return self._inner.sizes(plan)

    def spare_batches(self, plan: Plan) -> int:
        return self._inner.spare_batches(plan)

    def split(self, plan: Plan, count: int) -> Plan:
        return self._inner.split(plan, count)

    def fingerprint(self) -> dict[str, Any]:
        own = {"weights": self._digest, "samples_per_epoch": self._samples}
        return self._inner.fingerprint() | own

    def _picked(self, random: Random) -> Indices:
        """Which uncertain samples come once more: systematic sampling, in a shuffled order."""
        order = shuffled(random, len(self._uncertain))
        order = order[np.argsort(self._strata[order], kind="stable")]
        ends = self._chances[order].cumsum()
        if not self._picks:
            return order[:0]
        # Rounding may have left the chances a little short of the number of picks.
        first = random.randint(min(_ONE, ends[-1] - (self._picks - 1) * _ONE), dtype=np.int64)
        return order[np.searchsorted(ends, first + np.arange(self._picks) * _ONE, "right")]

    def _counts(self, picked: Indices) -> Indices:
        counts: Indices = self._certain.copy()
        counts[self._uncertain[picked]] += 1
        return counts

    def _copies(self, counts: Indices) -> Indices:
        return np.repeat(np.arange(len(counts)), np.where(self._is_alone, 0, counts))

    def _plan(self, picked: Indices, random: Random) -> Plan:
        counts = self._counts(picked)
        plan = self._spread(np.where(self._is_alone, 0, counts), random, self._least_pools)
        return plan.with_singles(np.repeat(self._inner.alone, counts[self._inner.alone]))

    def _spread(self, counts: Indices, random: Random | None, least_pools: int) -> Plan:
        """Deal the copies of each sample into different pools, and group each pool."""
        present = np.flatnonzero(counts)
        present = present[shuffled(random, len(present))]
        copies = np.repeat(present, counts[present])
        size = self._inner.fixed_batch_size
        batches = -(-len(copies) // size) if size else math.ceil(self.load(copies))
        pools = max(1, min(max(int(counts.max()), least_pools), max(batches, self._most_pools)))
        parts = [copies[pool::pools] for pool in range(pools)]
        rests = []
        if size and pools > 1 and len(copies) >= size * pools:
            # Pools of whole batches, and the rest of them together, leave one short batch.
            taken = 0
            for number, part in enumerate(parts):
                rest = len(part) % size
                part = np.roll(part, -taken)
                rests.append(part[:rest])
                parts[number], taken = part[rest:], taken + rest
        plans = [
            self._inner.group_pool(part[shuffled(random, len(part))], random, pools)
            for part in parts
        ]
        if sum(map(len, rests)):
            left = np.bincount(np.concatenate(rests), minlength=len(counts))
            plans.append(self._spread(left, random, 1))
        return Plan.joined(plans)


def _as_weights(given: Any, count: int) -> NDArray[np.float64]:
    weights = _as_array(given)
    if len(weights) != count:
        raise ValueError(
            f"There are {len(weights):,} weights for {count:,} samples. Give one for each "
            "sample, in dataset order, and not one for each class."
        )
    if weights.ndim != 1 or weights.dtype.kind not in "biuf":
        for index, item in enumerate(weights):
            if not isinstance(item, numbers.Real | np.bool_) and getattr(item, "ndim", None) != 0:
                raise ValueError(f"The weight of sample {index} is {item!r:.60}, not a number.")
    checked = weights.astype(np.float64)
    if not (valid := np.isfinite(checked) & (checked >= 0)).all():
        index = int(valid.argmin())
        raise ValueError(
            f"The weight of sample {index} is {checked[index]}. weights must be finite and not "
            "negative. Give 0 to a sample that should never come."
        )
    if count and not checked.any():
        raise ValueError("The weights are all zero. Give at least one sample a weight above zero.")
    return checked


def _as_array(given: Any) -> NDArray[Any]:
    if isinstance(given, torch.Tensor):
        given = given.detach().to("cpu", torch.float64).numpy()
    if getattr(given, "ndim", None) == 0:
        given = given.item()
    if isinstance(given, str | bytes | Mapping | Set) or not isinstance(given, Iterable):
        raise ValueError(
            "weights must list one number for each sample, in dataset order, and this is a "
            f"{type(given).__name__}. For a weight by class: [by_class[c] for c in labels]."
        )
    if hasattr(given, "__array__"):
        return np.asarray(given)
    return np.asarray(list(given), object)
