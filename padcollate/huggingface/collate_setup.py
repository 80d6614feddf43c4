"""`Setup`: what the steps of `TransformersCollate` know of the tokenizer, model and options."""

import warnings
from dataclasses import dataclass
from typing import Any

from padcollate.huggingface.model_facts import ModelFacts, Task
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
    padding_free: bool
    multiple_of: int | None
    boundaries: tuple[int, ...] | None

    @classmethod
    def of(
        cls,
        given: Any,
        model: ModelFacts | None,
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
        return cls(processor, tokenizer, extractor, model, padding_free, multiple_of, boundaries)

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
    def side(self) -> Side:
        is_exact = self.model is None or self.model.takes_left_padding
        return "left" if self.tokenizer.padding_side == "left" and is_exact else "right"

    def pad_id(self) -> int:
        if self.model is not None and self.model.pools_by_pad_id:
            if self.model.pad_id is None or self.model.pad_id < 0:
                raise ValueError(
                    f"{self.model.name} finds each sample's last token by its config's pad id, "
                    "and has none. Set model.config.pad_token_id = tokenizer.pad_token_id, or "
                    "tokenizer.eos_token_id if there is no pad token."
                )
            return self.model.pad_id
        pad: int | None = self.tokenizer.pad_token_id
        if pad is None and not self.padding_free:
            raise ValueError(
                "The tokenizer has no pad token. Set tokenizer.pad_token = tokenizer.eos_token: "
                "padding is identified by length, so real end tokens keep their labels."
            )
        return pad or 0

    def check(self) -> None:
        """Refuse a layout that cannot be right for the model, before any batch is made."""
        if self.padding_free:
            self._check_padding_free()
        elif self.extractor is None:
            self.pad_id()
            self._warn_of_left_padding()

    def _warn_of_left_padding(self) -> None:
        if self.tokenizer.padding_side != "left":
            return
        if self.model is None:
            text = (
                "The tokenizer pads on the left, which shifts positions and makes a language model "
                "predict its first label from padding. Pass model= to have both corrected."
            )
        elif not self.model.takes_left_padding:
            text = (
                f"Left padding may change the results of {self.model.name}, so batches are padded "
                'on the right. Set tokenizer.padding_side = "right" to silence this warning.'
            )
        else:
            return
        warnings.warn(text, stacklevel=4)

    def _check_padding_free(self) -> None:
        if self.model is None:
            raise ValueError(
                "padding_free=True needs model=, to check that it keeps documents apart."
            )
        if self.model.leak:
            raise ValueError(
                f"padding_free=True is refused for {self.model.name}: {self.model.leak}.\n"
                "To pad instead, leave out padding_free.\n"
                "To go on without padding, give the samples their labels, and use this function "
                "once it has passed "
                "padcollate.testing.assert_isolated(model, collate, samples):\n"
                "  def collate(samples):\n"
                '      return to_transformers(Ragged()(samples), attention="varlen")'
            )


def _part(given: Any, base: str, attribute: str) -> Any:
    """`given`, or that part of a processor."""
    parts = (given, getattr(given, attribute, None))
    return next((part for part in parts if inherits(type(part), "transformers", base)), None)
