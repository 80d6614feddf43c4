"""Measure and decode a listing's clips."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from padcollate._util.checks import checking_dataset
from padcollate._util.progress import track
from padcollate.audio.corpora.listing import NAMED, File, Listing, shown_path
from padcollate.audio.corpora.options import offer
from padcollate.audio.reading import byte_source, decode
from padcollate.audio.reading.damage import Unreadable
from padcollate.audio.reading.limits import AudioLimits, check_format
from padcollate.audio.reading.segments import Info, Request, Samples, Window
from padcollate.errors import AudioError, Explanation

T = TypeVar("T")

# Lossy codecs and resampling overshoot full scale, but not by this factor.
_OVERSHOOT = 2.0
# A slow clip's rounded length may be this many samples more than resampling gives.
_MOST_FILLED = 12
# Manifests round their durations, to steps of up to this many seconds.
_ROUNDING = 0.1


class ClipReader:
    """Measures and decodes clips: a file, a segment or channel of one, or a file for each channel.

    A corpus and all that are made from it share one. With no `rate`, each file keeps its own.
    """

    def __init__(
        self,
        listing: Listing,
        rate: int | None,
        mono: bool,
        dtype: torch.dtype,
        limits: AudioLimits,
    ) -> None:
        self.rate = rate
        self.mono = mono
        self._listing = listing
        self._is_int16 = dtype is torch.int16
        self._limits = limits
        self._measuring = Request(limits, rate, in_frames=listing.in_frames, only_measures=True)
        # Each clip's channels and length by its header, or 0 channels if that was not read.
        self._shapes = np.zeros((len(listing), 2), np.int64)
        # Each file's header or fault, so that its segments open it only once.
        self._probed: dict[str, Info | Unreadable] = {}
        self._warned: set[str] = set()

    def survey(self, *, skips: bool, progress: bool) -> dict[int, str]:
        """Measure the clips, and settle their rate. Gives the cause for each that is left out."""
        listing = self._listing
        rates = np.zeros(len(listing), np.int64)
        unreadable = {}
        trusts = self.rate and not skips and listing.trusts_durations
        check_exists: Any = functools.lru_cache(maxsize=1)(byte_source.check_exists)
        for row in track(range(len(listing)), "Reading audio headers", len(listing), show=progress):
            try:
                # A clip's files must be seen to match, which reading it at another rate would hide.
                if trusts and listing.duration(row) and len(files := listing.files(row)) == 1:
                    check_exists(files[0])
                else:
                    rates[row] = self.measure(row)
            except Unreadable as cause:
                unreadable[row] = str(cause)
        self._probed.clear()
        _report_unreadable(listing, unreadable, skips)
        if listing.is_mono and not self.mono and self._shapes[:, 0].max() > 1:
            fact = "The table's column asks for one channel, and some clips have more."
            raise AudioError(f"{fact}\n{offer('To mix them down', mono=True)}")
        self.rate = self.rate or _common_rate(listing, rates)
        return unreadable

    def lengths(self) -> NDArray[np.int64]:
        """Each clip's length by its header, or else by its listed duration, or else 0."""
        channels, lengths = self._shapes.T
        if not self._listing.durations:
            return lengths.copy()
        listed = np.rint(np.nan_to_num(np.array(self._listing.durations)) * (self.rate or 0))
        return np.where(channels, lengths, listed).astype(np.int64)

    def measured_length(self, row: int) -> int:
        if not self._shapes[row, 0]:
            self.measure(row)
        return int(self._shapes[row, 1])

    def measured_shapes(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        """These clips' channels and lengths, for which it reads any headers that it lacks."""
        unread = np.unique(rows[self._shapes[rows, 0] == 0]).tolist()
        for row in track(unread, "Reading audio headers", len(unread)):
            try:
                self.measure(row)
            except Unreadable as cause:
                raise AudioError(f"Cannot read {self._listing.where(row)}: {cause}.") from None
        self._probed.clear()
        return self._shapes[rows]

    def measure(self, row: int) -> int:
        """Record a clip's shape, and give its file's own rate."""
        request = self._request(row)
        info = _joined(_each_file(self._listing.files(row), self._probe), self._limits)
        if self._listing.has_segments:
            _check_segment(request, info)
        request.span(info)  # which checks the offset and the limits
        self._shapes[row, 0] = len(range(info.channels)[self._channels(row, info.channels)])
        self._shapes[row, 1] = request.length(info)
        return info.rate

    def _probe(self, file: File) -> Info:
        if not isinstance(file, str):
            return decode.probe(file, self._measuring)
        if file not in self._probed:
            listing = self._listing
            if not (listing.has_segments or listing.always_cuts or listing.offset_column):
                self._probed.clear()
            try:
                self._probed[file] = decode.probe(file, self._measuring)
            except Unreadable as cause:
                # A copy, since the traceback would keep the file's buffers alive.
                self._probed[file] = Unreadable(*cause.args)
        if isinstance(known := self._probed[file], Unreadable):
            raise Unreadable(*known.args)
        return known

    def _request(self, row: int) -> Request:
        offset, duration = self._listing.segment(row)
        in_frames = self._listing.in_frames
        return Request(self._limits, self.rate, offset, duration, in_frames, self._is_int16)

    def _channels(self, row: int, count: int) -> slice:
        """Which of its file's channels a clip has."""
        if (channel := self._listing.channel(row)) is None:
            return slice(None)
        if channel >= count:
            raise Unreadable(
                f"its segment is of channel {channel}, and it has {count}. Count from 0"
            )
        return slice(channel, channel + 1)

    def read(self, row: int, request: Request | None = None) -> tuple[Samples, int]:
        """A clip's `[channels, frames]`, and their rate."""
        request = request or self._request(row)
        files = self._listing.files(row)
        if len(files) == 1 and self._listing.channel(row) is None:
            samples, rate = decode.read(files[0], request, self.mono)
        else:
            as_floats = request._replace(keep_int16=False)
            parts = _each_file(files, lambda file: decode.read(file, as_floats, False))
            rate, channels, _ = _joined([Info(r, *part.shape) for part, r in parts], self._limits)
            samples = np.concatenate([part[self._channels(row, channels)] for part, _ in parts])
            if self.mono:
                samples = samples.mean(0, keepdims=True)
        if self._is_int16 and samples.dtype.kind == "f":
            samples = self._rounded(samples, row)
        return samples, rate

    def read_window(
        self, row: int, window: Window, speed: tuple[int, int], *, is_whole: bool = False
    ) -> Samples:
        """Exactly this stretch of a clip at that speed. A whole file is read with fewer checks."""
        request = self._request(row)._replace(window=None if is_whole else window, speed=speed)
        samples = np.ascontiguousarray(self.read(row, request)[0][:, : window.length])
        missing = window.length - samples.shape[1]
        if missing > _MOST_FILLED:
            raise Unreadable("it is shorter than when it was measured. Make the dataset again")
        if missing:
            return np.pad(samples, ((0, 0), (0, missing)))
        return samples

    def _rounded(self, samples: Samples, row: int) -> Samples:
        peak = float(np.abs(samples).max(initial=0))
        fact = f"{self._listing.where(row)} peaks at {peak:.3g}, and int16 holds -1 to 1."
        if not peak <= _OVERSHOOT:
            raise AudioError(f"{fact} Read it with dtype=torch.float32.")
        if peak > 1:
            advice = "It is clipped, as others may be. dtype=torch.float32 keeps every value."
            self._warn_once("clipping", f"{fact} {advice}")
        rounded: Samples = np.rint(samples * 2**15).clip(-(2**15), 2**15 - 1).astype("i2")
        return rounded

    def check_duration(
        self, row: int, real: float, promised: float, crop: float = math.inf
    ) -> None:
        """Compare a clip's seconds with those that are listed, and any that `lengths` promised."""
        listed = self._listing.duration(row)
        if listed is None or self._listing.has_segments:
            return
        overruns = promised and min(real, crop) > promised * 1.01 + _ROUNDING
        if not overruns and not _is_misstated(listed, real):
            return
        fact = f"{self._listing.where(row)} lasts {real:.2f} s, and is listed as {listed:g} s."
        offers = []
        if real > listed:
            offers.append(offer("To cut each file at its duration, as NeMo does", segment="nemo"))
        if checking_dataset.get():
            headline = f"{fact} Fix the duration, or the offset."
            raise Explanation(headline, advice=offers).as_error(AudioError)
        if overruns:
            offers.append(offer("To measure every file instead", unreadable="skip"))
            headline = f"{fact} lengths has the listed duration, so a batch could pass its budget."
            raise Explanation(headline, advice=offers).as_error(AudioError)
        headline = f"{fact} padcollate check lists all such rows."
        self._warn_once("duration", Explanation(headline, advice=offers).text())

    def _warn_once(self, subject: str, message: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            warnings.warn(message, stacklevel=5)


def _is_misstated(listed: float, real: float) -> bool:
    return abs(listed - real) > 0.5 + real / 50


def _each_file(files: list[File], function: Callable[[File], T]) -> list[T]:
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


def _joined(files: list[Info], limits: AudioLimits) -> Info:
    """The clip that has these files' channels in turn."""
    clip = files[0]
    for other in files[1:]:
        if (other.frames, other.rate) != (clip.frames, clip.rate):
            raise Unreadable(
                f"the files of its channels differ: one has {clip.frames:,} frames at {clip.rate} "
                f"Hz, and another {other.frames:,} at {other.rate} Hz. Make them equal"
            )
        clip = clip._replace(channels=clip.channels + other.channels)
        check_format(limits, limits.min_sample_rate, clip.channels)
    return clip


def _check_segment(request: Request, info: Info) -> None:
    """A segment must lie in its file. One that does not usually shows a wrong unit."""
    per_second = info.rate if request.in_frames else 1
    start = request.offset / per_second
    duration = (request.duration or 0) / per_second
    seconds = info.frames / info.rate
    file_end = f'and the file ends at {seconds:g} s. Check unit, which is "s", "ms" or "samples"'
    if start and start >= seconds:
        raise Unreadable(f"its segment starts at {start:g} s, {file_end}")
    if info.frames and not request.length(info):
        raise Unreadable("its segment is shorter than one sample. Check unit, and its end")
    if start + duration > seconds and _is_misstated(duration, seconds - start):
        raise Unreadable(f"its segment ends at {start + duration:g} s, {file_end}")


def _report_unreadable(listing: Listing, causes: dict[int, str], skips: bool) -> None:
    if not causes:
        return
    lines = [f"{len(causes):,} of {len(listing):,} files cannot be read:"]
    lines += [f"  {listing.where(row)}: {causes[row]}." for row in list(causes)[:NAMED]]
    if len(causes) > NAMED:
        lines.append(f"  and {len(causes) - NAMED:,} more")
    if advice := listing.misplaced_files():
        lines.append(advice)
    report = "\n".join(lines)
    if len(causes) == len(listing):
        raise AudioError(report)
    if not skips:
        raise AudioError(f"{report}\n{offer('To leave them out', unreadable='skip')}")
    warnings.warn(f"{report}\nThey are left out, and listed in .skipped.", stacklevel=4)


def _common_rate(listing: Listing, each_clip: NDArray[np.int64]) -> int:
    rates, counts = np.unique(each_clip[each_clip > 0], return_counts=True)
    if len(rates) == 1:
        return int(rates[0])
    order = np.argsort(-counts, kind="stable")[:NAMED]
    lines = ["The files have different sample rates:"]
    for rate, count in zip(rates[order], counts[order].tolist()):
        names = [listing.where(row) for row in np.flatnonzero(each_clip == rate)[:3]]
        if count > len(names):
            names.append("...")
        lines.append(f"  {rate} Hz, {count:,} file{'s' * (count > 1)}: {', '.join(names)}")
    lines.append(f"To resample them all:  AudioFiles(source, sample_rate={rates[order[0]]})")
    raise AudioError("\n".join(lines))
