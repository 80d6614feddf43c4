"""Find each field of token ids with the fields that follow it, and pad or join them together."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from padcollate.collate import Ragged
from padcollate.collate.rules.base import run_rule
from padcollate.errors import CollateError
from padcollate.fields.column import Column
from padcollate.fields.writing import length_mask
from padcollate.huggingface import sample_fields
from padcollate.huggingface.collate_setup import Setup
from padcollate.huggingface.model_facts import IGNORED, Task
from padcollate.huggingface.model_inputs import PACKED_LENGTHS, POSITIONS_RECIPE, ModelInputs
from padcollate.huggingface.sample_fields import (
    IDS,
    MASKS,
    Fields,
    Side,
    label_dtype,
    not_flattened,
    padded,
)
from padcollate.huggingface.tokens import Tokens
from padcollate.results import PaddedBatch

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
_OWN_LENGTH = (
    "If they are a decoder's targets, or one vector for each sample, pass the model so that they "
    "are recognised: TransformersCollate(tokenizer, model=model)."
)
_WORD_LEVEL = (
    "If there is one for each word, give each token its word's label:\n"
    "  labels = [-100 if word is None else tags[word] for word in encoding.word_ids()]"
)


class TokenField(NamedTuple):
    rows: Column
    value: float
    dtype: torch.dtype | None = torch.int64


@dataclass(frozen=True)
class TokenLayout:
    """`fields` are keyed by their role, such as "input_ids" for the field "chosen_input_ids"."""

    tokens: Tokens
    fields: Mapping[str, TokenField]
    setup: Setup
    predicts_next: bool

    def padded(self, side: Side) -> dict[str, Tensor]:
        setup = self.setup
        batches = {
            role: padded(rows, value, side, setup.multiple_of, dtype, setup.boundaries)
            for role, (rows, value, dtype) in self._worth_reading().items()
        }
        out = {role: batch.data for role, batch in batches.items()}
        has_own_mask = "attention_mask" in out
        if not has_own_mask and (side == "left" or self._needs_mask()):
            out["attention_mask"] = self._mask_of(batches["input_ids"])
        self._inputs().padded(out, is_left=side == "left", has_own_mask=has_own_mask)
        if not self.tokens.choices:
            return out
        return {role: rows.unflatten(0, (-1, self.tokens.choices)) for role, rows in out.items()}

    def one_row(self) -> dict[str, Any]:
        joined = {
            role: run_rule(_JOINED[field.dtype], field.rows)
            for role, field in self._worth_reading().items()
        }
        fields = {role: batch.values for role, batch in joined.items()}
        lengths = joined["input_ids"].lengths
        if spare := self._spare(len(fields["input_ids"])):
            # Round the length up with more documents, whose labels are all ignored. None is longer
            # than a sample, since the model may have no positions for more.
            positions = torch.arange(spare, device=lengths.device) % max(1, *self.tokens.lengths)
            for role, values in fields.items():
                fields[role] = torch.cat([values, self._filler(role, values, positions)])
            lengths = torch.cat([lengths, (positions == 0).cumsum(0).bincount()[1:]])
        return self._inputs().joined(fields, lengths)

    def _inputs(self) -> ModelInputs:
        return ModelInputs(self.setup.model, self.predicts_next, self._refuse)

    def _needs_mask(self) -> bool:
        model = self.setup.model
        if self.fields.keys() & {"attention_mask", "position_ids"} or (model and model.takes_mask):
            return True
        return "attention_mask" in self.setup.tokenizer.model_input_names

    def _spare(self, tokens: int) -> int:
        """The tokens to add to a padding-free row."""
        width = next((step for step in self.setup.boundaries or (tokens,) if step >= tokens), None)
        if width is None:
            reason = f"its {tokens:,} tokens in one row are more than the last boundary"
            raise self._refuse("input_ids", [], reason, "Add a boundary, or lower the capacity.")
        return width + -width % (self.setup.multiple_of or 1) - tokens

    def _filler(self, role: str, values: Tensor, positions: Tensor) -> Tensor:
        if role == "position_ids":
            return positions + values.min()
        value = 1 if role == "attention_mask" else self.fields[role].value
        return values.new_full((len(positions), *values.shape[1:]), value)

    def _mask_of(self, ids: PaddedBatch) -> Tensor:
        if not ids.data.is_cpu:
            return ids.mask().long()
        rows, width = self.fields["input_ids"].rows, ids.data.shape[1]
        return length_mask(rows, np.array(self.tokens.lengths), width, ids.side == "left")

    def _worth_reading(self) -> dict[str, TokenField]:
        """The fields, without an all-ones attention mask, which can be built from the lengths."""
        fields = dict(self.fields)
        if "attention_mask" in fields and _is_all_ones(fields["attention_mask"].rows):
            del fields["attention_mask"]
        return fields

    def _refuse(self, role: str, positions: list[int], reason: str, advice: str) -> CollateError:
        rows = self.fields.get(role, self.fields["input_ids"]).rows
        return rows.make_error(
            CollateError, reason, rows.describe_samples(positions), advice=advice
        )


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


def id_fields(fields: Fields) -> list[str]:
    names = [key for key in fields if isinstance(key, str) and IDS in key]
    # Exclude fields of single numbers, such as "input_ids_length".
    return [key for key in names if key == IDS or any(fields[key].shapes())]


def take_tokens(fields: Fields, setup: Setup, *, predicts_next: bool) -> dict[str, Any]:
    """`predicts_next` says that each label is predicted from the tokens before it."""
    batch: dict[str, Any] = {}
    owner = sample_fields.owner_of_labels(fields)
    _refuse_packed_lengths(fields)
    # Plain "input_ids" comes last, since it takes any per-token field that is left.
    for name in sorted(id_fields(fields), key=IDS.__eq__):
        batch |= _take_one(name, fields, setup, name == owner, predicts_next)
    return batch


def _take_one(
    name: str, fields: Fields, setup: Setup, takes_labels: bool, predicts_next: bool
) -> dict[str, Any]:
    """`name` and its companions: "chosen_input_ids" has "chosen_attention_mask"."""
    if setup.tokenizer is None:
        raise CollateError(f"To pad {name!r}, give TransformersCollate the whole processor.")
    tokens = Tokens(fields[name], has_choices=setup.task is Task.MULTIPLE_CHOICE)
    if setup.padding_free and tokens.choices:
        raise not_flattened(fields[name])
    pads = {IDS: setup.pad_id(), "token_type_ids": setup.tokenizer.pad_token_type_id, **_PAD_VALUES}
    keys = {role: name.replace(IDS, role) for role in pads}
    if takes_labels:
        keys["labels"] = "labels"
    found = {}
    for role, key in keys.items():
        if key in fields:
            found[role] = _known_field(tokens, fields.pop(key), role, pads[role], setup)
    found |= _other_fields(tokens, fields)
    layout = TokenLayout(tokens, found, setup, predicts_next)
    if setup.padding_free:
        return layout.one_row()
    out = layout.padded(_side_for(name, found, setup))
    return {keys.get(role, role): tensor for role, tensor in out.items()}


def _side_for(name: str, found: Mapping[str, TokenField], setup: Setup) -> Any:
    """The side to pad, once it is known to be right for the model."""
    if name.startswith("decoder"):
        return "right"
    if "labels" not in found:
        _check_last_token(found[IDS].rows, setup)
    return setup.side


def _known_field(tokens: Tokens, column: Column, role: str, pad: int, setup: Setup) -> TokenField:
    rows, is_labels = tokens.rows(column), role == "labels"
    if tokens.misfits(rows):
        advice = _SAME_LENGTH
        if is_labels and setup.model is None:
            advice = f"{_OWN_LENGTH}\n{_WORD_LEVEL}"
        elif is_labels and setup.task is Task.PER_TOKEN:
            advice = _WORD_LEVEL
        raise tokens.misfit_error(rows, advice)
    return TokenField(rows, pad, label_dtype(rows) if is_labels else torch.int64)


def _other_fields(tokens: Tokens, fields: Fields) -> dict[Any, TokenField]:
    """Take the user's own fields that have an entry for each token, such as a loss mask."""
    found = {}
    before, _, after = tokens.name.partition(IDS)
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
        elif key in MASKS and any(column.shapes()):
            raise tokens.misfit_error(rows, _SAME_LENGTH)
        elif misfits < len(tokens.lengths) and not sample_fields.have_one_shape(column):
            other = f"If it does not follow the tokens, {sample_fields.rule_advice(key)}"
            raise tokens.misfit_error(rows, f"{_SAME_LENGTH} {other}")
    return found


def _check_last_token(ids: Column, setup: Setup) -> None:
    """Tokens with no labels of their own are for a model that may read each row's last token."""
    if setup.may_pool_by_pad_id:
        raise ids.make_error(
            CollateError,
            "a decoder with a classification head finds the last token by its own pad id, which "
            "may not be the tokenizer's",
            advice="Pass the model: TransformersCollate(tokenizer, model=model).",
        )
    may_pad = len(ids.values) > 1 or setup.multiple_of or setup.boundaries
    if setup.model and setup.model.generates and setup.has_changed_side and may_pad:
        raise ids.make_error(
            CollateError,
            f"left padding may change the results of {setup.model.name}, and after right padding "
            "it would generate from the padding",
            advice="To generate, give it one prompt at a time, with no rounding. For anything "
            'else, set tokenizer.padding_side = "right".',
        )


def _refuse_packed_lengths(fields: Fields) -> None:
    column = fields.get("seq_lengths")
    if column is not None and IDS in fields and any(column.shapes()):
        raise column.make_error(CollateError, PACKED_LENGTHS, advice=POSITIONS_RECIPE)
