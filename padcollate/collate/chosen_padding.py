"""The padding of a field that no rule names, where plain zeros on the right would be wrong.

Integer labels get the value that losses ignore. A field that lines up with a left-padded one must
be padded on that side too.
"""

import contextlib
import dataclasses
import functools
from itertools import chain
from typing import Any

import numpy as np
import torch

from padcollate.collate.rules.dense import Pad
from padcollate.errors import CollateError
from padcollate.fields import dtypes
from padcollate.fields.column import Column, shape_of
from padcollate.structure.walk import FieldPath, path_label

IGNORED = -100


def holds_labels(path: FieldPath) -> bool:
    """Whether the field is named as labels, or is inside one that is and is not a mask."""
    for key in reversed(path):
        if isinstance(key, str) and key.endswith(("labels", "mask", "masks")):
            return key == "labels" or key.endswith("_labels")
    return False


def label_options(path: FieldPath, dtype: torch.dtype | None) -> dict[str, Any]:
    """The options that a `Pad` needs for the field at this path."""
    if not holds_labels(path) or dtype is None or not dtypes.is_integer(dtype):
        return {}
    if dtype.is_signed:
        return {"value": IGNORED}
    return {"value": IGNORED, "dtype": torch.int64}


def for_field(column: Column, pad: Pad) -> Pad:
    """A default `Pad`, with the value that this field needs unless the user has given one."""
    if not holds_labels(column.path) or pad.value != 0:
        return pad
    options = label_options(column.path, pad.dtype or _dtype_of(column))
    # Unsigned labels cannot hold the value, which is an error only if they need padding.
    if not options or ("dtype" in options and len(set(map(tuple, column.shapes()))) == 1):
        return pad
    return _ignoring(pad)


@functools.lru_cache(maxsize=32)
def _ignoring(pad: Pad) -> Pad:
    return dataclasses.replace(pad, value=IGNORED)


def _dtype_of(column: Column) -> torch.dtype | None:
    """That of the first array with values, or int64 for lists of integers."""
    if column.gathered is not None:
        return column.gathered.dtype
    filled = [value for value in column.values if shape_of(value) and all(shape_of(value))]
    for value in filled:
        if isinstance(value, torch.Tensor | np.ndarray):
            return dtypes.of(value)
    # Summing is the quickest way to find a float. A sum of bools is an int too.
    with contextlib.suppress(TypeError, OverflowError, IndexError), np.errstate(all="ignore"):
        rows = filled
        for _ in shape_of(filled[0])[1:] if filled else ():
            rows = list(chain.from_iterable(rows))
        is_whole = isinstance(sum(map(sum, rows)), int | np.integer)
        if is_whole and not (rows and isinstance(rows[0][0], bool | np.bool_)):
            return torch.int64
    return None


def left_padded_partner(column: Column) -> FieldPath | None:
    """A field beside this one that is padded on the left, and has the same varying lengths."""
    context = column.context
    for path, rule in context.rules.items():
        is_beside = path[:-1] == column.path[:-1] and path != column.path
        if is_beside and isinstance(rule, Pad) and rule.side == "left":
            own, theirs = column.shapes(), Column(path, context.values[path], context).shapes()
            lengths = [shape[0] for shape in own if len(shape) == 1]
            if len(set(lengths)) > 1 and lengths == [shape[0] for shape in theirs if shape]:
                return path
    return None


def check_side(column: Column) -> None:
    """Raise if a field that padcollate would pad on the right lines up with a left-padded one."""
    if (partner := left_padded_partner(column)) is not None:
        raise column.make_error(
            CollateError,
            f"it has the lengths of {path_label(partner)}, which is padded on the left",
            fixes={"If they line up": {"side": "left"}, "If they do not": {"side": "right"}},
        )
