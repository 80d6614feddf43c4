"""`Ordering`: the options of `make_loader` that choose the batches, and which of them clash."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from padcollate.sampling.ranks import LoaderRanks
from padcollate.sampling.samplers import BucketBatchSampler, EpochSampler, PackingBatchSampler
from padcollate.streams.datasets import Stream

_ALSO_FOR_PACKING = {"method", "oversized", "rows"}


@dataclass(frozen=True, kw_only=True)
class Ordering:
    batch_size: int | None
    lengths: Any
    budget: float | Mapping[str, float] | None
    capacity: float | None
    shuffle: bool
    seed: int
    ranks: LoaderRanks
    drop_last: bool
    # The sampler's other options that were given: those that need no lengths, and those that do.
    choosing: dict[str, Any]
    bucketing: dict[str, Any]

    def batch_sampler(self, lengths: Any, **found: Any) -> EpochSampler:
        """`found` are options that have been worked out from the dataset and the collate rule."""
        options: dict[str, Any] = {"shuffle": self.shuffle, "seed": self.seed, "shard": self.ranks}
        options |= self.bucketing | self.choosing | found
        if self.capacity is not None:
            return PackingBatchSampler(lengths, self.capacity, **options)
        limits: dict[str, Any] = {"budget": self.budget, "batch_size": self.batch_size}
        return BucketBatchSampler(lengths, drop_last=self.drop_last, **limits, **options)

    def check(self, dataset: Any, loader_options: Mapping[str, Any]) -> None:
        """Raise `ValueError` for any option that another would override or ignore."""
        if "rows" in self.bucketing and self.capacity is None:
            raise ValueError("rows is the number of packed rows in a batch: pass capacity too.")
        if self.bucketing and self.lengths is None:
            option = next(iter(self.bucketing))
            raise ValueError(f"{option} is an option for bucketing: pass lengths too.")
        if isinstance(dataset, IterableDataset):
            self._check_for_iterable(dataset)
            return
        if self.capacity is not None:
            self._check_capacity()
        else:
            self._check_size(dataset, loader_options.get("batch_sampler") is not None)
        for option in ("sampler", "batch_sampler"):
            if loader_options.get(option) is not None and self._chooses_order():
                raise ValueError(
                    f"{option} would choose the order, and so would lengths, weights, groups, "
                    "distinct, shuffle, shard or rank. Give one or the other."
                )

    def _chooses_order(self) -> bool:
        return self.lengths is not None or bool(self.shuffle or self._shards() or self.choosing)

    def _shards(self) -> bool:
        """Whether the user has asked for a share."""
        return not self.ranks.is_default and not self.ranks.is_whole

    def _check_for_iterable(self, dataset: IterableDataset[Any]) -> None:
        given = {"lengths": self.lengths, "budget": self.budget, "capacity": self.capacity}
        refused = [option for option, value in (given | self.choosing).items() if value is not None]
        is_batched = isinstance(dataset, Stream)
        if not is_batched and self.shuffle:
            refused.append("shuffle")
        if is_batched and self.batch_size is not None:
            refused.append("batch_size")
        if not is_batched and self.batch_size is None:
            refused.append("a missing batch_size")
        if refused:
            raise ValueError(
                f"An iterable dataset cannot be loaded with {refused[0]}. BucketStream and "
                "PackingStream batch and shuffle one, and take those options themselves."
            )

    def _check_capacity(self) -> None:
        if self.lengths is None or self.batch_size is not None or self.budget is not None:
            raise ValueError(
                "capacity needs lengths, and takes the place of batch_size and budget."
            )
        if extra := self.bucketing.keys() - _ALSO_FOR_PACKING:
            raise ValueError(f"{min(extra)} is an option for bucketing, and capacity packs.")
        if self.drop_last:
            raise ValueError(
                "drop_last has no meaning with capacity: packed batches differ in their number of "
                "samples by design, and every rank gets the same number of them. Leave it out."
            )

    def _check_size(self, dataset: Any, has_batch_sampler: bool) -> None:
        if self.batch_size is None and self.budget is None and not has_batch_sampler:
            raise ValueError("make_loader needs batch_size, or budget with lengths.")
        if self.budget is not None and self.lengths is None:
            known = (
                "dataset.lengths"
                if hasattr(type(dataset), "lengths")
                else "[one per sample], or a field's name"
            )
            raise ValueError(
                f"A budget is in the unit of the samples' lengths: pass lengths={known}."
            )
