"""Deal an epoch's files to its readers, or whatever earlier readers have left of them."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from padcollate.streams.shares import Cuts, Part, Share, ShareMark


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
