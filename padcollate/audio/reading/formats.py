"""Check a file against its header, and choose its decoder.

Both decoders read some cut-off, unclosed or damaged files short, and report no error.
"""

import re
import struct
from typing import Literal, NamedTuple

from padcollate.audio.reading.byte_source import ByteSource
from padcollate.audio.reading.damage import Unreadable, cut_short
from padcollate.audio.reading.limits import AudioLimits, check_format
from padcollate.audio.reading.segments import Info

TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
HEAD = 4096
CHUNK = 2**18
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
    head = source.read_at(0, HEAD)
    if head[:4] == b"RIFF" and head[8:12] == b"WAVE":
        return _wav_route(source, head, limits)
    if head[:4] == b"OggS":
        return "ogg"
    start = after_tags(source, 0)
    if start:
        head = source.read_at(start, HEAD)
    if head[:4] == b"fLaC":
        return _flac_route(source)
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
    declared = little(head[at + 16 : at + 24])  # which counts the chunk's own 24 bytes of header
    return head[:4] == b"riff" and at > 0 and 24 < declared <= size - at - 24


def _declared_size(head: bytes) -> int:
    """The size of a file of a kind whose duration may not show that it was cut, or 0."""
    if head[:4] == b"RIFF" and head[8:12] == b"AVI ":
        return 8 + little(head[4:8])
    if head[:8] == _ASF and (properties := head.partition(_ASF_FILE_PROPERTIES)[2][:73]):
        is_live = properties[-1] & 1
        if not is_live:
            return little(properties[24:32])
    if (segment := _MATROSKA_SEGMENT.match(head)) and segment[1] != b"\xff" * 7:
        return segment.end() + int.from_bytes(segment[1], "big")
    if head[:7] == b"NIST_1A" and b"shorten" not in head[:1024]:
        sizes = [int(size) for size in _SPHERE_SIZES.findall(head[:1024])]
        if len(sizes) == 3:
            return 1024 + sizes[0] * sizes[1] * sizes[2]
    return 0


def little(data: bytes) -> int:
    return int.from_bytes(data, "little")


def after_tags(source: ByteSource, at: int) -> int:
    """Where the ID3 and APE tags that start at `at` end."""
    while len(head := source.read_at(at, 32)) == 32:
        if head[:3] == b"ID3":
            has_footer = head[3] == 4 and bool(head[5] & 0x10)
            at += 10 + 10 * has_footer + sum(head[9 - i] << 7 * i for i in range(4))
        elif head[:3] == b"TAG":
            at += 128
        elif head[:8] == b"APETAGEX" and head[23] & 0x20:  # its header, not its footer
            at += 32 + little(head[12:16])
        else:
            break
    return at


# WAV


def _wav_chunks(source: ByteSource, head: bytes) -> tuple[bytes, int, int]:
    """The format chunk, and the data's start and size. No format if the chunks are in disorder."""
    at, form = 12, b""
    while True:
        chunk = head[at : at + 24] if at + 24 <= HEAD else source.read_at(at, 24)
        if len(chunk) < 8:
            raise cut_short("it ends before its audio data starts")
        name, declared = struct.unpack_from("<4sI", chunk)
        at += 8
        if name == b"data":
            return form, at, declared
        if not _is_chunk_name(name):
            return b"", at, declared
        if name == b"fmt ":
            form = chunk[8:]
        at += declared + declared % 2


def _wav_route(source: ByteSource, head: bytes, limits: AudioLimits) -> Route:
    form, at, declared = _wav_chunks(source, head)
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
    after = source.read_at(start + declared, HEAD)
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
    chunks = (source.read_at(at, CHUNK) for at in range(start, source.size, CHUNK))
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
    length = min(little(data[4:8]), int.from_bytes(data[4:8], "big"))
    return _is_chunk_name(data[:4]) and not is_another_file and length <= room - 8


# FLAC


def _flac_route(source: ByteSource) -> Route:
    first_frame = source.read_at(flac_start(source), 5)
    if len(first_frame) < 5:
        raise cut_short("it ends before its audio data starts")
    # A piece that was copied out of a longer file keeps its frames' numbers, which misleads a seek.
    if first_frame[4:] != b"\0":
        return "ffmpeg"
    return "flac"


def flac_start(source: ByteSource) -> int:
    """Where the first frame is. It opens with two bytes of mark, two of format, and its number."""
    at = after_tags(source, 0) + 4
    while block := source.read_at(at, 4):
        at += 4 + int.from_bytes(block[1:], "big")
        if block[0] & 0x80 or not any(block):  # the last block of metadata, or a run of zeros
            break
    return at
