"""Group samples of similar length by one noisy sort, then split the batches that pad most.

Random pools mix lengths equally everywhere. Here the noise is added on a warped scale, so it is
small where neighbours differ much or batches are small, and large where mixing costs little.
"""

import functools
import heapq

import numpy as np

from padcollate.sampling.lengths import Indices, Lengths, longest_first, total
from padcollate.sampling.planners.noise import FULL_NOISE, NoisyPlanner, can_mix, tailed_noise
from padcollate.sampling.planners.plan import Plan, Random
from padcollate.sampling.planners.pooled import BucketPlanner

# Batches change as much as they would in this many fixed buckets of equal total length.
_BUCKETS = 100
_MOST_REPEAT = 0.3
# Beyond this size, a larger dataset is used to pad less, and not to mix more.
_ENOUGH_SAMPLES = 70_000


class TightBucketPlanner(NoisyPlanner, BucketPlanner):
    _most_splits = 0

    def tune(self, typical: Indices) -> None:
        self.pools = FULL_NOISE
        self._scale = np.zeros(len(self.lengths))
        # Kept, so that an epoch of all samples needs only the one sort with noise.
        self._ranked = ranked = longest_first(self.lengths)
        typical = np.repeat(ranked, np.bincount(typical, minlength=len(ranked))[ranked])
        if not len(typical):
            return
        widths, room = self._widths[typical][::-1], self._room[typical][::-1]
        firsts = np.flatnonzero(np.diff(widths, prepend=-1))
        values, counts = widths[firsts], np.diff(firsts, append=len(widths))
        # For a given repeat rate, padding is least with noise in proportion to the batch size over
        # the square root of the density of lengths.
        steps = np.sqrt(np.diff(values) * (counts[1:] + counts[:-1] + 0.0)) / room[firsts[1:]]
        scale = np.concatenate([[0], steps.cumsum() / (total(steps) or 1)])
        self._scale[ranked] = scale[np.searchsorted(values[:-1], self._widths[ranked])]
        mixes = can_mix(room)
        typical, widths, room = typical[mixes[::-1]], widths[mixes], room[mixes]
        batches, ends = self.load(typical), _bucket_ends(widths)
        self._most_splits = 2 * len(ends) // 5
        repeat = _repeat_in_buckets(ends, room) * max(1, len(typical) / _ENOUGH_SAMPLES)
        repeat = min(repeat, _MOST_REPEAT + (1 - _MOST_REPEAT) / max(1, batches))
        if repeat:
            arrange = functools.partial(_noisy_cut, self._scale[typical], room[::-1])
            self._calibrate(arrange, len(typical), repeat, 0.3 / (repeat * max(1, batches)))

    def plan(self, random: Random | None, pools: int) -> Plan:
        if pools < FULL_NOISE or not self._noise:
            return super().plan(random, pools)
        ranked = self._ranked
        if len(self._aside):
            ranked = ranked[~np.isin(ranked, self._aside)]
        return self._in_order(ranked, random, self._noise).with_singles(self.alone)

    def pools_for(self, typical: Indices) -> int:
        return 1

    def _arrange(self, indices: Indices, random: Random | None, noise: float) -> Plan:
        return self._in_order(indices[longest_first(self.lengths[indices])], random, noise)

    def _in_order(self, ranked: Indices, random: Random | None, noise: float) -> Plan:
        plan = _noisy_cut(self._scale[ranked], self._room[ranked], random, noise).sorted_within()
        return Plan(ranked[plan.indices], plan.offsets)

    def spare_batches(self, plan: Plan) -> int:
        if self.fixed_batch_count:
            return 0
        return len(self._best_cuts(plan, min(self._most_splits, plan.batches // 8)))

    def split(self, plan: Plan, count: int) -> Plan:
        cuts = np.array(self._best_cuts(plan, count - plan.batches), np.int64)
        return Plan(plan.indices, np.sort(np.concatenate([plan.offsets, cuts]))).split_to(count)

    def _best_cuts(self, plan: Plan, most: int) -> list[int]:
        """Up to `most` places in `plan.indices`, each the one that then saves the most padding."""
        if not most:
            return []
        widths, sizes = self._widths[plan.indices], plan.sizes
        # A cut lets the rest of the batch be padded to the sample after it.
        rest = np.repeat(plan.offsets[1:], sizes) - np.arange(len(widths))
        gains = (np.repeat(widths[plan.offsets[:-1]], sizes) - widths) * (rest + 0.0)
        best = np.argsort(-np.maximum.reduceat(gains, plan.offsets[:-1]), kind="stable")[:most]
        heap = [_best_cut(widths, *plan.offsets[n : n + 2].tolist()) for n in best]
        heapq.heapify(heap)
        cuts: list[int] = []
        while len(cuts) < most and heap[0][0] < 0:
            _, start, cut, end = heap[0]
            cuts.append(cut)
            heapq.heapreplace(heap, _best_cut(widths, start, cut))
            heapq.heappush(heap, _best_cut(widths, cut, end))
        return cuts


def _noisy_cut(scale: Lengths, room: Indices, random: Random | None, noise: float) -> Plan:
    """Batches of positions in `scale`, which descends."""
    order = np.arange(len(scale))
    if random is not None and noise:
        # The noise only raises keys. A short sample in a batch of long ones pads only itself, and
        # a long one among short ones would pad them all.
        keys = tailed_noise(random, len(scale))
        keys *= noise
        keys += scale
        keys *= 2.0 ** (61 - len(scale).bit_length()) / (keys.max() or 1)
        order = longest_first(keys.astype(np.int64))
    # A batch may hold as many as the longest sample still to come allows.
    allowed = np.minimum.accumulate(room[order][::-1])[::-1].data
    starts = [0]
    while (start := starts[-1] + allowed[starts[-1]]) < len(order):
        starts.append(start)
    return Plan(order, np.array([*starts, len(order)]))


def _best_cut(widths: Lengths, start: int, end: int) -> tuple[float, int, int, int]:
    """The change in padding, and the start, best cut and end of one batch."""
    gains = (widths[start] - widths[start:end]) * np.arange(end - start, 0, -1.0)
    return -float(gains.max()), start, start + int(gains.argmax()), end


def _bucket_ends(ascending: Lengths) -> Indices:
    """Where buckets of equal total length end. Equal lengths share a bucket."""
    filled = ascending.cumsum(dtype=np.float64)
    tops = ascending[np.searchsorted(filled, filled[-1] * np.arange(1, _BUCKETS) / _BUCKETS)]
    return np.unique([*np.searchsorted(ascending, tops, "right"), len(ascending)])


def _repeat_in_buckets(ends: Indices, room: Indices) -> float:
    """The share of pairs in a batch that would meet again, were each bucket shuffled and cut."""
    counts, size = np.diff(ends, prepend=0) + 0.0, room[ends - 1]
    rest = counts % size
    pairs = (counts - rest) * (size - 1) + rest * (rest - 1)
    again = pairs * pairs / np.maximum(counts * (counts - 1), 1)
    return total(again) / total(pairs) if pairs.any() else float(room.max() > 1)
