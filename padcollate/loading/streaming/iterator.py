"""One pass of a stream's loader: deal the shares, check the source, and take equal steps."""

import zlib
from typing import Any

import torch

from padcollate._util.generators import hashed
from padcollate.frameworks import accelerate, lightning
from padcollate.loading.iterator import PassIterator, Reader
from padcollate.loading.meeting import meeting_for
from padcollate.loading.streaming.positions import Position, StreamPass, StreamProgress
from padcollate.loading.streaming.workers import Ticket, Workers
from padcollate.sampling.ranks import Place, process_group
from padcollate.streams import fingerprints
from padcollate.streams.exchange import NO_BATCH, BalancedStep, Ending, Exchange
from padcollate.streams.reading import Seat
from padcollate.streams.shares import ShareMark
from padcollate.structure.kinds import Batch

_DIFFERENT = (
    "Give every rank the same stream and number of workers, with any files in the same order and "
    "a seed for a table's shuffle(). Call set_epoch and load_state_dict on all of them or none. If "
    "each rank has a source of its own, give the stream shard=False."
)


class StreamLoaderIterator(PassIterator):
    """A pass over an iterable dataset. Even its first batch needs all the ranks."""

    _progress: StreamProgress
    _pass: StreamPass
    _workers: Workers | None = None
    _exchange: Exchange | None = None

    def _open(self) -> None:
        loader, progress = self._loader, self._progress
        seat: Seat = loader._seat()
        if self._trainer is not None:
            lightning.check_ranks(self._trainer, seat.ranks)
        self._seat = seat
        self._has_failed = False
        self._fingerprints: dict[tuple[int, int], int] = {}
        self._settings = loader.recipe.settings(seat)
        self._position = progress.upcoming() or Position(progress.epoch, 0, self._settings)
        self._meet()
        if not self._position.is_over:
            try:
                self._start_workers()
            except BaseException:
                self._fail()
                raise
        progress.mean_batch_size = self._position.mean_batch_size
        self._is_read_ahead = self._trainer is not None and lightning.reads_ahead(self._trainer)
        trainer = self._trainer if self._is_read_ahead else None
        self._pass = StreamPass(self._position, trainer)
        progress.note_peek()
        self._ahead: list[tuple[Any, Position]] = []

    def _counts_at_once(self) -> bool:
        # Lightning reads a loader with no len() before it has chosen the epoch.
        return self._trainer is not None and not self._is_read_ahead

    def _begin(self) -> None:
        self._progress.follow(self._pass)

    def _next_batch(self) -> Batch:
        if self._has_failed:
            raise RuntimeError("A stream cannot go on after an error. Load a state, or start anew.")
        try:
            batch, position = self._ahead.pop() if self._ahead else self._step()
            # Accelerate must know at the last batch that it is the last.
            if batch is not NO_BATCH and accelerate.is_prepared(self._loader):
                self._ahead.append(self._step())
                position = position._replace(is_over=self._ahead[0][0] is NO_BATCH)
        except BaseException:
            self._fail()
            raise
        if batch is NO_BATCH:
            self._pass.position = self._pass.position._replace(is_over=True)
            if not self._is_begun and self._trainer is None:
                self._begin()
            self._end()
        self._pass.move_to(position)
        return batch

    def _fail(self) -> None:
        """The error's traceback holds the workers, which would later take seconds each to stop."""
        self._has_failed = True
        if self._workers is not None:
            self._workers.stop()

    def _close(self) -> None:
        self._workers = None  # which stops them
        super()._close()

    def _meet(self) -> None:
        """Wait for the other ranks, and compare what they are about to read."""
        loader, seat, recipe = self._loader, self._seat, self._loader.recipe
        if seat.ranks == 1 or (meeting := meeting_for(Place(seat.rank, seat.ranks))) is None:
            return
        position = self._position
        facts = self._settings | {"the epoch": position.epoch, "the step": position.steps}
        if recipe.source.is_shared(seat.ranks):
            facts |= recipe.source.identity()
            facts["the source's epoch"] = recipe.source.epoch_for(position.epoch)
        shares = "".join(mark.share for own in position.marks for mark in own)
        meeting.agree(facts | {"the state's digest": zlib.crc32(shares.encode())}, None, _DIFFERENT)
        self._exchange = Exchange(loader._group)
        # Not in the meeting, which keeps apart the processes that read the same share.
        base_seed = self._progress.base_seed
        base_seed.value = self._exchange.gather(0, lambda: base_seed.value)[0]
        self._exchange.join_as(seat.rank, seat.ranks)

    def _start_workers(self) -> None:
        """All ranks learn where every reader starts, and what it has found there."""
        if self._exchange is None:
            openings = {self._seat.rank: self._open_own_shares()}
        else:
            openings = dict(enumerate(self._exchange.gather(0, self._open_own_shares)))
        marks: list[list[ShareMark]] = [[] for _ in range(self._seat.ranks)]
        samples = batches = 0
        for rank, (own, tickets) in openings.items():
            marks[rank] = own
            for ticket in tickets:
                fingerprints.compare(ticket.fingerprints, self._fingerprints)
                samples += ticket.planned[0]
                batches += ticket.planned[1]
        mean = self._position.mean_batch_size
        if mean is None or self._position.settings != self._settings:
            mean = max(1, samples) / max(1, batches)
        self._position = self._position._replace(
            settings=self._settings, marks=marks, mean_batch_size=mean
        )

    def _open_own_shares(self) -> tuple[list[ShareMark], list[Ticket]]:
        """Start this rank's workers. Return where they start, and their first tickets."""
        loader, recipe, seat = self._loader, self._loader.recipe, self._seat
        epoch, base_seed = self._position.epoch, self._progress.base_seed.value
        if self._position.marks:
            marks = self._position.marks_to_resume(recipe, seat)
        else:
            layout = recipe.layout(seat, epoch, base_seed)
            marks = [recipe.first_mark(layout, each, epoch) for each in seat.of_workers()]
        # Here first, since workers may share the source's epoch.
        if (source_epoch := marks[0].layout().epoch) is not None:
            recipe.source.set_epoch(source_epoch)

        # A rank that reads alone draws its own numbers too.
        job = process_group()
        rank = job.rank if job and seat.ranks == 1 and not loader._shares_ranks() else seat.rank
        # A peek inside a loop must not take that loop's persistent workers.
        reader = loader._reader if self._interrupted is None else Reader()
        self._workers = Workers(loader, reader, marks, hashed(base_seed, epoch, rank))
        return marks, self._workers.first_tickets()

    def _step(self) -> tuple[Any, Position]:
        """This rank's next batch or `NO_BATCH`, and the position after it."""
        if self._position.is_over or self._workers is None:
            return NO_BATCH, self._position
        if self._exchange is None:
            found, own = self._workers.read()
            notes, is_last, is_copy = [(self._seat.rank, own)], found is NO_BATCH, False
        else:
            step = BalancedStep(
                self._workers.read, self._exchange, self._position.steps, self._ending()
            )
            found, notes, is_last, is_copy = step.batch, step.notes, step.is_last, step.is_copy
        tickets = [(rank, ticket) for rank, own in notes for ticket in own]
        for _, ticket in tickets:
            fingerprints.compare(ticket.fingerprints, self._fingerprints)
        batch, samples = (NO_BATCH, 0) if found is NO_BATCH else found
        self._position = self._position.after(tickets, is_last, 0 if is_copy else samples)
        return batch, self._position

    def _ending(self) -> Ending:
        loader = self._loader
        if loader.drop_last:
            return "drop"
        is_training = torch.is_grad_enabled() if loader.trains is None else loader.trains
        is_gathered = accelerate.is_prepared(loader) and loader.recipe.ranks.fills
        return "fill" if is_training or is_gathered else "uneven"
