"""Which epoch a sampler is in, one pass over it, and that pass's saved position.

The position lives on the iterator. On the sampler it would run ahead of training by whatever the
workers have prefetched.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from padcollate._options import check_int
from padcollate.sampling.lengths import Indices
from padcollate.sampling.plan import Plan
from padcollate.sampling.schedule import Schedule

FORMAT_VERSION = 1

_KEYS = {"version", "epoch", "position", "settings"}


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
            self._batches = self._next_pass.schedule.batches(self._epoch)
        plan, order = self._batches
        if self._position >= len(order):
            raise StopIteration
        self._position += 1
        return plan.batch(order[self._position - 1])

    def state_dict(self) -> dict[str, Any]:
        waiting = self._epoch is None
        return {
            "version": FORMAT_VERSION,
            "epoch": self._next_pass.epoch if waiting else self._epoch,
            "position": self._next_pass.skip if waiting else self._position,
            "settings": self._next_pass.schedule.settings(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        _check_format(state)
        _check_settings(state["settings"], self._next_pass.schedule.settings())
        epoch = check_int("The state's epoch", state["epoch"], least=0)
        position = check_int("The state's position", state["position"], least=0)
        if position > self._next_pass.schedule.steps():
            raise ValueError(f"The state's position, {position}, is past the end of an epoch.")
        self._next_pass.begin(epoch)
        self._epoch, self._position, self._batches = epoch, position, None

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_sampler" in state:  # pickled by 0.1.0
            fresh = vars(iter(state["_sampler"]))
            state = {**fresh, "_epoch": state["_epoch"], "_position": state["_position"]}
        vars(self).update(state)


def _check_format(state: Any) -> None:
    version = state.get("version") if isinstance(state, Mapping) else None
    if isinstance(version, int | float | str) and version != FORMAT_VERSION:
        raise ValueError(
            f"The sampler state has version {version!r:.40}, and this padcollate reads "
            f"version {FORMAT_VERSION}. If a newer padcollate wrote it, upgrade."
        )
    if not isinstance(version, int | float) or not state.keys() >= _KEYS:
        raise ValueError(f"This is not a sampler's state, which has the keys {sorted(_KEYS)}.")
    if not isinstance(state["settings"], Mapping):
        raise ValueError(
            f"The state's settings must be a dict, not a {type(state['settings']).__name__}. "
            "Pass the state as state_dict() gave it."
        )


def _check_settings(saved: Mapping[str, Any], current: dict[str, Any]) -> None:
    def plain(value: Any) -> Any:
        # A trainer that gathers or moves a checkpoint may turn its numbers into tensors.
        return value.tolist() if hasattr(value, "tolist") else value

    changes = [
        f"{key!s:.40} was {saved.get(key)!r:.80} and is now {current.get(key)!r:.80}"
        for key in {**current, **saved}
        if plain(saved.get(key)) != current.get(key)
    ]
    if changes:
        raise ValueError(
            f"The saved position belongs to other batches: {'; '.join(changes[: len(current)])}. "
            "Build the sampler as before, or skip the state and start an epoch with set_epoch."
        )
