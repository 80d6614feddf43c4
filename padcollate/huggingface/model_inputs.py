"""From padded or joined tokens to a model's inputs, with the masks, positions and labels it needs.

`TransformersCollate` and `to_transformers` both end here.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padcollate.errors import CollateError
from padcollate.fields.column import Column
from padcollate.huggingface.model_facts import IGNORED, ModelFacts, Task, require_transformers
from padcollate.huggingface.sample_fields import MASKS
from padcollate.memory.allocate import allocate
from padcollate.memory.views import numpy_view
from padcollate.results.base import running_total

# Makes the error for a field, the batch positions at fault, the reason and the advice.
Refusal = Callable[[str, list[int], str, str], CollateError]

UNSHIFTED = (
    "The loss of {} does not shift its labels, so it would learn to copy its input. Leave labels= "
    'out, and give each sample "labels": input_ids[1:] + [-100].'
)
# What is wrong with the `seq_lengths` of trl's packing, and the fix.
PACKED_LENGTHS = (
    "it marks the documents of packed samples, and a model does not read it, so they would see "
    "each other"
)
POSITIONS_RECIPE = """Turn it into position_ids, and use padding_free=True:
  def positions(row):
      return {"position_ids": [p for n in row["seq_lengths"] for p in range(n)]}
  table = table.map(positions, remove_columns="seq_lengths")"""


def check_keeps_documents_apart(model: ModelFacts | None, layout: str) -> None:
    """Raise unless several documents may share a row. `layout` is the user's word for that."""
    if model is None:
        raise CollateError(
            f"{layout} needs model=, a transformers model, to check that it keeps documents apart."
        )
    require_transformers(layout)
    if not model.leak:
        return
    advice = "Pad the samples instead."
    if model.task not in (Task.PER_SAMPLE, Task.MULTIPLE_CHOICE):
        advice += (
            " Or use transformers' DataCollatorWithFlattening, if it passes "
            "padcollate.testing.assert_isolated(model, collator, samples)."
        )
    raise CollateError(f"{layout} is refused for {model.name}: {model.leak}.\n{advice}")


def refusal_for(column: Column) -> Refusal:
    """Errors that name the samples of this column's batch, for any of its fields."""

    def refuse(key: str, positions: list[int], reason: str, advice: str) -> CollateError:
        field = Column((key,), column.values, column.context)
        lines = field.describe_samples(positions)
        return field.make_error(CollateError, reason, lines, advice=advice)

    return refuse


def signed(labels: Tensor) -> Tensor:
    """The labels in a dtype that can hold `IGNORED`."""
    return labels if labels.is_floating_point() else labels.long()


def ignoring(labels: Tensor, ignored: Tensor) -> Tensor:
    """A copy with `IGNORED` at these tokens. Each token's label may be a vector."""
    return signed(labels).masked_fill(_for_each_entry(ignored, labels), IGNORED)


def without_target_padding(labels: Tensor, special: Any, refuse: Refusal) -> Tensor:
    """A decoder's targets may have come padded. `special` is a tokenizer or a model's config."""
    pad = getattr(special, "pad_token_id", None)
    if pad is None or labels.ndim != 2 or labels.is_floating_point():
        return labels
    is_blank = (labels == pad) | (labels == IGNORED)
    is_trailing = is_blank.flip(1).cumprod(1).flip(1).bool()
    if pad == getattr(special, "eos_token_id", None):
        is_end = (is_trailing & (labels == pad)).cumsum(1) == 1
        return labels.masked_fill(is_trailing & ~is_end, IGNORED)
    if rows := _rows((labels[:, :1] == pad) & ~is_trailing[:, :1]):
        reason = "it is padded on the left, and no mask hides that from a decoder"
        raise refuse("labels", rows, reason, "Tokenize with padding=False.")
    return labels.masked_fill(is_trailing, IGNORED)


def check_labels(batch: Mapping[str, Any], model: ModelFacts | None, refuse: Refusal) -> None:
    """Refuse labels with which a language model would learn its prompts, or to copy."""
    labels, ids = batch.get("labels"), batch.get("input_ids")
    if not isinstance(labels, Tensor) or ids is None or labels.shape != ids.shape:
        return
    for name in MASKS:
        mask = batch.get(name)
        is_per_token = isinstance(mask, Tensor) and mask.shape == labels.shape
        if is_per_token and ((mask == 0) & (labels != IGNORED)).any():
            raise refuse(
                "labels",
                [],
                f"some stand where {name!r} is 0, so the model would train on the prompts",
                f"To leave those out, give TransformersCollate labels={name!r}. To train on them, "
                "leave the mask out of the samples.",
            )
    if model is not None and model.task is Task.UNSHIFTED:
        is_labelled = labels != IGNORED
        if is_labelled.sum() > len(labels) and (labels == ids)[is_labelled].all():
            raise refuse("labels", [], "they are the input ids", UNSHIFTED.format(model.name))


@dataclass(frozen=True)
class ModelInputs:
    """Completes fields that have an entry for each token, and that bear the model's own names."""

    model: ModelFacts | None
    # Whether each label is predicted from the tokens before it.
    predicts_next: bool
    refuse: Refusal

    def padded(self, fields: dict[str, Tensor], *, is_left: bool, has_own_mask: bool) -> None:
        """Complete rows of one sample each, whose labels are `IGNORED` on the batch's padding.

        `has_own_mask` says that the attention mask may hide more, as for samples that came padded.
        The mask may be absent only from right-padded rows with no `position_ids`.
        """
        if "position_ids" in fields:
            self._refuse_packed(fields["position_ids"], fields["attention_mask"] != 0)
        if has_own_mask:
            hidden = fields["attention_mask"] == 0
            self._ignore_hidden_tokens(fields, hidden)
            is_left = is_left or bool((hidden[..., :1] & ~hidden.all(-1, keepdim=True)).any())
        if is_left:
            self._allow_for_left_padding(fields)
        if self.model is not None and (has_own_mask or self.model.has_soft_prompt):
            self._check_row_ends(self.model, fields, is_left)
        if self.model and self.model.counts_first_label and "labels" in fields:
            fields["labels"][..., :1] = IGNORED

    def joined(self, fields: dict[str, Tensor], lengths: Tensor, rows: int = 1) -> dict[str, Any]:
        """Rows with no mask, from samples of these `lengths` that are joined on axis 0.

        The labels in `fields` are changed in place.
        """
        assert self.model is not None
        if not len(next(iter(fields.values()))):
            raise CollateError("Every sample in this batch is empty, and a model needs a token.")
        mask = fields.pop("attention_mask", None)
        if mask is not None and not mask.all():
            raise self.refuse(
                "attention_mask",
                _owners(mask == 0, lengths),
                "a packed or padding-free row has no mask, and this one hides some tokens",
                "Tokenize with padding=False.",
            )
        first = self.model.first_position
        if "position_ids" in fields:
            lengths = self._documents(fields["position_ids"], lengths)
            first = first or int(fields["position_ids"].long().min())
        sizes = [size for size in lengths.tolist() if size]
        device = lengths.device
        # NumPy does these small steps several times faster than torch.
        starts = np.fromiter(accumulate(sizes, initial=0), np.int64)
        numbers = np.arange(len(sizes), dtype=np.int32).repeat(sizes)
        fields["seq_idx"] = torch.from_numpy(numbers).to(device, copy=True)
        fields["position_ids"] = _positions(sizes, first).to(device)
        if self.predicts_next and "labels" in fields:
            # Each document's first label would be predicted from the previous document.
            fields["labels"].index_fill_(0, torch.from_numpy(starts[:-1]).to(device), IGNORED)
        bounds = torch.from_numpy(starts).to(device, torch.int32)
        return {key: value.unflatten(0, (rows, -1)) for key, value in fields.items()} | {
            "cu_seq_lens_q": bounds,
            "cu_seq_lens_k": bounds,
            "max_length_q": max(sizes),
            "max_length_k": max(sizes),
            # With a cache, transformers would not look for documents in the positions.
            "use_cache": False,
        }

    def _ignore_hidden_tokens(self, fields: dict[str, Tensor], hidden: Tensor) -> None:
        if self.model is None and not self.predicts_next and "labels" in fields:
            self._ignore_copied_padding(fields, hidden)
        elif "labels" in fields:
            fields["labels"] = ignoring(fields["labels"], hidden)
        if "shift_labels" in fields:
            next_is_hidden = torch.nn.functional.pad(hidden[..., 1:], (0, 1))
            fields["shift_labels"] = ignoring(fields["shift_labels"], hidden | next_is_hidden)
        if self.model and self.model.pools_by_pad_id and "input_ids" in fields:
            fields["input_ids"] = fields["input_ids"].masked_fill(hidden, self.model.pad_id())

    def _ignore_copied_padding(self, fields: dict[str, Tensor], hidden: Tensor) -> None:
        """With no model, labels that are not the ids may be a decoder's, of the inputs' length."""
        labels = fields["labels"]
        is_aligned = "input_ids" in fields and labels.shape == hidden.shape
        if is_aligned and ((labels == fields["input_ids"]) | (labels == IGNORED)).all():
            fields["labels"] = labels = ignoring(labels, hidden)
        unsure = _for_each_entry(hidden, labels) & (labels != IGNORED)
        if unsure.any():
            raise self.refuse(
                "labels",
                _rows(unsure),
                "some stand where the attention mask is 0, and may be padding or a decoder's",
                "Pass model=, or tokenize with padding=False.",
            )

    def _allow_for_left_padding(self, fields: dict[str, Tensor]) -> None:
        name = "input_ids" if "input_ids" in fields else "attention_mask"
        if self.model is None:
            reason = "it is padded on the left, which changes the results of many models"
            raise self.refuse(
                name, [], reason, "Pass model=, a transformers model, or pad on the right."
            )
        if not self.model.takes_left_padding:
            reason = f"it is padded on the left, which may change the results of {self.model.name}"
            raise self.refuse(name, [], reason, "Pad on the right.")
        require_transformers("Left padding")
        real = fields["attention_mask"] != 0
        counts = real.cumsum(-1)
        if self.model.needs_positions and "position_ids" not in fields:
            fields["position_ids"] = (counts - 1).clamp_(min=0)
        if self.predicts_next and "labels" in fields:
            # The first label would be predicted from padding.
            fields["labels"][..., 1:].masked_fill_((real & (counts == 1))[..., 1:], IGNORED)

    def _check_row_ends(self, model: ModelFacts, fields: dict[str, Tensor], is_left: bool) -> None:
        """For a model that reads each row's last cell, whether or not that is padding."""
        if is_left and model.generates and "labels" not in fields:
            reason = "the model would generate from the padding that a sample ends with"
            advice = "Tokenize with padding=False."
        elif model.pools_by_pad_id and (model.has_soft_prompt or "inputs_embeds" in fields):
            reason = f"given embeddings, as by prompt tuning, {model.name} scores the padding"
            advice = "Use one sample in a batch, or an adapter such as LoRA or prefix tuning."
        else:
            return
        real = fields.get("attention_mask", torch.ones(1, 1)) != 0
        if rows := _rows(~real[..., -1:] & real.any(-1, keepdim=True)):
            raise self.refuse("attention_mask", rows, reason, advice)

    def _refuse_packed(self, positions: Tensor, real: Tensor) -> None:
        if positions.shape != real.shape:
            return
        is_first = positions[..., 1:] <= (self.model.first_position if self.model else 0)
        goes_back = positions[..., 1:] < positions[..., :-1]
        restarts = (is_first | goes_back) & real[..., 1:] & real[..., :-1]
        if restarts.any():
            raise self.refuse(
                "position_ids",
                _rows(restarts),
                "a sample holds several documents, which would see each other in a padded batch",
                'Use padding_free=True, or attention="varlen" in to_transformers, with model=.',
            )

    def _documents(self, positions: Tensor, lengths: Tensor) -> Tensor:
        """The lengths of the documents. A sample that was packed beforehand holds several."""
        positions = positions.long()
        firsts = positions == positions.min()
        follows = positions.diff(prepend=positions[:1]) == 1
        follows[running_total(lengths)[:-1][lengths > 0]] = False
        if not (firsts | follows).all():
            raise self.refuse(
                "position_ids",
                _owners(~(firsts | follows), lengths),
                "a model finds documents by their positions, which must start from the same number "
                "in each and rise by 1",
                "Leave position_ids out, and they will be generated.",
            )
        starts = firsts.nonzero()[:, 0]
        return starts.diff(append=starts.new_tensor([len(positions)]))


def _positions(sizes: list[int], first: int) -> Tensor:
    steps = np.arange(first, first + max(sizes))
    out = allocate((sum(sizes),), torch.int64, field="position_ids")
    np.concatenate([steps[:size] for size in sizes], out=numpy_view(out))
    return out


def _for_each_entry(marked: Tensor, labels: Tensor) -> Tensor:
    return marked.reshape(*marked.shape, *[1] * (labels.ndim - marked.ndim))


def _rows(marked: Tensor) -> list[int]:
    """The rows that have a marked token."""
    rows: list[int] = marked.flatten(1).any(1).nonzero()[:, 0].tolist()
    return rows


def _owners(marked: Tensor, lengths: Tensor) -> list[int]:
    """The samples that have a marked token."""
    return sorted(set(torch.repeat_interleave(lengths)[marked].tolist()))
