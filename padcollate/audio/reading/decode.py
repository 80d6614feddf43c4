"""Read an audio file, or only its rate and size."""

import warnings
from typing import BinaryIO

import numpy as np
import soxr
import torch

from padcollate._util.checks import check_int, check_positive, checking_dataset
from padcollate.audio.reading import ffmpeg, formats, libsndfile
from padcollate.audio.reading.byte_source import ByteSource, FilePath, describe, opened
from padcollate.audio.reading.damage import Unreadable
from padcollate.audio.reading.limits import DEFAULT_LIMITS, AudioLimits, check_limits
from padcollate.audio.reading.segments import Info, Request, Samples, resampled_length
from padcollate.errors import AudioError
from padcollate.structure.rates import note_rate

_MEASURE = Request(DEFAULT_LIMITS, only_measures=True)


def load(
    path: FilePath | BinaryIO,
    *,
    sample_rate: int | None = None,
    mono: bool = False,
    offset: float = 0.0,
    duration: float | None = None,
    limits: AudioLimits | None = None,
) -> tuple[torch.Tensor, int]:
    """Read a recording as a float32 `[channels, frames]` waveform, and give its rate.

    The content decides the format, not the name.

    Args:
        path: The path of a regular file, or a binary file object. Opening a named pipe can wait for
            ever, so open it yourself. An object is read from its current position and is left open.
            If it can seek, it is also left at that position. If it cannot, it is read to its end,
            and anything over 4 MB waits in a temporary file. A member of a zip or compressed tar
            archive is copied in the same way, so that it is decompressed only once.
        sample_rate: Resample to this rate, with soxr.
        mono: Average the channels into one.
        offset: Where to start, in seconds. A segment is that slice of a whole read. In a lossy
            format it is aligned to the sample, and any difference is at least 45 dB below it.
        duration: How many seconds to read. If that runs past the end, you get what there is.
        limits: The rates, channels and sizes to accept, if not those of `AudioLimits()`.

    Raises:
        AudioError: The file cannot be read, or is damaged. Where a whole file can look the same,
            you get the audio and a warning instead.

    Notes:
        Unusual files are read as follows:

        - All of the audio is read from WAV, RF64, AIFF, AU or CAF that was piped or never closed,
          FLAC of unknown length, and MP3 with no Xing header. Unclosed ADPCM in AIFF is an error.
        - A file that was cut, joined or rewrapped without re-encoding gives the audio that it
          holds, whatever length its header states.
        - A recording with gaps in its timestamps gives its samples end to end, with no silence
          added. Outside MP4, Matroska, WebM, Ogg and AVI it is an error, as lost audio is.
        - Of several audio tracks, the one marked as the default is read, or else the first.
        - Surround sound in Ogg has the channel order of WAV and FLAC, as FFmpeg gives it.
          soundfile keeps Ogg's own order.
        - If the rate changes midway, each part is resampled to `sample_rate`. Without that option
          it is an error, and a channel count that changes midway always is.

        Lost audio would shift the segments after it, so those get the error or warning too. A loss
        that shows only in the file's total length is found only by a read that reaches the end.
    """
    if sample_rate is not None:
        sample_rate = check_int("sample_rate", sample_rate)
    offset = check_positive("offset", offset, or_zero=True)
    if duration is not None:
        duration = check_positive("duration", duration, or_zero=True)
    request = Request(check_limits(limits), sample_rate, offset, duration)
    try:
        samples, rate = read(path, request, mono)
    except Unreadable as cause:
        raise _cannot_read(path, cause) from cause.__cause__
    waveform = torch.from_numpy(samples)
    note_rate(waveform, rate, samples.shape[1])
    return waveform, rate


def duration(path: FilePath | BinaryIO, *, limits: AudioLimits | None = None) -> float:
    """The seconds of audio that `load` gives, for a path or a binary file object.

    Where the header can be trusted, as in WAV, FLAC, Ogg and most MP3 files, nothing is decoded.
    It raises `AudioError` for a file that is cut short, or cannot be read.
    """
    try:
        info = probe(path, Request(check_limits(limits), only_measures=True))
    except Unreadable as cause:
        raise _cannot_read(path, cause) from cause.__cause__
    return info.frames / info.rate


def _cannot_read(path: FilePath | BinaryIO, cause: Unreadable) -> AudioError:
    return AudioError(f"Cannot read {describe(path)}: {cause}.")


def read(path: FilePath | BinaryIO, request: Request, mono: bool) -> tuple[Samples, int]:
    """The samples and their rate: float32, or with `keep_int16` 16-bit ones that need no change."""
    info, samples = _decode(path, request)
    given, output = request.rates(info.rate)
    mixes = mono and len(samples) > 1
    if samples.dtype.kind == "i" and (mixes or given != output or not request.keep_int16):
        samples = samples.astype(np.float32, order="C")
        samples *= 2.0**-15
    if mixes:
        samples = samples.mean(0, keepdims=True)
    if given != output:
        wanted = request.wanted(info.rate)
        _, _, lead = wanted.source(given, output)
        samples = _resampled(samples, given, output)[:, lead : lead + wanted.length]
    return np.ascontiguousarray(samples), request.sample_rate or info.rate


def probe(path: FilePath | BinaryIO, request: Request = _MEASURE) -> Info:
    """The rate, channels and frames that `read` finds, for a request that `only_measures`.

    A file whose rate changes midway is counted at the request's `sample_rate`.
    """
    return _decode(path, request)[0]


def _decode(path: FilePath | BinaryIO, request: Request) -> tuple[Info, Samples]:
    with opened(path, request.limits) as source:
        route = formats.route(source, request.limits)
        if isinstance(route, formats.Pcm16):
            found = route.info, _pcm16(source, route, request)
        else:
            found = libsndfile.read(source, route, request) or ffmpeg.read(source, request)
    for text in dict.fromkeys(source.warnings):
        if checking_dataset.get():
            raise Unreadable(text)
        warnings.warn(f"Read {describe(path)}, but {text}.", stacklevel=4)
    return found


def _pcm16(source: ByteSource, pcm: formats.Pcm16, request: Request) -> Samples:
    channels = pcm.info.channels
    start, count = request.span(pcm.info)
    samples = np.empty((count, channels), "<i2")
    if count:
        source.fill(pcm.start + start * 2 * channels, samples.reshape(-1).view(np.uint8).data)
    return samples.T


def _resampled(samples: Samples, rate: int, new_rate: int) -> Samples:
    # soxr may round a length the other way, and `AudioFiles.lengths` must be exact.
    length = resampled_length(samples.shape[1], rate, new_rate)
    out = np.zeros((len(samples), length), np.float32)
    if length:
        found = soxr.resample(samples.T, rate, new_rate).T[:, :length]
        out[:, : found.shape[1]] = found
    return out
