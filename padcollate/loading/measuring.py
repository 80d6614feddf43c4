"""`measure_lengths`: one field's length in every sample, with no sample read if that can be."""

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from padcollate._util.checks import check_int
from padcollate._util.formatting import listed
from padcollate.collate import Keep
from padcollate.collate.routing import Route
from padcollate.errors import AudioError
from padcollate.loading.columnar import Columnar, has_stock_rows, is_stock_table
from padcollate.loading.sample_shapes import (
    BY_HAND,
    UNKNOWN,
    Shapes,
    as_shapes,
    check_found,
    key_in,
    read_fields,
    shape_in,
)
from padcollate.sampling.lengths import Indices
from padcollate.structure.kinds import inherits, type_name

# How many samples show whether a dataset changes their lengths at random.
_READ_AGAIN = 32


@runtime_checkable
class Corpus(Protocol):
    """A dataset of recordings that can describe its items without decoding them."""

    def is_as_listed(self) -> bool:
        """Whether the other methods describe the items that indexing gives."""

    def listed_item(self, index: int) -> dict[str, Any]:
        """An item without its "audio". It has a "sample_rate"."""

    def audio_shapes(self, indices: Indices) -> Shapes | None:
        """The shapes of these items' "audio", or None if only decoding would show them."""


def measure_lengths(dataset: Any, field: Hashable, *, num_workers: int = 0) -> NDArray[Any]:
    """Return a field's length in every sample, as a NumPy array for a batch sampler.

    >>> measure_lengths([{"ids": [5, 6]}, {"ids": [7]}], "ids")
    array([2, 1])

    A number is its own length, and a text has its `len`. An array has the size of the axis that
    varies, or of its longest if none does, so a budget does not count its other axes, such as
    choices. If several axes vary, each sample gets a row of their sizes.

    Most datasets take one pass over every sample. These are measured with no sample read:

    - A `datasets` table with no transform, from Arrow's offsets, unless the field has nulls, uneven
      lists or decoded media.
    - A `Columnar` of tensors or arrays, from their shapes or their numbers.
    - A manifest's column in `AudioFiles`, from the manifest.
    - The "audio" of `AudioFiles` with no `transform` or `map`, from the files' headers. Unlike
      `clips.lengths`, this does not trust a duration that the manifest states.
    - A `Subset`, `ConcatDataset` or `Columnar` of those.

    Args:
        dataset: A map-style dataset.
        field: The field's name, as `Collate` takes it: a key, a position, or a dotted path.
        num_workers: The number of worker processes for a pass over the samples.

    Raises:
        ValueError: If a sample lacks the field or has no single length. It names the sample.
    """
    workers = {"num_workers": check_int("num_workers", num_workers, least=0)}
    return measure_fields(dataset, [field], workers)[field]


def measure_fields(
    dataset: Any, names: Sequence[Hashable], workers: Mapping[str, Any], *, is_limit: bool = False
) -> dict[Hashable, NDArray[Any]]:
    """As `measure_lengths`, in at most one pass for all the fields.

    With `is_limit`, a budget depends on the lengths, so some samples are read again to check them.
    """
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        raise TypeError(
            f"Lengths are measured on a dataset with __getitem__ and __len__, not on a "
            f"{type_name(dataset)}. BucketStream measures a stream's samples as they come."
        )
    if inherits(type(dataset), "pyarrow", "Table"):  # its own index gives columns
        dataset = Columnar(dataset)
    parts = _parts(dataset)
    shapes: dict[Hashable, Any] = {name: _known_shapes(dataset, parts, name) for name in names}
    if unknown := [name for name in shapes if shapes[name] is None]:
        every = range(len(dataset))
        read = _read(dataset, parts, every, unknown, workers, shape_in)
        shapes |= {name: as_shapes(found, every, name) for name, found in read.items()}
        if is_limit:
            some = every[:: math.ceil(len(every) / _READ_AGAIN)]
            _check_repeats(read, some, _read(dataset, parts, some, unknown, workers, shape_in))
    return {name: _lengths(found) for name, found in shapes.items()}


def _check_repeats(first: Mapping[Any, Any], indices: range, again: Mapping[Any, Any]) -> None:
    for name in first:
        for index, shape in zip(indices, again[name]):
            if shape != first[name][index]:
                raise ValueError(
                    f"{name!r} of sample {index} had shape {first[name][index]}, and {shape} when "
                    "it was read again, so batches would exceed their limit. Pass "
                    "lengths=[the most that each sample can be]."
                )


def read_keys(dataset: Any, name: Hashable, workers: Mapping[str, Any]) -> Sequence[Any]:
    """One field's value in every sample. Tables and manifests give it with no sample read."""
    parts = _parts(dataset)
    keys: Any = [None] * len(dataset)
    for part in parts:
        if (known := _known_keys(part, name)) is None:
            keys = _read(dataset, parts, range(len(dataset)), [name], workers, key_in)[name]
            break
        for place, key in zip(part.places.tolist(), known):
            keys[place] = key
    check_found(keys, range(len(dataset)))
    return list(keys)


class _Part(NamedTuple):
    """Some rows of an innermost dataset, and their indices in the outermost."""

    source: Any
    rows: Indices
    places: Indices


def _parts(dataset: Any) -> list[_Part]:
    everything = np.arange(len(dataset))
    return [part for part in _unwrapped(dataset, everything, everything) if len(part.rows)]


def _unwrapped(dataset: Any, rows: Indices, places: Indices) -> Iterator[_Part]:
    if has_stock_rows(dataset, Subset) and isinstance(dataset, Subset):
        chosen = np.asarray(dataset.indices, np.int64)[rows]
        size = len(dataset.dataset)  # type: ignore[arg-type]
        if ((chosen >= -size) & (chosen < size)).all():
            yield from _unwrapped(dataset.dataset, chosen % max(size, 1), places)
            return
    elif has_stock_rows(dataset, ConcatDataset) and isinstance(dataset, ConcatDataset):
        ends = dataset.cumulative_sizes
        for inner, start, end in zip(dataset.datasets, [0, *ends], ends):
            inside = (rows >= start) & (rows < end)
            yield from _unwrapped(inner, rows[inside] - start, places[inside])
        return
    elif has_stock_rows(dataset, Columnar) and isinstance(dataset, Columnar):
        dataset = dataset if dataset._table is None else dataset._table
    yield _Part(dataset, rows, places)


def is_corpus(source: Any) -> bool:
    # By its class, since a wrapper that forwards attributes to a corpus may change the items.
    return issubclass(type(source), Corpus)


def check_corpora(dataset: Any) -> None:
    """Raise if the dataset joins recordings of different rates."""
    inner = dataset
    while isinstance(inner, Subset):
        inner = inner.dataset
    if isinstance(inner, ConcatDataset):
        corpora = [part for part in _parts(dataset) if is_corpus(part.source)]
        check_one_rate([part.source.listed_item(part.rows[0])["sample_rate"] for part in corpora])


def check_one_rate(rates: Iterable[int]) -> None:
    if len(found := sorted(set(rates))) > 1:
        raise AudioError(
            f"The dataset joins audio at {listed(found)} Hz, so batches would mix those rates. "
            f"Give each AudioFiles the same one, such as sample_rate={found[-1]}. To keep them "
            'apart, pass a ConcatDataset to make_loader with groups="sample_rate".'
        )


def _read(
    dataset: Any,
    parts: list[_Part],
    indices: range,
    names: list[Hashable],
    workers: Mapping[str, Any],
    read: Any,
) -> dict[Hashable, Sequence[Any]]:
    """From the outermost dataset, which a `worker_init_fn` expects, unless it is one table."""
    source, rows, _ = parts[0]
    if len(parts) == 1 and _is_table(source) and hasattr(source, "select_columns"):
        from padcollate.loading.table_shapes import column_for

        # Its other columns may hold media, which would be decoded.
        columns = dict.fromkeys(column_for(source, name)[0] for name in names)
        dataset = Subset(source.select_columns(list(columns)), rows.tolist())
        workers = {**workers, "worker_init_fn": None}
    return read_fields(dataset, indices, names, workers, read)


def _is_table(source: Any) -> bool:
    if inherits(type(source), "datasets", "Dataset"):
        return is_stock_table(source) and source.format["type"] != "custom"
    return inherits(type(source), "pyarrow", "Table")


def _known_shapes(dataset: Any, parts: list[_Part], name: Hashable) -> Shapes | None:
    """Every sample's shape, if that is known without reading any."""
    if not parts:
        return np.zeros((0, 1), np.int64)
    found = []
    for part in parts:
        shapes = _part_shapes(part, name)
        # A bare table's format is ignored, since the digests in saved states depend on that.
        if shapes is None or (part.source is not dataset and _may_round(part.source, shapes)):
            return None
        found.append(shapes)
    if len({shapes.shape[1] for shapes in found}) > 1:
        raise ValueError(f"{name!r} has more axes in one joined dataset than in another. {BY_HAND}")
    joined = np.concatenate(found)
    result = np.zeros(joined.shape, np.int64 if joined.dtype.kind in "biu" else np.float64)
    result[np.concatenate([part.places for part in parts])] = joined
    return result


def _may_round(source: Any, shapes: Shapes) -> bool:
    """Whether a table's format may give its samples other floats than it stores."""
    is_formatted = inherits(type(source), "datasets", "Dataset") and source.format["type"]
    return bool(is_formatted) and shapes.dtype.kind == "f"


def _part_shapes(part: _Part, name: Hashable) -> Shapes | None:
    source = part.source
    shapes = None
    if is_corpus(source) and source.is_as_listed():
        return _corpus_shapes(part, name)
    if has_stock_rows(source, Columnar):
        shapes = source._array_shapes(name)
    elif _is_table(source):
        from padcollate.loading.table_shapes import table_shapes  # pyarrow is optional

        shapes = table_shapes(source, name)
    return None if shapes is None else shapes[part.rows]


def _known_keys(part: _Part, name: Hashable) -> list[Any] | None:
    source, rows = part.source, part.rows.tolist()
    if is_corpus(source) and source.is_as_listed():
        return [key_in(source.listed_item(row), name) for row in rows]
    if not _is_table(source) or name not in source.column_names:
        return None
    table = source.with_format("arrow") if hasattr(source, "with_format") else source
    values = table[name].to_pylist()
    return [values[row] for row in rows]


def _corpus_shapes(part: _Part, name: Hashable) -> Shapes | None:
    source: Corpus = part.source
    path = Route.start(name, Keep()).literal_path()
    if path[:1] in ((), ("audio",)):
        if len(path) == 1:
            return source.audio_shapes(part.rows)
        return None
    found = [shape_in(source.listed_item(row), name) for row in part.rows.tolist()]
    return as_shapes(found, part.places.tolist(), name)


def _lengths(shapes: Shapes) -> NDArray[Any]:
    if shapes.shape[1] == 1:
        return shapes[:, 0]
    is_known = shapes != UNKNOWN
    largest = shapes.max(0)
    varying = np.flatnonzero(((shapes != largest) & is_known).any(0))
    sizes = np.where(is_known, shapes, 0)
    if len(varying) > 1:
        return sizes[:, varying]
    lengths: NDArray[Any] = sizes[:, varying[0]] if len(varying) else sizes.max(1)
    return lengths
