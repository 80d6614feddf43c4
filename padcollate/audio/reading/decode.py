"""Read an audio file, or only its rate and size."""

import warnings
from typing import BinaryIO

import numpy as np
import soxr
import torch

from padcollate._util.checks import check_int, check_positive, checking_dataset
from padcollate.audio.rates import note_rate
from padcollate.audio.reading import ffmpeg, formats, libsndfile
from padcollate.audio.reading.byte_source import ByteSource, describe, opened
from padcollate.audio.reading.byte_source import FilePath as FilePath
from padcollate.audio.reading.byte_source import check_exists as check_exists
from padcollate.audio.reading.damage import Unreadable as Unreadable
from padcollate.audio.reading.formats import Pcm16
from padcollate.audio.reading.limits import DEFAULT_LIMITS, AudioLimits, check_limits
from padcollate.audio.reading.segments import Decoded, Request, Run
from padcollate.audio.reading.segments import Info as Info
from padcollate.audio.reading.segments import Samples as Samples
from padcollate.audio.reading.segments import resampled_length as resampled_length
from padcollate.errors import AudioError

_AS_IT_IS = Request(DEFAULT_LIMITS)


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
        samples, rate = read(
            path, Request(check_limits(limits), sample_rate, offset, duration), mono
        )
    except Unreadable as cause:
        raise unreadable_file(path, cause) from cause.__cause__
    waveform = torch.from_numpy(samples)
    note_rate(waveform, rate, samples.shape[1])
    return waveform, rate


def duration(path: FilePath | BinaryIO, *, limits: AudioLimits | None = None) -> float:
    """The seconds of audio that `load` gives, for a path or a binary file object.

    Where the header can be trusted, as in WAV, FLAC, Ogg and most MP3 files, nothing is decoded.
    It raises `AudioError` for a file that is cut short, or cannot be read.
    """
    try:
        info = probe(path, Request(check_limits(limits)))
    except Unreadable as cause:
        raise unreadable_file(path, cause) from cause.__cause__
    return info.frames / info.rate


def unreadable_file(path: FilePath | BinaryIO, cause: Unreadable) -> AudioError:
    return AudioError(f"Cannot read {describe(path)}: {cause}.")


def read(path: FilePath | BinaryIO, request: Request, mono: bool) -> tuple[Samples, int]:
    """The samples and their rate: float32, or with `keep_int16` 16-bit ones that need no change."""
    limits = request.limits
    with opened(path, limits) as source:
        route = formats.route(source, limits)
        decoded = None
        if isinstance(route, Pcm16):
            decoded = _pcm16(source, route, request)
        elif route != "ffmpeg":
            decoded = libsndfile.read(source, route, request)
        info, runs = decoded or ffmpeg.read(source, request)
    _warn(path, source)
    rate = request.sample_rate or info.rate
    given, output = request.rates(info.rate)
    if len(runs) == 1 and runs[0].rate == info.rate and given == output:
        return np.ascontiguousarray(_converted(runs[0].samples, mono, request.keep_int16)), rate
    sped_up = [Run(_converted(run, mono), request.rates(own)[0]) for run, own in runs]
    samples = _resampled(sped_up, output, resampled_length(info.frames, given, output))
    wanted = request.wanted(info.rate)
    _, _, lead = wanted.source(given, output)
    return np.ascontiguousarray(samples[:, lead : lead + wanted.length]), rate


def probe(path: FilePath | BinaryIO, request: Request = _AS_IT_IS) -> Info:
    """The rate, channels and frames that `read` finds, before any resampling.

    A file whose rate changes midway needs a `sample_rate`, and is counted at its first rate.
    """
    with opened(path, request.limits) as source:
        info = _header_info(source, request.limits) or ffmpeg.probe(source, request)
    _warn(path, source)
    return info


def _header_info(source: ByteSource, limits: AudioLimits) -> Info | None:
    route = formats.route(source, limits)
    if isinstance(route, Pcm16):
        return route.info
    if route == "ffmpeg":
        return None
    return libsndfile.probe(source, route, limits)


def _warn(path: FilePath | BinaryIO, source: ByteSource) -> None:
    for text in dict.fromkeys(source.warnings):
        if checking_dataset.get():
            raise Unreadable(text)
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
