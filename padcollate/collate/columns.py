"""Split the samples' containers into columns, and rebuild the batch in the same container type."""

import pickle
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from padcollate._util.formatting import listed
from padcollate.errors import CollateError, StructureMismatchError
from padcollate.fields.column import Column
from padcollate.fields.context import Remedy
from padcollate.memory.allocate import in_worker
from padcollate.memory.transport import check_picklable
from padcollate.structure.containers import Container, Keys, container_of
from padcollate.structure.gathered import GatheredFields
from padcollate.structure.kinds import Batch, Kind
from padcollate.structure.walk import equal, loose_columns

# Puts a list with an entry for each container into the order and length of the batch.
Arrange = Callable[[list[Any]], list[Any]]

_PLAIN = (dict, tuple, list)


def split(column: Column, container: Container) -> tuple[Keys, list[Sequence[Any]]]:
    """The containers' keys, and under each key the values of all samples."""
    keys = container.keys(column.examples[0])
    if type(column.values) is GatheredFields:
        return keys, list(column.values.columns().values())
    columns = container.columns(column.values, keys)
    if columns is not None:
        return keys, columns
    if container.kind is not Kind.SEQUENCE:
        raise different_keys(column, ())
    raise column.mismatch(
        StructureMismatchError,
        f"each item of a {type(column.values[0]).__name__} is a field, and their number differs",
        "length",
        [len(value) for value in column.values],
        None,
        Remedy.PAD,
        Remedy.EACH,
        Remedy.KEEP,
    )


def split_optional(
    column: Column, container: Container, optional: Sequence[Hashable]
) -> tuple[Keys, list[Sequence[Any]]]:
    """As `split`, with None where a sample lacks an optional key.

    Those keys come last, so that the batch's order of keys does not depend on its first sample.
    """
    values = column.values
    required = [key for key in container.keys(column.examples[0]) if key not in optional]
    expected = {*required, *optional}
    if any({*container.keys(value), *optional} != expected for value in column.examples):
        raise different_keys(column, optional)
    columns = values.columns() if type(values) is GatheredFields else loose_columns(values)
    keys = [*required, *optional]
    return keys, [columns.get(key, [None] * len(values)) for key in keys]


def different_keys(column: Column, optional: Collection[Hashable]) -> CollateError:
    ordered = [[k for k in container_of(v).keys(v) if k not in optional] for v in column.values]
    sets = list(map(frozenset, ordered))
    usual, count = Counter(sets).most_common(1)[0]
    usual_keys = ordered[sets.index(usual)]

    def difference(position: int) -> str:
        extra = listed(key for key in ordered[position] if key not in usual)
        missing = listed(key for key in usual_keys if key not in sets[position])
        parts = {"also has": extra, "lacks": missing}
        return " and ".join(f"{verb} {keys}" for verb, keys in parts.items() if keys)

    odd = [position for position, keys in enumerate(sets) if keys != usual]
    return column.make_error(
        StructureMismatchError,
        f"the keys differ between {column.context.noun}s",
        [
            f"{column.share(count)} keys {listed(usual_keys) or '(none)'}",
            *column.describe_samples(odd, difference),
        ],
        Remedy.MAYBE,
        Remedy.KEEP,
        Remedy.SCAN,
    )


def rebuild(
    column: Column, container: Container, keys: Keys, parts: list[Any], arrange: Arrange = list
) -> Any:
    model = column.examples[0]
    try:
        batch = container.rebuild(model, keys, parts)
    except Exception as error:
        raise column.make_error(
            CollateError,
            f"a {type(model).__name__} could not be made to hold the batch ({error!r})",
            (),
            Remedy.KEEP,
            advice="Return a plain dict or tuple from the dataset.",
        ) from error
    if type(model) not in _PLAIN:
        carry_attributes(column, container, batch, arrange)
    return batch


def carry_attributes(
    column: Column, container: Container, batch: Batch, arrange: Arrange = list
) -> None:
    """Give the batch the attributes of all samples, since `rebuild` copies only the first's."""
    found = [container.attributes(v) if type(v) is type(batch) else {} for v in column.values]
    for name in dict.fromkeys(name for attributes in found for name in attributes):
        values: list[Any] = [attributes.get(name) for attributes in found]
        always = container.is_always_per_sample(name)
        if _is_derived(container, batch, name, values[0]):
            continue
        if not always and all(equal(values[0], value) for value in values):
            container.set_attribute(batch, name, values[0])
        elif _is_sendable(values):
            container.set_per_sample(batch, name, arrange(values))
            if not always:
                column.warn(
                    f"the attribute {name!r:.60} differs between samples, so this batch has a "
                    "list of them in its place. Make it a key, to get a list in every batch"
                )
        else:
            container.set_attribute(batch, name, None)
            column.warn(
                f"the attribute {name!r:.60} does not pickle, so a worker sends None for it"
            )


def _is_derived(container: Container, batch: Batch, name: str, first: Any) -> bool:
    """Whether the container derived this attribute from its items, such as its inner storage."""
    own = container.attributes(batch).get(name, first)
    # A plain value that differs from the sample's is only the constructor's default.
    return own is not first and not isinstance(own, str | int | float | None)


def _is_sendable(values: list[Any]) -> bool:
    try:
        if in_worker():
            pickle.loads(pickle.dumps(values))
            check_picklable(values)
    except Exception:  # users' types fail to pickle in any way
        return False
    return True
