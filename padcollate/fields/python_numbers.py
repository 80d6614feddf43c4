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
from padcollate.fields.column import shape_of
from padcollate.structure.kinds import MAX_DEPTH, NUMBERS

# The numbers of each sample.
Rows = Sequence[list[Any]]

_INTEGERS = (int, np.integer, np.bool_)
_COMPLEX = (complex, np.complexfloating)
_UINT64 = np.dtype(np.uint64)
_SINGLE = {"float64": "float32", "complex128": "complex64"}


class NotNumbers(Exception):
    """The value at `position` cannot be read. The caller knows the field, and builds the error."""

    def __init__(self, position: int, fact: str) -> None:
        self.position = position
        self.fact = fact


class TooLarge(NotNumbers):
    """A number that `dtype` would overflow or round. `wider`, if any, holds all the numbers."""

    def __init__(
        self, rows: Rows, index: int, dtype: np.dtype[Any], wider: np.dtype[Any] | None
    ) -> None:
        number = list(chain.from_iterable(rows))[index]
        if isinstance(number, int) and number.bit_length() > 200:  # Python may refuse to print it
            number = "a huge integer"
        fact = f"holds {number}, which {dtype} would overflow or round"
        super().__init__(_row_of(index, rows), fact)
        self.wider = None if wider is None else dtypes.from_numpy(wider)


def flatten(value: Any, position: int = 0) -> tuple[tuple[int, ...], list[Any]]:
    """The shape and items of a number or a rectangular list."""
    if not isinstance(value, list | tuple):
        return (), [value]
    shape = [len(value)]
    items = value if type(value) is list else list(value)
    while items and isinstance(items[0], list | tuple):
        # Check this before expanding any row, since a list that contains itself twice doubles in
        # size at each level.
        if len(shape) == 1 and len(shape_of(value)) >= MAX_DEPTH:
            raise NotNumbers(position, f"contains itself or is nested {MAX_DEPTH} deep")
        width = len(items[0])
        if any(not isinstance(row, list | tuple) or len(row) != width for row in items):
            raise NotNumbers(position, "is a list whose rows differ in length")
        shape.append(width)
        items = list(chain.from_iterable(items))
    return tuple(shape), items


@functools.lru_cache(maxsize=4096)
def packer(count: int, code: str) -> Callable[..., bytes]:
    """A function from `count` numbers to their bytes, by one of `struct`'s codes."""
    return struct.Struct(f"{count}{code}").pack


def read_integers(rows: Rows) -> torch.Tensor | None:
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


def _pack_rows(rows: Rows) -> NDArray[np.int64]:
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


def read(rows: Rows, wanted: torch.dtype | None, *, single: bool) -> torch.Tensor:
    """Return all the rows' numbers, concatenated, in a dtype that suits them all.

    Floats become float32 if `single`, and float64 otherwise. With a `wanted` dtype they stay
    float64, so that the caller's cast is the only rounding.
    """
    if (integers := read_integers(rows)) is not None:
        return integers
    items = list(chain.from_iterable(rows))
    types = set(map(type, items))
    if not all(map(_is_number, types)):
        index = list(map(_is_number, map(type, items))).index(False)
        fact = f"holds a {type(items[index]).__name__} where a number should be"
        raise NotNumbers(_row_of(index, rows), fact)
    storage = _storage(types, wanted)
    exact = _read_as(storage, items, types)
    if exact is None:
        raise _overflow(rows, items, storage, types)
    may_round = wanted is not None and (wanted.is_floating_point or wanted.is_complex)
    if storage.kind not in "fc" or may_round:
        return dtypes.as_tensor(exact)
    return dtypes.as_tensor(_checked_floats(exact, rows, types, single and wanted is None))


def _checked_floats(
    exact: NDArray[Any], rows: Rows, types: Set[type], single: bool
) -> NDArray[Any]:
    """The numbers, in single precision if that is asked for, unless one would change."""
    values, name = exact, dtype_for(types, single=single)
    if single and name != exact.dtype.name and not _needs_double(rows, types):
        with np.errstate(over="ignore"):
            values = exact.astype(name)
    if (changed := _first_changed(values, exact, rows, types)) is not None:
        is_exact = _first_changed(exact, exact, rows, types) is None
        raise TooLarge(rows, changed, values.dtype, exact.dtype if is_exact else None)
    return values


def _overflow(rows: Rows, items: list[Any], dtype: np.dtype[Any], types: Set[type]) -> TooLarge:
    index = next(i for i, item in enumerate(items) if _read_as(dtype, [item], types) is None)
    fits_unsigned = dtype.kind == "i" and _read_as(_UINT64, items, types) is not None
    return TooLarge(rows, index, dtype, _UINT64 if fits_unsigned else None)


def _read_as(dtype: np.dtype[Any], items: list[Any], types: Set[type]) -> NDArray[Any] | None:
    """None if a number overflows."""
    numbers: Iterable[Any] = items
    if dtype.kind in "iu" and len(types) > 1:
        # NumPy silently wraps its own integers on overflow, but checks Python's.
        numbers = map(int, items)
    if dtype.kind == "u" and min(items, default=0) < 0:  # NumPy 1 wraps these too
        return None
    try:
        return np.fromiter(numbers, dtype, len(items))
    except OverflowError:
        return None


def _first_changed(
    values: NDArray[Any], exact: NDArray[Any], rows: Rows, types: Set[type]
) -> int | None:
    """The index of a float that has moved by over 0.5, or of an integer that has moved at all."""
    with np.errstate(invalid="ignore"):
        changed = np.abs(values - exact) > 0.5
    if any(issubclass(cls, _INTEGERS) for cls in types):
        items = list(chain.from_iterable(rows))
        for index in np.flatnonzero(np.abs(exact) >= 2**53).tolist():
            if isinstance(items[index], _INTEGERS):
                changed[index] = int(items[index]) != values[index].item()
    if changed.any():
        return int(changed.argmax())
    return None


def dtype_for(types: Set[type], *, single: bool = False) -> str | None:
    """The name of the dtype that `read` gives one row of these types, if all are numbers."""
    if not all(map(_is_number, types)):
        return None
    name = _storage(types, None).name if types else "int64"
    if single and not all(issubclass(cls, np.inexact) for cls in types):
        return _SINGLE.get(name, name)
    return name


def _needs_double(rows: Rows, types: Set[type]) -> bool:
    """Whether a sample that would be float64 by itself would be rounded by float32."""
    if types.isdisjoint([np.float64, np.complex128]):
        return False
    doubles = [row for row in rows if dtype_for(set(map(type, row)), single=True) in _SINGLE]
    exact = np.array(list(chain.from_iterable(doubles)), np.complex128)
    with np.errstate(over="ignore"):
        return not np.array_equal(exact, exact.astype(np.complex64), equal_nan=True)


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
            return _UINT64
        if wanted is None or not wanted.is_floating_point:
            return np.dtype(np.int64)
    return np.dtype(np.float64)


def _row_of(index: int, rows: Rows) -> int:
    return int(np.searchsorted(np.cumsum([len(row) for row in rows]), index, side="right"))
