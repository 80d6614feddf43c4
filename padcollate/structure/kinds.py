"""Tell what a value is. Its type decides, never its size."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
import torch

MAX_DEPTH = 32
RATE_KEYS = ("sample_rate", "sampling_rate")

NUMBERS = (int, float, complex, np.number, np.bool_)
TEXTS = (str, bytes, bytearray, os.PathLike)


class Kind(Enum):
    MAPPING = "mapping"
    SEQUENCE = "sequence"
    DATACLASS = "dataclass"
    NUMERIC = "numeric"
    TEXT = "text"
    TEXT_LIST = "list of strings"
    EMPTY_LIST = "empty list"
    NONE = "None"
    OTHER = "other"

    __hash__ = object.__hash__  # Enum's own is written in Python, and slow


CONTAINERS = (Kind.MAPPING, Kind.SEQUENCE, Kind.DATACLASS)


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
    if dataclasses.is_dataclass(cls):
        return Kind.DATACLASS
    return Kind.NONE if cls is type(None) else Kind.OTHER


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
        return Kind.NUMERIC if _leads_to_number(value) else Kind.OTHER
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
    return isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))


def is_scipy_sparse(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")  # if it was never imported, nothing is one
    return sparse is not None and bool(sparse.issparse(value))


def keys_of(value: Any, kind: Kind) -> Sequence[Hashable]:
    """The names of a container's children, as they appear in a field's path."""
    if kind is Kind.MAPPING:
        return list(value)
    if kind is Kind.DATACLASS:
        return [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    return getattr(value, "_fields", None) or range(len(value))


def children_of(value: Any, kind: Kind) -> list[tuple[Hashable, Any]]:
    if kind is Kind.MAPPING:
        return list(value.items())
    if kind is Kind.DATACLASS:
        return [(name, getattr(value, str(name))) for name in keys_of(value, kind)]
    return list(zip(keys_of(value, kind), value))


def type_name(value: Any) -> str:
    if value is None:
        return "None"
    name = type(value).__name__
    if isinstance(value, list | tuple) and value and not hasattr(value, "_fields"):
        return f"{name} of {' and '.join(sorted({type(item).__name__ for item in value}))}"
    if isinstance(value, np.ndarray) and value.dtype.kind not in "biufc":
        return f"{name} of {value.dtype}"
    return name


class StreamBatch(list[Any]):
    """Samples that a stream has batched. Found as one sample, they have been batched twice."""

    BATCHED_AGAIN = (
        "This stream makes its own batches, and the DataLoader is batching them again. "
        "Use DataLoader(stream, batch_size=None, collate_fn=...)."
    )
