"""What a stream's workers remember from one pass to the next, and tell each other.

Each worker holds its own copy of the stream, so only shared memory can carry this.
"""

import contextlib
from typing import Any

import torch
from torch.utils.data import get_worker_info

# A cell holds a pass's token above a number, so that one write changes both.
_NUMBER_BITS = 40
_TOKENS = 2**23 - 1
WORKER_SLOTS = 512
# The cells: three by name, then each worker's last token, then a flag for each part of the source.
_PASS, _TOTAL, _SPENT, _WORKERS = range(4)
_PARTS = _WORKERS + WORKER_SLOTS


def shared(values: torch.Tensor) -> torch.Tensor:
    with contextlib.suppress(RuntimeError):  # with no shared memory there are no workers
        values.share_memory_()
    return values


class Passes:
    """Counts passes so that all the workers of one agree, whoever ran or skipped those before."""

    def __init__(self, parts: int) -> None:
        self._cells = shared(torch.zeros(_PARTS + parts, dtype=torch.int64, device="cpu"))
        self._opened = 0

    def new_token(self) -> int:
        """The same in every worker of one pass. 0 where there are no workers."""
        self._opened += 1
        info = get_worker_info()
        return 1 + (info.seed - info.id + self._opened) % _TOKENS if info else 0

    def number(self, token: int) -> int:
        """Which pass this is, from 0."""
        owner, begun = divmod(int(self._cells[_PASS]), 1 << _NUMBER_BITS)
        return begun - 1 if token and owner == token else begun

    def begin(self, token: int, number: int) -> None:
        self._cells[_PASS] = token << _NUMBER_BITS | number + 1

    def is_repeat(self, token: int, worker: int) -> bool:
        """Whether this worker's last pass had the same token, as when a program reseeds torch."""
        cell = _WORKERS + worker % WORKER_SLOTS
        last, self._cells[cell] = int(self._cells[cell]), token
        return bool(token) and last == token

    def spend(self) -> bool:
        """Note that the source has been read. Gives whether it had been already."""
        was_spent = bool(self._cells[_SPENT])
        self._cells[_SPENT] = 1
        return was_spent

    def note_samples(self, part: int) -> None:
        self._cells[_PARTS + part : _PARTS + part + 1] = 1

    def had_samples(self, part: int) -> bool:
        return bool(self._cells[_PARTS + part : _PARTS + part + 1].any())

    def other_total(self, token: int, total: int) -> int:
        """How many samples the last worker of this pass to finish found, or else `total`."""
        owner, other = divmod(int(self._cells[_TOTAL]), 1 << _NUMBER_BITS)
        self._cells[_TOTAL] = token << _NUMBER_BITS | total
        return other if owner == token else total

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        shared(self._cells)
