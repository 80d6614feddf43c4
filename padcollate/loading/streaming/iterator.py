"""One pass of a stream's loader: deal the shares, check the source, and take equal steps."""

import zlib
from typing import Any

import torch

from padcollate._util.generators import hashed
from padcollate.frameworks import accelerate, lightning
from padcollate.loading.iterator import PassIterator, Reader
from padcollate.loading.meeting import meeting_for
from padcollate.loading.streaming.positions import Position, StreamPass, StreamProgress, settings_of
from padcollate.loading.streaming.workers import Start, Ticket, Workers
from padcollate.sampling.ranks import Place, process_group
from padcollate.streams.exchange import NO_BATCH, BalancedStep, Ending, Exchange
from padcollate.streams.reading import Recipe, Seat
from padcollate.streams.shares import ShareMark
from padcollate.streams.sightings import Sightings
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
        self._loaded = progress.upcoming()
        self._sightings = Sightings()
        settings = settings_of(loader.recipe, seat)
        self._position = Position(progress.epoch, 0)
        if self._loaded is not None:
            self._position = self._loaded.position
        self._meet(settings)
        if not self._position.is_over:
            try:
                self._start_workers()
            except BaseException:
                self._fail()
                raise
        progress.mean_batch_size = self._position.mean_batch_size
        self._is_read_ahead = self._trainer is not None and lightning.reads_ahead(self._trainer)
        trainer = self._trainer if self._is_read_ahead else None
        self._pass = StreamPass(self._position, settings, trainer)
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

    def _meet(self, settings: dict[str, Any]) -> None:
        """Wait for the other ranks, and compare what they are about to read."""
        loader, seat, recipe = self._loader, self._seat, self._loader.recipe
        if seat.ranks == 1 or (meeting := meeting_for(Place(seat.rank, seat.ranks))) is None:
            return
        facts = settings | {"the epoch": self._position.epoch, "the step": self._position.steps}
        if recipe.source.is_shared(seat.ranks):
            facts |= recipe.source.identity()
            facts["the source's epoch"] = recipe.source.epoch_for(self._position.epoch)
        shares = "".join(mark.share for own in self._position.marks for mark in own)
        meeting.agree(facts | {"the state's digest": zlib.crc32(shares.encode())}, None, _DIFFERENT)
        self._exchange = Exchange(loader._group)
        # Not in the meeting, which keeps apart the processes that read the same share.
        base_seed = self._progress.base_seed
        base_seed.value = self._exchange.gather(0, lambda: base_seed.value)[0]
        self._exchange.join_as(seat.rank, seat.ranks)

    def _start_workers(self) -> None:
        """All ranks learn where every reader starts, and what it has found there."""
        seat = self._seat
        if self._exchange is None:
            openings = {seat.rank: self._open_own_shares()}
        else:
            openings = dict(enumerate(self._exchange.gather(0, self._open_own_shares)))
        marks: list[list[ShareMark]] = [[] for _ in range(seat.ranks)]
        turns, sources = [0] * seat.ranks, [openings[seat.rank]["source"]] * seat.ranks
        for rank, opening in openings.items():
            marks[rank], turns[rank] = opening["marks"], opening["turn"]
            sources[rank] = opening["source"] or sources[0]
            self._sightings.add(opening["sightings"])
        is_own = marks[seat.rank][0].layout().owner is not None
        samples = sum(samples for opening in openings.values() for samples, _ in opening["planned"])
        batches = sum(batches for opening in openings.values() for _, batches in opening["planned"])
        self._position = self._position._replace(
            marks=marks,
            turns=turns,
            sources=sources if is_own else sources[:1],
            mean_batch_size=openings[seat.rank]["mean"] or max(1, samples) / max(1, batches),
        )

    def _open_own_shares(self) -> dict[str, Any]:
        loader, seat, epoch = self._loader, self._seat, self._position.epoch
        recipe: Recipe = loader.recipe
        base_seed = self._progress.base_seed.value
        if self._loaded is not None and self._loaded.is_mid_epoch:
            marks, turn, mean = self._loaded.start(recipe, seat)
        else:
            layout = recipe.layout(seat, epoch, base_seed)
            marks = [recipe.first_mark(layout, each, epoch) for each in seat.of_workers()]
            turn, mean = 0, None
        layout = marks[0].layout()
        if layout.epoch is not None:  # here first, since workers may share the source's epoch
            recipe.source.set_epoch(layout.epoch)

        # A rank that reads alone draws its own numbers too.
        job = process_group()
        rank = job.rank if job and seat.ranks == 1 and not loader._shares_ranks() else seat.rank
        starts = [
            Start(mark, each, epoch, hashed(base_seed, epoch, rank, each.worker))
            for mark, each in zip(marks, seat.of_workers())
        ]
        # A peek inside a loop must not take that loop's persistent workers.
        reader = loader._reader if self._interrupted is None else Reader()
        self._workers = Workers(loader, reader, starts, turn)
        tickets = self._workers.first_tickets()
        is_needed = layout.owner is not None or seat.rank == 0 or self._exchange is None
        source = is_needed and (list(recipe.source.identity().items()), recipe.source.sizes())
        return {
            "marks": marks,
            "turn": turn,
            "mean": mean,
            "source": source,
            "sightings": [seen for ticket in tickets for seen in ticket.sightings],
            "planned": [ticket.planned for ticket in tickets],
        }

    def _step(self) -> tuple[Any, Position]:
        """This rank's next batch or `NO_BATCH`, and the position after it."""
        if self._position.is_over or self._workers is None:
            return NO_BATCH, self._position
        notes: list[tuple[int, list[Ticket]]]
        if self._exchange is None:
            found, tickets = self._workers.read()
            notes, is_last, is_copy = [(self._seat.rank, tickets)], found is NO_BATCH, False
        else:
            step = BalancedStep(
                self._workers.read, self._exchange, self._position.steps, self._ending()
            )
            found, notes, is_last, is_copy = step.batch, step.notes, step.is_last, step.is_copy
        tickets = [ticket for _, own in notes for ticket in own]
        for ticket in tickets:
            self._sightings.add(ticket.sightings)
        batch, samples = (NO_BATCH, 0) if found is NO_BATCH else found
        remainder = sum(ticket.samples for ticket in tickets) if is_last else -1
        self._position = self._position.after(notes, is_last, 0 if is_copy else samples, remainder)
        return batch, self._position

    def _ending(self) -> Ending:
        loader = self._loader
        if loader.drop_last:
            return "drop"
        is_training = torch.is_grad_enabled() if loader.trains is None else loader.trains
        is_gathered = accelerate.is_prepared(loader) and loader.recipe.ranks.fills
        if is_training or is_gathered:
            return "fill"
        return "uneven"
