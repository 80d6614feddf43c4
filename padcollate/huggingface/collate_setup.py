"""`Setup`: what the steps of `TransformersCollate` know of the tokenizer, model and options."""

import warnings
from dataclasses import dataclass
from typing import Any

from padcollate.huggingface.model_facts import ModelFacts, Task, read_model, require_transformers
from padcollate.huggingface.model_inputs import check_keeps_documents_apart
from padcollate.huggingface.sample_fields import Side
from padcollate.structure.kinds import inherits, type_name

# These tokenizers are used only with encoder-decoder models.
_SEQ2SEQ_TOKENIZERS = ("T5", "ByT5", "Marian", "Pegasus", "MBart", "M2M100", "Nllb")


@dataclass(frozen=True)
class Setup:
    # The parts of what the user gave. Any may be None.
    processor: Any
    tokenizer: Any
    extractor: Any
    model: ModelFacts | None
    # True also for a model of the user's own, of which there are no facts.
    has_model: bool
    padding_free: bool
    multiple_of: int | None
    boundaries: tuple[int, ...] | None

    @classmethod
    def of(
        cls,
        given: Any,
        model: Any,
        padding_free: bool,
        multiple_of: int | None,
        boundaries: tuple[int, ...] | None,
    ) -> "Setup":
        tokenizer = _part(given, "PreTrainedTokenizerBase", "tokenizer")
        extractor = _part(given, "SequenceFeatureExtractor", "feature_extractor")
        if tokenizer is None and extractor is None:
            raise TypeError(
                f"The first argument must be a tokenizer or a processor, not a "
                f"{type_name(given)}. Load one with AutoTokenizer.from_pretrained(name)."
            )
        processor = None if given is tokenizer or given is extractor else given
        facts = None if model is None else read_model(model)
        layout = (padding_free, multiple_of, boundaries)
        return cls(processor, tokenizer, extractor, facts, model is not None, *layout)

    @property
    def task(self) -> Task:
        return Task.UNKNOWN if self.model is None else self.model.task

    @property
    def has_decoder(self) -> bool:
        """Whether the model is an encoder-decoder."""
        if self.model is None:
            return type(self.tokenizer).__name__.startswith(_SEQ2SEQ_TOKENIZERS)
        return bool(self.model.config.is_encoder_decoder)

    @property
    def may_pool_by_pad_id(self) -> bool:
        """Whether an unseen model may be a decoder's classifier, to judge by its tokenizer."""
        if self.has_model or self.has_decoder or self.processor is not None:
            return False
        marks = (self.tokenizer.cls_token, self.tokenizer.sep_token)
        return self.tokenizer.eos_token is not None and marks == (None, None)

    @property
    def side(self) -> Side:
        is_exact = self.model is None or self.model.takes_left_padding
        if self.tokenizer.padding_side == "left" and is_exact:
            return "left"
        return "right"

    @property
    def has_changed_side(self) -> bool:
        return bool(self.side != self.tokenizer.padding_side) and not self.padding_free

    def pad_id(self) -> int:
        if self.model is not None and self.model.pools_by_pad_id:
            return self.model.pad_id()
        return self.tokenizer.pad_token_id or 0

    def check(self) -> None:
        """Refuse a layout that cannot be right for the model, before any batch is made."""
        if self.padding_free:
            check_keeps_documents_apart(self.model, "padding_free=True")
            return
        if self.extractor is not None:
            return
        self.pad_id()  # a classifier's config must have one
        if self.tokenizer.pad_token_id is None and not (self.model and self.model.pools_by_pad_id):
            raise ValueError(
                "The tokenizer has no pad token. Set tokenizer.pad_token = tokenizer.eos_token: "
                "padding is identified by length, so real end tokens keep their labels."
            )
        if self.side == "left":
            require_transformers("Left padding")
            if self.model is None:
                raise ValueError(
                    "The tokenizer pads on the left, which changes the results of many models. "
                    "Pass the transformers model as model=, to have that allowed for, or set "
                    'tokenizer.padding_side = "right".'
                )
        elif self.model is not None and self.has_changed_side:
            warnings.warn(
                f"Left padding may change the results of {self.model.name}, so batches are padded "
                'on the right. Set tokenizer.padding_side = "right" to silence this warning.',
                stacklevel=3,
            )


def _part(given: Any, base: str, attribute: str) -> Any:
    """`given`, or that part of a processor."""
    parts = (given, getattr(given, attribute, None))
    return next((part for part in parts if inherits(type(part), "transformers", base)), None)
