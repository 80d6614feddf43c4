"""Cut an order of samples into steps in which every rank has the same number of rows.

The cut gives blocks: stretches of the order whose samples may go to any batch of the block's
steps. Most blocks are one step. A block has more so that equal keys can go to different batches,
so that every batch of a boundary gets a sample that reaches it, or so that the last few samples
need no batch of their own.

The steps make a draft, which is split to the number that every epoch has, and dealt to the ranks.
"""

import bisect
import functools
import heapq
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from padcollate.sampling.lengths import Indices, Lengths, longest_first, positions
from padcollate.sampling.plan import Draft, Plan
from padcollate.sampling.sizes import Sizes

# At most this many steps are split only to pad less, and at most one in so many that pad.
_MOST_SPLITS = 40
_STEPS_PER_SPLIT = 8
# Cuts are looked for in this many times as many steps: those that pad most.
_CANDIDATES = 4


class Blocks(NamedTuple):
    """Block i lies between `edges[i]` and `edges[i + 1]`, and has `steps[i]` steps."""

    edges: Indices
    steps: Indices

    def numbers(self) -> Indices:
        """The block of each place in the order."""
        return np.repeat(positions(len(self.steps)), np.diff(self.edges))

    def step_sizes(self, ranks: int) -> Indices:
        """The samples in each step, if a block's batches differ by at most one row."""
        rows, extra = np.divmod(np.diff(self.edges), self.steps * ranks)
        firsts = np.repeat(self.steps.cumsum() - self.steps, self.steps)
        before = (positions(len(firsts)) - firsts) * ranks
        own_extra = np.clip(np.repeat(extra, self.steps) - before, 0, ranks)
        sizes: Indices = np.repeat(rows, self.steps) * ranks + own_extra
        return sizes


class Cutter:
    """Cuts one order of samples, for one number of ranks."""

    def __init__(self, sizes: Sizes, order: Indices, ranks: int) -> None:
        self._count = len(order)
        self._ranks = ranks
        self._areas = [(widths[order], budget) for widths, _, budget in sizes.areas]
        room = sizes.room[order]
        to_the_end = np.minimum.accumulate(room[::-1])
        for widths, limits, _ in sizes.areas:
            largest = np.maximum.accumulate(widths[order[::-1]]).prod(1)
            to_the_end = np.minimum(to_the_end, limits.room(largest))
        # As memory views, which Python indexes faster than arrays.
        self._room = room.data
        # The rows that a batch may have if it can hold any of the samples from here on.
        self._room_to_the_end = to_the_end[::-1].data

    def full_steps(self) -> Indices:
        """The edges of steps that are each as large as they can be. The last takes what is left."""
        changes = (np.flatnonzero(np.diff(self._room, append=0)) + 1).data
        edges: list[int] = []
        start = 0
        while start < self._count:
            step = self._most_rows(start, self._ranks) * self._ranks
            # Until the room changes, the steps are all alike.
            alike = 0 if self._areas else changes[bisect.bisect_right(changes, start)] - start
            end = start + step * max(1, alike // step)
            edges += range(start, end, step)
            start = end
        return np.array([*edges, self._count], np.int64)

    def blocks(
        self, keys: Indices | None, keys_must_part: bool, bucket_ends: Sequence[int] = ()
    ) -> Blocks:
        """Blocks that have a batch for each sample of one key, and that hold whole buckets.

        The last block never has more batches than samples, and so may have too few.
        """
        listed = None if keys is None else keys.tolist()
        if listed is None and not bucket_ends:
            starts = self.full_steps()[:-1].tolist()
            steps = [1] * len(starts)
        else:
            starts, steps = self._grown_blocks(listed, bucket_ends)
        self._merge_last(starts, listed)
        least = self._steps_for_keys(listed, starts[-1], self._count) if keys_must_part else 1
        steps[len(starts) - 1 :] = [self._steps_to_the_end(starts[-1], least)]
        return Blocks(np.array([*starts, self._count], np.int64), np.array(steps, np.int64))

    def _fits(self, start: int, end: int, rows: int) -> bool:
        """Whether any `rows` of the samples in this stretch make a batch."""
        return min(self._room[start:end]) >= rows and all(
            functools.reduce(np.multiply, widths[start:end].max(0), rows) <= budget
            for widths, budget in self._areas
        )

    def _most_rows(self, start: int, batches: int) -> int:
        """The most rows that each of so many batches can have, from the samples after `start`."""
        most: int = self._room[start]
        least: int = self._room_to_the_end[start]
        if least < most and not self._areas:
            least = min(self._room[start : start + batches * most])
        while least < most:
            rows = (least + most + 1) // 2
            if self._fits(start, start + batches * rows, rows):
                least = rows
            else:
                most = rows - 1
        return least

    def _grown_blocks(
        self, keys: list[int] | None, bucket_ends: Sequence[int]
    ) -> tuple[list[int], list[int]]:
        starts, all_steps = [], []
        start = 0
        while start < self._count:
            steps = 0
            wanted = self._steps_for_bucket(start, bucket_ends) if bucket_ends else 1
            while wanted > steps:
                steps = wanted
                batches = steps * self._ranks
                end = start + batches * self._most_rows(start, batches)
                wanted = self._steps_for_keys(keys, start, end)
            starts.append(start)
            all_steps.append(steps)
            start = end
        return starts, all_steps

    def _steps_for_bucket(self, start: int, bucket_ends: Sequence[int]) -> int:
        """Enough full steps for the bucket's samples. Shorter samples fill the last of them."""
        step = self._room[start] * self._ranks
        end = bucket_ends[bisect.bisect_right(bucket_ends, start)]
        steps: int = -(-(end - start) // step)
        left = self._count - start - steps * step
        if left and left < 2 * self._ranks:
            # Keep the epoch's short step apart, with the one that it may have to share rows with.
            steps = (self._count - start - 2 * self._ranks) // step
        return max(1, steps)

    def _steps_for_keys(self, keys: list[int] | None, start: int, end: int) -> int:
        """The steps that have a batch for each sample of the stretch's most common key."""
        if keys is None:
            return 1
        return -(-max(Counter(keys[start:end]).values()) // self._ranks)

    def _steps_to_the_end(self, start: int, least: int = 1) -> int:
        """The fewest steps for all samples from here on, but no more than they can fill."""
        samples = self._count - start
        steps: int = -(-samples // (self._room_to_the_end[start] * self._ranks))
        return max(1, min(max(steps, least), samples // self._ranks))

    def _merge_last(self, starts: list[int], keys: list[int] | None) -> None:
        """Join the last block to those before it, while it lacks something that they can give."""
        wanted = 1
        while len(starts) > 1:
            samples = self._count - starts[-1]
            steps = self._steps_to_the_end(starts[-1])
            room_if_joined = self._room_to_the_end[starts[-2]]
            if steps >= wanted:
                wanted = self._steps_for_keys(keys, starts[-1], self._count)
            leaves_a_rank_empty = samples < self._ranks
            has_a_batch_of_one = samples < 2 * steps * self._ranks and room_if_joined > 2
            has_crowded_keys = steps < wanted and room_if_joined > 1
            if not (leaves_a_rank_empty or has_a_batch_of_one or has_crowded_keys):
                return
            starts.pop()


@dataclass
class BucketDraft(Draft):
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
    deals_in_turn: bool
    seeks_cuts: bool
    has_fixed_rows: bool

    @property
    def steps(self) -> range:
        """Only those that leave no needless batch of one."""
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
        candidates = longest_first(self._spread)[: _CANDIDATES * most]
        spans = list(zip(offsets[candidates].tolist(), offsets[candidates + 1].tolist()))
        # Only the candidates' are filled in, each step's from the longest down.
        widths = np.empty(len(order), self.widths.dtype)
        for start, end in spans:
            widths[start:end] = self.widths[self.samples[np.sort(order[start:end])]]
        cuts = best_cuts(widths, spans, most, least=2 * self.ranks, unit=self.ranks)
        order = order.copy()
        for after in np.unique(np.searchsorted(offsets, cuts)).tolist():
            order[offsets[after - 1] : offsets[after]].sort()
        return Plan(order, offsets).with_cuts(cuts)


def best_cuts(
    widths: Lengths, spans: Iterable[tuple[int, int]], most: int, *, least: int, unit: int
) -> list[int]:
    """Up to `most` places to cut these sorted spans, each of which then saves the most padding.

    A cut comes after a multiple of `unit` samples, and leaves at least `least` on either side.
    """

    def best_in(start: int, end: int) -> tuple[float, int, int, int]:
        """The change in padding, and the span's start, best cut and end."""
        places = np.arange(start + least, end - least + 1, unit, dtype=np.int64)
        if not len(places):
            return 0.0, start, start, end
        # A cut lets the rest of the span be padded to the sample after it.
        gains = (widths[start] - widths[places]) * (end - places + 0.0)
        return -float(gains.max()), start, int(places[gains.argmax()]), end

    heap = sorted(best_in(start, end) for start, end in spans)
    cuts: list[int] = []
    while len(cuts) < most and heap[0][0] < 0:
        _, start, cut, end = heap[0]
        cuts.append(cut)
        heapq.heapreplace(heap, best_in(start, cut))
        heapq.heappush(heap, best_in(cut, end))
    return cuts
