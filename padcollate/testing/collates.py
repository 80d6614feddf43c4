"""`assert_collates`."""

import functools
from collections.abc import Callable, Iterator
from itertools import permutations
from typing import Any

from torch import Tensor

from padcollate._util.checks import check_int
from padcollate.check.refusals import copied
from padcollate.check.report import notable_samples
from padcollate.collate import Collate
from padcollate.collate.collator import ruled_columns
from padcollate.collate.rules.base import alters_values
from padcollate.loading.make_loader import CollateSpec, as_collate
from padcollate.results import MaybeBatch
from padcollate.results.nested import RESULTS
from padcollate.structure import walk
from padcollate.structure.kinds import Batch, Sample
from padcollate.structure.walk import FieldPath, path_label
from padcollate.testing.compare import Broken, as_array, brief, check_unbinds, holds_padded, leaves
from padcollate.testing.stored_data import check_reads_change_nothing
from padcollate.testing.strategies import find_failing, index_lists, scanned, shrunk

_PAIRED = 12


def assert_collates(
    dataset: Any,
    collate: CollateSpec = None,
    *,
    batch_size: int = 8,
    examples: int = 50,
    round_trip: bool = True,
    seed: int = 0,
) -> None:
    """Assert that a collate function can batch this dataset without losing or changing data.

    >>> from padcollate import Pad
    >>> assert_collates([[1, 2, 3], [4], []], Pad())

    The dataset is read once to find its shortest, longest and unusual samples. Those are tried
    alone and in pairs, followed by random batches. On failure it raises an `AssertionError` that
    names a minimal set of dataset indices. It also fails if reading a sample changes the data that
    the dataset stores.

    Args:
        dataset: A map-style dataset with at least one sample.
        collate: Any collate function, or any other value that `make_loader` takes as `collate`.
        batch_size: The largest batch to try.
        examples: The number of random batches to try.
        round_trip: Also check that each batch still holds its samples' values. padcollate's results
            must unbind to the samples. A plain tensor that holds a sample unchanged in a batch of
            one must also do so in a larger batch, and a sample's fields must share a row. Pass
            False if the collate function is meant to change the values.
        seed: The seed for the random batches.
    """
    __tracebackhide__ = True
    function, batch_size = as_collate(collate), check_int("batch_size", batch_size)
    check_reads_change_nothing(dataset)
    report = scanned(dataset)
    special = notable_samples(report)
    faulty = {index: problem for problem in reversed(report.problems) for index in problem.indices}
    ordinary = next((index for index in range(len(dataset)) if index not in faulty), 0)
    failures: dict[tuple[int, ...], Exception] = {}

    # Cached, so that a dataset with random augmentation gives one answer for each batch.
    @functools.cache
    def tried(indices: tuple[int, ...]) -> bool:
        try:
            samples = [dataset[index] for index in indices]
            originals = copied(samples)
            batch = function(samples)
            originals = [sample for sample in originals if sample is not None]
            if round_trip and originals:
                _check_results(originals, batch, function)
                _check_tensors(originals, batch, lambda few: function(copied(few)))
        except Exception as error:
            failures[indices] = error
        return indices in failures

    def fails(indices: list[int]) -> bool:
        return tried(tuple(indices))

    failing = next(filter(fails, _planned(special, ordinary, len(dataset), batch_size)), None)
    if failing is None:
        failing = find_failing(
            index_lists(len(dataset), special, batch_size), fails, examples, seed
        )
    if failing is None:
        return
    failing = shrunk(failing, fails)
    error = failures[tuple(failing)]
    cause = str(error) if isinstance(error, Broken) else f"{type(error).__name__}: {error}"
    lines = [f"Collating dataset indices {failing} fails: {cause}"]
    lines += [
        f"Index {index} is unusual. {faulty[index].message.splitlines()[0]}"
        for index in failing
        if index in faulty
    ]
    raise AssertionError("\n".join(lines)) from error


def _planned(special: list[int], ordinary: int, total: int, batch_size: int) -> Iterator[list[int]]:
    yield from ([index] for index in [*special, ordinary])
    if batch_size > 1:
        for index in special:
            if index != ordinary:
                yield from ([ordinary, index], [index, ordinary])
        yield from map(list, permutations(special[:_PAIRED], 2))
        yield list(range(min(total, batch_size)))


def _check_results(samples: list[Sample], batch: Batch, collate: Any) -> None:
    """Check that each padded, ragged or packed field unbinds to the field of the same name."""
    altered = _altered(collate, samples)
    for path, result in leaves(batch):
        if isinstance(result, RESULTS) and path not in altered:
            found = [_at(sample, path) for sample in samples]
            if isinstance(result, MaybeBatch) or all(found):
                check_unbinds(result, [f[0] if f else None for f in found], path_label(path))


def _at(sample: Sample, path: FieldPath) -> list[Any]:
    """The value at `path` in a list, which is empty if there is none."""

    def enter(at: FieldPath, value: Any) -> bool:
        return len(at) < len(path) and at == path[: len(at)] and walk.in_sample(at, value)

    return [value for at, value in walk.leaves(sample, enter) if at == path]


def _altered(collate: Any, samples: list[Sample]) -> set[FieldPath]:
    """The fields whose rule was asked to change the values."""
    if not isinstance(collate, Collate):
        return set()
    return {column.path for column in ruled_columns(collate, samples) if alters_values(column.rule)}


def _check_tensors(
    samples: list[Sample], batch: Batch, collate: Callable[[list[Sample]], Batch]
) -> None:
    """Check that a tensor which preserves each sample alone also preserves it in a batch.

    This finds casts, broadcasts and lost samples in any collate function, however it names its
    output. It may reorder the samples, if it moves all their fields together.
    """
    tensors = {p: v.detach().cpu().to_dense() for p, v in leaves(batch) if _has_rows(v)}
    if len(samples) < 2 or not tensors:
        return
    alone = [dict(leaves(collate([sample]))) for sample in samples]
    fields = list(map(dict, map(walk.leaves, samples)))
    # The rows that each sample may be in, by the fields seen so far.
    places = [set(range(len(samples))) for _ in samples]
    for source in fields[0]:
        values = _telling_values(fields, source)
        for path, tensor in tensors.items():
            keeps_each_alone = all(_is_alone(own.get(path), v) for own, v in zip(alone, values))
            if values and keeps_each_alone:
                _narrow_places(places, tensor, values, source)


def _telling_values(fields: list[dict[FieldPath, Any]], source: FieldPath) -> list[Tensor]:
    """Every sample's array in this field, or nothing if they could not tell the samples apart."""
    values = [value for found in fields if (value := as_array(found.get(source))) is not None]
    # Equal numbers could match some output, such as a row number, by chance.
    are_equal_numbers = len({value.item() for value in values if not value.ndim}) == 1
    if len(values) < len(fields) or are_equal_numbers:
        return []
    return values


def _narrow_places(
    places: list[set[int]], tensor: Tensor, values: list[Tensor], source: FieldPath
) -> None:
    if len(tensor) < len(values):
        raise Broken(f"{len(values)} samples went in, and {len(tensor)} came out")
    for position, value in enumerate(values):
        rows = {row for row in range(len(tensor)) if holds_padded(tensor[row], value)}
        places[position] &= rows
        if not places[position]:
            fault = "is not in its sample's row" if rows else "was cast, broadcast or cut"
            where = f"{path_label(source)} of batch position {position}"
            raise Broken(f"{where}, {brief(value)}, {fault}")


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and not value.is_nested


def _is_alone(output: Any, value: Tensor) -> bool:
    tensor = as_array(output) if isinstance(output, Tensor) else None
    return tensor is not None and tensor.shape[:1] == (1,) and holds_padded(tensor[0], value)
