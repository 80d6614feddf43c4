import dataclasses
from collections.abc import Iterable

from padcollate.sampling.bucketing import DEFAULT_POOL_BATCHES, BucketLimits, BucketPlanner
from padcollate.sampling.lengths import Oversized, as_lengths
from padcollate.sampling.ranks import Ranks
from padcollate.sampling.sampler import EpochSampler
from padcollate.sampling.schedule import Schedule


class BucketBatchSampler(EpochSampler):
    """Batch samples of similar length, for `DataLoader(dataset, batch_sampler=...)`.

    >>> list(BucketBatchSampler([9, 2, 8, 3, 1], budget=18, shuffle=False))
    [[0, 2], [3, 1, 4]]

    Every sample comes once an epoch, and every epoch has `len(sampler)` batches.

    Args:
        lengths: One number for each sample, in any unit.
        budget: The most that count x longest may come to, in that unit.
        batch_size: The most samples in a batch.
        shuffle: If False, every epoch is the same, sorted from longest to shortest.
        pool_batches: How many batches' worth of random samples are sorted together. More gives
            less padding, and fewer gives more variety.
        multiple_of, boundaries: How the collate rule rounds the longest up.
        largest_first: Start with the largest batch, then the one with the longest sample.
        oversized: For a sample that exceeds the budget by itself: "error", "skip" or "alone".
        shard: Under a process group, whether to give only this rank's batches.
        rank, world_size: Shard as this rank of so many, whatever the process group.
    """

    def __init__(
        self,
        lengths: Iterable[float],
        *,
        budget: float | None = None,
        batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        pool_batches: int = DEFAULT_POOL_BATCHES,
        multiple_of: int | None = None,
        boundaries: Iterable[float] | None = None,
        largest_first: bool = False,
        oversized: Oversized = "error",
        shard: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        limits = BucketLimits(budget, batch_size, pool_batches, multiple_of, boundaries, oversized)
        schedule = Schedule(
            BucketPlanner(as_lengths(lengths), limits),
            Ranks(shard, rank, world_size),
            dataclasses.asdict(limits),
            shuffle=shuffle,
            seed=seed,
            largest_first=largest_first,
        )
        super().__init__(schedule)
