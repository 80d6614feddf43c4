"""Dtypes across NumPy and torch, and casts that lose nothing but float rounding."""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padcollate.results.base import holds

_WIDE = (torch.int64, torch.uint64, torch.float32, torch.float64, torch.complex128)


@functools.lru_cache(maxsize=256)
def from_numpy(dtype: np.dtype[Any]) -> torch.dtype | None:
    """The matching torch dtype, ignoring byte order, or None if torch has none."""
    found = getattr(torch, dtype.name, None) if dtype.kind in "biufc" else None
    if isinstance(found, torch.dtype):
        return found
    return None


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


def is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex or dtype is torch.bool)


def as_tensor(value: Tensor | NDArray[Any]) -> Tensor:
    """A tensor of an array's values, copied only where torch cannot share the memory."""
    if isinstance(value, Tensor):
        return value
    shareable = value.flags.writeable and value.flags.aligned and value.dtype.isnative
    if not shareable or any(step < 0 or step % value.itemsize for step in value.strides):
        value = np.array(value, dtype=value.dtype.newbyteorder("="), order="C")
    # View it by name: NumPy keeps C's long long and long distinct, and torch knows only one.
    return torch.from_numpy(value.view(value.dtype.name))


def of(array: Tensor | NDArray[Any]) -> torch.dtype | None:
    if isinstance(array, Tensor):
        return array.dtype
    return from_numpy(array.dtype)


def exact(arrays: Collection[Tensor | NDArray[Any]], value: complex = 0) -> torch.dtype | None:
    """A dtype to offer that holds `value` and all of these arrays unchanged, if there is one."""
    # An empty array has no values to preserve, and its dtype is often just the default.
    tensors = [as_tensor(a) for a in arrays if 0 not in a.shape] or list(map(as_tensor, arrays))
    found = {tensor.dtype for tensor in tensors}
    widest = max(found, key=lambda dtype: (dtype.itemsize, name(dtype)))
    # One of several narrow dtypes may hold this batch only by chance.
    own = [widest] if len(found) == 1 or widest.itemsize >= 4 else []
    for dtype in dict.fromkeys([*own, *_WIDE]):
        takes_all = all(torch.can_cast(own, dtype) for own in found)
        if takes_all and holds(dtype, value) and all(_survives(t, dtype) for t in tensors):
            return dtype
    return None


def stored(tensor: Tensor) -> Tensor:
    """A view with each stored value once, since an expanded tensor may be too large to copy."""
    return tensor.detach()[tuple(slice(None if step else 1) for step in tensor.stride())]


def _survives(tensor: Tensor, dtype: torch.dtype) -> bool:
    if tensor.dtype is dtype or tensor.is_meta:
        return True
    tensor = stored(tensor)
    there = cast(tensor, dtype)
    back = None if there is None else cast(there, tensor.dtype)
    return back is not None and bool(((back == tensor) | (tensor != tensor)).all())


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor | None:
    """`tensor` as `dtype`, or None if that would overflow or lose a fraction."""
    if tensor.dtype is dtype:
        return tensor
    if tensor.is_complex() and not dtype.is_complex:
        if tensor.imag.any():
            return None
        return cast(tensor.real.contiguous(), dtype)
    result = tensor.to(dtype)
    if not tensor.numel() or tensor.dtype is torch.bool:
        return result
    if dtype.is_floating_point or dtype.is_complex:
        if _stays_finite(tensor, result):
            return result
        return None
    if _fits_integers(tensor, dtype):
        return result
    return None


def _stays_finite(tensor: Tensor, result: Tensor) -> bool:
    if _limits(tensor.dtype)[1] <= _limits(result.dtype)[1] or result.isfinite().all():
        return True
    return not (tensor.isfinite() & ~result.isfinite()).any()


def _fits_integers(tensor: Tensor, dtype: torch.dtype) -> bool:
    source_min, source_max = _limits(tensor.dtype)
    low, high = _limits(dtype)
    if tensor.is_floating_point():
        if not (tensor.frac() == 0).all():
            return False
    elif low <= source_min and source_max <= high:
        return True
    elif not tensor.dtype.is_signed:
        # torch cannot reduce wide unsigned types. A value that overflows int64 here fits no other
        # integer type either.
        tensor, low = tensor.to(torch.int64), 0
    return low <= tensor.min().item() and tensor.max().item() <= high


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype is torch.bool:
        return 0, 1
    info = torch.finfo(dtype) if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype)
    return info.min, info.max
