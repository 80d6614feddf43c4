"""Describe every field of one sample, and the items of its lists, without keeping their data."""

import functools
import math
import numbers
import weakref
from collections.abc import Hashable, Mapping, Set
from typing import Any, NamedTuple

import numpy as np
import torch

from padcollate.errors import Advice
from padcollate.fields import dtypes, python_numbers
from padcollate.fields.convert import describe_format, format_of
from padcollate.fields.sample_origin import file_of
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
    rate: int | None = None
    # Where a container's class is defined.
    module: str = ""
    # Whether it is made of Python numbers. Their ints and floats may mix, unlike two array dtypes.
    python: bool = False
    # If float32 cannot hold those numbers: an example that is as hard to hold.
    hard_number: float = 0
    # Whether it is a tuple of numbers or an array of strings, where others may have a list.
    not_a_list: bool = False
    finite: bool = True

    def essentials(self) -> "Signature":
        """The part that should be the same in every sample."""
        return self._replace(python=False, hard_number=0, not_a_list=False, finite=True)

    def is_array(self) -> bool:
        return self.kind is Kind.NUMERIC and self.type not in ("list", "number")


# In a path, this stands for every item of a list.
ITEM = ...

IMAGE = "PIL image"
SCIPY = "SciPy sparse"
UNEVEN = Signature(Kind.OTHER, "uneven list")
OF_OBJECTS = Signature(Kind.OTHER, "list")
_TEXT = Signature(Kind.TEXT, "text")
_NONE = Signature(Kind.NONE, "None")
_HUGE = Signature(Kind.OTHER, "int over 64 bits")
_SMALL_INT = Signature(Kind.NUMERIC, "number", "int64", python=True)
_LISTS = {
    Kind.TEXT_LIST: Signature(Kind.TEXT_LIST, "list of text"),
    Kind.EMPTY_LIST: Signature(Kind.EMPTY_LIST, "empty list"),
    Kind.OTHER: OF_OBJECTS,
}

# The hard numbers: a float that float32 moves by more than 0.5, and the first ints that float32 and
# float64 cannot hold.
ROUNDED, OVER_FLOAT32, OVER_FLOAT64 = 2.0**30 + 33, 2**24 + 1, 2**53 + 1

# Lists nested deeper than this are not read.
_MOST_LISTS = 3
_NEVER_CONTAINERS = frozenset([str, int, float, torch.Tensor])
_WITH_EXTREMES = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.uint8}
_WITH_EXTREMES |= {torch.int8, torch.int16, torch.int32, torch.int64}
# Whether a type of container can hold a batch.
_REBUILDS: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()

# A value's lowest and highest number.
Extent = tuple[float, float]
# A signature, a shape, and an extent if the numbers are real and finite. The shape of a list that
# is no array is its length.
Description = tuple[Signature, tuple[int, ...], Extent | None]
Fields = list[tuple[FieldPath, Description]]


class Refusal(NamedTuple):
    """The error that a collate function raised for a sample."""

    path: FieldPath
    cause: str
    # The fixes that it offered. Only the first refusal for a cause has them.
    fixes: tuple[Advice, ...] = ()


class Observation(NamedTuple):
    """What was learned from reading one sample, and from collating it if that was asked for."""

    fields: Fields
    file: str | None = None
    # The exception's type and text, if the sample could not be read.
    error: tuple[str, str] | None = None
    refusal: Refusal | None = None
    # The fields whose floats the collate function warned that it would round.
    rounded: Set[FieldPath] = frozenset()
    # Its length in each field that the collate function padded.
    padded_lengths: Mapping[FieldPath, int] = {}


def observe(sample: Sample) -> Observation:
    found: Fields = []
    _visit(sample, (), found)
    return Observation(found, file_of(sample))


def _visit(sample: Sample, start: FieldPath, found: Fields) -> None:
    """Describe a sample, or the item of a list at `start`, which `Each` treats as a sample."""
    depth = len(start)

    def enter(path: FieldPath, value: Any) -> bool:
        if type(value) in _NEVER_CONTAINERS:
            return False
        signature = _container_signature(value, len(path) == depth)
        if signature is not None:
            found.append((path, (signature, (), None)))
        return signature is not None

    for path, value in leaves(sample, enter, start):
        cls = type(value)
        if cls is str:
            found.append((path, (_TEXT, (), None)))
        elif cls is torch.Tensor:
            found.append((path, _describe_tensor(value)))
        elif cls is int and abs(value) < OVER_FLOAT32:
            signature = _rate_signature(value) if _is_rate(path) else _SMALL_INT
            found.append((path, (signature, (), (value, value))))
        else:
            description = _describe(value, _leaf_kind(value, path, depth), _is_rate(path))
            found.append((path, description))
            if description[0] in (UNEVEN, OF_OBJECTS) and path.count(ITEM) < _MOST_LISTS:
                for item in value:
                    _visit(item, (*path, ITEM), found)


@functools.lru_cache(maxsize=64)
def _rate_signature(rate: int) -> Signature:
    return _SMALL_INT._replace(rate=rate)


def _is_rate(path: FieldPath) -> bool:
    return bool(path) and path[-1] in RATE_KEYS


def _leaf_kind(value: Any, path: FieldPath, depth: int) -> Kind:
    kind = kinds.kind_of(value, root=len(path) == depth)
    if kind not in CONTAINERS:
        return kind
    if _is_token_tuple(value):
        return Kind.NUMERIC if value else Kind.EMPTY_LIST
    if _container_signature(value, len(path) == depth) is not None and not depth:
        raise RecursionError(
            f"the sample contains itself, or is nested over {kinds.MAX_DEPTH} deep"
        )
    return Kind.OTHER


def _is_token_tuple(value: Any) -> bool:
    """Whether it is a tuple of numbers. Read as separate fields, token ids would differ in keys."""
    return type(value) is tuple and set(map(type, value)) <= {int, float}


def _container_signature(value: Any, root: bool) -> Signature | None:
    """The signature of a container whose fields can be batched, and None for any other value."""
    cls: Any = type(value)
    if cls is dict:
        return _signature_of(cls, Kind.MAPPING, frozenset(value))
    kind = kinds.kind_of_type(cls) or kinds.kind_of(value, root=root)
    if kind not in CONTAINERS or (not root and _is_token_tuple(value)):
        return None
    container = container_of(value)
    keys = container.keys(value)
    if cls not in _REBUILDS:
        try:
            container.rebuild(value, keys, [part for _, part in container.items(value)])
            _REBUILDS[cls] = True
        except Exception:  # a user's constructor can fail in any way
            _REBUILDS[cls] = False
    if _REBUILDS[cls]:
        return _signature_of(cls, kind, frozenset(keys))
    return None


@functools.lru_cache(maxsize=256)
def _signature_of(cls: type, kind: Kind, keys: frozenset[Hashable]) -> Signature:
    module = f"{cls.__module__}.{cls.__qualname__}{getattr(cls, '_fields', '')}"
    return Signature(kind, cls.__name__, keys=keys, module=module)


def _describe(value: Any, kind: Kind, is_rate: bool) -> Description:
    if kind is not Kind.NUMERIC:
        return _describe_other(value, kind)
    if isinstance(value, torch.Tensor):
        return _describe_tensor(value)
    if not isinstance(value, np.ndarray | np.generic):
        return _describe_python(value, is_rate)
    if is_rate and isinstance(value, np.integer):
        return _describe_python(value, is_rate)
    if value.dtype.kind in "US":
        return _LISTS[Kind.TEXT_LIST]._replace(not_a_list=True), value.shape[:1] or (1,), None
    if dtypes.from_numpy(value.dtype) is None:
        return Signature(Kind.OTHER, "array of objects"), (), None
    return _with_numbers(_array_signature(value.dtype, value.ndim), value.shape, value)


def _describe_other(value: Any, kind: Kind) -> Description:
    if kind is Kind.NONE:
        return _NONE, (), None
    if kind is Kind.TEXT:
        return _TEXT, (), None
    if isinstance(value, list) or kind is Kind.EMPTY_LIST:
        return _LISTS[kind], (len(value),), None
    if kinds.is_scipy_sparse(value) and dtypes.from_numpy(value.dtype) is not None:
        finite = bool(np.isfinite(value.tocoo().data).all())
        signature = Signature(Kind.NUMERIC, SCIPY, value.dtype.name, value.ndim, finite=finite)
        return signature, value.shape, None
    if kinds.is_image(value):
        return Signature(kind, f"{IMAGE} ({value.mode})"), (), None
    return Signature(kind, type(value).__name__), (), None


def _describe_tensor(value: torch.Tensor) -> Description:
    dense, dtype = value.layout is torch.strided, value.dtype
    if value.is_nested or value.is_quantized or not (dense or kinds.is_sparse(value)):
        return Signature(Kind.OTHER, "nested, quantized or MKL-DNN tensor"), (), None
    shape = value.shape
    signature = _tensor_signature(dtype, len(shape), value.device, dense)
    if type(value) is not torch.Tensor and (found := format_of(value)):
        signature = signature._replace(type=f"{signature.type} ({describe_format(found)})")
    if signature.device == "meta" or not value.numel():
        return signature, shape, None
    if dense and dtype in _WITH_EXTREMES:
        low, high = value.detach().aminmax()
        return _with_extent(signature, shape, low.item(), high.item())
    if not (dtype.is_floating_point or dtype.is_complex):
        return signature, shape, None
    entries = value if dense else value.to_sparse().coalesce().values()
    entries = entries if dtype.itemsize > 1 else entries.float()
    return signature._replace(finite=bool(entries.isfinite().all())), shape, None


def _describe_python(value: Any, is_rate: bool) -> Description:
    """Describe a Python number, or a list or tuple of them, as the collate rules read it."""
    try:
        shape, items = python_numbers.flatten(value)
        try:
            flat, wider = python_numbers.read([items], None, single=bool(shape)), None
        except (python_numbers.TooLarge, python_numbers.Rounded) as error:
            if error.wider not in (torch.float64, torch.complex128):
                return _HUGE, (), None
            flat, wider = python_numbers.read([items], error.wider, single=False), error.wider
    except python_numbers.NotNumbers:
        return UNEVEN, (len(value),), None
    array = flat.numpy()
    signature = _python_signature(flat.dtype, len(shape), type(value) is tuple)
    if is_rate and isinstance(value, numbers.Integral):
        signature = signature._replace(rate=int(value))
    if wider is not None:
        narrow = "complex64" if wider.is_complex else "float32"
        signature = signature._replace(dtype=narrow, hard_number=ROUNDED)
    elif array.size and array.dtype == np.int64:
        largest = max(int(array.max()), -int(array.min()))
        for hard_number in (OVER_FLOAT32, OVER_FLOAT64):
            if largest >= hard_number:
                signature = signature._replace(hard_number=hard_number)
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
def _tensor_signature(
    dtype: torch.dtype, rank: int, device: torch.device, dense: bool
) -> Signature:
    name = "tensor" if rank else "number"
    if not dense:
        name = "sparse tensor"
    return Signature(Kind.NUMERIC, name, dtypes.name(dtype), rank, str(device))


@functools.lru_cache(maxsize=256)
def _array_signature(dtype: np.dtype[Any], rank: int) -> Signature:
    return Signature(Kind.NUMERIC, "ndarray" if rank else "number", dtype.name, rank)


@functools.lru_cache(maxsize=256)
def _python_signature(dtype: torch.dtype, rank: int, is_tuple: bool) -> Signature:
    name = "list" if rank else "number"
    return Signature(Kind.NUMERIC, name, dtypes.name(dtype), rank, python=True, not_a_list=is_tuple)
