"""A corpus's clips: how they are listed, and how each one is measured and decoded."""

import array
import copy
import functools
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from padcollate._util.formatting import literal, printable, shortened
from padcollate._util.packed import PackedValues, Strings
from padcollate._util.progress import track
from padcollate.audio.reading import decode
from padcollate.audio.reading.damage import Unreadable
from padcollate.audio.reading.limits import AudioLimits, check_format, check_size
from padcollate.audio.reading.segments import Request, Window
from padcollate.errors import AudioError

T = TypeVar("T")

# A path, or a file that a table holds.
File = str | BinaryIO

ENDINGS = (
    ".3gp .aac .ac3 .aif .aifc .aiff .amr .ape .au .avi .bwf .caf .flac .flv .m4a .m4b .m4v .mka "
    ".mkv .mov .mp2 .mp3 .mp4 .mpeg .mpg .nist .oga .ogg .opus .rf64 .snd .sph .tta .voc .w64 .wav "
    ".wave .weba .webm .wma .wmv .wv"
)
TEMPLATE = 'a template of column names, such as "wavs/{id}.wav"'
# A variable or a Windows drive, to which a manifest's own folder has been joined.
_FOREIGN_START = re.compile(r"\$\w+|\$?\{\w+\}|\b[A-Z]:/.*")
_SUFFIXES = frozenset(ENDINGS.split())
_CHECK_UNIT = 'Check unit, which is "s", "ms" or "samples"'
# The most files that a message names.
_NAMED = 10
# Seconds. Manifests often round their times.
_SLACK = 0.5


def is_audio(name: str) -> bool:
    # macOS leaves a "._" file of metadata beside each file that it copies.
    return os.path.splitext(name)[1].lower() in _SUFFIXES and not name.startswith("._")


def is_misstated(listed: float, real: float) -> bool:
    return abs(listed - real) > _SLACK + real / 50


def shown_path(path: str) -> str:
    return shortened(printable(path), 300)


class Listing:
    """Each clip's path, and for rows also its line, other columns and times (NaN if blank).

    All are packed, so that forked workers share them.
    """

    # How a message points to a row.
    place = "line {} of the manifest"
    # Whether a listed duration may stand in for reading the file's header.
    trusts_durations = True
    # The rate to which the source says that its clips are resampled, and if they are mixed down.
    stated_rate: int | None = None
    is_mono = False
    # Whether the times came from `segment`'s columns, and whether they count samples.
    has_segments = in_frames = False
    # Whether a duration cuts even where there is no offset, as in NeMo.
    always_cuts = False
    # Whether a "channel" column chooses one channel of the file, as in Kaldi's segments.
    picks_channels = False
    # The manifest's own names for the times, and the duration's units in a second.
    duration_column: tuple[str, int] | None = None
    offset_column: str | None = None

    def __init__(self) -> None:
        self.paths = Strings()
        # For clips with a file for each channel: the files after the first, and where each ends.
        self._more_paths = Strings()
        self._more_ends = array.array("q", [0])
        self._values = PackedValues()
        self._offsets = array.array("d")
        self.lines = array.array("q")
        self.durations = array.array("d")
        self.column_names: dict[Any, None] = dict.fromkeys(["sample_rate", "path"])

    def __len__(self) -> int:
        return len(self.paths)

    def add_row(
        self, files: list[str], line: int, values: dict[Any, Any], offset: float, duration: float
    ) -> None:
        self._values.append(values)
        self.paths.append(files[0])
        for file in files[1:]:
            self._more_paths.append(file)
        self._more_ends.append(self._more_ends[-1] + len(files) - 1)
        self.lines.append(line)
        self._offsets.append(offset)
        self.durations.append(duration)

    def files(self, row: int) -> list[File]:
        """The clip's file, or its file for each channel."""
        if not self._more_ends[-1]:
            return [self.paths[row]]
        more = range(self._more_ends[row], self._more_ends[row + 1])
        return [self.paths[row], *(self._more_paths[index] for index in more)]

    def channel(self, row: int) -> int | None:
        """The one channel of its file that a clip is, or None for all."""
        return self._values[row].get("channel") if self.picks_channels else None

    def where(self, row: int) -> str:
        """The clip, as a message names it."""
        if not self.lines:
            return shown_path(self.paths[row])
        return f"{shown_path(self.paths[row])} ({self.place.format(self.lines[row])})"

    def duration(self, row: int) -> float | None:
        """The listed duration, if there is one."""
        if not self.lines or math.isnan(self.durations[row]):
            return None
        return self.durations[row]

    def segment(self, row: int) -> tuple[float, float | None]:
        """The offset and duration to read. A duration cuts only beside an offset."""
        if not self.lines or math.isnan(self._offsets[row]):
            return 0.0, self.duration(row) if self.always_cuts else None
        duration = self.duration(row)
        if self.has_segments and duration is not None and duration <= 0:
            raise Unreadable(
                "its segment does not end after it starts. To read to the end of the file, "
                "leave the end blank or write -1"
            )
        return self._offsets[row], duration

    def labels(self, row: int, length: int, rate: int) -> dict[str, Any]:
        """An item without its audio. `length`, in samples, stands in for a blank duration."""
        item = {"sample_rate": rate, "path": self.paths[row]}
        if self.lines:
            item.update(self._values[row])
        if self.duration_column:
            key, per_second = self.duration_column
            item[key] = per_second * (self.duration(row) or length / rate)
        if self.offset_column:
            item[self.offset_column] = self.segment(row)[0]
        return item

    def whole_column(self, name: str) -> list[Any] | None:
        """Every row's value, if that is quicker than asking for each row's labels."""
        return None

    def misplaced_files(self) -> str | None:
        """What to try, if the first files of a manifest are all missing."""
        first_paths = [self.paths[row] for row in range(min(len(self), _NAMED))]
        if not self.lines or any(map(os.path.exists, first_paths)):
            return None
        if "://" in first_paths[0]:
            return "The paths are URLs. Download the files, and list where they are."
        folders = zip(*(path.replace("\\", "/").split("/")[:-1] for path in first_paths))
        folder = "/".join(names[0] for names in takewhile(lambda n: len(set(n)) == 1, folders))
        if foreign := _FOREIGN_START.search(folder):
            folder = foreign[0]
        mapping = f'root={{{literal(shown_path(folder or "/their/data"))}: "your/folder"}}'
        return (
            "The first files are all missing. If their paths are relative to another folder, give "
            f"that as root. If they start with a variable or another machine's folder, replace it: "
            f"{mapping}. If they lack a folder or an ending, give path {TEMPLATE}."
        )


class Measurement(NamedTuple):
    """What the headers say of a clip."""

    file_rate: int
    channels: int
    # In samples at the output rate.
    length: int


@dataclass
class ClipReader:
    """Measures and decodes clips: a file, a segment or channel of one, or a file for each channel.

    It opens a recording once to measure all of its segments.
    """

    listing: Listing
    # None reads each file at its own rate.
    sample_rate: int | None
    mono: bool
    keep_int16: bool
    limits: AudioLimits
    _probed: dict[str, decode.Info | Unreadable] = field(default_factory=dict)

    def measure(self, row: int) -> Measurement:
        first, *others = _each_file(self.listing.files(row), self._probe)
        for other in others:
            _check_channels_match((first.frames, first.rate), (other.frames, other.rate))
        request = self._request(row)
        if self.listing.has_segments:
            _check_segment(request, first)
        request.span(first)  # which checks the offset and the limits
        channels = first.channels + sum(other.channels for other in others)
        if (channel := self.listing.channel(row)) is not None:
            _check_has_channel(channels, channel)
            channels = 1
        return Measurement(first.rate, channels, request.length(first))

    def _request(self, row: int) -> Request:
        offset, duration = self.listing.segment(row)
        in_frames = self.listing.in_frames
        return Request(self.limits, self.sample_rate, offset, duration, in_frames, self.keep_int16)

    def _probe(self, path: File) -> decode.Info:
        if not isinstance(path, str):
            return decode.probe(path, limits=self.limits, sample_rate=self.sample_rate)
        if path not in self._probed:
            listing = self.listing
            shares_files = listing.has_segments or listing.always_cuts or listing.offset_column
            if not shares_files:
                self._probed.clear()
            try:
                found = decode.probe(path, limits=self.limits, sample_rate=self.sample_rate)
                self._probed[path] = found
            except Unreadable as cause:
                # A copy, since the traceback would keep the file's buffers alive.
                self._probed[path] = copy.copy(cause)
        if isinstance(known := self._probed[path], Unreadable):
            raise copy.copy(known)
        return known

    def read(
        self, row: int, window: Window | None = None, speed: tuple[int, int] = (1, 1)
    ) -> tuple[decode.Samples, int]:
        """`[channels, frames]`, and their rate. `window` is a stretch of the clip at that speed."""
        files, channel = self.listing.files(row), self.listing.channel(row)
        request = self._request(row)
        if window is not None or speed != request.speed:
            request = request._replace(window=window, speed=speed)
        if len(files) > 1:
            return self._read_joined(files, request._replace(keep_int16=False))
        if channel is None:
            return decode.read(files[0], request, self.mono)
        samples, rate = decode.read(files[0], request, False)
        _check_has_channel(len(samples), channel)
        return samples[channel : channel + 1].copy(), rate

    def _read_joined(self, files: list[File], request: Request) -> tuple[decode.Samples, int]:
        channels = 0

        def read_within_limits(file: File) -> tuple[decode.Samples, int]:
            nonlocal channels
            samples, rate = decode.read(file, request, False)
            channels += len(samples)
            # The limits are for the whole clip, however many files it has.
            check_format(self.limits, self.limits.min_sample_rate, channels)
            check_size(self.limits, samples.itemsize * samples.shape[1] * channels)
            return samples, rate

        parts = _each_file(files, read_within_limits)
        first, rate = parts[0]
        for other, other_rate in parts[1:]:
            _check_channels_match((first.shape[1], rate), (other.shape[1], other_rate))
        samples = np.concatenate([part for part, _ in parts])
        if self.mono:
            samples = samples.mean(0, keepdims=True)
        return samples, rate


def _each_file(files: list[File], function: Callable[[Any], T]) -> list[T]:
    """Apply `function` to a clip's files. A message names the first, so a fault names any other."""
    results = [function(files[0])]
    for number, file in enumerate(files[1:], 2):
        try:
            results.append(function(file))
        except Unreadable as cause:
            name = shown_path(file) if isinstance(file, str) else f"number {number}"
            fact = f"its other file, {name}, cannot be read: {cause.fact}"
            raise Unreadable(fact, cause.limits) from None
    return results


def _check_segment(request: Request, info: decode.Info) -> None:
    """A segment must lie in its file. One that does not usually shows a wrong unit."""
    per_second = info.rate if request.in_frames else 1
    start, seconds = request.offset / per_second, info.frames / info.rate
    file_end = f"and the file ends at {seconds:g} s. {_CHECK_UNIT}"
    if start and start >= seconds:
        raise Unreadable(f"its segment starts at {start:g} s, {file_end}")
    if info.frames and not request.length(info):
        raise Unreadable("its segment is shorter than one sample. Check unit, and its end")
    duration = (request.duration or 0) / per_second
    if start + duration > seconds and is_misstated(duration, seconds - start):
        raise Unreadable(f"its segment ends at {start + duration:g} s, {file_end}")


def _check_channels_match(first: tuple[int, int], other: tuple[int, int]) -> None:
    """Each is a number of frames and a rate."""
    if first != other:
        raise Unreadable(
            f"the files of its channels differ: one has {first[0]:,} frames at {first[1]} Hz, "
            f"and another {other[0]:,} at {other[1]} Hz. Give them one length and rate"
        )


def _check_has_channel(channels: int, wanted: int) -> None:
    if wanted >= channels:
        raise Unreadable(f"its segment is of channel {wanted}, and it has {channels}. Count from 0")


class Survey:
    """Every listed clip's rate, and channels and length, or 0 where its file was not opened.

    With `trust_durations`, a file whose duration is listed need only exist.
    """

    def __init__(self, reader: ClipReader, *, trust_durations: bool, progress: bool) -> None:
        self._listing = listing = reader.listing
        self._rates = np.zeros(len(listing), np.int64)
        self.shapes: NDArray[np.int64] = np.zeros((len(listing), 2), np.int64)
        channels, lengths = self.shapes.T
        self.unreadable: dict[int, str] = {}
        # Segments are always measured, since that is what shows a wrong unit.
        trusts = trust_durations and listing.trusts_durations and not listing.has_segments
        check_exists: Any = functools.lru_cache(maxsize=1)(decode.check_exists)
        for row in track(range(len(listing)), "Reading audio headers", len(listing), show=progress):
            try:
                # A clip's files must be seen to match, which reading it at another rate would hide.
                files = listing.files(row) if trusts else []
                if len(files) == 1 and listing.duration(row) is not None:
                    check_exists(files[0])
                else:
                    self._rates[row], channels[row], lengths[row] = reader.measure(row)
            except Unreadable as cause:
                self.unreadable[row] = str(cause)

    def unreadable_report(self) -> str:
        listing, rows = self._listing, list(self.unreadable)
        lines = [f"{len(rows):,} of {len(listing):,} files cannot be read:"]
        lines += [f"  {listing.where(row)}: {self.unreadable[row]}." for row in rows[:_NAMED]]
        if len(rows) > _NAMED:
            lines.append(f"  and {len(rows) - _NAMED:,} more")
        if advice := listing.misplaced_files():
            lines.append(advice)
        return "\n".join(lines)

    def common_rate(self) -> int:
        rates, counts = np.unique(self._rates[self._rates > 0], return_counts=True)
        if len(rates) == 1:
            return int(rates[0])
        order = np.argsort(-counts, kind="stable")[:_NAMED]
        lines = ["The files have different sample rates:"]
        for rate, count in zip(rates[order], counts[order].tolist()):
            names = [self._listing.where(row) for row in np.flatnonzero(self._rates == rate)[:3]]
            if count > len(names):
                names.append("...")
            lines.append(f"  {rate} Hz, {count:,} file{'s' * (count > 1)}: {', '.join(names)}")
        lines.append(f"To resample them all:  AudioFiles(source, sample_rate={rates[order[0]]})")
        raise AudioError("\n".join(lines))
