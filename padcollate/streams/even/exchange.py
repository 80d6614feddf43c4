"""What the ranks send each other: a number each, a batch, or an error."""

import contextlib
import io
import pickle
import traceback
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from padcollate.errors import CollateError
from padcollate.structure.kinds import Batch

# A rank's message is one integer: its step, above this many bits for its value.
_VALUE_BITS = 32
_FAILED = (1 << _VALUE_BITS) - 1
_STEP_BITS = 31
_STEP_MASK = (1 << _STEP_BITS) - 1

# One gloo group serves every loop of a job, since each group opens a socket to every rank.
_shared_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def place_in(group: Any) -> tuple[int, int]:
    """This process's rank in the group, or in the whole job, and the number of ranks."""
    if not dist.is_available() or not dist.is_initialized():
        return 0, 1
    return dist.get_rank(group), dist.get_world_size(group)


def check_group(group: Any) -> None:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a process group that this rank is in, not {group!r:.60}. Make it with "
            'dist.new_group(ranks, backend="gloo").'
        )
    if "gloo" not in (backend := dist.get_backend(group)):
        raise ValueError(
            f"Batches travel between CPUs, so group must use gloo, and it uses {backend}. Make "
            'another with dist.new_group(ranks, backend="gloo").'
        )


class Exchange:
    """Gloo keeps this off the GPU, so that no step waits for the model's kernels."""

    def __init__(self, group: Any) -> None:
        if group is None:
            if dist.group.WORLD not in _shared_groups:
                _shared_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
            group = _shared_groups[dist.group.WORLD]
        self._group = group
        self.rank, self.size = place_in(group)
        # Gloo writes them from another thread, which is not in inference mode.
        with torch.inference_mode(False):
            self._summary = torch.zeros(1, dtype=torch.int64, device="cpu")
            self._messages = torch.zeros(self.size, dtype=torch.int64, device="cpu")

    def gather(self, step: int, value: int | Exception) -> list[int]:
        """Every rank's value. If any gave an exception, all raise it."""
        number = _FAILED if isinstance(value, Exception) else value
        if self._all_gave_one(step, number):
            return [1] * self.size
        self._messages.zero_()
        self._messages[self.rank] = step << _VALUE_BITS | number
        dist.all_reduce(self._messages, group=self._group)
        values: list[int] = (self._messages - (step << _VALUE_BITS)).tolist()
        if min(values) < 0 or max(values) > _FAILED:
            raise RuntimeError(
                "The ranks are at different steps of the loop. All of them must leave the loop "
                "at the same step, and load states that were saved at the same step."
            )
        if _FAILED in values:
            self._raise_everywhere(values.index(_FAILED), value)
        return values

    def send(self, data: bytes, rank: int) -> None:
        dist.send_object_list([data], dist.get_global_rank(self._group, rank), self._group)

    def receive(self, rank: int) -> Batch:
        box: list[Any] = [None]
        dist.recv_object_list(box, dist.get_global_rank(self._group, rank), self._group)
        return deserialized(box[0])

    def _all_gave_one(self, step: int, number: int) -> bool:
        """The usual step is settled by one integer, which gloo reduces twice as fast as two.

        It holds the step beside its complement, so any other step or number sets another bit.
        """
        own = (step & _STEP_MASK) << _STEP_BITS | (~step & _STEP_MASK)
        self._summary.fill_(own if number == 1 else -1)
        dist.all_reduce(self._summary, dist.ReduceOp.BOR, self._group)
        return self._summary.item() == own

    def _raise_everywhere(self, failed: int, own: int | Exception) -> NoReturn:
        box: list[Any] = [_packed(own) if isinstance(own, Exception) else None]
        source = dist.get_global_rank(self._group, failed)
        dist.broadcast_object_list(box, source, self._group)
        if isinstance(own, Exception):
            raise own
        data, text = box[0]
        origin = RuntimeError(f"The loader of rank {source} failed:\n{text}")
        if data is None:
            raise origin
        raise pickle.loads(data) from origin


def serialized(batch: Batch) -> bytes:
    """What `send` takes."""
    data = io.BytesIO()
    try:
        torch.save(batch, data)
    except Exception as error:
        raise CollateError(
            f"even_steps cannot send a batch to a rank that has run out: {error}. Leave whatever "
            "cannot be pickled out of the batch."
        ) from error
    return data.getvalue()


def deserialized(data: bytes) -> Any:
    """What another rank has written with `torch.save`."""
    return torch.load(io.BytesIO(data), map_location=_on_own_device, weights_only=False)


def _on_own_device(storage: Any, location: str) -> Any:
    """A batch that was on the sender's GPU belongs on the receiver's current one."""
    device_type = location.partition(":")[0]
    return torch.serialization.default_restore_location(storage, device_type)


def _packed(error: Exception) -> tuple[bytes | None, str]:
    """The error's pickle, if that loads, and its traceback."""
    text = "".join(traceback.format_exception(error))
    with contextlib.suppress(Exception):
        data = pickle.dumps(error)
        pickle.loads(data)
        return data, text
    return None, text
