"""Read Python numbers, and lists of them, into one flat tensor."""

import array
import functools
import struct
from collections.abc import Callable, Iterable, Sequence, Set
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


class NotNumbers(Exception):
    """The value at `position` cannot be read. The caller knows the field, and builds the error."""

    def __init__(self, position: int, fact: str, *, wider: torch.dtype | None = None) -> None:
        self.position = position
        self.fact = fact
        self.wider = wider


class TooLarge(NotNumbers):
    """A number that the dtype cannot hold. `wider`, if any, is a dtype to offer."""


class Rounded(NotNumbers):
    """A float that float32 would change by more than 0.5, as it does a timestamp."""


def flatten(value: Any, position: int = 0) -> tuple[tuple[int, ...], list[Any]]:
    """The shape and items of a number or a rectangular list."""
    if not isinstance(value, list | tuple):
        return (), [value]
    shape = [len(value)]
    items = value if type(value) is list else list(value)
    while items and isinstance(items[0], list | tuple):
        # Check this before expanding any row, since a list that contains itself twice doubles in
        # size at each level.
        if len(shape) == 1 and _too_deep(value):
            raise NotNumbers(position, f"contains itself or is nested over {MAX_DEPTH} deep")
        width = len(items[0])
        if any(not isinstance(row, list | tuple) or len(row) != width for row in items):
            raise NotNumbers(position, "is a list whose rows differ in length")
        shape.append(width)
        items = list(chain.from_iterable(items))
    return tuple(shape), items


def _too_deep(value: Any) -> bool:
    for _ in range(MAX_DEPTH + 1):
        if not isinstance(value, list | tuple) or not value:
            return False
        value = value[0]
    return True


@functools.lru_cache(maxsize=4096)
def packer(count: int, code: str) -> Callable[..., bytes]:
    """A function from `count` numbers to their bytes, by one of `struct`'s codes."""
    return struct.Struct(f"{count}{code}").pack


def read_integers(rows: Sequence[list[Any]]) -> torch.Tensor | None:
    """All the rows' numbers, end to end, if they are ints that int64 holds."""
    if not {type(row[0]) for row in rows if row} <= {int}:
        return None
    try:
        values = _pack_rows(rows)
        # Anything with __index__ was packed, including masked arrays. If each row's sum is an int,
        # its items were plain ints, and summing costs a fifth as much as reading each item's type.
        with np.errstate(all="ignore"):
            plain = set(map(type, map(sum, rows))) <= {int}
    except (struct.error, TypeError, OverflowError):
        return None
    if not plain and any(map(np.ma.isMaskedArray, chain.from_iterable(rows))):
        return None
    return torch.from_numpy(values)


def _pack_rows(rows: Sequence[list[Any]]) -> NDArray[np.int64]:
    """Both methods reject floats, and read ints several times faster than NumPy or torch."""
    unsigned = array.array("Q")  # twice as fast as signed
    try:
        for row in rows:
            unsigned.fromlist(row)
    except OverflowError:
        joined = bytearray().join([packer(len(row), "q")(*row) for row in rows])
        return np.frombuffer(joined, np.int64)
    values = np.frombuffer(unsigned, np.int64)
    if values.min(initial=0) < 0:
        raise OverflowError
    return values


def read(rows: Sequence[list[Any]], wanted: torch.dtype | None, *, single: bool) -> torch.Tensor:
    """Return all the rows' numbers, concatenated, in a dtype that suits them all.

    Floats become float32 if `single`, and float64 otherwise. With a `wanted` dtype they stay
    float64, so that the caller's cast is the only rounding.
    """
    if (integers := read_integers(rows)) is not None:
        return integers
    types = set(map(type, chain.from_iterable(rows)))
    if not all(map(_is_number, types)):
        position, item = _first(rows, lambda item: not _is_number(type(item)))
        raise NotNumbers(position, f"holds a {type(item).__name__} where a number should be")
    exact = _read_as(_storage(types, wanted), rows, types)
    if exact.dtype.kind not in "fc":
        return dtypes.as_tensor(exact)
    values = exact
    if wanted is None and _narrows(types, single) and not _needs_double(rows, types):
        values = _narrowed(exact, rows)
    may_round = wanted is not None and (wanted.is_floating_point or wanted.is_complex)
    if not may_round and _has_integers(types):
        _check_integers(values, exact, rows)
    return dtypes.as_tensor(values)


def _read_as(dtype: np.dtype[Any], rows: Sequence[list[Any]], types: Set[type]) -> NDArray[Any]:
    items: Iterable[Any] = chain.from_iterable(rows)
    if dtype.kind in "iu" and len(types) > 1:
        # NumPy silently wraps its own integers on overflow, but checks Python's.
        items = map(int, items)
    try:
        # NumPy 1 also silently wraps negative Python ints.
        if dtype.kind == "u" and min(chain.from_iterable(rows), default=0) < 0:
            raise OverflowError
        return np.fromiter(items, dtype, sum(map(len, rows)))
    except OverflowError:
        position, _ = _first(rows, lambda item: _overflows(item, dtype))
        wider = _integer_dtype(rows) if dtype.kind in "iu" else None
        fact = f"holds a number that {dtype} cannot hold"
        raise TooLarge(position, fact, wider=wider) from None


def _has_integers(types: Set[type]) -> bool:
    return any(issubclass(cls, _INTEGERS) for cls in types)


def dtype_for(types: Set[type], *, single: bool = False) -> str | None:
    """The name of the dtype that `read` gives one row of these types, if all are numbers."""
    if not all(map(_is_number, types)):
        return None
    name = _storage(types, None).name if types else "int64"
    return _SINGLE.get(name, name) if _narrows(types, single) else name


def _needs_double(rows: Sequence[list[Any]], types: Set[type]) -> bool:
    """Whether a sample that would be float64 by itself would be rounded by float32."""
    if types.isdisjoint([np.float64, np.complex128]):
        return False
    doubles = [row for row in rows if dtype_for(set(map(type, row)), single=True) in _SINGLE]
    exact = np.array(list(chain.from_iterable(doubles)), np.complex128)
    with np.errstate(over="ignore"):
        return not np.array_equal(exact, exact.astype(np.complex64), equal_nan=True)


def _integer_dtype(rows: Sequence[list[Any]]) -> torch.dtype | None:
    numbers = list(map(int, chain.from_iterable(rows)))
    limits = {dtype: torch.iinfo(dtype) for dtype in (torch.int64, torch.uint64)}
    fitting = (d for d, i in limits.items() if i.min <= min(numbers) and max(numbers) <= i.max)
    return next(fitting, None)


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
    if dtype.kind in "iu":
        return not np.iinfo(dtype).min <= int(item) <= np.iinfo(dtype).max
    try:
        np.fromiter([item], dtype)
    except OverflowError:
        return True
    return False


def _narrowed(exact: NDArray[Any], rows: Sequence[list[Any]]) -> NDArray[Any]:
    with np.errstate(over="ignore", invalid="ignore"):
        values = exact.astype(_SINGLE[exact.dtype.name])
        moved = np.abs(values - exact) > 0.5
    if not moved.any():
        return values
    lost = np.isinf(values) & np.isfinite(exact)
    if lost.any():
        index = int(lost.argmax())
        fact = f"holds {exact[index]}, too large for {values.dtype}"
        raise TooLarge(_row_of(index, rows), fact, wider=_if_exact(exact, rows))
    _check_integers(values, exact, rows)
    index = int(moved.argmax())
    fact = f"holds {exact[index]}, which would become {values[index].item()}"
    raise Rounded(_row_of(index, rows), fact, wider=dtypes.from_numpy(exact.dtype))


def _check_integers(values: NDArray[Any], exact: NDArray[Any], rows: Sequence[list[Any]]) -> None:
    """Raise if an integer among floats, such as an id or a timestamp, would be rounded."""
    if (found := _rounded_integer(values, rows)) is not None:
        fact = f"holds {found[1]} among floats, and {values.dtype} would round it"
        raise TooLarge(_row_of(found[0], rows), fact, wider=_if_exact(exact, rows))


def _rounded_integer(values: NDArray[Any], rows: Sequence[list[Any]]) -> tuple[int, int] | None:
    suspects = np.flatnonzero(np.abs(values) >= 2 ** (np.finfo(values.dtype).nmant + 1))
    items = list(chain.from_iterable(rows)) if len(suspects) else []
    for index in suspects.tolist():
        item = items[index]
        if isinstance(item, _INTEGERS) and int(item) != int(values[index].real):
            return index, int(item)
    return None


def _if_exact(exact: NDArray[Any], rows: Sequence[list[Any]]) -> torch.dtype | None:
    if _rounded_integer(exact, rows):
        return None
    return dtypes.from_numpy(exact.dtype)


def _row_of(index: int, rows: Sequence[list[Any]]) -> int:
    return int(np.searchsorted(np.cumsum([len(row) for row in rows]), index, side="right"))


def _first(rows: Sequence[list[Any]], test: Callable[[Any], bool]) -> tuple[int, Any]:
    return next((i, item) for i, row in enumerate(rows) for item in row if test(item))
