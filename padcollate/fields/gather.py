"""Check that a field's values are arrays that belong together, and make an `ArrayField` of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padcollate.errors import (
    CollateError,
    DtypeMismatchError,
    ShapeMismatchError,
    StructureMismatchError,
)
from padcollate.fields import dtypes, lists
from padcollate.fields.arrays import ArrayField, Shape
from padcollate.fields.field import KEEP, Field
from padcollate.memory.allocate import CPU, allocate, in_worker
from padcollate.structure.kinds import Kind, is_scipy_sparse, kind_of_type, type_name

_PYTHON_NUMBERS = {int, float, bool, complex}
_SPARSE = {"To batch sparse values:": 'Sparse(layout="coo")'}


@dataclass(slots=True)
class Wanted:
    """What an array rule asks of a field."""

    dtype: torch.dtype | None
    shape: tuple[int | None, ...] | None
    none_is_empty: bool
    # The axes on which an empty sample has size 0.
    dims: tuple[int, ...]
    # Gives the rule's code with some options changed, for fixes.
    code: Callable[..., str]


def gather(field: Field, wanted: Wanted) -> ArrayField:
    """Fields of one plain type take a short cut. Anything doubtful goes the long way."""
    types = field._types
    try:
        if types == {Tensor}:
            arrays = _from_tensors(field, wanted)
        elif types == {np.ndarray}:
            arrays = _from_ndarrays(field, wanted)
        elif types == {list} or types <= _PYTHON_NUMBERS:
            arrays = _from_python(field, wanted, nested=types == {list})
        else:
            arrays = None
        arrays = arrays or _from_anything(field, wanted)
    except lists.Unreadable as fault:
        raise _unreadable(field, wanted, fault) from None
    if wanted.shape is not None:
        _require_shape(field, arrays._shapes, wanted.shape)
    return arrays


def _from_tensors(field: Field, wanted: Wanted) -> ArrayField | None:
    values = field._values
    dtype, rank, strided = values[0].dtype, values[0].ndim, torch.strided
    for value in values:
        if (
            value.dtype is not dtype
            or not value.is_cpu
            or value.requires_grad
            or value.layout is not strided
        ):
            return None
    if values[0].is_quantized:
        return None
    try:
        shapes = [value.shape for value in values]
    except RuntimeError:  # nested tensors have none
        return None
    if set(map(len, shapes)) != {rank}:
        return None
    target = wanted.dtype or dtype
    return ArrayField(
        field, wanted.code, shapes, target, pieces=list(values), needs_cast=target is not dtype
    )


def _from_ndarrays(field: Field, wanted: Wanted) -> ArrayField | None:
    values = field._values
    found = {value.dtype for value in values}
    shapes = [value.shape for value in values]
    dtype = dtypes.from_numpy(values[0].dtype)
    if dtype is None or len(found) > 1 or len(set(map(len, shapes))) > 1:
        return None
    target = wanted.dtype or dtype
    return ArrayField(
        field, wanted.code, shapes, target, pieces=list(values), needs_cast=target is not dtype
    )


def _from_python(field: Field, wanted: Wanted, *, nested: bool) -> ArrayField | None:
    values = field._values
    shapes: Sequence[Shape]
    if nested:
        shapes, rows = zip(*map(lists.flatten, values, range(len(values))))
        ranks = set(map(len, shapes))
        if len(ranks) > 1 or (wanted.shape is not None and ranks != {len(wanted.shape)}):
            return None
        if not any(rows):
            return None
        exact = lists.read(rows, wanted.dtype, single=True)
    else:
        shapes = [()] * len(values)
        try:
            exact = lists.read([list(values)], wanted.dtype, single=False)
        except lists.Unreadable:
            return None
    flat = dtypes.cast(exact, wanted.dtype or exact.dtype)
    return None if flat is None else ArrayField(field, wanted.code, shapes, flat.dtype, flat=flat)


def _from_anything(field: Field, wanted: Wanted) -> ArrayField:
    pieces = _as_arrays(field, wanted)
    present = [piece for piece in pieces if piece is not None]

    ranks = [None if piece is None else piece.ndim for piece in pieces]
    if len(set(ranks) - {None}) > 1:
        shown = ["" if piece is None else str(list(piece.shape)) for piece in pieces]
        advice = "Give every sample the same axes in the dataset, even those of size 1."
        reason = "the number of axes differs between samples"
        raise field._mismatch(ShapeMismatchError, reason, "shape", ranks, shown, advice=advice)

    devices = [None if p is None else p.device if isinstance(p, Tensor) else CPU for p in pieces]
    if len(set(devices) - {None}) > 1:
        advice = "Keep samples on the CPU, and move the batch with .to(device)."
        reason = "the device differs between samples"
        raise field._mismatch(CollateError, reason, "device", devices, advice=advice)
    device = next((found for found in devices if found is not None), CPU)

    graded = [i for i, piece in enumerate(pieces) if getattr(piece, "requires_grad", False)]
    if graded and in_worker():
        raise field._fault(
            CollateError,
            "gradients cannot leave a worker",
            field._naming(graded, lambda _: "requires grad"),
            advice="Return tensor.detach() from the dataset, or use num_workers=0.",
        )

    found = [_dtype_of(piece) for piece in pieces]
    distinct = {dtype for dtype in found if dtype is not None}
    dtype = wanted.dtype or next(iter(distinct), torch.int64)
    if wanted.dtype is None and len(distinct) > 1:
        raise field._mismatch(
            DtypeMismatchError,
            "the dtype differs between samples",
            "dtype",
            [dtype and dtypes.name(dtype) for dtype in found],
            fixes={"To cast them all:": wanted.code(dtype=dtypes.exact(present))},
        )

    if len(present) < len(pieces):
        empty = allocate(_empty_shape(field, present, wanted), dtype, device)
        pieces = [empty if piece is None else piece for piece in pieces]
    return ArrayField(
        field,
        wanted.code,
        [tuple(piece.shape) for piece in pieces],
        dtype,
        pieces=pieces,
        device=device,
        # Casting is also what makes tensors of a mix of tensors and ndarrays.
        needs_cast=True,
        needs_grad=bool(graded),
    )


def _dtype_of(piece: Any) -> torch.dtype | None:
    if piece is None:
        return None
    return piece.dtype if isinstance(piece, Tensor) else dtypes.from_numpy(piece.dtype)


def _as_arrays(field: Field, wanted: Wanted) -> list[Any]:
    """Each value as a tensor or ndarray, or None where it is empty and has no type of its own."""
    values = field._values
    pieces: list[Any] = [None] * len(values)
    python: dict[int, tuple[Shape, list[Any]]] = {}
    strangers = []
    for position, value in enumerate(values):
        if value is None:
            continue
        if isinstance(value, list | tuple):
            if value:
                python[position] = lists.flatten(value, position)
        elif kind_of_type(type(value)) is not Kind.NUMERIC:
            strangers.append(position)
        elif isinstance(value, Tensor):
            if value.layout is not torch.strided or value.is_nested or value.is_quantized:
                strangers.append(position)
            else:
                pieces[position] = value if type(value) is Tensor else value.as_subclass(Tensor)
        elif isinstance(value, np.ndarray | np.generic):
            pieces[position] = np.asarray(value)
            if _dtype_of(pieces[position]) is None:
                strangers.append(position)
        else:
            python[position] = lists.flatten(value)
    if strangers:
        raise _not_arrays(field, strangers)
    if not wanted.none_is_empty and any(value is None for value in values):
        raise _has_none(field, wanted)
    if python:
        rows = [python[i][1] if i in python else [] for i in range(len(values))]
        single = any(shape for shape, _ in python.values())
        flat = lists.read(rows, wanted.dtype, single=single)
        if not flat.numel():
            typed = (_dtype_of(piece) for piece in pieces if piece is not None)
            flat = flat.to(next(typed, None) or torch.int64)
        parts = flat.split([len(row) for row in rows])
        for position, (shape, _) in python.items():
            pieces[position] = parts[position].view(shape)
    return pieces


def _empty_shape(field: Field, present: list[Any], wanted: Wanted) -> list[int]:
    if present:
        shape = list(present[0].shape)
    elif wanted.shape is not None:
        shape = [size or 0 for size in wanted.shape]
    else:
        shape = [0]
    if not shape:
        blank = [i for i, v in enumerate(field._values) if v is None or isinstance(v, list | tuple)]
        lines = field._naming(blank, lambda i: f"is {field._values[i]!r}")
        raise field._fault(StructureMismatchError, "a number cannot be empty", lines, KEEP)
    if not present and wanted.dtype is None and all(value is None for value in field._values):
        raise field._fault(
            StructureMismatchError,
            "every sample is None, so nothing tells their dtype and shape",
            advice="Give them to the rule, as in shape=(None, 32), dtype=torch.uint8.",
        )
    # With no axis that may vary, an empty list still has length 0.
    for dim in wanted.dims or (0,):
        if not isinstance(dim, int) or not -len(shape) <= dim < len(shape):
            raise field._fault(
                ShapeMismatchError,
                f"a sample is empty, and dim={dim!r} names no axis of {shape} to be empty on",
                advice="Return an array of the full rank, such as torch.zeros(0, 4).",
            )
        shape[dim] = 0
    return shape


def _require_shape(field: Field, shapes: Sequence[Shape], pattern: tuple[int | None, ...]) -> None:
    def fits(shape: Shape) -> bool:
        return len(shape) == len(pattern) and all(p in (None, s) for p, s in zip(pattern, shape))

    odd = [position for position, shape in enumerate(shapes) if not fits(shape)]
    if odd:
        raise field._fault(
            ShapeMismatchError,
            f"the rule asks for shape={pattern}",
            field._naming(odd, lambda i: f"has {list(shapes[i])}"),
            advice="Fix those samples, or put None in shape for each axis that may vary.",
            scan=True,
        )


def _has_none(field: Field, wanted: Wanted) -> CollateError:
    values = field._values
    fixes = dict(KEEP)
    if wanted.dims and any(value is not None for value in values):
        fixes = {"To treat None as empty:": wanted.code(none="empty"), **KEEP}
    lines = field._naming([i for i, v in enumerate(values) if v is None], lambda _: "is None")
    advice = "To leave such samples out, return None for the whole sample and use skip_none=True."
    return field._fault(StructureMismatchError, "a value is None", lines, fixes, advice, scan=True)


def _not_arrays(field: Field, positions: list[int]) -> CollateError:
    values = field._values
    sparse = all(
        is_scipy_sparse(value) or getattr(value, "layout", torch.strided) is not torch.strided
        for value in values
    )
    return field._fault(
        StructureMismatchError if len(positions) < len(values) else CollateError,
        "the rule takes dense arrays of numbers",
        field._naming(positions, lambda i: f"has type {type_name(values[i])}"),
        {**_SPARSE, **KEEP} if sparse else KEEP,
    )


def _unreadable(field: Field, wanted: Wanted, fault: lists.Unreadable) -> CollateError:
    lines = field._naming([fault.position], lambda _: fault.fact)
    if isinstance(fault, lists.TooLarge):
        fixes = {"To use a wider dtype:": wanted.code(dtype=fault.wider)} if fault.wider else {}
        return field._fault(DtypeMismatchError, "a number does not fit", lines, {**fixes, **KEEP})
    advice = None if field.path else "If its items are separate fields, return them as a tuple."
    reason = "a list must be a rectangle of numbers"
    return field._fault(StructureMismatchError, reason, lines, KEEP, advice)
