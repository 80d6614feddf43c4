"""How a batch of features is laid out and normalized."""

from dataclasses import dataclass

import torch
from torch import Tensor

# Added to the variance, as wav2vec2's extractor does, so that a constant bin gives zeros.
_EPSILON = 1e-7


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
        return (*leading, self.width, bins) if self.frames_first else (*leading, bins, self.width)

    @property
    def dim(self) -> int:
        """The frame axis."""
        return -2 if self.frames_first else -1


def normalized(features: Tensor, real: Tensor | None = None) -> Tensor:
    """Mean 0 and variance 1 along the last axis, over the frames that `real` marks."""
    # Without this shift, the rounding error in a constant bin's mean would be magnified.
    shifted = features - features[..., :1].detach()
    if real is None:
        count: Tensor | int = max(features.shape[-1], 1)
        centered = shifted.sub_(shifted.sum(-1, keepdim=True) / count)
    else:
        count = real.sum(-1, keepdim=True).clamp(min=1)
        mean = torch.where(real, shifted, 0).sum(-1, keepdim=True) / count
        centered = torch.where(real, shifted - mean, 0)
    variance = centered.square().sum(-1, keepdim=True) / count
    return centered * (variance + _EPSILON).rsqrt()
