"""`PadFeatures`: waveforms in, padded features out."""

import dataclasses
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from padcollate._compat.torch_private import needs_torch_ops
from padcollate._util.checks import check_choice, check_int, check_number
from padcollate.audio.features.kaldi import KaldiFbank
from padcollate.audio.features.kernels import normalized
from padcollate.audio.features.probing import Probe, to_tensor
from padcollate.audio.features.spectrogram import (
    MFCC,
    FunctionName,
    LogMel,
    MelSpectrogram,
    Spectrogram,
    WhisperLogMel,
)
from padcollate.audio.features.transform import (
    SPLIT_ADVICE,
    FeatureLayout,
    FrameTransform,
    batch_features,
    clip_features,
    cpu_features,
    is_batchable,
    length_limit,
)
from padcollate.audio.features.waveform import (
    as_waveform,
    as_waveforms,
    check_rate,
    expected_rate,
    require,
)
from padcollate.collate import Bucket, Pad, Rule
from padcollate.collate.registry import register
from padcollate.collate.rules.base import Rounding, rounds_sizes
from padcollate.collate.rules.dense import boundaries_of, padded_width
from padcollate.errors import AudioError, CollateError, ShapeMismatchError
from padcollate.fields.field import Field
from padcollate.results import PaddedBatch
from padcollate.results.base import Result
from padcollate.structure.kinds import RATE_KEYS, Sample
from padcollate.structure.rates import LOST_RATE, pass_rate_on, rate_of

_KINDS: dict[str, type[FrameTransform]] = {
    kind.__name__: kind
    for kind in (Spectrogram, MelSpectrogram, LogMel, MFCC, KaldiFbank, WhisperLogMel)
}


@register("audio_features")
@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class PadFeatures(Rule):
    """Compute each waveform's features, then pad them with the transform's silence.

    >>> from padcollate.audio import LogMel
    >>> rule = PadFeatures(LogMel(8000, n_fft=256, hop_length=80, n_mels=40))
    >>> batch = rule([torch.zeros(8000), torch.zeros(4000)])
    >>> batch.data.shape, batch.lengths
    (torch.Size([2, 40, 101]), tensor([101,  51]))

    It can also be called on a `PaddedBatch` or `RaggedBatch` of waveforms, on any device. Its rate
    is checked if `make_loader` made it from a corpus, with padcollate's rules.

    With `top_db`, `MFCC` and `WhisperLogMel`, silence is each clip's own floor. The transform's
    rate is checked against the one at which `AudioFiles` or `load` read the clip, or else against
    the sample's `sample_rate` field. `Collate.to_config()` can hold padcollate's six
    transforms, unless one has a `window_fn` or hooks. Without a field's name it takes one field.

    Any other callable works too. If it returns a tuple, the first item is used, and `lengths`
    counts all the frames that it returns. It is also run on up to four made-up clips for each
    batch, to learn two things:

    - Its frame axis. A wrong `dim` is an error, even when all clips have one length.
    - Its silence, which does not depend on the batch. That is the median frame of 16,000 zeros, or
      0 where that is not finite. A function that scales each clip by its own spread gives nonsense
      for zeros, so it is padded with what it gives for a pause after noise. One with a floor that
      follows the peak, such as `AmplitudeToDB(top_db=80)`, is padded with each clip's floor.

    Args:
        transform: Gives a waveform's features. padcollate's own transforms run on the whole batch
            at once, and any other callable runs clip by clip.
        dim: The frame axis of the transform's output.
        value: Pad with this number instead of silence.
        multiple_of, boundaries: Round the number of frames up, as `Pad` and `Bucket` do.
        size: A fixed number of frames. A clip with more is an error. This or `boundaries` replaces
            Whisper's 3,000.
        frames_first: Give `[B, frames, bins]`, or `[B, channels, frames, bins]` for clips that have
            a channel axis.
        normalize: Give each bin of each clip mean 0 and variance 1 over the clip's own frames, and
            pad with 0. As in wav2vec2, 1e-7 is added to the variance, so a constant bin is zeros.
    """

    transform: Callable[[Tensor], Any] = dataclasses.field(kw_only=False)
    dim: int = -1
    value: float | None = None
    multiple_of: int | None = None
    boundaries: Sequence[int] | None = None
    size: int | None = None
    frames_first: bool = False
    normalize: bool = False

    _verb = "compute features for"
    _takes_one_field = True
    # Set on each instance. It is no field, since it is not one of the rule's options.
    _padding: ClassVar[Pad]

    def __post_init__(self) -> None:
        if isinstance(self.transform, Mapping):  # as a config holds it
            self._set("transform", _from_config(self.transform))
        if not callable(self.transform) or isinstance(self.transform, type):
            raise TypeError(
                f"transform must be a function of a waveform, such as LogMel(16000), not "
                f"{self.transform!r}."
            )
        self._set("dim", check_int("dim", self.dim, least=None))
        if self.value is not None:
            self._set("value", check_number("value", self.value))
        for flag in ("frames_first", "normalize"):
            check_choice(flag, getattr(self, flag), (True, False))
            self._set(flag, bool(getattr(self, flag)))
        if self.size is not None:
            self._set("size", check_int("size", self.size))
        transform = self.transform
        if self.normalize and is_batchable(transform) and transform._silence.is_complex():
            raise ValueError("normalize needs real features, and power=None gives complex ones.")
        options: dict[str, Any] = {"dim": self.dim, "multiple_of": self.multiple_of}
        options |= {"value": self.value or 0, "size": self.size}
        padding = Pad(**options) if self.boundaries is None else Bucket(self.boundaries, **options)
        self._set("boundaries", getattr(padding, "boundaries", None))
        self._set("_padding", padding)

    def __call__(self, samples: Iterable[Sample]) -> Any:
        """Collate samples, or compute the features of a batch of waveforms where it is."""
        if not isinstance(samples, Result):
            return super().__call__(samples)
        waveforms, lengths = as_waveforms(samples)
        check_rate(self.transform, samples)
        transform, limit = self.transform, self._limit
        if is_batchable(transform) and self.dim in (-1, waveforms.ndim - 1):
            transform._check_scale(waveforms)
            framing, width = transform._framing, waveforms.shape[-1]
            frames = framing.lengths(min(width, framing.max_samples or width))
            if limit and frames > limit:  # it may be that only the padding is over
                counts = framing.lengths(lengths)
                if self.boundaries or not needs_torch_ops(lengths):
                    frames = max(counts.tolist(), default=0)
                else:
                    require(counts <= limit, f"A clip has more frames than size={limit}.")
                    frames = limit
            if not limit or frames <= limit:
                layout = self._layout(transform, frames)
                return batch_features(transform, waveforms, lengths, layout)
        clips = PaddedBatch(waveforms, lengths, dim=-1).unbind()
        return super().__call__(clips).to(waveforms.device)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PadFeatures) or type(other) is not type(self):
            return NotImplemented
        return self._config_options() == other._config_options()

    def __hash__(self) -> int:
        return hash((type(self.transform), self.dim, self.value, self.size))

    def apply(self, field: Field) -> PaddedBatch:
        """The padded features of a field's waveforms."""
        self._check_rates(field)
        clips = _waveforms(field, self.transform)
        if is_batchable(self.transform):
            return self._all_at_once(field, clips, self.transform)
        return self._one_by_one(field, clips)

    def _alters(self) -> bool:
        return True

    def _rounds(self) -> bool:
        return rounds_sizes(self._padding)

    def _roundings(self, shape: Sequence[int]) -> list[Rounding]:
        """In frames, and again in samples. Only our own transforms say where their frames lie."""
        if not is_batchable(self.transform) or not shape:
            return []
        framing, padding = self.transform._framing, self._padding
        in_frames = Rounding(framing.lengths(shape[-1]), self.multiple_of, boundaries_of(padding))
        clips = range(framing.max_samples + 1 if framing.max_samples else 2**62)

        def longest_clip(frames: int) -> int:
            return bisect_right(clips, frames, key=framing.lengths) - 1

        in_samples = Rounding(shape[-1], is_converted=True)
        if in_frames.boundaries:
            steps = tuple(sorted(set(map(longest_clip, in_frames.boundaries))))
            in_samples = in_samples._replace(boundaries=steps)
        if self.multiple_of:
            # Centred frames start one early, so a clip of just so many hops has one frame more.
            hops = self.multiple_of * framing.hop
            shift = max(0, hops - longest_clip(self.multiple_of))
            in_samples = in_samples._replace(multiple_of=hops, shift=shift)
        return [in_frames, in_samples]

    def _empty_value(self, example: Any) -> Any:
        return torch.zeros(*getattr(example, "shape", (0,))[:-1], 0, device="cpu")

    def _config_options(self) -> dict[str, Any]:
        return self._options() | {"transform": _to_config(self.transform) or self.transform}

    def _all_at_once(
        self, field: Field, clips: list[Tensor], transform: FrameTransform
    ) -> PaddedBatch:
        if self.dim not in (-1, clips[0].ndim):
            raise field.error(
                (),
                f"{type(transform).__name__} gives [..., bins, frames], and dim={self.dim}",
                kind=ShapeMismatchError,
                advice="Set dim to their frame axis, -1. frames_first=True gives [frames, bins].",
                fixes={"To put the frames first": {"dim": -1, "frames_first": True}},
            )
        framing, sizes = transform._framing, [clip.shape[-1] for clip in clips]
        if (most := framing.max_samples) and max(sizes) > most:
            raise field.error(
                [position for position, size in enumerate(sizes) if size > most],
                length_limit(transform),
                kind=AudioError,
                detail=lambda position: f"has {sizes[position]:,} samples",
                advice=SPLIT_ADVICE,
            )
        counts = [framing.lengths(size) for size in sizes]
        self._check_limit(field, counts)
        layout = self._layout(transform, max(counts))
        if all(clip.is_cpu and not clip.requires_grad for clip in clips):
            leading = (len(clips), *clips[0].shape[:-1])
            data = cpu_features(transform, clips, leading, layout, field.allocate)
        else:
            device = max(clips, key=Tensor.numel).device  # an absent clip is made on the CPU
            clips = [clip if clip.numel() else clip.to(device) for clip in clips]
            data = field.with_values([clip_features(transform, c, layout) for c in clips]).stack()
        return PaddedBatch(data, torch.tensor(counts, device="cpu"), dim=layout.dim)

    def _one_by_one(self, field: Field, clips: list[Tensor]) -> PaddedBatch:
        features = self._of_each(field, clips)
        shortest = min(range(len(clips)), key=lambda at: clips[at].shape[-1] or float("inf"))
        probe = Probe(self._features, clips[shortest])
        features = self._with_empty_clips(features, features[shortest], probe)
        arrays = field.with_values(features).as_arrays(self._padding)
        dim = self._frame_axis(field, arrays, probe, shortest)
        counts, shape = arrays.lengths(dim), arrays.shapes[0]
        self._check_limit(field, counts)
        width, axis = padded_width(self._padding, max(counts)), dim
        if self.normalize:
            arrays = _normalized(field, arrays, dim)
        if self.frames_first:
            axis = max(len(shape) - 2, 0)
            arrays = field.with_values([values.movedim(dim, axis) for values in arrays.values])
        batch = arrays.as_arrays(self._padding).pad(axis, size=width, value=self.value or 0)
        if self._value is None and min(counts) < width and (silence := probe.silence(dim, shape)):
            for position, count in enumerate(counts):
                row = batch.data[position].movedim(axis, dim)
                frame = silence.beside(row.narrow(dim, 0, count), dim)
                row.narrow(dim, count, width - count).copy_(frame)
        return batch

    def _of_each(self, field: Field, clips: list[Tensor]) -> list[Any]:
        """Each clip's features, or None for an empty clip."""
        features: list[Any] = [None] * len(clips)
        given, stated = field.values, field.nearest(*RATE_KEYS) or [None] * len(clips)
        for position, clip in enumerate(clips):
            if clip.shape[-1]:  # few transforms accept an empty clip
                copy = clip.clone()  # since the transform may work in place
                pass_rate_on(given[position], copy, stated[position])
                try:
                    features[position] = self._features(copy)
                except Exception as error:
                    reason = f"the transform raised {type(error).__name__}: {error}"
                    raise field.error(position, reason) from error
        return features

    def _with_empty_clips(self, features: list[Any], model: Any, probe: Probe) -> list[Any]:
        """Give each empty clip features like `model`, with no frames."""
        if all(found is not None for found in features):
            return features
        nothing = probe.of_zeros if model is None else to_tensor(model)
        if -nothing.ndim <= self.dim < nothing.ndim:
            nothing = nothing.narrow(self.dim, 0, 0)
        return [nothing if found is None else found for found in features]

    def _features(self, clip: Tensor) -> Any:
        found = self.transform(clip)
        # Some of torchaudio's transforms return the lengths too.
        if isinstance(found, tuple) and isinstance(found[0], Tensor):
            return found[0]
        return found

    def _frame_axis(self, field: Field, arrays: Field, probe: Probe, probed: int) -> int:
        """`dim` as a positive axis, once it is known to be the one that follows a clip's length."""
        rank, varying = arrays.ndim, arrays.varying_axes()
        dim = self.dim % rank if -rank <= self.dim < rank else None
        # Clips of one length, whether or not beside empty ones, hide which axis would vary.
        if rank > 1 and len({shape for shape in arrays.shapes if all(shape)}) == 1:
            found = probe.frame_axes(arrays.shapes[probed])
            if found and dim not in found:
                varying = found
        if dim is not None and set(varying) <= {dim}:
            return dim
        shapes = " and ".join(map(str, sorted(set(arrays.shapes))[:2]))
        is_clear = len(varying) == 1
        raise field.error(
            (),
            f"the transform gives shapes such as {shapes}, and dim={self.dim}",
            kind=ShapeMismatchError,
            advice=f"Set dim to their frame axis{f': dim={varying[0]}' if is_clear else ''}.",
            fixes={"To pad that axis": {"dim": varying[0]}} if is_clear else None,
        )

    @property
    def _value(self) -> float | None:
        """The number to pad with, or None for silence."""
        if self.value is None and self.normalize:
            return 0
        return self.value

    @property
    def _limit(self) -> int | None:
        """The most frames that a clip may have."""
        limits = (self.size, self.boundaries[-1] if self.boundaries else None)
        return min(filter(None, limits), default=None)

    def _layout(self, transform: FrameTransform, longest: int) -> FeatureLayout:
        if self._limit is None:
            longest = transform._framing.fixed_width or longest
        return FeatureLayout(
            padded_width(self._padding, longest), self._value, self.normalize, self.frames_first
        )

    def _check_limit(self, field: Field, counts: Sequence[int]) -> None:
        limit, most = self._limit, max(counts)
        if limit is None or most <= limit:
            return
        long = [position for position, count in enumerate(counts) if count > limit]
        if limit != self.size:
            raise field.error(long, f"the last boundary is {limit} frames. Add one of {most}")
        raise field.error(
            long,
            f"size is {limit} frames",
            kind=ShapeMismatchError,
            detail=lambda position: f"has {counts[position]} frames",
            advice="Raise size, or crop the waveforms first.",
            fixes={"To make room": {"size": most + -most % (self.multiple_of or 1)}},
        )

    def _check_rates(self, field: Field) -> None:
        if (wanted := expected_rate(self.transform)) is None:
            return
        # The rate at which each clip was read counts before the one that its sample states.
        waveforms = field.values
        stated = field.nearest(*RATE_KEYS) or [None] * len(waveforms)
        rates = [rate_of(waveform, wanted) or rate for waveform, rate in zip(waveforms, stated)]
        odd = [i for i, rate in enumerate(rates) if rate is not None and rate != wanted]
        if odd:
            raise field.error(
                odd,
                f"the transform is for {wanted} Hz",
                kind=AudioError,
                detail=lambda position: f"is at {rates[position]} Hz",
                advice=f"Resample with AudioFiles(..., sample_rate={wanted}), or build the "
                f"transform for the audio's rate. {LOST_RATE}",
            )


def _to_config(transform: Any) -> dict[str, Any] | None:
    """The name and options that `_from_config` makes the same transform from, if there are any."""
    name = type(transform).__name__
    if _KINDS.get(name) is not type(transform) or not is_batchable(transform):
        return None
    description = {"name": name, **transform._shown}
    if isinstance(description.get("window_fn"), FunctionName):
        return None
    # A transform from an older pickle does not list its window among its options.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rebuilt = _from_config(description)
    if torch.equal(transform._window, rebuilt._window):
        return description
    return None


def _from_config(description: Mapping[str, Any]) -> FrameTransform:
    """The transform that `_to_config` gave this for."""
    options = dict(description)
    name = options.pop("name", None)
    check_choice("The transform's name", name, tuple(_KINDS))
    return _KINDS[name](**options)


def _normalized(field: Field, arrays: Field, dim: int) -> Field:
    dtype = arrays.dtype
    if not dtype.is_floating_point:
        reason = f"normalize needs real floats, and the transform gives {dtype}"
        raise field.error((), reason, advice="Leave normalize out, or return floats.")
    wide = torch.promote_types(dtype, torch.float32)
    clips = [normalized(values.to(wide).movedim(dim, -1)) for values in arrays.values]
    clips = [values.movedim(-1, dim).to(dtype) for values in clips]
    return field.with_values(clips).as_arrays(Pad(dim=dim))


def _waveforms(field: Field, transform: Any) -> list[Tensor]:
    clips = []
    for position, value in enumerate(field.values):
        try:
            clips.append(as_waveform(value))
            if isinstance(transform, FrameTransform):
                transform._check_scale(clips[-1])
        except CollateError as error:
            raise field.error(
                position,
                "a waveform is malformed",
                kind=AudioError,
                advice=str(error),
                fixes={"If this field is not audio": "keep"},
            ) from None
    channels = [clip.shape[:-1] for clip in clips]
    if len(set(channels)) > 1:
        field.require_same(
            "number of channels",
            channels,
            kind=ShapeMismatchError,
            shown=[str(list(clip.shape)) for clip in clips],
            advice="Mix them down, as AudioFiles(..., mono=True) does.",
        )
    return clips
