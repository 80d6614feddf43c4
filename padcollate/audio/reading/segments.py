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


class EntryPoints(NamedTuple):
    """Places where decoding can start: their byte positions, and the frames that precede them."""

    positions: Sequence[int] = ()
    frames: Sequence[int] = ()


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

    @property
    def reads_to_the_end(self) -> bool:
        return self.duration is None and self.window is None

    def bounds(self, rate: int) -> tuple[int, int | None]:
        """The first frame wanted, and how many, or None for all that follow."""
        start, count = _bounds(rate, self.offset, self.duration, self.in_frames)
        return (start, count) if self.window is None else self._narrowed(rate, start, count)

    def span(self, info: Info) -> tuple[int, int]:
        """The first frame wanted and how many there are, once they are known to fit the limits."""
        start, count = span(
            info.frames, info.rate, self.offset, self.duration, in_frames=self.in_frames
        )
        if self.window is not None:
            start, count = self._narrowed(info.rate, start, count)
        check_size(self.limits, self.size(info.rate, info.channels, count))
        return start, count

    def _narrowed(self, rate: int, start: int, count: int | None) -> tuple[int, int]:
        assert self.window is not None
        first, frames, _ = self.window.source(rate, self.sample_rate or rate)
        if count is None:
            return start + first, frames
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
    return start, frames - start if count is None else min(count, frames - start)


def _bounds(
    rate: int, offset: float, duration: float | None, in_frames: bool
) -> tuple[int, int | None]:
    def frames(time: float) -> int:
        return round(min(time * (1 if in_frames else rate), 2**63))  # the product may be infinite

    return frames(offset), None if duration is None else frames(duration)
