"""A plan is one pass's batches, held in two arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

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

    @classmethod
    def joined(cls, plans: Sequence[Plan]) -> Plan:
        indices = np.concatenate([plan.indices for plan in plans])
        return cls.of_sizes(indices, np.concatenate([plan.sizes for plan in plans]))

    @property
    def batches(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> Indices:
        return np.diff(self.offsets)

    def batch(self, number: int) -> list[int]:
        members: list[int] = self.indices[self.offsets[number] : self.offsets[number + 1]].tolist()
        return members

    def batch_numbers(self) -> Indices:
        """The batch that each entry of `indices` is in."""
        return np.repeat(np.arange(self.batches), self.sizes)

    def sorted_within(self) -> Plan:
        """With each batch in ascending order. The indices must be below their own count."""
        shift = len(self.indices).bit_length()
        keys = self.batch_numbers() << shift | self.indices
        keys.sort()
        return Plan(keys & (1 << shift) - 1, self.offsets)

    def reduce(self, how: np.ufunc, lengths: Lengths) -> Lengths:
        """One figure per batch, such as its longest sample."""
        return how.reduceat(lengths[self.indices], self.offsets[:-1])

    def reordered(self, order: Indices) -> Plan:
        """These batches only, in this order."""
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


def shuffled(random: Random | None, total: int, without: Indices | None = None) -> Indices:
    indices = np.arange(total, dtype=np.int64)
    if without is not None and len(without):
        indices = np.delete(indices, without)
    if random is not None:
        random.shuffle(indices)
    return indices
