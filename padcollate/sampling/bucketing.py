"""Plan steps whose batches have equal rows: put the samples in order, and cut that into steps."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from padcollate._util.checks import check_int
from padcollate.sampling.cutting import Blocks, BucketDraft, Cutter
from padcollate.sampling.groups import Planner
from padcollate.sampling.lengths import (
    Indices,
    Lengths,
    as_lengths,
    equal_keys_together,
    longest_first,
    positions,
    total,
)
from padcollate.sampling.orders import NoisySort, Strips, noisy_order, pool_count
from padcollate.sampling.plan import Draft, Plan, Random, TooFewSamplesError, shuffled
from padcollate.sampling.sizes import Sizes


def bucket_boundaries(lengths: Iterable[float], count: int) -> list[Any]:
    """At most `count` boundaries that add the least padding when each length is rounded up to one.

    >>> bucket_boundaries([3, 4, 4, 9, 10, 30], 3)
    [4, 10, 30]

    The result is the exact optimum. Its last entry is the longest length.
    """
    checked, count = as_lengths(lengths), check_int("count", count)
    # A boundary is above zero. This moves every choice's total by the same amount.
    least = 1 if checked.dtype.kind == "i" else checked[checked > 0].min()
    values, weights = np.unique(np.maximum(checked, least), return_counts=True)
    if len(values) <= count:
        return list(values.tolist())
    covered = weights.cumsum()
    if float(values[-1]) * float(covered[-1]) >= 2**62:
        raise ValueError("These lengths are too large to add up exactly. Use a coarser unit.")
    # cost[j]: the fewest cells for all lengths up to values[j], with a boundary there.
    cost = values * covered
    choices = []
    for used in range(1, count):
        cost, previous = _add_boundary(cost, values, covered, used)
        choices.append(previous)
    chosen = [len(values) - 1]
    for previous in reversed(choices):
        chosen.append(int(previous[chosen[-1]]))
    return list(values[chosen[::-1]].tolist())


def _add_boundary(
    cost: Lengths, values: Lengths, covered: Indices, used: int
) -> tuple[Lengths, Indices]:
    """For each last boundary, the best cost with one more allowed, and the boundary before it.

    The best earlier boundary never moves back as the last one moves on. So the middle of a range
    bounds the search in both its halves, and each level of halving is one pass of array work.
    """
    best, previous = cost.copy(), np.zeros(len(cost), np.int64)
    low, high = np.array([used]), np.array([len(cost) - 1])
    first, last = low - 1, high - 1
    while len(low):
        middle = (low + high) // 2
        spans = np.minimum(last, middle - 1) - first + 1
        starts = spans.cumsum() - spans
        before = np.arange(spans.sum()) + np.repeat(first - starts, spans)
        ends = np.repeat(middle, spans)
        totals = cost[before] + values[ends] * (covered[ends] - covered[before])
        best[middle] = np.minimum.reduceat(totals, starts)
        hits = np.flatnonzero(totals == best[ends])
        previous[middle] = found = before[hits[np.searchsorted(hits, starts)]]
        low, high = np.concatenate([low, middle + 1]), np.concatenate([middle - 1, high])
        first, last = np.concatenate([first, found]), np.concatenate([found, last])
        live = low <= high
        low, high, first, last = low[live], high[live], first[live], last[live]
    return best, previous


class BucketPlanner(Planner):
    """Batches of samples of similar length.

    Orders here are of positions in an epoch's samples, which run from the longest down.
    """

    def _prepare(self) -> None:
        sizes: Sizes = self._options.layout
        longest = self._longest
        room = sizes.room[longest]
        self.load = total(1 / room)
        self._sizes = sizes
        self._distinct = self._options.distinct
        self._has_little_room = room.min() < 3
        if sizes.limits.batch_size and sizes.fits(longest, sizes.limits.batch_size):
            self.full_rows = sizes.limits.batch_size

        has_one_axis = len(sizes.widths) == 1
        self._widths = sizes.widths[0] if has_one_axis else sizes.lengths
        self._has_buckets = has_one_axis and sizes.limits.boundaries is not None
        is_uniform = has_one_axis and self._widths[longest[0]] == self._widths[longest[-1]]
        is_one_batch = len(longest) <= room.min() and not sizes.areas
        # How batches change between epochs. With None, only equal widths change places.
        self._mixing: Strips | NoisySort | int | None
        if self._has_buckets or is_uniform or is_one_batch:
            self._mixing = None
        elif not has_one_axis:
            self._mixing = Strips(sizes, longest)
        elif self._options.method == "tight":
            # Batches of one have no pairs to part, but the steps that they make have.
            self._mixing = NoisySort(self._widths[longest], np.maximum(room, 2, out=room))
        else:
            self._mixing = sizes.limits.pool_batches

    def _draft(self, samples: Indices, like: Indices, ranks: int, random: Random | None) -> Draft:
        if self._has_buckets:
            order, blocks = self._in_buckets(samples, like, ranks, random)
        else:
            order = self._order(samples, ranks, random)
            ordered = samples[order]
            cutter = Cutter(self._sizes, ordered, ranks)
            blocks = cutter.blocks(self._keys(ordered), self._distinct is not None)

        in_turn = self._has_buckets or self._has_copies or self._distinct is not None
        sizes = blocks.step_sizes(ranks)
        if in_turn:
            order = _in_turns(order, self._keys(samples[order]), blocks, ranks)
        else:
            # Only the last block has several steps. Its larger batches take its shorter samples.
            order[blocks.edges[-2] :].sort()
            sizes[-blocks.steps[-1] :].sort()
        is_pooled = isinstance(self._mixing, int) and random is not None
        draft = BucketDraft(
            Plan.of_sizes(order, sizes),
            ranks,
            samples,
            self._widths,
            deals_in_turn=in_turn,
            seeks_cuts=not (in_turn or is_pooled),
            has_fixed_rows=self._has_buckets or self.full_rows is not None,
        )
        self._check_last_block(draft, int(blocks.steps[-1]))
        return draft

    def _keys(self, samples: Indices) -> Indices | None:
        """Samples with equal keys go to different batches. So do the copies of one sample."""
        if self._distinct is not None:
            return self._distinct.numbers[samples]
        return samples if self._has_copies else None

    def _order(self, samples: Indices, ranks: int, random: Random | None) -> Indices:
        mixing = self._mixing
        if isinstance(mixing, Strips):
            order = mixing.order(samples, ranks, random, mixing.noise)
        elif isinstance(mixing, NoisySort):
            order = noisy_order(mixing.scale(self._widths[samples]), random, mixing.noise)
        elif mixing is None or random is None:
            order = _with_ties_shuffled(self._widths[samples], random)
        else:
            pools = pool_count(self._sizes.room[samples], mixing * ranks)
            order = _in_pools(self._sizes.lengths[samples], pools, random)
        # Samples that must be alone, or in pairs, go first, so that they leave no other alone.
        if self._has_little_room:
            room = self._sizes.room[samples]
            order = order[np.argsort(np.minimum(room, 3).astype(np.int8)[order], kind="stable")]
        return order

    def _in_buckets(
        self, samples: Indices, like: Indices, ranks: int, random: Random | None
    ) -> tuple[Indices, Blocks]:
        """The cut does not depend on the shuffle, so every epoch has the same shapes."""
        cut_on, keys = like, None
        if self._distinct is not None:
            cut_on, keys = samples, self._keys(samples)
        ends = np.flatnonzero(np.diff(self._widths[cut_on], append=-1)) + 1
        blocks = Cutter(self._sizes, cut_on, ranks).blocks(keys, keys is not None, ends.tolist())
        starts_a_tie = np.diff(self._widths[samples], prepend=-1) != 0
        if keys is not None:
            starts_a_tie[blocks.edges[:-1]] = True  # a sample stays in the block cut for its key
        ties = starts_a_tie.cumsum(dtype=np.int64)
        return _with_ties_shuffled(ties[-1] - ties, random), blocks

    def _check_last_block(self, draft: BucketDraft, steps: int) -> None:
        """It may have been denied the steps that it needs, for want of a sample for each rank."""
        last = draft.plan.reordered(draft.plan.batches - steps + positions(steps))
        if len(last.indices) // draft.ranks > steps:
            return
        batches = draft.dealt(last)
        for number in np.flatnonzero(batches.sizes > 1).tolist():
            pair = draft.samples[batches.batch(number)]
            is_distinct = self._distinct is None or len(set(self._distinct.numbers[pair])) > 1
            if not (is_distinct and self._sizes.fits(pair, 2)):
                raise TooFewSamplesError


def _with_ties_shuffled(descending: Lengths, random: Random | None) -> Indices:
    order = shuffled(random, len(descending))
    return order[longest_first(descending[order])]


def _in_pools(lengths: Lengths, pools: int, random: Random) -> Indices:
    """Random pools, sorted up and down in turn, so that a step which spans two pads little."""
    parts = np.array_split(shuffled(random, len(lengths)), pools)
    parts = [part[longest_first(lengths[part])] for part in parts]
    return np.concatenate(
        [part[::-1] if (pools - number) % 2 == 0 else part for number, part in enumerate(parts)]
    )


def _in_turns(order: Indices, keys: Indices | None, blocks: Blocks, ranks: int) -> Indices:
    """Deal each block to its batches in turn, with equal keys one after another.

    Gives the samples step by step, and within a step row by row.
    """
    last = order[blocks.edges[-2] :]
    if 0 < (pairs := len(last) - blocks.steps[-1] * ranks) < ranks:
        last[:] = np.roll(last, pairs)  # so that the only batches of two have the shortest samples
    block = blocks.numbers()
    if keys is not None:
        order = order[equal_keys_together(block * (keys.max() + 1) + keys)]
    place = positions(len(order)) - blocks.edges[block]
    step = (blocks.steps.cumsum() - blocks.steps)[block] + place // ranks % blocks.steps[block]
    return order[longest_first(step.max() - step)]


class PlainPlanner(Planner):
    """Batches of a fixed size, whatever the lengths, in the dataset's order or at random.

    On one rank these are torch's own batches. On several, each takes a run of every step.
    """

    full_rows: int

    def _prepare(self) -> None:
        self.full_rows = self._options.layout.limits.batch_size
        self.load = len(self._longest) / self.full_rows

    def _draft(self, samples: Indices, like: Indices, ranks: int, random: Random | None) -> Draft:
        full_step = ranks * self.full_rows
        steps = np.minimum(len(samples) - np.arange(0, len(samples), full_step), full_step)
        # A short last step takes rows from those before it, to give every rank two, or else one.
        least = ranks * (2 if ranks > 1 and self.full_rows > 2 else 1)
        for donor in reversed(range(max(0, len(steps) - 3), len(steps) - 1)):
            while steps[-1] < least < steps[donor]:
                steps[donor] -= ranks
                steps[-1] += ranks
        if steps.min() < ranks:
            raise TooFewSamplesError
        rows, extra = np.divmod(steps[:, None], ranks)
        sizes = (rows + (positions(ranks) < extra)).reshape(-1)
        order = samples if random is None else random.permutation(samples)
        return Draft(Plan.of_sizes(order, sizes), ranks)
