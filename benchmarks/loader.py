"""What a loader's seeding and its state cost."""

import json
import time
from collections import deque
from typing import Any

import numpy as np
import torch

import padcollate as pc
from benchmarks import data, report
from benchmarks.measure import race
from benchmarks.revision import RELEASE, package_at

MANY = 10**7


def _epochs() -> None:
    title = f"An epoch of 200 batches of 32 token rows, against commit {RELEASE}"
    report.table(title, "Samples", "Batches", "Workers", "Time", "Time / its time", "Target")
    lengths = np.random.default_rng(0).integers(20, 200, 6400)
    datasets = {
        "Tensors": [torch.randint(30_000, (length,)) for length in lengths],
        "Dicts of lists": [{"input_ids": list(range(length)), "label": 1} for length in lengths],
    }
    with package_at(RELEASE) as before:
        for name, dataset in datasets.items():
            for kind, known in (("Random", None), ("Bucketed", lengths)):
                for workers in (0, 1):
                    options = {"lengths": known, "shuffle": True, "num_workers": workers}
                    loaders = {
                        "now": pc.make_loader(dataset, batch_size=32, **options),
                        "before": before.make_loader(dataset, batch_size=32, **options),
                    }
                    works = {key: lambda x=x: deque(x, maxlen=0) for key, x in loaders.items()}
                    times = race(works, rounds=31)
                    share = times["now"] / times["before"]
                    figures = report.seconds(times["now"]), report.ratio(share)
                    verdict = report.verdict("at most 1.15x", share <= 1.15)
                    report.row(name, kind, str(workers), *figures, verdict)


def _timed(work: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def _states() -> None:
    columns = ("State", "Megabytes", "Target", "Time", "Time / planning", "Target")
    report.table(f"The state of {MANY:,} samples, in the middle of an epoch", *columns)
    lengths = data.many_lengths(MANY)

    def started(budget: int, state: Any = None) -> tuple[Any, Any]:
        loader = pc.make_loader(range(MANY), len, lengths=lengths, budget=budget, shuffle=True)
        if state:
            loader.load_state_dict(state)
        next(batches := iter(loader))
        return loader, batches

    def measured(name: str) -> Any:
        deque(zip(range(100), batches), maxlen=0)
        seconds, state = _timed(loader.state_dict)
        size, share = len(json.dumps(state)) / 1e6, seconds / planning
        small, quick = report.verdict("under 2", size < 2), report.verdict("under 0.1", share < 0.1)
        report.row(name, f"{size:.2f}", small, report.seconds(seconds), f"{share:.3f}", quick)
        return state

    planning, (loader, batches) = _timed(lambda: started(3_200_000))
    measured("The first")
    state = measured("100 steps later")
    loader, batches = started(1_600_000, state)
    measured("After a resume with another budget")


def run() -> None:
    _epochs()
    _states()
