"""`to_transformers`: hand a batch from `Collate` to the code that lays out a model's inputs."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from padcollate._util.checks import check_choice
from padcollate.errors import CollateError
from padcollate.fields.column import Column, Context
from padcollate.huggingface.model_facts import IGNORED, TOKEN_TASKS, ModelFacts, Task, read_model
from padcollate.huggingface.model_inputs import (
    MASKS,
    PACKED_LENGTHS,
    ModelInputs,
    check_keeps_documents_apart,
    ignoring,
)
from padcollate.results import PackedRows, PaddedBatch, RaggedBatch
from padcollate.results.padded import real_entries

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
            decoder with a classification head, whose padding must be its config's pad id, and an
            encoder-decoder whose targets came padded.
        attention: "mask" keeps the batch's rows. "varlen" joins them in one padding-free row.
        causal: With no `model`, False says that the labels may be a decoder's, with their own rule.
        language_model: For a decoder with no head, whether you predict each label from the tokens
            before it. Pass False for token classification.
    """
    check_choice("attention", attention, ("mask", "varlen"))
    _check_batch(batch, attention)
    facts = read_model(model)
    batch = {key: _for_model(key, field) for key, field in _without_single_choice(batch).items()}
    lead = _lead(batch)
    # Packed rows are not samples, so an error about them names none.
    has_samples = isinstance(batch[lead], PaddedBatch | RaggedBatch)
    samples = [None] * len(batch[lead].lengths) if has_samples else []
    source = Column((lead,), samples, Context(samples))
    inputs = ModelInputs(facts, source, facts.is_decoder and language_model)
    if attention == "varlen":
        check_keeps_documents_apart(facts, 'attention="varlen"')
        out = _from_joined({key: _joined(key, field) for key, field in batch.items()}, lead, inputs)
    elif any(isinstance(field, PackedRows) for field in batch.values()):
        out = _from_joined(batch, lead, inputs)
    else:
        out = _from_padded(batch, lead, inputs, causal)
    if model is None:
        _check_targets_are_unpadded(batch, out.get("labels"), inputs)
    inputs.check_labels(out)
    return out


def _check_batch(batch: Any, attention: str) -> None:
    if not isinstance(batch, Mapping):
        raise CollateError(
            f"to_transformers takes a dict of fields, not a {type(batch).__name__}. "
            'Name the field: to_transformers({"input_ids": batch}).'
        )
    lengths = batch.get("seq_lengths")
    if isinstance(lengths, _WITH_LENGTHS) or getattr(lengths, "ndim", 0) > 1:
        raise CollateError(PACKED_LENGTHS)
    ragged = [key for key, field in batch.items() if isinstance(field, RaggedBatch)]
    if ragged and attention == "mask":
        raise CollateError(
            f'Field {ragged[0]!r} is ragged. Pass attention="varlen", or collate it with Pad().'
        )


def _from_padded(
    batch: Mapping[str, Any], lead: str, inputs: ModelInputs, causal: bool
) -> dict[str, Any]:
    main = batch[lead]
    out = {key: _tensor(field) for key, field in batch.items()}
    per_token = [key for key in _PER_TOKEN if key in batch]
    for key in [key for key in _LABELS if getattr(out.get(key), "ndim", 0) > 1]:
        if isinstance(batch[key], PaddedBatch):
            out[key] = ignoring(out[key], ~_real_tokens(batch[key]))
        if lead in _TOKENS and _follows_tokens(batch[key], main, inputs.model, causal):
            per_token.append(key)
        elif key == "labels" and inputs.model.task is Task.SEQ2SEQ:
            if getattr(batch[key], "side", None) == "left":
                reason = "it is padded on the left, and no mask hides that from a decoder"
                raise inputs.error(key, reason, "Pad it on the right.")
            out[key] = inputs.targets(out[key], inputs.model.config)
    if isinstance(decoder := batch.get("decoder_input_ids"), PaddedBatch):
        out["decoder_attention_mask"] = out.get("decoder_attention_mask", 1) * decoder.mask().long()
    if not isinstance(main, PaddedBatch):
        return out

    _check_line_up(batch, lead, per_token)
    real = _real_tokens(main) if lead == "input_ids" else main.mask()
    out["attention_mask"] = out.get("attention_mask", 1) * real.long()
    if lead not in _TOKENS:
        return out
    tokens = {key: out[key] for key in (lead, "attention_mask", *per_token)}
    has_own_mask = "attention_mask" in batch or inputs.model.is_known
    inputs.padded(tokens, is_left=main.side == "left", has_own_mask=has_own_mask)
    return out | tokens


def _from_joined(batch: Mapping[str, Any], lead: str, inputs: ModelInputs) -> dict[str, Any]:
    """For ragged fields, or packed ones, whose cells of padding each become a document."""
    main = batch[lead]
    named = (*_PER_TOKEN, *_LABELS, *MASKS)
    keys = [key for key, field in batch.items() if key in named or isinstance(field, _WITH_LENGTHS)]
    others = {key: field for key, field in batch.items() if key not in keys}
    _check_line_up(batch, lead, keys)
    if lead not in _TOKENS:
        raise CollateError(f"Only tokens can be packed or joined, and this batch has {lead!r}.")
    if isinstance(main, RaggedBatch):
        return inputs.joined({key: batch[key].values for key in keys}, main.lengths) | others

    check_keeps_documents_apart(inputs.model, "Packing with PackRows")
    fields = {key: batch[key].data.flatten(0, 1) for key in keys}
    is_padding = main.segment_ids.flatten() == 0
    positions = fields.get("position_ids", main.position_ids.flatten())
    fields["position_ids"] = positions.masked_fill(is_padding, positions[0])
    if "attention_mask" in fields:
        fields["attention_mask"] = fields["attention_mask"].masked_fill(is_padding, 1)
    for key in fields.keys() & _LABELS:
        fields[key] = ignoring(fields[key], is_padding)
    rows, capacity = main.segment_ids.shape
    return inputs.joined(fields, main.lengths.new_full((rows,), capacity), rows) | others


def _follows_tokens(labels: Any, main: PaddedBatch, model: ModelFacts, causal: bool) -> bool:
    """Whether there is a label for each token, and not a decoder's target or a vector."""
    if model.task is not Task.UNKNOWN:
        return model.task in TOKEN_TASKS
    has_lengths = isinstance(labels, PaddedBatch) and torch.equal(labels.lengths, main.lengths)
    if _tensor(labels).is_floating_point():
        return has_lengths and _lines_up(labels, main) and len(main.lengths.unique()) > 1
    return _lines_up(labels, main) or (has_lengths and causal)


def _check_targets_are_unpadded(batch: Mapping[str, Any], labels: Any, inputs: ModelInputs) -> None:
    """The pad id is not known, but inputs that came padded show it, and so does a run of it."""
    if getattr(labels, "ndim", 0) != 2 or labels.is_floating_point():
        return
    ids = batch.get("input_ids")
    pads = set()
    if isinstance(ids, PaddedBatch) and _lines_up(batch["labels"], ids):
        return  # `ModelInputs` has checked them against the mask
    if isinstance(ids, PaddedBatch) and "attention_mask" in batch:
        is_hidden = _real_tokens(ids) & (_tensor(batch["attention_mask"]) == 0)
        pads = set(ids.data[is_hidden].tolist())
    for position, row in enumerate(labels):
        end = row[row != IGNORED][-3:].tolist()
        if end and (end[-1] in pads or end.count(end[-1]) == 3):
            reason = f"a sample ends with {end}, which may be padding or a decoder's targets"
            advice = "Pass model=, or tokenize with padding=False."
            raise inputs.error("labels", reason, advice, [position])


def _lines_up(field: Any, main: Any) -> bool:
    """Whether each entry of a field stands where its token or frame does in `main`."""
    if isinstance(main, PackedRows):
        return isinstance(field, PackedRows) and torch.equal(field.segment_ids, main.segment_ids)
    if isinstance(main, RaggedBatch):
        return isinstance(field, RaggedBatch) and torch.equal(field.lengths, main.lengths)
    if not isinstance(main, PaddedBatch) or not isinstance(field, PaddedBatch | Tensor):
        return False
    if isinstance(field, PaddedBatch) and field.side != main.side:
        return False
    if isinstance(field, PaddedBatch) and not torch.equal(field.lengths, main.lengths):
        return False
    shape = main.mask().shape if main.data.is_floating_point() else main.data.shape
    return bool(_tensor(field).shape[: len(shape)] == shape)


def _check_line_up(batch: Mapping[str, Any], lead: str, keys: list[str]) -> None:
    for key in keys:
        if not _lines_up(batch[key], batch[lead]):
            raise CollateError(
                f"The fields {lead!r} and {key!r} are padded differently, packed differently or "
                "have other lengths, so their tokens do not line up. Give both one entry for each "
                "token, and the same rule. For an encoder-decoder, pass model=."
            )


def _tensor(field: Any) -> Any:
    if isinstance(field, PaddedBatch):
        return field.data
    return field


def _for_model(key: str, field: Any) -> Any:
    """No model takes torch's wider unsigned types. Labels are copied, since they will change."""
    if isinstance(field, _WITH_LENGTHS):
        return type(field)(_for_model(key, field[0]), *field[1:])
    if not isinstance(field, Tensor) or key not in ("input_ids", *_PER_TOKEN, *_LABELS):
        return field
    if key in _LABELS:
        return field.to(field.dtype if field.is_floating_point() else torch.int64, copy=True)
    if field.dtype in (torch.uint16, torch.uint32):
        return field.long()
    return field


def _joined(key: str, field: Any) -> Any:
    """The samples end to end, if the field has their lengths."""
    if isinstance(field, PackedRows):
        return RaggedBatch(torch.cat(field.unbind()), field.lengths)
    if isinstance(field, PaddedBatch):
        field = field.to_ragged()
    if not isinstance(field, RaggedBatch) or field.axes == (0,):
        return field
    if field.values.shape[:-1] != (1,):
        raise CollateError(f"Field {key!r} has several rows of tokens per sample, so pad it.")
    return RaggedBatch(field.values[0], field.lengths)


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
