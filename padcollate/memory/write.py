"""Copy samples into an output.

A torch call costs as much as copying some tens of kilobytes, so small tensors are joined by one
call and placed by NumPy. Inputs are never viewed through `.numpy()`: that would make their storage
unresizable for good.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Bytes in an average sample: below the first, one masked write beats a NumPy call per sample,
# and below the second, the extra copy of joining beats torch calls per sample.
_TINY = 2 * 1024
SMALL_SAMPLE = 48 * 1024
# An output this size stays in cache, where one fill is cheaper than a fill per sample.
_CACHED = 1024 * 1024

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_LENT = (
    torch.float32,
    torch.float64,
    torch.float16,
    torch.int64,
    torch.int32,
    torch.int16,
    torch.uint8,
)

Lengths = Sequence[Sequence[int]]  # per padded axis, then per sample


def bits(tensor: Tensor) -> NDArray[Any]:
    """A NumPy view of one of our own tensors, also for dtypes that NumPy lacks."""
    try:
        return tensor.numpy()
    except TypeError:
        return tensor.view(_BITS[tensor.dtype.itemsize]).numpy()


def pad_arrays(
    out: Tensor,
    arrays: Sequence[NDArray[Any]],
    axes: Sequence[int],
    lengths: Lengths,
    fill: Tensor,
    left: bool,
) -> None:
    _place(bits(out), arrays, axes, lengths, bits(fill), left)


def pad_tensors(
    out: Tensor,
    tensors: list[Tensor],
    axes: Sequence[int],
    lengths: Lengths,
    fill: Tensor,
    left: bool,
    *,
    tracked: bool,
) -> None:
    """Pad tensors. `tracked` ones need gradients or live on another device."""
    small = out.nbytes <= SMALL_SAMPLE * len(tensors)
    if small and len(axes) == 1 and not tracked:
        pad_joined(out, torch.cat(tensors, axes[0]), axes[0], lengths[0], fill, left)
    elif not small and not tracked and out.dtype in _LENT:
        # DLPack lends NumPy the memory, whose memcpy is quicker than torch's copy.
        arrays = [np.from_dlpack(tensor.resolve_neg()) for tensor in tensors]
        pad_arrays(out, arrays, axes, lengths, fill, left)
    else:
        _place(out, tensors, axes, lengths, fill.to(out.device), left)


def pad_joined(
    out: Tensor,
    joined: Tensor,
    axis: int,
    lengths: Sequence[int] | NDArray[np.int64],
    fill: Tensor,
    left: bool,
) -> None:
    """Pad samples that lie end to end along `axis` of a tensor of our own."""
    target, source = bits(out), bits(joined)
    if axis == 0 and source.nbytes <= _TINY * len(lengths):
        narrow = np.min_scalar_type(target.shape[1])  # more comparisons to an instruction
        steps = np.arange(target.shape[1], dtype=narrow)
        target[...] = bits(fill)
        real = (steps[::-1].copy() if left else steps) < np.array(lengths, narrow)[:, None]
        if target.ndim > 2 and target.size:
            # As one item each, rows are copied whole.
            row = np.dtype((np.void, target[0, 0].nbytes))
            target = target.reshape(*real.shape, -1).view(row)[..., 0]
            source = (
                np.ascontiguousarray(source)
                .reshape(-1, target.itemsize // source.itemsize)
                .view(row)[:, 0]
            )
        target[real] = source
        return
    lead, lengths = (slice(None),) * axis, np.asarray(lengths).tolist()
    ends = accumulate(lengths)
    pieces = [source[(*lead, slice(end - size, end))] for size, end in zip(lengths, ends)]
    _place(target, pieces, (axis,), (lengths,), bits(fill), left)


def _place(
    out: Any, samples: Sequence[Any], axes: Sequence[int], lengths: Lengths, fill: Any, left: bool
) -> None:
    """Copy sample by sample. The same indexing serves tensors and arrays."""
    margins = out
    if isinstance(out, np.ndarray) and not any(fill.tobytes()):
        margins, fill = out[..., None].view(np.uint8), 0  # bytes are filled by memset
    prefilled = out.nbytes <= _CACHED
    if prefilled:
        margins[...] = fill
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
