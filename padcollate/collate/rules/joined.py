"""The rules that lay samples end to end: `Ragged`, `PackSequence` and `PackRows`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from padcollate._util.checks import check_int, check_number
from padcollate.collate.registry import register
from padcollate.collate.rules.base import ArrayRule, array_options
from padcollate.collate.rules.dense import Pad
from padcollate.errors import ShapeMismatchError
from padcollate.fields.arrays import marked_axes
from padcollate.fields.field import Field
from padcollate.results import PackedRows, RaggedBatch
from padcollate.results.padded import pack
from padcollate.structure.walk import path_label


@dataclass(frozen=True, kw_only=True, repr=False)
class JoiningRule(ArrayRule):
    """An array rule that lays samples end to end along one axis."""

    dim: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("dim", check_int("dim", self.dim, least=None))
        marked = marked_axes(self.shape)
        if self.dim == 0 and len(marked) == 1:
            self._set("dim", marked[0])

    def _empty_value(self, example: Any) -> Any:
        return []


@register("ragged")
@dataclass(frozen=True, kw_only=True, repr=False)
class Ragged(JoiningRule):
    """Concatenate samples along one axis, with no padding. Returns a `RaggedBatch`.

    >>> Ragged()([[1, 2], [], [3]]).values
    tensor([1, 2, 3])

    Args:
        dim: The axis of a sample to concatenate along. If it is 0 and `shape` has exactly one None,
            that axis is used.
    """

    _verb = "join"

    def apply(self, field: Field) -> RaggedBatch:
        """Return the field as a `RaggedBatch`. The axes other than `dim` must agree in size."""
        return field.as_arrays(self).join(self.dim)


@register("pack_sequence")
@dataclass(frozen=True, kw_only=True, repr=False)
class PackSequence(JoiningRule):
    """Build the `PackedSequence` that recurrent layers take. The samples need not be sorted.

    It cannot hold an empty sample.

    >>> PackSequence()([[1], [2, 3]]).batch_sizes
    tensor([2, 1])

    Args:
        dim: The time axis of a sample. If it is 0 and `shape` has exactly one None, that axis is
            used.
    """

    _verb = "pack"

    def apply(self, field: Field) -> PackedSequence:
        """Return the field as a `PackedSequence`. An empty sample raises `ShapeMismatchError`."""
        field = field.as_arrays(self)
        empty = [position for position, size in enumerate(field.lengths(self.dim)) if not size]
        if empty:
            raise field.error(
                empty,
                "a PackedSequence cannot hold an empty sample",
                kind=ShapeMismatchError,
                detail=lambda _: "is empty",
                fixes={"To keep empty samples": Pad(dim=self.dim, **array_options(self))},
            )
        return pack(field.join(self.dim))


@register("pack_rows")
@dataclass(frozen=True, kw_only=True, repr=False)
class PackRows(ArrayRule):
    """Pack samples end to end along their first axis, in rows of fixed size. Returns `PackedRows`.

    >>> PackRows(4)([[1, 2], [3], [4, 5]]).data
    tensor([[1, 2, 3, 0],
            [4, 5, 0, 0]])

    Samples keep their order and are never split. Fields that are packed with the same capacity
    share their rows, so their lengths must be equal in each sample.

    Args:
        capacity: The length of each row. A longer sample raises `ShapeMismatchError`.
        rows: A fixed number of rows. A batch that needs more raises `ShapeMismatchError`. By
            default a batch has as many rows as it needs.
        value: The padding value for the unused end of each row.
        position_start: The first position id of each sample.
    """

    capacity: int = dataclasses.field(kw_only=False)
    rows: int | None = None
    value: complex = 0
    position_start: int = 0

    _verb = "pack"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set("capacity", check_int("capacity", self.capacity))
        self._set("rows", None if self.rows is None else check_int("rows", self.rows))
        self._set("position_start", check_int("position_start", self.position_start, least=0))
        self._set("value", check_number("value", self.value))
        if marked_axes(self.shape) not in ((), (0,)):
            raise ValueError("PackRows joins samples on their first axis, so only it may be None.")

    def apply(self, field: Field) -> PackedRows:
        """Return the field's samples as `PackedRows`."""
        field = field.as_arrays(self)
        sizes = field.lengths()
        self._check_lengths(field, sizes)
        starts, segments, count = _lay_out(sizes, self.capacity)
        if self.rows is not None and count > self.rows:
            raise field.error(
                next(i for i, start in enumerate(starts) if start >= self.rows * self.capacity),
                f"in this order they need {count} rows of {self.capacity}, and rows={self.rows}",
                kind=ShapeMismatchError,
                detail=lambda _: "is the first that does not fit",
                advice="PackingBatchSampler chooses batches that fit.",
                fixes={"To take the rows needed": {"rows": None}},
            )
        values, lengths = field.join()
        grid = (self.rows or count, self.capacity)
        shape = (*grid, *values.shape[1:])
        data = field.allocate(shape, field.dtype, value=self.value, device=field.device)
        # Copy a row at a time, because torch cannot scatter uint16, which token files often hold.
        used = np.bincount(np.array(starts) // self.capacity, sizes).astype(np.int64).tolist()
        for row, part in enumerate(values.split(used)):
            data[row, : used[row]] = part

        # Said outright, since NumPy's default integers have 32 bits on Windows before 2.0.
        firsts, numbers, counts = np.array([starts, segments, sizes], np.int64)
        positions = np.arange(len(values), dtype=np.int64) - (counts.cumsum() - counts).repeat(
            counts
        )
        cells = torch.from_numpy(firsts.repeat(counts) + positions)
        ids = []
        for content in (numbers.repeat(counts), positions + self.position_start):
            out = field.allocate(grid, torch.int64, value=0)
            ids.append(out.put_(cells, torch.from_numpy(content)).to(data.device))
        return PackedRows(data, ids[0], ids[1], lengths)

    def _empty_value(self, example: Any) -> Any:
        return []

    def _check_lengths(self, field: Field, sizes: list[int]) -> None:
        if max(sizes) > self.capacity:
            raise field.error(
                [position for position, size in enumerate(sizes) if size > self.capacity],
                f"a sample is longer than the capacity of {self.capacity}",
                kind=ShapeMismatchError,
                detail=lambda position: f"has length {sizes[position]}",
                advice="Samples are never split: cut long ones in the dataset.",
                fixes={"To make room": {"capacity": max(sizes)}},
            )
        # Fields with the same capacity must line up, as tokens and their labels do.
        path, others = field.notes.setdefault((PackRows, self.capacity), (field.path, sizes))
        if others != sizes:
            raise field.error(
                [i for i, (ours, theirs) in enumerate(zip(sizes, others)) if ours != theirs],
                f"it is packed with {path_label(path)}, so their lengths must be equal",
                kind=ShapeMismatchError,
                detail=lambda i: f"has length {sizes[i]} here and {others[i]} there",
                fixes={"If it is not aligned with that field": Pad(dim=0)},
            )


def _lay_out(sizes: Sequence[int], capacity: int) -> tuple[list[int], list[int], int]:
    """Each sample's first cell and number within its row, and the count of rows."""
    starts, segments = [], []
    row = used = segment = 0
    for size in sizes:
        if used + size > capacity:
            row, used, segment = row + 1, 0, 0
        segment += bool(size)
        starts.append(row * capacity + used if size else 0)
        segments.append(segment)
        used += size
    return starts, segments, row + 1
