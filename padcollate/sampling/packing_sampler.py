import dataclasses
from collections.abc import Iterable
from typing import Any

from padcollate._util.checks import check_choice
from padcollate.rules import PackRows
from padcollate.sampling.lengths import Oversized, as_lengths
from padcollate.sampling.planners.packing import PackingLimits, PackingPlanner, TightPackingPlanner
from padcollate.sampling.planners.planner import METHODS, Method
from padcollate.sampling.planners.weighted import prepared
from padcollate.sampling.ranks import Ranks
from padcollate.sampling.samplers import EpochSampler
from padcollate.sampling.schedule import Schedule


class PackingBatchSampler(EpochSampler):
    """Choose batches that fill `rows` rows of `capacity`, for the `PackRows` rule.

    >>> sampler = PackingBatchSampler([3, 5, 2, 4], 7, shuffle=False)
    >>> list(sampler), sampler.rule()
    ([[1, 2], [3, 0]], PackRows(capacity=7, rows=1))

    `method="tight"` searches for fuller rows than "fast" finds. Without weights it never needs more
    batches. The other options and the promises are those of `BucketBatchSampler`.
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
