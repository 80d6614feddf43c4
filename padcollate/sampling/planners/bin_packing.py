"""Pack items into rows by best fit, longest first, worked out on the histogram of lengths."""

import heapq

import numpy as np

from padcollate.sampling.lengths import Indices, Lengths

# The first row, the number of rows, and the items put in each. They are in the items' order.
Placements = list[tuple[int, int, int]]


def histogram(descending: Lengths) -> tuple[list[int], list[int]]:
    """The distinct lengths, from the longest down, and how many items have each."""
    firsts = np.flatnonzero(np.diff(descending, prepend=-1))
    return descending[firsts].tolist(), np.diff(firsts, append=len(descending)).tolist()


def rows_of(placed: Placements) -> Indices:
    """The row of each item."""
    starts, numbers, items = np.array(placed, np.int64).reshape(-1, 3).T
    rows = np.repeat(starts - (numbers.cumsum() - numbers), numbers)
    rows += np.arange(len(rows))
    return np.repeat(rows, np.repeat(items, numbers))


def spread_empty(count: int, rows: int) -> Placements:
    """Items of no length, evenly over the rows."""
    each, extra = divmod(count, max(rows, 1))
    return [(0, max(rows, 1), each), (0, extra, 1)]


def best_fit(descending: Lengths, capacity: int) -> Indices:
    """The row of each item. Rows with equal space left are filled as one run."""
    runs: dict[int, list[tuple[int, int]]] = {}  # space left -> (first row, number of rows)
    # The keys of `runs`. Lengths only fall and the least space that fits is always taken, so those
    # that fit form a stack with the least on top. The others wait, negated, in a heap.
    fitting: list[int] = []
    waiting: list[int] = []
    placed: Placements = []
    opened = 0
    for length, count in zip(*histogram(descending)):
        if not length:
            placed += spread_empty(count, opened)
            break
        while waiting and -waiting[0] >= length:
            fitting.append(-heapq.heappop(waiting))
        while count:
            space = fitting[-1] if fitting else capacity
            each = min(space // length, count)
            if fitting:
                first, free = runs[space].pop()
                rows = min(free, count // each)
                if rows < free:
                    runs[space].append((first + rows, free - rows))
                elif not runs[space]:
                    del runs[fitting.pop()]
            else:
                first, rows = opened, count // each
                opened += rows
            placed.append((first, rows, each))
            count -= rows * each
            space -= each * length
            if space not in runs:
                if space >= length:
                    fitting.append(space)
                else:
                    heapq.heappush(waiting, -space)
            runs.setdefault(space, []).append((first, rows))
    return rows_of(placed)
