"""Follow the frames of an MP3, without decoding them.

An MP3 has no index, and its only statement of length is an optional Xing header.
"""

import re
from array import array
from typing import NamedTuple

from padcollate.audio.reading.byte_source import ByteSource
from padcollate.audio.reading.formats.headers import after_id3
from padcollate.audio.reading.segments import EntryPoints

# The frames between two entry points. A frame's data may start 511 bytes before it, which at 8
# kbit/s is 85 frames. This is also a multiple of 8, because the order in which the decoder adds its
# terms repeats every 8 frames, and that order sets the last bit of a sample.
_STRIDE = 128
# The most samples that `starting_at` gives before they equal those of the whole file.
LEAD = 2 * _STRIDE * 1152
_CHUNK = 2**18
_ID3V1 = 128
_XING = re.compile(
    rb"(?:Xing|Info)\0\0\0([\x01\x03\x05\x07\x09\x0b\x0d\x0f])(.{4})(.{4})", re.DOTALL
)
_KBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_LAYER_2_KBITS = (0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 0)
_LOW_RATE_KBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)


class Frame(NamedTuple):
    """What the four bytes that start an MP3 or MP2 frame say."""

    length: int
    samples: int
    rate: int
    is_mono: bool
    side_info: slice


class Xing(NamedTuple):
    start: int
    frame: Frame
    frames: int  # those that follow its own
    size: int | None
    size_position: int

    @property
    def seconds(self) -> float:
        return self.frames * self.frame.samples / self.frame.rate


def parse(header: bytes) -> Frame | None:
    if len(header) < 4 or header[0] != 0xFF or header[1] & 0xE6 not in (0xE2, 0xE4):
        return None
    version, rate_code = header[1] >> 3 & 3, header[2] >> 2 & 3
    is_mp2 = bool(header[1] & 4)
    table = _LOW_RATE_KBITS if version != 3 else _LAYER_2_KBITS if is_mp2 else _KBITS
    kbits = table[header[2] >> 4]
    if version == 1 or rate_code == 3 or not kbits:
        return None
    rate = (44_100, 48_000, 32_000)[rate_code] >> (2, 0, 1, 0)[version]
    samples, is_mono = 1152 if version == 3 or is_mp2 else 576, header[3] >= 0xC0
    first = 4 if header[1] & 1 else 6  # a checksum may follow the header
    side_info = ((17, 9), (32, 17))[version == 3][is_mono]
    length = samples * kbits * 125 // rate + (header[2] >> 1 & 1)
    return Frame(length, samples, rate, is_mono, slice(first, first + side_info))


def xing(source: ByteSource) -> Xing | None:
    start = after_id3(source)
    head = source.read_at(start, 64)
    frame, found = parse(head), _XING.search(head)
    if frame is None or found is None:
        return None
    size = int.from_bytes(found[3], "big") if found[1][0] & 2 else None
    return Xing(start, frame, int.from_bytes(found[2], "big"), size, found.start(3))


def entry_points(source: ByteSource) -> EntryPoints | bool:
    """False unless the file is just the frames that its Xing header counts, all of one format."""
    header = xing(source)
    if header is None or source.size - header.start - (header.size or 0) not in (0, _ID3V1):
        return False
    end, first = header.start + (header.size or 0), header.frame
    lengths: dict[bytes, int] = {}
    positions, count, at = array("q"), 0, header.start + first.length
    while at < end:
        chunk, inner = source.read_at(at, min(_CHUNK, end - at) + 3), 0
        last = min(_CHUNK, end - at)
        while inner < last:
            key = chunk[inner : inner + 4]
            if key not in lengths:
                frame = parse(key)
                if frame is None or (frame.rate, frame.is_mono) != (first.rate, first.is_mono):
                    return False
                lengths[key] = frame.length
            if not count % _STRIDE:
                positions.append(at + inner)
            inner += lengths[key]
            count += 1
        at += inner
    if at != end or count != header.frames:
        return False
    step = _STRIDE * first.samples
    return EntryPoints(positions[1:], range(0, (len(positions) - 1) * step, step))


def starting_at(source: ByteSource, points: EntryPoints, position: int) -> ByteSource:
    """The file without the frames between its first entry point and `position`.

    Its first frames stay because, in a file that was cut, the decoder may fail on some of them,
    which shifts the order of its additions for good.
    """
    header = xing(source)
    assert header is not None
    prefix = bytearray(source.read_at(header.start, points.positions[0] - header.start))
    # The next frames' data lies in frames that are left out. They are made silent, or the decoder
    # would print errors about them, and their own bytes stay for the frames that follow.
    reservoir, bits = 0, 9 if header.frame.samples == 1152 else 8
    while reservoir < 2**bits - 1:
        frame = parse(source.read_at(position, 4))
        if frame is None:
            break
        data = bytearray(source.read_at(position, frame.length))
        # Side information opens with how many earlier bytes the decoder must keep.
        width = frame.side_info.stop - frame.side_info.start
        data[frame.side_info] = (reservoir << 8 * width - bits).to_bytes(width, "big")
        prefix += data
        position += frame.length
        reservoir += max(1, frame.length - frame.side_info.stop)
    size = len(prefix) + source.size - position
    prefix[header.size_position : header.size_position + 4] = size.to_bytes(4, "big")
    return source.spliced(bytes(prefix), position)
