"""Draw an epoch in which each sample comes in proportion to its weight."""

import math
from typing import Any

import numpy as np

from padcollate._util.checks import check_int
from padcollate.sampling.lengths import (
    Floats,
    Indices,
    Lengths,
    as_numbers,
    check_count,
    longest_first,
    positions,
)
from padcollate.sampling.plan import Random, shuffled

# Expected counts are fixed-point numbers, so that they add up exactly.
_FRACTION_BITS = 31
_ONE = 1 << _FRACTION_BITS
# Samples are rounded up in strata of similar length, with about this many picks in each. Every
# epoch then has nearly the same lengths, and so needs nearly the same number of batches.
_STRATUM_PICKS = 8


class WeightedDraw:
    """Each sample's expected number of copies, rounded up or down at random.

    The samples that are rounded up are the epoch's picks.
    """

    def __init__(self, lengths: Lengths, weights: Floats, samples: int) -> None:
        weights = weights / weights.max()
        expected = np.rint(weights * (samples / math.fsum(weights.data) * _ONE)).astype(np.int64)
        self.most_copies = int(-(-expected.max() // _ONE))
        self._certain = expected >> _FRACTION_BITS
        # The samples that may come once more, from the longest down.
        uncertain = np.flatnonzero(expected % _ONE)
        self._uncertain = uncertain[longest_first(lengths[uncertain])]
        self._chances = expected[self._uncertain] % _ONE
        self._picks = samples - int(self._certain.sum())
        stratum = _ONE * max(_STRATUM_PICKS, -(-self._picks // (2**16 - 2)))
        self._strata = (self._chances.cumsum() // stratum).astype(np.uint16)

    def picks(self, random: Random) -> Indices:
        """Systematic sampling, in an order that is shuffled within each stratum."""
        order = shuffled(random, len(self._uncertain))
        order = order[np.argsort(self._strata[order], kind="stable")]
        ends = self._chances[order].cumsum()
        if not self._picks:
            return order[:0]
        # Rounding may have left the chances a little short of the number of picks.
        first = random.randint(min(_ONE, ends[-1] - (self._picks - 1) * _ONE), dtype=np.int64)
        points = first + positions(self._picks) * _ONE
        return order[np.searchsorted(ends, points, "right")]

    def longest_picks(self) -> Indices:
        """The first samples of each stratum: no epoch's n-th longest pick is longer than theirs."""
        numbers = positions(self._picks)
        strata = self._strata[np.searchsorted(self._chances.cumsum(), numbers * _ONE, "right")]
        firsts = np.searchsorted(self._strata, strata)
        picks: Indices = np.maximum.accumulate(firsts - numbers) + numbers
        return picks

    def counts(self, picks: Indices) -> Indices:
        """The copies of each sample."""
        counts: Indices = self._certain.copy()
        counts[self._uncertain[picks]] += 1
        return counts


def as_weights(
    given: Any, samples_per_epoch: int | None, count: int, skipped: Indices, shuffle: bool
) -> Floats | None:
    """A checked weight for each of the `count` samples, or None if each simply comes once."""
    if given is None and samples_per_epoch is None:
        return None
    if not shuffle:
        raise ValueError("weights and samples_per_epoch draw samples at random. Pass shuffle=True.")
    if samples_per_epoch is not None and check_int("samples_per_epoch", samples_per_epoch) >= _ONE:
        raise ValueError(f"samples_per_epoch must be below {_ONE:,}, not {samples_per_epoch:,}.")
    weights = np.ones(count)
    if given is not None:
        advice = "Give numbers. For a weight by class: [by_class[c] for c in labels]."
        weights = as_numbers("weight", given, advice, kinds="biuf").astype(np.float64)
        check_count("weights", weights, count)
    if not np.delete(weights, skipped).any():
        raise ValueError("The weights are all zero, or their samples are skipped as oversized.")
    return weights
