"""Read the fields of samples for transformers, and give them the dtypes that models expect."""

import functools
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from padcollate.collate import columns
from padcollate.errors import CollateError, ShapeMismatchError, StructureMismatchError
from padcollate.fields.column import Column
from padcollate.fields.context import Context
from padcollate.fields.convert import has_none
from padcollate.fields.field import field_of
from padcollate.results import PaddedBatch
from padcollate.rules import Pad
from padcollate.structure.containers import container_of
from padcollate.structure.kinds import (
    Kind,
    is_number_tuple,
    kind_of,
    kind_of_type,
    type_name,
)

Side = Literal["right", "left"]

LABEL_NAMES = ("labels", "label", "label_ids")
# These have None for special tokens, and so may look like numbers in one batch and not the next.
_LISTS = ("word_ids", "sequence_ids")


def split_fields(context: Context) -> dict[Any, Column]:
    """Return the fields by name. The labels are under "labels", but their path keeps their name."""
    samples = context.samples
    whole = Column((), samples, context)
    named = (Kind.MAPPING, Kind.DATACLASS)
    if any(kind_of_type(cls) not in named for cls in whole.types):
        odd = [i for i, sample in enumerate(samples) if kind_of_type(type(sample)) not in named]
        raise whole.make_error(
            StructureMismatchError,
            "a model takes its inputs by name, so a sample must be a dict",
            whole.describe_samples(odd, lambda i: f"has type {type_name(samples[i])}"),
            advice="Return what the tokenizer gives, or {'input_ids': ids}.",
        )
    keys, values = columns.split(whole, container_of(whole.examples[0]))
    fields = {key: Column((key,), column, context) for key, column in zip(keys, values)}
    labels = [fields.pop(name) for name in LABEL_NAMES if name in fields]
    labels = [column for column in labels if column.types != {type(None)}]
    if len(labels) > 1:
        raise CollateError(
            f"The samples have both {labels[0].path[0]!r} and {labels[1].path[0]!r}, and each "
            "would be the model's labels. Remove or rename one."
        )
    return fields | ({"labels": labels[0]} if labels else {})


def is_numeric(column: Column) -> bool:
    """Whether a field that is not a known model input becomes a tensor. Any other stays a list."""
    kinds = {Kind.NUMERIC if is_number_tuple(v) else kind_of(v) for v in column.examples}
    if column.path[0] in _LISTS or Kind.NUMERIC not in kinds:
        return False
    if Kind.NONE in kinds:
        raise has_none(column)
    return kinds <= {Kind.NUMERIC, Kind.EMPTY_LIST}


def have_one_shape(column: Column) -> bool:
    return len(set(map(tuple, column.shapes()))) == 1


def stacked(column: Column, advice: str) -> Tensor:
    if type(None) not in column.types and not have_one_shape(column):
        shapes = list(map(str, column.shapes()))
        reason = "the shape differs"
        raise column.mismatch(ShapeMismatchError, reason, "shape", shapes, advice=advice)
    found = field_of(column).stack()
    # Python floats become float32, as in `torch.tensor`.
    return found.float() if found.dtype is torch.float64 and float in column.types else found


def padded(
    column: Column, value: float, side: Side, multiple_of: int | None, dtype: torch.dtype | None
) -> PaddedBatch:
    batch: PaddedBatch = _pad(value, side, multiple_of, dtype)._run(column)
    return batch


@functools.lru_cache(maxsize=64)
def _pad(value: float, side: Side, multiple_of: int | None, dtype: torch.dtype | None) -> Pad:
    return Pad(dim=0, value=value, side=side, multiple_of=multiple_of, dtype=dtype)


def label_dtype(column: Column) -> torch.dtype:
    """Losses take int64 or float32. One float, such as 1.0 among ints, makes them all floats."""
    return torch.float32 if any(map(_starts_with_float, column.examples)) else torch.int64


def _starts_with_float(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, Tensor):
        return value.is_floating_point() and value.numel() > 0
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind == "f" and value.size > 0
    return isinstance(value, float)
