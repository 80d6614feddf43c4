"""What the transforms share: the ways from waveforms to features, on a CPU and on any device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, ClassVar, TypeGuard, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padcollate._compat.torch_private import (
    has_forward_hooks,
    is_recording,
    needs_torch_ops,
    run_while_compiling,
)
from padcollate._util.checks import check_int
from padcollate._util.formatting import literal
from padcollate.audio.features import kernels
from padcollate.audio.features.framing import Framing
from padcollate.audio.features.waveform import (
    as_waveform,
    as_waveforms,
    check_rate,
    expected_rate,
    require,
)
from padcollate.errors import AudioError
from padcollate.memory.allocate import allocate
from padcollate.memory.views import numpy_view
from padcollate.results import PaddedBatch, RaggedBatch
from padcollate.results.base import Result, copied_to

SPLIT_ADVICE = "Cut it into segments first, as AudioFiles(..., segment=...) does."


@dataclass(frozen=True)
class FeatureLayout:
    """The options of `PadFeatures` that shape its output."""

    width: int
    # None pads with the transform's silence. With `normalize` it must be a number.
    value: float | None = None
    normalize: bool = False
    frames_first: bool = False

    def shape(self, leading: tuple[int, ...], bins: int) -> tuple[int, ...]:
        """The shape of a batch whose axes before the bins and frames are `leading`."""
        if self.frames_first:
            return (*leading, self.width, bins)
        return (*leading, bins, self.width)

    @property
    def dim(self) -> int:
        """The frame axis."""
        return -2 if self.frames_first else -1


class FrameTransform(torch.nn.Module):
    """The base of the transforms that compute features frame by frame."""

    _framing: Framing
    _window: Tensor
    # The options that the repr shows.
    _shown: dict[str, Any]
    _known_silence: Tensor | None = None
    # The weights of the mel bands, in the transforms that have bands.
    _strips: list[kernels.Strip]
    # The attributes that hold CPU tensors for `_constant` to copy. They are not buffers, which
    # `model.half()` would round.
    _CONSTANTS: ClassVar[tuple[str, ...]] = ("_window", "_silence")

    def __init__(self) -> None:
        super().__init__()
        self._on_devices: dict[str, dict[str, Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker, or a machine with no GPU, must be able to unpickle it.
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        del state["_on_devices"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_on_devices": {}})  # type: ignore[no-untyped-call]

    def num_frames(self, samples: Any) -> Any:
        """The number of frames for a clip of this many samples, or for an array of such numbers."""
        if getattr(samples, "ndim", 0):
            if (samples < 0).any():
                raise ValueError("A number of samples cannot be negative.")
            return self._framing.lengths(samples)
        return self._framing.lengths(check_int("The number of samples", samples, least=0))

    @overload
    def forward(self, waveform: PaddedBatch | RaggedBatch) -> PaddedBatch: ...

    @overload
    def forward(self, waveform: Tensor | NDArray[Any]) -> Tensor: ...

    def forward(self, waveform: Any) -> Any:
        """The `[..., bins, frames]` features of a clip, or a `PaddedBatch` of a batch's."""
        framing = self._framing
        if isinstance(waveform, Result):
            check_rate(self, waveform)
            waveforms, lengths = as_waveforms(waveform)
            self._check_scale(waveforms)
            width = framing.fixed_width or framing.counts(waveforms.shape[-1])
            return batch_features(self, waveforms, lengths, FeatureLayout(width))
        clip = as_waveform(waveform)
        check_rate(self, waveform)
        self._check_scale(clip)
        samples = clip.shape[-1]
        if framing.max_samples and samples > framing.max_samples:
            raise AudioError(f"{length_limit(self)}, and this one has {samples:,}. {SPLIT_ADVICE}")
        return clip_features(
            self, clip, FeatureLayout(framing.fixed_width or framing.counts(samples))
        )

    def extra_repr(self) -> str:
        """The options, as code."""
        return ", ".join(f"{key}={literal(value)}" for key, value in self._shown.items())

    def _check_scale(self, waveform: Tensor) -> None:
        """Raise if a model needs these features at one scale, and the floats are not at it."""

    def _show(self, **options: tuple[Any, Any]) -> None:
        """Put in the repr each option whose value is not its default."""
        self._shown |= {key: value for key, (value, usual) in options.items() if value != usual}

    def _constant(self, name: str, device: torch.device) -> Tensor:
        """One of `_CONSTANTS` on a device, to which it is copied only once."""
        if device.type != "cpu":
            self._keep_constants(str(device))
            if str(device) in self._on_devices:
                return self._on_devices[str(device)][name]
        return copied_to(getattr(self, name), device)

    # A compiled graph then reads the copies as it would read buffers, and makes none itself.
    @run_while_compiling
    def _keep_constants(self, device: str) -> None:
        if device in self._on_devices or is_recording():
            return
        with torch.inference_mode(False):  # a later call may need gradients
            copies = {
                name: copied_to(getattr(self, name), torch.device(device))
                for name in self._CONSTANTS
            }
        if all(type(copy) is Tensor for copy in copies.values()):  # not a tracer's stand-ins
            self._on_devices[device] = copies

    @property
    def _filters(self) -> Tensor:
        return kernels.joined_bands(self._strips)

    def _sum_bands(self, power: Tensor) -> Tensor:
        """`[frames, bins]` to `[bands, frames]`."""
        if not needs_torch_ops(power):
            return kernels.sum_bands(self._strips, power.T)
        # On a GPU, one product costs less than a launch for each strip.
        filters = self._constant("_filters", power.device)
        return kernels.product(filters, power.T[: filters.shape[1]])

    def _prepare(self, frames: Tensor, out: Tensor | None) -> Tensor:
        """The first step on `[..., n_fft]` frames, which must not change unless they are `out`."""
        raise NotImplementedError

    def _features(self, frames: Tensor) -> Tensor:
        """Prepared `[frames, n_fft]`, which may be overwritten, to `[bins, frames]`."""
        raise NotImplementedError

    @property
    def _floor_ratio(self) -> float | None:
        """The share of its clip's largest value to which each value of `_features` is raised."""
        return None

    def _finish(self, features: Tensor) -> Tensor:
        """The steps that follow the floor. They may overwrite `features`."""
        return features

    @property
    def _silence(self) -> Tensor:
        """`[bins, 1]`: the features of a clip of zeros."""
        if self._known_silence is not None:
            return self._known_silence
        silence = self._finish(self._features(self._window.new_zeros((1, self._framing.n_fft))))
        if not needs_torch_ops(silence) and type(silence) is Tensor:  # not a tracer's stand-in
            self._known_silence = silence
        return silence

    def _compute(self, rows: Tensor, lengths: Tensor, layout: FeatureLayout) -> Tensor:
        """`[rows, bins, width]` of padded one-axis clips, in a way that any device can follow."""
        framing, padding = self._framing, self._constant("_silence", rows.device)
        steps = torch.arange(layout.width, device=rows.device)
        counts = framing.counts(lengths)[:, None]
        if len(rows) and framing.counts(rows.shape[1]):
            frames = framing.batch_frames(rows, lengths)
            used = torch.arange(frames.shape[1], device=rows.device) < counts
            if rows.requires_grad:  # a frame of padding may have no finite gradient
                frames = torch.where(used[..., None], frames, 0)
            features = self._features(self._prepare(frames, None).flatten(0, 1))
            if (ratio := self._floor_ratio) is not None:
                peaks = torch.where(used, features.amax(0).view_as(used), 0).amax(1)
                floors = peaks * ratio
                features = torch.maximum(features, floors[:, None].expand_as(used).flatten())
                padding = self._finish(floors.repeat(len(features), 1)).T[..., None]
            features = self._finish(features).unflatten(1, used.shape).transpose(0, 1)
        else:
            features = padding.new_zeros(len(rows), len(padding), 0)
        if features.shape[-1] != layout.width:
            features = torch.nn.functional.pad(features, (0, layout.width - features.shape[-1]))
        if layout.value is None:
            return torch.where(steps < counts[..., None], features, padding)
        real = steps < framing.lengths(lengths)[:, None, None]
        if layout.normalize:
            features = kernels.normalized(features, real)
        return torch.where(real, features, layout.value)

    def _write(self, clips: Sequence[Tensor], out: NDArray[Any], layout: FeatureLayout) -> None:
        """Fill `[clips, bins, width]` from one-axis CPU clips, computing no frame of padding."""
        framing, value = self._framing, layout.value
        counts = [framing.counts(clip.shape[0]) for clip in clips]
        size = max(1, kernels.BLOCK_SAMPLES // framing.n_fft)
        silence = self._silence.numpy() if value is None else value
        for rows in _groups(counts, size):
            sizes = [counts[row] for row in rows]
            blocks = framing.blocks([clips[row] for row in rows], sizes, size, self._prepare)
            parts = [self._features(block) for block in blocks]
            joined = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
            spans = list(pairwise(accumulate(sizes, initial=0)))
            floors = self._raise_to_floors(joined, spans)
            fills = [silence] * len(rows) if floors is None or value is not None else floors
            features = self._finish(joined)
            values = features.numpy()
            for row, (start, end), fill in zip(rows, spans, fills):
                count = end - start if value is None else framing.lengths(clips[row].shape[0])
                count = min(count, layout.width)
                if layout.normalize:
                    own = features[:, start : start + count]
                    out[row, :, :count] = kernels.normalized(own).numpy()
                else:
                    out[row, :, :count] = values[:, start : start + count]
                out[row, :, count:] = fill
        for row, count in enumerate(counts):
            if not count:
                out[row] = silence

    def _raise_to_floors(self, features: Tensor, spans: list[tuple[int, int]]) -> Any:
        """Raise each clip's frames in place. Gives `[clips, bins, 1]`: silence at each floor."""
        if (ratio := self._floor_ratio) is None:
            return None
        values = features.numpy()
        peaks = np.maximum.reduceat(values.max(0), [start for start, _ in spans])
        floors = torch.from_numpy(peaks) * ratio
        each_frame = np.repeat(floors.numpy(), [end - start for start, end in spans])
        torch.maximum(features, torch.from_numpy(each_frame), out=features)
        return self._finish(floors.repeat(len(features), 1)).numpy().T[..., None]


def is_batchable(transform: Any) -> TypeGuard[FrameTransform]:
    """Whether the functions here give what calling the transform on each clip would."""
    if not isinstance(transform, FrameTransform):
        return False
    return type(transform).forward is FrameTransform.forward and not has_forward_hooks(transform)


def length_limit(transform: FrameTransform) -> str:
    """The start of an error about a clip that is too long for the transform."""
    most = transform._framing.max_samples or 0
    seconds = most / (expected_rate(transform) or 1)
    return f"{type(transform).__name__} takes clips of at most {seconds:g} s ({most:,} samples)"


def cpu_features(
    transform: FrameTransform,
    clips: Sequence[Tensor],
    leading: tuple[int, ...],
    layout: FeatureLayout,
    allocate: Callable[[tuple[int, ...], torch.dtype], Tensor] = allocate,
) -> Tensor:
    """The features of CPU clips, in a new tensor whose first axes are `leading`."""
    silence = transform._silence
    out = allocate(layout.shape(leading, len(silence)), silence.dtype)
    if out.numel():
        if clips[0].ndim > 1:
            clips = [channel for clip in clips for channel in clip.flatten(0, -2).unbind()]
        array = numpy_view(out).reshape(-1, *out.shape[-2:])
        transform._write(clips, array.swapaxes(1, 2) if layout.frames_first else array, layout)
    return out


def clip_features(transform: FrameTransform, clip: Tensor, layout: FeatureLayout) -> Tensor:
    """The features of one clip on any device."""
    if needs_torch_ops(clip):
        lengths = torch.full((1,), clip.shape[-1], device=clip.device)
        return _on_device(transform, clip[None], lengths, layout)[0]
    return cpu_features(transform, [clip], clip.shape[:-1], layout)


def batch_features(
    transform: FrameTransform, waveforms: Tensor, lengths: Tensor, layout: FeatureLayout
) -> PaddedBatch:
    """The features of what `as_waveforms` gives."""
    framing = transform._framing
    if framing.max_samples and waveforms.shape[-1] > framing.max_samples:
        reason = f"{length_limit(transform)}, and one in this batch is longer. {SPLIT_ADVICE}"
        require(lengths <= framing.max_samples, reason)
        waveforms = waveforms[..., : framing.max_samples]
    if needs_torch_ops(waveforms):
        data = _on_device(transform, waveforms, lengths, layout)
    else:
        clips = [clip[..., :size] for clip, size in zip(waveforms.unbind(), lengths.tolist())]
        data = cpu_features(transform, clips, waveforms.shape[:-1], layout)
    return PaddedBatch(data, framing.lengths(lengths), dim=layout.dim)


def _on_device(
    transform: FrameTransform, waveforms: Tensor, lengths: Tensor, layout: FeatureLayout
) -> Tensor:
    leading = waveforms.shape[:-1]
    sizes = lengths.view(-1, *[1] * (len(leading) - 1)).expand(leading).flatten()
    features = transform._compute(waveforms.flatten(0, -2), sizes, layout)
    if layout.frames_first:
        features = features.transpose(1, 2)
    return features.reshape(*leading, *features.shape[1:]).contiguous()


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
