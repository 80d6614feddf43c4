"""Which epoch a sampler is in, one pass over it, and that pass's saved state.

The state lives on the iterator. On the sampler it would run ahead of training by whatever the
workers have prefetched.
"""

from __future__ import annotations

import base64
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padcollate._compat import callers
from padcollate._util.checks import check_int
from padcollate.sampling import old_states
from padcollate.sampling.saved import check_format, check_settings, plain
from padcollate.sampling.schedule import Schedule, Steps

FORMAT_VERSION = 3

# The keys that every version has.
_KEYS = {"version", "epoch", "position", "settings"}


@dataclass
class Pass:
    """An epoch's steps, or those planned for the rest of one, and how many have been taken."""

    epoch: int
    steps: Steps
    position: int
    # The samples that the steps were planned from, as the state holds them, if not a whole epoch.
    planned: list[str] | None = None

    def __post_init__(self) -> None:
        # Where the first batch that reaches the training loop is.
        self.start = self.position
        # How many more times its loader asks for a batch after the last, if it is read to the end.
        self.late_requests = 0
        self._left: NDArray[Any] | None = None
        self._counted = 0

    @property
    def is_over(self) -> bool:
        return self.position >= len(self.steps.numbers)

    def left(self, samples: int) -> NDArray[Any]:
        """The copies of each sample that are still to come. A loader may ask at every step."""
        if self._left is None:
            counts = np.bincount(self.steps.samples(self.position), minlength=samples)
            self._left = counts.astype(np.min_scalar_type(counts.max(initial=0)))
        else:
            np.subtract.at(self._left, self.steps.samples(self._counted, self.position), 1)
        self._counted = self.position
        return self._left


@dataclass
class Epochs:
    """Where the next pass over a schedule starts."""

    schedule: Schedule
    epoch: int = 0
    skip: int = 0
    # Whether `set_epoch` has been called since the latest pass began, and whether it ever has.
    is_chosen: bool = False
    was_ever_chosen: bool = False
    latest: Pass | None = None
    # The batches that a loader asks for ahead of its loop. It asks for another as it gives each.
    read_ahead: int = 0

    def choose(self, epoch: int, skip_batches: int) -> None:
        epoch = check_int("epoch", epoch, least=0)
        skip = check_int("skip_batches", skip_batches, least=0)
        if skip and skip > self.schedule.length():
            raise ValueError(
                f"skip_batches={skip}, and an epoch has {self.schedule.length()} batches on this "
                "rank. Count only the batches consumed in that epoch."
            )
        self.epoch, self.skip = epoch, skip
        self.is_chosen = self.was_ever_chosen = True

    def upcoming(self) -> Pass:
        return Pass(self.epoch, self.schedule.steps(self.epoch), self.skip)

    def begin(self) -> Pass:
        was_left = self.latest is not None and (
            not self.latest.is_over or self.latest.late_requests > 0
        )
        has_peers = self.schedule.ranks.place().world_size > 1
        if was_left and has_peers and self.schedule.shuffling.shuffle and not self.is_chosen:
            raise ValueError(
                "The last pass over this sampler did not reach its end, and the other ranks may "
                "not have made that pass. Call sampler.set_epoch(epoch) before each pass, so that "
                "all ranks shuffle alike."
            )
        self.latest = None  # free it first
        return self.follow(self.upcoming())

    def follow(self, running: Pass) -> Pass:
        """Count on from this pass, unless another epoch has been chosen to come after it."""
        if not self.is_chosen or self.epoch == running.epoch:
            self.epoch, self.skip, self.is_chosen = running.epoch + 1, 0, False
        self.latest, running.late_requests = running, self.read_ahead
        return running


class BatchIterator:
    """One pass over a sampler, whose state can be saved."""

    def __init__(self, epochs: Epochs) -> None:
        self._epochs = epochs
        self._seat = epochs.schedule.ranks.place().rank or 0
        self._samples = len(epochs.schedule.layout.lengths)
        # Set at the first batch: a DataLoader with workers makes an iterator that it never uses.
        self._pass: Pass | None = None

    def __iter__(self) -> BatchIterator:
        return self

    def __next__(self) -> list[int]:
        running = self._pass = self._pass or self._epochs.begin()
        if running.is_over:
            running.late_requests -= 1
            raise StopIteration
        running.position += 1
        return running.steps.plan.batch(
            running.steps.numbers.item(running.position - 1, self._seat)
        )

    def state_dict(self) -> dict[str, Any]:
        """Which samples are still to come, as JSON-safe values. It is the same on every rank."""
        running = self._pass or self._epochs.upcoming()
        is_whole = not running.position and running.planned is None
        return {
            "version": FORMAT_VERSION,
            "epoch": running.epoch,
            "left": None if is_whole else _encoded(running.left(self._samples)),
            "plan": running.steps.digest,
            "planned": running.planned,
            "position": running.position,
            "settings": dict(self._epochs.schedule.identity),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue with the same batches if that can be done, and otherwise plan the rest again."""
        check_format(state, "sampler", FORMAT_VERSION, _KEYS)
        state, schedule = plain(state), self._epochs.schedule
        check_settings(
            {key: state["settings"].get(key) for key in schedule.identity},
            schedule.identity,
            "The saved state belongs to other data or another shuffle",
            "Build the sampler as before, or skip the state and start an epoch with set_epoch.",
        )
        epoch = check_int("The state's epoch", state["epoch"], least=0)
        position = check_int("The state's position", state["position"], least=0)
        load = self._migrated if state["version"] < FORMAT_VERSION else self._loaded
        running, is_same = load(state, epoch, position)

        # torchdata skips these batches itself, taking them for those that came after its snapshot.
        replayed = callers.steps_since_snapshot()
        if replayed and not is_same:
            raise ValueError(
                f"This checkpoint was saved {replayed} steps after its loader's last snapshot, and "
                "those cannot be replayed now that the batches differ. Use the same ranks, limits "
                "and release as then, or start an epoch with set_epoch. To avoid this, leave "
                "snapshot_every_n_steps at 1."
            )
        running.start += replayed
        self._pass = self._epochs.follow(running)

    def _loaded(self, state: dict[str, Any], epoch: int, position: int) -> tuple[Pass, bool]:
        check_format(state, "sampler", FORMAT_VERSION, _KEYS | {"left", "plan", "planned"})
        schedule, planned = self._epochs.schedule, state["planned"]
        if planned is None:
            steps = schedule.steps(epoch)
        else:
            steps = schedule.rest(epoch, _decoded(planned, self._samples))
        if (is_same := steps.digest == state["plan"]) or state["left"] is None:
            if position > len(steps.numbers):
                raise ValueError(f"The state's position, {position}, is past its epoch's end.")
            return Pass(epoch, steps, position, planned), is_same
        return self._replanned(epoch, _decoded(state["left"], self._samples)), False

    def _migrated(self, state: dict[str, Any], epoch: int, position: int) -> tuple[Pass, bool]:
        schedule = self._epochs.schedule
        steps = old_states.steps_of(state, schedule)
        if old_states.has_same_limits(state, schedule):
            return Pass(epoch, steps, position), True
        left = Pass(epoch, steps, position).left(self._samples)
        return self._replanned(epoch, left.astype(np.int64)), False

    def _replanned(self, epoch: int, left: NDArray[np.int64]) -> Pass:
        return Pass(epoch, self._epochs.schedule.rest(epoch, left), 0, _encoded(left))


def _encoded(counts: NDArray[Any]) -> list[str]:
    """A text for each binary digit of the counts, from the lowest, with a bit for each sample."""
    digits = range(int(counts.max(initial=0)).bit_length())
    planes = [counts] if len(digits) == 1 else (counts >> digit & 1 for digit in digits)
    return [base64.b64encode(np.packbits(plane).data).decode() for plane in planes]


def _decoded(texts: Any, samples: int) -> NDArray[np.int64]:
    counts = np.zeros(samples, np.int64)
    try:
        for digit, text in zip(range(32), texts):
            data = np.frombuffer(base64.b64decode(text, validate=True), np.uint8)
            counts += (
                np.unpackbits(data.reshape(-(-samples // 8)))[:samples].astype(np.int64) << digit
            )
    except (TypeError, ValueError):
        raise ValueError(
            "The state's record of its samples is damaged. Pass the state as state_dict() gave it."
        ) from None
    return counts
