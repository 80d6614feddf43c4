"""The pad value, checked against the dtype that must hold it."""

import cmath
import functools

import torch

from padcollate.errors import DtypeMismatchError


def holds(dtype: torch.dtype, value: complex) -> bool:
    """Whether `dtype` can hold `value`, float rounding aside."""
    if value.imag and not dtype.is_complex:
        return False
    if dtype.is_floating_point or dtype.is_complex:
        parts = (value.real, value.imag)
        return all(
            abs(part) <= torch.finfo(dtype).max
            or (isinstance(part, float) and not cmath.isfinite(part))
            for part in parts
        )
    if dtype is torch.bool:
        return value in (0, 1)
    limits = torch.iinfo(dtype)
    return limits.min <= value.real <= limits.max and value.real == int(value.real)


@functools.lru_cache(maxsize=256, typed=True)
def filler(value: complex, dtype: torch.dtype) -> torch.Tensor:
    """`value` as a 0-d tensor, which callers share and must not change."""
    if not holds(dtype, value):
        raise DtypeMismatchError(
            f"The pad value {value!r} does not fit {dtype}. Choose another value or a wider dtype."
        )
    if not dtype.is_complex:
        value = float(value.real) if dtype.is_floating_point else int(value.real)
    with torch.inference_mode(False):
        return torch.tensor(value, dtype=dtype, device="cpu")
