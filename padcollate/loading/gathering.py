"""Gather every rank's outputs, and put them in the dataset's order."""

import io
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from padcollate.loading.meeting import meeting_for
from padcollate.sampling import restoring
from padcollate.sampling.schedule import Schedule
from padcollate.streams.exchange import deserialized


def restored_on_ranks(schedule: Schedule, outputs: Any) -> Any:
    place = schedule.ranks.place()
    if place.rank is None or place.world_size == 1:
        return restoring.restored(schedule, outputs)
    restoring.check_is_fixed(schedule)
    steps = schedule.steps(0)
    if schedule.ranks.fills:
        outputs = restoring.as_sequence(outputs)
        if len(outputs) == len(steps.plan.indices):  # gather_for_metrics has gathered them
            return restoring.in_order(schedule, steps.samples(), outputs)
    meeting = meeting_for(place)
    if meeting is None:
        raise ValueError(
            f"restore_order needs the outputs of all {place.world_size} ranks, and there is no "
            "process group of those. Call torch.distributed.init_process_group first."
        )
    meeting.agree({"the call": "restore_order", "the digest of the batches": steps.digest})

    shares = dict(_gathered(place.rank, schedule, outputs))
    orders = [steps.plan.reordered(column[column >= 0]).indices for column in steps.numbers.T]
    parts = [deserialized(shares[rank])[: len(order)] for rank, order in enumerate(orders)]
    joined = _joined([part for part, order in zip(parts, orders) if len(order)] or parts[:1])
    return restoring.in_order(schedule, np.concatenate(orders), joined)


def _gathered(rank: int, schedule: Schedule, outputs: Any) -> list[tuple[int, bytes]]:
    """Each process's rank and outputs. If any has the wrong outputs, all raise."""
    own: bytes | Exception
    try:
        outputs = restoring.as_sequence(outputs)
        steps = schedule.steps(0)
        batches = map(schedule.indices_of(steps), schedule.own(steps))
        restoring.check_count(schedule, outputs, sum(map(len, batches)))
        torch.save(
            outputs.detach() if isinstance(outputs, torch.Tensor) else outputs, data := io.BytesIO()
        )
        own = data.getvalue()
    except Exception as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        own = kind(f"On rank {dist.get_rank()}: {error}")
    gathered: list[Any] = [None] * dist.get_world_size()
    # Gloo writes its results from another thread, which is not in inference mode.
    with torch.inference_mode(False):
        dist.all_gather_object(gathered, (rank, own))
    for _, share in gathered:
        if isinstance(share, Exception):
            raise share
    return gathered


def _joined(parts: list[Any]) -> Any:
    if any(isinstance(part, list) for part in parts):
        return [output for part in parts for output in part]
    if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
        raise ValueError(
            f"The ranks' outputs have the shapes {sorted(shapes)}, and cannot be one tensor. Pass "
            "a list, with each sample's output at its own length."
        )
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(parts)
    return np.concatenate(parts)
