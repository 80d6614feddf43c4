"""`TransformersCollate`: a data collator that knows the tokenizer and the model."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, get_args

from padcollate._util.checks import check_choice, check_int
from padcollate.collate import Bucket
from padcollate.collate.collator import OwnCollate, as_batch, check_sendable
from padcollate.collate.rules.base import Rounding, roundings_of, rounds_sizes
from padcollate.collate.rules.dense import boundaries_of
from padcollate.collate.ruleset import RuleSpec
from padcollate.errors import CollateError
from padcollate.fields.column import Column, Context
from padcollate.huggingface import labels as labelling
from padcollate.huggingface import sample_fields
from padcollate.huggingface.audio_fields import AUDIO_FIELDS, take_audio
from padcollate.huggingface.collate_setup import LabelChoice, Setup
from padcollate.huggingface.images import IMAGE_FIELDS, PIXELS, check_images_arrived, take_images
from padcollate.huggingface.model_facts import Task, read_model
from padcollate.huggingface.model_inputs import MASKS, PACKED_LENGTHS, ModelInputs
from padcollate.huggingface.ruled_fields import checked_rules, take_ruled
from padcollate.huggingface.sample_fields import IDS, LABEL_NAMES, Fields, not_flattened
from padcollate.huggingface.token_fields import id_fields, take_tokens
from padcollate.memory.allocate import in_worker
from padcollate.memory.transport import sendable
from padcollate.structure.kinds import RATE_KEYS, Sample, inherits, type_name

_MLM_PROBABILITY = 0.15
# What the collator reads, or gives a model, although a trainer may not know of it.
_READ = (*LABEL_NAMES, *IMAGE_FIELDS, "attention_mask", "position_ids", "seq_lengths")


class TransformersCollate(OwnCollate):
    """A `data_collator` for transformers' `Trainer`, or a `collate_fn` for a DataLoader.

    It returns a dict of plain tensors. A sample is a dict or `BatchEncoding` of lists, arrays or
    tensors. A field of shape `[1, T]` is treated as `[T]`, and multiple-choice samples become
    `[B, N, T]`. Under a `Trainer` without `TrainerMixin`, an iterable dataset needs
    `accelerator_config={"dispatch_batches": False}`. Before transformers 5.6, it only pads
    on the right, and makes no labels beside images.

    Args:
        tokenizer: A tokenizer, a processor or a feature extractor. It supplies the pad token id and
            the padding side, and is kept as the `tokenizer` attribute.
        model: The model to be run, inside its PEFT wrapper if it has one. It determines which
            padding is correct, and whether labels are per-token or a decoder's targets. Left
            padding needs it, and so does a decoder's tokenizer unless each token has a label. It
            may be a module of your own. No reference to its weights is kept.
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
      They also become -100 on any padding that the samples came with.
      `label` and `label_ids` are renamed to `labels`. For a language model, a sample's first label
      becomes -100 if it follows padding or another document. For models such as GPT-2, where
      `Trainer` would count that label when it averages the loss, it always does. A decoder with no
      head, or one of your own, counts as a language model if its labels are its ids.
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

    If the tokenizer pads on the left, the collator adds the `position_ids` that the model needs. If
    left padding would still change the model's results, it warns and pads on the right. A language
    model's batch with no labels is then an error, since `generate` would continue the padding.

    **Labels**

    With `labels=`, they are copied from `input_ids` if the samples have none. Padding and image
    placeholders get -100.

    - "causal" trains on every token. It is an error if an `assistant_masks` or `completion_mask`
      field reaches the collator.
    - "assistant_masks" and "completion_mask" train on the tokens where that field is 1, and leave
      the field out of the batch. A batch in which it marks no token is an error.
    - "mlm" chooses `mlm_probability` of the tokens, at least one in each batch, and never a special
      one. Of those, 80% are masked and 10% are replaced at random, from torch's global generator.

    If samples have a mask that their own labels contradict, and `labels=` does not name it, that
    is an error. So is `labels=` for a model whose loss does not shift them, as `BartForCausalLM`.

    **Padding-free models and adapters**

    `padding_free=True` accepts about fifty families of attention-only decoders, and BERT, RoBERTa,
    XLM-R, CamemBERT and ELECTRA with an output for each token. Each is tested. The encoders and a
    few decoders need transformers 5.27. Any other model, or a custom attention kernel, raises an
    error. For those, check transformers' own collator with `testing.assert_isolated`.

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

    # Under `TrainerMixin`: the only fields to read, and those of them that the model does not take.
    _columns: Collection[str] | None = None
    _withheld: Collection[str] = ()
    # The mixin weighs a batch with no label zero.
    _needs_label = True

    def __init__(
        self,
        tokenizer: Any,
        *,
        model: Any = None,
        padding_free: bool = False,
        multiple_of: int | None = None,
        boundaries: Sequence[int] | None = None,
        labels: LabelChoice | None = None,
        mlm_probability: float = _MLM_PROBABILITY,
        fields: Mapping[str, RuleSpec] | None = None,
    ) -> None:
        check_choice("padding_free", padding_free, (False, True))
        check_choice("labels", labels, (None, *get_args(LabelChoice)))
        if labels != "mlm" and mlm_probability != _MLM_PROBABILITY:
            raise ValueError('mlm_probability is an option of labels="mlm". Pass that too.')
        text = _part(tokenizer, "PreTrainedTokenizerBase", "tokenizer")
        audio = _part(tokenizer, "SequenceFeatureExtractor", "feature_extractor")
        if text is None and audio is None:
            raise TypeError(
                f"The first argument must be a tokenizer or a processor, not a "
                f"{type_name(tokenizer)}. Load one with AutoTokenizer.from_pretrained(name)."
            )
        # `Trainer` saves this beside the model.
        self.tokenizer = tokenizer
        self._setup = Setup(
            processor=None if tokenizer is text or tokenizer is audio else tokenizer,
            tokenizer=text,
            extractor=audio,
            model=read_model(model),
            has_model=model is not None,
            padding_free=bool(padding_free),
            multiple_of=None if multiple_of is None else check_int("multiple_of", multiple_of),
            boundaries=None if boundaries is None else boundaries_of(Bucket(boundaries)),
            labels=labels,
        )
        labelling.check_label_choice(self._setup)
        self._masker = labelling.Masker(text, mlm_probability) if labels == "mlm" else None
        self._rules = checked_rules(fields, self._setup)
        self._setup.check()

    def __call__(self, samples: Iterable[Sample]) -> dict[str, Any]:
        """Return the model's keyword arguments for these samples, or raise `CollateError`."""
        context = Context(as_batch(samples))
        fields = sample_fields.split_fields(context, (*IMAGE_FIELDS, *self._rules), self._columns)
        order = list(fields)
        batch = self._collate(fields)
        for key in self._withheld:
            batch.pop(key, None)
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
        labels = batch.get("labels", batch.get("start_positions", batch.get("shift_labels")))
        if labels is None:
            raise ValueError(
                f"count_labels needs 'labels', and the batch has: {', '.join(map(repr, batch))}. "
                "Give the samples labels, or accumulate a count function of your own."
            )
        advice = "Pass a model with its head, as model=model, or count with a function of your own."
        tokens = labelling.token_labels(batch, self._setup.task, self._setup.model, advice)
        if tokens is None:
            return round(len(labels) * labelling.labelled_share(batch))
        return tokens

    def __repr__(self) -> str:
        setup = self._setup
        names = ("padding_free", "multiple_of", "boundaries", "labels")
        options = {name: getattr(setup, name) for name in names}
        options["mlm_probability"] = self._masker and self._masker.probability
        options["fields"] = self._rules
        parts = [f"<{type(self.tokenizer).__name__}>"]
        if setup.model.is_known:
            parts.append(f"model=<{setup.model.name}>")
        parts += [f"{key}={value!r}" for key, value in options.items() if value]
        return f"TransformersCollate({', '.join(parts)})"

    def _for_trainer(
        self, model: Any, inputs: Collection[str] | None, checks_masks: bool
    ) -> "TransformersCollate":
        """A copy for the trainer's model, which may have been wrapped since. It takes `inputs`."""
        twin, setup = copy.copy(self), self._setup
        twin._needs_label = False
        # Among the parts of a model of their own, the user has chosen the one to go by.
        if not setup.has_model or hasattr(model, "config"):
            twin._setup = dataclasses.replace(setup, model=read_model(model), has_model=True)
            labelling.check_label_choice(twin._setup)
        if setup.padding_free:
            twin._setup.check()
        if inputs is not None:
            read = {*_READ, *self._rules, *(RATE_KEYS if self._rules else ())}
            read.update(name for name in MASKS if checks_masks or name == setup.labels)
            if setup.labels == "mlm":
                read.add("special_tokens_mask")
            twin._columns = {*inputs, *read}
            twin._withheld = {*MASKS, *RATE_KEYS, "seq_lengths"} - {*inputs}
        return twin

    def _pad_instead(self) -> None:
        """For evaluation. The boundaries were those of a whole padding-free row."""
        self._setup = dataclasses.replace(self._setup, padding_free=False, boundaries=None)

    def _row_rounding(self) -> dict[str, Any]:
        """The options with which a sampler counts the padding of each row."""
        setup = self._setup
        options = {"multiple_of": setup.multiple_of, "boundaries": setup.boundaries}
        if setup.padding_free:
            return {}
        return {key: v for key, v in options.items() if v}

    def _token_counter(self) -> Callable[[Any], int] | None:
        if self._setup.task in (Task.PER_SAMPLE, Task.UNKNOWN):
            return None
        return self.count_labels

    def _may_draw(self) -> bool:
        return self._masker is not None or bool(self._rules)

    def _rounds(self) -> bool:
        return bool(self._row_rounding()) or any(map(rounds_sizes, self._rules.values()))

    def _sample_roundings(self, sample: Sample) -> list[Rounding]:
        fields = sample_fields.split_fields(Context([sample]), (), self._columns)
        setup, tokens, found = self._setup, (*id_fields(fields), "labels"), []
        for key, column in fields.items():
            shape = column.shapes()[0]
            if key in self._rules:
                found += roundings_of(self._rules[key], shape)
            elif key in tokens and shape and not setup.padding_free:
                found.append(Rounding(shape[-1], setup.multiple_of, setup.boundaries))
            elif key in AUDIO_FIELDS and len(shape) >= AUDIO_FIELDS[key]:
                found.append(Rounding(shape[-AUDIO_FIELDS[key]], setup.multiple_of))
        return found

    def _collate(self, fields: Fields) -> dict[str, Any]:
        """Each step takes the fields that it has used out of `fields`."""
        setup, ids = self._setup, fields.get(IDS)
        self._check_inputs(fields)
        if setup.labels is not None:
            labelling.start_labels(fields, setup)
        batch = take_ruled(fields, self._rules, setup)
        batch |= take_audio(fields, setup)
        batch |= take_images(fields, setup)
        batch |= labelling.take_targets(fields, setup)
        batch |= take_tokens(fields, setup)
        if ids is not None:
            self._finish_labels(batch, ids)
        return batch | {key: self._per_sample(column) for key, column in fields.items()}

    def _finish_labels(self, batch: dict[str, Any], ids: Column) -> None:
        setup = self._setup
        check_images_arrived(batch, ids, setup.placeholders)
        if setup.labels is not None:
            labelling.narrow_labels(batch, setup)
        if self._masker is not None:
            self._masker.mask(batch, ids)
        ModelInputs(setup.model, ids).check_labels(batch)
        if self._needs_label:
            labelling.check_has_label(batch, ids, setup)

    def _check_inputs(self, fields: Fields) -> None:
        inputs = [*id_fields(fields), *sorted(fields.keys() & {*AUDIO_FIELDS, PIXELS})]
        if not inputs and not self._rules:
            raise CollateError(
                "TransformersCollate needs input_ids, input_values, input_features or "
                f"pixel_values, and the samples have: {', '.join(map(repr, fields)) or 'nothing'}. "
                "Pass the dataset through the tokenizer or processor first, or give a waveform a "
                "rule with fields=. Trainer removes any field that the model does not name, unless "
                "you pass remove_unused_columns=False."
            )
        has_lengths = {IDS, "seq_lengths"} <= fields.keys() - self._rules
        if has_lengths and any(fields["seq_lengths"].shapes()):
            raise CollateError(PACKED_LENGTHS)
        if self._setup.padding_free and (extra := [key for key in inputs if key != IDS]):
            raise not_flattened(fields[extra[0]])

    def _per_sample(self, column: Column) -> Any:
        if not sample_fields.is_numeric(column):
            return list(column.values)
        if self._setup.padding_free and any(column.shapes()):
            raise not_flattened(column)
        rule_advice = sample_fields.rule_advice(column.path[0])
        advice = f"If it holds tokens, name it like 'chosen_input_ids'. Otherwise {rule_advice}"
        return sample_fields.stacked(column, advice)


def _part(given: Any, base: str, attribute: str) -> Any:
    """`given`, or that part of a processor."""
    parts = (given, getattr(given, attribute, None))
    return next((part for part in parts if inherits(type(part), "transformers", base)), None)
