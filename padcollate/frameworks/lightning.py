"""Keep a `Loader` in step with Lightning's `Trainer`, which counts epochs and batches itself.

Lightning hands a loader no reference to the trainer, so it is found among the callers.
"""

import warnings
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils.data import DistributedSampler, SequentialSampler

from padcollate._compat import callers
from padcollate.frameworks.private import private
from padcollate.structure.kinds import inherits

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")

# For each trainer, the base seeds of its training loaders, by their place among them.
_base_seeds: WeakKeyDictionary[Any, dict[int, Any]] = WeakKeyDictionary()


class LoaderSampler(DistributedSampler[int], SequentialSampler):
    """A `Loader`'s `sampler`: the samples of its next pass, one by one.

    Its bases tell Lightning not to shard the loader, nor to replace its order.
    """

    def __init__(self, batch_sampler: Any) -> None:
        self._batch_sampler = batch_sampler

    def set_epoch(self, epoch: int) -> None:
        self._batch_sampler.epochs.choose(epoch, 0)

    def __iter__(self) -> Iterator[int]:
        epochs = self._batch_sampler.epochs
        running = epochs.upcoming()
        numbers = epochs.schedule.own(running.steps)[running.position :]
        yield from running.steps.plan.reordered(numbers).indices.tolist()

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _ExactReduce:
    """A strategy's `reduce`, without its rounding down of a mean of integers.

    `self.log(sync_dist=True)` divides by the ranks' mean number of samples. That is whole only if
    samples have been repeated to make it so, and an accuracy of 1 would be logged as 1.03.
    """

    def __init__(self, reduce: Any) -> None:
        self._reduce = reduce

    def __call__(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        is_integer = isinstance(tensor, Tensor) and tensor.dtype == torch.int64
        if is_integer and isinstance(reduce_op, str) and reduce_op in ("mean", "avg"):
            tensor = tensor.float()
        return self._reduce(tensor, group=group, reduce_op=reduce_op)

    def __eq__(self, other: object) -> bool:
        """`self.log` refuses a name that it has logged with another function."""
        return other is self or other == self._reduce


def is_calling() -> bool:
    return callers.calling_package() in _PACKAGES


def calling_trainer() -> Any:
    """The `Trainer` whose own code has called padcollate, or None. A user's hook does not count."""
    if is_calling():
        for owner in callers.instances_in(_PACKAGES):
            if any(inherits(type(owner), package, "Trainer") for package in _PACKAGES):
                return owner
    return None


def check_ranks(trainer: Any, ranks: int) -> None:
    """Ranks that hold parts of one model must get the same batches."""
    shares = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", ranks)
    if ranks > shares:
        raise ValueError(
            f"The trainer's strategy has {shares} data-parallel ranks, and the loader would share "
            f"the samples between {ranks}. Give make_loader the rank and num_replicas of "
            "trainer.distributed_sampler_kwargs, as rank= and world_size=."
        )


def untrained_batches() -> int:
    """1 if a trainer is saving a checkpoint after an error in a step, which it will take again."""
    trainer = calling_trainer()
    if trainer is None:
        return 0
    count = trainer.fit_loop.epoch_loop.batch_progress.current
    return int(count.ready - count.processed)


def reads_ahead(trainer: Any) -> bool:
    """Whether it is training on a loader with no `len()`, whose next batch it always holds."""
    fetcher = private(trainer.fit_loop, "_data_fetcher")
    is_evaluating = trainer.evaluating or trainer.sanity_checking or trainer.predicting
    return not is_evaluating and hasattr(fetcher, "batches") and fetcher.length is None


def steps_trained(trainer: Any) -> int:
    """Over all epochs."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)


def set_epoch(progress: Any, epoch: int, *, is_stream: bool = False) -> None:
    """Answer Lightning's call of a loader's `set_epoch`, which comes before each pass."""
    trainer = calling_trainer()
    if trainer is None:
        return  # Fabric counts from 0 again after a resume, and the loader does not
    if trainer.world_size > 1 and not isinstance(trainer.strategy.reduce, _ExactReduce):
        trainer.strategy.reduce = _ExactReduce(trainer.strategy.reduce)
    if not trainer.training:
        progress.start_at(epoch)
        return
    _load_dropped_state(trainer, progress)
    if epoch == progress.trainers_epoch:
        return  # it has called both the sampler and the batch sampler
    follows_last = progress.trainers_epoch == epoch - 1 and not progress.is_chosen
    progress.trainers_epoch = epoch
    if trainer.overfit_batches:
        progress.start_at(0)
    elif follows_last:
        progress.leave_resumed_epoch()
    else:
        share_seed(progress)
        _start(trainer, progress, epoch, is_stream)

    if not is_stream:
        progress.schedule.check_equal_steps()
    elif progress.has_stale_peek():  # it has read a batch before it chose the epoch
        iter(private(trainer.fit_loop, "_data_fetcher"))


def _steps_done(trainer: Any, progress: Any) -> int:
    """Those of the epoch that the trainer is about to go on with."""
    loop = trainer.fit_loop.epoch_loop
    batches = loop.batch_progress
    was_stopped = batches.current.processed > 0 and not batches.is_last_batch
    was_stopped &= batches.current.processed < trainer.num_training_batches
    if progress.resumes_mid_epoch() and was_stopped and not loop.restarting:
        # It counts an epoch that max_steps cut short as finished, and would leave its rest out.
        trainer.fit_loop.epoch_progress.increment_by(-1)
        loop.restarting = True
        loop.update_restart_stage()
    batches.is_last_batch &= batches.current.ready == batches.current.processed
    if loop.restarting:
        return int(batches.current.processed)
    return 0


def _start(trainer: Any, progress: Any, epoch: int, is_stream: bool) -> None:
    """Begin a trainer's first epoch with this loader, which may be the rest of one."""
    loop = trainer.fit_loop.epoch_loop
    batches, length = loop.batch_progress, trainer.num_training_batches
    done = _steps_done(trainer, progress)
    is_mid_epoch = done > 0 and not batches.is_last_batch

    if progress.loaded is None:
        progress.start_at(epoch)
        if is_mid_epoch:
            warnings.warn(
                "The checkpoint does not say which samples of its epoch are done, so that epoch "
                "starts again.",
                stacklevel=2,
            )
            _set_count(batches, 0)
    elif is_mid_epoch:
        progress.resume_epoch()
        # It ends the epoch when its count reaches len(), however the rest has been planned.
        if not is_stream and length == progress.schedule.length():
            _set_count(batches, length - progress.steps_left())
    elif done and not is_stream:
        # The epoch's last batch is done. Unless it moves on at once, it may ask for one more.
        _set_count(batches, length)
        if loop.restarted_on_train_batch_end:
            progress.leave_resumed_epoch()
        else:
            progress.resume_epoch()
    elif batches.total.processed:
        progress.leave_resumed_epoch()
    if is_stream and done and batches.is_last_batch and loop.restarted_on_train_batch_end:
        # It has moved on to the next epoch, and would take that one as finished too.
        batches.is_last_batch = False
        _set_count(batches, 0)


def share_seed(progress: Any) -> None:
    """A loader that is made anew for each epoch draws as the first one, whose seed is saved."""
    trainer = calling_trainer()
    if trainer is None or trainer.train_dataloader is None:
        return
    seeds = _base_seeds.setdefault(trainer, {})
    for place in _places(_stateful_loaders(trainer), progress):
        if progress.loaded is None:
            progress.base_seed = seeds.get(place, progress.base_seed)
        seeds[place] = progress.base_seed


def _load_dropped_state(trainer: Any, progress: Any) -> None:
    """Lightning loads no state after an epoch's end, or once it has been asked for its steps."""
    states = private(trainer.fit_loop, "_combined_loader_states_to_load")
    loaders = _stateful_loaders(trainer)
    if len(states) != len(loaders):
        return
    for place in _places(loaders, progress):
        if states[place] is not None:
            loaders[place].load_state_dict(states[place])
            states[place] = None  # a loader that is made for a later epoch must not find it


def _stateful_loaders(trainer: Any) -> list[Any]:
    """The training loaders that have a state in a checkpoint, in its order."""
    loaders = private(trainer.fit_loop, "_combined_loader").flattened
    return [loader for loader in loaders if hasattr(loader, "load_state_dict")]


def _places(loaders: list[Any], progress: Any) -> list[int]:
    return [n for n, loader in enumerate(loaders) if progress.belongs_to(loader)]


def _set_count(batches: Any, count: int) -> None:
    current = batches.current
    current.ready = current.started = current.processed = count
    # It adds the last one itself, if the checkpoint was saved as that batch ended.
    current.completed = count - (batches.total.processed - batches.total.completed)


def record_indices(batch_sampler: Any, batches: Iterator[list[int]]) -> None:
    """To predict, Lightning wraps the batch sampler, and tells writers each batch's indices."""
    if type(batch_sampler).__module__.partition(".")[0] in _PACKAGES:
        batch_sampler.seen_batch_indices = list(batches)
