"""Sort by length plus noise, with as little noise as keeps the batches changing.

Everything here is integer or exactly rounded arithmetic. NumPy's `log`, `power` and `sum` may
differ in the last bit between versions and processors, and one bit can change a batch.
"""

import math
from abc import abstractmethod
from collections.abc import Callable
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from padcollate.sampling.lengths import Indices
from padcollate.sampling.planners.plan import Plan, Random, random_for
from padcollate.sampling.planners.planner import TRIALS, BatchPlanner

# `pools` for a planner that adds noise. Each halving takes noise away, and 1 leaves none.
FULL_NOISE = 8

_ONE = np.float64(1).view(np.int64)
_ROUNDS = 4
# Enough samples to measure the repeat rate to a few percent.
_MEASURED = 8_000
_LARGEST_STEP = 6.0
_FEW_BATCHES = 10


class NoisyPlanner(BatchPlanner):
    pools = FULL_NOISE
    _noise = 0.0
    _repeat = 1.0

    @abstractmethod
    def _arrange(self, indices: Indices, random: Random | None, noise: float) -> Plan:
        """Batches of these samples, of which there is at least one."""

    def group(self, indices: Indices, random: Random | None, pools: int) -> Plan:
        return self._group(indices, random, (pools - 1) / (FULL_NOISE - 1))

    def group_pool(self, indices: Indices, random: Random | None, pools: int) -> Plan:
        # Random pools part neighbours too, so they leave less for the noise to do.
        return self._group(indices, random, max(0.0, 1 - 1.5 * (pools - 1) * self._repeat))

    def batch_count(self, epoch: Callable[[int], Plan], pools: int) -> int:
        is_fixed = pools == 1 or self.fixed_batch_count
        count = epoch(0).batches if is_fixed else self._bound(epoch)
        return min(count + self.spare_batches(epoch(0)), self.samples)

    def _bound(self, epoch: Callable[[int], Plan]) -> int:
        counts = self.trial_counts(epoch)
        slack = self._slack(max(counts)) if len(counts) < TRIALS else 0
        return max(max(counts) + slack, self.plan(None, 1).batches)

    def _slack(self, count: int) -> int:
        """How many more batches another shuffle may well need."""
        return 1

    def _group(self, indices: Indices, random: Random | None, share: float) -> Plan:
        if not len(indices):
            return Plan.of_sizes(indices, [])
        return self._arrange(indices, random, share * self._noise)

    def _calibrate(
        self,
        arrange: Callable[[Random, float], Plan],
        count: int,
        repeat: float,
        first_guess: float,
    ) -> None:
        """Find the noise at which that share of a batch's pairs meet again in another epoch.

        `arrange` gives batches of the numbers below `count`, for some noise.
        """
        self._noise, self._repeat = first_guess, repeat
        random = random_for(0)
        epochs = min(8, 1 + -(-_MEASURED // count))

        def batch_numbers() -> Indices:
            plan, numbers = arrange(random, self._noise), np.empty(count, np.int64)
            numbers[plan.indices] = plan.batch_numbers()
            return numbers

        for _ in range(_ROUNDS):
            # The rate is about inversely proportional to the noise.
            step = _repeat_rate([batch_numbers() for _ in range(epochs)]) / repeat
            self._noise *= min(max(step, 1 / _LARGEST_STEP), _LARGEST_STEP)
            if math.isclose(step, 1, rel_tol=0.03):
                break


def can_mix(room: Indices) -> NDArray[np.bool_]:
    """Which samples to calibrate on. Those that fit in very few batches meet again at any noise."""
    mixes = room * _FEW_BATCHES <= len(room)
    return mixes if 3 * np.count_nonzero(mixes) >= len(room) else np.ones(len(room), bool)


def tailed_noise(random: Random, count: int) -> NDArray[np.float64]:
    """About exponential, with mean 1.5. A float's bits are a piecewise-linear logarithm."""
    uniform = 1 - random.random_sample(count)
    noise: NDArray[np.float64] = (_ONE - uniform.view(np.int64)) * 2.0**-52
    return noise


def _repeat_rate(epochs: list[Indices]) -> float:
    """The share of pairs in a batch that share one in the next epoch too."""
    pairs = again = 0
    for first, second in pairwise(epochs):
        both = np.sort(first * (int(second.max()) + 1) + second)
        runs = np.diff(np.flatnonzero(np.diff(both, prepend=-1, append=-1)))
        sizes = np.bincount(first)
        again += int(runs @ (runs - 1))
        pairs += int(sizes @ (sizes - 1))
    return again / pairs if pairs else 0.0
