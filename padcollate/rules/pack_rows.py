import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from padcollate._options import check_int
from padcollate.errors import ShapeMismatchError
from padcollate.fields.arrays import ArrayField
from padcollate.fields.field import Field, path_label
from padcollate.registry import register
from padcollate.results import PackedRows
from padcollate.rules.base import ArrayRule, pad_value


@register("pack_rows")
@dataclass(frozen=True, kw_only=True, repr=False)
class PackRows(ArrayRule):
    """Lay samples end to end along their first axis, in rows of `capacity`.

    >>> PackRows(4)([[1, 2], [3], [4, 5]]).data
    tensor([[1, 2, 3, 0],
            [4, 5, 0, 0]])

    Samples keep their order and are never split. `rows=n` gives exactly n rows.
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
        self._set("value", pad_value(self.value))
        if self._marked() not in ((), (0,)):
            raise ValueError("PackRows joins samples on their first axis, so only it may be None.")

    def apply(self, field: Field) -> PackedRows:
        arrays = self._prepare(field)
        arrays._require_equal(self._axes(arrays))
        self._check_lengths(arrays)
        lengths = arrays._lengths(0)
        starts, segments, count = _lay_out(arrays._sizes[0], self.capacity)
        if self.rows is not None and count > self.rows:
            first_over = [next(i for i, s in enumerate(starts) if s >= self.rows * self.capacity)]
            raise arrays._fault(
                ShapeMismatchError,
                f"in this order they need {count} rows of {self.capacity}, and rows={self.rows}",
                arrays._naming(first_over, lambda _: "is the first that does not fit"),
                {"To take the rows needed:": self._code(rows=None)},
                "PackingBatchSampler chooses batches that fit.",
            )
        grid = (self.rows or count, self.capacity)
        fill = arrays._filler(self.value)
        data = arrays._empty((*grid, *arrays._shapes[0][1:])).fill_(fill)

        sizes = lengths.numpy()
        positions = np.arange(sizes.sum()) - np.repeat(sizes.cumsum() - sizes, sizes)
        cells = np.repeat(starts, sizes) + positions
        # A row at a time, because torch cannot scatter uint16, which token files often hold.
        used = np.bincount(np.array(starts) // self.capacity, sizes).astype(np.int64).tolist()
        for row, part in enumerate(arrays._join(0).split(used)):
            data[row, : used[row]] = part
        ids = []
        for content in (np.repeat(segments, sizes), positions + self.position_start):
            out = arrays._allocate(grid, torch.int64, arrays._shapes).zero_()
            out.numpy().reshape(-1)[cells] = content
            ids.append(out.to(data.device))
        return PackedRows(data, ids[0], ids[1], lengths)

    def _check_lengths(self, arrays: ArrayField) -> None:
        sizes = arrays._sizes[0]
        if max(sizes) > self.capacity:
            raise arrays._fault(
                ShapeMismatchError,
                f"a sample is longer than the capacity of {self.capacity}",
                arrays._naming(
                    [i for i, size in enumerate(sizes) if size > self.capacity],
                    lambda i: f"has length {sizes[i]}",
                ),
                {"To make room:": self._code(capacity=max(sizes))},
                "Samples are never split: cut long ones in the dataset.",
            )
        # Fields with the same grid are read side by side, as tokens and their labels are.
        notes = arrays._scope.notes
        path, others = notes.setdefault((PackRows, self.capacity), (arrays.path, sizes))
        if others != sizes:
            raise arrays._fault(
                ShapeMismatchError,
                f"it is packed with {path_label(path)}, so their lengths must be equal",
                arrays._naming(
                    [i for i, (a, b) in enumerate(zip(sizes, others)) if a != b],
                    lambda i: f"has length {sizes[i]} here and {others[i]} there",
                ),
                {"If it is not aligned with that field:": "Pad(dim=0)"},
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
