"""A corpus's clips: how they are listed, and how each one is measured and decoded."""

import array
import copy
import functools
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from padcollate._util.formatting import printable, shortened
from padcollate._util.packed import PackedValues, Strings
from padcollate._util.progress import track
from padcollate.audio.reading import decode
from padcollate.audio.reading.damage import Unreadable
from padcollate.audio.reading.limits import AudioLimits, check_format, check_size
from padcollate.audio.reading.segments import Window
from padcollate.errors import AudioError, Explanation

T = TypeVar("T")

ENDINGS = (
    ".3gp .aac .ac3 .aif .aifc .aiff .amr .ape .au .caf .flac .m4a .m4b .mka .mp2 .mp3 .mp4 .nist "
    ".oga .ogg .opus .rf64 .snd .sph .w64 .wav .wave .weba .webm .wma .wv"
)
TEMPLATE = 'a template of column names, such as "wavs/{id}.wav"'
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
    # Why these may not be the clips that were meant.
    warning: Explanation | None = None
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

    def files(self, row: int) -> list[str]:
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
        return None if not self.lines or math.isnan(self.durations[row]) else self.durations[row]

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

    def misplaced_files(self) -> str | None:
        """What to try, if the first files of a manifest are all missing."""
        first_paths = [self.paths[row] for row in range(min(len(self), _NAMED))]
        if not self.lines or any(map(os.path.exists, first_paths)):
            return None
        if "://" in first_paths[0]:
            return "The paths are URLs. Download the files, and list where they are."
        return (
            "The first files are all missing. If their paths start in another folder, give that as "
            f"root. If they lack a folder or an ending, give path {TEMPLATE}."
        )


class Measurement(NamedTuple):
    """What the headers say of a clip."""

    file_rate: int
    channels: int
    # In samples at the output rate.
    length: int
    # What to say if its segment runs well past the end of its file.
    overrun: str | None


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
        listing = self.listing
        offset, duration = listing.segment(row)
        first, *others = _each_file(listing.files(row), self._probe)
        for other in others:
            _check_channels_match((first.frames, first.rate), (other.frames, other.rate))
        rate, seconds = first.rate, first.frames / first.rate
        per_second = rate if listing.in_frames else 1
        if listing.has_segments and offset and offset / per_second >= seconds:
            raise Unreadable(
                f"its segment starts at {offset / per_second:g} s, and the file ends at "
                f"{seconds:g} s. {_CHECK_UNIT}"
            )
        frames = decode.span(first.frames, rate, offset, duration, in_frames=listing.in_frames)[1]
        if listing.has_segments and first.frames and not frames:
            raise Unreadable("its segment is shorter than one sample. Check unit, and its end")
        decode.check_decoded_size(first, frames, self.limits, self.sample_rate)
        overrun = None
        if listing.has_segments and duration and is_misstated(duration / per_second, frames / rate):
            overrun = (
                f"{listing.where(row)} has a segment that ends at "
                f"{(offset + duration) / per_second:g} s, and the file ends at {seconds:g} s. "
                f"{_CHECK_UNIT}."
            )
        channels = first.channels + sum(other.channels for other in others)
        if (channel := listing.channel(row)) is not None:
            _check_has_channel(channels, channel)
            channels = 1
        output_rate = self.sample_rate or rate
        length = int(decode.resampled_length(frames, rate, output_rate))
        return Measurement(rate, channels, self._cut_length(row, length, output_rate), overrun)

    def _probe(self, path: str) -> decode.Info:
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

    def _cut_length(self, row: int, length: int, rate: int) -> int:
        """Resampling may round NeMo's cut up, and a budget relies on the listed length."""
        if self.listing.always_cuts and (duration := self.listing.duration(row)) is not None:
            return min(length, round(duration * rate))
        return length

    def read(self, row: int, window: Window | None) -> tuple[decode.Samples, int]:
        """`[channels, frames]`, and their rate."""
        files, channel = self.listing.files(row), self.listing.channel(row)
        if len(files) > 1:
            samples, rate = self._read_joined(row, files, window)
        elif channel is None:
            samples, rate = self._read_file(row, files[0], window)
        else:
            samples, rate = replace(self, mono=False)._read_file(row, files[0], window)
            _check_has_channel(len(samples), channel)
            samples = samples[channel : channel + 1].copy()
        if (length := self._cut_length(row, samples.shape[1], rate)) < samples.shape[1]:
            samples = samples[:, :length].copy()
        return samples, rate

    def _read_file(self, row: int, file: str, window: Window | None) -> tuple[decode.Samples, int]:
        return decode.read(
            file,
            self.sample_rate,
            self.mono,
            *self.listing.segment(row),
            keep_int16=self.keep_int16,
            in_frames=self.listing.in_frames,
            limits=self.limits,
            window=window,
        )

    def _read_joined(
        self, row: int, files: list[str], window: Window | None
    ) -> tuple[decode.Samples, int]:
        plain = replace(self, mono=False, keep_int16=False)
        channels = 0

        def read_within_limits(file: str) -> tuple[decode.Samples, int]:
            nonlocal channels
            samples, rate = plain._read_file(row, file, window)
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


def _each_file(files: list[str], function: Callable[[str], T]) -> list[T]:
    """Apply `function` to a clip's files. A message names the first, so a fault names any other."""
    results = [function(files[0])]
    for file in files[1:]:
        try:
            results.append(function(file))
        except Unreadable as cause:
            fact = f"its other file, {shown_path(file)}, cannot be read: {cause.fact}"
            raise Unreadable(fact, cause.limits) from None
    return results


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
        self.first_overrun: str | None = None
        # Segments are always measured, since that is what shows a wrong unit.
        trusts = trust_durations and not listing.has_segments
        check_exists = functools.lru_cache(maxsize=1)(decode.check_exists)
        for row in track(range(len(listing)), "Reading audio headers", len(listing), show=progress):
            try:
                if trusts and listing.duration(row) is not None:
                    _each_file(listing.files(row), check_exists)
                else:
                    self._rates[row], channels[row], lengths[row], overrun = reader.measure(row)
                    self.first_overrun = self.first_overrun or overrun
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
