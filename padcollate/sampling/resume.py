"""Which epoch a sampler is in, one pass over it, and that pass's saved position.

The position lives on the iterator. On the sampler it would run ahead of training by whatever the
workers have prefetched.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from padcollate._compat import callers
from padcollate._util.checks import check_int
from padcollate.sampling.lengths import Indices
from padcollate.sampling.planners.plan import Plan
from padcollate.sampling.saved import check_format, check_settings, plain
from padcollate.sampling.schedule import Schedule, Stage

FORMAT_VERSION = 2

_KEYS = {"version", "epoch", "position", "settings"}
# What a setting means where a state does not have it.
_DEFAULTS = {"method": "fast"}


@dataclass
class Epochs:
    """Where the next pass over a schedule starts."""

    schedule: Schedule
    epoch: int = 0
    skip: int = 0
    # Until an epoch is chosen, each pass in a single process is a new one.
    automatic: bool = True
    started: bool = False

    def choose(self, epoch: int, skip_batches: int) -> None:
        epoch = check_int("epoch", epoch, least=0)
        skip = check_int("skip_batches", skip_batches, least=0)
        if skip and skip > self.schedule.steps():
            raise ValueError(
                f"skip_batches={skip}, and an epoch has {self.schedule.steps()} batches on this "
                "rank. Count only the batches consumed in that epoch."
            )
        self.epoch, self.skip, self.automatic, self.started = epoch, skip, False, False

    def begin(self, epoch: int | None = None) -> tuple[int, int]:
        """Start a pass, or go on with a saved `epoch`. Gives the epoch and the batches to skip."""
        several = self.schedule.ranks.place().world_size > 1
        if several and self.started and self.schedule.shuffle and epoch is None:
            warnings.warn(
                f"This pass repeats the batches of epoch {self.epoch}. With several ranks the "
                "epoch never advances by itself: call sampler.set_epoch(epoch) before each pass.",
                stacklevel=3,
            )
        start = (self.epoch if epoch is None else epoch, self.skip)
        if self.automatic:
            # An extra pass on one rank would put the ranks out of step.
            self.epoch = start[0] + (not several)
        if start[0] == self.epoch:
            self.skip, self.started = 0, True
        return start


class BatchIterator:
    """One pass over a sampler, whose position can be saved."""

    # The parts of this epoch that ran on other numbers of ranks. The position counts from there.
    _history: tuple[Stage, ...] = ()

    def __init__(self, epochs: Epochs) -> None:
        self._next_pass = epochs
        # Set at the first batch: a DataLoader with workers makes an iterator that it never uses.
        self._epoch: int | None = None
        self._position = 0
        self._batches: tuple[Plan, Indices] | None = None

    def __iter__(self) -> BatchIterator:
        return self

    def __next__(self) -> list[int]:
        if self._batches is None:
            if self._epoch is None:
                self._epoch, self._position = self._next_pass.begin()
            self._batches = self._next_pass.schedule.batches(self._epoch, self._history)
        plan, order = self._batches
        if self._position >= len(order):
            raise StopIteration
        self._position += 1
        return plan.batch(order[self._position - 1])

    def state_dict(self) -> dict[str, Any]:
        """The position, as JSON-safe values. It is the same on every rank."""
        waiting = self._epoch is None
        return {
            "version": FORMAT_VERSION,
            "epoch": self._next_pass.epoch if waiting else self._epoch,
            "position": self._next_pass.skip if waiting else self._position,
            "history": [list(stage) for stage in self._history],
            "settings": self._next_pass.schedule.settings(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved position, on the same number of ranks or on another."""
        check_format(state, "sampler", FORMAT_VERSION, _KEYS)
        schedule, saved = self._next_pass.schedule, plain(state["settings"])
        settings = schedule.settings()
        epoch = check_int("The state's epoch", state["epoch"], least=0)
        position = check_int("The state's position", state["position"], least=0)
        history = _stages(plain(state.get("history", [])))
        ranks = saved.get("world_size")
        if type(ranks) is int and ranks != settings["world_size"]:
            _check_movable(saved, settings)
            saved["world_size"] = settings["world_size"]
            history += _stages([[ranks, position]] if position else [])
            position = 0
        check_settings(
            _DEFAULTS | saved,
            _DEFAULTS | settings,
            "The saved position belongs to other batches",
            "Build the sampler as before, or skip the state and start an epoch with set_epoch.",
        )
        batches = schedule.batches(epoch, history) if history else None
        if position > (len(batches[1]) if batches else schedule.steps()):
            raise ValueError(f"The state's position, {position}, is past the end of an epoch.")
        self._next_pass.begin(epoch)
        self._epoch, self._position, self._batches = epoch, position, batches
        self._history = history


def _stages(saved: Any) -> tuple[Stage, ...]:
    if not isinstance(saved, list) or not all(isinstance(s, list) and len(s) == 2 for s in saved):
        raise ValueError(f"The state's history must list [ranks, steps] pairs, not {saved!r:.60}.")
    return tuple(
        Stage(check_int("The state's world_size", ranks), check_int("The state's position", steps))
        for ranks, steps in saved
    )


def _check_movable(saved: dict[str, Any], current: dict[str, Any]) -> None:
    if saved.get("shard") is False or not current["shard"]:
        raise ValueError(
            f"The state's world_size was {saved['world_size']} and is now {current['world_size']}. "
            "Only a sampler that shards itself (shard=True) in both runs can resume on another "
            "number of ranks. Use the old number, or start an epoch with set_epoch."
        )
    if steps := callers.steps_since_snapshot():
        raise ValueError(
            f"This checkpoint was saved {steps} steps after its loader's last snapshot, and those "
            "cannot be replayed on another number of ranks. Use the old number, or start an epoch "
            "with set_epoch. To avoid this, leave snapshot_every_n_steps at 1."
        )
