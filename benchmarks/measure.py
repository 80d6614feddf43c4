"""Time contenders in turn, and measure peak memory."""

import gc
import multiprocessing
import random
import re
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

OURS = "padcollate"

_SHORTEST_TURN = 0.02


def race(contenders: Mapping[str, Callable[[], Any]], rounds: int = 15) -> dict[str, float]:
    """The median seconds for one call of each, over rounds in which each takes a turn."""
    calls = {}
    for name, work in contenders.items():
        first = _time(work, 1)
        calls[name] = 1 if first > 1 else max(1, round(_SHORTEST_TURN / _time(work, 1)))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    names = list(contenders)
    order = random.Random(0)
    for _ in range(rounds):
        gc.collect()
        # Shuffled, so that none always finds the cache as one particular rival left it.
        for name in order.sample(names, len(names)):
            times[name].append(_time(contenders[name], calls[name]))
    return {name: statistics.median(taken) for name, taken in times.items()}


def _time(work: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def footprint(
    prepare: Callable[..., Callable[[], Any]], *arguments: Any
) -> tuple[float, float, Any]:
    """In a new process, run what `prepare` returns: its seconds, added peak MB and result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_footprint, prepare, arguments).result()


def _footprint(prepare: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[float, float, Any]:
    import torch

    torch.set_num_threads(1)
    work = prepare(*arguments)
    before = reset_peak()
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, peak() - before, result


def reset_peak() -> float:
    """Linux only. Gives the megabytes in use now."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    return peak()


def peak() -> float:
    found = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6
