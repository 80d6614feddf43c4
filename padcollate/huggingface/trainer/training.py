"""`TrainingEpoch`: give the trainer's loop each step's batches, and weigh their losses."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from padcollate._util.loader_wrapper import bookmark_of
from padcollate.huggingface.labels import NO_LABELS, labelled_share
from padcollate.huggingface.trainer.overrides import batch_loss, gathering_any_rows, replaced
from padcollate.loading.accumulation import Step, accumulate
from padcollate.loading.loader import Loader


class _Weight(NamedTuple):
    # None if the loss is a mean over samples.
    tokens: int | None
    weight: float
    # Makes the logged loss the step's mean. Weights by samples add up to 1 only on average.
    for_logging: float = 1.0


def prepare_again_for_training(trainer: Any) -> None:
    """After `evaluate`, Accelerate takes the model as prepared, and would not wrap it in DDP.

    Each rank would then train a model of its own, and nothing would say so.
    """
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    modules = trainer.model_wrapped.modules()
    is_wrapped = any(isinstance(module, DistributedDataParallel) for module in modules)
    if trainer.accelerator.num_processes > 1 and not is_sharded and not is_wrapped:
        trainer.model_wrapped = trainer.model
        vars(trainer.model).pop("_is_accelerate_prepared", None)


class TrainingEpoch:
    def __init__(self, trainer: Any, loader: Loader, epoch: int) -> None:
        loader.set_epoch(epoch)
        self._trainer = trainer
        self._loader = loader
        self._training_step = trainer.training_step
        self._steps = iter(accumulate(loader, trainer.args.gradient_accumulation_steps))
        self._weights: list[_Weight | None] = []
        # The trainer's count of steps when it took its latest batches, and the loader's place then.
        self._step_begun: int | None = None
        self._rewind: Callable[[], None] | None = None
        self._first_state = loader.state_dict()

    @contextlib.contextmanager
    def running(self) -> Iterator[DataLoader[Any]]:
        """It gives an empty loader for the trainer to hold, in which that may skip batches."""
        methods = {"get_batch_samples": self._next_step, "training_step": self._weighted_step}
        with replaced(self._trainer, **methods), gathering_any_rows(self._trainer.accelerator):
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
        return float(
            trainer.accelerator.reduce(torch.tensor(own, device=trainer.args.device), "sum")
        )

    def _weighted_step(self, model: Any, batch: Any, *others: Any) -> Any:
        if (weight := self._weights.pop(0)) is None:
            return torch.zeros((), device=self._trainer.args.device)
        with batch_loss(self._trainer, batch, weight.tokens, weight.weight):
            return self._training_step(model, batch, *others) * weight.for_logging
