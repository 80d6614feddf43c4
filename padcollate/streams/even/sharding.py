"""Check that the ranks' loaders hold different data, which a trainer can no longer see to."""

from collections.abc import Sized
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset, Subset

from padcollate.sampling.ranks import Place
from padcollate.sampling.samplers import EpochSampler
from padcollate.sampling.saved import check_settings
from padcollate.streams.datasets import Stream
from padcollate.streams.even.exchange import Exchange
from padcollate.streams.sightings import Sighting, Sightings

# The step before the first.
_START = 0


def check_sharding(loader: Any, exchange: Exchange) -> None:
    """Raise `ValueError` on every rank if they would train on the same samples."""
    found = exchange.gather(_START, lambda: _facts(loader, exchange.size))
    numbers = [share[0] for share, _ in found if share is not None]
    identities = {identity for _, identity in found}
    if len(set(numbers)) < len(numbers):
        raise ValueError(
            f"The ranks of even_steps read the shares {numbers!r:.80} of the data, so some read "
            "the same samples. Give each stream or sampler its own process's rank."
        )
    if len(identities) == 1 and None not in identities:
        raise ValueError(
            f"even_steps got a loader that is not sharded: all {exchange.size} ranks would read "
            f"the same {len(loader.dataset):,} samples, and no trainer can shard it from outside "
            "even_steps. Give it a DistributedSampler, or leave out make_loader's shard=False. "
            "If each rank has a dataset of its own, pass iter(loader) in each epoch."
        )


def check_stream(loader: Any, exchange: Exchange) -> None:
    """After the first batch: compare what the ranks' streams have found in their sources."""
    stream = getattr(loader, "dataset", loader)
    recipe = stream._recipe if isinstance(stream, Stream) else None

    def found() -> tuple[Any, list[Sighting]]:
        if recipe is None:
            return None, []
        is_shared = recipe.source.is_shared(exchange.size)
        return recipe.source.identity() if is_shared else None, recipe.passes.posted()

    sources, sightings = zip(*exchange.gather(_START, found))
    advice = "Give every rank the same files in the same order, and seed a table's shuffle()."
    for source in filter(None, sources):
        check_settings(sources[0] or source, source, "The ranks' sources differ", advice)
    Sightings().add(seen for own in sightings for seen in own)


def _facts(loader: Any, ranks: int) -> tuple[tuple[int, int] | None, Any]:
    share = _share(loader)
    _check_rank_count(share, ranks)
    return share, _dataset_identity(loader.dataset) if _reads_whole_dataset(loader) else None


def _check_rank_count(share: tuple[int, int] | None, ranks: int) -> None:
    """Ranks that hold parts of one model must get the same batches, and so must not trade."""
    if share is not None and (shares := share[1]) != ranks:
        raise ValueError(
            f"The data is sharded for {shares} ranks, and even_steps would share batches between "
            f"{ranks}. Pass the data-parallel ranks as "
            'group=dist.new_group(ranks, backend="gloo").'
        )


def _share(loader: Any) -> tuple[int, int] | None:
    """Which share of how many the loader reads, where a known stream or sampler cuts several."""
    dataset, sampler = getattr(loader, "dataset", loader), _sampler(loader)
    if isinstance(sampler, DistributedSampler):
        rank, ranks = Place(sampler.rank, sampler.num_replicas)
    elif isinstance(dataset, Stream) and not dataset._recipe.source.is_own:
        rank, ranks = dataset._recipe.ranks.place()
    elif isinstance(sampler, EpochSampler):
        rank, ranks = sampler._schedule.ranks.place()
    else:
        return None
    return None if rank is None or ranks == 1 else (rank, ranks)


def _reads_whole_dataset(loader: Any) -> bool:
    dataset, sampler = getattr(loader, "dataset", None), _sampler(loader)
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        return False
    if isinstance(sampler, EpochSampler | DistributedSampler):
        return _share(loader) is None
    return isinstance(sampler, Sized) and len(sampler) == len(dataset)


def _sampler(loader: Any) -> Any:
    """What chooses the loader's samples."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    if batch_sampler is None:
        return getattr(loader, "sampler", None)
    # Anyone else's batch sampler may shard the batches itself.
    is_torchs = type(batch_sampler).__module__.partition(".")[0] in ("torch", "torchdata")
    return batch_sampler.sampler if is_torchs else batch_sampler


def _dataset_identity(dataset: Any) -> tuple[int, ...]:
    """This tells most ranks' own datasets apart without reading a sample."""
    indices = [int(index) for index in dataset.indices[:8]] if isinstance(dataset, Subset) else []
    return len(dataset), *indices
