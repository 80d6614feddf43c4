"""Pack samples into rows of a fixed capacity."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from padcollate._util.checks import check_choice, check_int, check_positive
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
    total,
)
from padcollate.sampling.planners.bin_packing import Strategy, best_strategy, tight_fit
from padcollate.sampling.planners.plan import Plan, Random
from padcollate.sampling.planners.planner import METHODS, BatchPlanner, Method


def pack_lengths(lengths: Iterable[float], capacity: float, *, method: Method = "fast") -> Indices:
    """The row of each item, such that no row's lengths add up to more than `capacity`.

    >>> pack_lengths([3, 5, 2, 4], 7).tolist()
    [1, 0, 0, 1]

    `"fast"` is best fit, from the longest item down. `"tight"` searches for fuller rows, and never
    takes more of them.
    """
    check_choice("method", method, METHODS)
    checked, capacity = as_lengths(lengths), check_positive("capacity", capacity)
    if len(checked) and checked.max() > capacity:
        raise ValueError(
            f"With length {checked.max()}, sample {checked.argmax()} does not fit the capacity of "
            f"{capacity}. Raise the capacity, or cut or leave out the long samples."
        )
    sizes, room = _whole_units(checked, capacity)
    order = longest_first(sizes)
    rows = np.empty(len(sizes), np.int64)
    sizes = sizes[order]
    rows[order] = tight_fit(sizes, room, best_strategy(sizes, room) if method == "tight" else None)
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


class PackingPlanner(BatchPlanner):
    _strategy: Strategy | None = None

    def __init__(self, lengths: Lengths, limits: PackingLimits, name: Namer = by_index) -> None:
        self.lengths = lengths
        self._limits = limits
        over, cap = lengths > limits.capacity, f"the capacity of {limits.capacity}"
        self._aside = set_aside(lengths, over, cap, limits.oversized, name)
        self.skipped = self._aside if limits.oversized == "skip" else self._aside[:0]
        self._sizes, self._room = _whole_units(lengths, limits.capacity)
        self.pools = self._pools(self._sizes, lengths[~over])

    @property
    def fixed_batch_count(self) -> bool:
        return self.pools == 1

    def load(self, indices: Indices) -> float:
        return total(self.lengths[indices]) / (self._limits.capacity * self._limits.rows)

    def pools_for(self, typical: Indices) -> int:
        return self._pools(self._sizes[typical], self.lengths[typical])

    def _pools(self, sizes: Lengths, packed: Lengths) -> int:
        # Shuffling samples of equal length changes a row's members at no cost. Where lengths
        # seldom repeat, that changes too little, and two random halves are packed instead.
        short = sizes <= self._room // 2
        count = np.count_nonzero(short)
        seldom = count < self._room + 2 and 2 * len(np.unique(sizes[short])) > count
        return 2 if seldom and packed.sum() > self._limits.capacity * self._limits.rows else 1

    def group(self, indices: Indices, random: Random | None, pools: int) -> Plan:
        plans = []
        for pool in np.array_split(indices, pools):
            lengths = self._sizes[pool]
            order = longest_first(lengths)
            rows = tight_fit(lengths[order], self._room, self._strategy)
            members = pool[order[np.argsort(rows, kind="stable")]]
            plans.append(Plan.of_sizes(members, np.bincount(rows)))
        plan = Plan.joined(plans)
        if self._limits.rows > 1 and plan.batches:
            if random is not None:
                plan = plan.reordered(random.permutation(plan.batches))
            starts = plan.offsets[: -1 : self._limits.rows]
            plan = Plan(plan.indices, np.append(starts, len(plan.indices)))
        return plan

    def batch_count(self, epoch: Callable[[int], Plan], pools: int) -> int:
        count = super().batch_count(epoch, pools)
        # Packing one pool does not always give the fewest rows.
        return count if pools == 1 else max(count, self.plan(None, 1).batches)

    def cells(self, plan: Plan) -> Lengths:
        cells: Lengths = np.maximum(self.work(plan), self._limits.capacity * self._limits.rows)
        return cells

    def work(self, plan: Plan) -> Lengths:
        return plan.reduce(np.add, self.lengths)

    fullness = work


class TightPackingPlanner(PackingPlanner):
    def tune(self, typical: Indices) -> None:
        sizes = self._sizes[typical]
        self._strategy = best_strategy(sizes[longest_first(sizes)], self._room)


def _whole_units(lengths: Lengths, capacity: float) -> tuple[Lengths, int]:
    """Fractions are rounded up on a fine grid, so that no sum can round to a false fit."""
    if lengths.dtype.kind == "i":
        # The narrower they are, the more of them a shuffled read finds in cache.
        narrow = lengths.max(initial=0) < 2**15
        return lengths.astype(np.int16) if narrow else lengths, int(capacity)
    scale = 2.0 ** (40 - math.frexp(capacity)[1])
    room = int(capacity * scale)
    return np.minimum(np.ceil(lengths * scale), room).astype(np.int64), room
