"""What a table of `datasets` does not offer in public. Tests pin all of it."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

_NAMES = ("_distributed", "_epoch", "_ex_iterable")


def node_count(table: Any) -> int:
    """The `world_size` that `split_dataset_by_node` was given, or 0 if it was never called."""
    _check(table)
    if table._distributed:
        return int(table._distributed.world_size)
    return 0


def copied(table: Any) -> Any:
    """A table with its own epoch and state. The epoch of any other copy is in shared memory."""
    _check(table)
    copy = object.__new__(type(table))
    vars(copy).update(vars(table), _epoch=table.epoch)
    return copy


def as_node(table: Any, node: int, nodes: int) -> Any:
    """A copy of the table that is split for this node, however it was split before."""
    copy = copied(table)
    if table._distributed:
        copy._distributed = type(table._distributed)(
            **vars(table._distributed) | {"rank": node, "world_size": nodes}
        )
    elif nodes > 1:
        copy._distributed = sys.modules["datasets.iterable_dataset"].DistributedConfig(node, nodes)
    return copy


def shuffle_seeds(table: Any) -> list[str]:
    """The generator of each call of `shuffle`, also in the tables that this one mixes in."""
    shuffles = [step for step in _steps(_last_step(table)) if _is_a(step, "BufferShuffled")]
    return [repr(step.generator.bit_generator.state["state"]) for step in shuffles]


def counts_rows(table: Any) -> bool:
    """Whether it has `skip`, `take` or `with_indices`, which count anew in each share of it."""
    return any(_is_a(s, "Skip", "Take") or _has_indices(s) for s in _steps(_last_step(table)))


def rows_depend_on_epoch(table: Any) -> bool:
    """Whether it counts rows whose order changes, so that `skip` would leave others out."""
    for step in _steps(_last_step(table)):
        if _has_indices(step):
            return True
        if _is_a(step, "Skip", "Take") and any(hasattr(s, "shift_rngs") for s in _steps(step)):
            return True
    return False


def _has_indices(step: Any) -> bool:
    return bool(getattr(step, "with_indices", False))


def _is_a(step: Any, *kinds: str) -> bool:
    return type(step).__name__.removesuffix("ExamplesIterable") in kinds


def _last_step(table: Any) -> Any:
    _check(table)
    return table._ex_iterable


def _steps(last: Any) -> Iterator[Any]:
    """This step, and all that it reads from."""
    steps = [last]
    while steps:
        yield (step := steps.pop())
        steps += getattr(step, "ex_iterables", [])
        if hasattr(step, "ex_iterable"):
            steps.append(step.ex_iterable)


def _check(table: Any) -> None:
    if missing := [name for name in _NAMES if not hasattr(table, name)]:
        raise RuntimeError(
            f"padcollate needs IterableDataset.{missing[0]}, which this version of datasets does "
            "not have. Upgrade both."
        )


def stored_rows(table: Any) -> Any:
    """Where the rows of a table on disk lie after select, shuffle or filter. None if in order."""
    if table._indices is None:
        return None
    return np.asarray(table._indices.column(0))
