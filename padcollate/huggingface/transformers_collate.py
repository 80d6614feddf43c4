"""`TransformersCollate`: a data collator that knows the tokenizer and the model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from padcollate._util.checks import check_choice, check_int
from padcollate.collate.build import check_sendable
from padcollate.collate.collator import as_batch
from padcollate.collate.ruleset import RuleSpec
from padcollate.errors import CollateError
from padcollate.fields.column import Column
from padcollate.fields.context import Context
from padcollate.huggingface import sample_fields
from padcollate.huggingface.audio_fields import AUDIO_FIELDS, take_audio
from padcollate.huggingface.collate_setup import Setup
from padcollate.huggingface.image_families import PIXELS
from padcollate.huggingface.images import IMAGE_FIELDS, take_images
from padcollate.huggingface.label_count import label_count
from padcollate.huggingface.labels import DEFAULT_MLM_PROBABILITY, LabelChoice, Labeller
from padcollate.huggingface.model_facts import read_model
from padcollate.huggingface.ruled_fields import checked_rules, take_ruled
from padcollate.huggingface.sample_fields import IDS, Fields, not_flattened
from padcollate.huggingface.targets import take_targets
from padcollate.huggingface.token_fields import id_fields, take_tokens
from padcollate.memory.allocate import in_worker
from padcollate.memory.transport import sendable
from padcollate.rules import Bucket
from padcollate.rules.rounding import Rounding
from padcollate.structure.kinds import Sample


class TransformersCollate:
    """A `data_collator` for transformers' `Trainer`, or a `collate_fn` for a DataLoader.

    It returns a dict of plain tensors. A sample is a dict or `BatchEncoding` of lists, arrays or
    tensors. A field of shape `[1, T]` is treated as `[T]`, and multiple-choice samples become
    `[B, N, T]`. Under `Trainer`, an iterable dataset of single samples needs
    `accelerator_config={"dispatch_batches": False}`.

    Args:
        tokenizer: A tokenizer, a processor or a feature extractor. It supplies the pad token id and
            the padding side, and is kept as the `tokenizer` attribute.
        model: The model to be run, inside its PEFT wrapper if it has one. It determines which
            padding is correct, and whether labels are per-token or a decoder's targets. No
            reference to its weights is kept.
        padding_free: Concatenate the samples into one row, with no padding. This needs `model`, and
            raises `ValueError` for a model that might let one sample attend to another. Samples
            that are already packed, with `position_ids` that restart at each document, need it.
        multiple_of: Round the number of tokens in a row up to a multiple of this.
        boundaries: Round it up to the next of these, as `Bucket` does, so that a compiled model
            sees few shapes. They apply to a decoder's targets too. A longer row is an error.
        labels: What a language model trains on: "causal", "assistant_masks", "completion_mask" or
            "mlm". None keeps the samples' own labels.
        mlm_probability: The share of tokens that "mlm" chooses.
        fields: Rules for other fields, by name, as `Collate` takes them. The model gets the rule's
            padded or joined tensor. A rule with `none="empty"` allows its field to be absent, and
            if no sample has the field, it is left out of the batch.

    **What happens to each field**

    - `input_ids` is padded with the tokenizer's pad id. A decoder with a classification head, such
      as a reward model, gets the pad id from its config instead, because it uses that id to find
      the last token.
    - `attention_mask`, `token_type_ids`, `special_tokens_mask`, `offset_mapping` and `position_ids`
      are each padded with the value that transformers uses. The attention mask is added if the
      tokenizer or the model uses one.
    - `labels` and `shift_labels` are padded with -100, or stacked if there is one label per sample.
      `label` and `label_ids` are renamed to `labels`. For a language model, a sample's first label
      becomes -100 if it follows padding or another document. For models such as GPT-2, where
      `Trainer` would count that label when it averages the loss, it always does.
    - An encoder-decoder's `labels` are padded on the right, independently of the inputs, and
      `decoder_input_ids` is added. For Whisper, the start token is removed from the labels, because
      the model adds it.
    - A field with a name such as `chosen_input_ids` is padded separately, with its own
      `chosen_attention_mask`.
    - `input_values` and `input_features` are padded as the feature extractor would pad them, so
      pass the processor in place of the tokenizer. Padding changes the output of wav2vec2 models
      with group norm, even with a mask.
    - Any other field with one number per token is padded with 0, or with -100 if its name ends in
      "labels" or "tags". Other numbers are stacked.
    - Text, `word_ids` and anything else become a list.

    All per-token fields of a sample must have the same length. A field of your own is treated as
    per-token if its length equals the number of tokens in every sample of the batch. In a batch of
    one, that can happen by chance.

    If the tokenizer pads on the left and you pass `model`, the collator adds the `position_ids`
    that the model needs. If left padding would still change the model's results, it warns and pads
    on the right.

    **Labels**

    With `labels=`, they are copied from `input_ids` if the samples have none. Padding and image
    placeholders get -100.

    - "causal" trains on every token. It is an error if an `assistant_masks` or `completion_mask`
      field reaches the collator.
    - "assistant_masks" and "completion_mask" train on the tokens where that field is 1, and leave
      the field out of the batch. A batch with no label gives a warning.
    - "mlm" chooses `mlm_probability` of the tokens, and never a special one. Of those, 80% are
      masked and 10% are replaced at random, from torch's global generator.

    If samples have a mask that their own labels contradict, and `labels=` does not name it, a
    warning says that the model trains on the prompts.

    **Padding-free models and adapters**

    `padding_free=True` accepts about fifty families of attention-only decoders, and BERT, RoBERTa,
    XLM-R, CamemBERT and ELECTRA with a head for each token. Each is tested. It needs transformers
    5.3 or later, or 5.27 for the encoders and a few decoders. Any other model, or a custom
    attention kernel, raises an error. To train such a model without padding, use
    `to_transformers(..., attention="varlen")`, after checking it with `testing.assert_isolated`.

    Prompt tuning, p-tuning and prefix tuning put virtual tokens before each row, so they are padded
    on the right, and refused with `padding_free=True`. Activated LoRA is refused there too.

    **Images and audio**

    Images are joined as their processor would join them, and batches with images are always padded.
    In a sample with no image, the image fields may be missing or None. A sample whose placeholders
    do not match its images, as after truncation, is an error. For a family of models that the
    collator does not know, image fields of one shape are stacked, and any others need `fields=`, as
    do videos.

    With a rule for audio in `fields`, Whisper also gets its attention mask. wav2vec2 gets one only
    if its feature extractor would add it. A `sample_rate` field that reaches the collator is
    checked against the model's rate.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        model: Any = None,
        padding_free: bool = False,
        multiple_of: int | None = None,
        boundaries: Sequence[int] | None = None,
        labels: LabelChoice | None = None,
        mlm_probability: float = DEFAULT_MLM_PROBABILITY,
        fields: Mapping[str, RuleSpec] | None = None,
    ) -> None:
        check_choice("padding_free", padding_free, (False, True))
        if multiple_of is not None:
            multiple_of = check_int("multiple_of", multiple_of)
        steps = None if boundaries is None else Bucket(boundaries)._boundaries(0)
        # `Trainer` saves this beside the model.
        self.tokenizer = tokenizer
        facts = None if model is None else read_model(model)
        self._setup = Setup.of(tokenizer, facts, bool(padding_free), multiple_of, steps)
        self._labeller = Labeller(labels, mlm_probability, self._setup)
        self._rules = checked_rules(fields, self._setup, labels)
        self._setup.check()

    def __call__(self, samples: Iterable[Sample]) -> dict[str, Any]:
        """Return the model's keyword arguments for these samples, or raise `CollateError`."""
        context = Context.start(as_batch(samples))
        fields = sample_fields.split_fields(context, optional=(*IMAGE_FIELDS, *self._rules))
        order = list(fields)
        batch = self._collate(fields)
        batch = {key: batch[key] for key in order if key in batch} | batch
        if in_worker():
            batch = sendable(batch)
            check_sendable(batch, context)
        return batch

    def count_labels(self, batch: Mapping[str, Any]) -> int:
        """The number of labels that the model's mean loss is over, for `accumulate(count=...)`.

        Labels of -100 are left out, and so is the first of each row if the model predicts the next
        token. A head with one label, or one vector, for each sample counts the samples. It raises
        `ValueError` if the loss cannot be told, as without `model=` it often cannot.
        """
        return label_count(batch, self._setup, self._labeller)

    def __repr__(self) -> str:
        setup, labeller = self._setup, self._labeller
        options = {
            "padding_free": setup.padding_free,
            "multiple_of": setup.multiple_of,
            "boundaries": setup.boundaries,
            "labels": labeller.choice,
            "mlm_probability": labeller.choice == "mlm" and labeller.mlm_probability,
            "fields": self._rules,
        }
        parts = [f"<{type(self.tokenizer).__name__}>"]
        parts += [f"model=<{setup.model.name}>"] if setup.model else []
        parts += [f"{key}={value!r}" for key, value in options.items() if value]
        return f"TransformersCollate({', '.join(parts)})"

    def _rounds(self) -> bool:
        setup = self._setup
        rounds_rows = bool(setup.multiple_of or setup.boundaries) and not setup.padding_free
        return rounds_rows or any(rule._rounds() for rule in self._rules.values())

    def _sample_roundings(self, sample: Sample) -> list[Rounding]:
        fields = sample_fields.split_fields(Context.start([sample]), optional=())
        setup, tokens, found = self._setup, (*id_fields(fields), "labels"), []
        for key, column in fields.items():
            shape = column.shapes()[0]
            if key in self._rules:
                found += self._rules[key]._roundings(shape)
            elif key in tokens and shape and not setup.padding_free:
                found.append(Rounding(shape[-1], setup.multiple_of, setup.boundaries))
            elif key in AUDIO_FIELDS and len(shape) >= AUDIO_FIELDS[key]:
                found.append(Rounding(shape[-AUDIO_FIELDS[key]], setup.multiple_of))
        return found

    def _collate(self, fields: Fields) -> dict[str, Any]:
        """Each step takes the fields that it has used out of `fields`."""
        setup, labeller, ids = self._setup, self._labeller, fields.get(IDS)
        self._check_inputs(fields)
        labeller.prepare(fields, has_images=PIXELS in fields)
        batch = take_ruled(fields, self._rules, setup)
        batch |= take_audio(fields, setup)
        batch |= take_images(fields, setup)
        if labeller.choice is None:
            batch |= take_targets(fields, setup)
        batch |= take_tokens(fields, setup, predicts_next=labeller.predicts_next)
        if ids is not None:
            labeller.finish(batch, ids)
        return batch | {key: self._per_sample(column) for key, column in fields.items()}

    def _check_inputs(self, fields: Fields) -> None:
        inputs = id_fields(fields) + [key for key in (*AUDIO_FIELDS, PIXELS) if key in fields]
        if not inputs and not self._rules:
            raise CollateError(
                "TransformersCollate needs input_ids, input_values, input_features or "
                f"pixel_values, and the samples have: {', '.join(map(repr, fields)) or 'nothing'}. "
                "Pass the dataset through the tokenizer or processor first, or give a waveform a "
                "rule with fields=. Trainer removes any field that the model does not name, unless "
                "you pass remove_unused_columns=False."
            )
        if self._setup.padding_free and (extra := [key for key in inputs if key != IDS]):
            raise not_flattened(fields[extra[0]])

    def _per_sample(self, column: Column) -> Any:
        if not sample_fields.is_numeric(column):
            return list(column.values)
        rule_advice = sample_fields.rule_advice(column.path[0])
        if self._setup.padding_free and any(column.shapes()):
            raise not_flattened(column, f" Or {rule_advice}")
        advice = f"If it holds tokens, name it like 'chosen_input_ids'. Otherwise {rule_advice}"
        return sample_fields.stacked(column, advice)
