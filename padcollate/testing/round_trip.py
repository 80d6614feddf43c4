"""Check that a batch still holds its samples."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from padcollate.collate import Collate
from padcollate.collate.collator import walk_samples
from padcollate.collate.field_tree import leaves_of
from padcollate.results import ListBatch, MaybeBatch
from padcollate.results.nested import RESULTS
from padcollate.structure import walk
from padcollate.structure.kinds import (
    CONTAINERS,
    Batch,
    Kind,
    Sample,
    is_array_like,
    is_number_tuple,
    kind_of,
)
from padcollate.structure.paths import FieldPath, path_label
from padcollate.testing.compare import as_array, digest, holds_padded, leaves, same_values, unbind


class Broken(AssertionError):
    """A failed check, raised before the failing case has been shrunk."""


def check_results(samples: list[Sample], batch: Batch, collate: Any) -> None:
    """Each padded, ragged or packed field must unbind to the field of the same name."""
    altered = _altered(collate, samples)
    for path, result in leaves(batch):
        if isinstance(result, RESULTS) and path not in altered:
            found = [_at(sample, path) for sample in samples]
            if isinstance(result, MaybeBatch) or all(found):
                check_unbinds(result, [f[0] if f else None for f in found], path_label(path))


def _at(sample: Sample, path: FieldPath) -> list[Any]:
    """The value at `path` in a list, which is empty if there is none."""

    def enter(at: FieldPath, value: Any) -> bool:
        return len(at) < len(path) and at == path[: len(at)] and walk.in_sample(at, value)

    return [value for at, value in walk.leaves(sample, enter) if at == path]


def check_unbinds(result: Any, values: list[Any], label: str) -> None:
    pieces = unbind(result)
    if len(pieces) != len(values):
        raise Broken(f"unbinding {label} gives {len(pieces)} samples, not {len(values)}")
    for position, (piece, value) in enumerate(zip(pieces, values)):
        if isinstance(result, ListBatch | MaybeBatch):
            if not holds(piece, value):
                raise Broken(
                    f"unbinding {label} does not give back batch position {position}. If the "
                    "values are meant to change, pass round_trip=False"
                )
            continue
        wanted = as_array(value)
        if wanted is None or not (piece.numel() or wanted.numel()):
            continue
        # A PackedSequence has time first, wherever the sample had it.
        options = (
            [wanted.movedim(a, 0) for a in range(wanted.ndim)]
            if hasattr(result, "batch_sizes")
            else [wanted]
        )
        if not any(same_values(piece.detach().cpu(), option) for option in options):
            raise Broken(
                f"unbinding {label} does not give back batch position {position}: it was "
                f"{_brief(wanted)}, and is now {_brief(piece)}. If the values are meant to "
                "change, pass round_trip=False"
            )


def holds(got: Any, given: Any) -> bool:
    """Whether a value that was unbound is the one that went in, as tensors and perhaps padded."""
    if isinstance(got, Tensor):
        return _tensor_holds(got, given)
    if got is given or got is None or given is None:
        return got is given
    if isinstance(got, list | tuple) and not hasattr(got, "_fields"):
        return len(got) == len(given) and all(map(holds, got, given))
    if kind_of(got) in CONTAINERS and kind_of(given) in CONTAINERS:
        parts, wanted = dict(walk.children(got)), dict(walk.children(given))
        return wanted.keys() <= parts.keys() and all(
            holds(v, wanted.get(k)) for k, v in parts.items()
        )
    return digest(got) == digest(given)


def _tensor_holds(got: Tensor, given: Any) -> bool:
    is_read = is_number_tuple(given) or (kind_of(given) is Kind.OTHER and is_array_like(given))
    ours, theirs = as_array(got), as_array(np.asarray(given) if is_read else given)
    if ours is None or theirs is None:
        return given is None and not got.numel()
    return not theirs.numel() or holds_padded(ours, theirs)


def check_tensors(
    samples: list[Sample], batch: Batch, collate: Callable[[list[Sample]], Batch]
) -> None:
    """Check that a tensor which preserves each sample alone also preserves it in a batch.

    This finds casts, broadcasts and lost samples in any collate function, however it names its
    output. It may reorder the samples, if it moves all their fields together.
    """
    tensors = {p: v.detach().cpu().to_dense() for p, v in leaves(batch) if _has_rows(v)}
    if len(samples) < 2 or not tensors:
        return
    alone = [dict(leaves(collate([sample]))) for sample in samples]
    fields = [dict(walk.leaves(sample)) for sample in samples]
    # The rows that each sample may be in, by the fields seen so far.
    places = [set(range(len(samples))) for _ in samples]
    for source in fields[0]:
        values = _telling_values(fields, source)
        for path, tensor in tensors.items():
            if values and _keeps_each_alone(alone, path, values):
                _narrow_places(places, tensor, values, source)


def _telling_values(fields: list[dict[FieldPath, Any]], source: FieldPath) -> list[Tensor]:
    """Every sample's array in this field, or nothing if they could not tell the samples apart."""
    values = [value for found in fields if (value := as_array(found.get(source))) is not None]
    # Equal numbers could match some output, such as a row number, by chance.
    are_equal_numbers = len({value.item() for value in values if not value.ndim}) == 1
    return [] if len(values) < len(fields) or are_equal_numbers else values


def _keeps_each_alone(
    alone: list[dict[FieldPath, Any]], path: FieldPath, values: list[Tensor]
) -> bool:
    return all(_is_alone(own.get(path), value) for own, value in zip(alone, values))


def _narrow_places(
    places: list[set[int]], tensor: Tensor, values: list[Tensor], source: FieldPath
) -> None:
    if len(tensor) < len(values):
        raise Broken(f"{len(values)} samples went in, and {len(tensor)} came out")
    for position, value in enumerate(values):
        rows = {row for row in range(len(tensor)) if holds_padded(tensor[row], value)}
        places[position] &= rows
        if not places[position]:
            fault = "is not in its sample's row" if rows else "was cast, broadcast or cut"
            where = f"{path_label(source)} of batch position {position}"
            raise Broken(f"{where}, {_brief(value)}, {fault}")


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and not value.is_nested


def _is_alone(output: Any, value: Tensor) -> bool:
    tensor = as_array(output) if isinstance(output, Tensor) else None
    return tensor is not None and tensor.shape[:1] == (1,) and holds_padded(tensor[0], value)


def _altered(collate: Any, samples: list[Sample]) -> set[FieldPath]:
    """The fields whose rule was asked to change the values."""
    tree = walk_samples(collate, samples) if isinstance(collate, Collate) else None
    found = leaves_of(tree) if tree else ()
    return {leaf.column.path for leaf in found if leaf.rule._alters()}


def _brief(tensor: Tensor) -> str:
    first = ", ".join(f"{value:.6g}" for value in tensor.flatten()[:4].tolist())
    return f"{list(tensor.shape)} starting [{first}]"
