"""`even_steps`: give every rank the same number of steps, whatever its loader."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any, cast

import torch.distributed as dist
from torch.utils.data import DistributedSampler, IterableDataset, Subset

from padcollate._util.checks import check_choice, check_int
from padcollate._util.loader_wrapper import LoaderWrapper
from padcollate.frameworks import accelerate
from padcollate.sampling.ranks import Place
from padcollate.sampling.samplers import EpochSampler
from padcollate.sampling.saved import check_format, check_settings, plain
from padcollate.streams.datasets import Stream
from padcollate.streams.exchange import NO_BATCH, BalancedStep, Ending, Exchange, place_in
from padcollate.streams.sightings import Sighting, Sightings
from padcollate.streams.source import is_iterable
from padcollate.structure.kinds import Batch, type_name

FORMAT_VERSION = 1

_KEYS = {"version", "loader", "steps", "ran_out", "settings"}
# The step before the first.
_START = 0


class EvenLoader(ABC):
    """A loader whose ranks take equal steps already."""

    @abstractmethod
    def _with_even_steps(self, drop_last: bool, group: Any) -> Any:
        """What `even_steps` gives for it."""


def even_steps(loader: Iterable[Batch], *, drop_last: bool = False, group: Any = None) -> EvenSteps:
    """Wrap a loader so that all ranks take the same number of steps, and no batch is lost.

    >>> list(even_steps([[1, 2], [3]]))  # with no process group, nothing changes
    [[1, 2], [3]]

    The loader that `make_loader` gives for a stream has this built in, and is only given the two
    options. The rest of this is about any other loader.

    A rank whose loader has run out gets batches from the ranks that still have some. An error in
    one rank's loader is raised on all. Iterate over the result once for each epoch, on every rank,
    and leave the loop early only on all ranks at the same step.

    The result has no `len()`. Its other attributes are the loader's. Put `prefetch` outside it, as
    in `prefetch(even_steps(loader), device)`, so that batches travel between ranks before they
    reach the GPU. A batch that travels is pickled.

    Args:
        loader: A DataLoader, or any other iterable, that gives only this rank's batches. A trainer
            cannot shard it once it is wrapped, so a map-style loader that reads the same whole
            dataset on every rank is an error.
        drop_last: If too few batches are left for the last step, leave them out. By default the
            step is filled with copies, fewer than there are ranks, which bias an evaluation.
        group: A gloo process group of the data-parallel ranks. By default, all ranks make one
            together at the first batch. With tensor or pipeline parallelism, pass a group, and give
            the stream the `rank` and `world_size` within it.

    **Resuming**

    If the loader has `state_dict()` and `load_state_dict()`, so does the result. Each rank must
    save and load its own state, with the same number of ranks. The state has `version` 1, and holds
    the loader's state, the rank, the count of steps, and whether the loader had run out.

    `torch.distributed.checkpoint` keeps one copy of each key and needs the keys to stay the same,
    so give it `{f"data{rank}": pickle.dumps(steps.state_dict())}`.

    **Cost**

    While every rank has data, it sends each of the others 2 kB in a step, from the CPU, and no
    batch is read ahead. The group opens a socket between every two ranks.

    Once some ranks have run out, other ranks load their batches and send them over gloo. A step
    then takes one more round of messages for each batch that the busiest rank must load. If one
    rank of eight has data left, it loads eight.
    """
    if not is_iterable(loader):
        raise TypeError(f"even_steps takes a loader or other iterable, not a {type_name(loader)}.")
    if accelerate.is_prepared(loader):
        raise ValueError(
            "This loader was prepared by Accelerate, which would shard it again and end each "
            "rank's epoch at its own last batch. Give even_steps the loader unprepared, and move "
            "its batches with prefetch(steps, accelerator.device)."
        )
    check_choice("drop_last", drop_last, (False, True))
    if group is not None:
        _check_group(group)
    if isinstance(loader, EvenLoader):
        return cast(EvenSteps, loader._with_even_steps(bool(drop_last), group))
    ending: Ending = "drop" if drop_last else "fill"
    if hasattr(loader, "state_dict"):
        return _StatefulEvenSteps(loader, ending, group)
    return EvenSteps(loader, ending, group)


@dataclass
class PassProgress:
    """How far this rank is in one pass."""

    steps: int = 0
    # Such a rank does not touch its loader again, which would start its next epoch.
    ran_out: bool = False


class EvenSteps(LoaderWrapper):
    """The iterable that `even_steps` returns."""

    __slots__ = ("_ending", "_group", "_may_be_at_end", "_progress", "_resumes")

    def __init__(self, loader: Any, ending: Ending, group: Any) -> None:
        self._loader = loader
        self._ending = ending
        self._group = group
        self._progress = PassProgress()
        # Whether the next pass goes on from `_progress`.
        self._resumes = False
        # Whether the loader has a state from the end of an epoch, which it has not yet acted on.
        self._may_be_at_end = False

    def __iter__(self) -> Iterator[Batch]:
        # Nothing happens before the first batch: a trainer may make an iterator that it never uses.
        if not self._resumes:
            self._progress = PassProgress()
        self._resumes = False
        if place_in(self._group)[1] > 1:
            yield from self._balanced(self._progress)
        else:
            yield from self._loader
        self._progress = PassProgress()

    def __repr__(self) -> str:
        return f"even_steps(<{type(self._loader).__name__}>)"

    def _balanced(self, progress: PassProgress) -> Iterator[Batch]:
        exchange, batches = Exchange(self._group), self._own_batches()
        _check_sharding(self._loader, exchange)

        def read() -> tuple[Batch, None]:
            batch = NO_BATCH if progress.ran_out else next(batches, NO_BATCH)
            progress.ran_out = batch is NO_BATCH
            return batch, None

        while True:
            step = BalancedStep(read, exchange, progress.steps, self._ending)
            if step.batch is NO_BATCH:
                return
            if not progress.steps:
                _check_stream(self._loader, exchange)
            progress.steps += 1
            yield step.batch
            del step  # before the next is read

    def _own_batches(self) -> Iterator[Batch]:
        """A generator, so that an error in `iter(loader)` also reaches every rank."""
        if self._may_be_at_end:
            self._may_be_at_end = False
            # From such a state torchdata starts the next epoch. Other loaders first give nothing.
            is_empty = True
            for batch in self._loader:
                is_empty = False
                yield batch
            if not is_empty:
                return
        yield from self._loader


class _StatefulEvenSteps(EvenSteps):
    """For a loader with a state. `isinstance` checks for a protocol do not call `__getattr__`."""

    __slots__ = ()

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's position, with its loader's state."""
        return {
            "version": FORMAT_VERSION,
            "loader": self._loader.state_dict(),
            "steps": self._progress.steps,
            "ran_out": self._progress.ran_out,
            "settings": self._settings(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a position that this rank saved. Raises `ValueError` for another's."""
        check_format(state, "balanced loader", FORMAT_VERSION, _KEYS)
        check_settings(
            plain(state["settings"]),
            self._settings(),
            "The state was saved by another rank",
            "Save even_steps' state on every rank, and load each rank's own, with the same number "
            "of ranks. The state of make_loader's loader has no such limits.",
        )
        steps = check_int("The state's steps", plain(state["steps"]), least=0)
        ran_out = plain(state["ran_out"])
        check_choice("The state's ran_out", ran_out, (False, True))
        self._loader.load_state_dict(state["loader"])
        self._progress = PassProgress(steps, bool(ran_out))
        self._resumes = True
        self._may_be_at_end = bool(ran_out)

    def _settings(self) -> dict[str, int]:
        rank, world_size = place_in(self._group)
        return {"rank": rank, "world_size": world_size}


def _check_group(group: Any) -> None:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a process group that this rank is in, not {group!r:.60}. Make it with "
            'dist.new_group(ranks, backend="gloo").'
        )
    if "cpu:gloo" not in (backends := dist.get_backend_config(group)):
        raise ValueError(
            f"Batches travel between CPUs, so group must use gloo, and it uses {backends}. Make "
            'another with dist.new_group(ranks, backend="gloo").'
        )


def _check_sharding(loader: Any, exchange: Exchange) -> None:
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


def _check_stream(loader: Any, exchange: Exchange) -> None:
    """After the first batch: compare what the ranks' streams have found in their sources."""
    stream = getattr(loader, "dataset", loader)
    recipe = stream.recipe if isinstance(stream, Stream) else None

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
    """The loader's share, or what tells its dataset from others if it reads all of that."""
    share = _share(loader)
    # Ranks that hold parts of one model must get the same batches, and so must not trade.
    if share is not None and share[1] != ranks:
        raise ValueError(
            f"The data is sharded for {share[1]} ranks, and even_steps would share batches between "
            f"{ranks}. Pass the data-parallel ranks as "
            'group=dist.new_group(ranks, backend="gloo").'
        )
    if share is not None or not _samples_every_index(loader):
        return share, None
    # This tells most ranks' own datasets apart without reading a sample.
    dataset = loader.dataset
    indices = dataset.indices[:8] if isinstance(dataset, Subset) else []
    return None, (len(dataset), *map(int, indices))


def _share(loader: Any) -> tuple[int, int] | None:
    """Which share of how many the loader reads, where a known stream or sampler cuts several."""
    dataset, sampler = getattr(loader, "dataset", loader), _sampler(loader)
    if isinstance(sampler, DistributedSampler):
        rank, ranks = Place(sampler.rank, sampler.num_replicas)
    elif isinstance(dataset, Stream) and not dataset.recipe.source.is_own:
        rank, ranks = dataset.recipe.ranks.place()
    elif isinstance(sampler, EpochSampler):
        rank, ranks = sampler.epochs.schedule.ranks.place()
    else:
        return None
    if rank is None or ranks == 1:
        return None
    return (rank, ranks)


def _samples_every_index(loader: Any) -> bool:
    """For a loader that has no known share."""
    dataset, sampler = getattr(loader, "dataset", None), _sampler(loader)
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        return False
    if isinstance(sampler, EpochSampler | DistributedSampler):
        return True
    return isinstance(sampler, Sized) and len(sampler) == len(dataset)


def _sampler(loader: Any) -> Any:
    """What chooses the loader's samples."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    if batch_sampler is None:
        return getattr(loader, "sampler", None)
    # Anyone else's batch sampler may shard the batches itself.
    is_torchs = type(batch_sampler).__module__.partition(".")[0] in ("torch", "torchdata")
    if is_torchs:
        return batch_sampler.sampler
    return batch_sampler
