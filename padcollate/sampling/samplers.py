"""What the batch samplers share: the interface that DataLoaders and trainers use."""

import copy
import warnings
from typing import Any

from torch.utils.data import Sampler

from padcollate._compat import callers
from padcollate.sampling.ranks import refuse_second_sharding
from padcollate.sampling.resume import BatchIterator, Epochs
from padcollate.sampling.schedule import Schedule, Stats


class EpochSampler(Sampler[list[int]]):
    # There is no `batch_size` or `drop_last` attribute: Lightning would rebuild the sampler, and
    # Accelerate would drop its short batches.

    def __init__(self, schedule: Schedule) -> None:
        self._next_pass = Epochs(schedule)

    @property
    def sampler(self) -> "EpochSampler":
        """Lightning and Accelerate call `set_epoch` on this."""
        return self

    @property
    def skipped(self) -> list[int]:
        """The indices that `oversized="skip"` leaves out."""
        indices: list[int] = self._next_pass.schedule.planner.skipped.tolist()
        return indices

    def set_epoch(self, epoch: int, skip_batches: int = 0) -> None:
        """Choose the epoch. The next pass leaves out this rank's first `skip_batches` batches."""
        self._next_pass.choose(epoch, skip_batches)

    def stats(self, field: str | None = None) -> Stats:
        """The padding in the epoch that the next pass will give.

        Where the lengths have several fields, name one. Otherwise `waste` is the mean over all of
        them, and the sizes are the first field's.
        """
        return self._next_pass.schedule.stats(self._next_pass.epoch, field)

    def __len__(self) -> int:
        return self._next_pass.schedule.steps()

    def __iter__(self) -> BatchIterator:
        rank, ranks = self._next_pass.schedule.ranks.place()
        # The wrappers that would silently spoil the batches give no other sign of themselves.
        if callers.read_by_batch_sampler():
            raise ValueError(
                "This sampler yields batches: pass it as batch_sampler=, not sampler=."
            )
        if rank is not None and ranks > 1:
            refuse_second_sharding("sampler", "Build the sampler with shard=False.")
        is_untold = self._next_pass.automatic and self._next_pass.schedule.shuffle
        if ranks > 1 and is_untold and callers.read_by_accelerate():
            warnings.warn(
                "Accelerate has not told this sampler its epoch, as happens when training resumes, "
                "so it gives epoch 0's batches. Call sampler.set_epoch(epoch) before each pass.",
                stacklevel=2,
            )
        return BatchIterator(self._next_pass)

    def __getstate__(self) -> dict[str, Any]:
        # So that a shallow copy counts its own epochs.
        return {**vars(self), "_next_pass": copy.copy(self._next_pass)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_cutter" in state:  # pickled by 0.1.0
            self._next_pass = _from_flat_state(vars(self))


def _from_flat_state(state: dict[str, Any]) -> Epochs:
    """Take 0.1.0's attributes out of `state`, and leave any that a subclass added."""
    options = {name: state.pop(f"_{name}") for name in ("shuffle", "seed", "largest_first")}
    schedule = Schedule(state.pop("_cutter"), state.pop("_ranks"), state.pop("_limits"), **options)
    return Epochs(schedule, *map(state.pop, ("_epoch", "_skip", "_automatic", "_started")))
