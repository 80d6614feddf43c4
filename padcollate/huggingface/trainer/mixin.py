"""`TrainerMixin`: the methods of `Trainer` that padcollate takes over."""

import json
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.utils.data import IterableDataset

from padcollate.frameworks.private import private
from padcollate.huggingface.labels import UnknownLossError, token_labels
from padcollate.huggingface.model_facts import Task, read_model, require_transformers
from padcollate.huggingface.trainer import settings
from padcollate.huggingface.trainer.evaluation import EvaluationLoader, evaluated
from padcollate.huggingface.trainer.feeding import Feed
from padcollate.huggingface.trainer.training import TrainingEpoch, prepare_again_for_training
from padcollate.huggingface.transformers_collate import TransformersCollate
from padcollate.loading.loader import Loader, progress_of
from padcollate.structure.kinds import type_name

_FILE = "loader_state.json"
_START_AN_EPOCH = (
    "To take only the weights and the optimizer from it, and start an epoch, pass "
    "ignore_data_skip=True in the training arguments."
)

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object

# The private methods of `Trainer` that the mixin overrides, and that must therefore be called.
_OVERRIDDEN = ("_init_training_state", "_run_epoch", "_save_checkpoint")


class Resume(NamedTuple):
    global_step: int
    epoch: int
    # This rank's batches in the rest of that epoch. None for a stream.
    batches_left: int | None

    def extra_steps(self, epoch_steps: int, accumulation: int) -> int:
        """The steps that were taken, less those that today's ranks and limits would have taken."""
        if self.batches_left is None:
            return 0
        steps_left = math.ceil(self.batches_left / accumulation)
        return self.global_step + steps_left - (self.epoch + 1) * epoch_steps

    def counts(self, epoch_steps: int, accumulation: int) -> dict[str, int]:
        """The arguments with which `Trainer._run_epoch` takes just the batches that are left."""
        if self.batches_left is None:
            return {}
        steps_left = math.ceil(self.batches_left / accumulation)
        skipped = max(0, epoch_steps - steps_left)
        return {
            "steps_trained_in_current_epoch": skipped * accumulation,
            "steps_in_epoch": skipped * accumulation + self.batches_left,
            "num_update_steps_per_epoch": skipped + steps_left,
        }


def _save_loader_state(folder: Path, state: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _FILE).write_text(json.dumps(state), "utf-8")


def _load_loader_state(checkpoint: Any, output_dir: str, loader: Loader) -> Resume:
    """`checkpoint` is a folder, or True for the last one."""
    from transformers.trainer_utils import get_last_checkpoint

    folder = Path(get_last_checkpoint(output_dir) if checkpoint is True else checkpoint)
    if not (folder / _FILE).exists():
        raise ValueError(
            f"{folder} has no {_FILE}, so it is not known which samples are left. It was saved "
            f"without TrainerMixin. {_START_AN_EPOCH}"
        )
    try:
        loader.load_state_dict(json.loads((folder / _FILE).read_bytes()))
    except ValueError as error:
        raise ValueError(f"Cannot resume from {folder}. {error}\n{_START_AN_EPOCH}") from None
    global_step = json.loads((folder / "trainer_state.json").read_bytes())["global_step"]
    if isinstance(loader.dataset, IterableDataset):
        return Resume(global_step, loader.epoch, None)
    rest = progress_of(loader).upcoming()
    return Resume(global_step, loader.epoch, len(rest.steps.numbers) - rest.position)


class TrainerMixin(_Trainer):  # type: ignore[misc]
    """Gives a transformers trainer padcollate's batches, on one process or many.

    Put it before the trainer: `class MyTrainer(pc.TrainerMixin, transformers.Trainer): ...`. It
    works with `Trainer`, `Seq2SeqTrainer`, trl's SFT, DPO and reward trainers, and
    sentence-transformers' trainer, and needs transformers 5.6 or later.

    Args:
        batching: Options of `make_loader`, such as `{"budget": 4096}`, for one process. With no
            `batch_size`, `budget` or `capacity`, batches have `per_device_train_batch_size`
            samples. The seed, workers and `drop_last` come from the training arguments.

    **Lengths**

    By default a sample's length is the number of token ids that the collator makes of it, so a
    budget counts both sides of a preference pair, every choice, and any rounding. If there are
    several fields of ids, each counts as the longest. `lengths` may also be a function of a sample.
    Without `batching`, or for raw text with no `budget`, batches are bucketed only if the
    arguments ask for "group_by_length".

    **Losses**

    `compute_loss` and `compute_loss_func` give one batch's mean loss, and their
    `num_items_in_batch` is that batch's own. The mixin then weighs it as `accumulate` does: by its
    label tokens in the step, or by its samples in the epoch. See `count_labels`. A step with no
    label has no gradient, and is an error if it is the first.

    **Evaluation**

    Its batches are padded, and keep the dataset's order. Each has at most
    `per_device_eval_batch_size` samples, and fits the budget or the capacity if that dataset's
    lengths can be measured. Every sample counts once, and the loss is the mean over all samples or
    label tokens. A preference pair gives two rows of outputs, the chosen first. An iterable dataset
    gets no budget, and on several ranks or workers only `predict` keeps its order, by reading it
    into memory. Under sentence-transformers, `distinct` and `groups` take the place of the order.

    **Columns**

    Columns that the model does not name are removed, as by the trainer itself, but not those that
    `TransformersCollate` or `batching` reads. `TransformersCollate` is told of the trainer's model.

    **Resuming**

    Each checkpoint has the loader's state, as `loader_state.json`. With the same setup the same
    steps follow. With other ranks or limits, each sample that is left of the epoch comes once, and
    the run's number of steps changes to fit `num_train_epochs`.

    **Refused**

    `DataParallel`, and tensor, context and sequence parallelism. `split_batches` and
    `dispatch_batches`. `auto_find_batch_size` beside a limit in `batching`, and "sequential" beside
    a budget. `include_for_metrics=["loss"]`. A sampler of your own, such as `_get_train_sampler`.
    """

    _resume: Resume | None = None
    _checkpoint: Any = None
    _epoch: TrainingEpoch | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        earlier = cls.__mro__[: cls.__mro__.index(TrainerMixin)]
        if any(base.__module__.startswith("transformers.") for base in earlier):
            raise TypeError(
                "TrainerMixin must come before the trainer, or it has no effect: "
                f"class {cls.__name__}(pc.TrainerMixin, transformers.Trainer)"
            )

    def __init__(
        self, *arguments: Any, batching: Mapping[str, Any] | None = None, **options: Any
    ) -> None:
        self._batching = settings.checked_batching(batching)
        super().__init__(*arguments, **options)
        require_transformers("TrainerMixin")
        for name in _OVERRIDDEN:
            private(sys.modules["transformers"].Trainer, name)
        settings.check_trainer(self, self._batching)
        self._read_model()

    def count_labels(self, batch: Mapping[str, Any]) -> int | None:
        """The label tokens that a batch's loss is a mean over, or None if it is over samples.

        Override it for a head or a loss of your own that counts otherwise.
        """
        try:
            return token_labels(batch, self._task, self._facts)
        except UnknownLossError as error:
            raise ValueError(
                f"{error} Say what it is a mean over, with a method of your trainer. Leave out "
                "[:, 1:] if it does not shift, and return None for a mean over samples:\n"
                "  def count_labels(self, batch):\n"
                '      return int((batch["labels"][:, 1:] != -100).sum())'
            ) from None

    def get_train_dataloader(self) -> Loader:
        """The `Loader` of this process's training batches."""
        if self.train_dataset is None:
            raise ValueError("Training needs a train_dataset.")
        return Feed(self, self.train_dataset, self._batching).training_loader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        """This process's evaluation batches."""
        if isinstance(eval_dataset, str):
            eval_dataset = self.eval_dataset[eval_dataset]
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if dataset is None:  # sentence-transformers may have only an evaluator
            return super().get_eval_dataloader()
        return EvaluationLoader(Feed(self, dataset, self._batching, evaluates=True))

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """This process's batches for `predict`."""
        dataset = settings.with_an_order(test_dataset)
        return EvaluationLoader(Feed(self, dataset, self._batching, evaluates=True))

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """The trainer's own loop, with each sample once and the true mean loss."""
        loop = super().evaluation_loop

        def run() -> Any:
            return loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )

        if not isinstance(dataloader, EvaluationLoader):
            return run()
        self._read_model()
        return evaluated(self, dataloader, run, f"{metric_key_prefix}_loss")

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        """As the trainer's own. A checkpoint's samples that are done do not come again."""
        self._checkpoint = resume_from_checkpoint
        prepare_again_for_training(self)
        return super().train(resume_from_checkpoint, *arguments, **options)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """Load the loader's state, since the steps that are left depend on it."""
        if not isinstance(dataloader, Loader):
            raise TypeError(
                f"TrainerMixin trains from make_loader's loader, not a {type_name(dataloader)}. "
                "Remove your get_train_dataloader, and pass its options as batching=."
            )
        self._read_model()
        self._resume = None
        if self._checkpoint and not args.ignore_data_skip:
            self._resume = _load_loader_state(self._checkpoint, args.output_dir, dataloader)
        values = super().set_initial_training_values(args, dataloader)
        epochs, epoch_steps, examples, samples, step_size, batches, max_steps = values
        if self._resume is not None:
            extra = self._resume.extra_steps(epoch_steps, args.gradient_accumulation_steps)
            if args.max_steps <= 0:
                max_steps += extra
            elif extra:
                epochs = math.ceil((max_steps - extra) / epoch_steps)
        if args.max_steps > 0 and not isinstance(dataloader.dataset, IterableDataset):
            samples = round(examples * max_steps / epoch_steps)  # for the samples per second
        return epochs, epoch_steps, examples, samples, step_size, batches, max_steps

    def _init_training_state(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        """`Trainer` would work the epoch out from its count of steps."""
        counted: tuple[int, int] = super()._init_training_state(*arguments, **options)
        return counted if self._resume is None else (self._resume.epoch, 0)

    def _run_epoch(self, *, train_dataloader: Loader, **options: Any) -> Any:
        if self._resume is not None and self._resume.epoch == options["epoch"]:
            accumulation = self.args.gradient_accumulation_steps
            options |= self._resume.counts(options["num_update_steps_per_epoch"], accumulation)
        self._epoch = TrainingEpoch(self, train_dataloader, options["epoch"])
        try:
            with self._epoch.running() as stand_in:
                return super()._run_epoch(train_dataloader=stand_in, **options)
        finally:
            self._epoch = None

    def _save_checkpoint(self, model: Any, trial: Any, **options: Any) -> Any:
        # First, since the trainer then uploads the folder and deletes older ones.
        if self.args.should_save and self._epoch is not None:
            folder = Path(private(self, "_get_output_dir")(trial))
            _save_loader_state(folder / f"checkpoint-{self.state.global_step}", self._epoch.state())
        return super()._save_checkpoint(model, trial, **options)

    def _read_model(self) -> None:
        self._facts = read_model(self.model)
        self._task = Task.UNKNOWN if self._facts is None else self._facts.task
        is_unknown = self._task in (Task.UNKNOWN, Task.BASE)
        if is_unknown and isinstance(self.data_collator, TransformersCollate):
            self._task = self.data_collator._task()
