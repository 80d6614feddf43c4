"""`Setup`: what the steps of `TransformersCollate` know of the tokenizer, model and options."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from padcollate.huggingface.model_facts import ModelFacts, Task, require_transformers
from padcollate.huggingface.model_inputs import check_keeps_documents_apart

LabelChoice = Literal["causal", "assistant_masks", "completion_mask", "mlm"]

# These tokenizers are used only with encoder-decoder models.
_SEQ2SEQ_TOKENIZERS = ("T5", "ByT5", "Marian", "Pegasus", "MBart", "M2M100", "Nllb")


@dataclass(frozen=True, kw_only=True)
class Setup:
    # The parts of what the user gave. Any may be None.
    processor: Any
    tokenizer: Any
    extractor: Any
    model: ModelFacts
    # True also for a model of the user's own, of which there are no facts.
    has_model: bool
    padding_free: bool
    multiple_of: int | None
    boundaries: tuple[int, ...] | None
    labels: LabelChoice | None

    @property
    def task(self) -> Task:
        """The model's, or else what the options and the tokenizer imply."""
        if self.model.task is not Task.UNKNOWN:
            return self.model.task
        if self.labels is not None:
            if self.labels == "mlm":
                return Task.PER_TOKEN
            return Task.LANGUAGE_MODEL
        if self.has_decoder and not self.has_model:
            return Task.SEQ2SEQ
        return Task.UNKNOWN

    @property
    def has_decoder(self) -> bool:
        """Whether the model is an encoder-decoder."""
        if self.model.is_known:
            return bool(self.model.config.is_encoder_decoder)
        return type(self.tokenizer).__name__.startswith(_SEQ2SEQ_TOKENIZERS)

    @cached_property
    def placeholders(self) -> list[int]:
        """The tokens that stand for an image, a video or a clip in the text."""
        found: set[int | None] = set()
        for kind in ("image", "video", "audio"):
            found.update(getattr(self.processor, f"{kind}_token_ids", ()))
            found.add(getattr(self.model.config, f"{kind}_token_id", None))
        # A processor whose tokenizer lacks such a token reports the unknown one.
        found.discard(getattr(self.tokenizer, "unk_token_id", None))
        return sorted(token for token in found if isinstance(token, int))

    @property
    def side(self) -> Literal["left", "right"]:
        """The tokenizer's, unless left padding would change the model's results."""
        is_exact = self.model.takes_left_padding or not self.model.is_known
        if self.tokenizer.padding_side == "left" and is_exact:
            return "left"
        return "right"

    def pad_id(self) -> int:
        if self.model.pools_by_pad_id:
            return self.model.pad_id()
        return self.tokenizer.pad_token_id or 0

    def check(self) -> None:
        """Refuse a layout that cannot be right for the model, before any batch is made."""
        if self.padding_free:
            check_keeps_documents_apart(self.model, "padding_free=True")
        if self.padding_free or self.extractor is not None:
            return
        if self.model.pools_by_pad_id:
            self.model.pad_id()  # raises if its config has none
        elif self.tokenizer.pad_token_id is None:
            raise ValueError(
                "The tokenizer has no pad token. Set tokenizer.pad_token = tokenizer.eos_token: "
                "padding is identified by length, so real end tokens keep their labels."
            )
        if self.side == "left":
            require_transformers("Left padding")
        if self.side == "left" and not self.model.is_known:
            raise ValueError(
                "The tokenizer pads on the left, which changes the results of many models. "
                "Pass the transformers model as model=, to have that allowed for, or set "
                'tokenizer.padding_side = "right".'
            )
        if self.side != self.tokenizer.padding_side:
            warnings.warn(
                f"Left padding may change the results of {self.model.name}, so batches are padded "
                'on the right. Set tokenizer.padding_side = "right" to silence this warning.',
                stacklevel=3,
            )
