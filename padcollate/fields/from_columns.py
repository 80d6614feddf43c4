"""Validate values that were gathered from a column, whose type and sizes are known already."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padcollate._compat.torch_private import is_transforming
from padcollate.fields import dtypes
from padcollate.fields.arrays import Arrays, ArraySpec
from padcollate.fields.column import Column
from padcollate.memory.allocate import scratch
from padcollate.structure.gathered import GatheredArrays

# Samples of fewer numbers than this are joined before they are padded, which takes fewer calls.
_SHORT_SAMPLE = 128


def gathered_arrays(column: Column, values: GatheredArrays, spec: ArraySpec) -> Arrays | None:
    """None if there may be anything to warn of or refuse, which needs the values themselves."""
    only_first_axis_varies = spec.dims() in ((0,), (-len(values.sizes),))
    if is_transforming() or (values.has_blanks and not only_first_axis_varies):
        return None
    target = spec.dtype or values.dtype
    if _is_widening(values.stored, target):
        return _Unread(column, values, target)
    exact = _joined(values, values.stored)
    flat = dtypes.cast(exact, target)
    if flat is None or (spec.dtype is None and ((flat - exact).abs() > 0.5).any()):
        return None
    return Arrays(column, values.sizes, target, flat=flat)


def stack_gathered(
    column: Column, values: GatheredArrays, dtype: torch.dtype | None
) -> Tensor | None:
    """Stack a column whose rows all have one shape, or return None for any other."""
    target = dtype or values.dtype
    if values.shape is None or not _is_widening(values.stored, target) or is_transforming():
        return None
    return values.write(column.allocate((len(values), *values.shape), target))


class _Unread(Arrays):
    """Values that are still in their column, and go from there straight to the output."""

    def __init__(self, column: Column, values: GatheredArrays, dtype: torch.dtype) -> None:
        super().__init__(column, values.sizes, dtype)
        self._values = values

    def given(self) -> list[Any]:
        if self.flat is None:
            self.flat = _joined(self._values, self.dtype)
        return super().given()

    def for_padding(self) -> Arrays:
        views = self._values.views()
        if views is not None and sum([view.size for view in views]) > _SHORT_SAMPLE * self.count:
            return Arrays(self.column, self.sizes, self.dtype, pieces=views)
        return Arrays(self.column, self.sizes, self.dtype, flat=_joined(self._values, self.dtype))

    def _end_to_end(self, out: Tensor) -> Tensor | None:
        return self._values.write(out)


def _joined(values: GatheredArrays, dtype: torch.dtype) -> Tensor:
    return values.write(scratch(int(values.sizes.prod(0).sum()), dtype))


@functools.cache
def _is_widening(stored: torch.dtype, target: torch.dtype) -> bool:
    """Whether NumPy can make the cast, and no value can fail it."""
    try:
        return stored is target or np.can_cast(dtypes.name(stored), dtypes.name(target))
    except TypeError:
        return False
