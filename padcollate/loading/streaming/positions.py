"""Where a stream's loader and all its readers are, and the JSON state that records it.

Every rank sees every reader's tickets, so any rank's state serves for all.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from padcollate._util.checks import check_int
from padcollate.frameworks import lightning, torchdata
from padcollate.loading.progress import BaseSeed, LoopProgress
from padcollate.loading.streaming.workers import Ticket
from padcollate.sampling.saved import DAMAGED, check_format, check_settings, plain
from padcollate.sampling.states import LoopPass
from padcollate.streams import iterator
from padcollate.streams.passes import Passes
from padcollate.streams.reading import Recipe, Seat
from padcollate.streams.shares import ShareMark, work_left
from padcollate.streams.source import START_ANEW

FORMAT_VERSION = 3

_KEYS = {"version", "epoch", "steps", "readers", "turns", "sources", "settings"}
_KEYS |= {"base_seed", "mean_batch_size"}
# The settings that must stay the same for the rest of an epoch.
_FIXED = ("seed", "shuffle", "split")
# Only the states of `even_steps` and of a stream's own iterator have these.
_BARE_KEYS = ("ran_out", "ended")
_OTHER_STREAM = "The state belongs to another stream"
_ADVICE = f"Build the stream as before, or {START_ANEW}"
# Lightning may have read one batch ahead of a step that it has not finished.
_MOST_UNTRAINED = 2


class Position(NamedTuple):
    """An epoch after some steps."""

    epoch: int
    steps: int
    # For each rank: its workers' marks, and the worker whose batch is next. Without a process
    # group, the marks of other ranks are not known.
    marks: Sequence[list[ShareMark]] = ()
    turns: Sequence[int] = ()
    # For each rank's own source, or for the one that all have: its identity and its files' sizes.
    sources: Sequence[Any] = ()
    mean_batch_size: float | None = None
    is_over: bool = False
    # The samples in this rank's latest batch that count, and in all ranks' if it has copies.
    samples: int = 0
    remainder: int = -1

    @property
    def is_begun(self) -> bool:
        return self.steps > 0

    def after(
        self, notes: Iterable[tuple[int, list[Ticket]]], is_last: bool, samples: int, remainder: int
    ) -> "Position":
        marks, turns = list(self.marks), list(self.turns)
        for rank, tickets in notes:
            marks[rank] = own = list(marks[rank])
            for ticket in tickets:
                own[ticket.worker] = own[ticket.worker].followed_by(ticket.mark)
                turns[rank] = (ticket.worker + 1) % len(own)
        is_over = is_last or all(mark.is_last for own in marks for mark in own)
        unchanged = self.sources, self.mean_batch_size
        return Position(
            self.epoch, self.steps + 1, marks, turns, *unchanged, is_over, samples, remainder
        )


def settings_of(recipe: Recipe, seat: Seat) -> dict[str, Any]:
    """With these and the source unchanged, the same batches follow a state."""
    readers = {"world_size": seat.ranks, "workers": max(1, seat.workers)}
    return plain({"split": False} | recipe.settings() | readers)  # type: ignore[no-any-return]


def saved(position: Position, settings: dict[str, Any], base_seed: str) -> dict[str, Any]:
    """It has the same keys at any step, as torch.distributed.checkpoint needs."""
    state: dict[str, Any] = {
        "version": FORMAT_VERSION,
        "epoch": position.epoch,
        "steps": position.steps,
        "readers": None,
        "turns": None,
        "sources": None,
        "mean_batch_size": position.mean_batch_size,
        "base_seed": base_seed,
        "settings": settings,
    }
    if position.is_begun and not position.is_over:
        state["readers"] = [[mark.text() for mark in own] for own in position.marks]
        state["turns"] = list(position.turns)
        state["sources"] = [list(source) for source in position.sources]
    return state


class SavedPosition:
    """A loaded state. Trainers may change the ranks before its pass begins."""

    def __init__(self, state: Any, recipe: Recipe, seat: Seat) -> None:
        self._state = state
        self._seat_at_load = seat
        # From a StatefulDataLoader: the states of this rank's workers.
        self._workers: list[dict[str, Any]] = []
        self.base_seed: str | None = None
        is_one_ranks = isinstance(state, Mapping) and not state.keys().isdisjoint(_BARE_KEYS)
        if is_one_ranks or torchdata.is_checkpoint(state):
            self._load_checkpoint(plain(state), recipe, seat)
            return
        check_format(state, "stream loader", FORMAT_VERSION, _KEYS)
        state = plain(state)
        self.settings, self.base_seed = state["settings"], str(state["base_seed"])
        self.position = _position(state)
        both = (self.settings, settings_of(recipe, seat))
        fixed = [{key: settings.get(key) for key in _FIXED} for settings in both]
        check_settings(fixed[0], fixed[1], _OTHER_STREAM, _ADVICE)
        if len(self.position.sources) == 1 or len(self.position.sources) == seat.ranks:
            self._check_source(recipe, seat)

    @property
    def is_mid_epoch(self) -> bool:
        return bool(self.position.marks or self._workers) and not self.position.is_over

    def state(self, base_seed: str) -> dict[str, Any]:
        """To save it again, before its pass has begun."""
        if self._workers:
            return plain(self._state)  # type: ignore[no-any-return]
        return saved(self.position, self.settings, base_seed)

    def start(self, recipe: Recipe, seat: Seat) -> tuple[list[ShareMark], int, float | None]:
        """This rank's marks, the worker that is next, and the mean batch size if it still holds."""
        position = self.position
        if self._workers:
            return self._checkpoints_marks(recipe, seat), position.turns[0], None
        known = [mark for own in position.marks for mark in own]
        is_own = known[0].layout().owner is not None
        if is_own and len(position.marks) != seat.ranks:
            raise ValueError(
                f"The state was saved on {len(position.marks)} ranks, each with a source of its "
                f"own, and there are {seat.ranks}. Resume on as many as before. To resume on any "
                "number, give every rank the same files or table, and leave out shard=False."
            )
        is_same = self.settings == settings_of(recipe, seat)
        needed = [position.marks[seat.rank]] if is_own or is_same else position.marks
        if not all(needed):
            raise ValueError(
                "The state was saved with no process group, so it knows only its own rank's place. "
                "Load each rank's own state, with the same workers, ranks and limits."
            )
        if seat != self._seat_at_load:
            self._check_source(recipe, seat)
        if is_same:
            return needed[0], position.turns[seat.rank], position.mean_batch_size
        work = work_left(mark for own in needed for mark in own)
        layout, batches = needed[0][0].layout(), position.steps * len(known)
        seats = seat.of_workers()
        marks = [recipe.first_mark(layout, each, position.epoch, work, batches) for each in seats]
        return marks, 0, None

    def _check_source(self, recipe: Recipe, seat: Seat) -> None:
        if sources := self.position.sources:
            identity, sizes = sources[seat.rank % len(sources)]
            check_settings(dict(identity), recipe.source.identity(), _OTHER_STREAM, _ADVICE)
            recipe.source.check_sizes(sizes)

    def _load_checkpoint(self, state: dict[str, Any], recipe: Recipe, seat: Seat) -> None:
        """That of a stream's iterator, or of a StatefulDataLoader, which `even_steps` may hold."""
        if "ended" in state:
            self._workers, turn, steps = [state], 0, state.get("batches", 0)
        else:
            self._workers, turn, steps = torchdata.stream_states(state.get("loader", state))
        for worker in self._workers:
            check_format(worker, "stream", iterator.FORMAT_VERSION, iterator.KEYS)
        is_over = all(worker["ended"] for worker in self._workers) and not state.get("ran_out")
        steps = state.get("steps", steps)
        epoch = check_int("The state's epoch", self._workers[0]["epoch"], least=0)
        self.position = Position(epoch, max(steps, is_over), turns=[turn], is_over=is_over)
        self.settings = settings_of(recipe, seat)
        if self._workers[0]["settings"].get("world_size") == seat.ranks:
            self._checkpoints_marks(recipe, seat)

    def _checkpoints_marks(self, recipe: Recipe, seat: Seat) -> list[ShareMark]:
        if self._workers[0]["rank"] != seat.rank and not recipe.source.is_own:
            raise ValueError(
                "A StatefulDataLoader's checkpoint holds only its own rank's place, and this one "
                f"is rank {self._workers[0]['rank']}'s. Load each rank's own, or {START_ANEW}"
            )
        pairs = zip(seat.of_workers(), self._workers)
        return [iterator.saved_mark(recipe, each, state) for each, state in pairs]


def _position(state: dict[str, Any]) -> Position:
    epoch = check_int("The state's epoch", state["epoch"], least=0)
    steps = check_int("The state's steps", state["steps"], least=0)
    if state["readers"] is None:
        return Position(epoch, steps, is_over=steps > 0)
    try:
        marks = [list(map(ShareMark.of_text, own)) for own in state["readers"]]
        ranks, workers = state["settings"]["world_size"], state["settings"]["workers"]
        is_whole = len(marks) == len(state["turns"]) == ranks
        is_whole &= len(state["sources"]) in (1, ranks)
        is_whole &= {len(own) for own in marks} - {0} == {workers}
        is_whole &= set(state["turns"]) <= set(range(workers))
        is_whole &= all(len(source) == 2 for source in state["sources"])
    except (KeyError, TypeError):
        is_whole = False
    if not is_whole:
        raise ValueError(DAMAGED)
    return Position(epoch, steps, marks, state["turns"], state["sources"], state["mean_batch_size"])


class StreamPass(LoopPass):
    """One pass of a stream's loader, and the positions that a state may have to go back to."""

    position: Position

    def __init__(self, position: Position, settings: dict[str, Any], trainer: Any) -> None:
        self.epoch = position.epoch
        self.position = position
        self.settings = settings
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
    loaded: SavedPosition | None = None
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

    def upcoming(self) -> SavedPosition | None:
        """The state that the next pass goes on from."""
        if self.loaded and self.loaded.position.epoch == self.epoch:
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
        return self.loaded.position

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
        loaded = self.upcoming()
        return (
            self.epoch,
            bool(loaded and loaded.position.is_begun),
            self.loads,
            self.base_seed.value,
        )
