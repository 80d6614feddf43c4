"""Join the image fields of vision-language samples, as their processor would for a whole batch."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from padcollate.collate import Pad, Ragged, Rule
from padcollate.collate.rules.base import run_rule
from padcollate.errors import CollateError, ShapeMismatchError
from padcollate.fields.column import Column, shape_of
from padcollate.huggingface import sample_fields
from padcollate.huggingface.collate_setup import Setup
from padcollate.huggingface.sample_fields import IDS, Fields

PIXELS = "pixel_values"
# A sample that has no images may lack these.
IMAGE_FIELDS = (PIXELS, "image_grid_thw", "image_sizes", "pixel_attention_mask")

_UNKNOWN_FAMILY = (
    "TransformersCollate joins the images of Qwen-VL, LLaVA, LLaVA-NeXT, Gemma 3 and SmolVLM, if "
    "it is given their processor. For another family, give each image field a rule. Most take "
    'their images end to end: fields={"pixel_values": Ragged(none="empty")}.'
)
_MEDIA_WORDS = ("pixel", "image", "video", "audio", "embeds", "input_features", "input_values")
_AS_GIVEN = "Keep every field as the processor gives it for one sample."
_JOIN, _PAD = Ragged(none="empty"), Pad(dim=0, none="empty")


class _Family(NamedTuple):
    # The number of axes of each field, for one sample. The first axis counts images or patches.
    ranks: dict[str, int]
    # The placeholders that a sample needs, from the processor and the values of those fields.
    # None if that cannot be known.
    count_tokens: Callable[..., int | None]
    # The fields that the model cannot do without.
    required: tuple[str, ...] = ()


def _qwen_tokens(processor: Any, patches: Any, grids: Any) -> int | None:
    if not _is_qwens(processor):
        return None
    return len(patches) // int(processor.image_processor.merge_size) ** 2


def _llava_tokens(processor: Any, images: Any, sizes: Any = None) -> int | None:
    """LLaVA-NeXT has tiles of each image, and the images' original `sizes`."""
    if not processor.patch_size:
        return None
    height, width = shape_of(images)[-2:]
    if sizes is None:
        patches = (height // processor.patch_size) * (width // processor.patch_size)
        counts = [patches + processor.num_additional_image_tokens] * len(images)
    else:
        counts = [processor._get_number_of_features(*map(int, s), height, width) for s in sizes]
    drops_class_token = processor.vision_feature_select_strategy == "default"
    return sum(int(count - drops_class_token) for count in counts)


def _gemma_tokens(processor: Any, images: Any) -> int:
    return len(images) * int(processor.image_seq_length)


def _smol_tokens(processor: Any, tiles: Any, masks: Any = None) -> int:
    """A tile of zeros is padding. Its first row nearly always settles that quickly."""
    are_real = [_as_array(tile[0][0]).any() or _as_array(tile).any() for tile in tiles]
    return sum(map(bool, are_real)) * int(processor.image_seq_len)


_QWEN = _Family({PIXELS: 2, "image_grid_thw": 2}, _qwen_tokens, ("image_grid_thw",))
_LLAVA_NEXT = _Family({PIXELS: 5, "image_sizes": 2}, _llava_tokens, ("image_sizes",))
_GEMMA = _Family({PIXELS: 4}, _gemma_tokens)
_SMOL = _Family({PIXELS: 4, "pixel_attention_mask": 3}, _smol_tokens)
_BY_PROCESSOR = {
    "LlavaProcessor": _Family({PIXELS: 4}, _llava_tokens),
    "LlavaNextProcessor": _LLAVA_NEXT,
    "Gemma3Processor": _GEMMA,
    "SmolVLMProcessor": _SMOL,
    "Idefics3Processor": _SMOL,  # the first SmolVLM's
}


def take_images(fields: Fields, setup: Setup) -> dict[str, Tensor]:
    """The fields of an unknown family are left in `fields`, to be stacked."""
    if PIXELS not in fields:
        return {}
    if IDS not in fields:
        fields[PIXELS] = sample_fields.without_batch_axis(fields[PIXELS], 3)
        return {}
    family = _family_of(setup.processor, fields)
    if family is None:
        _check_stackable(fields, setup)
        return {}
    if missing := set(family.required) - fields.keys():
        raise CollateError(f"The samples have {PIXELS!r} and no {min(missing)!r}. {_AS_GIVEN}")
    names = [name for name in family.ranks if name in fields]
    columns = [_per_sample(fields.pop(name), family.ranks[name]) for name in names]
    for column in columns[1:]:
        _check_describes(column, columns[0], family)
    _check_placeholders(columns, fields[IDS], family, setup.processor)
    if columns[0].types == {type(None)}:
        return {}
    return {name: _joined(column, family) for name, column in zip(names, columns)}


def check_images_arrived(batch: dict[str, Any], ids: Column, tokens: list[int]) -> None:
    """With no images at all, a model reads the placeholders as text, and says nothing."""
    if not tokens:
        return
    names = [str(key) for key, value in batch.items() if isinstance(value, Tensor)]
    if any(word in name for name in names for word in _MEDIA_WORDS):
        return
    if not any((batch[IDS] == token).any() for token in tokens):
        return
    raise ids.make_error(
        CollateError,
        "there are placeholders for images or other media, and no sample has a tensor of them",
        advice="A datasets table drops any field that its first row lacks, so give text-only rows "
        "None. If your own code fills the placeholders in, pass the tokenizer and no model.",
    )


def _family_of(processor: Any, fields: Fields) -> _Family | None:
    if "image_grid_thw" in fields or _is_qwens(processor):
        return _QWEN
    names = [base.__name__ for base in type(processor).__mro__]
    return next((_BY_PROCESSOR[name] for name in names if name in _BY_PROCESSOR), None)


def _is_qwens(processor: Any) -> bool:
    is_named = any(base.__name__.startswith("Qwen") for base in type(processor).__mro__)
    return is_named and hasattr(getattr(processor, "image_processor", None), "merge_size")


def _as_array(values: Any) -> Any:
    if isinstance(values, Tensor):
        return values
    return np.asarray(values)


def _check_stackable(fields: Fields, setup: Setup) -> None:
    for column in [fields[name] for name in IMAGE_FIELDS if name in fields]:
        if column.types == {type(None)}:
            del fields[column.path[0]]
        elif type(None) in column.types or sample_fields.is_numeric(column):
            shapes = [str(shape) if shape else "no image" for shape in column.shapes()]
            if len(set(shapes)) > 1:
                reason, advice = "the images differ", _UNKNOWN_FAMILY
                raise column.mismatch(ShapeMismatchError, reason, "shape", shapes, advice=advice)
        elif setup.processor is not None:
            reason = "it is a list, and this processor's layout is not known"
            raise column.make_error(CollateError, reason, advice=_UNKNOWN_FAMILY)


def _per_sample(column: Column, rank: int) -> Column:
    """Each sample's images, or patches, as a sequence of this rank. None stands for no images."""
    values: list[Any] = []
    for position, (value, shape) in enumerate(zip(column.values, column.shapes())):
        if value is None or 0 in shape:
            values.append(None)
        elif len(shape) == rank:
            values.append(value)
        elif len(shape) == rank + 1 and shape[0] == 1:  # with the batch axis of a single sample
            values.append(value[0])
        elif len(shape) == rank - 1:  # one image, squeezed
            values.append([value])
        else:
            raise column.make_error(
                ShapeMismatchError,
                f"a sample should have {rank} axes",
                column.describe_samples([position], lambda i: f"has shape {column.shapes()[i]}"),
                advice=f"{_AS_GIVEN} {_UNKNOWN_FAMILY}",
            )
    return Column(column.path, values, column.context)


def _check_describes(other: Column, pixels: Column, family: _Family) -> None:
    """A family's other field must describe the same images as the pixels."""
    described = [() if value is None else value for value in other.values]
    wanted = list(map(len, described))
    if family is _QWEN:  # each image's count of patches in time, height and width
        wanted = [sum(math.prod(map(int, grid)) for grid in grids) for grids in described]
    found = [0 if value is None else len(value) for value in pixels.values]
    if odd := [i for i, count in enumerate(found) if count != wanted[i]]:
        raise other.make_error(
            ShapeMismatchError,
            f"it must describe the rows of {PIXELS!r}",
            other.describe_samples(odd, lambda i: f"describes {wanted[i]}, and has {found[i]}"),
            advice=_AS_GIVEN,
        )


def _check_placeholders(
    columns: list[Column], ids: Column, family: _Family, processor: Any
) -> None:
    """A model fills the placeholders of the whole batch in order, and checks only their total."""
    # Gemma's processor names the token that begins an image.
    token = getattr(processor.tokenizer if family is _GEMMA else processor, "image_token_id", None)
    samples = zip(*(column.values for column in columns))
    wanted = [0 if own[0] is None else family.count_tokens(processor, *own) for own in samples]
    if token is None or None in wanted:
        return
    found = [int((_as_array(row) == token).sum()) for row in ids.values]
    if odd := [i for i, count in enumerate(found) if count != wanted[i]]:
        raise ids.make_error(
            ShapeMismatchError,
            "it must have a placeholder for each token of the sample's images",
            ids.describe_samples(odd, lambda i: f"has {found[i]}, and its images need {wanted[i]}"),
            advice="If truncation cut an image off, raise max_length, use smaller images, or leave "
            "that sample out. Call the processor on each sample, and not on a batch.",
        )


def _joined(column: Column, family: _Family) -> Any:
    """All the samples' images on axis 0. Only SmolVLM has a row for each sample."""
    rule: Rule = _PAD if family is _SMOL else _JOIN
    if family is _LLAVA_NEXT and column.path == (PIXELS,):  # images differ in their count of tiles
        present = {i: images for i, images in enumerate(column.values) if images is not None}
        owners = [position for position, images in present.items() for _ in images]
        tiles = [image for images in present.values() for image in images]
        column = Column(column.path, tiles, column.context.at_positions(owners))
        rule = _PAD
    return sample_fields.plain(run_rule(rule, sample_fields.without_tensor_lists(column)))
