"""Noise for a sort by length, and how much of it keeps the batches changing.

Everything here is integer or exactly rounded arithmetic. NumPy's `log`, `power` and `sum` may
differ in the last bit between versions and processors, and ranks must agree on every batch.
"""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from padcollate.sampling.lengths import Floats, Indices
from padcollate.sampling.plan import Plan, Random, random_for

_ONE = np.float64(1).view(np.int64)
_ROUNDS = 4
# Enough samples to measure the repeat rate to a few percent.
_MEASURED = 8_000
_LARGEST_STEP = 6.0
_FEW_BATCHES = 10


def tailed_noise(random: Random, count: int) -> Floats:
    """About exponential, with mean 1.5. A float's bits are a piecewise-linear logarithm."""
    uniform = 1 - random.random_sample(count)
    noise: Floats = (_ONE - uniform.view(np.int64)) * 2.0**-52
    return noise


def calibrated_noise(
    batches: Callable[[Random, float], Plan], count: int, repeat: float, first_guess: float
) -> float:
    """The noise at which that share of a batch's pairs meet again in another epoch.

    `batches` groups the numbers below `count`, with some noise.
    """
    random = random_for(0)
    epochs = min(8, 1 + -(-_MEASURED // count))

    def batch_numbers(noise: float) -> Indices:
        plan = batches(random, noise)
        numbers = np.empty(count, np.int64)
        numbers[plan.indices] = plan.batch_numbers()
        return numbers

    noise = first_guess
    for _ in range(_ROUNDS):
        # The rate is about inversely proportional to the noise.
        step = _repeat_rate([batch_numbers(noise) for _ in range(epochs)]) / repeat
        noise *= min(max(step, 1 / _LARGEST_STEP), _LARGEST_STEP)
        if math.isclose(step, 1, rel_tol=0.03):
            break
    return noise


def can_mix(room: Indices) -> NDArray[np.bool_]:
    """Which samples to calibrate on. Those that fit in very few batches meet again at any noise."""
    mixes = room * _FEW_BATCHES <= len(room)
    return mixes if 3 * np.count_nonzero(mixes) >= len(room) else np.ones(len(room), bool)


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
