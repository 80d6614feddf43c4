"""Find the type of error that torch's `default_collate` raises for a batch.

It depends on the values, on torch's version, and on whether this is a worker, so torch's function
is run. It is given stand-ins, so that it allocates no output and changes no sample.
"""

import warnings
from collections.abc import Callable, MutableMapping, MutableSequence, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from padcollate._compat.torch_private import COLLATE_FUNCTIONS, torchs_collate

Functions = dict[Any, Callable[..., Any]]


def error_type_in_torch(batch: Any) -> type[Exception] | None:
    stand_ins: Functions = {Tensor: _tensors, MutableMapping: _mapping, MutableSequence: _sequence}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torchs_collate(batch, collate_fn_map=COLLATE_FUNCTIONS | stand_ins)
    except Exception as error:
        return type(error)
    return None


def _tensors(values: Sequence[Any], *, collate_fn_map: Functions) -> Any:
    if all(map(_is_dense, values)):
        values = [_tiny(value, fits=value.shape == values[0].shape) for value in values]
    return COLLATE_FUNCTIONS[Tensor](values, collate_fn_map=collate_fn_map)


def _is_dense(value: Any) -> bool:
    is_strided = isinstance(value, Tensor) and value.layout is torch.strided
    return is_strided and not (value.is_nested or value.is_quantized)


def _tiny(tensor: Tensor, *, fits: bool) -> Tensor:
    size, grad = 1 if fits else 2, tensor.requires_grad
    return torch.zeros(size, dtype=tensor.dtype, device=tensor.device, requires_grad=grad)


# torch writes the batch into a shallow copy of the first sample, which may share its items with it.


def _mapping(values: Sequence[Any], *, collate_fn_map: Functions) -> Any:
    return torchs_collate([MappingProxyType(values[0]), *values[1:]], collate_fn_map=collate_fn_map)


def _sequence(values: Sequence[Any], *, collate_fn_map: Functions) -> Any:
    return torchs_collate([tuple(values[0]), *values[1:]], collate_fn_map=collate_fn_map)
