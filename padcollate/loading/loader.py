"""`make_loader`: a DataLoader with a collate function and a sampler that fit each other."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler

from padcollate._util.checks import check_int
from padcollate.collate import Collate
from padcollate.loading.measuring import field_lengths
from padcollate.rules import Rule
from padcollate.sampling.length_fields import as_fields
from padcollate.sampling.planners.plan import random_for, shuffled
from padcollate.sampling.ranks import Ranks, refuse_second_sharding
from padcollate.sampling.samplers import BucketBatchSampler, PackingBatchSampler
from padcollate.streams.datasets import Stream

CollateSpec = Callable[[list[Any]], Any] | str | Mapping[Any, Any] | None

_SAMPLER_OPTIONS = (
    "method",
    "weights",
    "samples_per_epoch",
    "pool_batches",
    "multiple_of",
    "boundaries",
    "largest_first",
    "oversized",
    "rank",
    "world_size",
)
# These need no lengths.
_DRAWING_OPTIONS = ("weights", "samples_per_epoch")


def make_loader(
    dataset: Any,
    collate: CollateSpec = None,
    *,
    batch_size: int | None = None,
    lengths: Iterable[Any] | Mapping[str, Any] | str | None = None,
    budget: float | Mapping[str, float] | None = None,
    capacity: float | None = None,
    shuffle: bool = False,
    seed: int = 0,
    shard: bool | None = None,
    **loader_options: Any,
) -> DataLoader[Any]:
    """A torch `DataLoader` that collates with `collate`, and buckets when given `lengths`.

    >>> [batch.lengths for batch in make_loader([[1], [2, 3], [4]], batch_size=2)]
    [tensor([1, 2]), tensor([1])]

    `collate` is a collate function, or whatever `Collate` takes. `seed` decides the order.
    `lengths` may be the name of a field, which is then measured, and so may the values of a dict
    of lengths. `capacity` packs each batch up to that many tokens in all, as for padding-free
    training. `weights` and `samples_per_epoch` work with or without lengths.
    Other options go to the `BucketBatchSampler` if it has them, and else to the `DataLoader`.
    """
    if "collate_fn" in loader_options:
        raise TypeError("Pass the collate function as make_loader's second argument.")
    options = {**loader_options, "collate_fn": as_collate(collate)}
    bucketing = {key: options.pop(key) for key in _SAMPLER_OPTIONS if key in options}
    drawing = {key: bucketing.pop(key) for key in _DRAWING_OPTIONS if key in bucketing}
    drawing = {key: value for key, value in drawing.items() if value is not None}
    if bucketing and lengths is None:
        raise ValueError(f"{next(iter(bucketing))} is an option for bucketing: pass lengths too.")
    if isinstance(dataset, IterableDataset):
        chosen = {
            "lengths": lengths,
            "budget": budget,
            "capacity": capacity,
            "shuffle": shuffle or None,
        }
        chosen |= {"shard": shard or None, **drawing}
        if isinstance(dataset, Stream):
            chosen |= {"batch_size": batch_size}
        elif batch_size is None:
            chosen["a missing batch_size"] = True
        for option, value in chosen.items():
            if value is not None:
                raise ValueError(
                    f"An iterable dataset cannot be loaded with {option}. BucketStream and "
                    "PackingStream batch, shuffle and shard one, and take those options themselves."
                )
        return DataLoader(dataset, batch_size=batch_size, **options)

    if capacity is not None:
        if lengths is None or batch_size is not None or budget is not None:
            raise ValueError(
                "capacity needs lengths, and takes the place of batch_size and budget."
            )
        if extra := bucketing.keys() - {"method", "oversized", "rank", "world_size"}:
            raise ValueError(f"{min(extra)} is an option for bucketing, and capacity packs.")
    elif options.get("batch_sampler") is not None and batch_size is None and budget is None:
        if lengths is None and not shuffle and not shard and not drawing:
            return DataLoader(dataset, **options)
    elif batch_size is None and budget is None:
        raise ValueError("make_loader needs batch_size, or budget with lengths.")
    if lengths is None and budget is not None:
        known = "dataset.lengths" if hasattr(type(dataset), "lengths") else "[one per sample]"
        raise ValueError(f"A budget is in the unit of the samples' lengths: pass lengths={known}.")
    for option in ("sampler", "batch_sampler"):
        if options.get(option) is not None and (lengths is not None or shuffle or shard or drawing):
            raise ValueError(
                f"{option} would choose the order, and so would lengths, weights, shuffle or "
                "shard. Give one or the other."
            )
    if options.get("drop_last") and lengths is not None:
        raise ValueError(
            "drop_last has no meaning with lengths: bucketed batches differ in size by design, "
            "and dropping the short ones would lose the same kind of sample every epoch."
        )
    if options.get("drop_last") and drawing:
        raise ValueError(
            f"drop_last cannot go with {min(drawing)}. For full batches, make samples_per_epoch "
            "a multiple of batch_size times the number of ranks."
        )
    if lengths is not None:
        lengths = _checked_lengths(dataset, lengths)
    elif drawing or (shard and not options.get("drop_last")):
        # torch's DistributedSampler would repeat samples to even the ranks out.
        lengths = np.ones(len(dataset), np.int64)
    else:
        if options.get("sampler") is None:
            options["sampler"] = _plain_sampler(dataset, shuffle, seed, shard)
        return DataLoader(dataset, batch_size=batch_size, **options)
    common: dict[str, Any] = (
        {"shuffle": shuffle, "seed": seed, "shard": shard} | bucketing | drawing
    )
    sampler = (
        BucketBatchSampler(lengths, budget=budget, batch_size=batch_size, **common)
        if capacity is None
        else PackingBatchSampler(lengths, capacity, **common)
    )
    return DataLoader(dataset, batch_sampler=sampler, **options)


def as_collate(collate: CollateSpec) -> Callable[[list[Any]], Any]:
    return collate if callable(collate) and not isinstance(collate, Rule) else Collate(collate)


def _checked_lengths(dataset: Any, lengths: Any) -> Any:
    """With any field names measured, and as arrays, since an iterator can be read only once."""

    def measured(given: Any) -> Any:
        return field_lengths(dataset, given) if isinstance(given, str) else given

    if isinstance(lengths, Mapping):
        lengths = {name: measured(given) for name, given in lengths.items()}
    fields = as_fields(measured(lengths))
    arrays = {name: np.stack(axes, 1) if axes[1:] else axes[0] for name, axes in fields.items()}
    if (count := len(next(iter(arrays.values())))) != len(dataset):
        raise ValueError(
            f"There are {count:,} lengths for {len(dataset):,} samples. "
            "Give one for each, in dataset order."
        )
    return arrays.get(None, arrays)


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
