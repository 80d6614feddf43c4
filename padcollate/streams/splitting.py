"""Cut a stream's samples so that they fill every row."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from padcollate.errors import CollateError
from padcollate.sampling.lengths import Namer
from padcollate.sampling.plan import Random
from padcollate.streams.batchers import Buffer
from padcollate.structure.kinds import NUMBERS, Sample, StreamBatch, has_axes
from padcollate.structure.paths import FieldPath, path_label
from padcollate.structure.walk import in_sample, leaves, map_leaves

_ALWAYS_CUT = [("input_ids",), ("labels",), ("attention_mask",)]
# Samples that agree on a field's length, beyond chance.
_ENOUGH = 4


class Splitter:
    """Lays samples end to end. Between calls it holds the batch that is not yet full."""

    def __init__(self, capacity: int, rows: int) -> None:
        self._capacity = capacity
        self._room = capacity * rows
        self.waiting = Buffer([], [], [])
        self._batch = StreamBatch()
        # For each piece in the batch: its sample's position, its start and end, and the fields cut.
        self._origins: list[tuple[Any, int, int, set[int] | None]] = []
        self._used = 0
        # The reprs of the paths of fields that have been seen with another length than their
        # sample's, and of those that have followed samples of several lengths.
        self._others: set[str] = set()
        self._followers: set[str] = set()

    def batches(self, buffer: Buffer, random: Random, is_last: bool) -> Iterator[list[Any]]:
        lengths, order = buffer.checked_lengths(), random.permutation(len(buffer.samples))
        if lengths.dtype.kind != "i":
            raise CollateError("split=True cuts between tokens, so lengths must be whole numbers.")
        sizes = lengths.tolist()
        cut = self._per_token(buffer.samples, sizes, buffer.name)
        for index in order.tolist():
            size, start = sizes[index], 0
            while True:
                end = min(size, start + self._capacity - self._used % self._capacity)
                if end - start < size and not cut[index]:
                    raise CollateError(
                        f"split=True cannot cut {buffer.name(index)}: no field's first axis has "
                        f"its length, {size}. Make length_fn the len() of the tokens."
                    )
                fields = None if end - start == size else cut[index]
                self._add(buffer.samples[index], buffer.positions[index], start, end, fields)
                if self._used == self._room:
                    yield self._finish()
                if (start := end) == size:
                    break
        if is_last and self._batch:
            yield self._finish()

    def state(self) -> dict[str, Any]:
        return {
            "held": [list(position) for position, *_ in self._origins],
            "pieces": [[start, end, cut and sorted(cut)] for _, start, end, cut in self._origins],
            "others": sorted(self._others),
            "followers": sorted(self._followers),
        }

    def restore(self, state: dict[str, Any], held: Buffer) -> None:
        self._others, self._followers = set(state["others"]), set(state["followers"])
        for sample, position, (start, end, cut) in zip(
            held.samples, held.positions, state["pieces"]
        ):
            self._add(sample, position, start, end, cut and set(cut))

    def _add(
        self, sample: Sample, position: Any, start: int, end: int, cut: set[int] | None
    ) -> None:
        self._batch.append(sample if cut is None else _piece(sample, cut, start, end))
        self._origins.append((position, start, end, cut))
        self._used += end - start

    def _finish(self) -> list[Any]:
        batch, self._batch, self._origins, self._used = self._batch, StreamBatch(), [], 0
        return batch

    def _per_token(
        self, samples: Sequence[Sample], sizes: list[int], name: Namer
    ) -> list[set[int]]:
        """For each sample, which of its fields, counted in order, have an entry for each token."""
        fields = [list(leaves(sample, _is_container)) for sample in samples]
        seen = _field_lengths(fields)
        for path, counts in seen.items():
            self._classify(path, counts, sizes, name)
        wanted = {path for path in seen if repr(path) not in self._others}
        return [
            {n for n, (path, v) in enumerate(found) if path in wanted and hasattr(v, "__len__")}
            for found in fields
        ]

    def _classify(
        self, path: FieldPath, counts: dict[int, int], sizes: list[int], name: Namer
    ) -> None:
        """Note whether a field follows its samples' lengths, and refuse one that nearly does."""
        key = repr(path)
        odd = [index for index, count in counts.items() if count != sizes[index]]
        may_follow = len(set(counts.values())) > 1 and key not in self._others
        if not odd:
            if may_follow and len(counts) >= _ENOUGH:
                self._followers.add(key)
            return
        mostly_follows = may_follow and 2 * len(odd) < len(counts)
        if mostly_follows or key in self._followers or path[-1:] in _ALWAYS_CUT:
            index = odd[0]
            raise CollateError(
                f"split=True cuts all per-token fields alike, and {path_label(path)} has "
                f"{counts[index]} entries for {sizes[index]} tokens in {name(index)}. "
                "Fix that sample."
            )
        self._others.add(key)


def _field_lengths(fields: list[list[tuple[FieldPath, Any]]]) -> dict[FieldPath, dict[int, int]]:
    """For each field that could be cut, its length by sample."""
    lengths: dict[FieldPath, dict[int, int]] = {}
    for index, found in enumerate(fields):
        for path, value in found:
            is_whole_text = not path and isinstance(value, str | bytes)
            if is_whole_text or has_axes(value) or isinstance(value, range):
                lengths.setdefault(path, {})[index] = len(value)
    return lengths


def _is_container(path: FieldPath, value: Any) -> bool:
    return in_sample(path, value) and not (path and _is_flat_tuple(value))


def _is_flat_tuple(value: Any) -> bool:
    return type(value) is tuple and all(isinstance(item, (*NUMBERS, str)) for item in value)


def _piece(sample: Sample, cut: set[int], start: int, end: int) -> Any:
    numbers = itertools.count()
    return map_leaves(lambda v: v[start:end] if next(numbers) in cut else v, sample, _is_container)
