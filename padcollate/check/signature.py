"""Describe one value without keeping its data."""

import enum
import functools
import math
import numbers
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from padcollate.check.ranges import Extent
from padcollate.fields import dtypes, python_numbers
from padcollate.fields.convert import describe_format, format_of
from padcollate.structure.kinds import Kind, is_image, is_scipy_sparse, is_sparse


class ValueSignature(NamedTuple):
    """The properties of a value that should be the same in every sample."""

    kind: Kind
    type: str
    dtype: str | None = None
    rank: int = 0
    device: str = "cpu"
    keys: frozenset[Hashable] | None = None
    # The value itself, for a field that holds a sample rate.
    rate: int | None = None
    # Whether it is made of Python numbers. Their ints and floats may mix, unlike two array dtypes.
    python: bool = False
    # Where a container's class is defined, and whether the suggested collate keeps it whole.
    module: str = ""
    kept_whole: bool = False


class Mark(enum.IntEnum):
    """Bit flags that describe a value's numbers."""

    NONFINITE = 1
    # float32 would move a Python float by more than 0.5.
    ROUNDED = 2
    # Python ints that float32, or float64 too, could not hold beside floats.
    OVER_FLOAT32 = 4
    OVER_FLOAT64 = 8
    # A tuple of numbers or an array of strings. If other samples have lists, the field needs a
    # named rule.
    NOT_A_LIST = 16


# A signature, a shape, marks, and the range of its numbers if they are real and finite.
Description = tuple[ValueSignature, tuple[int, ...], int, Extent | None]

IMAGE = "PIL image"
SCIPY = "SciPy sparse"
TEXT = ValueSignature(Kind.TEXT, "text")
TEXT_LIST = ValueSignature(Kind.TEXT_LIST, "list of text")
UNEVEN = ValueSignature(Kind.OTHER, "uneven list")
OF_OBJECTS = ValueSignature(Kind.OTHER, "list")
HUGE = ValueSignature(Kind.OTHER, "int over 64 bits")
OBJECT_ARRAY = ValueSignature(Kind.OTHER, "array of objects")

_WITH_EXTREMES = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint8}
_WITH_EXTREMES |= {torch.int8, torch.int16, torch.int32, torch.int64}

_PLAIN = {
    Kind.TEXT: TEXT,
    Kind.TEXT_LIST: TEXT_LIST,
    Kind.EMPTY_LIST: ValueSignature(Kind.EMPTY_LIST, "empty list"),
    Kind.NONE: ValueSignature(Kind.NONE, "None"),
}


def describe(value: Any, kind: Kind, is_rate: bool) -> Description:
    if kind is not Kind.NUMERIC:
        return _other(value, kind)
    if isinstance(value, torch.Tensor):
        return describe_tensor(value)
    if isinstance(value, np.ndarray | np.generic):
        if dtypes.from_numpy(value.dtype) is None:
            text = value.dtype.kind in "US"
            return (TEXT_LIST, (), Mark.NOT_A_LIST, None) if text else (OBJECT_ARRAY, (), 0, None)
        if not (is_rate and isinstance(value, np.integer)):
            return _array_signature(value.dtype, value.ndim), value.shape, *_numbers_of(value)
    return _python(value, is_rate)


def describe_int(value: int, is_rate: bool) -> Description:
    if not is_rate and -(2**24) <= value <= 2**24:
        return _SMALL_INT, (), 0, (value, value)
    if not -(2**63) <= value < 2**63:
        return HUGE, (), 0, None
    signature = python_signature("int64", 0, value if is_rate else None)
    return signature, (), _size_marks(abs(value)), (value, value)


def _numbers_of(array: Any) -> tuple[int, Extent | None]:
    """A NumPy array's marks and extent."""
    if array.dtype.kind == "c" or not array.size:
        return not np.isfinite(array).all(), None
    return _marks_and_extent(float(array.min()), float(array.max()))


def _marks_and_extent(low: float, high: float) -> tuple[int, Extent | None]:
    # A NaN anywhere makes both NaN.
    return (0, (low, high)) if -math.inf < low <= high < math.inf else (Mark.NONFINITE, None)


def _size_marks(largest: int) -> int:
    return (largest > 2**24) * Mark.OVER_FLOAT32 | (largest > 2**53) * Mark.OVER_FLOAT64


def _other(value: Any, kind: Kind) -> Description:
    if is_scipy_sparse(value) and dtypes.from_numpy(value.dtype) is not None:
        signature = ValueSignature(Kind.NUMERIC, SCIPY, value.dtype.name, value.ndim)
        return signature, value.shape, not np.isfinite(value.tocoo().data).all(), None
    if is_image(value):
        return ValueSignature(kind, f"{IMAGE} ({value.mode})"), (), 0, None
    if isinstance(value, list) and kind is Kind.OTHER:
        return OF_OBJECTS, (), 0, None
    return _PLAIN.get(kind) or ValueSignature(Kind.OTHER, type(value).__name__), (), 0, None


def describe_tensor(value: torch.Tensor) -> Description:
    dense, dtype = value.layout is torch.strided, value.dtype
    if value.is_nested or value.is_quantized or not (dense or is_sparse(value)):
        return ValueSignature(Kind.OTHER, "nested, quantized or MKL-DNN tensor"), (), 0, None
    shape = value.shape
    signature = _tensor_signature(dtype, len(shape), value.device, dense)
    if type(value) is not torch.Tensor and (found := format_of(value)):
        signature = signature._replace(type=f"{signature.type} ({describe_format(found)})")
    if signature.device == "meta" or not value.numel():
        return signature, shape, 0, None
    if dense and dtype in _WITH_EXTREMES:
        low, high = value.detach().aminmax()
        return signature, shape, *_marks_and_extent(low.item(), high.item())
    if not (dtype.is_floating_point or dtype.is_complex):
        return signature, shape, 0, None
    entries = value if dense else value.to_sparse().coalesce().values()
    entries = entries if dtype.itemsize > 1 else entries.float()
    return signature, shape, not entries.isfinite().all(), None


def _python(value: Any, is_rate: bool) -> Description:
    marks = Mark.NOT_A_LIST * (type(value) is tuple)
    try:
        shape, items = python_numbers.flatten(value)
        try:
            flat, wider = python_numbers.read([items], None, single=bool(shape))
        except python_numbers.TooLarge as error:
            if error.wider not in (torch.float64, torch.complex128):
                return HUGE, (), 0, None
            flat, wider = python_numbers.read([items], error.wider, single=False)[0], error.wider
    except python_numbers.NotNumbers:
        return UNEVEN, (), 0, None
    rate = int(value) if is_rate and isinstance(value, numbers.Integral) else None
    name, array = dtypes.name(flat.dtype), flat.numpy()
    if wider is not None:
        name, marks = "complex64" if wider.is_complex else "float32", marks | Mark.ROUNDED
    nonfinite, extent = _numbers_of(array)
    if array.size and array.dtype == np.int64:
        marks |= _size_marks(max(int(array.max()), -int(array.min())))
    return python_signature(name, len(shape), rate), shape, marks | nonfinite, extent


@functools.lru_cache(maxsize=256)
def _tensor_signature(
    dtype: torch.dtype, rank: int, device: torch.device, dense: bool
) -> ValueSignature:
    name = "sparse tensor" if not dense else "tensor" if rank else "number"
    return ValueSignature(Kind.NUMERIC, name, dtypes.name(dtype), rank, str(device))


@functools.lru_cache(maxsize=256)
def _array_signature(dtype: np.dtype[Any], rank: int) -> ValueSignature:
    return ValueSignature(Kind.NUMERIC, "ndarray" if rank else "number", dtype.name, rank)


@functools.lru_cache(maxsize=256)
def python_signature(dtype: str | None, rank: int, rate: int | None = None) -> ValueSignature:
    name = "list" if rank else "number"
    return ValueSignature(Kind.NUMERIC, name, dtype, rank, rate=rate, python=True)


_SMALL_INT = python_signature("int64", 0)
