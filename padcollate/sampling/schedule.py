"""From a seed and an epoch to each rank's batches, with the same number of steps every time."""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from padcollate._util.checks import check_choice, check_int
from padcollate._util.formatting import listed
from padcollate.sampling.groups import Data, Layout, MakePlanner, Shuffling, make_groups
from padcollate.sampling.lengths import Indices, digest, positions
from padcollate.sampling.plan import Plan, TooFewSamplesError, shuffled
from padcollate.sampling.ranks import Place, Ranks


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

    A process that sees every rank's batches has them in one column. In the last step, -1 stands
    for a rank that has no batch.
    """

    plan: Plan
    numbers: Indices

    def samples(self, start: int = 0, end: int | None = None) -> Indices:
        """Every rank's samples in these steps."""
        return self.plan.reordered(self._batches(start, end)).indices

    def count_after(self, position: int) -> int:
        return int(self.plan.sizes[self._batches(position)].sum())

    def copies(self, samples: int, position: int) -> NDArray[Any]:
        """How often each sample of the dataset comes after a position."""
        is_left = np.zeros(self.plan.batches, bool)
        is_left[self._batches(position)] = True
        left = self.plan.indices[np.repeat(is_left, self.plan.sizes)]
        counts = np.zeros(samples, np.uint8)
        counts[left] = 1
        if np.count_nonzero(counts) == len(left):  # several times as fast as counting
            return counts
        return np.bincount(left, minlength=samples)

    @property
    def is_even(self) -> bool:
        return bool((self.numbers[-1:] >= 0).all())

    def _batches(self, start: int, end: int | None = None) -> Indices:
        numbers = self.numbers[start:end].reshape(-1)
        return numbers[numbers >= 0]

    @functools.cached_property
    def digest(self) -> str:
        """Tells whether a saved position is a place in these very steps."""
        arrays = (*self.plan, self.numbers)
        sums = (zlib.crc32(np.ascontiguousarray(array, "<i8").reshape(-1).data) for array in arrays)
        return f"{self.numbers.shape[1]}:" + "".join(f"{number:08x}" for number in sums)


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
        plain_batch_size: int | None = None,
    ) -> None:
        check_choice("shuffle", shuffle, (True, False))
        check_choice("drop_last", drop_last, (True, False))
        check_choice("largest_first", largest_first, (True, False))
        self.data = data
        self.layout = layout
        self.ranks = ranks
        # Set if the batches are plain ones, whose order is the planner's.
        self.plain_batch_size = plain_batch_size
        self.shuffling = Shuffling(bool(shuffle), check_int("seed", seed, least=0), bool(drop_last))
        self._largest_first = bool(largest_first)
        self._groups = make_groups(data, layout, planner, self.shuffling)
        self._planned_for: dict[tuple[Place, bool], tuple[int, bool]] = {}
        # The latest epoch that was asked for, and the figures that were asked of it.
        self._latest: tuple[tuple[Any, ...], Steps] | None = None
        self._stats: dict[str | None, Stats] = {}
        self.length()

    def length(self) -> int:
        """The number of batches that this process gets in an epoch."""
        ranks, has_leftovers = self._sharing()
        if has_leftovers:
            return len(self.own(self.steps(0)))
        steps = sum(group.steps(ranks) for group in self._groups)
        return steps * ranks if self.ranks.place().rank is None else steps

    def own(self, steps: Steps) -> Indices:
        """The number of this process's batch in each step."""
        own = steps.numbers[:, self.ranks.place().rank or 0]
        if not len(own) or own[-1] >= 0:
            return own
        if self.ranks.fills:
            return np.append(own[:-1], steps.numbers[-1, 0])
        return own[:-1]

    def indices_of(self, steps: Steps) -> Callable[[int], list[int]]:
        """A function from a batch's number to its samples, with any copies that fill it."""
        rows = self.plain_batch_size
        if rows is None or not self._needs_equal_rows() or steps.numbers.shape[1] == 1:
            return steps.plan.batch
        return lambda number: list(islice(cycle(steps.plan.batch(number)), rows))

    def remainder(self, steps: Steps) -> int:
        """How many rows to keep of all ranks' last step, or -1 for all."""
        last = steps.count_after(len(steps.numbers) - 1)
        if self.plain_batch_size is not None and self._needs_equal_rows():
            return last % (self.plain_batch_size * steps.numbers.shape[1]) or -1
        return last if self.ranks.fills and not steps.is_even else -1

    def check_equal_steps(self) -> None:
        """For training, where the ranks wait for each other in every step."""
        if self._sharing()[1] and not self.ranks.fills and not self.steps(0).is_even:
            raise ValueError(
                "These samples cannot give every rank the same number of batches, which training "
                "needs. Allow larger batches, or give make_loader drop_last=True."
            )

    def steps(self, epoch: int) -> Steps:
        key = (epoch if self.shuffling.shuffle else 0, self.ranks.key())
        if self._latest is None or self._latest[0] != key:
            self._latest, self._stats = None, {}  # free it first
            ranks, has_leftovers = self._sharing()
            if has_leftovers:
                steps = self._with_leftovers(np.ones(len(self.layout.lengths), np.int64), ranks)
            else:
                plans = [group.plan(key[0], ranks) for group in self._groups]
                steps = self._in_order(Plan.joined(plans), epoch, ranks)
            self._latest = (key, steps)
        return self._latest[1]

    def rest(self, epoch: int, left: Indices) -> Steps:
        """New steps for what is left of an epoch, which is so many copies of each sample."""
        ranks, _ = self._sharing()
        if self._needs_equal_rows():
            return self._with_leftovers(left, ranks)
        try:
            plans = [group.plan_rest(left, epoch, ranks) for group in self._groups]
        except TooFewSamplesError:
            if self._may_have_leftovers():
                return self._with_leftovers(left, ranks)
            raise ValueError(
                f"Epoch {epoch} has {left.sum():,} samples left, which cannot give {ranks} ranks "
                "equal steps. Finish it on the ranks that saved the state. Or start the next epoch "
                f"instead: leave the state out, and call set_epoch({epoch + 1})."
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

    def _sharing(self) -> tuple[int, bool]:
        """How many batches make a step, and whether some samples are set aside for the last."""
        key = self.ranks.key()
        if key not in self._planned_for:
            self._planned_for[key] = self._choose_sharing(key[0])
        return self._planned_for[key]

    def _choose_sharing(self, place: Place) -> tuple[int, bool]:
        ranks = place.world_size
        if self._needs_equal_rows():
            everything = np.ones(len(self.layout.lengths), np.int64)
            is_divided = not any(len(group.leftovers(everything, ranks)) for group in self._groups)
            if self.plain_batch_size is not None or not is_divided:
                return ranks, True
        try:
            for group in self._groups:
                group.steps(ranks)
        except TooFewSamplesError:
            if place.rank is None:
                return 1, False  # they are not ours to deal out
            if self._may_have_leftovers():
                return ranks, True
            raise
        return ranks, False

    def _may_have_leftovers(self) -> bool:
        is_evaluation = not self.shuffling.shuffle and not self.shuffling.drop_last
        return is_evaluation and self.ranks.may_be_uneven and self.ranks.place().rank is not None

    def _needs_equal_rows(self) -> bool:
        can_have_them = all(group.planner.has_equal_rows for group in self._groups)
        return self._may_have_leftovers() and self.ranks.fills and can_have_them

    def _with_leftovers(self, left: Indices, ranks: int) -> Steps:
        """Whole steps, then a batch for each of the samples that the ranks do not divide."""
        if self.plain_batch_size is not None and self.ranks.fills:
            # As Accelerate deals torch's batches, so that code written for those holds.
            plan = Plan.joined([group.plan_rest(left, 0, 1) for group in self._groups])
            return Steps(plan, _seated(positions(plan.batches), ranks))
        parts = [group.leftovers(left, ranks) for group in self._groups]
        leftovers = np.concatenate([positions(0), *parts])
        left = left.copy()
        left[leftovers] = 0
        plan = Plan.joined([group.plan_rest(left, 0, ranks) for group in self._groups])
        whole = self._in_order(plan, 0, ranks).numbers
        last = _seated(plan.batches + positions(len(leftovers)), ranks)
        return Steps(plan.with_singles(leftovers), np.concatenate([whole, last]))

    def _in_order(self, plan: Plan, epoch: int, ranks: int) -> Steps:
        """Choose the order of the plan's steps, and each rank's batch in each."""
        columns = 1 if self.ranks.place().rank is None else ranks
        if self.plain_batch_size is not None:
            return Steps(plan, positions(plan.batches).reshape(-1, columns))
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
        return Steps(plan, numbers.reshape(-1, columns))


def _seated(batches: Indices, ranks: int) -> Indices:
    """Steps that take these batches in turn, with -1 for the seats that stay empty."""
    return np.pad(batches, (0, -len(batches) % ranks), constant_values=-1).reshape(-1, ranks)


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
