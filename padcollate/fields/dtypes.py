"""Dtypes across NumPy and torch, and casts that lose nothing but float rounding."""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@functools.lru_cache(maxsize=256)
def from_numpy(dtype: np.dtype[Any]) -> torch.dtype | None:
    """torch's counterpart in any byte order, if it has one."""
    found = getattr(torch, dtype.name, None) if dtype.kind in "biufc" else None
    return found if isinstance(found, torch.dtype) else None


def parse(dtype: Any) -> torch.dtype:
    """Accept `torch.float32`, `np.float32` or `"float32"`."""
    found = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if isinstance(found, np.dtype) or (isinstance(found, type) and issubclass(found, np.generic)):
        found = from_numpy(np.dtype(found))
    if not isinstance(found, torch.dtype):
        raise ValueError(f"dtype must be a torch dtype such as torch.float32, not {dtype!r}.")
    return found


def name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_tensor(value: Tensor | NDArray[Any]) -> Tensor:
    """A tensor of an array's values, copied only where torch cannot share the memory."""
    if isinstance(value, Tensor):
        return value
    shareable = value.flags.writeable and value.flags.aligned and value.dtype.isnative
    if not shareable or any(step < 0 or step % value.itemsize for step in value.strides):
        value = np.array(value, dtype=value.dtype.newbyteorder("="), order="C")
    # By name, because C's long long and long are distinct types that torch does not both know.
    return torch.from_numpy(value.view(value.dtype.name))


def common(dtypes: Collection[torch.dtype]) -> torch.dtype:
    """A dtype to offer for samples that have these."""
    signed = [d if d.is_signed or d.itemsize == 1 else torch.int64 for d in dtypes]
    wide = functools.reduce(torch.promote_types, signed)
    mixed = len({d.is_floating_point for d in dtypes}) > 1
    return torch.promote_types(wide, torch.float32) if mixed else wide


def exact(arrays: Collection[Tensor | NDArray[Any]]) -> torch.dtype:
    """`common`, but wide enough not to round these arrays' integers."""
    tensors = list(map(as_tensor, arrays))
    dtype = common({tensor.dtype for tensor in tensors})
    integers = [t for t in tensors if not (t.is_floating_point() or t.is_complex() or t.is_meta)]
    if dtype is torch.float32 and any((t.double().abs() > 2**24).any() for t in integers):
        return torch.float64
    return dtype


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor | None:
    """`tensor` as `dtype`, or None if that would overflow or lose a fraction."""
    if tensor.dtype is dtype:
        return tensor
    if tensor.is_complex() and not dtype.is_complex:
        return None if tensor.imag.any() else cast(tensor.real, dtype)
    result = tensor.to(dtype)
    if not tensor.numel() or tensor.dtype is torch.bool:
        return result
    source_min, source_max = _limits(tensor.dtype)
    low, high = _limits(dtype)
    if dtype.is_floating_point or dtype.is_complex:
        if source_max <= high or result.isfinite().all():
            return result
        return None if (tensor.isfinite() & ~result.isfinite()).any() else result
    if tensor.is_floating_point():
        if not (tensor.frac() == 0).all():
            return None
    elif low <= source_min and source_max <= high:
        return result
    elif not tensor.dtype.is_signed:
        # torch cannot reduce wide unsigned types. What wraps round here fits no other type.
        tensor, low = tensor.to(torch.int64), 0
    return result if low <= tensor.min().item() and tensor.max().item() <= high else None


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype is torch.bool:
        return 0, 1
    info = torch.finfo(dtype) if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype)
    return info.min, info.max
