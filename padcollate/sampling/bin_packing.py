"""Pack items into rows, longest first, worked out on the histogram of their lengths."""

import heapq
from collections import Counter
from typing import NamedTuple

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


# A larger capacity is counted in coarser units, which bounds the number of distinct lengths.
_MOST_UNITS = 4096
# The search ends after this many rows have been composed, or this close to the fewest possible.
_EFFORT = 40_000
_CLOSE_ENOUGH = 1e-4
_PAIR_REACH = 64

# Each row's lengths with their numbers, and how many such rows there are.
Patterns = list[tuple[Counter[int], int]]


class Strategy(NamedTuple):
    # The space that one item may leave in a row before a pair is looked for, in 96ths of it.
    tolerance: int
    # Whether to take the pair that there are most of, or else the most uneven.
    plentiful: bool


# No one strategy suits all data. A coarse sweep comes first, in case the effort runs out.
_TOLERANCES = sorted(range(32), key=lambda number: -(number & -number) if number else -32)
_STRATEGIES = [Strategy(number, choice) for number in _TOLERANCES for choice in (True, False)]


def best_strategy(descending: Lengths, capacity: int) -> Strategy | None:
    """The one that needs the fewest rows, or None if none beats best fit."""
    fewest = int(best_fit(descending, capacity).max(initial=-1)) + 1
    units, room = _coarse(descending, capacity)
    lengths, counts = histogram(units)
    least = -(-sum(map(int.__mul__, lengths, counts)) // max(room, 1))
    best, effort = None, 0
    for strategy in _STRATEGIES:
        if fewest <= max(1, least * (1 + _CLOSE_ENOUGH)) or effort > _EFFORT:
            break
        patterns = _patterns(lengths, counts, room, strategy)
        effort += len(patterns)
        if (rows := sum(times for _, times in patterns)) < fewest:
            best, fewest = strategy, rows
    return best


def tight_fit(descending: Lengths, capacity: int, strategy: Strategy | None) -> Indices:
    """The row of each item, in no more rows than best fit takes.

    Best fit uses up the short items early, and leaves middling ones that fill no row. Here a row
    that one item would not fill is closed by two, and is then repeated while its lengths last.
    """
    plain = best_fit(descending, capacity)
    if strategy is None:
        return plain
    units, room = _coarse(descending, capacity)
    lengths, counts = histogram(units)
    places: dict[int, Placements] = {length: [] for length in lengths}
    opened = 0
    for row, times in _patterns(lengths, counts, room, strategy):
        for length, each in row.items():
            places[length].append((opened, times, each))
        opened += times
    if opened > plain.max(initial=-1):
        return plain
    if 0 in places:
        places[0] = spread_empty(counts[-1], opened)
    return rows_of([place for length in lengths for place in places[length]])


def _coarse(descending: Lengths, capacity: int) -> tuple[Lengths, int]:
    """Lengths are rounded up, so what fits in the coarse units fits."""
    if capacity <= _MOST_UNITS:
        return descending, capacity
    unit = -(-capacity // _MOST_UNITS)
    room = capacity // unit
    return np.minimum(-(-descending.astype(np.int64) // unit), room), room


def _patterns(lengths: list[int], counts: list[int], capacity: int, strategy: Strategy) -> Patterns:
    stock, patterns = _Stock(lengths, counts, capacity), []
    tolerance = strategy.tolerance * capacity // 96
    while stock.longest(capacity):
        row: Counter[int] = Counter()
        space = capacity
        while one := stock.longest(space):
            chosen: tuple[int, ...] = (one,)
            if row and tolerance < space - one <= one:
                chosen = stock.pair(space, one, strategy.plentiful) or chosen
            for length in chosen:
                stock.take(length, 1)
                row[length] += 1
                space -= length
        again = min(int(stock.left[length]) // each for length, each in row.items())
        for length, each in row.items() if again else ():
            stock.take(length, again * each)
        patterns.append((row, again + 1))
    return patterns


class _Stock:
    """The items still to pack. Integers serve as sets of bits, to find a pair in one step."""

    def __init__(self, lengths: list[int], counts: list[int], capacity: int) -> None:
        self.left = np.zeros(capacity + 1, np.int64)
        self.left[lengths] = counts
        self._capacity = capacity
        self._present = sum(1 << length for length in lengths if length)
        self._mirrored = sum(1 << capacity - length for length in lengths if length)

    def longest(self, space: int) -> int:
        """The longest that fits, or 0."""
        return (self._present & (2 << space) - 1 | 1).bit_length() - 1

    def take(self, length: int, count: int) -> None:
        self.left[length] -= count
        if not self.left[length]:
            self._present ^= 1 << length
            self._mirrored ^= 1 << self._capacity - length

    def pair(self, space: int, one: int, plentiful: bool) -> tuple[int, int] | None:
        """Two items that fill `space` best, if they fill it better than `one` does."""
        for both in range(space, max(one, space - _PAIR_REACH), -1):
            # Bit n is set if there are items of the lengths n and both - n.
            found = self._present & self._mirrored >> self._capacity - both
            half = both // 2
            if both % 2 == 0 and found >> half & 1 and self.left[half] < 2:
                found ^= 1 << half
            if found:
                short = (found & -found).bit_length() - 1
                if plentiful:
                    partners = self.left[both - half : both - short + 1][::-1]
                    ways = self.left[short : half + 1] * partners
                    ways[-1] -= self.left[half] * (both % 2 == 0)
                    short += int(ways.argmax())
                return both - short, short
        return None
