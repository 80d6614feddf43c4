"""`make_loader`: a DataLoader with a collate function and a sampler that fit each other."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, cast

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from padcollate.collate import Collate, Rule
from padcollate.loading.loader import Loader
from padcollate.loading.measuring import check_corpora, measure_fields, read_keys
from padcollate.loading.rule_rounding import rounding_options
from padcollate.loading.sample_shapes import WORKER_OPTIONS
from padcollate.loading.streaming.loader import stream_loader
from padcollate.sampling.lengths import Oversized, as_fields, check_count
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

# The options that say which samples an epoch has and how they are ordered, whatever their lengths.
_CHOOSING = {"shuffle", "shard", "groups", "distinct", "weights", "samples_per_epoch"}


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
            is read once for all the fields. Under a budget or capacity, lengths that change when a
            sample is read again are an error. A tuple of numbers is the lengths, and not a path.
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
    loader_options["collate_fn"] = as_collate(collate)
    ranks = LoaderRanks(shard, rank, world_size)
    batching = _given(
        batch_size=batch_size,
        lengths=lengths,
        budget=budget,
        capacity=capacity,
        rows=rows,
        drop_last=drop_last or None,
        groups=groups,
        distinct=distinct,
        weights=weights,
        samples_per_epoch=samples_per_epoch,
        method=method,
        pool_batches=pool_batches,
        multiple_of=multiple_of,
        boundaries=boundaries,
        largest_first=largest_first,
        oversized=oversized,
    )
    samplers = _given(
        **{key: loader_options.pop(key, None) for key in ("sampler", "batch_sampler")}
    )
    asks_for_share = not ranks.is_default and not ranks.is_whole
    flags = _given(shuffle=shuffle or None, shard=asks_for_share or None)
    _check_options(dataset, {*batching, *samplers, *flags})
    if groups is None and "batch_sampler" not in samplers:
        check_corpora(dataset)

    if samplers:
        return cast(Loader, DataLoader(dataset, **batching, **samplers, **loader_options))
    if isinstance(dataset, IterableDataset):
        loader_options |= {"batch_size": batch_size, "drop_last": drop_last}
        return stream_loader(dataset, ranks, shuffle, seed, loader_options)
    options = batching | {"shuffle": shuffle or False, "seed": seed}
    if batching.keys() <= {"batch_size", "drop_last"}:
        sampler = EpochSampler(plain_schedule(len(dataset), ranks=ranks, **options))
    else:
        sampler = _batch_sampler(dataset, options | {"shard": ranks}, loader_options)
    return Loader(dataset, batch_sampler=sampler, **loader_options)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _check_options(dataset: Any, given: set[str]) -> None:
    """Refuse any option that has no meaning beside the others."""
    allowed = {"batch_size", "drop_last"}
    if given & {"sampler", "batch_sampler"}:
        allowed |= {"sampler", "batch_sampler"}
        reason = "with a sampler of your own, which chooses the order. Give one or the other"
    elif isinstance(dataset, Stream):
        allowed = {"shuffle", "shard", "drop_last"}
        reason = "to a BucketStream or PackingStream, which has its own limits"
    elif isinstance(dataset, IterableDataset):
        allowed |= {"shard"}
        reason = "to an iterable dataset. BucketStream and PackingStream batch and shuffle one"
    elif "lengths" not in given:
        allowed |= _CHOOSING
        reason = "without lengths: pass lengths=[one for each sample], or a field's name"
    elif "capacity" in given:
        allowed = _CHOOSING | {"lengths", "capacity", "rows", "method", "oversized"}
        reason = "with capacity, which packs as many samples as fit. Leave it out"
    else:
        allowed = given - {"rows"}
        reason = "to padded batches: pass capacity too"
    if refused := sorted(given - allowed):
        raise ValueError(f"{refused[0]} does not apply {reason}.")
    has_size = given & {"batch_size", "budget", "capacity", "batch_sampler"}
    if not has_size and not isinstance(dataset, Stream):
        raise ValueError("make_loader needs batch_size, or lengths with budget or capacity.")


def _batch_sampler(
    dataset: Any, options: dict[str, Any], loader_options: Mapping[str, Any]
) -> EpochSampler:
    """Make the sampler, once the dataset and the collate rule have completed its `options`."""
    workers = {key: loader_options[key] for key in WORKER_OPTIONS if key in loader_options}
    for option in ("groups", "distinct"):
        if type(options.get(option)) in (str, int):
            options[option] = read_keys(dataset, options[option], workers)
    if "lengths" not in options:
        return BucketBatchSampler(np.ones(len(dataset), np.int64), **options)
    # As arrays, since an iterator can be read only once.
    is_limit = "budget" in options or "capacity" in options
    fields = as_fields(_measured(dataset, options.pop("lengths"), workers, is_limit))
    arrays = {name: np.stack(axes, 1) if axes[1:] else axes[0] for name, axes in fields.items()}
    check_count("lengths", next(iter(arrays.values())), len(dataset))
    lengths: Any = arrays.get(None, arrays)
    if "capacity" in options:
        return PackingBatchSampler(lengths, **options)
    options |= rounding_options(dataset, loader_options["collate_fn"], fields, options, workers)
    return BucketBatchSampler(lengths, **options)


def as_collate(collate: CollateSpec) -> Callable[[list[Sample]], Batch]:
    if callable(collate) and not isinstance(collate, Rule):
        return collate
    return Collate(collate)


def _measured(dataset: Any, lengths: Any, workers: Mapping[str, Any], is_limit: bool) -> Any:
    given = dict(lengths) if isinstance(lengths, Mapping) else {None: lengths}
    names = {key: name for key, name in given.items() if _is_field_name(name, len(dataset))}
    # A dict by index, whose values are numbers, is no list of fields.
    if not names or not all(key is None or isinstance(key, str) for key in given):
        return lengths
    found = measure_fields(dataset, list(names.values()), workers, is_limit=is_limit)
    given |= {key: found[name] for key, name in names.items()}
    if isinstance(lengths, Mapping):
        return given
    return given[None]


def _is_field_name(value: Any, samples: int) -> bool:
    """A tuple of numbers is a list of lengths, and so is `()` for an empty dataset."""
    if isinstance(value, tuple):
        if value:
            return any(isinstance(key, str) for key in value)
        return samples > 0
    return isinstance(value, str) or type(value) is int
