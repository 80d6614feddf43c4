"""`PackedRows`: several samples to a row."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from padcollate.errors import ShapeMismatchError
from padcollate.results import outputs
from padcollate.results.base import Result, running_total, sample_axes


class _Packed(NamedTuple):
    data: Tensor
    segment_ids: Tensor
    position_ids: Tensor
    lengths: Tensor


class PackedRows(Result, _Packed):  # type: ignore[misc]
    """The result of `PackRows`: samples laid end to end in R rows of capacity C.

    Attributes:
        data: The `[R, C, ...]` rows, padded at their ends.
        segment_ids: An int64 `[R, C]` tensor that numbers the samples in each row from 1, and is 0
            on padding.
        position_ids: An int64 `[R, C]` tensor of positions that restart at each sample.
        lengths: An int64 `[B]` tensor with the length of each sample.
    """

    __slots__ = ()

    @property
    def cu_seqlens(self) -> Tensor:
        """The int32 `[B + 1]` boundaries of the samples in `data[segment_ids > 0]`."""
        return running_total(self.lengths).to(torch.int32)

    def attention_mask(self, *, causal: bool = True, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return an additive `[R, 1, C, C]` mask under which each sample attends only to itself.

        The mask is 0 where attention is allowed, and the lowest value of `dtype` elsewhere. With
        `causal`, a token cannot attend to later tokens either. Raises `ValueError` unless `dtype`
        is a floating-point type.
        """
        if not dtype.is_floating_point:
            raise ValueError(f"An additive mask needs a floating-point dtype, not {dtype}.")
        ids = self.segment_ids
        # Padding attends to padding, because a fully masked row would give NaN.
        allowed = ids[:, None, :, None] == ids[:, None, None, :]
        if causal:
            allowed = allowed.tril()
        mask = torch.full(allowed.shape, torch.finfo(dtype).min, dtype=dtype, device=ids.device)
        return mask.masked_fill_(allowed, 0)

    def with_data(
        self, output: Tensor, lengths: Any = None, *, dim: int | None = None
    ) -> "PackedRows":
        """Return a model's `output` for these rows as `PackedRows`, so that it can be unbound.

        `dim` is the axis of a row that holds its tokens, and is moved to the front. A row's samples
        lie side by side, so that axis may not change size, and new `lengths` are refused.
        """
        outputs.check_tensor(output, 2)
        (axis,) = sample_axes(0 if dim is None else dim, output.ndim - 1)
        rows, capacity = self.segment_ids.shape
        if output.shape[0] != rows:
            raise ShapeMismatchError(
                f"The batch has {rows} rows, and the output has shape {list(output.shape)}."
            )
        if output.shape[axis + 1] != capacity:
            advice = "neighbouring samples have been mixed: pad them instead of packing them"
            raise outputs.resized([capacity], [output.shape[axis + 1]], advice)
        if lengths is not None:
            raise ShapeMismatchError("Packed samples cannot change length. Leave lengths out.")
        return type(self)(output.movedim(axis + 1, 1), *tuple(self)[1:])

    def unbind(self) -> list[Tensor]:
        """Return the samples as a list, in their original order and without padding."""
        # Slices, because older torch cannot index uint16 with a mask.
        used = (self.segment_ids > 0).sum(1).tolist()
        joined = torch.cat([row[:count] for row, count in zip(self.data, used)])
        return list(joined.split(self.lengths.tolist()))
