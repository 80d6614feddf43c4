"""Check that the ranks' loaders hold different data, which a trainer can no longer see to."""

import zlib
from collections.abc import Sized
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset, Subset

from padcollate.sampling.ranks import Place
from padcollate.sampling.samplers import EpochSampler
from padcollate.streams.datasets import Stream
from padcollate.streams.even.exchange import Exchange

# The step before the first.
_START = 0


def check_sharding(loader: Any, exchange: Exchange) -> None:
    """Raise `ValueError` on every rank if they would train on the same samples."""
    try:
        share = _share(loader)
        _check_rank_count(share, exchange.size)
        identity = _dataset_identity(loader.dataset) if _reads_whole_dataset(loader) else 0
    except Exception as error:
        exchange.gather(_START, error)  # raises it on every rank
        raise
    identities = exchange.gather(_START, identity)
    numbers = [n - 1 for n in exchange.gather(_START, 0 if share is None else share[0] + 1) if n]
    if len(set(numbers)) < len(numbers):
        raise ValueError(
            f"The ranks of even_steps read the shares {numbers!r:.80} of the data, so some read "
            "the same samples. Give each stream or sampler its own process's rank."
        )
    if identity and len(set(identities)) == 1:
        raise ValueError(
            f"even_steps got a loader that is not sharded: all {exchange.size} ranks would read "
            f"the same {len(loader.dataset):,} samples, and no trainer can shard it from outside "
            "even_steps. Give it a DistributedSampler, or leave out make_loader's shard=False. "
            "If each rank has a dataset of its own, pass iter(loader) in each epoch."
        )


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
    elif isinstance(dataset, Stream):
        rank, ranks = dataset._source.place()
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


def _dataset_identity(dataset: Any) -> int:
    """A positive number, which tells most ranks' own datasets apart without reading a sample."""
    indices = [int(index) for index in dataset.indices[:8]] if isinstance(dataset, Subset) else []
    return 1 + zlib.crc32(repr((len(dataset), indices)).encode()) // 2
