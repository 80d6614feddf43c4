"""Copy small tensors out of a worker through blocks of shared memory, many to a block.

All of a loader's workers write to one pipe of 64 KiB. A worker that is waiting for room in it
cannot exit, and leaves half a message if it is killed. So, as with torch's own tensors, the pipe
carries only a note of where the values are.
"""

import ctypes
import functools
import pickle
import sys
import threading
import weakref
from multiprocessing import reduction
from typing import Any, NamedTuple

import torch
from torch import Tensor

from padcollate._compat.torch_private import never_compiled, shared_storage
from padcollate.memory import pool, receive
from padcollate.memory.allocate import COPIED_BYTES, allocate
from padcollate.memory.segment import (
    Segment,
    file_size,
    has_spare_descriptors,
    nameless_file,
    populate,
)
from padcollate.memory.views import copy_from_address, copy_to_address

# A tensor up to this size takes about as much of the pipe as torch's note about it would.
_INLINE_BYTES = 64
# Only the pages that are written to take memory.
_BLOCK_BYTES = 2 * COPIED_BYTES

# What `__reduce__` returns: a function, and the arguments with which it rebuilds the object.
Reduced = tuple[Any, tuple[Any, ...]]


class _Memory(NamedTuple):
    address: int
    # What keeps the address valid.
    owner: object


class _Block:
    """Memory that the tensors of one message are copied to, as the queue pickles each.

    The pickler's memo holds it, so it is sent once, and lives until the message is complete.
    """

    def __init__(self, memory: _Memory, reduced: Reduced) -> None:
        self._memory = memory
        self._reduced: Reduced | None = reduced
        self._used = 0
        self.room = _BLOCK_BYTES

    def append(self, tensor: Tensor, size: int) -> int:
        """Copy the tensor's values in, and return their offset."""
        offset = self._used
        if isinstance(self._memory.owner, Segment):  # a fresh one, with no pages yet
            populate(self._memory.address + offset, size)
        copy_to_address(self._memory.address + offset, tensor, size)
        self._used += size
        self.room -= size
        return offset

    def __reduce__(self) -> Reduced:
        reduced, self._reduced = self._reduced, None
        if reduced is not None:
            return reduced
        # This is a second pickler, as when one runs inside another. A block has one receiver.
        self.room = 0
        return _open_bytes, (ctypes.string_at(self._memory.address, self._used),)


_local = threading.local()


def reduce_copy(tensor: Tensor) -> Reduced | None:
    """How a queue can send a dense CPU tensor in a block, or None if it must go through the pipe.

    This runs in the queue's thread, where an exception would hang the loader.
    """
    size = tensor.nbytes
    block = _block_with_room(size) if _INLINE_BYTES < size <= _BLOCK_BYTES else None
    if block is None:
        return None
    offset = block.append(tensor, size)
    return _read, (block, offset, _name(tensor.dtype), tuple(tensor.shape), tensor.requires_grad)


def _block_with_room(size: int) -> _Block | None:
    block: _Block | None = _local.block() if hasattr(_local, "block") else None
    if block is not None and block.room >= size:
        return block
    block = _reused_block() or _fresh_block()
    if block is not None:
        _local.block = weakref.ref(block)
    return block


def _reused_block() -> _Block | None:
    loan = pool.lend(pool.COPIES, _BLOCK_BYTES)
    if loan is None or (ticket := loan.ticket()) is None:
        return None
    return _Block(_Memory(loan.segment.address, loan), (_open_reused, ticket))


def _fresh_block() -> _Block | None:
    try:
        if sys.platform == "linux":
            return _linux_block()
        return _torch_block()
    except (OSError, RuntimeError):
        return None


def _linux_block() -> _Block | None:
    """Outside /dev/shm, as reused blocks are."""
    descriptor = nameless_file(file_size(_BLOCK_BYTES), in_shared_folder=False)
    segment = Segment(descriptor)
    if not has_spare_descriptors():  # it needs a second one until it has been received
        return None
    handle = reduction.DupFd(descriptor)
    return _Block(_Memory(segment.address, segment), (_open_descriptor, (handle,)))


def _torch_block() -> _Block:
    storage = shared_storage(_BLOCK_BYTES)
    handle = bytes(reduction.ForkingPickler.dumps(storage))
    return _Block(_Memory(storage.data_ptr(), storage), (_open_storage, (handle,)))


@functools.cache
def _name(dtype: torch.dtype) -> str:
    """It is quicker to pickle than the dtype is."""
    return str(dtype).removeprefix("torch.")


# The receiver's side. The unpickler's memo holds each block until the message has been read.


@never_compiled
def _open_reused(*ticket: Any) -> _Memory:
    lease = receive.open_reused(*ticket)
    lease.segment.close_descriptor()
    return _Memory(lease.segment.address, lease)


@never_compiled
def _open_descriptor(handle: Any) -> _Memory:
    segment = Segment(handle.detach())
    segment.close_descriptor()
    return _Memory(segment.address, segment)


@never_compiled
def _open_storage(handle: bytes) -> _Memory:
    storage = pickle.loads(handle)
    return _Memory(storage.data_ptr(), storage)


@never_compiled
def _open_bytes(values: bytes) -> _Memory:
    buffer = ctypes.create_string_buffer(values)
    return _Memory(ctypes.addressof(buffer), buffer)


@never_compiled
def _read(block: _Memory, offset: int, dtype: str, shape: tuple[int, ...], grad: bool) -> Tensor:
    """The tensor gets ordinary memory of its own, so a kept label holds nothing else."""
    tensor = allocate(shape, getattr(torch, dtype))
    copy_from_address(tensor, block.address + offset)
    if grad:
        return tensor.requires_grad_()
    return tensor
