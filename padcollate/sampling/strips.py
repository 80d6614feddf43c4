"""An order in which neighbours are close on several axes.

The samples are cut into strips on the first axis, each strip into strips on the next, and so on.
Every other strip is sorted backwards, so that neighbours stay close from one strip to the next.
"""

import math

import numpy as np

from padcollate.sampling.lengths import Floats, Indices, Lengths, longest_first, mean, total
from padcollate.sampling.planners.noise import tailed_noise
from padcollate.sampling.planners.plan import Random

_LAST_STEP = 2**24 - 1
# A spread below this, in multiples of the axis's mean, is rounding error.
_FLAT = 1e-9


class Strips:
    def __init__(self, axes: list[Lengths], typical: Indices) -> None:
        self._axes = [axis / mean(axis[typical]) for axis in axes]
        self._spreads = _spreads([axis[typical] for axis in self._axes])

    def order(
        self, indices: Indices, room: Indices, random: Random | None, noise: float
    ) -> Indices:
        """Positions in `indices`. `room` is the batch size that each of those samples allows."""
        order, strips = np.arange(len(indices)), np.zeros(len(indices), np.int64)
        share = 1 / room
        counts = _strip_counts(self._spreads, total(share))
        for axis, count in counts.items():
            keys = self._axes[axis][indices[order]]
            if random is not None and noise:
                keys += noise * tailed_noise(random, len(keys))
            steps = (keys * (_LAST_STEP / (keys.max() or 1))).astype(np.int64)
            steps = np.where(strips % 2, _LAST_STEP - steps, steps)
            order = order[longest_first((strips[-1] - strips) * (_LAST_STEP + 1) + steps)]
            if axis != max(counts):
                strips = _subdivided(strips, share[order], count)
        return order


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
