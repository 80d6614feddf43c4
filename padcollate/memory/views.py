"""Read and write a tensor's memory without torch.

`Tensor.numpy()` would also work, but it makes the storage permanently unresizable.
"""

import ctypes
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padcollate._compat.torch_private import is_transforming

# memmove, without releasing the GIL. A worker's two threads would pass it back and forth, which
# costs more than copying a small tensor.
_copy: Any = ctypes.cast(
    ctypes.memmove,
    ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t),
)
_NBYTES = operator.attrgetter("nbytes")


class _Interface:
    __slots__ = ("__array_interface__", "tensor")

    def __init__(self, tensor: Tensor, shape: tuple[int, ...], typestr: str) -> None:
        self.tensor = tensor  # the array keeps this object, and so the memory, alive
        self.__array_interface__ = {
            "data": (_address(tensor), False),
            "shape": shape,
            "typestr": typestr,
            "version": 3,
        }


def numpy_view(tensor: Tensor) -> NDArray[Any]:
    """A writable view of a contiguous CPU tensor. A dtype that NumPy lacks shows as integers."""
    if not tensor.numel():
        return np.zeros(tensor.shape, _typestr(tensor.dtype))
    return np.asarray(_Interface(tensor, tensor.shape, _typestr(tensor.dtype)))


def bytes_of(tensor: Tensor) -> bytes:
    """The values of a CPU tensor with no lazy conjugation or negation, in order."""
    plain = tensor.contiguous()
    if plain.nbytes:
        return ctypes.string_at(_address(plain), plain.nbytes)
    return b""


def write_bytes(out: Tensor, data: bytes) -> Tensor:
    if len(data) != out.nbytes:
        raise ValueError(f"{len(data)} bytes cannot fill a tensor of {out.nbytes}.")
    if data and is_transforming():  # its tensors have no address
        out.copy_(torch.frombuffer(bytearray(data), dtype=out.dtype).view(out.shape))
    elif data:
        _copy(_address(out), data, len(data))
    return out


def copy_to_address(address: int, tensor: Tensor, size: int) -> None:
    """Write the `size` bytes that `bytes_of` gives, with no copy in between."""
    plain = tensor.contiguous()
    _copy(address, _address(plain), size)


def copy_from_address(out: Tensor, address: int) -> None:
    if is_transforming():
        write_bytes(out, ctypes.string_at(address, out.nbytes))
    else:
        _copy(_address(out), address, out.nbytes)


def are_plain_bytes(tensors: Sequence[Tensor]) -> bool:
    """Whether the memory of each of these plain, real CPU tensors is just its values, in order."""
    return all(map(Tensor.is_contiguous, tensors)) and not any(map(Tensor.is_neg, tensors))


def copy_to_rows(out: Tensor, samples: Sequence[Tensor], left: bool, *, zero_rest: bool) -> None:
    """Copy each sample, which `are_plain_bytes`, to the start or the end of its row of `out`."""
    row, width = out.data_ptr(), out.nbytes // len(samples)
    # Only long copies are worth releasing the GIL for.
    copy = ctypes.memmove if zero_rest else _copy
    for address, size in zip(map(Tensor.data_ptr, samples), map(_NBYTES, samples)):
        if size > width or (size and not (address and row)):
            raise ValueError(f"A sample of {size} bytes cannot be copied to a row of {width}.")
        copy(row + width - size if left else row, address, size)
        if zero_rest:
            ctypes.memset(row if left else row + size, 0, width - size)
        row += width


def _address(tensor: Tensor) -> int:
    address = tensor.data_ptr()
    if not (address and tensor.is_cpu and tensor.is_contiguous()):
        raise TypeError("Only the bytes of a contiguous CPU tensor can be read directly.")
    return address


@functools.cache
def _typestr(dtype: torch.dtype) -> str:
    try:
        return torch.zeros(0, dtype=dtype, device="cpu").numpy().dtype.str
    except TypeError:
        return np.dtype(f"i{dtype.itemsize}").str
