"""Cut a stream's samples so that they fill every row."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from padcollate.errors import CollateError
from padcollate.sampling.lengths import Lengths, Namer
from padcollate.structure.kinds import NUMBERS, StreamBatch, has_axes
from padcollate.structure.paths import Path, path_label
from padcollate.structure.walk import in_sample, leaves, map_leaves

_ALWAYS_CUT = [("input_ids",), ("labels",), ("attention_mask",)]
# Samples that agree on a field's length, beyond chance.
_ENOUGH = 4


class Splitter:
    """Lays samples end to end. Between calls it holds the batch that is not yet full."""

    def __init__(self, capacity: int, rows: int) -> None:
        self._capacity = capacity
        self._room = capacity * rows
        self._batch = StreamBatch()
        self._used = 0
        # Fields that have been seen with another length than their sample's.
        self._others: set[Path] = set()
        # And those that have followed samples of several lengths.
        self._followers: set[Path] = set()

    def fill(
        self, samples: Sequence[Any], lengths: Lengths, order: list[int], name: Namer
    ) -> Iterator[list[Any]]:
        if lengths.dtype.kind != "i":
            raise CollateError("split=True cuts between tokens, so lengths must be whole numbers.")
        sizes = lengths.tolist()
        cut = self._per_token(samples, sizes, name)
        for index in order:
            sample, size, start = samples[index], sizes[index], 0
            while True:
                end = min(size, start + self._capacity - self._used % self._capacity)
                if end - start < size and not cut[index]:
                    raise CollateError(
                        f"split=True cannot cut {name(index)}: no field's first axis has its "
                        f"length, {size}. Make length_fn the len() of the tokens."
                    )
                whole = end - start == size
                self._batch.append(sample if whole else _piece(sample, cut[index], start, end))
                self._used += end - start
                if self._used == self._room:
                    yield from self.finish()
                if (start := end) == size:
                    break

    def finish(self) -> Iterator[list[Any]]:
        batch, self._batch, self._used = self._batch, StreamBatch(), 0
        if batch:
            yield batch

    def _per_token(self, samples: Sequence[Any], sizes: list[int], name: Namer) -> list[set[int]]:
        """For each sample, which of its fields, counted in order, have an entry for each token."""
        fields = [list(leaves(sample, _is_container)) for sample in samples]
        seen: dict[Path, list[tuple[int, int]]] = {}
        for index, found in enumerate(fields):
            for path, value in found:
                if (
                    has_axes(value)
                    or isinstance(value, range)
                    or (not path and isinstance(value, str | bytes))
                ):
                    seen.setdefault(path, []).append((index, len(value)))
        for path, counts in seen.items():
            odd = [(index, count) for index, count in counts if count != sizes[index]]
            varies = len({count for _, count in counts}) > 1
            mostly = varies and 2 * len(odd) < len(counts) and path not in self._others
            if odd and (mostly or path in self._followers or path[-1:] in _ALWAYS_CUT):
                index, count = odd[0]
                raise CollateError(
                    f"split=True cuts all per-token fields alike, and {path_label(path)} has "
                    f"{count} entries for {sizes[index]} tokens in {name(index)}. Fix that sample."
                )
            if odd:
                self._others.add(path)
            elif varies and len(counts) >= _ENOUGH and path not in self._others:
                self._followers.add(path)
        wanted = seen.keys() - self._others
        return [
            {n for n, (path, v) in enumerate(found) if path in wanted and hasattr(v, "__len__")}
            for found in fields
        ]


def _is_container(path: Path, value: Any) -> bool:
    return in_sample(path, value) and not (path and _is_flat_tuple(value))


def _is_flat_tuple(value: Any) -> bool:
    return type(value) is tuple and all(isinstance(item, (*NUMBERS, str)) for item in value)


def _piece(sample: Any, cut: set[int], start: int, end: int) -> Any:
    numbers = itertools.count()
    return map_leaves(lambda v: v[start:end] if next(numbers) in cut else v, sample, _is_container)
