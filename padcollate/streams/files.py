"""Take samples from a share's files in turn, and say at any time what is left of them.

An `OpenFile` gives chunks, a `PartReader` keeps one reader's samples of those, and the `Cursor`
takes from its parts in turn.
"""

import bisect
import contextlib
import copy
import json
import zlib
from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence, Sized
from itertools import islice
from types import SimpleNamespace
from typing import Any

from torch.utils.data import get_worker_info

from padcollate._compat import datasets_private
from padcollate._compat.torch_private import replaced_worker
from padcollate._util.generators import (
    KeptGenerators,
    hashed,
    reseed_untouched,
    seeds_for,
    start_generators,
)
from padcollate.streams.shares import Bookmark, Part, Share, SourceLayout
from padcollate.streams.sightings import SAMPLES_COMPARED, Sighting, are_all_alike, content_digest
from padcollate.streams.source import START_ANEW, Source, in_one_order, is_iterable, is_table
from padcollate.structure.kinds import Sample

# A bookmark is left after so many of a reader's chunks.
_BOOKMARK_SPACING = 8
_FILES_COMPARED = 8
_LONGEST_STATE = 100_000


def changed_error(what: str) -> ValueError:
    return ValueError(
        f"{what} gives other samples than when the state was saved. To resume, a source must give "
        "the same samples in the same order for the same epoch. Put it back as it was, seed any "
        f"generator of its own, and let it keep nothing from one pass to the next, such as a list "
        f"that it shuffles in place. Or {START_ANEW}"
    )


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
        # The object whose `state_dict()` follows the samples, and the generators before any draw.
        self._stateful: Any = None
        self._undrawn = b""
        self.first_chunk = self._open(bookmark)
        # How many samples come before the next chunk.
        self.offset = len(self.first_chunk) + (bookmark.offset if bookmark else 0)

    def read(self, *, with_bookmark: bool = False) -> tuple[list[Sample], Bookmark | None]:
        """The next chunk, which is short at the end, and a bookmark before it if one can be had."""
        with self._reading():
            state = self._state() if with_bookmark and self._stateful is not None else None
            chunk = list(islice(self._samples, self._layout.chunk))
        start = self.offset
        self.offset += len(chunk)
        if state is None or len(chunk) < SAMPLES_COMPARED:
            return chunk, None
        return chunk, Bookmark(start, state, content_digest(chunk[:SAMPLES_COMPARED]))

    def _open(self, bookmark: Bookmark | None) -> list[Sample]:
        source, layout = self._source, self._layout
        # A source that splits itself may first shuffle its files, and all its pieces must do that
        # alike. From its first sample on, each piece draws its own numbers.
        starts_alike = source.splits_itself(layout) and not layout.is_old
        own_seeds = seeds_for(hashed(layout.seed, layout.owner), self._file)
        first_seeds = seeds_for(hashed(layout.seed), 0) if starts_alike else own_seeds
        if not layout.is_old:
            start_generators(first_seeds)
        with self._reading():
            items = self._iterable(bookmark)
            if _can_restore_itself(items) and not layout.is_old:
                self._stateful, self._undrawn = items, KeptGenerators().digest()
            self._samples = iter(items)
            chunk = list(islice(self._samples, 1))
            if starts_alike:
                had_drawn = self._stateful is None or self._has_drawn()
                reseed_untouched(first_seeds, own_seeds)
                self._undrawn = b"" if had_drawn else KeptGenerators().digest()
            if chunk:
                chunk += islice(self._samples, layout.chunk - 1)
        # A piece of a source that splits itself may well be empty in one epoch alone.
        is_whole = not layout.workers and layout.nodes < 2
        if is_whole and not bookmark and not isinstance(items, Sized):
            source.check_not_spent(self._file, is_empty=not chunk)
        return chunk

    def _iterable(self, bookmark: Bookmark | None) -> Any:
        source = self._source
        if source.reader is not None:
            source.give_epoch(source.reader, self._layout.epoch)
            items: Any = source.reader(source.data[self._file])
        else:
            items = self._own_piece()
            source.give_epoch(items, self._layout.epoch)
        if bookmark is not None:
            # On a copy, since it may be wrong, or the source may start every later pass from it.
            items = datasets_private.copied(items) if is_table(items) else copy.deepcopy(items)
            items.load_state_dict(json.loads(bookmark.state))
        return in_one_order(items)

    def _own_piece(self) -> Any:
        """What stands for this file in a source that is no list of files."""
        data, layout = self._source.data, self._layout
        items = data if is_iterable(data) else data()
        if is_table(items) and layout.nodes:
            return datasets_private.as_node(items, self._file % layout.nodes, layout.nodes)
        if is_table(items):
            _check_is_split_once(items, layout)
            return datasets_private.copied(items)
        if layout.workers > 1 and items is data:
            return copy.copy(items)  # one reader may have several of its pieces open
        return items

    def _shown_worker(self) -> contextlib.AbstractContextManager[None]:
        """The context to read the file in. A source that we split must not split itself as well."""
        layout = self._layout
        if not layout.workers:
            return replaced_worker(None)
        if layout.seed is None:
            return contextlib.nullcontext()
        worker = self._file // max(1, layout.nodes)
        dataset = getattr(get_worker_info(), "dataset", self._source.data)
        facts = {"id": worker, "num_workers": layout.workers, "seed": layout.seed + worker}
        return replaced_worker(SimpleNamespace(dataset=dataset, **facts))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        if self._generators is not None:
            self._generators.restore()
        with self._shown_worker():
            yield
        if not self._layout.is_old:
            self._generators = KeptGenerators()

    def _has_drawn(self) -> bool:
        return KeptGenerators().digest() != self._undrawn

    def _state(self) -> str | None:
        """The source's state as JSON, if that is small. It would leave out any random draws."""
        # Some sources' state_dict takes arguments, and some only raise.
        with contextlib.suppress(Exception):
            state = json.dumps(self._stateful.state_dict(), default=lambda array: array.tolist())
            if len(state) <= _LONGEST_STATE and not self._has_drawn():
                return state
        self._stateful = None
        return None


class PartReader:
    """Keeps those of a file's samples that are this part's, and checks that it has not changed."""

    def __init__(
        self,
        source: Source,
        layout: SourceLayout,
        part: Part,
        length_fn: Callable[[Sample], float],
        sightings: list[Sighting] | None,
    ) -> None:
        """What it finds is added to `sightings`, if the readers are to compare this file."""
        self._source = source
        self._layout = layout
        self._length_fn = length_fn
        self._sightings = sightings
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
            if bookmark:
                self.bookmarks.append(bookmark)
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
        lengths = [] if checksum is None else [float(self._length_fn(s)) for s in first]
        if len(set(lengths)) > 2:
            return hashed(checksum, lengths).hex()
        return content_digest(first)

    def _report(self, first: list[Sample], whole: int) -> None:
        owner = self._layout.owner
        if self._sightings is None or (owner is None and not self.is_shared):
            return
        head = int(content_digest(first)[:15], 16) if whole < 0 else -1
        is_unique = owner is not None and not self._layout.is_old and not are_all_alike(first)
        splits_itself = self._layout.workers > 1 and not self._source.is_table
        if owner is None:
            owner = -1
        self._sightings.append(Sighting(owner, self.file, head, whole, is_unique, splits_itself))


class Cursor:
    """Keeps `interleave` parts open. When one ends, the next takes its turn."""

    def __init__(self, source: Source, share: Share, length_fn: Callable[[Sample], float]) -> None:
        self._source = source
        self._layout = share.layout
        self._length_fn = length_fn
        # What the readers must compare, for the caller to take away.
        self.sightings: list[Sighting] = []
        # How many more heads of files that it reads alone are to be compared.
        self._heads_wanted = 0 if share.buffers else _FILES_COMPARED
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

    def _next_part(self) -> PartReader:
        if self._waiting:
            return self._waiting.popleft()
        return self._reader_of(Part(self._queue.popleft()))

    def _reader_of(self, part: Part) -> PartReader:
        self._heads_wanted -= 1
        is_compared = part.step > 1 or self._heads_wanted >= 0
        sightings = self.sightings if is_compared else None
        return PartReader(self._source, self._layout, part, self._length_fn, sightings)


def _can_restore_itself(items: Any) -> bool:
    """The state of a table leaves its shuffle buffer out, and an iterator could not start again."""
    is_stateful = hasattr(items, "state_dict") and hasattr(items, "load_state_dict")
    if not is_stateful or isinstance(items, Iterator):
        return False
    return not (is_table(items) and datasets_private.shuffle_seeds(items))


def _check_is_split_once(table: Any, layout: SourceLayout) -> None:
    if layout.owner is None and not layout.is_old and datasets_private.node_count(table) > 1:
        raise ValueError(
            "The function gave a table that split_dataset_by_node has split, and the stream would "
            "split it again. Pass the table itself, or shard=False."
        )
