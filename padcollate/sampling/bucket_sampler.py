from collections.abc import Iterable, Mapping
from typing import Any

from padcollate._util.checks import check_choice
from padcollate.sampling import length_fields
from padcollate.sampling.lengths import Oversized
from padcollate.sampling.planners.multi_length import MultiBucketPlanner
from padcollate.sampling.planners.planner import METHODS, BatchPlanner, Method
from padcollate.sampling.planners.pooled import DEFAULT_POOL_BATCHES, BucketPlanner
from padcollate.sampling.planners.tight import TightBucketPlanner
from padcollate.sampling.planners.weighted import prepared
from padcollate.sampling.ranks import Ranks
from padcollate.sampling.samplers import EpochSampler
from padcollate.sampling.schedule import Schedule


class BucketBatchSampler(EpochSampler):
    """Batch samples of similar length, for `DataLoader(dataset, batch_sampler=...)`.

    >>> list(BucketBatchSampler([9, 2, 8, 3, 1], budget=18, shuffle=False))
    [[0, 2], [3, 1, 4]]

    Without weights every sample comes once an epoch, and every epoch has `len(sampler)` batches.

    Args:
        lengths: One number for each sample, in any unit. Or a row of sizes for each, such as
            height and width. Or a dict of either, by field.
        budget: The most that count x longest may come to, in that unit. With several axes, it
            limits count x the product of each axis's longest. With fields, a dict of budgets.
        batch_size: The most samples in a batch.
        shuffle: If False, every epoch is the same, sorted from longest to shortest.
        seed: Decides every epoch's batches.
        method: "tight" pads less than "fast", and takes longer to plan. Lengths with several
            fields or axes have a planner of their own, whichever is given.
        weights: How often each sample comes, relative to the others.
        samples_per_epoch: How many samples are drawn for an epoch. By default, as many as there
            are, less any that are skipped.
        pool_batches: For "fast", how many batches' worth of random samples are sorted together.
            More gives less padding, and fewer gives more variety.
        multiple_of, boundaries: How the collate rule rounds the longest up. With fields, dicts.
        largest_first: Start with the largest batch, then the one with the longest sample.
        oversized: For a sample that exceeds the budget by itself: "error", "skip" or "alone".
        shard: Under a process group, whether to give only this rank's batches.
        rank, world_size: Shard as this rank of so many, whatever the process group.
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
