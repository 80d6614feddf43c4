"""`Arrays`: a field's values, validated as arrays of one rank, dtype and device.

Values of one plain type take a fast path for that type, which returns None if anything is unusual.
`convert` then reads them one by one. It accepts any values, and raises the errors.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from padcollate._compat.torch_private import is_transforming
from padcollate.errors import (
    CollateError,
    DtypeMismatchError,
    ShapeMismatchError,
)
from padcollate.fields import dtypes, python_numbers
from padcollate.fields.column import Column
from padcollate.memory.allocate import CPU, allocate, scratch
from padcollate.memory.views import write_bytes
from padcollate.structure.gathered import GatheredArrays

# For each axis, every sample's size on it. Lists, since NumPy is slow on so few numbers.
Sizes = Sequence[Sequence[int]]
Dim = int | tuple[int, ...]
Pattern = tuple[int | None, ...]

# Below this average size in bytes, the extra copy from joining tensors is faster than torch calls
# for each.
SMALL_SAMPLE = 48 * 1024
# Samples of fewer numbers than this are joined before they are padded, which takes fewer calls.
_SHORT_SAMPLE = 128

# Up to this many small tensors are copied one by one. Joining them first has a higher fixed cost.
FEW_SAMPLES = 24

KEEP_EXACT = "To keep them exact"

_PYTHON_NUMBERS = {int, float, bool, complex}
_TENSORS = {Tensor}
_DTYPE = operator.attrgetter("dtype")
_SHAPE = operator.attrgetter("shape")
_SIZE = operator.attrgetter("size")


@dataclass(frozen=True, kw_only=True, repr=False)
class ArrayOptions:
    """The options of an `ArrayRule` that say how its values are read."""

    dtype: torch.dtype | None = None
    shape: Pattern | None = None
    none: Literal["error", "empty"] = "error"


NO_OPTIONS = ArrayOptions()


def free_dims(options: ArrayOptions) -> tuple[int, ...]:
    """The axes that may vary: those in a rule's `dim` option, else those that `shape` marks."""
    dim = getattr(options, "dim", None)
    if dim is None:
        return marked_axes(options.shape) or (0,)
    if isinstance(dim, tuple):
        return dim
    return (dim,)


def marked_axes(shape: Pattern | None) -> tuple[int, ...]:
    if shape:
        return tuple(axis for axis, size in enumerate(shape) if size is None)
    return ()


class Arrays:
    """The validated samples of a field, in whichever form was cheapest to validate.

    They are held as `pieces` (all tensors or all ndarrays), concatenated in `flat`, or both.
    """

    def __init__(
        self,
        column: Column,
        sizes: Sizes,
        dtype: torch.dtype,
        *,
        pieces: list[Any] | None = None,
        flat: Tensor | None = None,
        device: torch.device = CPU,
        needs_cast: bool = False,
        needs_grad: bool = False,
    ) -> None:
        self.column = column
        self.sizes = sizes
        self.rank = len(sizes)
        self.count = len(column.values)
        self.dtype = dtype
        self.device = device
        self.flat = flat
        # The NumPy and `out=` fast paths support neither autograd nor other devices.
        self.needs_torch_ops = needs_grad or device != CPU or is_transforming()
        self._pieces = pieces
        # The cast is deferred until the output's size has been checked against `max_bytes`.
        self._needs_cast = needs_cast

    def shape(self, position: int) -> list[int]:
        return [sizes[position] for sizes in self.sizes]

    def shapes(self, axes: Sequence[int] | None = None) -> list[tuple[int, ...]]:
        """Each sample's sizes on these axes, or on all."""
        chosen = self.sizes if axes is None else [self.sizes[axis] for axis in axes]
        return list(zip(*chosen)) or [()] * self.count

    def varying(self) -> list[int]:
        return [axis for axis, own in enumerate(self.sizes) if own.count(own[0]) < self.count]

    def require_equal(self, free: Sequence[int]) -> None:
        """All axes but the `free` ones must agree."""
        odd = [] if self.rank == len(free) else [a for a in self.varying() if a not in free]
        if odd:
            which = f"axis {odd[0]} differs" if len(odd) == 1 else f"axes {odd} differ"
            advice = "Give that axis one size in the dataset, such as by mixing stereo to mono."
            raise self.column.mismatch(
                ShapeMismatchError,
                which,
                "shape",
                self.shapes(odd),
                [str(list(shape)) for shape in self.shapes()],
                advice=advice if free else None,
            )

    def lengths(self, axes: int | Sequence[int]) -> Tensor:
        """int64 `[B]` for one axis, or `[B, k]` for several."""
        if isinstance(axes, int):
            sizes, out = self.sizes[axes], allocate((self.count,), torch.int64)
        else:
            sizes = list(chain.from_iterable(self.shapes(axes)))
            out = allocate((self.count, len(axes)), torch.int64)
        return write_bytes(out, python_numbers.packer(len(sizes), "q")(*sizes))

    def pieces(self) -> list[Any]:
        """The samples in the field's dtype, as all tensors or all ndarrays."""
        if self._needs_cast:
            pieces = [dtypes.cast(dtypes.as_tensor(p), self.dtype) for p in self.given()]
            lossy = [position for position, piece in enumerate(pieces) if piece is None]
            if lossy:
                raise self._lossy(lossy)
            self._pieces, self._needs_cast = pieces, False
        return self.given()

    def tensors(self) -> list[Tensor]:
        return list(map(dtypes.as_tensor, self.pieces()))

    def given(self) -> list[Any]:
        """The samples, which may not have been cast yet."""
        if self._pieces is None:
            assert self.flat is not None
            shapes = self.shapes()
            parts = self.flat.split(list(map(math.prod, shapes)))
            self._pieces = [part.view(shape) for part, shape in zip(parts, shapes)]
        return self._pieces

    def truncated(self, limits: Mapping[int, int], keep_end: bool) -> Arrays:
        """These samples, cut to at most `limits[axis]` on each of those axes."""
        index = [slice(None)] * self.rank
        for axis, limit in limits.items():
            index[axis] = slice(-limit, None) if keep_end and limit else slice(limit)
        pieces = [piece[tuple(index)] for piece in self.given()]
        return Arrays(
            self.column,
            sizes_of([piece.shape for piece in pieces]),
            self.dtype,
            pieces=pieces,
            device=self.device,
            needs_cast=self._needs_cast,
            needs_grad=self.needs_torch_ops,
        )

    def for_padding(self) -> Arrays:
        """These samples, only to be copied from. Its ndarrays may have a narrower dtype."""
        return self

    def write_end_to_end(self, out: Tensor) -> bool:
        """Fill `out` with all the samples in one step, and say whether their form allowed it."""
        if self.flat is None or self.needs_torch_ops:
            return False
        out.copy_(self.flat.view(out.shape))
        return True

    def _lossy(self, positions: list[int]) -> CollateError:
        target, exact = dtypes.name(self.dtype), dtypes.exact(self.given())
        return self.column.make_error(
            DtypeMismatchError,
            f"a cast to {target} would overflow or lose fractions",
            self.column.describe_samples(
                positions, lambda _: f"has values that {target} cannot hold"
            ),
            fixes={"To keep every value": {"dtype": exact}} if exact else None,
            infer=exact is None,
        )


class _Unread(Arrays):
    """Values that are still in their column, and go from there straight to the output."""

    def __init__(self, column: Column, values: GatheredArrays, dtype: torch.dtype) -> None:
        super().__init__(column, values.sizes.tolist(), dtype)
        self._values = values

    def given(self) -> list[Any]:
        if self.flat is None:
            self.flat = _joined(self._values, self.dtype)
        return super().given()

    def for_padding(self) -> Arrays:
        views = self._values.views()
        if views is not None and sum(map(_SIZE, views)) > _SHORT_SAMPLE * self.count:
            return Arrays(self.column, self.sizes, self.dtype, pieces=views)
        return Arrays(self.column, self.sizes, self.dtype, flat=_joined(self._values, self.dtype))

    def write_end_to_end(self, out: Tensor) -> bool:
        self._values.write(out)
        return True


def sizes_of(shapes: Sequence[Sequence[int]]) -> Sizes:
    """Raises `ValueError` if their ranks differ."""
    return list(zip(*shapes, strict=True))


def suggested_dim(axes: Sequence[int], rank: int) -> int | tuple[int, ...]:
    """`axes` as people write them: counted from the end when they are the last ones."""
    ordered = sorted(axes)
    if ordered == list(range(rank - len(axes), rank)):
        ordered = [axis - rank for axis in ordered]
    if len(ordered) == 1:
        return ordered[0]
    return tuple(ordered)


def read_plain(column: Column, options: ArrayOptions) -> Arrays | None:
    """The values as `Arrays`, if all have one plain type and nothing about them is unusual."""
    if column.gathered is not None:
        if arrays := _gathered(column, column.gathered, options):
            return arrays
        column = Column(column.path, list(column.values), column.context)
    types = column.types
    if types == {Tensor}:
        return _tensors(column, options)
    if types == {np.ndarray}:
        return _ndarrays(column, options)
    if types == {list}:
        return _lists(column, options)
    if types <= _PYTHON_NUMBERS:
        # As one row, in which a number that fails has no position of its own.
        with contextlib.suppress(python_numbers.NotNumbers):
            exact = python_numbers.read([list(column.values)], options.dtype, single=False)
            return _from_numbers(column, options, [], exact)
    return None


def _gathered(column: Column, values: GatheredArrays, options: ArrayOptions) -> Arrays | None:
    """None if there may be anything to warn of or refuse, which needs the values themselves."""
    only_first_axis_varies = free_dims(options) in ((0,), (-len(values.sizes),))
    if is_transforming() or (values.has_blanks and not only_first_axis_varies):
        return None
    target = options.dtype or values.dtype
    if is_widening(values.stored, target):
        return _Unread(column, values, target)
    exact = _joined(values, values.stored)
    flat = dtypes.cast(exact, target)
    if flat is None or (options.dtype is None and ((flat - exact).abs() > 0.5).any()):
        return None
    return Arrays(column, values.sizes.tolist(), target, flat=flat)


def _joined(values: GatheredArrays, dtype: torch.dtype) -> Tensor:
    return values.write(scratch(int(values.sizes.prod(0).sum()), dtype))


@functools.cache
def is_widening(stored: torch.dtype, target: torch.dtype) -> bool:
    """Whether NumPy can make the cast, and no value can fail it."""
    try:
        return stored is target or np.can_cast(dtypes.name(stored), dtypes.name(target))
    except TypeError:
        return False


def _tensors(column: Column, options: ArrayOptions) -> Arrays | None:
    values = column.values
    dtype, rank, strided = values[0].dtype, values[0].ndim, torch.strided
    may_join = len(values) > FEW_SAMPLES and free_dims(options) in ((0,), (-rank,))
    if may_join and (joined := _joined_tensors(column, options.dtype)):
        return joined
    for value in values:
        if (
            value.dtype is not dtype
            or not value.is_cpu
            or value.requires_grad
            or value.layout is not strided
        ):
            return None
    if values[0].is_quantized:
        return None
    try:
        shapes = list(map(_SHAPE, values))
    except RuntimeError:  # nested tensors have none
        return None
    return _of_one_dtype(column, options, shapes, dtype)


def _joined_tensors(column: Column, dtype: torch.dtype | None) -> Arrays | None:
    """Join small tensors that differ on their first axis at most."""
    values = column.values
    first = values[0]
    may_be_small = first.ndim > 0 and 0 < first.numel() * first.itemsize <= 4 * SMALL_SAMPLE
    if not may_be_small or not look_plain(column, dtype):
        return None
    counts = list(map(Tensor.numel, values))
    total, rest = sum(counts), first.shape[1:]
    if total * first.itemsize > SMALL_SAMPLE * len(values):
        return None
    # cat skips an empty one-axis tensor, whatever the rank of the others.
    if rest and not all(counts) and len({value.ndim for value in values}) > 1:
        return None
    flat = scratch(total, first.dtype)
    try:
        torch.cat(values, out=flat.view(-1, *rest) if rest else flat)  # type: ignore[arg-type]
    except RuntimeError:
        return None
    return Arrays(column, _row_sizes(counts, rest), first.dtype, pieces=list(values), flat=flat)


def _row_sizes(counts: list[int], row: torch.Size) -> Sizes:
    """Those of tensors that have these many numbers, in rows of this shape."""
    if not row:
        return [counts]
    in_row = row.numel()
    return [[count // in_row for count in counts], *([size] * len(counts) for size in row)]


def look_plain(column: Column, dtype: torch.dtype | None) -> bool:
    """Whether these seem to be dense CPU tensors of one dtype.

    Reading one attribute of every tensor costs half as much as joining small ones, and full
    validation reads five. `stack` and `cat` reject mixed ranks, sizes, devices and layouts by
    themselves, so only the dtype is read from all.
    """
    if column.types != _TENSORS:
        return False
    values = column.values
    first = values[0]
    if not first.is_cpu or first.layout is not torch.strided or first.is_nested:
        return False
    matching = operator.countOf(map(_DTYPE, values), dtype or first.dtype)
    return matching == len(values) and not first.is_quantized


def _ndarrays(column: Column, options: ArrayOptions) -> Arrays | None:
    values = column.values
    dtype = dtypes.from_numpy(values[0].dtype)
    if dtype is None or len({value.dtype for value in values}) > 1:
        return None
    return _of_one_dtype(column, options, [value.shape for value in values], dtype)


def _of_one_dtype(
    column: Column, options: ArrayOptions, shapes: Sequence[Sequence[int]], dtype: torch.dtype
) -> Arrays | None:
    try:
        sizes = sizes_of(shapes)
    except ValueError:
        return None
    target, pieces = options.dtype or dtype, list(column.values)
    return Arrays(column, sizes, target, pieces=pieces, needs_cast=target is not dtype)


def _lists(column: Column, options: ArrayOptions) -> Arrays | None:
    values = column.values
    if not any(values):
        return None
    if (integers := python_numbers.read_integers(values)) is not None:
        return _from_numbers(column, options, [list(map(len, values))], integers)
    shapes, rows = zip(*map(python_numbers.flatten, values, range(len(values))))
    if len(set(map(len, shapes))) > 1 or not any(rows):
        return None
    exact = python_numbers.read(rows, options.dtype, single=True)
    return _from_numbers(column, options, sizes_of(shapes), exact)


def _from_numbers(
    column: Column, options: ArrayOptions, sizes: Sizes, exact: Tensor
) -> Arrays | None:
    warn_if_rounded(column, exact, options.dtype)
    flat = dtypes.cast(exact, options.dtype or exact.dtype)
    if flat is None or (options.shape is not None and len(sizes) != len(options.shape)):
        return None
    return Arrays(column, sizes, flat.dtype, flat=flat)


def warn_if_rounded(column: Column, flat: Tensor, wanted: torch.dtype | None) -> None:
    """Inside `Each` and `Maybe`, float32 may have been asked for only because of empty batches."""
    if column.context.outer is None or wanted is not torch.float32 or flat.is_complex():
        return
    moved = (flat.float().double() - flat.double()).abs()
    if ((moved > 0.5) & moved.isfinite()).any():
        fact = "float32 rounds some Python numbers by more than 0.5"
        column.warn(fact, {KEEP_EXACT: {"dtype": torch.float64}})
