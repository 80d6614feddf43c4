"""Put one output for each sample, in the order of the batches, back in the dataset's order."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from padcollate.results.base import Result, copied_to
from padcollate.sampling.lengths import Indices
from padcollate.sampling.schedule import Schedule


def restored(schedule: Schedule, outputs: Any) -> Any:
    """For a process that has seen every batch."""
    check_is_fixed(schedule)
    order, outputs = schedule.steps(0).samples(), as_sequence(outputs)
    check_count(schedule, outputs, len(order))
    return in_order(schedule, order, outputs)


def check_is_fixed(schedule: Schedule) -> None:
    if schedule.options.shuffle or schedule.options.drop_last:
        raise ValueError(
            "restore_order needs every sample, in the same order in every pass: give shuffle=False "
            "and no drop_last. Batches are then still grouped by length."
        )


def as_sequence(outputs: Any) -> Any:
    """A tensor, an array or a list."""
    has_keys = hasattr(outputs, "keys")  # a dict or a DataFrame iterates over those
    if isinstance(outputs, Result | str) or has_keys or not isinstance(outputs, Iterable):
        raise TypeError(
            f"restore_order takes a list or a tensor, not a {type(outputs).__name__}. For padded "
            "outputs, extend one list with each batch's unbind()."
        )
    if isinstance(outputs, torch.Tensor | np.ndarray):
        return outputs
    return list(outputs)


def check_count(schedule: Schedule, outputs: Any, samples: int) -> None:
    if len(outputs) != samples:
        raise ValueError(
            f"There are {len(outputs):,} outputs for {samples:,} samples in "
            f"{schedule.length():,} batches. Give one for each sample of one whole pass: join the "
            "batches' outputs with torch.cat, or with list.extend. A sample that the collate "
            "function leaves out needs a placeholder."
        )


def in_order(schedule: Schedule, order: Indices, outputs: Any) -> Any:
    """`order` has the dataset index of each output."""
    skipped = schedule.layout.skipped
    if isinstance(outputs, list):
        result = [None] * (len(order) + len(skipped))
        for index, output in zip(order.tolist(), outputs):
            result[index] = output
        return result
    if len(skipped):
        raise ValueError(
            f'oversized="skip" left out {len(skipped):,} samples, such as index {skipped[0]}, and '
            "a tensor cannot have gaps. Pass list(outputs) to get None for those, or use "
            'oversized="alone".'
        )
    places = np.argsort(order)
    if isinstance(outputs, np.ndarray):
        return outputs[places]
    return outputs[copied_to(torch.from_numpy(places), outputs.device)]
