"""`Arrays`: a field's values, known to be arrays of one rank, dtype and device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from padcollate._compat.torch_private import is_transforming
from padcollate.errors import CollateError, DtypeMismatchError, ShapeMismatchError
from padcollate.fields import dtypes
from padcollate.fields.column import Column
from padcollate.fields.context import Remedy
from padcollate.memory.allocate import CPU, allocate
from padcollate.memory.views import numpy_view, write_bytes
from padcollate.results.base import sample_axes

# `[rank, samples]`
Sizes = NDArray[np.int64]
Dim = int | tuple[int, ...]
Pattern = tuple[int | None, ...]


class ArraySpec(NamedTuple):
    dtype: torch.dtype | None = None
    shape: Pattern | None = None
    none: str = "error"
    dim: Any = None

    @classmethod
    def of(cls, rule: Any) -> ArraySpec:
        if rule is None:
            return cls()
        return cls(rule.dtype, rule.shape, rule.none, getattr(rule, "dim", None))

    def dims(self) -> tuple[int, ...]:
        """The axes that may vary: those in a `dim` option, else those that `shape` marks."""
        if self.dim is not None:
            return self.dim if isinstance(self.dim, tuple) else (self.dim,)
        return marked_axes(self.shape) or (0,)


def marked_axes(shape: Pattern | None) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape) if size is None) if shape else ()


def sizes_of(shapes: Sequence[Sequence[int]]) -> Sizes:
    rank = len(shapes[0])
    flat = np.fromiter(chain.from_iterable(shapes), np.int64, rank * len(shapes))
    return flat.reshape(len(shapes), rank).T


class Arrays:
    """The validated samples of a field, in whichever form was cheapest to validate.

    They are held as `pieces` (all tensors or all ndarrays), concatenated in `flat`, or both.
    """

    def __init__(
        self,
        column: Column,
        sizes: Sizes,
        dtype: torch.dtype,
        *,
        pieces: list[Any] | None = None,
        flat: Tensor | None = None,
        device: torch.device = CPU,
        needs_cast: bool = False,
        needs_grad: bool = False,
    ) -> None:
        self.column = column
        self.sizes = sizes
        self.rank: int = sizes.shape[0]
        self.count: int = sizes.shape[1]
        self.dtype = dtype
        self.device = device
        self.flat = flat
        # The NumPy and `out=` fast paths support neither autograd nor other devices.
        self.needs_torch_ops = needs_grad or device != CPU or is_transforming()
        self._pieces = pieces
        # The cast is deferred until the output's size has been checked against `max_bytes`.
        self._needs_cast = needs_cast

    def shape(self, position: int) -> list[int]:
        shape: list[int] = self.sizes[:, position].tolist()
        return shape

    def varying(self) -> list[int]:
        differs = (self.sizes != self.sizes[:, :1]).any(1).tolist()
        return [axis for axis in range(self.rank) if differs[axis]]

    def axes(self, dim: int | Sequence[int]) -> tuple[int, ...]:
        """`dim` as non-negative axes of these samples."""
        if not self.rank:
            reason, fixes = "it holds scalars, with no axis", {"To batch numbers": "stack"}
            raise self.column.make_error(ShapeMismatchError, reason, fixes=fixes)
        try:
            return sample_axes(dim, self.rank)
        except ValueError:
            shown = dim if isinstance(dim, int) or len(dim) != 1 else dim[0]
            better = suggested_dim(self.varying() or [self.rank - 1], self.rank)
            raise self.column.make_error(
                ShapeMismatchError,
                f"dim={shown} does not fit samples of shape {self.shape(0)}. dim counts a "
                "sample's axes, without the batch axis",
                fixes={"To use the axis that varies": {"dim": better}},
            ) from None

    def require_equal(self, free: Sequence[int]) -> None:
        """All axes but the `free` ones must agree."""
        odd = [] if self.rank == len(free) else [a for a in self.varying() if a not in free]
        if odd:
            which = f"axis {odd[0]} differs" if len(odd) == 1 else f"axes {odd} differ"
            advice = "Give that axis one size in the dataset, such as by mixing stereo to mono."
            raise self.column.mismatch(
                ShapeMismatchError,
                which,
                "shape",
                list(map(tuple, self.sizes[odd].T.tolist())),
                list(map(str, self.sizes.T.tolist())),
                Remedy.PAD,
                advice=advice if free else None,
            )

    def allocate(self, shape: Sequence[int]) -> Tensor:
        return self.column.allocate(shape, self.dtype, self.device)

    def lengths(self, axes: int | Sequence[int]) -> Tensor:
        """int64 `[B]` for one axis, or `[B, k]` for several."""
        sizes = self.sizes[axes] if isinstance(axes, int) else self.sizes[list(axes)].T
        return write_bytes(allocate(sizes.shape, torch.int64), sizes.tobytes())

    def pieces(self) -> list[Any]:
        """The samples in the field's dtype, as all tensors or all ndarrays."""
        if self._needs_cast:
            pieces = [dtypes.cast(dtypes.as_tensor(p), self.dtype) for p in self.given()]
            lossy = [position for position, piece in enumerate(pieces) if piece is None]
            if lossy:
                raise self._lossy(lossy)
            self._pieces, self._needs_cast = pieces, False
        return self.given()

    def tensors(self) -> list[Tensor]:
        return list(map(dtypes.as_tensor, self.pieces()))

    def given(self) -> list[Any]:
        """The samples, which may not have been cast yet."""
        if self._pieces is None:
            assert self.flat is not None
            parts = self.flat.split(self.sizes.prod(0).tolist())
            self._pieces = [part.view(s) for part, s in zip(parts, self.sizes.T.tolist())]
        return self._pieces

    def truncated(self, limits: Mapping[int, int], keep_end: bool) -> Arrays:
        """These samples, cut to at most `limits[axis]` on each of those axes."""
        index = [slice(None)] * self.rank
        for axis, limit in limits.items():
            index[axis] = slice(-limit, None) if keep_end and limit else slice(limit)
        pieces = [piece[tuple(index)] for piece in self.given()]
        return Arrays(
            self.column,
            sizes_of([piece.shape for piece in pieces]),
            self.dtype,
            pieces=pieces,
            device=self.device,
            needs_cast=self._needs_cast,
            needs_grad=self.needs_torch_ops,
        )

    def stack(self) -> Tensor:
        self.require_equal(())
        shape = (self.count, *self.shape(0))
        if self.needs_torch_ops:
            self.column.check_size(shape, self.dtype)
            return torch.stack(self.pieces())
        out = self.allocate(shape)
        if self._end_to_end(out) is not None:
            return out
        pieces = self.pieces()
        if isinstance(pieces[0], Tensor):
            return torch.stack(pieces, out=out)
        rows = numpy_view(out)
        for row, piece in enumerate(pieces):
            rows[row] = piece
        return out

    def join(self, axis: int) -> Tensor:
        self.require_equal((axis,))
        shape = self.shape(0)
        shape[axis] = int(self.sizes[axis].sum())
        if self.needs_torch_ops:
            self.column.check_size(shape, self.dtype)
            return torch.cat(self.pieces(), axis)
        out = self.allocate(shape)
        if axis == 0 and self._end_to_end(out) is not None:
            return out
        pieces = self.pieces()
        if isinstance(pieces[0], Tensor):
            return torch.cat(pieces, axis, out=out)
        np.concatenate(pieces, axis, out=numpy_view(out))
        return out

    def for_padding(self) -> Arrays:
        """These samples, only to be copied from. Its ndarrays may have a narrower dtype."""
        return self

    def _end_to_end(self, out: Tensor) -> Tensor | None:
        """Fill `out` with all the samples in one step, if their form allows it."""
        return None if self.flat is None else out.copy_(self.flat.view(out.shape))

    def _lossy(self, positions: list[int]) -> CollateError:
        target, exact = dtypes.name(self.dtype), dtypes.exact(self.given())
        return self.column.make_error(
            DtypeMismatchError,
            f"a cast to {target} would overflow or lose fractions",
            self.column.describe_samples(
                positions, lambda _: f"has values that {target} cannot hold"
            ),
            *([] if exact else [Remedy.KEEP]),
            fixes={"To keep every value": {"dtype": exact}} if exact else None,
        )


def suggested_dim(axes: Sequence[int], rank: int) -> int | tuple[int, ...]:
    """`axes` as people write them: counted from the end when they are the last ones."""
    ordered = sorted(axes)
    if ordered == list(range(rank - len(axes), rank)):
        ordered = [axis - rank for axis in ordered]
    return ordered[0] if len(ordered) == 1 else tuple(ordered)
