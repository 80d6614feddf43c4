"""Which frames of a recording are wanted, and what reading them gives."""

import math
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


_NEVER = 2**63


class Request(NamedTuple):
    """What to read: a slice of the file as it would be if all of it were resampled."""

    limits: AudioLimits
    sample_rate: int | None = None
    offset: float = 0
    duration: float | None = None
    # Whether those two count frames at the file's own rate, and not seconds.
    in_frames: bool = False
    keep_int16: bool = False
    # A stretch from the offset on, in place of `duration`.
    window: Window | None = None
    # As a numerator and a denominator.
    speed: tuple[int, int] = (1, 1)
    # Whether only the file's `Info` is wanted, and none of its samples.
    only_measures: bool = False

    @property
    def has_end(self) -> bool:
        return self.duration is not None or self.window is not None

    @property
    def is_whole(self) -> bool:
        return not (self.offset or self.has_end or self.only_measures)

    def rates(self, rate: int) -> tuple[int, int]:
        """The two rates between which a file at `rate` is resampled."""
        return rate * self.speed[0], (self.sample_rate or rate) * self.speed[1]

    def wanted(self, rate: int) -> Window:
        """The output samples that are wanted, if the file is long enough."""
        if self.is_whole:
            return Window(0, _NEVER)
        given, output = self.rates(rate)
        per_unit = output / given if self.in_frames else output / self.speed[0]
        start = _whole(self.offset * per_unit)
        if self.window is not None:
            return Window(start + self.window.start, self.window.length)
        if self.duration is None:
            return Window(start, _NEVER)
        return Window(start, _whole(self.duration * per_unit))

    def length(self, info: Info) -> int:
        """How many output samples there are."""
        start, length = self.wanted(info.rate)
        total = resampled_length(info.frames, *self.rates(info.rate))
        return max(0, min(length, total - start))

    def bounds(self, rate: int) -> tuple[int, int]:
        """The first frame to decode, and the most that are needed."""
        if self.only_measures:
            return _NEVER, 0
        return self.wanted(rate).source(*self.rates(rate))[:2]

    def span(self, info: Info) -> tuple[int, int]:
        """The first frame to decode and how many there are, once they fit the limits."""
        if self.only_measures:
            return 0, 0
        start, count = 0, info.frames
        if not self.is_whole:
            seconds = self.offset / info.rate if self.in_frames else self.offset
            if _whole(seconds * info.rate) > info.frames:
                raise Unreadable(
                    f"the offset, {seconds:.12g} s, is past its end at "
                    f"{info.frames / info.rate:.3f} s. Give it in seconds"
                )
            start, count = self.bounds(info.rate)
            start = min(start, info.frames)
            count = min(count, info.frames - start)
        check_size(self.limits, self.size(info.rate, info.channels, count))
        return start, count

    def size(self, rate: int, channels: int, frames: int) -> int:
        """The bytes that these frames take when decoded, or when resampled if that is more."""
        given, output = self.rates(rate)
        if given == output:
            return 4 * channels * frames
        # A segment counts only its own samples, and not the margin for resampling them.
        length = min(resampled_length(frames, given, output), self.wanted(rate).length)
        return 4 * channels * max(length, resampled_length(length, output, given))


def _whole(samples: float) -> int:
    return round(min(samples, _NEVER))


def resampled_length(frames: int, rate: int, new_rate: int) -> int:
    return (2 * frames * new_rate + rate) // (2 * rate)
