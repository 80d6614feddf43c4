"""Read an audio file, or only its rate and size."""

import warnings
from typing import BinaryIO

import numpy as np
import soxr
import torch

from padcollate._util.checks import check_int, check_positive
from padcollate.audio.reading import ffmpeg, formats, libsndfile
from padcollate.audio.reading.byte_source import ByteSource, describe, opened
from padcollate.audio.reading.byte_source import FilePath as FilePath
from padcollate.audio.reading.byte_source import check_exists as check_exists
from padcollate.audio.reading.damage import Unreadable as Unreadable
from padcollate.audio.reading.formats import Pcm16
from padcollate.audio.reading.limits import DEFAULT_LIMITS, AudioLimits, check_limits, check_size
from padcollate.audio.reading.segments import Decoded, Request, Run, Window
from padcollate.audio.reading.segments import Info as Info
from padcollate.audio.reading.segments import Samples as Samples
from padcollate.audio.reading.segments import resampled_length as resampled_length
from padcollate.audio.reading.segments import span as span
from padcollate.errors import AudioError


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
        sample_rate: Resample to this rate, with soxr. A segment is cut first, so the resampler sees
            silence beyond its edges.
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
          added. Outside MP4, Matroska, WebM, Ogg and AVI, there is also a warning.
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
    try:
        samples, rate = read(path, sample_rate, mono, offset, duration, limits=check_limits(limits))
    except Unreadable as cause:
        raise unreadable_file(path, cause) from cause.__cause__
    return torch.from_numpy(samples), rate


def unreadable_file(path: FilePath | BinaryIO, cause: Unreadable) -> AudioError:
    return AudioError(f"Cannot read {describe(path)}: {cause}.")


def read(
    path: FilePath | BinaryIO,
    sample_rate: int | None,
    mono: bool,
    offset: float,
    duration: float | None,
    *,
    keep_int16: bool = False,
    in_frames: bool = False,
    limits: AudioLimits = DEFAULT_LIMITS,
    window: Window | None = None,
) -> tuple[Samples, int]:
    """float32, or with `keep_int16` the file's own 16-bit samples if they need no arithmetic.

    With `in_frames`, `offset` and `duration` count frames at the file's own rate.
    """
    request = Request(limits, sample_rate, offset, duration, in_frames, keep_int16, window)
    with opened(path, limits) as source:
        route = formats.route(source, limits)
        decoded = None
        if isinstance(route, Pcm16):
            decoded = _pcm16(source, route, request)
        elif route != "ffmpeg":
            decoded = libsndfile.read(source, route, request)
        info, runs = decoded or ffmpeg.read(source, request)
    _warn(path, source)
    rate = sample_rate or info.rate
    length = resampled_length(info.frames, info.rate, rate)
    if len(runs) == 1 and runs[0].rate == rate and runs[0].samples.shape[1] == length:
        return np.ascontiguousarray(_converted(runs[0].samples, mono, keep_int16)), rate
    samples = _resampled([Run(_converted(run, mono), own) for run, own in runs], rate, length)
    if window is not None:
        _, _, lead = window.source(info.rate, rate)
        samples = np.ascontiguousarray(samples[:, lead : lead + window.length])
    return samples, rate


def probe(
    path: FilePath | BinaryIO,
    limits: AudioLimits = DEFAULT_LIMITS,
    *,
    sample_rate: int | None = None,
) -> Info:
    """The rate, channels and frames that `read` finds, before any resampling.

    A file whose rate changes midway needs a `sample_rate`, and is counted at its first rate.
    """
    with opened(path, limits) as source:
        info = _header_info(source, limits) or ffmpeg.probe(source, Request(limits, sample_rate))
    _warn(path, source)
    return info


def probe_header(path: FilePath, limits: AudioLimits) -> Info | None:
    """What `probe` finds, without its warnings, or None if it would have to decode the file."""
    with opened(path, limits) as source:
        return _header_info(source, limits)


def _header_info(source: ByteSource, limits: AudioLimits) -> Info | None:
    route = formats.route(source, limits)
    if isinstance(route, Pcm16):
        return route.info
    if route == "ffmpeg":
        return None
    return libsndfile.probe(source, route, limits)


def check_decoded_size(
    info: Info, frames: int, limits: AudioLimits, sample_rate: int | None
) -> None:
    """Refuse, as `read` will, this many frames of a file. Only the caller knows its segment."""
    check_size(limits, Request(limits, sample_rate).size(info.rate, info.channels, frames))


def _warn(path: FilePath | BinaryIO, source: ByteSource) -> None:
    for text in dict.fromkeys(source.warnings):
        warnings.warn(f"Read {describe(path)}, but {text}.", stacklevel=4)


def _pcm16(source: ByteSource, pcm: Pcm16, request: Request) -> Decoded:
    rate, channels, _ = pcm.info
    start, count = request.span(pcm.info)
    samples = np.empty((count, channels), "<i2")
    source.fill(pcm.start + start * 2 * channels, samples.reshape(-1).view(np.uint8).data)
    return Decoded(Info(rate, channels, count), [Run(samples.T, rate)])


def _converted(samples: Samples, mono: bool, keep_int16: bool = False) -> Samples:
    mixes = mono and len(samples) > 1
    if samples.dtype.kind == "i" and (mixes or not keep_int16):
        samples = samples.astype(np.float32, order="C")
        samples *= 2.0**-15
    return samples.mean(0, keepdims=True) if mixes else samples


def _resampled(runs: list[Run], rate: int, length: int) -> Samples:
    # soxr may round a length the other way, and `AudioFiles.lengths` must be exact.
    out = np.zeros((len(runs[0].samples), length), np.float32)
    at = 0
    for samples, own_rate in runs:
        if own_rate != rate and samples.size and at < length:
            samples = soxr.resample(samples.T, own_rate, rate).T
        samples = samples[:, : length - at]
        out[:, at : at + samples.shape[1]] = samples
        at += samples.shape[1]
    return out
