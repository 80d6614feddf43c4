"""The padding of a field that no rule names, where plain zeros on the right would be wrong.

Integer labels get the value that losses ignore. A field that lines up with a padded one must be
padded as that one is.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from padcollate.collate.rules.base import Rule, with_options
from padcollate.collate.rules.dense import Pad, holds_labels
from padcollate.errors import CollateError
from padcollate.fields import dtypes
from padcollate.fields.arrays import free_dims
from padcollate.fields.column import Column, shape_of
from padcollate.structure.walk import FieldPath, path_label

IGNORED = -100


def label_options(path: FieldPath, dtype: torch.dtype | None) -> dict[str, Any]:
    """The options that a `Pad` needs for the field at this path."""
    if not holds_labels(path) or dtype is None or not dtypes.is_integer(dtype):
        return {}
    if dtype.is_signed:
        return {"value": IGNORED}
    return {"value": IGNORED, "dtype": torch.int64}


def for_labels(column: Column, pad: Pad) -> Pad:
    """A default `Pad`, with the value that these labels need unless the user has given one."""
    if pad.value != 0 or not pad._is_built_in():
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


def row_lengths(column: Column) -> list[int | None]:
    """The length of each value that has one axis, and None for any other."""
    return [shape[0] if len(shape) == 1 else None for shape in column.shapes()]


def aligned_pad(
    column: Column, lengths: Sequence[int | None], *, only_left: bool = False
) -> FieldPath | None:
    """A field beside this one that has these varying lengths, and is rounded or left-padded."""
    for path, rule in column.context.rules.items():
        is_beside = path[:-1] == column.path[:-1] and path != column.path
        if not is_beside or not isinstance(rule, Pad):
            continue
        matters = rule.side == "left" or (rule._rounds() and not only_left)
        if matters and _have_lengths(column.context.values.get(path, ()), rule, lengths):
            return path
    return None


def _have_lengths(values: Sequence[Any], rule: Pad, lengths: Sequence[int | None]) -> bool:
    """Whether the one axis that `rule` pads varies, and has each length that is not None."""
    dim, *other_dims = free_dims(rule)
    own = [shape[dim] for shape in map(shape_of, values) if -len(shape) <= dim < len(shape)]
    if other_dims or len(own) != len(lengths) or len(set(own)) < 2:
        return False
    return {size == length for size, length in zip(own, lengths) if length is not None} == {True}


def same_layout(pad: Pad, options: Mapping[str, Any]) -> Rule | None:
    """A `Pad` for another field, with the side and the sizes of this one."""
    own = {"dim": None, "value": 0, "dtype": None, "shape": None, "none": "error"}
    return with_options(pad, {**own, **options})


def check_side(column: Column) -> None:
    """Raise if a field that padcollate would pad on the right lines up with a left-padded one."""
    partner = aligned_pad(column, row_lengths(column), only_left=True)
    if partner is not None:
        alike = same_layout(column.context.rules[partner], {"value": column.rule.value})
        raise column.make_error(
            CollateError,
            f"it has the lengths of {path_label(partner)}, which is padded on the left",
            fixes={"If they line up": alike or {"side": "left"}, "If they do not": column.rule},
        )
