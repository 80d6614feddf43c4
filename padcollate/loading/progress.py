"""Where a `Loader` is: its next epoch, its running pass, and any state that it has loaded."""

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any

import torch

from padcollate._util.generators import hashed
from padcollate.frameworks import accelerate, lightning, torchdata
from padcollate.sampling import states
from padcollate.sampling.schedule import Schedule
from padcollate.sampling.states import Epochs, Pass

_loaders = itertools.count()


class BaseSeed:
    """The text that all of one loader's draws come from."""

    def __init__(self, generator: torch.Generator | None) -> None:
        generator = generator or torch.default_generator
        drawn = torch.randint(2**62, (), generator=generator, device=generator.device)
        self._value = hashed(int(drawn)).hex()
        # Until a program seeds it, torch has a random seed of 64 bits.
        self._is_unseeded = generator is torch.default_generator and torch.initial_seed() >= 2**32
        self._number = next(_loaders)

    @property
    def value(self) -> str:
        # A program that seeds torch only after it has made its loaders must be repeatable too.
        if self._is_unseeded and torch.initial_seed() < 2**32:
            self._value = hashed(torch.initial_seed(), self._number).hex()
        self._is_unseeded = False
        return self._value

    @value.setter
    def value(self, value: str) -> None:
        self._value = value
        self._is_unseeded = False


class LoadedState:
    """A state, and the pass that follows it. Trainers may change the ranks after it is loaded."""

    def __init__(self, schedule: Schedule, state: dict[str, Any], later_steps: int) -> None:
        self._state = state
        self._later_steps = later_steps
        self._ranks = schedule.ranks.key()
        self._pass = states.resumed(schedule, state, later_steps)
        self.epoch = self._pass.epoch

    def next_pass(self, schedule: Schedule) -> Pass:
        if self._ranks != schedule.ranks.key():
            self._pass = states.resumed(schedule, self._state, self._later_steps)
            self._ranks = schedule.ranks.key()
        return dataclasses.replace(self._pass)


class LoopProgress:
    """The rules for epochs and loaded states that hold for any `Loader`, a stream's included."""

    base_seed: BaseSeed
    # A state, which is kept until a pass has begun.
    loaded: Any
    # The latest pass that has used up its epoch, and the one that gave the latest batch.
    latest: Any
    reading: Any
    # The next pass's epoch, and whether `set_epoch` has chosen it.
    epoch: Any
    is_chosen: Any
    # How many states have been loaded. A pass cannot go on after another.
    loads = 0
    # The passes in a row that have given only the next epoch's first batch.
    peeks = 0
    # While `accumulate` reads its first step, all of which may be a peek.
    is_in_first_step = False
    # The epoch that Lightning last said it was starting.
    trainers_epoch: int | None = None

    def belongs_to(self, loader: Any) -> bool:
        return getattr(loader, "_progress", None) is self

    def held_pass(self) -> Any:
        """The pass that a loop is in the middle of, or None."""
        for running in (self.reading, self.latest):
            if running is not None and running.is_held and not running.has_ended:
                return running
        return None

    def unfinished_pass(self) -> Any:
        """That, or a pass that its loop has left early, until another epoch is chosen."""
        was_left = self.latest is not None and not self.latest.has_ended and not self.is_chosen
        return self.held_pass() or (self.latest if was_left else None)

    def loaded_place(self) -> Any:
        """The loaded state's `epoch`, with its `is_begun` and `is_over`."""
        raise NotImplementedError

    def count_from(self, epoch: int) -> None:
        self.epoch = epoch
        self.is_chosen = False

    def go_on_from(self, loaded: Any, base_seed: str | None) -> None:
        """Take a state. One from an epoch's last batch starts the next epoch."""
        self.loaded = loaded
        self.loads += 1
        place = self.loaded_place()
        self.count_from(place.epoch + (place.is_begun and place.is_over))
        self.latest = self.reading = self.trainers_epoch = None
        if base_seed is not None:
            self.base_seed.value = base_seed
        lightning.share_seed(self)

    def resumes_mid_epoch(self) -> bool:
        if self.loaded is None:
            return False
        place = self.loaded_place()
        return bool(place.is_begun and not place.is_over)

    def resume_epoch(self) -> None:
        """Make the next pass the rest of the loaded state's epoch, even if nothing is left."""
        self.count_from(self.loaded_place().epoch)

    def leave_resumed_epoch(self) -> None:
        """Go on to a whole epoch, for a trainer that counts the state's own as finished."""
        if self.loaded is not None:
            place = self.loaded_place()
            self.count_from(place.epoch + place.is_begun)
            self.loaded = None


@dataclass(kw_only=True)
class Progress(Epochs, LoopProgress):
    """The epochs of a sampler that belongs to a `Loader`."""

    base_seed: BaseSeed
    loaded: LoadedState | None = None
    has_begun: bool = False

    def choose(self, epoch: int, skip_batches: int) -> None:
        if lightning.is_calling():
            lightning.set_epoch(self, epoch)
        elif not accelerate.take_over_skipping(self, epoch):
            self.start_at(epoch, skip_batches)

    def start_at(self, epoch: int, skip_batches: int = 0) -> None:
        if skip_batches and self.loaded and self.loaded.epoch == epoch:
            resumed = self.loaded_place()
            # A count says nothing of batches that have been planned again. The state does.
            if resumed.planned is not None or resumed.position == skip_batches:
                skip_batches = 0
        super().choose(epoch, skip_batches)
        self.peeks = 0

    def skip_to(self, epoch: int | None, batches: int) -> None:
        """Start so many batches into an epoch, which by default is that of the loaded state."""
        if epoch is None:
            is_loaded_epoch = batches and not self.is_chosen
            epoch = self.loaded.epoch if self.loaded and is_loaded_epoch else self.epoch
        self.start_at(epoch, batches)

    def upcoming(self) -> Pass:
        if self.loaded is None or self.loaded.epoch != self.epoch:
            return super().upcoming()
        running = self.loaded.next_pass(self.schedule)
        return dataclasses.replace(running, position=self.skip or running.position)

    def begin(self) -> Pass:
        """The batch sampler is being read by something other than its loader."""
        if self.loaded is not None and accelerate.is_skipping():
            raise ValueError(
                "skip_first_batches would skip batches on top of those that the loaded state "
                "leaves out. Loop over the loader itself, which goes on from its state."
            )
        return super().begin()

    def follow(self, running: Pass) -> Pass:
        self.loaded = None
        self.has_begun = True
        self.peeks = 0
        return super().follow(running)

    def state(self, running: Pass | None) -> dict[str, Any]:
        """The state in this pass, or before the next."""
        if running is not None:
            position = max(running.start, running.position - lightning.untrained_batches())
            state = states.saved(self.schedule, running, position)
        elif self.loaded or self.skip:
            running = self.upcoming()
            state = states.saved(self.schedule, running, running.position)
        else:
            state = states.unbegun(self.schedule, self.epoch)
        return state | {"base_seed": self.base_seed.value}

    def load(self, state: Any) -> None:
        later_steps = 0
        if torchdata.is_checkpoint(state):
            state, later_steps = torchdata.sampler_state(state)
            if state is None:
                return
        state = states.checked(state, self.schedule, "loader")
        if not isinstance(base_seed := state.get("base_seed"), str | None):
            raise ValueError(f"The state's base_seed must be a text, not {base_seed!r:.60}.")
        self.go_on_from(LoadedState(self.schedule, state, later_steps), base_seed)
        self.skip = 0

    def loaded_place(self) -> Pass:
        assert self.loaded is not None
        return self.loaded.next_pass(self.schedule)

    def steps_left(self) -> int:
        """Those of the next pass."""
        running = self.upcoming()
        return len(running.steps.numbers) - running.position
