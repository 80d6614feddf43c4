"""`Loader`: the DataLoader that shards itself, counts epochs, and saves its place."""

from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any, TypeVar, cast, overload

from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader

from padcollate._util.loader_wrapper import Rewindable
from padcollate.frameworks.accelerate import Preparable
from padcollate.frameworks.lightning import LoaderSampler
from padcollate.loading.corpus_rates import batch_rate
from padcollate.loading.gathering import restored_on_ranks
from padcollate.loading.iterator import LoaderIterator, Reader
from padcollate.loading.progress import BaseSeed, Progress
from padcollate.sampling.samplers import EpochSampler, plain_schedule
from padcollate.sampling.schedule import Stats
from padcollate.structure.kinds import Batch

T = TypeVar("T")
Array = TypeVar("Array", bound=Tensor | NDArray[Any])


class Loader(Preparable, Rewindable, DataLoader[Batch]):
    """The `DataLoader` that `make_loader` returns.

    >>> from padcollate import make_loader
    >>> loader = make_loader(range(6), list, batch_size=2)
    >>> batches = iter(loader)
    >>> next(batches), next(batches)
    ([0, 1], [2, 3])
    >>> resumed = make_loader(range(6), list, batch_size=2)
    >>> resumed.load_state_dict(loader.state_dict())
    >>> list(resumed), resumed.epoch
    ([[4, 5]], 1)

    **Ranks**

    It gives this rank's share, and looks the process group up when it is read. Before their second
    batch, the ranks compare their epoch, seed, lengths and limits, and all raise `ValueError` if
    those differ. A rank that waits 30 seconds for the others says why, and it raises when the
    process group's timeout has passed. They do not communicate in any other step.

    With `shuffle=True` all ranks have the same number of steps. Without it they have if they can,
    and every sample comes once whatever their number. Only a loader that Accelerate has prepared
    fills its last step with copies, which `gather_for_metrics` cuts.

    **Epochs**

    Each pass is the next epoch, also after a `break`. A pass that is left at its first batch, or
    at the first step of `accumulate`, is a peek, as `next(iter(loader))` is. It needs no other
    rank, and leaves the epoch and the state as they were. `len()` is that of a whole epoch, also
    after a resume.

    **Random draws**

    While a batch is read and collated, the global generators of torch (on the CPU), NumPy and
    `random` are seeded from the epoch, the step, the rank and a base seed. So augmentation differs
    between ranks and between loaders, and is the same after a resume and with any number of
    workers. The base seed is drawn from torch's generator, or from `generator=`, and the ranks take
    rank 0's when they first compare.

    The training loop's generators are left as they were, unless another thread draws from them
    while a loader with no workers reads. A generator that the dataset holds is not seeded.

    **Streams and other iterable datasets**

    Their ranks communicate in every step, a peek included, and those that have run out get batches
    from the others. A last step with too few batches is filled with copies, or left out with
    `drop_last=True`, or left uneven with `shuffle=False`. All ranks must have the same number of
    workers. A pass cannot go on after an error, and batches come in order whatever `in_order` says.

    There is no `restore_order`, and no `len()` unless a plain dataset has one. `stats()` has only
    `mean_batch_size`, once a pass has given a batch. The state has `version` 3, and the same keys
    at every step, so the loader can be given to `torch.distributed.checkpoint` as it is. See
    `BucketStream` for what a source must do.
    """

    batch_sampler: EpochSampler
    _rate: int | None = None

    def __init__(self, dataset: Any, *, batch_sampler: EpochSampler, **options: Any) -> None:
        super().__init__(dataset, batch_sampler=batch_sampler, **options)
        self._reader = Reader()
        self._rate = batch_rate(self)
        schedule = batch_sampler.epochs.schedule
        # To predict, Lightning builds a second loader around the same sampler.
        if not isinstance(batch_sampler.epochs, Progress):
            batch_sampler.epochs = Progress(schedule, base_seed=BaseSeed(self.generator))
        self._progress.arrives_in_order = not self.num_workers or options.get("in_order", True)
        # DataLoader refuses to have these set.
        vars(self).update(
            sampler=LoaderSampler(batch_sampler),
            batch_size=schedule.plain_batch_size,
            drop_last=schedule.options.drop_last,
        )

    @property
    def epoch(self) -> int:
        """The epoch of the pass that is running, or else of the next one."""
        running = self._progress.held_pass()
        if running is None or self._progress.is_chosen:
            return self._progress.epoch
        return int(running.epoch)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, from which counting goes on.

        The epoch of a state that has just been loaded keeps its position.
        """
        self._progress.start_at(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Which samples the loop has been given, as JSON. Any rank's state serves for all.

        Batches that workers or `prefetch` have only read ahead do not count. After a `break`, it is
        the state at the break, until `set_epoch` is called. For a map-style dataset, the keys are
        those of `BucketBatchSampler`'s state.
        """
        progress = self._progress
        running = self._pass_to_save()
        if running is not None and not running.is_over:
            progress.check_in_order("A state in the middle of an epoch")
        return progress.state(running)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass go on from a state. One from an epoch's last batch starts the next.

        With the same ranks and limits, the same batches follow. With others, the samples that are
        left are planned again, and each comes once. It also takes a sampler's state from any
        release, alone or inside the checkpoint of a `StatefulDataLoader`.

        Raises:
            ValueError: For a damaged state, or one with other lengths, weights, `shuffle` or
                `seed`, or if too few samples are left to give every rank equal steps. The loader is
                then as it was.
        """
        self._follow_dataset()
        self._progress.load(state)

    @overload
    def restore_order(self, outputs: Array) -> Array: ...  # type: ignore[overload-overlap]

    @overload
    def restore_order(self, outputs: Iterable[T]) -> list[T | None]: ...

    def restore_order(self, outputs: Any) -> Any:
        """Put one output for each sample, in the order of the batches, in the dataset's order.

        >>> from padcollate import make_loader
        >>> loader = make_loader(["a", "ccc", "bb"], list, lengths=[1, 3, 2], batch_size=2)
        >>> loader.restore_order([word.upper() for batch in loader for word in batch])
        ['A', 'CCC', 'BB']

        A tensor or an array gives the same, and anything else gives a list. A skipped sample is
        None in a list, and an error for a tensor. It needs `shuffle=False`.

        On several ranks, every process must call it with its own outputs, and gets those of all,
        without their gradients. Under Accelerate it also takes what `gather_for_metrics` gave.
        """
        self._progress.check_in_order("restore_order")
        return restored_on_ranks(self._progress.schedule, outputs)

    def stats(self, field: str | None = None) -> Stats:
        """The figures of `epoch`, over all ranks. With no `lengths`, each sample has length 1."""
        self._follow_dataset()
        return self._progress.schedule.stats(self.epoch, field)

    def __iter__(self) -> Any:
        return LoaderIterator(self)

    def __len__(self) -> int:
        self._follow_dataset()
        return self._length()

    @property
    def _progress(self) -> Progress:
        return cast(Progress, self.batch_sampler.epochs)

    @property
    def _ranks(self) -> Any:
        return self._progress.schedule.ranks

    @property
    def _shuffles(self) -> bool:
        return self._progress.schedule.options.shuffle

    def _pass_to_save(self) -> Any:
        """The pass that a state is in the middle of, or None."""
        # Accelerate saves every prepared loader, and an evaluation that was left must start again.
        if self._is_prepared and not self._shuffles:
            return self._progress.held_pass()
        return self._progress.unfinished_pass()

    def _bookmark(self) -> Callable[[], None] | None:
        running = self._progress.reading
        if running is None:
            return None
        return running.bookmark()

    def _follow_dataset(self) -> None:
        """A dataset may grow or shrink between epochs."""
        schedule = self._progress.schedule
        samples, planned = len(cast(Sized, self.dataset)), len(schedule.layout.lengths)
        if samples == planned:
            return
        if schedule.plain_batch_size is None:
            raise ValueError(
                f"The dataset has {samples:,} samples, and had {planned:,} when the loader was "
                "made. Make a new loader, with their lengths, weights or keys."
            )
        options = schedule.options
        shuffling = {"shuffle": options.shuffle, "seed": options.seed, "drop_last": self.drop_last}
        self._progress.schedule = plain_schedule(
            samples, schedule.plain_batch_size, schedule.ranks, **shuffling
        )


def progress_of(loader: Loader) -> Any:
    """Its `Progress`, or a stream's `StreamProgress`."""
    return loader._progress


def ranks_of(loader: Loader) -> Any:
    return loader._ranks
