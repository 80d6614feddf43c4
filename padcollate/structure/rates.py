"""Remember the rate of each waveform that was read, for samples that no longer state it."""

import weakref
from contextvars import ContextVar
from numbers import Real
from typing import Any

import numpy as np
import torch

from padcollate.structure.kinds import RATE_KEYS
from padcollate.structure.walk import leaves

LOST_RATE = 'If you have resampled it yourself, return its new rate as "sample_rate".'

# By a live waveform's id: its rate and the length that it was read with, and the weak reference
# that removes the entry. torch's WeakIdKeyDictionary would add a tenth to a short clip's time.
_read_at: dict[int, tuple[tuple[int, int], Any]] = {}
# The same for the clip that a corpus's `transform` or `map` is working on.
clip_being_read: ContextVar[tuple[int, int] | None] = ContextVar("clip_being_read", default=None)
# Resamplers round a length in either direction.
_SLACK = 2
_ARRAYS = (torch.Tensor, np.ndarray)


def note_rate(waveform: Any, rate: int, length: int) -> None:
    key, forget = id(waveform), _read_at.pop
    _read_at[key] = (rate, length), weakref.ref(waveform, lambda _: forget(key, None))


def note_rates(sample: Any, rate: int, length: int) -> None:
    """Note it for the arrays in what a user's function has made, unless that states another."""
    arrays = []
    for path, value in leaves(sample):
        if path and path[-1] in RATE_KEYS and isinstance(value, Real) and value != rate:
            return
        if isinstance(value, _ARRAYS):
            arrays.append(value)
    for array in arrays:
        if array.ndim and _note_on(array) in (None, clip_being_read.get()):
            note_rate(array, rate, length)


def pass_rate_on(waveform: Any, copy: torch.Tensor, stated: Any) -> None:
    """Give a copy the waveform's rate, or else the one that its sample states."""
    if isinstance(waveform, _ARRAYS) and (known := _note_on(waveform)):
        note_rate(copy, *known)
    elif isinstance(stated, int):
        note_rate(copy, stated, copy.shape[-1])


def carry_rate(waveforms: torch.Tensor, moved: torch.Tensor) -> None:
    """Give a moved or cast tensor the rate of the original."""
    if not torch.compiler.is_compiling() and (entry := _read_at.get(id(waveforms))):
        note_rate(moved, *entry[0])


def rates_as_read(samples: list[Any]) -> set[int]:
    """The rates of the arrays that have the length they were read with, and so no other rate."""
    arrays = [value for _, value in leaves(samples[0]) if isinstance(value, _ARRAYS) and value.ndim]
    notes = [(array, _note_on(array)) for array in arrays]
    return {note[0] for array, note in notes if note and note[1] == array.shape[-1]}


def note_batch_rate(batch: Any, rate: int) -> None:
    """Note it for every tensor that may hold a batch of waveforms."""
    for _, value in leaves(batch):
        if isinstance(value, torch.Tensor) and value.ndim:
            note_rate(value, rate, value.shape[-1])


def rate_of(waveform: Any, wanted: int) -> int | None:
    """The rate at which it was read, if that is known. `wanted` if it was resampled to that."""
    if not isinstance(waveform, _ARRAYS) or not waveform.ndim:
        return None
    if (known := _note_on(waveform)) is None:
        return None
    rate, length = known
    if rate != wanted and abs(waveform.shape[-1] - length * wanted / rate) <= _SLACK:
        return wanted
    return rate


def _note_on(waveform: Any) -> tuple[int, int] | None:
    if entry := _read_at.get(id(waveform)) or _read_at.get(id(getattr(waveform, "_base", None))):
        return entry[0]
    # What a function makes of a clip has that clip's rate while it has its length.
    if (clip := clip_being_read.get()) and clip[1] == waveform.shape[-1]:
        return clip
    return None
