"""Cut a stream's samples so that they fill every row."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from padcollate.errors import CollateError
from padcollate.sampling.packing import PackingLimits
from padcollate.sampling.plan import Plan, shuffled
from padcollate.streams.batchers import Batches, Buffer
from padcollate.streams.shares import Cuts, cuts_of
from padcollate.structure.kinds import NUMBERS, Sample, StreamBatch, has_axes
from padcollate.structure.walk import FieldPath, in_sample, leaves, map_leaves, path_label

_ALWAYS_CUT = [("input_ids",), ("labels",), ("attention_mask",)]
# Samples that agree on a field's length, beyond chance.
_ENOUGH = 4
# So many batches are ordered by cost at a time. Each can leave a cut that a state must record.
_WINDOW = 64

# A sample's place in the buffer, and the start and the end of some of its tokens.
Piece = tuple[int, int, int]


def split_into_rows(limits: PackingLimits, buffer: Buffer) -> Batches:
    """Lay samples end to end. Those of the batch that is not yet full wait."""
    if len(buffer.lengths) and buffer.lengths.dtype.kind != "i":
        raise CollateError("split=True cuts between tokens, so lengths must be whole numbers.")
    *batches, unfilled = _laid_out(limits, buffer)
    if buffer.share.is_last_buffer and unfilled:
        batches, unfilled = [*batches, unfilled], []
    if buffer.phase is not None:
        costs = np.array([sum((end - start) ** 2 for _, start, end in batch) for batch in batches])
        firsts = range(0, len(batches), _WINDOW)
        orders = [n + buffer.cost_order(costs[n : n + _WINDOW], n) for n in firsts]
        batches = [batches[number] for order in orders for number in order]
    return SplitBatches(buffer, batches, list(dict.fromkeys(place for place, _, _ in unfilled)))


def _laid_out(limits: PackingLimits, buffer: Buffer) -> list[list[Piece]]:
    """The full batches, and then one that is not."""
    share, sizes, capacity = buffer.share, buffer.lengths.tolist(), int(limits.capacity)
    cuts, room = cuts_of(share.cuts), capacity * limits.rows
    new = share.held + shuffled(buffer.random, len(sizes) - share.held)
    batches: list[list[Piece]] = [[]]
    used = 0
    for place in (*range(share.held), *new.tolist()):
        whole = [(0, sizes[place])]
        for start, stop in cuts.get((share.files[place], share.indices[place]), whole):
            while True:
                end = min(stop, start + capacity - used % capacity)
                batches[-1].append((place, start, end))
                used += end - start
                if used == room:
                    batches.append([])
                    used = 0
                if (start := end) == stop:
                    break
    return batches


class SplitBatches(Batches):
    """Batches of pieces, which are cut from their samples as each batch is taken."""

    def __init__(self, buffer: Buffer, batches: list[list[Piece]], waiting: list[int]) -> None:
        places = np.array([place for batch in batches for place, _, _ in batch], np.int64)
        super().__init__(buffer, Plan.of_sizes(places, list(map(len, batches))), waiting)
        self._batches = batches
        self._sizes: list[int] = buffer.lengths.tolist()
        self._cut_paths, self.fields = _token_fields(buffer, self._sizes)

    def take(self, number: int, cuts: Cuts) -> tuple[list[Sample], bytes, Cuts]:
        batch, done, cuts, share = StreamBatch(), [], dict(cuts), self.buffer.share
        for place, start, end in self._batches[number]:
            size = self._sizes[place]
            if end - start == size:
                batch.append(self._samples[place])
                done.append(place)
                continue
            fields = enumerate(leaves(self._samples[place], _is_container))
            cut = {
                n for n, (path, v) in fields if path in self._cut_paths and hasattr(v, "__len__")
            }
            if not cut:
                raise CollateError(
                    f"split=True cannot cut {self.buffer.name(place)}: no field's first axis has "
                    f"its length, {size}. Make length_fn the len() of the tokens."
                )
            batch.append(_piece(self._samples[place], cut, start, end))
            sample = share.files[place], share.indices[place]
            if left := _without(cuts.pop(sample, [(0, size)]), start, end):
                cuts[sample] = left
            else:
                done.append(place)
        return batch, np.array(done, np.int32).tobytes(), cuts


def _without(spans: list[tuple[int, int]], start: int, end: int) -> list[tuple[int, int]]:
    sides = [side for a, b in spans for side in ((a, min(b, start)), (max(a, end), b))]
    return [(a, b) for a, b in sides if a < b]


def _token_fields(buffer: Buffer, sizes: list[int]) -> tuple[set[FieldPath], list[list[str]]]:
    """The fields that have an entry for each token, and what the share is to remember of them."""
    # By their paths' reprs: those that have been seen with another length than their sample's, and
    # those that have followed samples of several lengths.
    others, followers = map(set, buffer.share.fields or ((), ()))
    seen = _field_lengths(buffer.samples)
    for path, counts in seen.items():
        key = repr(path)
        odd = [index for index, count in counts.items() if count != sizes[index]]
        may_follow = len(set(counts.values())) > 1 and key not in others
        if not odd:
            if may_follow and len(counts) >= _ENOUGH:
                followers.add(key)
            continue
        mostly_follows = may_follow and 2 * len(odd) < len(counts)
        if mostly_follows or key in followers or path[-1:] in _ALWAYS_CUT:
            index = odd[0]
            raise CollateError(
                f"split=True cuts all per-token fields alike, and {path_label(path)} has "
                f"{counts[index]} entries for {sizes[index]} tokens in {buffer.name(index)}. "
                "Fix that sample."
            )
        others.add(key)
    return {path for path in seen if repr(path) not in others}, [sorted(others), sorted(followers)]


def _field_lengths(samples: Sequence[Sample]) -> dict[FieldPath, dict[int, int]]:
    """For each field that could be cut, its length by sample."""
    lengths: dict[FieldPath, dict[int, int]] = {}
    for index, sample in enumerate(samples):
        for path, value in leaves(sample, _is_container):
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
