"""`make_loader`: a DataLoader with a collate function and a sampler that fit each other."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from padcollate.collate import Collate, Rule
from padcollate.loading.loader import Loader
from padcollate.loading.measuring import check_corpora, measure_fields, read_keys
from padcollate.loading.rule_rounding import rounding_options
from padcollate.loading.streaming.loader import stream_loader
from padcollate.sampling.lengths import Oversized, as_fields
from padcollate.sampling.plan import Method
from padcollate.sampling.ranks import LoaderRanks
from padcollate.sampling.samplers import (
    BucketBatchSampler,
    EpochSampler,
    PackingBatchSampler,
    plain_schedule,
)
from padcollate.streams.datasets import Stream
from padcollate.structure.kinds import Batch, Sample

CollateSpec = Callable[[list[Sample]], Batch] | str | Mapping[Any, Any] | None

# The options that a pass to measure samples shares with the loader.
_WORKER_OPTIONS = ("num_workers", "worker_init_fn", "multiprocessing_context", "timeout")
_SAMPLER_OPTIONS = ("sampler", "batch_sampler")
_ALSO_FOR_PACKING = {"method", "oversized", "rows"}


def make_loader(
    dataset: Any,
    collate: CollateSpec = None,
    *,
    batch_size: int | None = None,
    lengths: Iterable[Any] | Mapping[str, Any] | str | int | None = None,
    budget: float | Mapping[str, float] | None = None,
    capacity: float | None = None,
    rows: int | None = None,
    shuffle: bool | None = None,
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
    """A `Loader` that collates with `collate`, and buckets when given `lengths`.

    >>> [batch.lengths for batch in make_loader([[1], [2, 3], [4]], batch_size=2)]
    [tensor([1, 2]), tensor([1])]

    It needs `batch_size`, `budget` or `capacity`. The same call serves one process or many, in a
    plain loop, Lightning or Accelerate.

    With `lengths`, it takes `multiple_of` and `boundaries` from the rule that pads that field, so
    that a budget counts that padding. To find the rule it reads three samples, and compares their
    sizes with their lengths. That works for `Pad`, `Bucket`, `TransformersCollate`, and
    `PadFeatures` with one of padcollate's transforms, whose lengths may be in samples or in frames.
    Give the two options yourself for lengths in another unit, such as seconds, for a rule inside
    `Each` or `Maybe`, and for a collate function of your own.

    A `BucketStream` or `PackingStream` has its own limits, and any other iterable dataset takes
    `batch_size`. With a `sampler` or `batch_sampler` of your own, the order is not the loader's to
    choose. You then get a plain `DataLoader`, which neither shards nor resumes.

    Args:
        dataset: A map-style or iterable dataset, or a `BucketStream` or `PackingStream`.
        collate: A collate function, or whatever `Collate` takes.
        batch_size, budget: The most samples in a batch, and the most that count x longest may be.
        lengths: As in `BucketBatchSampler`. A field's name, alone or as a value in a dict, stands
            for what `measure_lengths` gives, with the loader's workers. A dataset that must be read
            is read once for all the fields. A tuple of numbers is taken as the lengths themselves,
            and not as a field's path.
        capacity, rows: Pack each batch into `rows` rows, one by default, of this many tokens.
        shuffle, seed: Whether the order is random, and which order that is. By default only a
            stream's is. For any iterable dataset, `shuffle=False` says that it is for evaluation.
        shard: False gives every sample on every rank, unless Accelerate then prepares the loader.
            For a plain iterable dataset, it says that the dataset splits itself, as for a stream.
            True also shards before there is a process group, by torchrun's `RANK` and `WORLD_SIZE`.
        rank, world_size: This process's place in a data-parallel group that is not the whole job.
        groups, distinct: As in `BucketBatchSampler`, or the name of the field that has the keys. A
            table or a manifest gives those at once, and any other dataset is read once for each.
        drop_last, weights, samples_per_epoch: As in `BucketBatchSampler`. These, `groups` and
            `distinct` work with or without `lengths`.
        method, pool_batches, multiple_of, boundaries, largest_first, oversized: As in
            `BucketBatchSampler`, whose defaults None stands for. They need `lengths`.
        loader_options: Any other option of `DataLoader`, such as `num_workers`.
    """
    if "collate_fn" in loader_options:
        raise TypeError("Pass the collate function as make_loader's second argument.")
    collate_fn = as_collate(collate)
    ranks = LoaderRanks(shard, rank, world_size)
    limits = _given(batch_size=batch_size, lengths=lengths, budget=budget, capacity=capacity)
    choosing = _given(
        weights=weights, samples_per_epoch=samples_per_epoch, groups=groups, distinct=distinct
    )
    bucketing = _given(
        rows=rows,
        method=method,
        pool_batches=pool_batches,
        multiple_of=multiple_of,
        boundaries=boundaries,
        largest_first=largest_first,
        oversized=oversized,
    )
    samplers = _given(**{name: loader_options.pop(name, None) for name in _SAMPLER_OPTIONS})

    _check_bucketing(bucketing, limits)
    if isinstance(dataset, IterableDataset):
        _check_for_iterable(dataset, limits | choosing, shuffle)
    elif capacity is not None:
        _check_for_packing(limits, bucketing, drop_last)
    else:
        _check_has_size(dataset, limits, samplers)
    if groups is None and "batch_sampler" not in samplers:
        check_corpora(dataset)

    loader_options["collate_fn"] = collate_fn
    if samplers:
        if not isinstance(dataset, IterableDataset):
            _check_one_order(samplers, ranks, any([lengths is not None, choosing, shuffle]))
        return _plain_loader(
            dataset, batch_size, {"drop_last": drop_last, **samplers, **loader_options}
        )
    if isinstance(dataset, IterableDataset):
        loader_options |= {"batch_size": batch_size, "drop_last": drop_last}
        return stream_loader(dataset, ranks, shuffle, seed, loader_options)

    shuffle = False if shuffle is None else shuffle
    shuffling: dict[str, Any] = {"shuffle": shuffle, "seed": seed, "drop_last": drop_last}
    if limits.keys() | choosing == {"batch_size"}:
        sampler = EpochSampler(
            plain_schedule(len(dataset), limits["batch_size"], ranks, **shuffling)
        )
    else:
        options = limits | choosing | bucketing | shuffling | {"shard": ranks}
        sampler = _batch_sampler(dataset, options, loader_options)
    return Loader(dataset, batch_sampler=sampler, **loader_options)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _plain_loader(dataset: Any, batch_size: int | None, options: dict[str, Any]) -> Loader:
    """torch's own, for a user's sampler."""
    if "batch_sampler" not in options or batch_size is not None:
        options["batch_size"] = batch_size
    return cast(Loader, DataLoader(dataset, **options))


def _batch_sampler(
    dataset: Any, options: dict[str, Any], loader_options: Mapping[str, Any]
) -> EpochSampler:
    """Make the sampler, once the dataset and the collate rule have completed its `options`."""
    workers = {key: loader_options[key] for key in _WORKER_OPTIONS if key in loader_options}
    for option in ("groups", "distinct"):
        if type(options.get(option)) in (str, int):
            options[option] = read_keys(dataset, options[option], workers)
    if "lengths" not in options:
        return BucketBatchSampler(np.ones(len(dataset), np.int64), **options)
    # As arrays, since an iterator can be read only once.
    fields = as_fields(_measured(dataset, options.pop("lengths"), workers))
    arrays = {name: np.stack(axes, 1) if axes[1:] else axes[0] for name, axes in fields.items()}
    if (count := len(next(iter(arrays.values())))) != len(dataset):
        raise ValueError(
            f"There are {count:,} lengths for {len(dataset):,} samples. "
            "Give one for each, in dataset order."
        )
    lengths: Any = arrays.get(None, arrays)
    if "capacity" in options:
        del options["drop_last"]
        return PackingBatchSampler(lengths, **options)
    given = _given(multiple_of=options.get("multiple_of"), boundaries=options.get("boundaries"))
    given["budget"] = options.get("budget")
    options |= rounding_options(dataset, loader_options["collate_fn"], fields, given, workers)
    return BucketBatchSampler(lengths, **options)


def as_collate(collate: CollateSpec) -> Callable[[list[Sample]], Batch]:
    if callable(collate) and not isinstance(collate, Rule):
        return collate
    return Collate(collate)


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
        if value:
            return any(isinstance(key, str) for key in value)
        return samples > 0
    return isinstance(value, str) or type(value) is int


def _check_bucketing(bucketing: Mapping[str, Any], limits: Mapping[str, Any]) -> None:
    if "rows" in bucketing and "capacity" not in limits:
        raise ValueError("rows is the number of packed rows in a batch: pass capacity too.")
    if bucketing and "lengths" not in limits:
        raise ValueError(f"{next(iter(bucketing))} is an option for bucketing: pass lengths too.")


def _check_for_iterable(dataset: Any, given: Mapping[str, Any], shuffle: bool | None) -> None:
    is_batched = isinstance(dataset, Stream)
    refused = [option for option in given if is_batched or option != "batch_size"]
    if not is_batched and shuffle:
        refused.append("shuffle")
    if not is_batched and "batch_size" not in given:
        refused.append("a missing batch_size")
    if refused:
        raise ValueError(
            f"An iterable dataset cannot be loaded with {refused[0]}. BucketStream and "
            "PackingStream batch and shuffle one, and take those options themselves."
        )


def _check_for_packing(
    limits: Mapping[str, Any], bucketing: Mapping[str, Any], drop_last: bool
) -> None:
    if limits.keys() != {"lengths", "capacity"}:
        raise ValueError("capacity needs lengths, and takes the place of batch_size and budget.")
    if extra := bucketing.keys() - _ALSO_FOR_PACKING:
        raise ValueError(f"{min(extra)} is an option for bucketing, and capacity packs.")
    if drop_last:
        raise ValueError(
            "drop_last has no meaning with capacity: packed batches differ in their number of "
            "samples by design, and every rank gets the same number of them. Leave it out."
        )


def _check_has_size(dataset: Any, limits: Mapping[str, Any], samplers: Mapping[str, Any]) -> None:
    if "batch_size" not in limits and "budget" not in limits and "batch_sampler" not in samplers:
        raise ValueError("make_loader needs batch_size, or budget with lengths.")
    if "budget" in limits and "lengths" not in limits:
        known = "[one per sample], or a field's name"
        if hasattr(type(dataset), "lengths"):
            known = "dataset.lengths"
        raise ValueError(f"A budget is in the unit of the samples' lengths: pass lengths={known}.")


def _check_one_order(samplers: Mapping[str, Any], ranks: LoaderRanks, chooses_order: bool) -> None:
    asks_for_share = not ranks.is_default and not ranks.is_whole
    if chooses_order or asks_for_share:
        raise ValueError(
            f"{next(iter(samplers))} would choose the order, and so would lengths, weights, "
            "groups, distinct, shuffle, shard or rank. Give one or the other."
        )
