"""Pack samples into rows of a fixed capacity."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from padcollate._util.checks import check_choice, check_int, check_positive
from padcollate.collate import PackRows
from padcollate.sampling.bin_packing import Strategy, best_strategy, tight_fit
from padcollate.sampling.groups import Planner
from padcollate.sampling.lengths import (
    OVERSIZED,
    Indices,
    Lengths,
    Namer,
    Oversized,
    as_lengths,
    by_index,
    equal_keys_together,
    longest_first,
    set_aside,
    total,
)
from padcollate.sampling.plan import (
    METHODS,
    Draft,
    Method,
    Plan,
    Random,
    TooFewSamplesError,
    shuffled,
)


def pack_lengths(lengths: Iterable[float], capacity: float, *, method: Method = "tight") -> Indices:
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


class Packer:
    """Packs any of one dataset's samples. It uses best fit until it is tuned."""

    def __init__(self, lengths: Lengths, limits: PackingLimits, name: Namer = by_index) -> None:
        self.lengths = lengths
        self.limits = limits
        over, cap = lengths > limits.capacity, f"the capacity of {limits.capacity}"
        self.oversized = set_aside(lengths, over, cap, limits.oversized, name)
        self.skipped = self.oversized if limits.oversized == "skip" else self.oversized[:0]
        self.alone = self.oversized[len(self.skipped) :]
        self._sizes, self._room = _whole_units(lengths, limits.capacity)
        self._strategy: Strategy | None = None

    def tune(self, typical: Indices) -> None:
        sizes = self._sizes[typical]
        self._strategy = best_strategy(sizes[longest_first(sizes)], self._room)

    def load(self, indices: Indices) -> float:
        """How many batches these samples would fill if no space were lost."""
        return total(self.lengths[indices]) / (self.limits.capacity * self.limits.rows)

    def pools_for(self, indices: Indices) -> int:
        """How many random parts of these samples to pack apart, so that rows change."""
        # Shuffling samples of equal length changes a row's members at no cost. Where lengths
        # seldom repeat, that changes too little, and two random halves are packed instead.
        sizes = self._sizes[indices]
        short = sizes[sizes <= self._room // 2]
        seldom = len(short) < self._room + 2 and 2 * len(np.unique(short)) > len(short)
        if seldom and self.load(indices) > 1:
            return 2
        return 1

    def batches(self, shuffled: Indices, random: Random | None, pools: int) -> Plan:
        plans = []
        for pool in np.array_split(shuffled, pools):
            lengths = self._sizes[pool]
            order = longest_first(lengths)
            rows = tight_fit(lengths[order], self._room, self._strategy)
            members = pool[order[np.argsort(rows, kind="stable")]]
            plans.append(Plan.of_sizes(members, np.bincount(rows)))
        plan = Plan.joined(plans)
        if self.limits.rows > 1 and plan.batches:
            if random is not None:
                plan = plan.reordered(random.permutation(plan.batches))
            starts = plan.offsets[: -1 : self.limits.rows]
            plan = Plan(plan.indices, np.append(starts, len(plan.indices)))
        return plan

    def attention(self, plan: Plan) -> Indices:
        """The sum of each batch's squared lengths, in whole units so that every rank agrees."""
        shares = np.minimum(self.lengths / self.limits.capacity, 2**8)
        return plan.reduce(np.add, np.ceil(shares * 2**16).astype(np.int64) ** 2)

    def cells(self, plan: Plan) -> Lengths:
        filled = plan.reduce(np.add, self.lengths)
        cells: Lengths = np.maximum(filled, self.limits.capacity * self.limits.rows)
        return cells

    def by_field(self, plan: Plan) -> dict[str | None, tuple[Lengths, Lengths]]:
        return {None: (self.lengths, self.cells(plan))}

    def settings(self) -> dict[str, Any]:
        return dataclasses.asdict(self.limits)


class PackingPlanner(Planner):
    has_equal_rows = False

    def _prepare(self) -> None:
        self._packer: Packer = self._options.layout
        self._distinct = self._options.distinct
        self.load = self._packer.load(self._longest)
        self._pools = self._packer.pools_for(self._longest[self._count_alone(self._longest) :])

    def _draft(self, samples: Indices, like: Indices, ranks: int, random: Random | None) -> Draft:
        alone, packed = np.split(samples, [self._count_alone(samples)])
        packed = packed[shuffled(random, len(packed))]
        is_keyed = self._has_copies or self._distinct is not None
        # One pool gives the fewest batches, so it is the last resort of a tiny dataset.
        for pools in (self._pools, 1) if random else (1,):
            pack = self._with_keys_apart if is_keyed and len(packed) else self._packer.batches
            plan = pack(packed, random, pools).with_singles(alone)
            # Full rows differ only in what attention costs.
            draft = Draft(plan, ranks, varies=is_keyed or pools > 1, costs=self._packer.attention)
            if draft.steps:
                return draft
        raise TooFewSamplesError

    def _count_alone(self, samples: Indices) -> int:
        if not len(self._packer.alone):
            return 0
        return int((self._packer.lengths[samples] > self._packer.limits.capacity).sum())

    def _with_keys_apart(self, shuffled: Indices, random: Random | None, pools: int) -> Plan:
        """Deal the samples of each key into different pools, and pack each pool by itself."""
        keys = shuffled if self._distinct is None else self._distinct.numbers[shuffled]
        most = int(np.unique(keys, return_counts=True)[1].max())
        load = math.ceil(self._packer.load(shuffled))
        if self._distinct is None and most > 2 * load:
            most = max(1, load)  # a sample with far more copies than there are batches
        pools = max(pools, most)
        ordered = shuffled[equal_keys_together(keys)]
        parts = [ordered[pool::pools] for pool in range(pools)]
        return Plan.joined([self._packer.batches(part, random, 1) for part in parts])


def _whole_units(lengths: Lengths, capacity: float) -> tuple[Lengths, int]:
    """Fractions are rounded up on a fine grid, so that no sum can round to a false fit."""
    if lengths.dtype.kind == "i":
        # The narrower they are, the more of them a shuffled read finds in cache.
        narrow = lengths.max(initial=0) < 2**15
        return lengths.astype(np.int16) if narrow else lengths, int(capacity)
    scale = 2.0 ** (40 - math.frexp(capacity)[1])
    room = int(capacity * scale)
    return np.minimum(np.ceil(lengths * scale), room).astype(np.int64), room
