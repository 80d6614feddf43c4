"""Make a `Loader` behave as one that Accelerate has prepared, so that it is not wrapped again."""

import sys
import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from padcollate._compat import callers
from padcollate._util.loader_wrapper import bookmark_of
from padcollate.frameworks.private import private
from padcollate.structure.kinds import Batch, inherits

_DEALERS = ("BatchSamplerShard", "IterableDatasetShard", "DataLoaderDispatcher")


def _imported(module: str, name: str) -> Any:
    """One of Accelerate's names, or None if the program has not imported it."""
    return getattr(sys.modules.get(f"accelerate.{module}"), name, None)


def processes() -> int:
    """How many processes the program's `Accelerator` has, or 1 if it has none."""
    has_accelerator = _imported("state", "is_initialized")
    if has_accelerator is None or not has_accelerator():
        return 1
    return int(_imported("state", "PartialState")().num_processes)


def is_prepared(loader: Any) -> bool:
    if isinstance(loader, Preparable):
        return loader._is_prepared
    return inherits(type(loader), "accelerate", "DataLoaderStateMixin")


def is_dealing() -> bool:
    """Whether one of Accelerate's wrappers that deal data out to ranks is reading the caller."""
    return any(callers.is_inside(_imported("data_loader", name)) for name in _DEALERS)


def is_skipping() -> bool:
    """Whether the wrapper of `skip_first_batches` is reading the caller."""
    return callers.is_inside(_imported("data_loader", "SkipBatchSampler"))


class Preparable:
    """The attributes that Accelerate reads from a prepared loader."""

    dataset: Any
    _progress: Any
    _ranks: Any
    _is_prepared = False
    # Where a prepared loader puts its batches, or None.
    device: Any = None
    # Whether `len()` has counted all ranks' batches (True) or this rank's (False), if it has run.
    _counted_all: bool | None = None

    # `save_state` and `load_state` then call `state_dict` and `load_state_dict`.
    use_stateful_dataloader = True

    @property
    def _is_accelerate_prepared(self) -> bool:
        """`prepare` returns a loader as it is if this is true. It tells the loader nothing else."""
        accelerator = _imported("accelerator", "Accelerator")
        call = callers.locals_of(getattr(accelerator, "prepare_data_loader", None))
        # On XLA the batches must come through Accelerate's own loader.
        if call and not self._is_prepared and call["self"].distributed_type != "XLA":
            self._prepare(call["self"], call["device_placement"])
        return self._is_prepared

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        """`prepare` sets it after it has read it."""

    def _prepare(self, accelerator: Any, places_batches: bool | None) -> None:
        """Take the device and the ranks from the accelerator."""
        for option in ("split_batches", "dispatch_batches"):
            if getattr(accelerator, option):
                raise ValueError(
                    f"{option}=True would cut each batch up between the processes. Leave it out: "
                    "the loader gives every process its own batches, so batch_size and budget are "
                    "those of one process."
                )
        if not isinstance(self.dataset, IterableDataset):
            self._progress.check_in_order("Accelerate")
        if self._counted_all is False:
            warnings.warn(
                "This loader's len() has counted one rank's batches. A scheduler that is sized by "
                "that and then prepared ends too soon. Make the loader without shard=True or "
                "rank, and prepare it before its first pass.",
                stacklevel=2,
            )
        rank, ranks = _place(accelerator)
        self._ranks.assign(rank, ranks, accelerator.even_batches or ranks == 1)
        if places_batches is None:
            places_batches = accelerator.device_placement
        if places_batches:
            self.device = accelerator.device
        self._non_blocking = accelerator.non_blocking
        self._is_prepared = True

    def _length(self) -> int:
        """A prepared scheduler steps once for each rank, and so expects all ranks' batches."""
        schedule = self._progress.schedule
        if self._is_prepared or processes() == 1 or schedule.ranks.shard is False:
            return int(schedule.length())
        # transformers' Trainer prepares no scheduler, and need not prepare the loader.
        is_trainers = callers.is_inside(
            getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
        )
        will_be_prepared = schedule.ranks.is_default and not self._progress.has_begun
        self._counted_all = will_be_prepared and not is_trainers
        return int(schedule.length() * (processes() if self._counted_all else 1))

    # `skip_first_batches` builds another loader from these. See `take_over_skipping`.
    iteration = rng_types = torch_device_mesh = None
    _drop_last = _non_blocking = False

    @property
    def synchronized_generator(self) -> Any:
        """It is copied to that loader and never used, so it can lead back to this one."""
        return self

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Only from a `DataLoaderShard` does it build a loader that can be taken over."""
        skip = _imported("data_loader", "skip_first_batches")
        if skip is None or not callers.locals_of(skip):
            return type(self)
        if isinstance(self.dataset, IterableDataset):
            raise ValueError(
                "skip_first_batches cannot skip a stream's batches. Loop over the loader itself, "
                "which goes on from its state after accelerator.load_state."
            )
        return _imported("data_loader", "DataLoaderShard")


def on_device(loader: Preparable, batch: Batch) -> Batch:
    if not loader._is_prepared or loader.device is None:
        return batch
    return _imported("utils", "send_to_device")(batch, loader.device, loader._non_blocking)


def check_unprepared_length(loader: Preparable) -> None:
    if not loader._is_prepared and loader._counted_all:
        loader._counted_all = None
        warnings.warn(
            "This loader gives one rank's share, and its len() has counted the batches of all "
            "ranks, as Accelerate expects before prepare. Pass the loader to "
            "accelerator.prepare, or give make_loader shard=True.",
            stacklevel=4,
        )


def _place(accelerator: Any) -> tuple[int, int]:
    """This process's data-parallel rank and their number, as Accelerate would deal batches out."""
    mesh = private(accelerator, "_prepare_device_mesh")()
    prepare = _imported("data_loader", "prepare_data_loader")
    dealer = prepare(DataLoader([]), torch_device_mesh=mesh).batch_sampler  # type: ignore[arg-type]
    if type(dealer) is BatchSampler:  # there is one
        return 0, 1
    return private(dealer, "process_index"), private(dealer, "num_processes")


class PassStatus:
    """Tells `accumulate` when a pass ends, and `gather_for_metrics` what to keep of it then."""

    def __init__(self, running: Any) -> None:
        self._pass = running
        self._state = _imported("state", "GradientState")()
        private(self._state, "_add_dataloader")(self)

    @property
    def end_of_dataloader(self) -> bool:
        return bool(self._pass.is_over)

    @property
    def remainder(self) -> int:
        return int(self._pass.remainder)

    def close(self) -> None:
        private(self._state, "_remove_dataloader")(self)


def take_over_skipping(progress: Any, epoch: int | None) -> bool:
    """If a loader from `skip_first_batches` is starting a pass, make it read from the `Loader`.

    By itself it would skip on top of a loaded state, and its batches would be neither seeded nor
    counted. `epoch` is None unless the user has given it one.
    """
    kind = _imported("data_loader", "DataLoaderShard")
    call = callers.locals_of(getattr(kind, "__iter__", None))
    skipping: Any = call and call["self"]
    loader = getattr(skipping, "synchronized_generator", None)
    if not isinstance(loader, Preparable):
        return False
    progress.skip_to(epoch, skipping.batch_sampler.skip_batches)
    skipping.iteration = progress.epoch
    skipping.remainder = progress.schedule.remainder(progress.upcoming().steps)
    skipping.base_dataloader = _ReadAhead(loader, private(skipping, "base_dataloader"))
    return True


class _ReadAhead:
    """Stands in for the loader inside one of Accelerate's, which reads one batch ahead."""

    def __init__(self, loader: Any, replaced: Any) -> None:
        self._loader = loader
        self._replaced = replaced

    def __getattr__(self, name: str) -> Any:
        return getattr(self._replaced, name)

    def __len__(self) -> int:
        return len(self._replaced)

    def __iter__(self) -> Iterator[Batch]:
        batches, rewind = iter(self._loader), None
        for batch in batches:
            latest = bookmark_of(batches)
            if rewind is not None:
                rewind()
            yield batch
            rewind = latest
        if rewind is not None:
            rewind()
