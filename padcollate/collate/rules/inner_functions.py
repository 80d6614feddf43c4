"""Run a user's function inside `Each` or `Maybe`, which must be able to take its result apart."""

from collections.abc import Sized
from typing import Any

from torch import Tensor

from padcollate.collate.field_tree import apply_rule, call_with_context
from padcollate.collate.rules.function import FunctionRule
from padcollate.fields.column import Column
from padcollate.fields.field import Field
from padcollate.results.nested import RESULTS, as_fields, has_fields
from padcollate.structure.containers import container_of, is_tensordict
from padcollate.structure.kinds import Batch
from padcollate.structure.walk import FieldPath, children, leaves


def apply_inner(column: Column) -> Any:
    """Apply an inner rule. In its result a list has an entry for each value, a tuple fields."""
    result = apply_rule(column)
    if isinstance(column.rule, FunctionRule):
        return _disambiguated(result, column, ())
    if type(result) is tuple:
        return as_fields(*result)
    return result


def _disambiguated(batch: Batch, column: Column, path: FieldPath) -> Any:
    """Convert a function's result so that a list holds entries and a tuple holds fields.

    torch's `default_collate`, for one, returns lists of fields and tuples of strings.
    """
    count = len(column.values)
    is_tuple = type(batch) is tuple
    if is_tuple and len(batch) == count and all(isinstance(item, str | bytes) for item in batch):
        return list(batch)
    is_sequence = is_tuple or (type(batch) is list and _holds_fields(batch, column, path))
    if not is_sequence and (not has_fields(path, batch) or is_tensordict(batch)):
        return batch
    parts = {key: _disambiguated(part, column, (*path, key)) for key, part in children(batch)}
    if is_sequence:
        return as_fields(*parts.values())
    return container_of(batch).rebuild(batch, list(parts), list(parts.values()))


def _holds_fields(parts: list[Any], column: Column, path: FieldPath) -> bool:
    values = list(column.values)
    if not parts or not all(_may_be_batch(part, len(values)) for part in parts):
        return False
    if len(parts) != len(values):
        return True
    # It could hold fields or entries. Call the function with one more value: only a list of entries
    # gets longer.
    field = Field(column.path, [*values, values[0]])
    longer = call_with_context(column, "the function", column.rule.apply, field)
    for key in path:
        longer = dict(children(longer))[key]
    return len(longer) == len(parts)


def _may_be_batch(part: Any, count: int) -> bool:
    if isinstance(part, Tensor):
        return part.shape[:1] == (count,)
    if isinstance(part, RESULTS):
        return True
    if type(part) in (list, tuple) and len(part) == count:
        return True
    is_container = isinstance(part, Sized) and (type(part) is list or has_fields((), part))
    return is_container and all(_may_be_batch(inner, count) for _, inner in children(part))


def keeps_structure_with_nothing(column: Column) -> bool:
    """Whether a function gives the same types, ranks and dtypes for no values as for one."""

    def structure(values: list[Any]) -> list[Any]:
        batch = column.rule.apply(Field(column.path, values))
        found = leaves(
            batch, lambda path, part: isinstance(part, RESULTS) or has_fields(path, part)
        )
        return [(p, type(v), getattr(v, "ndim", 0), getattr(v, "dtype", 0)) for p, v in found]

    try:
        return structure([]) == structure(list(column.values[:1]))
    except Exception:  # a function can refuse an empty list in any way
        return False
