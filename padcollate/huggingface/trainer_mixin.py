"""`TrainerMixin`: the methods of `Trainer` that padcollate takes over, and what it refuses."""

import functools
import inspect
import json
import math
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset

from padcollate._compat.datasets_private import node_count
from padcollate.frameworks.private import private
from padcollate.huggingface.labels import token_labels
from padcollate.huggingface.model_facts import Task, read_model, require_transformers
from padcollate.huggingface.trainer_batches import LIMITS, EvaluationLoader, Feed, is_from
from padcollate.huggingface.trainer_losses import TrainingEpoch, evaluated
from padcollate.huggingface.transformers_collate import TransformersCollate
from padcollate.loading.loader import Loader, progress_of
from padcollate.loading.make_loader import make_loader
from padcollate.streams.datasets import Stream
from padcollate.streams.source import is_table
from padcollate.structure.kinds import type_name

_FILE = "loader_state.json"
_START_AN_EPOCH = (
    "To take only the weights and the optimizer from it, and start an epoch, pass "
    "ignore_data_skip=True in the training arguments."
)
_OWN_COUNT = """Say what it is a mean over, with a method of your trainer.
Leave out [:, 1:] if it does not shift, and return None for a mean over samples:
  def count_labels(self, batch):
      return int((batch["labels"][:, 1:] != -100).sum())"""

if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object

# The private methods of `Trainer` that the mixin overrides, and that must therefore be called.
_OVERRIDDEN = ("_init_training_state", "_run_epoch", "_save_checkpoint")


class _Resume(NamedTuple):
    global_step: int
    epoch: int
    # This rank's batches in the rest of that epoch. None for a stream.
    batches_left: int | None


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
    several fields of ids, each counts as the longest. Without `batching`, or for raw text with no
    `budget`, batches are bucketed only if the arguments ask for "group_by_length".

    **Losses**

    `compute_loss` and `compute_loss_func` give one batch's mean loss, and their
    `num_items_in_batch` is that batch's own. The mixin then weighs it as `accumulate` does: by its
    label tokens in the step, or by its samples in the epoch. See `count_labels`. A step with no
    label has no gradient, and is an error if it is the first.

    **Evaluation**

    Its batches are padded, keep the dataset's order, fit the budget, and have at most
    `per_device_eval_batch_size` samples. Each counts once. The loss is the mean over all samples or
    label tokens. A preference pair gives two rows of outputs, the chosen first. On several ranks or
    workers, only `predict` keeps an iterable dataset's order, by reading it into memory. Under
    sentence-transformers, `distinct` and `groups` take the place of the order.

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

    _resume: _Resume | None = None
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
        self._batching = _checked_batching(batching)
        require_transformers("TrainerMixin")
        super().__init__(*arguments, **options)
        for name in _OVERRIDDEN:
            private(sys.modules["transformers"].Trainer, name)
        _check_settings(self, self._batching)
        _check_overrides(type(self))
        self._facts = read_model(self.model)

    def count_labels(self, batch: Mapping[str, Any]) -> int | None:
        """The label tokens that a batch's loss is a mean over, or None if it is over samples.

        Override it for a head or a loss of your own that counts otherwise.
        """
        task = self._facts.task
        if task is Task.UNKNOWN and isinstance(self.data_collator, TransformersCollate):
            task = self.data_collator._setup.task
        return token_labels(batch, task, self._facts, _OWN_COUNT)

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
        return EvaluationLoader(Feed(self, dataset, self._batching))

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """This process's batches for `predict`."""
        if isinstance(test_dataset, Stream):
            raise TypeError("predict keeps the order, and a stream sorts. Pass its source.")
        if isinstance(test_dataset, IterableDataset):
            if is_table(test_dataset) and node_count(test_dataset) > 1:
                raise ValueError("predict shares the samples out. Leave out split_dataset_by_node.")
            test_dataset = list(test_dataset)  # ranks and workers would read it in another order
        return EvaluationLoader(Feed(self, test_dataset, self._batching))

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """The trainer's own loop, with each sample once and the true mean loss."""
        arguments = (description, prediction_loss_only, ignore_keys, metric_key_prefix)
        run = functools.partial(super().evaluation_loop, dataloader, *arguments)
        if not isinstance(dataloader, EvaluationLoader):
            return run()
        self._facts = read_model(self.model)
        return evaluated(self, dataloader, run, f"{metric_key_prefix}_loss")

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        """As the trainer's own. A checkpoint's samples that are done do not come again."""
        self._checkpoint = resume_from_checkpoint
        # After `evaluate`, Accelerate takes the model as prepared, and would not wrap it in DDP.
        # Each rank would then train a model of its own, and nothing would say so.
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        modules = self.model_wrapped.modules()
        is_wrapped = any(isinstance(module, DistributedDataParallel) for module in modules)
        if self.accelerator.num_processes > 1 and not is_sharded and not is_wrapped:
            self.model_wrapped: Any = self.model
            self.model.__dict__.pop("_is_accelerate_prepared", None)
        return super().train(resume_from_checkpoint, *arguments, **options)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """Load the loader's state, since the steps that are left depend on it."""
        if not isinstance(dataloader, Loader):
            raise TypeError(
                f"TrainerMixin trains from make_loader's loader, not a {type_name(dataloader)}. "
                "Remove your get_train_dataloader, and pass its options as batching=."
            )
        self._facts = read_model(self.model)
        self._resume = None
        if self._checkpoint and not args.ignore_data_skip:
            self._resume = _load_loader_state(self._checkpoint, args.output_dir, dataloader)
        values = super().set_initial_training_values(args, dataloader)
        epochs, epoch_steps, examples, samples, step_size, batches, max_steps = values
        if (resume := self._resume) is not None and resume.batches_left is not None:
            # The steps that were taken, less those that today's ranks and limits would have taken.
            steps_left = math.ceil(resume.batches_left / args.gradient_accumulation_steps)
            extra = resume.global_step + steps_left - (resume.epoch + 1) * epoch_steps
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
        if self._resume is None:
            return counted
        return (self._resume.epoch, 0)

    def _run_epoch(self, *, train_dataloader: Loader, **options: Any) -> Any:
        resume = self._resume
        if resume and resume.epoch == options["epoch"] and resume.batches_left is not None:
            # With these counts, the trainer takes just the batches that are left.
            accumulation = self.args.gradient_accumulation_steps
            steps_left = math.ceil(resume.batches_left / accumulation)
            skipped = max(0, options["num_update_steps_per_epoch"] - steps_left)
            options["steps_trained_in_current_epoch"] = skipped * accumulation
            options["steps_in_epoch"] = skipped * accumulation + resume.batches_left
            options["num_update_steps_per_epoch"] = skipped + steps_left
        self._epoch = TrainingEpoch(self, train_dataloader, options["epoch"])
        try:
            with self._epoch.running() as stand_in:
                return super()._run_epoch(train_dataloader=stand_in, **options)
        finally:
            self._epoch = None

    def _save_checkpoint(self, model: Any, trial: Any, **options: Any) -> Any:
        # First, since the trainer then uploads the folder and deletes older ones.
        if self.args.should_save and self._epoch is not None:
            output_dir = private(self, "_get_output_dir")(trial)
            folder = Path(output_dir, f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _FILE).write_text(json.dumps(self._epoch.state()), "utf-8")
        return super()._save_checkpoint(model, trial, **options)


def _load_loader_state(checkpoint: Any, output_dir: str, loader: Loader) -> _Resume:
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
        return _Resume(global_step, loader.epoch, None)
    rest = progress_of(loader).upcoming()
    return _Resume(global_step, loader.epoch, len(rest.steps.numbers) - rest.position)


def _checked_batching(batching: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(batching, Mapping | None):
        raise TypeError(f'batching is a dict, such as {{"budget": 4096}}, not {batching!r:.60}.')
    keywords = inspect.getfullargspec(make_loader).kwonlyargs
    options = [name for name in keywords if name not in ("rank", "world_size")]
    if unknown := [key for key in batching or {} if key not in options]:
        raise ValueError(
            f"batching has no option {unknown[0]!r:.60}. It takes {', '.join(options)}. Workers "
            "are set in the training arguments, as dataloader_num_workers."
        )
    return dict(batching or {})


def _check_settings(trainer: Any, batching: Mapping[str, Any]) -> None:
    """Refuse those that the mixin would ignore, or could not make exact."""
    args = trainer.args
    if args.n_gpu > 1:
        raise ValueError(
            f"On {args.n_gpu} GPUs in one process, Trainer uses DataParallel, which cuts each "
            "batch up and takes a plain mean of the parts' losses. Start a process for each GPU, "
            f"with torchrun --nproc-per-node={args.n_gpu}, or choose one GPU with "
            "CUDA_VISIBLE_DEVICES=0."
        )
    if trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1:
        raise ValueError(
            "TrainerMixin needs every process to have batches of its own, and tensor, context or "
            "sequence parallelism shares them. Use the trainer without the mixin."
        )
    if args.auto_find_batch_size and any(batching.get(key) for key in LIMITS):
        raise ValueError(
            "auto_find_batch_size would not change the limit in batching. Leave one of them out."
        )
    is_sequential = args.train_sampling_strategy == "sequential"
    if is_sequential and any(batching.get(key) for key in ("budget", "capacity")):
        raise ValueError(
            'train_sampling_strategy="sequential" keeps the order, and a budget or a capacity '
            "changes it. Leave one of them out."
        )
    if "loss" in args.include_for_metrics:
        raise ValueError(
            'include_for_metrics=["loss"] would give each sample the mean of its batch. Leave it '
            "out: the metrics have the exact mean loss."
        )
    if is_from(trainer, "sentence_transformers") and args.batch_sampler != "batch_sampler":
        raise ValueError(
            "TrainerMixin chooses the batches, so leave batch_sampler out of the arguments. To "
            'keep duplicates apart, name their column: batching={"distinct": "anchor"}. For any '
            "other batch_sampler, use the trainer without the mixin."
        )


def _check_overrides(kind: type) -> None:
    """Refuse methods that the mixin would never call."""
    bases = list(kind.__mro__)
    for base in bases:
        if base.__module__.partition(".")[0] in ("transformers", "sentence_transformers"):
            continue
        names = {"_get_train_sampler", "_get_eval_sampler", "get_batch_sampler"}
        if bases.index(base) > bases.index(TrainerMixin):
            names |= {"get_train_dataloader", "get_eval_dataloader", "get_test_dataloader"}
        if unused := names & vars(base).keys():
            raise TypeError(
                f"TrainerMixin chooses the batches, and would ignore {base.__name__}.{min(unused)}."
                ' Remove that, and use options such as batching={"weights": ...} in its place. Or '
                "use the trainer without the mixin."
            )
