"""Check an Ogg file's pages, and count its samples.

Both decoders skip a damaged page in silence. libsndfile also takes the length and the target of a
seek from the pages' timestamps, which are wrong in many files that were cut or rewrapped.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from padcollate.audio.reading.byte_source import ByteSource
from padcollate.audio.reading.damage import cut_short, damaged
from padcollate.audio.reading.formats import little

_CONTINUED, _FIRST, _LAST = 1, 2, 4
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
# The samples in one Opus frame at 48 kHz, by the top five bits of its packet's first byte.
_OPUS_FRAMES = (480, 960, 1920, 2880) * 3 + (480, 960) * 2 + (120, 240, 480, 960) * 4
# Where each channel of a WAV or FLAC file is in Vorbis's order, by the number of channels.
_WAV_ORDER = {
    3: (0, 2, 1),
    5: (0, 2, 1, 3, 4),
    6: (0, 2, 1, 5, 3, 4),
    7: (0, 2, 1, 6, 5, 3, 4),
    8: (0, 2, 1, 7, 5, 6, 3, 4),
}


class _Page(NamedTuple):
    position: int
    flags: int
    timestamp: int
    serial: int
    number: int
    sizes: bytes
    body: bytes


class OggIndex:
    """An Ogg file's pages, checked, with the samples in their packets counted and not decoded.

    It `is_plain` if it is one stream of Vorbis or Opus, whose timestamps agree with that count.
    Frames count at `rate`, which for Opus is always 48 kHz.
    """

    def __init__(self, source: ByteSource) -> None:
        self.rate = self.frames = self.delay = 0
        self.start = 0  # the timestamp of the first sample
        self.is_plain = True
        self.channel_order: tuple[int, ...] | None = None
        self._blocks: tuple[int, ...] = ()  # Vorbis's two block sizes
        self._headers_left = self._previous_block = 0
        self._unfinished: int | None = None  # the samples of a packet that the next page finishes
        last_pages: dict[int, _Page] = {}
        for page in _pages(source):
            last = last_pages.get(page.serial)
            if not last_pages:
                self._read_header(page.body)
            elif last is None or page.flags & _FIRST:
                self.rate = 0
            # A recording of a broadcast skips from the headers to where it joined.
            elif last.timestamp > 0 and page.number != last.number + 1:
                raise damaged(f"an Ogg page is missing at byte {page.position:,}")
            elif self.rate:
                self._add(page)
            last_pages[page.serial] = page
        # A stream that starts late is an excerpt, such as a segment that FFmpeg split off, and
        # those have no mark at their end.
        self.is_finished = self.start > 0 or all(p.flags & _LAST for p in last_pages.values())
        self.is_plain &= self.rate > 0 and self.start >= 0

    def _read_header(self, body: bytes) -> None:
        if body.startswith(b"OpusHead") and len(body) >= 19:
            self.rate, self._headers_left, self.delay = 48_000, 1, little(body[10:12])
            # Mapping 1 is surround sound. The others, such as ambisonics, have no speaker order.
            if body[18] == 1:
                self.channel_order = _WAV_ORDER.get(body[9])
        elif body.startswith(b"\x01vorbis") and len(body) >= 30:
            self.rate, self._headers_left = little(body[12:16]), 2
            self._blocks = 1 << (body[28] & 15), 1 << (body[28] >> 4)
            self.channel_order = _WAV_ORDER.get(body[11])

    def _add(self, page: _Page) -> None:
        if self._headers_left > 0:
            self._headers_left -= sum(size < 255 for size in page.sizes)
            return
        counts = self._packet_samples(page)
        if not counts:
            return
        ahead = page.timestamp - self.frames - sum(counts)
        if not self.frames and not page.flags & _LAST:
            self.start = ahead
        self.frames += sum(counts)
        padding = 0
        if page.flags & _LAST:  # its timestamp is early by the padding that fills its last packet
            padding = counts[-1] + self.rate // 100
        self.is_plain &= 0 <= self.start - ahead <= padding

    def _packet_samples(self, page: _Page) -> list[int]:
        """The samples of each packet that ends on this page."""
        counts, at, body, blocks = [], 0, page.body, self._blocks
        samples = None
        if page.flags & _CONTINUED:
            samples = self._unfinished or 0
            if self._unfinished is None:
                self.is_plain = False
        for size in page.sizes:
            if samples is None and size and blocks:
                # Encoders use mode 0 for short blocks and 1 for long. If one does not, the
                # timestamps disagree with this count, and it is not used.
                block = blocks[body[at] >> 1 & 1]
                samples = self._previous_block and (self._previous_block + block) // 4
                self._previous_block = block
            elif samples is None and size:
                frames = (1, 2, 2, 0)[body[at] & 3] or little(body[at + 1 : at + 2]) & 63
                samples = frames * _OPUS_FRAMES[body[at] >> 3]
            at += size
            if size < 255 and samples is not None:
                counts.append(samples)
                samples = None
        self._unfinished = samples
        return counts


def _pages(source: ByteSource) -> Iterator[_Page]:
    at, has_ended = 0, False
    while head := source.read_at(at, 27 + 255):
        if not head.startswith(b"OggS\0"[: len(head)]):
            # Pass over bytes that are not a page, such as a tag.
            at += max(1, len(head.partition(b"OggS\0")[0]) - 4)
            if at >= source.size and not has_ended:
                raise cut_short("it ends in the middle of an Ogg stream")
            continue
        body_start = 27 + little(head[26:27])
        sizes = head[27:body_start]
        body = source.read_at(at + body_start, sum(sizes))
        if len(head) < body_start or len(body) < sum(sizes):
            raise cut_short("it ends in the middle of an Ogg page")
        if _checksum(head[:22] + bytes(4) + head[26:body_start] + body) != head[22:26]:
            raise damaged(f"the Ogg page at byte {at:,} fails its checksum")
        flags, timestamp, serial, number = struct.unpack_from("<BqII", head, 5)
        yield _Page(at, flags, timestamp, serial, number, sizes, body)
        at += body_start + len(body)
        has_ended = bool(flags & _LAST)


def _checksum(page: bytes) -> bytes:
    # Ogg's CRC is zlib's with the bits in the other order, and without its two inversions.
    mirrored = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return mirrored.to_bytes(4, "big").translate(_REVERSED_BITS)
