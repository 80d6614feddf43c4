"""Describe every field of one sample, and the items of its lists."""

import functools
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from padcollate._util.explanation import Advice
from padcollate.check.ranges import Extent
from padcollate.check.signature import (
    OF_OBJECTS,
    TEXT,
    TEXT_LIST,
    UNEVEN,
    ValueSignature,
    describe,
    describe_int,
    describe_tensor,
)
from padcollate.fields.sample_origin import file_of
from padcollate.structure.containers import container_of
from padcollate.structure.kinds import (
    CONTAINERS,
    MAX_DEPTH,
    RATE_KEYS,
    Kind,
    Sample,
    kind_of,
    kind_of_type,
)
from padcollate.structure.paths import FieldPath
from padcollate.structure.walk import leaves

# In a path, this stands for every item of a list.
ITEM = ...


# A field's path, signature, shape, marks and extent.
FieldObservation = tuple[FieldPath, ValueSignature, tuple[int, ...], int, Extent | None]

# Lists nested deeper than this are not read.
_MOST_LISTS = 3
_NEVER_CONTAINERS = frozenset([str, int, float, torch.Tensor])


class Refusal(NamedTuple):
    """The error that a collate function raised for a sample."""

    path: FieldPath
    cause: str
    # The fixes that it offered. Only the first refusal for a cause has them.
    fixes: tuple[Advice, ...] = ()


class Observation(NamedTuple):
    fields: list[FieldObservation]
    # The number of items in each list that is not an array.
    counts: list[tuple[FieldPath, int]]
    file: str | None = None
    # The exception's type and text, if the sample could not be read.
    error: tuple[str, str] | None = None
    refusal: Refusal | None = None


def observe(sample: Sample) -> Observation:
    observation = Observation([], [], file_of(sample))
    _visit(sample, (), observation)
    return observation


def failure(error: Exception, file: str | None = None) -> Observation:
    return Observation([], [], file, (type(error).__name__, str(error)[:500]))


def _visit(sample: Sample, start: FieldPath, observation: Observation) -> None:
    found, depth = observation.fields, len(start)

    def enter(path: FieldPath, value: Any) -> bool:
        if type(value) in _NEVER_CONTAINERS:
            return False
        signature = _container_signature(value, len(path) == depth)
        if signature is not None:
            found.append((path, signature, (), 0, None))
        return signature is not None

    for path, value in leaves(sample, enter, start):
        cls = type(value)
        if cls is str:
            found.append((path, TEXT, (), 0, None))
        elif cls is torch.Tensor:
            found.append((path, *describe_tensor(value)))
        elif cls is int:
            found.append((path, *describe_int(value, bool(path) and path[-1] in RATE_KEYS)))
        else:
            is_rate = bool(path) and path[-1] in RATE_KEYS
            found.append((path, *describe(value, _leaf_kind(value, path, depth), is_rate)))
            if isinstance(value, list):
                _visit_items(value, path, observation)
            elif found[-1][1] is TEXT_LIST and value.ndim:
                observation.counts.append((path, len(value)))


def _leaf_kind(value: Any, path: FieldPath, depth: int) -> Kind:
    kind = kind_of(value, root=len(path) == depth)
    if kind not in CONTAINERS:
        return kind
    if _is_token_tuple(value):
        return Kind.NUMERIC if value else Kind.EMPTY_LIST
    if _container_signature(value, len(path) == depth) is not None and not depth:
        raise RecursionError(f"the sample contains itself, or is nested over {MAX_DEPTH} deep")
    return Kind.OTHER


def _visit_items(items: list[Any], path: FieldPath, observation: Observation) -> None:
    signature = observation.fields[-1][1]
    if signature in (TEXT_LIST, UNEVEN, OF_OBJECTS) or not items:
        observation.counts.append((path, len(items)))
    if signature in (UNEVEN, OF_OBJECTS) and path.count(ITEM) < _MOST_LISTS:
        for item in items:
            _visit(item, (*path, ITEM), observation)


def _is_token_tuple(value: Any) -> bool:
    """Whether it is a tuple of numbers. Read as separate fields, token ids would differ in keys."""
    return type(value) is tuple and set(map(type, value)) <= {int, float}


def _container_signature(value: Any, root: bool) -> ValueSignature | None:
    cls: Any = type(value)
    if cls is dict:
        return _signature_of(cls, Kind.MAPPING, frozenset(value), False)
    kind = kind_of_type(cls) or kind_of(value, root=root)
    if kind not in CONTAINERS or (not root and _is_token_tuple(value)):
        return None
    container = container_of(value)
    keys = container.keys(value)
    if cls not in _REBUILDS:
        try:
            container.rebuild(value, keys, [part for _, part in container.items(value)])
            _REBUILDS[cls] = True
        except Exception:  # a user's constructor can fail in any way
            _REBUILDS[cls] = False
    kept_whole = container.kept_whole and kind is Kind.DATACLASS
    return _signature_of(cls, kind, frozenset(keys), kept_whole) if _REBUILDS[cls] else None


# Whether a type of container can hold a batch.
_REBUILDS: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()


@functools.lru_cache(maxsize=256)
def _signature_of(
    cls: type, kind: Kind, keys: frozenset[Hashable], kept_whole: bool
) -> ValueSignature:
    module = f"{cls.__module__}.{cls.__qualname__}{getattr(cls, '_fields', '')}"
    return ValueSignature(kind, cls.__name__, keys=keys, module=module, kept_whole=kept_whole)
