"""Copy a batch's small tensors out of a worker together, in one block of shared memory.

All of a loader's workers write to one pipe of 64 KiB. A worker that is waiting for room in it
cannot exit, and leaves half a message if it is killed. So, as with torch's own tensors, the pipe
carries only a note of where the values are.
"""

import ctypes
import functools
import pickle
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from padcollate._torch_compat import never_compiled
from padcollate.memory import pool, receive
from padcollate.memory.allocate import allocate, fresh_storage
from padcollate.memory.segment import has_spare_descriptors
from padcollate.memory.views import bytes_of, copy_from_address, copy_to_address

# Values up to this size take no more of the pipe than torch's note about one tensor does.
_INLINE_BYTES = 256

# A tensor's dtype, its shape and whether it requires gradients. A dtype's name is quicker to pickle
# than the dtype is.
Spec = tuple[str, tuple[int, ...], bool]


def reduce_copies(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """What `__reduce__` returns to make a list of copies of these dense CPU tensors.

    It runs in a queue's thread, where an exception would hang the loader. If no shared memory can
    be had, the values therefore go through the pipe after all.
    """
    specs = [(_name(t.dtype), tuple(t.shape), t.requires_grad) for t in tensors]
    size = sum([tensor.nbytes for tensor in tensors])
    if size > _INLINE_BYTES:
        if (ticket := _write_to_reused(tensors, size)) is not None:
            return _read_reused, (specs, ticket)
        if (handle := _write_to_fresh(tensors, size)) is not None:
            return _read_fresh, (specs, handle)
    return _read_inline, (specs, b"".join(map(bytes_of, tensors)))


@functools.cache
def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _write_to_reused(tensors: Sequence[Tensor], size: int) -> tuple[Any, ...] | None:
    loan = pool.lend(pool.COPIES, size)
    if loan is None:
        return None
    _write(tensors, loan.segment.address)
    return loan.ticket()


def _write_to_fresh(tensors: Sequence[Tensor], size: int) -> bytes | None:
    """Use torch's own shared memory, which every system has. Gives the pickled storage."""
    try:
        storage = fresh_storage(size)
        if not has_spare_descriptors():  # it needs a second one until it has been received
            return None
        _write(tensors, storage.data_ptr())
        return bytes(ForkingPickler.dumps(storage))
    except (OSError, RuntimeError):
        return None


def _write(tensors: Sequence[Tensor], address: int) -> None:
    for tensor in tensors:
        copy_to_address(address, tensor)
        address += tensor.nbytes


@never_compiled
def _read_reused(specs: list[Spec], ticket: tuple[Any, ...]) -> list[Tensor]:
    lease = receive.open_reused(*ticket)
    lease.segment.close_descriptor()
    return _read(specs, lease.segment.address)


@never_compiled
def _read_fresh(specs: list[Spec], handle: bytes) -> list[Tensor]:
    storage = pickle.loads(handle)
    return _read(specs, storage.data_ptr())


@never_compiled
def _read_inline(specs: list[Spec], values: bytes) -> list[Tensor]:
    block = ctypes.create_string_buffer(values)
    return _read(specs, ctypes.addressof(block))


def _read(specs: list[Spec], address: int) -> list[Tensor]:
    """Each tensor gets ordinary memory of its own, so a kept label holds nothing else."""
    tensors = []
    for dtype, shape, requires_grad in specs:
        tensor = allocate(shape, getattr(torch, dtype))
        copy_from_address(tensor, address)
        address += tensor.nbytes
        tensors.append(tensor.requires_grad_() if requires_grad else tensor)
    return tensors
