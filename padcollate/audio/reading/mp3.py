"""Follow an MP3's frames. It has no index, and only an optional Xing header states its length."""

import functools
import re
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from padcollate.audio.reading.byte_source import ByteSource
from padcollate.audio.reading.damage import LEEWAY, cut_short
from padcollate.audio.reading.formats import CHUNK, HEAD, TAGS, after_tags

# The frames between two entry points.
_STRIDE = 128
# After a frame whose data is all there, so many more frames give the samples of a whole read.
_SETTLING = 4
# The decoder may not look at this many frames, if the header states a long delay.
_PASSED_OVER = 5
# Files are padded to a whole block of a disk. More than that is room kept for a download.
_MOST_PADDING = 2**16
_XING = re.compile(rb"(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f](.{4})(.{4})", re.DOTALL)
_KBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_LAYER_2_KBITS = (0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 0)
_LOW_RATE_KBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)


class _Frame(NamedTuple):
    """What the four bytes that start an MP3 or MP2 frame say."""

    length: int
    samples: int
    rate: int
    is_mono: bool


class Mp3Index(NamedTuple):
    """Where an MP3's frames are, and the places after its Xing header where decoding can start."""

    stretches: Sequence[range]  # the bytes of each unbroken run of frames
    warnings: Sequence[str]
    samples: int = 0  # 0 unless the file is just what its Xing header counts, all of one format
    entry_positions: Sequence[int] = ()
    entry_samples: int = 0  # between one entry and the next


@functools.lru_cache(1024)
def _frame(header: bytes) -> _Frame | None:
    if len(header) < 4 or header[0] != 0xFF or header[1] & 0xE6 not in (0xE2, 0xE4):
        return None
    version, rate_code = header[1] >> 3 & 3, header[2] >> 2 & 3
    is_mp2 = bool(header[1] & 4)
    table, samples = _KBITS, 1152
    if version != 3:
        table, samples = _LOW_RATE_KBITS, 576 * (1 + is_mp2)
    elif is_mp2:
        table = _LAYER_2_KBITS
    kbits = table[header[2] >> 4]
    if version == 1 or rate_code == 3 or not kbits:
        return None
    rate = (44_100, 48_000, 32_000)[rate_code] >> (2, 0, 1, 0)[version]
    length = samples * kbits * 125 // rate + (header[2] >> 1 & 1)
    return _Frame(length, samples, rate, header[3] >= 0xC0)


class _FrameWalk:
    """An MP3's frames, followed without decoding them."""

    def __init__(self, source: ByteSource) -> None:
        self.stretches: list[range] = []
        self.warnings: list[str] = []
        self.entry_positions = array("q")
        # The frames so far, where the last one ends, and the length for each header that was seen.
        self.count = self.end = 0
        self.lengths: dict[bytes, int] = {}
        while (start := _next_frame(source, after_tags(source, self.end))) < source.size:
            if self.stretches and not source.read_at(self.end, 16).startswith(TAGS):
                self.warnings.append(
                    "it has bytes that are not audio between its frames, so frames may be lost"
                )
            self.end = start
            while self._follow(source.read_at(self.end, CHUNK + 3)):
                pass
            self.stretches.append(range(start, min(self.end, source.size)))

    def _follow(self, chunk: bytes) -> bool:
        """Pass the frames that start in a chunk, and say whether they go on after it."""
        at, count, lengths = 0, self.count, self.lengths
        while at < CHUNK:
            header = chunk[at : at + 4]
            if header not in lengths:
                if (frame := _frame(header)) is None:
                    break
                lengths[header] = frame.length
            if count % _STRIDE == 1:
                self.entry_positions.append(self.end + at)
            at += lengths[header]
            count += 1
        self.count = count
        self.end += at
        return at >= CHUNK


def mp3_index(source: ByteSource) -> Mp3Index:
    """Compare the frames with the Xing header."""
    walk = _FrameWalk(source)
    stretches = walk.stretches
    head = stretches and source.read_at(stretches[0].start, 64)
    if not head or (first := _frame(head[:4])) is None:
        return Mp3Index([range(source.size)], [])  # such as Layer 1, or a free bit rate
    promised, size = None, None
    if xing := _XING.search(head):
        promised, size = (int.from_bytes(number, "big") for number in xing.groups())
    warnings = [*walk.warnings, *_signs_of_a_cut(source, walk, first, promised)]
    is_one_format = all(frame and frame[1:] == first[1:] for frame in map(_frame, walk.lengths))
    is_as_stated = (promised, size) == (walk.count - 1, walk.end - stretches[0].start)
    is_bare = len(stretches) == 1 and source.size - walk.end in (0, 128)  # but for an ID3v1 tag
    if not (is_one_format and is_as_stated and is_bare):
        return Mp3Index(stretches, warnings)
    samples = (walk.count - 1) * first.samples
    return Mp3Index(stretches, warnings, samples, walk.entry_positions, _STRIDE * first.samples)


def _signs_of_a_cut(
    source: ByteSource, walk: _FrameWalk, first: _Frame, promised: int | None
) -> Iterator[str]:
    # Some encoders count the header's own frame, and some do not.
    if promised is not None and walk.count < promised:
        fact = f"its header counts {promised:,} MP3 frames and it has {walk.count - 1:,}"
        if (promised - walk.count) * first.samples > LEEWAY * first.rate:
            raise cut_short(fact)
        yield f"it may be cut short, since {fact}"
    elif walk.end > source.size:
        yield "it may be cut short, since it ends in the middle of a frame"
    elif promised is None and source.size - after_tags(source, walk.end) > _MOST_PADDING:
        yield f"it may be cut short, since its last {source.size - walk.end:,} bytes are not audio"


def _next_frame(source: ByteSource, at: int) -> int:
    """Where the next frame starts. Junk can look like one, so another must follow it."""
    while chunk := source.read_at(at, HEAD):
        for mark in re.finditer(b"\xff", chunk):
            start = at + mark.start()
            if frame := _frame(source.read_at(start, 4)):
                after = source.read_at(start + frame.length, 4)
                if start + frame.length == source.size or _frame(after):
                    return start
        at += len(chunk)
    return source.size


def mp3_between(source: ByteSource, index: Mp3Index, first: int, last: int) -> tuple[bytes, int]:
    """A file of the audio between two entry points, and how many of its first samples are wrong."""
    position = index.entry_positions[first]
    (audio,) = index.stretches
    prefix = bytearray(source.read_at(audio.start, index.entry_positions[0] - audio.start))
    # The next frames' data lies in frames that are left out. They are made silent, or the decoder
    # would print errors about them, and their own bytes stay for the frames that follow.
    reservoir = silenced = 0
    while frame := _frame(source.read_at(position, 4)):
        bits, width = 8, (17, 9)[frame.is_mono]
        if frame.samples == 1152:
            bits, width = 9, (32, 17)[frame.is_mono]
        if reservoir >= 2**bits - 1:
            break
        data = bytearray(source.read_at(position, frame.length))
        side = 6 - 2 * (data[1] & 1)  # a checksum may follow the header
        # Side information opens with how many earlier bytes the decoder must keep.
        data[side : side + width] = (reservoir << 8 * width - bits).to_bytes(width, "big")
        prefix += data
        silenced += 1
        position += frame.length
        if silenced > _PASSED_OVER:
            reservoir += max(1, frame.length - side - width)
    stop = index.entry_positions[last] if last < len(index.entry_positions) else audio.stop
    prefix += source.read_at(position, stop - position)
    xing = _XING.search(prefix)
    assert xing is not None
    prefix[xing.start(2) : xing.end(2)] = len(prefix).to_bytes(4, "big")
    return bytes(prefix), (silenced + _SETTLING) * index.entry_samples // _STRIDE
