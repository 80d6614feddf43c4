"""Compare the samples that packets give with their timestamps, to find audio that was lost.

FFmpeg passes over most damage with no error, and all that follows would come too early. These
checks run at each packet, so that a segment after the damage meets them as a whole read does.
"""

from typing import Any

from padcollate.audio.reading.byte_source import ByteSource
from padcollate.audio.reading.damage import damaged
from padcollate.audio.reading.formats import headers

# Codec delay and padding put a header's duration off by less than this many seconds.
LEEWAY = 0.25
# Timestamps that differ by less than this many seconds may only be rounded, or from another clock.
GAP_SECONDS = 0.01
# An Opus decoder holds back a few samples when it changes mode, and its shortest packet is 2.5 ms.
_HELD_SECONDS = 0.002
# Checksums, or the bytes between packets, show loss in these.
_CHECKED_ELSEWHERE = ("matroska", "ogg", "flac", "mp3", "wav", "avi")
# The size of a transport stream's packets, and where their mark is: plain, Blu-ray and DVB.
_TRANSPORT_LAYOUTS = ((188, 0), (192, 0), (192, 4), (204, 0))
_MOST_CHECKED_BYTES = 2**24


class Timing:
    """Follows one pass over a track."""

    def __init__(self, source: ByteSource, format_name: str) -> None:
        self._source, self._format = source, format_name
        self._usual_duration: int | None = None
        self._is_wrong_length = False
        self._lag: float | None = None
        self._missing = 0.0
        self._byte: int | None = None

    def check(self, packet: Any, before: float, seconds: float) -> None:
        """Take in a packet that gave `seconds` of audio, after the others gave `before`."""
        if self._format.startswith("mov"):
            self._check_duration(packet, before, seconds)
        elif not self._format.startswith(_CHECKED_ELSEWHERE):
            self._check_gap(packet, before)

    def _check_duration(self, packet: Any, before: float, seconds: float) -> None:
        """MP4's index stores a pause as a packet that lasts longer than the others.

        A damaged packet lasts as long as the others, and decodes to another length.
        """
        if packet.is_discard or not packet.duration:
            self._usual_duration, self._is_wrong_length = None, False  # an edit trims its packets
            return
        if self._is_wrong_length:  # raised one packet late, because the last may be short
            raise damaged(f"a packet near {before:.2f} s decodes to the wrong length")
        time_base = packet.time_base
        duration = packet.duration * time_base.numerator / time_base.denominator
        if abs(duration - seconds) < _HELD_SECONDS:
            self._usual_duration = packet.duration
        elif packet.duration == self._usual_duration:
            is_trimmed = hasattr(packet, "has_sidedata") and packet.has_sidedata("skip_samples")
            self._is_wrong_length = not is_trimmed

    def _check_gap(self, packet: Any, before: float) -> None:
        if packet.pts is not None and before:  # a decoder's delay comes before its first sample
            lag = float(packet.pts * packet.time_base) - before
            gap, self._lag = 0 if self._lag is None else lag - self._lag, lag
            if gap > GAP_SECONDS and self._is_broken(packet.pos):
                raise damaged(f"some of its audio after {before:.2f} s cannot be found")
            # Steps back count too, so that uneven timestamps do not add up to a gap.
            if abs(gap) > GAP_SECONDS:
                self._missing = max(0, self._missing + gap)
            if self._missing > LEEWAY:
                self._source.warn(
                    "its timestamps have gaps, so audio may be lost and what follows comes early. "
                    "Copy or download it again, unless it is a recording that was paused"
                )
        if packet.pos is not None:
            self._byte = packet.pos

    def _is_broken(self, stop: int | None) -> bool:
        """Whether the container's own units fail to lead from the last packet to this one."""
        start, source = self._byte, self._source
        if start is None or stop is None or not 0 < stop - start < _MOST_CHECKED_BYTES:
            return False
        if self._format == "flv":
            while start < stop and (tag := source.read_at(start, 4)) and tag[0]:
                start += 15 + int.from_bytes(tag[1:], "big")
            return start != stop
        if self._format == "mpegts":
            data = source.read_at(start, stop - start)
            return all(data[mark::size].strip(b"G") for size, mark in _TRANSPORT_LAYOUTS)
        if self._format == "asf" and (size := headers.asf_properties(source).packet_size):
            # The top bit of a packet's first byte says whether the file has error correction.
            return len({byte >> 7 for byte in source.read_at(start, stop + 1 - start)[::size]}) > 1
        return False
