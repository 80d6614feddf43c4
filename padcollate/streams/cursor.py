"""Read a worker's samples in order, from a place that can be saved."""

import contextlib
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from padcollate.streams.bookmarks import Bookmarks, Position
from padcollate.streams.parts import Part, PartReader
from padcollate.streams.worker_view import WorkerView
from padcollate.structure.kinds import Sample


class Taken(NamedTuple):
    samples: list[Sample]
    positions: list[Position]
    # The cursor's state before the first sample, as JSON.
    start: dict[str, Any]


class Cursor:
    """Keeps `interleave` parts open, and takes a sample from each in turn.

    When a part ends, the next one takes its turn.
    """

    def __init__(
        self, parts: list[Part], view: WorkerView, interleave: int, bookmarks: Bookmarks
    ) -> None:
        self._parts = parts
        self._view = view
        self._bookmarks = bookmarks
        self._next_part = min(interleave, len(parts))
        # The first has the next turn.
        self._open = deque(map(self._new_reader, range(self._next_part)))
        self._has_begun = False

    def take(self, count: int, held: Sequence[Position]) -> Taken:
        """The next samples. Fewer than `count` means the end.

        `held` are the positions of earlier samples that a resume would also have to find.
        """
        self._bookmarks.keep_for([*held, *(part.position for part in self._open)])
        samples: list[Sample] = []
        positions: list[Position] = []
        start = self._state()
        with contextlib.nullcontext() if self._has_begun else self._view.watched():
            while len(samples) < count and self._open:
                reader = self._open[0]
                part, offset = reader.position
                found = reader.read(1 if len(self._open) > 1 else count - len(samples))
                samples += found
                positions += [(part, offset + number) for number in range(len(found))]
                if found:
                    self._open.rotate(-1)
                else:
                    self._replace_first()
                if not samples:  # so that a resume does not read a file only to find its end
                    start = self._state()
        self._has_begun = True
        start["bookmarks"] = self._bookmarks.saved_for([*held, *start["open"]])
        return Taken(samples, positions, start)

    def seek(self, start: Mapping[str, Any], held: Sequence[Position]) -> dict[Position, Sample]:
        """Go back to a `start` that `take` gave. Return the samples at `held`."""
        self._bookmarks.restore(start["bookmarks"])
        offsets = {part: offset for part, offset in start["open"] if part < len(self._parts)}
        readers = {part: self._new_reader(part) for part in offsets}
        found = {}
        for part, positions in groupby(sorted(set(held)), itemgetter(0)):
            if part >= len(self._parts):
                break
            reader = readers.get(part) or self._new_reader(part)
            for position in positions:
                reader.skip_to(position[1])
                for sample in reader.read(1):
                    found[position] = sample
            # A source that keeps its own place would start the next pass from wherever it was left.
            while len(self._parts) == 1 and not readers and reader.read(self._bookmarks.spacing):
                pass
        for part, reader in readers.items():
            reader.skip_to(offsets[part])
        self._open, self._next_part = deque(readers.values()), start["next_part"]
        self._has_begun = True
        return found

    def _state(self) -> dict[str, Any]:
        return {"open": [list(part.position) for part in self._open], "next_part": self._next_part}

    def _replace_first(self) -> None:
        self._open.popleft()
        if self._next_part < len(self._parts):
            self._open.appendleft(self._new_reader(self._next_part))
            self._next_part += 1

    def _new_reader(self, part: int) -> PartReader:
        return PartReader(self._parts[part], self._view, self._bookmarks)
