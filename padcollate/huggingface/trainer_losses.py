"""Make a trainer's loops weigh each batch's loss, for one epoch or one evaluation.

The changes are made on the object, and so also wrap the methods that a user's subclass overrides.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from padcollate._util.loader_wrapper import bookmark_of
from padcollate.frameworks.private import private
from padcollate.huggingface.labels import NO_LABELS, labelled_share
from padcollate.huggingface.model_facts import IGNORED
from padcollate.huggingface.trainer_batches import EvaluationLoader, is_from
from padcollate.loading.accumulation import OptimizerSteps, Step
from padcollate.loading.loader import Loader
from padcollate.structure.kinds import inherits


class _Weight(NamedTuple):
    # None if the loss is a mean over samples.
    tokens: int | None
    weight: float
    # Makes the logged loss the step's mean. Weights by samples add up to 1 only on average.
    for_logging: float = 1.0


class TrainingEpoch:
    """Gives the trainer's loop each step's batches, and weighs their losses."""

    def __init__(self, trainer: Any, loader: Loader, epoch: int) -> None:
        loader.set_epoch(epoch)
        self._trainer = trainer
        self._loader = loader
        self._training_step = trainer.training_step
        self._steps = iter(OptimizerSteps(loader, trainer.args.gradient_accumulation_steps, None))
        self._weights: list[_Weight | None] = []
        # The trainer's count of steps when it took its latest batches, and the loader's place then.
        self._step_begun: int | None = None
        self._rewind: Callable[[], None] | None = None
        self._first_state = loader.state_dict()

    @contextlib.contextmanager
    def running(self) -> Iterator[DataLoader[Any]]:
        """It gives an empty loader for the trainer to hold, in which that may skip batches."""
        methods = {"get_batch_samples": self._next_step, "training_step": self._weighted_step}
        with _replaced(self._trainer, **methods), _gathering_any_rows(self._trainer.accelerator):
            yield DataLoader([], generator=torch.Generator())  # type: ignore[arg-type]

    def state(self) -> dict[str, Any]:
        """The loader's state after the last whole step. A signal may save in the middle of one."""
        if self._step_begun != self._trainer.state.global_step:
            return self._loader.state_dict()
        restore = bookmark_of(self._loader)
        if self._rewind is None or restore is None:
            return self._first_state
        self._rewind()
        state = self._loader.state_dict()
        restore()
        return state

    def _next_step(self, stand_in: Any, expected: int, device: Any) -> tuple[list[Any], None]:
        trainer = self._trainer
        self._rewind = None if self._step_begun is None else bookmark_of(self._loader)
        step = next(self._steps, [])
        self._step_begun = trainer.state.global_step if step else None
        if not step:  # a stream has ended
            trainer.control.should_epoch_stop = True
            return [], None
        # Before 5.27.1, the trainer takes no optimizer step for fewer batches than it expects. So a
        # stream's last step begins with empty ones, which never reach the model.
        missing = expected - len(step)
        empty = {key: value[:0] for key, value in step[0][0].items() if getattr(value, "ndim", 0)}
        self._weights = [*[None] * missing, *self._weighed(step)]
        return [empty] * missing + [batch for batch, _ in step], None

    def _weighed(self, step: Step) -> list[_Weight]:
        """`step` has the weights by samples, which are 0 for a copy."""
        trainer = self._trainer
        counts = [trainer.count_labels(batch) for batch, _ in step]
        ranks = trainer.accelerator.num_processes
        if None in counts:
            weights = [weight * labelled_share(batch) for batch, weight in step]
            total = self._over_ranks(sum(weights))
            return [_Weight(None, weight, ranks / (total or 1)) for weight in weights]
        counts = [int(count) if weight else 0 for count, (_, weight) in zip(counts, step)]
        total = self._over_ranks(sum(counts))
        if not total and not trainer.state.global_step:
            raise ValueError(f"No token of the first step has a label. {NO_LABELS}")
        return [_Weight(count, count * ranks / (total or 1)) for count in counts]

    def _over_ranks(self, own: float) -> float:
        trainer = self._trainer
        if trainer.accelerator.num_processes == 1:
            return own
        total = trainer.accelerator.reduce(torch.tensor(own, device=trainer.args.device), "sum")
        return float(total)

    def _weighted_step(self, model: Any, batch: Any, *others: Any) -> Any:
        if (weight := self._weights.pop(0)) is None:
            return torch.zeros((), device=self._trainer.args.device)
        with _batch_loss(self._trainer, batch, weight.tokens, weight.weight):
            return self._training_step(model, batch, *others) * weight.for_logging


def evaluated(trainer: Any, loader: EvaluationLoader, run: Callable[[], Any], name: str) -> Any:
    """What the trainer's own evaluation loop gives, with the mean loss under `name`."""
    prediction_step = trainer.prediction_step
    # For each batch: its samples, what its loss is a mean over, and that loss if it has one.
    records: list[tuple[int, float, float | None]] = []

    def counting_step(model: Any, batch: Any, *arguments: Any, **options: Any) -> Any:
        tokens = trainer.count_labels(batch)
        counted = loader.samples * labelled_share(batch) if tokens is None else tokens
        with _batch_loss(trainer, batch, tokens):
            loss, *outputs = prediction_step(model, batch, *arguments, **options)
        loss = None if loss is None else float(loss)
        records.append((loader.samples, counted if loader.samples else 0, loss))
        return None, *outputs

    gather = functools.partial(_gathered, trainer, loader)
    with (
        _replaced(trainer, prediction_step=counting_step, gather_function=gather),
        _gathering_any_rows(trainer.accelerator),
    ):
        output = run()

    from accelerate.utils import gather_object

    by_rank = gather_object([records])
    batches = [record for own in by_rank for record in own]
    if losses := [(counted, loss) for _, counted, loss in batches if loss is not None]:
        output.metrics[name] = _mean(losses)
    if is_from(trainer, "trl"):
        _weigh_figures(trainer, [sum(record[1] for record in step) for step in zip(*by_rank)])
    return output._replace(num_samples=sum(samples for samples, _, _ in batches))


def _mean(losses: list[tuple[float, float]]) -> float:
    """Of pairs of a count and a mean loss, which is NaN where the count is 0."""
    total = sum(counted for counted, _ in losses)
    summed = sum(counted * loss for counted, loss in losses if counted)
    if total:
        return summed / total
    return float("nan")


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


@contextlib.contextmanager
def _replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(owner).pop(name, None)
        vars(owner).update(before)


@contextlib.contextmanager
def _batch_loss(
    trainer: Any, batch: Mapping[str, Any], tokens: int | None, weight: float = 1.0
) -> Iterator[None]:
    """Make `compute_loss` give this batch's own mean loss, times a weight.

    Some losses divide by `num_items_in_batch`, and others take the mean whatever it is. With the
    batch's own count, both agree.
    """
    compute_loss, labels = trainer.compute_loss, batch.get("labels")
    items = None if tokens is None else torch.tensor(max(1, tokens), device=trainer.args.device)
    if items is None and isinstance(labels, Tensor):
        items = (labels != IGNORED).sum().clamp(min=1).to(trainer.args.device)
    is_summed = getattr(trainer._facts.config, "ctc_loss_reduction", None) == "sum"
    if is_summed and "ForCTC" in trainer._facts.name and labels is not None:
        weight /= len(labels)

    def weighted(loss: Tensor) -> Tensor:
        # The mean over no labels is NaN.
        return (loss if weight else loss.nan_to_num()) * weight

    def compute_weighted(*arguments: Any, **options: Any) -> Any:
        if "num_items_in_batch" in options:
            options["num_items_in_batch"] = items
        result = compute_loss(*arguments, **options)
        if isinstance(result, tuple):
            return (weighted(result[0]), *result[1:])
        return weighted(result)

    with (
        _replaced(trainer, compute_loss=compute_weighted, current_gradient_accumulation_steps=1),
        _replaced(trainer.args, average_tokens_across_devices=False),
    ):
        yield


def _gathering_any_rows(accelerator: Any) -> contextlib.AbstractContextManager[None]:
    """trl gathers a figure for each sample, and the ranks' batches may differ in size."""
    if accelerator.num_processes == 1:
        return contextlib.nullcontext()
    from accelerate.utils import recursively_apply

    rows = functools.partial(_gathered_rows, accelerator)
    gather = functools.partial(recursively_apply, rows, error_on_other_type=True)
    return _replaced(accelerator, gather=gather)


def _gathered_rows(accelerator: Any, rows: Tensor) -> Any:
    gather = functools.partial(type(accelerator).gather, accelerator)
    if not rows.ndim:
        return gather(rows)
    counts = gather(torch.tensor([len(rows)], device=rows.device)).tolist()
    most = max(1, *counts)
    filled = torch.cat([rows, rows.new_zeros(most - len(rows), *rows.shape[1:])])
    return torch.cat([part[:count] for part, count in zip(gather(filled).split(most), counts)])
