"""From a seed and an epoch to each rank's batches, with the same number of steps every time."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from padcollate._util.checks import check_choice, check_int
from padcollate._util.formatting import listed
from padcollate.sampling.lengths import Indices
from padcollate.sampling.planners.plan import Plan, Random, random_for, shuffled
from padcollate.sampling.planners.planner import BatchPlanner
from padcollate.sampling.ranks import Place, Ranks

# Saved positions depend on these, as on every step from a seed to a batch.
_REDRAWS = 4
_LAST_DRAW = 64


class Stats(NamedTuple):
    """One epoch, over all ranks. Sizes are in the unit of the lengths.

    Attributes:
        samples: The samples in the epoch, with every copy counted.
        batches: The batches in the epoch.
        waste: The share of cells that hold no data.
        real: The cells that hold data.
        padded: All cells, padding included.
        largest: The cells of the largest batch, with its padding.
        skipped: The samples that `oversized="skip"` leaves out.
    """

    samples: int
    batches: int
    waste: float
    real: float
    padded: float
    largest: float
    skipped: int


class Stage(NamedTuple):
    """A part of an epoch that ran on one number of ranks."""

    world_size: int
    steps: int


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
        self._samples = planner.samples
        self._pools = pools = planner.pools if shuffle else 1
        self._cached: tuple[tuple[int, int], Plan] | None = None
        self._count = planner.batch_count(lambda epoch: self._draw(epoch, 1, pools), pools)
        self._total(ranks.place())

    def steps(self) -> int:
        """The number of batches that this process gets in an epoch."""
        place = self.ranks.place()
        return self._total(place) // (1 if place.rank is None else place.world_size)

    def batches(self, epoch: int, history: Sequence[Stage] = ()) -> tuple[Plan, Indices]:
        """The batches left after `history`, and the numbers of this rank's, in order."""
        rank, ranks = place = self.ranks.place()
        sizes = [*(stage.world_size for stage in history), ranks]
        plan = self._plan(epoch, self._total(Place(place.rank, sizes[0])))
        for number, stage in enumerate(history):
            steps = self._deal(plan, stage.world_size, self._random(epoch, 0, number))
            if stage.steps > len(steps):
                raise ValueError(f"The state's position, {stage.steps}, is past its epoch's end.")
            rest = plan.reordered(np.sort(steps[stage.steps :], axis=None))
            plan = self._evened(rest, sizes[number + 1], epoch)
        if plan.batches % ranks:  # too few samples to deal out, and they are not ours to deal
            ranks = 1
        steps = self._deal(plan, ranks, self._random(epoch, 0, len(history)))
        return plan, steps.reshape(-1) if rank is None else steps[:, rank]

    def stats(self, epoch: int, field: str | None = None) -> Stats:
        plan = self._plan(epoch, self._total(self.ranks.place()))
        sizes = self.planner.sizes(plan)
        if field is not None and field not in sizes:
            known = "no fields" if None in sizes else f"the fields {listed(sizes)}"
            raise ValueError(f"There is no field {field!r}: the lengths have {known}.")
        found = []
        for lengths, cells in sizes.values() if field is None else [sizes[field]]:
            real, padded = lengths[plan.indices].sum().item(), cells.sum().item()
            waste = max(0.0, 1 - real / padded) if padded else 0.0
            largest, skipped = cells.max(initial=0).item(), len(self.planner.skipped)
            found.append(Stats(self._samples, plan.batches, waste, real, padded, largest, skipped))
        return found[0]._replace(waste=sum(stats.waste for stats in found) / len(found))

    def settings(self) -> dict[str, Any]:
        """All that decides the batches but the rank, so that one rank's state serves the others."""
        rank, world_size = self.ranks.place()
        return {
            **self._fingerprint,
            **self._limits,
            "shuffle": self.shuffle,
            "seed": self._seed,
            "largest_first": self._largest_first,
            "world_size": world_size,
            "shard": rank is not None,
        }

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_cached": None}

    def _random(self, epoch: int, draw: int, stage: int = 0) -> Random | None:
        key = (self._seed, epoch, draw, stage) if stage else (self._seed, epoch, draw)
        return random_for(*key) if self.shuffle else None

    def _draw(self, epoch: int, draw: int, pools: int) -> Plan:
        key = (epoch if self.shuffle else 0, draw)
        if self._cached is None or self._cached[0] != key:
            self._cached = None  # free it first
            self._cached = (key, self.planner.plan(self._random(epoch, draw), pools))
        return self._cached[1]

    def _deal(self, plan: Plan, ranks: int, random: Random | None) -> Indices:
        """The number of the batch that each rank takes in each step: `[steps, ranks]`."""
        if ranks == 1 and not self._largest_first:
            return shuffled(random, plan.batches)[:, None]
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
        return np.take_along_axis(steps[turns], seats, 1)

    def _evened(self, rest: Plan, ranks: int, epoch: int) -> Plan:
        """The rest of an epoch in a number of batches that `ranks` divides."""
        samples, most = len(rest.indices), self._total(Place(0, ranks))
        if rest.batches + -rest.batches % ranks > min(samples, most):
            is_alone = np.isin(rest.indices, self.planner.alone)
            merged = self.planner.group(rest.indices[~is_alone], None, 1)
            rest = merged.with_singles(rest.indices[is_alone])
        total = rest.batches + -rest.batches % ranks
        if total > min(samples, most):
            raise ValueError(
                f"Epoch {epoch} has {samples} samples left, which cannot give {ranks} ranks equal "
                f"steps. Start the next epoch instead: leave the saved state out, and call "
                f"sampler.set_epoch({epoch + 1})."
            )
        return self.planner.split(rest, total)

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
        return self.planner.fewest_batches(self._count)

    def _plan(self, epoch: int, total: int) -> Plan:
        """Exactly `total` batches. An unlucky shuffle is drawn again, then with fewer pools."""
        draw, pools = 1, self._pools
        while (plan := self._draw(epoch, draw, pools)).batches > total:
            draw += 1
            pools = max(1, pools // 2) if draw > _REDRAWS else pools
            if draw > _LAST_DRAW:
                return self.planner.split(self.planner.plan(None, 1), total)
        return self.planner.split(plan, total)

    @functools.cached_property
    def _fingerprint(self) -> dict[str, Any]:
        return self.planner.fingerprint()
