from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from padcollate._options import check_choice
from padcollate.errors import CollateError, ShapeMismatchError, StructureMismatchError
from padcollate.fields import dtypes
from padcollate.fields.field import KEEP, Field
from padcollate.fields.gather import Wanted, gather
from padcollate.registry import register
from padcollate.rules.base import Rule
from padcollate.structure.kinds import is_scipy_sparse, type_name


@register("sparse")
@dataclass(frozen=True, kw_only=True, repr=False)
class Sparse(Rule):
    """Batch torch or SciPy sparse samples as one `csr`, `coo` or `dense` tensor.

    >>> rows = [torch.tensor([0, 5, 0]).to_sparse(), torch.tensor([1, 0, 0]).to_sparse()]
    >>> Sparse(layout="dense")(rows)
    tensor([[0, 5, 0],
            [1, 0, 0]])

    Rows, shaped `[n]` or `[1, n]`, give `[B, n]`. Other shapes gain a batch axis, which `csr`
    cannot hold.
    """

    layout: Literal["csr", "coo", "dense"] = "csr"
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        check_choice("layout", self.layout, ("csr", "coo", "dense"))
        if self.dtype is not None:
            self._set("dtype", dtypes.parse(self.dtype))

    def apply(self, field: Field) -> Tensor:
        shape = _common_shape(field)
        is_row = len(shape) == 1 or (len(shape) == 2 and shape[0] == 1)
        if self.layout == "csr" and not is_row:
            reason = f"csr holds rows, and the samples have shape {list(shape)}"
            fixes = {"To stack them:": self._code(layout="coo")}
            raise field._fault(ShapeMismatchError, reason, fixes=fixes)
        batch = self._stacked(field, shape, row=is_row)
        if self.layout == "dense":
            out = field._allocate(batch.shape, batch.dtype, [shape], batch.device).zero_()
            return out.index_put_(tuple(batch.indices()), batch.values())
        return batch.to_sparse_csr() if self.layout == "csr" else batch

    def _stacked(self, field: Field, shape: tuple[int, ...], *, row: bool) -> Tensor:
        indices, values = zip(*map(_entries, field._values))
        # The stored values are a ragged field, with every check that brings.
        wanted = Wanted(self.dtype, None, False, (0,), self._code)
        entries = gather(Field(field.path, values, field._scope), wanted)
        joined = entries._join(0)
        where = torch.cat(indices, 1)[-1 if row else 0 :]
        sample = torch.repeat_interleave(entries._lengths(0)).to(where.device)
        size = (len(values), *(shape[-1:] if row else shape))
        return torch.sparse_coo_tensor(
            torch.cat([sample[None], where]), joined, size, check_invariants=False
        ).coalesce()


class StackSparse(Sparse):
    """What `Stack` does with sparse tensors: a batch axis is always added."""

    def apply(self, field: Field) -> Tensor:
        return self._stacked(field, _common_shape(field), row=False)

    def _code(self, **changes: Any) -> str:
        return Sparse(layout="coo")._code(**changes)


def is_sparse(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.layout is not torch.strided and not value.is_nested
    return is_scipy_sparse(value)


def _common_shape(field: Field) -> tuple[int, ...]:
    values = field._values
    dense = [position for position, value in enumerate(values) if not is_sparse(value)]
    if dense:
        raise field._fault(
            StructureMismatchError if len(dense) < len(values) else CollateError,
            "the rule takes sparse tensors or SciPy sparse matrices",
            field._naming(dense, lambda i: f"is not sparse: it has type {type_name(values[i])}"),
            KEEP,
            "Convert it in the dataset with .to_sparse(), or give this field another rule.",
        )
    shapes = [tuple(value.shape) for value in values]
    if len(set(shapes)) > 1:
        shown = [str(list(shape)) for shape in shapes]
        reason = "the shape differs between samples"
        advice = "Give every sparse sample its full size when you make it."
        raise field._mismatch(ShapeMismatchError, reason, "shape", shapes, shown, KEEP, advice)
    return shapes[0]


def _entries(value: Any) -> tuple[Tensor, Any]:
    """`[rank, n]` indices and `[n]` values."""
    if isinstance(value, Tensor):
        if value.dense_dim():
            value = value.to_dense()
        value = value.to_sparse().coalesce()
        return value.indices(), value.values()
    if value.format == "csr" and value.shape[:-1] in ((), (1,)):
        # Converting a SciPy row costs a hundred times more than reading it.
        where = np.zeros((value.ndim, value.nnz), np.int64)
        where[-1] = value.indices[: value.nnz]
        return torch.from_numpy(where), value.data[: value.nnz]
    value = value.tocoo()
    coords = value.coords if hasattr(value, "coords") else (value.row, value.col)
    return torch.from_numpy(np.array(coords, np.int64)), value.data
