"""Describe one sample without keeping its data."""

import cmath
import functools
import numbers
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from padcollate.fields import dtypes, lists
from padcollate.fields.field import Path
from padcollate.fields.origin import file_of
from padcollate.structure.kinds import (
    CONTAINERS,
    MAX_DEPTH,
    RATE_KEYS,
    Kind,
    children_of,
    is_scipy_sparse,
    kind_of,
)


class ValueSignature(NamedTuple):
    """All about a value that should be the same in every sample."""

    kind: Kind
    type: str
    dtype: str | None = None
    rank: int = 0
    device: str = "cpu"
    keys: frozenset[Hashable] | None = None
    # The value itself, for a field that holds a sample rate.
    rate: int | None = None
    # Python's ints and floats may mix, as arrays of two dtypes may not.
    python: bool = False


Form = ValueSignature  # its name in pickles from 0.1.0

# A field's path, signature and shape, and whether its values are finite.
FieldObservation = tuple[Path, ValueSignature, tuple[int, ...], bool]


class Observation(NamedTuple):
    fields: list[FieldObservation]
    file: str | None = None
    # The exception's type and text, if the sample could not be read.
    error: tuple[str, str] | None = None


_INTS = frozenset([int])
_TEXT = ValueSignature(Kind.TEXT, "text")
_PLAIN = {
    Kind.TEXT: _TEXT,
    Kind.TEXT_LIST: ValueSignature(Kind.TEXT_LIST, "list of text"),
    Kind.EMPTY_LIST: ValueSignature(Kind.EMPTY_LIST, "empty list"),
    Kind.NONE: ValueSignature(Kind.NONE, "None"),
}
UNEVEN = ValueSignature(Kind.OTHER, "uneven list")
_HUGE = ValueSignature(Kind.OTHER, "int over 64 bits")
SCIPY = "SciPy sparse"


def observe(sample: Any) -> Observation:
    found: list[FieldObservation] = []
    _visit(sample, (), found, ())
    return Observation(found, file_of(sample))


def failure(error: Exception, file: str | None = None) -> Observation:
    return Observation([], file, (type(error).__name__, str(error)[:500]))


def _visit(value: Any, path: Path, found: list[FieldObservation], above: tuple[int, ...]) -> None:
    if type(value) is str:
        found.append((path, _TEXT, (), True))
    elif type(value) is int:
        rate = value if path and path[-1] in RATE_KEYS else None
        signature = _python_signature(_INTS, 0, rate) if -(2**63) <= value < 2**63 else _HUGE
        found.append((path, signature, (), True))
    elif path and type(value) is tuple and set(map(type, value)) <= {int, float}:
        # As fields of their own, token ids would differ in their keys.
        _visit(list(value), path, found, above)
    elif (kind := kind_of(value, root=not path)) is Kind.NUMERIC:
        found.append((path, *_numeric(value, bool(path) and path[-1] in RATE_KEYS)))
    elif kind in CONTAINERS:
        if id(value) in above or len(path) >= MAX_DEPTH:
            raise RecursionError(f"the sample contains itself, or is nested over {MAX_DEPTH} deep")
        children = children_of(value, kind)
        keys = frozenset([key for key, _ in children])
        found.append((path, _container_signature(kind, type(value).__name__, keys), (), True))
        above = (*above, id(value))
        for key, child in children:
            _visit(child, (*path, key), found, above)
    elif is_scipy_sparse(value):
        signature = ValueSignature(Kind.NUMERIC, SCIPY, value.dtype.name, value.ndim)
        found.append((path, signature, value.shape, bool(np.isfinite(value.tocoo().data).all())))
    else:
        found.append(
            (path, _PLAIN.get(kind) or ValueSignature(kind, type(value).__name__), (), True)
        )


def _numeric(value: Any, is_rate: bool) -> tuple[ValueSignature, tuple[int, ...], bool]:
    if isinstance(value, torch.Tensor):
        if value.is_nested or value.is_quantized:
            return ValueSignature(Kind.OTHER, "nested or quantized tensor"), (), True
        signature = _tensor_signature(value.dtype, value.ndim, value.device, value.layout)
        inexact = value.is_floating_point() or value.is_complex()
        if inexact and value.layout is not torch.strided:
            return signature, tuple(value.shape), _finite(value.to_sparse().coalesce().values())
        return signature, tuple(value.shape), not inexact or _finite(value)
    if isinstance(value, np.ndarray | np.generic):
        if dtypes.from_numpy(value.dtype) is None:
            text = value.dtype.kind in "US"
            return (
                _PLAIN[Kind.TEXT_LIST] if text else ValueSignature(Kind.OTHER, "array of objects"),
                (),
                True,
            )
        if not (is_rate and isinstance(value, np.integer)):
            signature = _array_signature(value.dtype, value.ndim)
            return (
                signature,
                value.shape,
                value.dtype.kind not in "fc" or bool(np.isfinite(value).all()),
            )
    try:
        shape, items = lists.flatten(value)
    except lists.Unreadable:
        return UNEVEN, (), True
    rate = int(value) if is_rate and isinstance(value, numbers.Integral) else None
    signature = _python_signature(frozenset(map(type, items)), len(shape), rate)
    exact = signature.dtype in ("int64", "bool", None)
    return signature, shape if signature.dtype else (), exact or all(map(cmath.isfinite, items))


def _finite(tensor: torch.Tensor) -> bool:
    # A sum is several times quicker than isfinite, and is finite only if every term is.
    return tensor.is_meta or cmath.isfinite(tensor.sum().item()) or bool(tensor.isfinite().all())


@functools.lru_cache(maxsize=256)
def _container_signature(kind: Kind, name: str, keys: frozenset[Hashable]) -> ValueSignature:
    return ValueSignature(kind, name, keys=keys)


@functools.lru_cache(maxsize=256)
def _tensor_signature(
    dtype: torch.dtype, rank: int, device: torch.device, layout: torch.layout
) -> ValueSignature:
    name = "sparse tensor" if layout is not torch.strided else "tensor" if rank else "number"
    return ValueSignature(Kind.NUMERIC, name, dtypes.name(dtype), rank, str(device))


@functools.lru_cache(maxsize=256)
def _array_signature(dtype: np.dtype[Any], rank: int) -> ValueSignature:
    return ValueSignature(Kind.NUMERIC, "ndarray" if rank else "number", dtype.name, rank)


@functools.lru_cache(maxsize=256)
def _python_signature(types: frozenset[type], rank: int, rate: int | None) -> ValueSignature:
    dtype = lists.dtype_for(types, single=rank > 0)
    if dtype is None:
        return UNEVEN
    return ValueSignature(
        Kind.NUMERIC, "list" if rank else "number", dtype, rank, rate=rate, python=True
    )
