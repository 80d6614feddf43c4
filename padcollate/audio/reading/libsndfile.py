"""Decode with libsndfile, where the data bears out the header."""

import contextlib
import io
import re
from typing import Any

import numpy as np
import soundfile

from padcollate.audio.reading import formats
from padcollate.audio.reading.byte_source import ByteSource, Spliced
from padcollate.audio.reading.damage import cut_short
from padcollate.audio.reading.formats import Route
from padcollate.audio.reading.limits import check_format
from padcollate.audio.reading.mp3 import mp3_between, mp3_index
from padcollate.audio.reading.ogg import OggIndex
from padcollate.audio.reading.segments import Info, Request, Samples

_UNKNOWN_FRAMES = 2**62
_BLOCK_SAMPLES = 2**16
# How libsndfile's log records a data chunk that runs past the end of the file.
_SHORTFALL = re.compile(r"(?:data|SSND|Data Size|riff|Riff size)\s*: (\d+) \(should be (\d+)\)")
# In these a sample does not depend on those before it. FLAC's subtypes are named PCM too.
_SAMPLE_BYTES = {"PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}
_SAMPLE_BYTES |= dict.fromkeys(("PCM_S8", "PCM_U8", "ULAW", "ALAW"), 1)
# The usual byte order of the formats in which libsndfile stops at the size that the header states.
_BYTE_ORDERS = {"WAV": "LITTLE", "RF64": "LITTLE", "AIFF": "BIG", "AU": "BIG", "CAF": "BIG"}
# Two Opus decoders agree if their difference has at most this share of the power, which is -60 dB.
_AGREEMENT = 1e-6
# The samples that an MP3 encoder's delay and padding can take: four frames.
_MOST_TRIMMED = 4 * 1152
# A FLAC file with more samples than this has its length checked before they are allocated.
_UNCHECKED_SAMPLES = 2**24


class _Disagreement(Exception):
    """The data is not what the header says."""


_FAILURES = (_Disagreement, soundfile.LibsndfileError)


class _Sound(soundfile.SoundFile):  # type: ignore[misc]
    def __init__(self, source: ByteSource | io.BytesIO, **raw: Any) -> None:
        super().__init__(source.rewound() if isinstance(source, ByteSource) else source, **raw)

    def seekable(self) -> bool:
        # Otherwise soundfile seeks after every read, which restarts an MP3's decoder.
        return False


def read(source: ByteSource, route: Route, request: Request) -> tuple[Info, Samples] | None:
    """The file's size and the frames that the request needs, or None if FFmpeg must decide."""
    if not _suits(source, route):
        return None
    with contextlib.suppress(*_FAILURES), contextlib.ExitStack() as stack:
        sound = stack.enter_context(_Sound(source))
        check_format(request.limits, sound.samplerate, sound.channels)
        _check_length(source, route, sound)
        if route == "libsndfile" and (raw := _unclosed(source, sound)) is not None:
            sound = stack.enter_context(raw)
        info = Info(sound.samplerate, sound.channels, sound.frames)
        if route == "flac":
            return info, _flac_samples(source, sound, info, request)
        start, count = request.span(info)
        if start and count and sound.subtype not in _SAMPLE_BYTES:
            samples = _compressed_segment(source, route, sound, start, count)
        else:
            samples = _seek_and_take(sound, info, request)
        if route == "ogg" and (order := source.remembered(OggIndex).channel_order):
            samples = samples[list(order)]
        return info, samples
    return None


def _suits(source: ByteSource, route: Route) -> bool:
    """Whether libsndfile can know the file's length. If not, it would guess and stop there."""
    if route == "mp3":
        return source.remembered(mp3_index).samples > 0
    if route != "ogg":
        return route != "ffmpeg"
    index = source.remembered(OggIndex)
    if not index.is_finished:
        source.warnings.append(
            "it may be cut short, since its last Ogg page is not marked as the end. Copy or "
            "download it again, unless it is a recording that was never closed"
        )
    return index.is_plain


def _check_length(source: ByteSource, route: Route, sound: Any) -> None:
    if sound.frames >= _UNKNOWN_FRAMES:
        raise _Disagreement
    for declared, present in _SHORTFALL.findall(sound.extra_info):
        if int(present) + 1 < int(declared) and not formats.is_placeholder(int(declared)):
            raise cut_short(f"its header promises {declared} bytes, and {present} follow")
    if route == "mp3":  # libsndfile does not accept every Xing header
        trimmed = source.remembered(mp3_index).samples - sound.frames
        if not 0 <= trimmed <= _MOST_TRIMMED:
            raise _Disagreement


def _unclosed(source: ByteSource, sound: Any) -> Any:
    """The audio of a file that was never closed, opened as raw samples. None for other files."""
    if sound.format not in _BYTE_ORDERS:
        return None
    if sound.subtype not in _SAMPLE_BYTES:
        if not sound.frames:
            raise _Disagreement
        return None
    start = source.decoder_position()
    declared = sound.frames * sound.channels * _SAMPLE_BYTES[sound.subtype]
    if formats.audio_bytes(source, start, declared) == declared or declared:
        return None
    endian = sound.endian.replace("FILE", _BYTE_ORDERS[sound.format])
    layout = {"samplerate": sound.samplerate, "channels": sound.channels, "subtype": sound.subtype}
    audio = Spliced(source, [range(start, source.size)])
    return _Sound(audio, format="RAW", endian=endian, **layout)


def _flac_samples(source: ByteSource, sound: Any, info: Info, request: Request) -> Samples:
    """A short file that is read whole is its own check. Any other has its end looked at first."""
    if request.is_whole and info.frames * info.channels <= _UNCHECKED_SAMPLES:
        samples = _seek_and_take(sound, info, request)
        if _has_more_flac_frames(source):
            raise _Disagreement
        return samples
    if not source.remembered(_ends_as_stated, sound):
        raise _Disagreement
    return _seek_and_take(sound, info, request)


def _ends_as_stated(source: ByteSource, sound: Any) -> bool:
    sound.seek(sound.frames - 1)  # fails if the end is missing
    return not _has_more_flac_frames(source)


def _has_more_flac_frames(source: ByteSource) -> bool:
    """Whether frames follow the last one that the header counts, as in files that were joined."""
    rest = source.read_at(source.decoder_position(), 2**16)
    return bool(rest) and source.read_at(formats.flac_start(source), 3) in rest


def _compressed_segment(
    source: ByteSource, route: Route, sound: Any, start: int, count: int
) -> Samples:
    """Decode from shortly before the segment where that is safe, or else from the start."""
    with contextlib.suppress(*_FAILURES):
        if route == "mp3":
            return _mp3_segment(source, start, count)
        if route == "ogg":
            return _ogg_segment(source.remembered(OggIndex), sound, start, count)
    with _Sound(source) as whole:
        _discard(whole, start)
        return _take(whole, count)


def _mp3_segment(source: ByteSource, start: int, count: int) -> Samples:
    """libsndfile's own seek would scan the file from its start, and print errors."""
    index = source.remembered(mp3_index)
    last = (start + count + _MOST_TRIMMED) // index.entry_samples + 1
    for entry in range(min(start // index.entry_samples, len(index.entry_positions) - 1), 0, -1):
        content, lead = mp3_between(source, index, entry, last)
        if (skipped := start - entry * index.entry_samples) >= lead:
            with _Sound(io.BytesIO(content)) as sound:
                _discard(sound, skipped)
                return _take(sound, count)
    raise _Disagreement


def _ogg_segment(index: OggIndex, sound: Any, start: int, count: int) -> Samples:
    """The segment, once decoders that start at two places agree on its first second.

    No one lead is long enough for Opus, which predicts a steady voiced sound from itself.
    """

    def decoded(lead: int, frames: int) -> Samples:
        sound.seek(start - lead - overshoot)
        _discard(sound, lead)
        return _take(sound, frames)

    # In a stream that starts late, a seek drops more of the encoder's delay than a whole read does.
    scale = index.rate // sound.samplerate
    overshoot = min(index.start, index.delay) // scale
    lead = sound.samplerate
    while not index.start % scale and lead + overshoot < start:
        if sound.subtype == "VORBIS":
            return decoded(lead, count)
        nearer, farther = decoded(lead // 2, min(count, sound.samplerate)), decoded(lead, count)
        difference = nearer - farther[:, : nearer.shape[1]]
        if np.square(difference).sum() <= _AGREEMENT * np.square(nearer).sum():
            return farther
        lead *= 4
    raise _Disagreement


def _seek_and_take(sound: Any, info: Info, request: Request) -> Samples:
    start, count = request.span(info)
    if not count:
        return np.empty((info.channels, 0), np.float32)
    # A check of a FLAC file's end has left it there.
    if start or (sound.format == "FLAC" and sound.tell()):
        sound.seek(start)
    return _take(sound, count, request.keep_int16 and sound.subtype == "PCM_16")


def _discard(sound: Any, count: int) -> None:
    block = np.empty((max(1, _BLOCK_SAMPLES // sound.channels), sound.channels), np.float32)
    while count:
        got = len(sound.read(out=block[:count]))
        if not got:
            raise _Disagreement
        count -= got


def _take(sound: Any, count: int, is_int16: bool = False) -> Samples:
    samples: Samples = sound.read(count, "int16" if is_int16 else "float32", always_2d=True)
    if len(samples) < count:
        raise _Disagreement
    return samples.T
