"""Evaluate each sample once, in the dataset's order, and take the true mean of the losses."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from padcollate.frameworks.accelerate import PassStatus
from padcollate.huggingface.label_count import labelled_share
from padcollate.huggingface.trainer.feeding import Feed
from padcollate.huggingface.trainer.overrides import batch_loss, gathering_any_rows, replaced
from padcollate.loading.make_loader import make_loader
from padcollate.loading.meeting import meeting_for
from padcollate.sampling.ranks import Place
from padcollate.streams.datasets import Stream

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
        self._steps = None
        options: dict[str, Any]
        if feed.is_iterable:
            size = None if isinstance(self.dataset, Stream) else most
            options = {"batch_size": size, "shuffle": False}
        else:
            most = 1 if feed.joins_samples() else most  # so that each has a row of outputs
            self._steps = _steps(len(self.dataset), self._place.world_size, most, *_limit(feed))
            own = [step[accelerator.process_index] or step[0] for step in self._steps]
            options = {"batch_sampler": list(map(list, own))}
        self._loader: Any = make_loader(self.dataset, feed.collate, **feed.reading(), **options)
        if feed.is_iterable:
            accelerator.prepare(self._loader)
            self._loader._ranks.fills = True

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return self._of_stream() if self._steps is None else self._of_steps(self._steps)

    def _of_stream(self) -> Iterator[Any]:
        for batch in self._loader:
            self.samples = self._loader._progress.reading.position.samples
            yield batch

    def _of_steps(self, steps: list[list[range]]) -> Iterator[Any]:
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


def _steps(
    samples: int, ranks: int, most: int, lengths: NDArray[Any] | None, budget: float
) -> list[list[range]]:
    """Each rank's samples in each step. Ranks have equal rows, as losses that gather need."""
    steps, start = [], 0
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
    totals = dict.fromkeys(["samples", "batches with a loss", "counted", "loss"], 0.0)

    def counting_step(model: Any, batch: Any, *arguments: Any, **options: Any) -> Any:
        tokens = trainer.count_labels(batch)
        counted = loader.samples * labelled_share(batch) if tokens is None else tokens
        with batch_loss(trainer, batch, tokens):
            loss, *outputs = prediction_step(model, batch, *arguments, **options)
        totals["samples"] += loader.samples
        totals["batches with a loss"] += loss is not None
        if loss is not None and loader.samples and counted:
            totals["counted"] += counted
            totals["loss"] += float(loss) * counted
        return None, *outputs

    gather = functools.partial(_gathered, trainer.accelerator, loader)
    with (
        replaced(trainer, prediction_step=counting_step, gather_function=gather),
        gathering_any_rows(trainer.accelerator),
    ):
        output = run()

    from accelerate.utils import gather_object

    samples, losses, counted, loss = np.sum(gather_object([list(totals.values())]), 0).tolist()
    if losses:
        output.metrics[name] = loss / counted if counted else float("nan")
    return output._replace(num_samples=int(samples))


def _gathered(accelerator: Any, loader: EvaluationLoader, outputs: Any) -> Any:
    """Every rank's outputs, without those of a copy."""
    from accelerate.utils import gather_object, recursively_apply

    if isinstance(outputs, list):  # an item for each sample, such as an image's boxes
        return gather_object(outputs if loader.samples else [])
    end = None if loader.samples else 0
    return accelerator.gather(recursively_apply(lambda x: torch.atleast_1d(x)[:end], outputs))
