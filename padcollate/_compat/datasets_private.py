"""What a streaming table of the `datasets` library does not tell in public. Tests pin both."""

from typing import Any


def is_split_by_node(table: Any) -> bool:
    """Whether the table came from `split_dataset_by_node`. True if that cannot be told."""
    return getattr(table, "_distributed", True) is not None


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
