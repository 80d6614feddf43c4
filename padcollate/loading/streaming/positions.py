"""Where a stream's loader and all its readers are, and the JSON state that records it.

Every rank sees every reader's tickets, so any rank's state serves for all.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from padcollate._util.checks import check_int
from padcollate.frameworks import lightning, torchdata
from padcollate.loading.progress import BaseSeed, LoopProgress
from padcollate.loading.streaming.workers import Ticket
from padcollate.sampling.saved import DAMAGED, check_format, check_settings, plain
from padcollate.sampling.states import LoopPass
from padcollate.streams.passes import Passes
from padcollate.streams.reading import Recipe, Seat
from padcollate.streams.shares import ShareMark, work_left
from padcollate.streams.source import START_ANEW

FORMAT_VERSION = 3

_KEYS = {"version", "epoch", "steps", "readers", "settings", "base_seed", "mean_batch_size"}
# The settings that must stay the same for the rest of an epoch.
_FIXED = ("seed", "shuffle", "split")
_OTHER_STREAM = "The state belongs to another stream"
_ADVICE = f"Build the stream as before, or {START_ANEW}"
# Lightning may have read one batch ahead of a step that it has not finished.
_MOST_UNTRAINED = 2


class Position(NamedTuple):
    """An epoch after some steps."""

    epoch: int
    steps: int
    settings: dict[str, Any]
    # For each rank, its workers' marks. Without a process group, other ranks' are not known.
    marks: Sequence[list[ShareMark]] = ()
    mean_batch_size: float | None = None
    is_over: bool = False
    # The samples in this rank's latest batch that count, and in all ranks' if it has copies.
    samples: int = 0
    remainder: int = -1

    @property
    def is_begun(self) -> bool:
        return self.steps > 0

    def after(self, tickets: list[tuple[int, Ticket]], is_last: bool, samples: int) -> "Position":
        """One step on, in which these ranks' workers have given these tickets."""
        marks = list(map(list, self.marks))
        for rank, ticket in tickets:
            marks[rank][ticket.worker] = marks[rank][ticket.worker].followed_by(ticket.mark)
        return self._replace(
            steps=self.steps + 1,
            marks=marks,
            is_over=is_last or all(mark.is_last for own in marks for mark in own),
            samples=samples,
            remainder=sum(ticket.samples for _, ticket in tickets) if is_last else -1,
        )

    def saved(self, base_seed: str) -> dict[str, Any]:
        """The state. It has the same keys at any step, as torch.distributed.checkpoint needs."""
        readers = None
        if self.is_begun and not self.is_over:
            readers = [[mark.text() for mark in own] for own in self.marks]
        return {
            "version": FORMAT_VERSION,
            "epoch": self.epoch,
            "steps": self.steps,
            "readers": readers,
            "mean_batch_size": self.mean_batch_size,
            "base_seed": base_seed,
            "settings": self.settings,
        }

    def marks_to_resume(self, recipe: Recipe, seat: Seat) -> list[ShareMark]:
        """This rank's. With other readers or limits, what is left is dealt again."""
        known = [mark for own in self.marks for mark in own]
        is_own = known[0].layout().owner is not None
        if is_own and len(self.marks) != seat.ranks:
            raise ValueError(
                f"The state was saved on {len(self.marks)} ranks, each with a source of its "
                f"own, and there are {seat.ranks}. Resume on as many as before. To resume on any "
                "number, give every rank the same files or table, and leave out shard=False."
            )
        is_same = self.settings == recipe.settings(seat)
        needed = [self.marks[seat.rank]] if is_own or is_same else self.marks
        if not all(needed):
            raise ValueError(
                "The state was saved with no process group, so it knows only its own rank's place. "
                "Load each rank's own state, with the same workers, ranks and limits."
            )
        layout = needed[0][0].layout()
        check_settings(layout.identity, recipe.source.identity(), _OTHER_STREAM, _ADVICE)
        if is_same:
            return needed[0]
        work = work_left(mark for own in needed for mark in own)
        batches = self.steps * len(known)
        return [recipe.first_mark(layout, s, self.epoch, work, batches) for s in seat.of_workers()]


def saved_position(state: Any, settings: dict[str, Any]) -> Position:
    """The position in a state, for a loader with these settings."""
    is_one_ranks = isinstance(state, Mapping) and ("ran_out" in state or "ended" in state)
    if is_one_ranks or torchdata.is_checkpoint(state):
        raise ValueError(
            "This state is from a stream in a loader of your own, such as a StatefulDataLoader. "
            f"Finish its epoch with that loader, or {START_ANEW}"
        )
    check_format(state, "stream loader", FORMAT_VERSION, _KEYS)
    state = plain(state)
    saved = state["settings"]
    before, now = ({key: each.get(key, False) for key in _FIXED} for each in (saved, settings))
    check_settings(before, now, _OTHER_STREAM, _ADVICE)
    epoch = check_int("The state's epoch", state["epoch"], least=0)
    steps = check_int("The state's steps", state["steps"], least=0)
    if state["readers"] is None:
        return Position(epoch, steps, saved, is_over=steps > 0)
    try:
        marks = [list(map(ShareMark.of_text, own)) for own in state["readers"]]
    except TypeError:
        marks = []
    workers = {len(own) for own in marks if own}
    if len(marks) != saved.get("world_size") or workers != {saved.get("workers")}:
        raise ValueError(DAMAGED)
    return Position(epoch, steps, saved, marks, state["mean_batch_size"])


class StreamPass(LoopPass):
    """One pass of a stream's loader, and the positions that a state may have to go back to."""

    position: Position

    def __init__(self, position: Position, trainer: Any) -> None:
        self.epoch = position.epoch
        self.position = position
        # A Lightning trainer that reads ahead, and its count of steps as this pass began.
        self._trainer = trainer
        self._first_step = position.steps
        self._trainers_steps: int | None = None
        self._recent = deque([position], maxlen=_MOST_UNTRAINED + 2)

    @property
    def is_over(self) -> bool:
        return self.position.is_over

    @property
    def remainder(self) -> int:
        return self.position.remainder

    def move_to(self, position: Position) -> None:
        self.position = position
        self._recent.append(position)

    def begin(self) -> None:
        if self._trainer is not None:
            self._trainers_steps = lightning.steps_trained(self._trainer)

    def trained(self) -> Position | None:
        """If Lightning has read batches that it has not trained on, the position before those."""
        steps = self.position.steps - lightning.untrained_batches()
        if self._trainer is not None:
            steps = self._first_step
        if self._trainer is not None and self._trainers_steps is not None:
            steps += lightning.steps_trained(self._trainer) - self._trainers_steps
        if steps >= self.position.steps:
            return None
        return next(position for position in self._recent if position.steps >= steps)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_trainer": None, "is_held": False}


class StreamProgress(LoopProgress):
    """The epochs of a stream's loader. They are the stream's own, whose `set_epoch` works too."""

    latest: StreamPass | None = None
    reading: StreamPass | None = None
    loaded: Position | None = None
    mean_batch_size: float | None = None
    _peeked: tuple[Any, ...] | None = None

    def __init__(self, passes: Passes, base_seed: BaseSeed) -> None:
        self._passes = passes
        self.base_seed = base_seed

    @property
    def epoch(self) -> int:
        return self._passes.epoch()

    @property
    def is_chosen(self) -> bool:
        return self._passes.is_chosen

    def set_epoch(self, epoch: int) -> None:
        """As the loader's `sampler`, which is where Lightning looks for this."""
        if lightning.is_calling():
            lightning.set_epoch(self, epoch, is_stream=True)
        else:
            self.start_at(epoch)

    def start_at(self, epoch: int) -> None:
        self._passes.choose(epoch)
        self.peeks = 0

    def upcoming(self) -> Position | None:
        """The state that the next pass goes on from."""
        if self.loaded and self.loaded.epoch == self.epoch:
            return self.loaded
        return None

    def follow(self, running: StreamPass) -> None:
        """Count on from this pass, unless another epoch has been chosen to come after it."""
        if not self.is_chosen or self.epoch == running.epoch:
            self.count_from(running.epoch + 1)
        running.begin()
        self.latest = self.reading = running
        self.loaded = self._peeked = None
        self.peeks = 0

    def loaded_place(self) -> Position:
        assert self.loaded is not None
        return self.loaded

    def count_from(self, epoch: int) -> None:
        self._passes.set_next(epoch)
        self._passes.is_chosen = False

    def has_stale_peek(self) -> bool:
        """Whether a first batch has been read that the next pass would not begin with."""
        return self._peeked not in (None, self._start())

    def note_peek(self) -> None:
        self._peeked = self._start()

    def _start(self) -> tuple[Any, ...]:
        """What the next pass's batches depend on."""
        is_resumed = (loaded := self.upcoming()) is not None and loaded.is_begun
        return self.epoch, is_resumed, self.loads, self.base_seed.value
