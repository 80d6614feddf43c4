"""Put one output for each sample, in the order of the batches, back in the dataset's order."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from padcollate.results.base import Result, copied_to
from padcollate.sampling.schedule import Schedule


def restored(schedule: Schedule, outputs: Any) -> Any:
    order, skipped = _order(schedule), schedule.layout.skipped
    has_keys = hasattr(outputs, "keys")  # a dict or a DataFrame iterates over those
    is_array = isinstance(outputs, torch.Tensor | np.ndarray)
    if isinstance(outputs, Result | str) or has_keys or not isinstance(outputs, Iterable):
        raise TypeError(
            f"restore_order takes a list or a tensor, not a {type(outputs).__name__}. For padded "
            "outputs, extend one list with each batch's unbind()."
        )
    outputs = outputs if is_array else list(outputs)
    if len(outputs) != len(order):
        raise ValueError(
            f"There are {len(outputs):,} outputs for {len(order):,} samples in "
            f"{schedule.length():,} batches. Give one for each sample of one whole pass: join the "
            "batches' outputs with torch.cat, or with list.extend. A sample that the collate "
            "function leaves out needs a placeholder."
        )
    if not is_array:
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


def _order(schedule: Schedule) -> Any:
    """The dataset index of each sample, as one pass gives them."""
    if schedule.shuffling.drop_last:
        raise ValueError("restore_order needs an output for every sample. Remove drop_last=True.")
    if schedule.shuffling.shuffle:
        raise ValueError(
            "restore_order needs shuffle=False, so that every pass has the same order. Batches are "
            "then still grouped by length."
        )
    if (ranks := schedule.ranks.place().world_size) > 1:
        raise ValueError(
            f"restore_order needs one rank, and this sampler's batches are shared between {ranks}. "
            "Give each sample its index as a field, and sort the gathered outputs by that."
        )
    return schedule.steps(0).samples()
