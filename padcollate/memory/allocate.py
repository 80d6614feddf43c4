"""Allocate an output where its reader can use it without another copy."""

import contextlib
import math
import mmap
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch.utils.data import get_worker_info

from padcollate._compat.torch_private import never_compiled, shared_storage
from padcollate.errors import CollateError, NoRoomError
from padcollate.memory import pool
from padcollate.memory.segment import advise, free_shared_bytes

T = TypeVar("T")

# Up to this size a worker's output is sent as a copy, and arrives as an ordinary tensor that holds
# no shared memory.
COPIED_BYTES = 512 * 1024
# From this size on, huge pages are faulted in several times faster than ordinary ones.
_HUGE_BYTES = 4 * 1024 * 1024
_SCRATCH_BYTES = 2 * 1024 * 1024

CPU = torch.device("cpu")

_local = threading.local()
_poison: int | None = None


def in_worker() -> bool:
    return get_worker_info() is not None


@contextlib.contextmanager
def poisoned(byte: int) -> Iterator[None]:
    """For tests: fill each allocation with this byte, so that unwritten memory shows."""
    global _poison
    before, _poison = _poison, byte
    try:
        yield
    finally:
        _poison = before


def allocate(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device = CPU, field: Hashable = None
) -> torch.Tensor:
    """An uninitialised, contiguous tensor with a storage of its own.

    In a worker, successive outputs of one `field` reuse the same shared-memory buffers.
    """
    size = math.prod(shape) * dtype.itemsize
    if size > COPIED_BYTES and device == CPU and in_worker():
        storage = _reused(size, (field, dtype)) or making_room(lambda: _fresh(size))
        out = torch.empty(0, dtype=dtype, device=CPU).set_(storage, 0, tuple(shape), ())
    else:
        out = torch.empty(size=shape, dtype=dtype, device=device)  # parsed quicker by keyword
        if size >= _HUGE_BYTES and device == CPU and sys.platform == "linux" and out.data_ptr():
            advise(out.data_ptr(), size, mmap.MADV_HUGEPAGE)
    if _poison is None:
        return out
    return _filled(out, _poison)


def scratch(count: int, dtype: torch.dtype) -> torch.Tensor:
    """A flat tensor for temporary use, in memory that is reused once nothing refers to it.

    For a small batch, the page faults of fresh memory can cost more than all the other work.
    """
    size = count * dtype.itemsize
    lent = getattr(_local, "lent", None)
    if not 0 < size <= _SCRATCH_BYTES or (lent is not None and lent() is not None):
        out = torch.empty(count, dtype=dtype, device=CPU)
    else:
        if lent is None:
            _local.block = np.empty(_SCRATCH_BYTES, np.uint8)
        part = _local.block[:size]
        _local.lent = weakref.ref(part)
        out = torch.frombuffer(part, dtype=dtype)
    if _poison is None:
        return out
    return _filled(out, _poison)


def making_room(share: Callable[[], T]) -> T:
    """Call a function that needs shared memory. If it fails, free the spare buffers and retry."""
    try:
        return share()
    except (CollateError, RuntimeError):
        pool.give_up_spares()
    return share()


def out_of_descriptors() -> CollateError:
    return NoRoomError(
        "The worker has run out of file descriptors, and each large tensor it sends needs one. "
        "Raise the limit (ulimit -n), or put fewer separate tensors in a batch."
    )


def _filled(tensor: torch.Tensor, byte: int) -> torch.Tensor:
    tensor.view(-1).view(torch.uint8).fill_(byte)
    return tensor


@never_compiled
def _reused(size: int, field: Hashable) -> torch.UntypedStorage | None:
    pool.count_batch(is_complete=False)
    loan = pool.lend(field, size)
    return None if loan is None else loan.storage()


def _fresh(size: int) -> torch.UntypedStorage:
    free = free_shared_bytes()
    # Older torch maps more than is free, and the worker then dies of a bus error.
    if free is not None and size > free:
        raise _no_room(size, f"{free:,} are free")
    try:
        return shared_storage(size)
    except RuntimeError as error:
        if "Too many open files" in str(error):
            raise out_of_descriptors() from error
        raise _no_room(size, str(error)) from error


def _no_room(size: int, detail: str) -> CollateError:
    return NoRoomError(
        f"Shared memory (/dev/shm) has no room for {size:,} bytes: {detail}. "
        "Enlarge it (docker run --shm-size=8g), or lower the batch size, prefetch_factor or "
        "num_workers. With num_workers=0 none is needed."
    )
