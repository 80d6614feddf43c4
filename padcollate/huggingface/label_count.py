"""How many labels a model's mean loss is over."""

from collections.abc import Mapping
from typing import Any

from padcollate.huggingface.collate_setup import Setup
from padcollate.huggingface.labels import Labeller
from padcollate.huggingface.model_facts import Task
from padcollate.huggingface.padding_free import IGNORED


def label_count(batch: Mapping[str, Any], setup: Setup, labeller: Labeller) -> int:
    if "shift_labels" in batch:
        return int((batch["shift_labels"] != IGNORED).sum())
    labels = batch.get("labels", batch.get("start_positions"))
    if labels is None:
        raise ValueError(
            f"count_labels needs 'labels', and the batch has: {', '.join(map(repr, batch))}. Give "
            "the samples labels, or accumulate a count function of your own."
        )
    has_one_for_each_sample = setup.task in (Task.PER_SAMPLE, Task.MULTIPLE_CHOICE)
    if labels.is_floating_point() and (has_one_for_each_sample or labels.ndim == 1):
        return len(labels)
    if labeller.predicts_next:
        return int((labels[..., 1:] != IGNORED).sum())
    counts_each = setup.task is Task.PER_TOKEN or setup.has_decoder or labeller.choice == "mlm"
    if counts_each or has_one_for_each_sample or labels.ndim == 1:
        return int((labels != IGNORED).sum())
    if setup.model is None:
        raise ValueError(
            "count_labels must know whether the model shifts its labels. Give TransformersCollate "
            "the model: TransformersCollate(tokenizer, model=model)."
        )
    raise ValueError(
        f"count_labels does not know what the loss of {setup.model.name} is a mean over. Give "
        "accumulate a count function of your own, or none, to weigh every sample the same."
    )
