"""Take samples from a share's parts in turn, and say at any time what is left of them."""

import bisect
import contextlib
import zlib
from collections import deque
from collections.abc import Callable, Container, Sequence
from typing import Any

from padcollate._util.generators import hashed
from padcollate.streams.chunks import OpenFile
from padcollate.streams.shares import Part, Share
from padcollate.streams.sightings import SAMPLES_COMPARED, Sighting, are_all_alike, content_digest
from padcollate.streams.source import START_ANEW, Source
from padcollate.structure.kinds import Sample

# A bookmark is left after so many of a reader's chunks.
_BOOKMARK_SPACING = 8
_FILES_COMPARED = 8


def changed_error(what: str) -> ValueError:
    return ValueError(
        f"{what} gives other samples than when the state was saved. To resume, a source must give "
        "the same samples in the same order for the same epoch. Put it back as it was, seed any "
        f"generator of its own, and let it keep nothing from one pass to the next, such as a list "
        f"that it shuffles in place. Or {START_ANEW}"
    )


class Cursor:
    """Keeps `interleave` parts open. When one ends, the next takes its turn."""

    def __init__(self, source: Source, share: Share, length_fn: Callable[[Sample], float]) -> None:
        self.source = source
        self.layout = share.layout
        self.length_fn = length_fn
        # What the readers must compare, for the caller to take away.
        self.sightings: list[Sighting] = []
        self._closed = [PartReader(self, part) for part in share.closed]
        self._waiting = deque(PartReader(self, part) for part in share.parts)
        self._queue = deque(share.queue)
        self._open: deque[PartReader] = deque()
        while len(self._open) < share.interleave and (self._waiting or self._queue):
            self._open.append(self._next_part())
        # How many more heads of files that it reads alone are to be compared.
        self.heads_wanted = 0 if share.buffers else _FILES_COMPARED

    def take(self, count: int, turn: int) -> tuple[list[Sample], list[int], list[int]]:
        """The next samples, with their files and indices. Fewer than `count` means the end."""
        samples: list[Sample] = []
        files: list[int] = []
        indices: list[int] = []
        while len(samples) < count and self._open:
            part = self._open[0]
            wanted = count - len(samples)
            found, numbers = part.take(min(wanted, turn) if len(self._open) > 1 else wanted)
            samples += found
            indices += numbers
            files += [part.file] * len(found)
            if found:
                self._open.rotate(-1)
                continue
            self._closed.append(self._open.popleft())
            if self._waiting or self._queue:
                self._open.appendleft(self._next_part())
        return samples, files, indices

    def take_again(
        self, files: Sequence[int], indices: Sequence[int], finished: Container[int]
    ) -> list[Sample]:
        """The samples of a saved buffer, before any others. Those of `finished` files are None."""
        wanted: dict[int, list[int]] = {}
        for file, index in sorted(zip(files, indices)):
            wanted.setdefault(file, []).append(index)
        found = {}
        for part in (*self._closed, *self._open):
            numbers = [] if part.file in finished else wanted.get(part.file, [])
            part.put_back(numbers)
            samples, _ = part.take(len(numbers))
            found[part.file] = dict(zip(numbers, samples))
        return [found[file].get(index) for file, index in zip(files, indices)]

    def has_ended(self) -> bool:
        has_more = [part.has_more() for part in self._open if part.is_begun or len(self._open) == 1]
        is_known = len(has_more) == len(self._open) and not (self._waiting or self._queue)
        return is_known and not any(has_more)

    def left(self, files: Sequence[int], indices: Sequence[int]) -> dict[str, Any]:
        """A share's `parts`, `closed` and `queue`, given the samples that the buffer holds."""
        oldest: dict[int, int] = {}
        if any(part.bookmarks for part in (*self._closed, *self._open)):
            oldest = dict(sorted(zip(files, indices), reverse=True))
        in_buffer = set(files)
        self._closed = [part for part in self._closed if part.file in in_buffer or part.is_shared]
        return {
            "parts": [part.left(oldest.get(part.file)) for part in (*self._open, *self._waiting)],
            "closed": [part.left(oldest.get(part.file)) for part in self._closed],
            "queue": self._queue,
        }

    def close(self) -> None:
        """Let go of the open files now, since the parts refer back to this."""
        self._open.clear()
        self._closed.clear()

    def _next_part(self) -> "PartReader":
        if self._waiting:
            return self._waiting.popleft()
        return PartReader(self, Part(self._queue.popleft()))


class PartReader:
    """Keeps those of a file's samples that are this part's, and checks that it has not changed."""

    def __init__(self, cursor: Cursor, part: Part) -> None:
        self._cursor = cursor
        self._source = cursor.source
        self._layout = cursor.layout
        self._part = part
        self.file = part.file
        self.is_shared = part.step > 1
        self.bookmarks = [part.bookmark] if part.bookmark else []
        self._earlier = list(part.earlier)
        self._opened: OpenFile | None = None
        # Of a shared file that is read from its start. Two orders may begin alike by chance.
        self._checksum: int | None = None
        # The samples that have been read and not yet taken, with their indices.
        self._samples: list[Sample] = []
        self._indices: list[int] = []

    @property
    def is_begun(self) -> bool:
        return self._part.head is not None

    def take(self, count: int) -> tuple[list[Sample], list[int]]:
        while len(self._samples) < count and (self._earlier or not self._part.is_at_end):
            self._read_on()
        taken = self._samples[:count], self._indices[:count]
        del self._samples[:count], self._indices[:count]
        return taken

    def has_more(self) -> bool:
        while not (self._samples or self._earlier or self._part.is_at_end):
            self._read_on()
        return bool(self._samples or self._earlier)

    def put_back(self, indices: list[int]) -> None:
        self._earlier[:0] = indices

    def left(self, oldest: int | None) -> Part:
        """`oldest` is the first of its samples that a resume would have to find again."""
        earlier = self._indices + self._earlier
        needed = next(iter(earlier), self._part.start) if oldest is None else oldest
        usable = sum(bookmark.offset <= needed for bookmark in self.bookmarks)
        del self.bookmarks[: max(0, usable - 1)]
        return self._part._replace(earlier=earlier, bookmark=self.bookmarks[0] if usable else None)

    def _read_on(self) -> None:
        if self._opened is None:
            self._opened = self._open()
            chunk, self._opened.first_chunk = self._opened.first_chunk, []
        else:
            spacing = _BOOKMARK_SPACING * self._layout.chunk * self._part.step
            chunk, bookmark = self._opened.read(with_bookmark=self._opened.offset % spacing == 0)
            self.bookmarks += [bookmark] if bookmark else []
        start, end = self._opened.offset - len(chunk), self._opened.offset
        is_short = len(chunk) < self._layout.chunk

        self._check_order(chunk, start, is_short)
        self._keep_own(chunk, start)
        if is_short and (self._earlier or end < self._part.start):
            raise changed_error(self._source.name(self.file))
        if not self._part.is_at_end:
            self._part = self._part._replace(start=max(self._part.start, end), is_at_end=is_short)
        if self._part.is_at_end and not self._earlier:
            # A source that keeps its own place would start the next pass from where it was left.
            while len(chunk) == self._layout.chunk and not self._source.has_files:
                chunk, _ = self._opened.read()
            self._opened = None

    def _keep_own(self, chunk: list[Sample], start: int) -> None:
        end = start + len(chunk)
        count = bisect.bisect_left(self._earlier, end)
        self._samples += [chunk[index - start] for index in self._earlier[:count]]
        self._indices += self._earlier[:count]
        del self._earlier[:count]
        if not self._part.is_at_end:
            later = self._part.indices(start, end)
            self._samples += chunk[later.start - start :: self._part.step]
            self._indices += later

    def _open(self) -> OpenFile:
        needed = next(iter(self._earlier), self._part.start)
        if self.bookmarks and self.bookmarks[0].offset <= needed:
            # A source's own state is only a shortcut, and may fail in any way.
            with contextlib.suppress(Exception):
                opened = OpenFile(self._source, self._layout, self.file, self.bookmarks[0])
                found = content_digest(opened.first_chunk[:SAMPLES_COMPARED])
                if found == self.bookmarks[0].digest:
                    return opened
        self.bookmarks = []
        self._checksum = 0 if self.is_shared and not self._layout.is_old else None
        opened = OpenFile(self._source, self._layout, self.file, None)
        first = opened.first_chunk[:SAMPLES_COMPARED]
        head = self._head(first)
        if self._part.head not in (None, head):
            raise changed_error(self._source.name(self.file))
        self._part = self._part._replace(head=head)
        self._cursor.heads_wanted -= 1
        if self.is_shared or self._cursor.heads_wanted >= 0:
            self._report(first, whole=-1)
        return opened

    def _check_order(self, chunk: list[Sample], start: int, is_last: bool) -> None:
        """Against that of the other readers, and against that before a resume."""
        part, end = self._part, start + len(chunk)
        if self._checksum is not None:
            some = "" if self._source.is_container else content_digest(chunk[::SAMPLES_COMPARED])
            self._checksum = zlib.crc32(f"{end}{some}".encode(), self._checksum)
            if is_last:
                self._report([], whole=self._checksum)
        if chunk and end >= part.start and not self._source.has_files and not self._layout.is_old:
            tail = content_digest(chunk[-1:])
            if end == part.start and part.tail not in (None, tail):
                raise changed_error(self._source.name(self.file))
            self._part = part._replace(tail=tail)

    def _head(self, first: list[Sample]) -> str:
        """For a file on disk, lengths that vary show the order. Its samples may hold its path."""
        checksum = self._source.first_bytes(self.file)
        lengths = [] if checksum is None else [float(self._cursor.length_fn(s)) for s in first]
        return hashed(checksum, lengths).hex() if len(set(lengths)) > 2 else content_digest(first)

    def _report(self, first: list[Sample], whole: int) -> None:
        owner = self._layout.owner
        if owner is None and not self.is_shared:
            return
        head = int(content_digest(first)[:15], 16) if whole < 0 else -1
        is_unique = owner is not None and not self._layout.is_old and not are_all_alike(first)
        splits_itself = self._layout.workers > 1 and not self._source.is_table
        owner = -1 if owner is None else owner
        sighting = Sighting(owner, self.file, head, whole, is_unique, splits_itself)
        self._cursor.sightings.append(sighting)
