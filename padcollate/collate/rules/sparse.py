"""`Sparse`, and how `Stack` batches sparse tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from padcollate._util.checks import check_choice
from padcollate.collate.registry import register
from padcollate.collate.rules.base import Rule
from padcollate.collate.rules.dense import Stack
from padcollate.collate.rules.joined import Ragged
from padcollate.errors import CollateError, ShapeMismatchError, StructureMismatchError
from padcollate.fields import dtypes
from padcollate.fields.field import Field, fits_pattern
from padcollate.structure.kinds import is_scipy_sparse, is_sparse, type_name

_KEEP = {"To get the values as a list": "keep"}


@register("sparse")
@dataclass(frozen=True, kw_only=True, repr=False)
class Sparse(Rule):
    """Batch torch or SciPy sparse samples as one `csr`, `coo` or `dense` tensor.

    >>> rows = [torch.tensor([0, 5, 0]).to_sparse(), torch.tensor([1, 0, 0]).to_sparse()]
    >>> Sparse(layout="dense")(rows)
    tensor([[0, 5, 0],
            [1, 0, 0]])

    Samples of shape `[n]` or `[1, n]` are rows, and give `[B, n]`. Samples of any other shape gain
    a batch axis.

    Args:
        layout: The layout of the result: "csr", "coo" or "dense". "csr" can hold only rows.
        dtype: The dtype to cast the stored values to. A cast that would overflow or drop a fraction
            raises `DtypeMismatchError`.
    """

    layout: Literal["csr", "coo", "dense"] = "csr"
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        check_choice("layout", self.layout, ("csr", "coo", "dense"))
        if self.dtype is not None:
            self._set("dtype", dtypes.parse(self.dtype))

    def apply(self, field: Field) -> Tensor:
        """Return the field as one tensor. Raises `CollateError` unless all are sparse, of one
        shape.
        """
        shape = _common_shape(field)
        is_row = len(shape) == 1 or (len(shape) == 2 and shape[0] == 1)
        if self.layout == "csr" and not is_row:
            reason = f"csr holds rows, and the samples have shape {list(shape)}"
            fixes = {"To stack them": {"layout": "coo"}}
            raise field.error((), reason, kind=ShapeMismatchError, fixes=fixes)
        batch = _joined(field, shape, self.dtype, row=is_row)
        if self.layout == "dense":
            out = field.allocate(batch.shape, batch.dtype, value=0, device=batch.device)
            return out.index_put_(tuple(batch.indices()), batch.values())
        if self.layout == "csr":
            return batch.to_sparse_csr()
        return batch

    def _claims(self, values: Sequence[Any], root: bool) -> bool:
        return is_scipy_sparse(values[0])


def stack_sparse(field: Field, rule: Stack) -> Tensor:
    """Stack sparse tensors. Unlike `Sparse`, it always adds a batch axis."""
    shape, pattern = _common_shape(field), rule.shape
    if pattern is not None and not fits_pattern(shape, pattern):
        raise field.error(
            range(len(field.values)),
            f"the rule asks for shape={pattern}",
            kind=ShapeMismatchError,
            detail=lambda _: f"has {list(shape)}",
            advice="Give every sparse sample its full size when you make it.",
        )
    return _joined(field, shape, rule.dtype, row=False)


def _joined(
    field: Field, shape: tuple[int, ...], dtype: torch.dtype | None, *, row: bool
) -> Tensor:
    indices, values = zip(*map(_entries, field.values))
    # Join the stored values as a ragged field, which also validates them.
    joined, counts = Ragged(dtype=dtype).apply(field.with_values(values))
    where = torch.cat(indices, 1)[-1 if row else 0 :]
    sample = torch.repeat_interleave(counts).to(where.device)
    size = (len(values), *(shape[-1:] if row else shape))
    return torch.sparse_coo_tensor(
        torch.cat([sample[None], where]), joined, size, device=joined.device, check_invariants=False
    ).coalesce()


def _common_shape(field: Field) -> tuple[int, ...]:
    values = field.values
    dense = [position for position, value in enumerate(values) if not is_sparse(value)]
    if dense:
        raise field.error(
            dense,
            "the rule takes sparse tensors or SciPy sparse matrices",
            kind=StructureMismatchError if len(dense) < len(values) else CollateError,
            detail=lambda i: f"is not sparse: it has type {type_name(values[i])}",
            advice="Convert it in the dataset with .to_sparse(), or give this field another rule.",
            fixes=_KEEP,
        )
    shapes = [str(list(value.shape)) for value in values]
    advice = "Give every sparse sample its full size when you make it."
    field.require_same("shape", shapes, kind=ShapeMismatchError, advice=advice, fixes=_KEEP)
    return tuple(values[0].shape)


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
