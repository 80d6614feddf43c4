"""What a streaming table of `datasets` does not offer in public. Tests pin all of it."""

import sys
from collections.abc import Iterator
from typing import Any

_NAMES = ("_distributed", "_epoch", "_ex_iterable")


def node_count(table: Any) -> int:
    """The `world_size` that `split_dataset_by_node` was given, or 0 if it was never called."""
    _check(table)
    return int(table._distributed.world_size) if table._distributed else 0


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
    steps = _steps_named(table, "BufferShuffledExamplesIterable")
    return [repr(step.generator.bit_generator.state["state"]) for step in steps]


def skips_or_takes(table: Any) -> bool:
    """Whether `skip` or `take` was called, which choose other rows once shards are shared out."""
    return any(True for _ in _steps_named(table, "SkipExamplesIterable", "TakeExamplesIterable"))


def _steps_named(table: Any, *names: str) -> Iterator[Any]:
    _check(table)
    steps = [table._ex_iterable]
    while steps:
        step = steps.pop()
        if type(step).__name__ in names:
            yield step
        steps += getattr(step, "ex_iterables", [])
        if hasattr(step, "ex_iterable"):
            steps.append(step.ex_iterable)


def _check(table: Any) -> None:
    if missing := [name for name in _NAMES if not hasattr(table, name)]:
        raise RuntimeError(
            f"padcollate needs IterableDataset.{missing[0]}, which this version of datasets does "
            "not have. Upgrade both."
        )
