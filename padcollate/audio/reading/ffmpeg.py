"""Decode with PyAV what libsndfile refuses or misreads."""

import contextlib
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from padcollate.audio.reading import formats
from padcollate.audio.reading.byte_source import ByteSource, Spliced
from padcollate.audio.reading.damage import (
    LEEWAY,
    Unreadable,
    cut_short,
    damaged,
    not_audio,
    unsupported,
)
from padcollate.audio.reading.limits import check_format, check_size
from padcollate.audio.reading.mp3 import mp3_index
from padcollate.audio.reading.segments import Decoded, Info, Request, Run, Samples, resampled_length

# These decoders verify their checksums only when asked to.
_CHECKSUMMED = ("flac", "wavpack", "tta", "ape", "tak", "ac3", "eac3")
# FFmpeg may guess the duration of these from the bit rate or timestamps. In FLAC and Ogg, whose
# checksums show real damage, cutting without re-encoding leaves a wrong one.
_NO_TRUE_DURATION = ("aac", "ac3", "eac3", "amr", "mp3", "mpeg", "mpegts", "asf", "flac", "ogg")
# These give each packet's size, so a short one is not just the end of a stream of samples.
_SIZED_PACKETS = ("mov", "avi", "flv", "voc")
# In these, a gap in the timestamps is a pause or an edit, because loss shows in another way.
_MAY_PAUSE = ("mov", "ogg", "flac", "mp3", "wav", "avi")
# Timestamps that differ by less than this many seconds may only be rounded, or from another clock.
_GAP_SECONDS = 0.01
# Gaps that add up to more than this are an error.
_MOST_MISSING_SECONDS = 0.05
# Between two Matroska blocks lie only a few bytes of headers, unless FFmpeg has skipped damage.
_BLOCK_OVERHEAD = 96
# What a Matroska block stores beside its packet, such as a picture's transparency.
_BLOCK_ADDITION = "matroska_block_additional"
# An Opus decoder holds back a few samples when it changes mode, and its shortest packet is 2.5 ms.
_HELD_SECONDS = 0.002
# How many seconds before a segment decoding resumes, for the decoder to forget what it missed.
_LEAD_SECONDS = {"aac": 1, "mp3float": 8, "opus": 10}


def probe(source: ByteSource, request: Request) -> Info:
    with _opened(source) as track:
        return _Pass(track, request, keeps=False).run().info


def read(source: ByteSource, request: Request) -> Decoded:
    with _opened(source) as track:
        decoding = _Pass(track, request, skips=True)
        decoded = decoding.run()
    if decoding.is_exact:
        return decoded
    with _opened(source) as track:
        return _Pass(track, request).run()


@contextlib.contextmanager
def _opened(source: ByteSource) -> Iterator["_Track"]:
    is_tagged = source.read_at(max(0, source.size - 128), 3) == b"TAG"
    if is_tagged and source.read_at(0, 4).startswith((b"\x0b\x77", b"wvpk")):
        # FFmpeg takes an ID3v1 tag after AC-3 or WavPack for a damaged packet.
        source = Spliced(source, [range(source.size - 128)])
    with _container(source) as container:
        track = _Track(source, container)
        if track.format not in ("mp3", "wav") or not track.is_mpeg:
            yield track
            return
    # FFmpeg joins whatever lies between two MP3 frames to the second, and then drops both.
    index = source.remembered(mp3_index)
    source.warnings += [f"{text}. Copy or download it again" for text in index.warnings]
    frames = Spliced(source, index.stretches)
    # With no header left, a short file may be too little for FFmpeg to recognise.
    format_name = track.format
    if frames.size < source.size:
        format_name = "mp3"
    with _container(frames, format_name) as container:
        yield _Track(frames, container)


def _container(source: ByteSource, format_name: str | None = None) -> Any:
    import av

    # A playlist with an audio file's name must not make FFmpeg open anything else.
    options: dict[str, Any] = {"options": {"protocol_whitelist": "none"}}
    if int(av.__version__.partition(".")[0]) < 19:
        options["metadata_errors"] = "ignore"  # or a tag that is not UTF-8 would fail the file
    source.seek(0)
    try:
        return av.open(source, "r", format_name, **options)
    except (av.FFmpegError, EOFError, OSError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise not_audio(source.read_at(0, 512), reason) from None


class _Track:
    """The audio track that a player would choose, and the signs that some of it was lost.

    FFmpeg passes over most damage with no error, and all that follows would come too early.
    """

    def __init__(self, source: ByteSource, container: Any) -> None:
        import av

        self.source, self._container = source, container
        self.format = container.format.name.partition(",")[0]
        tracks = container.streams.audio
        if not tracks:
            if self.format in ("mov", "matroska", "avi", "mpeg", "mpegts", "flv", "asf"):
                raise Unreadable("it has no audio track. Leave it out")
            raise not_audio(source.read_at(0, 512), "no audio track")
        self.stream = next((track for track in tracks if track.disposition.value & 1), tracks[0])
        self.codec = self.stream.codec_context
        if self.codec is None:
            raise unsupported("it has no decoder for the codec")
        self.is_mpeg = self.codec.name.startswith(("mp1", "mp2", "mp3"))
        self.codec.thread_count = 1
        if self.codec.name in _CHECKSUMMED:
            self.codec.options = {"err_detect": "crccheck+explode"}
        try:
            self.codec.open(strict=False)
        except av.FFmpegError as error:
            raise unsupported(f"{self.codec.name}: {error.strerror}") from None
        self.promised = self._promised_seconds()
        self._last: Any = None
        self._lag: float | None = None
        self._usual_duration: int | None = None
        self._is_wrong_length = False
        self._others_end = self._missing = 0.0
        self._byte = self._stray_bytes = 0
        if self.format == "flac":
            self._byte = formats.flac_start(source)

    def _promised_seconds(self) -> float:
        """The length that the header states, or 0."""
        stream = self.stream
        riff_size = int.from_bytes(self.source.read_at(4, 4), "little")
        is_piped_avi = self.format == "avi" and formats.is_placeholder(riff_size)
        if self.format in _NO_TRUE_DURATION or is_piped_avi:
            return 0
        if self.format == "caf" and stream.rate:  # whose duration FFmpeg takes from the file's size
            return float(stream.frames / stream.rate)
        if stream.duration:
            return float(stream.duration * stream.time_base)
        return float((self._container.duration or 0) / 1e6)

    def packets(self) -> Iterator[Any]:
        own_index, follows_bytes = self.stream.index, self.format in ("flac", "matroska")
        # PyAV raises IndexError after the last packet, if a new track turned up on the way.
        with contextlib.suppress(IndexError):
            for packet in self._container.demux():
                if not packet.size:
                    continue
                if follows_bytes:
                    self._follow_bytes(packet)
                if packet.stream_index == own_index:
                    self._last = packet
                    yield packet
                    self._stray_bytes = 0
                else:
                    self._others_end = max(self._others_end, _end_time(packet))
                    if packet.has_sidedata(_BLOCK_ADDITION):
                        self._byte += packet.get_sidedata(_BLOCK_ADDITION).data_size

    def _follow_bytes(self, packet: Any) -> None:
        """Count the bytes before a packet that belong to none, which FFmpeg has passed over."""
        stray = max(0, (packet.pos or 0) - self._byte)  # a block's packets share a position
        if stray and self.format == "flac":
            raise damaged(f"the FLAC frame at byte {self._byte:,} fails its checksum")
        self._stray_bytes = max(self._stray_bytes, stray)
        self._byte += stray + packet.size

    def jump(self, packet: Any, count: int) -> Any:
        """Seek about `count` packets on, and give how many it was, and the target's byte and time.

        That needs an MP4 index with evenly spaced timestamps, which show that no edit lies between.
        """
        if self.format != "mov" or self.codec.name != "aac":
            return 1, None
        index = self.stream.index_entries
        here = index.search_timestamp(packet.dts)
        count = min(count, len(index) - 2 - here)
        if here < 0 or count < 2 or index[here].pos != packet.pos:
            return 1, None
        target = index[here + count]
        if target.timestamp - packet.dts != count * packet.duration:
            return 1, None
        place = target.pos, target.timestamp
        self._container.seek(target.timestamp, stream=self.stream)
        return count, place

    def check_timestamp(self, packet: Any, seconds: float) -> None:
        """Raise at a gap before this packet, which comes after `seconds` of decoded audio."""
        # A decoder's delay comes before its first sample.
        if self.format in _MAY_PAUSE or packet.pts is None or not seconds:
            return
        lag = float(packet.pts * packet.time_base) - seconds
        is_pause = self.format == "matroska" and self._stray_bytes <= _BLOCK_OVERHEAD
        # Steps back count too, so that uneven timestamps do not add up to a gap.
        if self._lag is not None and abs(lag - self._lag) > _GAP_SECONDS and not is_pause:
            self._missing = max(0, self._missing + lag - self._lag)
            if self._missing > _MOST_MISSING_SECONDS:
                raise Unreadable(
                    f"it is damaged or was paused (its timestamps have gaps, by {seconds:.2f} s). "
                    "Copy or download it again, or fill the gaps with silence: "
                    "ffmpeg -i in -af aresample=async=1 out.flac"
                )
        self._lag = lag

    def check_duration(self, packet: Any, seconds: float) -> None:
        """Compare the `seconds` that a packet gave with the time that an MP4 index gives it.

        A pause is a packet that lasts longer than the others. A damaged one lasts as long as they
        do, and decodes to another length.
        """
        if self.format != "mov" or packet.is_discard or not packet.duration:
            self._usual_duration, self._is_wrong_length = None, False  # an edit trims its packets
            return
        if self._is_wrong_length:  # raised one packet late, because the last may be short
            raise damaged(f"a packet near {_end_time(packet):.2f} s decodes to the wrong length")
        time_base = packet.time_base
        duration = packet.duration * time_base.numerator / time_base.denominator
        if abs(duration - seconds) < _HELD_SECONDS:
            self._usual_duration = packet.duration
        elif packet.duration == self._usual_duration:
            self._is_wrong_length = not packet.has_sidedata("skip_samples")

    def check_length(self, decoded: float) -> None:
        """Compare the whole track, which gave `decoded` seconds, with its header."""
        if self.format == "flac":
            rest = self.source.read_at(self._byte, 16)
            if rest and not rest.startswith(formats.TAGS):
                raise _undecodable(f"the bytes from {self._byte:,} on are not a whole FLAC frame")
        if self.format == "aiff":  # of which FFmpeg reads only what the header counts
            form_size = int.from_bytes(self.source.read_at(4, 4), "big")
            formats.audio_bytes(self.source, 0, 8 + form_size)
        # libsndfile reads plain samples in these, even if there are none.
        if self.format in ("aiff", "au", "caf", "wav") and not decoded:
            raise damaged("its header counts no audio")
        reached = decoded
        if self._last is not None:
            if self.format in _SIZED_PACKETS and self._last.is_corrupt:
                raise cut_short(f"it ends in the middle of a packet, after {decoded:.2f} s")
            # A recording that was paused lasts past its samples, and a video may outlast its sound.
            if not self.stream.duration:
                reached = max(decoded, _end_time(self._last), self._others_end)
            elif self.format in ("mov", "matroska", "flv", "nut", "rm"):
                start = max(self.stream.start_time or 0, 0) * self.stream.time_base
                reached = max(decoded, _end_time(self._last) - start)
        if self.promised - reached > LEEWAY:
            fact = f"its header promises {self.promised:.2f} s, and {decoded:.2f} s decode"
            raise cut_short(fact)


class _Pass:
    """Decodes a track from its start to the end of a segment, and keeps only the segment.

    Positions are counted in samples, because timestamps may be rounded or have gaps. They count at
    the rate with which the track starts. With `skips`, packets that lie well before the segment,
    and last as long as those that were decoded, are counted and not decoded.
    """

    def __init__(
        self, track: _Track, request: Request, *, keeps: bool = True, skips: bool = False
    ) -> None:
        self.is_exact = True
        self._track, self._codec = track, track.codec
        self._request, self._keeps = request, keeps
        self._skips = skips and track.format in ("mov", "matroska", "mp3", "ogg")
        self._rate = self._channels = self._position = self._resume = 0
        self._start = self._stop = 2**63
        self._run_rate = self._run_start = self._run_frames = 0
        self._blocks: list[Run] = []

    def run(self) -> Decoded:
        import av

        try:
            self._decode()
        except av.error.PatchWelcomeError:
            raise unsupported(
                f"it uses a feature of {self._codec.name} that FFmpeg lacks"
            ) from None
        except av.FFmpegError:
            fact = f"decoding its {self._codec.name} audio fails after {self._seconds:.2f} s"
            raise _undecodable(fact) from None
        if not self._rate:
            if not self._codec.sample_rate or not self._codec.channels:
                raise not_audio(self._track.source.read_at(0, 512), "no audio frames")
            self._begin(self._codec.sample_rate, self._codec.channels)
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

    @property
    def _seconds(self) -> float:
        return self._position / (self._rate or 1)

    def _decode(self) -> None:
        since_skip: list[tuple[Any, int | None]] | None = None
        duration, samples, is_steady, target = 0, 0, False, None
        for packet in self._track.packets():
            if target is not None:
                if packet.pos != target[0] and packet.dts < target[1]:
                    continue  # in an edited file a seek lands a packet or two early
                self.is_exact, target = packet.pos == target[0], None
            self._track.check_timestamp(packet, self._seconds)
            if self._position < self._resume and is_steady and packet.duration == duration:
                is_trimmed = packet.is_discard or packet.has_sidedata("skip_samples")
                if not is_trimmed:
                    count = 1
                    if since_skip is None:
                        most = (self._resume - self._position) // samples
                        count, target = self._track.jump(packet, most)
                    self._advance(count * samples)
                    since_skip = []
                    continue
            frames = self._codec.decode(packet)
            for frame in frames:
                self._add(frame)
            # Until two packets give the same, the decoder is still dropping the encoder's delay.
            given = packet.duration, sum(frame.samples for frame in frames)
            is_steady = given == (duration, samples) and all(given)
            duration, samples = given
            self._track.check_duration(packet, samples / (self._run_rate or 1))
            if since_skip is not None:
                is_wanted = self._position > self._start
                since_skip.append((packet, _checksum(frames) if is_wanted else None))
            if self._position > self._stop:
                break
        else:
            for frame in self._codec.decode(None):
                self._add(frame)
            self._track.check_length(self._seconds)
            self._codec.flush_buffers()
        if since_skip is not None:
            self.is_exact = self.is_exact and self._repeats(since_skip)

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
        self._stop = self._start + count
        given, output = request.rates(rate)
        # So many frames are certainly within the limit.
        self._fitting = request.limits.max_decoded_bytes // (8 * channels * -(-output // given))
        expected = min(count, max(0, round(self._track.promised * rate) - self._start))
        check_size(request.limits, request.size(rate, channels, expected))
        # Skipping has the segment decoded twice, which pays only if it is the shorter part.
        if request.duration is None and request.window is None:
            count = expected
        is_short = self._start > 2 * count
        if self._skips and self._codec.name in _LEAD_SECONDS and is_short:
            self._resume = self._start - _LEAD_SECONDS[self._codec.name] * rate

    def _add(self, frame: Any) -> None:
        rate, channels = frame.sample_rate, frame.layout.nb_channels
        if self._track.is_mpeg:  # these decoders label a frame with the rate of the one before it
            rate = self._codec.sample_rate
        if not self._rate:
            self._begin(rate, channels)
        if rate != self._run_rate or channels != self._channels:
            self._change_format(rate, channels)
        before = self._position
        self._advance(frame.samples)
        if self._position <= self._start:
            return
        stop = min(self._position, self._stop)
        if stop - self._start > self._fitting and self._is_over_limit(stop - self._start):
            self._blocks.clear()  # the rest is only counted, so that the error can give its size
        elif stop > before:
            block = _as_float(frame)
            if stop < self._position:
                block = block[:, : resampled_length(stop - before, self._rate, rate)]
            if before < self._start:
                block = block[:, resampled_length(self._start - before, self._rate, rate) :]
            self._blocks.append(Run(block, rate))

    def _is_over_limit(self, frames: int) -> bool:
        request = self._request
        return request.size(self._rate, self._channels, frames) > request.limits.max_decoded_bytes

    def _advance(self, frames: int) -> None:
        self._run_frames += frames
        in_run = resampled_length(self._run_frames, self._run_rate, self._rate)
        self._position = self._run_start + in_run

    def _change_format(self, rate: int, channels: int) -> None:
        when = f"after {self._seconds:.2f} s"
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


def _undecodable(detail: str) -> Unreadable:
    return Unreadable(f"it is cut short or damaged ({detail}). Copy or download it again")


def _end_time(packet: Any) -> float:
    return float(((packet.pts or 0) + (packet.duration or 0)) * (packet.time_base or 0))


def _checksum(frames: list[Any]) -> int:
    return zlib.crc32(b"".join(_as_float(frame).tobytes() for frame in frames))


def _as_float(frame: Any) -> Samples:
    # `to_ndarray` can crash on eight or more planes, so each plane is made here.
    from av.audio.plane import AudioPlane

    make: Any = AudioPlane
    form, channels = frame.format, frame.layout.nb_channels
    kind = {"f": "f", "d": "f", "s": "i", "u": "u"}[form.name[0]]
    dtype = f"{kind}{form.bytes}"
    block = np.empty((channels, frame.samples), np.float32)
    if form.is_planar:
        for channel in range(channels):
            block[channel] = np.frombuffer(make(frame, channel), dtype, frame.samples)
    else:
        block.T[:] = np.frombuffer(make(frame, 0), dtype, block.size).reshape(-1, channels)
    if kind == "u":
        block -= 128
    if kind != "f":
        block *= 2.0 ** (1 - form.bits)
    return block
