"""One worker's pass over a stream, and its saved position."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from torch.utils.data import get_worker_info

from padcollate._compat import callers
from padcollate._util.checks import check_choice, check_int
from padcollate.errors import CollateError
from padcollate.sampling.saved import check_format, check_settings, plain
from padcollate.streams.pass_reader import START_ANEW, PassReader, Recipe, checked_buffer
from padcollate.streams.worker_state import WORKER_SLOTS
from padcollate.structure.kinds import StreamBatch

FORMAT_VERSION = 2
# The last cells of a stream's epochs: the epoch that was chosen, and the pass that it is for.
CHOSEN, CHOSEN_FOR = -2, -1

_COUNTS = ("rank", "epoch", "pass", "batches")
_KEYS = {"version", *_COUNTS, "source_epoch", "ended", "buffer", "settings"}
# What a setting means where a state does not have it.
_DEFAULTS = {"interleave": 1}


class StreamIterator:
    """One worker's pass over a stream, whose position can be saved."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        info = get_worker_info()
        self._worker, self._workers = (info.id, info.num_workers) if info else (0, 1)
        self._token = recipe.source.passes.new_token()
        self._settings: dict[str, Any] | None = None
        # Set at the first batch: a loader may make an iterator that it never uses.
        self._state: dict[str, Any] | None = None
        self._batches: Iterator[list[Any]] | None = None

    def __iter__(self) -> StreamIterator:
        return self

    def __next__(self) -> list[Any]:
        if self._batches is None:
            if callers.read_by_batching_loader():
                raise CollateError(StreamBatch.BATCHED_AGAIN)
            if self._state is None:
                self._begin(self._next_pass(), self._token)
            assert self._state is not None
            reader = PassReader(self._recipe, self._state, self._worker, self._workers, self._token)
            self._batches = reader.batches()
        return next(self._batches)

    def close(self) -> None:
        """End the pass, and let go of the source's open file."""
        self._batches = iter(())

    def state_dict(self) -> dict[str, Any]:
        """The position, as JSON-safe values. It holds no samples."""
        # Nothing inside a state is changed once it is there, so a shallow copy will do.
        return {**(self._state or self._next_pass()), "settings": self._own_settings()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a position that the same worker of the same stream saved."""
        check_format(state, "stream", FORMAT_VERSION, _KEYS)
        saved = plain(state)
        check_settings(
            _DEFAULTS | saved.pop("settings"),
            _DEFAULTS | self._own_settings(),
            "The saved position belongs to another stream",
            f"Build the stream and its loader as before, or {START_ANEW}",
        )
        for key in _COUNTS if saved["source_epoch"] is None else (*_COUNTS, "source_epoch"):
            check_int(f"The state's {key}", saved[key], least=0)
        check_choice("The state's ended", saved["ended"], (False, True))
        saved["buffer"] = checked_buffer(saved["buffer"], saved["version"])
        saved["version"] = FORMAT_VERSION
        epochs = self._recipe.epochs
        # Counting goes on from the state's epoch, unless a later one has been chosen.
        epochs[CHOSEN_FOR] = saved["pass"] + min(int(epochs[CHOSEN]) - saved["epoch"], 1)
        # With no token, the next pass counts as a new one even if its workers have the same seeds.
        self._begin(saved, 0)
        self._batches = None

    def _own_settings(self) -> dict[str, Any]:
        if self._settings is None:
            recipe = self._recipe
            own = {"buffer_size": recipe.buffer_size, "seed": recipe.seed}
            own |= {"worker": self._worker, "workers": self._workers}
            self._settings = recipe.limits | recipe.source.settings() | own
        return copy.copy(self._settings)

    def _next_pass(self) -> dict[str, Any]:
        source, epochs = self._recipe.source, self._recipe.epochs
        chosen, number = int(epochs[CHOSEN]), source.passes.number(self._token)
        rank, ranks = source.place()
        if chosen < 0:
            epoch, source_epoch = int(epochs[self._worker % WORKER_SLOTS]), number
        else:
            epoch = source_epoch = chosen + max(0, number - int(epochs[CHOSEN_FOR]))
        return {
            "version": FORMAT_VERSION,
            "rank": rank or 0,
            "epoch": epoch,
            "pass": number,
            # An extra pass on one rank would give the ranks different orders to share out.
            "source_epoch": source_epoch if ranks == 1 else chosen if chosen >= 0 else None,
            "batches": 0,
            "ended": False,
            "buffer": None,
        }

    def _begin(self, state: dict[str, Any], token: int) -> None:
        self._state = state
        self._recipe.epochs[self._worker % WORKER_SLOTS] = state["epoch"] + 1
        self._recipe.source.passes.begin(token, state["pass"])


class ReplayedIterator:
    """A pass that has no `state_dict` until it starts, so that torchdata skips to its position."""

    def __init__(self, batches: StreamIterator) -> None:
        self._batches = batches

    def __iter__(self) -> ReplayedIterator:
        return self

    def __next__(self) -> list[Any]:
        self.state_dict = self._batches.state_dict
        self.load_state_dict = self._batches.load_state_dict
        return next(self._batches)
