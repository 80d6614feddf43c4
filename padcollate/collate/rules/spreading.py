"""Give the samples that have no value a place in the batch, for `Maybe` and an empty `Each`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from padcollate.collate.field_tree import leaf
from padcollate.collate.rules.base import ArrayRule
from padcollate.collate.rules.inner_functions import apply_inner
from padcollate.errors import CollateError, DtypeMismatchError
from padcollate.fields import dtypes
from padcollate.fields.column import Column
from padcollate.fields.field import field_of
from padcollate.results import ListBatch, MaybeBatch, PackedRows, PaddedBatch, RaggedBatch
from padcollate.results.base import filler, holds
from padcollate.results.nested import has_fields
from padcollate.results.padded import as_signed
from padcollate.structure.containers import container_of
from padcollate.structure.kinds import Batch, type_name
from padcollate.structure.walk import children


class Spreader:
    """Puts the first `len(rows)` entries of a result at `rows`, in a batch of `count`."""

    def __init__(self, rows: list[int], count: int, fill: complex = 0) -> None:
        self.rows = rows
        self.count = count
        self.fill = fill
        self.used_fill = False

    def arrange(self, entries: Sequence[Any], empty: Any = None) -> list[Any]:
        placed = [empty] * self.count
        for row, entry in zip(self.rows, entries):
            placed[row] = entry
        return placed

    def collate(self, column: Column) -> Any:
        """Apply the column's rule, with an entry for every sample. The column may have no values.

        A rule that accepts empty samples is given one for each absent value. Any other rule is run
        on the values that are there, and its result is spread out.
        """
        rule, values = column.rule, column.values
        empty = rule._empty_value(values[0] if values else None)
        if empty is NotImplemented or not self.count:
            if not values:
                column = _with_placeholder(column, empty)
            result = apply_inner(column)
            # Only the plug-in knows its pad value, so it gets empty samples after all.
            pads = isinstance(rule, ArrayRule) and isinstance(result, PaddedBatch)
            if not pads or not self.count:
                return self.spread(result, column)
            if len(values) == self.count:
                return result
            empty = _empty_like(column, result.axes)
        wide = _with_counts(column, [1] * self.count, self.arrange(values, empty))
        for path, found in column.context.values.items():
            wide.context.values[path] = self.arrange(found)
        return apply_inner(wide)

    def spread(self, batch: Batch, column: Column) -> Any:
        """`batch` is what a rule made of `column`."""
        if has_fields((), batch):
            container = container_of(batch)
            parts = [self.spread(part, column) for _, part in children(batch)]
            placed = container.rebuild(batch, container.keys(batch), parts)
            for name, entries in container.per_sample(batch).items():
                container.set_per_sample(placed, name, self.arrange(entries))
            return placed
        if _entry_count(batch) != len(column.values):
            raise column.make_error(
                CollateError,
                f"the rule returned a {type_name(batch)}, and absent values can be filled in only "
                "in a tensor, list or result with one entry for each value",
            )
        if isinstance(batch, MaybeBatch):
            return batch._replace(
                data=Spreader(self.rows, self.count).spread(batch.data, column),
                present=self._rows(batch.present, 0, column),
            )
        if isinstance(batch, PaddedBatch | RaggedBatch | PackedRows | ListBatch):
            return self._with_lengths(batch, column)
        if isinstance(batch, list):
            return self.arrange(batch)
        if batch.layout is not torch.strided:
            return self._sparse(batch)
        self._check_fill(batch, column)
        return self._rows(batch, self.fill, column)

    def _with_lengths(self, batch: Batch, column: Column) -> Any:
        lengths = self._rows(batch.lengths, 0, column)
        if isinstance(batch, PaddedBatch):
            self._check_fill(batch.data, column)
            return batch._replace(data=self._rows(batch.data, self.fill, column), lengths=lengths)
        if isinstance(batch, RaggedBatch) and not self.rows:
            return batch._replace(values=batch.values.narrow(batch.axes[0], 0, 0), lengths=lengths)
        return batch._replace(lengths=lengths)

    def _rows(self, tensor: Tensor, fill: complex, column: Column) -> Tensor:
        if len(self.rows) == self.count == len(tensor):
            return tensor
        out = column.allocate((self.count, *tensor.shape[1:]), tensor.dtype, tensor.device)
        index = torch.tensor(self.rows, dtype=torch.int64, device=tensor.device)
        out.copy_(filler(fill, tensor.dtype))
        as_signed(out).index_copy_(0, index, as_signed(tensor[: len(self.rows)]))
        return out

    def _sparse(self, batch: Tensor) -> Tensor:
        entries = batch.to_sparse_coo().coalesce()
        indices = entries.indices().clone()
        indices[0] = torch.tensor(self.rows, device=indices.device)[indices[0]]
        size = (self.count, *batch.shape[1:])
        placed = torch.sparse_coo_tensor(
            indices, entries.values(), size, device=batch.device, check_invariants=False
        )
        return placed.coalesce().to_sparse(layout=batch.layout)

    def _check_fill(self, batch: Tensor, column: Column) -> None:
        self.used_fill = True
        if not holds(batch.dtype, self.fill):
            wider = dtypes.exact([batch], self.fill)
            raise column.make_error(
                DtypeMismatchError,
                f"fill={self.fill!r} does not fit {dtypes.name(batch.dtype)}",
                advice="Choose another fill, or a wider dtype.",
                fixes={"To widen the data": {"dtype": wider}} if wider else None,
            )


def _with_counts(column: Column, counts: list[int], values: list[Any]) -> Column:
    """The column with other values, of which so many come from each sample."""
    outer = column.context.outer
    assert outer is not None
    context = outer.column.context.inside(outer._replace(counts=counts), column.context.samples)
    return leaf(Column(column.path, values, context), column.rule)


def _with_placeholder(column: Column, empty: Any) -> Column:
    """A made-up value shows the structure of the rule's result, and is then removed from it."""
    rule = column.rule
    if empty is NotImplemented:
        if not isinstance(rule, ArrayRule):
            return column
        shape = [size or 0 for size in rule.shape or ()]
        empty = torch.zeros(shape, dtype=rule.dtype, device="cpu")
    return _with_counts(column, [1], [empty])


def _empty_like(column: Column, axes: tuple[int, ...]) -> Tensor:
    """An empty sample for a plug-in. It may have no `dim`, so `axes` come from its result."""
    first: Tensor = field_of(column, column.rule).values[0].detach()
    padded = axes if max(axes) < first.ndim else (0,)
    return first[tuple(slice(0 if axis in padded else None) for axis in range(first.ndim))]


def _entry_count(batch: Batch) -> int | None:
    if isinstance(batch, PaddedBatch | RaggedBatch | PackedRows | ListBatch | MaybeBatch):
        return len(batch[-1])
    is_array = isinstance(batch, Tensor) and batch.ndim > 0
    if is_array or isinstance(batch, list):
        return len(batch)
    return None
