"""`WhisperLogMel`: the input of OpenAI's Whisper models."""

import math
from typing import Any

from torch import Tensor

from padcollate.audio.features import kernels
from padcollate.audio.features.framing import Framing, is_number
from padcollate.audio.features.mel import MelSpectrogram

_RATE, _N_FFT, _HOP = 16_000, 400, 160
_SAMPLES = 30 * _RATE
_FRAMES = _SAMPLES // _HOP


class WhisperFraming(Framing):
    """The frames of a clip that is padded with zeros to 30 s, less those that hold only zeros."""

    max_samples = _SAMPLES
    fixed_width = _FRAMES

    def counts(self, samples: Any) -> Any:
        """The number of frames that overlap the clip."""
        return _at_most(super().counts(samples), _FRAMES)

    def lengths(self, samples: Any) -> Any:
        """The number of frames whose centre lies in the clip, as in Whisper's attention mask."""
        return (samples + _HOP - 1) // _HOP

    def _with_zeros(self, samples: Any) -> Any:
        # With this many zeros at the end, the reflection there copies nothing but zeros.
        return _at_most(samples + self.edge + 1, _SAMPLES)


class WhisperLogMel(MelSpectrogram):
    """16 kHz `[..., time]` to `[..., n_mels, 3000]`, with the values of Whisper's extractor.

    >>> import torch
    >>> WhisperLogMel()(torch.zeros(16000)).shape, WhisperLogMel().num_frames(16000)
    (torch.Size([80, 3000]), 100)

    `n_mels` is 80, or 128 for large-v3 and later models. A clip over 30 s is an error. The output
    always covers 30 s, and `num_frames` and a batch's `lengths` count the clip's own frames, so
    `mask()` is the extractor's attention mask. The padding has the extractor's values too, but only
    the frames that overlap the clip are computed.
    """

    def __init__(self, n_mels: int = 80) -> None:
        super().__init__(
            _RATE, n_fft=_N_FFT, hop_length=_HOP, n_mels=n_mels, norm="slaney", mel_scale="slaney"
        )
        self._framing = WhisperFraming(_N_FFT, _HOP, 0, _N_FFT // 2, "reflect")
        self._shown = {"n_mels": self._bands}

    @property
    def _floor_ratio(self) -> float:
        return 1e-8

    def _finish(self, features: Tensor) -> Tensor:
        # Whisper's scale is (log10(x) + 4) / 4.
        return kernels.floored_log(features, 1e-10).mul_(0.25 / math.log(10)).add_(1)


def _at_most(numbers: Any, limit: int) -> Any:
    """A minimum that suits ints, arrays and tensors alike."""
    if is_number(numbers):
        return min(numbers, limit)
    return numbers - (numbers - limit) * (numbers > limit)
