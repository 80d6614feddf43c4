"""Turn values of any mix of types into arrays that belong together, or say why they do not."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from padcollate._util.formatting import listed
from padcollate.errors import (
    CollateError,
    DtypeMismatchError,
    ShapeMismatchError,
    StructureMismatchError,
)
from padcollate.fields import dtypes, python_numbers
from padcollate.fields.arrays import (
    KEEP_EXACT,
    ArrayOptions,
    Arrays,
    free_dims,
    sizes_of,
    warn_if_rounded,
)
from padcollate.fields.column import Column
from padcollate.memory.allocate import CPU, in_worker
from padcollate.structure.kinds import (
    Kind,
    inherits,
    is_array_like,
    is_image,
    is_sparse,
    kind_of_type,
    type_name,
)

_NOT_AN_ARRAY = object()
_NESTED = "Return list(tensor.unbind()) from the dataset, and give that field the rule Each(Pad())."


class _Numbers(NamedTuple):
    """A Python number or a rectangular list, not yet read."""

    shape: tuple[int, ...]
    items: list[Any]


def to_arrays(column: Column, options: ArrayOptions) -> Arrays:
    """Read the values one by one, assuming nothing about them."""
    pieces = _read_all(column, options)
    _require_one_rank(column, pieces)
    device = _common_device(column, pieces)
    _refuse_gradients_in_worker(column, pieces)
    dtype = options.dtype or _common_dtype(column, pieces)
    present = [piece for piece in pieces if piece is not None]
    if len(present) < len(pieces):
        empty = column.allocate(_empty_shape(column, present, options), dtype, device)
        pieces = [empty if piece is None else piece for piece in pieces]
    return Arrays(
        column,
        sizes_of([piece.shape for piece in pieces]),
        dtype,
        pieces=pieces,
        device=device,
        # The cast also converts a mix of tensors and ndarrays to all tensors.
        needs_cast=True,
        needs_grad=any(getattr(piece, "requires_grad", False) for piece in pieces),
    )


def _read_all(column: Column, options: ArrayOptions) -> list[Any]:
    """Each value as a tensor or ndarray, or None where it is empty and has no type of its own."""
    require_one_format(column)
    pieces = [_read(column, position, options.dtype) for position in range(len(column.values))]
    if refused := [position for position, piece in enumerate(pieces) if piece is _NOT_AN_ARRAY]:
        raise _not_arrays(column, refused)
    if options.none != "empty" and type(None) in column.types:
        raise has_none(column)
    if _Numbers in map(type, pieces):
        return _with_numbers_read(column, pieces, options)
    return pieces


def _read(column: Column, position: int, dtype: torch.dtype | None) -> Any:
    """One value as a tensor, an ndarray, `_Numbers`, None or `_NOT_AN_ARRAY`."""
    value = column.values[position]
    if is_array_like(value):
        value = from_protocol(column, position, dtype)
    if dtype is not None:
        value = _as_asked_for(value, dtype)
    if _is_blank(value):
        return None
    if not isinstance(value, list | tuple) and kind_of_type(type(value)) is not Kind.NUMERIC:
        return _NOT_AN_ARRAY
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return _as_plain_array(value)
    return _Numbers(*python_numbers.flatten(value, position))


def _as_asked_for(value: Any, dtype: torch.dtype) -> Any:
    """Arrays of objects and of times count as numbers only for a rule that has a dtype."""
    if _holds_objects(value) and not np.ma.isMaskedArray(value):
        if value.size:
            return value.tolist()
        return torch.zeros(value.shape, dtype=dtype, device=CPU)
    if dtype is torch.int64 and _holds_times(value) and not np.isnat(value).any():
        return np.asarray(value).astype(np.int64)
    return value


def _as_plain_array(value: Any) -> Any:
    if not isinstance(value, Tensor):
        array = np.asarray(value)
        if dtypes.of(array) is None:
            return _NOT_AN_ARRAY
        return array
    if value.layout is not torch.strided or value.is_nested or value.is_quantized:
        return _NOT_AN_ARRAY
    if type(value) is Tensor:
        return value
    return value.as_subclass(Tensor)


def _with_numbers_read(column: Column, pieces: list[Any], options: ArrayOptions) -> list[Any]:
    """Python's numbers are read together, so that they get one dtype."""
    numbers = {i: piece for i, piece in enumerate(pieces) if type(piece) is _Numbers}
    rows = [numbers[i].items if i in numbers else [] for i in range(len(pieces))]
    are_lists = any(found.shape for found in numbers.values())
    flat = python_numbers.read(rows, options.dtype, single=are_lists)
    warn_if_rounded(column, flat, options.dtype)
    if not flat.numel():
        typed = (dtypes.of(piece) for piece in pieces if isinstance(piece, Tensor | np.ndarray))
        flat = flat.to(next(typed, None) or torch.int64)
    parts, arrays = flat.split(list(map(len, rows))), list(pieces)
    for position, found in numbers.items():
        arrays[position] = parts[position].view(found.shape)
    return arrays


def _holds_objects(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def _holds_times(value: Any) -> bool:
    is_plain = isinstance(value, np.ndarray | np.generic) and not np.ma.isMaskedArray(value)
    return is_plain and value.dtype.kind in "mM"


def format_of(value: Any) -> tuple[tuple[str, Hashable], ...]:
    """Metadata that gives an array-like's numbers their meaning, and that a tensor would lose."""
    if isinstance(value, Tensor):
        is_box = inherits(type(value), "torchvision", "BoundingBoxes")
        if is_box:
            return (("format", vars(value)["format"]),)
        return ()
    if _holds_times(value):
        return (("unit", str(value.dtype)),)
    if is_image(value):
        return (("mode", value.mode),)
    if inherits(type(value), "pandas", "DataFrame"):
        return (("columns", tuple(value.columns)),)
    # A table's row is a Series, whose labels say which number is which.
    is_row = inherits(type(value), "pandas", "Series") and value.index.inferred_type == "string"
    if is_row:
        return (("labels", tuple(value.index)),)
    return ()


def require_one_format(column: Column) -> None:
    formats = [format_of(value) or None for value in column.values]
    if len(set(formats) - {None}) > 1:
        raise column.mismatch(
            StructureMismatchError,
            "the format differs",
            "the format",
            formats,
            [describe_format(found or ()) for found in formats],
            advice="A batch is a plain tensor, with no format. Convert them to one in the dataset.",
        )


def describe_format(found: tuple[tuple[str, Hashable], ...]) -> str:
    return ", ".join(
        f"{name}={listed(value) if isinstance(value, tuple) else getattr(value, 'name', value)}"
        for name, value in found
    )


def has_none(column: Column) -> CollateError:
    nones = [position for position, value in enumerate(column.values) if value is None]
    lines = column.describe_samples(nones, lambda _: "is None")
    if not column.path and column.context.outer is None:
        return column.make_error(StructureMismatchError, "a sample is None", lines, infer=True)
    advice = "To leave such samples out, return None for the whole sample and use skip_none=True."
    reason = "a value is None"
    return column.make_error(StructureMismatchError, reason, lines, advice=advice, infer=True)


def from_protocol(column: Column, position: int, dtype: torch.dtype | None) -> Any:
    value = column.values[position]
    if isinstance(value, range):
        column.check_size([len(value)], dtype or torch.int64)
        return list(value)
    if isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)
    is_table = inherits(type(value), "pandas", "DataFrame")
    parts = [part for _, part in value.items()] if is_table else [value]
    array = np.asarray(value)
    if any(map(_has_nulls, parts)):
        reason = "it has missing entries, which would become NaN"
        advice = "Fill them in the dataset."
    elif is_table and array.dtype.kind in "fc" and any(map(_has_large_integers, parts)):
        reason = f"a number does not fit: among floats, {array.dtype} would round an integer"
        advice = "Return the table's integer columns as a field of their own."
    else:
        return array
    lines = column.describe_samples([position])
    raise column.make_error(DtypeMismatchError, reason, lines, advice=advice, infer=True)


def _has_large_integers(part: Any) -> bool:
    array = np.asarray(part)
    return array.dtype.kind in "iu" and any(float(n) != n for n in array.tolist())


def _has_nulls(value: Any) -> bool:
    """Detect Arrow, Polars and pandas nulls. A plain NaN counts as a number, not as a null."""
    if hasattr(value, "isna") and hasattr(value, "dtype"):
        return not isinstance(value.dtype, np.dtype) and bool(value.isna().any())
    count = getattr(value, "null_count", 0)
    if callable(count):
        count = count()
    return isinstance(count, int) and count > 0


def not_numbers(column: Column, error: python_numbers.NotNumbers) -> CollateError:
    lines = column.describe_samples([error.position], lambda _: error.fact)
    if not isinstance(error, python_numbers.TooLarge):
        reason = "a list must be a rectangle of numbers"
        advice = None if column.path else "If its items are separate fields, return a tuple."
        return column.make_error(StructureMismatchError, reason, lines, advice=advice, infer=True)
    reason = "a number does not fit"
    if error.wider is None:
        return column.make_error(DtypeMismatchError, reason, lines, infer=True)
    advice = f"Give its rule dtype={error.wider}, or dtype=torch.float32 to round it."
    fixes = {KEEP_EXACT: {"dtype": error.wider}}
    return column.make_error(DtypeMismatchError, reason, lines, advice=advice, fixes=fixes)


def _not_arrays(column: Column, positions: list[int]) -> CollateError:
    values = column.values
    fixes: dict[str, Any] = {}
    if all(map(is_sparse, values)):
        fixes["To batch sparse values"] = ("sparse", {"layout": "coo"})
    objects = list(filter(_holds_objects, values))
    if objects and (name := python_numbers.dtype_for({type(i) for v in objects for i in v.flat})):
        fixes["To read the objects as numbers"] = {"dtype": name}
    return column.make_error(
        StructureMismatchError if len(positions) < len(values) else CollateError,
        "the rule takes dense arrays of numbers",
        column.describe_samples(positions, lambda i: f"has type {type_name(values[i])}"),
        infer=True,
        advice=_NESTED if any(getattr(value, "is_nested", False) for value in values) else None,
        fixes=fixes,
    )


def _require_one_rank(column: Column, pieces: list[Any]) -> None:
    ranks = [None if piece is None else piece.ndim for piece in pieces]
    if len(set(ranks) - {None}) > 1:
        shown = ["" if piece is None else str(list(piece.shape)) for piece in pieces]
        advice = "Give every sample the same axes in the dataset, even those of size 1."
        reason = "the number of axes differs"
        raise column.mismatch(ShapeMismatchError, reason, "shape", ranks, shown, advice=advice)


def _common_device(column: Column, pieces: list[Any]) -> torch.device:
    devices = [None if piece is None else CPU for piece in pieces]
    for position, piece in enumerate(pieces):
        if isinstance(piece, Tensor):
            devices[position] = piece.device
    distinct = {device for device in devices if device is not None}
    if len(distinct) > 1:
        advice = "Keep samples on the CPU, and move the batch with .to(device)."
        raise column.mismatch(CollateError, "the device differs", "device", devices, advice=advice)
    return next(iter(distinct), CPU)


def _refuse_gradients_in_worker(column: Column, pieces: list[Any]) -> None:
    with_grad = [i for i, piece in enumerate(pieces) if getattr(piece, "requires_grad", False)]
    if with_grad and in_worker():
        raise column.make_error(
            CollateError,
            "gradients cannot leave a worker",
            column.describe_samples(with_grad, lambda _: "requires grad"),
            advice="Return tensor.detach() from the dataset, or use num_workers=0.",
        )


def _common_dtype(column: Column, pieces: list[Any]) -> torch.dtype:
    found = [None if piece is None else dtypes.of(piece) for piece in pieces]
    distinct = {dtype for dtype in found if dtype is not None}
    if len(distinct) > 1:
        raise _different_dtypes(column, pieces, found)
    return next(iter(distinct), torch.int64)


def _different_dtypes(column: Column, pieces: list[Any], found: list[Any]) -> CollateError:
    advice = None
    if torch.int16 in found and any(dtype and dtype.is_floating_point for dtype in found):
        advice = "A cast does not scale: if this is audio, read it all in one dtype instead."
    exact = dtypes.exact([piece for piece in pieces if piece is not None])
    return column.mismatch(
        DtypeMismatchError,
        "the dtype differs",
        "dtype",
        [dtype and dtypes.name(dtype) for dtype in found],
        advice=advice,
        fixes={"To cast them all": {"dtype": exact}} if exact else None,
    )


def _empty_shape(column: Column, present: list[Any], options: ArrayOptions) -> list[int]:
    """A shape with no entries, for `[]` and None."""
    values = column.values
    pattern = present[0].shape if present else options.shape
    shape = [0] if pattern is None else [size or 0 for size in pattern]
    blank = np.flatnonzero(list(map(_is_blank, values))).tolist()
    if not shape:
        lines = column.describe_samples(blank, lambda i: f"is {values[i]!r}")
        reason = "a number cannot be empty"
        raise column.make_error(StructureMismatchError, reason, lines, infer=True)
    if options.dtype is None and column.types == {type(None)}:
        raise column.make_error(
            StructureMismatchError,
            "every sample is None, so their dtype and shape are unknown",
            advice="Give them to the rule, as in shape=(None, 32), dtype=torch.uint8.",
        )
    for dim in free_dims(options):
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


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, list | tuple) and not value)
