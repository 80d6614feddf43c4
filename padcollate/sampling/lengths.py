"""Check the lengths and keys that users pass, and do exact arithmetic on lengths."""

import contextlib
import functools
import hashlib
import math
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping, Set, Sized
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
    if float(lengths.max(initial=0)) > _LONGEST:
        raise ValueError(f"The length of {name(int(lengths.argmax()))} is too large to be exact.")
    if lengths.dtype.kind == "f" and (lengths != np.floor(lengths)).any():
        return lengths.astype(np.float64)
    return lengths.astype(np.int64)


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
    given = _as_sequence("lengths", given)
    axes = [given]
    with contextlib.suppress(ValueError):  # rows of several sizes, which `as_lengths` reports
        if np.ndim(given[:1]) == 2:
            axes = list(np.asarray(given).T)
    if not 0 < len(axes) <= _MOST_AXES:
        raise ValueError(
            f"The lengths{where} have shape {[len(given), len(axes)]}. Give one row for each "
            f"sample, with the sizes of at most {_MOST_AXES} axes, or one number."
        )
    return [as_lengths(axis, lambda index: f"sample {index}{where}") for axis in axes]


def _as_sequence(option: str, given: Any) -> Any:
    """A list, a tuple or an array, which may be the user's own."""
    is_single = not isinstance(given, Iterable) or getattr(given, "ndim", None) == 0
    if is_single or isinstance(given, str | bytes | Mapping | Set):
        raise ValueError(
            f"{option} must list a value for each sample, in dataset order, and this is a "
            f"{type(given).__name__}. Only make_loader takes a field's name."
        )
    if isinstance(given, torch.Tensor):
        given = given.detach().cpu()
        return (given.double() if given.is_floating_point() else given).numpy()
    if isinstance(given, list | tuple):
        return given
    if hasattr(given, "__array__"):
        return np.asarray(given)
    return list(given)


def as_numbers(
    noun: str, given: Any, advice: str, name: Namer = by_index, *, kinds: str = "iuf"
) -> NDArray[Any]:
    """Each sample's length or weight, as `noun` says, in an array that may be the user's own.

    `kinds` are the kinds of NumPy dtype that count as numbers.
    """
    given = _as_sequence(f"{noun}s", given)
    try:
        array = np.asarray(given)
    except ValueError:  # its items are lists of several lengths
        array = np.array(None)
    if array.ndim != 1 or array.dtype.kind not in kinds:
        for index, item in enumerate(given):
            if not isinstance(item, numbers.Real) or (isinstance(item, bool) and "b" not in kinds):
                kind = type(item).__name__
                raise ValueError(f"The {noun} of {name(index)} is {item!r:.60}, a {kind}. {advice}")
        array = np.array(given, np.float64)
    if not (array.min(initial=0) >= 0 and np.isfinite(array.max(initial=0))):
        index = int(np.argmin(np.isfinite(array) & (array >= 0)))
        raise ValueError(
            f"The {noun} of {name(index)} is {array[index]}. A {noun} must be finite and not "
            "negative: correct it, or leave that sample out."
        )
    return array


def check_count(option: str, values: Sized, samples: int) -> None:
    if len(values) != samples:
        raise ValueError(
            f"{option} has {len(values):,} values for {samples:,} samples. Give one for each "
            "sample, in dataset order."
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
    name: Namer,
) -> Indices:
    """The samples marked `over`, if the user allowed for any."""
    indices = np.flatnonzero(over)
    if len(indices) and oversized == "error":
        worst = int(indices[lengths[indices].argmax()])
        raise ValueError(
            f"With length {lengths[worst]}, {name(worst)} does not fit {limit} ({len(indices):,} "
            'in all do not). Raise the limit, or pass oversized="skip" to leave such samples out '
            'or oversized="alone" to give each a batch of its own. The limit is in the unit of the '
            "lengths, which for a waveform is samples."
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

    def name(self, sample: int) -> str:
        return shortened(repr(self.names[self.numbers[sample]]), 80)

    def commonest(self, samples: Indices) -> tuple[str, int]:
        """The key that most of these samples have, and how many do."""
        _, firsts, counts = np.unique(self.numbers[samples], return_index=True, return_counts=True)
        return self.name(samples[firsts[counts.argmax()]]), int(counts.max())


def equal_keys_together(keys: Indices) -> Indices:
    """An order in which equal keys follow each other, at the place of the first of them."""
    _, firsts, own = np.unique(keys, return_index=True, return_inverse=True)
    return np.argsort(firsts[own], kind="stable")


def as_keys(option: str, given: Any, count: int) -> Keys | None:
    """Keys are numbered as they first appear, so every process numbers them alike."""
    if given is None:
        return None
    listed = _as_sequence(option, given)
    if isinstance(listed, np.ndarray):
        listed = listed.tolist()
    check_count(option, listed, count)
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
