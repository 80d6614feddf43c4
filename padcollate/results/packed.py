"""`PackedRows`: several samples to a row."""

from typing import NamedTuple

import torch
from torch import Tensor

from padcollate.results.base import Result, running_total


class _Packed(NamedTuple):
    data: Tensor
    segment_ids: Tensor
    position_ids: Tensor
    lengths: Tensor


class PackedRows(Result, _Packed):  # type: ignore[misc]
    """Samples laid end to end in `[R, C, ...]` rows.

    `segment_ids` numbers the samples of each row from 1, and is 0 on padding. `position_ids`
    starts again at each sample. `lengths` has one entry per sample.
    """

    __slots__ = ()

    @property
    def cu_seqlens(self) -> Tensor:
        """int32 `[B + 1]` sample boundaries in `data[segment_ids > 0]`."""
        return running_total(self.lengths).to(torch.int32)

    def attention_mask(self, *, causal: bool = True, dtype: torch.dtype = torch.float32) -> Tensor:
        """An additive `[R, 1, C, C]` mask that keeps each sample to itself."""
        if not dtype.is_floating_point:
            raise ValueError(f"An additive mask needs a floating-point dtype, not {dtype}.")
        ids = self.segment_ids
        # Padding attends to padding: a row of the mask with nothing allowed gives NaN.
        allowed = ids[:, None, :, None] == ids[:, None, None, :]
        if causal:
            allowed = allowed.tril()
        mask = torch.full(allowed.shape, torch.finfo(dtype).min, dtype=dtype, device=ids.device)
        return mask.masked_fill_(allowed, 0)

    def unbind(self) -> list[Tensor]:
        """The samples, in their order."""
        # Slices, because older torch cannot index uint16 with a mask.
        used = (self.segment_ids > 0).sum(1).tolist()
        joined = torch.cat([row[:count] for row, count in zip(self.data, used)])
        return list(joined.split(self.lengths.tolist()))
