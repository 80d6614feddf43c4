"""From a seed and an epoch to each rank's batches, with the same number of steps every time."""

import functools
import hashlib
import math
from typing import Any, NamedTuple

import numpy as np

from padcollate._options import check_choice, check_int
from padcollate.sampling.lengths import Indices
from padcollate.sampling.plan import BatchPlanner, Plan, Random, random_for, shuffled
from padcollate.sampling.ranks import Place, Ranks

# Saved positions depend on these, as on every step from a seed to a batch.
_TRIALS = 8
_TRIAL_SAMPLES = 16_000
_REDRAWS = 4


class Stats(NamedTuple):
    """One epoch, over all ranks. Sizes are in the unit of the lengths."""

    samples: int
    batches: int
    # The share of cells that hold no data.
    waste: float
    real: float
    padded: float
    # The largest batch, with its padding.
    largest: float
    skipped: int


class Schedule:
    """Every epoch of one sampler. It does not know which of them is running."""

    def __init__(
        self,
        planner: BatchPlanner,
        ranks: Ranks,
        limits: dict[str, Any],
        *,
        shuffle: bool,
        seed: int,
        largest_first: bool = False,
    ) -> None:
        check_choice("shuffle", shuffle, (True, False))
        check_choice("largest_first", largest_first, (True, False))
        self.planner = planner
        self.ranks = ranks
        self.shuffle = bool(shuffle)
        self._seed = check_int("seed", seed, least=0)
        self._largest_first = bool(largest_first)
        self._limits = limits
        self._samples = len(planner.lengths) - len(planner.skipped)
        self._pools = planner.pools if shuffle else 1
        self._cached: tuple[tuple[int, int], Plan] | None = None
        self._count = self._usual_count()
        self._total(ranks.place())

    def steps(self) -> int:
        """The number of batches that this process gets in an epoch."""
        place = self.ranks.place()
        return self._total(place) // (1 if place.rank is None else place.world_size)

    def batches(self, epoch: int) -> tuple[Plan, Indices]:
        """The epoch's batches, and the numbers of those that this rank takes, in order."""
        rank, ranks = place = self.ranks.place()
        plan = self._plan(epoch, self._total(place))
        if plan.batches % ranks:  # too few samples to deal out, and they are not ours to deal
            ranks = 1
        random = self._random(epoch, 0)
        if ranks == 1 and not self._largest_first:
            return plan, shuffled(random, plan.batches)
        longest = plan.reduce(np.maximum, self.planner.lengths)
        order = np.lexsort((-longest, -self.planner.work(plan)))
        # Every step waits for its slowest rank, so a step holds batches of about the same cost.
        steps = order.reshape(-1, ranks)
        turns = shuffled(random, len(steps))
        if self._largest_first and len(steps):
            # Attention's memory peaks at the longest sample, so its step comes second.
            front = list(dict.fromkeys([0, int(longest[order].argmax()) // ranks]))
            turns = np.concatenate([front, turns[~np.isin(turns, front)]])
        # Rotated, so that no rank always has the costliest batch of its step.
        seats = (np.arange(ranks) + np.arange(len(steps))[:, None]) % ranks
        dealt = np.take_along_axis(steps[turns], seats, 1)
        return plan, dealt.reshape(-1) if rank is None else dealt[:, rank]

    def stats(self, epoch: int) -> Stats:
        plan = self._plan(epoch, self._total(self.ranks.place()))
        cells = self.planner.cells(plan)
        real, padded = self.planner.lengths[plan.indices].sum().item(), cells.sum().item()
        waste = max(0.0, 1 - real / padded) if padded else 0.0
        largest, skipped = cells.max(initial=0).item(), len(self.planner.skipped)
        return Stats(self._samples, plan.batches, waste, real, padded, largest, skipped)

    def settings(self) -> dict[str, Any]:
        """All that decides the batches but the rank, so that one rank's state serves the others."""
        rank, world_size = self.ranks.place()
        return {
            "lengths": self._digest,
            **self._limits,
            "shuffle": self.shuffle,
            "seed": self._seed,
            "largest_first": self._largest_first,
            "world_size": world_size,
            "shard": rank is not None,
        }

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cached": None}

    def _random(self, epoch: int, draw: int) -> Random | None:
        return random_for(self._seed, epoch, draw) if self.shuffle else None

    def _draw(self, epoch: int, draw: int, pools: int) -> Plan:
        key = (epoch if self.shuffle else 0, draw)
        if self._cached is None or self._cached[0] != key:
            self._cached = None  # free it first
            self._cached = (key, self.planner.plan(self._random(epoch, draw), pools))
        return self._cached[1]

    def _usual_count(self) -> int:
        """A number of batches that nearly every shuffle stays within."""
        if self._pools == 1 or self.planner.fixed_batch_count:
            return self._draw(0, 1, self._pools).batches
        trials = min(_TRIALS, max(1, _TRIAL_SAMPLES // self._samples))
        # Epoch 0 comes last, and stays cached.
        count = max(self._draw(epoch, 1, self._pools).batches for epoch in reversed(range(trials)))
        slack = math.isqrt(2 * self._pools) if trials < _TRIALS else 0
        return self.planner.feasible_batch_count(min(count + slack, self._samples))

    def _total(self, place: Place) -> int:
        """The number of batches in an epoch, over all ranks."""
        ranks = place.world_size
        total = self._count + -self._count % ranks
        if total <= self._samples:
            return total
        if self._fewest <= total - ranks:
            return total - ranks
        if place.rank is None:
            return self._count
        raise ValueError(
            f"There are too few samples for {ranks} ranks: {self._samples} samples need "
            f"{self._fewest} batches, and cannot be split into {total} for equal steps. Use fewer "
            "ranks, allow larger batches, or leave out a few samples."
        )

    @functools.cached_property
    def _fewest(self) -> int:
        return self.planner.plan(None, 1).batches

    def _plan(self, epoch: int, total: int) -> Plan:
        """Exactly `total` batches. An unlucky shuffle is drawn again, then with fewer pools."""
        draw, pools = 1, self._pools
        while (plan := self._draw(epoch, draw, pools)).batches > total:
            draw += 1
            pools = max(1, pools // 2) if draw > _REDRAWS else pools
        return plan.split_to(total)

    @functools.cached_property
    def _digest(self) -> str:
        lengths = self.planner.lengths
        data = lengths.astype(lengths.dtype.newbyteorder("<"), copy=False).data
        return f"{len(lengths)}:{hashlib.sha256(data).hexdigest()[:16]}"
