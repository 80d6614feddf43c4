"""Compare the size that a header declares for its audio with the bytes that follow it.

A writer fills in the size when it closes the file. If it is stopped first, the size stays at 0, or
at what it was when last updated.
"""

import struct

from padcollate.audio.reading.byte_source import ByteSource
from padcollate.audio.reading.damage import cut_short, damaged

_LOOKAHEAD = 4096
# How a chunk's name and size are stored.
_RIFF, _IFF, _CAF = struct.Struct("<4sI"), struct.Struct(">4sI"), struct.Struct(">4sq")
# These look like a chunk's name, but start another file that was joined on.
_FILE_MARKS = (b"RIFF", b"RIFX", b"FORM", b".snd")
_WAV_FIX = "recover it with: ffmpeg -ignore_length 1 -i in out.wav"
# How the name of a W64 data chunk starts. With its size, which counts them both, it takes 24 bytes.
_W64_DATA, _W64_HEADER = b"data\xf3\xac\xd3\x11", 24
_VOC_SOUND, _VOC_LAST_KIND = (1, 2, 9), 9


def is_placeholder(size: int) -> bool:
    """Whether this is a size that a writer which cannot seek back puts in place of the true one.

    SoX, FFmpeg, arecord and GStreamer all use one of these, give or take a header or a frame.
    """
    marks = (0x7F000000, 0x7FFF0000, 0x7FFFF000, 0x80000000, 0x100000000)
    return size >= 2**62 or any(abs(size - mark) <= 4096 for mark in marks)


def is_chunk_name(name: bytes) -> bool:
    return all(32 <= byte < 127 for byte in name)


def wav_data_length(source: ByteSource, start: int, declared: int) -> int:
    """The bytes of audio in a WAV whose data chunk does not end where the file does."""
    present = source.size - start
    if declared > present and not is_placeholder(declared):
        raise cut_short(f"its header promises {declared:,} bytes of audio, and {present:,} follow")
    return min(present, _data_length(source, start, declared, _RIFF, _WAV_FIX))


def check_data_size(source: ByteSource, head: bytes) -> None:
    """Give RF64, big-endian WAV, AIFF, AU and CAF the size that a closed file would have."""
    mark, form = head[:4], head[8:12]
    if mark in (b".snd", b"dns.") and len(head) >= 24:
        order = ">" if mark == b".snd" else "<"
        _correct_size(source, struct.unpack_from(order + "I", head, 4)[0], 8, order + "I", _IFF)
    elif mark in (b"RF64", b"BW64") and head[12:16] == b"ds64":
        if mark == b"BW64":  # the same format, under a name that libsndfile does not know
            source.correct(0, b"RF64")
        if start := _find(source, 12, b"data", _RIFF):
            _correct_size(source, start, 28, "<Q", _RIFF)
    elif mark == b"RIFX" and (start := _find(source, 12, b"data", _IFF)):
        _correct_size(source, start, start - 4, ">I", _IFF)
    elif mark == b"FORM" and form in (b"AIFF", b"AIFC"):
        if start := _find(source, 12, b"SSND", _IFF):
            preamble = 8 + int.from_bytes(source.read_at(start, 4), "big")
            _correct_size(source, start + preamble, start - 4, ">I", _IFF, preamble)
    elif mark == b"caff":
        start = _find(source, 8, b"data", _CAF)
        end = start + int.from_bytes(source.read_at(max(0, start - 8), 8), "big", signed=True)
        if not start:
            raise cut_short("it ends before its audio data starts")
        if end > source.size:
            raise cut_short(f"its header promises {end:,} bytes")
        _correct_size(source, start + 4, start - 8, ">q", _CAF, preamble=4)


def has_chunk_after_w64_data(head: bytes, size: int) -> bool:
    at = head.find(_W64_DATA)
    declared = int.from_bytes(head[at + 16 : at + _W64_HEADER], "little")
    return at > 0 and declared > _W64_HEADER and at + declared + _W64_HEADER <= size


def _find(source: ByteSource, at: int, wanted: bytes, chunks: struct.Struct) -> int:
    """Where the content of this chunk starts, or 0."""
    while len(header := source.read_at(at, chunks.size)) == chunks.size:
        name, size = chunks.unpack(header)
        at += chunks.size
        if name == wanted:
            return at
        if size < 0 or not is_chunk_name(name):
            break
        at += size + (0 if chunks is _CAF else size % 2)
    return 0


def _correct_size(
    source: ByteSource,
    start: int,
    field: int,
    layout: str,
    chunks: struct.Struct,
    preamble: int = 0,
) -> None:
    """The audio is at `start`, and the number at `field` counts it and `preamble` more bytes."""
    width = struct.calcsize(layout)
    if start > source.size:
        raise cut_short(f"its header puts the audio at byte {start:,}, and it has {source.size:,}")
    if field + width > start or start == source.size:
        return
    declared = struct.unpack(layout, source.read_at(field, width).ljust(width))[0] - preamble
    if declared < 0:  # the size is marked as unknown, which libsndfile understands
        return
    fix = f"import the file as raw PCM from byte {start:,} on, in an editor such as Audacity"
    length = _data_length(source, start, declared, chunks, fix)
    if length > declared:
        source.correct(field, struct.pack(layout, min(length + preamble, 256**width - 1)))


def _data_length(
    source: ByteSource, start: int, declared: int, chunks: struct.Struct, fix: str
) -> int:
    spare = source.size - start - declared
    if spare <= 0:
        return declared
    after = source.read_at(start + declared, _LOOKAHEAD)
    # Writers disagree about the byte that pads a chunk to an even length.
    if any(_is_metadata(after[pad:], spare - pad, chunks) for pad in {0, declared % 2}):
        return declared
    if not declared or is_placeholder(declared):
        return declared + spare
    if spare >= 8 and any(after):
        source.warn(
            f"its header counts {declared:,} bytes of audio, and {spare:,} more follow that were "
            f"not read. If they are audio, {fix}"
        )
    return declared


def _is_metadata(data: bytes, room: int, chunks: struct.Struct) -> bool:
    if len(data) < chunks.size:
        return False
    name, length = chunks.unpack_from(data)
    is_tag = data.startswith((b"ID3", b"TAG", b"APETAGEX", b"LIST"))
    is_chunk = name not in _FILE_MARKS and is_chunk_name(name)
    return is_tag or (is_chunk and 0 <= length <= room - chunks.size)


def check_avi(source: ByteSource) -> bool:
    """Follow the chunks, since FFmpeg skips damaged ones and AVI has no timestamps to show it."""
    at = packets_end = padding = 0
    while len(header := source.read_at(at, 12)) >= 8:
        name, size = _RIFF.unpack_from(header)
        if name == b"RIFF" and at + 8 + size > source.size and not is_placeholder(size):
            promised = f"{at + 8 + size:,} bytes, and it has {source.size:,}"
            raise cut_short(f"its header promises {promised}")
        if name in (b"RIFF", b"LIST"):
            packets_end = at + 8 + size if header[8:] == b"movi" else packets_end
            at += 12
        elif is_chunk_name(name) and (at + 8 + size <= packets_end or at >= packets_end):
            at, padding = at + 8 + size + size % 2, size % 2
        elif padding:  # some writers leave out the byte that pads a chunk to an even length
            at, padding = at - 1, 0
        elif at + 1 < packets_end:
            raise damaged(f"no chunk starts at byte {at:,}")
        else:
            break
    return True


def voc_sound_blocks(source: ByteSource) -> int:
    """How many blocks of a VOC file hold sound. libsndfile takes them all for one."""
    at, count = int.from_bytes(source.read_at(20, 2), "little"), 0
    while (header := source.read_at(at, 4)) and 0 < header[0] <= _VOC_LAST_KIND:
        at += 4 + int.from_bytes(header[1:], "little")
        count += header[0] in _VOC_SOUND
        if at > source.size:
            raise cut_short(f"its header promises {at:,} bytes, and it has {source.size:,}")
        # A size has only 24 bits, so that of one large block wraps round. SoX's is 8 too small.
        if count == 1 and (source.size - at) % 2**24 < 16:
            break
    return count
