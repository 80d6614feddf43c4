"""Measure fields by reading each sample, in this process or in workers."""

import functools
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DataLoader

from padcollate._util.formatting import listed
from padcollate._util.progress import track
from padcollate.collate import Keep
from padcollate.collate.routing import Route
from padcollate.fields.column import shape_of
from padcollate.fields.sample_origin import reads_in_order
from padcollate.structure.kinds import Sample, type_name
from padcollate.structure.walk import children, leaves, path_name

# `[samples, axes]`. A number counts as one axis of that size, which need not be whole.
Shapes = NDArray[Any]

# The size of the other axes of an empty list, among lists of lists.
UNKNOWN = -1
BY_HAND = "Pass lengths=[one number for each sample]."

# The options that a pass over the samples shares with the loader.
WORKER_OPTIONS = ("num_workers", "worker_init_fn", "multiprocessing_context", "timeout")

_CHUNK = 64


class _Fault(str):
    """Why a sample has no length or key. It follows the sample's index, which a worker lacks."""


def read_fields(
    dataset: Any,
    indices: Sequence[int],
    names: Sequence[Hashable],
    workers: Mapping[str, Any],
    read: Callable[[Sample, Hashable], Any],
) -> dict[Hashable, Sequence[Any]]:
    """For each field, what `read` gives for these samples. `workers` are DataLoader's options."""
    measure = functools.partial(_read_each, names, read)
    found: Iterable[list[Any]]
    if workers.get("num_workers"):
        size = max(1, min(_CHUNK, len(indices) // (4 * workers["num_workers"])))
        if not reads_in_order(dataset):
            size = 1
        # With a generator of its own, the loader draws nothing from torch's.
        options = {"sampler": indices, "generator": torch.Generator(), **workers}
        found = chain.from_iterable(DataLoader(dataset, size, collate_fn=measure, **options))
    else:
        found = (measure([dataset[index]])[0] for index in indices)
    return dict(zip(names, zip(*track(found, f"Measuring {listed(names)}", len(indices)))))


def probe(
    dataset: Any,
    indices: Iterable[int],
    describe: Callable[[list[Sample]], Any],
    workers: Mapping[str, Any],
) -> list[Any]:
    """What `describe` gives for each of a few samples, as a batch of one.

    They are read in a worker if the loader has any, since a dataset may work only there.
    """
    options = {**workers, "num_workers": min(1, workers.get("num_workers", 0))}
    # With a generator of its own, the loader draws nothing from torch's.
    loader = DataLoader(
        dataset,
        batch_sampler=[[index] for index in indices],
        collate_fn=describe,
        generator=torch.Generator(),
        **options,
    )
    return list(loader)


def _read_each(
    names: Sequence[Hashable], read: Callable[[Sample, Hashable], Any], samples: Iterable[Sample]
) -> list[list[Any]]:
    return [[read(sample, name) for name in names] for sample in samples]


def shape_in(sample: Sample, name: Hashable) -> list[Any] | _Fault:
    """A number is its own length, and a text has its `len`."""
    value = _value_in(sample, name)
    if type(value) is _Fault:
        return value
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, numbers.Real | str | bytes):
        return [value if isinstance(value, numbers.Real) else len(value)]
    shape = shape_of(value)
    may_be_uneven = isinstance(value, list | tuple) and len(shape) > 1
    if not shape or (may_be_uneven and any(shape_of(row) != shape[1:] for row in value)):
        return _Fault(
            f"has a {type_name(value)} as {name!r}, which has no single length. {BY_HAND}"
        )
    return shape


def key_in(sample: Sample, name: Hashable) -> Any:
    """As plain values, which a worker sends more cheaply than tensors."""
    value = _value_in(sample, name)
    if hasattr(value, "tolist"):
        return value.tolist()
    return value


def check_found(found: Sequence[Any], indices: Iterable[int]) -> None:
    """Raise for the first sample that has no shape or key."""
    for index, value in zip(indices, found):
        if type(value) is _Fault:
            raise ValueError(f"Sample {index} {value}")


def _value_in(sample: Sample, name: Hashable) -> Any:
    if isinstance(sample, Mapping):
        if name in sample:
            return sample[name]
    elif isinstance(name, str) and hasattr(sample, name):
        return getattr(sample, name)
    path, route = Route.start(name, Keep()).follow(sample)
    if route.rest != ():
        fields = [path_name(path) for path, _ in leaves(sample) if path]
        return _Fault(
            f"has no field {name!r}: it is a {type_name(sample)} with {listed(fields) or 'none'}. "
            "Name a field that every sample has, or pass a list with a value for each sample."
        )
    for key in path:
        sample = dict(children(sample))[key]
    return sample


def as_shapes(found: Sequence[Any], indices: Sequence[int], name: Hashable) -> Shapes:
    """One field's shapes as an array. Raises `ValueError` for the first sample that has none."""
    check_found(found, indices)
    # An empty list has any rank.
    first = next((position for position, shape in enumerate(found) if shape != [0]), 0)
    rank = len(found[first])
    empty = [0, *[UNKNOWN] * (rank - 1)]
    shapes = [empty if shape == [0] else shape for shape in found]
    for index, shape in zip(indices, shapes):
        if len(shape) != rank:
            raise ValueError(
                f"{name!r} has shape {found[first]} in sample {indices[first]} and {shape} in "
                f"sample {index}, so its length is ambiguous. {BY_HAND}"
            )
    array = np.array(shapes)
    return array.astype(np.int64 if array.dtype.kind in "biu" else np.float64)


def no_field(name: Hashable, owner: str, names: Iterable[Any]) -> ValueError:
    return ValueError(f"{owner} has no field {name!r} to measure. It has: {listed(names)}.")
