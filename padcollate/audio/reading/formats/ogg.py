"""Check an Ogg file's pages, and count the samples in its packets without decoding them.

Both decoders skip a damaged page in silence. libsndfile also takes the length and the target of a
seek from the pages' timestamps, which are wrong in many files that were cut or rewrapped.
"""

import struct
import zlib
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from padcollate.audio.reading.byte_source import ByteSource
from padcollate.audio.reading.damage import cut_short, damaged
from padcollate.audio.reading.segments import EntryPoints

_CONTINUED, _FIRST, _LAST = 1, 2, 4
_CHUNK = 2**16
_ENTRY_SECONDS = 2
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


class Page(NamedTuple):
    position: int
    flags: int
    timestamp: int
    serial: int
    number: int
    sizes: bytes
    body: bytes


class OggIndex(NamedTuple):
    """What the pages hold. Frames count at `rate`, which for Opus is always 48 kHz.

    `rate` is 0 unless the file is one stream of Vorbis or Opus.
    """

    is_finished: bool
    rate: int = 0
    frames: int = 0
    timestamps_agree: bool = False
    header_size: int = 0
    entry_points: EntryPoints = EntryPoints()
    channel_order: tuple[int, ...] | None = None
    has_opus_speech: bool = False


def opus_samples(packet: bytes | memoryview, start: int = 0) -> int:
    first = packet[start]
    if first & 3 < 3:
        return _OPUS_FRAMES[first >> 3] * (2 if first & 3 else 1)
    return _OPUS_FRAMES[first >> 3] * (packet[start + 1] & 63 if len(packet) > start + 1 else 0)


def is_opus_speech(first_byte: int, size: int) -> bool:
    """Whether an Opus packet is in a speech mode, or stands for a pause in transmission.

    Then the decoder may remember its past for any length of time: a steady voiced sound is
    predicted from itself, and the noise that fills a pause comes from all the sound before it.
    """
    return first_byte < 0x80 or size <= 2


def layout(source: ByteSource) -> OggIndex:
    stream: _Stream | None = None
    last_pages: dict[int, tuple[int, int, int]] = {}
    streams, gap = 0, None
    for page in _pages(source):
        if page.flags & _FIRST:
            streams += 1
            stream = _Stream.of(page) if streams == 1 else None
        else:
            number, timestamp, _ = last_pages.get(page.serial, (0, 0, 0))
            # A recording of a broadcast skips from the headers to where it joined.
            if gap is None and timestamp > 0 and page.number != number + 1:
                gap = page.position
            if stream is not None:
                stream.add(page)
        last_pages[page.serial] = page.number, page.timestamp, page.flags
    if gap is not None and (stream is None or not stream.timestamps_agree):
        raise damaged(f"an Ogg page is missing at byte {gap:,}")
    is_finished = all(flags & _LAST for _, _, flags in last_pages.values())
    return OggIndex(is_finished) if stream is None else stream.layout(is_finished)


def starting_at(source: ByteSource, header_size: int, position: int) -> ByteSource:
    """The file as it would be with no audio before the page at `position`."""
    prefix = bytearray(source.read_at(0, header_size))
    if prefix[28:36] == b"OpusHead":
        # The encoder's delay does not apply here, whatever a decoder makes of a late start.
        prefix[38:40], prefix[22:26] = bytes(2), bytes(4)
        prefix[22:26] = _checksum(bytes(prefix[: 28 + prefix[27]]))
    return source.spliced(bytes(prefix), position)


def _pages(source: ByteSource) -> Iterator[Page]:
    at, has_ended = 0, False
    while at < source.size:
        head = source.read_at(at, 27 + 255)
        if not head.startswith(b"OggS\0"[: len(head)]) or not head:
            at = _next_page(source, at)
            if at == source.size and not has_ended:
                raise cut_short("it ends in the middle of an Ogg stream")
            continue
        body_start = 27 + (head[26] if len(head) > 26 else 0)
        sizes = head[27:body_start]
        body = source.read_at(at + body_start, sum(sizes))
        if len(head) < body_start or len(body) < sum(sizes):
            raise cut_short("it ends in the middle of an Ogg page")
        if _checksum(head[:22] + bytes(4) + head[26:body_start] + body) != head[22:26]:
            raise damaged(f"the Ogg page at byte {at:,} fails its checksum")
        flags, timestamp, serial, number = struct.unpack_from("<BqII", head, 5)
        yield Page(at, flags, timestamp, serial, number, sizes, body)
        at += body_start + len(body)
        has_ended = bool(flags & _LAST)


def _next_page(source: ByteSource, at: int) -> int:
    """Pass over bytes that are not a page, such as a tag."""
    while len(chunk := source.read_at(at, _CHUNK)) > 4:
        found = chunk.find(b"OggS\0")
        if found >= 0:
            return at + found
        at += len(chunk) - 4
    return source.size


def _checksum(page: bytes) -> bytes:
    # Ogg's CRC is zlib's with the bits in the other order, and without its two inversions.
    mirrored = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return mirrored.to_bytes(4, "big").translate(_REVERSED_BITS)


class _Stream:
    """Adds up the samples of a Vorbis or Opus stream, and compares them with its timestamps."""

    def __init__(
        self, rate: int, blocks: tuple[int, int] | None, channels: int, delay: int = 0
    ) -> None:
        self.timestamps_agree = True
        self._delay = delay
        self._rate, self._blocks, self._order = rate, blocks, _WAV_ORDER.get(channels)
        self._headers_left, self._header_size = 1 if blocks is None else 2, 0
        self._frames = self._previous_block = 0
        self._unfinished: int | None = None  # the samples of a packet that the next page finishes
        self._first_timestamp: int | None = None
        self._can_enter, self._has_speech = True, False
        self._positions, self._entry_frames = array("q"), array("q")

    @classmethod
    def of(cls, page: Page) -> "_Stream | None":
        body = page.body
        if body.startswith(b"OpusHead") and len(body) >= 19:
            # Mapping 1 is surround sound. The others, such as ambisonics, have no speaker order.
            return cls(48_000, None, body[9] if body[18] == 1 else 0, body[10] + 256 * body[11])
        if body.startswith(b"\x01vorbis") and len(body) >= 30:
            blocks = 1 << (body[28] & 15), 1 << (body[28] >> 4)
            return cls(int.from_bytes(body[12:16], "little"), blocks, body[11])
        return None

    def add(self, page: Page) -> None:
        if self._headers_left > 0:
            self._headers_left -= sum(size < 255 for size in page.sizes)
            self._header_size = page.position + 27 + len(page.sizes) + len(page.body)
            self._can_enter = self._headers_left >= 0
            return
        counts = self._packet_samples(page)
        if not counts:
            return
        # A Vorbis decoder gives nothing for the first packet that it sees.
        entry = self._frames + (0 if self._blocks is None else counts[0])
        # libsndfile drops only the part of the encoder's delay that lies after the stream's start.
        entry -= max(0, self._delay - (self._first_timestamp or 0))
        previous = self._entry_frames[-1] if self._entry_frames else 0
        is_whole = not page.flags & (_CONTINUED | _LAST) and len(counts) > bool(self._blocks)
        if is_whole and entry >= previous + _ENTRY_SECONDS * self._rate:
            self._positions.append(page.position)
            self._entry_frames.append(entry)
        self._frames += sum(counts)
        ahead = page.timestamp - self._frames
        if self._first_timestamp is None:
            self._first_timestamp = 0 if page.flags & _LAST else ahead
        # The last page's timestamp is early by the padding that fills its last packet.
        padding = counts[-1] + self._rate // 100 if page.flags & _LAST else 0
        self.timestamps_agree &= 0 <= self._first_timestamp - ahead <= padding

    def _packet_samples(self, page: Page) -> list[int]:
        """The samples of each packet that ends on this page."""
        counts, at, body, blocks = [], 0, page.body, self._blocks
        samples = self._unfinished if page.flags & _CONTINUED else None
        if samples is None and page.flags & _CONTINUED:
            self.timestamps_agree, self._can_enter, samples = False, False, 0
        for size in page.sizes:
            if samples is None and size:
                if blocks is None:
                    samples = opus_samples(body, at)
                    self._has_speech |= is_opus_speech(body[at], size)
                else:
                    # Encoders use mode 0 for short blocks and 1 for long. If one does not, the
                    # timestamps disagree with this count, and it is not used.
                    block = blocks[body[at] >> 1 & 1]
                    samples = self._previous_block and (self._previous_block + block) // 4
                    self._previous_block = block
            at += size
            if size < 255 and samples is not None:
                counts.append(samples)
                samples = None
        self._unfinished = samples
        return counts

    def layout(self, is_finished: bool) -> OggIndex:
        # A stream that starts late is an excerpt, such as a segment that FFmpeg split off, and
        # those have no mark at their end.
        is_finished |= (self._first_timestamp or 0) > 0
        is_trimmed = (self._first_timestamp or 0) < 0
        is_counted = self._blocks is None or self.timestamps_agree
        can_enter = self._can_enter and is_counted and not is_trimmed
        return OggIndex(
            is_finished,
            self._rate,
            self._frames,
            self.timestamps_agree and not is_trimmed,
            self._header_size,
            EntryPoints(self._positions, self._entry_frames) if can_enter else EntryPoints(),
            self._order,
            self._has_speech,
        )
