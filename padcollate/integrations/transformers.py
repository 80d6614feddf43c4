"""Turn a batch into the keyword arguments of a transformers model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from padcollate.errors import CollateError
from padcollate.results import PackedRows, PaddedBatch, RaggedBatch
from padcollate.results.base import side_of

_INPUTS = ("input_ids", "inputs_embeds", "input_values", "input_features")
_PER_TOKEN = ("attention_mask", "token_type_ids", "position_ids")
_IGNORED = -100


def to_transformers(
    batch: Mapping[str, Any], *, causal: bool = True, dtype: torch.dtype = torch.float32
) -> dict[str, Any]:
    """Plain tensors for `model(**inputs)`, with the masks that keep samples apart.

    >>> from padcollate import Collate
    >>> inputs = to_transformers(Collate()([{"input_ids": [5, 6]}, {"input_ids": [7]}]))
    >>> inputs["attention_mask"]
    tensor([[1, 1],
            [1, 0]])

    `labels` become -100 on padding. Pass `causal=False` for an encoder such as BERT. `dtype` is
    that of the mask for packed rows, and should be the model's.
    """
    lead = _lead(batch)
    inputs = {
        key: value.data if isinstance(value, PaddedBatch | PackedRows) else value
        for key, value in batch.items()
    }
    main, labels = batch[lead], batch.get("labels")
    if isinstance(main, PackedRows):
        inputs.setdefault("position_ids", main.position_ids)
        mask = main.attention_mask(causal=causal, dtype=dtype)
        if "attention_mask" in inputs:
            hidden = (inputs["attention_mask"] == 0) & (main.segment_ids > 0)
            mask.masked_fill_(hidden[:, None, None, :], torch.finfo(dtype).min)
        inputs["attention_mask"] = mask
        if labels is not None:
            ids = labels.segment_ids
            inputs["labels"] = _ignoring(labels.data, (ids == 0) | (_firsts(ids) & causal))
        return inputs

    real = main.mask()
    _check_aligned(batch, lead, causal)
    inputs["attention_mask"] = inputs.get("attention_mask", 1) * real.long()
    shifted = causal and side_of(main) == "left" and lead in _INPUTS[:2]
    if shifted:
        inputs.setdefault("position_ids", (real.cumsum(1) - 1).clamp(min=0))
    if isinstance(decoder := batch.get("decoder_input_ids"), PaddedBatch):
        given = inputs.get("decoder_attention_mask", 1)
        inputs["decoder_attention_mask"] = given * decoder.mask().long()
    if isinstance(labels, PaddedBatch):
        ignored = ~labels.mask()
        if shifted and torch.equal(ignored, ~real):
            ignored |= _firsts(real.long())  # it would be predicted from padding
        inputs["labels"] = _ignoring(labels.data, ignored)
    return inputs


def _lead(batch: Any) -> str:
    """The field that the attention mask describes."""
    if not isinstance(batch, Mapping):
        raise CollateError(
            f"to_transformers takes a dict of fields, not a {type(batch).__name__}. "
            'Name the field: to_transformers({"input_ids": batch}).'
        )
    for key, value in batch.items():
        if isinstance(value, RaggedBatch):
            raise CollateError(f"Field {key!r} is ragged. Collate it with Pad() or PackRows(...).")
    lead = next((k for k in _INPUTS if isinstance(batch.get(k), PaddedBatch | PackedRows)), None)
    if lead is None:
        raise CollateError(
            f"to_transformers needs a padded or packed field named one of {', '.join(_INPUTS)}, "
            f"with its lengths. The fields are: {', '.join(map(repr, batch))}."
        )
    packed = isinstance(batch[lead], PackedRows)
    for key, value in batch.items():
        per_token = key in ("labels", "attention_mask") or isinstance(value, PaddedBatch)
        if isinstance(value, PackedRows) != packed and (per_token or not packed):
            raise CollateError(
                f"Only one of the fields {lead!r} and {key!r} is packed, so their rows do not "
                "line up. Give both one value per token and the same PackRows, or pad both."
            )
    return lead


def _check_aligned(batch: Mapping[str, Any], lead: str, causal: bool) -> None:
    main = batch[lead]
    for key, value in batch.items():
        if key in _PER_TOKEN or (key == "labels" and causal and lead in _INPUTS[:2]):
            padded = isinstance(value, PaddedBatch)
            other_side = padded and side_of(value) != side_of(main)
            shape = getattr(value.data if padded else value, "shape", None)
            if other_side or (key != "labels" and shape != main.mask().shape):
                raise CollateError(
                    f"The fields {lead!r} and {key!r} are padded differently, so their tokens do "
                    "not line up. Give both the same rule. For an encoder-decoder model, whose "
                    "labels stand apart, pass causal=False."
                )


def _firsts(ids: Tensor) -> Tensor:
    """True at each sample's first token."""
    return ids != torch.nn.functional.pad(ids, (1, 0))[:, :-1]


def _ignoring(labels: Tensor, ignored: Tensor) -> Tensor:
    ignored = ignored.reshape(*ignored.shape, *[1] * (labels.ndim - ignored.ndim))
    return (labels if labels.is_floating_point() else labels.long()).masked_fill(ignored, _IGNORED)
