"""A plan is one pass's batches, held in two arrays. A draft is a plan that may yet be split."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple

import numpy as np

from padcollate.sampling.lengths import Indices, Lengths, longest_first, positions

Random = np.random.RandomState
Method = Literal["tight", "fast"]
METHODS = ("tight", "fast")


class TooFewSamplesError(ValueError):
    """The samples cannot give every rank a batch in every step."""


def random_for(*key: int) -> Random:
    """NumPy keeps RandomState's algorithms fixed, so ranks agree whatever their versions."""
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
        if len(plans) == 1:
            return plans[0]
        indices = np.concatenate([positions(0), *(plan.indices for plan in plans)])
        return cls.of_sizes(
            indices, np.concatenate([positions(0), *(plan.sizes for plan in plans)])
        )

    @property
    def batches(self) -> int:
        return len(self.offsets) - 1

    @property
    def sizes(self) -> Indices:
        return np.diff(self.offsets)

    def batch(self, number: int) -> list[int]:
        indices, offsets = self
        members: list[int] = indices[offsets.item(number) : offsets.item(number + 1)].tolist()
        return members

    def batch_numbers(self) -> Indices:
        """The batch that each entry of `indices` is in."""
        return np.repeat(positions(self.batches), self.sizes)

    def sorted_within(self) -> Plan:
        """With each batch in ascending order. The indices must be below their own count."""
        shift = len(self.indices).bit_length()
        keys = self.batch_numbers()
        keys <<= shift
        keys |= self.indices
        keys.sort()
        keys &= (1 << shift) - 1
        return Plan(keys, self.offsets)

    def reduce(self, how: np.ufunc, lengths: Lengths) -> Lengths:
        """One figure per batch, such as its longest sample."""
        return how.reduceat(lengths[self.indices], self.offsets[:-1])

    def reordered(self, order: Indices) -> Plan:
        """These batches only, in this order."""
        sizes = self.sizes[order]
        moved = Plan.of_sizes(self.indices, sizes).offsets
        sources = np.repeat(self.offsets[order] - moved[:-1], sizes)
        sources += positions(len(sources))
        return Plan(self.indices[sources], moved)

    def with_singles(self, indices: Indices) -> Plan:
        if not len(indices):
            return self
        ends = self.offsets[-1] + 1 + positions(len(indices))
        return Plan(np.concatenate([self.indices, indices]), np.concatenate([self.offsets, ends]))

    def with_cuts(self, cuts: Sequence[int]) -> Plan:
        """With a new batch starting at each of these places in `indices`."""
        offsets = np.concatenate([self.offsets, np.array(cuts, np.int64)])
        return Plan(self.indices, np.sort(offsets))

    def split_to(self, count: int, unit: int = 1) -> Plan:
        """Halve the largest batches until there are `count`, at a multiple of `unit` samples."""
        plan = self
        while (missing := count - plan.batches) > 0:
            sizes = plan.sizes // unit
            large = np.flatnonzero(sizes > max(1, sizes.max() // 2))
            chosen = np.sort(large[np.argsort(-sizes[large], kind="stable")[:missing]])
            cuts = plan.offsets[chosen] + sizes[chosen] // 2 * unit
            plan = Plan(plan.indices, np.insert(plan.offsets, chosen + 1, cuts))
        return plan


@dataclass
class Draft:
    """Some samples in as few batches as they fit, which are split to give every epoch as many."""

    plan: Plan
    ranks: int
    _: KW_ONLY
    # Whether another shuffle may need another number of batches.
    varies: bool = False
    # What each batch of a plan costs. A step waits for its slowest rank, so like costs share one.
    costs: Callable[[Plan], Lengths] | None = None

    @property
    def steps(self) -> range:
        """The numbers of steps that it can be split into."""
        return range(-(-self.plan.batches // self.ranks), len(self.plan.indices) // self.ranks + 1)

    def spare_steps(self) -> int:
        """How many steps to add, to pad less and to allow for other shuffles."""
        if self.varies:
            return min(2, self.steps.start // 100, len(self.steps) - 1)
        return 0

    def batches(self, steps: int) -> Plan:
        """A batch for each rank in the first step, then in the second, and so on."""
        plan = self.plan.split_to(steps * self.ranks)
        if self.costs is None or self.ranks == 1:
            return plan
        return plan.reordered(longest_first(self.costs(plan)))


def shuffled(random: Random | None, total: int, without: Indices | None = None) -> Indices:
    indices = positions(total)
    if without is not None and len(without):
        indices = np.delete(indices, without)
    if random is not None:
        random.shuffle(indices)
    return indices
