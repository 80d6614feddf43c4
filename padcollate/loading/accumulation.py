"""`accumulate`: the batches of each optimizer step, with weights that make their losses fair."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from padcollate._util.checks import check_int
from padcollate._util.loader_wrapper import Rewindable, bookmark_of
from padcollate.collate.collator import token_counter
from padcollate.device.prefetcher import wrapped_loader
from padcollate.loading.loader import Loader
from padcollate.loading.streaming.loader import StreamLoader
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
    batch's size, so the loader must come from `make_loader`, and may be inside `prefetch`. Samples
    that `skip_none` leaves out still count. For a stream, that mean is taken from each reader's
    first buffer. A copy that fills the last step has the weight 0, with or without `count`.

    Args:
        loader: A loader. With `count`, any iterable of batches.
        batches: The batches that each rank takes in a step. The last step may have fewer.
        count: Gives the whole number of things that a batch's loss is a mean over, such as its
            labels. Each step's gradient is then that of the mean over all of them, on all ranks and
            in all its batches. A batch that counts 0 has the weight 0. Every rank must read the
            steps, since they exchange their counts. If the loader's `TransformersCollate` is for a
            model with a label for each token, the default is its `count_labels`.

    Raises:
        ValueError: On every rank, if a step counts 0 on all of them, or if they have different
            numbers of batches.
    """
    if count is not None and not callable(count):
        raise TypeError(f"count must be a function of a batch, not {count!r:.60}.")
    count = count or token_counter(getattr(wrapped_loader(loader), "collate_fn", None))
    return OptimizerSteps(loader, check_int("batches", batches), count)


class OptimizerSteps(Rewindable):
    """What `accumulate` returns. With no `count`, it weighs by samples."""

    def __init__(self, loader: Any, batches: int, count: Count | None) -> None:
        self._loader = loader
        self._batches = batches
        self._count = count
        self._inner = wrapped_loader(loader)
        if isinstance(self._inner, Loader):
            if count is None and not isinstance(self._inner, StreamLoader):
                self._inner._progress.check_in_order("accumulate")
        elif count is None:
            raise TypeError(
                f"accumulate cannot tell how many samples the batches of this {type_name(loader)} "
                "have, or their mean. Give it the loader from make_loader, or pass count=."
            )

    def __len__(self) -> int:
        return -(-len(self._loader) // self._batches)

    def __iter__(self) -> Iterator[Step]:
        if self._count is None:
            return self._by_samples()
        return self._by_count(self._count)

    def _bookmark(self) -> Callable[[], None] | None:
        return bookmark_of(self._inner)

    def _steps(self) -> Iterator[list[tuple[Batch, int]]]:
        """Each step's batches, with the number of their samples that are not copies.

        A short last step stops at the last batch, so that a state saved then is in its epoch.
        """
        step: list[tuple[Batch, int]] = []
        for batch, samples, is_last in self._described_batches():
            step.append((batch, samples))
            if is_last or len(step) == self._batches:
                yield step
                step = []
        if step:
            yield step

    def _described_batches(self) -> Iterator[tuple[Batch, int, bool]]:
        """Each batch, its samples (1 if that is not known), and whether it is the last."""
        if not isinstance(self._inner, Loader):
            last = operator.length_hint(self._loader)
            for number, batch in enumerate(self._loader, 1):
                yield batch, 1, number == last
            return
        progress = self._inner._progress
        is_stream = isinstance(self._inner, StreamLoader)
        if not is_stream:
            progress.schedule.check_equal_steps()
        batches, is_last = iter(self._loader), False
        for number in itertools.count():
            # The whole of the first step may be a peek, which uses up no epoch.
            progress.is_in_first_step = number < self._batches and not is_last
            try:
                batch = next(batches)
            except StopIteration:
                return
            finally:
                progress.is_in_first_step = False
            running: Any = progress.reading
            is_last = running.is_over
            if is_stream:
                samples = running.position.samples
            else:
                samples = progress.schedule.own_size(running.steps, running.position - 1)
            yield batch, samples, is_last

    def _by_samples(self) -> Iterator[Step]:
        mean = None
        for step in self._steps():
            mean = mean or self._mean_step()  # a stream's is known only after its first batch
            yield [(batch, samples / mean) for batch, samples in step]

    def _mean_step(self) -> float:
        """The mean number of samples that a rank has in a step."""
        mean_batch: float = self._inner.stats().mean_batch_size
        if isinstance(self._inner, StreamLoader):
            return mean_batch * self._batches
        return mean_batch * len(self._loader) / len(self)

    def _by_count(self, count: Count) -> Iterator[Step]:
        exchange = Exchange(None) if place_in(None)[1] > 1 else None
        if exchange is None:
            _check_is_whole(self._inner)
        steps = self._steps()
        counted: list[tuple[Batch, int]] = []

        def read() -> tuple[int, int]:
            counted[:] = [(batch, size and _whole(count(batch))) for batch, size in next(steps, [])]
            return len(counted), sum(own for _, own in counted)

        for number in itertools.count():
            # Below 0, to be told apart from a stream's own steps.
            found = [read()] if exchange is None else exchange.gather(-1 - number, read)
            if len(set(sizes := [batches for batches, _ in found])) > 1:
                raise ValueError(
                    f"The ranks have {sizes!r:.200} batches for this step, and would wait for each "
                    "other forever. Use make_loader, or put the loader in even_steps."
                )
            if not counted:
                return
            if not (total := sum(own for _, own in found)):
                raise ValueError(
                    f"count gave 0 for every batch of step {number}, on every rank, so there is no "
                    "mean to take. Leave out the samples that have nothing to count, such as those "
                    "whose labels were all truncated."
                )
            yield [(batch, own * len(found) / total) for batch, own in counted]


def _whole(counted: Any) -> int:
    value = counted.item() if getattr(counted, "ndim", None) == 0 else counted
    is_whole = hasattr(value, "__index__") or (isinstance(value, float) and value.is_integer())
    if getattr(value, "ndim", 0) or not is_whole or value < 0:
        raise ValueError(
            f"count must give one whole number for a batch, which is not negative, and it gave "
            f"{counted!r:.80}. For a batch's tokens, give lengths.sum()."
        )
    return int(value)


def _check_is_whole(loader: Any) -> None:
    sampler = getattr(loader, "batch_sampler", None)
    if isinstance(sampler, EpochSampler) and sampler.epochs.schedule.ranks.place().world_size > 1:
        raise ValueError(
            "The loader gives one rank's share, and there is no process group to add up the counts "
            "in. Call torch.distributed.init_process_group first."
        )
