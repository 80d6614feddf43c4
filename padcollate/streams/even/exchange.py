"""What the ranks send each other: a short message each, a batch, or an error."""

import contextlib
import io
import pickle
import traceback
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from padcollate._compat import torch_private
from padcollate.errors import CollateError
from padcollate.structure.kinds import Batch

T = TypeVar("T")

# The bytes that every rank sends in a step, the first of which hold its message's size. A longer
# message takes a second round.
_ROOM, _SIZE = 2048, 8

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
    if "cpu:gloo" not in (backends := dist.get_backend_config(group)):
        raise ValueError(
            f"Batches travel between CPUs, so group must use gloo, and it uses {backends}. Make "
            'another with dist.new_group(ranks, backend="gloo").'
        )


class Exchange:
    """Gloo keeps this off the GPU, so that no step waits for the model's kernels."""

    def __init__(self, group: Any) -> None:
        if group is None:
            if dist.group.WORLD not in _shared_groups:
                timeout = torch_private.job_timeout()
                _shared_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timeout)
            group = _shared_groups[dist.group.WORLD]
        self._group = group
        self.rank, self.size = place_in(group)
        self._usual = _Rows(self.size, _ROOM)
        self._peers = list(range(self.size))

    def join_as(self, rank: int, ranks: int) -> None:
        """Where several processes read each share, go on with one process for each."""
        claims = self.gather(0, lambda: rank)
        readers = [[n for n, claim in enumerate(claims) if claim == r] for r in range(ranks)]
        if len(set(map(len, readers))) > 1:
            raise ValueError(
                f"The processes read the shares {claims!r:.80} of {ranks}, so some samples would "
                "come more often than others. Give each process its own data-parallel rank."
            )
        copy = readers[rank].index(self.rank)
        self._peers = [processes[copy] for processes in readers]
        self.rank, self.size = rank, ranks

    def gather(self, step: int, find: Callable[[], T]) -> list[T]:
        """What `find` gives on each rank. If it raises on any, all raise that."""
        try:
            own = pickle.dumps((step, find(), None))
        except Exception as error:
            self._all_bytes(pickle.dumps((step, None, _packed(error))))
            raise
        messages = list(map(pickle.loads, self._all_bytes(own)))
        for process, (their_step, _, failure) in enumerate(messages):
            if failure is not None:
                _raise_from(dist.get_global_rank(self._group, process), *failure)
            if their_step != step:
                raise RuntimeError(
                    "The ranks are at different steps of the loop. All of them must leave the loop "
                    "at the same step, and load states that were saved at the same step."
                )
        return [messages[process][1] for process in self._peers]

    def send(self, data: bytes, rank: int) -> None:
        dist.send_object_list([data], self._global_rank(rank), self._group)

    def receive(self, rank: int) -> Batch:
        box: list[Any] = [None]
        with torch.inference_mode(False):
            dist.recv_object_list(box, self._global_rank(rank), self._group)
        return deserialized(box[0])

    def _global_rank(self, rank: int) -> int:
        return dist.get_global_rank(self._group, self._peers[rank])

    def _all_bytes(self, own: bytes) -> list[bytearray]:
        sized = len(own).to_bytes(_SIZE, "little") + own
        rows = self._usual.swapped(sized, self._group)
        ends = [_SIZE + int.from_bytes(row[:_SIZE], "little") for row in rows]
        if max(ends) > _ROOM:
            rows = _Rows(len(rows), max(ends)).swapped(sized, self._group)
        return [row[_SIZE:end] for row, end in zip(rows, ends)]


class _Rows:
    """Room for some bytes to go from each process to each."""

    def __init__(self, processes: int, width: int) -> None:
        self._processes = processes
        self._width = width
        self._sent = bytearray(processes * width)
        self._received = bytearray(processes * width)
        # Gloo writes from another thread, which is not in inference mode.
        with torch.inference_mode(False):
            self._input = torch.frombuffer(self._sent, dtype=torch.uint8)
            self._output = torch.frombuffer(self._received, dtype=torch.uint8)

    def swapped(self, own: bytes, group: Any) -> list[bytearray]:
        """Gloo's `all_gather` passes round a ring, and takes three times as long as this."""
        width = self._width
        self._sent[:] = own[:width].ljust(width) * self._processes
        dist.all_to_all_single(self._output, self._input, group=group)
        return [self._received[n * width : (n + 1) * width] for n in range(self._processes)]


def serialized(batch: Batch) -> bytes:
    """What `send` takes."""
    data = io.BytesIO()
    try:
        torch.save(batch, data)
    except Exception as error:
        raise CollateError(
            f"padcollate cannot send a batch to a rank that has run out: {error}. Leave whatever "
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


def _raise_from(rank: int, data: bytes | None, text: str) -> NoReturn:
    origin = RuntimeError(f"The loader of rank {rank} failed:\n{text}")
    if data is None:
        raise origin
    raise pickle.loads(data) from origin
