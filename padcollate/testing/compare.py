"""Take batches apart and compare them."""

import hashlib
import io
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from padcollate.fields import dtypes, python_numbers
from padcollate.results.nested import RESULTS, has_fields
from padcollate.structure import walk
from padcollate.structure.kinds import NUMBERS, Batch, Kind, is_scipy_sparse, kind_of
from padcollate.structure.paths import FieldPath


def leaves(batch: Batch) -> Iterator[tuple[FieldPath, Any]]:
    """The fields of a batch. A padded, ragged or packed result is one field."""

    def enter(path: FieldPath, value: Any) -> bool:
        if not isinstance(value, list):
            return has_fields(path, value)
        return kind_of(value) is not Kind.TEXT_LIST and not _is_rectangle(value)

    return walk.leaves(batch, enter)


def _is_rectangle(value: Any) -> bool:
    try:
        return all(isinstance(item, NUMBERS) for item in python_numbers.flatten(value)[1])
    except python_numbers.NotNumbers:
        return False


def unbind(result: Any) -> list[Any]:
    return unpack_sequence(result) if isinstance(result, PackedSequence) else result.unbind()


def as_array(value: Any) -> Tensor | None:
    """A dense CPU tensor of a value's numbers, if it is made of them."""
    if is_scipy_sparse(value):
        value = value.toarray()
    if isinstance(value, Tensor):
        return None if value.is_nested else value.detach().cpu().to_dense()
    if kind_of(value) not in (Kind.NUMERIC, Kind.EMPTY_LIST):
        return None
    if isinstance(value, list) and not _is_rectangle(value):
        return None
    array = np.asarray(value)
    return None if dtypes.from_numpy(array.dtype) is None else dtypes.as_tensor(array)


def same_values(got: Tensor, wanted: Tensor, *, rounding: float = 0.0) -> bool:
    """Whether they are equal within `got`'s precision, plus `rounding` times the largest value."""
    if got.shape != wanted.shape:
        return False
    if not (got.is_floating_point() or got.is_complex()):
        return bool(got.tolist() == wanted.tolist())
    wide = torch.complex128 if got.is_complex() or wanted.is_complex() else torch.float64
    scale = float(wanted.to(wide).abs().nan_to_num(posinf=0).max()) if wanted.numel() else 0.0
    limits = torch.finfo(got.dtype)
    tolerance = rounding * scale + limits.tiny
    return torch.allclose(got.to(wide), wanted.to(wide), limits.eps, tolerance, equal_nan=True)


def alike(first: Any, second: Any) -> bool:
    """The same structure and values, within float rounding."""
    ours, theirs = dict(leaves(first)), dict(leaves(second))
    return ours.keys() == theirs.keys() and all(_alike(ours[k], theirs[k]) for k in ours)


def _alike(first: Any, second: Any) -> bool:
    if isinstance(first, RESULTS):
        return type(first) is type(second) and alike(tuple(first), tuple(second))
    ours, theirs = as_array(first), as_array(second)
    if ours is None or theirs is None:
        return digest(first) == digest(second)
    return ours.dtype == theirs.dtype and same_values(ours, theirs, rounding=1e-4)


def digest(value: Any) -> bytes:
    """Equal for values that are equal bit for bit, in any process."""
    total = hashlib.sha256()
    for path, leaf in leaves(tuple(value) if isinstance(value, RESULTS) else value):
        total.update(repr(path).encode())
        if isinstance(leaf, RESULTS):
            total.update(digest(leaf))
        elif (array := as_array(leaf)) is not None:
            flat = array.resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
            total.update(f"{array.dtype}{array.shape}".encode())
            total.update(flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b"")
        elif isinstance(leaf, set | frozenset):
            total.update(b"".join(sorted(map(digest, leaf))))
        elif kind_of(leaf) in (Kind.TEXT, Kind.TEXT_LIST):
            total.update(ascii(leaf).encode())
        else:
            stream = io.BytesIO()
            pickler = pickle.Pickler(stream)
            # No memo, which would make the digest depend on which objects are shared.
            pickler.fast = True
            pickler.dump(leaf)
            total.update(stream.getvalue())
    return total.digest()


def holds_padded(row: Tensor, sample: Tensor) -> bool:
    """Whether `row` is `sample` at its start or end, padded with one value or with its own."""
    if row.ndim != sample.ndim or any(r < s for r, s in zip(row.shape, sample.shape)):
        return False
    starts = tuple(slice(size) for size in sample.shape)
    ends = tuple(slice(r - s, None) for r, s in zip(row.shape, sample.shape))
    for place in (starts, ends):
        outside = torch.ones(row.shape, dtype=torch.bool)
        outside[place] = False
        margin = row[outside]
        flat = not len(margin) or same_values(margin, margin[:1].expand_as(margin))
        if same_values(row[place], sample, rounding=1e-5) and (flat or _extends(row, place)):
            return True
    return False


def _extends(row: Tensor, place: tuple[slice, ...]) -> bool:
    """Whether the rest of `row` repeats `row[place]`, as "edge" and "wrap" do."""
    inner = np.array(row[place].tolist())
    spans = [part.indices(size)[:2] for part, size in zip(place, row.shape)]
    margins = [(start, size - end) for (start, end), size in zip(spans, row.shape)]
    return bool(inner.size) and any(
        np.pad(inner, margins, mode).tolist() == row.tolist() for mode in ("edge", "wrap")
    )
