"""See a tensor's memory as a NumPy array.

`Tensor.numpy()` would do, but it makes the storage unresizable for good.
"""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class _Interface:
    __slots__ = ("__array_interface__", "tensor")

    def __init__(self, tensor: Tensor, address: int) -> None:
        self.tensor = tensor  # the array keeps this object, and so the memory, alive
        self.__array_interface__ = {
            "data": (address, False),
            "shape": tensor.shape,
            "typestr": _typestr(tensor.dtype),
            "version": 3,
        }


def numpy_view(tensor: Tensor) -> NDArray[Any]:
    """A writable view of a contiguous CPU tensor. A dtype that NumPy lacks shows as integers."""
    address = tensor.data_ptr()
    if not tensor.numel():
        return np.zeros(tensor.shape, _typestr(tensor.dtype))
    if not address or not tensor.is_cpu or not tensor.is_contiguous():
        raise TypeError("Only a contiguous tensor in the CPU's memory can be seen as an array.")
    return np.asarray(_Interface(tensor, address))


@functools.cache
def _typestr(dtype: torch.dtype) -> str:
    try:
        return torch.zeros(0, dtype=dtype, device="cpu").numpy().dtype.str
    except TypeError:
        return np.dtype(f"i{dtype.itemsize}").str
