"""Pad the per-token fields of a batch, or join them in one padding-free row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from padcollate.errors import CollateError
from padcollate.fields.column import Column
from padcollate.fields.padding import length_mask
from padcollate.huggingface.collate_setup import Setup
from padcollate.huggingface.model_inputs import ModelInputs
from padcollate.huggingface.sample_fields import Side, padded
from padcollate.huggingface.tokens import Tokens
from padcollate.results import PaddedBatch
from padcollate.rules import Ragged

_JOINED = {dtype: Ragged(dtype=dtype) for dtype in (None, torch.int64, torch.float32)}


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
            role: _JOINED[field.dtype]._run(field.rows)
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
        return length_mask(rows, np.array(self.tokens.lengths), width, ids._side == "left")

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
