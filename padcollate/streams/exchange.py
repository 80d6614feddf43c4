"""Keep the ranks in step: they exchange a short message, and those with batches give to the rest.

Every rank works out who gives to whom from the same messages, so nothing need be negotiated.
"""

import contextlib
import io
import pickle
import traceback
from collections.abc import Callable
from typing import Any, Literal, NoReturn, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from padcollate._compat import torch_private
from padcollate.errors import CollateError
from padcollate.structure.kinds import Batch

T = TypeVar("T")

NO_BATCH: Any = object()

# What becomes of a last step with fewer batches than ranks.
Ending = Literal["fill", "drop", "uneven"]
# Gives this rank's next batch or `NO_BATCH`, and a note for all the ranks.
Read = Callable[[], tuple[Batch, Any]]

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


class Exchange:
    """Sends messages, batches and errors between ranks.

    Gloo keeps this off the GPU, so that no step waits for the model's kernels.
    """

    def __init__(self, group: Any) -> None:
        if group is None:
            if dist.group.WORLD not in _shared_groups:
                timeout = torch_private.job_timeout()
                _shared_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timeout)
            group = _shared_groups[dist.group.WORLD]
        self._group = group
        self.rank, self.size = place_in(group)
        self._processes = self.size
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
        rows = self._swapped(sized, _ROOM)
        ends = [_SIZE + int.from_bytes(row[:_SIZE], "little") for row in rows]
        if max(ends) > _ROOM:
            rows = self._swapped(sized, max(ends))
        return [row[_SIZE:end] for row, end in zip(rows, ends)]

    def _swapped(self, own: bytes, width: int) -> list[bytearray]:
        """So many bytes from each process. Gloo's `all_gather` takes three times as long."""
        sent = bytearray(own[:width].ljust(width) * self._processes)
        received = bytearray(len(sent))
        # Gloo writes from another thread, which is not in inference mode.
        with torch.inference_mode(False):
            source = torch.frombuffer(sent, dtype=torch.uint8)
            target = torch.frombuffer(received, dtype=torch.uint8)
        dist.all_to_all_single(target, source, group=self._group)
        return [received[start : start + width] for start in range(0, len(sent), width)]


def _serialized(batch: Batch) -> bytes:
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


class BalancedStep:
    """One step on all ranks. Those that have run out get batches from those that have not."""

    def __init__(self, read: Read, exchange: Exchange, number: int, ending: Ending) -> None:
        """`number` steps have come before it."""
        self._read = read
        self._exchange = exchange
        self._number = number
        # The rank and the note of every read.
        self.notes: list[tuple[int, Any]] = []

        self.batch, holders = self._collect(read)
        needy = sorted(set(range(exchange.size)) - set(holders))
        if holders and needy:
            needy = self._give_spare_batches(holders, needy)
        # Whether all ranks have run out, and whether this one's batch is also another's.
        self.is_last = bool(needy)
        self.is_copy = False
        if holders and needy and ending == "drop":
            self.batch = NO_BATCH
        elif holders and needy and ending == "fill":
            self._give_copies(needy)

    def _give_spare_batches(self, holders: list[int], needy: list[int]) -> list[int]:
        """Return the ranks that still have none."""
        # The first donor changes with each step, so that no one loader does all the extra work.
        first = self._number % len(holders)
        donors = holders[first:] + holders[:first]
        while needy and donors:
            asked = donors[: len(needy)]
            giving = self._hand_over(self._read, asked, needy)
            donors = donors[len(asked) :] + giving
            needy = needy[len(giving) :]
        return needy

    def _give_copies(self, needy: list[int]) -> None:
        """The highest ranks give to the lowest, so that the first ranks hold each batch once."""
        own = self.batch
        holders = sorted(set(range(self._exchange.size)) - set(needy), reverse=True)
        while needy:
            giving = self._hand_over(lambda: (own, None), holders[: len(needy)], needy)
            needy = needy[len(giving) :]
        self.is_copy = self._exchange.rank >= len(holders)

    def _hand_over(self, find: Read, asked: list[int], needy: list[int]) -> list[int]:
        """Each of `asked` that finds a batch sends it to the next of `needy`. Return those."""
        rank = self._exchange.rank

        def gift() -> tuple[Any, Any]:
            batch, note = find() if rank in asked else (NO_BATCH, None)
            if batch is NO_BATCH:
                return batch, note
            return _serialized(batch), note

        data, giving = self._collect(gift)
        for donor, receiver in zip(giving, needy):
            if rank == donor:
                self._exchange.send(data, receiver)
            elif rank == receiver:
                self.batch = self._exchange.receive(donor)
        return giving

    def _collect(self, find: Read) -> tuple[Any, list[int]]:
        """Call `find` on every rank. Return what it found here, and where it found something."""
        found = NO_BATCH

        def message() -> tuple[bool, Any]:
            nonlocal found
            found, note = find()
            return found is not NO_BATCH, note

        messages = self._exchange.gather(self._number + 1, message)
        self.notes += [(rank, note) for rank, (_, note) in enumerate(messages) if note]
        return found, [rank for rank, (has_one, _) in enumerate(messages) if has_one]
