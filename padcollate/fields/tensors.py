"""Validate plain CPU tensors quickly, by leaving most checks to torch's own loop over them.

Reading one attribute of every tensor costs half as much as joining small ones, and full validation
reads five. `stack` and `cat` reject mixed ranks, sizes, devices and layouts by themselves, so only
the dtype is read here. Each function returns None if anything is unusual, and the full validation
then does the work or raises the error.
"""

import operator

import numpy as np
import torch
from torch import Tensor

from padcollate.fields.arrays import Arrays
from padcollate.fields.column import Column
from padcollate.fields.padding import SMALL_SAMPLE
from padcollate.memory.allocate import scratch

_TENSORS = {Tensor}
_DTYPE = operator.attrgetter("dtype")


def stack_tensors(column: Column, dtype: torch.dtype | None) -> Tensor | None:
    values = column.values
    first = values[0]
    if not _look_plain(column, dtype) or first.nbytes * len(values) > column.context.max_bytes:
        return None
    out = column.allocate((len(values), *first.shape), first.dtype)
    try:
        return torch.stack(values, out=out)  # type: ignore[arg-type]
    except RuntimeError:  # also for a tensor that needs gradients
        return None


def join_small_tensors(column: Column, dtype: torch.dtype | None) -> Arrays | None:
    """Tensors that differ on their first axis at most."""
    values = column.values
    if column.types != _TENSORS or not _may_be_small(values[0]) or not _look_plain(column, dtype):
        return None
    first = values[0]
    counts = np.fromiter(map(Tensor.numel, values), np.int64, len(values))
    total, rest = int(np.add.reduce(counts)), first.shape[1:]
    if total * first.itemsize > SMALL_SAMPLE * len(values):
        return None
    # cat skips an empty one-axis tensor, whatever the rank of the others.
    if rest and not counts.all() and len({value.ndim for value in values}) > 1:
        return None
    flat = scratch(total, first.dtype)
    try:
        torch.cat(values, out=flat.view(-1, *rest) if rest else flat)  # type: ignore[arg-type]
    except RuntimeError:
        return None
    sizes = counts[None]
    if rest:
        sizes = np.array([[0], *zip(rest)], np.int64).repeat(len(values), 1)
        sizes[0] = counts // rest.numel()
    return Arrays(column, sizes, first.dtype, pieces=list(values), flat=flat)


def _may_be_small(first: Tensor) -> bool:
    return first.ndim > 0 and 0 < first.numel() * first.itemsize <= 4 * SMALL_SAMPLE


def _look_plain(column: Column, dtype: torch.dtype | None) -> bool:
    if column.types != _TENSORS:
        return False
    values = column.values
    first = values[0]
    if not first.is_cpu or first.layout is not torch.strided or first.is_nested:
        return False
    matching = operator.countOf(map(_DTYPE, values), dtype or first.dtype)
    return matching == len(values) and not first.is_quantized
