"""Passes over a schedule, and the JSON state that records which of an epoch's samples are done.

The state lives on the iterator. On the sampler it would run ahead of training by whatever the
workers have prefetched.
"""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padcollate._util.checks import check_int
from padcollate.frameworks import torchdata
from padcollate.sampling import old_states
from padcollate.sampling.saved import DAMAGED, check_format, check_settings, plain
from padcollate.sampling.schedule import Schedule, Steps

FORMAT_VERSION = 3

# The keys that every version has, and those that today's adds.
_KEYS = {"version", "epoch", "position", "settings"}
_NEW_KEYS = {"left", "samples_left", "plan", "planned", "earlier_steps", "base_seed"}
_NO_REPLAY = (
    "This checkpoint was saved some steps after its loader's last snapshot, and those cannot be "
    "replayed now that the batches differ. Use the same ranks, limits and release as then, or "
    "start an epoch with set_epoch. To avoid this, leave snapshot_every_n_steps at 1."
)


class LoopPass:
    """What a loader's loop, and anything that reads ahead of it, knows of any pass."""

    position: Any
    # Whether a loop holds it, and whether that loop has been told of its end.
    is_held = False
    has_ended = False

    def bookmark(self) -> Callable[[], None]:
        """A function that puts the pass back where it is now, for a reader that runs ahead."""
        position, has_ended = self.position, self.has_ended

        def rewind() -> None:
            self.position = position
            self.has_ended = has_ended

        return rewind


@dataclass
class Pass(LoopPass):
    """An epoch's steps, or those planned for the rest of one, and how many have been taken."""

    epoch: int
    steps: Steps
    position: int
    # The samples that the steps were planned from, as the state holds them, if not a whole epoch.
    planned: list[str] | None = None
    # The steps that were taken in this epoch before these were planned.
    earlier_steps: int = 0

    def __post_init__(self) -> None:
        # Where the first batch that reaches the training loop is.
        self.start = self.position
        # For Accelerate: the samples of the last step that are not copies.
        self.remainder = -1
        self._left: NDArray[Any] | None = None
        self._counted = 0

    @property
    def is_over(self) -> bool:
        return self.position >= len(self.steps.numbers)

    @property
    def is_begun(self) -> bool:
        return self.position > 0 or self.planned is not None

    def left(self, samples: int, position: int) -> NDArray[Any]:
        """The copies of each sample that come after a position. A loader may ask at every step."""
        if self._left is None or position < self._counted:
            copies = self.steps.copies(samples, position)
            self._left = copies.astype(np.min_scalar_type(copies.max(initial=0)))
        else:
            np.subtract.at(self._left, self.steps.samples(self._counted, position), 1)
        self._counted = position
        return self._left


def unbegun(schedule: Schedule, epoch: int) -> dict[str, Any]:
    """The state at an epoch's start, which needs no plan."""
    return {
        "version": FORMAT_VERSION,
        "epoch": epoch,
        "left": None,
        "samples_left": None,
        "plan": None,
        "planned": None,
        "position": 0,
        "earlier_steps": 0,
        "base_seed": None,
        "settings": plain(schedule.identity),
    }


def saved(schedule: Schedule, running: Pass, position: int) -> dict[str, Any]:
    state = unbegun(schedule, running.epoch)
    if not position and running.planned is None:
        return state
    left = running.left(len(schedule.layout.lengths), position)
    return state | {
        "left": _encoded(left),
        "samples_left": running.steps.count_after(position),
        "plan": running.steps.digest,
        "planned": plain(running.planned),
        "position": position,
        "earlier_steps": running.earlier_steps,
    }


def checked(state: Mapping[str, Any], schedule: Schedule, owner: str) -> dict[str, Any]:
    """The state as JSON would give it, if it is whole and belongs to this schedule."""
    check_format(state, owner, FORMAT_VERSION, _KEYS)
    result: dict[str, Any] = plain(state)
    if result["version"] == FORMAT_VERSION:
        check_format(state, owner, FORMAT_VERSION, _KEYS | _NEW_KEYS)
        check_int("The state's earlier_steps", result["earlier_steps"], least=0)
    check_settings(
        {key: result["settings"].get(key) for key in schedule.identity},
        schedule.identity,
        "The saved state belongs to other data or another shuffle",
        f"Build the {owner} as before, or skip the state and start an epoch with set_epoch.",
    )
    check_int("The state's epoch", result["epoch"], least=0)
    check_int("The state's position", result["position"], least=0)
    return result


def resumed(schedule: Schedule, state: dict[str, Any], later: int = 0) -> Pass:
    """The pass that follows a checked state: the same batches if possible, or a new plan.

    `later` more steps were taken after the state, which torchdata may count by itself.
    """
    epoch, position = state["epoch"], state["position"]
    samples = len(schedule.layout.lengths)
    if state["version"] < FORMAT_VERSION:
        old = Pass(epoch, old_states.steps_of(state, schedule), position + later)
        if old_states.has_same_limits(state, schedule):
            return old
        return _replanned(schedule, epoch, old.steps.copies(samples, old.position), old.position)

    left = None if state["left"] is None else _decoded(state["left"], samples)
    if left is not None and left.sum() != state["samples_left"]:
        raise ValueError(DAMAGED)

    if state["planned"] is None:
        steps = schedule.steps(epoch)
    else:
        steps = schedule.rest(epoch, _decoded(state["planned"], samples))
    is_same = steps.digest == state["plan"]
    if later and not is_same:
        raise ValueError(_NO_REPLAY)
    if left is not None and not is_same:
        return _replanned(schedule, epoch, left, state["earlier_steps"] + position)
    if position > len(steps.numbers):
        raise ValueError(f"The state's position, {position}, is past its epoch's end.")
    is_begun = position > 0 or state["planned"] is not None
    if is_begun and (left is None or steps.count_after(position) != state["samples_left"]):
        raise ValueError(DAMAGED)
    return Pass(epoch, steps, position + later, state["planned"], state["earlier_steps"])


def _replanned(schedule: Schedule, epoch: int, left: NDArray[np.int64], taken: int) -> Pass:
    return Pass(epoch, schedule.rest(epoch, left), 0, _encoded(left), taken)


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
        raise ValueError(DAMAGED) from None
    return counts


@dataclass
class Epochs:
    """Where the next pass over a schedule starts."""

    schedule: Schedule
    epoch: int = 0
    skip: int = 0
    # Whether `set_epoch` has been called since the latest pass began, and whether it ever has.
    is_chosen: bool = False
    was_ever_chosen: bool = False
    # The latest pass that has used up its epoch, and the one that gave the latest batch.
    latest: Pass | None = None
    reading: Pass | None = None
    # False if its loader is known to give each batch as soon as a worker has it.
    arrives_in_order: bool = True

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
        was_left = self.latest is not None and not self.latest.is_over
        has_peers = self.schedule.ranks.place().world_size > 1
        if was_left and has_peers and self.schedule.options.shuffle and not self.is_chosen:
            raise ValueError(
                "The last pass over this sampler did not reach its end, and the other ranks may "
                "not have made that pass. Call sampler.set_epoch(epoch) before each pass, so that "
                "all ranks shuffle alike."
            )
        self.latest = self.reading = None  # free it first
        return self.follow(self.upcoming())

    def follow(self, running: Pass) -> Pass:
        """Count on from this pass, unless another epoch has been chosen to come after it."""
        if not self.is_chosen or self.epoch == running.epoch:
            self.epoch, self.skip, self.is_chosen = running.epoch + 1, 0, False
        self.latest = self.reading = running
        return running

    def check_in_order(self, need: str) -> None:
        if not self.arrives_in_order:
            raise ValueError(f"{need} needs the batches in order. Remove in_order=False.")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "latest": None, "reading": None}


class BatchIterator:
    """One pass over a sampler, whose state can be saved."""

    def __init__(self, epochs: Epochs) -> None:
        self.epochs = epochs
        # Set at the first batch: a DataLoader with workers makes an iterator that it never uses.
        self._pass: Pass | None = None

    def __iter__(self) -> BatchIterator:
        return self

    def __next__(self) -> list[int]:
        running = self._pass or self._follow(self.epochs.begin())
        if running.position >= len(self._own):
            raise StopIteration
        running.position += 1
        return running.steps.plan.batch(self._own.item(running.position - 1))

    def state_dict(self) -> dict[str, Any]:
        """Which samples are still to come, as JSON-safe values. It is the same on every rank."""
        running = self._pass or self.epochs.upcoming()
        # With the plan's digest even at the start, for the steps that torchdata counts after it.
        digest = {"plan": running.steps.digest}
        return saved(self.epochs.schedule, running, running.position) | digest

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue with the same batches if that can be done, and otherwise plan the rest again."""
        schedule = self.epochs.schedule
        state = checked(state, schedule, "sampler")
        replayed = torchdata.steps_since_snapshot()
        running = resumed(schedule, state, replayed)
        # torchdata skips those batches itself, so they must come again.
        if replayed > running.position:
            raise ValueError(_NO_REPLAY)
        running.position -= replayed
        self._follow(self.epochs.follow(running))

    def _follow(self, running: Pass) -> Pass:
        self._pass = running
        self._own = self.epochs.schedule.own(running.steps)
        return running
