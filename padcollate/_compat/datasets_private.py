"""What a streaming table of the `datasets` library does not tell in public. Tests pin both."""

from typing import Any


def node_count(table: Any) -> int | None:
    """The `world_size` that `split_dataset_by_node` was given: 0 if never, or None if unknown."""
    if not hasattr(table, "_distributed"):
        return None
    return int(table._distributed.world_size) if table._distributed else 0


def has_shuffle_buffer(table: Any) -> bool:
    """Whether the table, or one that it mixes in, holds samples that its state leaves out."""
    steps: list[Any] = [getattr(table, "_ex_iterable", None)]
    while steps:
        step = steps.pop()
        if type(step).__name__ == "BufferShuffledExamplesIterable":
            return True
        steps += getattr(step, "ex_iterables", [])
        if hasattr(step, "ex_iterable"):
            steps.append(step.ex_iterable)
    return False
