"""Concatenate documents into one row, with the inputs that keep them separate in the model."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from padcollate.errors import CollateError
from padcollate.memory.allocate import allocate
from padcollate.memory.views import numpy_view
from padcollate.results.base import running_total

IGNORED = -100

# Makes the error for a field, the batch positions at fault, the reason and the advice.
Refusal = Callable[[str, list[int], str, str], CollateError]


def one_row(
    fields: dict[str, Tensor],
    lengths: Tensor,
    *,
    language_model: bool,
    refuse: Refusal,
    in_place: bool = False,
) -> dict[str, Any]:
    """`fields` hold an entry for each token of samples of these `lengths`, joined on axis 0.

    `in_place` allows their tensors to be changed.
    """
    fields = dict(fields)
    if not len(next(iter(fields.values()))):
        raise CollateError("Every sample in this batch is empty, and a model needs a token.")
    mask = fields.pop("attention_mask", None)
    if mask is not None and not mask.all():
        raise refuse(
            "attention_mask",
            _owners(mask == 0, lengths),
            "a padding-free row has no mask, and this one hides some tokens",
            "Tokenize with padding=False.",
        )
    if "position_ids" in fields:
        lengths = _documents(fields["position_ids"], lengths, refuse)
    sizes = [size for size in lengths.tolist() if size]
    longest, device = max(sizes), lengths.device
    # NumPy does these small steps several times faster than torch.
    starts = np.fromiter(accumulate(sizes, initial=0), np.int64)
    bounds = torch.from_numpy(starts).to(device, torch.int32)
    numbers = np.arange(len(sizes), dtype=np.int32)
    documents = torch.from_numpy(numbers.repeat(sizes)).to(device, copy=True)
    if "position_ids" not in fields:
        fields["position_ids"] = _positions(sizes).to(device)
    if language_model and "labels" in fields:
        # Ignore each document's first label, which would be predicted from the previous document.
        labels = fields["labels"] if in_place else fields["labels"].clone()
        fields["labels"] = labels = signed(labels)
        labels.index_fill_(0, torch.from_numpy(starts[:-1]).to(device), IGNORED)
    return {key: value[None] for key, value in fields.items()} | {
        "seq_idx": documents[None],
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
        # With a cache, transformers would not look for documents in the positions.
        "use_cache": False,
    }


def _positions(sizes: list[int]) -> Tensor:
    steps, out = np.arange(max(sizes)), allocate((sum(sizes),), torch.int64, field="position_ids")
    np.concatenate([steps[:size] for size in sizes], out=numpy_view(out))
    return out


def signed(labels: Tensor) -> Tensor:
    """The labels in a dtype that can hold `IGNORED`."""
    return labels if labels.is_floating_point() else labels.long()


def _documents(positions: Tensor, lengths: Tensor, refuse: Refusal) -> Tensor:
    """The lengths of the documents. A sample that was packed beforehand holds several."""
    positions = positions.long()
    firsts = positions == positions.min()
    follows = positions.diff(prepend=positions[:1]) == 1
    follows[running_total(lengths)[:-1][lengths > 0]] = False
    if not (firsts | follows).all():
        raise refuse(
            "position_ids",
            _owners(~(firsts | follows), lengths),
            "a model finds documents by their positions, which must start from the same number in "
            "each and rise by 1",
            "Leave position_ids out, and they will be generated.",
        )
    starts = firsts.nonzero()[:, 0]
    return starts.diff(append=starts.new_tensor([len(positions)]))


def _owners(marked: Tensor, lengths: Tensor) -> list[int]:
    """The samples that have a marked token."""
    return sorted(set(torch.repeat_interleave(lengths)[marked].tolist()))
