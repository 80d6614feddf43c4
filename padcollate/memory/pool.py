"""The worker's side of shared-memory reuse: which buffer an output gets, and when one is freed.

Fresh shared memory costs ten times as much to map, fault in and unmap as to fill. A buffer is
reused once both the worker and the receiver have dropped everything that points into it.
"""

import math
import multiprocessing.util
import operator
import os
import sys
import threading
import time
from collections.abc import Hashable
from typing import Any

from torch.utils.data import get_worker_info

from padcollate.memory import channel, receive, reducer
from padcollate.memory.segment import (
    Lease,
    Segment,
    file_size,
    free_shared_bytes,
    is_affordable,
    nameless_file,
    populate,
)

# A number of batches. A buffer that the user holds for longer is never reused. It is also the
# window over which a field's need for buffers is measured.
_WINDOW = 8
# A field in use keeps one more buffer than it needed, and at least this many.
_ALWAYS_KEPT = 4
# A buffer is freed after this many batches in which no output would have filled half of it.
_OVERSIZED_BATCHES = 4 * _WINDOW
_MOST_BUFFERS = 128
# A loader's buffers leave this many times their own size free, for other users of /dev/shm.
_RESERVE = 2
# A worker with nothing to do frees its spare buffers after this long. It waits longer while one of
# its batches is still unread, since among many workers each one's turn comes seldom.
_IDLE_SECONDS, _PAUSED_SECONDS = 5.0, 30.0
# A field that has outgrown one buffer will probably grow again.
_HEADROOM = 1.25
# How fast other processes may fill /dev/shm, in bytes per second, and the shortest and longest time
# between checks, in seconds.
_FILL_RATE, _SOONEST, _LATEST = 4e9, 0.004, 0.25
# After the worker's queue has been flushed, which has priority -5.
_EXIT_PRIORITY = -10
_CAPACITY = operator.attrgetter("capacity")

# The field whose buffers carry copies of small tensors. They are kept outside /dev/shm, which is
# often small, so that they never take room that a large output needs.
COPIES = object()


class _Buffer:
    def __init__(self, capacity: int, *, in_shared_folder: bool) -> None:
        size = file_size(capacity)
        self.segment = Segment(nameless_file(size, in_shared_folder=in_shared_folder))
        self.in_shared_folder = in_shared_folder
        if in_shared_folder:  # a block of copies is mostly left empty
            populate(self.segment.address, capacity)
        self.key = os.urandom(16)
        self.capacity, self.header = self.segment.capacity, self.segment.header
        self.is_lent = False
        self.used = self.age = self.oversized_for = 0

    @property
    def is_spare(self) -> bool:
        header = self.header
        return not self.is_lent and header.released == header.sent and not header.retired

    @property
    def is_in_transit(self) -> bool:
        return bool(self.header.opened != self.header.sent)

    def retire(self) -> None:
        if self.is_spare:
            self.used = 0
        self.header.retired = 1
        self.segment.free_pages(self.used)


class Loan(Lease):
    """A worker's lease on one of its own buffers."""

    def __init__(self, buffer: _Buffer, size: int, address: str) -> None:
        super().__init__(buffer.segment, size)
        buffer.is_lent, buffer.used, buffer.age = True, size, 0
        self._buffer, self._address = buffer, address
        self._is_sent = False

    def ticket(self) -> tuple[Any, ...] | None:
        """Arguments for `receive.open_reused`. A buffer has one receiver, so this works once."""
        pool, buffer = _pool, self._buffer
        if pool is None or self.crossed_fork:
            return None
        with pool.lock:
            if buffer.header.retired or self._is_sent:
                return None
            self._is_sent = True
            pool.has_sent = pool.has_ever_sent = True
            buffer.header.sent = number = buffer.header.sent + 1
        return self._address, buffer.key, number, buffer.used

    def reduce_once(self) -> tuple[Any, ...] | None:
        ticket = self.ticket()
        if ticket is None:
            return None
        return (receive.reused_storage, ticket)

    def end(self) -> None:
        self._buffer.is_lent = False


class Pool:
    """Used by three threads: the worker's own, its queue's, and the server's."""

    def __init__(self, workers: int) -> None:
        self.lock = threading.RLock()
        # Whether a buffer has gone through a queue since the buffers last aged.
        self.has_sent = self.has_ever_sent = False
        self._workers = workers
        self._fields: dict[Hashable, list[_Buffer]] = {}
        self._batches = 0
        self._last_lent = time.monotonic()
        # The most buffers that each field has had in use at once, in this window.
        self._needs: dict[Hashable, int] = {}
        self._server = channel.Server(self)
        multiprocessing.util.Finalize(None, self._close, exitpriority=_EXIT_PRIORITY)

    def lend(self, field: Hashable, size: int) -> Loan | None:
        """Lend a buffer, or return None if memory or file descriptors are too scarce."""
        with self.lock:
            self._last_lent = time.monotonic()
            best, outgrown = self._choose(field, size)
            if best is None:
                self._remove_retired()  # first, so that the old and the new are never both mapped
                best = self._add(field, int(size * _HEADROOM) if outgrown else size)
            if best is None:
                return None
            return Loan(best, size, self._server.address)

    def age(self) -> None:
        with self.lock:
            self.has_sent = False
            self._batches += 1
            is_window_over = self._batches % _WINDOW == 0
            # Nobody can hold a buffer of copies, so small batches are spared the time.
            if not is_window_over and all(field is COPIES for field in self._fields):
                return
            for buffer in self._buffers():
                buffer.age += not (buffer.is_spare or buffer.is_in_transit)
                buffer.oversized_for += 1
                if buffer.age > _WINDOW or buffer.oversized_for > _OVERSIZED_BATCHES:
                    buffer.retire()
            if is_window_over:
                self._retire_surplus()
            self._remove_retired()

    def descriptor(self, key: bytes) -> int | None:
        with self.lock:
            sent = (buffer for buffer in self._buffers() if buffer.is_in_transit)
            return next((buffer.segment.descriptor for buffer in sent if buffer.key == key), None)

    def give_up(self) -> None:
        """Free all memory that is not in use. The rest is freed with the batches that use it."""
        with self.lock:
            for buffer in self._buffers():
                buffer.retire()
            self._remove_retired()

    def trim(self) -> float:
        """Free the spare buffers if the worker is idle, or if /dev/shm is filling up.

        Returns the seconds until the next call.
        """
        with self.lock:
            is_idle, margin = self._is_idle(), self._margin(0)
            for buffer in self._buffers():
                if buffer.is_spare and (is_idle or (margin < 0 and buffer.in_shared_folder)):
                    buffer.retire()
            self._remove_retired()
            return min(max(margin / _FILL_RATE, _SOONEST), _LATEST)

    def close_inherited(self) -> None:
        self._fields.clear()
        self._server.close_inherited()

    def _buffers(self) -> list[_Buffer]:
        return [buffer for buffers in self._fields.values() for buffer in buffers]

    def _choose(self, field: Hashable, size: int) -> tuple[_Buffer | None, bool]:
        """The smallest spare buffer that fits, and whether one that does not was retired."""
        buffers = self._fields.get(field, ())
        spares = [buffer for buffer in buffers if buffer.is_spare]
        self._needs[field] = max(self._needs.get(field, 0), len(buffers) - len(spares) + 1)
        for buffer in buffers:
            if 2 * size >= buffer.capacity:
                buffer.oversized_for = 0
        fitting = [buffer for buffer in spares if buffer.capacity >= size]
        if fitting or not spares:
            return min(fitting, key=_CAPACITY, default=None), False
        # One is replaced, so a field never has more buffers than were in use at once.
        min(spares, key=_CAPACITY).retire()
        return None, True

    def _retire_surplus(self) -> None:
        for field, buffers in self._fields.items():
            wanted = max(self._needs[field] + 1, _ALWAYS_KEPT) if field in self._needs else 0
            spares = sorted((buffer for buffer in buffers if buffer.is_spare), key=_CAPACITY)
            for buffer in spares[: max(0, len(buffers) - wanted)]:
                buffer.retire()
        self._needs.clear()

    def _is_idle(self) -> bool:
        is_in_epoch = any(buffer.is_in_transit for buffer in self._buffers())
        patience = _PAUSED_SECONDS if is_in_epoch else _IDLE_SECONDS
        return time.monotonic() - self._last_lent > patience

    def _margin(self, more: int) -> float:
        """The free bytes in /dev/shm beyond the reserve, with a new buffer of `more`."""
        wanted = more + sum(b.capacity for b in self._buffers() if b.in_shared_folder)
        free = free_shared_bytes() if wanted else None
        if free is None:
            return math.inf
        return free - more - _RESERVE * self._workers * wanted

    def _add(self, field: Hashable, capacity: int) -> _Buffer | None:
        in_shared_folder = field is not COPIES
        if len(self._fields.get(field, ())) >= _MOST_BUFFERS:
            return None
        if in_shared_folder and self._margin(capacity) < 0:
            return None
        try:
            buffer = _Buffer(capacity, in_shared_folder=in_shared_folder)
        except OSError:
            return None
        if not is_affordable(buffer.segment.descriptor):
            return None
        self._fields.setdefault(field, []).append(buffer)
        return buffer

    def _remove_retired(self) -> None:
        gone = [b for b in self._buffers() if b.header.retired and not b.is_in_transit]
        if gone:
            for buffer in gone:
                buffer.retire()
            kept = {f: [b for b in each if b not in gone] for f, each in self._fields.items()}
            self._fields = {field: buffers for field, buffers in kept.items() if buffers}
            self._server.notify()

    def _close(self) -> None:
        self.give_up()
        self._server.hang_up()


_pool: Pool | None = None
_starting = threading.Lock()


def count_batch(*, is_complete: bool) -> None:
    """Age the buffers once for each batch that is sent, however often this is called.

    Where the user's function sends no buffer at all, each complete batch counts.
    """
    if _pool is not None and (_pool.has_sent or (is_complete and not _pool.has_ever_sent)):
        _pool.age()


def lend(field: Hashable, size: int) -> Loan | None:
    """A buffer from this worker's pool, or None where memory is not reused."""
    pool = _pool or _start_pool()
    if pool is None:
        return None
    return pool.lend(field, size)


def _start_pool() -> Pool | None:
    global _pool
    if sys.platform != "linux" or os.environ.get("PADCOLLATE_REUSE_MEMORY") == "0":
        return None
    if (worker := get_worker_info()) is not None:
        with _starting:
            try:
                _pool = _pool or Pool(worker.num_workers)
            except (OSError, RuntimeError):  # no socket or thread is available
                return None
            reducer.install()
    return _pool


def give_up_spares() -> None:
    """Free what can be freed, here and in every other worker."""
    if _pool is not None:
        _pool.give_up()
    channel.ask_all_to_give_up()


def _forget_inherited() -> None:
    global _pool, _starting
    if _pool is not None:
        _pool.close_inherited()
    _pool, _starting = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_inherited)
