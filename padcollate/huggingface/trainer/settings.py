"""Refuse the settings of a trainer that `TrainerMixin` would ignore, or could not make exact."""

import difflib
import inspect
from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset

from padcollate._compat.datasets_private import node_count
from padcollate.loading.make_loader import make_loader
from padcollate.streams.datasets import Stream
from padcollate.streams.source import is_table

LIMITS = ("batch_size", "budget", "capacity")
_OPTIONS = [
    name
    for name, parameter in inspect.signature(make_loader).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name not in ("rank", "world_size")
]


def checked_batching(batching: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(batching, Mapping | None):
        raise TypeError(f'batching is a dict, such as {{"budget": 4096}}, not {batching!r:.60}.')
    for key in batching or {}:
        if key not in _OPTIONS:
            close = difflib.get_close_matches(str(key), _OPTIONS, 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            raise ValueError(
                f"batching has no option {key!r:.60}.{hint} It takes {', '.join(_OPTIONS)}. "
                "Workers are set in the training arguments, as dataloader_num_workers."
            )
    return dict(batching or {})


def is_from(trainer: Any, library: str) -> bool:
    return any(base.__module__.partition(".")[0] == library for base in type(trainer).__mro__)


def groups_by_length(args: Any) -> bool:
    return args.train_sampling_strategy in ("group_by_length", "batch_rebalance")


def is_sequential(args: Any) -> bool:
    return bool(args.train_sampling_strategy == "sequential")


def check_trainer(trainer: Any, batching: Mapping[str, Any]) -> None:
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
    if is_sequential(args) and any(batching.get(key) for key in ("budget", "capacity")):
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
    _check_overrides(type(trainer))


def _check_overrides(kind: type) -> None:
    """Those that the mixin would never call."""
    bases = list(kind.__mro__)
    mixin = next(base for base in bases if base.__module__.startswith("padcollate."))
    for base in bases:
        if base.__module__.partition(".")[0] in ("transformers", "sentence_transformers"):
            continue
        names = {"_get_train_sampler", "_get_eval_sampler", "get_batch_sampler"}
        if bases.index(base) > bases.index(mixin):
            names |= {"get_train_dataloader", "get_eval_dataloader", "get_test_dataloader"}
        if unused := names & vars(base).keys():
            raise TypeError(
                f"TrainerMixin chooses the batches, and would ignore {base.__name__}.{min(unused)}."
                ' Remove that, and use options such as batching={"weights": ...} in its place. Or '
                "use the trainer without the mixin."
            )


def with_an_order(dataset: Any) -> Any:
    """The samples for `predict`. Ranks and workers would read an iterable's in another order."""
    if isinstance(dataset, Stream):
        raise TypeError(
            "predict keeps the samples' order, and a stream sorts them. Pass its source."
        )
    if not isinstance(dataset, IterableDataset):
        return dataset
    if is_table(dataset) and node_count(dataset) > 1:
        raise ValueError("predict shares the samples out itself. Leave out split_dataset_by_node.")
    return list(dataset)
