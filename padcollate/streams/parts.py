"""Take samples from a share's parts in turn, and say at any time what is left of them."""

import bisect
import contextlib
import json
import zlib
from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence, Sized
from itertools import islice
from typing import Any

from padcollate._compat.datasets_private import shuffle_seeds
from padcollate._util.generators import (
    KeptGenerators,
    hashed,
    reseed_untouched,
    seeds_for,
    start_generators,
)
from padcollate.streams.shares import Bookmark, Part, Share, SourceLayout
from padcollate.streams.sightings import (
    SAMPLES_COMPARED,
    Sighting,
    are_all_alike,
    content_digest,
)
from padcollate.streams.source import START_ANEW, Source, is_table
from padcollate.structure.kinds import Sample

# A bookmark is left after so many of a reader's chunks.
_BOOKMARK_SPACING = 8
_LONGEST_STATE = 100_000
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
        # Each file's samples are in ascending order, but for those that were held.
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
    """Reads a file chunk by chunk, and keeps the samples that are this part's.

    Each file has the global generators to itself, seeded as it is opened. So a source that draws
    from them gives every reader the same samples, and gives them again after a resume.
    """

    def __init__(self, cursor: Cursor, part: Part) -> None:
        self._cursor = cursor
        self._source = cursor.source
        self._layout: SourceLayout = cursor.layout
        self._part = part
        self.file = part.file
        self.is_shared = part.step > 1
        self.bookmarks = [part.bookmark] if part.bookmark else []
        # A source that splits itself may first shuffle its files, and all its pieces must do that
        # alike. From its first sample on, each piece draws its own numbers.
        self._starts_alike = self._source.splits_itself(self._layout) and not self._layout.is_old
        self._own_seeds = seeds_for(hashed(self._layout.seed, self._layout.owner), part.file)
        common = seeds_for(hashed(self._layout.seed), 0)
        self._first_seeds = common if self._starts_alike else self._own_seeds
        # The generators as the last chunk left them, and a digest of how they began.
        self._generators: KeptGenerators | None = None
        self._undrawn = b""
        self._earlier = list(part.earlier)
        self._items: Iterator[Sample] | None = None
        # The object whose `state_dict()` follows the items, and how many have been read.
        self._stateful: Any = None
        self._offset = 0
        # Of a file that is read from its start. Two orders may have only their beginning alike.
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
        chunk = self._first_chunk() if self._items is None else self._next_chunk()
        part, start, end = self._part, self._offset - len(chunk), self._offset
        if self.is_shared and self._checksum is not None:
            some = "" if self._source.is_container else content_digest(chunk[::SAMPLES_COMPARED])
            self._checksum = zlib.crc32(f"{end}{some}".encode(), self._checksum)
        count = bisect.bisect_left(self._earlier, end)
        self._samples += [chunk[index - start] for index in self._earlier[:count]]
        self._indices += self._earlier[:count]
        del self._earlier[:count]
        if not part.is_at_end:
            later = part.indices(start, end)
            self._samples += chunk[later.start - start :: part.step]
            self._indices += later
            self._part = part._replace(start=max(part.start, end))
        if len(chunk) < self._layout.chunk and not part.is_at_end:
            self._part = self._part._replace(is_at_end=True)
            if self.is_shared and self._checksum is not None:
                self._report([], whole=self._checksum)
        if len(chunk) < self._layout.chunk and (self._earlier or end < part.start):
            raise changed_error(self._source.name(self.file))
        if self._part.is_at_end and not self._earlier:
            # A source that keeps its own place would start the next pass from where it was left.
            while len(chunk) == self._layout.chunk and not self._source.has_files:
                chunk = self._next_chunk()
            self._items = self._stateful = self._generators = None

    def _first_chunk(self) -> list[Sample]:
        needed = next(iter(self._earlier), self._part.start)
        if self.bookmarks and self.bookmarks[0].offset <= needed:
            # A source's own state is only a shortcut, and may fail in any way.
            with contextlib.suppress(Exception):
                chunk = self._chunk_at(self.bookmarks[0])
                if content_digest(chunk[:SAMPLES_COMPARED]) == self.bookmarks[0].digest:
                    return chunk
        self.bookmarks = []
        self._checksum = None if self._layout.is_old else 0
        chunk = self._chunk_at(None)
        first = chunk[:SAMPLES_COMPARED]
        head = self._head(first)
        if self._part.head not in (None, head):
            raise changed_error(self._source.name(self.file))
        self._part = self._part._replace(head=head)
        self._cursor.heads_wanted -= 1
        if self.is_shared or self._cursor.heads_wanted >= 0:
            self._report(first, whole=-1)
        return chunk

    def _chunk_at(self, bookmark: Bookmark | None) -> list[Sample]:
        self._offset = bookmark.offset if bookmark else 0
        self._generators = None
        with self._reading():
            items = self._source.open(self._layout, self.file, bookmark and bookmark.state)
            self._stateful = items if _can_restore_itself(items) else None
            self._note_undrawn()
            self._items = iter(items)
            chunk = list(islice(self._items, 1))
            if self._starts_alike:
                self._draw_apart()
            if chunk:
                chunk += islice(self._items, self._layout.chunk - 1)
        self._offset += len(chunk)
        # A piece of a source that splits itself may well be empty in one epoch alone.
        is_whole = not self._layout.workers and self._layout.nodes < 2
        if is_whole and not bookmark and not isinstance(items, Sized):
            self._source.check_not_spent(self.file, is_empty=not chunk)
        return chunk

    def _next_chunk(self) -> list[Sample]:
        assert self._items is not None
        spacing = _BOOKMARK_SPACING * max(self._layout.chunk, SAMPLES_COMPARED) * self._part.step
        # With one sample in a chunk, a digest would say too little about a bookmark.
        is_due = self._offset % spacing == 0 and not self._layout.is_old
        with self._reading():
            state = self._saved_state() if is_due and self._stateful is not None else None
            chunk = list(islice(self._items, self._layout.chunk))
        if state is not None and len(chunk) >= SAMPLES_COMPARED:
            digest = content_digest(chunk[:SAMPLES_COMPARED])
            self.bookmarks.append(Bookmark(self._offset, state, digest))
        self._offset += len(chunk)
        return chunk

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        layout = self._layout
        if self._generators is not None:
            self._generators.restore()
        elif not layout.is_old:
            start_generators(self._first_seeds)
        with self._source.shown_worker(layout, self.file):
            yield
        if not layout.is_old:
            self._generators = KeptGenerators()

    def _note_undrawn(self) -> None:
        if self._stateful is not None:
            self._undrawn = KeptGenerators().digest()

    def _draw_apart(self) -> None:
        if self._stateful is not None and KeptGenerators().digest() != self._undrawn:
            self._stateful = None
        reseed_untouched(self._first_seeds, self._own_seeds)
        self._note_undrawn()

    def _saved_state(self) -> str | None:
        """The source's state as JSON, if that is small. It would leave out any random draws."""
        # Some sources' state_dict takes arguments, and some only raise.
        with contextlib.suppress(Exception):
            state = json.dumps(self._stateful.state_dict(), default=lambda array: array.tolist())
            if len(state) <= _LONGEST_STATE and KeptGenerators().digest() == self._undrawn:
                return state
        self._stateful = None
        return None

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


def _can_restore_itself(items: Any) -> bool:
    """The state of a table leaves its shuffle buffer out, and an iterator could not start again."""
    is_stateful = hasattr(items, "state_dict") and hasattr(items, "load_state_dict")
    if not is_stateful or isinstance(items, Iterator):
        return False
    return not (is_table(items) and shuffle_seeds(items))
