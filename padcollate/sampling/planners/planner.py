"""What every way of grouping samples into batches has in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal

from padcollate.sampling.lengths import Indices, Lengths, digest
from padcollate.sampling.planners.plan import Plan, Random, shuffled

Method = Literal["fast", "tight"]
METHODS = ("fast", "tight")

# Saved positions depend on these, as on every step from a seed to a batch.
TRIALS = 8
_TRIAL_SAMPLES = 16_000


class BatchPlanner(ABC):
    """Groups the samples of one dataset into batches."""

    # One size for each sample.
    lengths: Lengths
    skipped: Indices
    # How much the members of a batch change between epochs. The simplest planners group this many
    # random parts separately. Lowering it gives fewer batches.
    pools: int
    # The oversized samples, which are either all skipped or all alone.
    _aside: Indices

    @abstractmethod
    def group(self, indices: Indices, random: Random | None, pools: int) -> Plan:
        """Batches of these samples, which are shuffled and not oversized. May reorder `indices`."""

    @abstractmethod
    def cells(self, plan: Plan) -> Lengths:
        """The size of each batch with its padding."""

    @abstractmethod
    def load(self, indices: Indices) -> float:
        """How many batches these samples would fill if no space were lost."""

    @property
    def samples(self) -> int:
        """The number of samples in an epoch."""
        return len(self.lengths) - len(self.skipped)

    @property
    def alone(self) -> Indices:
        """The oversized samples that get a batch each."""
        return self._aside[len(self.skipped) :]

    @property
    def fixed_batch_size(self) -> int | None:
        """The batch size, if that is the only limit."""
        return None

    @property
    def fixed_batch_count(self) -> bool:
        """Whether every shuffle gives the same number of batches."""
        return self.fixed_batch_size is not None

    def plan(self, random: Random | None, pools: int) -> Plan:
        """One epoch."""
        indices = shuffled(random, len(self.lengths), self._aside)
        return self.group(indices, random, pools).with_singles(self.alone)

    def tune(self, typical: Indices) -> None:  # noqa: B027
        """Adapt to the samples of a typical epoch, before any plan is made."""

    def tune_to_all(self) -> None:
        self.tune(shuffled(None, len(self.lengths), self._aside))

    def pools_for(self, typical: Indices) -> int:
        """How many random parts of such an epoch `group_pool` needs, for batches to change."""
        return 1

    def group_pool(self, indices: Indices, random: Random | None, pools: int) -> Plan:
        """Batches of one of `pools` random parts of an epoch."""
        return self.group(indices, random, 1)

    def batch_count(self, epoch: Callable[[int], Plan], pools: int) -> int:
        """A number of batches that nearly every shuffle stays within, and one pool always."""
        if pools == 1 or self.fixed_batch_count:
            return epoch(0).batches
        counts = self.trial_counts(epoch)
        slack = math.isqrt(2 * pools) if len(counts) < TRIALS else 0
        return min(max(counts) + slack, self.samples)

    def fewest_batches(self, usual: int) -> int:
        """The fewest that every epoch can be planned in."""
        return self.plan(None, 1).batches

    def trial_counts(self, epoch: Callable[[int], Plan], least: int = 1) -> list[int]:
        trials = min(TRIALS, max(least, _TRIAL_SAMPLES // max(1, self.samples)))
        # Epoch 0 comes last, and stays cached.
        return [epoch(number).batches for number in reversed(range(trials))]

    def spare_batches(self, plan: Plan) -> int:
        """How many batches to add to an epoch like this one, by splits that save padding."""
        return 0

    def split(self, plan: Plan, count: int) -> Plan:
        """The same samples in `count` batches, which is no fewer than the plan has."""
        return plan.split_to(count)

    def work(self, plan: Plan) -> Lengths:
        """What each batch costs a model."""
        return self.cells(plan)

    def sizes(self, plan: Plan) -> dict[str | None, tuple[Lengths, Lengths]]:
        """For each field, the size of every sample, and of every batch with its padding."""
        return {None: (self.lengths, self.cells(plan))}

    def fingerprint(self) -> dict[str, Any]:
        """The data that decides the batches, short enough for a saved state."""
        return {"lengths": digest(self.lengths)}
