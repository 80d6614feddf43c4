"""Waveforms and audio features, padded as their feature extractor would pad them."""

from typing import Any

import torch
from torch import Tensor

from padcollate.errors import CollateError
from padcollate.fields.column import Column
from padcollate.huggingface.collate_setup import Setup
from padcollate.huggingface.sample_fields import IDS, Fields, padded, stacked
from padcollate.huggingface.tokens import Tokens, without_first_axis

# For each field, the number of axes that one sample has.
AUDIO_FIELDS = {"input_values": 1, "input_features": 2}


def without_batch_axis(column: Column, rank: int) -> Column:
    wrapped = [len(shape) == rank + 1 and shape[0] == 1 for shape in column.shapes()]
    return without_first_axis(column, wrapped)


def take_audio(fields: Fields, setup: Setup) -> dict[str, Tensor]:
    """Audio and its mask. Beside token ids, the attention mask is theirs."""
    batch = {}
    has_ids = IDS in fields
    for key in AUDIO_FIELDS.keys() & fields.keys():
        given = None if has_ids else fields.pop("attention_mask", None)
        batch[key], mask = _collated(fields.pop(key), given, setup.extractor, setup.multiple_of)
        if mask is not None and not has_ids:
            batch["attention_mask"] = mask
    return batch


def _collated(
    column: Column, mask: Column | None, extractor: Any, multiple_of: int | None
) -> tuple[Tensor, Tensor | None]:
    """The field, and its attention mask if the samples have one or the extractor gives one."""
    name = str(column.path[0])
    column = without_batch_axis(column, AUDIO_FIELDS[name])
    mask = mask and without_batch_axis(mask, 1)
    # Whisper-style features are [bins, frames], and the extractor has padded them to a fixed size.
    if name == "input_features" and (extractor is None or hasattr(extractor, "nb_max_frames")):
        return _of_fixed_size(column, mask, extractor)
    if extractor is None:
        raise CollateError(
            f"To pad {name!r}, give TransformersCollate the processor, and not its tokenizer alone."
        )
    side = extractor.padding_side
    batch = padded(column, extractor.padding_value or 0, side, multiple_of, None)
    if not batch.data.is_floating_point():
        raise CollateError(
            f"{name!r} holds {batch.data.dtype}. Pass each clip through the processor first."
        )
    if mask is not None:
        frames = Tokens(Column(column.path, [range(n) for n in batch.lengths], column.context))
        if frames.misfits(mask):
            raise frames.misfit_error(mask, "Leave the mask out, and it will be generated.")
        return batch.data.float(), padded(mask, 0, side, multiple_of, torch.int32).data
    # A model that was trained with no mask, as wav2vec2-base was, does worse with one.
    return batch.data.float(), batch.mask().int() if extractor.return_attention_mask else None


def _of_fixed_size(
    column: Column, mask: Column | None, extractor: Any
) -> tuple[Tensor, Tensor | None]:
    advice = (
        "Give TransformersCollate the processor, so that it knows how to pad them."
        if extractor is None
        else "Let the feature extractor pad each clip to full length, as it does by default."
    )
    if extractor is not None and all(len(shape) == 1 for shape in column.shapes()):
        raise CollateError(
            "'input_features' holds waveforms. To compute Whisper's features from them, pass "
            'fields={"input_features": audio.PadFeatures(audio.WhisperLogMel())}.'
        )
    return stacked(column, advice).float(), None if mask is None else stacked(mask, advice)
