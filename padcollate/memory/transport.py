"""Get a batch out of a worker quickly, and fail where the failure can be reported.

A worker's queue pickles in a background thread. An exception there is printed and forgotten, and
the training loop waits for ever, so whatever could fail there is tried here first.
"""

import os
import pickle
import sys
from types import SimpleNamespace
from typing import Any, SupportsIndex

import torch
from torch import Tensor

from padcollate.errors import CollateError
from padcollate.memory.allocate import PIPE_BYTES, allocate, out_of_descriptors
from padcollate.results.base import Result

_TORCH_SAVE_PROTOCOL = 2
_MANY_DESCRIPTORS = 16
_SPARSE = (torch.sparse_coo, torch.sparse_csr)


class _Piped(Tensor):
    """A tensor that pickles as its bytes, and unpickles as a plain tensor.

    The queue picks torch's shared-memory reducer by exact type, so only a subclass can avoid it.
    Operations on one give plain tensors.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        plain = self.detach()
        if int(protocol) == _TORCH_SAVE_PROTOCOL:
            return plain.__reduce_ex__(protocol)
        if plain.layout in _SPARSE:
            parts = [p if p.is_shared() else _piped(p) for p in _sparse_parts(plain)]
            return _from_sparse_parts, (parts, plain.shape)
        flat = plain.resolve_conj().resolve_neg().reshape(-1)
        if flat.stride(0) != 1:
            flat = flat.clone(memory_format=torch.contiguous_format)
        data = bytearray(flat.view(torch.uint8).numpy().data)
        return _from_bytes, (data, plain.dtype, tuple(plain.shape), self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)


def _piped(tensor: Tensor) -> Tensor:
    return Tensor._make_subclass(_Piped, tensor, tensor.requires_grad)


def _from_bytes(data: bytearray, dtype: torch.dtype, shape: tuple[int, ...], grad: bool) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu", requires_grad=grad)
    return torch.frombuffer(data, dtype=dtype).view(shape).clone().requires_grad_(grad)


def _sparse_parts(tensor: Tensor) -> list[Tensor]:
    if tensor.layout is torch.sparse_csr:
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    tensor = tensor.coalesce()
    return [tensor.indices(), tensor.values()]


def _from_sparse_parts(parts: list[Tensor], shape: torch.Size) -> Tensor:
    if len(parts) == 3:
        return torch.sparse_csr_tensor(parts[0], parts[1], parts[2], shape, check_invariants=False)
    indices, values = parts
    return torch.sparse_coo_tensor(
        indices, values, shape, check_invariants=False, is_coalesced=True
    )


def _shared_if_large(tensor: Tensor) -> Tensor:
    if tensor.nbytes <= PIPE_BYTES or tensor.is_shared():
        return tensor
    return allocate(tensor.shape, tensor.dtype).copy_(tensor)


def sendable(value: Any, depth: int = 4) -> Any:
    """`value` with its small tensors bound for the pipe and its large ones in shared memory."""
    kind = type(value)
    if kind is Tensor:
        if not value.is_cpu or value.is_nested or value.is_quantized or value.requires_grad:
            return value
        if value.layout in _SPARSE:
            parts = [_shared_if_large(part) for part in _sparse_parts(value)]
            return _piped(_from_sparse_parts(parts, value.shape))
        if value.layout is not torch.strided:
            return value
        return _piped(value) if value.nbytes <= PIPE_BYTES else _shared_if_large(value)
    if not depth:
        return value
    if isinstance(value, Result | torch.nn.utils.rnn.PackedSequence):
        return kind._make(map(sendable, value))  # type: ignore[arg-type]
    if kind is list or kind is tuple:
        return kind([sendable(item, depth - 1) for item in value])
    if kind is dict:
        return {key: sendable(item, depth - 1) for key, item in value.items()}
    return value


_NOWHERE = SimpleNamespace(write=lambda data: None)


class _Rehearsal(pickle.Pickler):
    """Pickles into nothing, and does for each tensor only the part that can fail."""

    def __init__(self) -> None:
        super().__init__(_NOWHERE, protocol=5, buffer_callback=lambda buffer: False)
        self.descriptors = 0

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        if type(value) is not _Piped:
            if value.requires_grad and not value.is_leaf:
                raise CollateError("a tensor in it carries gradients; detach() it")
            if value.is_cpu and value.layout is torch.strided and not value.is_nested:
                value.share_memory_()
            self.descriptors += 1
        return int, ()


def rehearse(batch: Any) -> None:
    """Raise now what the worker's queue would swallow."""
    rehearsal = _Rehearsal()
    rehearsal.dump(batch)
    if rehearsal.descriptors >= _MANY_DESCRIPTORS and sys.platform != "win32":
        held: list[int] = []
        try:
            # The queue duplicates each descriptor, and needs a few more to hand them over.
            for _ in range(rehearsal.descriptors + _MANY_DESCRIPTORS):
                held.append(os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            raise out_of_descriptors() from error
        finally:
            for descriptor in held:
                os.close(descriptor)
