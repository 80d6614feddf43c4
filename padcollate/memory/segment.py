"""A mapped block of shared memory, and the lease that keeps it from being reused."""

import ctypes
import mmap
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from padcollate._compat.torch_private import attach_to_storage, attached_to

SHARED_FOLDER = "/dev/shm"

_PAGE = mmap.PAGESIZE
_CLOSE_ON_EXEC = 1
_POPULATE_WRITE = 23  # for madvise, from Linux 5.14
_MAP_FAILED = ctypes.c_void_p(-1).value
# Python's mmap holds a file descriptor for each mapping, and cannot advise other memory.
_libc: Any = ctypes.CDLL(None, use_errno=True) if sys.platform == "linux" else None
_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if _libc is not None:
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
    _libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    _libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    # Twice, since another thread may start a lease between the first call and the fork.
    os.register_at_fork(before=_count_fork, after_in_parent=_count_fork, after_in_child=_count_fork)


def advise(address: int, size: int, advice: int) -> None:
    """`madvise` for the pages that start within this range. Failure is ignored."""
    skip = -address % _PAGE
    if size > skip:
        _libc.madvise(address + skip, size - skip, advice)


def populate(address: int, size: int) -> None:
    """Get the pages of this range at once, which is much quicker than a fault for each."""
    advise(address, size, _POPULATE_WRITE)


def free_shared_bytes() -> int | None:
    """The room left for workers' batches, or None where the system does not tell."""
    try:
        area = os.statvfs(SHARED_FOLDER)
    except (AttributeError, OSError):
        return None
    if area.f_blocks:
        return area.f_bavail * area.f_frsize
    return None


def is_affordable(descriptor: int | None, share: float = 0.5) -> bool:
    """Whether less than this fraction of the descriptor limit was in use when this one opened.

    A new descriptor is always the lowest free number, so its value gives the count.
    """
    return descriptor is not None and descriptor < share * os.sysconf("SC_OPEN_MAX")


def has_spare_descriptors() -> bool:
    if sys.platform == "win32":  # it shares memory by name
        return True
    try:
        os.close(descriptor := os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return False
    return is_affordable(descriptor)


def nameless_file(size: int, *, in_shared_folder: bool) -> int:
    """The descriptor of a new file in memory. Nothing is left of it, however the processes end."""
    if in_shared_folder:
        with tempfile.TemporaryFile(dir=SHARED_FOLDER, buffering=0) as file:
            # Reserve the pages now, since a page that is unavailable later causes a bus error.
            os.posix_fallocate(file.fileno(), 0, size)
            return os.dup(file.fileno())
    # Not `os.memfd_create`, which conda's Python lacks.
    create = getattr(_libc, "memfd_create", None)
    descriptor: int = create(b"padcollate", _CLOSE_ON_EXEC) if create else -1
    if descriptor < 0:
        raise OSError("memfd_create failed")
    with open(descriptor, "wb", buffering=0) as memory:
        memory.truncate(size)
        return os.dup(descriptor)


def file_size(capacity: int) -> int:
    return _PAGE + capacity + -capacity % _PAGE


class Header(ctypes.Structure):
    """A segment's first page. Each count has one writer, so no lock is needed."""

    _fields_ = (
        # The number of the last batch that the worker sent in it,
        ("sent", ctypes.c_uint64),
        # and of the last that the receiver opened, and has finished with.
        ("opened", ctypes.c_uint64),
        ("released", ctypes.c_uint64),
        # Set by either side, and never cleared: the segment must not be used again.
        ("retired", ctypes.c_uint64),
    )


class Segment:
    """It owns `descriptor`, and is unmapped when the last reference to it goes."""

    _size = 0

    def __init__(self, descriptor: int) -> None:
        self.descriptor: int | None = descriptor
        os.set_inheritable(descriptor, False)  # one that came through a socket would be
        size = os.fstat(descriptor).st_size
        access = mmap.PROT_READ | mmap.PROT_WRITE
        self._start: int = _libc.mmap(None, size, access, mmap.MAP_SHARED, descriptor, 0)
        if self._start == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._size = size
        self.header = Header.from_address(self._start)
        self.address, self.capacity = self._start + _PAGE, size - _PAGE
        # While the pages are locked for a GPU: the call that unlocks them.
        self.unlocker: Callable[[], None] | None = None

    def close_descriptor(self) -> None:
        """The memory stays mapped, but can then be sent on only as a copy."""
        descriptor, self.descriptor = self.descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def free_pages(self, start: int) -> None:
        """Give back the memory from `start` on, in every process that maps it."""
        advise(self.address + start, self.capacity - start, mmap.MADV_REMOVE)

    def locked(self, unlocker: Callable[[], None]) -> None:
        self.unlocker, self._locker = unlocker, os.getpid()
        # A driver may keep locked pages from forked children, which unmap what they inherit.
        advise(self.address, self.capacity, mmap.MADV_DOFORK)

    def unlock(self) -> None:
        unlocker, self.unlocker = self.unlocker, None
        if unlocker is not None and self._locker == os.getpid():
            unlocker()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():
            return
        self.close_descriptor()
        # At exit, a call to CUDA from a daemon thread can abort the process.
        if self._size and (self.unlocker is None or threading.main_thread().is_alive()):
            self.unlock()
            _libc.munmap(self._start, self._size)


class Lease:
    """One use of a segment. It lives for as long as any tensor or array can see the memory."""

    def __init__(self, segment: Segment, size: int) -> None:
        self.segment, self._size = segment, size
        self._pid, self._forks = os.getpid(), _forks

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = (self.segment.address, False)
        return {"data": data, "shape": (self._size,), "typestr": "|u1", "version": 3}

    def storage(self) -> torch.UntypedStorage:
        storage = torch.from_numpy(np.asarray(self)).untyped_storage()
        # If torch moved the storage's data it would drop the array above, but arrays that
        # `numpy()` gave earlier would still point here.
        attach_to_storage(storage, self)
        return storage

    @property
    def crossed_fork(self) -> bool:
        """Whether another process may have inherited it."""
        return self._forks != _forks

    def reduce_once(self) -> tuple[Any, ...] | None:
        """How a queue can send the storage so that the segment is reused afterwards, if it can."""
        return None

    def end(self) -> None:
        """Called when nothing refers to the memory any more, unless it crossed a fork."""

    # Not `weakref.finalize`, which also runs at exit, when a batch may still be in use.
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or self._pid != os.getpid():
            return
        if self.crossed_fork:
            self.segment.header.retired = 1
        else:
            self.end()


def lease_of(storage: torch.UntypedStorage) -> Lease | None:
    """The lease on the memory that holds this storage's data now."""
    lease: Lease | None = attached_to(storage)
    if lease is not None and lease.segment.address == storage.data_ptr():
        return lease
    return None
