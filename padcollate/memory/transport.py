"""Send a batch out of a worker quickly, and raise any error where it can be reported.

A worker's queue pickles in a background thread. An exception there is only printed, and the
training loop then waits forever, so whatever could fail there is tried here first.
"""

import functools
import os
import pickle
import sys
from multiprocessing import reduction
from types import SimpleNamespace
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor

from padcollate._compat.torch_private import NO_TORCH_FUNCTION, as_subclass, never_compiled
from padcollate.errors import CollateError
from padcollate.memory import pool
from padcollate.memory.allocate import COPIED_BYTES, allocate, making_room, out_of_descriptors
from padcollate.memory.copies import reduce_copy
from padcollate.memory.segment import lease_of
from padcollate.memory.views import bytes_of, write_bytes
from padcollate.structure.kinds import Batch
from padcollate.structure.walk import FieldPath, map_leaves

_TORCH_SAVE_PROTOCOL = 2
_MANY_DESCRIPTORS = 16
# Kept values are searched for tensors this deep.
_DEPTH = 6
_OWN_TUPLES = ("padcollate.results", "torch.nn.utils.rnn")
_SPARSE = (torch.sparse_coo, torch.sparse_csr)


class _Copied(Tensor):
    """A tensor whose values are copied when it is sent, and which arrives as a plain tensor.

    The queue picks torch's shared-memory reducer by exact type, so only a subclass can avoid it.
    Operations on one give plain tensors.
    """

    __torch_function__ = NO_TORCH_FUNCTION

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """For a plain pickle, which holds the values since it may be saved."""
        if _is_parameter(self):
            return torch.nn.Parameter, (Tensor.detach(self), self.requires_grad)
        if int(protocol) == _TORCH_SAVE_PROTOCOL:
            return Tensor.detach(self).__reduce_ex__(protocol)
        if self.layout in _SPARSE:
            parts = _sparse_parts(Tensor.detach(self))
            parts = [part if part.is_shared() else _copied(part) for part in parts]
            return _from_sparse_parts, (parts, self.shape)
        return _from_bytes, (bytes_of(self), self.dtype, tuple(self.shape), self.requires_grad)

    def detach(self) -> Tensor:
        # nn.Parameter takes a subclass only if this keeps the type.
        return _copied(Tensor.detach(self))

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(Tensor.detach(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copied = Tensor.detach(self).clone().requires_grad_(self.requires_grad)
        if _is_parameter(self):
            return torch.nn.Parameter(copied, self.requires_grad)
        return copied


def _copied(tensor: Tensor) -> Tensor:
    return as_subclass(_Copied, tensor)


def _is_parameter(tensor: Tensor) -> bool:
    return bool(vars(tensor)) and isinstance(tensor, torch.nn.Parameter)


def _from_bytes(
    data: bytes | bytearray, dtype: torch.dtype, shape: tuple[int, ...], grad: bool
) -> Tensor:
    """Saved pickles name this function, and those from 0.1.0 give it a bytearray."""
    out = write_bytes(allocate(shape, dtype), bytes(data))
    return out.requires_grad_() if grad else out


@functools.cache
def _use_blocks_in_queues() -> None:
    reduction.register(_Copied, _reduce_for_queue)


def _reduce_for_queue(tensor: Tensor) -> Any:
    is_plain = tensor.layout is torch.strided and not _is_parameter(tensor)
    reduced = reduce_copy(tensor) if is_plain else None
    return reduced or tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def _sparse_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.layout is torch.sparse_csr:
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    tensor = tensor.coalesce()
    return [tensor.indices(), tensor.values()]


def _from_sparse_parts(parts: list[Tensor], shape: torch.Size) -> Tensor:
    options: dict[str, Any] = {"size": shape, "device": "cpu", "check_invariants": False}
    if len(parts) == 3:
        return torch.sparse_csr_tensor(parts[0], parts[1], parts[2], **options)
    return torch.sparse_coo_tensor(parts[0], parts[1], is_coalesced=True, **options)


def _shared_if_large(tensor: Tensor) -> Tensor:
    # torch's reducer would lose a lazy conjugation or negation.
    is_lazy = tensor.is_conj() or tensor.is_neg()
    if tensor.nbytes <= COPIED_BYTES or (tensor.is_shared() and not is_lazy):
        return tensor
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    if span >= tensor.numel():
        return allocate(tensor.shape, tensor.dtype).copy_(tensor)
    # It is expanded, or its windows overlap: send each entry once.
    entries = allocate((span,), tensor.dtype).copy_(tensor.as_strided((span,), (1,)))
    return entries.as_strided(tensor.shape, tensor.stride())


def sendable(batch: Batch) -> Any:
    """`batch` with its small tensors marked to be copied, and its large ones in shared memory."""
    _use_blocks_in_queues()
    if type(batch) is Tensor:
        return _sendable_leaf(batch)
    return map_leaves(_sendable_leaf, batch, _is_plain_container)


def _is_plain_container(path: FieldPath, value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return len(path) < _DEPTH
    return isinstance(value, tuple) and type(value).__module__.startswith(_OWN_TUPLES)


def _sendable_leaf(value: Any) -> Any:
    if type(value) is not Tensor:
        return value
    if not value.is_cpu or value.is_nested or value.is_quantized or value.requires_grad:
        return value
    if value.layout is torch.strided:
        if value.nbytes > COPIED_BYTES:
            return _shared_if_large(value)
        return _copied(value.resolve_conj().resolve_neg())
    if value.layout in _SPARSE:
        parts = [_shared_if_large(part) for part in _sparse_parts(value)]
        return _copied(_from_sparse_parts(parts, value.shape))
    return value


_NOWHERE = SimpleNamespace(write=lambda data: None)


class _TestPickler(pickle.Pickler):
    """Discards its output, and does only the part of sending each tensor that can fail."""

    def __init__(self) -> None:
        super().__init__(_NOWHERE)
        self.descriptors = 0

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return int, ()  # it would be copied
        if not isinstance(value, Tensor):
            return NotImplemented
        if type(value) is not _Copied:
            if value.requires_grad and not value.is_leaf:
                raise CollateError("a tensor in it carries gradients; detach() it")
            if value.is_mkldnn:
                raise CollateError("a tensor in it has the mkldnn layout; call to_dense() on it")
            if value.is_cpu and value.layout is torch.strided and not value.is_nested:
                if lease_of(value.untyped_storage()) is not None:
                    return int, ()  # it can go with no descriptor
                making_room(value.share_memory_)
            self.descriptors += 1
        return int, ()


@never_compiled
def check_picklable(batch: Batch) -> None:
    """Test-pickle a batch, to raise the errors that the worker's queue would swallow."""
    pool.count_batch(is_complete=True)
    if type(batch) in (list, tuple) and all(type(field) is _Copied for field in batch):
        return  # nothing can fail, and for so small a batch the test would be a tenth of the work
    pickler = _TestPickler()
    pickler.dump(batch)
    if pickler.descriptors >= _MANY_DESCRIPTORS and sys.platform != "win32":
        held: list[int] = []
        try:
            # The queue duplicates each descriptor, and needs a few more to hand them over.
            for _ in range(pickler.descriptors + _MANY_DESCRIPTORS):
                held.append(os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            raise out_of_descriptors() from error
        finally:
            for descriptor in held:
                os.close(descriptor)
