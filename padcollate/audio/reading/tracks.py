"""Open a file with PyAV, choose its audio track, and read the length that it states."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from padcollate.audio.reading.byte_source import ByteSource
from padcollate.audio.reading.damage import Unreadable, not_audio, unsupported
from padcollate.audio.reading.formats import headers, mpeg

# FFmpeg guesses the duration of these from the bit rate or timestamps. AVI's counts empty chunks.
_GUESSED = ("aac", "ac3", "eac3", "amr", "wav", "mpeg", "mpegts", "avi")
# These decoders verify their checksums only when asked to.
_CHECKSUMMED = ("flac", "wavpack", "tta", "ape", "tak", "ac3", "eac3")


def _container(source: ByteSource) -> Any:
    import av

    # A playlist with an audio file's name must not make FFmpeg open anything else.
    options: dict[str, Any] = {"options": {"protocol_whitelist": "none"}}
    if int(av.__version__.partition(".")[0]) < 19:
        options["metadata_errors"] = "ignore"  # or a tag that is not UTF-8 would fail the file
    source.seek(0)
    try:
        return av.open(source, "r", **options)
    except (av.FFmpegError, EOFError, OSError) as error:
        raise not_audio(source.read_at(0, 512), _reason(error)) from None


@contextlib.contextmanager
def opened(source: ByteSource) -> Iterator[tuple[Any, Any]]:
    import av

    with _container(source) as container:
        tracks = container.streams.audio
        if not tracks:
            if container.format.name.startswith(("mov", "matroska", "avi", "mpeg", "flv", "asf")):
                raise Unreadable("it has no audio track. Leave it out")
            raise not_audio(source.read_at(0, 512), "no audio track")
        stream = _default_track(container)
        codec = stream.codec_context
        if codec is None:
            raise unsupported("it has no decoder for the codec")
        codec.thread_count = 1
        if codec.name in _CHECKSUMMED:
            codec.options = {"err_detect": "crccheck+explode"}
        try:
            codec.open(strict=False)
        except av.FFmpegError as error:
            raise unsupported(f"{codec.name}: {_reason(error)}") from None
        yield container, stream


def _default_track(container: Any) -> Any:
    """The track that a player would choose."""
    tracks = container.streams.audio
    if not hasattr(tracks[0], "disposition"):  # older versions of PyAV
        return container.streams.best("audio") or tracks[0]
    return next((track for track in tracks if track.disposition.value & 1), tracks[0])


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def promised_seconds(source: ByteSource, container: Any, stream: Any) -> float:
    """The length of the track as the header states it, or 0."""
    name = container.format.name
    if name == "mp3":
        # FFmpeg's own figure is a guess from the file's size when tags or padding add to that.
        header = mpeg.xing(source)
        return 0 if header is None else header.seconds
    if name in _GUESSED or (name == "asf" and headers.asf_properties(source).is_live):
        return 0
    if stream.duration is not None:
        return float(stream.duration * stream.time_base)
    if container.duration is None or (len(container.streams) > 1 and "matroska" not in name):
        return 0
    seconds = container.duration / 1e6
    if tag := re.fullmatch(r"(\d{1,9}):(\d\d):(\d\d\.?\d*)", stream.metadata.get("DURATION", "")):
        seconds = min(seconds, int(tag[1]) * 3600 + int(tag[2]) * 60 + float(tag[3]))
    return float(seconds - start_seconds(stream))


def start_seconds(stream: Any) -> float:
    return float(max(stream.start_time or 0, 0) * stream.time_base)
