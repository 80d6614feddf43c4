"""Reduce each sample over its real entries."""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from padcollate._util.checks import check_choice

How = Literal["mean", "sum", "max"]


def pool_padded(data: Tensor, real: Tensor, dims: list[int], how: How) -> Tensor:
    """`real` is a mask that broadcasts to `data`, and `dims` are the axes to reduce."""

    def largest(values: Tensor, lowest: float) -> Tensor:
        if not all(values.shape[dim] for dim in dims):
            return values.sum(dims, dtype=values.dtype)
        return torch.where(real, values, lowest).amax(dims)

    # Use `where`, since multiplying by the mask would let NaN or infinity in the padding through.
    return _pool(data, how, real.sum(dims), lambda v: torch.where(real, v, 0).sum(dims), largest)


def pool_ragged(values: Tensor, owners: Tensor, lengths: Tensor, how: How) -> Tensor:
    """`values` are joined on axis 0, and `owners` gives the sample of each."""
    shape, column = (len(lengths), *values.shape[1:]), (-1, *[1] * (values.ndim - 1))

    def total(values: Tensor) -> Tensor:
        # The entries are added one by one, so in float32 a long clip would lose three digits.
        if _is_inexact(values):
            values = values.to(_precise(values))
        return values.new_zeros(shape).index_add(0, owners, values)

    def largest(values: Tensor, lowest: float) -> Tensor:
        index = owners.reshape(column).expand_as(values)
        return values.new_full(shape, lowest).scatter_reduce(0, index, values, "amax")

    return _pool(values, how, lengths.reshape(column), total, largest)


def _pool(
    data: Tensor,
    how: How,
    counts: Tensor,
    total: Callable[[Tensor], Tensor],
    largest: Callable[[Tensor, float], Tensor],
) -> Tensor:
    check_choice("how", how, ("mean", "sum", "max"))
    inexact = _is_inexact(data)
    if how == "mean" and not inexact:
        return (total(data.to(_precise(data))) / counts.clamp(min=1)).float()
    if data.dtype is torch.uint64 or (how == "max" and data.is_complex()):
        raise TypeError(f"torch cannot take the {how} of {data.dtype}. Cast it first, with to().")
    # Widen the data: half precision would overflow, and torch cannot reduce most narrow integers.
    wide = data.to(
        torch.int64 if not inexact else torch.float32 if data.itemsize < 4 else data.dtype
    )
    if how == "max":
        found = largest(wide, -math.inf if inexact else torch.iinfo(torch.int64).min)
        return torch.where(counts > 0, found, 0).to(data.dtype)
    found = total(wide) / counts.clamp(min=1) if how == "mean" else total(wide)
    if inexact:
        return found.to(data.dtype)
    return found


def _is_inexact(data: Tensor) -> bool:
    return data.is_floating_point() or data.is_complex()


def _precise(data: Tensor) -> torch.dtype:
    if data.device.type == "mps":  # it has no float64
        if data.is_complex():
            return torch.complex64
        return torch.float32
    if data.is_complex():
        return torch.complex128
    return torch.float64
