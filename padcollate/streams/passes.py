"""A stream's epoch, and what the workers of a plain DataLoader tell each other.

Each worker holds its own copy of the stream, so only shared memory can carry these.
"""

import contextlib
import os
from typing import Any

import torch
from torch.utils.data import get_worker_info

from padcollate._util.checks import check_int
from padcollate.streams.sightings import Sighting

# One cell holds a pass's token above the next epoch, so that one write changes both.
_EPOCH_BITS = 40
_TOKENS = 2**23 - 1
_NEXT, _CHOSEN = range(2)
# Each worker has a row for a file's head, and one for the whole of it.
_WORKERS = 256


def shared(values: torch.Tensor) -> torch.Tensor:
    with contextlib.suppress(RuntimeError):  # with no shared memory there are no workers
        values.share_memory_()
    return values


class Passes:
    """Counts epochs so that all the workers of a pass agree, whoever skipped those before it."""

    def __init__(self) -> None:
        self._cells = shared(torch.tensor([0, -1], device="cpu"))
        self._process = os.getpid()
        shape = (2 * _WORKERS, 1 + len(Sighting._fields))
        self._board = shared(torch.zeros(shape, dtype=torch.int64, device="cpu"))
        self._opened = 0
        # Whether `set_epoch` has been called since a `Loader` last began a pass.
        self.is_chosen = False

    def choose(self, epoch: int) -> None:
        self._epochs[:] = check_int("epoch", epoch, least=0)
        self.is_chosen = True

    def chosen(self) -> int | None:
        """The epoch that `set_epoch` was last given."""
        epoch = int(self._epochs[_CHOSEN])
        return None if epoch < 0 else epoch

    def new_token(self) -> int:
        """The same in every worker of one pass. 0 where there are no workers."""
        self._opened += 1
        info = get_worker_info()
        if info:
            return 1 + (info.seed - info.id + self._opened) % _TOKENS
        return 0

    def epoch(self, token: int = 0) -> int:
        """That of the pass with this token, if one of its workers has begun, or else the next."""
        owner, following = divmod(int(self._epochs[_NEXT]), 1 << _EPOCH_BITS)
        if token and owner == token:
            return following - 1
        return following

    def set_next(self, epoch: int, token: int = 0) -> None:
        self._epochs[_NEXT] = token << _EPOCH_BITS | epoch

    def post(self, key: int, worker: int, sighting: Sighting) -> None:
        """`key` tells this pass from others."""
        row = self._board[2 * (worker % _WORKERS) + (sighting.whole >= 0)]
        row[0] = 0
        row[1:] = torch.tensor(sighting, device="cpu")
        row[0] = key

    def posted(self, key: int | None = None) -> list[Sighting]:
        """Those of a pass, which by default is worker 0's latest."""
        rows = self._board.tolist()
        key = key or rows[0][0]
        return [Sighting(*row[1:]) for row in rows if key and row[0] == key]

    @property
    def _epochs(self) -> torch.Tensor:
        """Ranks that one process has started with its stream must each count for themselves."""
        if self._process != os.getpid() and get_worker_info() is None:
            self._process = os.getpid()
            self._cells, self._board = shared(self._cells.clone()), shared(self._board.clone())
        return self._cells

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        shared(self._cells)
        shared(self._board)
