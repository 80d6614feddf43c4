"""`SparseRows`, and gathering a batch's rows from a tensor, an ndarray or a sparse matrix."""

import copy
import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset

from padcollate.fields import dtypes
from padcollate.memory.views import numpy_view
from padcollate.sampling.lengths import Indices
from padcollate.structure.gathered import GatheredArrays
from padcollate.structure.kinds import is_scipy_sparse


class SparseRows(Dataset[Any]):
    """A dataset of the rows of a SciPy sparse matrix, which are made dense one batch at a time.

    >>> from scipy.sparse import identity
    >>> SparseRows(identity(3, dtype="int64"), [7, 8, 9])[1]
    (tensor([0, 1, 0]), 8)

    An item is a dense row as a tensor, or `(row, target)` if there are targets.

    Args:
        matrix: A SciPy sparse matrix or array with two axes.
        targets: One target for each row: a sequence, an array, a pandas object or another sparse
            matrix.
    """

    def __init__(self, matrix: Any, targets: Any = None) -> None:
        if not is_scipy_sparse(matrix) or matrix.ndim != 2:
            raise TypeError(
                f"SparseRows takes a two-axis SciPy sparse matrix, and this is a "
                f"{type(matrix).__name__}. For a dense one, use torch's TensorDataset."
            )
        self._matrix = matrix.tocsr()
        if is_scipy_sparse(targets):
            targets = SparseRows(targets)
        elif hasattr(targets, "iloc"):
            targets = targets.to_numpy()  # pandas would look rows up by label
        if targets is not None and len(targets) != len(self):
            raise ValueError(
                f"The matrix has {len(self)} rows and there are {len(targets)} targets. "
                "Give one target for each row."
            )
        self._targets = targets

    def __len__(self) -> int:
        return int(self._matrix.shape[0])

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        wanted = [operator.index(index) for index in indices]
        dense = self._matrix[np.array(wanted, np.int64)].toarray()
        rows = list(torch.from_numpy(dense).unbind())
        if self._targets is None:
            return rows
        if isinstance(self._targets, SparseRows):
            return list(zip(rows, self._targets.__getitems__(wanted)))
        return [(row, self._targets[index]) for row, index in zip(rows, wanted)]


class ArrayColumn:
    """A tensor, an ndarray, a `SparseRows` or any other sequence, with a row for each sample."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def row(self, index: int) -> Any:
        """A copy, so that nothing done to a sample reaches the source."""
        row = self.array[index]
        if isinstance(row, Tensor):
            return row.clone()
        if type(row) in (np.ndarray, np.memmap):
            return np.array(row)
        return copy.deepcopy(row)

    def gather(self, indices: Indices) -> Sequence[Any]:
        array = self.array
        if _is_plain_tensor(array) and array.numel():
            return _TensorRows(array, indices)
        if _is_plain_ndarray(array) and array.size:
            return _NdarrayRows(array, indices)
        if _is_plain_matrix(array):
            return _DenseRows(array._matrix, indices)
        return [self.row(index) for index in indices.tolist()]

    def __reduce__(self) -> tuple[Any, ...]:
        """A view of a file that is mapped read-only is mapped again, where pickle would copy it."""
        array = whole = self.array
        while isinstance(whole, np.ndarray) and isinstance(whole.base, np.ndarray):
            whole = whole.base
        is_mapped = (
            isinstance(whole, np.memmap) and whole.mode == "r" and whole.filename is not None
        )
        if not is_mapped or not array.size:
            return ArrayColumn, (array,)
        offset = whole.offset + array.ctypes.data - whole.ctypes.data
        return _mapped, (whole.filename, array.shape, array.dtype, offset, array.strides)

    def shapes(self) -> NDArray[Any] | None:
        """`[rows, axes]`, where a number stands for itself. None if only the rows can tell."""
        array = self.array
        if not (_is_plain_tensor(array) or _is_plain_ndarray(array)):
            return None
        if array.ndim > 1:
            return np.broadcast_to(array.shape[1:], (len(array), array.ndim - 1))
        numbers = np.array(array.tolist())
        if numbers.dtype.kind == "c":
            return None
        return numbers[:, None]


def _mapped(file: Any, shape: Any, dtype: Any, offset: int, strides: Any) -> ArrayColumn:
    return ArrayColumn(np.ndarray(shape, dtype, np.memmap(file, np.uint8, "r"), offset, strides))


def _is_plain_tensor(array: Any) -> bool:
    if type(array) is not Tensor or array.layout is not torch.strided:
        return False
    return array.is_cpu and not (array.requires_grad or array.is_nested or array.is_quantized)


def _is_plain_ndarray(array: Any) -> bool:
    if type(array) not in (np.ndarray, np.memmap):
        return False
    return bool(array.dtype.isnative) and dtypes.from_numpy(array.dtype) is not None


def _is_plain_matrix(array: Any) -> bool:
    if type(array) is not SparseRows or array._targets is not None:
        return False
    return array._matrix.shape[1] > 0 and dtypes.from_numpy(array._matrix.dtype) is not None


@functools.cache
def example_tensor(rank: int, dtype: torch.dtype) -> Tensor:
    return torch.zeros((1,) * rank, dtype=dtype, device="cpu")


class _TensorRows(GatheredArrays):
    def __init__(self, tensor: Tensor, indices: Indices) -> None:
        dtype = tensor.dtype
        super().__init__(len(indices), example_tensor(tensor.ndim - 1, dtype), dtype, dtype)
        self.shape = tensor.shape[1:]
        self._tensor = tensor
        self._indices = torch.from_numpy(indices)

    def write(self, out: Tensor) -> Tensor:
        shape = (len(self), *self._tensor.shape[1:])
        rows = out if out.shape == shape else out.view(shape)
        if out.dtype is self.stored:
            torch.index_select(self._tensor, 0, self._indices, out=rows)
        else:
            rows.copy_(self._tensor.index_select(0, self._indices))
        return out

    def _make_values(self) -> list[Any]:
        return list(self._tensor.index_select(0, self._indices).unbind())


class _NdarrayRows(GatheredArrays):
    def __init__(self, array: NDArray[Any], indices: Indices) -> None:
        dtype = dtypes.parse(array.dtype)
        super().__init__(len(indices), np.zeros((1,) * array.ndim, array.dtype)[0], dtype, dtype)
        self.shape = array.shape[1:]
        self._array = np.asarray(array)
        self._indices = indices

    def write(self, out: Tensor) -> Tensor:
        rows = numpy_view(out).reshape(-1, *self._array.shape[1:])
        # `take` would first copy the whole of an array that is not contiguous or not aligned.
        if (
            out.dtype is self.stored
            and self._array.flags.c_contiguous
            and self._array.flags.aligned
        ):
            self._array.take(self._indices, 0, rows, "clip")  # "raise" would buffer the output
        else:
            rows[...] = self._array[self._indices]
        return out

    def _make_values(self) -> list[Any]:
        return list(self._array[self._indices])


class _DenseRows(GatheredArrays):
    """Rows of a SciPy CSR matrix, as dense tensors."""

    def __init__(self, matrix: Any, indices: Indices) -> None:
        dtype = dtypes.parse(matrix.dtype)
        super().__init__(len(indices), example_tensor(1, dtype), dtype, dtype)
        self.shape = matrix.shape[1:]
        self._matrix = matrix
        self._indices = indices

    def write(self, out: Tensor) -> Tensor:
        if out.dtype is not self.stored:
            return out.copy_(self._dense().view(out.shape))
        matrix, cells = self._matrix, numpy_view(out).reshape(-1)
        starts, ends = matrix.indptr[self._indices], matrix.indptr[self._indices + 1]
        counts = ends - starts
        entries = np.arange(counts.sum()) + (ends - counts.cumsum()).repeat(counts)
        places = np.arange(0, len(cells), matrix.shape[1]).repeat(counts)
        places += matrix.indices.take(entries)
        cells.view(np.uint8).fill(0)
        # Added, as SciPy does, since a row may list a column twice.
        np.add.at(cells, places, matrix.data.take(entries))
        return out

    def _dense(self) -> Tensor:
        return torch.from_numpy(self._matrix[self._indices].toarray())

    def _make_values(self) -> list[Any]:
        return list(self._dense().unbind())
