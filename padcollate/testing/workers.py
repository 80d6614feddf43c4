"""`assert_worker_safe`."""

import multiprocessing
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import combinations
from typing import Any

from padcollate._util.checks import check_int, check_positive
from padcollate.check.scan import is_map_style
from padcollate.loading.make_loader import CollateSpec, as_collate
from padcollate.testing.compare import alike
from padcollate.testing.stored_data import check_reads_change_nothing
from padcollate.testing.worker_runs import PASSES, LoaderRun, Runner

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
        start_methods = [
            m for m in ("fork", "spawn") if m in multiprocessing.get_all_start_methods()
        ]
    spawns = any(method != "fork" for method in start_methods)
    # The run without workers uses copies, and so leaves the user's objects as they are.
    copies = _copy("dataset", dataset, spawns), _copy("collate function", function, spawns)
    workers = check_int("num_workers", num_workers, least=2)
    runner = Runner(dataset, function, workers, check_positive("timeout", timeout), worker_init_fn)
    check_reads_change_nothing(_copy("dataset", dataset, spawns))
    alone = Runner(*copies, 0, 0, None)
    baseline = alone.run(None)
    for method in start_methods:
        run = runner.run(method)
        if is_map_style(dataset):
            again = (
                (lambda method=method: runner.run(method)) if method == start_methods[0] else None
            )
            _check_randomness(run, again, method)
            _check_same_data(baseline, run, method)
        else:
            _check_stream(baseline, alone.run(None), run, method)


def _copy(name: str, value: Any, spawns: bool) -> Any:
    try:
        data = pickle.dumps(value)
        copied = pickle.loads(data)
    except Exception as error:
        raise AssertionError(
            f"The {name} does not pickle, so workers cannot start on macOS or Windows: {error}. "
            "Define classes and functions at the top level, and open files inside __getitem__."
        ) from error
    # Check now, since Python can block forever when it sends a large object to a dead worker.
    if spawns and b"__main__" in data and not hasattr(sys.modules["__main__"], "__file__"):
        raise AssertionError(
            f"The {name} is defined in a notebook or prompt, where a spawned worker cannot find "
            'it. Move it to a module, or pass start_methods=["fork"].'
        )
    return copied


def _check_randomness(run: LoaderRun, again: Callable[[], LoaderRun] | None, method: str) -> None:
    """Every worker has read the same batches, several times over."""
    next_epoch = None
    for name in run.traces[0]:
        traces = [trace.get(name, []) for trace in run.traces.values()]
        changes = list(map(_changes, traces))
        if max(changes) >= _EVIDENCE:
            if any(first == second for first, second in combinations(traces, 2)):
                raise AssertionError(
                    f"Randomness is duplicated between workers under {method}: {name} changed from "
                    "read to read, but in the same way in every worker. "
                    f"{run.culprits}{_RANDOM_FIX}"
                )
            next_epoch = next_epoch or (again and again())
            if next_epoch and next_epoch.traces[0].get(name) == traces[0]:
                raise AssertionError(
                    f"Randomness is duplicated between epochs under {method}: {name} took the "
                    f"same values each time the workers started. {_RANDOM_FIX}"
                )


def _check_same_data(baseline: LoaderRun, run: LoaderRun, method: str) -> None:
    if run.fields.keys() != baseline.fields.keys():
        raise AssertionError(f"Batches have different fields with workers ({method}) than without.")
    for name, wanted in baseline.fields.items():
        traces = [trace.get(name, []) for trace in (*run.traces.values(), baseline.traces[0])]
        if not any(map(_changes, traces)) and not alike(wanted * len(run.traces), run.fields[name]):
            raise AssertionError(
                f"The data differs between 0 and {len(run.traces)} workers ({method}) in {name}, "
                "although it is not random. Look for state that workers share or lose, such as an "
                "open file, or a cast that default_collate makes only in a worker."
            )


def _changes(trace: list[bytes]) -> int:
    """How often a batch differs from the same batch a pass earlier."""
    return sum(a != b for a, b in zip(trace, trace[len(trace) // PASSES :]))


def _check_stream(baseline: LoaderRun, repeat: LoaderRun, run: LoaderRun, method: str) -> None:
    fix = "Split it with get_worker_info(), or wrap its source in BucketStream."
    wanted = Counter(baseline.items[0])
    got = Counter(item for items in run.items.values() for item in items)
    if baseline.ended and run.ended:
        if got.total() != wanted.total():
            fault = "duplicated" if got.total() > wanted.total() else "lost"
            raise AssertionError(
                f"Stream items are {fault} between workers under {method}: {wanted.total():,} "
                f"are read without workers, and {got.total():,} with them. {fix}"
            )
        if wanted == Counter(repeat.items[0]) and got != wanted:
            raise AssertionError(
                f"Stream items are duplicated or changed between workers under {method}: "
                f"{(wanted - got).total():,} of {wanted.total():,} are missing. {fix}"
            )
        return
    for first, second in combinations(run.items.values(), 2):
        common = min(len(first), len(second))
        if len(set(first[:common])) > 1 and first[:common] == second[:common]:
            raise AssertionError(
                f"Stream items are duplicated between workers under {method}: two workers give "
                f"the same first {common:,}. {fix}"
            )
    if baseline.ended:
        raise AssertionError(
            f"Stream items are duplicated between workers under {method}: {wanted.total():,} "
            f"are read without workers, and over {got.total() - 1:,} with them. {fix}"
        )
