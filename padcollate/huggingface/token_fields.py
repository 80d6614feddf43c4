"""Find each field of token ids with the fields that follow it, and lay them out together."""

from typing import Any

import torch
from torch import Tensor

from padcollate.errors import CollateError
from padcollate.fields.column import Column
from padcollate.huggingface import sample_fields
from padcollate.huggingface.collate_setup import Setup
from padcollate.huggingface.model_facts import Task
from padcollate.huggingface.padding_free import IGNORED
from padcollate.huggingface.sample_fields import (
    IDS,
    MASKS,
    Fields,
    Side,
    label_dtype,
    not_flattened,
)
from padcollate.huggingface.token_layout import TokenField, TokenLayout
from padcollate.huggingface.tokens import Tokens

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
_POSITIONS_RECIPE = """Turn it into position_ids, and use padding_free=True:
  def positions(row):
      return {"position_ids": [p for n in row["seq_lengths"] for p in range(n)]}
  table = table.map(positions, remove_columns="seq_lengths")"""


def id_fields(fields: Fields) -> list[str]:
    names = [key for key in fields if isinstance(key, str) and IDS in key]
    # Exclude fields of single numbers, such as "input_ids_length".
    return [key for key in names if key == IDS or any(fields[key].shapes())]


def take_tokens(fields: Fields, setup: Setup, *, predicts_next: bool) -> dict[str, Any]:
    """`predicts_next` says that each label is predicted from the tokens before it."""
    batch: dict[str, Any] = {}
    owner = sample_fields.owner_of_labels(fields)
    _refuse_packed_lengths(fields, setup)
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
    layout = TokenLayout(tokens, found, setup.multiple_of, setup.boundaries, predicts_next)
    if setup.padding_free:
        return _one_row(layout, setup)
    out = _padded(layout, "right" if name.startswith("decoder") else setup.side, setup)
    return {keys.get(role, role): tensor for role, tensor in out.items()}


def _known_field(tokens: Tokens, column: Column, role: str, pad: int, setup: Setup) -> TokenField:
    rows, is_labels = tokens.rows(column), role == "labels"
    if tokens.misfits(rows):
        is_unsure = is_labels and setup.model is None
        raise tokens.misfit_error(rows, _OWN_LENGTH if is_unsure else _SAME_LENGTH)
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


def _padded(layout: TokenLayout, side: Side, setup: Setup) -> dict[str, Tensor]:
    model = setup.model
    needs_mask = side == "left" if model is None else model.takes_mask
    out = layout.padded(
        side,
        with_mask=needs_mask or "attention_mask" in setup.tokenizer.model_input_names,
        with_positions=model is not None and model.needs_positions,
    )
    if model is not None and model.counts_first_label and "labels" in out:
        out["labels"][..., :1] = IGNORED
    return out


def _one_row(layout: TokenLayout, setup: Setup) -> dict[str, Any]:
    out = layout.one_row()
    if setup.model and setup.model.first_position:
        positions = out["position_ids"]
        positions += setup.model.first_position - positions.min()
    return out


def _refuse_packed_lengths(fields: Fields, setup: Setup) -> None:
    """trl's packing marks documents with `seq_lengths`, which no model reads."""
    column = fields.get("seq_lengths")
    may_be_packed = setup.model is None or setup.model.is_decoder or setup.padding_free
    if column is None or IDS not in fields or not may_be_packed or not any(column.shapes()):
        return
    raise column.make_error(
        CollateError,
        "it marks the documents of packed samples, and a model does not read it, so they would "
        "see each other",
        advice=_POSITIONS_RECIPE,
    )
