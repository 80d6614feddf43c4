"""Plan the samples that may share batches: all of them, or those with one `groups` key."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from padcollate.sampling.bucketing import BucketPlanner, PlainPlanner
from padcollate.sampling.lengths import Fields, Indices, Keys, longest_first, total
from padcollate.sampling.packing import Packer, PackingPlanner
from padcollate.sampling.plan import Draft, Plan, Random, TooFewSamplesError, random_for
from padcollate.sampling.sizes import Sizes
from padcollate.sampling.weights import WeightedDraw, Weights

# How large the samples are, and the batches that are made of them.
Layout = Sizes | Packer
# A planner's `draft` groups samples that are given from the longest down, and are at least as many
# as the ranks. `load` is how many batches they would fill if no space were lost, and `full_rows` is
# the batch size if nothing else limits a batch.
Planner = BucketPlanner | PackingPlanner | PlainPlanner
# It is made from `longest`, and from whether a sample can come more than once in an epoch. Those
# samples stand for any epoch: none has an n-th sample that is longer than their n-th.
MakePlanner = Callable[[Indices, bool], Planner]

# The number of steps comes from trial epochs: at most so many, with about so many samples in all.
_MOST_TRIALS = 8
_TRIAL_SAMPLES = 16_000
# How often an epoch is shuffled, until it fits that number.
_DRAWS = 16


class Data(NamedTuple):
    """What the user has said of each sample."""

    fields: Fields
    weights: Weights | None
    groups: Keys | None
    distinct: Keys | None


@dataclass(frozen=True)
class Shuffling:
    shuffle: bool
    seed: int
    drop_last: bool

    def random(self, epoch: int, part: int) -> Random | None:
        return random_for(self.seed, epoch, part) if self.shuffle else None


class _Length(NamedTuple):
    """The steps that every epoch has, and the trial that needed them all."""

    steps: int
    trial: int | None


class SampleGroup:
    """Samples that may share batches, with the same number of steps in every epoch.

    `members` run from the longest down. `name` is the key, as errors give it.
    """

    def __init__(
        self,
        number: int,
        name: str | None,
        members: Indices,
        *,
        draw: WeightedDraw | None,
        planner: MakePlanner,
        distinct: Keys | None,
        shuffling: Shuffling,
        trials: int,
    ) -> None:
        self._number = number
        self._of_group = f" of the group {name}" if name else ""
        self._members = members
        self._draw = draw
        self._distinct = distinct
        self._shuffling = shuffling
        self._trials = trials
        self._longest = members
        if draw is not None:
            self._longest = np.repeat(members, draw.counts(draw.longest_picks()))
        self.planner = planner(self._longest, draw is not None and draw.most_copies > 1)
        self._lengths: dict[int, _Length] = {}
        # Epoch 0's draft, by the number of ranks, from its trial until it is used.
        self._first: dict[int, Draft] = {}

    def steps(self, ranks: int) -> int:
        if ranks not in self._lengths:
            self._lengths[ranks] = self._measure(ranks)
        return self._lengths[ranks].steps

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
        for _ in range(_DRAWS):
            with contextlib.suppress(TooFewSamplesError):
                if self._gives(draft := self._draft(samples, ranks, random), steps):
                    return draft.batches(steps)
        return self._trial(self._lengths[ranks].trial, ranks).batches(steps)

    def plan_rest(self, left: Indices, epoch: int, ranks: int) -> Plan:
        """Steps for what is left of an epoch, which is so many copies of each sample."""
        random = self._random(epoch)
        samples = self._without_remainder(
            np.repeat(self._members, left[self._members]), random, ranks
        )
        if not len(samples):
            return Plan.joined([])
        if len(samples) < ranks:
            raise TooFewSamplesError
        draft = self.planner.draft(samples, samples, ranks, random)
        return draft.batches(draft.steps.start)

    def leftovers(self, left: Indices, ranks: int) -> Indices:
        """The shortest of the samples that are left, without which the ranks divide them."""
        samples = self._members[left[self._members] > 0]
        return samples[len(samples) - len(samples) % ranks :]

    def check_keys(self, batches: int, spare: int = 0) -> None:
        """Whether `distinct` can part the samples in so many batches, less `spare` of them."""
        if self._distinct is None:
            return
        if np.count_nonzero(self._distinct.occurrences(self._longest) >= batches) > spare:
            key, count = self._distinct.commonest(self._longest)
            raise ValueError(
                f"distinct cannot part the {count:,} samples{self._of_group} with the key {key}, "
                f"since there are only {batches:,} batches for them. Make the batches smaller, or "
                "leave out some samples with that key."
            )

    def _gives(self, draft: Draft, steps: int) -> bool:
        # With weights an epoch may have so many short samples that only batches of one fill it.
        return steps in draft.steps or (self._draw is not None and steps > draft.steps.start)

    def _measure(self, ranks: int) -> _Length:
        count, rows = len(self._longest), self.planner.full_rows
        if self._shuffling.drop_last and rows and count > (spare := self._remainder(count, ranks)):
            self.check_keys((count - spare) // rows, spare)
        trials: list[int | None] = [] if self._draw is None else [None]
        trials += reversed(range(self._trials))
        most = _Length(0, None)
        for trial in trials:
            try:
                draft = self._trial(trial, ranks)
            except TooFewSamplesError:
                raise TooFewSamplesError(self._too_few(ranks)) from None
            if (steps := draft.steps.start + draft.spare_steps()) > most.steps:
                most = _Length(steps, trial)
        self._first = {ranks: draft}
        return most

    def _trial(self, epoch: int | None, ranks: int) -> Draft:
        """An epoch's first draft. None stands for the longest samples that any epoch can draw."""
        random = self._random(epoch or 0)
        if epoch is None:
            kept = len(self._longest) - self._remainder(len(self._longest), ranks)
            return self._draft(self._longest[:kept], ranks, random)
        return self._draft(self._samples(random, ranks), ranks, random)

    def _draft(self, samples: Indices, ranks: int, random: Random | None) -> Draft:
        if len(samples) < ranks:
            raise TooFewSamplesError
        return self.planner.draft(samples, self._longest[: len(samples)], ranks, random)

    def _random(self, epoch: int) -> Random | None:
        return self._shuffling.random(epoch, 1 + self._number)

    def _samples(self, random: Random | None, ranks: int) -> Indices:
        samples = self._members
        if self._draw is not None and random is not None:
            samples = np.repeat(samples, self._draw.counts(self._draw.picks(random)))
        return self._without_remainder(samples, random, ranks)

    def _remainder(self, count: int, ranks: int) -> int:
        if self._shuffling.drop_last:
            return count % (ranks * (self.planner.full_rows or 1))
        return 0

    def _without_remainder(self, samples: Indices, random: Random | None, ranks: int) -> Indices:
        if not (count := self._remainder(len(samples), ranks)):
            return samples
        order = np.argsort(samples) if random is None else random.permutation(len(samples))
        if self._distinct is not None and (rows := self.planner.full_rows):
            # Leave out first those samples whose key has more of them than there are full batches.
            is_surplus = (
                self._distinct.occurrences(samples[order]) >= (len(samples) - count) // rows
            )
            order = order[np.argsort(is_surplus, kind="stable")]
        return np.delete(samples, order[-count:])

    def _too_few(self, ranks: int) -> str:
        count = len(self._longest)
        samples = f"{count:,} samples{self._of_group}"
        if self._remainder(count, ranks) == count:
            return (
                f"drop_last=True would leave out all {samples}, since they are too few for one "
                f"full step on {ranks} ranks. Make the batches smaller, or remove drop_last."
            )
        if count < ranks:
            fix = "join that group to another" if self._of_group else "add samples"
        else:
            fix = f"allow larger batches, or leave out {count % ranks} samples"
            fix += ", as drop_last=True does" if self.planner.has_equal_rows else ""
        return (
            f"There are too few samples for {ranks} ranks: the {samples} cannot give each rank a "
            f"batch in every step. Use fewer ranks, or {fix}."
        )


def make_groups(
    data: Data, layout: Layout, planner: MakePlanner, shuffling: Shuffling
) -> list[SampleGroup]:
    _, weights, keys, distinct = data
    ranked = longest_first(layout.lengths)
    if len(layout.skipped):
        ranked = ranked[~np.isin(ranked, layout.skipped)]
    if weights is not None:
        ranked = ranked[weights.values[ranked] > 0]
    if not len(ranked):
        return []
    parts = [ranked]
    if keys is not None:
        ranked = ranked[np.argsort(keys.numbers[ranked], kind="stable")]
        parts = np.split(ranked, np.flatnonzero(np.diff(keys.numbers[ranked])) + 1)
    names = [keys and keys.name(keys.numbers[part[0]]) for part in parts]

    samples = len(ranked) if weights is None else weights.samples
    trials = min(_MOST_TRIALS, max(1, _TRIAL_SAMPLES // samples)) if shuffling.shuffle else 1
    draws: list[WeightedDraw | None] = [None] * len(parts)
    if weights is not None:
        draws = [
            WeightedDraw(layout.lengths[part], weights.values[part], share)
            for part, share in zip(parts, _shares(parts, names, weights))
        ]
    make = functools.partial(
        SampleGroup, planner=planner, distinct=distinct, shuffling=shuffling, trials=trials
    )
    groups = [make(n, names[n], part, draw=draws[n]) for n, part in enumerate(parts)]
    # A small group may get smaller batches to part its keys, but no more than the whole epoch has.
    batches = sum(max(1, math.ceil(group.planner.load - 1e-6)) for group in groups)
    for group in groups:
        group.check_keys(batches)
    return groups


def _shares(parts: list[Indices], names: list[str | None], weights: Weights) -> list[int]:
    """How many samples each group draws. It is the same in every epoch, as its steps are."""
    top = weights.values.max()
    ends = np.cumsum([0.0, *(total(weights.values[part] / top) for part in parts)])
    ends = np.rint(ends / ends[-1] * weights.samples)
    shares = [int(end - start) for start, end in pairwise(ends)]
    if 0 in shares:
        raise ValueError(
            f"The weights give the group {names[shares.index(0)]} less than one sample in an "
            "epoch, so it would never come. Raise its weights, or samples_per_epoch."
        )
    return shares
