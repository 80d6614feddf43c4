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

from padcollate.fields import dtypes
from padcollate.fields.field import Path
from padcollate.results import PackedRows, PaddedBatch, RaggedBatch
from padcollate.structure.kinds import (
    CONTAINERS,
    MAX_DEPTH,
    Kind,
    children_of,
    is_scipy_sparse,
    kind_of,
)

UNBINDABLE = (PaddedBatch, RaggedBatch, PackedRows, PackedSequence)


def leaves(value: Any, path: Path = (), *, sample: bool = False) -> Iterator[tuple[Path, Any]]:
    """The fields of a sample or batch. A padded, ragged or packed result is one field."""
    kind = kind_of(value, root=sample and not path)
    if (
        not sample
        and isinstance(value, list)
        and (kind is Kind.OTHER or Tensor in map(type, value))
    ):
        kind = Kind.SEQUENCE
    if kind not in CONTAINERS or isinstance(value, UNBINDABLE) or len(path) >= MAX_DEPTH:
        yield path, value
        return
    for key, child in children_of(value, kind):
        yield from leaves(child, (*path, key), sample=sample)


def unbind(result: Any) -> list[Tensor]:
    return unpack_sequence(result) if isinstance(result, PackedSequence) else result.unbind()


def as_array(value: Any) -> Tensor | None:
    """A dense CPU tensor of a value's numbers, if it is made of them."""
    if is_scipy_sparse(value):
        value = value.toarray()
    if isinstance(value, Tensor):
        return None if value.is_nested else value.detach().cpu().to_dense()
    if kind_of(value) not in (Kind.NUMERIC, Kind.EMPTY_LIST):
        return None
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    return None if dtypes.from_numpy(array.dtype) is None else dtypes.as_tensor(array)


def same_values(got: Tensor, wanted: Tensor, *, rounding: float = 0.0) -> bool:
    """Equal but for rounding to `got`'s dtype, and `rounding` more of the largest value."""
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
    if isinstance(first, UNBINDABLE):
        return type(first) is type(second) and alike(tuple(first), tuple(second))
    ours, theirs = as_array(first), as_array(second)
    if ours is None or theirs is None:
        return digest(first) == digest(second)
    return ours.dtype == theirs.dtype and same_values(ours, theirs, rounding=1e-4)


def digest(value: Any) -> bytes:
    """Equal for values that are equal bit for bit, in any process."""
    total = hashlib.sha256()
    for path, leaf in leaves(tuple(value) if isinstance(value, UNBINDABLE) else value):
        total.update(repr(path).encode())
        if isinstance(leaf, UNBINDABLE):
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
            pickler.fast = (
                True  # no memo, which would record what is shared as well as what is equal
            )
            pickler.dump(leaf)
            total.update(stream.getvalue())
    return total.digest()


def holds_padded(row: Tensor, sample: Tensor) -> bool:
    """Whether `row` is `sample` at its start or end, with one pad value around it."""
    if row.ndim != sample.ndim or any(r < s for r, s in zip(row.shape, sample.shape)):
        return False
    starts = tuple(slice(size) for size in sample.shape)
    ends = tuple(slice(r - s, None) for r, s in zip(row.shape, sample.shape))
    for place in (starts, ends):
        outside = torch.ones(row.shape, dtype=torch.bool)
        outside[place] = False
        margin = row[outside]
        flat = not len(margin) or same_values(margin, margin[:1].expand_as(margin))
        if flat and same_values(row[place], sample, rounding=1e-5):
            return True
    return False
