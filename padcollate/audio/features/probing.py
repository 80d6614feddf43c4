"""Learn the frame axis and the silence of any function, by running it on made-up clips."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# One length for every batch, so that the padding does not depend on the batch's clips.
_SAMPLES = 16_000
# The amplitudes of noise at an ordinary level, and of noise near a log spectrogram's lower limit.
_LOUD, _FAINT = 0.1, 1e-6


@dataclass(frozen=True)
class Silence:
    """What a function gives where there is no sound."""

    # One frame.
    frame: Tensor
    # With an option such as `top_db`: how far below a clip's peak its floor lies.
    depth: float | None = None

    def beside(self, features: Tensor, dim: int) -> Tensor:
        """The frame to pad one clip's features with."""
        if self.depth is None or not features.numel():
            return self.frame
        # Any axes before the bins and frames are channels, and each has its own peak.
        axes = list(range(max(min(dim, features.ndim - 2), 0), features.ndim))
        peak = features.detach().amax(axes, keepdim=True)
        return torch.maximum(self.frame, peak - self.depth)


class Probe:
    """Runs a function on made-up clips with the channels and device of `example`."""

    def __init__(self, function: Callable[[Tensor], Tensor], example: Tensor) -> None:
        self._function, self._example = function, example
        self._samples = _SAMPLES

    @functools.cached_property
    def of_zeros(self) -> Tensor:
        """The output for a clip of zeros."""
        try:
            return self._run(self._samples)
        except Exception:
            if not self._example.shape[-1]:
                raise
        # The function takes only some lengths, and it has taken the example's.
        self._samples = self._example.shape[-1]
        return self._run(self._samples)

    def frame_axes(self, shape: tuple[int, ...]) -> list[int]:
        """The axes of the example's output, of this shape, that follow a clip's length."""
        samples = self._example.shape[-1]
        try:
            other = self._run(_SAMPLES if samples >= 2 * _SAMPLES else samples + _SAMPLES).shape
        except Exception:  # the function takes only some lengths
            return []
        pairs = zip(shape, other) if len(shape) == len(other) else ()
        return [axis for axis, (size, changed) in enumerate(pairs) if size != changed]

    def silence(self, dim: int, shape: tuple[int, ...]) -> Silence | None:
        """The padding for outputs that have this shape on the axes other than `dim`."""
        if not _fits(self.of_zeros, shape, dim) and self._example.shape[-1]:
            self._samples = self._example.shape[-1]
            self.of_zeros = self._run(self._samples)
        if not self.of_zeros.numel() or self.of_zeros.is_complex():
            return None
        zeros = _typical_frame(self.of_zeros, dim)
        loud = self._run(self._samples, _LOUD).double()
        if not _fits(loud, shape, dim) or not loud.numel() or not loud.isfinite().all():
            return Silence(zeros)
        slack = 1e-3 * loud.abs().max()
        if ((zeros >= loud.min() - slack) & (zeros <= loud.max() + slack)).all():
            return Silence(zeros)
        return self._silence_when_scaled(zeros, loud, dim, shape)

    def _silence_when_scaled(
        self, zeros: Tensor, loud: Tensor, dim: int, shape: tuple[int, ...]
    ) -> Silence:
        """The same for a function that scales each clip as a whole."""
        # If it has a floor that follows the peak, a faint enough clip has the silence of zeros.
        pause = _pause(loud, dim)
        faint = self._run(self._samples, _FAINT).double()
        is_heard = _fits(faint, shape, dim) and bool((faint.amax(dim) > faint.amin(dim)).any())
        if is_heard and torch.allclose(_pause(faint, dim), zeros, rtol=1e-4, atol=1e-2):
            is_flat = pause.median() == loud.min()
            return Silence(zeros, float(loud.max() - loud.min()) if is_flat else None)
        # Otherwise it divides by a spread, and for zeros alone it magnifies rounding errors.
        return Silence(pause)

    def _run(self, samples: int, amplitude: float = 0) -> Tensor:
        """The output for a clip whose first half is noise, and whose second half is zeros."""
        # A random function must give the same silence each time, and leave the generator alone.
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            clip = self._example.new_zeros(*self._example.shape[:-1], samples)
            if amplitude:
                noise = torch.randn(samples // 2, dtype=clip.dtype, device="cpu")
                clip[..., : samples // 2] = noise * amplitude
            return to_tensor(self._function(clip))


def to_tensor(output: Any) -> Tensor:
    """`torch.as_tensor`, which by itself would move the output to torch's default device."""
    if isinstance(output, Tensor):
        return output
    return torch.as_tensor(output, device="cpu")


def _fits(output: Tensor, shape: tuple[int, ...], dim: int) -> bool:
    if output.ndim != len(shape):
        return False
    return all(a == b for axis, (a, b) in enumerate(zip(output.shape, shape)) if axis != dim)


def _typical_frame(output: Tensor, dim: int) -> Tensor:
    # The median passes over edge frames, and log(0) would spoil whatever reads it.
    middle = output.double().median(dim, keepdim=True).values
    return middle.nan_to_num(nan=0, posinf=0, neginf=0)


def _pause(output: Tensor, dim: int) -> Tensor:
    """The typical frame of the output's second half."""
    frames = output.shape[dim]
    return _typical_frame(output.narrow(dim, frames // 2, frames - frames // 2), dim)
