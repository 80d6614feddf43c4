"""`SpecAugment`: random masks that never touch padding."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from padcollate._util.checks import check_choice, check_int, check_positive
from padcollate.audio.features.waveform import checked_lengths
from padcollate.errors import AudioError
from padcollate.fields import dtypes
from padcollate.results import PaddedBatch


class SpecAugment(torch.nn.Module):
    """Mask random bands of time and frequency, with torchaudio's options.

    >>> augment = SpecAugment(n_time_masks=2, time_mask_param=20, n_freq_masks=2, freq_mask_param=8)
    >>> augment(torch.randn(40, 100)).shape
    torch.Size([40, 100])

    It takes `[..., bins, frames]` features, a `PaddedBatch` of them, or a batch and its `lengths`.
    A `PaddedBatch` may also be `[..., frames, bins]`; for a tensor, `frames_first=True` says so.
    Masks lie within each clip's own frames, and hold that clip's mean or, with `zero_masking`, 0.
    `p` caps a time mask as a share of the clip. After `eval()` it changes nothing.

    It draws from torch's global generator, which a DataLoader seeds for each worker and epoch.
    The masks repeat after `torch.manual_seed`.
    """

    _frames_first = False

    def __init__(
        self,
        n_time_masks: int,
        time_mask_param: int,
        n_freq_masks: int,
        freq_mask_param: int,
        *,
        iid_masks: bool = True,
        p: float = 1.0,
        zero_masking: bool = False,
        frames_first: bool = False,
    ) -> None:
        super().__init__()
        self._time_masks = check_int("n_time_masks", n_time_masks, least=0)
        self._time_width = check_int("time_mask_param", time_mask_param, least=0)
        self._freq_masks = check_int("n_freq_masks", n_freq_masks, least=0)
        self._freq_width = check_int("freq_mask_param", freq_mask_param, least=0)
        self._share = check_positive("p", p, or_zero=True)
        if self._share > 1:
            raise ValueError(f"p is a share of the clip, so at most 1, not {p}.")
        self._independent = bool(iid_masks)
        self._zero = bool(zero_masking)
        check_choice("frames_first", frames_first, (True, False))
        self._frames_first = bool(frames_first)

    def num_frames(self, frames: Any) -> Any:
        """Masking keeps the number of frames."""
        return frames

    def forward(self, features: Any, lengths: Any = None) -> Any:
        """The features with random bands masked, in the form and layout that they came in."""
        if isinstance(features, PaddedBatch):
            data, left = features.data, features.side == "left"
            frames_first = features.axes == (data.ndim - 3,)
            if not frames_first and features.axes != (data.ndim - 2,):
                raise AudioError(
                    "SpecAugment needs [..., bins, frames] or [..., frames, bins] features that "
                    "are padded on their frame axis alone."
                )
            if self._frames_first and not frames_first:
                raise AudioError(
                    "SpecAugment has frames_first=True, and this batch is padded on its last "
                    "axis. Leave the option out: a PaddedBatch knows its own frame axis."
                )
            masked = self._in_layout(data, features.lengths, left, frames_first)
            return type(features)(masked, features.lengths)
        if isinstance(features, np.ndarray):
            features = dtypes.as_tensor(features)
        if not isinstance(features, Tensor):
            raise AudioError(
                f"SpecAugment takes features, not a {type(features).__name__}. "
                'Pass one padded field of the batch, such as batch["audio"].'
            )
        lengths = None if lengths is None else torch.as_tensor(lengths)
        return self._in_layout(features, lengths, False, self._frames_first)

    def _in_layout(
        self, data: Tensor, lengths: Tensor | None, left: bool, frames_first: bool
    ) -> Tensor:
        if data.ndim < 2 + (lengths is not None) or not data.is_floating_point():
            axes = "frames, bins" if frames_first else "bins, frames"
            raise AudioError(
                f"SpecAugment takes float [..., {axes}] features, not {data.dtype} "
                f"{list(data.shape)}. Apply it after a spectrogram."
            )
        if frames_first:
            return self._masked(data.mT, lengths, left).mT.contiguous()
        return self._masked(data, lengths, left)

    def _masked(self, data: Tensor, lengths: Tensor | None, left: bool) -> Tensor:
        *leading, bins, frames = data.shape
        if lengths is None:
            sizes = torch.full((*leading, 1, 1), frames, device=data.device)
        else:
            sizes = checked_lengths(lengths, data, "frames").view(-1, *[1] * (data.ndim - 1))
            sizes = sizes.expand(*leading, 1, 1)
        if not self.training or not data.numel():
            return data
        times = torch.arange(frames, device=data.device) - (frames - sizes if left else 0)
        real = (times >= 0) & (times < sizes)
        longest = (sizes * self._share).floor().clamp(max=self._time_width)
        hidden = self._bands(times, sizes, longest, self._time_masks)
        heights = torch.full_like(sizes, bins)
        rows = torch.arange(bins, device=data.device)[:, None]
        hidden = hidden | self._bands(
            rows, heights, heights.clamp(max=self._freq_width), self._freq_masks
        )
        if self._zero:
            return data.masked_fill(hidden & real, 0)
        total = data.masked_fill(~real, 0).sum((-2, -1), keepdim=True, dtype=torch.float32)
        mean = total / (sizes * bins).clamp(min=1)
        return torch.where(hidden & real, mean.to(data.dtype), data)

    def _bands(self, places: Tensor, sizes: Tensor, widest: Tensor, count: int) -> Tensor:
        """Which `places` fall in `count` random bands, each narrower than `widest`."""
        shape = sizes.shape if self._independent else [1] * sizes.ndim
        width, start = torch.rand(2, count, *shape, device=sizes.device).unbind()
        width = (width * widest).floor()
        start = (start * (sizes - width + 1)).floor()
        return ((places >= start) & (places < start + width)).any(0)
