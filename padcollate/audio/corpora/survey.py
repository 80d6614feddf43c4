"""Find each listed clip's rate and length, and the files that cannot be read."""

import copy
import functools
import os
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from padcollate._util.formatting import printable, shortened
from padcollate._util.progress import track
from padcollate.audio.corpora import hints
from padcollate.audio.corpora.listing import Listing
from padcollate.audio.reading import decode
from padcollate.audio.reading.damage import Unreadable
from padcollate.audio.reading.limits import AudioLimits
from padcollate.errors import AudioError

T = TypeVar("T")

_NAMED = 10
# Seconds. Manifests often round their times.
_SLACK = 0.5


class Survey(NamedTuple):
    """An entry for each row of the listing. The arrays hold 0 where the file was not opened."""

    rates: NDArray[np.int64]
    frames: NDArray[np.int64]
    channels: NDArray[np.int64]
    unreadable: dict[int, str]
    # The first segment that runs well past the end of its file.
    overrun: str | None


class Measurement(NamedTuple):
    rate: int
    frames: int
    channels: int
    overrun: str | None


class Prober:
    """Measures clips from their headers, and opens a recording once for all of its segments."""

    def __init__(self, listing: Listing, limits: AudioLimits, sample_rate: int | None) -> None:
        self._listing = listing
        self._limits = limits
        self._sample_rate = sample_rate
        self._remembers = listing.has_segments or listing.always_cuts or listing.offset_column
        self._probed: dict[str, decode.Info | Unreadable] = {}

    def measure(self, row: int) -> Measurement:
        listing = self._listing
        offset, duration = listing.segment(row)
        first, *others = each_file(listing.files(row), self._probe)
        for other in others:
            check_channels_match((first.frames, first.rate), (other.frames, other.rate))
        rate, seconds = first.rate, first.frames / first.rate
        per_second = rate if listing.in_frames else 1
        if listing.has_segments and offset and offset / per_second >= seconds:
            raise Unreadable(
                f"its segment starts at {offset / per_second:g} s, and the file ends at "
                f'{seconds:g} s. Check unit, which is "s", "ms" or "samples"'
            )
        frames = decode.span(first.frames, rate, offset, duration, in_frames=listing.in_frames)[1]
        if listing.has_segments and first.frames and not frames:
            raise Unreadable("its segment is shorter than one sample. Check unit, and its end")
        decode.check_decoded_size(first, frames, self._limits, self._sample_rate)
        overrun = None
        if listing.has_segments and duration and is_misstated(duration / per_second, frames / rate):
            overrun = (
                f"{listing.where(row)} has a segment that ends at "
                f"{(offset + duration) / per_second:g} s, and the file ends at {seconds:g} s. "
                'Check unit, which is "s", "ms" or "samples".'
            )
        channels = first.channels + sum(other.channels for other in others)
        if (channel := listing.channel(row)) is not None:
            check_has_channel(channels, channel)
            channels = 1
        return Measurement(rate, frames, channels, overrun)

    def _probe(self, path: str) -> decode.Info:
        if path not in self._probed:
            if not self._remembers:
                self._probed.clear()
            try:
                found = decode.probe(path, limits=self._limits, sample_rate=self._sample_rate)
                self._probed[path] = found
            except Unreadable as cause:
                # A copy, since the traceback would keep the file's buffers alive.
                self._probed[path] = copy.copy(cause)
        if isinstance(known := self._probed[path], Unreadable):
            raise copy.copy(known)
        return known


def each_file(files: list[str], function: Callable[[str], T]) -> list[T]:
    """Apply `function` to a clip's files. A message names the first, so a fault names any other."""
    results = [function(files[0])]
    for file in files[1:]:
        try:
            results.append(function(file))
        except Unreadable as cause:
            shown = shortened(printable(file), 300)
            fact = f"its other file, {shown}, cannot be read: {cause.fact}"
            raise Unreadable(fact, cause.limits) from None
    return results


def check_channels_match(first: tuple[int, int], other: tuple[int, int]) -> None:
    """Each is a number of frames and a rate."""
    if first != other:
        raise Unreadable(
            f"the files of its channels differ: one has {first[0]:,} frames at {first[1]} Hz, "
            f"and another {other[0]:,} at {other[1]} Hz. Give them one length and rate"
        )


def check_has_channel(channels: int, wanted: int) -> None:
    if wanted >= channels:
        raise Unreadable(f"its segment is of channel {wanted}, and it has {channels}. Count from 0")


def is_misstated(listed: float, real: float) -> bool:
    return abs(listed - real) > _SLACK + real / 50


def survey(listing: Listing, prober: Prober, *, trust_durations: bool, progress: bool) -> Survey:
    """With `trust_durations`, a file whose duration is listed need only exist."""
    count = len(listing)
    rates, frames, channels = np.zeros((3, count), np.int64)
    unreadable, overrun = {}, None
    # Segments are always measured, since that is what shows a wrong unit.
    trusts = trust_durations and not listing.has_segments
    check_exists = functools.lru_cache(maxsize=1)(decode.check_exists)
    for row in track(range(count), "Reading audio headers", count, show=progress):
        try:
            if trusts and listing.duration(row) is not None:
                each_file(listing.files(row), check_exists)
            else:
                rates[row], frames[row], channels[row], fact = prober.measure(row)
                overrun = overrun or fact
        except Unreadable as cause:
            unreadable[row] = str(cause)
    return Survey(rates, frames, channels, unreadable, overrun)


def unreadable_lines(listing: Listing, found: Survey) -> str:
    rows = list(found.unreadable)
    lines = [f"  {listing.where(row)}: {found.unreadable[row]}." for row in rows[:_NAMED]]
    lines += [f"  and {len(rows) - _NAMED:,} more"] if len(rows) > _NAMED else []
    if hint := misplaced_files(listing):
        lines.append(hint)
    return "\n".join([f"{len(rows):,} of {len(listing):,} files cannot be read:", *lines])


def misplaced_files(listing: Listing) -> str | None:
    """What to try, if the first files of a manifest are all missing."""
    first_paths = [listing.paths[row] for row in range(min(len(listing), _NAMED))]
    if not listing.lines or any(map(os.path.exists, first_paths)):
        return None
    return hints.for_missing_files(first_paths[0])


def common_rate(listing: Listing, found: Survey) -> int:
    rates, counts = np.unique(found.rates[found.rates > 0], return_counts=True)
    order = np.argsort(-counts, kind="stable")
    if len(rates) > 1:
        lines = []
        for rate, count in list(zip(rates[order].tolist(), counts[order].tolist()))[:_NAMED]:
            names = [listing.where(row) for row in np.flatnonzero(found.rates == rate)[:3].tolist()]
            more = ", ..." if count > len(names) else ""
            lines.append(
                f"  {rate} Hz, {count:,} file{'s' * (count > 1)}: {', '.join(names)}{more}"
            )
        fix = f"To resample them all:  AudioFiles(source, sample_rate={rates[order[0]]})"
        raise AudioError("\n".join(["The files have different sample rates:", *lines, fix]))
    return int(rates[0])
