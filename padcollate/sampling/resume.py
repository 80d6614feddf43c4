"""Which epoch a sampler is in, and the iterator that makes one pass over it.

The state lives on the iterator. On the sampler it would run ahead of training by whatever the
workers have prefetched.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from padcollate._util.checks import check_int
from padcollate.frameworks import torchdata
from padcollate.sampling import states
from padcollate.sampling.schedule import Schedule
from padcollate.sampling.states import Pass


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
        if was_left and has_peers and self.schedule.shuffling.shuffle and not self.is_chosen:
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
        self._epochs = epochs
        # Set at the first batch: a DataLoader with workers makes an iterator that it never uses.
        self._pass: Pass | None = None

    def __iter__(self) -> BatchIterator:
        return self

    def __next__(self) -> list[int]:
        running = self._pass or self._follow(self._epochs.begin())
        if running.position >= len(self._own):
            raise StopIteration
        running.position += 1
        return running.steps.plan.batch(self._own.item(running.position - 1))

    def state_dict(self) -> dict[str, Any]:
        """Which samples are still to come, as JSON-safe values. It is the same on every rank."""
        running = self._pass or self._epochs.upcoming()
        # With the plan's digest even at the start, for the steps that torchdata counts after it.
        digest = {"plan": running.steps.digest}
        return states.saved(self._epochs.schedule, running, running.position) | digest

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue with the same batches if that can be done, and otherwise plan the rest again."""
        schedule = self._epochs.schedule
        state = states.checked(state, schedule, "sampler")
        replayed = torchdata.steps_since_snapshot()
        running = states.resumed(schedule, state, replayed)
        # torchdata skips those batches itself, so they must come again.
        if replayed > running.position:
            raise ValueError(states.replay_refusal(replayed))
        running.position -= replayed
        self._follow(self._epochs.follow(running))

    def _follow(self, running: Pass) -> Pass:
        self._pass = running
        self._own = self._epochs.schedule.own(running.steps)
        return running
