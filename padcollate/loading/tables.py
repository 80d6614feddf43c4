"""Read a batch from an Arrow or `datasets` table, without making its rows.

The values are those that the rows would have.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from padcollate._util.formatting import listed
from padcollate.fields import dtypes
from padcollate.loading.array_columns import example_tensor
from padcollate.loading.arrow_columns import (
    ArrowColumn,
    Found,
    Rows,
    innermost,
    is_plain_struct,
    struct_columns,
)
from padcollate.memory.views import numpy_view
from padcollate.sampling.lengths import Indices
from padcollate.structure.gathered import Columns, GatheredArrays, GatheredFields
from padcollate.structure.kinds import Sample

# A table's format: None for Python's own lists and numbers, "numpy" or "torch".
Format = str | None
# Gives a column's values for some rows, or None if those must be read in the ordinary way.
Gather = Callable[[Rows], Sequence[Any] | None]

_FORMATS = (None, "numpy", "torch")
# uint64 may not fit the int64 that rows give, and what float16 gives depends on pyarrow's version.
_NUMBERS = "bool int8 int16 int32 int64 uint8 uint16 uint32 float32 float64"
_DTYPES = {pa.type_for_alias(name): getattr(torch, name) for name in _NUMBERS.split()}


class _TableRows(GatheredArrays):
    """Numbers and lists of numbers, in the types and dtypes that the table's format gives them."""

    def __init__(self, found: Found, stored: torch.dtype, form: Format) -> None:
        pieces, sizes = found
        dtype = torch.bool if stored is torch.bool else torch.int64
        if stored.is_floating_point:
            dtype = torch.float64 if form is None and not len(sizes) else torch.float32
        if form is not None and stored is torch.float64:  # the format itself rounds them
            with np.errstate(over="ignore"):
                pieces, stored = [piece.astype(np.float32) for piece in pieces], dtype
        super().__init__(len(pieces), _example(form, len(sizes), dtype), stored, dtype)
        self.sizes = sizes
        if len(sizes) > 1 and not sizes[0].all():
            self.has_blanks = True
            sizes[1:, sizes[0] == 0] = sizes[1:, sizes[0].astype(bool).argmax(), None]
        self._pieces = pieces
        self._form = form

    def write(self, out: Tensor) -> Tensor:
        np.concatenate(self._pieces, out=numpy_view(out).reshape(-1))
        return out

    def views(self) -> list[NDArray[Any]]:
        if len(self.sizes) == 1:
            return self._pieces
        return list(map(np.ndarray.reshape, self._pieces, self.sizes.T.tolist()))

    def _make_values(self) -> list[Any]:
        return [_as_format(view, self._form, self.dtype) for view in self.views()]


def _as_format(array: NDArray[Any], form: Format, dtype: torch.dtype) -> Any:
    if form is None:
        return array.tolist()
    copy = array.astype(dtypes.name(dtype))
    if form == "torch":
        return torch.from_numpy(copy)
    return copy[()]


@functools.cache
def _example(form: Format, rank: int, dtype: torch.dtype) -> Any:
    return _as_format(numpy_view(example_tensor(rank, dtype)), form, dtype)


def _numbers(column: ArrowColumn, stored: torch.dtype, form: Format, rows: Rows) -> Any:
    found = column.numbers(rows)
    if found is None:
        return None
    # An empty list does not show its type or its rank, so what it gives depends on the others.
    sizes = found.sizes
    if len(sizes) == 1:
        if not np.count_nonzero(sizes):
            return None
    elif not sizes.all():
        is_full = sizes[0] > 0
        if form is not None or not is_full.any() or not sizes[:, is_full].all():
            return None
    return _TableRows(found, stored, form)


def _struct(fields: dict[str, Gather], rows: Rows) -> Any:
    columns: dict[Any, Any] = {name: gather(rows) for name, gather in fields.items()}
    if any(values is None for values in columns.values()):
        return None
    return GatheredFields(len(rows.indices), dict.fromkeys(columns), lambda: columns)


def _gatherer(column: Any, feature: Any, form: Format) -> Gather:
    kind, _ = innermost(column.type)
    # An extension type that is defined in Python cannot be hashed.
    if not isinstance(kind, pa.BaseExtensionType) and kind in _DTYPES:
        return functools.partial(_numbers, ArrowColumn(column), _DTYPES[kind], form)
    is_text = column.type in (pa.string(), pa.large_string())
    if is_text and form != "numpy" and (feature is None or type(feature).__name__ == "Value"):
        return ArrowColumn(column).objects
    if form is None and is_plain_struct(column, feature):
        parts = struct_columns(column).items()
        fields = {name: _gatherer(part, feature and feature[name], form) for name, part in parts}
        return functools.partial(_struct, fields)
    return lambda rows: None


class ArrowTable:
    """A `pyarrow.Table`. Its rows are what `to_pylist` gives."""

    def __init__(self, table: Any) -> None:
        if len(set(table.column_names)) < table.num_columns or not table.num_columns:
            raise ValueError(
                f"The table's columns are {listed(table.column_names) or '(none)'}. Give it at "
                "least one, and each a name of its own."
            )
        self.table = table
        self._readers = {
            name: (_gatherer(column, None, None), ArrowColumn(column))
            for name, column in zip(table.column_names, table.columns)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrowTable, (self.table,)

    def __len__(self) -> int:
        return len(self.table)

    def row(self, index: int) -> Sample:
        return self.batch(np.array([index]))[0]

    def batch(self, indices: Indices) -> Sequence[Sample]:
        def columns() -> Columns:
            readers, rows = self._readers.items(), Rows(indices)
            return {name: fast(rows) or slow.objects(rows) for name, (fast, slow) in readers}

        return GatheredFields(len(indices), dict.fromkeys(self._readers), columns)


class DatasetsTable:
    """A `datasets.Dataset`, in whatever format it has when a batch is read."""

    def __init__(self, table: Any) -> None:
        self.table = table
        self._fingerprint: str | None = None
        # The format and the reader of each column that a row has, in the row's order.
        self._readers: dict[str, tuple[Format, Gather]] = {}
        self._narrowed = functools.lru_cache(maxsize=32)(self._with_columns)
        # After select, shuffle or filter, the rows are those that this private table lists.
        self._chosen = None if table._indices is None else ArrowColumn(table._indices.column(0))

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetsTable, (self.table,)

    def __len__(self) -> int:
        return len(self.table)

    def row(self, index: int) -> Sample:
        return self.table[index]

    def batch(self, indices: Indices) -> Sequence[Sample]:
        def rows() -> list[Sample]:
            samples: list[Sample] = self.table.__getitems__(indices.tolist())
            return samples

        if self.table._fingerprint != self._fingerprint:  # `set_format` changes it
            self._readers = self._readers_for(self.table.format)
            self._fingerprint = self.table._fingerprint
        if not self._readers:
            return rows()
        readers = self._readers
        example = dict.fromkeys(readers)
        return GatheredFields(len(indices), example, lambda: self._columns(readers, indices), rows)

    def _readers_for(self, format: dict[str, Any]) -> dict[str, tuple[Format, Gather]]:
        table = self.table
        form = None if format["type"] == "python" else format["type"]
        if form not in _FORMATS or format["format_kwargs"]:
            return {}
        forms = {name: form for name in table.column_names if name in format["columns"]}
        if format["output_all_columns"]:
            forms |= {name: None for name in table.column_names if name not in forms}
        return {
            name: (form, _gatherer(table.data.column(name), table.features[name], form))
            for name, form in forms.items()
        }

    def _columns(self, readers: dict[str, tuple[Format, Gather]], indices: Indices) -> Columns:
        stored = Rows(indices)
        if self._chosen is not None:
            stored = Rows(self._chosen.integers(stored))
        columns: dict[Any, Any] = {}
        others: dict[Format, list[str]] = {}
        for name, (form, gather) in readers.items():
            columns[name] = gather(stored)
            if columns[name] is None:
                others.setdefault(form, []).append(name)
        for form, names in others.items():
            rows = self._narrowed(tuple(names), form).__getitems__(indices.tolist())
            columns |= {name: [row[name] for row in rows] for name in names}
        return columns

    def _with_columns(self, names: tuple[str, ...], form: Format) -> Any:
        return self.table.select_columns(list(names)).with_format(form)
