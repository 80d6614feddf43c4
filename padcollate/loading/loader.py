"""`make_loader`: a DataLoader with a collate function and a sampler that fit each other."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, Sampler

from padcollate._util.checks import check_int
from padcollate.collate import Collate
from padcollate.loading.accumulation import fixed_sizes
from padcollate.loading.measuring import measure_fields, read_keys
from padcollate.loading.ordering import Ordering
from padcollate.loading.rule_rounding import rounding_options
from padcollate.rules import Rule
from padcollate.sampling.lengths import Oversized, as_fields
from padcollate.sampling.plan import random_for, shuffled
from padcollate.sampling.planners.planner import Method
from padcollate.sampling.ranks import Ranks, refuse_second_sharding
from padcollate.sampling.samplers import EpochSampler
from padcollate.sampling.schedule import Stats
from padcollate.structure.kinds import Batch, Sample

CollateSpec = Callable[[list[Sample]], Batch] | str | Mapping[Any, Any] | None

# The options that a pass to measure samples shares with the loader.
_WORKER_OPTIONS = ("num_workers", "worker_init_fn", "multiprocessing_context", "timeout")


class Loader(DataLoader[Batch]):
    """What `make_loader` returns."""

    if TYPE_CHECKING:  # with no lengths, weights or keys, it is torch's own
        batch_sampler: EpochSampler

    def __iter__(self) -> Any:
        if not isinstance(sampler := self.batch_sampler, EpochSampler):
            return super().__iter__()
        # Workers may drain a short epoch at once, which the sampler must not take for a whole pass.
        sampler._epochs.read_ahead = self.num_workers * (self.prefetch_factor or 0)
        try:
            return super().__iter__()
        finally:
            sampler._epochs.read_ahead = 0

    def stats(self, field: str | None = None) -> Stats:
        """The next epoch's figures, over all ranks. With no `lengths`, each sample has length 1."""
        batches: Any = self.batch_sampler
        if isinstance(batches, EpochSampler):
            return batches.stats(field)
        if isinstance(self.dataset, IterableDataset) or type(batches) is not BatchSampler:
            raise TypeError(
                "stats() needs a loader that chooses its own batches, and this one has a stream or "
                "another batch sampler."
            )
        sizes, ranks = fixed_sizes(batches), getattr(batches.sampler, "num_replicas", 1)
        samples, largest = int(sizes.sum()) * ranks, int(sizes.max(initial=0))
        return Stats(samples, len(sizes) * ranks, 0.0, samples, samples, largest, 0)


def make_loader(
    dataset: Any,
    collate: CollateSpec = None,
    *,
    batch_size: int | None = None,
    lengths: Iterable[Any] | Mapping[str, Any] | str | int | None = None,
    budget: float | Mapping[str, float] | None = None,
    capacity: float | None = None,
    rows: int | None = None,
    shuffle: bool = False,
    seed: int = 0,
    shard: bool | None = None,
    drop_last: bool = False,
    groups: Iterable[Any] | str | int | None = None,
    distinct: Iterable[Any] | str | int | None = None,
    weights: Iterable[float] | None = None,
    samples_per_epoch: int | None = None,
    method: Method | None = None,
    pool_batches: int | None = None,
    multiple_of: int | Mapping[str, int] | None = None,
    boundaries: Iterable[float] | Mapping[str, Iterable[float]] | None = None,
    largest_first: bool | None = None,
    oversized: Oversized | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    **loader_options: Any,
) -> Loader:
    """A torch `DataLoader` that collates with `collate`, and buckets when given `lengths`.

    >>> [batch.lengths for batch in make_loader([[1], [2, 3], [4]], batch_size=2)]
    [tensor([1, 2]), tensor([1])]

    For a map-style dataset it needs `batch_size`, `budget`, `capacity` or a `batch_sampler`. The
    loader's `stats()` gives the next epoch's `Stats`.

    With `lengths`, it takes `multiple_of` and `boundaries` from the rule that pads that field, so
    that a budget counts that padding. To find the rule it reads three samples, and compares their
    sizes with their lengths. That works for `Pad`, `Bucket`, `TransformersCollate`, and
    `PadFeatures` with one of padcollate's transforms, whose lengths may be in samples or in frames.
    Give the two options yourself for lengths in another unit, such as seconds, for a rule inside
    `Each` or `Maybe`, and for a collate function of your own.

    Without `lengths`, `shard=True` makes random batches, with equal steps on every rank and no
    sample lost or repeated. With `drop_last=True` as well it uses torch's `DistributedSampler`, so
    make the loader after the process group, and call `loader.sampler.set_epoch`.

    Args:
        dataset: A map-style or iterable dataset, or a `BucketStream` or `PackingStream`.
        collate: A collate function, or whatever `Collate` takes.
        batch_size, budget: The most samples in a batch, and the most that count x longest may be.
        lengths: As in `BucketBatchSampler`. A field's name, alone or as a value in a dict, stands
            for what `measure_lengths` gives, with the loader's workers. A dataset that must be read
            is read once for all the fields. A tuple of numbers is taken as the lengths themselves,
            and not as a field's path.
        capacity, rows: Pack each batch into `rows` rows, one by default, of this many tokens.
        shuffle, seed: Whether the order is random, and which order that is. The workers' seeds come
            from torch as usual.
        shard: Under a process group, whether to give only this rank's batches.
        groups, distinct: As in `BucketBatchSampler`, or the name of the field that has the keys. A
            table or a manifest gives those at once, and any other dataset is read once for each.
        drop_last, weights, samples_per_epoch: As in `BucketBatchSampler`. These, `groups` and
            `distinct` work with or without `lengths`.
        method, pool_batches, multiple_of, boundaries, largest_first, oversized, rank, world_size:
            As in `BucketBatchSampler`, whose defaults None stands for. They need `lengths`.
        loader_options: Any other option of `DataLoader`, such as `num_workers`.
    """
    if "collate_fn" in loader_options:
        raise TypeError("Pass the collate function as make_loader's second argument.")
    collate_fn = as_collate(collate)
    ordering = Ordering(
        batch_size=batch_size,
        lengths=lengths,
        budget=budget,
        capacity=capacity,
        shuffle=shuffle,
        seed=seed,
        shard=shard,
        drop_last=drop_last,
        choosing=_given(
            weights=weights, samples_per_epoch=samples_per_epoch, groups=groups, distinct=distinct
        ),
        bucketing=_given(
            rows=rows,
            method=method,
            pool_batches=pool_batches,
            multiple_of=multiple_of,
            boundaries=boundaries,
            largest_first=largest_first,
            oversized=oversized,
            rank=rank,
            world_size=world_size,
        ),
    )
    ordering.check(dataset, loader_options)
    batching = _batching(dataset, collate_fn, ordering, loader_options)
    loader = Loader(dataset, collate_fn=collate_fn, **(loader_options | batching))
    if loader.num_workers and isinstance(loader.batch_sampler, EpochSampler):
        loader.batch_sampler._arrives_in_order = loader_options.get("in_order", True)
    if "sampler" in batching:
        # So that one line chooses the epoch, with `lengths` or without.
        vars(loader.batch_sampler)["set_epoch"] = getattr(loader.sampler, "set_epoch", _same_order)
    return loader


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _same_order(epoch: int) -> None:
    """`set_epoch` for a loader that does not shuffle."""
    check_int("epoch", epoch, least=0)


def _batching(
    dataset: Any, collate: Any, ordering: Ordering, loader_options: dict[str, Any]
) -> dict[str, Any]:
    """The options of `DataLoader` that decide which samples make each batch."""
    by_torch = {"batch_size": ordering.batch_size, "drop_last": ordering.drop_last}
    if isinstance(dataset, IterableDataset):
        return by_torch
    # torch's DistributedSampler would repeat samples to even the ranks out.
    shares_out = ordering.shard and not ordering.drop_last
    if ordering.lengths is not None or ordering.choosing or shares_out:
        workers = {key: loader_options[key] for key in _WORKER_OPTIONS if key in loader_options}
        return {"batch_sampler": _batch_sampler(dataset, collate, ordering, workers)}
    if ordering.batch_size is None:  # the user has given a batch sampler
        return {"drop_last": ordering.drop_last}
    if loader_options.get("sampler") is not None:
        return by_torch
    sampler = _plain_sampler(dataset, ordering.shuffle, ordering.seed, ordering.shard)
    return by_torch | {"sampler": sampler}


def _batch_sampler(
    dataset: Any, collate: Any, ordering: Ordering, workers: Mapping[str, Any]
) -> EpochSampler:
    found: dict[str, Any] = {
        option: read_keys(dataset, name, workers)
        for option in ("groups", "distinct")
        if type(name := ordering.choosing.get(option)) in (str, int)
    }
    if ordering.lengths is None:
        return ordering.batch_sampler(np.ones(len(dataset), np.int64), **found)
    # As arrays, since an iterator can be read only once.
    fields = as_fields(_measured(dataset, ordering.lengths, workers))
    arrays = {name: np.stack(axes, 1) if axes[1:] else axes[0] for name, axes in fields.items()}
    if (count := len(next(iter(arrays.values())))) != len(dataset):
        raise ValueError(
            f"There are {count:,} lengths for {len(dataset):,} samples. "
            "Give one for each, in dataset order."
        )
    if ordering.capacity is None:
        given = ordering.bucketing | {"budget": ordering.budget}
        found |= rounding_options(dataset, collate, fields, given, workers)
    return ordering.batch_sampler(arrays.get(None, arrays), **found)


def as_collate(collate: CollateSpec) -> Callable[[list[Sample]], Batch]:
    return collate if callable(collate) and not isinstance(collate, Rule) else Collate(collate)


def _measured(dataset: Any, lengths: Any, workers: Mapping[str, Any]) -> Any:
    given = dict(lengths) if isinstance(lengths, Mapping) else {None: lengths}
    names = {key: name for key, name in given.items() if _is_field_name(name, len(dataset))}
    # A dict by index, whose values are numbers, is no list of fields.
    if not names or not all(key is None or isinstance(key, str) for key in given):
        return lengths
    found = measure_fields(dataset, list(names.values()), workers)
    given |= {key: found[name] for key, name in names.items()}
    return given if isinstance(lengths, Mapping) else given[None]


def _is_field_name(value: Any, samples: int) -> bool:
    """A tuple of numbers is a list of lengths, and so is `()` for an empty dataset."""
    if isinstance(value, tuple):
        return any(isinstance(key, str) for key in value) if value else samples > 0
    return isinstance(value, str) or type(value) is int


def _plain_sampler(dataset: Any, shuffle: bool, seed: int, shard: bool | None) -> Any:
    seed = check_int("seed", seed, least=0)
    rank, ranks = Ranks(shard).place()
    if shard and ranks > 1:
        return _Sharded(dataset, ranks, rank, shuffle, seed, drop_last=True)
    return _Shuffled(dataset, seed) if shuffle else None


class _Sharded(DistributedSampler[int]):
    def __iter__(self) -> Iterator[int]:
        refuse_second_sharding("loader", "Make the loader with shard=False.")
        yield from super().__iter__()
        self.epoch += 1


class _Shuffled(Sampler[int]):
    """Each pass's order depends on its number alone, and not on how far the last was read."""

    def __init__(self, dataset: Sized, seed: int) -> None:
        self._dataset = dataset
        self._seed = seed
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = check_int("epoch", epoch, least=0)

    def __len__(self) -> int:
        return len(self._dataset)

    def __iter__(self) -> Iterator[int]:
        order = shuffled(random_for(self._seed, self._epoch), len(self))
        self._epoch += 1
        yield from order.data
