"""The one walk over nested containers, for samples and for batches, and the names of its paths."""

import contextlib
import operator
import pickle
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from padcollate._util.formatting import shortened
from padcollate.structure.containers import container_of
from padcollate.structure.kinds import CONTAINERS, MAX_DEPTH, kind_of

# The keys that lead from a sample to one of its fields.
FieldPath = tuple[Hashable, ...]

# Says whether to go into the value at a path.
Enter = Callable[[FieldPath, Any], bool]


def path_name(path: FieldPath) -> Hashable:
    """The shortest way to name this field in a dict of rules."""
    if len(path) == 1 and not isinstance(path[0], tuple):
        return path[0]
    if path and all(type(key) is str and key and "." not in key for key in path):
        return ".".join(map(str, path))
    return path


def path_label(path: FieldPath) -> str:
    if path:
        return f"field {shortened(repr(path_name(path)), 120)}"
    return "the samples"


def exact_names(paths: Collection[FieldPath]) -> list[Hashable]:
    """Names that mean the same fields when there is no sample to match them with."""
    plain = [tuple(plain_key(key) if plain_key(key) == key else key for key in p) for p in paths]
    has_dots = any(isinstance(key, str) and "." in key for keys in plain for key in keys)
    return [keys if has_dots else path_name(keys) for keys in plain]


def plain_key(key: Hashable) -> Hashable:
    """A name for `key` that is a Python literal. Rules find an Enum or a path by its `str`."""
    if key is None or type(key) in (str, int, bool, float, bytes):
        return key
    if isinstance(key, str):
        return "".join(key)
    if isinstance(key, int | np.integer):
        return int(operator.index(key))
    if isinstance(key, tuple) and all(plain_key(part) == part for part in key):
        return tuple(map(plain_key, key))
    return str(key)


def in_sample(path: FieldPath, value: Any) -> bool:
    """Whether `Collate` would treat this value as a container of fields."""
    return kind_of(value, root=not path) in CONTAINERS


def leaves(
    value: Any, enter: Enter = in_sample, path: FieldPath = ()
) -> Iterator[tuple[FieldPath, Any]]:
    """Yield each leaf with its path. A container that contains itself is not entered again."""
    if not enter(path, value):
        yield path, value
        return
    # A stack and not recursion, since nested generators cost a call for each level of each leaf.
    stack = [(path, iter(container_of(value).items(value)))]
    above = [id(value)]
    while stack:
        path, items = stack[-1]
        for key, child in items:
            at = (*path, key)
            if len(stack) < MAX_DEPTH and id(child) not in above and enter(at, child):
                stack.append((at, iter(container_of(child).items(child))))
                above.append(id(child))
                break
            yield at, child
        else:
            del stack[-1], above[-1]


def map_leaves(
    function: Callable[[Any], Any], value: Any, enter: Enter, path: FieldPath = ()
) -> Any:
    """The same containers, with `function` applied to each value that is not entered."""
    if len(path) >= MAX_DEPTH or not enter(path, value):
        return function(value)
    container = container_of(value)
    parts = [map_leaves(function, v, enter, (*path, key)) for key, v in container.items(value)]
    return container.rebuild(value, container.keys(value), parts)


def children(value: Any) -> list[tuple[Hashable, Any]]:
    return list(container_of(value).items(value))


def loose_columns(values: Sequence[Any]) -> dict[Hashable, list[Any]]:
    """Under each key that any container has, the child of each: None where it has none."""
    columns: dict[Hashable, list[Any]] = {}
    for position, value in enumerate(values):
        for key, child in children(value):
            if key not in columns:
                columns[key] = [None] * len(values)
            columns[key][position] = child
    return columns


def equal(first: Any, second: Any) -> bool:
    """Whether two values are certainly the same data."""
    if first is second:
        return True

    def enter(path: FieldPath, value: Any) -> bool:
        return isinstance(value, list) or in_sample(path, value)

    ours, theirs = dict(leaves(first, enter)), dict(leaves(second, enter))
    return ours.keys() == theirs.keys() and all(_equal_leaves(ours[k], theirs[k]) for k in ours)


def _equal_leaves(first: Any, second: Any) -> bool:
    # A user's type may compare in any way or raise, and NaN is not equal to itself.
    with contextlib.suppress(Exception):
        if isinstance(first, torch.Tensor):
            first, second = (first.dtype, first.tolist()), (second.dtype, second.tolist())
        if first is second or (first == second) is True:
            return True
    with contextlib.suppress(Exception):
        return pickle.dumps(first) == pickle.dumps(second)
    return False
