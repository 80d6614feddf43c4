"""Check a source by what it yields to each of its readers."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from padcollate.structure.kinds import Kind, Sample, is_sparse, kind_of
from padcollate.structure.walk import leaves

SAMPLES_COMPARED = 16
_VALUES_COMPARED = 256

_ONE_ORDER = (
    "Each keeps every n-th sample of one order, so samples would be lost and repeated. Either:\n"
    "- Make it give the same samples in every process. Seed any generator or shuffle of its own, "
    "sort the files that it lists, and have it open them anew for each pass.\n"
    "- Or, if it already splits itself between workers and ranks, pass shard=False."
)


class Sighting(NamedTuple):
    """What one reader has found in a file. All are integers, so that shared memory can hold it."""

    # The rank whose own source this is, or -1.
    owner: int
    file: int
    # A digest of the first samples, and one of some samples throughout. Each may be -1.
    head: int
    whole: int
    # Whether another rank, or another worker, can have those samples only by mistake.
    is_unique_to_rank: bool
    is_unique_to_worker: bool


class Sightings:
    """Those of all the readers of one pass."""

    def __init__(self) -> None:
        self._heads: dict[tuple[int, int], int] = {}
        self._wholes: dict[tuple[int, int], int] = {}
        self._finders: dict[int, tuple[int, int]] = {}

    def add(self, sightings: Iterable[Sighting]) -> None:
        """Raise `ValueError` if the readers do not give each sample once between them."""
        for seen in sightings:
            file = (seen.owner, seen.file)
            if seen.head >= 0 and self._heads.setdefault(file, seen.head) != seen.head:
                raise ValueError(
                    f"The source gave two of its readers different first samples. {_ONE_ORDER}"
                )
            if seen.whole >= 0 and self._wholes.setdefault(file, seen.whole) != seen.whole:
                raise ValueError(
                    f"The source gave two of its readers different later samples. {_ONE_ORDER}"
                )
            if seen.is_unique_to_rank:
                other = self._finders.setdefault(seen.head, file)
                if other[0] != seen.owner:
                    raise ValueError(_repeated("ranks"))
                if other != file and seen.is_unique_to_worker:
                    raise ValueError(_repeated("workers"))


def _repeated(readers: str) -> str:
    return (
        f"shard=False says that the source splits itself, and it gave two {readers} the same first "
        "samples, so each would come more than once. Either:\n"
        "- Leave out shard=False, to have the samples shared out.\n"
        "- Or split the source yourself: between ranks, and between workers by get_worker_info(). "
        "To evaluate all of it on every rank, pass shuffle=False too."
    )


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
