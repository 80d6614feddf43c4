"""Find rows in a chunked Arrow column, as views of its own memory.

Arrow's `take` would first join the chunks, and a table on disk has thousands.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from padcollate.sampling.lengths import Indices

# One level of lists: each list's offset in the level below, or the size that all of them have.
Level = NDArray[Any] | int


class _Bits:
    """Arrow keeps a bool in a bit, so these are unpacked a slice at a time."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __getitem__(self, span: slice) -> NDArray[np.bool_]:
        bools: NDArray[np.bool_] = self._array[span].to_numpy(zero_copy_only=False)
        return bools


class _Chunk(NamedTuple):
    levels: list[Level]
    # The innermost values, end to end.
    numbers: Any
    # The first level's offsets, if it has any, in the form that Python indexes fastest.
    offsets: Any


class Found(NamedTuple):
    """Rectangular rows. Where one is an empty list, its sizes on the other axes are 0 too."""

    # Each row's numbers, flat.
    pieces: list[NDArray[Any]]
    # `[rank, rows]`
    sizes: Indices


def is_list(kind: Any) -> bool:
    types = pa.types
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def stored_as(kind: Any) -> Any:
    """The lists inside one of datasets' `Array2D` to `Array5D`. Any other type is itself."""
    is_array = getattr(kind, "extension_name", "").startswith("datasets.features.features.Array")
    return kind.storage_type if is_array else kind


def innermost(kind: Any) -> tuple[Any, int]:
    """The type inside any number of lists, and that number."""
    kind, rank = stored_as(kind), 0
    while is_list(kind):
        kind, rank = kind.value_type, rank + 1
    return kind, rank


def is_plain_struct(column: Any, feature: Any) -> bool:
    """Whether its rows are dicts of its fields. `feature` is None in a table that has none."""
    is_struct = pa.types.is_struct(column.type) and column.type.num_fields > 0
    return is_struct and not column.null_count and (feature is None or isinstance(feature, dict))


def struct_columns(column: Any) -> dict[Any, Any]:
    return dict(zip((field.name for field in column.type), column.flatten()))


def unnested(array: Any) -> tuple[list[Level], Any] | None:
    """The levels of lists in a chunk and the values inside them, or None if any is null."""
    array = getattr(array, "storage", array)
    levels: list[Level] = []
    while is_list(array.type) and not array.null_count:
        if pa.types.is_fixed_size_list(array.type):
            levels.append(array.type.list_size)
            array = array.flatten()
        else:
            levels.append(array.offsets.to_numpy())
            array = array.values
    if array.null_count:
        return None
    return (levels, array)


class _OpenedChunks(dict[int, _Chunk | None]):
    """By number, and None where there is a null. Each is first looked at when a batch needs it."""

    def __init__(self, column: Any) -> None:
        self._column = column

    def __missing__(self, number: int) -> _Chunk | None:
        chunk = None
        if found := unnested(self._column.chunk(number)):
            levels, values = found
            is_bool = values.type == pa.bool_()
            offsets = levels[0].data if levels and not isinstance(levels[0], int) else None
            chunk = _Chunk(levels, _Bits(values) if is_bool else values.to_numpy(), offsets)
        self[number] = chunk
        return chunk


class Rows:
    """The rows that a batch needs, located once for all the columns that are chunked alike."""

    def __init__(self, indices: Indices) -> None:
        self.indices = indices
        self._places: dict[bytes, tuple[list[int], list[int]]] = {}

    def places(self, chunk_starts: bytes) -> tuple[list[int], list[int]]:
        """Each row's chunk, and its number in that."""
        if chunk_starts not in self._places:
            starts = np.frombuffer(chunk_starts, np.int64)
            chunks = starts[1:].searchsorted(self.indices, "right")
            self._places[chunk_starts] = chunks.tolist(), (self.indices - starts[chunks]).tolist()
        return self._places[chunk_starts]


class ArrowColumn:
    """A chunked column, from which any rows can be read."""

    def __init__(self, column: Any) -> None:
        self._column = column
        self._starts = np.cumsum([0, *map(len, column.iterchunks())], dtype=np.int64).tobytes()
        self._chunks = _OpenedChunks(column)

    def objects(self, rows: Rows) -> list[Any]:
        """The rows as Python's own values, whatever their type."""
        chunk = self._column.chunk
        return [chunk(number)[row].as_py() for number, row in zip(*rows.places(self._starts))]

    def integers(self, rows: Rows) -> Indices:
        """The rows of a column of plain integers that has no null."""
        chunks: Any = self._chunks
        places = zip(*rows.places(self._starts))
        return np.array([chunks[number].numbers.item(row) for number, row in places], np.int64)

    def numbers(self, rows: Rows) -> Found | None:
        """None if a row is uneven, or lies in a chunk that has a null."""
        numbers, inside = rows.places(self._starts)
        chunks: list[Any] = list(map(self._chunks.__getitem__, numbers))
        if not all(chunks):
            return None
        if len(chunks[0].levels) > 1 or chunks[0].offsets is None:
            return _rectangles(chunks, inside)
        # One list of numbers a row, as tokens are.
        pieces = [flat[ends[row] : ends[row + 1]] for (_, flat, ends), row in zip(chunks, inside)]
        return Found(pieces, np.array([list(map(len, pieces))], np.int64))


def _rectangles(chunks: list[_Chunk], rows: list[int]) -> Found | None:
    spans = np.array([rows, rows], np.int64)
    spans[1] += 1
    sizes = np.empty((len(chunks[0].levels), len(chunks)), np.int64)
    for axis in range(len(sizes)):
        levels = [chunk.levels[axis] for chunk in chunks]
        inner = _inner_spans(levels, spans)
        sizes[axis] = (inner[1] - inner[0]) // np.maximum(spans[1] - spans[0], 1)
        if axis and not _have_sizes(levels, spans, sizes[axis]):
            return None
        spans = inner
    return Found([chunk.numbers[a:b] for chunk, a, b in zip(chunks, *spans.tolist())], sizes)


def _inner_spans(levels: Sequence[Any], spans: Indices) -> Indices:
    """`[2, rows]`: where each row starts and ends in the level below."""
    if isinstance(levels[0], int):
        return spans * levels[0]
    return np.array([list(map(np.ndarray.item, levels, ends)) for ends in spans.tolist()], np.int64)


def _have_sizes(levels: Sequence[Any], spans: Indices, sizes: Indices) -> bool:
    """Whether all the lists in each row's span have that row's size."""
    if isinstance(levels[0], int):
        return True
    offsets = np.concatenate([level[a : b + 1] for level, a, b in zip(levels, *spans.tolist())])
    counts = spans[1] - spans[0] + 1
    differs = np.diff(offsets) != sizes.astype(offsets.dtype).repeat(counts)[:-1]
    differs[counts.cumsum()[:-1] - 1] = False  # the step from one row to the next
    return not differs.any()
