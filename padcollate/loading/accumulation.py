"""`accumulate`: the batches of each optimizer step, with weights that make their losses fair."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from padcollate._util.checks import check_int
from padcollate._util.loader_wrapper import Rewindable, bookmark_of
from padcollate.device.prefetcher import wrapped_loader
from padcollate.loading.loader import Loader
from padcollate.loading.streaming.loader import StreamLoader
from padcollate.sampling.lengths import Indices, positions
from padcollate.sampling.samplers import EpochSampler
from padcollate.streams.exchange import Exchange, place_in
from padcollate.structure.kinds import Batch, type_name

Step = list[tuple[Batch, float]]
Count = Callable[[Batch], Any]


def accumulate(
    loader: Iterable[Batch], batches: int = 1, *, count: Count | None = None
) -> "OptimizerSteps":
    """Yield each optimizer step's batches, as a list of `(batch, weight)`.

    >>> from padcollate import make_loader
    >>> loader = make_loader([[1], [2], [3, 4, 5, 6], [7]], lengths=[1, 1, 4, 1], budget=4)
    >>> [[(len(batch.lengths), weight) for batch, weight in step] for step in accumulate(loader)]
    [[(1, 0.5)], [(3, 1.5)]]

    Multiply each batch's mean loss by its weight, call `backward`, and step the optimizer after the
    list. Do not divide by `batches` too. The weights assume that the ranks' gradients are averaged,
    as DDP and FSDP do. The result has a `len()` if the loader has, and serves for every epoch.

    By default every sample of the epoch weighs the same: a batch's weight is its samples over the
    mean number that a rank has in a step. That needs no communication. It does need to know each
    batch's size, so the loader must come from `make_loader` or have one of padcollate's samplers or
    a `batch_size`, and may be inside `prefetch`. Samples that `skip_none` leaves out still count.
    For a stream, that mean is taken from each reader's first buffer. A copy that fills the last
    step has the weight 0, with or without `count`.

    Args:
        loader: A loader. With `count`, any iterable of batches.
        batches: The batches that each rank takes in a step. The last step may have fewer.
        count: Gives the whole number of things that a batch's loss is a mean over, such as its
            labels. Each step's gradient is then that of the mean over all of them, on all ranks and
            in all its batches. A batch that counts 0 has the weight 0. Every rank must read the
            steps, since they exchange their counts.

    Raises:
        ValueError: On every rank, if a step counts 0 on all of them, or if they have different
            numbers of batches.
    """
    if count is not None and not callable(count):
        raise TypeError(f"count must be a function of a batch, not {count!r:.60}.")
    return OptimizerSteps(loader, check_int("batches", batches), count)


class OptimizerSteps(Rewindable):
    def __init__(self, loader: Any, batches: int, count: Count | None) -> None:
        self._loader = loader
        self._batches = batches
        self._count = count
        self._inner = wrapped_loader(loader)
        if count is None:
            _check_sizes_are_known(self._inner)

    def __len__(self) -> int:
        return -(-len(self._loader) // self._batches)

    def __iter__(self) -> Iterator[Step]:
        if self._count is None:
            return self._by_samples()
        return self._by_count(self._count)

    def _bookmark(self) -> Callable[[], None] | None:
        return bookmark_of(self._inner)

    def _steps(self) -> Iterator[list[tuple[Batch, int | None]]]:
        """A short last step stops at the last batch, so that a state saved then is in its epoch.

        A stream's batches come with the number of their samples that count.
        """
        batches, left = iter(self._loader), None
        for number, first in enumerate(batches):
            if left is None:  # only now has the sampler begun its pass
                left = self._batches_in_pass()
            size = left if 0 < left < self._batches else self._batches
            left -= size
            step = []
            with contextlib.nullcontext() if number else self._as_peek():
                for batch in itertools.islice(itertools.chain([first], batches), size):
                    position = self._stream_position()
                    step.append((batch, position and position.samples))
                    if position and position.is_over:
                        break
            yield step

    def _batches_in_pass(self) -> int:
        """0 if that is not known."""
        if isinstance(self._inner, StreamLoader):
            return 0
        if isinstance(getattr(self._inner, "batch_sampler", None), EpochSampler):
            return len(self._sizes()[0])
        return operator.length_hint(self._loader)

    def _stream_position(self) -> Any:
        running = isinstance(self._inner, StreamLoader) and self._inner._progress.reading
        return running.position if running else None

    @contextlib.contextmanager
    def _as_peek(self) -> Iterator[None]:
        """A `Loader` uses up no epoch for the batches that are read in here."""
        if not isinstance(self._inner, Loader):
            yield
            return
        self._inner._progress.is_in_first_step = True
        try:
            yield
        finally:
            self._inner._progress.is_in_first_step = False

    def _sizes(self) -> tuple[Indices, float]:
        """The size of each batch of this pass, and the mean over all ranks in a whole epoch."""
        sampler = self._inner.batch_sampler
        if isinstance(sampler, EpochSampler):
            sampler.epochs.schedule.check_equal_steps()
            return sampler.epochs.running_sizes()
        sizes = _fixed_sizes(sampler)
        return sizes, sizes.mean()

    def _by_samples(self) -> Iterator[Step]:
        weights = None
        for step in self._steps():
            if isinstance(self._inner, StreamLoader):
                in_step = self._inner.stats().mean_batch_size * self._batches
                yield [(batch, (samples or 0) / in_step) for batch, samples in step]
                continue
            if weights is None:
                sizes, mean = self._sizes()
                weights = iter((sizes / (mean * len(self._loader) / len(self))).tolist())
            yield [(batch, next(weights)) for batch, _ in step]

    def _by_count(self, count: Count) -> Iterator[Step]:
        exchange = Exchange(None) if place_in(None)[1] > 1 else None
        if exchange is None:
            _check_is_whole(self._inner)
        steps = self._steps()
        counted: list[tuple[Batch, int]] = []

        def read() -> tuple[int, int]:
            counted[:] = [(b, 0 if size == 0 else _whole(count(b))) for b, size in next(steps, [])]
            return len(counted), sum(own for _, own in counted)

        for number in itertools.count():
            # Below 0, to be told apart from a stream's own steps.
            found = [read()] if exchange is None else exchange.gather(-1 - number, read)
            _check_equal([batches for batches, _ in found])
            if not counted:
                return
            if not (total := sum(own for _, own in found)):
                raise ValueError(
                    f"count gave 0 for every batch of step {number}, on every rank, so there is no "
                    "mean to take. Leave out the samples that have nothing to count, such as those "
                    "whose labels were all truncated."
                )
            yield [(batch, own * len(found) / total) for batch, own in counted]


def _fixed_sizes(sampler: BatchSampler) -> Indices:
    """The size of each of torch's own batches."""
    starts = positions(len(sampler)) * sampler.batch_size
    return np.minimum(len(sampler.sampler) - starts, sampler.batch_size)  # type: ignore[arg-type]


def _whole(counted: Any) -> int:
    value = counted.item() if getattr(counted, "ndim", None) == 0 else counted
    is_whole = hasattr(value, "__index__") or (isinstance(value, float) and value.is_integer())
    if getattr(value, "ndim", 0) or not is_whole or value < 0:
        raise ValueError(
            f"count must give one whole number for a batch, which is not negative, and it gave "
            f"{counted!r:.80}. For a batch's tokens, give lengths.sum()."
        )
    return int(value)


def _check_sizes_are_known(loader: Any) -> None:
    if isinstance(loader, StreamLoader):
        return
    sampler = getattr(loader, "batch_sampler", None)
    is_mapped = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    if not is_mapped or not (isinstance(sampler, EpochSampler) or type(sampler) is BatchSampler):
        raise TypeError(
            f"accumulate cannot tell how many samples the batches of this {type_name(loader)} "
            "have, or their mean. Give it the loader from make_loader, or pass count=."
        )
    if loader.num_workers and not getattr(loader, "in_order", True):
        raise ValueError("accumulate needs the batches in order. Remove in_order=False.")


def _check_is_whole(loader: Any) -> None:
    sampler = getattr(loader, "batch_sampler", None)
    if (
        isinstance(sampler, EpochSampler)
        and (ranks := sampler.epochs.schedule.ranks.place()[1]) > 1
    ):
        raise ValueError(
            f"The loader gives one share of {ranks}, and there is no process group to add up the "
            "counts in. Call torch.distributed.init_process_group first."
        )


def _check_equal(batches: list[int]) -> None:
    if len(set(batches)) > 1:
        raise ValueError(
            f"The ranks have {batches!r:.200} batches for this step, and would wait for each other "
            "forever. Use make_loader, or put the loader in even_steps."
        )
