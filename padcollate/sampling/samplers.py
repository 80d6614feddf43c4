"""The batch samplers: `BucketBatchSampler`, `PackingBatchSampler` and the interface they share."""

import copy
import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, overload

from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Sampler

from padcollate._compat import callers
from padcollate._util.checks import check_choice
from padcollate.rules import PackRows
from padcollate.sampling import length_fields
from padcollate.sampling.lengths import Oversized, as_lengths
from padcollate.sampling.planners.multi_length import MultiBucketPlanner
from padcollate.sampling.planners.packing import PackingLimits, PackingPlanner, TightPackingPlanner
from padcollate.sampling.planners.planner import METHODS, BatchPlanner, Method
from padcollate.sampling.planners.pooled import DEFAULT_POOL_BATCHES, BucketPlanner
from padcollate.sampling.planners.tight import TightBucketPlanner
from padcollate.sampling.planners.weighted import prepared
from padcollate.sampling.ranks import Ranks, refuse_second_sharding
from padcollate.sampling.restoring import restored
from padcollate.sampling.resume import BatchIterator, Epochs
from padcollate.sampling.schedule import Schedule, Stats

T = TypeVar("T")
Array = TypeVar("Array", bound=Tensor | NDArray[Any])


class EpochSampler(Sampler[list[int]]):
    _arrives_in_order = True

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
        is_untold = self._next_pass.automatic and self._next_pass.schedule.shuffle
        if is_untold and callers.accelerate_is_resuming():
            warnings.warn(
                "Accelerate is resuming this loader, and counts its epochs from 0 again, so the "
                "shuffles of earlier epochs would repeat. Save the epoch with the checkpoint, and "
                "call loader.set_epoch(epoch) on the prepared loader before each pass.",
                stacklevel=2,
            )
        self._next_pass.choose(epoch, skip_batches)

    def stats(self, field: str | None = None) -> Stats:
        """The padding in the epoch that the next pass will give.

        Where the lengths have several fields, name one. Otherwise `waste` is the mean over all of
        them, and the sizes are the first field's.
        """
        return self._next_pass.schedule.stats(self._next_pass.epoch, field)

    @overload
    def restore_order(self, outputs: Array) -> Array: ...  # type: ignore[overload-overlap]

    @overload
    def restore_order(self, outputs: Iterable[T]) -> list[T | None]: ...

    def restore_order(self, outputs: Any) -> Any:
        """Put one output for each sample, in the order of the batches, in the dataset's order.

        >>> sampler = BucketBatchSampler([1, 9, 2], batch_size=2, shuffle=False)
        >>> list(sampler), sampler.restore_order(["nine", "two", "one"])
        ([[1, 2], [0]], ['one', 'nine', 'two'])

        A tensor or an array gives the same, with its gradients and device, and anything else gives
        a list. A skipped sample is None in a list, and an error for a tensor. It needs
        `shuffle=False` and one rank, and raises `ValueError` if the count does not match. A
        DataLoader with `in_order=False` changes the order, and only `make_loader` can notice that.
        """
        if not self._arrives_in_order:
            raise ValueError("restore_order needs the batches in order. Remove in_order=False.")
        return restored(self._next_pass.schedule, outputs)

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


class BucketBatchSampler(EpochSampler):
    """Batch samples of similar length, for `DataLoader(dataset, batch_sampler=...)`.

    >>> list(BucketBatchSampler([9, 2, 8, 3, 1], budget=18, shuffle=False))
    [[0, 2], [3, 1, 4]]

    Without weights every sample comes once an epoch. Every epoch has `len(sampler)` batches: a few
    are split to reach that count, and to give all ranks the same number. The same arguments give
    the same batches in every release, which is why "fast" is the default method.

    Args:
        lengths: One number for each sample, in any unit, which may be fractional. Or a row of up to
            8 sizes for each, such as height and width. Or a dict of either, by field. Batches are
            matched on every field, whether or not it has a budget.
        budget: The most that count x longest may come to, in that unit. With several axes, it
            limits count x the product of each axis's longest. With fields, a dict of budgets.
        batch_size: The most samples in a batch. Give this, `budget`, or both.
        shuffle: If False, every epoch is the same, sorted from longest to shortest.
        seed: Decides every epoch's batches.
        method: "fast" sorts random pools of samples by length. "tight" sorts them all by length
            plus a little noise, and splits up to 40 of the batches that pad most. It pads less,
            gives a few more batches, and takes longer to plan. Lengths with several fields or axes
            have a planner of their own, whichever is given.
        weights: How often each sample comes, relative to the others. They need `shuffle=True`.
        samples_per_epoch: How many samples are drawn for an epoch. By default, as many as there
            are, less any that are skipped.
        pool_batches: For "fast", how many batches' worth of random samples are sorted together.
            More gives less padding, and fewer gives more variety. There are at least two pools, so
            that small datasets are reshuffled too.
        multiple_of, boundaries: How the collate rule rounds the longest up, so that the budget
            holds after rounding. With fields, dicts.
        largest_first: Start with the largest batch, then the one with the longest sample, so that
            running out of memory shows at once.
        oversized: What to do with a sample that exceeds the budget by itself. "error" raises,
            "skip" leaves it out and lists it in `skipped`, and "alone" gives it its own batch.
        shard: Under a process group, whether to give only this rank's batches.
        rank, world_size: Shard as this rank of so many, whatever the process group.

    **Weights**

    Each sample comes its expected number of times, rounded up or down at random, and `len()` is
    still fixed. A sample's copies go to different batches, unless there are more copies than
    batches. To separate them, the epoch is divided into as many random pools as the most frequent
    sample has copies, and each pool is bucketed alone. Padding grows with that number: even one
    sample that comes in a few percent of the batches can multiply it.

    **Saved state**

    The sampler's iterator has `state_dict()` and `load_state_dict()`, which torchdata's
    `StatefulDataLoader` calls. The state is JSON, and the same on every rank:

    - `version` is 2. Version 1, which has no `history`, also loads.
    - `epoch` is the epoch, and `position` the steps taken on this number of ranks.
    - `history` lists the `[ranks, steps]` that this epoch ran on before that.
    - `settings` holds the options, the world size, and digests of the lengths and weights. A state
      is refused if any of these differs, other than the world size.

    An epoch can move to another number of ranks any number of times, with these conditions:

    - The sampler must shard itself in both runs, so this does not work under Accelerate.
    - `StatefulDataLoader` needs the same `num_workers`, and its default `snapshot_every_n_steps=1`.
      A checkpoint from between two snapshots is refused.
    - `len()` stays that of a whole epoch. Lightning ends an epoch when its own restored count of
      steps reaches `len()`, so under Lightning change the number of ranks between epochs.
    - If too few samples are left to give every rank equal steps, an error says to start the next
      epoch.
    - `set_epoch(epoch, skip_batches=n)` counts one rank's steps, so it cannot resume on another
      number of ranks.
    """

    def __init__(
        self,
        lengths: Iterable[Any] | Mapping[str, Iterable[Any]],
        *,
        budget: float | Mapping[str, float] | None = None,
        batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        method: Method = "fast",
        weights: Iterable[float] | None = None,
        samples_per_epoch: int | None = None,
        pool_batches: int = DEFAULT_POOL_BATCHES,
        multiple_of: int | Mapping[str, int] | None = None,
        boundaries: Iterable[float] | Mapping[str, Iterable[float]] | None = None,
        largest_first: bool = False,
        oversized: Oversized = "error",
        shard: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        check_choice("method", method, METHODS)
        sized = length_fields.with_limits(
            length_fields.as_fields(lengths),
            budget=budget,
            batch_size=batch_size,
            pool_batches=pool_batches,
            multiple_of=multiple_of,
            boundaries=boundaries,
            oversized=oversized,
        )
        settings = length_fields.settings(sized)
        planner: BatchPlanner
        if sized[0].name is None and len(sized[0].axes) == 1:
            kind = TightBucketPlanner if method == "tight" else BucketPlanner
            planner, settings["method"] = kind(sized[0].axes[0], sized[0].limits), method
        else:
            planner = MultiBucketPlanner(sized)
        if type(planner) is not BucketPlanner and pool_batches != DEFAULT_POOL_BATCHES:
            raise ValueError(
                'pool_batches applies only to method="fast" with one length for each sample. The '
                "other planners have no pools: leave it out."
            )
        schedule = Schedule(
            prepared(planner, weights, samples_per_epoch, shuffle),
            Ranks(shard, rank, world_size),
            settings,
            shuffle=shuffle,
            seed=seed,
            largest_first=largest_first,
        )
        super().__init__(schedule)


class PackingBatchSampler(EpochSampler):
    """Choose batches that fill `rows` rows of `capacity`, for the `PackRows` rule.

    >>> sampler = PackingBatchSampler([3, 5, 2, 4], 7, shuffle=False)
    >>> list(sampler), sampler.rule()
    ([[1, 2], [3, 0]], PackRows(capacity=7, rows=1))

    `method="fast"` is best fit, from the longest sample down. "tight" searches for fuller rows, and
    without weights never needs more batches.

    Samples are never split. `oversized="alone"` gives a long one its own batch, which `PackRows`
    can hold only if you cut the sample first. The other options, the guarantees and the saved state
    are those of `BucketBatchSampler`.
    """

    def __init__(
        self,
        lengths: Iterable[float],
        capacity: float,
        *,
        rows: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        method: Method = "fast",
        weights: Iterable[float] | None = None,
        samples_per_epoch: int | None = None,
        oversized: Oversized = "error",
        shard: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        check_choice("method", method, METHODS)
        kind = TightPackingPlanner if method == "tight" else PackingPlanner
        self._packing = limits = PackingLimits(capacity, rows, oversized)
        schedule = Schedule(
            prepared(kind(as_lengths(lengths), limits), weights, samples_per_epoch, shuffle),
            Ranks(shard, rank, world_size),
            dataclasses.asdict(limits) | {"method": method},
            shuffle=shuffle,
            seed=seed,
        )
        super().__init__(schedule)

    def rule(self, **options: Any) -> PackRows:
        """The `PackRows` that lays these batches out."""
        return self._packing.rule(options)
