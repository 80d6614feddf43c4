"""`assert_collates`."""

import functools
from collections.abc import Iterator
from itertools import permutations
from typing import Any

from padcollate._util.checks import check_int
from padcollate.check.refusals import copied
from padcollate.loading.make_loader import CollateSpec, as_collate
from padcollate.testing.round_trip import Broken, check_results, check_tensors
from padcollate.testing.search import find_failing, shrunk
from padcollate.testing.stored_data import check_reads_change_nothing
from padcollate.testing.strategies import index_lists, notable, scanned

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
    special = notable(report)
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
                check_results(originals, batch, function)
                check_tensors(originals, batch, lambda few: function(copied(few)))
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
