"""How many labels a model's mean loss is over."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from padcollate.huggingface.model_facts import IGNORED, ModelFacts, Task


class UnknownLossError(ValueError):
    """The model's head is not known, and its labels do not show what its loss is a mean over."""


def token_labels(batch: Mapping[str, Any], task: Task, model: ModelFacts | None) -> int | None:
    """The number of label tokens, or None if the loss is a mean over samples."""
    if "shift_labels" in batch:
        return _count(batch["shift_labels"])
    labels = batch.get("labels")
    if not isinstance(labels, Tensor) or labels.ndim < 2:
        return None
    if task in (Task.PER_SAMPLE, Task.MULTIPLE_CHOICE):
        return None
    if task is Task.LANGUAGE_MODEL:
        return _count(labels if model and model.has_soft_prompt else labels[..., 1:])
    if task in (Task.PER_TOKEN, Task.UNSHIFTED, Task.SEQ2SEQ):
        return _count(labels)
    if labels.is_floating_point() or labels.ndim > 2 or (model and model.is_ctc):
        return None
    # A head on an encoder has no reason to shift its labels.
    is_aligned = labels.shape == getattr(batch.get("input_ids"), "shape", None)
    if model and is_aligned and not model.is_decoder:
        return _count(labels)
    name = f"the head on {model.name}" if model else "this model"
    raise UnknownLossError(f"It is not known whether the loss of {name} shifts its labels.")


def labelled_share(batch: Mapping[str, Any]) -> float:
    """Of samples with one label each, the share that the loss counts."""
    labels = batch.get("labels")
    if not isinstance(labels, Tensor) or labels.ndim != 1 or labels.is_floating_point():
        return 1.0
    return _count(labels) / len(labels)


def _count(labels: Tensor) -> int:
    return int((labels != IGNORED).sum())
