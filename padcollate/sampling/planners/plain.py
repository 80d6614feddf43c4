"""Batches of a fixed size, whatever the samples' lengths, in the dataset's order or at random."""

from dataclasses import dataclass

import numpy as np

from padcollate.sampling.lengths import Indices, positions
from padcollate.sampling.plan import Plan, Random
from padcollate.sampling.planners.planner import TooFewSamplesError


@dataclass
class PlainDraft:
    plan: Plan
    ranks: int

    @property
    def steps(self) -> range:
        steps = self.plan.batches // self.ranks
        return range(steps, steps + 1)

    def spare_steps(self) -> int:
        return 0

    def batches(self, steps: int) -> Plan:
        return self.plan


class PlainPlanner:
    """On one rank these are torch's own batches. On several, each takes a run of every step."""

    has_equal_rows = True

    def __init__(self, batch_size: int, longest: Indices, has_copies: bool) -> None:
        self.full_rows: int | None = batch_size
        self.load = len(longest) / batch_size
        self._batch_size = batch_size

    def draft(
        self, samples: Indices, longest: Indices, ranks: int, random: Random | None
    ) -> PlainDraft:
        full_step = ranks * self._batch_size
        steps = np.minimum(len(samples) - np.arange(0, len(samples), full_step), full_step)
        # A short last step takes rows from those before it, to give every rank two, or else one.
        least = ranks * (2 if ranks > 1 and self._batch_size > 2 else 1)
        for donor in reversed(range(max(0, len(steps) - 3), len(steps) - 1)):
            while steps[-1] < least < steps[donor]:
                steps[donor] -= ranks
                steps[-1] += ranks
        if steps.min() < ranks:
            raise TooFewSamplesError
        rows, extra = np.divmod(steps[:, None], ranks)
        sizes = (rows + (positions(ranks) < extra)).reshape(-1)
        order = samples if random is None else random.permutation(samples)
        return PlainDraft(Plan.of_sizes(order, sizes), ranks)
