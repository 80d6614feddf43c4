"""Read one file of a source in chunks, from its start or from a bookmark.

Each file has the global generators to itself, seeded as it is opened. So a source that draws from
them gives every reader the same samples, and gives them again after a resume.
"""

import contextlib
import json
from collections.abc import Iterator, Sized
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
from padcollate.streams.shares import Bookmark, SourceLayout
from padcollate.streams.sightings import SAMPLES_COMPARED, content_digest
from padcollate.streams.source import Source, is_table
from padcollate.structure.kinds import Sample

_LONGEST_STATE = 100_000


class OpenFile:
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
            items = source.open(layout, self._file, bookmark and bookmark.state)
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

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        if self._generators is not None:
            self._generators.restore()
        with self._source.shown_worker(self._layout, self._file):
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


def _can_restore_itself(items: Any) -> bool:
    """The state of a table leaves its shuffle buffer out, and an iterator could not start again."""
    is_stateful = hasattr(items, "state_dict") and hasattr(items, "load_state_dict")
    if not is_stateful or isinstance(items, Iterator):
        return False
    return not (is_table(items) and shuffle_seeds(items))
