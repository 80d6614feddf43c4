"""`Spectrogram`, and the two ways that it and its subclasses are computed."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, Literal, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padcollate._code import literal
from padcollate._options import check_choice, check_int, check_positive
from padcollate._torch_compat import has_forward_hooks
from padcollate.audio.framing import PAD_MODES, Framing
from padcollate.audio.waveform import as_waveform
from padcollate.memory.allocate import CPU, allocate
from padcollate.memory.views import numpy_view

PadMode = Literal["reflect", "constant", "replicate", "circular"]

# Frames of this many samples in all, with their spectra, stay in a core's cache.
_BLOCK_SAMPLES = 192 * 1024
# Short clips are framed together, up to this many blocks, to spread the cost of each call.
_GROUP_BLOCKS = 3


class Spectrogram(torch.nn.Module):
    """`[..., time]` to float32 `[..., bins, frames]`, with torchaudio's options and values.

    >>> Spectrogram(n_fft=256, hop_length=80)(torch.zeros(8000)).shape
    torch.Size([129, 101])

    It takes tensors and arrays of floats or int16. A clip shorter than the window gives at
    least one frame, and an empty clip none. `power=None` gives the complex spectrum.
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
        center: bool = True,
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
        check_choice("center", center, (True, False))
        edge = n_fft // 2 if center else 0
        self._framing = Framing(n_fft, hop, check_int("pad", pad, least=0), edge, pad_mode)
        self._power = None if power is None else check_positive("power", power)
        self._onesided = bool(onesided)
        # Not buffers: model.half() would round them.
        window = torch.as_tensor(window_fn(width, **(wkwargs or {}))).to(CPU, torch.float32)
        before = (n_fft - width) // 2
        self._window = torch.nn.functional.pad(window, (before, n_fft - width - before))
        energy = n_fft if normalized == "frame_length" else float(window.square().sum())
        self._gain = energy ** (-(self._power or 1) / 2) if normalized else 1.0
        self._shown: dict[str, Any] = {"n_fft": n_fft, "hop_length": hop}
        self._show(win_length=(width, n_fft), pad=(pad, 0), power=(power, 2.0))
        self._show(normalized=(normalized, False), center=(center, True))
        self._show(pad_mode=(pad_mode, "reflect"), onesided=(onesided, True))

    def num_frames(self, samples: Any) -> Any:
        """The number of frames for a clip of this many samples, or for an array of such numbers."""
        if getattr(samples, "ndim", 0):
            if (samples < 0).any():
                raise ValueError("A number of samples cannot be negative.")
            framing = self._framing
            spare = samples + 2 * (framing.pad + framing.edge) - framing.n_fft
            return (1 + spare * (spare > 0) // framing.hop) * (samples > 0)
        return self._framing.count(check_int("The number of samples", samples, least=0))

    def forward(self, waveform: Tensor | NDArray[Any]) -> Tensor:
        clip = as_waveform(waveform)
        if clip.numel() and (
            clip.requires_grad or not clip.is_cpu or torch.compiler.is_compiling()
        ):
            return self._traced(clip)
        shape = (*clip.shape[:-1], len(self._silence), self._framing.count(clip.shape[-1]))
        out = allocate(shape, self._silence.dtype, clip.device)
        write_features(self, [clip], out, None)
        return out

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={literal(value)}" for key, value in self._shown.items())

    def _show(self, **options: tuple[Any, Any]) -> None:
        """Put in the repr each option whose value is not its default."""
        self._shown |= {key: value for key, (value, usual) in options.items() if value != usual}

    @functools.cached_property
    def _silence(self) -> Tensor:
        """`[bins, 1]`: the features of a frame of zeros."""
        frame = self._window.new_zeros((1, self._framing.n_fft))
        return self._finish(self._features(frame), [1])

    def _features(self, frames: Tensor) -> Tensor:
        """Windowed `[frames, n_fft]` to `[bins, frames]`."""
        spectrum = self._spectrum(frames)
        return (spectrum if self._gain == 1 else spectrum * self._gain).T

    def _finish(self, features: Tensor, counts: Sequence[int]) -> Tensor:
        """Whatever needs whole clips. `features` holds clips of `counts` frames side by side."""
        return features

    def _spectrum(self, frames: Tensor) -> Tensor:
        spectrum: Tensor = (torch.fft.rfft if self._onesided else torch.fft.fft)(frames)
        if self._power is None:
            return spectrum
        if spectrum.requires_grad or not spectrum.is_cpu or torch.compiler.is_compiling():
            return spectrum.abs().pow(self._power)
        # NumPy's complex abs is many times quicker than torch's.
        return torch.from_numpy(np.abs(spectrum.numpy())).pow_(self._power)

    def _traced(self, clip: Tensor) -> Tensor:
        """The plain way, which autograd and every device can follow."""
        frames = self._framing.frames(clip) * self._window.to(clip.device)
        count = frames.shape[-2]
        features = self._features(frames.reshape(-1, frames.shape[-1]))
        features = self._finish(features, [count] * math.prod(clip.shape[:-1]))
        return features.reshape(-1, *clip.shape[:-1], count).movedim(0, -2).contiguous()

    def _write(self, clips: Sequence[Tensor], out: NDArray[Any], fill: float | None = None) -> None:
        """The fast way. Fills `[clips, bins, frames]` from one-axis clips, padding with silence."""
        counts = [self._framing.count(clip.shape[0]) for clip in clips]
        size = max(1, _BLOCK_SAMPLES // self._framing.n_fft)
        for rows in _groups(counts, _GROUP_BLOCKS * size):
            sizes = [counts[row] for row in rows]
            blocks = self._framing.blocks([clips[row] for row in rows], sizes, self._window, size)
            parts = [self._features(block) for block in blocks]
            joined = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
            features = self._finish(joined, sizes).numpy()
            for row, (start, end) in zip(rows, pairwise(accumulate(sizes, initial=0))):
                out[row, :, : end - start] = features[:, start:end]
        silence = self._silence.numpy() if fill is None else fill
        for row, count in enumerate(counts):
            out[row, :, count:] = silence


def is_batchable(transform: Any) -> TypeGuard[Spectrogram]:
    """Whether `write_features` gives what calling the transform on each clip would."""
    is_ours = isinstance(transform, Spectrogram) and type(transform).forward is Spectrogram.forward
    return is_ours and not has_forward_hooks(transform)


def frame_counts(transform: Spectrogram, clips: Sequence[Tensor]) -> list[int]:
    return [transform._framing.count(clip.shape[-1]) for clip in clips]


def silence_of(transform: Spectrogram) -> Tensor:
    """`[bins, 1]`."""
    return transform._silence


def write_features(
    transform: Spectrogram, clips: Sequence[Tensor], out: Tensor, fill: float | None
) -> None:
    """Fill `[clips, ..., bins, frames]`, padding with `fill`, or with silence if that is None."""
    if out.numel():
        rows = clips if clips[0].ndim == 1 else [row for clip in clips for row in _rows_of(clip)]
        transform._write(rows, numpy_view(out).reshape(-1, *out.shape[-2:]), fill)


def _rows_of(clip: Tensor) -> Sequence[Tensor]:
    """Each channel by itself."""
    return (clip,) if clip.ndim == 1 else clip.flatten(0, -2).unbind()


def _groups(counts: Sequence[int], size: int) -> Iterator[list[int]]:
    """Runs of clips of at most `size` frames in all. A long clip makes a group by itself."""
    rows: list[int] = []
    total = 0
    for row, count in enumerate(counts):
        if rows and total + count > size:
            yield rows
            rows, total = [], 0
        if count:
            rows.append(row)
            total += count
    if rows:
        yield rows
