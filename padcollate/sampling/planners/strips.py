"""Order samples that have several lengths, such as audio and text, or height and width."""

import functools
import math

import numpy as np

from padcollate.sampling.lengths import Floats, Indices, longest_first, mean, positions, total
from padcollate.sampling.plan import Plan, Random, random_for
from padcollate.sampling.planners.cutting import Cutter
from padcollate.sampling.planners.noise import calibrated_noise, can_mix, tailed_noise
from padcollate.sampling.sizes import Sizes

# The repeat rate is this over the number of batches: a little below that of one length in pools.
_REPEAT_BATCHES = 60
_MOST_REPEAT = 0.25
# The noise that is needed does not depend on the size of the dataset, so a part of it will do.
_CALIBRATED_BATCHES = 3_000
_LAST_STEP = 2**24 - 1
# A spread below this, in multiples of the axis's mean, is rounding error.
_FLAT = 1e-9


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

        typical = typical[can_mix(sizes.room[typical])]
        batches = total(1 / sizes.room[typical])
        if batches > _CALIBRATED_BATCHES:
            count = round(len(typical) * _CALIBRATED_BATCHES / batches)
            typical = typical[random_for(0).permutation(len(typical))[:count]]
        batches = max(1, total(1 / sizes.room[typical]))
        self.repeat = min(_REPEAT_BATCHES / batches, _MOST_REPEAT + (1 - _MOST_REPEAT) / batches)
        cut = functools.partial(self.batches, typical)
        self.noise = calibrated_noise(cut, len(typical), self.repeat, first_guess=0.03)

    def order(self, indices: Indices, ranks: int, random: Random | None, noise: float) -> Indices:
        """Positions in `indices`. The strips are as wide as a step of `ranks` batches is long."""
        order = positions(len(indices))
        strips = np.zeros(len(indices), np.int64)
        share = 1 / self._sizes.room[indices]
        counts = _strip_counts(self._spreads, total(share) / ranks)
        for axis, count in counts.items():
            keys = self._sizes.widths[axis][indices[order]] / self._means[axis]
            if random is not None and noise:
                keys += noise * tailed_noise(random, len(keys))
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
