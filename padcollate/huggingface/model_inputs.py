"""From padded or joined tokens to a model's inputs, with the masks, positions and labels it needs.

`TransformersCollate` and `to_transformers` both end here.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padcollate.errors import CollateError
from padcollate.fields.column import Column
from padcollate.huggingface.model_facts import IGNORED, ModelFacts, Task, require_transformers
from padcollate.memory.allocate import allocate
from padcollate.memory.views import numpy_view
from padcollate.results.base import running_total

# These are 1 for the tokens of an answer, and 0 for those of its prompt.
MASKS = ("assistant_masks", "completion_mask")
UNSHIFTED = (
    "The loss of {} does not shift its labels, so it would learn to copy its input. Leave labels= "
    'out, and give each sample "labels": input_ids[1:] + [-100].'
)
# For the `seq_lengths` of trl's packing.
PACKED_LENGTHS = """No model reads 'seq_lengths', so the documents it marks would see each other.
Turn it into position_ids, and use padding_free=True:
  def positions(row):
      return {"position_ids": [p for n in row["seq_lengths"] for p in range(n)]}
  table = table.map(positions, remove_columns="seq_lengths")"""
_UNPADDED = "Tokenize with padding=False."


def check_keeps_documents_apart(model: ModelFacts, layout: str) -> None:
    """Raise unless several documents may share a row. `layout` is the user's word for that."""
    if not model.is_known:
        raise CollateError(
            f"{layout} needs model=, a transformers model, to check that it keeps documents apart."
        )
    require_transformers(layout)
    if not model.leak:
        return
    advice = "Pad the samples instead."
    if model.task is not Task.PER_SAMPLE:
        advice += (
            " Or use transformers' DataCollatorWithFlattening, if it passes "
            "padcollate.testing.assert_isolated(model, collator, samples)."
        )
    raise CollateError(f"{layout} is refused for {model.name}: {model.leak}.\n{advice}")


def ignoring(labels: Tensor, ignored: Tensor) -> Tensor:
    """A copy with `IGNORED` at these tokens. Each token's label may be a vector."""
    if not labels.is_floating_point():
        labels = labels.long()
    return labels.masked_fill(ignored[(..., *[None] * (labels.ndim - ignored.ndim))], IGNORED)


@dataclass(frozen=True)
class ModelInputs:
    """Completes, in place, fields that have an entry for each token and the model's own names."""

    model: ModelFacts
    # A field of the batch, by which errors name samples. With no values, they name none.
    source: Column
    # Whether the user says that each label is predicted from the tokens before it, if they do say.
    language_model: bool | None = None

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
        if "attention_mask" in fields and (has_own_mask or self.model.has_soft_prompt):
            self._check_row_ends(fields, is_left)
        if self.model.counts_first_label and "labels" in fields:
            fields["labels"][..., :1] = IGNORED

    def joined(self, fields: dict[str, Tensor], lengths: Tensor, rows: int = 1) -> dict[str, Any]:
        """Rows with no mask, from samples of these `lengths` that are joined on axis 0."""
        if not len(next(iter(fields.values()))):
            raise CollateError("Every sample in this batch is empty, and a model needs a token.")
        mask = fields.pop("attention_mask", None)
        if mask is not None and not mask.all():
            reason = "a packed or padding-free row has no mask, and this one hides some tokens"
            raise self.error("attention_mask", reason, _UNPADDED, _owners(mask == 0, lengths))
        first = self.model.first_position
        if "position_ids" in fields:
            lengths = self._documents(fields["position_ids"].long(), lengths)
            first = first or int(fields["position_ids"].long().min())
        sizes = [size for size in lengths.tolist() if size]
        device = lengths.device
        # NumPy does these small steps several times faster than torch.
        starts = np.fromiter(accumulate(sizes, initial=0), np.int64)
        numbers = np.arange(len(sizes), dtype=np.int32).repeat(sizes)
        steps = np.arange(first, first + max(sizes))
        positions = allocate((len(numbers),), torch.int64, field="position_ids")
        np.concatenate([steps[:size] for size in sizes], out=numpy_view(positions))
        fields["seq_idx"] = torch.from_numpy(numbers).to(device, copy=True)
        fields["position_ids"] = positions.to(device)
        if self._predicts_next(fields):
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

    def targets(self, labels: Tensor, special: Any) -> Tensor:
        """A decoder's targets, less their own padding. `special` is a tokenizer or a config."""
        pad = getattr(special, "pad_token_id", None)
        if pad is None or labels.ndim != 2 or labels.is_floating_point():
            return labels
        is_blank = (labels == pad) | (labels == IGNORED)
        is_trailing = is_blank.flip(1).cumprod(1).flip(1).bool()
        if pad == getattr(special, "eos_token_id", None):
            is_end = (is_trailing & (labels == pad)).cumsum(1) == 1
            return ignoring(labels, is_trailing & ~is_end)
        if rows := _rows((labels[:, :1] == pad) & ~is_trailing[:, :1]):
            reason = "it is padded on the left, and no mask hides that from a decoder"
            raise self.error("labels", reason, _UNPADDED, rows)
        return ignoring(labels, is_trailing)

    def check_labels(self, batch: Mapping[str, Any]) -> None:
        """Refuse labels with which a language model would learn its prompts, or to copy."""
        labels = batch.get("labels")
        for name in MASKS:
            mask = batch.get(name)
            if _are_aligned(mask, labels) and ((mask == 0) & (batch["labels"] != IGNORED)).any():
                raise self.error(
                    "labels",
                    f"some stand where {name!r} is 0, so the model would train on the prompts",
                    f"To leave those out, give TransformersCollate labels={name!r}. To train on "
                    "them, leave the mask out of the samples.",
                )
        is_copied = self.model.task is Task.UNSHIFTED and _labels_are_ids(batch)
        if is_copied and (batch["labels"] != IGNORED).sum() > len(batch["labels"]):
            raise self.error("labels", "they are the input ids", UNSHIFTED.format(self.model.name))

    def error(self, key: str, reason: str, advice: str, rows: Sequence[int] = ()) -> CollateError:
        """An error about the field `key`, for the samples at these batch positions."""
        field = Column((key,), self.source.values, self.source.context)
        lines = field.describe_samples(rows) if len(field.values) else []
        return field.make_error(CollateError, reason, lines, advice=advice)

    def _predicts_next(self, fields: Mapping[str, Tensor]) -> bool:
        """Whether there are labels, each of which is predicted from the tokens before it."""
        if "labels" not in fields:
            return False
        if self.model.task is not Task.UNKNOWN:
            return self.model.task is Task.LANGUAGE_MODEL
        if self.language_model is not None:
            return self.language_model
        # Under a head of the user's own, labels that are not the ids are tags or come shifted.
        return self.model.is_decoder and _labels_are_ids(fields)

    def _ignore_hidden_tokens(self, fields: dict[str, Tensor], hidden: Tensor) -> None:
        if "labels" in fields:
            labels = ignoring(fields["labels"], hidden)
            # With no model, labels that are not the ids may be a decoder's, of the inputs' length.
            is_sure = self.model.is_known or self.language_model or _labels_are_ids(fields)
            if not is_sure and (rows := _rows(ignoring(fields["labels"], ~hidden) != IGNORED)):
                reason = "some stand where the mask is 0, and may be padding or a decoder's"
                raise self.error("labels", reason, f"Pass model=. Or: {_UNPADDED}", rows)
            fields["labels"] = labels
        if "shift_labels" in fields:
            next_is_hidden = torch.nn.functional.pad(hidden[..., 1:], (0, 1))
            fields["shift_labels"] = ignoring(fields["shift_labels"], hidden | next_is_hidden)
        if self.model.pools_by_pad_id and "input_ids" in fields:
            fields["input_ids"] = fields["input_ids"].masked_fill(hidden, self.model.pad_id())

    def _allow_for_left_padding(self, fields: dict[str, Tensor]) -> None:
        if not self.model.takes_left_padding:
            name = self.model.name or "many models"
            advice = "Pad on the right."
            if not self.model.is_known:
                advice += " Or pass model=, a transformers model."
            reason = f"it is padded on the left, which may change the results of {name}"
            raise self.error("input_ids", reason, advice)
        require_transformers("Left padding")
        real = fields["attention_mask"] != 0
        counts = real.cumsum(-1)
        if self.model.needs_positions and "position_ids" not in fields:
            fields["position_ids"] = (counts - 1).clamp_(min=0)
        if self._predicts_next(fields):
            # The first label would be predicted from padding.
            fields["labels"][..., 1:].masked_fill_((real & (counts == 1))[..., 1:], IGNORED)

    def _check_row_ends(self, fields: dict[str, Tensor], is_left: bool) -> None:
        """For a model that reads each row's last cell, whether or not that is padding."""
        model = self.model
        if is_left and model.generates and "labels" not in fields:
            reason = "the model would generate from the padding that a sample ends with"
            advice = _UNPADDED
        elif model.pools_by_pad_id and (model.has_soft_prompt or "inputs_embeds" in fields):
            reason = f"given embeddings, as by prompt tuning, {model.name} scores the padding"
            advice = "Use one sample in a batch, or an adapter such as LoRA or prefix tuning."
        else:
            return
        real = fields["attention_mask"] != 0
        if rows := _rows(~real[..., -1:] & real.any(-1, keepdim=True)):
            raise self.error("attention_mask", reason, advice, rows)

    def _refuse_packed(self, positions: Tensor, real: Tensor) -> None:
        if positions.shape != real.shape:
            return
        is_first = positions[..., 1:] <= self.model.first_position
        goes_back = positions[..., 1:] < positions[..., :-1]
        if rows := _rows((is_first | goes_back) & real[..., 1:] & real[..., :-1]):
            reason = "a sample has several documents, which would see each other in a padded batch"
            advice = 'Use padding_free=True, or attention="varlen" in to_transformers, with model=.'
            raise self.error("position_ids", reason, advice, rows)

    def _documents(self, positions: Tensor, lengths: Tensor) -> Tensor:
        """The lengths of the documents. A sample that was packed beforehand holds several."""
        firsts = positions == positions.min()
        follows = positions.diff(prepend=positions[:1]) == 1
        follows[running_total(lengths)[:-1][lengths > 0]] = False
        if not (firsts | follows).all():
            reason = "each document's positions must start from the same number, and rise by 1"
            advice = "Leave position_ids out, and they will be generated."
            raise self.error("position_ids", reason, advice, _owners(~(firsts | follows), lengths))
        starts = firsts.nonzero()[:, 0]
        return starts.diff(append=starts.new_tensor([len(positions)]))


def _are_aligned(one: Any, other: Any) -> bool:
    return isinstance(one, Tensor) and isinstance(other, Tensor) and one.shape == other.shape


def _labels_are_ids(fields: Mapping[str, Any]) -> bool:
    if not _are_aligned(fields.get("labels"), fields.get("input_ids")):
        return False
    return bool(((fields["labels"] == fields["input_ids"]) | (fields["labels"] == IGNORED)).all())


def _rows(marked: Tensor) -> list[int]:
    """The rows that have a marked token."""
    rows: list[int] = marked.flatten(1).any(1).nonzero()[:, 0].tolist()
    return rows


def _owners(marked: Tensor, lengths: Tensor) -> list[int]:
    """The samples that have a marked token."""
    return sorted(set(torch.repeat_interleave(lengths)[marked].tolist()))
