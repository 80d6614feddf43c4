"""`assert_worker_safe`: run real DataLoaders, and compare what their workers give."""

import functools
import pickle
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, get_worker_info

from padcollate._util.checks import check_int, check_positive
from padcollate.check.scan import is_map_style
from padcollate.loading.make_loader import CollateSpec, as_collate
from padcollate.streams.datasets import Stream
from padcollate.structure.kinds import Sample
from padcollate.structure.walk import path_label
from padcollate.testing.compare import alike, digest, leaves, pickled_copy
from padcollate.testing.stored_data import check_reads_change_nothing, generators

# By field or stored generator, and then by worker: a digest for each batch.
Traces = dict[str, list[list[bytes]]]
# By field: its value in each batch of the first pass.
Values = dict[str, list[Any]]

_PASSES = 4
_BATCHES = 8
_BATCH_SIZE = 4
_STREAM_ITEMS = 2000
# Fewer changes than this could match between two workers by luck.
_EVIDENCE = 4
_RANDOM_FIX = (
    "Draw from the global torch, NumPy or random generator, which a DataLoader seeds for each "
    "worker and epoch, or reseed yours in worker_init_fn from get_worker_info().seed."
)


def assert_worker_safe(
    dataset: Any,
    collate: CollateSpec = None,
    *,
    num_workers: int = 2,
    timeout: float = 60.0,
    start_methods: Sequence[str] | None = None,
    worker_init_fn: Callable[[int], None] | None = None,
) -> None:
    """Assert that DataLoader workers give the same data as the main process would.

    It runs real DataLoaders, and raises `AssertionError` unless all of this holds. The dataset and
    the collate function can be pickled. Data that is not random equals that of a run without
    workers. Random data differs between workers and between epochs. An iterable dataset yields each
    item once. Reading a sample does not change the data that the dataset stores.

    It reads 32 samples, or an iterable dataset's first few thousand.

    Args:
        dataset: A map-style or iterable dataset.
        collate: Any collate function, or any other value that `make_loader` takes as `collate`.
        num_workers: The number of worker processes, at least 2.
        timeout: The longest time to wait for a batch, in seconds.
        start_methods: The multiprocessing start methods to try. The default is fork and spawn,
            where the system has them.
        worker_init_fn: The `worker_init_fn` that you give to your own DataLoader.
    """
    __tracebackhide__ = True
    function = as_collate(collate)
    if start_methods is None:
        start_methods = ["spawn"] if sys.platform == "win32" else ["fork", "spawn"]
    # The run without workers uses copies, and so leaves the user's objects as they are.
    copies = pickled_copy("The dataset", dataset), pickled_copy("The collate function", function)
    # Check now, since Python can block forever when it sends a large object to a dead worker.
    is_interactive = not hasattr(sys.modules["__main__"], "__file__")
    if is_interactive and set(start_methods) != {"fork"} and b"__main__" in pickle.dumps(copies):
        raise AssertionError(
            "The dataset or collate function is defined in a notebook or prompt, where a spawned "
            'worker cannot find it. Move it to a module, or pass start_methods=["fork"].'
        )
    options: dict[str, Any] = {
        "num_workers": check_int("num_workers", num_workers, least=2),
        "timeout": check_positive("timeout", timeout),
        "worker_init_fn": worker_init_fn,
    }
    check_reads_change_nothing(pickled_copy("The dataset", dataset))
    if not is_map_style(dataset):
        alone, again = (_read_stream(*copies)[0] for _ in range(2))
        for method in start_methods:
            shares = _read_stream(dataset, function, multiprocessing_context=method, **options)
            _check_stream(alone, again, list(shares.values()), method)
        return
    baseline = _read_indices(*copies)
    for method in start_methods:
        options["multiprocessing_context"] = method
        traces, values = _read_indices(dataset, function, **options)
        _check_workers_differ(traces, dataset, method)
        if method == start_methods[0] and _random_traces(traces):
            _check_epochs_differ(traces, _read_indices(dataset, function, **options)[0], method)
        _check_same_data(*baseline, traces, values, method)


def _load(dataset: Any, collate: Any, **options: Any) -> Iterator[Any]:
    """What `_witness` gives for each batch of a DataLoader with these options."""
    witness = functools.partial(_witness, collate, not is_map_style(dataset))
    try:
        yield from DataLoader(dataset, collate_fn=witness, **options)
    except Exception as error:
        fault = "fails without workers"
        if method := options.get("multiprocessing_context"):
            fault = f"fails with workers under {method}"
        if "DataLoader timed out" in str(error):
            fault = f"hangs (no batch in {options.get('timeout')} s) with workers under {method}"
        raise AssertionError(f"Loading {fault}: {type(error).__name__}: {error}") from error


def _witness(collate: Any, is_stream: bool, samples: list[Sample]) -> tuple[int, Any, Any]:
    """Collate. Give the worker, the batch, and digests of a stream's samples or of generators.

    It wraps the collate function, so that `get_worker_info().dataset` stays the user's own.
    """
    info = get_worker_info()
    worker = info.id if info else 0
    if is_stream:
        digests = list(map(digest, samples))
        return worker, collate(samples), digests
    batch = collate(samples)
    # A stored generator's state shows duplication even where other randomness hides it.
    states = [*generators(info and info.dataset, "dataset"), *generators(collate, "collate")]
    return worker, batch, {name: digest(state) for name, state in states}


def _read_indices(dataset: Any, collate: Any, **options: Any) -> tuple[Traces, Values]:
    """Have each worker read the same few batches, several times over."""
    workers = options.get("num_workers", 1)
    spread = np.linspace(0, len(dataset) - 1, _BATCHES * _BATCH_SIZE).round().astype(int)
    # Batches go to the workers in turn.
    order = np.repeat(np.tile(spread.reshape(_BATCHES, -1), (_PASSES, 1)), workers, 0).tolist()
    traces: Traces = defaultdict(lambda: [[] for _ in range(workers)])
    values: Values = defaultdict(list)
    loaded = _load(dataset, collate, batch_sampler=order, **options)
    for number, (worker, batch, states) in enumerate(loaded):
        for path, leaf in leaves(batch):
            traces[path_label(path)][worker].append(digest(leaf))
            if number < _BATCHES * workers:
                values[path_label(path)].append(leaf)
        for name, state in states.items():
            traces[name][worker].append(state)
    return traces, values


def _read_stream(dataset: Any, collate: Any, **options: Any) -> dict[int, list[bytes]]:
    """By worker, a digest for each of a stream's first samples."""
    batch_size = None if isinstance(dataset, Stream) else _BATCH_SIZE
    # Read more with workers, so that a stream that is longer with workers is detected.
    limit = _STREAM_ITEMS * (2 if options else 1)
    shares: dict[int, list[bytes]] = defaultdict(list)
    for worker, _, digests in _load(dataset, collate, batch_size=batch_size, **options):
        shares[worker] += digests
        if sum(map(len, shares.values())) > limit:
            break
    return shares


def _changes(trace: list[bytes]) -> int:
    """How often a batch differs from the same batch a pass earlier."""
    return sum(a != b for a, b in zip(trace, trace[len(trace) // _PASSES :]))


def _random_traces(traces: Traces) -> Traces:
    return {name: own for name, own in traces.items() if max(map(_changes, own)) >= _EVIDENCE}


def _check_workers_differ(traces: Traces, dataset: Any, method: str) -> None:
    for name, by_worker in _random_traces(traces).items():
        if any(first == second for first, second in combinations(by_worker, 2)):
            stored = " and ".join(found for found, _ in generators(dataset, "dataset"))
            culprits = f"Each worker has a copy of {stored}. " if stored else ""
            raise AssertionError(
                f"Randomness is duplicated between workers under {method}: {name} changed from "
                f"read to read, but in the same way in every worker. {culprits}{_RANDOM_FIX}"
            )


def _check_epochs_differ(traces: Traces, next_epoch: Traces, method: str) -> None:
    for name, by_worker in _random_traces(traces).items():
        if next_epoch[name][0] == by_worker[0]:
            raise AssertionError(
                f"Randomness is duplicated between epochs under {method}: {name} took the "
                f"same values each time the workers started. {_RANDOM_FIX}"
            )


def _check_same_data(
    traces_alone: Traces, values_alone: Values, traces: Traces, values: Values, method: str
) -> None:
    if values.keys() != values_alone.keys():
        raise AssertionError(f"Batches have different fields with workers ({method}) than without.")
    for name, alone in values_alone.items():
        is_random = any(map(_changes, traces[name] + traces_alone[name]))
        wanted = [value for value in alone for _ in traces[name]]
        if not is_random and not alike(wanted, values[name]):
            raise AssertionError(
                f"The data differs between 0 and {len(traces[name])} workers ({method}) in {name}, "
                "although it is not random. Look for state that workers share or lose, such as an "
                "open file, or a cast that default_collate makes only in a worker."
            )


def _check_stream(
    alone: list[bytes], again: list[bytes], shares: list[list[bytes]], method: str
) -> None:
    """Compare the workers' `shares` with two readings without workers."""
    fix = "Split it with get_worker_info(), or wrap its source in BucketStream."
    wanted, got = Counter(alone), Counter(item for share in shares for item in share)
    is_read_in_part = len(alone) > _STREAM_ITEMS
    if is_read_in_part:
        for first, second in combinations(shares, 2):
            common = min(len(first), len(second))
            if len(set(first[:common])) > 1 and first[:common] == second[:common]:
                raise AssertionError(
                    f"Stream items are duplicated between workers under {method}: two workers give "
                    f"the same first {common:,}. {fix}"
                )
    elif got.total() != len(alone):
        fault, bound = ("duplicated", "at least") if got.total() > len(alone) else ("lost", "only")
        raise AssertionError(
            f"Stream items are {fault} between workers under {method}: {len(alone):,} "
            f"are read without workers, and {bound} {got.total():,} with them. {fix}"
        )
    elif wanted == Counter(again) and got != wanted:
        raise AssertionError(
            f"Stream items are duplicated or changed between workers under {method}: "
            f"{(wanted - got).total():,} of {len(alone):,} are missing. {fix}"
        )
