"""How large a recording may be before it is taken for a damaged one."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from padcollate._util.checks import check_int
from padcollate.audio.reading.damage import Unreadable, damaged


@dataclass(frozen=True, kw_only=True)
class AudioLimits:
    """The range of recordings that `load` and `AudioFiles` accept.

    A few wrong bytes in a header can ask for terabytes, so each limit is checked before any memory
    is allocated. A file that states no length is checked while it is decoded. The error shows the
    `limits` that would accept the file.

    >>> AudioLimits(min_sample_rate=1).max_channels
    1024

    Args:
        min_sample_rate: The lowest rate a file may have, in Hz. Lower it for sensor data.
        max_sample_rate: The highest rate a file may have, in Hz.
        max_channels: The most channels a file may have.
        max_decoded_bytes: The most bytes that one read may give, at 4 bytes for each sample of
            each of the file's channels, both before and after resampling. The default, 16 GiB, is
            12 hours of stereo at 48 kHz. A segment counts only its own samples.
    """

    min_sample_rate: int = 100
    max_sample_rate: int = 4_000_000
    max_channels: int = 1024
    max_decoded_bytes: int = 16 * 2**30

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, check_int(field.name, getattr(self, field.name)))
        if self.min_sample_rate > self.max_sample_rate:
            raise ValueError(
                f"min_sample_rate, {self.min_sample_rate}, must not be above max_sample_rate, "
                f"{self.max_sample_rate}."
            )


DEFAULT_LIMITS = AudioLimits()


def check_limits(limits: Any) -> AudioLimits:
    """The limits that a user's `limits` option stands for."""
    if limits is None:
        return DEFAULT_LIMITS
    if not isinstance(limits, AudioLimits):
        raise TypeError(
            f"limits must be None or a pc.audio.AudioLimits(...), not a {type(limits).__name__}."
        )
    return limits


def check_format(limits: AudioLimits, rate: int, channels: int) -> None:
    if not rate or not channels:
        raise damaged(f"its header gives a rate of {rate:,} Hz and {channels:,} channels")
    faults, needed = [], {}
    if rate < limits.min_sample_rate:
        faults.append(f"its rate, {rate:,} Hz, is under the limit of {limits.min_sample_rate:,}")
        needed["min_sample_rate"] = rate
    if rate > limits.max_sample_rate:
        faults.append(f"its rate, {rate:,} Hz, is over the limit of {limits.max_sample_rate:,}")
        needed["max_sample_rate"] = rate
    if channels > limits.max_channels:
        faults.append(f"its {channels:,} channels are over the limit of {limits.max_channels:,}")
        needed["max_channels"] = channels
    if faults:
        raise Unreadable(
            f"{', and '.join(faults)}. Its header may be damaged. If it is right, pass",
            _changed(limits, needed),
        )


def check_size(limits: AudioLimits, size: int) -> None:
    if size > limits.max_decoded_bytes:
        # A header's length is often a little under the truth, so the advice leaves room.
        enough = int(float(f"{size * 1.2:.2g}"))
        raise Unreadable(
            f"it would decode to {size:,} bytes, over the limit of {limits.max_decoded_bytes:,}. "
            "If it is not that long, its header is damaged. Otherwise read it in segments, or pass",
            _changed(limits, {"max_decoded_bytes": enough}),
        )


def _changed(limits: AudioLimits, needed: dict[str, int]) -> dict[str, int]:
    """The limits to offer, which include those that the user has changed already."""
    values = dataclasses.asdict(limits) | needed
    return {name: value for name, value in values.items() if value != getattr(DEFAULT_LIMITS, name)}
