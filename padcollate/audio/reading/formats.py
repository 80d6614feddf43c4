"""Check a file against its header, and choose its decoder.

Both decoders read some cut-off, unclosed or damaged files short, and report no error.
"""

import functools
import re
import struct
import zlib
from array import array
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from padcollate.audio.reading.byte_source import ByteSource
from padcollate.audio.reading.damage import LEEWAY, Unreadable, cut_short, damaged
from padcollate.audio.reading.limits import AudioLimits, check_format
from padcollate.audio.reading.segments import Info

TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
_HEAD = 4096
_CHUNK = 2**18
# Up to this many unknown bytes after the audio are left out with a warning.
_MOST_JUNK = 1024
_MPEG_IN_WAV = (0x50, 0x55)
_ASF = bytes.fromhex("3026b2758e66cf11")
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ASF_ENCRYPTION = (bytes.fromhex("fbb3112223bdd211"), bytes.fromhex("14e68a292226174c"))
_MATROSKA_SEGMENT = re.compile(rb"\x1a\x45\xdf\xa3.{,128}?\x18\x53\x80\x67\x01(.{7})", re.DOTALL)
_SPHERE_SIZES = re.compile(rb"\n(?:sample_count|channel_count|sample_n_bytes) -\w+ (\d{1,20})")


class Pcm16(NamedTuple):
    """Plain 16-bit WAV data, which needs no decoder."""

    start: int
    info: Info


Route = Pcm16 | Literal["wav", "flac", "mp3", "ogg", "libsndfile", "ffmpeg"]


def route(source: ByteSource, limits: AudioLimits) -> Route:
    """How to read the file. FFmpeg also gets any file that libsndfile then fails on."""
    head = source.read_at(0, _HEAD)
    if head[:4] == b"RIFF" and head[8:12] == b"WAVE":
        return _wav_route(source, head, limits)
    if head[:4] == b"OggS":
        return "ogg"
    start = _after_tags(source, 0)
    if start:
        head = source.read_at(start, _HEAD)
    if head[:4] == b"fLaC":
        return _flac_route(source, start)
    if len(head) > 1 and head[0] == 0xFF and head[1] >= 0xE0:
        return "mp3"
    _check_container(source, head)
    # libsndfile takes the headers of VOC blocks, and a chunk after W64 data, for samples.
    if start or head.startswith(b"Creative Voice File") or _has_chunk_after_w64(head, source.size):
        return "ffmpeg"
    return "libsndfile"


def _check_container(source: ByteSource, head: bytes) -> None:
    if head[:8] == _ASF and any(mark in head for mark in _ASF_ENCRYPTION):
        raise Unreadable("it is copy-protected (DRM). Get a copy that is not protected")
    declared = _declared_size(head)
    if declared > source.size and not is_placeholder(declared):
        raise cut_short(f"its header promises {declared:,} bytes, and it has {source.size:,}")
    if declared and head[:8] == _ASF and source.read_at(declared, 8) == _ASF:
        raise Unreadable("it is several WMA files end to end. Join them with FFmpeg instead")


def _has_chunk_after_w64(head: bytes, size: int) -> bool:
    at = head.find(b"data\xf3\xac\xd3\x11")
    declared = _little(head[at + 16 : at + 24])  # which counts the chunk's own 24 bytes of header
    return head[:4] == b"riff" and at > 0 and 24 < declared <= size - at - 24


def _declared_size(head: bytes) -> int:
    """The size of a file of a kind whose duration may not show that it was cut, or 0."""
    if head[:4] == b"RIFF" and head[8:12] == b"AVI ":
        return 8 + _little(head[4:8])
    if head[:8] == _ASF and (properties := head.partition(_ASF_FILE_PROPERTIES)[2][:73]):
        is_live = properties[-1] & 1
        if not is_live:
            return _little(properties[24:32])
    if (segment := _MATROSKA_SEGMENT.match(head)) and segment[1] != b"\xff" * 7:
        return segment.end() + int.from_bytes(segment[1], "big")
    if head[:7] == b"NIST_1A" and b"shorten" not in head[:1024]:
        sizes = [int(size) for size in _SPHERE_SIZES.findall(head[:1024])]
        if len(sizes) == 3:
            return 1024 + sizes[0] * sizes[1] * sizes[2]
    return 0


def _little(data: bytes) -> int:
    return int.from_bytes(data, "little")


def _after_tags(source: ByteSource, at: int) -> int:
    """Where the ID3 and APE tags that start at `at` end."""
    while len(head := source.read_at(at, 32)) == 32:
        if head[:3] == b"ID3":
            has_footer = head[3] == 4 and bool(head[5] & 0x10)
            at += 10 + 10 * has_footer + sum(head[9 - i] << 7 * i for i in range(4))
        elif head[:3] == b"TAG":
            at += 128
        elif head[:8] == b"APETAGEX" and head[23] & 0x20:  # its header, not its footer
            at += 32 + _little(head[12:16])
        else:
            break
    return at


# WAV


def _wav_route(source: ByteSource, head: bytes, limits: AudioLimits) -> Route:
    at, form = 12, b""
    while True:
        chunk = head[at : at + 24]
        if len(chunk) < 24:
            chunk = source.read_at(at, 24)
        if len(chunk) < 8:
            raise cut_short("it ends before its audio data starts")
        name, declared = struct.unpack_from("<4sI", chunk)
        at += 8
        if name == b"data":
            break
        if not _is_chunk_name(name):
            return "libsndfile"
        if name == b"fmt ":
            form = chunk[8:]
        at += declared + declared % 2
    return _wav_data_route(source, form, at, declared, limits)


def _wav_data_route(
    source: ByteSource, form: bytes, at: int, declared: int, limits: AudioLimits
) -> Route:
    """`form` is the format chunk, and the data starts at `at`."""
    if len(form) < 16:
        return "libsndfile"
    tag, channels, rate, _, block, bits = struct.unpack("<HHIIHH", form)
    check_format(limits, rate, channels)
    length = audio_bytes(source, at, declared)
    if tag == 1 and bits == 16 and block == 2 * channels:
        return Pcm16(at, Info(rate, channels, length // block))
    # libsndfile stops at the declared size, and only guesses the length of MPEG audio.
    if length > declared or tag in _MPEG_IN_WAV:
        return "ffmpeg"
    return "wav"


def audio_bytes(source: ByteSource, start: int, declared: int) -> int:
    """How many bytes from `start` on are audio, when the header says `declared`.

    A writer fills in the size when it closes the file. If it is stopped first, the size stays at 0,
    or at what it was when last updated.
    """
    present = source.size - start
    if present < 0:
        raise cut_short(f"its header puts the audio at byte {start:,}, and it has {source.size:,}")
    if declared > present and not is_placeholder(declared):
        raise cut_short(f"its header promises {declared:,} bytes of audio, and {present:,} follow")
    spare = present - declared
    if spare <= 0:
        return present
    after = source.read_at(start + declared, _HEAD)
    # Writers disagree about the byte that pads a chunk to an even length.
    if any(_is_metadata(after[pad:], spare - pad) for pad in {0, declared % 2}):
        return declared
    if not declared or is_placeholder(declared):
        return present
    if spare >= 8 and not _is_zeros_from(source, start + declared):
        fact = (
            f"its header counts {declared:,} bytes of audio, and {spare:,} more follow. If they "
            "are audio, recover a WAV file with ffmpeg -ignore_length 1 -i in out.wav, or import "
            f"the file as raw PCM from byte {start:,} on. If not, ffmpeg -i in out.wav drops them"
        )
        if spare > _MOST_JUNK:
            raise Unreadable(fact)
        source.warnings.append(fact)
    return declared


def _is_zeros_from(source: ByteSource, start: int) -> bool:
    chunks = (source.read_at(at, _CHUNK) for at in range(start, source.size, _CHUNK))
    return not any(chunk.strip(b"\0") for chunk in chunks)


def is_placeholder(size: int) -> bool:
    """Whether this is a size that a writer which cannot seek back puts in place of the true one.

    SoX, FFmpeg, arecord and GStreamer all use one of these, give or take a header or a frame.
    """
    marks = (0x7F000000, 0x7FFF0000, 0x7FFFF000, 0x80000000, 0x100000000)
    return size >= 2**62 or any(abs(size - mark) <= 4096 for mark in marks)


def _is_chunk_name(name: bytes) -> bool:
    return all(32 <= byte < 127 for byte in name)


def _is_metadata(data: bytes, room: int) -> bool:
    """Whether these bytes start a tag, or a chunk of either byte order that fits in `room`."""
    if data.startswith((*TAGS, b"LIST")):
        return True
    is_another_file = data[:4] in (b"RIFF", b"RIFX", b"FORM", b".snd", b"caff")
    length = min(_little(data[4:8]), int.from_bytes(data[4:8], "big"))
    return _is_chunk_name(data[:4]) and not is_another_file and length <= room - 8


# FLAC


def _flac_route(source: ByteSource, start: int) -> Route:
    at = flac_start(source)
    first_frame = source.read_at(at, 5)
    declared = int.from_bytes(source.read_at(start + 21, 5), "big") % 2**36
    if len(first_frame) < 5 and (declared or at != source.size):
        raise cut_short("it ends before its audio data starts")
    # A piece that was copied out of a longer file keeps its frames' numbers, which misleads a seek.
    if first_frame[4:] != b"\0":
        return "ffmpeg"
    return "flac"


def flac_start(source: ByteSource) -> int:
    """Where the first frame is. It opens with two bytes of mark, two of format, and its number."""
    at = _after_tags(source, 0) + 4
    while block := source.read_at(at, 4):
        at += 4 + int.from_bytes(block[1:], "big")
        if block[0] & 0x80 or not any(block):  # the last block of metadata, or a run of zeros
            break
    return at


# MP3, which has no index, and whose only statement of length is an optional Xing header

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
        while (start := _next_frame(source, _after_tags(source, self.end))) < source.size:
            if self.stretches and not source.read_at(self.end, 16).startswith(TAGS):
                self.warnings.append(
                    "it has bytes that are not audio between its frames, so frames may be lost"
                )
            self.end = start
            while self._follow(source.read_at(self.end, _CHUNK + 3)):
                pass
            self.stretches.append(range(start, min(self.end, source.size)))

    def _follow(self, chunk: bytes) -> bool:
        """Pass the frames that start in a chunk, and say whether they go on after it."""
        at, count, lengths = 0, self.count, self.lengths
        while at < _CHUNK:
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
        return at >= _CHUNK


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
    elif promised is None and source.size - _after_tags(source, walk.end) > _MOST_PADDING:
        yield f"it may be cut short, since its last {source.size - walk.end:,} bytes are not audio"


def _next_frame(source: ByteSource, at: int) -> int:
    """Where the next frame starts. Junk can look like one, so another must follow it."""
    while chunk := source.read_at(at, _HEAD):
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


# Ogg. Both decoders skip a damaged page in silence. libsndfile also takes the length and the target
# of a seek from the pages' timestamps, which are wrong in many files that were cut or rewrapped.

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

    Frames count at `rate`, which for Opus is always 48 kHz. `rate` is 0 unless the file is one
    stream of Vorbis or Opus.
    """

    def __init__(self, source: ByteSource) -> None:
        self.rate = self.frames = self.delay = 0
        self.start = 0  # the timestamp of the first sample
        self.timestamps_agree = True
        self.channel_order: tuple[int, ...] | None = None
        self._blocks: tuple[int, ...] = ()  # Vorbis's two block sizes
        self._headers_left = self._previous_block = 0
        self._unfinished: int | None = None  # the samples of a packet that the next page finishes
        last_pages: dict[int, _Page] = {}
        gap = None
        for page in _pages(source):
            last = last_pages.get(page.serial)
            if not last_pages:
                self._read_header(page.body)
            elif last is None or page.flags & _FIRST:
                self.rate = 0
            else:
                # A recording of a broadcast skips from the headers to where it joined.
                if last.timestamp > 0 and page.number != last.number + 1:
                    gap = gap or page.position
                if self.rate:
                    self._add(page)
            last_pages[page.serial] = page
        if gap and not (self.rate and self.timestamps_agree):
            raise damaged(f"an Ogg page is missing at byte {gap:,}")
        # A stream that starts late is an excerpt, such as a segment that FFmpeg split off, and
        # those have no mark at their end.
        self.is_finished = self.start > 0 or all(p.flags & _LAST for p in last_pages.values())
        self.timestamps_agree &= self.start >= 0

    def _read_header(self, body: bytes) -> None:
        if body.startswith(b"OpusHead") and len(body) >= 19:
            self.rate, self._headers_left, self.delay = 48_000, 1, _little(body[10:12])
            # Mapping 1 is surround sound. The others, such as ambisonics, have no speaker order.
            if body[18] == 1:
                self.channel_order = _WAV_ORDER.get(body[9])
        elif body.startswith(b"\x01vorbis") and len(body) >= 30:
            self.rate, self._headers_left = _little(body[12:16]), 2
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
        self.timestamps_agree &= 0 <= self.start - ahead <= padding

    def _packet_samples(self, page: _Page) -> list[int]:
        """The samples of each packet that ends on this page."""
        counts, at, body, blocks = [], 0, page.body, self._blocks
        samples = None
        if page.flags & _CONTINUED:
            samples = self._unfinished or 0
            if self._unfinished is None:
                self.timestamps_agree = False
        for size in page.sizes:
            if samples is None and size and blocks:
                # Encoders use mode 0 for short blocks and 1 for long. If one does not, the
                # timestamps disagree with this count, and it is not used.
                block = blocks[body[at] >> 1 & 1]
                samples = self._previous_block and (self._previous_block + block) // 4
                self._previous_block = block
            elif samples is None and size:
                frames = (1, 2, 2, 0)[body[at] & 3] or _little(body[at + 1 : at + 2]) & 63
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
        body_start = 27 + _little(head[26:27])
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
