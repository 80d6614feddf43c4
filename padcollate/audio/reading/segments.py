"""Which frames of a recording are wanted, and what reading them gives."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from padcollate.audio.reading.damage import Unreadable
from padcollate.audio.reading.limits import AudioLimits, check_size

Samples = NDArray[Any]  # [channels, frames]: float32 between -1 and 1, or int16


# Resampling a window reads this many more samples on each side, at the lower of the two rates.
_MARGIN = 256


class Info(NamedTuple):
    rate: int
    channels: int
    frames: int


class Run(NamedTuple):
    """Samples at one rate. A file has several runs only if its rate changes midway."""

    samples: Samples
    rate: int


class Decoded(NamedTuple):
    """A segment's runs. `info` counts its frames at the rate with which the file starts."""

    info: Info
    runs: Sequence[Run]


class Window(NamedTuple):
    """A stretch of a segment, in samples at the output rate from the segment's start."""

    start: int
    length: int

    def source(self, rate: int, output_rate: int) -> tuple[int, int, int]:
        """Its first frame and count of frames at `rate`, and how many outputs come before it."""
        if rate == output_rate:
            return self.start, self.length, 0
        # Start where the two grids meet, or the samples would fall between the whole clip's.
        common = math.gcd(rate, output_rate)
        margin = _MARGIN * -(-output_rate // rate)
        periods, lead = divmod(max(0, self.start - margin), output_rate // common)
        lead += min(self.start, margin)
        count = -(-(lead + self.length + margin) * rate // output_rate)
        return periods * (rate // common), count, lead


class Request(NamedTuple):
    limits: AudioLimits
    sample_rate: int | None = None
    offset: float = 0
    duration: float | None = None
    in_frames: bool = False
    keep_int16: bool = False
    window: Window | None = None

    def bounds(self, rate: int) -> tuple[int, int]:
        """The first frame wanted, and the most that are wanted, if the file is long enough."""
        return self._narrowed(rate, *_bounds(rate, self.offset, self.duration, self.in_frames))

    def span(self, info: Info) -> tuple[int, int]:
        """The first frame wanted and how many there are, once they are known to fit the limits."""
        segment = span(info.frames, info.rate, self.offset, self.duration, in_frames=self.in_frames)
        start, count = self._narrowed(info.rate, *segment)
        check_size(self.limits, self.size(info.rate, info.channels, count))
        return start, count

    def _narrowed(self, rate: int, start: int, count: int) -> tuple[int, int]:
        if self.window is None:
            return start, count
        first, frames, _ = self.window.source(rate, self.sample_rate or rate)
        first = min(first, count)
        return start + first, min(frames, count - first)

    def size(self, rate: int, channels: int, frames: int) -> int:
        """The bytes that these frames take when decoded, or when resampled if that is more."""
        resampled = resampled_length(frames, rate, self.sample_rate or rate)
        return 4 * channels * max(frames, int(resampled))


def resampled_length(frames: Any, rate: Any, new_rate: int) -> Any:
    return (2 * frames * new_rate + rate) // (2 * rate)


def span(
    frames: int, rate: int, offset: float, duration: float | None, *, in_frames: bool = False
) -> tuple[int, int]:
    """The first frame wanted, and how many."""
    start, count = _bounds(rate, offset, duration, in_frames)
    if start > frames and in_frames:
        raise Unreadable(f"the offset, sample {start:,}, is past its end at sample {frames:,}")
    if start > frames:
        raise Unreadable(
            f"the offset, {offset:.12g} s, is past its end at {frames / rate:.3f} s. "
            "Give it in seconds"
        )
    return start, min(count, frames - start)


def _bounds(rate: int, offset: float, duration: float | None, in_frames: bool) -> tuple[int, int]:
    if in_frames:
        rate = 1
    if duration is None:
        duration = math.inf
    return round(min(offset * rate, 2**63)), round(min(duration * rate, 2**63))
