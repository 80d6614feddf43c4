"""The batch samplers: `BucketBatchSampler`, `PackingBatchSampler` and the interface they share."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Sampler

from padcollate._compat import callers
from padcollate.collate import PackRows
from padcollate.frameworks import accelerate
from padcollate.sampling.bucketing import BucketPlanner, PlainPlanner
from padcollate.sampling.groups import SamplerOptions
from padcollate.sampling.lengths import Fields, Oversized, as_fields, as_lengths
from padcollate.sampling.packing import Packer, PackingLimits, PackingPlanner
from padcollate.sampling.plan import Method, shuffled
from padcollate.sampling.ranks import Ranks, refuse_second_sharding
from padcollate.sampling.restoring import restored
from padcollate.sampling.schedule import Schedule, Stats
from padcollate.sampling.sizes import DEFAULT_POOL_BATCHES, BucketLimits, Sizes, limits_by_field
from padcollate.sampling.states import BatchIterator, Epochs

T = TypeVar("T")
Array = TypeVar("Array", bound=Tensor | NDArray[Any])


class EpochSampler(Sampler[list[int]]):
    # There is no `batch_size` or `drop_last` attribute: Lightning would rebuild the sampler, and
    # Accelerate would drop its short batches.

    def __init__(self, schedule: Schedule) -> None:
        self.epochs = Epochs(schedule)

    @property
    def sampler(self) -> "EpochSampler":
        """Lightning and Accelerate call `set_epoch` on this."""
        return self

    @property
    def skipped(self) -> list[int]:
        """The indices that `oversized="skip"` leaves out."""
        indices: list[int] = self.epochs.schedule.layout.skipped.tolist()
        return indices

    def set_epoch(self, epoch: int, skip_batches: int = 0) -> None:
        """Choose the next pass's epoch, from which counting goes on.

        That one pass leaves out this rank's first `skip_batches` batches.
        """
        self.epochs.choose(epoch, skip_batches)

    def stats(self, field: str | None = None) -> Stats:
        """The padding in the epoch that the next pass will give.

        Where the lengths have several fields, name one. Otherwise `waste` is the mean over all of
        them, and the sizes are the first field's.
        """
        return self.epochs.schedule.stats(self.epochs.epoch, field)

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
        `shuffle=False` and one rank, and raises `ValueError` if the count does not match. The
        loader from `make_loader` has a `restore_order` that gathers the outputs of all ranks.
        """
        self.epochs.check_in_order("restore_order")
        place = self.epochs.schedule.ranks.place()
        if place.world_size > 1:
            raise ValueError(
                "A sampler's restore_order needs one rank, and these batches are shared between "
                f"{place.world_size}. Use make_loader, and its loader's restore_order."
            )
        return restored(self.epochs.schedule, outputs)

    def __len__(self) -> int:
        return self.epochs.schedule.length()

    def __iter__(self) -> BatchIterator:
        rank, ranks = self.epochs.schedule.ranks.place()
        # The wrappers that would silently spoil the batches give no other sign of themselves.
        if callers.read_by_batch_sampler():
            raise ValueError(
                "This sampler yields batches: pass it as batch_sampler=, not sampler=."
            )
        if rank is not None and ranks > 1:
            refuse_second_sharding("sampler", "Build the sampler with shard=False.")
        is_untold = self.epochs.schedule.options.shuffle and not self.epochs.was_ever_chosen
        if ranks > 1 and is_untold and accelerate.is_dealing():
            warnings.warn(
                "Accelerate has not told this sampler its epoch, as happens when training resumes, "
                "so it gives epoch 0's batches. Call sampler.set_epoch(epoch) before each pass.",
                stacklevel=2,
            )
        return BatchIterator(self.epochs)

    def __getstate__(self) -> dict[str, Any]:
        # So that a shallow copy counts its own epochs.
        return {**vars(self), "epochs": copy.copy(self.epochs)}


def plain_schedule(samples: int, batch_size: int, ranks: Ranks, **shuffling: Any) -> Schedule:
    """Batches of a fixed size, for a loader that has no lengths."""
    fields: Fields = {None: [np.ones(samples, np.int64)]}
    sizes = Sizes(fields, {None: BucketLimits(None, batch_size)})
    return Schedule(PlainPlanner, SamplerOptions(fields, sizes, **shuffling), ranks)


def _ranks(shard: Any, rank: int | None, world_size: int | None) -> Ranks:
    """`make_loader` passes its own."""
    if isinstance(shard, Ranks):
        return shard
    return Ranks(shard, rank, world_size)


class BucketBatchSampler(EpochSampler):
    """Batch samples of similar length, for `DataLoader(dataset, batch_sampler=...)`.

    >>> list(BucketBatchSampler([9, 2, 8, 3, 1], budget=18, shuffle=False))
    [[0, 2], [3, 1, 4]]

    Without weights every sample comes once an epoch. Every epoch has `len(sampler)` batches: a few
    are split to reach that count. No batch has a single sample if another can fit beside it.

    On several ranks, the batches of a step have the same number of rows, of about the same length.
    Only the epoch's last step may differ, by one row. With `groups`, one step for each may.

    Under a budget, batches differ in size, so a mean loss would weigh long samples more than short
    ones. Divide a summed loss by `stats().mean_batch_size`, or use `make_loader` and `accumulate`.

    Args:
        lengths: One number for each sample, in any unit, which may be fractional. Or a row of up to
            8 sizes for each, such as height and width. Or a dict of either, by field. Batches are
            matched on every field, whether or not it has a budget.
        budget: The most that count x longest may come to, in that unit. With several axes, it
            limits count x the product of each axis's longest. With fields, a dict of budgets.
        batch_size: The most samples in a batch. Give this, `budget`, or both.
        shuffle: If False, every epoch is the same, sorted from longest to shortest.
        seed: Decides every epoch's batches.
        method: "tight", the default, sorts all samples by length plus a little noise, and splits
            some of the steps that pad most. "fast" sorts random pools of samples. It pads more,
            and starts sooner. It makes no difference with `boundaries`, or with several fields
            or axes.
        groups: A key for each sample. A batch holds one group, and so does a step.
        distinct: A key for each sample. No batch holds a key twice. A key with more samples than
            there are batches is an error.
        drop_last: Leave out a random remainder, another in each epoch, so that all steps have equal
            rows, and are full if only `batch_size` limits them. Without shuffling, it is the last
            samples. Each group has its own remainder.
        weights: How often each sample comes, relative to the others. They need `shuffle=True`.
        samples_per_epoch: How many samples are drawn for an epoch. By default, as many as there
            are, less any that are skipped.
        pool_batches: How many steps' worth of random samples "fast" sorts together, 100 by default.
            Giving it chooses "fast". More gives less padding, and fewer gives more variety. There
            are at least two pools, so that small datasets are reshuffled too.
        multiple_of, boundaries: How the collate rule rounds the longest up, so that the budget
            holds after rounding. With fields, dicts. With one length for each sample, each boundary
            has one batch size, and shorter samples fill its last step. A rank then sees at most two
            shapes more than there are boundaries. `distinct` can add some, if `weights` or
            `drop_last` change the samples from epoch to epoch.
        largest_first: Start with the largest batch, then the one with the longest sample, so that
            running out of memory shows at once.
        oversized: What to do with a sample that exceeds the budget by itself. "error" raises,
            "skip" leaves it out and lists it in `skipped`, and "alone" gives it its own batch.
        shard: Under a process group, whether to give only this rank's batches.
        rank, world_size: Shard as this rank of so many, whatever the process group.

    **Weights**

    Each sample comes its expected number of times, rounded up or down at random, and `len()` is
    still fixed. A sample's copies go to different batches, unless there are more copies than
    batches. A sample with many copies needs as many batches of about its length, so padding grows
    with the largest weight. With `groups`, each group draws the same number in every epoch.

    **Saved state**

    The sampler's iterator has `state_dict()` and `load_state_dict()`, which torchdata's
    `StatefulDataLoader` calls. The state is JSON, and the same on every rank:

    - `version` is 3. Versions 1 and 2 also load.
    - `epoch` is the epoch. `left` says how many copies of each sample are still to come, or is None
      for all. It lists a base64 text for each binary digit of those counts, from the lowest, with
      one bit for each sample. `samples_left` is their sum.
    - `plan` is a digest of the batches, and `position` the steps taken of them. If the rest of this
      epoch has been planned again, `planned` is what `left` was then, and `earlier_steps` the steps
      taken until then.
    - `base_seed` decides a `Loader`'s random draws, and is None for a sampler.
    - `settings` holds `shuffle`, `seed`, `samples_per_epoch`, and digests of the lengths and
      weights. A state is refused if any of these differs.

    If the sampler gives the same plan, the same batches follow. With other ranks, limits or
    options, or another release, the samples that are left are planned again. These conditions hold:

    - `StatefulDataLoader` needs the same `num_workers`. To plan again it needs its default
      `snapshot_every_n_steps=1`: a checkpoint from between two snapshots is refused.
    - `len()` stays that of a whole epoch. Lightning ends an epoch when its own restored count of
      steps reaches `len()`, so with a bare sampler make such changes between epochs.
    - If too few samples are left to give every rank equal steps, an error says to start the next
      epoch.
    - `set_epoch(epoch, skip_batches=n)` counts one rank's steps, so it needs the same plan.
    """

    def __init__(
        self,
        lengths: Iterable[Any] | Mapping[str, Iterable[Any]],
        *,
        budget: float | Mapping[str, float] | None = None,
        batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        method: Method | None = None,
        groups: Iterable[Any] | None = None,
        distinct: Iterable[Any] | None = None,
        drop_last: bool = False,
        weights: Iterable[float] | None = None,
        samples_per_epoch: int | None = None,
        pool_batches: int | None = None,
        multiple_of: int | Mapping[str, int] | None = None,
        boundaries: Iterable[float] | Mapping[str, Iterable[float]] | None = None,
        largest_first: bool = False,
        oversized: Oversized = "error",
        shard: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if method is None:
            method = "tight" if pool_batches is None else "fast"
        fields = as_fields(lengths)
        limits = {
            "budget": budget,
            "batch_size": batch_size,
            "pool_batches": DEFAULT_POOL_BATCHES if pool_batches is None else pool_batches,
            "multiple_of": multiple_of,
            "boundaries": boundaries,
            "oversized": oversized,
        }
        sizes = Sizes(fields, limits_by_field(fields, limits))
        has_pools = method == "fast" and sizes.is_plain
        if sizes.limits.pool_batches != DEFAULT_POOL_BATCHES and not has_pools:
            raise ValueError(
                'pool_batches applies only to method="fast" with one length for each sample. The '
                "other planners have no pools: leave it out."
            )
        options = SamplerOptions(
            fields,
            sizes,
            shuffle=shuffle,
            seed=seed,
            method=method,
            drop_last=drop_last,
            largest_first=largest_first,
            groups=groups,
            distinct=distinct,
            weights=weights,
            samples_per_epoch=samples_per_epoch,
        )
        super().__init__(Schedule(BucketPlanner, options, _ranks(shard, rank, world_size)))


class PackingBatchSampler(EpochSampler):
    """Choose batches that fill `rows` rows of `capacity`, for the `PackRows` rule.

    >>> sampler = PackingBatchSampler([3, 5, 2, 4], 7, shuffle=False)
    >>> list(sampler), sampler.rule()
    ([[1, 2], [3, 0]], PackRows(capacity=7, rows=1))

    `method="fast"` is best fit, from the longest sample down. "tight" searches for fuller rows, and
    without weights never needs more batches. On several ranks, the batches of a step are alike in
    the sum of their samples' squared lengths, which is what attention costs.

    Samples are never split. `oversized="alone"` gives a long one its own batch, which `PackRows`
    can hold only if you cut the sample first. The other options and the saved state are those of
    `BucketBatchSampler`.
    """

    def __init__(
        self,
        lengths: Iterable[float],
        capacity: float,
        *,
        rows: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        method: Method = "tight",
        groups: Iterable[Any] | None = None,
        distinct: Iterable[Any] | None = None,
        weights: Iterable[float] | None = None,
        samples_per_epoch: int | None = None,
        oversized: Oversized = "error",
        shard: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._packing = PackingLimits(capacity, rows, oversized)
        packer = Packer(as_lengths(lengths), self._packing)
        if method == "tight":
            packer.tune(shuffled(None, len(packer.lengths), packer.oversized))
        options = SamplerOptions(
            {None: [packer.lengths]},
            packer,
            shuffle=shuffle,
            seed=seed,
            method=method,
            groups=groups,
            distinct=distinct,
            weights=weights,
            samples_per_epoch=samples_per_epoch,
        )
        super().__init__(Schedule(PackingPlanner, options, _ranks(shard, rank, world_size)))

    def rule(self, **options: Any) -> PackRows:
        """The `PackRows` that lays these batches out."""
        return self._packing.rule(options)
