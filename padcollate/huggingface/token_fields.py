"""Find each field of token ids with the fields that follow it, and pad or join them together."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from padcollate.collate import Ragged
from padcollate.collate.rules.base import run_rule
from padcollate.errors import CollateError, ShapeMismatchError
from padcollate.fields.column import Column
from padcollate.fields.writing import length_mask
from padcollate.huggingface import sample_fields
from padcollate.huggingface.collate_setup import Setup
from padcollate.huggingface.model_facts import IGNORED
from padcollate.huggingface.model_inputs import MASKS, ModelInputs
from padcollate.huggingface.sample_fields import IDS, Fields, label_dtype
from padcollate.structure.kinds import has_axes

_JOINED = {dtype: Ragged(dtype=dtype) for dtype in (None, torch.int64, torch.float32)}

_PAD_VALUES = {
    "attention_mask": 0,
    "global_attention_mask": 0,
    "special_tokens_mask": 1,
    "position_ids": 0,
    "offset_mapping": 0,
    "shift_labels": IGNORED,
    "labels": IGNORED,
}
_SAME_LENGTH = "Truncate both to one length."
_OTHER_LABELS = """If they are a decoder's targets, or one vector for each sample, pass model=.
If there is one for each word, give each token its word's label:
  labels = [-100 if word is None else tags[word] for word in encoding.word_ids()]"""


class Tokens:
    """A field of ids. A sample is one row, as `[T]` or `[1, T]`, or has a row for each choice."""

    def __init__(self, ids: Column, *, has_choices: bool = False) -> None:
        self.name = str(ids.path[0])
        self._context = ids.context
        shapes = ids.shapes()
        self.lengths = [shape[-1] for shape in shapes if shape]
        self._wrapped = [len(shape) == 2 for shape in shapes]
        self.choices = 0
        if set(map(len, shapes)) == {1}:
            return
        count = _choice_count(ids)
        if count > 1 or (has_choices and all(self._wrapped)):
            self.choices = count
            self._context = ids.context.at_positions(np.arange(len(shapes)).repeat(count).tolist())
            self.lengths = _lengths(self.rows(ids))

    def rows(self, column: Column) -> Column:
        """The field's value for each row of tokens, less the batch axis that a tokenizer adds."""
        if self.choices:
            absent = [None] * self.choices
            found = [v if has_axes(v) and len(v) == len(absent) else absent for v in column.values]
            return Column(column.path, [row for rows in found for row in rows], self._context)
        shapes = column.shapes()
        if max(map(len, shapes)) < 2:
            return column
        wrapped = [
            len(shape) > 1 and shape[0] == 1 and (is_wrapped or shape[1] == length)
            for shape, is_wrapped, length in zip(shapes, self._wrapped, self.lengths)
        ]
        return sample_fields.without_first_axis(column, wrapped)

    def misfits(self, rows: Column) -> list[int]:
        """The rows that do not have an entry for each token."""
        found = _lengths(rows)
        if found == self.lengths:
            return []
        return [i for i, (ours, theirs) in enumerate(zip(self.lengths, found)) if ours != theirs]

    def misfit_error(self, rows: Column, advice: str) -> CollateError:
        found = _lengths(rows)

        def detail(row: int) -> str:
            count = f"{found[row]} entries" if found[row] >= 0 else "no list"
            return f"has {count} for {self.lengths[row]} tokens"

        reason = f"it must have an entry for each token of {self.name!r}"
        lines = rows.describe_samples(self.misfits(rows), detail)
        return rows.make_error(ShapeMismatchError, reason, lines, advice=advice)


class _Field(NamedTuple):
    rows: Column
    pad: float
    dtype: torch.dtype | None


def id_fields(fields: Fields) -> list[str]:
    names = [key for key in fields if isinstance(key, str) and IDS in key]
    # Exclude fields of single numbers, such as "input_ids_length".
    return [key for key in names if key == IDS or any(fields[key].shapes())]


def take_tokens(fields: Fields, setup: Setup) -> dict[str, Any]:
    """Each field of ids, and its companions: "chosen_input_ids" has "chosen_attention_mask"."""
    batch: dict[str, Any] = {}
    owner = sample_fields.owner_of_labels(fields)
    language_model = None if setup.labels is None else setup.labels != "mlm"
    # Plain "input_ids" comes last, since it takes any per-token field that is left.
    for name in sorted(id_fields(fields), key=IDS.__eq__):
        if setup.tokenizer is None:
            raise CollateError(f"To pad {name!r}, give TransformersCollate the whole processor.")
        tokens = Tokens(fields[name], has_choices="ForMultipleChoice" in setup.model.name)
        if setup.padding_free and tokens.choices:
            raise sample_fields.not_flattened(fields[name])
        # A field's role is the name that it would have beside "input_ids".
        keys = {role: name.replace(IDS, role) for role in (IDS, "token_type_ids", *_PAD_VALUES)}
        if name == owner:
            keys["labels"] = "labels"
        found = _known_fields(tokens, keys, fields, setup) | _other_fields(tokens, fields)
        inputs = ModelInputs(setup.model, found[IDS].rows, language_model)
        if setup.padding_free:
            return _one_row(found, inputs, setup)
        for role, tensor in _padded(tokens, found, inputs, setup).items():
            if tokens.choices:
                tensor = tensor.unflatten(0, (-1, tokens.choices))
            batch[keys.get(role, role)] = tensor
    return batch


def _known_fields(
    tokens: Tokens, keys: dict[str, str], fields: Fields, setup: Setup
) -> dict[str, _Field]:
    """Take the fields that transformers names, by their roles."""
    pads = {IDS: setup.pad_id(), "token_type_ids": setup.tokenizer.pad_token_type_id, **_PAD_VALUES}
    found = {}
    for role in [role for role, key in keys.items() if key in fields]:
        rows = tokens.rows(fields.pop(keys[role]))
        if tokens.misfits(rows):
            advice = f"{_SAME_LENGTH} {_OTHER_LABELS}" if role == "labels" else _SAME_LENGTH
            raise tokens.misfit_error(rows, advice)
        dtype = label_dtype(rows) if role == "labels" else torch.int64
        found[role] = _Field(rows, pads[role], dtype)
    return found


def _other_fields(tokens: Tokens, fields: Fields) -> dict[Any, _Field]:
    """Take the user's own fields that have an entry for each token, such as a loss mask."""
    found = {}
    for key in [key for key in fields if _is_companion(fields[key], key, tokens.name)]:
        rows = tokens.rows(fields[key])
        if not tokens.choices:
            fields[key] = rows
        misfits = len(tokens.misfits(rows))
        is_partly = misfits < len(tokens.lengths) and not sample_fields.have_one_shape(fields[key])
        if not misfits and key != "pixel_values":
            found[key] = _Field(rows, 0, None)
            if str(key).endswith(("labels", "tags")):
                found[key] = _Field(rows, IGNORED, label_dtype(rows))
            del fields[key]
        elif is_partly or (key in MASKS and any(fields[key].shapes())):
            other = f"If it does not follow the tokens, {sample_fields.rule_advice(key)}"
            raise tokens.misfit_error(rows, f"{_SAME_LENGTH} {other}")
    return found


def _is_companion(column: Column, key: Any, name: str) -> bool:
    """Whether it holds numbers, and has the prefix and suffix of the ids with this `name`."""
    before, _, after = name.partition(IDS)
    is_named = str(key).startswith(before) and str(key).endswith(after)
    return is_named and sample_fields.is_numeric(column)


def _padded(
    tokens: Tokens, found: dict[str, _Field], inputs: ModelInputs, setup: Setup
) -> dict[str, Tensor]:
    is_decoders = tokens.name.startswith("decoder")
    if not is_decoders and "labels" not in found:
        _check_last_token(found[IDS].rows, setup)
    side = "right" if is_decoders else setup.side
    options = {"side": side, "multiple_of": setup.multiple_of}
    batches = {
        role: sample_fields.padded(rows, setup.boundaries, value=pad, dtype=dtype, **options)
        for role, (rows, pad, dtype) in _worth_reading(found).items()
    }
    out = {role: batch.data for role, batch in batches.items()}
    has_own_mask = "attention_mask" in out
    needs_mask = side == "left" or setup.model.takes_mask or "position_ids" in found
    is_mask_usual = "attention_mask" in (*found, *setup.tokenizer.model_input_names)
    if not has_own_mask and (needs_mask or is_mask_usual):
        if out[IDS].is_cpu:  # NumPy is faster
            sizes, width = np.array(tokens.lengths), out[IDS].shape[1]
            out["attention_mask"] = length_mask(found[IDS].rows, sizes, width, side == "left")
        else:
            out["attention_mask"] = batches[IDS].mask().long()
    inputs.padded(out, is_left=side == "left", has_own_mask=has_own_mask)
    return out


def _one_row(found: dict[str, _Field], inputs: ModelInputs, setup: Setup) -> dict[str, Any]:
    joined = {
        role: run_rule(_JOINED[field.dtype], field.rows)
        for role, field in _worth_reading(found).items()
    }
    fields = {role: batch.values for role, batch in joined.items()}
    lengths = joined[IDS].lengths
    total = len(fields[IDS])
    width = next((step for step in setup.boundaries or (total,) if step >= total), None)
    if width is None:
        reason = f"its {total:,} tokens in one row are more than the last boundary"
        raise inputs.error(IDS, reason, "Add a boundary, or lower the capacity.")
    if spare := width + -width % (setup.multiple_of or 1) - total:
        # Round the length up with more documents, whose labels are all ignored. None is longer
        # than a sample, since the model may have no positions for more.
        positions = torch.arange(spare, device=lengths.device) % lengths.max().clamp(min=1)
        for role, values in fields.items():
            pad = 1 if role == "attention_mask" else found[role].pad
            filler = values.new_full((spare, *values.shape[1:]), pad)
            if role == "position_ids":
                filler = positions + values.min()
            fields[role] = torch.cat([values, filler])
        lengths = torch.cat([lengths, (positions == 0).cumsum(0).bincount()[1:]])
    return inputs.joined(fields, lengths)


def _worth_reading(found: dict[str, _Field]) -> dict[str, _Field]:
    """The fields, without an all-ones attention mask, which can be built from the lengths."""
    if "attention_mask" in found and _is_all_ones(found["attention_mask"].rows):
        return {role: field for role, field in found.items() if role != "attention_mask"}
    return found


def _is_all_ones(mask: Column) -> bool:
    """False where it would take long to tell."""
    if mask.gathered is not None:
        rows: Any = mask.gathered.views()
        if rows is None or rows[0].ndim != 1:
            return False
        return b"".join(rows) == np.ones(1, rows[0].dtype).tobytes() * sum(map(len, rows))
    if mask.types != {list}:
        return False
    return all(type(row[0]) is int and row.count(1) == len(row) for row in mask.values if row)


def _check_last_token(ids: Column, setup: Setup) -> None:
    """Tokens with no labels of their own are for a model that may read each row's last token."""
    tokenizer = setup.tokenizer
    if not setup.has_model and not setup.has_decoder and setup.processor is None:
        is_encoders = tokenizer.cls_token is not None or tokenizer.sep_token is not None
        if tokenizer.eos_token is not None and not is_encoders:
            raise ids.make_error(
                CollateError,
                "a decoder with a classification head finds the last token by its own pad id, "
                "which may not be the tokenizer's",
                advice="Pass the model: TransformersCollate(tokenizer, model=model).",
            )
    may_pad = len(ids.values) > 1 or setup.multiple_of or setup.boundaries
    if setup.model.generates and setup.side != tokenizer.padding_side and may_pad:
        raise ids.make_error(
            CollateError,
            f"left padding may change the results of {setup.model.name}, and after right padding "
            "it would generate from the padding",
            advice="To generate, give it one prompt at a time, with no rounding. For anything "
            'else, set tokenizer.padding_side = "right".',
        )


def _choice_count(ids: Column) -> int:
    shapes = ids.shapes()
    if odd := [position for position, shape in enumerate(shapes) if len(shape) not in (1, 2)]:
        raise ids.make_error(
            ShapeMismatchError,
            "a sample's ids are [tokens], [1, tokens] or [choices, tokens]",
            ids.describe_samples(odd, lambda i: f"has {ids.values[i]!r:.60}"),
            advice="Tokenize the dataset first, and leave out samples that have no text.",
        )
    counts = [shape[0] if len(shape) == 2 else 1 for shape in shapes]
    if len(set(counts)) > 1:
        advice = (
            "Give all samples the same number, since a model could pick a padded choice. For a "
            f"model of your own, batch any number with Collate({{{ids.path[0]!r}: Each(Pad())}})."
        )
        reason = "the number of choices differs"
        raise ids.mismatch(ShapeMismatchError, reason, "choices:", counts, advice=advice)
    return counts[0]


def _lengths(column: Column) -> list[int]:
    return [shape[0] if shape else -1 for shape in column.shapes()]
