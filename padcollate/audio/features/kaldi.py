"""`KaldiFbank`: the filterbank features of Kaldi's compute-fbank-feats."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from padcollate._compat.torch_private import needs_torch_ops
from padcollate._util.checks import check_choice, check_int, check_positive
from padcollate.audio.features import kernels
from padcollate.audio.features.framing import Framing
from padcollate.audio.features.transform import FrameTransform

WindowType = Literal["povey", "hanning", "hamming", "rectangular", "blackman"]

_FLOOR = torch.finfo(torch.float32).eps
_FLOAT32: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}


class KaldiFbank(FrameTransform):
    """`[..., time]` to `[..., bins, frames]`, as `torchaudio.compliance.kaldi.fbank` computes it.

    >>> KaldiFbank(16000, num_mel_bins=80)(torch.zeros(16000)).shape
    torch.Size([80, 98])

    The options have torchaudio's names and defaults, except that `sample_frequency` is the required
    `sample_rate`. Each channel is kept, so there is no `channel`. Options of `PadFeatures` stand in
    for the rest: `frames_first=True` gives torchaudio's `[frames, bins]`, and `normalize=True`
    replaces `subtract_mean`, but also divides by the standard deviation.

    The waveform is multiplied by `scale` first, and `dither` is in the scaled units. int16 is read
    as between -1 and 1, like any other waveform, so a model that was trained on Kaldi's own
    features needs `scale=32768`.

    A clip under `min_duration` has no frames. Any other that is shorter than the window, and not
    empty, gives at least one: it is filled with zeros under `snip_edges=True`, or else reflected.
    """

    _CONSTANTS = (*FrameTransform._CONSTANTS, "_filters")

    def __init__(
        self,
        sample_rate: int,
        *,
        num_mel_bins: int = 23,
        frame_length: float = 25.0,
        frame_shift: float = 10.0,
        scale: float = 1.0,
        dither: float = 0.0,
        snip_edges: bool = True,
        min_duration: float = 0.0,
        remove_dc_offset: bool = True,
        preemphasis_coefficient: float = 0.97,
        window_type: WindowType = "povey",
        blackman_coeff: float = 0.42,
        round_to_power_of_two: bool = True,
        low_freq: float = 20.0,
        high_freq: float = 0.0,
        vtln_warp: float = 1.0,
        vtln_low: float = 100.0,
        vtln_high: float = -500.0,
        use_power: bool = True,
        use_log_fbank: bool = True,
        use_energy: bool = False,
        raw_energy: bool = True,
        energy_floor: float = 1.0,
        htk_compat: bool = False,
    ) -> None:
        super().__init__()
        self._rate = rate = check_int("sample_rate", sample_rate)
        self._shown = {"sample_rate": rate}
        bands = self._record("num_mel_bins", check_int("num_mel_bins", num_mel_bins))
        width = self._samples("frame_length", frame_length, least=2)
        hop = self._samples("frame_shift", frame_shift, least=1)
        self._scale = self._number("scale", scale)
        self._dither = self._number("dither", dither, or_zero=True)
        shortest = max(
            1, math.ceil(self._number("min_duration", min_duration, or_zero=True) * rate)
        )
        if self._flag("snip_edges", snip_edges):
            self._framing = Framing(width, hop, 0, 0, "constant", min_samples=shortest)
        else:
            # Each frame is centred on its own step of `hop` samples.
            before, after = width // 2 - hop // 2, (width + 1) // 2 - hop % 2
            edge, skip = max(before, 0), max(-before, 0)
            self._framing = Framing(width, hop, 0, edge, "symmetric", after, skip, shortest)
        self._remove_offset = self._flag("remove_dc_offset", remove_dc_offset)
        self._emphasis = self._number(
            "preemphasis_coefficient", preemphasis_coefficient, or_zero=True
        )
        if self._emphasis > 1:
            raise ValueError(f"preemphasis_coefficient is at most 1, not {self._emphasis}.")
        self._record("window_type", window_type)
        coefficient = self._number("blackman_coeff", blackman_coeff, or_zero=True)
        # Every step before the window is linear, so the scale can wait until then.
        self._window = _window(window_type, width, coefficient) * self._scale
        is_rounded = self._flag("round_to_power_of_two", round_to_power_of_two)
        self._fft_size = 1 << (width - 1).bit_length() if is_rounded else width
        if self._fft_size % 2:
            raise ValueError(
                f"frame_length={frame_length} gives {width} samples, and Kaldi's FFT needs an even "
                "number. Pass round_to_power_of_two=True, or another frame_length."
            )
        low = self._number("low_freq", low_freq, or_zero=True)
        high = self._signed("high_freq", high_freq)
        if high <= 0:
            high += rate / 2
        if not low < high <= rate / 2:
            raise ValueError(
                f"low_freq={low_freq} and high_freq={high_freq} give bands from {low:g} to "
                f"{high:g} Hz. They must rise, and end by half the sample rate, {rate / 2:g} Hz."
            )
        corners = _corners(low, high, bands)
        warp = self._number("vtln_warp", vtln_warp)
        lower, upper = self._signed("vtln_low", vtln_low), self._signed("vtln_high", vtln_high)
        if warp != 1:
            upper += rate / 2 if upper < 0 else 0
            corners = _warped(corners, warp, low, lower, upper, high)
        # Kaldi leaves out the bin at half the sample rate.
        bins = rate / self._fft_size * torch.arange(self._fft_size // 2, **_FLOAT32)
        advice = "Lower num_mel_bins, or raise frame_length."
        self._strips = kernels.split_bands(kernels.triangles(corners, _mels(bins)), advice)
        self._power = 2 if self._flag("use_power", use_power) else 1
        self._use_log = self._flag("use_log_fbank", use_log_fbank)
        self._use_energy = self._flag("use_energy", use_energy)
        self._raw_energy = self._flag("raw_energy", raw_energy)
        self._energy_floor = max(_FLOOR, self._number("energy_floor", energy_floor, or_zero=True))
        self._energy_last = self._flag("htk_compat", htk_compat)

    @property
    def sample_rate(self) -> int:
        """The rate, in Hz, that the waveforms must have."""
        return self._rate

    def _prepare(self, frames: Tensor, out: Tensor | None) -> Tensor:
        if self._dither:
            noise = torch.randn(frames.shape, dtype=frames.dtype, device=frames.device)
            frames = torch.add(frames, noise, alpha=self._dither / self._scale)
        if not self._remove_offset:
            if out is None:
                return frames
            return out.copy_(frames)
        means = frames.mean(-1, keepdim=True)
        if out is None:
            return frames - means
        return torch.sub(frames, means, out=out)

    def _features(self, frames: Tensor) -> Tensor:
        is_plain = needs_torch_ops(frames)
        windowed = self._windowed(frames) if is_plain else self._windowed_quickly(frames)
        energy = None
        if self._use_energy:
            source, gain = (frames, self._scale**2) if self._raw_energy else (windowed, 1)
            energy = kernels.floored_log(source.square().sum(1)[None] * gain, self._energy_floor)
        power = kernels.magnitude(torch.fft.rfft(windowed, self._fft_size), self._power, windowed)
        bands = self._sum_bands(power)
        if self._use_log:
            bands = kernels.floored_log(bands, _FLOOR)
        if energy is None:
            return bands
        return torch.cat([bands, energy] if self._energy_last else [energy, bands])

    def _windowed(self, frames: Tensor) -> Tensor:
        # A frame's first sample stands in for the one before it.
        previous = torch.cat([frames[:, :1], frames[:, :-1]], 1)
        emphasized = torch.sub(frames, previous, alpha=self._emphasis)
        return emphasized * self._constant("_window", frames.device)

    def _windowed_quickly(self, frames: Tensor) -> Tensor:
        """As `_windowed`, but written straight into the FFT's zero-padded input."""
        count, width = frames.shape
        padded, first = kernels.work_buffer("padded", count, self._fft_size), frames[:, :1]
        torch.sub(frames[:, 1:], frames[:, :-1], alpha=self._emphasis, out=padded[:, 1:width])
        torch.sub(first, first, alpha=self._emphasis, out=padded[:, :1])
        padded[:, :width].mul_(self._window)
        padded[:, width:].zero_()
        return padded

    def _record(self, name: str, value: Any) -> Any:
        """Put a checked option in the repr, unless it has its default."""
        defaults: Any = KaldiFbank.__init__.__kwdefaults__
        self._show(**{name: (value, defaults[name])})
        return value

    def _flag(self, name: str, value: bool) -> bool:
        check_choice(name, value, (True, False))
        return bool(self._record(name, bool(value)))

    def _number(self, name: str, value: float, *, or_zero: bool = False) -> float:
        return float(self._record(name, check_positive(name, value, or_zero=or_zero)))

    def _signed(self, name: str, value: float) -> float:
        try:
            size = check_positive(name, abs(value), or_zero=True)
        except (TypeError, ValueError):
            raise ValueError(f"{name} must be a finite number, not {value!r}.") from None
        return float(self._record(name, -size if value < 0 else size))

    def _samples(self, name: str, milliseconds: float, *, least: int) -> int:
        samples = int(self._rate * self._number(name, milliseconds) * 0.001)
        if samples < least:
            raise ValueError(
                f"{name} is in milliseconds, and {milliseconds} gives {samples} samples at "
                f"{self._rate} Hz. It must give at least {least}."
            )
        return samples


def _window(kind: str, width: int, coefficient: float) -> Tensor:
    check_choice("window_type", kind, ("povey", "hanning", "hamming", "rectangular", "blackman"))
    if kind == "rectangular":
        return torch.ones(width, **_FLOAT32)
    if kind == "hamming":
        return torch.hamming_window(width, periodic=False, **_FLOAT32)
    if kind == "blackman":
        angles = torch.arange(width, **_FLOAT32) * (2 * math.pi / (width - 1))
        return coefficient - 0.5 * angles.cos() + (0.5 - coefficient) * (2 * angles).cos()
    hann = torch.hann_window(width, periodic=False, **_FLOAT32)
    if kind == "povey":
        return hann.pow(0.85)
    return hann


def _mels(hz: Tensor) -> Tensor:
    return 1127 * (1 + hz / 700).log()


def _corners(low: float, high: float, bands: int) -> Tensor:
    """Where the triangles start, peak and end, in mels.

    In float32, as Kaldi's and torchaudio's are: a band's tiniest weights show in its logarithm.
    """
    first, last = (1127 * math.log(1 + hz / 700) for hz in (low, high))
    return first + torch.arange(bands + 2, **_FLOAT32) * ((last - first) / (bands + 1))


def _warped(
    corners: Tensor, warp: float, low: float, lower: float, upper: float, high: float
) -> Tensor:
    """Vocal tract length normalization, which divides the middle frequencies by `warp`.

    Straight lines join that middle part to `low` and `high`, which stay where they are.
    """
    start, end = lower * max(1, warp), upper * min(1, warp)
    if not (low < lower and start < end and upper < high):
        raise ValueError(
            f"vtln_warp={warp:g} needs vtln_low ({lower:g} Hz) and vtln_high ({upper:g} Hz) to lie "
            f"well apart, in that order, and between the bands' ends, {low:g} and {high:g} Hz."
        )
    hz, factor = 700 * ((corners / 1127).exp() - 1), 1 / warp
    below = low + (factor * start - low) / (start - low) * (hz - low)
    above = high + (high - factor * end) / (high - end) * (hz - high)
    moved = torch.where(hz < start, below, torch.where(hz < end, factor * hz, above))
    return _mels(torch.where((hz < low) | (hz > high), hz, moved))
