"""From a seed and an epoch to each rank's batches, with the same number of steps every time."""

import contextlib
import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np

from padcollate._util.formatting import listed
from padcollate.sampling.bucketing import PlainPlanner
from padcollate.sampling.groups import Planner, SamplerOptions, make_planners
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
        if self.batches:
            return self.samples / self.batches
        return 0.0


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

    def copies(self, samples: int, position: int) -> Indices:
        """How often each sample of the dataset comes after a position."""
        return np.bincount(self.samples(position), minlength=samples)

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

    def __init__(self, planner: type[Planner], options: SamplerOptions, ranks: Ranks) -> None:
        self.options = options
        self.layout = options.layout
        self.ranks = ranks
        # Set if the batches are plain ones, whose order is the planner's.
        self.plain_batch_size: int | None = None
        if planner is PlainPlanner:
            self.plain_batch_size = self.layout.limits.batch_size
        self._has_equal_rows = planner.has_equal_rows
        self._groups = make_planners(planner, options)
        self._lengths: dict[tuple[Place, bool], int] = {}
        # The latest epoch that was asked for, and the figures that were asked of it.
        self._latest: tuple[tuple[Any, ...], Steps] | None = None
        self._stats: dict[str | None, Stats] = {}
        self.length()

    def length(self) -> int:
        """The number of batches that this process gets in an epoch."""
        key = self.ranks.key()
        if key not in self._lengths:
            if self._may_be_uneven():
                self._lengths[key] = len(self.own(self.steps(0)))
            else:
                ranks = self._batches_in_a_step()
                batches = sum(group.steps(ranks) for group in self._groups) * ranks
                self._lengths[key] = batches // self._columns()
        return self._lengths[key]

    def own(self, steps: Steps) -> Indices:
        """The number of this process's batch in each step."""
        own = steps.numbers[:, self.ranks.place().rank or 0]
        if not len(own) or own[-1] >= 0:
            return own
        if self.ranks.fills:
            return np.append(own[:-1], steps.numbers[-1, 0])
        return own[:-1]

    def own_size(self, steps: Steps, step: int) -> int:
        """The samples in this process's batch. Copies that fill an empty seat count for none."""
        number = steps.numbers[step, self.ranks.place().rank or 0]
        if number < 0:
            return 0
        return len(steps.plan.batch(number))

    def indices_of(self, steps: Steps) -> Callable[[int], list[int]]:
        """A function from a batch's number to its samples, with any copies that fill it."""
        rows = self.plain_batch_size
        if rows is None or not self._needs_equal_rows():
            return steps.plan.batch
        return lambda number: list(islice(cycle(steps.plan.batch(number)), rows))

    def remainder(self, steps: Steps) -> int:
        """How many rows to keep of all ranks' last step, or -1 for all."""
        last = steps.count_after(len(steps.numbers) - 1)
        if self.plain_batch_size is not None and self.ranks.fills and self._is_evaluation():
            return last % (self.plain_batch_size * steps.numbers.shape[1]) or -1
        if self.ranks.fills and not steps.is_even:
            return last
        return -1

    def check_equal_steps(self) -> None:
        """For training, where the ranks wait for each other in every step."""
        if self._may_be_uneven() and not self.ranks.fills and not self.steps(0).is_even:
            raise ValueError(
                "These samples cannot give every rank the same number of batches, which training "
                "needs. Allow larger batches, or give make_loader drop_last=True."
            )

    def steps(self, epoch: int) -> Steps:
        if not self.options.shuffle:
            epoch = 0
        key = (epoch, self.ranks.key())
        if self._latest is None or self._latest[0] != key:
            self._latest, self._stats = None, {}  # free it first
            self._latest = (key, self._planned(epoch, None))
        return self._latest[1]

    def rest(self, epoch: int, left: Indices) -> Steps:
        """New steps for what is left of an epoch, which is so many copies of each sample."""
        try:
            return self._planned(epoch, left)
        except TooFewSamplesError:
            raise ValueError(
                f"Epoch {epoch} has {left.sum():,} samples left, which cannot give "
                f"{self.ranks.place().world_size} ranks equal steps. Finish it on the ranks that "
                "saved the state. Or start the next epoch instead: leave the state out, and call "
                f"set_epoch({epoch + 1})."
            ) from None

    def stats(self, epoch: int, field: str | None = None) -> Stats:
        plan = self.steps(epoch).plan
        if field not in self._stats:
            self._stats[field] = _stats(plan, self.layout, field)
        return self._stats[field]

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """What must be the same for a saved state to belong to this sampler."""
        options = self.options
        lengths: Any = [[name, *map(digest, axes)] for name, axes in options.fields.items()]
        if len(options.fields.get(None, ())) == 1:
            lengths = lengths[0][1]
        identity = {"lengths": lengths, "weights": None, "samples_per_epoch": None}
        if options.weights is not None:
            identity["weights"] = digest(options.weights)
            identity["samples_per_epoch"] = options.samples_per_epoch
        return identity | {"shuffle": options.shuffle, "seed": options.seed}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}

    def _columns(self) -> int:
        place = self.ranks.place()
        if place.rank is None:
            return 1
        return place.world_size

    def _batches_in_a_step(self) -> int:
        rank, ranks = self.ranks.place()
        if rank is None:
            try:
                for group in self._groups:
                    group.steps(ranks)
            except TooFewSamplesError:
                return 1  # something else shards these batches, so they need not divide evenly
        return ranks

    def _is_evaluation(self) -> bool:
        return not self.options.shuffle and not self.options.drop_last

    def _may_be_uneven(self) -> bool:
        """A loader's evaluation gives each sample once, however few there are for its ranks."""
        return self._is_evaluation() and self.ranks.may_be_uneven and self._columns() > 1

    def _needs_equal_rows(self) -> bool:
        return self._may_be_uneven() and self.ranks.fills and self._has_equal_rows

    def _planned(self, epoch: int, left: Indices | None) -> Steps:
        """`left` is None for a whole epoch."""
        ranks = self._batches_in_a_step()
        if not self._may_be_uneven():
            return self._even_steps(epoch, left, ranks)
        copies = np.ones(len(self.layout.lengths), np.int64) if left is None else left.copy()
        if self.plain_batch_size is not None and self.ranks.fills:
            # As Accelerate deals torch's batches, so that code written for those holds.
            plan = Plan.joined([group.plan_rest(copies, 0, 1) for group in self._groups])
            return Steps(plan, _seated(positions(plan.batches), ranks))

        parts = [group.leftovers(copies, ranks) for group in self._groups]
        leftovers = np.concatenate([positions(0), *parts])
        if not len(leftovers) or not self._needs_equal_rows():
            with contextlib.suppress(TooFewSamplesError):
                return self._even_steps(0, left, ranks)
        # Whole steps, then a batch for each of the samples that the ranks do not divide.
        copies[leftovers] = 0
        whole = self._even_steps(0, copies, ranks)
        last = _seated(whole.plan.batches + positions(len(leftovers)), ranks)
        return Steps(whole.plan.with_singles(leftovers), np.concatenate([whole.numbers, last]))

    def _even_steps(self, epoch: int, left: Indices | None, ranks: int) -> Steps:
        """Plan steps with a batch for every rank, choose their order, and seat the ranks."""
        if left is None:
            plan = Plan.joined([group.plan(epoch, ranks) for group in self._groups])
        else:
            plan = Plan.joined([group.plan_rest(left, epoch, ranks) for group in self._groups])
        if self.plain_batch_size is not None or not plan.batches:
            return Steps(plan, positions(plan.batches).reshape(-1, self._columns()))

        turns = shuffled(self.options.random(epoch, 0), plan.batches // ranks)
        if self.options.largest_first:
            # Attention's memory peaks at the longest sample, so its step comes second.
            peaks = (self.layout.cells(plan), plan.reduce(np.maximum, self.layout.lengths))
            front = list(dict.fromkeys(int(peak.argmax()) // ranks for peak in peaks))
            turns = np.concatenate([np.array(front, np.int64), turns[~np.isin(turns, front)]])
        if ranks > 1 and self._has_equal_rows:
            is_uneven = np.ptp(plan.sizes.reshape(-1, ranks), axis=1) > 0
            turns = turns[np.argsort(is_uneven[turns], kind="stable")]
        # Seats rotate, so that no rank always has the costliest batch. They do not depend on the
        # shuffle, so that a rank has the same shapes in every epoch.
        numbers = turns[:, None] * ranks + (turns[:, None] + positions(ranks)) % ranks
        return Steps(plan, numbers.reshape(-1, self._columns()))


def _seated(batches: Indices, ranks: int) -> Indices:
    """Steps that take these batches in turn, with -1 for the seats that stay empty."""
    return np.pad(batches, (0, -len(batches) % ranks), constant_values=-1).reshape(-1, ranks)


def _stats(plan: Plan, layout: Any, field: str | None) -> Stats:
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
