"""Order samples of one length by one noisy sort, for `method="tight"`.

Random pools mix lengths equally everywhere. Here the noise is added on a warped scale, so it is
small where neighbours differ much or batches are small, and large where mixing costs little.
"""

import functools

import numpy as np

from padcollate.sampling.lengths import Floats, Indices, Lengths, longest_first, positions, total
from padcollate.sampling.plan import Plan, Random
from padcollate.sampling.planners.noise import calibrated_noise, can_mix, tailed_noise

# Batches change as much as they would in this many fixed buckets of equal total length.
_BUCKETS = 100
_MOST_REPEAT = 0.3
# Beyond this size, a larger dataset is used to pad less, and not to mix more.
_ENOUGH_SAMPLES = 70_000


class NoisySort:
    """The scale and the noise for samples like these, which are given from the longest down."""

    def __init__(self, widths: Lengths, room: Indices) -> None:
        widths, room = widths[::-1], room[::-1]
        firsts = np.flatnonzero(np.diff(widths, prepend=-1))
        counts = np.diff(firsts, append=len(widths))
        self._widths = widths[firsts]
        # For a given repeat rate, padding is least with noise in proportion to the batch size over
        # the square root of the density of lengths.
        steps = np.sqrt(np.diff(self._widths) * (counts[1:] + counts[:-1] + 0.0)) / room[firsts[1:]]
        self._scale = np.concatenate([[0], steps.cumsum() / (total(steps) or 1)])

        mixes = can_mix(room)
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
            self.noise = calibrated_noise(cut, len(room), self.repeat, first_guess)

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
    keys = tailed_noise(random, len(scale))
    keys *= noise
    keys += scale
    keys *= 2.0 ** (61 - len(scale).bit_length()) / (keys.max() or 1)
    return longest_first(keys.astype(np.int64))


def noisy_batches(scale: Floats, room: Indices, random: Random | None, noise: float) -> Plan:
    """Batches of positions in `scale` for one rank, to measure how much they change."""
    order = noisy_order(scale, random, noise)
    # A batch may hold as many as the longest sample still to come allows.
    allowed = np.minimum.accumulate(room[order][::-1])[::-1].data
    starts = [0]
    while (start := starts[-1] + allowed[starts[-1]]) < len(order):
        starts.append(start)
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
    return total(again) / total(pairs) if pairs.any() else float(room.max() > 1)
