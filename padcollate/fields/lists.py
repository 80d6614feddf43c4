"""Read Python numbers, and lists of them, into one flat tensor."""

import struct
from collections.abc import Callable, Sequence, Set
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from padcollate.fields import dtypes
from padcollate.structure.kinds import MAX_DEPTH, NUMBERS

_INTEGERS = (int, np.integer, np.bool_)
_COMPLEX = (complex, np.complexfloating)
_SINGLE = {"float64": "float32", "complex128": "complex64"}


class Unreadable(Exception):
    """The value at `position` is at fault. The caller knows the field, and words the error."""

    def __init__(self, position: int, fact: str, *, wider: torch.dtype | None = None) -> None:
        self.position = position
        self.fact = fact
        self.wider = wider


class TooLarge(Unreadable):
    """A number that the dtype cannot hold. `wider`, if any, is a dtype to offer."""


def flatten(value: Any, position: int = 0) -> tuple[tuple[int, ...], list[Any]]:
    """The shape and items of a number or a rectangular list."""
    if not isinstance(value, list | tuple):
        return (), [value]
    shape = [len(value)]
    items = value if type(value) is list else list(value)
    while items and isinstance(items[0], list | tuple):
        # Before any row is expanded, since a list that holds itself twice doubles at each level.
        if len(shape) == 1 and _too_deep(value):
            raise Unreadable(position, f"contains itself or is nested over {MAX_DEPTH} deep")
        width = len(items[0])
        if any(not isinstance(row, list | tuple) or len(row) != width for row in items):
            raise Unreadable(position, "is a list whose rows differ in length")
        shape.append(width)
        items = list(chain.from_iterable(items))
    return tuple(shape), items


def _too_deep(value: Any) -> bool:
    for _ in range(MAX_DEPTH + 1):
        if not isinstance(value, list | tuple) or not value:
            return False
        value = value[0]
    return True


def read_integers(rows: Sequence[list[Any]]) -> torch.Tensor | None:
    """All the rows' numbers, end to end, if they are ints that int64 holds."""
    if not {type(row[0]) for row in rows if row} <= {int}:
        return None
    try:
        # struct reads Python ints faster than array, NumPy or torch, and refuses floats.
        joined = bytearray().join([struct.pack(f"{len(row)}q", *row) for row in rows])
    except (struct.error, TypeError):
        return None
    return torch.from_numpy(np.frombuffer(joined, np.int64))


def read(rows: Sequence[list[Any]], wanted: torch.dtype | None, *, single: bool) -> torch.Tensor:
    """All the rows' numbers, end to end, in the dtype they call for together.

    Floats become float32 if `single`, else float64. With a `wanted` dtype they stay float64, so
    that the caller's cast is the only rounding.
    """
    if (integers := read_integers(rows)) is not None:
        return integers
    types = set(map(type, chain.from_iterable(rows)))
    if not all(map(_is_number, types)):
        position, item = _first(rows, lambda item: not _is_number(type(item)))
        raise Unreadable(position, f"holds a {type(item).__name__} where a number should be")
    dtype = _storage(types, wanted)
    try:
        exact = np.fromiter(chain.from_iterable(rows), dtype, sum(map(len, rows)))
    except OverflowError:
        position, _ = _first(rows, lambda item: _overflows(item, dtype))
        unsigned = dtype.kind == "i" and all(0 <= n < 2**64 for n in chain.from_iterable(rows))
        wider = torch.uint64 if unsigned else None
        raise TooLarge(position, f"holds a number too large for {dtype}", wider=wider) from None
    values = exact
    if dtype.kind in "fc":
        if wanted is None and _narrows(types, single):
            values = _narrowed(exact, rows)
        rounding = wanted is not None and (wanted.is_floating_point or wanted.is_complex)
        if not rounding and any(issubclass(cls, _INTEGERS) for cls in types):
            _check_integers(values, rows)
    return dtypes.as_tensor(values)


def dtype_for(types: Set[type], *, single: bool) -> str | None:
    """The name of the dtype that `read` gives items of these types, if all are numbers."""
    if not all(map(_is_number, types)):
        return None
    name = _storage(types, None).name if types else "int64"
    return _SINGLE.get(name, name) if _narrows(types, single) else name


def _narrows(types: Set[type], single: bool) -> bool:
    return single and not all(issubclass(cls, np.inexact) for cls in types)


def _is_number(cls: type) -> bool:
    if issubclass(cls, np.generic):
        return dtypes.from_numpy(np.dtype(cls)) is not None
    return issubclass(cls, NUMBERS)


def _storage(types: Set[type], wanted: torch.dtype | None) -> np.dtype[Any]:
    if len(types) == 1 and issubclass(only := next(iter(types)), np.generic):
        return np.dtype(only)
    if types <= {bool, np.bool_}:
        return np.dtype(bool)
    if any(issubclass(cls, _COMPLEX) for cls in types):
        return np.dtype(np.complex128)
    if all(issubclass(cls, _INTEGERS) for cls in types):
        if wanted is torch.uint64:
            return np.dtype(np.uint64)
        if wanted is None or not wanted.is_floating_point:
            return np.dtype(np.int64)
    return np.dtype(np.float64)


def _overflows(item: Any, dtype: np.dtype[Any]) -> bool:
    try:
        np.fromiter([item], dtype)
    except OverflowError:
        return True
    return False


def _narrowed(exact: NDArray[Any], rows: Sequence[list[Any]]) -> NDArray[Any]:
    with np.errstate(over="ignore"):
        values = exact.astype(_SINGLE[exact.dtype.name])
    lost = np.isinf(values) & np.isfinite(exact)
    if lost.any():
        index = int(lost.argmax())
        fact = f"holds {exact[index]}, too large for {values.dtype}"
        raise TooLarge(_row_of(index, rows), fact, wider=dtypes.from_numpy(exact.dtype))
    return values


def _check_integers(values: NDArray[Any], rows: Sequence[list[Any]]) -> None:
    """An id or a timestamp among floats must not quietly become its neighbour."""
    suspects = np.flatnonzero(np.abs(values) >= 2 ** (np.finfo(values.dtype).nmant + 1))
    items = list(chain.from_iterable(rows)) if len(suspects) else []
    for index in suspects.tolist():
        item = items[index]
        if isinstance(item, _INTEGERS) and int(item) != int(values[index].real):
            fact = f"holds {item} among floats, and {values.dtype} would round it"
            wider = torch.complex128 if values.dtype.kind == "c" else torch.float64
            raise TooLarge(_row_of(index, rows), fact, wider=wider)


def _row_of(index: int, rows: Sequence[list[Any]]) -> int:
    return int(np.searchsorted(np.cumsum([len(row) for row in rows]), index, side="right"))


def _first(rows: Sequence[list[Any]], test: Callable[[Any], bool]) -> tuple[int, Any]:
    return next((i, item) for i, row in enumerate(rows) for item in row if test(item))
