"""What the transforms accept as a waveform."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from padcollate.errors import AudioError
from padcollate.fields import dtypes
from padcollate.results.base import Result

_MOST_CHANNELS = 8


def as_waveform(value: Any) -> Tensor:
    """`value` as float32 `[..., time]`, with int16 samples scaled to between -1 and 1."""
    return _scaled(value if isinstance(value, Tensor) else _as_tensor(value))


def _scaled(value: Tensor) -> Tensor:
    shape = value.shape
    if not shape:
        raise AudioError("A waveform has a time axis, and this is a single number.")
    if len(shape) > 1 and 0 < shape[-1] <= _MOST_CHANNELS < shape[-2]:
        raise AudioError(
            f"The axes of this {list(shape)} waveform look swapped: time must come last, and "
            "soundfile gives [time, channels]. Transpose it with .T, or use padcollate.audio.load."
        )
    if value.dtype is torch.float32:
        return value
    if value.dtype is torch.int16:
        return value.to(torch.float32) / 2.0**15
    if not value.is_floating_point():
        raise AudioError(
            f"The scale of a {dtypes.name(value.dtype)} waveform is unknown. "
            "Pass floats between -1 and 1, or int16."
        )
    return value.to(torch.float32)


def _as_tensor(value: Any) -> Tensor:
    if isinstance(value, Result):
        raise AudioError(
            "Padding waveforms first would change their last frames. "
            "Collate with PadFeatures(transform) instead."
        )
    if isinstance(value, list) and all(isinstance(item, float) for item in value[:1]):
        value = np.array(value, np.float32)
    if not isinstance(value, np.ndarray) or dtypes.from_numpy(value.dtype) is None:
        hint = " load() returns (waveform, rate): unpack it." if isinstance(value, tuple) else ""
        raise AudioError(f"A waveform is a tensor or an array, not a {type(value).__name__}.{hint}")
    return dtypes.as_tensor(value)


def expected_rate(transform: Any) -> int | None:
    """The rate that a transform says it was built for."""
    while isinstance(transform, torch.nn.Sequential) and len(transform):
        transform = transform[0]
    rate = getattr(transform, "sample_rate", None)
    return rate if isinstance(rate, int) else None
