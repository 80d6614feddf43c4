"""The commonest fields, with most checks left to torch's own loop over the samples.

Reading one attribute of every tensor costs half as much as joining small ones, and the general
path reads five. `stack` and `cat` refuse mixed ranks, sizes, devices and layouts by themselves, so
only the dtype is read here. Each function gives None on any doubt, and the general path then does
the work or words the error.
"""

import array

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padcollate.errors import CollateError
from padcollate.fields import lists
from padcollate.fields.field import Field
from padcollate.memory.allocate import allocate, is_ordinary, scratch
from padcollate.memory.write import SMALL_SAMPLE

_TENSORS, _LISTS, _INTS, _FLOATS = {Tensor}, {list}, {int}, {float}


def stack(field: Field) -> Tensor | None:
    values, types = field._values, field._types
    if types in (_INTS, _FLOATS) and 8 * len(values) <= field._scope.max_bytes:
        try:
            numbers = array.array("q" if types == _INTS else "d", values)
        except OverflowError:
            return None
        return torch.from_numpy(np.frombuffer(numbers, numbers.typecode))
    if not _plain_tensors(field):
        return None
    first = values[0]
    size = first.nbytes * len(values)
    if size > field._scope.max_bytes:
        return None
    try:
        if is_ordinary(size):
            out = torch.stack(values)  # type: ignore[arg-type]
        else:
            out = allocate((len(values), *first.shape), first.dtype)
            torch.stack(values, out=out)  # type: ignore[arg-type]
    except (RuntimeError, CollateError):
        return None
    return None if out.requires_grad or not out.is_cpu else out


def join_small(field: Field) -> tuple[Tensor, NDArray[np.int64]] | None:
    """Small tensors or int lists end to end on axis 0, for passing use, and their lengths."""
    values = field._values
    if field._types == _LISTS:
        ints = lists.read_integers(values) if any(values) else None
        return None if ints is None else (ints, np.fromiter(map(len, values), np.int64))
    if not _plain_tensors(field):
        return None
    first = values[0]
    if not first.ndim or not first.numel():
        return None
    counts = np.fromiter(map(Tensor.numel, values), np.int64, len(values))
    total, step = int(counts.sum()), first.shape[1:].numel()
    if total * first.itemsize > min(SMALL_SAMPLE * len(values), field._scope.max_bytes):
        return None
    # cat passes over an empty one-axis tensor, whatever the rank of the others.
    if first.ndim > 1 and not counts.all() and len({value.ndim for value in values}) > 1:
        return None
    joined = scratch((total // step, *first.shape[1:]), first.dtype)
    try:
        torch.cat(values, out=joined)  # type: ignore[arg-type]
    except RuntimeError:  # also for a tensor that needs gradients
        return None
    return joined, counts if step == 1 else counts // step


def _plain_tensors(field: Field) -> bool:
    if field._types != _TENSORS:
        return False
    first = field._values[0]
    if not first.is_cpu or first.layout is not torch.strided or first.is_nested:
        return False
    return not first.is_quantized and len({value.dtype for value in field._values}) == 1
