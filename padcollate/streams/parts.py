"""Read a worker's share of one file, or of the whole source, from any offset."""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from padcollate.streams.bookmarks import Bookmark, Bookmarks, Position
from padcollate.streams.worker_view import WorkerView
from padcollate.structure.kinds import Sample


class OpenPart(NamedTuple):
    samples: Iterator[Sample]
    # The object whose `state_dict()` follows `samples`, or None.
    stateful: Any


class Part(NamedTuple):
    """A worker's share of one file, or of the whole source."""

    # Its place in the order in which the worker opens its parts.
    number: int
    open: Callable[[Bookmark | None], OpenPart]
    # The same for all who share the part, so that a source that shuffles by it loses nothing.
    seed: int


class PartReader:
    """Opens its part at the first read, and leaves bookmarks as it goes."""

    def __init__(self, part: Part, view: WorkerView, bookmarks: Bookmarks) -> None:
        self._part = part
        self._view = view
        self._bookmarks = bookmarks
        self._offset = 0
        self._samples: Iterator[Sample] | None = None
        self._stateful: Any = None
        self._seconds_to_open = self._seconds_to_close = 0.0

    @property
    def position(self) -> Position:
        return self._part.number, self._offset

    def read(self, most: int) -> list[Sample]:
        """The next samples, as far as the next bookmark. An empty list means the end."""
        spacing = self._bookmarks.spacing
        count = min(most, spacing - self._offset % spacing)
        try:
            with self._view.shown(self._part.seed):
                samples = self._take(count)
        except AttributeError as error:
            if not self._view.adapt_to(error):
                raise
            self._samples = None
            return self.read(most)
        self._offset += len(samples)
        is_due = len(samples) == count and self._offset % spacing == 0
        if is_due and self._stateful is not None:
            self._leave_bookmark()
        return samples

    def skip_to(self, offset: int) -> None:
        """Go forward, by reading on or by opening the part again at a bookmark.

        Jumping may cost more: `datasets` scans its file again, maps a whole batch again, and may
        sleep as it closes. So read on for as long as the last jump took, and only then jump.
        """
        bookmark = self._bookmarks.before((self._part.number, offset))
        deadline = time.perf_counter() + self._seconds_to_open + self._seconds_to_close
        with self._view.shown(self._part.seed):
            while self._samples is not None and self._offset < offset:
                if bookmark and bookmark.offset > self._offset and time.perf_counter() > deadline:
                    self._close()
                else:
                    next(self._samples, None)
                    self._offset += 1
        self._offset = offset

    def _take(self, count: int) -> list[Sample]:
        if self._samples is not None:
            return list(islice(self._samples, count))
        start = time.perf_counter()
        bookmark = self._bookmarks.before(self.position)
        samples, self._stateful = self._part.open(bookmark)
        already_read = bookmark.offset if bookmark else 0
        self._samples = islice(samples, self._offset - already_read, None)
        first = list(islice(self._samples, count))
        self._seconds_to_open = time.perf_counter() - start
        return first

    def _close(self) -> None:
        start = time.perf_counter()
        self._samples = None
        self._seconds_to_close = time.perf_counter() - start

    def _leave_bookmark(self) -> None:
        with self._view.shown(self._part.seed):
            if not self._bookmarks.add(self.position, self._stateful):
                self._stateful = None
