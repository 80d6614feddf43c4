"""Orders in which neighbours have similar lengths, and which change from epoch to epoch.

There are three: sorted random pools, one noisy sort, and strips for several lengths. All use
integer or exactly rounded arithmetic. NumPy's `log`, `power` and `sum` may differ in the last bit
between versions and processors, and ranks must agree on every batch.
"""

import functools
import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from padcollate.sampling.cutting import Cutter
from padcollate.sampling.lengths import (
    Floats,
    Indices,
    Lengths,
    longest_first,
    mean,
    positions,
    total,
)
from padcollate.sampling.plan import Plan, Random, random_for
from padcollate.sampling.sizes import Sizes

# Batches change as much as they would in this many fixed buckets of equal total length.
_BUCKETS = 100
_MOST_REPEAT = 0.3
# Beyond this size, a larger dataset is used to pad less, and not to mix more.
_ENOUGH_SAMPLES = 70_000

# Strips' repeat rate is this over the number of batches: a little below that of pools.
_REPEAT_BATCHES = 60
_MOST_STRIP_REPEAT = 0.25
# The noise that is needed does not depend on the size of the dataset, so a part of it will do.
_CALIBRATED_BATCHES = 3_000
_LAST_STEP = 2**24 - 1
# A spread below this, in multiples of the axis's mean, is rounding error.
_FLAT = 1e-9

_ONE = np.float64(1).view(np.int64)
_ROUNDS = 4
# Enough samples to measure the repeat rate to a few percent.
_MEASURED = 8_000
_LARGEST_STEP = 6.0
_FEW_BATCHES = 10


def pool_count(room: Indices, pool_batches: int) -> int:
    """How many pools of about `pool_batches` batches these samples fill."""
    if not len(room) or len(room) <= room.min():
        return 1
    # A sample takes up 1/room of a batch. One pool would give the same batches each time.
    return max(2, round(float((1 / room).sum()) / pool_batches))


def pooled_batches(sizes: Sizes, shuffled: Indices, pools: int) -> Plan:
    """Each pool, sorted and cut into batches by itself."""
    # With no budget, pools of whole batches leave a single short batch in the pass.
    unit = (sizes.limits.batch_size if sizes.limits.budget is None else None) or 1
    units = -(-len(shuffled) // unit)
    edges = [units * pool // pools * unit for pool in range(pools + 1)]
    parts = [shuffled[start:end] for start, end in pairwise(edges)]
    parts = [part[longest_first(sizes.lengths[part])] for part in parts]
    return Plan.joined([_full_batches(part, sizes.room[part]) for part in parts])


class NoisySort:
    """The scale and the noise of `method="tight"`, for samples given from the longest down.

    Random pools mix lengths equally everywhere. Here the noise is added on a warped scale, so it is
    small where neighbours differ much or batches are small, and large where mixing costs little.
    """

    def __init__(self, widths: Lengths, room: Indices) -> None:
        widths, room = widths[::-1], room[::-1]
        firsts = np.flatnonzero(np.diff(widths, prepend=-1))
        counts = np.diff(firsts, append=len(widths))
        self._widths = widths[firsts]
        # For a given repeat rate, padding is least with noise in proportion to the batch size over
        # the square root of the density of lengths.
        steps = np.sqrt(np.diff(self._widths) * (counts[1:] + counts[:-1] + 0.0)) / room[firsts[1:]]
        self._scale = np.concatenate([[0], steps.cumsum() / (total(steps) or 1)])

        mixes = _can_mix(room)
        widths, room = widths[mixes], room[mixes]
        batches = max(1, total(1 / room[::-1]))
        ends = _bucket_ends(widths)
        self.buckets = len(ends)
        repeat = _repeat_in_buckets(ends, room) * max(1, len(room) / _ENOUGH_SAMPLES)
        self.repeat = min(repeat, _MOST_REPEAT + (1 - _MOST_REPEAT) / batches)
        self.noise = 0.0
        if self.repeat:
            cut = functools.partial(noisy_batches, self.scale(widths[::-1]), room[::-1])
            first_guess = 0.3 / (self.repeat * batches)
            self.noise = _calibrated_noise(cut, len(room), self.repeat, first_guess)

    def scale(self, descending: Lengths) -> Floats:
        """Each of these widths on the warped scale."""
        firsts = np.flatnonzero(np.diff(descending, prepend=-1))
        places = np.searchsorted(self._widths[:-1], descending[firsts])
        return np.repeat(self._scale[places], np.diff(firsts, append=len(descending)))


def noisy_order(scale: Floats, random: Random | None, noise: float) -> Indices:
    """Positions in `scale`, which descends."""
    if random is None or not noise:
        return positions(len(scale))
    # The noise only raises keys. A short sample in a batch of long ones pads only itself, and a
    # long one among short ones would pad them all.
    keys = _tailed_noise(random, len(scale))
    keys *= noise
    keys += scale
    keys *= 2.0 ** (61 - len(scale).bit_length()) / (keys.max() or 1)
    return longest_first(keys.astype(np.int64))


def noisy_batches(scale: Floats, room: Indices, random: Random | None, noise: float) -> Plan:
    """Batches of positions in `scale` for one rank, to measure how much they change."""
    order = noisy_order(scale, random, noise)
    return _full_batches(order, room[order])


def _full_batches(order: Indices, room: Indices) -> Plan:
    """Cut an order so that each batch holds as many as the longest sample still to come allows."""
    allowed = np.minimum.accumulate(room[::-1])[::-1].data
    starts, start = [], 0
    while start < len(order):
        starts.append(start)
        start += allowed[start]
    return Plan(order, np.array([*starts, len(order)], np.int64))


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
    if pairs.any():
        return total(again) / total(pairs)
    return float(room.max() > 1)


class Strips:
    """An order in which neighbours are close on several axes, tuned to some typical samples.

    The samples are cut into strips on the first axis, each strip into strips on the next, and so
    on. Every other strip is sorted backwards, so that neighbours stay close from one strip to the
    next.
    """

    def __init__(self, sizes: Sizes, typical: Indices) -> None:
        self._sizes = sizes
        self._means = [mean(axis[typical]) for axis in sizes.widths]
        self._spreads = _spreads(
            [axis[typical] / by for axis, by in zip(sizes.widths, self._means)]
        )

        typical = typical[_can_mix(sizes.room[typical])]
        batches = total(1 / sizes.room[typical])
        if batches > _CALIBRATED_BATCHES:
            count = round(len(typical) * _CALIBRATED_BATCHES / batches)
            typical = typical[random_for(0).permutation(len(typical))[:count]]
        batches = max(1, total(1 / sizes.room[typical]))
        most_repeat = _MOST_STRIP_REPEAT + (1 - _MOST_STRIP_REPEAT) / batches
        self.repeat = min(_REPEAT_BATCHES / batches, most_repeat)
        cut = functools.partial(self.batches, typical)
        self.noise = _calibrated_noise(cut, len(typical), self.repeat, first_guess=0.03)

    def order(self, indices: Indices, ranks: int, random: Random | None, noise: float) -> Indices:
        """Positions in `indices`. The strips are as wide as a step of `ranks` batches is long."""
        order = positions(len(indices))
        strips = np.zeros(len(indices), np.int64)
        share = 1 / self._sizes.room[indices]
        counts = _strip_counts(self._spreads, total(share) / ranks)
        for axis, count in counts.items():
            keys = self._sizes.widths[axis][indices[order]] / self._means[axis]
            if random is not None and noise:
                keys += noise * _tailed_noise(random, len(keys))
            steps = (keys * (_LAST_STEP / (keys.max() or 1))).astype(np.int64)
            steps = np.where(strips % 2, _LAST_STEP - steps, steps)
            order = order[longest_first((strips[-1] - strips) * (_LAST_STEP + 1) + steps)]
            if axis != max(counts):
                strips = _subdivided(strips, share[order], count)
        return order

    def batches(self, indices: Indices, random: Random | None, noise: float) -> Plan:
        """Batches of positions in `indices` for one rank, to measure how much they change."""
        order = self.order(indices, 1, random, noise)
        return Plan(order, Cutter(self._sizes, indices[order], ranks=1).full_steps())


def _spreads(axes: list[Floats]) -> list[float]:
    """How much each axis varies among samples that are alike on the axes before it."""
    rests: list[Floats] = []
    for axis in axes:
        rest = axis - total(axis) / max(1, len(axis))
        for earlier in rests:
            if (square := total(earlier * earlier)) > _FLAT**2 * len(earlier):
                rest = rest - earlier * (total(rest * earlier) / square)
        rests.append(rest)
    return [math.sqrt(total(rest * rest) / max(1, len(rest))) for rest in rests]


def _strip_counts(spreads: list[float], batches: float) -> dict[int, int]:
    """The axes to sort on, with strips for each, so that a batch is about as wide on all."""
    axes = [axis for axis, spread in enumerate(spreads) if spread > _FLAT] or [0]
    while len(axes) > 1:
        width = (math.prod(spreads[axis] for axis in axes) / batches) ** (1 / len(axes))
        # Rounded off, so that the last bit of the power cannot matter.
        counts = {axis: round(spreads[axis] / width, 6) for axis in axes}
        if min(counts.values()) >= 1:
            return {axis: round(count) for axis, count in counts.items()}
        axes.remove(min(axes, key=counts.__getitem__))
    return {axes[0]: 1}


def _subdivided(strips: Indices, share: Floats, count: int) -> Indices:
    """Cut each strip into `count` that hold equal numbers of batches."""
    before = share.cumsum() - share
    firsts = np.flatnonzero(np.diff(strips, prepend=-1))
    sizes = np.diff(firsts, append=len(strips))
    loads = np.diff(before[firsts], append=before[-1] + share[-1])
    parts = (before - np.repeat(before[firsts], sizes)) * np.repeat(count / loads, sizes)
    subdivided: Indices = strips * count + np.minimum(parts.astype(np.int64), count - 1)
    return subdivided


def _tailed_noise(random: Random, count: int) -> Floats:
    """About exponential, with mean 1.5. A float's bits are a piecewise-linear logarithm."""
    uniform = 1 - random.random_sample(count)
    noise: Floats = (_ONE - uniform.view(np.int64)) * 2.0**-52
    return noise


def _calibrated_noise(
    batches: Callable[[Random, float], Plan], count: int, repeat: float, first_guess: float
) -> float:
    """The noise at which that share of a batch's pairs meet again in another epoch.

    `batches` groups the numbers below `count`, with some noise.
    """
    random = random_for(0)
    epochs = min(8, 1 + -(-_MEASURED // count))

    def batch_numbers(noise: float) -> Indices:
        plan = batches(random, noise)
        numbers = np.empty(count, np.int64)
        numbers[plan.indices] = plan.batch_numbers()
        return numbers

    noise = first_guess
    for _ in range(_ROUNDS):
        # The rate is about inversely proportional to the noise.
        step = _repeat_rate([batch_numbers(noise) for _ in range(epochs)]) / repeat
        noise *= min(max(step, 1 / _LARGEST_STEP), _LARGEST_STEP)
        if math.isclose(step, 1, rel_tol=0.03):
            break
    return noise


def _can_mix(room: Indices) -> NDArray[np.bool_]:
    """Which samples to calibrate on. Those that fit in very few batches meet again at any noise."""
    mixes = room * _FEW_BATCHES <= len(room)
    if 3 * np.count_nonzero(mixes) >= len(room):
        return mixes
    return np.ones(len(room), bool)


def _repeat_rate(epochs: list[Indices]) -> float:
    """The share of pairs in a batch that share one in the next epoch too."""
    pairs = again = 0
    for first, second in pairwise(epochs):
        both = np.sort(first * (int(second.max()) + 1) + second)
        runs = np.diff(np.flatnonzero(np.diff(both, prepend=-1, append=-1)))
        sizes = np.bincount(first)
        again += int(runs @ (runs - 1))
        pairs += int(sizes @ (sizes - 1))
    return again / pairs if pairs else 0.0
