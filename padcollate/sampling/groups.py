"""Plan one group of samples, with the same number of steps in every epoch.

A group is the samples that may share batches: all of them, or those with one `groups` key.
"""

import contextlib
import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from padcollate._util.checks import check_choice, check_int
from padcollate.sampling.lengths import Fields, Indices, as_keys, longest_first, total
from padcollate.sampling.plan import (
    METHODS,
    Draft,
    Method,
    Plan,
    Random,
    TooFewSamplesError,
    random_for,
)
from padcollate.sampling.weights import WeightedDraw, as_weights

# The number of steps comes from trial epochs: at most so many, with about so many samples in all.
_MOST_TRIALS = 8
_TRIAL_SAMPLES = 16_000
# How often an epoch is shuffled, until it fits that number.
_DRAWS = 16


class SamplerOptions:
    """A sampler's checked options. The limits on a batch are in `layout`: `Sizes` or a `Packer`."""

    def __init__(
        self,
        fields: Fields,
        layout: Any,
        *,
        shuffle: bool,
        seed: int,
        method: Method = "tight",
        drop_last: bool = False,
        largest_first: bool = False,
        groups: Any = None,
        distinct: Any = None,
        weights: Any = None,
        samples_per_epoch: int | None = None,
    ) -> None:
        check_choice("shuffle", shuffle, (True, False))
        check_choice("method", method, METHODS)
        check_choice("drop_last", drop_last, (True, False))
        check_choice("largest_first", largest_first, (True, False))
        count = len(layout.lengths)
        self.fields = fields
        self.layout = layout
        self.shuffle = bool(shuffle)
        self.seed = check_int("seed", seed, least=0)
        self.method = method
        self.drop_last = bool(drop_last)
        self.largest_first = bool(largest_first)
        self.groups = as_keys("groups", groups, count)
        self.distinct = as_keys("distinct", distinct, count)
        self.weights = as_weights(weights, samples_per_epoch, count, layout.skipped, shuffle)
        self.samples_per_epoch = count - len(layout.skipped)
        if samples_per_epoch is not None:
            self.samples_per_epoch = int(samples_per_epoch)

    def random(self, epoch: int, part: int) -> Random | None:
        if self.shuffle:
            return random_for(self.seed, epoch, part)
        return None


class Planner(ABC):
    """Plans the epochs of one group. A subclass says how samples are put in batches.

    `members` run from the longest down, and `share` is how many of them an epoch draws by weight.
    """

    has_equal_rows = True
    # The batch size, if nothing else limits a batch.
    full_rows: int | None = None
    # How many batches an epoch would fill if no space were lost.
    load: float

    def __init__(self, options: SamplerOptions, number: int, members: Indices, share: int) -> None:
        self._options = options
        self._number = number
        self._members = members
        # These samples stand for any epoch: none has an n-th sample longer than their n-th.
        self._longest = members
        self._has_copies = False
        self._draw = None
        if options.weights is not None:
            draw = WeightedDraw(options.layout.lengths[members], options.weights[members], share)
            self._longest = np.repeat(members, draw.counts(draw.longest_picks()))
            self._has_copies = draw.most_copies > 1
            self._draw = draw
        # By the number of ranks: every epoch's steps, and the trial that needed them all.
        self._steps: dict[int, tuple[int, int | None]] = {}
        # By the number of ranks: epoch 0's draft, from its trial until it is used.
        self._first: dict[int, Draft] = {}
        self._prepare()

    @abstractmethod
    def _prepare(self) -> None:
        """Set `load`, and whatever else holds for all epochs."""

    @abstractmethod
    def _draft(self, samples: Indices, like: Indices, ranks: int, random: Random | None) -> Draft:
        """Batch samples that are given from the longest down, and are no fewer than the ranks.

        `like` has as many, which are at least as long, and are the same in every epoch.
        """

    def steps(self, ranks: int) -> int:
        if ranks not in self._steps:
            self._steps[ranks] = self._count_steps(ranks)
        return self._steps[ranks][0]

    def plan(self, epoch: int, ranks: int) -> Plan:
        """A batch for each rank in each step. An unlucky shuffle is drawn again."""
        steps = self.steps(ranks)
        first = self._first.pop(ranks, None)
        if first is not None and not epoch and self._gives(first, steps):
            return first.batches(steps)
        del first
        random = self._random(epoch)
        # The samples are kept, since drawing them again would make long ones rarer than they are.
        samples = self._samples(random, ranks)
        like = self._longest[: len(samples)]
        for _ in range(_DRAWS):
            with contextlib.suppress(TooFewSamplesError):
                if self._gives(draft := self._draft(samples, like, ranks, random), steps):
                    return draft.batches(steps)
        return self._trial(self._steps[ranks][1], ranks).batches(steps)

    def plan_rest(self, left: Indices, epoch: int, ranks: int) -> Plan:
        """Steps for what is left of an epoch, which is so many copies of each sample."""
        random = self._random(epoch)
        samples = np.repeat(self._members, left[self._members])
        samples = self._without_remainder(samples, random, ranks)
        if not len(samples):
            return Plan.joined([])
        if len(samples) < ranks:
            raise TooFewSamplesError
        draft = self._draft(samples, samples, ranks, random)
        return draft.batches(draft.steps.start)

    def leftovers(self, left: Indices, ranks: int) -> Indices:
        """The shortest of the samples that are left, without which the ranks divide them."""
        samples = self._members[left[self._members] > 0]
        return samples[len(samples) - len(samples) % ranks :]

    def check_keys(self, batches: int) -> None:
        """Raise if so many batches are too few for `distinct`."""
        if self._options.distinct is None:
            return
        key, count = self._options.distinct.commonest(self._longest)
        if count > batches:
            raise ValueError(
                f"distinct cannot part the {self._described(count)} with the key {key}, since "
                f"there are only {batches:,} batches for them. Make the batches smaller, or leave "
                "out some samples with that key."
            )

    def _gives(self, draft: Draft, steps: int) -> bool:
        # With weights an epoch may have so many short samples that only batches of one fill it.
        return steps in draft.steps or (self._draw is not None and steps > draft.steps.start)

    def _count_steps(self, ranks: int) -> tuple[int, int | None]:
        count = len(self._longest)
        kept = count - self._remainder(count, ranks)
        if not kept:
            raise TooFewSamplesError(
                f"drop_last=True would leave out all {self._described(count)}, since they are too "
                f"few for one full step on {ranks} ranks. Make the batches smaller, or remove "
                "drop_last."
            )
        too_few = TooFewSamplesError(
            f"There are too few samples for {ranks} ranks: the {self._described(count)} cannot "
            "give each rank a batch in every step. Use fewer ranks, allow larger batches, or leave "
            f"out {count % ranks} samples, as drop_last=True does when not packing."
        )
        if count < ranks:
            raise too_few
        if self._options.drop_last and self.full_rows:
            self.check_keys(kept // self.full_rows)

        most: tuple[int, int | None] = (0, None)
        for trial in self._trials():
            try:
                draft = self._trial(trial, ranks)
            except TooFewSamplesError:
                raise too_few from None
            if (steps := draft.steps.start + draft.spare_steps()) > most[0]:
                most = (steps, trial)
        self._first = {ranks: draft}
        return most

    def _trials(self) -> list[int | None]:
        """The epochs to try, with 0 last. None stands for the longest samples that any can draw."""
        if not self._options.shuffle:
            return [0]
        count = min(_MOST_TRIALS, max(1, _TRIAL_SAMPLES // self._options.samples_per_epoch))
        epochs = reversed(range(count))
        if self._draw is None:
            return [*epochs]
        return [None, *epochs]

    def _trial(self, epoch: int | None, ranks: int) -> Draft:
        random = self._random(epoch or 0)
        count = len(self._longest)
        like = self._longest[: count - self._remainder(count, ranks)]
        samples = like if epoch is None else self._samples(random, ranks)
        return self._draft(samples, like, ranks, random)

    def _random(self, epoch: int) -> Random | None:
        return self._options.random(epoch, 1 + self._number)

    def _samples(self, random: Random | None, ranks: int) -> Indices:
        samples = self._members
        if self._draw is not None and random is not None:
            samples = np.repeat(samples, self._draw.counts(self._draw.picks(random)))
        return self._without_remainder(samples, random, ranks)

    def _remainder(self, count: int, ranks: int) -> int:
        if self._options.drop_last:
            return count % (ranks * (self.full_rows or 1))
        return 0

    def _without_remainder(self, samples: Indices, random: Random | None, ranks: int) -> Indices:
        if not (count := self._remainder(len(samples), ranks)):
            return samples
        order = np.argsort(samples) if random is None else random.permutation(len(samples))
        return np.delete(samples, order[-count:])

    def _described(self, count: int) -> str:
        if self._options.groups is None:
            return f"{count:,} samples"
        return f"{count:,} samples of the group {self._options.groups.name(self._members[0])}"


def make_planners(kind: type[Planner], options: SamplerOptions) -> list[Planner]:
    """One for each group that has samples."""
    ranked = longest_first(options.layout.lengths)
    if len(options.layout.skipped):
        ranked = ranked[~np.isin(ranked, options.layout.skipped)]
    if options.weights is not None:
        ranked = ranked[options.weights[ranked] > 0]
    if not len(ranked):
        return []
    groups = [ranked]
    if options.groups is not None:
        keys = options.groups.numbers
        ranked = ranked[np.argsort(keys[ranked], kind="stable")]
        groups = np.split(ranked, np.flatnonzero(np.diff(keys[ranked])) + 1)

    shares = _shares(groups, options)
    planners = [kind(options, n, members, shares[n]) for n, members in enumerate(groups)]
    # A small group may get smaller batches to part its keys, but no more than the whole epoch has.
    batches = sum(max(1, math.ceil(planner.load - 1e-6)) for planner in planners)
    for planner in planners:
        planner.check_keys(batches)
    return planners


def _shares(groups: list[Indices], options: SamplerOptions) -> list[int]:
    """How many samples each group gives. It is the same in every epoch, as its steps are."""
    if options.weights is None:
        return list(map(len, groups))
    weights = options.weights / options.weights.max()
    ends = np.cumsum([0.0, *(total(weights[members]) for members in groups)])
    ends = np.rint(ends / ends[-1] * options.samples_per_epoch)
    shares: list[int] = np.diff(ends).astype(np.int64).tolist()
    if 0 in shares and options.groups is not None:
        raise ValueError(
            f"The weights give the group {options.groups.name(groups[shares.index(0)][0])} less "
            "than one sample in an epoch, so it would never come. Raise its weights, or "
            "samples_per_epoch."
        )
    return shares
