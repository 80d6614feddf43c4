"""Pack samples into rows: best fit, longest first, worked out on the histogram of lengths."""

import bisect
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from padcollate._options import check_choice, check_int, check_positive
from padcollate.rules import PackRows
from padcollate.sampling.lengths import (
    OVERSIZED,
    Indices,
    Lengths,
    Namer,
    Oversized,
    as_lengths,
    by_index,
    longest_first,
    set_aside,
)
from padcollate.sampling.plan import Plan, Random, shuffled


def pack_lengths(lengths: Iterable[float], capacity: float) -> Indices:
    """The row of each item, such that no row's lengths add up to more than `capacity`.

    >>> pack_lengths([3, 5, 2, 4], 7).tolist()
    [1, 0, 0, 1]
    """
    checked, capacity = as_lengths(lengths), check_positive("capacity", capacity)
    if len(checked) and checked.max() > capacity:
        raise ValueError(
            f"With length {checked.max()}, sample {checked.argmax()} does not fit the capacity of "
            f"{capacity}. Raise the capacity, or cut or leave out the long samples."
        )
    sizes, room = _whole_units(checked, capacity)
    order = longest_first(sizes)
    rows = np.empty(len(sizes), np.int64)
    rows[order] = _best_fit(sizes[order], room)
    return rows


@dataclass
class PackingLimits:
    capacity: float
    rows: int
    oversized: Oversized

    def __post_init__(self) -> None:
        self.capacity = check_positive("capacity", self.capacity)
        self.rows = check_int("rows", self.rows)
        check_choice("oversized", self.oversized, OVERSIZED)

    def rule(self, options: dict[str, Any]) -> PackRows:
        return PackRows(check_int("capacity", self.capacity), **{"rows": self.rows, **options})


class PackingPlanner:
    def __init__(self, lengths: Lengths, limits: PackingLimits, name: Namer = by_index) -> None:
        self.lengths = lengths
        self._limits = limits
        over, cap = lengths > limits.capacity, f"the capacity of {limits.capacity}"
        self._aside = set_aside(lengths, over, cap, limits.oversized, name)
        self.skipped = self._aside if limits.oversized == "skip" else self._aside[:0]
        self._sizes, self._room = _whole_units(lengths, limits.capacity)
        # Shuffling samples of equal length changes a row's members at no cost. Where lengths
        # seldom repeat, that changes too little, and two random halves are packed instead.
        short = self._sizes <= self._room // 2
        count = np.count_nonzero(short)
        seldom = count < self._room + 2 and 2 * len(np.unique(self._sizes[short])) > count
        self.pools = 2 if seldom and lengths[~over].sum() > limits.capacity * limits.rows else 1

    @property
    def fixed_batch_count(self) -> bool:
        return self.pools == 1

    def plan(self, random: Random | None, pools: int) -> Plan:
        members, sizes = [], []
        for pool in np.array_split(shuffled(random, len(self.lengths), self._aside), pools):
            lengths = self._sizes[pool]
            order = longest_first(lengths)
            rows = _best_fit(lengths[order], self._room)
            members.append(pool[order[np.argsort(rows, kind="stable")]])
            sizes.append(np.bincount(rows))
        plan = Plan.of_sizes(np.concatenate(members), np.concatenate(sizes))
        if self._limits.rows > 1 and plan.batches:
            if random is not None:
                plan = plan.reordered(random.permutation(plan.batches))
            starts = plan.offsets[: -1 : self._limits.rows]
            plan = Plan(plan.indices, np.append(starts, len(plan.indices)))
        return plan.with_singles(self._aside) if self._limits.oversized == "alone" else plan

    def feasible_batch_count(self, count: int) -> int:
        return max(count, self.plan(None, 1).batches)  # best fit is not always the best

    def cells(self, plan: Plan) -> Lengths:
        cells: Lengths = np.maximum(self.work(plan), self._limits.capacity * self._limits.rows)
        return cells

    def work(self, plan: Plan) -> Lengths:
        return plan.reduce(np.add, self.lengths)

    fullness = work


RowCutter = PackingPlanner  # its name in pickles from 0.1.0


def _whole_units(lengths: Lengths, capacity: float) -> tuple[Lengths, int]:
    """Fractions are rounded up on a fine grid, so that no sum can round to a false fit."""
    if lengths.dtype.kind == "i":
        # The narrower they are, the more of them a shuffled read finds in cache.
        narrow = lengths.max(initial=0) < 2**15
        return lengths.astype(np.int16) if narrow else lengths, int(capacity)
    scale = 2.0 ** (40 - math.frexp(capacity)[1])
    room = int(capacity * scale)
    return np.minimum(np.ceil(lengths * scale), room).astype(np.int64), room


def _best_fit(descending: Lengths, capacity: int) -> Indices:
    """The row of each item. Rows with equal space left are filled as one run."""
    if not len(descending):
        return np.empty(0, np.int64)
    firsts = np.concatenate([[0], np.flatnonzero(descending[1:] != descending[:-1]) + 1])
    counts = np.diff(firsts, append=len(descending))
    spaces: list[int] = []  # sorted keys of `runs`
    runs: dict[int, list[tuple[int, int]]] = {}  # space left -> (first row, number of rows)
    placed = []  # (first row, number of rows, items put in each), in the items' order
    opened = 0

    def offer(space: int, first: int, rows: int) -> None:
        if space not in runs:
            bisect.insort(spaces, space)
        runs.setdefault(space, []).append((first, rows))

    for length, count in zip(descending[firsts].tolist(), counts.tolist()):
        if not length:
            each, extra = divmod(count, max(opened, 1))
            placed += [(0, max(opened, 1), each), (0, extra, 1)]
            break
        while count:
            at = bisect.bisect_left(spaces, length)
            space = spaces[at] if at < len(spaces) else capacity
            each = min(space // length, count)
            if at < len(spaces):
                first, free = runs[space].pop()
                rows = min(free, count // each)
                if rows < free:
                    runs[space].append((first + rows, free - rows))
                elif not runs[space]:
                    del runs[space], spaces[at]
            else:
                first, rows = opened, count // each
                opened += rows
            placed.append((first, rows, each))
            count -= rows * each
            offer(space - each * length, first, rows)

    starts, numbers, items = np.array(placed, np.int64).T
    row_ids = np.repeat(starts - (numbers.cumsum() - numbers), numbers)
    row_ids += np.arange(len(row_ids))
    return np.repeat(row_ids, np.repeat(items, numbers))
