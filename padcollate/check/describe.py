"""Describe every field of one sample, and the items of its lists, without keeping their data."""

import functools
import math
import numbers
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from padcollate.fields import dtypes, python_numbers
from padcollate.fields.convert import describe_format, format_of
from padcollate.structure import kinds
from padcollate.structure.containers import container_of
from padcollate.structure.kinds import CONTAINERS, RATE_KEYS, Kind, Sample
from padcollate.structure.walk import FieldPath, leaves


class Signature(NamedTuple):
    """The properties of a value, apart from its sizes, that decide how it is collated."""

    kind: Kind
    type: str
    dtype: str | None = None
    rank: int = 0
    device: str = "cpu"
    keys: frozenset[Hashable] | None = None
    # The value itself, for a field that holds a sample rate.
    sample_rate: int | None = None
    # Whether it is made of Python numbers. Their ints and floats may mix, unlike two array dtypes.
    python: bool = False
    # If float32 cannot hold those numbers: an example that is as hard to hold.
    hard_number: float = 0
    finite: bool = True

    def essentials(self) -> "Signature":
        """The part that should be the same in every sample."""
        return self._replace(python=False, hard_number=0, finite=True)

    def is_array(self) -> bool:
        return self.kind is Kind.NUMERIC and self.type not in ("list", "tuple", "number")


# In a path, this stands for every item of a list.
ITEM = ...

IMAGE = "PIL image"
SCIPY = "SciPy sparse"
UNEVEN = Signature(Kind.OTHER, "uneven list")
OF_OBJECTS = Signature(Kind.OTHER, "list of objects")
# The lists that are no arrays, and whose items are described too.
NESTED = (UNEVEN, OF_OBJECTS)
_SMALL_INT = Signature(Kind.NUMERIC, "number", "int64", python=True)
_BY_KIND = {
    kind: Signature(kind, kind.value)
    for kind in (Kind.NONE, Kind.TEXT, Kind.TEXT_LIST, Kind.EMPTY_LIST)
}

# The hard numbers: a float that float32 moves by more than 0.5, and the first ints that float32 and
# float64 cannot hold.
ROUNDED = 2.0**30 + 33
_OVER_FLOAT32 = 2**24 + 1
_OVER_FLOAT64 = 2**53 + 1

# Lists nested deeper than this are not read.
_MOST_LISTS = 3
_NEVER_CONTAINERS = frozenset([str, int, float, torch.Tensor])
_WITH_EXTREMES = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint8}
_WITH_EXTREMES |= {torch.int8, torch.int16, torch.int32, torch.int64}

# A value's lowest and highest number.
Extent = tuple[float, float]
# A signature, a shape, and an extent if the numbers are real and finite. The shape of a list that
# is no array is its length.
Description = tuple[Signature, tuple[int, ...], Extent | None]
Fields = list[tuple[FieldPath, Description]]


def describe(sample: Sample, start: FieldPath = ()) -> Fields:
    """Describe a sample, or the item of a list at `start`, which `Each` treats as a sample."""
    found: Fields = []

    def enter(path: FieldPath, value: Any) -> bool:
        if type(value) in _NEVER_CONTAINERS:
            return False
        kind = Kind.MAPPING if type(value) is dict else _kind_of(value, root=path == start)
        if kind in CONTAINERS:
            keys = frozenset(value if type(value) is dict else container_of(value).keys(value))
            found.append((path, (_container_signature(kind, type(value).__name__, keys), (), None)))
        return kind in CONTAINERS

    for path, value in leaves(sample, enter, start):
        signature, shape, extent = _describe_leaf(value, root=path == start)
        if path and path[-1] in RATE_KEYS and isinstance(value, numbers.Integral):
            signature = signature._replace(sample_rate=int(value))
        found.append((path, (signature, shape, extent)))
        if signature in NESTED and path.count(ITEM) < _MOST_LISTS:
            for item in value:
                found += describe(item, (*path, ITEM))
    return found


def _kind_of(value: Any, *, root: bool) -> Kind:
    # Read as separate fields, tuples of token ids would differ in their keys.
    if type(value) is tuple and not root and set(map(type, value)) <= {int, float}:
        if value:
            return Kind.NUMERIC
        return Kind.EMPTY_LIST
    return kinds.kind_of(value, root=root)


def _describe_leaf(value: Any, *, root: bool) -> Description:
    if type(value) is str:
        return _BY_KIND[Kind.TEXT], (), None
    if type(value) is int and abs(value) < _OVER_FLOAT32:
        return _SMALL_INT, (), (value, value)
    if isinstance(value, torch.Tensor):
        return _describe_tensor(value)
    kind = _kind_of(value, root=root)
    if kind in CONTAINERS:
        raise RecursionError(f"a container holds itself, or is nested over {kinds.MAX_DEPTH} deep")
    if kind is not Kind.NUMERIC:
        return _describe_other(value, kind)
    if not isinstance(value, np.ndarray | np.generic):
        return _describe_python(value)
    if dtypes.from_numpy(value.dtype) is None:
        return Signature(Kind.OTHER, "array of text or objects"), value.shape[:1] or (1,), None
    return _with_numbers(_array_signature("ndarray", value.dtype, value.ndim), value.shape, value)


def _describe_other(value: Any, kind: Kind) -> Description:
    if isinstance(value, list | tuple):
        return _BY_KIND.get(kind, OF_OBJECTS), (len(value),), None
    if kinds.is_scipy_sparse(value) and dtypes.from_numpy(value.dtype) is not None:
        finite = bool(np.isfinite(value.tocoo().data).all())
        signature = Signature(Kind.NUMERIC, SCIPY, value.dtype.name, value.ndim, finite=finite)
        return signature, value.shape, None
    if kinds.is_image(value):
        return Signature(kind, f"{IMAGE} ({value.mode})"), (), None
    return _BY_KIND.get(kind) or Signature(kind, type(value).__name__), (), None


def _describe_tensor(value: torch.Tensor) -> Description:
    is_dense = value.layout is torch.strided
    if value.is_nested or value.is_quantized or not (is_dense or kinds.is_sparse(value)):
        return Signature(Kind.OTHER, "nested, quantized or MKL-DNN tensor"), (), None
    name = "tensor" if is_dense else "sparse tensor"
    if type(value) is not torch.Tensor and (found := format_of(value)):
        name += f" ({describe_format(found)})"
    shape = value.shape
    signature = _array_signature(name, value.dtype, len(shape), value.device)
    if signature.device == "meta" or not value.numel():
        return signature, shape, None
    if is_dense and value.dtype in _WITH_EXTREMES:
        low, high = value.detach().aminmax()
        return _with_extent(signature, shape, low.item(), high.item())
    return signature._replace(finite=_is_finite(value)), shape, None


def _is_finite(tensor: torch.Tensor) -> bool:
    if kinds.is_sparse(tensor):
        tensor = tensor.to_sparse().coalesce().values()
    if tensor.is_floating_point():
        tensor = tensor.double()  # torch cannot test 8-bit floats
    return bool(tensor.isfinite().all())


def _describe_python(value: Any) -> Description:
    """Describe a Python number, or a list or tuple of them, as the collate rules read it."""
    hard_number = 0.0
    try:
        shape, items = python_numbers.flatten(value)
        array = python_numbers.read([items], None, single=bool(shape)).numpy()
        dtype = array.dtype
    except python_numbers.TooLarge as error:
        if error.wider is not torch.float64:
            return Signature(Kind.OTHER, "number that no dtype holds"), (), None
        array = np.array(items, np.float64)
        dtype = np.dtype(np.float32)
        hard_number = ROUNDED
    except python_numbers.NotNumbers:
        return UNEVEN, (len(value),), None
    if array.size and dtype == np.int64:
        largest = max(int(array.max()), -int(array.min()))
        hard_number = max(n for n in (0, _OVER_FLOAT32, _OVER_FLOAT64) if n <= largest)
    name = "tuple" if type(value) is tuple else "list"
    signature = _array_signature(name, dtype, len(shape), python=True, hard_number=hard_number)
    return _with_numbers(signature, shape, array)


def _with_numbers(signature: Signature, shape: tuple[int, ...], array: Any) -> Description:
    if array.dtype.kind == "c" or not array.size:
        return signature._replace(finite=bool(np.isfinite(array).all())), shape, None
    return _with_extent(signature, shape, float(array.min()), float(array.max()))


def _with_extent(
    signature: Signature, shape: tuple[int, ...], low: float, high: float
) -> Description:
    if -math.inf < low <= high < math.inf:  # a NaN anywhere makes both NaN
        return signature, shape, (low, high)
    return signature._replace(finite=False), shape, None


@functools.lru_cache(maxsize=256)
def _container_signature(kind: Kind, name: str, keys: frozenset[Hashable]) -> Signature:
    return Signature(kind, name, keys=keys)


@functools.lru_cache(maxsize=256)
def _array_signature(
    name: str, dtype: Any, rank: int, device: Any = "cpu", **traits: Any
) -> Signature:
    dtype_name = dtype.name if isinstance(dtype, np.dtype) else dtypes.name(dtype)
    if not rank:
        name = "number"
    return Signature(Kind.NUMERIC, name, dtype_name, rank, str(device), **traits)
