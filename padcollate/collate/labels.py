"""Where padcollate chooses the rule for integer labels, they are padded with what losses ignore."""

import contextlib
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from padcollate.collate.rules.dense import Pad
from padcollate.fields import dtypes
from padcollate.fields.column import Column

IGNORED = -100

_PAD, _PAD_IGNORED = Pad(), Pad(value=IGNORED)


def names_labels(key: Hashable) -> bool:
    return isinstance(key, str) and (key == "labels" or key.endswith("_labels"))


def label_options(key: Hashable, dtype: torch.dtype | None) -> dict[str, Any]:
    """The options that a `Pad` needs for the field with this key."""
    if not names_labels(key) or dtype is None or not dtypes.is_integer(dtype):
        return {}
    if dtype.is_signed:
        return {"value": IGNORED}
    return {"value": IGNORED, "dtype": torch.int64}


def auto_padding(column: Column) -> Pad:
    """The rule for a one-axis field that has none."""
    if not column.path or not names_labels(column.path[-1]):
        return _PAD
    options = label_options(column.path[-1], _dtype_of(column))
    # Unsigned labels cannot hold the value, which is an error only if they need padding.
    if not options or ("dtype" in options and len(set(map(tuple, column.shapes()))) == 1):
        return _PAD
    return _PAD_IGNORED


def _dtype_of(column: Column) -> torch.dtype | None:
    """That of the first array, or int64 for lists of integers. The rule checks the rest."""
    if column.gathered is not None:
        return column.gathered.dtype
    for value in column.values:
        if isinstance(value, torch.Tensor | np.ndarray):
            return dtypes.of(value)
    # Summing is the quickest way to find a float. A sum of bools is an int too.
    with contextlib.suppress(TypeError, OverflowError), np.errstate(all="ignore"):
        first = next((value[0] for value in column.values if value), 0)
        is_whole = isinstance(sum(map(sum, column.values)), int | np.integer)
        if is_whole and not isinstance(first, bool | np.bool_):
            return torch.int64
    return None
