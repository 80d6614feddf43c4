"""Keep a source's own `state_dict()` at intervals, so that a resume need not start from the top.

A source's state is only a shortcut. Whenever it cannot be saved or loaded, or leads to other
samples, the source is read from its start.
"""

import contextlib
import copy
import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from padcollate._compat.datasets_private import has_shuffle_buffer
from padcollate.structure.kinds import Kind, Sample, is_sparse, kind_of
from padcollate.structure.walk import leaves

# Which of the worker's parts a sample is in, and how many of its samples come before it there.
Position = tuple[int, int]

_WIDEST_SPACING = 32
_MOST_CHARACTERS = 100_000
_SAMPLES_COMPARED = 16
_VALUES_COMPARED = 256


class Bookmark(NamedTuple):
    """The source's state after `offset` of the worker's samples."""

    offset: int
    # As JSON text, which trainers leave alone, and whose large numbers no reader rounds.
    state: str


class Bookmarks:
    """One worker's bookmarks, at every multiple of `spacing` that may still be needed."""

    def __init__(self, buffer_size: int) -> None:
        self.spacing = max(1, min(_WIDEST_SPACING, buffer_size // 2))
        self._states: dict[Position, str] = {}
        # A resume that tries bookmarks reads only copies, so that it can start again if they fail.
        self.are_being_tried = False
        self._copy_and_source: tuple[Any, Any] | None = None

    def add(self, position: Position, source: Any) -> bool:
        """Save the source's state. Return False if it is not small, plain data."""
        try:
            state = json.dumps(source.state_dict(), default=lambda array: array.tolist())
        except Exception:  # some sources' state_dict takes arguments, and some only raise
            return False
        if len(state) > _MOST_CHARACTERS:
            return False
        self._states[position] = state
        return True

    def before(self, position: Position) -> Bookmark | None:
        """The bookmark from which the sample at this position is soonest reached."""
        key = self._key(position)
        return Bookmark(key[1], self._states[key]) if key in self._states else None

    def saved_for(self, positions: Iterable[Position]) -> list[list[Any]]:
        """Those that lead to these positions, as JSON."""
        keys = self._states.keys() & map(self._key, positions)
        return [[*key, self._states[key]] for key in sorted(keys)]

    def keep_for(self, positions: Iterable[Position]) -> None:
        """Forget all but those that lead to these positions."""
        self._states = {(part, at): state for part, at, state in self.saved_for(positions)}

    def restore(self, saved: list[list[Any]]) -> None:
        self._states = {(part, offset): state for part, offset, state in saved}
        self.are_being_tried = bool(saved)

    def copy_at(self, source: Any, bookmark: Bookmark | None, *, hands_back: bool) -> Any:
        """A copy, since a `datasets` table would start every later pass from a loaded state too."""
        copied = copy.deepcopy(source)
        if bookmark is not None:
            copied.load_state_dict(json.loads(bookmark.state))
        self._copy_and_source = (copied, source) if hands_back else None
        return copied

    def hand_back(self) -> None:
        """At the end of a pass, let the source go on from its copy, as it may count its epochs."""
        if self._copy_and_source is None:
            return
        copied, source = self._copy_and_source
        with contextlib.suppress(Exception):
            trial = copy.deepcopy(source)
            trial.load_state_dict(copied.state_dict())
            # From a state at their end, some sources give nothing. They start well as they are.
            if list(islice(trial, 1)):
                source.load_state_dict(copied.state_dict())

    def _key(self, position: Position) -> Position:
        part, offset = position
        return part, offset - offset % self.spacing


def can_restore_itself(source: Any) -> bool:
    is_stateful = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
    return is_stateful and not has_shuffle_buffer(source)


def content_digest(samples: Sequence[Sample]) -> str:
    """A digest of a few of the samples. Lengths alone would not tell equal chunks apart."""
    chosen = samples[:: max(1, len(samples) // _SAMPLES_COMPARED)]
    texts = [_as_text(value) for sample in chosen for _, value in leaves(sample)]
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:16]


def _as_text(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray) and not is_sparse(value):
        flat = value.reshape(-1)
        return repr(flat[:: max(1, len(flat) // _VALUES_COMPARED)].tolist())
    if kind_of(value) is Kind.OTHER:  # its address will differ in the next run
        return re.sub(r"0x[0-9a-fA-F]+", "", repr(value))
    return repr(value)
