"""Spectrograms: linear, mel and log-mel ones, MFCCs, and Whisper's input."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from padcollate._compat.torch_private import is_recording
from padcollate._util.checks import check_choice, check_int, check_positive
from padcollate.audio.features import kernels
from padcollate.audio.features.framing import PAD_MODES, Framing, is_number
from padcollate.audio.features.transform import FrameTransform
from padcollate.audio.features.waveform import require
from padcollate.memory.allocate import CPU

PadMode = Literal["reflect", "constant", "replicate", "circular"]

_FLOOR = 1e-10
# Slaney's scale is linear up to 1 kHz, which is 15 mels, and gains 27 mels for each factor of 6.4.
_KNEE_HZ, _KNEE_MELS, _LOG_STEP = 1000.0, 15.0, math.log(6.4) / 27
# Even a waveform that was normalized to unit variance peaks well below this.
_LOUDEST = 100
_UNSCALED = (
    f"Whisper takes samples from -1 to 1, and these reach over {_LOUDEST}, as 16-bit ones do after "
    "a cast to float. Leave them as int16, or divide them by 32768."
)
_WHISPER_RATE = 16_000


class Spectrogram(FrameTransform):
    """`[..., time]` to float32 `[..., bins, frames]`, with torchaudio's options and values.

    >>> Spectrogram(n_fft=256, hop_length=80)(torch.zeros(8000)).shape
    torch.Size([129, 101])

    `power=None` gives the complex spectrum. `center="same"` adds `(n_fft - hop_length) // 2`
    samples at each end, as vocoders do.

    Unlike torchaudio's, it and the other transforms take arrays, float64, and int16, which is
    scaled to between -1 and 1. An empty clip gives no frames. A clip shorter than the window gives
    at least one: it is reflected repeatedly, or filled with zeros under `center=False`.

    A `PaddedBatch` or `RaggedBatch` of waveforms, on any device, gives the `PaddedBatch` that
    `PadFeatures` would. A padded batch's own width sets the output's. A batch does not know its
    rate, so give `AudioFiles` the transform's `sample_rate`.
    """

    def __init__(
        self,
        *,
        n_fft: int = 400,
        win_length: int | None = None,
        hop_length: int | None = None,
        pad: int = 0,
        window_fn: Callable[..., Tensor] = torch.hann_window,
        power: float | None = 2.0,
        normalized: bool | Literal["window", "frame_length"] = False,
        wkwargs: dict[str, Any] | None = None,
        center: bool | Literal["same"] = True,
        pad_mode: PadMode = "reflect",
        onesided: bool = True,
    ) -> None:
        super().__init__()
        n_fft = check_int("n_fft", n_fft)
        width = n_fft if win_length is None else check_int("win_length", win_length)
        if width > n_fft:
            raise ValueError(f"win_length={width} must not be above n_fft={n_fft}.")
        hop = max(1, width // 2) if hop_length is None else check_int("hop_length", hop_length)
        check_choice("pad_mode", pad_mode, PAD_MODES)
        check_choice("normalized", normalized, (False, True, "window", "frame_length"))
        check_choice("center", center, (True, False, "same"))
        edge = n_fft // 2 if center else 0
        if center == "same":
            if hop > n_fft:
                raise ValueError(f'With center="same", hop_length={hop} must not be above n_fft.')
            edge = (n_fft - hop) // 2
        self._framing = Framing(n_fft, hop, check_int("pad", pad, least=0), edge, pad_mode)
        self._power = None if power is None else check_positive("power", power)
        self._onesided = bool(onesided)
        with CPU:  # a model may be built with "meta" as the default device
            window = torch.as_tensor(window_fn(width, **(wkwargs or {}))).to(CPU, torch.float32)
        before = (n_fft - width) // 2
        self._window = torch.nn.functional.pad(window, (before, n_fft - width - before))
        energy = n_fft if normalized == "frame_length" else float(window.square().sum())
        self._gain = energy ** (-(self._power or 1) / 2) if normalized else 1.0
        self._shown = {"n_fft": n_fft, "hop_length": hop}
        self._show(win_length=(width, n_fft), pad=(pad, 0), power=(power, 2.0))
        self._show(normalized=(normalized, False), center=(center, True))
        self._show(pad_mode=(pad_mode, "reflect"), onesided=(onesided, True))
        if window_fn is not torch.hann_window:
            self._shown["window_fn"] = FunctionName(window_fn)
        self._show(wkwargs=(wkwargs or None, None))

    def _prepare(self, frames: Tensor, out: Tensor | None) -> Tensor:
        if out is None:
            return frames * self._constant("_window", frames.device)
        return torch.mul(frames, self._window, out=out)

    def _features(self, frames: Tensor) -> Tensor:
        spectrum: Tensor = (torch.fft.rfft if self._onesided else torch.fft.fft)(frames)
        if self._power is not None:
            spectrum = kernels.magnitude(spectrum, self._power)
        if self._gain != 1:
            spectrum = spectrum * self._gain
        return spectrum.T


class FunctionName:
    """Stands for a function in a repr. The function itself might not be picklable."""

    def __init__(self, function: Callable[..., Any]) -> None:
        name = getattr(function, "__name__", type(function).__name__)
        # Any other name is not valid code, so that no error offers it as a fix to paste.
        self._text = f"torch.{name}" if getattr(torch, name, None) is function else f"<{name}>"

    def __repr__(self) -> str:
        return self._text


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


class WhisperFraming(Framing):
    """The frames of a clip that is padded with zeros to 30 s, less those that hold only zeros."""

    max_samples: ClassVar[int] = 30 * _WHISPER_RATE
    fixed_width: ClassVar[int] = 3000

    def counts(self, samples: Any) -> Any:
        """The number of frames that overlap the clip."""
        return _at_most(super().counts(samples), self.fixed_width)

    def lengths(self, samples: Any) -> Any:
        """The number of frames whose centre lies in the clip, as in Whisper's attention mask."""
        return (samples + self.hop - 1) // self.hop

    def _with_zeros(self, samples: Any) -> Any:
        # With this many zeros at the end, the reflection there copies nothing but zeros.
        return _at_most(samples + self.edge + 1, self.max_samples)


class WhisperLogMel(MelSpectrogram):
    """16 kHz `[..., time]` to `[..., n_mels, 3000]`, with the values of Whisper's extractor.

    >>> WhisperLogMel()(torch.zeros(16000)).shape, WhisperLogMel().num_frames(16000)
    (torch.Size([80, 3000]), 100)

    `n_mels` is 80, or 128 for large-v3 and later models. A clip over 30 s is an error. The output
    always covers 30 s, and `num_frames` and a batch's `lengths` count the clip's own frames, so
    `mask()` is the extractor's attention mask. The padding has the extractor's values too, but only
    the frames that overlap the clip are computed.
    """

    def __init__(self, n_mels: int = 80) -> None:
        super().__init__(
            _WHISPER_RATE,
            n_fft=400,
            hop_length=160,
            n_mels=n_mels,
            norm="slaney",
            mel_scale="slaney",
        )
        self._framing = WhisperFraming(**vars(self._framing))
        self._shown = {"n_mels": self._bands}

    def _check_scale(self, waveform: Tensor) -> None:
        if waveform.numel() and (torch.compiler.is_compiling() or not is_recording()):
            low, high = waveform.detach().aminmax()
            require(~(torch.maximum(-low, high) > _LOUDEST), _UNSCALED)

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
