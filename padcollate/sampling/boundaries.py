"""The boundaries that waste least."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from padcollate._util.checks import check_int
from padcollate.sampling.lengths import Indices, Lengths, as_lengths


def bucket_boundaries(lengths: Iterable[float], count: int) -> list[Any]:
    """At most `count` boundaries that add the least padding when each length is rounded up to one.

    >>> bucket_boundaries([3, 4, 4, 9, 10, 30], 3)
    [4, 10, 30]

    The result is the exact optimum. Its last entry is the longest length.
    """
    checked, count = as_lengths(lengths), check_int("count", count)
    # A boundary is above zero. This moves every choice's total by the same amount.
    least = 1 if checked.dtype.kind == "i" else checked[checked > 0].min()
    values, weights = np.unique(np.maximum(checked, least), return_counts=True)
    if len(values) <= count:
        return list(values.tolist())
    covered = weights.cumsum()
    if float(values[-1]) * float(covered[-1]) >= 2**62:
        raise ValueError("These lengths are too large to add up exactly. Use a coarser unit.")
    # cost[j]: the fewest cells for all lengths up to values[j], with a boundary there.
    cost = values * covered
    choices = []
    for used in range(1, count):
        cost, previous = _add_boundary(cost, values, covered, used)
        choices.append(previous)
    chosen = [len(values) - 1]
    for previous in reversed(choices):
        chosen.append(int(previous[chosen[-1]]))
    return list(values[chosen[::-1]].tolist())


def _add_boundary(
    cost: Lengths, values: Lengths, covered: Indices, used: int
) -> tuple[Lengths, Indices]:
    """For each last boundary, the best cost with one more allowed, and the boundary before it.

    The best earlier boundary never moves back as the last one moves on. So the middle of a range
    bounds the search in both its halves, and each level of halving is one pass of array work.
    """
    best, previous = cost.copy(), np.zeros(len(cost), np.int64)
    low, high = np.array([used]), np.array([len(cost) - 1])
    first, last = low - 1, high - 1
    while len(low):
        middle = (low + high) // 2
        spans = np.minimum(last, middle - 1) - first + 1
        starts = spans.cumsum() - spans
        before = np.arange(spans.sum()) + np.repeat(first - starts, spans)
        ends = np.repeat(middle, spans)
        totals = cost[before] + values[ends] * (covered[ends] - covered[before])
        best[middle] = np.minimum.reduceat(totals, starts)
        hits = np.flatnonzero(totals == best[ends])
        previous[middle] = found = before[hits[np.searchsorted(hits, starts)]]
        low, high = np.concatenate([low, middle + 1]), np.concatenate([middle - 1, high])
        first, last = np.concatenate([first, found]), np.concatenate([found, last])
        live = low <= high
        low, high, first, last = low[live], high[live], first[live], last[live]
    return best, previous
