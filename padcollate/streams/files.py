"""Take samples from a share's files in turn, and say at any time what is left of them.

An `OpenFile` gives chunks, a `PartReader` keeps one reader's samples of those, and the `Cursor`
takes from its parts in turn.
"""

import bisect
import contextlib
import json
import zlib
from collections import deque
from collections.abc import Iterator, Sequence, Sized
from itertools import islice
from typing import Any

from padcollate._util.generators import (
    KeptGenerators,
    hashed,
    reseed_untouched,
    seeds_for,
    start_generators,
)
from padcollate.streams import fingerprints
from padcollate.streams.fingerprints import SAMPLES_COMPARED, Fingerprint, content_digest
from padcollate.streams.shares import Bookmark, Part, Share, SourceLayout
from padcollate.streams.source import Source, can_restore_itself, changed_error
from padcollate.structure.kinds import Sample

# A bookmark is left after so many of a reader's chunks.
_BOOKMARK_SPACING = 8
_LONGEST_STATE = 100_000
# Of the files that a reader has to itself, the first so many are compared with other readers'.
_FILES_COMPARED = 8


class OpenFile:
    """Reads one file in chunks, from its start or from a bookmark.

    Each file has the global generators to itself, seeded as it is opened. So a source that draws
    from them gives every reader the same samples, and gives them again after a resume.
    """

    def __init__(
        self, source: Source, layout: SourceLayout, file: int, bookmark: Bookmark | None
    ) -> None:
        self._source = source
        self._layout = layout
        self._file = file
        # As the last chunk left them. An epoch of an earlier release seeds nothing.
        self._generators: KeptGenerators | None = None
        # The latest chunk, which is short at the file's end, and the index of its first sample.
        self.chunk: list[Sample] = []
        self.start = bookmark.offset if bookmark else 0

        # A source that splits itself may first shuffle its files, and all its pieces must do that
        # alike. From its first sample on, each piece draws its own numbers.
        starts_alike = source.splits_itself(layout) and not layout.is_old
        own_seeds = seeds_for(hashed(layout.seed, layout.owner), file)
        first_seeds = seeds_for(hashed(layout.seed), 0) if starts_alike else own_seeds
        if not layout.is_old:
            start_generators(first_seeds)
        with self._reading():
            items = source.samples(layout, file, bookmark and json.loads(bookmark.state))
            self._samples = iter(items)
            self.chunk += islice(self._samples, 1)
            if starts_alike:
                reseed_untouched(first_seeds, own_seeds)
            if self.chunk:
                self.chunk += islice(self._samples, layout.chunk - 1)
        # The object whose `state_dict()` follows the samples, or None.
        self._stateful: Any = items if can_restore_itself(items) and not layout.is_old else None

        # A piece of a source that splits itself may well be empty in one epoch alone.
        is_whole = not layout.workers and layout.nodes < 2
        if is_whole and not bookmark and not isinstance(items, Sized):
            source.check_not_spent(file, is_empty=not self.chunk)

    @property
    def end(self) -> int:
        return self.start + len(self.chunk)

    @property
    def is_at_end(self) -> bool:
        return len(self.chunk) < self._layout.chunk

    def advance(self, *, with_bookmark: bool = False) -> Bookmark | None:
        """Read the next chunk. Return a bookmark before it, if one is wanted and can be had."""
        self.start = self.end
        with self._reading():
            state = self._state() if with_bookmark and self._stateful is not None else None
            self.chunk = list(islice(self._samples, self._layout.chunk))
        if state is None or len(self.chunk) < SAMPLES_COMPARED:
            return None
        return Bookmark(self.start, state, self.digest())

    def digest(self) -> str:
        """Of the chunk's first samples, and of the generators, which a source's state lacks."""
        assert self._generators is not None
        return content_digest(self.chunk[:SAMPLES_COMPARED]) + self._generators.digest().hex()

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        if self._generators is not None:
            self._generators.restore()
        with self._source.shown_worker(self._layout, self._file):
            yield
        if not self._layout.is_old:
            self._generators = KeptGenerators()

    def _state(self) -> str | None:
        """The source's state as JSON, if that is small."""
        # Some sources' state_dict takes arguments, and some only raise.
        with contextlib.suppress(Exception):
            state = json.dumps(self._stateful.state_dict(), default=lambda array: array.tolist())
            if len(state) <= _LONGEST_STATE:
                return state
        self._stateful = None
        return None


class PartReader:
    """Keeps those of a file's samples that are this part's, and checks that it has not changed."""

    def __init__(
        self, source: Source, layout: SourceLayout, part: Part, found: list[Fingerprint]
    ) -> None:
        """What other readers must compare is added to `found`."""
        self._source = source
        self._layout = layout
        self._found = found
        self.part = part
        self.bookmarks = [part.bookmark] if part.bookmark else []
        # The indices before `part.start` that are still to be read.
        self.earlier = list(part.earlier)
        self._opened: OpenFile | None = None
        # Of a shared file that is read from its start. Two orders may begin alike by chance.
        self._checksum: int | None = None
        # The samples that have been read and not yet taken, with their indices.
        self._samples: list[Sample] = []
        self._indices: list[int] = []

    def take(self, count: int) -> tuple[list[Sample], list[int]]:
        while len(self._samples) < count and not self._is_all_read():
            self._read_chunk()
        taken = self._samples[:count], self._indices[:count]
        del self._samples[:count], self._indices[:count]
        return taken

    def has_more(self) -> bool:
        while not (self._samples or self.earlier or self.part.is_at_end):
            self._read_chunk()
        return bool(self._samples or self.earlier)

    def left(self, oldest: int | None) -> Part:
        """`oldest` is the first of its samples that a resume would have to find again."""
        earlier = self._indices + self.earlier
        needed = next(iter(earlier), self.part.start) if oldest is None else oldest
        usable = sum(bookmark.offset <= needed for bookmark in self.bookmarks)
        del self.bookmarks[: max(0, usable - 1)]
        return self.part._replace(earlier=earlier, bookmark=self.bookmarks[0] if usable else None)

    def _is_all_read(self) -> bool:
        return self.part.is_at_end and not self.earlier

    def _read_chunk(self) -> None:
        if (opened := self._opened) is None:
            opened = self._opened = self._open_at_bookmark() or self._open_at_start()
        else:
            spacing = _BOOKMARK_SPACING * self._layout.chunk * self.part.step
            if bookmark := opened.advance(with_bookmark=opened.end % spacing == 0):
                self.bookmarks.append(bookmark)
        self._check_order(opened)
        self._keep_own(opened)
        if opened.is_at_end and (self.earlier or opened.end < self.part.start):
            raise changed_error(self._source.name(self.part.file))
        if self._is_all_read():
            # A source that keeps its own place would start the next pass from where it was left.
            while not opened.is_at_end and not self._source.has_files:
                opened.advance()
            self._opened = None

    def _keep_own(self, opened: OpenFile) -> None:
        count = bisect.bisect_left(self.earlier, opened.end)
        self._samples += [opened.chunk[index - opened.start] for index in self.earlier[:count]]
        self._indices += self.earlier[:count]
        del self.earlier[:count]
        if not self.part.is_at_end:
            later = self.part.indices(opened.start, opened.end)
            self._samples += opened.chunk[later.start - opened.start :: later.step]
            self._indices += later
            start = max(self.part.start, opened.end)
            self.part = self.part._replace(start=start, is_at_end=opened.is_at_end)

    def _open_at_bookmark(self) -> OpenFile | None:
        needed = next(iter(self.earlier), self.part.start)
        if self.bookmarks and self.bookmarks[0].offset <= needed:
            # A source's own state is only a shortcut, and may fail in any way.
            with contextlib.suppress(Exception):
                opened = OpenFile(self._source, self._layout, self.part.file, self.bookmarks[0])
                if opened.digest() == self.bookmarks[0].digest:
                    return opened
        self.bookmarks = []
        return None

    def _open_at_start(self) -> OpenFile:
        opened = OpenFile(self._source, self._layout, self.part.file, None)
        first = opened.chunk[:SAMPLES_COMPARED]
        head = self._source.head(self.part.file, first)
        if self.part.head not in (None, head):
            raise changed_error(self._source.name(self.part.file))
        self.part = self.part._replace(head=head)
        if self.part.step > 1 and not self._layout.is_old:
            self._checksum = 0
        if self.part.step > 1 or self._layout.owner is not None:
            self._report_start(first)
        return opened

    def _report_start(self, first: list[Sample]) -> None:
        layout, file = self._layout, self._layout.file_id(self.part.file)
        digest = int(content_digest(first)[:15], 16)
        self._found.append((fingerprints.SAME_START, file, digest))
        if layout.owner is None or layout.is_old or fingerprints.are_all_alike(first):
            return
        self._found.append((fingerprints.ONE_RANK, digest, layout.owner))
        if layout.workers > 1 and not self._source.is_table:
            self._found.append((fingerprints.ONE_WORKER, digest, file))

    def _check_order(self, opened: OpenFile) -> None:
        """Against that of the other readers, and against that before a resume."""
        source, part, chunk = self._source, self.part, opened.chunk
        if self._checksum is not None:
            some = "" if source.is_container else content_digest(chunk[::SAMPLES_COMPARED])
            self._checksum = zlib.crc32(f"{opened.end}{some}".encode(), self._checksum)
            if opened.is_at_end:
                file = self._layout.file_id(part.file)
                self._found.append((fingerprints.SAME_ORDER, file, self._checksum))
        if chunk and opened.end >= part.start and not source.has_files and not self._layout.is_old:
            tail = content_digest(chunk[-1:])
            if opened.end == part.start and part.tail not in (None, tail):
                raise changed_error(source.name(part.file))
            self.part = part._replace(tail=tail)


class Cursor:
    """Keeps `interleave` parts open. When one ends, the next takes its turn."""

    def __init__(self, source: Source, share: Share) -> None:
        self._source = source
        self._layout = share.layout
        # What the readers must compare, for the caller to take away.
        self.fingerprints: list[Fingerprint] = []
        self._files_to_compare = 0 if share.buffers else _FILES_COMPARED
        self._waiting = deque(map(self._reader_of, share.parts))
        self._closed = list(map(self._reader_of, share.closed))
        self._queue = deque(share.queue)
        self._open: deque[PartReader] = deque()
        while len(self._open) < share.interleave and (self._waiting or self._queue):
            self._open.append(self._next_part())

    def take(self, count: int, turn: int) -> tuple[list[Sample], list[int], list[int]]:
        """The next samples, with their files and indices. Fewer than `count` means the end."""
        samples: list[Sample] = []
        files: list[int] = []
        indices: list[int] = []
        while len(samples) < count and self._open:
            reader = self._open[0]
            wanted = count - len(samples)
            found, numbers = reader.take(min(wanted, turn) if len(self._open) > 1 else wanted)
            samples += found
            indices += numbers
            files += [reader.part.file] * len(found)
            if found:
                self._open.rotate(-1)
                continue
            self._closed.append(self._open.popleft())
            if self._waiting or self._queue:
                self._open.appendleft(self._next_part())
        return samples, files, indices

    def take_again(self, files: Sequence[int], indices: Sequence[int]) -> list[Sample]:
        """The samples of a saved buffer, before any others."""
        wanted: dict[int, list[int]] = {}
        for file, index in sorted(zip(files, indices)):
            wanted.setdefault(file, []).append(index)
        found = {}
        for reader in (*self._closed, *self._open):
            numbers = wanted.get(reader.part.file, [])
            reader.earlier[:0] = numbers
            samples, _ = reader.take(len(numbers))
            found[reader.part.file] = dict(zip(numbers, samples))
        return [found[file][index] for file, index in zip(files, indices)]

    def has_ended(self) -> bool:
        """Whether that is known without opening one of several files."""
        is_alone = len(self._open) == 1
        has_more = [r.has_more() for r in self._open if is_alone or r.part.head is not None]
        is_known = len(has_more) == len(self._open) and not (self._waiting or self._queue)
        return is_known and not any(has_more)

    def left(self, files: Sequence[int], indices: Sequence[int]) -> dict[str, Any]:
        """A share's `parts`, `closed` and `queue`, given the samples that the buffer holds."""
        oldest: dict[int, int] = {}
        if any(reader.bookmarks for reader in (*self._closed, *self._open)):
            oldest = dict(sorted(zip(files, indices), reverse=True))
        in_buffer = set(files)
        self._closed = [r for r in self._closed if r.part.file in in_buffer or r.part.step > 1]
        return {
            "parts": [r.left(oldest.get(r.part.file)) for r in (*self._open, *self._waiting)],
            "closed": [r.left(oldest.get(r.part.file)) for r in self._closed],
            "queue": self._queue,
        }

    def _next_part(self) -> PartReader:
        if self._waiting:
            return self._waiting.popleft()
        return self._reader_of(Part(self._queue.popleft()))

    def _reader_of(self, part: Part) -> PartReader:
        self._files_to_compare -= 1
        is_compared = part.step > 1 or self._files_to_compare >= 0
        found = self.fingerprints if is_compared else []
        return PartReader(self._source, self._layout, part, found)
