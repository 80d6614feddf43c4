"""Where a stream's loader is: its next epoch, its running pass, and any loaded state."""

from collections import deque
from typing import Any

from padcollate.frameworks import lightning
from padcollate.loading.draws import BaseSeed
from padcollate.loading.progress import LoopProgress
from padcollate.loading.streaming.positions import Position, SavedPosition
from padcollate.sampling.states import LoopPass
from padcollate.streams.passes import Passes

# Lightning may have read one batch ahead of a step that it has not finished.
_MOST_UNTRAINED = 2


class StreamPass(LoopPass):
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
    """The epoch is the stream's own, so that the stream's `set_epoch` chooses it too."""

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
            lightning.set_stream_epoch(self, epoch)
        else:
            self.start_at(epoch)

    def start_at(self, epoch: int) -> None:
        self._passes.choose(epoch)
        self.peeks = 0

    def upcoming(self) -> SavedPosition | None:
        """The state that the next pass goes on from."""
        return self.loaded if self.loaded and self.loaded.position.epoch == self.epoch else None

    def follow(self, running: StreamPass) -> None:
        """Count on from this pass, unless another epoch has been chosen to come after it."""
        if not self.is_chosen or self.epoch == running.epoch:
            self._count_from(running.epoch + 1)
        running.begin()
        self.latest = self.reading = running
        self.loaded = self._peeked = None
        self.peeks = 0

    def load(self, loaded: SavedPosition) -> None:
        self.loaded = loaded
        self.loads += 1
        self._count_from(loaded.position.epoch + loaded.position.is_over)
        self.latest = self.reading = self.trainers_epoch = None
        if loaded.base_seed is not None:
            self.base_seed.value = loaded.base_seed
        lightning.share_seed(self)

    def has_stale_peek(self) -> bool:
        """Whether a first batch has been read that the next pass would not begin with."""
        return self._peeked not in (None, self._start())

    def note_peek(self) -> None:
        self._peeked = self._start()

    def resume_epoch(self) -> None:
        """Make the next pass the rest of the loaded state's epoch, even if nothing is left."""
        assert self.loaded is not None
        self._count_from(self.loaded.position.epoch)

    def resumes_mid_epoch(self) -> bool:
        return self.loaded is not None and self.loaded.is_mid_epoch

    def leave_resumed_epoch(self) -> None:
        """Go on to a whole epoch, for a trainer that counts the state's own as finished."""
        if self.loaded is not None:
            self._count_from(self.loaded.position.epoch + (self.loaded.position.steps > 0))
            self.loaded = None

    def _start(self) -> tuple[Any, ...]:
        """What the next pass's batches depend on."""
        loaded = self.upcoming()
        return self.epoch, bool(loaded and loaded.position.steps), self.loads, self.base_seed.value

    def _count_from(self, epoch: int) -> None:
        self._passes.set_next(epoch)
        self._passes.is_chosen = False
