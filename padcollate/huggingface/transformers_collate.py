"""`TransformersCollate`: a data collator that knows the tokenizer and the model."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from padcollate._util.checks import check_choice, check_int
from padcollate.collate.build import check_sendable
from padcollate.collate.collator import as_batch
from padcollate.errors import CollateError
from padcollate.fields.column import Column, shape_of
from padcollate.fields.context import Context
from padcollate.huggingface import sample_fields
from padcollate.huggingface.audio_fields import AUDIO_FIELDS, collate_audio, without_batch_axis
from padcollate.huggingface.model_facts import Task, read_model
from padcollate.huggingface.padding_free import IGNORED
from padcollate.huggingface.sample_fields import Side, label_dtype, stacked
from padcollate.huggingface.token_layout import TokenField, TokenLayout
from padcollate.huggingface.tokens import Tokens
from padcollate.memory.allocate import in_worker
from padcollate.memory.transport import sendable
from padcollate.structure.kinds import Sample, inherits, type_name

_IDS = "input_ids"
_PAD_VALUES = {
    "attention_mask": 0,
    "global_attention_mask": 0,
    "special_tokens_mask": 1,
    "position_ids": 0,
    "offset_mapping": 0,
    "shift_labels": IGNORED,
    "labels": IGNORED,
}
# These tokenizers are used only with encoder-decoder models.
_SEQ2SEQ_TOKENIZERS = ("T5", "ByT5", "Marian", "Pegasus", "MBart", "M2M100", "Nllb")
_OWN_LENGTH = (
    "If they are a decoder's targets, or one vector for each sample, pass the model so that they "
    "are recognised: TransformersCollate(tokenizer, model=model)."
)


class TransformersCollate:
    """A `data_collator` for transformers' `Trainer`, or a `collate_fn` for a DataLoader.

    It takes samples that are dicts, and returns a dict of plain tensors. Each field is padded with
    its own padding value, and labels with -100. A text field stays a list.

    Args:
        tokenizer: A tokenizer, a processor or a feature extractor. It supplies the pad token id and
            the padding side, and is kept as the `tokenizer` attribute.
        model: The model to be run. It determines how labels are read and which padding is correct.
            No reference to its weights is kept.
        padding_free: Concatenate the samples into one row, with no padding. This needs `model`, and
            raises `ValueError` for a model that might let one sample attend to another.
        multiple_of: Round the number of tokens in a row up to a multiple of this.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        model: Any = None,
        padding_free: bool = False,
        multiple_of: int | None = None,
    ) -> None:
        check_choice("padding_free", padding_free, (False, True))
        # `Trainer` saves this beside the model.
        self.tokenizer = tokenizer
        self._text = _part(tokenizer, "PreTrainedTokenizerBase", "tokenizer")
        self._extractor = _part(tokenizer, "SequenceFeatureExtractor", "feature_extractor")
        if self._text is None and self._extractor is None:
            raise TypeError(
                f"The first argument must be a tokenizer or a processor, not a "
                f"{type_name(tokenizer)}. Load one with AutoTokenizer.from_pretrained(name)."
            )
        self._model = None if model is None else read_model(model)
        self._task = Task.UNKNOWN if self._model is None else self._model.task
        self._padding_free = bool(padding_free)
        self._multiple_of = None if multiple_of is None else check_int("multiple_of", multiple_of)
        if padding_free:
            self._check_padding_free()
        elif self._extractor is None:
            self._pad_id()
            self._warn_of_left_padding()

    def __call__(self, samples: Iterable[Sample]) -> dict[str, Any]:
        """Return the model's keyword arguments for these samples, or raise `CollateError`."""
        context = Context.start(as_batch(samples))
        fields = sample_fields.split_fields(context)
        order = list(fields)
        batch = self._collate(fields)
        batch = {key: batch[key] for key in order if key in batch} | batch
        if in_worker():
            batch = sendable(batch)
            check_sendable(batch, context)
        return batch

    def __repr__(self) -> str:
        model = self._model and self._model.name
        options = {"padding_free": self._padding_free, "multiple_of": self._multiple_of}
        parts = [f"<{type(self.tokenizer).__name__}>", *([f"model=<{model}>"] if model else [])]
        parts += [f"{key}={value}" for key, value in options.items() if value]
        return f"TransformersCollate({', '.join(parts)})"

    def _collate(self, fields: dict[Any, Column]) -> dict[str, Any]:
        """Each step takes the fields that it has used out of `fields`."""
        names = _token_id_fields(fields)
        self._check_inputs(fields, names)
        batch = self._media(fields)
        # The labels belong to the decoder's tokens if there are any.
        owner = "decoder_input_ids" if "decoder_input_ids" in fields else _IDS
        if "labels" in fields and not self._are_per_token(fields["labels"], fields.get(owner)):
            batch |= self._own_labels(fields.pop("labels"), has_ids=owner in names)
        if "decoder_input_ids" in batch and "decoder_attention_mask" in fields:
            rows = without_batch_axis(fields.pop("decoder_attention_mask"), 1)
            padded = sample_fields.padded(rows, 0, "right", self._multiple_of, torch.int64)
            batch["decoder_attention_mask"] = padded.data
        # Plain "input_ids" comes last, since it takes any per-token field that is left.
        for name in sorted(names, key=_IDS.__eq__):
            batch |= self._token_fields(name, fields, takes_labels=name == owner)
        return batch | {key: self._per_sample(column) for key, column in fields.items()}

    def _check_inputs(self, fields: dict[Any, Column], id_fields: list[str]) -> None:
        inputs = id_fields + [key for key in (*AUDIO_FIELDS, "pixel_values") if key in fields]
        if not inputs:
            raise CollateError(
                "TransformersCollate needs input_ids, input_values, input_features or "
                f"pixel_values, and the samples have: {', '.join(map(repr, fields)) or 'nothing'}. "
                "Pass the dataset through the tokenizer or processor first."
            )
        if self._padding_free and (extra := [key for key in inputs if key != _IDS]):
            raise _not_flattened(fields[extra[0]])

    def _media(self, fields: dict[Any, Column]) -> dict[str, Any]:
        """Audio and its mask. Beside token ids, the attention mask is theirs."""
        batch: dict[str, Any] = {}
        has_ids = _IDS in fields
        for key in AUDIO_FIELDS.keys() & fields.keys():
            given = None if has_ids else fields.pop("attention_mask", None)
            batch[key], mask = collate_audio(
                fields.pop(key), given, self._extractor, self._multiple_of
            )
            if mask is not None and not has_ids:
                batch["attention_mask"] = mask
        if not has_ids and "pixel_values" in fields:
            fields["pixel_values"] = without_batch_axis(fields["pixel_values"], 3)
        return batch

    def _are_per_token(self, labels: Column, ids: Column | None) -> bool:
        if ids is None or not any(labels.shapes()):
            return False
        if ids.path != (_IDS,) or self._task in (Task.LANGUAGE_MODEL, Task.PER_TOKEN):
            return True
        if self._task not in (Task.UNKNOWN, Task.BASE) or self._has_decoder():
            return False
        tokens = Tokens(ids)
        misfits = len(tokens.misfits(tokens.rows(labels)))
        # Vectors of one size, as for multi-label classification, are floats or are named "label".
        is_vector = label_dtype(labels).is_floating_point or (
            labels.path == ("label",) and misfits == len(tokens.lengths)
        )
        return not (misfits and is_vector and sample_fields.have_one_shape(labels))

    def _has_decoder(self) -> bool:
        if self._model is None:
            return type(self._text).__name__.startswith(_SEQ2SEQ_TOKENIZERS)
        return bool(self._model.config.is_encoder_decoder)

    def _own_labels(self, labels: Column, *, has_ids: bool) -> dict[str, Any]:
        """Labels that are not for each token: classes, scores, or a sequence of their own."""
        if self._padding_free:
            raise _not_flattened(labels)
        dtype = label_dtype(labels)
        is_sequence = any(labels.shapes()) and not dtype.is_floating_point
        is_target = self._has_decoder() or not has_ids
        if self._task in (Task.PER_SAMPLE, Task.MULTIPLE_CHOICE) or not (is_sequence and is_target):
            found = stacked(labels, "A sample's label is a number, or a vector of a fixed size.")
            return {"labels": found.to(torch.float32 if found.is_floating_point() else dtype)}
        labels = self._without_start_token(without_batch_axis(labels, 1))
        # Pad on the right whatever the tokenizer says, because no mask hides a decoder's padding.
        data = sample_fields.padded(labels, IGNORED, "right", self._multiple_of, dtype).data
        if self._model is None or self._model.shift is None:
            return {"labels": data}
        return {"labels": data, "decoder_input_ids": self._model.shift(data)}

    def _without_start_token(self, labels: Column) -> Column:
        """Whisper's tokenizer adds the start token, and so does the model."""
        if not type(self._text).__name__.startswith("Whisper"):
            return labels
        start = self._text.convert_tokens_to_ids("<|startoftranscript|>")
        rows = [v[1:] if shape_of(v) and len(v) and v[0] == start else v for v in labels.values]
        return Column(labels.path, rows, labels.context)

    def _token_fields(
        self, name: str, fields: dict[Any, Column], *, takes_labels: bool
    ) -> dict[str, Any]:
        """`name` and its companions: "chosen_input_ids" has "chosen_attention_mask"."""
        if self._text is None:
            raise CollateError(f"To pad {name!r}, give TransformersCollate the whole processor.")
        tokens = Tokens(fields[name], has_choices=self._task is Task.MULTIPLE_CHOICE)
        if self._padding_free and tokens.choices:
            raise _not_flattened(fields[name])
        pads = {_IDS: self._pad_id(), "token_type_ids": self._text.pad_token_type_id, **_PAD_VALUES}
        keys = {role: name.replace(_IDS, role) for role in pads}
        if takes_labels:
            keys["labels"] = "labels"
        found = {}
        for role, key in keys.items():
            if key in fields:
                found[role] = self._token_field(tokens, fields.pop(key), role, pads[role])
        found |= _other_token_fields(tokens, fields)
        layout = TokenLayout(tokens, found, self._multiple_of, self._task is Task.LANGUAGE_MODEL)
        if self._padding_free:
            return layout.one_row()
        out = self._padded(layout, "right" if name.startswith("decoder") else self._side())
        return {keys.get(role, role): tensor for role, tensor in out.items()}

    def _token_field(self, tokens: Tokens, column: Column, role: str, pad: int) -> TokenField:
        rows, is_labels = tokens.rows(column), role == "labels"
        if tokens.misfits(rows):
            is_unsure = is_labels and self._model is None
            advice = _OWN_LENGTH if is_unsure else "Truncate both to one length."
            raise tokens.misfit_error(rows, advice)
        return TokenField(rows, pad, label_dtype(rows) if is_labels else torch.int64)

    def _padded(self, layout: TokenLayout, side: Side) -> dict[str, Tensor]:
        model = self._model
        needs_mask = side == "left" if model is None else model.takes_mask
        out = layout.padded(
            side,
            with_mask=needs_mask or "attention_mask" in self._text.model_input_names,
            with_positions=model is not None and model.needs_positions,
        )
        if model is not None and model.counts_first_label and "labels" in out:
            out["labels"][..., :1] = IGNORED
        return out

    def _per_sample(self, column: Column) -> Any:
        if not sample_fields.is_numeric(column):
            return list(column.values)
        if self._padding_free and any(column.shapes()):
            raise _not_flattened(column)
        advice = "Remove the column, or name it like 'chosen_input_ids' to have it padded."
        return stacked(column, advice)

    def _pad_id(self) -> int:
        if self._model is not None and self._model.pools_by_pad_id:
            if self._model.pad_id is None or self._model.pad_id < 0:
                raise ValueError(
                    f"{self._model.name} finds each sample's last token by its config's pad id, "
                    "and has none. Set model.config.pad_token_id = tokenizer.pad_token_id, or "
                    "tokenizer.eos_token_id if there is no pad token."
                )
            return self._model.pad_id
        pad: int | None = self._text.pad_token_id
        if pad is None and not self._padding_free:
            raise ValueError(
                "The tokenizer has no pad token. Set tokenizer.pad_token = tokenizer.eos_token: "
                "padding is identified by length, so real end tokens keep their labels."
            )
        return pad or 0

    def _side(self) -> Side:
        is_exact = self._model is None or self._model.takes_left_padding
        return "left" if self._text.padding_side == "left" and is_exact else "right"

    def _warn_of_left_padding(self) -> None:
        if self._text.padding_side != "left":
            return
        if self._model is None:
            text = (
                "The tokenizer pads on the left, which shifts positions and makes a language model "
                "predict its first label from padding. Pass model= to have both corrected."
            )
        elif not self._model.takes_left_padding:
            text = (
                f"Left padding may change the results of {self._model.name}, so batches are padded "
                'on the right. Set tokenizer.padding_side = "right" to silence this warning.'
            )
        else:
            return
        warnings.warn(text, stacklevel=3)

    def _check_padding_free(self) -> None:
        if self._model is None:
            raise ValueError(
                "padding_free=True needs model=, to check that it keeps documents apart."
            )
        if self._model.leak:
            raise ValueError(
                f"padding_free=True is refused for {self._model.name}: {self._model.leak}.\n"
                "To pad instead:  TransformersCollate(tokenizer, model=model)\n"
                "To go on without padding, use this function, once it has passed "
                "padcollate.testing.assert_isolated(model, collate, samples):\n"
                "  def collate(samples):\n"
                '      return to_transformers(Ragged()(samples), attention="varlen")'
            )


def _part(given: Any, base: str, attribute: str) -> Any:
    """`given`, or that part of a processor."""
    parts = (given, getattr(given, attribute, None))
    return next((part for part in parts if inherits(type(part), "transformers", base)), None)


def _token_id_fields(fields: dict[Any, Column]) -> list[str]:
    names = [key for key in fields if isinstance(key, str) and _IDS in key]
    # Exclude fields of single numbers, such as "input_ids_length".
    return [key for key in names if key == _IDS or any(fields[key].shapes())]


def _other_token_fields(tokens: Tokens, fields: dict[Any, Column]) -> dict[Any, TokenField]:
    """Take the user's own fields that have an entry for each token, such as a loss mask."""
    found = {}
    before, _, after = tokens.name.partition(_IDS)
    own = [key for key in fields if str(key).startswith(before) and str(key).endswith(after)]
    for key in [key for key in own if sample_fields.is_numeric(fields[key])]:
        column = fields[key]
        rows = tokens.rows(column)
        fields[key] = column = tokens.unwrapped(column)
        misfits = len(tokens.misfits(rows))
        if not misfits and key != "pixel_values":
            is_label = str(key).endswith(("labels", "tags"))
            dtype = label_dtype(rows) if is_label else None
            found[key] = TokenField(rows, IGNORED if is_label else 0, dtype)
            del fields[key]
        elif misfits < len(tokens.lengths) and not sample_fields.have_one_shape(column):
            raise tokens.misfit_error(rows, "Truncate both to one length, or remove the column.")
    return found


def _not_flattened(column: Column) -> CollateError:
    return column.make_error(
        CollateError,
        "padding_free=True joins all samples in one row, and this field does not have one entry "
        "for each token of 'input_ids'",
        column.describe_samples([0], lambda _: f"has shape {shape_of(column.values[0])}"),
        advice="Remove the column, or use padding_free=False.",
    )
