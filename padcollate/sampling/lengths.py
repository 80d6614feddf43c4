"""Check the lengths and keys that users pass, and do exact arithmetic on lengths."""

import contextlib
import functools
import hashlib
import math
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping, Set
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from padcollate._util.formatting import shortened

Lengths = NDArray[Any]  # int64, or float64 if any has a fraction
Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
# An array for each axis of each field. The name is None where the lengths have no fields.
Fields = dict[str | None, list[Lengths]]
Oversized = Literal["error", "skip", "alone"]
Namer = Callable[[int], str]

OVERSIZED = ("error", "skip", "alone")

_LONGEST = 2**53
_MOST_AXES = 8


def by_index(index: int) -> str:
    return f"sample {index}"


def as_lengths(given: Any, name: Namer = by_index) -> Lengths:
    """A checked copy of `given`."""
    lengths = as_numbers("length", given, "Give one number, such as the sample's len().", name)
    if lengths.dtype.kind == "f":
        lengths = lengths.astype(np.float64, copy=False)
    if len(lengths) and not (lengths.min() >= 0 and lengths.max() <= _LONGEST):
        index = int(np.argmin((lengths >= 0) & (lengths <= _LONGEST)))
        raise ValueError(
            f"The length of {name(index)} is {lengths[index]}. A length must be finite and not "
            "negative: measure that sample again, or leave it out."
        )
    fractional = lengths.dtype.kind == "f" and (lengths != np.floor(lengths)).any()
    return lengths.astype(np.float64 if fractional else np.int64)


def as_fields(given: Any) -> Fields:
    """Each field's checked lengths, one array for each of its axes."""
    is_named = isinstance(given, Mapping) and all(
        isinstance(key, str) and isinstance(value, Iterable) for key, value in given.items()
    )
    if not is_named or not given:
        return {None: _as_axes(given, "")}
    fields = {name: _as_axes(values, f" in {name!r}") for name, values in given.items()}
    if len({len(axes[0]) for axes in fields.values()}) > 1:
        counts = ", ".join(f"{name!r} has {len(axes[0]):,}" for name, axes in fields.items())
        raise ValueError(
            f"The fields have different numbers of lengths: {counts}. Give each field one length "
            "for each sample, in dataset order."
        )
    return fields


def _as_axes(given: Any, where: str) -> list[Lengths]:
    if isinstance(given, torch.Tensor):
        given = given.detach().to("cpu", torch.float64)
    elif isinstance(given, Iterable) and iter(given) is given:
        given = list(given)
    table = _as_table(given)
    if table is None:
        return [as_lengths(given, lambda index: f"sample {index}{where}")]
    if not 0 < table.shape[1] <= _MOST_AXES:
        raise ValueError(
            f"The lengths{where} have shape {list(table.shape)}. Give one row for each sample, "
            f"with the sizes of at most {_MOST_AXES} axes, or one number, such as its len()."
        )
    return [as_lengths(axis, lambda index: f"sample {index}{where}") for axis in table.T]


def _as_table(given: Any) -> Lengths | None:
    """None unless every sample has the same number of sizes."""
    is_listed = isinstance(given, list | tuple)
    if not (len(given) and np.ndim(given[:1]) > 1 if is_listed else np.ndim(given) == 2):
        return None
    try:
        table = np.asarray(given)
    except ValueError:
        return None
    return table if table.ndim == 2 else None


def as_numbers(
    noun: str, given: Any, advice: str, name: Namer = by_index, *, kinds: str = "iuf"
) -> NDArray[Any]:
    """Each sample's length or weight, as `noun` says, in an array that may be the user's own.

    `kinds` are the kinds of NumPy dtype that count as numbers.
    """
    _check_is_listed(f"{noun}s", "number", given, advice)
    if isinstance(given, torch.Tensor):
        given = given.detach().to("cpu", torch.float64)
    if hasattr(given, "__array__"):
        given = np.asarray(given)
    elif not isinstance(given, list | tuple):
        given = list(given)
    with contextlib.suppress(ValueError):  # its items are lists of several lengths
        array = np.asarray(given)
        if array.ndim == 1 and array.dtype.kind in kinds:
            return array
    for index, item in enumerate(given):
        if not isinstance(item, numbers.Real) or (isinstance(item, bool) and "b" not in kinds):
            raise ValueError(
                f"The {noun} of {name(index)} is {item!r:.60}, a {type(item).__name__}. {advice}"
            )
    return np.array(given, np.float64)


def _check_is_listed(option: str, item: str, given: Any, advice: str) -> None:
    is_single = not isinstance(given, Iterable) or getattr(given, "ndim", None) == 0
    if is_single or isinstance(given, str | bytes | Mapping | Set):
        raise ValueError(
            f"{option} must list one {item} for each sample, in dataset order, and this is a "
            f"{type(given).__name__}. {advice}"
        )


def positions(count: int) -> Indices:
    """The numbers below `count`. NumPy's default integers have 32 bits on Windows before 2.0."""
    return np.arange(count, dtype=np.int64)


def total(values: Lengths) -> float:
    """A sum in one fixed order. NumPy's own may differ in the last bit between versions."""
    if len(values):
        return float(values.cumsum(dtype=np.float64)[-1])
    return 0.0


def mean(values: Lengths) -> float:
    """To divide by, and so 1 in place of 0."""
    return total(values) / max(1, len(values)) or 1.0


def product(factors: list[Lengths]) -> Lengths:
    """In integers, unless those could overflow."""
    if math.prod(float(factor.max(initial=0)) for factor in factors) * len(factors[0]) >= 2**62:
        factors = [factors[0].astype(np.float64), *factors[1:]]
    return functools.reduce(np.multiply, factors)


def digest(values: Lengths) -> str:
    data = values.astype(values.dtype.newbyteorder("<"), copy=False).data
    return f"{len(values)}:{hashlib.sha256(data).hexdigest()[:16]}"


def set_aside(
    lengths: Lengths,
    over: NDArray[np.bool_],
    limit: str,
    oversized: Oversized,
    name: Namer = by_index,
) -> Indices:
    """The samples marked `over`, if the user allowed for any."""
    indices = np.flatnonzero(over)
    if len(indices) and oversized == "error":
        worst = int(indices[lengths[indices].argmax()])
        others = f", and {len(indices) - 1:,} more do not either" if len(indices) > 1 else ""
        raise ValueError(
            f"With length {lengths[worst]}, {name(worst)} does not fit {limit}{others}. Raise the "
            'limit, or pass oversized="skip" to leave such samples out or oversized="alone" to '
            "give each a batch of its own. The limit is in the unit of the lengths."
        )
    return indices


def longest_first(lengths: Lengths) -> Indices:
    """A stable descending argsort. Stable, so that every machine makes the same batches."""
    if lengths.dtype.kind == "i" and len(lengths):
        top = int(lengths.max())
        if top < 2**16:
            return np.argsort(
                np.subtract(top, lengths, dtype=np.uint16, casting="unsafe"), kind="stable"
            )  # a radix sort
        shift = len(lengths).bit_length()
        if top.bit_length() + shift < 63:
            # Distinct keys let the unstable sort, which uses SIMD, stand in for the stable one.
            keys: Indices = (top - lengths) << shift | positions(len(lengths))
            keys.sort()
            return keys & ((1 << shift) - 1)
    return np.argsort(-lengths, kind="stable")


class Keys(NamedTuple):
    """Each sample's key, as its place in `names`."""

    numbers: Indices
    names: list[Hashable]

    def name(self, number: int) -> str:
        return shortened(repr(self.names[number]), 80)

    def commonest(self, samples: Indices) -> tuple[str, int]:
        """The key that most of these samples have, and how many do."""
        numbers, counts = np.unique(self.numbers[samples], return_counts=True)
        return self.name(numbers[counts.argmax()]), int(counts.max())

    def occurrences(self, samples: Indices) -> Indices:
        """For each of these samples, how many before it have its key."""
        order = np.argsort(numbers := self.numbers[samples], kind="stable")
        before = np.empty(len(samples), np.int64)
        before[order] = positions(len(samples)) - np.searchsorted(numbers[order], numbers[order])
        return before


def equal_keys_together(keys: Indices) -> Indices:
    """An order in which equal keys follow each other, at the place of the first of them."""
    _, firsts, own = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(firsts[own], kind="stable")


def as_keys(option: str, given: Any, count: int) -> Keys | None:
    """Keys are numbered as they first appear, so every process numbers them alike."""
    if given is None:
        return None
    _check_is_listed(option, "key", given, "Only make_loader takes a field's name.")
    listed = given.tolist() if hasattr(given, "tolist") else list(given)
    if len(listed) != count:
        raise ValueError(
            f"{option} has {len(listed):,} keys for {count:,} samples. Give one for each sample, "
            "in dataset order."
        )
    places: dict[Hashable, int] = {}
    numbers = []
    for index, value in enumerate(listed):
        key = value if type(value) in (int, str) else _as_key(option, index, value)
        numbers.append(places.setdefault(key, len(places)))
    return Keys(np.array(numbers, np.int64), list(places))


def _as_key(option: str, index: int, value: Any) -> Hashable:
    """Tensors and arrays become tuples of numbers, since they do not compare by value."""
    key = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(key, list | tuple):
        return tuple(_as_key(option, index, part) for part in key)
    if not isinstance(key, Hashable) or (key == key) is not True:  # NaN equals no other key
        raise ValueError(
            f"In {option}, the key of sample {index} is {value!r:.60}. A key must equal itself and "
            "be hashable, as a number, a text or a tuple of those is."
        )
    return key
