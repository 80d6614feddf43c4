"""`ArrayField`: a field whose values are known to be arrays of one rank, dtype and device."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padcollate.errors import CollateError, DtypeMismatchError, ShapeMismatchError
from padcollate.fields import dtypes
from padcollate.fields.field import Field
from padcollate.memory import write
from padcollate.memory.allocate import CPU
from padcollate.results.filler import filler, holds

Shape = tuple[int, ...]


class ArrayField(Field):
    """`values` are tensors here. The built-in rules avoid making them, and use the methods below.

    The samples are held in whichever form they came: as `pieces` (all tensors or all ndarrays),
    or, when read from Python lists, end to end in `flat`.
    """

    def __init__(
        self,
        field: Field,
        code: Callable[..., str],
        shapes: Sequence[Shape],
        dtype: torch.dtype,
        *,
        pieces: list[Any] | None = None,
        flat: Tensor | None = None,
        device: torch.device = CPU,
        needs_cast: bool = False,
        needs_grad: bool = False,
    ) -> None:
        vars(self).update(vars(field))
        self._code = code
        self._shapes = shapes
        # Per axis, then per sample.
        self._sizes: list[Sequence[int]] = list(zip(*shapes))
        self._dtype = dtype
        self._device = device
        self._pieces = pieces
        self._flat = flat
        # The cast waits until the output's size has been accepted.
        self._needs_cast = needs_cast
        self._tracked = needs_grad or device != CPU

    @property
    def values(self) -> list[Tensor]:
        return list(map(dtypes.as_tensor, self._ready()))

    def _lengths(self, axis: int) -> Tensor:
        return torch.from_numpy(np.array(self._sizes[axis], np.int64))

    def _varying(self, among: Sequence[int] | None = None) -> list[int]:
        axes = range(len(self._sizes)) if among is None else among
        count = len(self._shapes)
        return [axis for axis in axes if self._sizes[axis].count(self._sizes[axis][0]) < count]

    def _require_equal(
        self, free: Sequence[int], fixes: Callable[[list[int]], Mapping[str, str]] | None = None
    ) -> None:
        """All axes but the `free` ones must agree. `fixes` is given the axes that do not."""
        odd = self._varying([axis for axis in range(len(self._sizes)) if axis not in free])
        if odd:
            which = f"axis {odd[0]} differs" if len(odd) == 1 else f"axes {odd} differ"
            raise self._mismatch(
                ShapeMismatchError,
                f"{which} between samples",
                "shape",
                [tuple(shape[axis] for axis in odd) for shape in self._shapes],
                [str(list(shape)) for shape in self._shapes],
                fixes(odd) if fixes else None,
                "Make the samples agree there in the dataset, as by mixing stereo down to mono."
                if free
                else None,
            )

    def _filler(self, value: complex) -> Tensor:
        try:
            return filler(value, self._dtype)
        except DtypeMismatchError:
            candidates = (torch.int64, torch.float32, torch.float64, torch.complex128)
            wider = [dtypes.common([self._dtype, d]) for d in candidates if holds(d, value)]
            fixes = {"To pad with zero:": self._code(value=0)}
            for dtype in [d for d in wider if holds(d, value)][:1]:
                fixes = {"To widen the data:": self._code(dtype=dtype), **fixes}
            reason = f"the pad value {value!r} does not fit {dtypes.name(self._dtype)}"
            raise self._fault(DtypeMismatchError, reason, fixes=fixes) from None

    def _cropped(self, limits: Mapping[int, int], keep_end: bool) -> ArrayField:
        """These samples, cut to at most `limits[axis]` on each of those axes."""
        index = [slice(None)] * len(self._sizes)
        for axis, limit in limits.items():
            index[axis] = slice(-limit, None) if keep_end else slice(limit)
        cropped = copy.copy(self)
        cropped._pieces = [piece[tuple(index)] for piece in self._split()]
        cropped._flat = None
        cropped._shapes = [piece.shape for piece in cropped._pieces]
        cropped._sizes = list(zip(*cropped._shapes))
        return cropped

    def _stack(self) -> Tensor:
        shape = (len(self._shapes), *self._shapes[0])
        if self._flat is not None:
            self._check_size(shape, self._dtype, self._shapes)
            return self._flat.view(shape)
        out = self._empty(shape)
        pieces = self._ready()
        if isinstance(pieces[0], np.ndarray):
            rows = out.numpy()
            for row, piece in enumerate(pieces):
                rows[row] = piece
            return out
        return torch.stack(pieces) if self._tracked else torch.stack(pieces, out=out)

    def _join(self, axis: int) -> Tensor:
        shape = list(self._shapes[0])
        shape[axis] = sum(self._sizes[axis])
        if self._flat is not None and axis == 0:
            self._check_size(shape, self._dtype, self._shapes)
            return self._flat.view(shape)
        out = self._empty(shape)
        pieces = self._ready()
        if isinstance(pieces[0], np.ndarray):
            np.concatenate(pieces, axis, out=out.numpy())
            return out
        return torch.cat(pieces, axis) if self._tracked else torch.cat(pieces, axis, out=out)

    def _pad(self, widths: Mapping[int, int], value: complex, left: bool) -> Tensor:
        """Pad each axis in `widths` to that size."""
        fill = self._filler(value)
        shape = [widths.get(axis, size) for axis, size in enumerate(self._shapes[0])]
        out = self._empty((len(self._shapes), *shape))
        axes = list(widths)
        lengths = [self._sizes[axis] for axis in axes]
        if self._flat is not None and axes == [0]:
            joined = self._flat.view(sum(lengths[0]), *shape[1:])
            write.pad_joined(out, joined, 0, lengths[0], fill, left)
        elif isinstance((pieces := self._ready())[0], np.ndarray):
            write.pad_arrays(out, pieces, axes, lengths, fill, left)
        else:
            write.pad_tensors(out, pieces, axes, lengths, fill, left, tracked=self._tracked)
        return out

    def _empty(self, shape: Sequence[int]) -> Tensor:
        return self._allocate(shape, self._dtype, self._shapes, self._device)

    def _split(self) -> list[Any]:
        if self._pieces is None:
            assert self._flat is not None
            parts = self._flat.split([math.prod(shape) for shape in self._shapes])
            self._pieces = [part.view(shape) for part, shape in zip(parts, self._shapes)]
        return self._pieces

    def _ready(self) -> list[Any]:
        """The samples in the field's dtype, as all tensors or all ndarrays."""
        if self._needs_cast:
            pieces = [dtypes.cast(dtypes.as_tensor(p), self._dtype) for p in self._split()]
            lossy = [position for position, piece in enumerate(pieces) if piece is None]
            if lossy:
                raise self._lossy(lossy)
            self._pieces, self._needs_cast = pieces, False
        return self._split()

    def _lossy(self, positions: list[int]) -> CollateError:
        target = dtypes.name(self._dtype)
        return self._fault(
            DtypeMismatchError,
            f"a cast to {target} would overflow or lose fractions",
            self._naming(positions, lambda _: f"has values that {target} cannot hold"),
            {"To keep every value:": self._code(dtype=dtypes.exact(self._split()))},
        )
