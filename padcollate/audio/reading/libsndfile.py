"""Decode with libsndfile, where the data bears out the header.

`probe` and `read` return None for a file that FFmpeg must decide about.
"""

import bisect
import contextlib
import functools
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import soundfile
from numpy.typing import NDArray

from padcollate.audio.reading.byte_source import ByteSource
from padcollate.audio.reading.damage import cut_short
from padcollate.audio.reading.formats import headers, mpeg, ogg, sizes
from padcollate.audio.reading.limits import AudioLimits, check_format
from padcollate.audio.reading.segments import Decoded, EntryPoints, Info, Request, Run, Samples

_UNKNOWN_FRAMES = 2**62
_BLOCK_SAMPLES = 2**16
# How libsndfile's log records a data chunk that runs past the end of the file.
_SHORTFALL = re.compile(r"(?:data|SSND|Data Size|riff|Riff size)\s*: (\d+) \(should be (\d+)\)")
# In these a sample does not depend on those before it. FLAC's subtypes are named PCM too.
_SEEKS_EXACTLY = ("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW")
# Outside its speech modes, an Opus decoder forgets how it started within a second.
_OPUS_LEAD_SECONDS = 4
_COMPARED_SECONDS = 2
# The samples that an MP3 encoder's delay and padding can take: four frames.
_MOST_TRIMMED = 4 * 1152
# A FLAC file with more samples than this has its length checked before they are allocated.
_UNCHECKED_SAMPLES = 2**24


class _Disagreement(Exception):
    """The data is not what the header says."""


_FAILURES = (_Disagreement, soundfile.LibsndfileError)


class _Sound(soundfile.SoundFile):  # type: ignore[misc]
    def seekable(self) -> bool:
        # Otherwise soundfile seeks after every read, which restarts an MP3's decoder.
        return False


class _Entries(NamedTuple):
    """Where an MP3 or Ogg file can be entered, and the file as it would be from there on.

    libsndfile's own seek is not used in these formats, since it often gives other samples.
    """

    points: EntryPoints
    starting_at: Callable[[int], ByteSource]
    rate: int | None = None  # of the points' frames, if that is not the decoder's
    has_opus_speech: bool = False


def probe(source: ByteSource, route: headers.Route, limits: AudioLimits) -> Info | None:
    with contextlib.suppress(*_FAILURES):
        _inspect(source, route)
        with _opened(source) as sound:
            info = _checked_info(sound, limits)
        if route != "flac" or source.remembered(_has_its_flac_length):
            return info
    return None


def read(source: ByteSource, route: headers.Route, request: Request) -> Decoded | None:
    with contextlib.suppress(*_FAILURES):
        is_whole = not request.offset and request.reads_to_the_end
        entries, channel_order = _inspect(source, route, is_whole)
        if route == "flac" and not is_whole and not source.remembered(_has_its_flac_length):
            return None
        with _opened(source) as sound:
            info = _checked_info(sound, request.limits)
            if route == "flac" and is_whole and info.frames * info.channels > _UNCHECKED_SAMPLES:
                sound.seek(info.frames - 1)  # fails if the end is missing
                sound.seek(0)
            start, count = request.span(info)
            is_int16 = request.keep_int16 and sound.subtype == "PCM_16"
            if not start or not count:
                samples = _take(sound, count, is_int16)
            elif sound.subtype.startswith(_SEEKS_EXACTLY):
                sound.seek(start)
                samples = _take(sound, count, is_int16)
            else:
                samples = _compressed_segment(source, entries, sound.subtype, info, start, count)
            if route == "flac" and is_whole and _has_more_flac_frames(source):
                return None
        if channel_order is not None:
            samples = samples[list(channel_order)]
        return Decoded(info._replace(frames=count), [Run(samples, info.rate)])
    return None


def _inspect(
    source: ByteSource, route: headers.Route, is_whole: bool = False
) -> tuple[_Entries | None, tuple[int, ...] | None]:
    """Check an MP3 or Ogg file against its header. Gives its entries and its channel order."""
    if route == "mpeg":
        points = source.remembered(mpeg.entry_points)
        if isinstance(points, bool) or not source.remembered(_has_its_xing_length):
            raise _Disagreement
        return _Entries(points, functools.partial(mpeg.starting_at, source, points)), None
    if route != "ogg":
        return None, None
    layout = source.remembered(ogg.layout)
    if not layout.is_finished:
        source.warnings.append(
            "it may be cut short, since its last Ogg page is not marked as the end. Copy or "
            "download it again, unless it is a recording that was never closed"
        )
    if not layout.rate:
        raise _Disagreement
    # A whole read finds a wrong length by itself.
    check = _states_its_ogg_length if is_whole else _decodes_its_ogg_length
    if not layout.timestamps_agree and not source.remembered(check):
        raise _Disagreement
    starting_at = functools.partial(ogg.starting_at, source, layout.header_size)
    entries = _Entries(layout.entry_points, starting_at, layout.rate, layout.has_opus_speech)
    return entries, layout.channel_order


def _has_its_xing_length(source: ByteSource) -> bool:
    """If libsndfile does not accept the header, it guesses a length, and stops reading there."""
    header = mpeg.xing(source)
    with _opened(source) as sound:
        promised = 0 if header is None else header.frames * header.frame.samples
        return bool(0 <= promised - sound.frames <= _MOST_TRIMMED)


def _states_its_ogg_length(source: ByteSource) -> bool:
    layout = source.remembered(ogg.layout)
    with _opened(source) as sound:
        # The encoder's delay and the last packet's padding are in the packets, but not the length.
        return bool(abs(sound.frames / sound.samplerate - layout.frames / layout.rate) < 0.1)


def _decodes_its_ogg_length(source: ByteSource) -> bool:
    with contextlib.suppress(*_FAILURES):
        if _states_its_ogg_length(source):
            with _opened(source) as sound:
                _discard(sound, sound.frames)
            return True
    return False


@contextlib.contextmanager
def _opened(source: ByteSource) -> Iterator[Any]:
    source.seek(0)
    with _Sound(source if source.descriptor is None else source.rewound_descriptor()) as sound:
        yield sound


def _checked_info(sound: Any, limits: AudioLimits) -> Info:
    check_format(limits, sound.samplerate, sound.channels)
    if sound.frames >= _UNKNOWN_FRAMES:
        raise _Disagreement
    for declared, present in _SHORTFALL.findall(sound.extra_info):
        if int(present) + 1 < int(declared) and not sizes.is_placeholder(int(declared)):
            raise cut_short(f"its header promises {declared} bytes, and {present} follow")
    return Info(sound.samplerate, sound.channels, sound.frames)


def _has_its_flac_length(source: ByteSource) -> bool:
    with contextlib.suppress(*_FAILURES), _opened(source) as sound:
        sound.seek(min(sound.frames, _UNKNOWN_FRAMES) - 1)  # fails if the end is missing
        return not _has_more_flac_frames(source)
    return False


def _has_more_flac_frames(source: ByteSource) -> bool:
    """Whether frames follow the last one that the header counts, as in files that were joined."""
    rest = source.read_at(source.decoder_position(), 2**16)
    return bool(rest) and source.read_at(headers.flac_start(source), 3) in rest


def _compressed_segment(
    source: ByteSource, entries: _Entries | None, subtype: str, info: Info, start: int, count: int
) -> Samples:
    if entries is not None and entries.has_opus_speech:
        return _opus_speech(source, entries, info, start, count)
    if entries is not None:
        with contextlib.suppress(*_FAILURES):
            if subtype != "OPUS":
                lead = mpeg.LEAD if subtype.startswith("MPEG") else 0
                return _entered(entries, info.rate, start, count, lead)
            return _settled_opus(entries, info.rate, start, count)
    with _opened(source) as sound:
        _discard(sound, start)
        return _take(sound, count)


def _settled_opus(entries: _Entries, rate: int, start: int, count: int) -> Samples:
    """The segment, once decoders that start at two places give the same samples for it."""
    lead, compared = _OPUS_LEAD_SECONDS * rate, min(count, _COMPARED_SECONDS * rate)
    while start > 4 * lead:
        # The second before the segment is compared too, as the segment itself may be very short.
        nearer = _entered(entries, rate, start - rate, rate + compared, lead)
        farther = _entered(entries, rate, start - rate, rate + count, 2 * lead)
        if np.array_equal(nearer, farther[:, : rate + compared]):
            return farther[:, rate:].copy()
        lead *= 4
    raise _Disagreement


def _opus_speech(
    source: ByteSource, entries: _Entries, info: Info, start: int, count: int
) -> Samples:
    """The segment, checked against a decoder that started at the start of the file.

    No lead is long enough for all speech. So decoding from the start leaves a checksum of each
    second, and a later segment is decoded from nearby only if its seconds match theirs.
    """
    rate, checksums = info.rate, source.remembered(_no_checksums)
    seconds = range(start // rate, -(-(start + count) // rate))
    first, stop = seconds.start * rate, min(seconds.stop * rate, info.frames)
    wanted, lead = checksums[seconds.start : seconds.stop].tolist(), _OPUS_LEAD_SECONDS * rate
    with contextlib.suppress(*_FAILURES):
        while all(wanted) and first > 2 * lead:
            samples = _entered(entries, rate, first, stop - first, lead)
            if wanted == [
                _checksum(samples[:, at : at + rate]) for at in range(0, stop - first, rate)
            ]:
                return samples[:, start - first :][:, :count].copy()
            lead *= 4
    # Going twice as far keeps the total work linear when segments are read in order.
    end = (
        min(2 * seconds.stop * rate, info.frames)
        if source.is_remembered and not all(wanted)
        else stop
    )
    segment = np.empty((info.channels, count), np.float32)
    with _opened(source) as sound:
        for at in range(0, end, rate):
            second = _take(sound, min(rate, end - at))
            checksums[at // rate] = _checksum(second)
            if at // rate in seconds:
                part = second[:, max(0, start - at) : start + count - at]
                segment[:, max(0, at - start) :][:, : part.shape[1]] = part
    return segment


def _no_checksums(source: ByteSource) -> NDArray[np.uint32]:
    layout = source.remembered(ogg.layout)
    return np.zeros(layout.frames // layout.rate + 2, np.uint32)


def _checksum(samples: Samples) -> int:
    return zlib.crc32(samples.T.tobytes()) or 1  # 0 stands for a second that has none yet


def _entered(entries: _Entries, rate: int, start: int, count: int, lead: int) -> Samples:
    """Decode from the last entry point that is at least `lead` frames before the segment."""
    scale = (entries.rate or rate) // rate
    index = bisect.bisect_right(entries.points.frames, (start - lead) * scale) - 1
    if index < 0:
        raise _Disagreement
    with _opened(entries.starting_at(entries.points.positions[index])) as sound:
        _discard(sound, start - entries.points.frames[index] // scale)
        return _take(sound, count)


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
