"""Allocate an output where its reader can use it without another copy."""

import contextlib
import math
import os
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.utils.data import get_worker_info

from padcollate.errors import CollateError

# Up to here the worker's pipe is faster than passing a file descriptor and mapping fresh pages.
PIPE_BYTES = 512 * 1024
# From here NumPy asks Linux for huge pages, which fault in several times faster than torch's.
_HUGE_BYTES = 4 * 1024 * 1024
_ALIGNMENT = 64
_SCRATCH_BYTES = 2 * 1024 * 1024
_local = threading.local()
_poison: int | None = None

# torch has no public way to allocate shared memory without copying into it.
_new_shared = getattr(torch.UntypedStorage, "_new_shared", None)

CPU = torch.device("cpu")


def in_worker() -> bool:
    return get_worker_info() is not None


def is_ordinary(size: int) -> bool:
    """Whether `allocate` would leave an output of this many bytes to torch."""
    return size <= PIPE_BYTES or (size < _HUGE_BYTES and not in_worker())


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
    out = _empty(shape, dtype, device)
    if _poison is not None:
        out.untyped_storage().fill_(_poison)
    return out


def _empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if is_ordinary(size) or device != CPU:
        return torch.empty(shape, dtype=dtype, device=device)
    if in_worker():
        return _over(_shared_storage(size), shape, dtype)
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return _over(torch.from_numpy(block[start : start + size]).untyped_storage(), shape, dtype)


def scratch(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor for passing use, whose memory this thread's next call takes over.

    Fresh memory can cost more in page faults than a small batch costs in all else.
    """
    size = math.prod(shape) * dtype.itemsize
    if size > _SCRATCH_BYTES:
        return torch.empty(shape, dtype=dtype, device=CPU)
    if not hasattr(_local, "storage"):
        _local.storage = torch.UntypedStorage(_SCRATCH_BYTES, device=CPU)
    return _over(_local.storage, shape, dtype)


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


def _over(storage: torch.UntypedStorage, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=CPU).set_(storage, 0, tuple(shape), ())


def _shared_storage(size: int) -> torch.UntypedStorage:
    free = free_shared_bytes()
    # Older torch maps more than is free, and the worker then dies of a bus error.
    if free is not None and size > free:
        raise _no_room(size, f"{free:,} are free")
    try:
        storage: torch.UntypedStorage = (
            _new_shared(size) if _new_shared else torch.UntypedStorage(size).share_memory_()
        )
    except RuntimeError as error:
        if "Too many open files" in str(error):
            raise out_of_descriptors() from error
        raise _no_room(size, str(error)) from error
    return storage


def _no_room(size: int, detail: str) -> CollateError:
    return CollateError(
        f"Shared memory (/dev/shm) has no room for {size:,} bytes: {detail}. "
        "Enlarge it (docker run --shm-size=8g), or lower the batch size, prefetch_factor or "
        "num_workers. With num_workers=0 none is needed."
    )
