"""Take batches apart and compare them, with one another or with their samples."""

import hashlib
import pickle
import zlib
from collections.abc import Iterator
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from padcollate.fields import dtypes
from padcollate.memory.views import numpy_view
from padcollate.results import ListBatch, MaybeBatch
from padcollate.results.nested import RESULTS, has_fields
from padcollate.structure import walk
from padcollate.structure.kinds import (
    CONTAINERS,
    Batch,
    Kind,
    is_array_like,
    is_scipy_sparse,
    kind_of,
)
from padcollate.structure.walk import FieldPath

# A mapped file may be larger than memory, so only its start is compared.
_MAPPED_VALUES = 2**24


class Broken(AssertionError):
    """A failed check, raised before the failing case has been shrunk."""


def pickled_copy(name: str, value: Any) -> Any:
    try:
        return pickle.loads(pickle.dumps(value))
    except Exception as error:
        raise Broken(
            f"{name} does not pickle, which workers need on macOS and Windows: {error}. "
            "Define classes and functions at the top level, and open files inside __getitem__"
        ) from error


def leaves(batch: Batch) -> Iterator[tuple[FieldPath, Any]]:
    """The fields of a batch. A padded, ragged or packed result is one field."""

    def enter(path: FieldPath, value: Any) -> bool:
        if not isinstance(value, list):
            return has_fields(path, value)
        return kind_of(value) is not Kind.TEXT_LIST and as_array(value) is None

    return walk.leaves(batch, enter)


def unbind(result: Any) -> list[Any]:
    if isinstance(result, PackedSequence):
        return unpack_sequence(result)
    return list(result.unbind())


def as_array(value: Any) -> Tensor | None:
    """A dense CPU tensor of a value's numbers, if it is made of them."""
    if is_scipy_sparse(value):
        value = value.toarray()
    if isinstance(value, Tensor):
        if value.is_nested:
            return None
        return value.detach().cpu().to_dense()
    if kind_of(value) not in (Kind.NUMERIC, Kind.EMPTY_LIST):
        return None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):  # a list whose items make no rectangle
        return None
    if dtypes.from_numpy(array.dtype) is None:
        return None
    return dtypes.as_tensor(array)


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
    pickler = _ContentPickler(SimpleNamespace(write=total.update))
    # No memo, which would make the digest depend on which objects are shared.
    pickler.fast = True
    pickler.dump(value)
    return total.digest()


class _ContentPickler(pickle.Pickler):
    """Writes what a value holds, and not its address, memory layout or order in a set."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            return value.__qualname__  # it may be local, and so not pickle
        if isinstance(value, set | frozenset):
            return sorted(map(digest, value))
        if isinstance(value, Tensor) and value.is_nested:
            return list(value.unbind())
        if isinstance(value, Tensor) and value.layout is not torch.strided:
            entries = value.to_sparse().coalesce()
            return *value.shape, entries.indices(), entries.values()
        if isinstance(value, Tensor):
            return str(value.dtype), *value.shape, _checksum(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            flat = value.flat[:_MAPPED_VALUES] if isinstance(value, np.memmap) else value.ravel()
            return str(value.dtype), value.shape, zlib.crc32(np.asarray(flat).view(np.uint8).data)
        return None


def _checksum(tensor: Tensor) -> int:
    if tensor.is_meta or not tensor.numel():
        return 0
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().flatten().contiguous()
    # A tensor of one entry counts as contiguous with any stride.
    return zlib.crc32(numpy_view(flat.as_strided(flat.shape, (1,)).view(torch.uint8)).data)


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


def check_unbinds(result: Any, values: list[Any], label: str) -> None:
    pieces = unbind(result)
    if len(pieces) != len(values):
        raise Broken(f"unbinding {label} gives {len(pieces)} samples, not {len(values)}")
    for position, (piece, value) in enumerate(zip(pieces, values)):
        if not gives_back(result, piece, value):
            raise Broken(
                f"unbinding {label} does not give back batch position {position}: it was "
                f"{brief(value)}, and is now {brief(piece)}. If the values are meant to "
                "change, pass round_trip=False"
            )


def gives_back(result: Any, piece: Any, value: Any) -> bool:
    """Whether a piece that was unbound from `result` is `value`."""
    if isinstance(result, ListBatch | MaybeBatch):
        return _holds(piece, value)
    wanted = as_array(value)
    if wanted is None or not (piece.numel() or wanted.numel()):
        return True
    options = [wanted]
    if isinstance(result, PackedSequence):  # it has time first, wherever the sample had it
        options = [wanted.movedim(axis, 0) for axis in range(wanted.ndim)]
    return any(same_values(piece.detach().cpu(), option) for option in options)


def _holds(got: Any, given: Any) -> bool:
    """Whether a value that was unbound is the one that went in, as tensors and perhaps padded."""
    if isinstance(got, Tensor):
        return _tensor_holds(got, given)
    if got is given or got is None or given is None:
        return got is given
    if isinstance(got, list | tuple) and not hasattr(got, "_fields"):
        return len(got) == len(given) and all(map(_holds, got, given))
    if kind_of(got) in CONTAINERS and kind_of(given) in CONTAINERS:
        parts, wanted = dict(walk.children(got)), dict(walk.children(given))
        return wanted.keys() <= parts.keys() and all(
            _holds(v, wanted.get(k)) for k, v in parts.items()
        )
    return digest(got) == digest(given)


def _tensor_holds(got: Tensor, given: Any) -> bool:
    is_read = type(given) is tuple or (kind_of(given) is Kind.OTHER and is_array_like(given))
    ours = as_array(got)
    theirs = as_array(np.asarray(given) if is_read else given)
    if ours is None or theirs is None:
        return given is None and not got.numel()
    return not theirs.numel() or holds_padded(ours, theirs)


def brief(value: Any) -> str:
    array = as_array(value)
    if array is None:
        return f"{value!r:.80}"
    return f"{list(array.shape)} starting {array.flatten()[:4].tolist()}"
