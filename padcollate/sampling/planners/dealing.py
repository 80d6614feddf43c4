"""Split a draft's steps to the number that every epoch has, and deal each step out to the ranks."""

import functools
import heapq
import math
from dataclasses import dataclass

import numpy as np

from padcollate.sampling.lengths import Indices, Lengths, longest_first, positions
from padcollate.sampling.plan import Plan

# At most this many steps are split only to pad less, and at most one in so many that pad.
_MOST_SPLITS = 40
_STEPS_PER_SPLIT = 8
# Cuts are looked for in this many times as many steps: those that pad most.
_CANDIDATES = 4


@dataclass
class BucketDraft:
    """Steps whose batches have equal rows, but for one step whose batches differ by a row.

    Attributes:
        samples: From the longest down.
        widths: Each sample's rounded length, by its index in the dataset.
        plan: An entry for each step, with the positions in `samples` of all ranks' samples.
        deals_in_turn: Whether a step's samples go to the ranks as cards are dealt. That parts
            neighbours. Otherwise each rank takes a run of them, which pads less.
        seeks_cuts: Whether steps are split where that saves most padding, or simply halved.
        has_fixed_rows: Whether splitting would spoil batch sizes that the user has chosen.
    """

    samples: Indices
    widths: Lengths
    plan: Plan
    ranks: int
    deals_in_turn: bool
    seeks_cuts: bool
    has_fixed_rows: bool

    @property
    def steps(self) -> range:
        return range(self.plan.batches, self._most_steps(self.plan) + 1)

    def spare_steps(self) -> int:
        steps = self.plan.batches
        if self.has_fixed_rows:
            return 0
        if not self.seeks_cuts:
            return min(math.isqrt(steps) // 4, len(self.steps) - 1)
        padded = int(np.count_nonzero(self._spread))
        most = min(_MOST_SPLITS, padded // _STEPS_PER_SPLIT)
        # Other shuffles differ from this one by about the square root.
        most = max(most, min(math.isqrt(steps) // 2, steps // _STEPS_PER_SPLIT))
        return self._cut_to_pad_less(most).batches - steps

    def batches(self, steps: int) -> Plan:
        plan = self._cut_to_pad_less(steps - self.plan.batches) if self.seeks_cuts else self.plan
        if self._most_steps(plan) < steps:
            plan = self.plan
        plan = plan.split_to(min(steps, self._most_steps(plan)), unit=2 * self.ranks)
        plan = self.dealt(plan.split_to(steps, unit=self.ranks)).sorted_within()
        return Plan(self.samples[plan.indices], plan.offsets)

    def dealt(self, steps: Plan) -> Plan:
        """The batches of these steps."""
        rows, extra = np.divmod(steps.sizes[:, None], self.ranks)
        seats = positions(self.ranks)
        if not self.deals_in_turn:
            # The last runs have the shortest samples, and so take the extra rows.
            return Plan.of_sizes(steps.indices, (rows + (seats[::-1] < extra)).reshape(-1))
        sizes = (rows + (seats < extra)).reshape(-1)
        batches = Plan.of_sizes(steps.indices, sizes)
        row = positions(len(steps.indices)) - np.repeat(batches.offsets[:-1], sizes)
        firsts = np.repeat((steps.offsets[:-1, None] + seats).reshape(-1), sizes)
        return Plan(steps.indices[firsts + row * self.ranks], batches.offsets)

    def _most_steps(self, steps: Plan) -> int:
        """If no cut is to leave fewer than two rows."""
        return int(np.maximum(steps.sizes // (2 * self.ranks), 1).sum())

    @functools.cached_property
    def _spread(self) -> Lengths:
        """For each step, about the padding that cuts could save."""
        widths, sizes = self.widths[self.samples], self.plan.sizes
        spread = self.plan.reduce(np.maximum, widths) - self.plan.reduce(np.minimum, widths)
        return np.where(sizes >= 4 * self.ranks, spread * (sizes + 0.0), 0)

    def _cut_to_pad_less(self, most: int) -> Plan:
        """With up to `most` more steps, each from the cut that then saves the most padding."""
        if not most:
            return self.plan
        order, offsets = self.plan
        # Only the candidates' are filled in, each step's from the longest down.
        widths, heap = np.empty(len(order), self.widths.dtype), []
        for number in longest_first(self._spread)[: _CANDIDATES * most].tolist():
            start, end = offsets[number : number + 2].tolist()
            widths[start:end] = self.widths[self.samples[np.sort(order[start:end])]]
            heap.append(self._best_cut(widths, start, end))
        heapq.heapify(heap)

        order = order.copy()
        cuts: list[int] = []
        while len(cuts) < most and heap[0][0] < 0:
            _, start, cut, end = heap[0]
            order[start:end].sort()
            cuts.append(cut)
            heapq.heapreplace(heap, self._best_cut(widths, start, cut))
            heapq.heappush(heap, self._best_cut(widths, cut, end))
        return Plan(order, np.sort(np.concatenate([offsets, np.array(cuts, np.int64)])))

    def _best_cut(self, widths: Lengths, start: int, end: int) -> tuple[float, int, int, int]:
        """The change in padding, and the start, best cut and end of one sorted step."""
        two_rows = 2 * self.ranks
        places = np.arange(start + two_rows, end - two_rows + 1, self.ranks, dtype=np.int64)
        if not len(places):
            return 0.0, start, start, end
        # A cut lets the rest of the step be padded to the sample after it.
        gains = (widths[start] - widths[places]) * (end - places + 0.0)
        return -float(gains.max()), start, int(places[gains.argmax()]), end
