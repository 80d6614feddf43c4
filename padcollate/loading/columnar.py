"""`Columnar`: a dataset that gives a DataLoader whole batches, straight from its columns."""

import array
import functools
import operator
import sys
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

from padcollate._util.formatting import listed
from padcollate.loading.array_columns import ArrayColumn, SparseRows
from padcollate.sampling.lengths import Indices
from padcollate.structure.gathered import Columns, GatheredFields
from padcollate.structure.kinds import Sample, inherits, type_name


class Columnar(Dataset[Any]):
    """A dataset whose batches are read from whole columns, with no Python object for each row.

    >>> from padcollate import make_loader
    >>> rows = Columnar({"x": np.arange(6).reshape(3, 2), "y": np.array([7, 8, 9])})
    >>> next(iter(make_loader(rows, "stack", batch_size=2)))["y"]
    tensor([7, 8])

    Every batch equals the one that the source itself gives, in structure, dtypes and values, and so
    do padcollate's errors and warnings. Changing a batch never changes the source.

    Args:
        source: A `datasets.Dataset` in any format, a `pyarrow.Table`, a `TensorDataset`, a
            `SparseRows`, or a dict of equally long tensors or arrays. Any other source raises
            `TypeError`, and columns of different lengths raise `ValueError`.

    Item `i` is the source's own item `i`. For a `pyarrow.Table` it is a dict of Python values, as
    in `to_pylist()`, and for a dict of columns it is a dict of their rows.

    Nothing is copied. A `datasets` table on disk stays mapped, in spawned workers too, and so does
    an array from `np.load(file, mmap_mode="r")`, or a slice of one. A bare `pyarrow.Table` does not
    know its file, so each spawned worker is sent a copy: open the file with
    `datasets.Dataset.from_file` instead.

    **What is fast**

    `Collate`, `default_collate` and `TransformersCollate` take columns of numbers, and of
    rectangular lists of numbers, as they are. So does every `ArrayRule`, including your own, and a
    `Subset` around the `Columnar` is just as fast. Any other collate function gets a sequence of
    ordinary samples, which `list(batch)` makes a list.

    These columns are read by rows, while the table's other columns keep their speed:

    - Decoded images and audio, uneven lists, lists of text or of structs, and uint64 or float16
      numbers.
    - A column that has a null in the same chunk of the table, which is usually 1,000 rows.
    - In the torch or NumPy format, structs, and batches with an empty list among lists of lists.
      The default format is the fastest here, and you need no other to get tensors.
    - A field whose rule is `Keep`, `Each`, `Maybe` or a function, and lists under
      `default_collate`.

    The whole batch is read by rows if the table has a transform or a format with options such as
    `dtype`, if a subclass has its own `__getitem__`, or inside a `ConcatDataset`. Join tables with
    `datasets.concatenate_datasets` instead.
    """

    def __init__(self, source: Any) -> None:
        self._reader = _reader_for(source)
        self._length = len(self._reader)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Sample:
        if isinstance(index, str | slice | list):
            raise TypeError(
                f"A Columnar takes one row's number, not {index!r:.60}. Index its source instead, "
                "or give the DataLoader a batch_size or a batch_sampler."
            )
        if not -self._length <= (row := operator.index(index)) < self._length:
            raise self._no_row(row)
        return self._reader.row(row % self._length)

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Sample]:
        if type(self).__getitem__ is not Columnar.__getitem__ or not len(indices):
            return [self[index] for index in indices]  # a subclass may change its samples
        batch: Sequence[Sample] = self._reader.batch(self._checked(indices))
        return batch

    @property
    def _table(self) -> Any:
        """The source if it is a table, which can be measured without reading it."""
        return getattr(self._reader, "table", None)

    def _array_shapes(self, name: Hashable) -> NDArray[Any] | None:
        """The shapes in one of the source's tensors or arrays, if `name` is that of one."""
        columns = self._reader.columns if isinstance(self._reader, _Arrays) else {}
        if name in columns:
            return columns[name].shapes()
        return None

    def _checked(self, indices: Sequence[int]) -> Indices:
        """From 0 to the last row. `array` refuses floats, which NumPy would round down."""
        found = np.frombuffer(array.array("q", indices), np.int64)
        if np.maximum.reduce(found.view(np.uint64)) < self._length:
            return found
        outside = (found < -self._length) | (found >= self._length)
        if outside.any():
            raise self._no_row(found[outside][0])
        return found % self._length

    def _no_row(self, index: int) -> IndexError:
        return IndexError(f"There is no row {index:,} among {self._length:,}.")


def _reader_for(source: Any) -> Any:
    """An object with a length, `row(index)` and `batch(indices)`."""
    kind = type(source)
    if inherits(kind, "datasets", "Dataset") or inherits(kind, "pyarrow", "Table"):
        from padcollate.loading import tables  # pyarrow is optional

        if inherits(kind, "pyarrow", "Table"):
            return tables.ArrowTable(source)
        if is_stock_table(source):
            return tables.DatasetsTable(source)
        return _ByRows(source)
    if has_stock_rows(source, TensorDataset):
        columns = _checked_columns(dict(enumerate(source.tensors)))
        return _Arrays(columns, example=(None,) * len(columns))
    if has_stock_rows(source, SparseRows):
        features = SparseRows(source._matrix)
        if source._targets is None:
            return _Arrays({0: features}, example=None)
        return _Arrays({0: features, 1: source._targets}, example=(None, None))
    if isinstance(source, TensorDataset | SparseRows):
        return _ByRows(source)
    if inherits(kind, "datasets", "DatasetDict"):
        raise TypeError(f"The source has the splits {listed(source)}. Pass one of them.")
    if isinstance(source, Mapping):
        return _Arrays(_checked_columns(dict(source)), example=dict.fromkeys(source))
    raise TypeError(
        "Columnar takes a datasets.Dataset, a pyarrow.Table, a TensorDataset, a SparseRows, or a "
        f"dict of tensors or arrays, and this is a {type_name(source)}. Put any Subset or "
        "ConcatDataset around the Columnar, and give any other dataset to the DataLoader as it is."
    )


def has_stock_rows(dataset: Any, base: type) -> bool:
    """Whether it is a `base` that reads its rows as that class does, and not as a subclass says."""
    for cls in type(dataset).__mro__:
        if cls is base:
            return True
        if vars(cls).keys() & {"__getitem__", "__getitems__", "_getitem", "__len__"}:
            break
    return False


def is_stock_table(dataset: Any) -> bool:
    """The same for a `datasets.Dataset`, whose package may not be installed."""
    is_table = inherits(type(dataset), "datasets", "Dataset")
    return is_table and has_stock_rows(dataset, sys.modules["datasets"].Dataset)


class _ByRows:
    """A source whose class reads its rows in a way of its own."""

    def __init__(self, source: Any) -> None:
        self.source = source

    def __len__(self) -> int:
        return len(self.source)

    def row(self, index: int) -> Sample:
        return self.source[index]

    def batch(self, indices: Indices) -> Sequence[Sample]:
        if read := getattr(self.source, "__getitems__", None):
            return list(read(indices.tolist()))
        return [self.source[index] for index in indices.tolist()]


class _Arrays:
    """Equally long columns. A sample is a dict or tuple like `example`, or else column 0's row."""

    def __init__(self, arrays: Mapping[Hashable, Any], example: Any) -> None:
        self._length = _rows_in(next(iter(arrays.values())))
        self.columns = {key: ArrayColumn(values) for key, values in arrays.items()}
        self._example = example

    def __len__(self) -> int:
        return self._length

    def row(self, index: int) -> Sample:
        row = {key: column.row(index) for key, column in self.columns.items()}
        if self._example is None:
            return row[0]
        if isinstance(self._example, tuple):
            return tuple(row.values())
        return row

    def batch(self, indices: Indices) -> Sequence[Sample]:
        if self._example is None:
            rows = self.columns[0].gather(indices)
            if _torch_stacks_rows():
                return rows
            return list(rows)
        return GatheredFields(len(indices), self._example, lambda: self._gathered(indices))

    def _gathered(self, indices: Indices) -> Columns:
        columns = {key: column.gather(indices) for key, column in self.columns.items()}
        if isinstance(self._example, tuple):
            # As when tuples are transposed. `default_collate` gives strings back in this type.
            columns |= {key: tuple(rows) for key, rows in columns.items() if type(rows) is list}
        return columns


def _rows_in(values: Any) -> int:
    if isinstance(values, Tensor):
        return values.size(0)
    return len(values)


def _checked_columns(arrays: dict[Hashable, Any]) -> dict[Hashable, Any]:
    if not arrays:
        raise ValueError("The source has no columns. Give it at least one tensor or array.")
    for key, values in arrays.items():
        if not isinstance(values, Tensor | np.ndarray) or not values.ndim:
            raise TypeError(
                f"The column {key!r:.60} is a {type_name(values)}, and a column must be a tensor "
                "or an array with a row for each sample. For lists of different lengths, use "
                "Columnar(pyarrow.table(columns))."
            )
    (first, length), *others = ((key, _rows_in(values)) for key, values in arrays.items())
    for key, other in others:
        if other != length:
            raise ValueError(
                f"The column {first!r:.60} has {length:,} rows, and {key!r:.60} has {other:,}. "
                "Give every column one row for each sample."
            )
    return arrays


@functools.cache
def _torch_stacks_rows() -> bool:
    """Whether torch's own collate can take gathered tensors. On torch 2.5 it needs a list."""
    rows: Any = GatheredFields(1, (), dict, lambda: [torch.zeros(1, device="cpu")])
    try:
        torch.stack(rows)
    except TypeError:
        return False
    return True


def by_columns(dataset: Any) -> Any:
    """The dataset with the same batches, read from its columns if it has any."""
    if has_stock_rows(dataset, Subset) and _are_plain_indices(dataset.indices):
        inner = by_columns(dataset.dataset)
        if inner is dataset.dataset:
            return dataset
        return Subset(inner, dataset.indices)
    is_tensors = has_stock_rows(dataset, TensorDataset) and _are_columns(dataset.tensors)
    if is_tensors or is_stock_table(dataset) or has_stock_rows(dataset, SparseRows):
        return Columnar(dataset)
    return dataset


class ByColumns(Dataset[Any]):
    """For a worker: `by_columns` of the dataset as it is after any `worker_init_fn`."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    @functools.cached_property
    def _read(self) -> Any:
        return by_columns(self._dataset)

    def __getitems__(self, indices: list[int]) -> Any:
        if read_batch := getattr(self._read, "__getitems__", None):
            return read_batch(indices)
        return [self._read[index] for index in indices]


def _are_plain_indices(indices: Any) -> bool:
    """Others, such as those of `nonzero()`, give a tensor's rows another axis."""
    if isinstance(indices, Tensor | np.ndarray):
        return (
            indices.ndim == 1 and "int" in str(indices.dtype) and "uint8" not in str(indices.dtype)
        )
    return isinstance(indices, range) or set(map(type, indices)) <= {int, np.int64}


def _are_columns(tensors: Sequence[Any]) -> bool:
    are_tensors = all(isinstance(tensor, Tensor) for tensor in tensors)
    return are_tensors and len({tensor.size(0) for tensor in tensors}) == 1


def is_deterministic(dataset: Any) -> bool:
    """Whether reading it is known to draw no random numbers."""
    if has_stock_rows(dataset, Subset):
        return is_deterministic(dataset.dataset)
    if has_stock_rows(dataset, Columnar):
        table = dataset._table
        is_transformed = is_stock_table(table) and table.format["type"] == "custom"
        return not is_transformed and not isinstance(dataset._reader, _ByRows)
    return False
