"""What the batch samplers share: a fixed number of steps, epochs, and dealing to ranks."""

import functools
import hashlib
import math
import sys
import warnings
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler, Sampler

from padcollate._options import one_of, whole
from padcollate.sampling.lengths import Indices
from padcollate.sampling.plan import Cutter, Plan, Random, random_for, shuffled
from padcollate.sampling.ranks import Place, Ranks
from padcollate.sampling.resume import BatchIterator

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


class EpochSampler(Sampler[list[int]]):
    # There is no `batch_size` or `drop_last` attribute: Lightning would rebuild the sampler, and
    # Accelerate would drop its short batches.

    def __init__(
        self,
        cutter: Cutter,
        ranks: Ranks,
        limits: dict[str, Any],
        *,
        shuffle: bool,
        seed: int,
        largest_first: bool = False,
    ) -> None:
        one_of("shuffle", shuffle, (True, False))
        one_of("largest_first", largest_first, (True, False))
        self._cutter = cutter
        self._ranks = ranks
        self._shuffle = bool(shuffle)
        self._seed = whole("seed", seed, least=0)
        self._largest_first = bool(largest_first)
        self._limits = limits
        self._samples = len(cutter.lengths) - len(cutter.skipped)
        self._pools = cutter.pools if shuffle else 1
        self._epoch = 0
        self._skip = 0
        self._automatic = True
        self._started = False
        self._last: tuple[tuple[int, int], Plan] | None = None
        self._count = self._usual_count()
        self._total(ranks.place())

    @property
    def sampler(self) -> "EpochSampler":
        """Lightning and Accelerate call `set_epoch` on this."""
        return self

    @property
    def skipped(self) -> list[int]:
        """The indices that `oversized="skip"` leaves out."""
        indices: list[int] = self._cutter.skipped.tolist()
        return indices

    def set_epoch(self, epoch: int, skip_batches: int = 0) -> None:
        """Choose the epoch. The next pass leaves out this rank's first `skip_batches` batches."""
        epoch, skip = whole("epoch", epoch, least=0), whole("skip_batches", skip_batches, least=0)
        if skip and skip > len(self):
            raise ValueError(
                f"skip_batches={skip}, and an epoch has {len(self)} batches on this rank. "
                "Count only the batches consumed in that epoch."
            )
        self._epoch, self._skip, self._automatic, self._started = epoch, skip, False, False

    def stats(self) -> Stats:
        """The padding in the epoch that the next pass will give."""
        plan = self._plan(self._epoch, self._total(self._ranks.place()))
        cells = self._cutter.cells(plan)
        real, padded = self._cutter.lengths[plan.indices].sum().item(), cells.sum().item()
        waste = max(0.0, 1 - real / padded) if padded else 0.0
        largest, skipped = cells.max(initial=0).item(), len(self._cutter.skipped)
        return Stats(self._samples, plan.batches, waste, real, padded, largest, skipped)

    def __len__(self) -> int:
        place = self._ranks.place()
        return self._total(place) // (1 if place.rank is None else place.world_size)

    def __iter__(self) -> BatchIterator:
        rank, ranks = self._ranks.place()
        # The wrappers that would silently spoil the batches give no other sign of themselves.
        caller = sys._getframe(1).f_code
        if caller is BatchSampler.__iter__.__code__:
            raise ValueError(
                "This sampler yields batches: pass it as batch_sampler=, not sampler=."
            )
        dealt_again = caller.co_name in ("_iter_with_no_split", "_iter_with_split")
        if rank is not None and ranks > 1 and dealt_again:
            raise ValueError(
                "Accelerate is sharding a sampler that already shards itself, which would lose "
                "most of the data. Build the sampler with shard=False."
            )
        return BatchIterator(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last": None}

    def _begin(self, epoch: int | None = None) -> tuple[int, int]:
        """Start a pass, or go on with a saved `epoch`. Gives the epoch and the batches to skip."""
        several = self._ranks.place().world_size > 1
        if several and self._started and self._shuffle and epoch is None:
            warnings.warn(
                f"This pass repeats the batches of epoch {self._epoch}. With several ranks the "
                "epoch never advances by itself: call sampler.set_epoch(epoch) before each pass.",
                stacklevel=3,
            )
        start = (self._epoch if epoch is None else epoch, self._skip)
        if self._automatic:
            # One peek on one rank would put the ranks out of step.
            self._epoch = start[0] + (not several)
        if start[0] == self._epoch:
            self._skip, self._started = 0, True
        return start

    def _schedule(self, epoch: int) -> tuple[Plan, Indices]:
        """The epoch's batches, and the numbers of those that this rank takes, in order."""
        rank, ranks = place = self._ranks.place()
        plan = self._plan(epoch, self._total(place))
        if plan.batches % ranks:  # too few samples to deal out, and they are not ours to deal
            ranks = 1
        random = self._random(epoch, 0)
        if ranks == 1 and not self._largest_first:
            return plan, shuffled(random, plan.batches)
        longest = plan.reduce(np.maximum, self._cutter.lengths)
        order = np.lexsort((-longest, -self._cutter.work(plan)))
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

    def _random(self, epoch: int, draw: int) -> Random | None:
        return random_for(self._seed, epoch, draw) if self._shuffle else None

    def _cut(self, epoch: int, draw: int, pools: int) -> Plan:
        key = (epoch if self._shuffle else 0, draw)
        if self._last is None or self._last[0] != key:
            self._last = None  # free it first
            self._last = (key, self._cutter.cut(self._random(epoch, draw), pools))
        return self._last[1]

    def _usual_count(self) -> int:
        """A number of batches that nearly every shuffle stays within."""
        if self._pools == 1 or self._cutter.steady:
            return self._cut(0, 1, self._pools).batches
        trials = min(_TRIALS, max(1, _TRIAL_SAMPLES // self._samples))
        # Epoch 0 comes last, and stays cached.
        count = max(self._cut(epoch, 1, self._pools).batches for epoch in reversed(range(trials)))
        slack = math.isqrt(2 * self._pools) if trials < _TRIALS else 0
        return self._cutter.enough(min(count + slack, self._samples))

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
        return self._cutter.cut(None, 1).batches

    def _plan(self, epoch: int, total: int) -> Plan:
        """Exactly `total` batches. An unlucky shuffle is drawn again, then with fewer pools."""
        draw, pools = 1, self._pools
        while (plan := self._cut(epoch, draw, pools)).batches > total:
            draw += 1
            pools = max(1, pools // 2) if draw > _REDRAWS else pools
        return plan.split_to(total)

    @functools.cached_property
    def _digest(self) -> str:
        lengths = self._cutter.lengths
        data = lengths.astype(lengths.dtype.newbyteorder("<"), copy=False).data
        return f"{len(lengths)}:{hashlib.sha256(data).hexdigest()[:16]}"

    def _settings(self) -> dict[str, Any]:
        """All that decides the batches but the rank, so that one rank's state serves the others."""
        rank, world_size = self._ranks.place()
        return {
            "lengths": self._digest,
            **self._limits,
            "shuffle": self._shuffle,
            "seed": self._seed,
            "largest_first": self._largest_first,
            "world_size": world_size,
            "shard": rank is not None,
        }
