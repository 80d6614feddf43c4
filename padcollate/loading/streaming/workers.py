"""Read this rank's shares, one in each worker, and give their batches in turn.

The DataLoader underneath is map-style, since that lets each pass send its workers their shares.
It hands its "indices", which are requests for a batch, to one worker after another.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from padcollate._compat import torch_private
from padcollate._util.generators import KeptGenerators, hashed, seed_generators, seeds_for
from padcollate.collate.collator import may_draw
from padcollate.loading.iterator import Reader, start_worker
from padcollate.streams.exchange import NO_BATCH
from padcollate.streams.reading import Recipe, Seat, ShareReader
from padcollate.streams.shares import ShareMark
from padcollate.streams.sightings import Sighting
from padcollate.structure.kinds import Batch


class Start(NamedTuple):
    """A worker's first request in a pass."""

    mark: ShareMark
    seat: Seat
    epoch: int
    # For the random draws of the collate function.
    key: bytes


class Ticket(NamedTuple):
    """What all ranks learn when a worker gives a batch, or finds that it has no more."""

    worker: int
    # What is new in the worker's mark.
    mark: ShareMark
    samples: int
    sightings: list[Sighting]
    # The samples and the batches of the worker's buffer.
    planned: tuple[int, int]


@dataclass
class BatchServer:
    """The dataset that answers the requests, in a worker or in the training process."""

    dataset: Any
    recipe: Recipe
    collate: Callable[[list[Any]], Batch]
    worker_init_fn: Callable[[int], None] | None
    _reader: ShareReader | None = field(default=None, compare=False)

    def __getitems__(self, request: list[Start]) -> tuple[Any, ...] | None:
        """A batch and its `Ticket`'s fields, in plain tuples, which are quicker to pickle."""
        if request:
            (self._start,) = request
            self._reader = ShareReader(self.recipe, *self._start[:3])
            self._may_draw = may_draw(self.collate)
        reader, self._reader = self._reader, None  # after an error it gives no more
        if reader is None or reader.mark.is_last:
            return None
        before, samples = reader.mark, reader.next_batch() or []
        batch = self._collated(samples, reader.batches_given) if samples else None
        self._reader = None if reader.mark.is_last else reader
        new = tuple(reader.mark.since(before))
        return batch, new, len(samples), reader.take_sightings(), reader.planned

    def _collated(self, samples: list[Any], number: int) -> Batch:
        if not self._may_draw:
            return self.collate(samples)
        with KeptGenerators():
            seed_generators(seeds_for(self._start.key, number))
            return self.collate(samples)


class Workers:
    """This rank's readers in one pass."""

    def __init__(self, loader: Any, reader: Reader, starts: list[Start], turn: int) -> None:
        """The worker `turn` gives the first batch."""
        server = BatchServer(
            loader.dataset, loader.recipe, loader.collate_fn, loader.worker_init_fn
        )
        requests = itertools.chain(([start] for start in starts), itertools.repeat([]))
        self._replies: Iterator[Any] = reader.start(
            loader,
            requests,
            seeds_for(hashed(starts[0].key), -1)[0],
            dataset=server,
            collate_fn=_unchanged,
            worker_init_fn=_start_worker,
            in_order=True,
        )
        self._reader = reader
        self._senders = itertools.cycle(range(len(starts)))
        self._received: list[deque[tuple[Batch, Ticket]]] = [deque() for _ in starts]
        order = [*starts[turn:], *starts[:turn]]
        self._turns = deque(start.seat.worker for start in order if not start.mark.is_last)

    def first_tickets(self) -> list[Ticket]:
        """Wait for each worker's first batch, which stays to be read."""
        return [self._wait_for(worker)[0][1] for worker in self._turns]

    def read(self) -> tuple[Any, list[Ticket]]:
        """The next batch with its number of samples, or `NO_BATCH`, and the tickets up to it."""
        tickets = []
        while self._turns:
            worker = self._turns.popleft()
            batch, ticket = self._wait_for(worker).popleft()
            tickets.append(ticket)
            if not ticket.mark.is_last:
                self._turns.append(worker)
            if ticket.samples:
                return (batch, ticket.samples), tickets
        return NO_BATCH, tickets

    def stop(self) -> None:
        torch_private.stop_workers(self._replies)
        self._reader.forget_workers()

    def _wait_for(self, worker: int) -> deque[tuple[Batch, Ticket]]:
        while not self._received[worker]:
            try:
                reply = next(self._replies)
            except StopIteration as error:  # it would silently end the epoch
                raise RuntimeError(
                    "The source or collate function raised StopIteration."
                ) from error
            sender = next(self._senders)
            if reply is not None:
                batch, mark, *facts = reply
                ticket = Ticket(sender, ShareMark._make(mark), *facts)
                self._received[sender].append((batch, ticket))
        return self._received[worker]


def _unchanged(reply: Any) -> Any:
    return reply


def _start_worker(worker: int) -> None:
    info: Any = get_worker_info()
    start_worker(info.dataset.dataset, info.dataset.worker_init_fn, worker)
