"""Name the field that a tuple of keys leads to."""

import operator
from collections.abc import Collection, Hashable

import numpy as np

from padcollate._util.formatting import shortened

# The keys that lead from a sample to one of its fields.
FieldPath = tuple[Hashable, ...]


def path_name(path: FieldPath) -> Hashable:
    """The shortest way to name this field in a dict of rules."""
    if len(path) == 1 and not isinstance(path[0], tuple):
        return path[0]
    if path and all(type(key) is str and key and "." not in key for key in path):
        return ".".join(map(str, path))
    return path


def path_label(path: FieldPath) -> str:
    return f"field {shortened(repr(path_name(path)), 120)}" if path else "the samples"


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
