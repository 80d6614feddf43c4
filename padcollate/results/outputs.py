"""Check that a model's output, and any new lengths, fit the batch that went in."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from padcollate._compat.torch_private import needs_torch_ops
from padcollate.errors import DtypeMismatchError, ShapeMismatchError
from padcollate.results.base import sample_axes


def _can_read(lengths: Tensor) -> bool:
    """Whether its values can be read with no wait for a device, and no harm to a tracer."""
    return type(lengths) is Tensor and not needs_torch_ops(lengths)


def check_tensor(output: Any, least_axes: int) -> None:
    if not isinstance(output, Tensor):
        raise TypeError(
            f"with_data takes a tensor, not a {type(output).__name__}. Of a model's several "
            "outputs pass one, such as output.last_hidden_state or output[0]."
        )
    if output.ndim < least_axes:
        raise ShapeMismatchError(
            f"The output has shape {list(output.shape)}, with no axis left for the samples' "
            "lengths. An output that is already pooled needs no with_data."
        )


def axes_in(
    shape: Sequence[int], axes: tuple[int, ...], dim: int | Sequence[int] | None
) -> tuple[int, ...]:
    """The varying axes of output samples that have this shape. In the input they were `axes`."""
    if dim is None and max(axes) >= len(shape):
        raise ShapeMismatchError(
            f"The varying axis was axis {max(axes)} of a sample, and in the output a sample has "
            f"shape {list(shape)}. Say where it is now, as in dim=-1."
        )
    return sample_axes(axes if dim is None else dim, len(shape))


def check_no_new_channels(data: Tensor, output: Tensor) -> None:
    """An embedding puts its new axis last. Other layers differ, and sizes may agree by chance."""
    are_token_ids = data.dtype in (torch.int32, torch.int64)
    if data.ndim == 2 and output.ndim > 2 and not are_token_ids:
        raise ShapeMismatchError(
            f"The batch was [B, time], and the output has shape {list(output.shape)}, so its "
            "channels may come before time or after it. Say where time is: dim=-1 after a "
            "convolution, or dim=0 after a linear or recurrent layer."
        )


def resized(before: Sequence[int], after: Sequence[int], advice: str) -> ShapeMismatchError:
    return ShapeMismatchError(
        f"The varying axis had size {list(before)}, and in the output it has {list(after)}. If it "
        f"has moved, say where with dim=. If it was resized, as by a stride, {advice}."
    )


def as_lengths(given: Any, old: Tensor) -> Tensor:
    lengths = given if isinstance(given, Tensor) else torch.as_tensor(given, device=old.device)
    if lengths.is_floating_point() or lengths.dtype is torch.bool:
        raise DtypeMismatchError(
            f"lengths must be whole numbers, not {lengths.dtype}. Divide with // in place of /."
        )
    if lengths.shape != old.shape:
        raise ShapeMismatchError(
            f"lengths has shape {list(lengths.shape)}, and the batch's own has {list(old.shape)}."
        )
    return lengths.long()


def check_fit(lengths: Tensor, sizes: Sequence[int]) -> None:
    """No sample may be longer than the padded axes, which have these `sizes`."""
    if not _can_read(lengths) or not lengths.numel():
        return
    for column, size in zip(lengths.reshape(-1, len(sizes)).T.tolist(), sizes):
        if min(column) < 0 or max(column) > size:
            raise ShapeMismatchError(
                f"The lengths run from {min(column)} to {max(column)}, and the padded axis has "
                f"size {size}. After a stride or a cut, give the new lengths: "
                "batch.with_data(output, lengths)."
            )


def check_axis(old: Tensor, before: int, new: Tensor, shape: Sequence[int], axis: int) -> None:
    """A sample that filled the padded axis before a stride should also fill it afterwards."""
    if not (_can_read(old) and _can_read(new) and old.numel()) or old.max() != before:
        return
    longest = int(new.max())
    if longest != shape[axis] and longest in shape:
        raise ShapeMismatchError(
            f"The longest new length is {longest}. That fits axis {shape.index(longest)} of the "
            f"output's samples, whose shape is {list(shape)}, and not axis {axis}, which was "
            f"padded. Say which is meant, as in dim={shape.index(longest)}."
        )


def check_total(lengths: Tensor, size: int) -> None:
    """The samples must fill the joined axis, which has this `size`."""
    if not _can_read(lengths):
        return
    each = lengths.tolist()
    if sum(each) != size or min(each, default=0) < 0:
        raise ShapeMismatchError(
            f"The lengths add up to {sum(each)}, the smallest is {min(each, default=0)}, and the "
            f"joined axis has size {size}. Give the new lengths: batch.with_data(output, lengths)."
        )
