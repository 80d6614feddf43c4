"""Run a real DataLoader, and record what each worker gave."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from padcollate.check.scan import is_map_style
from padcollate.streams.datasets import Stream
from padcollate.structure.kinds import Batch, Sample
from padcollate.structure.paths import path_label
from padcollate.testing.compare import digest, leaves

PASSES = 4

_BATCHES = 8
_BATCH_SIZE = 4
_STREAM_ITEMS = 2000
_SEARCH_DEPTH = 4
_SEARCH_WIDTH = 50


@dataclass
class LoaderRun:
    # By worker, then by field or stored generator: a digest for each batch.
    traces: dict[int, dict[str, list[bytes]]] = field(default_factory=dict)
    # By field: each worker's first pass, one worker after another.
    fields: dict[str, list[Any]] = field(default_factory=dict)
    # By worker: a digest for each sample of a stream.
    items: dict[int, list[bytes]] = field(default_factory=dict)
    ended: bool = True
    culprits: str = ""


@dataclass
class Runner:
    dataset: Any
    collate: Callable[[list[Sample]], Batch]
    workers: int
    timeout: float
    worker_init_fn: Callable[[int], None] | None

    def run(self, method: str | None) -> LoaderRun:
        where = f"with workers under {method}" if method else "without workers"
        try:
            return self._indexed(method) if is_map_style(self.dataset) else self._streamed(method)
        except Exception as error:
            hung = "DataLoader timed out" in str(error)
            fault = f"hangs (no batch in {self.timeout} s)" if hung else "fails"
            raise AssertionError(
                f"Loading {fault} {where}: {type(error).__name__}: {error}"
            ) from error

    def _indexed(self, method: str | None) -> LoaderRun:
        copies = max(self.workers, 1)
        spread = np.linspace(0, len(self.dataset) - 1, _BATCHES * _BATCH_SIZE).round().astype(int)
        # Batches go to the workers in turn, so each worker reads every one of these.
        order = np.repeat(np.tile(spread.reshape(_BATCHES, -1), (PASSES, 1)), copies, 0).tolist()
        run, first_pass = LoaderRun(), dict[int, list[dict[str, Any]]]()
        for worker, batch, _, states in self._loader(method, False, batch_sampler=order):
            parts = {path_label(path): leaf for path, leaf in leaves(batch)}
            trace = run.traces.setdefault(worker, {})
            for name, value in (*parts.items(), *states.items()):
                trace.setdefault(name, []).append(digest(value))
            if len(first_pass.setdefault(worker, [])) < _BATCHES:
                first_pass[worker].append(parts)
        for parts in (parts for batches in first_pass.values() for parts in batches):
            for name, leaf in parts.items():
                run.fields.setdefault(name, []).append(leaf)
        if stored := [name for name, _ in _generators(self.dataset, "dataset", 0)]:
            run.culprits = f"Each worker has a copy of {' and '.join(stored)}. "
        return run

    def _streamed(self, method: str | None) -> LoaderRun:
        run, count = LoaderRun(), 0
        batch_size = None if isinstance(self.dataset, Stream) else _BATCH_SIZE
        # Read more with workers, so that a stream that is longer with workers is detected.
        limit = _STREAM_ITEMS * (2 if method else 1)
        for worker, _, items, _ in self._loader(method, True, batch_size=batch_size):
            run.items.setdefault(worker, []).extend(items)
            count += len(items)
            if count > limit:
                run.ended = False
                break
        run.items.setdefault(0, [])
        return run

    def _loader(self, method: str | None, itemise: bool, **options: Any) -> DataLoader[Any]:
        return DataLoader(
            self.dataset,
            collate_fn=_Witness(self.collate, itemise),
            num_workers=self.workers,
            timeout=self.timeout,
            multiprocessing_context=method,
            worker_init_fn=self.worker_init_fn,
            **options,
        )


@dataclass
class _Witness:
    """Wraps the collate function, so that `get_worker_info().dataset` stays the user's own."""

    collate: Callable[[list[Sample]], Batch]
    itemise: bool

    def __call__(self, samples: list[Sample]) -> tuple[int, Any, list[bytes], dict[str, bytes]]:
        info = get_worker_info()
        items = [digest(sample) for sample in samples] if self.itemise else []
        batch = self.collate(samples)
        # A stored generator's state shows duplication even where other randomness hides it.
        found = [*_generators(info.dataset, "dataset", 0)] if info else []
        found += _generators(self.collate, "collate", 0)
        return info.id if info else 0, batch, items, {name: digest(state) for name, state in found}


def _generators(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """The name and state of each random generator that `value` stores."""
    if isinstance(value, np.random.Generator):
        yield name, repr(value.bit_generator.state)
    elif isinstance(value, np.random.RandomState | torch.Generator):
        yield name, value.get_state()
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        yield name, repr(value.getstate())
    elif depth < _SEARCH_DEPTH and not isinstance(value, type | type(random)):
        if isinstance(value, list | tuple):
            children = [(f"{name}[{i}]", item) for i, item in enumerate(value[:_SEARCH_WIDTH])]
        else:
            attributes = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            children = [
                (f"{name}.{k}", v) for _, (k, v) in zip(range(_SEARCH_WIDTH), attributes.items())
            ]
        for child_name, child in children:
            yield from _generators(child, child_name, depth + 1)
