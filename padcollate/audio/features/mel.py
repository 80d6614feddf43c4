"""Mel spectrograms, their logarithms and MFCCs."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from padcollate._util.checks import check_choice, check_int, check_positive
from padcollate.audio.features import kernels
from padcollate.audio.features.spectrogram import PadMode, Spectrogram

_FLOOR = 1e-10
# Slaney's scale is linear up to 1 kHz, which is 15 mels, and gains 27 mels for each factor of 6.4.
_KNEE_HZ, _KNEE_MELS, _LOG_STEP = 1000.0, 15.0, math.log(6.4) / 27


class MelSpectrogram(Spectrogram):
    """`[..., time]` to `[..., n_mels, frames]`. As torchaudio's, but `sample_rate` is required.

    >>> MelSpectrogram(16000, n_mels=40).num_frames(16000)
    81
    """

    _CONSTANTS = (*Spectrogram._CONSTANTS, "_filters")

    def __init__(
        self,
        sample_rate: int,
        *,
        n_fft: int = 400,
        win_length: int | None = None,
        hop_length: int | None = None,
        f_min: float = 0.0,
        f_max: float | None = None,
        pad: int = 0,
        n_mels: int = 128,
        window_fn: Callable[..., Tensor] = torch.hann_window,
        power: float = 2.0,
        normalized: bool | Literal["window", "frame_length"] = False,
        wkwargs: dict[str, Any] | None = None,
        center: bool | Literal["same"] = True,
        pad_mode: PadMode = "reflect",
        norm: Literal["slaney"] | None = None,
        mel_scale: Literal["htk", "slaney"] = "htk",
    ) -> None:
        super().__init__(
            n_fft=n_fft,
            win_length=win_length,
            hop_length=hop_length,
            pad=pad,
            window_fn=window_fn,
            power=check_positive("power", power),
            normalized=normalized,
            wkwargs=wkwargs,
            center=center,
            pad_mode=pad_mode,
        )
        check_choice("norm", norm, (None, "slaney"))
        check_choice("mel_scale", mel_scale, ("htk", "slaney"))
        self._rate = check_int("sample_rate", sample_rate)
        nyquist = self._rate // 2
        low = check_positive("f_min", f_min, or_zero=True)
        high = nyquist if f_max is None else check_positive("f_max", f_max)
        if low >= high:
            raise ValueError(f"f_min={low} must be below f_max={high}.")
        corners = _corners(low, high, check_int("n_mels", n_mels), mel_scale)
        bins = torch.linspace(0, nyquist, n_fft // 2 + 1, dtype=torch.float32, device="cpu")
        filters = kernels.triangles(corners, bins)
        if norm == "slaney":  # each band has the same area
            filters *= 2 / (corners[2:, None] - corners[:-2, None])
        self._bands = len(filters)
        advice = "Lower n_mels or f_max, or raise n_fft."
        self._strips = kernels.split_bands(filters * self._gain, advice)
        self._shown = {"sample_rate": self._rate, **self._shown, "n_mels": self._bands}
        self._show(f_min=(f_min, 0), f_max=(f_max, None), norm=(norm, None))
        self._show(mel_scale=(mel_scale, "htk"))

    @property
    def sample_rate(self) -> int:
        """The rate, in Hz, that the waveforms must have."""
        return self._rate

    def _features(self, frames: Tensor) -> Tensor:
        power = kernels.magnitude(torch.fft.rfft(frames), self._power or 1, frames)
        return self._sum_bands(power)


class LogMel(MelSpectrogram):
    """The natural log of a `MelSpectrogram` clamped at `floor`, whose options it takes.

    >>> LogMel(16000, n_mels=40, scale="db")(torch.zeros(400)).max()
    tensor(-100.)

    `scale="db"` gives decibels. `top_db` then raises what is more than that far below the loudest
    value of the same clip and channel, and a batch is padded with that floor. torchaudio uses the
    loudest value in the whole input. `floor` is 1e-10 by default.

    `power=1, center="same", floor=1e-5, norm="slaney", mel_scale="slaney"` gives HiFi-GAN's
    formula without the 1e-9 under its square root. On speech that is within 0.02, or 0.05 in the
    empty bands of upsampled audio.
    """

    _floor = _FLOOR

    def __init__(
        self,
        sample_rate: int,
        *,
        scale: Literal["ln", "db"] = "ln",
        top_db: float | None = None,
        floor: float = _FLOOR,
        **options: Any,
    ) -> None:
        super().__init__(sample_rate, **options)
        check_choice("scale", scale, ("ln", "db"))
        if top_db is not None and scale != "db":
            raise ValueError('top_db is in decibels, so it needs scale="db".')
        self._top_db = None if top_db is None else check_positive("top_db", top_db, or_zero=True)
        self._floor = float(check_positive("floor", floor))
        if self._floor < torch.finfo(torch.float32).tiny:
            raise ValueError(f"floor={floor!r} is 0 in float32, whose logarithm is infinite.")
        self._per_decade = 20 / (self._power or 1) if scale == "db" else None
        self._show(scale=(scale, "ln"), top_db=(top_db, None), floor=(self._floor, _FLOOR))

    @property
    def _floor_ratio(self) -> float | None:
        if self._top_db is None or self._per_decade is None:
            return None
        return math.pow(10, -self._top_db / self._per_decade)

    def _finish(self, features: Tensor) -> Tensor:
        if self._per_decade is None:
            return kernels.floored_log(features, self._floor)
        return _decibels(features, self._per_decade, self._floor)


class MFCC(MelSpectrogram):
    """`[..., time]` to `[..., n_mfcc, frames]`. As torchaudio's, but `sample_rate` is required.

    >>> MFCC(16000, n_mfcc=13, melkwargs={"n_mels": 40})(torch.zeros(16000)).shape
    torch.Size([13, 81])

    The 80 dB floor is set by each clip and channel's own loudest value. torchaudio uses the
    loudest in the whole input.
    """

    _CONSTANTS = (*MelSpectrogram._CONSTANTS, "_basis")

    def __init__(
        self,
        sample_rate: int,
        *,
        n_mfcc: int = 40,
        dct_type: Literal[2] = 2,
        norm: Literal["ortho"] | None = "ortho",
        log_mels: bool = False,
        melkwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(sample_rate, **(melkwargs or {}))
        check_choice("dct_type", dct_type, (2,))
        check_choice("norm", norm, ("ortho", None))
        bands = self._bands
        if check_int("n_mfcc", n_mfcc) > bands:
            raise ValueError(f"n_mfcc={n_mfcc} must not be above n_mels={bands}.")
        steps = torch.arange(bands, dtype=torch.float64, device="cpu")
        basis = torch.cos(steps[:n_mfcc, None] * (steps + 0.5) * (math.pi / bands))
        basis *= math.sqrt(2 / bands) if norm else 2
        basis[0] /= math.sqrt(2) if norm else 1
        self._basis = basis.float()
        self._log_mels = bool(log_mels)
        self._shown = {"sample_rate": self._rate, "n_mfcc": n_mfcc}
        self._show(norm=(norm, "ortho"), log_mels=(log_mels, False), melkwargs=(melkwargs, None))

    @property
    def _floor_ratio(self) -> float | None:
        return None if self._log_mels else 1e-8

    def _finish(self, features: Tensor) -> Tensor:
        logs = (features + 1e-6).log_() if self._log_mels else _decibels(features, 10)
        return kernels.product(self._constant("_basis", logs.device), logs)


def _decibels(features: Tensor, per_decade: float, floor: float = _FLOOR) -> Tensor:
    return kernels.clamped(features, floor).log10_().mul_(per_decade)


def _corners(low: float, high: float, bands: int, scale: str) -> Tensor:
    """The frequencies where the triangles start, peak and end, evenly spaced in mels.

    In float32, as torchaudio's are: a band's tiniest weights show in its logarithm.
    """

    def mels(hz: float) -> float:
        if scale == "htk":
            return 2595 * math.log10(1 + hz / 700)
        if hz < _KNEE_HZ:
            return hz / _KNEE_HZ * _KNEE_MELS
        return _KNEE_MELS + math.log(hz / _KNEE_HZ) / _LOG_STEP

    even = torch.linspace(mels(low), mels(high), bands + 2, dtype=torch.float32, device="cpu")
    if scale == "htk":
        return 700 * (torch.pow(10, even / 2595) - 1)
    above = _KNEE_HZ * torch.exp(_LOG_STEP * (even - _KNEE_MELS))
    return torch.where(even < _KNEE_MELS, even * (_KNEE_HZ / _KNEE_MELS), above)
