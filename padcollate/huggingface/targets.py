"""Labels that are not one for each input token: classes, scores, or a decoder's own sequence."""

from typing import Any

import torch

from padcollate.errors import CollateError, ShapeMismatchError
from padcollate.fields.column import Column, shape_of
from padcollate.huggingface import sample_fields
from padcollate.huggingface.audio_fields import without_batch_axis
from padcollate.huggingface.collate_setup import Setup
from padcollate.huggingface.model_facts import IGNORED, Task
from padcollate.huggingface.model_inputs import refusal_for, without_target_padding
from padcollate.huggingface.sample_fields import IDS, Fields, label_dtype, not_flattened, stacked
from padcollate.huggingface.tokens import Tokens

_WHISPER_TARGETS = 448
_FIXED_SIZE = (
    "A sample's label is a number, or a vector of a fixed size. To pad labels of their own length, "
    'such as a spectrogram, pass fields={"labels": Pad(dim=0)}.'
)


def take_targets(fields: Fields, setup: Setup) -> dict[str, Any]:
    """Take the labels out of `fields`, unless they follow a field of token ids."""
    ids = fields.get(sample_fields.owner_of_labels(fields))
    if "labels" not in fields or _are_per_token(fields["labels"], ids, setup):
        return {}
    batch = _collated(fields.pop("labels"), setup, has_ids=ids is not None)
    if "decoder_input_ids" in batch and "decoder_attention_mask" in fields:
        rows = without_batch_axis(fields.pop("decoder_attention_mask"), 1)
        padded = sample_fields.padded(
            rows, 0, "right", setup.multiple_of, torch.int64, setup.boundaries
        )
        batch["decoder_attention_mask"] = padded.data
    return batch


def _are_per_token(labels: Column, ids: Column | None, setup: Setup) -> bool:
    if ids is None or not any(labels.shapes()):
        return False
    if ids.path != (IDS,) or setup.task in (Task.LANGUAGE_MODEL, Task.UNSHIFTED, Task.PER_TOKEN):
        return True
    if setup.task not in (Task.UNKNOWN, Task.BASE) or setup.has_decoder:
        return False
    tokens = Tokens(ids)
    misfits = len(tokens.misfits(tokens.rows(labels)))
    is_float = label_dtype(labels).is_floating_point
    if not sample_fields.have_one_shape(labels):
        return not (is_float and misfits == len(tokens.lengths))
    # Vectors of one size, as for multi-label classification, are floats or are named "label".
    if misfits:
        return not is_float and not (labels.path == ("label",) and misfits == len(tokens.lengths))
    if is_float and (setup.multiple_of or setup.boundaries) and not setup.padding_free:
        raise labels.make_error(
            CollateError,
            "it may be one vector for each sample, or one number for each token, to be padded",
            advice="Pass a model with its head as model=. Or give it a rule: "
            'fields={"labels": Stack()} for a vector, or a Pad that rounds as the tokens are.',
        )
    return True


def _collated(labels: Column, setup: Setup, *, has_ids: bool) -> dict[str, Any]:
    if setup.padding_free:
        raise not_flattened(labels)
    dtype = label_dtype(labels)
    is_sequence = any(labels.shapes()) and not dtype.is_floating_point
    is_target = setup.has_decoder or not has_ids
    if setup.task in (Task.PER_SAMPLE, Task.MULTIPLE_CHOICE) or not (is_sequence and is_target):
        found = stacked(labels, _FIXED_SIZE)
        return {"labels": found.to(torch.float32 if found.is_floating_point() else dtype)}
    labels = _without_start_token(without_batch_axis(labels, 1), setup)
    _check_fits_decoder(labels, setup)
    # Pad on the right whatever the tokenizer says, because no mask hides a decoder's padding.
    data = sample_fields.padded(
        labels, IGNORED, "right", setup.multiple_of, dtype, setup.boundaries
    ).data
    data = without_target_padding(data, setup.tokenizer, refusal_for(labels))
    if setup.model is None or setup.model.shift is None:
        return {"labels": data}
    return {"labels": data, "decoder_input_ids": setup.model.shift(data)}


def _check_fits_decoder(labels: Column, setup: Setup) -> None:
    limit = setup.model and getattr(setup.model.config, "max_target_positions", None)
    if setup.model is None and type(setup.tokenizer).__name__.startswith("Whisper"):
        limit = _WHISPER_TARGETS
    lengths = [shape[0] if shape else 0 for shape in labels.shapes()]
    if limit and (long := [position for position, n in enumerate(lengths) if n > limit]):
        raise labels.make_error(
            ShapeMismatchError,
            f"the model's decoder takes at most {limit} tokens",
            labels.describe_samples(long, lambda position: f"has {lengths[position]}"),
            advice="Leave that sample out, or cut it into shorter ones.",
        )


def _without_start_token(labels: Column, setup: Setup) -> Column:
    """Whisper's tokenizer adds the start token, and so does the model."""
    if type(setup.tokenizer).__name__.startswith("Whisper"):
        start = setup.tokenizer.convert_tokens_to_ids("<|startoftranscript|>")
    elif setup.model is not None and setup.model.config.model_type == "whisper":
        start = setup.model.config.decoder_start_token_id
    else:
        return labels
    rows = [v[1:] if shape_of(v) and len(v) and v[0] == start else v for v in labels.values]
    return Column(labels.path, rows, labels.context)
