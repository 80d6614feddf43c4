"""What the transforms accept as a waveform."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from padcollate._compat.torch_private import assert_async
from padcollate.errors import AudioError
from padcollate.fields import dtypes
from padcollate.results import PaddedBatch, RaggedBatch
from padcollate.results.base import Result, copied_to
from padcollate.structure.rates import LOST_RATE, rate_of

_MOST_CHANNELS = 8


def as_waveform(value: Any) -> Tensor:
    """`value` as float32 `[..., time]`, with int16 samples scaled to between -1 and 1."""
    clip = value if isinstance(value, Tensor) else _as_tensor(value)
    _check_shape(clip.shape)
    return _scaled(clip)


def as_waveforms(batch: Result) -> tuple[Tensor, Tensor]:
    """float32 `[B, ..., time]` with each clip at the start of its row, and lengths beside it."""
    if isinstance(batch, RaggedBatch):
        batch = batch.to_padded()
    if not isinstance(batch, PaddedBatch):
        raise AudioError(
            f"A {type(batch).__name__} is not a batch of waveforms. Give the transform, or "
            "PadFeatures, a PaddedBatch or RaggedBatch of them, such as the one inside it."
        )
    data = batch.data
    if batch.axes != (data.ndim - 2,):
        raise AudioError(
            f"Time must be the last axis of a batch of waveforms, and the only one that varies. "
            f"In these {list(data.shape[1:])} clips, axes {list(batch.axes)} vary. Collate "
            "[channels, time] clips with Pad(dim=-1)."
        )
    width = data.shape[-1]
    if width:
        _check_shape(data.shape[1:])
    if batch.lengths.is_floating_point():
        raise AudioError("lengths must count samples, as integers, and not be shares of the width.")
    lengths = checked_lengths(batch.lengths, data, "samples")
    data = _scaled(data)
    if batch.side == "left" and width:
        places = (torch.arange(width, device=data.device) - lengths[:, None]) % width
        data = data.gather(-1, places.view(-1, *[1] * (data.ndim - 2), width).expand_as(data))
    return data, lengths


def check_rate(transform: Any, waveform: Any) -> None:
    """Raise if the clip, or batch of clips, is known to be at another rate than the transform's."""
    if torch.compiler.is_compiling() or (wanted := expected_rate(transform)) is None:
        return
    if isinstance(waveform, PaddedBatch | RaggedBatch):
        waveform, _ = waveform
    if (rate := rate_of(waveform, wanted)) not in (None, wanted):
        raise AudioError(
            f"The audio was read at {rate} Hz, and {type(transform).__name__} is for {wanted} Hz. "
            f"Read it with sample_rate={wanted}, or build the transform for its rate. {LOST_RATE}"
        )


def checked_lengths(lengths: Tensor, data: Tensor, unit: str) -> Tensor:
    """`[B]` on the data's device. Lengths that are on a GPU are checked there, with no wait."""
    message = f"lengths must give each of {len(data)} clips 0 to {data.shape[-1]} {unit}."
    if lengths.numel() != len(data):
        raise AudioError(message)
    if not lengths.is_floating_point():
        lengths = lengths.long()
    # Between 0 and 1 it would be a share of the width, as SpeechBrain gives.
    require((lengths == 0) | ((lengths >= 1) & (lengths <= data.shape[-1])), message)
    return copied_to(lengths.reshape(-1), data.device)


def require(conditions: Tensor, message: str) -> None:
    """Raise unless all hold. On a GPU this is a device-side assertion, so that nothing waits."""
    if conditions.is_cuda or torch.compiler.is_compiling():
        assert_async(conditions.all(), message)
    elif not conditions.is_meta and not conditions.all():
        raise AudioError(message)


def _check_shape(shape: torch.Size) -> None:
    if not shape:
        raise AudioError("A waveform has a time axis, and this is a single number.")
    if len(shape) > 1 and 0 < shape[-1] <= _MOST_CHANNELS < shape[-2]:
        raise AudioError(
            f"The axes of this {list(shape)} waveform look swapped: time must come last, and "
            "soundfile gives [time, channels]. Transpose it with .T, or use padcollate.audio.load."
        )


def _scaled(value: Tensor) -> Tensor:
    if value.dtype is torch.float32:
        return value
    if value.dtype is torch.int16:
        return value.to(torch.float32).mul_(2.0**-15)
    if not value.is_floating_point():
        raise AudioError(
            f"The scale of a {dtypes.name(value.dtype)} waveform is unknown. "
            "Pass floats between -1 and 1, or int16."
        )
    return value.to(torch.float32)


def _as_tensor(value: Any) -> Tensor:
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
