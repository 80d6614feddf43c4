"""Copy a batch's small tensors out of a worker together, in one block of shared memory.

All of a loader's workers write to one pipe of 64 KiB. A worker that is waiting for room in it
cannot exit, and leaves half a message if it is killed. So, as with torch's own tensors, the pipe
carries only a note of where the values are.
"""

import pickle
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padcollate._torch_compat import never_compiled
from padcollate.errors import CollateError
from padcollate.memory import pool, receive
from padcollate.memory.allocate import CPU, allocate, fresh_storage
from padcollate.memory.segment import has_spare_descriptors
from padcollate.memory.views import bytes_of, numpy_view, write_bytes

# Values up to this size take no more of the pipe than torch's note about one tensor does.
_INLINE_BYTES = 256

# A tensor's dtype, its shape and whether it requires gradients.
Spec = tuple[torch.dtype, tuple[int, ...], bool]


def reduce_copies(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """What `__reduce__` returns to make a list of copies of these dense CPU tensors.

    It runs in a queue's thread, where an exception would hang the loader. If no shared memory can
    be had, the values therefore go through the pipe after all.
    """
    specs = [(tensor.dtype, tuple(tensor.shape), tensor.requires_grad) for tensor in tensors]
    values = [bytes_of(tensor) for tensor in tensors]
    size = sum(map(len, values))
    if size > _INLINE_BYTES:
        if (ticket := _write_to_reused(values, size)) is not None:
            return _read_reused, (specs, ticket)
        if (handle := _write_to_fresh(values, size)) is not None:
            return _read_fresh, (specs, handle)
    return _read_inline, (specs, b"".join(values))


def _write_to_reused(values: list[memoryview], size: int) -> tuple[Any, ...] | None:
    loan = pool.lend(pool.COPIES, size)
    if loan is None or (ticket := loan.ticket()) is None:
        return None
    _write(values, np.asarray(loan).data)
    return ticket


def _write_to_fresh(values: list[memoryview], size: int) -> bytes | None:
    """Use torch's own shared memory, which every system has. Gives the pickled storage."""
    try:
        storage = fresh_storage(size)
        if not has_spare_descriptors():  # it needs a second one until it has been received
            return None
        _write(values, _as_memory(storage))
        return bytes(ForkingPickler.dumps(storage))
    except (CollateError, OSError, RuntimeError):
        return None


@never_compiled
def _read_reused(specs: list[Spec], ticket: tuple[Any, ...]) -> list[Tensor]:
    lease = receive.open_reused(*ticket)
    lease.segment.close_descriptor()
    return _read(specs, np.asarray(lease).data)


@never_compiled
def _read_fresh(specs: list[Spec], handle: bytes) -> list[Tensor]:
    return _read(specs, _as_memory(pickle.loads(handle)))


@never_compiled
def _read_inline(specs: list[Spec], values: bytes) -> list[Tensor]:
    return _read(specs, memoryview(values))


def _as_memory(storage: torch.UntypedStorage) -> memoryview:
    return numpy_view(allocate((0,), torch.uint8, CPU).set_(storage)).data


def _write(values: list[memoryview], block: memoryview) -> None:
    start = 0
    for value in values:
        block[start : start + len(value)] = value
        start += len(value)


def _read(specs: list[Spec], block: memoryview) -> list[Tensor]:
    """Each tensor gets ordinary memory of its own, so a kept label holds nothing else."""
    tensors, start = [], 0
    for dtype, shape, requires_grad in specs:
        tensor = allocate(shape, dtype)
        write_bytes(tensor, block[start : start + tensor.nbytes])
        start += tensor.nbytes
        tensors.append(tensor.requires_grad_() if requires_grad else tensor)
    return tensors
