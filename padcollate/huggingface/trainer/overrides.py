"""Changes to a trainer that last for one epoch or one evaluation.

They are made on the object, and so also wrap the methods that a user's subclass overrides.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from padcollate.huggingface.model_facts import IGNORED


@contextlib.contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(owner).pop(name, None)
        vars(owner).update(before)


@contextlib.contextmanager
def batch_loss(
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
    if trainer._facts is not None and trainer._facts.sums_its_loss and labels is not None:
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
        replaced(trainer, compute_loss=compute_weighted, current_gradient_accumulation_steps=1),
        replaced(trainer.args, average_tokens_across_devices=False),
    ):
        yield


def gathering_any_rows(accelerator: Any) -> contextlib.AbstractContextManager[None]:
    """trl gathers a figure for each sample, and the ranks' batches may differ in size."""
    if accelerator.num_processes == 1:
        return contextlib.nullcontext()
    from accelerate.utils import recursively_apply

    rows = functools.partial(_gathered_rows, accelerator)
    gather = functools.partial(recursively_apply, rows, error_on_other_type=True)
    return replaced(accelerator, gather=gather)


def _gathered_rows(accelerator: Any, rows: Tensor) -> Any:
    gather = functools.partial(type(accelerator).gather, accelerator)
    if not rows.ndim:
        return gather(rows)
    counts = gather(torch.tensor([len(rows)], device=rows.device)).tolist()
    most = max(1, *counts)
    filled = torch.cat([rows, rows.new_zeros(most - len(rows), *rows.shape[1:])])
    return torch.cat([part[:count] for part, count in zip(gather(filled).split(most), counts)])
