"""`to_transformers`: hand a batch from `Collate` to the code that lays out a model's inputs."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from padcollate._util.checks import check_choice
from padcollate.errors import CollateError
from padcollate.fields.column import Column, Context
from padcollate.huggingface.model_facts import ModelFacts, Task, read_model
from padcollate.huggingface.model_inputs import (
    PACKED_LENGTHS,
    POSITIONS_RECIPE,
    ModelInputs,
    check_keeps_documents_apart,
    check_labels,
    ignoring,
    refusal_for,
    signed,
    without_target_padding,
)
from padcollate.results import PackedRows, PaddedBatch, RaggedBatch
from padcollate.results.padded import as_signed, real_entries

_TOKENS = ("input_ids", "inputs_embeds")
_INPUTS = (*_TOKENS, "input_values", "input_features")
# These may come stacked, at a size that the model fixes.
_FIXED = ("input_features", "input_values", "pixel_values")
_PER_TOKEN = ("attention_mask", "token_type_ids", "position_ids")
_LABELS = ("labels", "shift_labels")
_WITH_LENGTHS = (RaggedBatch, PackedRows, PaddedBatch)


def to_transformers(
    batch: Mapping[str, Any],
    *,
    model: Any = None,
    attention: Literal["mask", "varlen"] = "mask",
    causal: bool = True,
    language_model: bool = True,
) -> dict[str, Any]:
    """Return a collated batch as keyword arguments for `model(**inputs)`.

    >>> from padcollate import Collate
    >>> inputs = to_transformers(Collate()([{"input_ids": [5, 6]}, {"input_ids": [7]}]))
    >>> inputs["attention_mask"]
    tensor([[1, 1],
            [1, 0]])

    It adds masks and positions, and ignores labels, as `TransformersCollate` does. Packed rows keep
    their shape, and their documents are marked as in a padding-free row. It raises `CollateError`
    if the batch has no model input, if its per-token fields do not line up, or if its layout is not
    exact for the model. For Whisper use `TransformersCollate`, which also removes the start token.

    Args:
        batch: A dict of fields, as `Collate` returns it.
        model: The model to be run. Left padding, packed rows and "varlen" need it. So does a
            decoder with a classification head, whose padding must be its config's pad id.
        attention: "mask" keeps the batch's rows. "varlen" joins them in one padding-free row.
        causal: With no `model`, False says that the labels may be a decoder's, with their own rule.
        language_model: For a decoder with no head, whether you predict each label from the tokens
            before it. Pass False for token classification.
    """
    check_choice("attention", attention, ("mask", "varlen"))
    if not isinstance(batch, Mapping):
        raise CollateError(
            f"to_transformers takes a dict of fields, not a {type(batch).__name__}. "
            'Name the field: to_transformers({"input_ids": batch}).'
        )
    facts = None if model is None else read_model(model)
    predicts_next = facts is not None and facts.task is Task.LANGUAGE_MODEL
    if facts is not None and facts.task in (Task.BASE, Task.UNKNOWN):
        predicts_next = facts.is_decoder and language_model
    batch = _without_single_choice(batch)
    lead = _lead(batch)
    samples = [None] * len(getattr(batch[lead], "lengths", batch[lead]))
    refuse = refusal_for(Column((lead,), samples, Context(samples)))
    lengths = batch.get("seq_lengths")
    if isinstance(lengths, _WITH_LENGTHS) or getattr(lengths, "ndim", 0) > 1:
        raise refuse("seq_lengths", [], PACKED_LENGTHS, POSITIONS_RECIPE)

    inputs = ModelInputs(facts, predicts_next, refuse)
    if attention == "varlen":
        check_keeps_documents_apart(facts, 'attention="varlen"')
        out = _from_joined(batch, lead, inputs)
    elif ragged := [key for key, value in batch.items() if isinstance(value, RaggedBatch)]:
        raise CollateError(
            f'Field {ragged[0]!r} is ragged. Pass attention="varlen", or collate it with Pad().'
        )
    elif _is_packed(batch, lead):
        check_keeps_documents_apart(facts, "Packing with PackRows")
        out = _from_packed(batch, lead, inputs)
    else:
        out = _from_padded(batch, lead, inputs, causal)
    check_labels(out, facts, refuse)
    return out


def _from_padded(
    batch: Mapping[str, Any], lead: str, inputs: ModelInputs, causal: bool
) -> dict[str, Any]:
    main, model = batch[lead], inputs.model
    out = {key: _plain(key, value) for key, value in batch.items()}
    labels = [key for key in _LABELS if getattr(out.get(key), "ndim", 0) > 1]
    _ignore_padding(out, batch, labels, inputs)
    if isinstance(decoder := batch.get("decoder_input_ids"), PaddedBatch):
        out["decoder_attention_mask"] = out.get("decoder_attention_mask", 1) * decoder.mask().long()
    if not isinstance(main, PaddedBatch):
        return out

    real = _real_tokens(main) if lead == "input_ids" else main.mask()
    per_token = [key for key in _PER_TOKEN if key in batch]
    if lead in _TOKENS:
        per_token += [key for key in labels if _follows_tokens(batch[key], main, model, causal)]
    for key in per_token:
        _check_lines_up(batch, lead, key, out[key].shape[: real.ndim] == real.shape)
    out["attention_mask"] = out.get("attention_mask", 1) * real.long()
    if lead not in _TOKENS:
        return out
    tokens = {key: out[key] for key in (lead, "attention_mask", *per_token)}
    has_own_mask = "attention_mask" in batch or model is not None
    inputs.padded(tokens, is_left=main.side == "left", has_own_mask=has_own_mask)
    return out | tokens


def _follows_tokens(labels: Any, main: PaddedBatch, model: ModelFacts | None, causal: bool) -> bool:
    """Whether there is a label for each token, and not a decoder's target or a vector."""
    if model is not None and model.task not in (Task.BASE, Task.UNKNOWN):
        return model.task in (Task.LANGUAGE_MODEL, Task.UNSHIFTED, Task.PER_TOKEN)
    data = _plain("labels", labels)
    is_aligned = data.shape[:2] == main.data.shape[:2] and _is_alike(labels, main)
    if data.is_floating_point():
        return is_aligned and isinstance(labels, PaddedBatch) and len(main.lengths.unique()) > 1
    has_lengths = isinstance(labels, PaddedBatch) and torch.equal(labels.lengths, main.lengths)
    return is_aligned or (has_lengths and causal)


def _is_alike(field: Any, main: PaddedBatch) -> bool:
    if not isinstance(field, PaddedBatch):
        return True
    return field.side == main.side and torch.equal(field.lengths, main.lengths)


def _plain(key: str, field: Any) -> Any:
    """The tensor. No model takes ids or masks of torch's wider unsigned types."""
    data = field.data if isinstance(field, PaddedBatch | PackedRows) else field
    is_unsigned = getattr(data, "dtype", None) in (torch.uint16, torch.uint32)
    if is_unsigned and key in ("input_ids", *_PER_TOKEN, *_LABELS):
        return data.long()
    return data


def _from_packed(batch: Mapping[str, Any], lead: str, inputs: ModelInputs) -> dict[str, Any]:
    """Each cell of padding becomes a document of its own, with no label."""
    main: PackedRows = batch[lead]
    packed = [key for key, value in batch.items() if isinstance(value, PackedRows)]
    fields = {key: _plain(key, batch[key]).flatten(0, 1) for key in packed}
    others = {key: value for key, value in batch.items() if key not in fields}
    is_padding = main.segment_ids.flatten() == 0
    positions = fields.get("position_ids", main.position_ids.flatten())
    fields["position_ids"] = positions.masked_fill(is_padding, positions[0])
    if "attention_mask" in fields:
        fields["attention_mask"] = fields["attention_mask"].masked_fill(is_padding, 1)
    for key in fields.keys() & _LABELS:
        fields[key] = ignoring(fields[key], is_padding)
    rows, capacity = main.segment_ids.shape
    # An error would take these rows for samples, so it names none.
    by_rows = dataclasses.replace(inputs, refuse=lambda key, _, *why: inputs.refuse(key, [], *why))
    return by_rows.joined(fields, main.lengths.new_full((rows,), capacity), rows) | others


def _ignore_padding(
    out: dict[str, Any], batch: Mapping[str, Any], labels: list[str], inputs: ModelInputs
) -> None:
    """Give `out` copies of these fields of labels, whose padding a loss ignores."""
    model = inputs.model
    for key in labels:
        is_padded = isinstance(batch[key], PaddedBatch)
        out[key] = ignoring(out[key], ~_real_tokens(batch[key])) if is_padded else out[key].clone()
    if model is not None and model.task is Task.SEQ2SEQ and "labels" in labels:
        if getattr(batch["labels"], "side", None) == "left":
            reason = "it is padded on the left, and no mask hides that from a decoder"
            raise inputs.refuse("labels", [], reason, "Pad it on the right.")
        out["labels"] = without_target_padding(signed(out["labels"]), model.config, inputs.refuse)


def _check_lines_up(batch: Mapping[str, Any], lead: str, key: str, has_its_shape: bool) -> None:
    if not has_its_shape or not _is_alike(batch[key], batch[lead]):
        raise CollateError(
            f"The fields {lead!r} and {key!r} are padded differently or have other lengths, so "
            "their tokens do not line up. Give both one entry for each token, and the same "
            "rule. For an encoder-decoder, pass model=."
        )


def _from_joined(batch: Mapping[str, Any], lead: str, inputs: ModelInputs) -> dict[str, Any]:
    joined = {key: _joined(key, v) for key, v in batch.items() if isinstance(v, _WITH_LENGTHS)}
    if lead not in _TOKENS:
        raise CollateError(f'attention="varlen" is for tokens, and this batch has {lead!r}.')
    lengths = joined[lead].lengths
    reason = f"in a padding-free row it needs an entry for each token of {lead!r}"
    others = {key: value for key, value in batch.items() if key not in joined}
    for key, value in others.items():
        if _may_be_per_token(key, value):
            raise inputs.refuse(key, [], reason, "Collate it with Ragged(), or pad every field.")
    for key, field in joined.items():
        if not torch.equal(field.lengths, lengths):
            odd = (field.lengths != lengths).nonzero()[:, 0].tolist()
            advice = "Truncate both to one length, or pad every field."
            raise inputs.refuse(key, odd, reason, advice)
    fields = {key: _plain(key, field.values) for key, field in joined.items()}
    if "labels" in fields:
        fields["labels"] = signed(fields["labels"]).clone()
    return inputs.joined(fields, lengths) | others


def _joined(key: str, field: RaggedBatch | PackedRows | PaddedBatch) -> RaggedBatch:
    if isinstance(field, PackedRows):
        values = as_signed(field.data)[field.segment_ids > 0]
        is_same = values.dtype is field.data.dtype
        return RaggedBatch(values if is_same else values.view(field.data.dtype), field.lengths)
    ragged = field.to_ragged() if isinstance(field, PaddedBatch) else field
    if ragged.axes == (0,):
        return ragged
    if ragged.values.shape[:-1] == (1,):
        return RaggedBatch(ragged.values[0], ragged.lengths)
    raise CollateError(
        f"Field {key!r} has several rows of tokens per sample, so it must be padded."
    )


def _lead(batch: Mapping[str, Any]) -> str:
    """The field that the attention mask describes."""
    found = [key for key in _INPUTS if isinstance(batch.get(key), _WITH_LENGTHS)]
    found += [key for key in _FIXED if isinstance(batch.get(key), Tensor)]
    if not found:
        raise CollateError(
            f"to_transformers needs a padded or packed field named one of {', '.join(_INPUTS)}, "
            f"with its lengths. The fields are: {', '.join(map(repr, batch))}."
        )
    return found[0]


def _is_packed(batch: Mapping[str, Any], lead: str) -> bool:
    """It raises unless all the per-token fields are packed alike, or none is."""
    main = batch[lead]
    is_packed = isinstance(main, PackedRows)
    for key, value in batch.items():
        if isinstance(value, PackedRows):
            fits = is_packed and torch.equal(value.segment_ids, main.segment_ids)
        else:
            is_per_token = key in ("labels", "attention_mask") or isinstance(value, PaddedBatch)
            fits = not (is_packed and is_per_token)
        if not fits:
            raise CollateError(
                f"The fields {lead!r} and {key!r} are packed differently, so their rows do not "
                "line up. Give both one value per token and the same PackRows, or pad both."
            )
    return is_packed


def _real_tokens(field: PaddedBatch) -> Tensor:
    """`mask()`, but with the axis that counts a sample's choices."""
    if field.axes == (1,) and field.data.ndim == 3:
        return real_entries(field).expand_as(field.data)
    return field.mask()


def _without_single_choice(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """A tokenizer gives one text as `[1, T]`, which pads to `[B, 1, T]`."""

    def is_wrapped(field: Any) -> bool:
        is_padded = isinstance(field, PaddedBatch) and field.axes == (1,)
        return is_padded and field.data.ndim == 3 and field.data.shape[1] == 1

    if not is_wrapped(batch.get("input_ids")):
        return batch
    return {
        key: PaddedBatch(v.data[:, 0], v.lengths, side=v.side) if is_wrapped(v) else v
        for key, v in batch.items()
    }


def _may_be_per_token(key: str, value: Any) -> bool:
    return key in (*_LABELS, *_PER_TOKEN) or getattr(value, "ndim", 0) > 1
