"""Lay out the per-token fields of a batch: padded, or in one padding-free row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from padcollate.errors import CollateError
from padcollate.fields.column import Column
from padcollate.fields.padding import length_mask
from padcollate.huggingface.padding_free import IGNORED, one_row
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
    multiple_of: int | None
    boundaries: tuple[int, ...] | None
    language_model: bool

    def padded(self, side: Side, *, with_mask: bool, with_positions: bool) -> dict[str, Tensor]:
        batches = {
            role: padded(rows, value, side, self.multiple_of, dtype, self.boundaries)
            for role, (rows, value, dtype) in self._worth_reading().items()
        }
        out = {role: batch.data for role, batch in batches.items()}
        if "attention_mask" not in out and (with_mask or "attention_mask" in self.fields):
            out["attention_mask"] = self._mask_of(batches["input_ids"])
        if self.language_model and "position_ids" in out:
            self._refuse_packed(out["position_ids"], out.get("attention_mask"))
        if side == "left":
            has_mask = "attention_mask" in out
            real = out["attention_mask"] != 0 if has_mask else batches["input_ids"].mask()
            self._allow_for_left_padding(out, real, with_positions)
        return self._by_choice(out)

    def one_row(self) -> dict[str, Any]:
        joined = {
            role: _JOINED[field.dtype]._run(field.rows)
            for role, field in self._worth_reading().items()
        }
        fields = {role: batch.values for role, batch in joined.items()}
        lengths = joined["input_ids"].lengths
        if spare := self._spare(len(fields["input_ids"])):
            # Round the length up with one more document, whose labels are all ignored.
            fields = {role: self._extended(role, values, spare) for role, values in fields.items()}
            lengths = torch.cat([lengths, lengths.new_tensor([spare])])
        return one_row(
            fields, lengths, language_model=self.language_model, refuse=self._refuse, in_place=True
        )

    def _spare(self, tokens: int) -> int:
        """The tokens to add to a padding-free row."""
        width = next((step for step in self.boundaries or (tokens,) if step >= tokens), None)
        if width is None:
            reason = f"its {tokens:,} tokens in one row are more than the last boundary"
            raise self._refuse("input_ids", [], reason, "Add a boundary, or lower the capacity.")
        return width + -width % (self.multiple_of or 1) - tokens

    def _mask_of(self, ids: PaddedBatch) -> Tensor:
        if not ids.data.is_cpu:
            return ids.mask().long()
        rows, width = self.fields["input_ids"].rows, ids.data.shape[1]
        return length_mask(rows, np.array(self.tokens.lengths), width, ids._side == "left")

    def _allow_for_left_padding(
        self, out: dict[str, Tensor], real: Tensor, with_positions: bool
    ) -> None:
        counts = real.cumsum(1)
        if with_positions and "position_ids" not in out:
            out["position_ids"] = (counts - 1).clamp_(min=0)
        if self.language_model and "labels" in out:
            # Ignore the first label, which would be predicted from padding.
            out["labels"][:, 1:].masked_fill_((real & (counts == 1))[:, 1:], IGNORED)

    def _by_choice(self, out: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self.tokens.choices:
            return out
        return {role: rows.unflatten(0, (-1, self.tokens.choices)) for role, rows in out.items()}

    def _refuse_packed(self, positions: Tensor, mask: Tensor | None) -> None:
        if mask is None or positions.shape != mask.shape:
            return
        restarts = ((positions[:, 1:] == 0) & (mask[:, 1:] != 0) & (mask[:, :-1] != 0)).any(1)
        if restarts.any():
            raise self._refuse(
                "position_ids",
                restarts.nonzero()[:, 0].tolist(),
                "a sample holds several documents, which would see each other in a padded batch",
                "Use padding_free=True.",
            )

    def _worth_reading(self) -> dict[str, TokenField]:
        """The fields, without an all-ones attention mask, which can be built from the lengths."""
        fields = dict(self.fields)
        if "attention_mask" in fields and _is_all_ones(fields["attention_mask"].rows):
            del fields["attention_mask"]
        return fields

    def _extended(self, role: str, values: Tensor, count: int) -> Tensor:
        if role == "position_ids":
            return torch.cat([values, torch.arange(count, device=values.device) + values.min()])
        value = 1 if role == "attention_mask" else self.fields[role].value
        return torch.cat([values, values.new_full((count, *values.shape[1:]), value)])

    def _refuse(self, role: str, positions: list[int], reason: str, advice: str) -> CollateError:
        rows = self.fields[role].rows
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
