"""Measure one field of every sample, for `make_loader(lengths="input_ids")`."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padcollate._util.formatting import listed
from padcollate._util.progress import track
from padcollate.fields.column import shape_of
from padcollate.structure.kinds import Sample, inherits, type_name

_BY_HAND = "Pass lengths=[one number for each sample]."


def field_lengths(dataset: Any, name: str) -> NDArray[Any]:
    """A number is its own length. An array's is that of the one axis that varies."""
    if inherits(type(dataset), "datasets", "Dataset") and dataset.format["type"] != "custom":
        if name not in dataset.column_names:
            raise _no_field(name, "The table", dataset.column_names)
        if (found := _from_arrow(dataset, name)) is not None:
            return found
        dataset = dataset.select_columns([name])
    indices = track(range(len(dataset)), f"Measuring {name!r}", len(dataset))
    shapes = [_shape(dataset[index], index, name) for index in indices]
    if len(ranks := set(map(len, shapes))) > 1:
        index = next(i for i, shape in enumerate(shapes) if len(shape) != len(shapes[0]))
        raise ValueError(
            f"{name!r} has shape {shapes[0]} in sample 0 and {shapes[index]} in sample {index}, so "
            f"its length is ambiguous. {_BY_HAND}"
        )
    sizes = np.array(shapes).reshape(len(shapes), max(ranks, default=1))
    varying = np.flatnonzero((sizes != sizes[:1]).any(0))
    if len(varying) > 1:
        raise ValueError(f"{name!r} varies on the axes {varying.tolist()}. {_BY_HAND}")
    return sizes[:, varying[0]] if len(varying) else sizes.max(1)


def _from_arrow(table: Any, name: str) -> NDArray[Any] | None:
    """The lengths from Arrow, or None if the column has nulls or is nested."""
    import pyarrow.compute as compute
    from pyarrow import types

    column = table.data.column(name)
    kind = column.type
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        column = None if types.is_nested(kind.value_type) else compute.list_value_length(column)
    elif types.is_string(kind) or types.is_large_string(kind):
        column = compute.utf8_length(column)
    elif not (types.is_integer(kind) or types.is_floating(kind)):
        return None
    # After select, shuffle or filter, the rows are those that this private table lists.
    chosen = table._indices
    if column is not None and chosen is not None:
        column = column.take(chosen.column(0))
    return None if column is None or column.null_count else np.asarray(column)


def _shape(sample: Sample, index: int, name: str) -> list[Any]:
    value = _field_of(sample, index, name)
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, numbers.Real | str | bytes):
        return [value if isinstance(value, numbers.Real) else len(value)]
    shape = shape_of(value)
    is_uneven = isinstance(value, list | tuple) and len(shape) > 1
    if not shape or (is_uneven and any(shape_of(row) != shape[1:] for row in value)):
        raise ValueError(
            f"In sample {index}, {name!r} is a {type_name(value)} that has no single length. "
            f"{_BY_HAND}"
        )
    return shape


def _field_of(sample: Sample, index: int, name: str) -> Any:
    if isinstance(sample, Mapping):
        if name not in sample:
            raise _no_field(name, f"Sample {index}", list(sample))
        return sample[name]
    if not hasattr(sample, name):
        raise ValueError(f"Sample {index} is a {type_name(sample)} with no {name!r}. {_BY_HAND}")
    return getattr(sample, name)


def _no_field(name: str, owner: str, names: list[Any]) -> ValueError:
    return ValueError(f"{owner} has no field {name!r} to measure. It has: {listed(names)}.")
