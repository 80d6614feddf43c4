"""`make_loader`: a DataLoader with a collate function and a sampler that fit each other."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler

from padcollate._util.checks import check_int
from padcollate.collate import Collate
from padcollate.loading.measuring import measure_fields
from padcollate.loading.ordering import Ordering
from padcollate.rules import Rule
from padcollate.sampling.lengths import Oversized, as_fields
from padcollate.sampling.plan import random_for, shuffled
from padcollate.sampling.planners.planner import Method
from padcollate.sampling.ranks import Ranks, refuse_second_sharding
from padcollate.sampling.samplers import EpochSampler
from padcollate.structure.kinds import Batch, Sample

CollateSpec = Callable[[list[Sample]], Batch] | str | Mapping[Any, Any] | None

# The options that a pass to measure lengths shares with the loader.
_WORKER_OPTIONS = ("num_workers", "worker_init_fn", "multiprocessing_context", "timeout")

if TYPE_CHECKING:

    class Loader(DataLoader[Batch]):
        """What editors see. With no lengths or weights, the batch sampler is torch's own."""

        batch_sampler: EpochSampler

else:
    Loader = DataLoader


def make_loader(
    dataset: Any,
    collate: CollateSpec = None,
    *,
    batch_size: int | None = None,
    lengths: Iterable[Any] | Mapping[str, Any] | str | int | None = None,
    budget: float | Mapping[str, float] | None = None,
    capacity: float | None = None,
    shuffle: bool = False,
    seed: int = 0,
    shard: bool | None = None,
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

    For a map-style dataset it needs `batch_size`, `budget`, `capacity` or a `batch_sampler`. With
    `lengths` it refuses `drop_last`, because bucketed batches differ in size by design.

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
        capacity: Pack each batch up to this many tokens in all, as for padding-free training.
        shuffle, seed: Whether the order is random, and which order that is. The workers' seeds come
            from torch as usual.
        shard: Under a process group, whether to give only this rank's batches.
        weights, samples_per_epoch: As in `BucketBatchSampler`, with or without `lengths`.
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
        drawing=_given(weights=weights, samples_per_epoch=samples_per_epoch),
        bucketing=_given(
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
    batching = _batching(dataset, ordering, loader_options)
    loader = Loader(dataset, collate_fn=collate_fn, **(loader_options | batching))
    is_in_order = not loader.num_workers or loader_options.get("in_order", True)
    if not is_in_order and isinstance(loader.batch_sampler, EpochSampler):
        loader.batch_sampler._arrives_in_order = False
    return loader


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _batching(dataset: Any, ordering: Ordering, loader_options: dict[str, Any]) -> dict[str, Any]:
    """The options of `DataLoader` that decide which samples make each batch."""
    if isinstance(dataset, IterableDataset):
        return {"batch_size": ordering.batch_size}
    if ordering.lengths is not None:
        lengths = _checked_lengths(dataset, ordering.lengths, loader_options)
        return {"batch_sampler": ordering.batch_sampler(lengths)}
    # torch's DistributedSampler would repeat samples to even the ranks out.
    if ordering.drawing or (ordering.shard and not loader_options.get("drop_last")):
        return {"batch_sampler": ordering.batch_sampler(np.ones(len(dataset), np.int64))}
    if ordering.batch_size is None:  # the user has given a batch sampler
        return {}
    if loader_options.get("sampler") is not None:
        return {"batch_size": ordering.batch_size}
    sampler = _plain_sampler(dataset, ordering.shuffle, ordering.seed, ordering.shard)
    return {"batch_size": ordering.batch_size, "sampler": sampler}


def as_collate(collate: CollateSpec) -> Callable[[list[Sample]], Batch]:
    return collate if callable(collate) and not isinstance(collate, Rule) else Collate(collate)


def _checked_lengths(dataset: Any, lengths: Any, loader_options: Mapping[str, Any]) -> Any:
    """With any field names measured, and as arrays, since an iterator can be read only once."""
    fields = as_fields(_measured(dataset, lengths, loader_options))
    arrays = {name: np.stack(axes, 1) if axes[1:] else axes[0] for name, axes in fields.items()}
    if (count := len(next(iter(arrays.values())))) != len(dataset):
        raise ValueError(
            f"There are {count:,} lengths for {len(dataset):,} samples. "
            "Give one for each, in dataset order."
        )
    return arrays.get(None, arrays)


def _measured(dataset: Any, lengths: Any, loader_options: Mapping[str, Any]) -> Any:
    given = dict(lengths) if isinstance(lengths, Mapping) else {None: lengths}
    names = {key: name for key, name in given.items() if _is_field_name(name, len(dataset))}
    # A dict by index, whose values are numbers, is no list of fields.
    if not names or not all(key is None or isinstance(key, str) for key in given):
        return lengths
    workers = {key: loader_options[key] for key in _WORKER_OPTIONS if key in loader_options}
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
        return super().__iter__()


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
