"""How each vision-language processor lays out its images, and how many tokens they take."""

import math
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from padcollate.fields.column import shape_of
from padcollate.structure.kinds import inherits

PIXELS = "pixel_values"

# One sample's image fields, each a sequence with an entry for each image or patch.
Images = Mapping[str, Any]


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
