"""Take containers apart across samples, and put a batch together in the same type."""

import copy
from collections import Counter, UserDict
from collections.abc import Hashable, Sequence
from typing import Any

from padcollate.errors import CollateError, StructureMismatchError
from padcollate.fields.field import KEEP, Field
from padcollate.structure.kinds import Kind, keys_of


def columns(field: Field, kind: Kind) -> tuple[Sequence[Hashable], list[Sequence[Any]]]:
    """The containers' keys, and under each key the values of all samples."""
    values = field._values
    keys = keys_of(values[0], kind)
    if kind is Kind.SEQUENCE:
        if len(set(map(len, values))) > 1:
            numbers = all(isinstance(item, int | float) for value in values for item in value)
            raise field._mismatch(
                StructureMismatchError,
                f"each item of a {type(values[0]).__name__} is a field, and their number differs",
                "length",
                [len(value) for value in values],
                fixes={"To pad them as arrays:": "Pad()", **KEEP} if numbers else KEEP,
            )
        return keys, list(zip(*values))
    if kind is Kind.MAPPING:
        # Compared first, because looking up a missing key would add it to a defaultdict.
        expected = values[0].keys()
        if any(value.keys() != expected for value in values):
            raise _different_keys(field, kind)
        return keys, [[value[key] for value in values] for key in keys]
    if any(keys_of(value, kind) != keys for value in values):
        raise _different_keys(field, kind)
    return keys, [[getattr(value, str(key)) for value in values] for key in keys]


def _different_keys(field: Field, kind: Kind) -> CollateError:
    sets = [frozenset(keys_of(value, kind)) for value in field._values]
    usual, count = Counter(sets).most_common(1)[0]

    verb = "has" if count == 1 else "have"

    def listed(keys: frozenset[Hashable]) -> str:
        return ", ".join(sorted(map(repr, keys))) or "(none)"

    def difference(position: int) -> str:
        parts = {"also has": sets[position] - usual, "lacks": usual - sets[position]}
        return " and ".join(f"{verb} {listed(keys)}" for verb, keys in parts.items() if keys)

    return field._fault(
        StructureMismatchError,
        "the keys differ between samples",
        [
            f"{count} of {len(sets)} samples {verb} keys {listed(usual)}",
            *field._naming([i for i, keys in enumerate(sets) if keys != usual], difference),
        ],
        KEEP,
        "Give every sample every key. An empty array can stand for nothing.",
        scan=True,
    )


def rebuild(field: Field, kind: Kind, keys: Sequence[Hashable], parts: list[Any]) -> Any:
    model = field._values[0]
    cls = type(model)
    if cls is dict:
        return dict(zip(keys, parts))
    if kind is Kind.DATACLASS:
        # The constructor may validate or convert, and was written for one sample.
        batch = object.__new__(cls)
        for key, part in zip(keys, parts):
            object.__setattr__(batch, str(key), part)
        return batch
    try:
        if kind is Kind.MAPPING:
            return _mapping_like(model, dict(zip(keys, parts)))
        return tuple.__new__(cls, parts) if hasattr(cls, "_fields") else cls(parts)
    except Exception as error:
        raise field._fault(
            CollateError,
            f"a {cls.__name__} could not be made to hold the batch ({error!r})",
            fixes=KEEP,
            advice="Return a plain dict or tuple from the dataset.",
        ) from error


def _mapping_like(model: Any, items: dict[Any, Any]) -> Any:
    batch: Any
    # A shallow copy of any other mapping would share its inner store with the user's sample.
    if isinstance(model, dict | UserDict) and (batch := copy.copy(model)) is not model:
        try:
            for key, item in items.items():
                batch[key] = item
        except (TypeError, NotImplementedError):
            pass  # an immutable subclass
        else:
            if getattr(model, "__dict__", None) is model:
                batch.__dict__ = batch
            return batch
    try:
        batch = type(model)(items)
    except TypeError:
        batch = type(model)(**items)
    if batch.keys() != items.keys():
        raise TypeError("its constructor does not take a dict of the items")
    return batch
