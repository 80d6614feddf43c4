"""What each reader has left to do in an epoch: how it is dealt, and written in a saved state.

A sample is named by its file and its index there. A source that is no list of files counts as one
file, or as one for each of the pieces that it splits itself into.
"""

import base64
import itertools
import json
import operator
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from padcollate.sampling.saved import DAMAGED

# For each sample that has been given only in part, by file and index: its tokens that are left.
Cuts = dict[tuple[int, int], list[tuple[int, int]]]

_NUMBERS = ("queue", "files", "indices")
_PARTS = ("parts", "closed")


class SourceLayout(NamedTuple):
    """How the source is opened. It holds for a whole epoch, whoever reads the rest of it."""

    # The rank whose own source this is, or None if all ranks have the same.
    owner: int | None
    # The workers that the source splits itself between, or 0. For a table, also the nodes.
    workers: int
    nodes: int
    # For the source's `set_epoch`, or None.
    epoch: int | None = None
    # For the source's random draws. None in an epoch that release 0.3.0 or an earlier one began.
    seed: int | None = None
    # How many samples are read at a time.
    chunk: int = 1

    @property
    def is_old(self) -> bool:
        return self.seed is None


class Bookmark(NamedTuple):
    """A source's own `state_dict()` before the sample at `offset`, and a digest of what follows."""

    offset: int
    state: str
    digest: str


class Part(NamedTuple):
    """The samples of one file that a reader has yet to take: those of `step` that are `first`."""

    file: int
    first: int = 0
    step: int = 1
    # All from `start` are left, unless that is the file's end. So are the `earlier` ones.
    start: int = 0
    is_at_end: bool = False
    earlier: Sequence[int] = ()
    # Digests of the file's first samples and of the one before `start`, by which a resume knows
    # that it has the same order.
    head: str | None = None
    tail: str | None = None
    bookmark: Bookmark | None = None

    def indices(self, start: int, end: int) -> range:
        """Those of its indices from `self.start` on that are in this span."""
        start = max(start, self.start)
        return range(start + (self.first - start) % self.step, end, self.step)


class Share(NamedTuple):
    """One reader's work, just after it has filled a buffer."""

    layout: SourceLayout
    # The first `interleave` parts are open, and the first has the next turn. Files follow them.
    interleave: int
    parts: Sequence[Part]
    queue: Sequence[int]
    # The generator's state before this buffer was planned, and what came before it.
    random: list[Any]
    batches: int = 0
    buffers: int = 0
    # Parts that have ended, and that have samples in the buffer or share their file with others.
    closed: Sequence[Part] = ()
    # The buffer's samples. The first `held` were left from the last one.
    files: Sequence[int] = ()
    indices: Sequence[int] = ()
    held: int = 0
    # Their lengths' digest, which is None before the first buffer.
    lengths: str | None = None
    is_last_buffer: bool = False
    # For `split=True`: the cuts before this buffer, and what is known of the samples' fields.
    cuts: Sequence[Any] = ()
    fields: Any = None
    # For a place that is known only by its count of batches: see `old_states`.
    replay: Any = None

    def text(self) -> str:
        listed: dict[str, Any] = {name: _runs(getattr(self, name)) for name in _NUMBERS}
        for name in _PARTS:
            listed[name] = [p._replace(earlier=_runs(p.earlier)) for p in getattr(self, name)]
        data = json.dumps(self._replace(**listed)).encode()
        # A plain dataset has a short share for each batch, and compressing would only cost time.
        return packed(data, level=6 if self.files or self.queue else 0)

    @classmethod
    def of_text(cls, text: str) -> "Share":
        share = cls(*json.loads(unpacked(text)))
        listed: dict[str, Any] = {name: _numbers(getattr(share, name)) for name in _NUMBERS}
        for name in _PARTS:
            listed[name] = [_part(*fields) for fields in getattr(share, name)]
        return share._replace(layout=SourceLayout(*share.layout), **listed)


class ShareMark(NamedTuple):
    """A reader's place after a batch: its share, and which of the buffer's samples are done."""

    share: str
    batches: int
    # The done samples' places in the buffer, as the bytes of int32 arrays.
    done: tuple[bytes, ...]
    # Files with nothing left, each with its samples' lengths, so that a resume need not open it.
    finished: tuple[Any, ...]
    cuts: Cuts
    is_last: bool

    @classmethod
    def before(cls, share: Share) -> "ShareMark":
        is_empty = not (share.parts or share.queue or share.files)
        return cls(share.text(), 0, (), (), cuts_of(share.cuts), is_empty)

    def layout(self) -> SourceLayout:
        return Share.of_text(self.share).layout

    def since(self, earlier: "ShareMark") -> "ShareMark":
        """Only what is new, which is all that need travel with a batch."""
        if self.share != earlier.share:
            return self
        done, finished = self.done[len(earlier.done) :], self.finished[len(earlier.finished) :]
        return ShareMark("", self.batches, done, finished, self.cuts, self.is_last)

    def followed_by(self, new: "ShareMark") -> "ShareMark":
        if new.share:
            return new
        done, finished = (*self.done, *new.done), (*self.finished, *new.finished)
        return ShareMark(self.share, new.batches, done, finished, new.cuts, new.is_last)

    def done_places(self) -> Any:
        return np.frombuffer(b"".join(self.done), np.int32)

    def text(self) -> str:
        places = self.done_places()
        flags = np.zeros(places.max(initial=-1) + 1, bool)
        flags[places] = True
        facts = json.dumps([self.batches, self.finished, listed_cuts(self.cuts), self.is_last])
        data = facts.encode() + b";" + np.packbits(flags).tobytes()
        return f"{self.share} {packed(data, level=1)}"

    @classmethod
    def of_text(cls, text: Any) -> "ShareMark":
        try:
            share, rest = text.split(" ")
            unpacked(share)
            facts, _, flags = unpacked(rest).partition(b";")
            batches, finished, cuts, is_last = json.loads(facts)
        except (AttributeError, TypeError, ValueError):
            raise ValueError(DAMAGED) from None
        places = np.flatnonzero(np.unpackbits(np.frombuffer(flags, np.uint8)))
        done = (places.astype(np.int32).tobytes(),)
        return cls(share, batches, done, tuple(finished), cuts_of(cuts), is_last)


class Work(NamedTuple):
    """Files that have been begun, with one part for each, and files that have not."""

    parts: Sequence[Part]
    files: Sequence[int]
    cuts: Cuts

    def dealt_to(self, reader: int, readers: int) -> "Work":
        """Whole files if there are enough. Otherwise those who share one take turns in it."""
        count = len(self.parts) + len(self.files)
        if reader >= readers or not count:
            return Work([], [], {})
        if count >= readers:
            parts = self.parts[reader::readers]
            files = self.files[(reader - len(self.parts)) % readers :: readers]
        else:
            first, number = divmod(reader, count)
            step = len(range(number, readers, count))
            part = [*self.parts, *map(Part, self.files)][number]
            earlier = [index for index in part.earlier if index % step == first]
            parts, files = [part._replace(first=first, step=step, earlier=earlier)], []
        own = {(part.file, index) for part in parts if self.cuts for index in part.earlier}
        return Work(parts, files, {key: self.cuts[key] for key in self.cuts if key in own})


def work_left(marks: Iterable[ShareMark]) -> Work:
    """All the samples that these readers have not given."""
    parts: dict[int, list[Part]] = defaultdict(list)
    waiting: dict[int, list[int]] = defaultdict(list)
    files: list[int] = []
    cuts: Cuts = {}
    for mark in marks:
        share = Share.of_text(mark.share)
        if share.replay or (share.layout.is_old and share.layout.workers):
            raise ValueError(
                "This epoch was begun by an earlier release, whose state does not say which "
                "samples are done. Finish it with the same workers, ranks and limits."
            )
        is_left = np.full(len(share.files), not mark.is_last)
        is_left[mark.done_places()] = False
        for file, index in itertools.compress(zip(share.files, share.indices), is_left.tolist()):
            waiting[file].append(index)
        for part in (*share.parts, *share.closed):
            parts[part.file].append(part)
        files += share.queue
        cuts |= mark.cuts
    joined = [_joined(parts[file], waiting[file]) for file in sorted(parts)]
    return Work([part for part in joined if part.earlier or not part.is_at_end], files, cuts)


def _joined(parts: list[Part], waiting: list[int]) -> Part:
    """One part for a file, whose readers may have come unequally far."""
    start = max(part.start for part in parts)
    for part in parts:
        waiting += [*part.earlier, *part.indices(0, start)]
    bookmarks = [part.bookmark for part in parts if part.bookmark]
    return Part(
        parts[0].file,
        start=start,
        is_at_end=any(part.is_at_end for part in parts),
        earlier=sorted(waiting),
        head=next((part.head for part in parts if part.head), None),
        tail=next(part.tail for part in parts if part.start == start),
        bookmark=min(bookmarks, default=None),
    )


def listed_cuts(cuts: Cuts) -> list[Any]:
    return [[*sample, spans] for sample, spans in cuts.items()]


def cuts_of(listed: Sequence[Any]) -> Cuts:
    return {(file, index): list(map(tuple, spans)) for file, index, spans in listed}


def packed(data: bytes, level: int = 6) -> str:
    """As text, with zlib's checksum."""
    return base64.b64encode(zlib.compress(data, level)).decode()


def unpacked(text: Any) -> bytes:
    try:
        return zlib.decompress(base64.b64decode(text, validate=True))
    except (TypeError, ValueError, zlib.error):
        raise ValueError(DAMAGED) from None


def _runs(numbers: Sequence[int]) -> list[Any]:
    """The gaps between the numbers, each with how often it repeats."""
    if not numbers:
        return []
    gaps = np.fromiter(numbers, np.int64, len(numbers))
    gaps[1:] -= gaps[:-1].copy()
    ends = [*np.flatnonzero(gaps[1:] != gaps[:-1]).tolist(), len(gaps) - 1]
    counts = map(operator.sub, ends, [-1, *ends])
    return [number for run in zip(gaps[ends].tolist(), counts) for number in run]


def _numbers(runs: Sequence[int]) -> list[Any]:
    gaps = itertools.chain.from_iterable(map(itertools.repeat, runs[::2], runs[1::2]))
    return list(itertools.accumulate(gaps))


def _part(*fields: Any) -> Part:
    part = Part(*fields)
    bookmark = part.bookmark and Bookmark(*part.bookmark)
    return part._replace(earlier=_numbers(part.earlier), bookmark=bookmark)
