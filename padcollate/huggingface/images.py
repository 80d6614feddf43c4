"""Join the image fields of vision-language samples, as their processor would for a whole batch."""

import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from padcollate.collate import Pad, Ragged, Rule, Stack
from padcollate.collate.rules.base import run_rule
from padcollate.errors import CollateError, ShapeMismatchError
from padcollate.fields.column import Column, shape_of
from padcollate.huggingface import sample_fields
from padcollate.huggingface.audio_fields import without_batch_axis
from padcollate.huggingface.collate_setup import Setup
from padcollate.huggingface.sample_fields import IDS, Fields
from padcollate.structure.kinds import inherits

PIXELS = "pixel_values"

# One sample's image fields, each a sequence with an entry for each image or patch.
Images = Mapping[str, Any]

# A sample that has no images may lack these.
IMAGE_FIELDS = (PIXELS, "image_grid_thw", "image_sizes", "pixel_attention_mask")

_UNKNOWN_FAMILY = (
    "TransformersCollate joins the images of Qwen-VL, LLaVA, LLaVA-NeXT, Gemma 3 and SmolVLM, if "
    "it is given their processor. For another family, give each image field a rule. Most take "
    'their images end to end: fields={"pixel_values": Ragged(none="empty")}.'
)
_MEDIA_WORDS = ("pixel", "image", "video", "audio", "embeds", "input_features", "input_values")
_AS_GIVEN = "Keep every field as the processor gives it for one sample."
_STACK, _JOIN, _PAD = Stack(), Ragged(), Pad(dim=0, none="empty")


class ImageFamily:
    """Unless a family says otherwise, a batch has all its samples' images on axis 0."""

    # The number of axes of each field, for one sample.
    fields: ClassVar[dict[str, int]] = {PIXELS: 4}
    required: ClassVar[set[str]] = set()
    has_flat_patches = False
    pads_tiles = False
    has_row_for_each_sample = False

    def ranks(self, present: Collection[Any]) -> list[tuple[str, int]]:
        return [(name, rank) for name, rank in self.fields.items() if name in present]

    def placeholder(self, processor: Any) -> int | None:
        """The token that the model replaces, or None if `token_count` cannot be known."""
        token: int | None = getattr(processor, "image_token_id", None)
        return token

    def pixel_rows(self, description: Any) -> int:
        """How many rows of pixel values go with this value of the family's other field."""
        return len(description)

    def token_count(self, processor: Any, images: Images) -> int:
        raise NotImplementedError


class _Qwen(ImageFamily):
    """`[patches, values]`, and each image's count of patches in time, height and width."""

    fields: ClassVar = {PIXELS: 2, "image_grid_thw": 2}
    required: ClassVar = {"image_grid_thw"}
    has_flat_patches = True

    def placeholder(self, processor: Any) -> int | None:
        return super().placeholder(processor) if _is_qwens(processor) else None

    def pixel_rows(self, description: Any) -> int:
        return sum(math.prod(map(int, grid)) for grid in description)

    def token_count(self, processor: Any, images: Images) -> int:
        return len(images[PIXELS]) // int(processor.image_processor.merge_size) ** 2


class _Llava(ImageFamily):
    def placeholder(self, processor: Any) -> int | None:
        return super().placeholder(processor) if processor.patch_size else None

    def token_count(self, processor: Any, images: Images) -> int:
        drops_class_token = processor.vision_feature_select_strategy == "default"
        return sum(count - drops_class_token for count in self._features(processor, images))

    def _features(self, processor: Any, images: Images) -> list[int]:
        count, _, height, width = shape_of(images[PIXELS])
        patches = (height // processor.patch_size) * (width // processor.patch_size)
        return [patches + processor.num_additional_image_tokens] * count


class _LlavaNext(_Llava):
    """`[images, tiles, channels, height, width]`, and each image's original size."""

    fields: ClassVar = {PIXELS: 5, "image_sizes": 2}
    required: ClassVar = {"image_sizes"}
    pads_tiles = True

    def _features(self, processor: Any, images: Images) -> list[int]:
        tile = shape_of(images[PIXELS])[-2:]
        sizes = [map(int, size) for size in images["image_sizes"]]
        return [processor._get_number_of_features(*size, *tile) for size in sizes]


class _Gemma(ImageFamily):
    def placeholder(self, processor: Any) -> int | None:
        # The processor's own image_token_id is the token that begins an image.
        return int(processor.tokenizer.image_token_id)

    def token_count(self, processor: Any, images: Images) -> int:
        return len(images[PIXELS]) * int(processor.image_seq_length)


class _Smol(ImageFamily):
    """A batch is `[samples, tiles, channels, height, width]`, padded with tiles of zeros."""

    fields: ClassVar = {PIXELS: 4, "pixel_attention_mask": 3}
    has_row_for_each_sample = True

    def token_count(self, processor: Any, images: Images) -> int:
        # Nearly always the first row settles it, so a tile of lists need not be read whole.
        tiles = [as_array(tile[0][0]).any() or as_array(tile).any() for tile in images[PIXELS]]
        return sum(map(bool, tiles)) * int(processor.image_seq_len)


_BY_PROCESSOR = {
    "LlavaProcessor": _Llava(),
    "LlavaNextProcessor": _LlavaNext(),
    "Gemma3Processor": _Gemma(),
    "SmolVLMProcessor": _Smol(),
    "Idefics3Processor": _Smol(),  # the first SmolVLM's
}
_QWEN = _Qwen()


def family_of(processor: Any, fields: Collection[Any]) -> ImageFamily | None:
    if "image_grid_thw" in fields or _is_qwens(processor):
        return _QWEN
    if processor is None:
        return None
    kind = type(processor)
    return next(
        (f for name, f in _BY_PROCESSOR.items() if inherits(kind, "transformers", name)), None
    )


def _is_qwens(processor: Any) -> bool:
    merges_patches = hasattr(getattr(processor, "image_processor", None), "merge_size")
    return merges_patches and any(
        base.__name__.startswith("Qwen") for base in type(processor).__mro__
    )


def as_array(values: Any) -> Any:
    return values if isinstance(values, Tensor) else np.asarray(values)


def placeholder_ids(setup: Setup) -> list[int]:
    """The tokens that stand for an image, a video or a clip in the text."""
    found: set[int | None] = set()
    for kind in ("image", "video", "audio"):
        found.update(getattr(setup.processor, f"{kind}_token_ids", ()))
        if setup.model is not None:
            found.add(getattr(setup.model.config, f"{kind}_token_id", None))
    # A processor whose tokenizer lacks such a token reports the unknown one.
    found.discard(getattr(setup.tokenizer, "unk_token_id", None))
    return sorted(token for token in found if isinstance(token, int))


def take_images(fields: Fields, setup: Setup) -> dict[str, Tensor]:
    """The fields of an unknown family are left in `fields`, to be stacked."""
    if PIXELS not in fields:
        return {}
    if IDS not in fields:
        fields[PIXELS] = without_batch_axis(fields[PIXELS], 3)
        return {}
    family = family_of(setup.processor, fields)
    if family is None:
        _check_stackable(fields, setup)
        return {}
    columns = {name: _per_sample(fields.pop(name), rank) for name, rank in family.ranks(fields)}
    _check_complete(columns, family)
    _check_placeholders(columns, fields[IDS], family, setup.processor)
    if all(images is None for images in columns[PIXELS].values):
        return {}
    return {name: _joined(name, column, family) for name, column in columns.items()}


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
            reason = (
                f"it is a list, and the layout of {type(setup.processor).__name__} is not known"
            )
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


def _check_complete(columns: Fields, family: ImageFamily) -> None:
    """A family's other field, if it has one, must describe the same images as the pixels."""
    if missing := family.required - columns.keys():
        raise CollateError(
            f"The samples have {PIXELS!r} and no {min(missing)!r}, which the model needs to read "
            f"them. {_AS_GIVEN}"
        )
    other = next((column for name, column in columns.items() if name != PIXELS), None)
    if other is None:
        return
    wanted = [0 if value is None else family.pixel_rows(value) for value in other.values]
    found = [0 if value is None else len(value) for value in columns[PIXELS].values]
    if odd := [i for i, count in enumerate(found) if count != wanted[i]]:
        raise other.make_error(
            ShapeMismatchError,
            f"it must describe the rows of {PIXELS!r}",
            other.describe_samples(odd, lambda i: f"describes {wanted[i]}, and has {found[i]}"),
            advice=_AS_GIVEN,
        )


def _check_placeholders(columns: Fields, ids: Column, family: ImageFamily, processor: Any) -> None:
    """A model fills the placeholders of the whole batch in order, and checks only their total."""
    token = family.placeholder(processor)
    if token is None:
        return
    wanted = []
    for position, pixels in enumerate(columns[PIXELS].values):
        own = {name: column.values[position] for name, column in columns.items()}
        wanted.append(0 if pixels is None else family.token_count(processor, own))
    found = [int((as_array(row) == token).sum()) for row in ids.values]
    if odd := [i for i, count in enumerate(found) if count != wanted[i]]:
        raise ids.make_error(
            ShapeMismatchError,
            "it must have a placeholder for each token of the sample's images",
            ids.describe_samples(odd, lambda i: f"has {found[i]}, and its images need {wanted[i]}"),
            advice="If truncation cut an image off, raise max_length, use smaller images, or leave "
            "that sample out. Call the processor on each sample, and not on a batch.",
        )


def _joined(name: str, column: Column, family: ImageFamily) -> Any:
    if family.has_row_for_each_sample:
        return sample_fields.plain(run_rule(_PAD, sample_fields.without_tensor_lists(column)))
    owners = [position for position, value in enumerate(column.values) if value is not None]
    rule: Rule
    if name == PIXELS and family.has_flat_patches:
        rule, values = _JOIN, [column.values[position] for position in owners]
    else:
        values = [image for position in owners for image in column.values[position]]
        owners = np.repeat(owners, [len(column.values[position]) for position in owners]).tolist()
        rule = _PAD if name == PIXELS and family.pads_tiles else _STACK
    joined = run_rule(rule, Column(column.path, values, column.context.at_positions(owners)))
    return sample_fields.plain(joined)
