"""Remember the rate of each waveform that was read, for samples that no longer state it."""

from numbers import Real
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from padcollate.structure.kinds import RATE_KEYS
from padcollate.structure.walk import leaves

LOST_RATE = 'If you have resampled it yourself, return its new rate as "sample_rate".'

# For each waveform: its rate, and the length that it was read with.
_read_at = WeakIdKeyDictionary()
# Resamplers round a length in either direction.
_SLACK = 2


def note_rate(waveform: Any, rate: int, length: int) -> None:
    _read_at[waveform] = rate, length


def note_rates(sample: Any, rate: int, length: int) -> None:
    """Note it for the arrays in what a user's function has made, unless that states another."""
    arrays = []
    for path, value in leaves(sample):
        if path and path[-1] in RATE_KEYS and isinstance(value, Real) and value != rate:
            return
        if isinstance(value, torch.Tensor | np.ndarray):
            arrays.append(value)
    for array in arrays:
        _read_at.setdefault(array, (rate, length))


def other_rate(waveform: Any, wanted: int) -> int | None:
    """The rate at which it was read, unless that is `wanted` or it has been resampled to that."""
    if not isinstance(waveform, torch.Tensor | np.ndarray) or not waveform.ndim:
        return None
    known = _read_at.get(waveform)
    if known is None and (viewed := getattr(waveform, "_base", None)) is not None:
        known = _read_at.get(viewed)
    if known is None or known[0] == wanted:
        return None
    rate, length = known
    is_resampled = abs(waveform.shape[-1] - length * wanted / rate) <= _SLACK
    return None if is_resampled else int(rate)
