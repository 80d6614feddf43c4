"""Check a source by what it yields to each of its readers."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from padcollate.structure.kinds import Kind, Sample, is_sparse, kind_of
from padcollate.structure.walk import leaves

SAMPLES_COMPARED = 16
_VALUES_COMPARED = 256

# A check, a key and a value. All readers that report a key must give it the same value. They are
# integers, so that shared memory can hold them.
Fingerprint = tuple[int, int, int]
# For a file: its first samples, and its whole order. For some first samples: who has found them.
CHECKS = SAME_START, SAME_ORDER, ONE_RANK, ONE_WORKER = range(4)

_DIFFERENT = (
    "The source gave two of its readers different {} samples. Each keeps every n-th sample of one "
    "order, so samples would be lost and repeated. Either:\n"
    "- Make it give the same samples in every process. Seed any generator or shuffle of its own, "
    "sort the files that it lists, and have it open them anew for each pass.\n"
    "- Or, if it already splits itself between workers and ranks, pass shard=False."
)
_REPEATED = (
    "shard=False says that the source splits itself, and it gave two {} the same first samples, so "
    "each would come more than once. Either:\n"
    "- Leave out shard=False, to have the samples shared out.\n"
    "- Or split the source yourself: between ranks, and between workers by get_worker_info(). "
    "To evaluate all of it on every rank, pass shuffle=False too."
)
_MESSAGES = {
    SAME_START: _DIFFERENT.format("first"),
    SAME_ORDER: _DIFFERENT.format("later"),
    ONE_RANK: _REPEATED.format("ranks"),
    ONE_WORKER: _REPEATED.format("workers"),
}


def compare(fingerprints: Iterable[Fingerprint], known: dict[tuple[int, int], int]) -> None:
    """Add them to `known`. Raise `ValueError` if the readers would not give each sample once."""
    for check, key, value in sorted(fingerprints):
        if known.setdefault((check, key), value) != value:
            raise ValueError(_MESSAGES[check])


def are_all_alike(samples: Sequence[Sample]) -> bool:
    """Samples that cannot be told apart are no evidence that two readers have the same ones."""
    return len(samples) != 1 and len({content_digest([sample]) for sample in samples}) < 2


def content_digest(samples: Sequence[Sample]) -> str:
    """A digest of a few of the samples, which is the same in any process."""
    chosen = samples[:: max(1, len(samples) // SAMPLES_COMPARED)]
    texts = [_as_text(value) for sample in chosen for _, value in leaves(sample)]
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:16]


def _as_text(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray) and not is_sparse(value):
        flat = value.reshape(-1)
        return repr(flat[:: max(1, len(flat) // _VALUES_COMPARED)].tolist())
    if isinstance(value, set | frozenset):
        return repr(sorted(map(_as_text, value)))
    if kind_of(value) is Kind.OTHER:  # its address will differ in the next run
        return re.sub(r"0x[0-9a-fA-F]+", "", repr(value))
    return repr(value)
