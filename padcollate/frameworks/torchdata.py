"""The checkpoints of torchdata's `StatefulDataLoader`, and how it restores them."""

import sys
from collections.abc import Mapping
from typing import Any

from padcollate._compat import callers
from padcollate.frameworks.private import private


def is_checkpoint(state: Any) -> bool:
    return isinstance(state, Mapping) and ("_snapshot" in state or "_num_yielded" in state)


def sampler_state(checkpoint: Mapping[str, Any]) -> tuple[Any, int]:
    """The sampler's state in a checkpoint, and how many batches were given after it was taken.

    The state is None if the checkpoint lies between two epochs, and does not say which.
    """
    try:
        if "_snapshot" in checkpoint:  # it had workers
            snapshot, later = checkpoint["_snapshot"], checkpoint["_steps_since_snapshot"]
            state = snapshot["_main_snapshot"]["_sampler_iter_state"]
            given = snapshot["_snapshot_step"] + later
        else:
            state, given, later = checkpoint["_sampler_iter_state"], checkpoint["_num_yielded"], 0
        is_finished = checkpoint["_iterator_finished"]
    except (KeyError, TypeError) as error:
        raise ValueError(
            f"This StatefulDataLoader's checkpoint is not whole ({error!r}). Pass it as "
            "state_dict() gave it."
        ) from None
    if isinstance(state, Mapping) and "settings" in state:
        return state, int(later)
    if given and not is_finished:
        raise ValueError(
            f"This StatefulDataLoader's checkpoint says only that {given} batches were read, and "
            "not which samples they held. Finish the epoch with the code that saved it. Or leave "
            "it out (Accelerate keeps it in dl_state_dict.bin), and call loader.set_epoch(epoch) "
            "to start that epoch again."
        )
    return None, 0


def stream_states(checkpoint: Any) -> tuple[list[Any], int, int]:
    """Each worker's stream state in a checkpoint, the worker that is next, and the steps."""
    try:
        workers, turn, later = [checkpoint], 0, 0
        if snapshot := checkpoint.get("_snapshot"):
            saved = snapshot["_worker_snapshots"]
            workers = [saved[f"worker_{worker}"] for worker in range(len(saved))]
            turn = (snapshot["_last_yielded_worker_id"] + 1) % len(workers)
            later = checkpoint["_steps_since_snapshot"]
        states = [worker["fetcher_state"]["dataset_iter_state"] for worker in workers]
        steps = snapshot["_snapshot_step"] if snapshot else checkpoint["_num_yielded"]
    except (AttributeError, KeyError, TypeError):
        states = []
    if not states or not all(states) or later:
        raise ValueError(
            "This checkpoint does not hold a stream's place at its last batch. Finish the epoch "
            "with the StatefulDataLoader that saved it, or start one with set_epoch."
        )
    return states, turn, steps


def is_restoring_by_replay() -> bool:
    """Whether torchdata is restoring a state that holds only a count of batches.

    It skips that many only if the iterator has no `state_dict`, and otherwise starts again.
    """
    state = _restored("_StatefulSingleProcessDataLoaderIter", "load_state_dict", "state_dict")
    if not state or not state["_num_yielded"]:
        loop = getattr(
            sys.modules.get("torchdata.stateful_dataloader.worker"), "_worker_loop", None
        )
        state = (callers.locals_of(loop) or {}).get("worker_state")
    return bool(state and not state["fetcher_state"]["dataset_iter_state"])


def steps_since_snapshot() -> int:
    """How many batches torchdata, with workers, will skip after the state that it is restoring."""
    state = _restored("_StatefulMultiProcessingDataLoaderIter", "__init__", "next_iter_state")
    if state:
        return int(state["_steps_since_snapshot"])
    return 0


def _restored(kind: str, method: str, argument: str) -> Any:
    """The loader's state, if the caller runs inside this method of torchdata's."""
    module = sys.modules.get("torchdata.stateful_dataloader.stateful_dataloader")
    if module is None:
        return None
    names = callers.locals_of(getattr(private(module, kind), method))
    return names and names[argument]
