"""Read the fields of samples for transformers, and give them the dtypes that models expect."""

import contextlib
import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padcollate.collate import Bucket, Pad, field_tree
from padcollate.collate.rules.base import run_rule
from padcollate.errors import CollateError, ShapeMismatchError, StructureMismatchError
from padcollate.fields.column import Column, Context
from padcollate.fields.convert import has_none
from padcollate.fields.field import field_of
from padcollate.results import ListBatch, MaybeBatch, PackedRows, PaddedBatch, RaggedBatch
from padcollate.structure.containers import Keys, container_of
from padcollate.structure.kinds import Kind, is_number_tuple, kind_of, kind_of_type

# The samples' fields that no step has yet taken, by name.
Fields = dict[Any, Column]

IDS = "input_ids"
LABEL_NAMES = ("labels", "label", "label_ids")
# These have None for special tokens, and so may look like numbers in one batch and not the next.
_LISTS = ("word_ids", "sequence_ids")


def split_fields(
    context: Context, optional: Sequence[str], only: Collection[str] | None = None
) -> Fields:
    """Return the fields by name. The labels are under "labels", but their path keeps their name.

    A sample that lacks an `optional` field, which another has, gets None for it. With `only`, any
    other fields are left out.
    """
    whole = Column((), context.samples, context)
    for cls in whole.types:
        if kind_of_type(cls) not in (Kind.MAPPING, Kind.DATACLASS):
            reason = f"a model takes named inputs, so a sample must be a dict, not a {cls.__name__}"
            advice = "Return what the tokenizer gives, or {'input_ids': ids}."
            raise whole.make_error(StructureMismatchError, reason, advice=advice)
    fields = {
        key: Column((key,), column, context)
        for key, column in zip(*_split(whole, optional, only))
        if only is None or key in only
    }
    labels = [fields.pop(name) for name in LABEL_NAMES if name in fields]
    labels = [column for column in labels if column.types != {type(None)}]
    if len(labels) > 1:
        raise CollateError(
            f"The samples have both {labels[0].path[0]!r} and {labels[1].path[0]!r}, and each "
            "would be the model's labels. Remove or rename one."
        )
    return fields | ({"labels": labels[0]} if labels else {})


def _split(
    whole: Column, optional: Sequence[str], only: Collection[str] | None
) -> tuple[Keys, list[Sequence[Any]]]:
    container = container_of(whole.examples[0])
    with contextlib.suppress(StructureMismatchError):
        return field_tree.split(whole, container)
    present = dict.fromkeys(key for row in whole.values for key in container_of(row).keys(row))
    may_lack = [key for key in present if key in optional or (only and key not in only)]
    return field_tree.split_optional(whole, container, may_lack)


def owner_of_labels(fields: Fields) -> str:
    """The labels belong to the decoder's tokens if there are any."""
    if "decoder_input_ids" in fields:
        return "decoder_input_ids"
    return IDS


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
    if found.dtype is torch.float64 and float in column.types:
        return found.float()
    return found


def padded(column: Column, boundaries: tuple[int, ...] | None, **options: Any) -> PaddedBatch:
    """`options` are those of `Pad`."""
    batch: PaddedBatch = run_rule(_pad(boundaries, **options), column)
    return batch


@functools.lru_cache(maxsize=64)
def _pad(boundaries: tuple[int, ...] | None, **options: Any) -> Pad:
    if boundaries is None:
        return Pad(dim=0, **options)
    return Bucket(boundaries, dim=0, **options)


def without_batch_axis(column: Column, rank: int) -> Column:
    """A processor gives a single sample, which has `rank` axes, as a batch of one."""
    wrapped = [len(shape) == rank + 1 and shape[0] == 1 for shape in column.shapes()]
    return without_first_axis(column, wrapped)


def without_first_axis(column: Column, wrapped: list[bool]) -> Column:
    """The column with the only row of each value that is `wrapped` in place of that value."""
    if not any(wrapped):
        return column
    values = [v[0] if is_wrapped else v for v, is_wrapped in zip(column.values, wrapped)]
    return Column(column.path, values, column.context)


def without_tensor_lists(column: Column) -> Column:
    """A processor gives a list of tensors unless it is asked for one. Stack those that can be."""

    def can_stack(value: Any) -> bool:
        is_tensors = isinstance(value, list) and all(isinstance(item, Tensor) for item in value)
        return is_tensors and len({(item.shape, item.dtype) for item in value}) == 1

    if list not in column.types:
        return column
    values = [torch.stack(value) if can_stack(value) else value for value in column.values]
    return Column(column.path, values, column.context)


def plain(result: Any) -> Any:
    """A rule's result without its lengths. Lists of items are joined, as images are."""
    if isinstance(result, PaddedBatch | PackedRows | MaybeBatch):
        return plain(result.data)
    if isinstance(result, RaggedBatch | ListBatch):
        return plain(result.values)
    return result


def not_flattened(column: Column) -> CollateError:
    return column.make_error(
        CollateError,
        "padding_free=True joins all samples in one row, and this field does not have one entry "
        "for each token of 'input_ids'",
        advice=f"Use padding_free=False. For a field of your own, {rule_advice(column.path[0])}",
    )


def rule_advice(name: Any) -> str:
    return f"give it a rule, as in fields={{{name!r}: Pad(dim=0)}}, or Ragged() to join it."


def label_dtype(column: Column) -> torch.dtype:
    """Losses take int64 or float32. One float, such as 1.0 among ints, makes them all floats."""
    if any(map(_starts_with_float, column.examples)):
        return torch.float32
    return torch.int64


def _starts_with_float(value: Any) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    if isinstance(value, Tensor):
        return value.is_floating_point() and value.numel() > 0
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind == "f" and value.size > 0
    return isinstance(value, float)
