"""Decode with PyAV what libsndfile refuses or misreads."""

import itertools
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padcollate.audio.reading import tracks
from padcollate.audio.reading.byte_source import ByteSource
from padcollate.audio.reading.damage import Unreadable, cut_short, not_audio, unsupported
from padcollate.audio.reading.limits import check_format, check_size
from padcollate.audio.reading.packets import Packets, end_time, is_opus_speech, known_samples
from padcollate.audio.reading.segments import Decoded, Info, Request, Run, resampled_length
from padcollate.audio.reading.timing import LEEWAY, Timing

# Cutting without re-encoding leaves a wrong length in these. Their checksums show real damage.
_CHECKSUMMED = ("flac", "ogg")
# A recording that was paused has gaps in the timestamps of these, and so lasts past its samples.
_TIMESTAMPED = ("mov", "matroska", "asf", "flv", "nut", "rm")
# These give each packet's size, so a short one is not just the end of a stream of samples.
_SIZED_PACKETS = ("mov", "avi", "flv")
# How many seconds before a segment decoding resumes, for the decoder to forget what it missed.
_LEAD_SECONDS = {"aac": 1, "mp3float": 8, "opus": 10}


def probe(source: ByteSource, request: Request) -> Info:
    with tracks.opened(source) as (container, stream):
        return _Pass(source, container, stream, request, keeps=False).run().info


def read(source: ByteSource, request: Request) -> Decoded:
    def attempt(skips: bool) -> tuple[Decoded, bool]:
        with tracks.opened(source) as (container, stream):
            decoding = _Pass(source, container, stream, request, skips=skips)
            return decoding.run(), decoding.is_exact

    decoded, is_exact = attempt(skips=True)
    return decoded if is_exact else attempt(skips=False)[0]


class _Pass:
    """Decodes a track from its start to the end of a segment, and keeps only the segment.

    Positions are counted in samples, because timestamps may be rounded or have gaps. They count at
    the rate with which the track starts. With `skips`, packets of a known size that lie well before
    the segment are counted and not decoded.
    """

    def __init__(
        self,
        source: ByteSource,
        container: Any,
        stream: Any,
        request: Request,
        *,
        keeps: bool = True,
        skips: bool = False,
    ) -> None:
        self.is_exact = True
        self._source, self._container, self._stream = source, container, stream
        self._request, self._keeps, self._codec = request, keeps, stream.codec_context
        self._skips = skips and self._codec.name in _LEAD_SECONDS
        self._is_mpeg = self._codec.name.startswith(("mp1", "mp2", "mp3"))
        self._promised = tracks.promised_seconds(source, container, stream)
        self._packets = Packets(container, stream, source)
        self._timing = Timing(source, container.format.name)
        self._rate = self._channels = self._position = self._start = self._resume = 0
        self._stop: int | None = None
        self._run_rate = self._run_start = self._run_frames = 0
        self._blocks: list[Run] = []

    def run(self) -> Decoded:
        import av

        try:
            has_ended = self._decode()
        except av.FFmpegError as error:
            raise self._failure(error) from None
        if not self._rate:
            if not self._stream.rate or not self._stream.channels:
                raise not_audio(self._source.read_at(0, 512), "no audio frames")
            self._begin(self._stream.rate, self._stream.channels)
        if has_ended:
            self._check_length()
        info = Info(self._rate, self._channels, self._position)
        if not self._keeps:
            return Decoded(info, [])
        _, count = self._request.span(info)
        runs = [
            Run(np.concatenate([block.samples for block in blocks], 1), rate)
            for rate, blocks in itertools.groupby(self._blocks, lambda block: block.rate)
        ]
        empty = Run(np.empty((self._channels, 0), np.float32), self._rate)
        return Decoded(info._replace(frames=count), runs or [empty])

    def _decode(self) -> bool:
        """Whether the end of the track was reached."""
        since_skip: list[tuple[Any, int | None]] | None = None
        is_steady, has_ended = False, True
        for packet in self._packets:
            size = None
            if self._position < self._resume:
                size = known_samples(self._codec, packet)
                if size and is_steady and self._run_rate == self._rate:
                    self._timing.check(packet, self._position / self._rate, size / self._rate)
                    most = (self._resume - self._position) // size
                    passed = self._packets.jump(most) if since_skip is None else 1
                    self._advance(size * passed)
                    since_skip = []
                    continue
            frames, before = self._codec.decode(packet), self._position
            for frame in frames:
                self._add(frame)
            rate = self._rate or 1
            self._timing.check(packet, before / rate, (self._position - before) / rate)
            # Until a packet gives what it holds, the decoder is still dropping the encoder's delay.
            is_steady = self._position - before == size
            if since_skip is not None:
                is_wanted = self._position > self._start
                self.is_exact &= not is_opus_speech(self._codec, packet)
                since_skip.append((packet, _checksum(frames) if is_wanted else None))
            if self._stop is not None and self._position > self._stop:
                has_ended = False
                break
        if since_skip is not None:
            self.is_exact = self.is_exact and self._packets.is_exact and self._repeats(since_skip)
        if has_ended:
            for frame in self._codec.decode(None):
                self._add(frame)
        return has_ended

    def _repeats(self, packets: list[tuple[Any, int | None]]) -> bool:
        """Whether the segment is the same when the decoder comes to it with another past.

        It is not if the decoder has yet to settle, or if it draws noise from a generator that runs
        through the whole track, as AAC's does for some packets.
        """
        checksums = [_checksum(self._codec.decode(packet)) for packet, _ in packets]
        return all(first in (None, again) for (_, first), again in zip(packets, checksums))

    def _begin(self, rate: int, channels: int) -> None:
        request = self._request
        check_format(request.limits, rate, channels)
        self._rate, self._run_rate, self._channels = rate, rate, channels
        if not self._keeps:
            return
        self._start, count = request.bounds(rate)
        self._stop = None if count is None else self._start + count
        promised = max(0, round(self._promised * rate) - self._start)
        expected = promised if count is None else min(count, promised)
        check_size(request.limits, request.size(rate, channels, expected))
        # Skipping has the segment decoded twice, which pays only if it is the shorter part.
        if self._skips and self._start > 2 * (expected if count is None else count):
            self._resume = self._start - _LEAD_SECONDS[self._codec.name] * rate

    def _add(self, frame: Any) -> None:
        # The MPEG decoders label a frame with the rate of the one before it.
        rate = self._codec.sample_rate if self._is_mpeg else frame.sample_rate
        channels = frame.layout.nb_channels
        if not self._rate:
            self._begin(rate, channels)
        if rate != self._run_rate or channels != self._channels:
            self._change_format(rate, channels)
        before = self._position
        self._advance(frame.samples)
        if not self._keeps or self._position <= self._start:
            return
        stop = self._position if self._stop is None else min(self._position, self._stop)
        size = self._request.size(self._rate, channels, stop - self._start)
        if size > self._request.limits.max_decoded_bytes:
            self._blocks.clear()  # the rest is only counted, so that the error can give its size
        elif stop > before:
            block = _as_float(frame)
            if stop < self._position:
                block = block[:, : resampled_length(stop - before, self._rate, rate)]
            if before < self._start:
                block = block[:, resampled_length(self._start - before, self._rate, rate) :]
            self._blocks.append(Run(block, rate))

    def _advance(self, frames: int) -> None:
        self._run_frames += frames
        in_run = resampled_length(self._run_frames, self._run_rate, self._rate)
        self._position = self._run_start + in_run

    def _change_format(self, rate: int, channels: int) -> None:
        when = f"after {self._position / self._rate:.2f} s"
        if channels != self._channels:
            raise Unreadable(
                f"its channel count changes from {self._channels} to {channels} {when}. Re-encode "
                "it with one count: ffmpeg -i in -ac 1 out.flac"
            )
        check_format(self._request.limits, rate, channels)
        if self._request.sample_rate is None:
            raise Unreadable(
                f"its rate changes from {self._run_rate:,} to {rate:,} Hz {when}. Pass "
                f"sample_rate={max(rate, self._run_rate)} to resample it"
            )
        self._run_rate, self._run_start, self._run_frames = rate, self._position, 0

    def _failure(self, error: Exception) -> Unreadable:
        import av

        if isinstance(error, av.error.PatchWelcomeError):
            return unsupported(f"it uses a feature of {self._codec.name} that FFmpeg lacks")
        seconds = self._position / (self._rate or 1)
        return Unreadable(
            f"it is cut short or damaged (decoding its {self._codec.name} audio fails after "
            f"{seconds:.2f} s). Copy or download it again"
        )

    def _check_length(self) -> None:
        name, last = self._container.format.name, self._packets.last
        decoded = self._position / self._rate
        if name.startswith(_SIZED_PACKETS) and last is not None and last.is_corrupt:
            raise cut_short(f"it ends in the middle of a packet, after {decoded:.2f} s")
        reached = decoded
        if last is not None and name.startswith(_TIMESTAMPED):
            reached = max(decoded, end_time(last) - tracks.start_seconds(self._stream))
            whole = self._promised if name == "asf" else (self._container.duration or 0) / 1e6
            others = self._packets.other_tracks_end  # the sound of a video may start or end apart
            if others and max(others, end_time(last)) > whole - LEEWAY > 0:
                return
        if self._promised - reached > LEEWAY:
            frames = round(self._promised * self._rate)
            if self._request.reads_to_the_end:
                check_size(
                    self._request.limits, self._request.size(self._rate, self._channels, frames)
                )
            if name not in _CHECKSUMMED:
                raise cut_short(
                    f"its header promises {self._promised:.2f} s, and {decoded:.2f} s decode"
                )


def _checksum(frames: list[Any]) -> int:
    return zlib.crc32(b"".join(_as_array(frame).tobytes() for frame in frames))


def _as_array(frame: Any) -> NDArray[Any]:
    if not frame.format.is_planar or frame.layout.nb_channels < 8:
        samples: NDArray[Any] = frame.to_ndarray()
        return samples
    # Before version 18, PyAV crashes when it lists the planes of eight or more channels.
    from av.audio.plane import AudioPlane

    kind = {"f": "f", "d": "f", "s": "i", "u": "u"}[frame.format.name[0]]
    make: Any = AudioPlane
    planes = (make(frame, channel) for channel in range(frame.layout.nb_channels))
    return np.stack(
        [np.frombuffer(p, f"{kind}{frame.format.bytes}", frame.samples) for p in planes]
    )


def _as_float(frame: Any) -> NDArray[np.float32]:
    samples = _as_array(frame)
    if not frame.format.is_planar:
        samples = samples.reshape(frame.samples, -1).T
    block: NDArray[np.float32] = samples.astype(np.float32, order="C")
    if samples.dtype.kind == "u":
        block -= 128
    if samples.dtype.kind in "iu":
        block *= 2.0 ** (1 - 8 * samples.itemsize)
    return block
