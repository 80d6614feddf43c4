"""Allocate an output where its reader can use it without another copy."""

import contextlib
import ctypes
import math
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.utils.data import get_worker_info

from padcollate._torch_compat import shared_storage
from padcollate.errors import CollateError

# Up to here the worker's pipe is faster than passing a file descriptor and mapping fresh pages.
PIPE_BYTES = 512 * 1024
# From here huge pages fault in several times faster than ordinary ones.
_HUGE_BYTES = 4 * 1024 * 1024
_SCRATCH_BYTES = 2 * 1024 * 1024

CPU = torch.device("cpu")

_madvise = ctypes.CDLL(None).madvise if sys.platform == "linux" else None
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


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device = CPU) -> torch.Tensor:
    """An uninitialised, contiguous tensor with a storage of its own."""
    size = math.prod(shape) * dtype.itemsize
    if size > PIPE_BYTES and device == CPU and in_worker():
        out = torch.empty(0, dtype=dtype, device=CPU).set_(_shared(size), 0, tuple(shape), ())
    else:
        out = torch.empty(size=shape, dtype=dtype, device=device)  # parsed quicker by keyword
        if size >= _HUGE_BYTES and device == CPU:
            _ask_for_huge_pages(out.data_ptr(), size)
    return out if _poison is None else _filled(out, _poison)


def scratch(count: int, dtype: torch.dtype) -> torch.Tensor:
    """A flat tensor for passing use, in memory that is reused once nothing refers to it.

    Fresh memory can cost more in page faults than a small batch costs in all else.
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
    return out if _poison is None else _filled(out, _poison)


def free_shared_bytes() -> int | None:
    """The room left for workers' batches, or None where the system does not tell."""
    try:
        area = os.statvfs("/dev/shm")
    except (AttributeError, OSError):
        return None
    return area.f_bavail * area.f_frsize if area.f_blocks else None


def out_of_descriptors() -> CollateError:
    return CollateError(
        "The worker has run out of file descriptors, and each large tensor it sends needs one. "
        "Raise the limit (ulimit -n), or put fewer separate tensors in a batch."
    )


def _filled(tensor: torch.Tensor, byte: int) -> torch.Tensor:
    tensor.view(-1).view(torch.uint8).fill_(byte)
    return tensor


def _ask_for_huge_pages(address: int, size: int) -> None:
    if _madvise is not None and address:
        skip = -address % mmap.PAGESIZE
        _madvise(ctypes.c_void_p(address + skip), ctypes.c_size_t(size - skip), mmap.MADV_HUGEPAGE)


def _shared(size: int) -> torch.UntypedStorage:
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
    return CollateError(
        f"Shared memory (/dev/shm) has no room for {size:,} bytes: {detail}. "
        "Enlarge it (docker run --shm-size=8g), or lower the batch size, prefetch_factor or "
        "num_workers. With num_workers=0 none is needed."
    )
