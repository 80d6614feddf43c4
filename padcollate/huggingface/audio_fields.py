"""Waveforms and audio features, padded as their feature extractor would pad them."""

import torch
from torch import Tensor

from padcollate.errors import AudioError, CollateError
from padcollate.fields.column import Column
from padcollate.huggingface.collate_setup import Setup
from padcollate.huggingface.sample_fields import IDS, Fields, padded, stacked, without_batch_axis
from padcollate.results import PaddedBatch
from padcollate.structure.kinds import RATE_KEYS

# For each field, the number of axes that one sample has.
AUDIO_FIELDS = {"input_values": 1, "input_features": 2}

_FULL_LENGTH = (
    "Give TransformersCollate the processor, and let Whisper's pad each clip to full length, as it "
    "does by default."
)


def take_audio(fields: Fields, setup: Setup) -> dict[str, Tensor]:
    """Audio and its mask. Beside token ids, the attention mask is theirs."""
    batch: dict[str, Tensor] = {}
    for name in AUDIO_FIELDS.keys() & fields.keys():
        column = without_batch_axis(fields.pop(name), AUDIO_FIELDS[name])
        mask = None
        if IDS not in fields and "attention_mask" in fields:
            mask = without_batch_axis(fields.pop("attention_mask"), 1)
        if name == "input_features" and (setup.extractor is None or _is_whispers(setup)):
            batch |= _of_fixed_size(column, mask, setup)
        else:
            batch |= _padded(column, mask, setup)
    if IDS in fields:
        batch.pop("attention_mask", None)
    return batch


def _is_whispers(setup: Setup) -> bool:
    """Such an extractor gives `[bins, frames]`, and pads them to a fixed size."""
    return hasattr(setup.extractor, "nb_max_frames")


def _of_fixed_size(column: Column, mask: Column | None, setup: Setup) -> dict[str, Tensor]:
    if _is_whispers(setup) and all(len(shape) == 1 for shape in column.shapes()):
        raise CollateError(
            "'input_features' holds waveforms. To compute Whisper's features from them, pass "
            'fields={"input_features": audio.PadFeatures(audio.WhisperLogMel())}.'
        )
    batch = {"input_features": stacked(column, _FULL_LENGTH).float()}
    if mask is not None:
        batch["attention_mask"] = stacked(mask, _FULL_LENGTH)
    return batch


def _padded(column: Column, mask: Column | None, setup: Setup) -> dict[str, Tensor]:
    name, extractor = str(column.path[0]), setup.extractor
    if extractor is None:
        raise CollateError(f"To pad {name!r}, give TransformersCollate the whole processor.")
    options = {"side": extractor.padding_side, "multiple_of": setup.multiple_of}
    clips = padded(column, None, value=extractor.padding_value or 0, **options)
    if not clips.data.is_floating_point():
        raise CollateError(f"{name!r} holds {clips.data.dtype}. Pass clips through the processor.")
    batch = {name: clips.data.float()}
    if mask is not None:
        batch["attention_mask"], lengths = padded(mask, None, value=0, dtype=torch.int32, **options)
        if not torch.equal(lengths, clips.lengths):
            reason = f"it must have an entry for each frame of {name!r}"
            raise mask.make_error(CollateError, reason, advice="Leave it out, and it is generated.")
    elif extractor.return_attention_mask:  # a model that was trained with none does worse with one
        batch["attention_mask"] = clips.mask().int()
    return batch


def check_rate(column: Column, fields: Fields, setup: Setup) -> None:
    wanted = getattr(setup.extractor, "sampling_rate", None)
    rates = next((fields[key].values for key in RATE_KEYS if key in fields), ())
    if wanted and (odd := [i for i, rate in enumerate(rates) if rate not in (None, wanted)]):
        raise column.make_error(
            AudioError,
            f"the feature extractor is for {wanted} Hz",
            column.describe_samples(odd, lambda i: f"is at {rates[i]} Hz"),
            advice=f"Resample with AudioFiles(..., sample_rate={wanted}).",
        )


def mask_for_rule(
    column: Column, result: PaddedBatch, fields: Fields, setup: Setup
) -> dict[str, Tensor]:
    """Check the audio that a user's rule has padded, and give its mask if the model takes one."""
    name, shape = str(column.path[0]), list(result.data.shape[1:])
    reason = f"its rule gives each sample the shape {shape}, which the model does not take"
    if setup.extractor is not None and len(shape) != AUDIO_FIELDS[name]:
        advice = "Give each sample a mono waveform, as AudioFiles(..., mono=True) does."
        raise column.make_error(AudioError, reason, advice=advice)
    if _is_whispers(setup) and shape[0] != setup.extractor.feature_size:
        advice = f"This Whisper needs WhisperLogMel(n_mels={setup.extractor.feature_size})."
        raise column.make_error(AudioError, reason, advice=advice)
    takes_mask = name != "input_values" or getattr(setup.extractor, "return_attention_mask", True)
    if not takes_mask or IDS in fields or "attention_mask" in fields:
        return {}
    return {"attention_mask": result.mask().int()}
