"""Copy a field's samples into its output, stacked, joined or padded, and write every byte.

A torch call costs as much as copying some tens of kilobytes, so small tensors are joined by one
call and then placed by NumPy. Inputs are never viewed through `.numpy()`, which would make their
storage permanently unresizable.
"""

import functools
import struct
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padcollate._compat.torch_private import is_transforming
from padcollate._util.checks import check_number
from padcollate.errors import DtypeMismatchError
from padcollate.fields import dtypes, python_numbers
from padcollate.fields.arrays import (
    FEW_SAMPLES,
    SMALL_SAMPLE,
    ArrayOptions,
    Arrays,
    Sizes,
    is_widening,
    look_plain,
)
from padcollate.fields.column import Column
from padcollate.memory.views import are_plain_bytes, copy_to_rows, numpy_view, write_bytes
from padcollate.results.base import filler
from padcollate.structure.gathered import GatheredArrays

PadValue = complex | Literal["min", "edge", "wrap"]
PAD_MODES = ("min", "edge", "wrap")

# Below this average size in bytes, one masked write is faster than a NumPy call per sample.
_TINY = 2 * 1024
# An output this size stays in cache, where one fill is cheaper than a fill per sample.
_CACHED = 1024 * 1024

# The dtype of a field of Python numbers, and their code in `struct`.
_PACKED = {int: (torch.int64, "q"), float: (torch.float64, "d")}

_DLPACK_DTYPES = {
    torch.float32,
    torch.float64,
    torch.float16,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.uint8,
}


def stack_unvalidated(column: Column, options: ArrayOptions) -> Tensor | None:
    """Stack values that need no separate validation, or return None for any others."""
    values = column.values
    if column.gathered is not None:
        return _stack_gathered(column, column.gathered, options)
    first = values[0]
    if type(first) in _PACKED and len(column.types) == 1:
        return _stack_numbers(column, options)
    if not look_plain(column, options.dtype) or options.shape not in (None, first.shape):
        return None
    if first.nbytes * len(values) > column.context.max_bytes:
        return None
    out = column.allocate((len(values), *first.shape), first.dtype)
    try:
        return torch.stack(values, out=out)  # type: ignore[arg-type]
    except RuntimeError:  # also for a tensor that needs gradients
        return None


def _stack_gathered(column: Column, values: GatheredArrays, options: ArrayOptions) -> Tensor | None:
    dtype = options.dtype or values.dtype
    is_plain = is_widening(values.stored, dtype) and not is_transforming()
    if values.shape is None or options.shape is not None or not is_plain:
        return None
    return values.write(column.allocate((len(values), *values.shape), dtype))


def _stack_numbers(column: Column, options: ArrayOptions) -> Tensor | None:
    values = column.values
    dtype, code = _PACKED[type(values[0])]
    if options.shape or options.dtype not in (None, dtype):
        return None
    try:
        packed = python_numbers.packer(len(values), code)(*values)
    except struct.error:
        return None
    return write_bytes(column.allocate((len(values),), dtype), packed)


def stack(arrays: Arrays) -> Tensor:
    """Stack samples whose shapes are known to agree."""
    shape = (arrays.count, *arrays.shape(0))
    if arrays.needs_torch_ops:
        arrays.column.check_size(shape, arrays.dtype)
        return torch.stack(arrays.pieces())
    out = arrays.column.allocate(shape, arrays.dtype)
    if arrays.write_end_to_end(out):
        return out
    pieces = arrays.pieces()
    if isinstance(pieces[0], Tensor):
        return torch.stack(pieces, out=out)
    rows = numpy_view(out)
    for row, piece in enumerate(pieces):
        rows[row] = piece
    return out


def join(arrays: Arrays, axis: int) -> Tensor:
    """Concatenate samples whose other axes are known to agree."""
    shape = arrays.shape(0)
    shape[axis] = sum(arrays.sizes[axis])
    if arrays.needs_torch_ops:
        arrays.column.check_size(shape, arrays.dtype)
        return torch.cat(arrays.pieces(), axis)
    out = arrays.column.allocate(shape, arrays.dtype)
    if axis == 0 and arrays.write_end_to_end(out):
        return out
    pieces = arrays.pieces()
    if isinstance(pieces[0], Tensor):
        return torch.cat(pieces, axis, out=out)
    np.concatenate(pieces, axis, out=numpy_view(out))
    return out


def check_pad_value(value: Any) -> PadValue:
    if not isinstance(value, str):
        if type(value) is int:
            return value
        return check_number("value", value)
    if value not in PAD_MODES:
        raise ValueError(f'value must be a number, "min", "edge" or "wrap", not {value!r}.')
    return value  # type: ignore[return-value]


def checked_fill(column: Column, value: complex, dtype: torch.dtype, data: Arrays | None) -> Tensor:
    """`value` as a 0-d tensor. `data` is what a wider dtype would have to hold too."""
    try:
        return filler(value, dtype)
    except DtypeMismatchError:
        wider = dtypes.exact(data.given(), value) if data else None
        fixes = {"To widen the data": {"dtype": wider}} if wider else {}
        purpose = "To pad with zero"
        if value == -100:
            purpose = "If no loss is to ignore the padding"
        raise column.make_error(
            DtypeMismatchError,
            f"the pad value {value!r} does not fit {dtypes.name(dtype)}",
            fixes={**fixes, purpose: {"value": 0}},
        ) from None


def pad(arrays: Arrays, widths: Mapping[int, int], value: PadValue, left: bool) -> Tensor:
    """Pad each axis in `widths` to that size. The other axes are known to agree."""
    fill = checked_fill(arrays.column, 0 if isinstance(value, str) else value, arrays.dtype, arrays)
    if value == "min" and arrays.dtype.is_complex:
        reason, fixes = "complex numbers have no minimum", {"To pad with zero": {"value": 0}}
        raise arrays.column.make_error(DtypeMismatchError, reason, fixes=fixes)
    shape = [widths.get(axis, sizes[0]) for axis, sizes in enumerate(arrays.sizes)]
    out = arrays.column.allocate((arrays.count, *shape), arrays.dtype, arrays.device)
    all_fill_their_rows = all(min(arrays.sizes[axis]) == widths[axis] for axis in widths)
    if all_fill_their_rows and arrays.write_end_to_end(out):
        return out
    if isinstance(value, str):
        _extend(out, arrays, list(widths), value, left)
    else:
        _pad_with(out, arrays.for_padding(), list(widths), fill, left)
    return out


def _pad_with(out: Tensor, arrays: Arrays, axes: list[int], fill: Tensor, left: bool) -> None:
    lengths = [arrays.sizes[axis] for axis in axes]
    if arrays.needs_torch_ops:
        _place(out, arrays.pieces(), axes, lengths, fill.to(out.device), left)
    elif arrays.flat is not None and axes == [0]:
        _place_joined(numpy_view(out), numpy_view(arrays.flat), lengths[0], _as_array(fill), left)
    elif type((pieces := arrays.pieces())[0]) is np.ndarray:
        _place(numpy_view(out), pieces, axes, lengths, _as_array(fill), left)
    else:
        _pad_tensors(out, pieces, axes, lengths, fill, left)


def _pad_tensors(
    out: Tensor, pieces: list[Tensor], axes: list[int], lengths: Sizes, fill: Tensor, left: bool
) -> None:
    are_large = out.nbytes > SMALL_SAMPLE * len(pieces)
    is_common_dtype = out.dtype in _DLPACK_DTYPES
    goes_one_by_one = is_common_dtype and (are_large or len(pieces) <= FEW_SAMPLES)
    if goes_one_by_one and axes == [0] and are_plain_bytes(pieces):
        is_zero = _is_zero(fill)
        if out.nbytes <= _CACHED:
            copy_to_rows(out.zero_() if is_zero else out.fill_(fill), pieces, left, zero_rest=False)
            return
        if is_zero:
            copy_to_rows(out, pieces, left, zero_rest=True)
            return
    if are_large and is_common_dtype:
        # DLPack lets NumPy view the memory, and NumPy's memcpy is faster than torch's copy.
        views = [np.from_dlpack(piece.resolve_neg()) for piece in pieces]
        _place(numpy_view(out), views, axes, lengths, _as_array(fill), left)
    elif are_large or len(axes) > 1:
        _place(out, pieces, axes, lengths, fill, left)
    else:
        target, joined = numpy_view(out), numpy_view(torch.cat(pieces, axes[0]).contiguous())
        if axes == [0]:
            _place_joined(target, joined, lengths[0], _as_array(fill), left)
        else:
            views = _split(joined, axes[0], lengths[0])
            _place(target, views, axes, lengths, _as_array(fill), left)


@functools.lru_cache(maxsize=256)
def _as_array(fill: Tensor) -> NDArray[Any]:
    """Cached by identity, which works because the pad value tensors are cached too."""
    return numpy_view(fill)


@functools.lru_cache(maxsize=256)
def _is_zero(fill: Tensor) -> bool:
    """Whether all its bits are, which those of -0.0 are not."""
    return not any(_as_array(fill).tobytes())


def _split(joined: NDArray[Any], axis: int, sizes: Sequence[int]) -> list[NDArray[Any]]:
    lead = (slice(None),) * axis
    return [joined[(*lead, slice(end - n, end))] for n, end in zip(sizes, accumulate(sizes))]


def _place_joined(
    target: NDArray[Any],
    source: NDArray[Any],
    lengths: Sequence[int],
    fill: NDArray[Any],
    left: bool,
) -> None:
    """Pad the first axis of samples that lie end to end in `source`."""
    if not target.size:
        return
    if source.nbytes > _TINY * len(lengths):
        pieces = _split(source.reshape(-1, *target.shape[2:]), 0, lengths)
        _place(target, pieces, (0,), [lengths], fill, left)
        return
    margins, filling = _quickest_fill(target, fill)
    margins[...] = filling
    real = _masks(target.shape[1], left)[np.array(lengths)]
    if target.ndim > 2:
        # View each row as one item, so that it is copied whole.
        row = np.dtype((np.void, target[0, 0].nbytes))
        target = target.reshape(*real.shape, -1).view(row)[..., 0]
        source = source.reshape(-1).view(row)
    target[real] = source


def _masks(width: int, left: bool) -> NDArray[np.bool_]:
    """Row n is the mask for a length of n. The rows are windows that slide over one buffer."""
    ones, zeros = b"\1" * width, bytes(width)
    buffer, start, step = (zeros + ones, 0, 1) if left else (ones + zeros, width, -1)
    return np.ndarray((width + 1, width), bool, buffer, start, (step, 1))


def length_mask(column: Column, lengths: NDArray[np.int64], width: int, left: bool) -> Tensor:
    """int64 `[B, width]` on the CPU: 1 where a padded row has data, and 0 elsewhere."""
    out = column.allocate((len(lengths), width), torch.int64)
    numpy_view(out)[...] = _masks(width, left)[lengths]
    return out


def _quickest_fill(out: Any, fill: Any) -> tuple[Any, Any]:
    """The same memory and fill value, as bytes if the value is zero, so that memset is used."""
    if not isinstance(out, np.ndarray) or any(fill.tobytes()):
        return out, fill
    return out[..., None].view(np.uint8), 0


def _place(
    out: Any,
    samples: Sequence[Any],
    axes: Sequence[int],
    lengths: Sizes,
    fill: Any,
    left: bool,
) -> None:
    """Copy sample by sample. The same indexing serves tensors and arrays."""
    margins, fill = _quickest_fill(out, fill)
    prefilled = out.nbytes <= _CACHED
    if prefilled:
        margins[...] = fill
    if list(axes) == [0] and not left:  # the most common case, with the cheapest indexing
        for row, (sample, size) in enumerate(zip(samples, lengths[0])):
            out[row, :size] = sample
            if not prefilled:
                margins[row, size:] = fill
        return
    index: list[Any] = [slice(None)] * out.ndim
    shape = out.shape
    for row, (sample, sizes) in enumerate(zip(samples, zip(*lengths))):
        where = index.copy()
        where[0] = row
        for axis, size in zip(axes, sizes):
            gap = shape[axis + 1] - size
            if gap and not prefilled:
                where[axis + 1] = slice(gap) if left else slice(size, None)
                margins[tuple(where)] = fill
            where[axis + 1] = slice(gap, None) if left else slice(size)
        out[tuple(where)] = sample


def _extend(out: Tensor, arrays: Arrays, axes: list[int], mode: str, left: bool) -> None:
    """Pad each sample with values taken from itself: the "min", "edge" and "wrap" modes."""
    for row, sample in enumerate(arrays.tensors()):
        if not sample.numel():
            out[row] = 0
            continue
        where: list[Any] = [row, *[slice(None)] * sample.ndim]
        for axis in axes:
            size, width = sample.shape[axis], out.shape[axis + 1]
            where[axis + 1] = slice(width - size, None) if left else slice(size)
        if mode == "min" and sample.shape != out.shape[1:]:
            out[row] = _minimum(sample)
        out[tuple(where)] = sample
        if mode == "min":
            continue
        for axis in axes:
            # Each axis extends what the ones before it wrote, which fills the corners.
            where[axis + 1] = slice(None)
            _repeat(out[tuple(where)], axis, sample.shape[axis], mode, left)


def _minimum(sample: Tensor) -> Tensor:
    if sample.dtype in (torch.uint16, torch.uint32, torch.uint64):  # torch cannot reduce them
        return torch.from_numpy(numpy_view(sample.cpu().contiguous()).min(keepdims=True))
    if sample.itemsize > 1:
        return sample.min()
    return sample.float().min().to(sample.dtype)


def _repeat(row: Tensor, axis: int, size: int, mode: str, left: bool) -> None:
    """Fill an axis of `row` from the `size` entries at its start, or at its end if `left`."""
    width = row.shape[axis]

    def part(start: int, count: int) -> Tensor:
        return row.narrow(axis, width - start - count if left else start, count)

    if mode == "edge":
        part(size, width - size).copy_(part(size - 1, 1).clone())
        return
    while size < width:
        count = min(size, width - size)
        part(size, count).copy_(part(0, count).clone())
        size += count
