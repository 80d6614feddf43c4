"""Decide from a file's header which decoder reads it, and how far the header can be trusted.

libsndfile reads a cut-off WAV, a file that was never closed and some MP3s short, and reports no
error. FFmpeg does the same with a cut-off WMA or AVI. These checks find such files first.
"""

import re
import struct
from collections.abc import Iterator
from typing import Literal, NamedTuple

from padcollate.audio.reading.byte_source import ByteSource
from padcollate.audio.reading.damage import Unreadable, cut_short
from padcollate.audio.reading.formats import sizes
from padcollate.audio.reading.limits import AudioLimits, check_format

_HEAD = 4096
_MPEG_IN_WAV = (0x50, 0x55)
_ASF = bytes.fromhex("3026b2758e66cf11")
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ASF_ENCRYPTION = (bytes.fromhex("fbb3112223bdd211"), bytes.fromhex("14e68a292226174c"))


class Pcm16(NamedTuple):
    """Plain 16-bit WAV data, which needs no decoder."""

    start: int
    frames: int
    channels: int
    rate: int


class AsfProperties(NamedTuple):
    size: int = 0
    is_live: bool = False  # then the file's size and duration are not filled in
    packet_size: int = 0


Route = Pcm16 | Literal["libsndfile", "flac", "ogg", "mpeg", "ffmpeg"]


def route(source: ByteSource, limits: AudioLimits) -> Route:
    head = source.read_at(0, _HEAD)
    riff_form = head[8:12] if head[:4] == b"RIFF" else None
    if riff_form == b"WAVE":
        return _wav(source, head, limits)
    if riff_form == b"AVI ":
        source.remembered(sizes.check_avi)
        return "ffmpeg"
    if head.startswith(b"Creative Voice File"):
        return "ffmpeg" if sizes.voc_sound_blocks(source) > 1 else "libsndfile"
    if head[:4] == b"OggS":
        return "ogg"
    if head[:7] == b"NIST_1A":
        return _sphere(head, source.size)
    if head[:8] == _ASF:
        return _asf(source)
    if head[:4] == b"\x1a\x45\xdf\xa3":
        return _matroska(source, head)
    if head[:4] == b"riff" and sizes.has_chunk_after_w64_data(head, source.size):
        return "ffmpeg"  # libsndfile would read that chunk as audio
    if head[:4] == b".snd" and len(head) >= 24:
        check_format(limits, *struct.unpack_from(">II", head, 16))
    sizes.check_data_size(source, head)
    return _after_tags(source, head)


def _after_tags(source: ByteSource, head: bytes) -> Route:
    """FLAC and MPEG audio may start with ID3 tags."""
    start = after_id3(source) if head[:3] == b"ID3" else 0
    if start:
        head = source.read_at(start, 4)
    if head[:4] == b"fLaC":
        return _flac(source, start)
    if len(head) > 1 and head[0] == 0xFF and head[1] >= 0xE0:
        return "mpeg"
    return "ffmpeg" if start else "libsndfile"


def id3_length(head: bytes) -> int:
    """The length of the ID3v2 tag that starts with these bytes, or 0."""
    if head[:3] != b"ID3" or len(head) < 10:
        return 0
    has_footer = head[3] == 4 and head[5] & 0x10
    return (20 if has_footer else 10) + sum(
        byte << 7 * (3 - i) for i, byte in enumerate(head[6:10])
    )


def after_id3(source: ByteSource) -> int:
    start = 0
    while length := id3_length(source.read_at(start, 10)):
        start += length
    return start


def flac_start(source: ByteSource) -> int:
    """Where the first frame is. It opens with two bytes of mark, two of format, and its number."""
    at = after_id3(source) + 4
    while block := source.read_at(at, 4):
        at += 4 + int.from_bytes(block[1:], "big")
        if block[0] & 0x80 or not any(block):  # the last block of metadata, or a run of zeros
            break
    return at


def _wav(source: ByteSource, head: bytes, limits: AudioLimits) -> Route:
    def read(start: int, count: int) -> bytes:
        inside = start + count <= len(head)
        return head[start : start + count] if inside else source.read_at(start, count)

    at, form = 12, b""
    while True:
        chunk = read(at, 8)
        if len(chunk) < 8:
            raise cut_short("it ends before its audio data starts")
        name, declared = struct.unpack("<4sI", chunk)
        at += 8
        if name == b"data":
            break
        if not sizes.is_chunk_name(name):
            return "libsndfile"
        if name == b"fmt ":
            form = read(at, 16)
        at += declared + declared % 2
    if len(form) < 16:
        return "libsndfile"
    tag, channels, rate, _, block, bits = struct.unpack("<HHIIHH", form)
    check_format(limits, rate, channels)
    present = source.size - at
    length = declared if declared == present else sizes.wav_data_length(source, at, declared)
    if tag == 1 and bits == 16 and block == 2 * channels:
        return Pcm16(at, length // block, channels, rate)
    # libsndfile stops at the declared size, and only guesses the length of MPEG audio.
    return "ffmpeg" if length > declared or tag in _MPEG_IN_WAV else "libsndfile"


def _flac(source: ByteSource, start: int) -> Route:
    first_frame = source.read_at(flac_start(source), 5)
    declared = int.from_bytes(source.read_at(start + 21, 5), "big") % 2**36
    if len(first_frame) < 5 and (declared or flac_start(source) != source.size):
        raise cut_short("it ends before its audio data starts")
    # A piece that was copied out of a longer file keeps its frames' numbers, which misleads a seek.
    return "flac" if first_frame[4:] == b"\0" else "ffmpeg"


def _sphere(head: bytes, size: int) -> Route:
    if b"shorten" in head[:1024]:
        return "ffmpeg"
    declared = 1
    for key in (b"sample_count", b"channel_count", b"sample_n_bytes"):
        found = re.search(key + rb" -\w+ (\d{1,20})", head)
        declared *= int(found[1]) if found else 0
    if declared > size - 1024:
        raise cut_short(f"its header promises {declared:,} bytes of audio")
    return "libsndfile"


def _matroska(source: ByteSource, head: bytes) -> Route:
    """The size of the segment, which holds the rest, shows a loss too small for the duration to."""
    at = head.find(b"\x18\x53\x80\x67", 0, 128) + 4
    if at > 4 and head[at : at + 1] not in (b"", b"\0"):
        width = 9 - head[at].bit_length()
        unknown = 2 ** (7 * width) - 1  # as a live recording has
        size = int.from_bytes(head[at : at + width], "big") & unknown
        if size != unknown and at + width + size > source.size:
            source.warnings.append(
                f"it is cut short: its header promises {at + width + size:,} bytes, and it has "
                f"{source.size:,}. Copy or download it again"
            )
    return "ffmpeg"


def _asf(source: ByteSource) -> Route:
    if any(item.startswith(_ASF_ENCRYPTION) for item in _asf_items(source)):
        raise Unreadable("it is copy-protected (DRM). Get a copy that is not protected")
    size, is_live, _ = asf_properties(source)
    if size > source.size and not is_live:
        raise cut_short(f"its header promises {size:,} bytes, and it has {source.size:,}")
    return "ffmpeg"


def asf_properties(source: ByteSource) -> AsfProperties:
    for item in _asf_items(source):
        if item[:16] == _ASF_FILE_PROPERTIES and len(item) == 96:
            size, flags, packet_size = struct.unpack_from("<Q40xII", item, 40)
            return AsfProperties(size, bool(flags & 1), packet_size)
    return AsfProperties()


def _asf_items(source: ByteSource) -> Iterator[bytes]:
    """The start of each object in the header."""
    at, end = 30, min(int.from_bytes(source.read_at(16, 8), "little"), source.size)
    while at + 24 <= end:
        yield (item := source.read_at(at, 96))
        at += max(24, int.from_bytes(item[16:24], "little"))
