"""Classify values. The kind depends on a value's type, never on its size."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, TypeAlias

import numpy as np
import torch

from padcollate._util.formatting import shortened

# What a dataset gives for one index, and what a collate function makes of a list of those. Either
# may be any value, or any nesting of containers.
Sample: TypeAlias = Any
Batch: TypeAlias = Any

MAX_DEPTH = 32
RATE_KEYS = ("sample_rate", "sampling_rate")

NUMBERS = (int, float, complex, np.number, np.bool_)
TEXTS = (str, bytes, bytearray, os.PathLike)

SPARSE_LAYOUTS = frozenset(
    [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc]
)

_ARRAY_PROTOCOL = ("__array__", "__array_interface__", "__array_struct__")


class Kind(Enum):
    MAPPING = "mapping"
    SEQUENCE = "sequence"
    # attrs classes and pydantic models too.
    DATACLASS = "dataclass"
    NUMERIC = "numeric"
    TEXT = "text"
    TEXT_LIST = "list of strings"
    EMPTY_LIST = "empty list"
    NONE = "None"
    OTHER = "other"

    __hash__ = object.__hash__  # Enum's own is written in Python, and slow


CONTAINERS = (Kind.MAPPING, Kind.SEQUENCE, Kind.DATACLASS)


def inherits(cls: type, package: str, name: str) -> bool:
    """`issubclass`, without importing the package that the base class is in."""
    return any(
        base.__name__ == name and base.__module__.partition(".")[0] == package
        for base in cls.__mro__
    )


def is_pydantic(cls: type) -> bool:
    return inherits(cls, "pydantic", "BaseModel") and hasattr(cls, "model_fields")


def _kind_of_type(cls: type) -> Kind | None:
    """None for lists, whose kind depends on what they hold."""
    if issubclass(cls, TEXTS):
        return Kind.TEXT
    if issubclass(cls, np.ma.MaskedArray | np.timedelta64):
        return Kind.OTHER
    if issubclass(cls, (torch.Tensor, np.ndarray, torch.Size, *NUMBERS)):
        return Kind.NUMERIC
    if issubclass(cls, Mapping):
        return Kind.MAPPING
    if issubclass(cls, tuple):
        return Kind.SEQUENCE
    if issubclass(cls, list):
        return None
    if dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__") or is_pydantic(cls):
        return Kind.DATACLASS
    if cls is type(None):
        return Kind.NONE
    return Kind.OTHER


kind_of_type: Callable[[type], Kind | None] = functools.lru_cache(maxsize=1024)(_kind_of_type)


def kind_of(value: Any, *, root: bool = False) -> Kind:
    """The kind of one value. `root` says that it is a whole sample."""
    kind = kind_of_type(type(value))
    if kind is not None:
        return kind
    if not value:
        return Kind.EMPTY_LIST
    if isinstance(value[0], TEXTS) and all(isinstance(item, TEXTS) for item in value):
        return Kind.TEXT_LIST
    if not root:
        if _leads_to_number(value):
            return Kind.NUMERIC
        return Kind.OTHER
    types = set(map(type, value))
    if all(issubclass(cls, NUMBERS) for cls in types):
        return Kind.NUMERIC
    if types == {list} and all(map(_leads_to_number, value)):
        return Kind.NUMERIC
    return Kind.SEQUENCE


def _leads_to_number(value: Any) -> bool:
    """Looks at first items only: reading the list checks the rest, and its depth."""
    for _ in range(MAX_DEPTH):
        if not isinstance(value, list):
            return isinstance(value, NUMBERS)
        if not value:
            return True
        value = value[0]
    return True


def has_axes(value: Any) -> bool:
    return bool(getattr(value, "ndim", 0)) or isinstance(value, (list, tuple))


def is_number_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and all(isinstance(item, NUMBERS) for item in value)


def is_array_like(value: Any) -> bool:
    """Whether it is a range or has the array or buffer protocol, and is no array itself."""
    if kind_of_type(type(value)) not in (Kind.OTHER, Kind.TEXT) or isinstance(value, np.generic):
        return False
    if isinstance(value, np.ndarray) or is_scipy_sparse(value):
        return False
    # On the class, since reading a PIL image's interface would decode it.
    if isinstance(value, range) or any(hasattr(type(value), name) for name in _ARRAY_PROTOCOL):
        return True
    try:
        memoryview(value)
    except (TypeError, ValueError):
        return hasattr(value, "__array_interface__")
    return True


def is_image(value: Any) -> bool:
    return inherits(type(value), "PIL", "Image")


def is_scipy_sparse(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")  # if it was never imported, nothing is one
    return sparse is not None and bool(sparse.issparse(value))


def is_sparse(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout in SPARSE_LAYOUTS
    return is_scipy_sparse(value)


def type_name(value: Any) -> str:
    if value is None:
        return "None"
    name = type(value).__name__
    if isinstance(value, list | tuple) and value and not hasattr(value, "_fields"):
        name += f" of {' and '.join(sorted({type(item).__name__ for item in value}))}"
    elif isinstance(value, torch.Tensor) and (value.is_nested or value.is_quantized):
        name = f"{'nested' if value.is_nested else 'quantized'} {name}"
    elif isinstance(value, np.ndarray) and value.dtype.kind not in "biufc":
        name += f" of {value.dtype}"
    return shortened(name, 80)


class StreamBatch(list[Any]):
    """Samples that a stream has batched. If one arrives as a sample, it is being batched twice."""

    BATCHED_AGAIN = (
        "This stream makes its own batches, and the DataLoader is batching them again. "
        "Use make_loader(stream, collate), or DataLoader(stream, batch_size=None, collate_fn=...). "
        "For transformers' Trainer, add TrainerMixin."
    )
