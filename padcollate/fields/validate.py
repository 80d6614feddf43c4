"""Validate that a field's values are arrays that can be batched together.

Values of one plain type take a fast path for that type. Anything unusual falls back to
`validate_mixed`, which accepts any values and raises the errors.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padcollate.errors import (
    CollateError,
    DtypeMismatchError,
    ShapeMismatchError,
    StructureMismatchError,
)
from padcollate.fields import dtypes, python_numbers
from padcollate.fields.arrays import Arrays, ArraySpec, Pattern, sizes_of
from padcollate.fields.column import Column
from padcollate.fields.context import Remedy
from padcollate.fields.convert import read_numbers, to_arrays, warn_if_rounded
from padcollate.fields.from_columns import gathered_arrays, stack_gathered
from padcollate.fields.tensors import join_small_tensors, stack_tensors
from padcollate.memory.allocate import CPU, in_worker
from padcollate.memory.views import write_bytes

_PYTHON_NUMBERS = {int, float, bool, complex}
_INTS, _FLOATS = {int}, {float}


def validate_arrays(column: Column, spec: ArraySpec) -> Arrays:
    try:
        arrays = _of_one_type(column, spec) or validate_mixed(column, spec)
    except python_numbers.NotNumbers as error:
        raise _unreadable(column, error) from None
    if spec.shape is not None:
        require_shape(column, arrays.sizes, spec.shape)
    return arrays


def _of_one_type(column: Column, spec: ArraySpec) -> Arrays | None:
    if column.gathered is not None:
        if arrays := gathered_arrays(column, column.gathered, spec):
            return arrays
        column = Column(column.path, list(column.values), column.context)
    types = column.types
    if types == {Tensor}:
        return _tensors(column, spec)
    if types == {np.ndarray}:
        return _ndarrays(column, spec)
    if types == {list}:
        return _lists(column, spec)
    return _numbers(column, spec) if types <= _PYTHON_NUMBERS else None


def stack_quickly(column: Column, rule: Any) -> Tensor | None:
    """Stack values that need no separate validation, or return None for any others."""
    dtype, shape = (None, None) if rule is None else (rule.dtype, rule.shape)
    values, types = column.values, column.types
    if column.gathered is not None:
        return stack_gathered(column, column.gathered, dtype) if shape is None else None
    if types in (_INTS, _FLOATS):
        own = torch.int64 if types == _INTS else torch.float64
        packed = python_numbers.pack(values, own) if dtype in (None, own) and not shape else None
        if packed is None:
            return None
        return write_bytes(column.allocate((len(values),), own), packed)
    if shape is None or (
        types == {Tensor} and not values[0].is_nested and values[0].shape == shape
    ):
        return stack_tensors(column, dtype)
    return None


def _tensors(column: Column, spec: ArraySpec) -> Arrays | None:
    values = column.values
    dtype, rank, strided = values[0].dtype, values[0].ndim, torch.strided
    if spec.dims() in ((0,), (-rank,)) and (joined := join_small_tensors(column, spec.dtype)):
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
        shapes = [value.shape for value in values]
    except RuntimeError:  # nested tensors have none
        return None
    return _of_one_dtype(column, spec, shapes, dtype)


def _ndarrays(column: Column, spec: ArraySpec) -> Arrays | None:
    values = column.values
    dtype = dtypes.from_numpy(values[0].dtype)
    if dtype is None or len({value.dtype for value in values}) > 1:
        return None
    return _of_one_dtype(column, spec, [value.shape for value in values], dtype)


def _of_one_dtype(
    column: Column, spec: ArraySpec, shapes: Sequence[Sequence[int]], dtype: torch.dtype
) -> Arrays | None:
    if len(set(map(len, shapes))) > 1:
        return None
    target, pieces = spec.dtype or dtype, list(column.values)
    return Arrays(column, sizes_of(shapes), target, pieces=pieces, needs_cast=target is not dtype)


def _lists(column: Column, spec: ArraySpec) -> Arrays | None:
    values = column.values
    exact = python_numbers.read_integers(values) if any(values) else None
    if exact is not None:
        warn_if_rounded(column, exact, spec)
        sizes = np.fromiter(map(len, values), np.int64, len(values))[None]
    else:
        shapes, rows = zip(*map(python_numbers.flatten, values, range(len(values))))
        if len(set(map(len, shapes))) > 1 or not any(rows):
            return None
        sizes, exact = sizes_of(shapes), read_numbers(column, rows, spec, single=True)
    flat = dtypes.cast(exact, spec.dtype or exact.dtype)
    if flat is None or (spec.shape is not None and len(sizes) != len(spec.shape)):
        return None
    return Arrays(column, sizes, flat.dtype, flat=flat)


def _numbers(column: Column, spec: ArraySpec) -> Arrays | None:
    try:
        exact = read_numbers(column, [list(column.values)], spec, single=False)
    except python_numbers.NotNumbers:
        return None
    flat = dtypes.cast(exact, spec.dtype or exact.dtype)
    sizes = np.zeros((0, len(column.values)), np.int64)
    return None if flat is None else Arrays(column, sizes, flat.dtype, flat=flat)


def validate_mixed(column: Column, spec: ArraySpec) -> Arrays:
    pieces = to_arrays(column, spec)
    _require_one_rank(column, pieces)
    device = _common_device(column, pieces)
    needs_grad = _needs_grad(column, pieces)
    dtype = spec.dtype or _common_dtype(column, pieces)
    present = [piece for piece in pieces if piece is not None]
    if len(present) < len(pieces):
        empty = column.allocate(_empty_shape(column, present, spec), dtype, device)
        pieces = [empty if piece is None else piece for piece in pieces]
    return Arrays(
        column,
        sizes_of([piece.shape for piece in pieces]),
        dtype,
        pieces=pieces,
        device=device,
        # The cast also converts a mix of tensors and ndarrays to all tensors.
        needs_cast=True,
        needs_grad=needs_grad,
    )


def _require_one_rank(column: Column, pieces: list[Any]) -> None:
    ranks = [None if piece is None else piece.ndim for piece in pieces]
    if len(set(ranks) - {None}) > 1:
        shown = ["" if piece is None else str(list(piece.shape)) for piece in pieces]
        advice = "Give every sample the same axes in the dataset, even those of size 1."
        reason = "the number of axes differs"
        raise column.mismatch(ShapeMismatchError, reason, "shape", ranks, shown, advice=advice)


def _common_device(column: Column, pieces: list[Any]) -> torch.device:
    devices = [None if piece is None else _device_of(piece) for piece in pieces]
    distinct = {device for device in devices if device is not None}
    if len(distinct) > 1:
        advice = "Keep samples on the CPU, and move the batch with .to(device)."
        raise column.mismatch(CollateError, "the device differs", "device", devices, advice=advice)
    return next(iter(distinct), CPU)


def _device_of(array: Any) -> torch.device:
    return array.device if isinstance(array, Tensor) else CPU


def _needs_grad(column: Column, pieces: list[Any]) -> bool:
    with_grad = [i for i, piece in enumerate(pieces) if getattr(piece, "requires_grad", False)]
    if with_grad and in_worker():
        raise column.make_error(
            CollateError,
            "gradients cannot leave a worker",
            column.describe_samples(with_grad, lambda _: "requires grad"),
            advice="Return tensor.detach() from the dataset, or use num_workers=0.",
        )
    return bool(with_grad)


def _common_dtype(column: Column, pieces: list[Any]) -> torch.dtype:
    found = [None if piece is None else dtypes.of(piece) for piece in pieces]
    distinct = {dtype for dtype in found if dtype is not None}
    if len(distinct) > 1:
        raise _different_dtypes(column, pieces, found)
    return next(iter(distinct), torch.int64)


def _different_dtypes(
    column: Column, pieces: list[Any], found: list[torch.dtype | None]
) -> CollateError:
    advice = None
    if torch.int16 in found and any(dtype and dtype.is_floating_point for dtype in found):
        advice = "A cast does not scale: if this is audio, read it all in one dtype instead."
    exact = dtypes.exact([piece for piece in pieces if piece is not None])
    return column.mismatch(
        DtypeMismatchError,
        "the dtype differs",
        "dtype",
        [dtype and dtypes.name(dtype) for dtype in found],
        None,
        *([] if exact else [Remedy.KEEP]),
        advice=advice,
        fixes={"To cast them all": {"dtype": exact}} if exact else None,
    )


def _empty_shape(column: Column, present: list[Any], spec: ArraySpec) -> list[int]:
    """A shape with no entries, for `[]` and None."""
    values = column.values
    shape = list(present[0].shape) if present else _smallest_shape(spec.shape)
    blank = [position for position, value in enumerate(values) if _is_blank(value)]
    if not shape:
        lines = column.describe_samples(blank, lambda i: f"is {values[i]!r}")
        reason = "a number cannot be empty"
        raise column.make_error(StructureMismatchError, reason, lines, Remedy.MAYBE, Remedy.KEEP)
    if spec.dtype is None and column.types == {type(None)}:
        raise column.make_error(
            StructureMismatchError,
            "every sample is None, so their dtype and shape are unknown",
            advice="Give them to the rule, as in shape=(None, 32), dtype=torch.uint8.",
        )
    for dim in spec.dims():
        if isinstance(dim, int) and -len(shape) <= dim < len(shape):
            shape[dim] = 0
        elif all(shape):
            raise column.make_error(
                ShapeMismatchError,
                f"a sample is empty, and dim={dim!r} is not an axis of the shape {shape}",
                column.describe_samples(blank),
                advice="Return an array of the full rank, such as torch.zeros(0, 4).",
            )
    return shape


def _smallest_shape(pattern: Pattern | None) -> list[int]:
    return [0] if pattern is None else [size or 0 for size in pattern]


def _is_blank(value: Any) -> bool:
    return value is None or (type(value) in (list, tuple) and not value)


def require_shape(column: Column, sizes: Any, pattern: Pattern) -> None:
    """`sizes` is `[rank, samples]`."""
    fits = np.full(sizes.shape[1], len(sizes) == len(pattern))
    for found, wanted in zip(sizes, pattern):
        if wanted is not None:
            fits &= found == wanted
    if not fits.all():
        odd = np.flatnonzero(~fits).tolist()
        freed = tuple(p if (found == p).all() else None for found, p in zip(sizes, pattern))
        raise column.make_error(
            ShapeMismatchError,
            f"the rule asks for shape={pattern}",
            column.describe_samples(odd, lambda i: f"has {sizes[:, i].tolist()}"),
            Remedy.SCAN,
            advice="Fix those samples, or put None in shape for each axis that may vary.",
            fixes={"If that axis varies": {"shape": freed}},
        )


def _unreadable(column: Column, error: python_numbers.NotNumbers) -> CollateError:
    lines = column.describe_samples([error.position], lambda _: error.fact)
    if isinstance(error, python_numbers.TooLarge):
        fixes = {"To use a wider dtype": {"dtype": error.wider}} if error.wider else {}
        reason = "a number does not fit"
        return column.make_error(DtypeMismatchError, reason, lines, Remedy.KEEP, fixes=fixes)
    return column.make_error(
        StructureMismatchError,
        "a list must be a rectangle of numbers",
        lines,
        Remedy.EACH,
        Remedy.KEEP,
        advice=None if column.path else "If its items are separate fields, return them as a tuple.",
    )
