"""Group samples of similar length: shuffle, sort within pools, and cut."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from padcollate._util.checks import check_choice, check_int, check_positive
from padcollate.sampling.lengths import (
    OVERSIZED,
    Indices,
    Lengths,
    Namer,
    Oversized,
    by_index,
    longest_first,
    product,
    set_aside,
    total,
)
from padcollate.sampling.planners.plan import Plan, Random
from padcollate.sampling.planners.planner import BatchPlanner

DEFAULT_POOL_BATCHES = 100
_NO_LIMIT = 2**31


@dataclass
class BucketLimits:
    budget: float | None
    batch_size: int | None
    pool_batches: int = DEFAULT_POOL_BATCHES
    multiple_of: int | None = None
    boundaries: Iterable[float] | None = None
    oversized: Oversized = "error"

    def __post_init__(self) -> None:
        if self.budget is None and self.batch_size is None:
            raise ValueError("Give budget (a cap on count x longest), batch_size, or both.")
        if self.budget is not None:
            self.budget = check_positive("budget", self.budget)
        if self.batch_size is not None:
            self.batch_size = check_int("batch_size", self.batch_size)
        if self.multiple_of is not None:
            self.multiple_of = check_int("multiple_of", self.multiple_of)
        if self.boundaries is not None:
            given = self.boundaries if isinstance(self.boundaries, Iterable) else ()
            steps = sorted({check_positive("Each boundary", step) for step in given})
            if not steps:
                raise ValueError(f"boundaries must list some lengths, not {self.boundaries!r}.")
            self.boundaries = steps
        self.pool_batches = check_int("pool_batches", self.pool_batches)
        check_choice("oversized", self.oversized, OVERSIZED)


class BucketPlanner(BatchPlanner):
    def __init__(self, lengths: Lengths, limits: BucketLimits, name: Namer = by_index) -> None:
        self.lengths = lengths
        self._limits = limits
        self._widths = widths = rounded_up(lengths, limits)
        self._aside = find_oversized([lengths], [widths], limits, name=name)
        self.skipped = self._aside if limits.oversized == "skip" else self._aside[:0]
        self._room = room_for(widths, limits)
        self.pools = self._pools(
            np.delete(self._room, self._aside) if len(self._aside) else self._room
        )

    @property
    def fixed_batch_size(self) -> int | None:
        return self._limits.batch_size if self._limits.budget is None else None

    def load(self, indices: Indices) -> float:
        return total(1 / self._room[indices])

    def pools_for(self, typical: Indices) -> int:
        return self._pools(self._room[typical])

    def _pools(self, room: Indices) -> int:
        if not len(room) or len(room) <= room.min():
            return 1
        # A sample takes up 1/room of a batch. One pool would give the same batches each time.
        return max(2, round(float((1 / room).sum()) / self._limits.pool_batches))

    def group(self, indices: Indices, random: Random | None, pools: int) -> Plan:
        # With no budget, pools of whole batches leave a single short batch in the pass.
        unit = self.fixed_batch_size or 1
        units = -(-len(indices) // unit)
        edges = [min(units * pool // pools * unit, len(indices)) for pool in range(pools + 1)]
        sizes = []
        for start, end in pairwise(edges):
            pool = indices[start:end]
            pool[:] = pool[longest_first(self.lengths[pool])]
            # Each batch's first sample is its longest, and so sets how many it may hold.
            room, first, count = self._room[pool].data, 0, end - start
            while first < count:
                size = room[first]
                sizes.append(size)
                first += size
            if count:
                sizes[-1] -= first - count
        return Plan.of_sizes(indices, sizes)

    def cells(self, plan: Plan) -> Lengths:
        cells: Lengths = plan.sizes * self._widths[plan.indices[plan.offsets[:-1]]]
        return cells

    def fullness(self, plan: Plan) -> Lengths:
        share: Lengths = plan.sizes / self._room[plan.indices[plan.offsets[:-1]]]
        return share


def rounded_up(lengths: Lengths, limits: BucketLimits) -> Lengths:
    """Each length as `Bucket` and `Pad` round it."""
    widths = lengths
    if limits.boundaries is not None:
        steps = np.array(limits.boundaries)
        widths = np.maximum(steps[np.searchsorted(steps[:-1], lengths)], lengths)
    if limits.multiple_of is not None:
        widths = -(-widths // limits.multiple_of) * limits.multiple_of
    return widths


def find_oversized(
    axes: list[Lengths],
    widths: list[Lengths],
    limits: BucketLimits,
    *,
    field: str | None = None,
    name: Namer = by_index,
) -> Indices:
    """The samples that fit no batch, if any are allowed. `widths` are `axes` rounded up."""
    of = "" if field is None else f" for {field!r}"
    sizes, padded = (product(each) if each[1:] else each[0] for each in (axes, widths))
    over, caps = np.zeros(len(sizes), bool), []
    if limits.budget is not None:
        over |= padded > limits.budget
        caps.append(f"the budget of {limits.budget}{of}")
        caps[0] += "" if widths[0] is axes[0] else " once it is rounded up"
    if limits.boundaries is not None:
        over |= functools.reduce(np.maximum, axes) > max(limits.boundaries)
        caps.append(f"the last boundary{of}, {max(limits.boundaries)}")
    return set_aside(sizes, over, " or ".join(caps), limits.oversized, name)


def room_for(widths: Lengths, limits: BucketLimits) -> Indices:
    """The most samples that a batch may hold if this one is its longest."""
    if limits.budget is None:
        return np.full(len(widths), min(limits.batch_size or _NO_LIMIT, _NO_LIMIT), np.int64)
    most = min(limits.batch_size or len(widths) + 1, len(widths) + 1)
    with np.errstate(divide="ignore", over="ignore"):
        room: Any = np.floor(np.minimum(float(limits.budget) / widths, most))
    room -= room * widths > limits.budget  # the quotient may have been rounded up
    counts: Indices = np.maximum(room, 1).astype(np.int64)
    return counts
