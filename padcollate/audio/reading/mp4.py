"""Tell whether an MP4 file's edit list does more than skip the encoder's delay.

To apply an edit list, FFmpeg builds a second index of the packets, and for an hour of AAC the two
take 13 MB. Most files have one edit that runs to the end, which FFmpeg can apply without that.
"""

import struct

from padcollate.audio.reading.byte_source import ByteSource

_MOST_BOXES = 64
_LONGEST_DELAY = 0.2  # in seconds


def has_one_plain_edit(source: ByteSource) -> bool:
    if source.read_at(4, 4) != b"ftyp":
        return False
    paths = (b"moov/mvhd", b"moov/trak/edts/elst", b"moov/trak/mdia/mdhd")
    movie, edits, media = (_content(source, path) for path in paths)
    # Version 0 of these boxes has 32-bit times, which is enough for a day at 48 kHz.
    if any(len(box) < size or box[0] for box, size in ((movie, 16), (edits, 20), (media, 20))):
        return False
    (movie_scale,) = struct.unpack_from(">I", movie, 12)
    count, length, start, speed = struct.unpack_from(">IIiI", edits, 4)
    media_scale, media_length = struct.unpack_from(">II", media, 12)
    # The edit's length is rounded to the movie's ticks.
    reaches_end = (length + 1) * media_scale >= (media_length - start) * movie_scale
    is_delay = 0 <= start <= _LONGEST_DELAY * media_scale
    return count == 1 and is_delay and speed == 0x10000 and bool(reaches_end)


def _content(source: ByteSource, path: bytes) -> bytes:
    """The start of the box at this path, or nothing unless there is exactly one such box."""
    start, end = 0, source.size
    for name in path.split(b"/"):
        found = [span for kind, span in _boxes(source, start, end) if kind == name]
        if len(found) != 1:
            return b""
        start, end = found[0]
    return source.read_at(start, min(20, end - start))


def _boxes(source: ByteSource, at: int, end: int) -> list[tuple[bytes, tuple[int, int]]]:
    boxes: list[tuple[bytes, tuple[int, int]]] = []
    while at + 8 <= end and len(boxes) < _MOST_BOXES:
        head = source.read_at(at, 16)
        size, header = int.from_bytes(head[:4], "big"), 8
        if size == 1:
            size, header = int.from_bytes(head[8:], "big"), 16
        if size < header:  # 0 stands for the rest of the file
            break
        boxes.append((head[4:8], (at + header, min(end, at + size))))
        at += size
    return boxes
