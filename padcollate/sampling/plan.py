"""A plan is one pass's batches, held in two arrays. A planner makes plans."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from padcollate.sampling.lengths import Indices, Lengths

Random = np.random.RandomState


def random_for(*key: int) -> Random:
    """NumPy keeps RandomState's algorithms fixed, so a saved position outlives an upgrade."""
    return Random(np.random.PCG64(np.random.SeedSequence(key)))


class Plan(NamedTuple):
    indices: Indices
    # Batch i is indices[offsets[i] : offsets[i + 1]], and is never empty.
    offsets: Indices

    @classmethod
    def of_sizes(cls, indices: Indices, sizes: Indices | Sequence[int]) -> Plan:
        offsets = np.zeros(len(sizes) + 1, np.int64)
        np.cumsum(sizes, out=offsets[1:])
        return cls(indices, offsets)

    @property
    def batches(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> Indices:
        return np.diff(self.offsets)

    def batch(self, number: int) -> list[int]:
        members: list[int] = self.indices[self.offsets[number] : self.offsets[number + 1]].tolist()
        return members

    def reduce(self, how: np.ufunc, lengths: Lengths) -> Lengths:
        """One figure per batch, such as its longest sample."""
        return how.reduceat(lengths[self.indices], self.offsets[:-1])

    def reordered(self, order: Indices) -> Plan:
        sizes = self.sizes[order]
        moved = Plan.of_sizes(self.indices, sizes).offsets
        sources = np.repeat(self.offsets[order] - moved[:-1], sizes)
        sources += np.arange(len(sources))
        return Plan(self.indices[sources], moved)

    def with_singles(self, indices: Indices) -> Plan:
        if not len(indices):
            return self
        ends = self.offsets[-1] + 1 + np.arange(len(indices))
        return Plan(np.concatenate([self.indices, indices]), np.concatenate([self.offsets, ends]))

    def split_to(self, count: int) -> Plan:
        """Halve the batches with the most samples until there are `count`."""
        plan = self
        while (missing := count - plan.batches) > 0:
            sizes = plan.sizes
            large = np.flatnonzero(sizes > max(1, sizes.max() // 2))
            chosen = np.sort(large[np.argsort(-sizes[large], kind="stable")[:missing]])
            cuts = plan.offsets[chosen] + sizes[chosen] // 2
            plan = Plan(plan.indices, np.insert(plan.offsets, chosen + 1, cuts))
        return plan


class BatchPlanner(Protocol):
    """Groups one array of lengths into batches."""

    lengths: Lengths
    skipped: Indices
    # How many random parts to group separately, so that members change between passes.
    pools: int

    @property
    def fixed_batch_count(self) -> bool:
        """Whether every shuffle gives the same number of batches."""

    def plan(self, random: Random | None, pools: int) -> Plan:
        """With one pool the number of batches does not depend on `random`."""

    def feasible_batch_count(self, count: int) -> int:
        """`count`, raised if need be to what a plan of one pool takes."""

    def cells(self, plan: Plan) -> NDArray[Any]:
        """The size of each batch with its padding."""

    def work(self, plan: Plan) -> NDArray[Any]:
        """What each batch costs a model."""


def shuffled(random: Random | None, total: int, without: Indices | None = None) -> Indices:
    indices = np.arange(total, dtype=np.int64)
    if without is not None and len(without):
        indices = np.delete(indices, without)
    if random is not None:
        random.shuffle(indices)
    return indices
