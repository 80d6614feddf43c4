"""Evaluate each sample once, in the dataset's order, and take the true mean of the losses."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from padcollate.frameworks.accelerate import PassStatus
from padcollate.frameworks.private import private
from padcollate.huggingface.labels import labelled_share
from padcollate.huggingface.trainer.feeding import Feed
from padcollate.huggingface.trainer.overrides import batch_loss, gathering_any_rows, replaced
from padcollate.huggingface.trainer.settings import is_from
from padcollate.loading.loader import progress_of, ranks_of
from padcollate.loading.make_loader import make_loader
from padcollate.loading.meeting import meeting_for
from padcollate.sampling.ranks import Place
from padcollate.streams.datasets import Stream
from padcollate.structure.kinds import inherits

# Each rank's samples in each step.
Steps = list[list[Sequence[int]]]

_SAME_DATA = "Give every process the whole evaluation dataset. The trainer shares it out."


class EvaluationLoader:
    """This process's batches. If it has none for the last step, it takes a copy of another's.

    They are not bucketed. So outputs of any shape, and metrics that are summed batch by batch, need
    no putting back in order.
    """

    # The samples in the latest batch, or 0 for a copy.
    samples = 0
    # What Accelerate reads: whether that batch is the last, and the rows to keep of its step.
    is_over = False
    remainder = -1

    def __init__(self, feed: Feed) -> None:
        self.dataset = feed.dataset
        accelerator = feed.trainer.accelerator
        self._place = Place(accelerator.process_index, accelerator.num_processes)
        most = feed.trainer.args.eval_batch_size
        self._steps: Steps | None = None
        options: dict[str, Any]
        if feed.is_iterable:
            size = None if isinstance(self.dataset, Stream) else most
            options = {"batch_size": size, "shuffle": False}
        else:
            most = 1 if feed.joins_samples() else most  # so that each has a row of outputs
            self._steps = _apart(feed, self._place, most) or _steps(
                len(self.dataset), self._place.world_size, most, *_limit(feed)
            )
            own = [step[accelerator.process_index] or step[0] for step in self._steps]
            options = {"batch_sampler": list(map(list, own))}
        self._loader: Any = make_loader(self.dataset, feed.collate, **feed.reading(), **options)
        if feed.is_iterable:
            accelerator.prepare(self._loader)
            ranks_of(self._loader).fills = True

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        if self._steps is None:
            return self._of_stream()
        return self._of_steps(self._steps)

    def _of_stream(self) -> Iterator[Any]:
        for batch in self._loader:
            self.samples = progress_of(self._loader).reading.position.samples
            yield batch

    def _of_steps(self, steps: Steps) -> Iterator[Any]:
        if meeting := meeting_for(self._place):
            facts = {"the number of samples": len(self.dataset), "the steps": len(steps)}
            meeting.agree(facts, advice=_SAME_DATA)
        status = PassStatus(self)
        try:
            for step, batch in zip(steps, self._loader):
                self.samples = len(step[self._place.rank or 0])
                self.is_over = step is steps[-1]
                self.remainder = -1 if all(step) else sum(map(len, step))
                yield batch
        finally:
            status.close()


def _limit(feed: Feed) -> tuple[NDArray[Any] | None, float]:
    """The lengths, and the most that count x longest may be."""
    budget = feed.batching.get("budget") or feed.batching.get("capacity")
    if not isinstance(budget, int | float) or not len(feed.dataset):
        return None, 0
    return feed.evaluation_lengths(), budget * feed.batching.get("rows", 1)


def _apart(feed: Feed, place: Place, most: int) -> Steps:
    """For in-batch negatives, whose loss depends on which samples meet. It has no outputs."""
    keys = {name: feed.batching[name] for name in ("distinct", "groups") if name in feed.batching}
    if not keys or not is_from(feed.trainer, "sentence_transformers"):
        return []
    if not all(isinstance(column, str) for column in keys.values()):
        raise ValueError(f"Evaluation needs {min(keys)!r} too, so give it as a column's name.")
    lengths, budget = _limit(feed)
    if lengths is not None:
        keys |= {"lengths": lengths, "budget": budget, "oversized": "alone"}
    loader = make_loader(feed.dataset, feed.collate, batch_size=most, **keys)
    ranks_of(loader).assign(*place, fills=True)
    planned = progress_of(loader).schedule.steps(0)
    return [[planned.plan.batch(n) if n >= 0 else [] for n in step] for step in planned.numbers]


def _steps(
    samples: int, ranks: int, most: int, lengths: NDArray[Any] | None, budget: float
) -> Steps:
    """Runs of samples. Ranks have equal rows, as losses that gather need."""
    steps: Steps = []
    start = 0
    while start < samples:
        rows = max(1, min(most, (samples - start) // ranks))
        while lengths is not None and rows > 1:
            if rows * np.prod(lengths[start : start + rows * ranks].max(0)) <= budget:
                break
            rows -= 1
        starts = range(start, start + rows * ranks, rows)
        steps.append([range(first, min(first + rows, samples)) for first in starts])
        start += rows * ranks
    return steps


def evaluated(trainer: Any, loader: EvaluationLoader, run: Callable[[], Any], name: str) -> Any:
    """What the trainer's own evaluation loop gives, with the mean loss under `name`."""
    prediction_step = trainer.prediction_step
    # For each batch: its samples, what its loss is a mean over, and that loss if it has one.
    records: list[tuple[int, float, float | None]] = []

    def counting_step(model: Any, batch: Any, *arguments: Any, **options: Any) -> Any:
        tokens = trainer.count_labels(batch)
        counted = loader.samples * labelled_share(batch) if tokens is None else tokens
        with batch_loss(trainer, batch, tokens):
            loss, *outputs = prediction_step(model, batch, *arguments, **options)
        loss = None if loss is None else float(loss)
        records.append((loader.samples, counted if loader.samples else 0, loss))
        return None, *outputs

    gather = functools.partial(_gathered, trainer, loader)
    with (
        replaced(trainer, prediction_step=counting_step, gather_function=gather),
        gathering_any_rows(trainer.accelerator),
    ):
        output = run()

    from accelerate.utils import gather_object

    by_rank = gather_object([records])
    batches = [record for own in by_rank for record in own]
    if losses := [(counted, loss) for _, counted, loss in batches if loss is not None]:
        total = sum(counted for counted, _ in losses)
        summed = sum(counted * loss for counted, loss in losses if counted)
        output.metrics[name] = summed / total if total else float("nan")
    if is_from(trainer, "trl"):
        _weigh_figures(trainer, [sum(record[1] for record in step) for step in zip(*by_rank)])
    return output._replace(num_samples=sum(samples for samples, _, _ in batches))


def _weigh_figures(trainer: Any, counts: list[float]) -> None:
    """trl keeps figures such as the accuracy for each step, and would take their plain mean."""
    for values in private(trainer, "_metrics")["eval"].values():
        # Any earlier ones were left by `predict`, which logs none.
        if len(values) >= len(counts) and any(counts):
            values[:] = [float(np.average(values[-len(counts) :], weights=counts))]


def _gathered(trainer: Any, loader: EvaluationLoader, outputs: Any) -> Any:
    """Every rank's outputs, without those of a copy."""
    from accelerate.utils import gather_object, recursively_apply

    if isinstance(outputs, list):  # an item for each sample, such as an image's boxes
        return gather_object(outputs if loader.samples else [])
    has_pairs = any(inherits(type(trainer), "trl", f"{name}Trainer") for name in ("DPO", "Reward"))

    def own(rows: Any) -> Any:
        rows = torch.atleast_1d(rows)
        if has_pairs and len(rows) == 2 * loader.samples:  # all the chosen, then all the rejected
            return rows.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)
        return rows if loader.samples else rows[:0]

    return trainer.accelerator.gather(recursively_apply(own, outputs))
