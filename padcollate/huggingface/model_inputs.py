"""Turn a batch into the keyword arguments of a transformers model."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from padcollate._util.checks import check_choice
from padcollate.errors import CollateError, ShapeMismatchError
from padcollate.fields.column import Column
from padcollate.fields.context import Context
from padcollate.huggingface.padding_free import IGNORED, one_row, signed
from padcollate.results import PackedRows, PaddedBatch, RaggedBatch
from padcollate.results.padded import as_signed, real_entries

_INPUTS = ("input_ids", "inputs_embeds", "input_values", "input_features")
_PER_TOKEN = ("attention_mask", "token_type_ids", "position_ids")
# These may come stacked, at a size that the model fixes.
_FIXED = ("input_features", "input_values", "pixel_values")
_LABELS = ("labels", "shift_labels")
_JOINABLE = (RaggedBatch, PackedRows, PaddedBatch)


def to_transformers(
    batch: Mapping[str, Any],
    *,
    causal: bool = True,
    dtype: torch.dtype = torch.float32,
    attention: Literal["mask", "varlen"] = "mask",
    language_model: bool = True,
) -> dict[str, Any]:
    """Return a collated batch as keyword arguments for `model(**inputs)`, with attention masks.

    >>> from padcollate import Collate
    >>> inputs = to_transformers(Collate()([{"input_ids": [5, 6]}, {"input_ids": [7]}]))
    >>> inputs["attention_mask"]
    tensor([[1, 1],
            [1, 0]])

    `labels` and `shift_labels` become -100 on padding. Raises `CollateError` if the batch has no
    model input, such as `input_ids`, or if its per-token fields do not line up.

    Packed rows get `position_ids`, and an additive 4D mask that stops documents from attending to
    each other. That mask works with eager and sdpa attention, and replaces the one that the model
    would build.

    Args:
        batch: A dict of fields, as `Collate` returns it.
        causal: Whether the model's attention is causal. Pass False for an encoder such as BERT.
        dtype: The dtype of the attention mask for packed rows. It should be the model's dtype.
        attention: "mask" returns an attention mask. "varlen" returns one padding-free row instead,
            which not every model supports: check yours with `testing.assert_isolated`.
        language_model: Whether a causal model predicts each label from the tokens before it. If so,
            a sample's first label becomes -100 wherever it would be predicted from padding or from
            another sample. Pass False for token classification.

    This function does not see the model, so it cannot check that the layout suits it:

    - For an encoder or an encoder-decoder, pass `causal=False`, and pad on the right.
    - For a decoder with a classification head, pad `input_ids` with
      `Pad(value=model.config.pad_token_id)`.
    - For packed rows in an encoder, use transformers 5, because version 4 rejects the 4D mask.
      RoBERTa also needs `position_start=2` on the rule.
    - For packed rows in half precision, pass the model's dtype as `dtype`.
    - For Whisper, use `TransformersCollate` with `fields=`. This function does not see the
      tokenizer, and so leaves the start token in the labels, where it would be doubled.
    """
    check_choice("attention", attention, ("mask", "varlen"))
    if not isinstance(batch, Mapping):
        raise CollateError(
            f"to_transformers takes a dict of fields, not a {type(batch).__name__}. "
            'Name the field: to_transformers({"input_ids": batch}).'
        )
    skips_firsts = causal and language_model
    if attention == "varlen":
        return _varlen(batch, skips_firsts)
    batch = _without_single_choice(batch)
    lead = _lead(batch)
    inputs = {
        key: value.data if isinstance(value, PaddedBatch | PackedRows) else value
        for key, value in batch.items()
    }
    if isinstance(batch[lead], PackedRows):
        _mask_packed(inputs, batch[lead], causal, dtype)
        _ignore_packed_labels(inputs, batch, skips_firsts)
    else:
        shifted = _mask_padded(inputs, batch, lead, causal)
        _ignore_padded_labels(inputs, batch, shifted if skips_firsts else None)
    return inputs


def _mask_packed(
    inputs: dict[str, Any], main: PackedRows, causal: bool, dtype: torch.dtype
) -> None:
    inputs.setdefault("position_ids", main.position_ids)
    mask = main.attention_mask(causal=causal, dtype=dtype)
    if "attention_mask" in inputs:
        hidden = (inputs["attention_mask"] == 0) & (main.segment_ids > 0)
        mask.masked_fill_(hidden[:, None, None, :], torch.finfo(dtype).min)
    inputs["attention_mask"] = mask


def _ignore_packed_labels(
    inputs: dict[str, Any], batch: Mapping[str, Any], skips_firsts: bool
) -> None:
    for key in _LABELS:
        if isinstance(labels := batch.get(key), PackedRows):
            ignored = labels.segment_ids == 0
            if skips_firsts and key == "labels":
                ignored |= _firsts(labels.segment_ids)
            inputs[key] = _ignoring(inputs[key], ignored)


def _mask_padded(
    inputs: dict[str, Any], batch: Mapping[str, Any], lead: str, causal: bool
) -> Tensor | None:
    """Add the masks. If padding has shifted a causal model's tokens, return where they are."""
    main, shifted = batch[lead], None
    if isinstance(main, PaddedBatch):
        real = _real_tokens(main) if lead == "input_ids" else main.mask()
        _check_aligned(batch, lead, real, causal)
        inputs["attention_mask"] = inputs.get("attention_mask", 1) * real.long()
        if causal and main._side == "left" and lead in _INPUTS[:2]:
            inputs.setdefault("position_ids", (real.cumsum(-1) - 1).clamp(min=0))
            shifted = real
    if isinstance(decoder := batch.get("decoder_input_ids"), PaddedBatch):
        given = inputs.get("decoder_attention_mask", 1)
        inputs["decoder_attention_mask"] = given * decoder.mask().long()
    return shifted


def _ignore_padded_labels(
    inputs: dict[str, Any], batch: Mapping[str, Any], shifted: Tensor | None
) -> None:
    """Labels that line up with `shifted` tokens also lose their first."""
    for key in _LABELS:
        if isinstance(labels := batch.get(key), PaddedBatch):
            real = _real_tokens(labels)
            ignored = ~real
            if key == "labels" and shifted is not None and torch.equal(real, shifted):
                ignored |= _firsts(real.long())  # it would be predicted from padding
            inputs[key] = _ignoring(inputs[key], ignored)


def _real_tokens(field: PaddedBatch) -> Tensor:
    """`mask()`, but with the axis that counts a sample's choices."""
    if field._axes == (1,) and field.data.ndim == 3:
        return real_entries(field).expand_as(field.data)
    return field.mask()


def _without_single_choice(batch: Mapping[str, Any]) -> Mapping[str, Any]:
    """A tokenizer gives one text as `[1, T]`, which pads to `[B, 1, T]`."""

    def is_wrapped(field: Any) -> bool:
        is_padded = isinstance(field, PaddedBatch) and field._axes == (1,)
        return is_padded and field.data.ndim == 3 and field.data.shape[1] == 1

    if not is_wrapped(batch.get("input_ids")):
        return batch
    return {
        key: PaddedBatch(v.data[:, 0], v.lengths, side=v._side) if is_wrapped(v) else v
        for key, v in batch.items()
    }


def _varlen(batch: Mapping[str, Any], language_model: bool) -> dict[str, Any]:
    joined = {key: _joined(key, v) for key, v in batch.items() if isinstance(v, _JOINABLE)}
    lead = next((key for key in _INPUTS[:2] if key in joined), None)
    if lead is None:
        raise CollateError(
            'attention="varlen" needs a ragged or packed field named input_ids or inputs_embeds. '
            f"The fields are: {', '.join(map(repr, batch))}. Collate them with Ragged()."
        )
    lengths = joined[lead].lengths

    def refuse(key: str, positions: list[int], reason: str, advice: str) -> CollateError:
        column = Column((key,), lengths.tolist(), Context.start(lengths.tolist()))
        lines = column.describe_samples(positions)
        return column.make_error(ShapeMismatchError, reason, lines, advice=advice)

    reason = f"in a padding-free row it needs an entry for each token of {lead!r}"
    for key in batch.keys() - joined.keys():
        if key in (*_LABELS, *_PER_TOKEN) or getattr(batch[key], "ndim", 0) > 1:
            raise refuse(key, [], reason, "Collate it with Ragged(), or pad every field.")
    for key, field in joined.items():
        if not torch.equal(field.lengths, lengths):
            odd = (field.lengths != lengths).nonzero()[:, 0].tolist()
            raise refuse(key, odd, reason, "Truncate both to one length, or pad every field.")
    fields = {key: field.values for key, field in joined.items()}
    main = batch[lead]
    if isinstance(main, PackedRows):
        fields.setdefault("position_ids", main.position_ids[main.segment_ids > 0])
    row = one_row(fields, lengths, language_model=language_model, refuse=refuse)
    return row | {key: value for key, value in batch.items() if key not in joined}


def _joined(key: str, field: RaggedBatch | PackedRows | PaddedBatch) -> RaggedBatch:
    if isinstance(field, PackedRows):
        values = as_signed(field.data)[field.segment_ids > 0]
        is_same = values.dtype is field.data.dtype
        return RaggedBatch(values if is_same else values.view(field.data.dtype), field.lengths)
    ragged = field.to_ragged() if isinstance(field, PaddedBatch) else field
    if ragged._axes == (0,):
        return ragged
    if ragged.values.shape[:-1] == (1,):
        return RaggedBatch(ragged.values[0], ragged.lengths)
    raise CollateError(
        f"Field {key!r} has several rows of tokens per sample, so it must be padded."
    )


def _lead(batch: Mapping[str, Any]) -> str:
    """The field that the attention mask describes."""
    for key, value in batch.items():
        if isinstance(value, RaggedBatch):
            raise CollateError(
                f'Field {key!r} is ragged. Pass attention="varlen", or collate it with Pad().'
            )
    lead = next((k for k in _INPUTS if isinstance(batch.get(k), PaddedBatch | PackedRows)), None)
    lead = lead or next((k for k in _FIXED if isinstance(batch.get(k), Tensor)), None)
    if lead is None:
        raise CollateError(
            f"to_transformers needs a padded or packed field named one of {', '.join(_INPUTS)}, "
            f"with its lengths. The fields are: {', '.join(map(repr, batch))}."
        )
    _check_packed_alike(batch, lead)
    return lead


def _check_packed_alike(batch: Mapping[str, Any], lead: str) -> None:
    packed = isinstance(batch[lead], PackedRows)
    for key, value in batch.items():
        per_token = key in ("labels", "attention_mask") or isinstance(value, PaddedBatch)
        if isinstance(value, PackedRows) != packed and (per_token or not packed):
            raise CollateError(
                f"Only one of the fields {lead!r} and {key!r} is packed, so their rows do not "
                "line up. Give both one value per token and the same PackRows, or pad both."
            )


def _check_aligned(batch: Mapping[str, Any], lead: str, real: Tensor, causal: bool) -> None:
    main = batch[lead]
    for key, value in batch.items():
        if key in _PER_TOKEN or (key in _LABELS and causal and lead in _INPUTS[:2]):
            padded = isinstance(value, PaddedBatch)
            other_side = padded and value._side != main._side
            shape = getattr(value.data if padded else value, "shape", None)
            if other_side or (key not in _LABELS and shape != real.shape):
                raise CollateError(
                    f"The fields {lead!r} and {key!r} are padded differently, so their tokens do "
                    "not line up. Give both the same rule. For an encoder-decoder model, whose "
                    "labels have their own length, pass causal=False."
                )


def _firsts(ids: Tensor) -> Tensor:
    """True at each sample's first token."""
    return ids != torch.nn.functional.pad(ids, (1, 0))[..., :-1]


def _ignoring(labels: Tensor, ignored: Tensor) -> Tensor:
    ignored = ignored.reshape(*ignored.shape, *[1] * (labels.ndim - ignored.ndim))
    return signed(labels).masked_fill(ignored, IGNORED)
