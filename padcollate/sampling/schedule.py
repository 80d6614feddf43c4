"""From a seed and an epoch to each rank's batches, with the same number of steps every time."""

import functools
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from padcollate._util.checks import check_choice, check_int
from padcollate._util.formatting import listed
from padcollate.sampling.groups import Shuffling, make_groups
from padcollate.sampling.keys import Keys
from padcollate.sampling.lengths import Fields, Indices, digest, positions
from padcollate.sampling.plan import Plan, shuffled
from padcollate.sampling.planners.planner import Layout, MakePlanner, TooFewSamplesError
from padcollate.sampling.ranks import Place, Ranks
from padcollate.sampling.weights import Weights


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

    @property
    def mean_batch_size(self) -> float:
        """Divide a batch's summed loss by this, and every sample weighs the same."""
        return self.samples / self.batches if self.batches else 0.0


@dataclass
class Steps:
    """Batches, and which of them each rank takes in each step: `numbers[step, rank]`.

    A process that sees every rank's batches has them in one column.
    """

    plan: Plan
    numbers: Indices

    def samples(self, start: int = 0, end: int | None = None) -> Indices:
        """Every rank's samples in these steps."""
        return self.plan.reordered(self.numbers[start:end].reshape(-1)).indices

    @functools.cached_property
    def digest(self) -> str:
        """Tells whether a saved position is a place in these very steps."""
        arrays = (*self.plan, self.numbers)
        sums = (zlib.crc32(np.ascontiguousarray(array, "<i8").reshape(-1).data) for array in arrays)
        return f"{self.numbers.shape[1]}:" + "".join(f"{number:08x}" for number in sums)


class Data(NamedTuple):
    """What the user has said of each sample."""

    fields: Fields
    weights: Weights | None
    groups: Keys | None
    distinct: Keys | None


class Schedule:
    """Every epoch of one sampler. It does not know which of them is running."""

    def __init__(
        self,
        data: Data,
        layout: Layout,
        planner: MakePlanner,
        ranks: Ranks,
        *,
        shuffle: bool,
        seed: int,
        drop_last: bool = False,
        largest_first: bool = False,
    ) -> None:
        check_choice("shuffle", shuffle, (True, False))
        check_choice("drop_last", drop_last, (True, False))
        check_choice("largest_first", largest_first, (True, False))
        self.data = data
        self.layout = layout
        self.ranks = ranks
        self.shuffling = Shuffling(bool(shuffle), check_int("seed", seed, least=0), bool(drop_last))
        self._largest_first = bool(largest_first)
        self._groups = make_groups(
            layout, planner, data.groups, data.distinct, data.weights, self.shuffling
        )
        self._planned_for: dict[Place, int] = {}
        # The latest epoch that was asked for, and the figures that were asked of it.
        self._latest: tuple[tuple[int, Place], Steps] | None = None
        self._stats: dict[str | None, Stats] = {}
        self.length()

    def length(self) -> int:
        """The number of batches that this process gets in an epoch."""
        ranks = self._world_size()
        steps = sum(group.steps(ranks) for group in self._groups)
        return steps * ranks if self.ranks.place().rank is None else steps

    def steps(self, epoch: int) -> Steps:
        key = (epoch if self.shuffling.shuffle else 0, self.ranks.place())
        if self._latest is None or self._latest[0] != key:
            self._latest, self._stats = None, {}  # free it first
            ranks = self._world_size()
            plans = [group.plan(key[0], ranks) for group in self._groups]
            self._latest = (key, self._in_order(Plan.joined(plans), epoch, ranks))
        return self._latest[1]

    def rest(self, epoch: int, left: Indices) -> Steps:
        """New steps for what is left of an epoch, which is so many copies of each sample."""
        ranks = self._world_size()
        try:
            plans = [group.plan_rest(left, epoch, ranks) for group in self._groups]
        except TooFewSamplesError:
            raise ValueError(
                f"Epoch {epoch} has {left.sum():,} samples left, which cannot give {ranks} ranks "
                "equal steps. Start the next epoch instead: leave the saved state out, and call "
                f"sampler.set_epoch({epoch + 1})."
            ) from None
        return self._in_order(Plan.joined(plans), epoch, ranks)

    def stats(self, epoch: int, field: str | None = None) -> Stats:
        plan = self.steps(epoch).plan
        if field not in self._stats:
            self._stats[field] = _stats(plan, self.layout, field)
        return self._stats[field]

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """What must be the same for a saved state to belong to this sampler."""
        fields, weights = self.data.fields, self.data.weights
        lengths: Any = [[name, *map(digest, axes)] for name, axes in fields.items()]
        return {
            "lengths": lengths[0][1] if len(fields.get(None, ())) == 1 else lengths,
            "weights": weights and digest(weights.values),
            "samples_per_epoch": weights and weights.samples,
            "shuffle": self.shuffling.shuffle,
            "seed": self.shuffling.seed,
        }

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}

    def _world_size(self) -> int:
        """How many batches make a step."""
        place = self.ranks.place()
        if place not in self._planned_for:
            ranks = place.world_size
            try:
                for group in self._groups:
                    group.steps(ranks)
            except TooFewSamplesError:
                if place.rank is not None:
                    raise
                ranks = 1  # they are not ours to deal out
            self._planned_for[place] = ranks
        return self._planned_for[place]

    def _in_order(self, plan: Plan, epoch: int, ranks: int) -> Steps:
        """Choose the order of the plan's steps, and each rank's batch in each."""
        turns = shuffled(self.shuffling.random(epoch, 0), plan.batches // ranks)
        if self._largest_first and plan.batches:
            # Attention's memory peaks at the longest sample, so its step comes second.
            peaks = (self.layout.cells(plan), plan.reduce(np.maximum, self.layout.lengths))
            front = list(dict.fromkeys(int(peak.argmax()) // ranks for peak in peaks))
            turns = np.concatenate([np.array(front, np.int64), turns[~np.isin(turns, front)]])
        if ranks > 1 and plan.batches and self._groups[0].planner.has_equal_rows:
            is_uneven = np.ptp(plan.sizes.reshape(-1, ranks), axis=1) > 0
            turns = turns[np.argsort(is_uneven[turns], kind="stable")]
        # Seats rotate, so that no rank always has the costliest batch. They do not depend on the
        # shuffle, so that a rank has the same shapes in every epoch.
        numbers = turns[:, None] * ranks + (turns[:, None] + positions(ranks)) % ranks
        return Steps(plan, numbers.reshape(-1, 1) if self.ranks.place().rank is None else numbers)


def _stats(plan: Plan, layout: Layout, field: str | None) -> Stats:
    sizes = layout.by_field(plan)
    if field is not None and field not in sizes:
        known = "no fields" if None in sizes else f"the fields {listed(sizes)}"
        raise ValueError(f"There is no field {field!r}: the lengths have {known}.")
    found = []
    for lengths, cells in sizes.values() if field is None else [sizes[field]]:
        real, padded = lengths[plan.indices].sum().item(), cells.sum().item()
        waste = max(0.0, 1 - real / padded) if padded else 0.0
        largest, skipped = cells.max(initial=0).item(), len(layout.skipped)
        found.append(Stats(len(plan.indices), plan.batches, waste, real, padded, largest, skipped))
    return found[0]._replace(waste=sum(stats.waste for stats in found) / len(found))
