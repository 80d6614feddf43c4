"""`Spectrogram`: the short-time Fourier transform."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from padcollate._util.checks import check_choice, check_int, check_positive
from padcollate.audio.features.framing import PAD_MODES, Framing
from padcollate.audio.features.kernels import magnitude
from padcollate.audio.features.transform import FrameTransform
from padcollate.memory.allocate import CPU

PadMode = Literal["reflect", "constant", "replicate", "circular"]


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
    `PadFeatures` would. A padded batch's own width sets the output's.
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
        spectrum = spectrum if self._power is None else magnitude(spectrum, self._power)
        return (spectrum if self._gain == 1 else spectrum * self._gain).T


class FunctionName:
    """Stands for a function in a repr. The function itself might not be picklable."""

    def __init__(self, function: Callable[..., Any]) -> None:
        name = getattr(function, "__name__", type(function).__name__)
        # Any other name is not valid code, so that no error offers it as a fix to paste.
        self._text = f"torch.{name}" if getattr(torch, name, None) is function else f"<{name}>"

    def __repr__(self) -> str:
        return self._text
