"""Read a worker's samples in order, from a position that can be saved."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from padcollate._compat.torch_private import replaced_worker
from padcollate.structure.kinds import Sample

# Which of the worker's parts a sample is in, and how many of its samples come before it there.
Position = tuple[int, int]


class Part(NamedTuple):
    """A worker's share of one file, or of the whole source."""

    open: Callable[[], Iterator[Any]]
    # The same for all who share the part, so that a source that shuffles by it loses nothing.
    seed: int


class Cursor:
    """Unless the source is to split itself, it cannot see which worker it is in.

    Otherwise a dataset that splits itself from inside some wrapper would be split twice.
    """

    def __init__(self, parts: list[Part], *, splits_itself: bool) -> None:
        self._parts = parts
        self._splits_itself = splits_itself
        self._part = self._offset = 0
        self._samples: Iterator[Any] | None = None
        self._info = get_worker_info()
        self._needs_worker = False
        self._is_watching = splits_itself and self._info is not None and self._info.num_workers > 1

    @property
    def position(self) -> Position:
        return self._part, self._offset

    def take(self, count: int) -> tuple[list[Any], list[Position]]:
        """The next samples and their positions. Fewer than `count` means the end."""
        samples: list[Sample] = []
        positions: list[Position] = []
        with self._watched():
            while len(samples) < count and self._part < len(self._parts):
                wanted = count - len(samples)
                found = self._read(0, wanted)
                samples += found
                offsets = range(self._offset - len(found), self._offset)
                positions += [(self._part, offset) for offset in offsets]
                if len(found) < wanted:
                    self._move_to(self._part + 1)
        return samples, positions

    def seek(self, position: Position, earlier: Sequence[Position]) -> dict[Position, Any]:
        """Go on from `position`. Gives the samples at `earlier`, and opens no other part."""
        found = {}
        for part, offset in sorted(set(earlier)):
            self._move_to(part)
            for sample in self._read(offset - self._offset, 1):
                found[part, offset] = sample
        self._move_to(position[0])
        if position[1] > self._offset:
            self._read(position[1] - self._offset - 1, 1)
        return found

    def _move_to(self, part: int) -> None:
        if part != self._part:
            self._part, self._offset, self._samples = part, 0, None

    def _read(self, skip: int, count: int) -> list[Any]:
        if self._part >= len(self._parts):
            return []
        try:
            with self._worker():
                if self._samples is None:
                    self._samples = islice(self._parts[self._part].open(), self._offset, None)
                found = list(islice(self._samples, skip, skip + count))
        except AttributeError as error:
            # Only a source that cannot do without a worker gets a stand-in. One that tests for
            # None could take another order with it, and stored positions rely on the order.
            is_hidden = self._info is not None and not self._splits_itself
            is_about_worker = error.obj is None and error.name in vars(self._stand_in())
            if self._needs_worker or not is_hidden or not is_about_worker:
                raise
            self._needs_worker, self._samples = True, None
            return self._read(skip, count)
        self._offset += skip + len(found)
        return found

    def _worker(self) -> contextlib.AbstractContextManager[None]:
        if self._splits_itself:
            return contextlib.nullcontext()
        return replaced_worker(self._stand_in() if self._needs_worker else None)

    def _stand_in(self) -> SimpleNamespace:
        seed, dataset = self._parts[self._part].seed, getattr(self._info, "dataset", None)
        return SimpleNamespace(id=0, num_workers=1, seed=seed, dataset=dataset)

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        """Warn if a source that is said to split itself gives samples without asking how."""
        is_first = self._is_watching and self.position == (0, 0)
        self._is_watching = False
        if not is_first:
            yield
            return
        with replaced_worker(watcher := _Watcher(self._info)):
            yield
        if not watcher.asked and watcher.id == 1:
            warnings.warn(
                "shard=False says that the source splits itself between workers, but it has not "
                "read get_worker_info().id. Unless it splits itself in another way, every worker "
                "gives the same samples. To have them shared out, pass shard=True.",
                stacklevel=2,
            )


class _Watcher:
    """A worker's information, which notes whether its `id` is read."""

    asked = False

    def __init__(self, info: Any) -> None:
        self._info = info

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self.asked |= name == "id"
        return getattr(self._info, name)
