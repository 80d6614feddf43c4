"""`Each`: the rule for a list of items in each sample."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch

from padcollate.collate.field_tree import build
from padcollate.collate.registry import register
from padcollate.collate.rules.inner_functions import apply_inner
from padcollate.collate.rules.nesting import (
    NestingRule,
    collate_nothing,
    knows_structure,
    walk_contents,
    warn_unless_shapes_are_known,
)
from padcollate.collate.rules.spreading import Spreader
from padcollate.errors import StructureMismatchError
from padcollate.fields import convert, dtypes
from padcollate.fields.column import Column, OuterField
from padcollate.fields.field import Field, column_of
from padcollate.results import ListBatch
from padcollate.structure.kinds import Kind, is_array_like, is_image, kind_of_type, type_name

_LISTS = {list, tuple}


@register("each")
@dataclass(frozen=True, repr=False, eq=False)
class Each(NestingRule):
    """Collate a field that holds a list of items in each sample. Returns a `ListBatch`.

    >>> from padcollate import Pad
    >>> values, lengths = Each(Pad())([[[1, 2], [3]], [[4]]])
    >>> values.data.tolist(), lengths.tolist()
    ([[1, 2], [3, 0], [4, 0]], [2, 1])

    The items of all samples are collated as one batch, and each sample's items are counted. The
    field may be a list, a tuple, or an array whose first axis counts the items.

    `Keep`, a function, `Each` and `Maybe` receive the items whole. So does any other single rule if
    the items are arrays, numbers, tuples of numbers, or lists of those. If they have fields, as
    dicts do, it is the default rule for their array fields. Items that are lists or tuples of
    fields give a tuple of batches, and TensorDict items give a dict.

    A function may return a list with one entry per item, or with one batch per field. If its result
    could be read either way, it is called again with one more item to find out which.

    For a batch with no items, a function is called with an empty list, and a dict of rules gives a
    dict, or a tuple if its names are 0, 1, 2 and so on. An early warning says so if the function
    cannot handle that, or if your items have another type. Because such a batch needs a `dtype`,
    `dtype=torch.float32` warns here if it rounds a Python number by more than 0.5.

    Args:
        rule: The rule for the items, or a dict of rules for their fields, as in `Collate`. Give it
            a `shape` and a `dtype` if a whole batch may have no items.
        default: The rule for the items' array fields that the dict does not name, as in `Collate`.
    """

    def apply(self, field: Field) -> ListBatch:
        """Return the field as a `ListBatch`. An error names both the sample and the item."""
        column = column_of(field)
        lists = column.values if column.types <= _LISTS else _checked_lists(column)
        counts, items = list(map(len, lists)), list(chain.from_iterable(lists))
        outer = OuterField(column, self, counts, has_items=True)
        if items:
            tree = walk_contents(outer, items)
            values = build(tree, apply_inner)
            if not all(counts) and not _have_one_array_type(lists):
                warn_unless_shapes_are_known(outer, tree, "a sample has no items")
        elif not knows_structure(self) and _have_one_array_type(lists):
            # Collate a placeholder item like the empty array's, and remove it from the result.
            item = dtypes.as_tensor(lists[0]).new_zeros(lists[0].shape[1:])
            tree = walk_contents(outer._replace(counts=[1]), [item])
            values = Spreader([], 0).spread(apply_inner(tree), tree)
        else:
            values = collate_nothing(outer, Spreader([], 0), "no sample has an item")
        return ListBatch(values, torch.from_numpy(np.array(counts, np.int64)).clone())

    def _claims(self, values: Sequence[Any], root: bool) -> bool:
        return any(isinstance(value, list) or _is_array(value) for value in values)

    def _contents(self, values: Sequence[Any]) -> list[Any]:
        lists = [value for value in values if isinstance(value, list | tuple) or _is_array(value)]
        return list(chain.from_iterable(lists))

    def _empty_value(self, example: Any) -> Any:
        return []


def _is_array(value: Any) -> bool:
    return kind_of_type(type(value)) is Kind.NUMERIC and getattr(value, "ndim", 0) > 0


def _checked_lists(column: Column) -> list[Any]:
    if type(None) in column.types:
        raise convert.has_none(column)
    convert.require_one_format(column)
    lists = list(column.values)
    for position, value in enumerate(lists):
        if is_array_like(value) and kind_of_type(type(value)) is Kind.OTHER and not is_image(value):
            lists[position] = convert.from_protocol(column, position, None)
    odd = [i for i, v in enumerate(lists) if not (isinstance(v, list | tuple) or _is_array(v))]
    if odd:
        raise column.make_error(
            StructureMismatchError,
            "Each takes a list or tuple of items, or an array whose first axis counts them",
            column.describe_samples(odd, lambda i: f"has type {type_name(lists[i])}"),
            infer=True,
            advice="If a sample has a single item, return it in a list too.",
        )
    # Each item takes at least a byte, and an expanded array can have any number of them.
    column.check_size([sum(map(len, lists))], torch.uint8)
    return lists


def _have_one_array_type(lists: Sequence[Any]) -> bool:
    """Whether all are arrays of one rank and dtype, so that even empty ones show the structure."""
    types = {(v.ndim, dtypes.of(v)) if _is_array(v) else (0, None) for v in lists}
    return len(types) == 1 and types.pop()[1] is not None
