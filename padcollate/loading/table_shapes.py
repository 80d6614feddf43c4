"""Measure a field of an Arrow or `datasets` table from its offsets, without making its rows."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as compute

from padcollate._compat.datasets_private import stored_rows
from padcollate.collate import Keep
from padcollate.collate.routing import Route, step
from padcollate.loading.arrow_columns import (
    innermost,
    is_list,
    is_plain_struct,
    struct_columns,
    unnested,
)
from padcollate.loading.sample_shapes import UNKNOWN, Shapes, no_field
from padcollate.sampling.lengths import Indices


def column_for(table: Any, name: Hashable) -> tuple[str, Route]:
    """The column that holds this field, and the way from there to the field."""
    route = Route.start(name, Keep())
    found = step(route, table.column_names, False) if route.rest != () else None
    if found is None:
        raise no_field(name, "The table", table.column_names)
    return str(found[0]), found[1]


def table_shapes(table: Any, name: Hashable) -> Shapes | None:
    """None if only the rows can tell, as for nulls, uneven lists and decoded media."""
    key, route = column_for(table, name)
    is_arrow = isinstance(table, pa.Table)
    column = table.column(key) if is_arrow else table.data.column(key)
    feature = None if is_arrow else table.features[key]
    while route.rest != ():
        if not is_plain_struct(column, feature):
            return None
        parts = struct_columns(column)
        if (found := step(route, parts, False)) is None:
            return None
        column, feature, route = parts[found[0]], feature and feature[found[0]], found[1]
    shapes = None if column.null_count else _shapes(column)
    if shapes is None or is_arrow or (rows := stored_rows(table)) is None:
        return shapes
    chosen: Shapes = shapes[rows]
    return chosen


def _shapes(column: Any) -> Shapes | None:
    kind, rank = innermost(column.type)
    if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType) or not len(column):
        return None
    if rank > 1:
        parts: list[Any] = [_nested_shapes(chunk) for chunk in column.iterchunks() if len(chunk)]
        if any(part is None for part in parts):
            return None
        return np.concatenate(parts)
    lengths = _lengths(column)
    if lengths is None:
        return None
    return np.asarray(lengths)[:, None]


def _lengths(column: Any) -> Any:
    kind = column.type
    if is_list(kind):
        return compute.list_value_length(column)
    if kind in (pa.string(), pa.large_string()):
        return compute.utf8_length(column)
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return column
    return None


def _nested_shapes(chunk: Any) -> Indices | None:
    if (found := unnested(chunk)) is None:
        return None
    # Where each row starts in the current level, and where the last one ends.
    bounds, axes = np.arange(len(chunk) + 1), []
    for level in found[0]:
        counts = np.diff(bounds)
        inner = bounds * level if isinstance(level, int) else level[bounds].astype(np.int64)
        sizes = np.diff(inner) // np.maximum(counts, 1)
        if not isinstance(level, int):
            lengths = np.diff(level[bounds[0] : bounds[-1] + 1])
            if (lengths != sizes.astype(lengths.dtype).repeat(counts)).any():
                return None
        axes.append(sizes)
        bounds = inner
    shapes = np.stack(axes, 1)
    is_empty = shapes[:, 0] == 0
    if is_empty.all() or not shapes[~is_empty].all():
        return None
    shapes[is_empty, 1:] = UNKNOWN
    return shapes
