"""Decode with PyAV what libsndfile refuses or misreads."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from padcollate.audio.reading import formats
from padcollate.audio.reading.byte_source import ByteSource, Spliced
from padcollate.audio.reading.damage import LEEWAY, Unreadable, cut_short, damaged, not_audio
from padcollate.audio.reading.limits import check_format, check_size
from padcollate.audio.reading.mp3 import mp3_index
from padcollate.audio.reading.segments import Info, Request, Samples

# These decoders verify their checksums only when asked to.
_CHECKSUMMED = ("flac", "wavpack", "tta", "ape", "tak", "ac3", "eac3")
# FFmpeg may guess the duration of these from the bit rate or timestamps. In FLAC and Ogg, whose
# checksums show real damage, cutting without re-encoding leaves a wrong one.
_NO_TRUE_DURATION = ("aac", "ac3", "eac3", "amr", "mp3", "mpeg", "mpegts", "asf", "flac", "ogg")
# In these, a gap in the timestamps is a pause or an edit, because loss shows in another way.
_MAY_PAUSE = ("ogg", "flac", "mp3", "wav", "avi")
# Timestamps that differ by less than this many seconds may only be rounded, or from another clock.
_GAP_SECONDS = 0.008
# Gaps that add up to more than this are an error.
_MOST_MISSING_SECONDS = 0.05
# Between two Matroska blocks lie only a few bytes of headers, unless FFmpeg has skipped damage.
_BLOCK_OVERHEAD = 96
# How many seconds before a segment decoding resumes, for the decoder to forget what it missed.
_LEAD_SECONDS = {"aac": 1, "mp3float": 8, "opus": 10}


class _RateChanged(Unreadable):
    """The track has parts at different rates."""


def read(source: ByteSource, request: Request) -> tuple[Info, Samples]:
    """The track as far as it was decoded, and the frames that the request needs.

    Positions are counted in samples, because timestamps may be rounded or have gaps.
    """
    try:
        with _opened(source) as track:
            found = _segment(track, track.frames(), request, skips=True)
        if track.is_exact:
            return found
        with _opened(source) as track:
            return _segment(track, track.frames(), request)
    except _RateChanged:
        if request.sample_rate is None or request.in_frames:
            raise
        with _opened(source) as track:
            return _segment(track, _resampled(track.frames(), request.sample_rate), request)


def _segment(
    track: "_Track", frames: Iterator[Any], request: Request, *, skips: bool = False
) -> tuple[Info, Samples]:
    if (first := next(frames, None)) is None:
        raise damaged("it holds no audio that FFmpeg can find")
    rate = first.sample_rate
    channels = first.layout.nb_channels
    check_format(request.limits, rate, channels)
    start, most = request.bounds(rate)
    promised = max(0, round(track.promised * rate) - start)
    check_size(request.limits, request.size(rate, channels, min(most, promised)))
    # Skipping has the segment decoded twice, which pays only if it is the shorter part.
    is_short = start > 2 * (most if request.has_end else promised)
    if skips and is_short and not request.only_measures:
        track.skip_to(start, rate)
    blocks: list[Samples] = []
    decoded = end = lead = 0
    for frame in itertools.chain([first], frames):
        _check_same_format(frame, rate, channels, end / rate)
        decoded += frame.samples
        end = decoded + track.skipped
        if end <= start:
            continue
        if not blocks:
            lead = start - (end - frame.samples)
        # Past the limit the rest is only counted, so that the error can give its size.
        if request.size(rate, channels, min(end - start, most)) <= request.limits.max_decoded_bytes:
            blocks.append(_as_float(frame))
        if end > start + most:
            break
    info = Info(rate, channels, end)
    _, count = request.span(info)
    track.compare_with_replay(blocks)
    samples = np.concatenate(blocks or [np.empty((channels, 0), np.float32)], 1)
    return info, samples[:, lead : lead + count]


def _check_same_format(frame: Any, rate: int, channels: int, seconds: float) -> None:
    if frame.layout.nb_channels != channels:
        raise Unreadable(
            f"its channel count changes from {channels} to {frame.layout.nb_channels} after "
            f"{seconds:.2f} s. Re-encode it with one count: ffmpeg -i in -ac 1 out.flac"
        )
    if frame.sample_rate != rate:
        raise _RateChanged(
            f"its rate changes from {rate:,} to {frame.sample_rate:,} Hz after {seconds:.2f} s. "
            f"Pass sample_rate={max(rate, frame.sample_rate)} to resample it, and give any "
            "segment in seconds"
        )


def _resampled(frames: Iterator[Any], rate: int) -> Iterator[Any]:
    import av

    for _, part in itertools.groupby(frames, lambda f: (f.sample_rate, f.layout.nb_channels)):
        resampler = av.AudioResampler("fltp", rate=rate)
        for frame in itertools.chain(part, [None]):
            yield from resampler.resample(frame)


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
    with _container(frames, "mp3") as container:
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
    except (av.FFmpegError, EOFError, OSError):
        raise not_audio(source.read_at(0, 512)) from None


class _Track:
    """Decodes the audio track that a player would choose, and raises if some of it was lost.

    FFmpeg passes over most damage with no error, and all that follows would come too early.
    """

    def __init__(self, source: ByteSource, container: Any) -> None:
        self.format = container.format.name.partition(",")[0]
        self._source = source
        self._container = container
        tracks = container.streams.audio
        if not tracks:
            if self.format in ("mov", "matroska", "avi", "mpeg", "mpegts", "flv", "asf"):
                raise Unreadable("it has no audio track. Leave it out")
            raise not_audio(source.read_at(0, 512))
        self._stream = next((track for track in tracks if track.disposition.value & 1), tracks[0])
        self._codec = _opened_codec(self._stream)
        self.is_mpeg = self._codec.name.startswith(("mp1", "mp2", "mp3"))
        self.promised = self._promised_seconds()
        # The samples of the packets that were counted and not decoded, and if that was harmless.
        self.skipped = 0
        self.is_exact = True
        self._resume_seconds = 0.0
        self._since_skip: list[Any] = []
        self._target_byte = 0
        # What has been decoded or skipped, and how far the timestamps are ahead of it.
        self._seconds = self._missing = 0.0
        self._lag: float | None = None

    def _promised_seconds(self) -> float:
        """The length that the header states, or 0."""
        stream = self._stream
        if self.format in _NO_TRUE_DURATION:
            return 0
        if self.format == "caf" and stream.rate:  # whose duration FFmpeg takes from the file's size
            return float(stream.frames / stream.rate)
        if stream.duration:
            return float(stream.duration * stream.time_base)
        return float((self._container.duration or 0) / 1e6)

    def skip_to(self, start: int, rate: int) -> None:
        """Let packets that lie well before this frame be counted, and not decoded."""
        if self.format in ("mov", "matroska", "mp3", "ogg") and self._codec.name in _LEAD_SECONDS:
            self._resume_seconds = start / rate - _LEAD_SECONDS[self._codec.name]

    def frames(self) -> Iterator[Any]:
        # The last decoded packet's duration and samples. Until two give the same, the decoder is
        # still dropping the encoder's delay.
        usual = (0, 0)
        is_steady = False
        for packet in self._packets():
            is_early = self._seconds < self._resume_seconds
            if is_early and is_steady and packet.duration == usual[0] and not _is_trimmed(packet):
                self._skip(packet, usual[1])
                continue
            if self.skipped:
                self._since_skip.append(packet)
            frames = self._decode(packet)
            given = packet.duration, sum(frame.samples for frame in frames)
            is_steady = given == usual and all(given)
            usual = given
            yield from frames
        yield from self._decode(None)
        self._codec.flush_buffers()

    def _decode(self, packet: Any) -> list[Any]:
        import av

        try:
            frames: list[Any] = self._codec.decode(packet)
        except av.error.PatchWelcomeError:
            raise _unsupported(f"it lacks a feature of {self._codec.name}") from None
        except av.FFmpegError:
            raise self._fails() from None
        for frame in frames:
            if self.is_mpeg:  # these decoders label a frame with the rate of the one before it
                frame.sample_rate = self._codec.sample_rate
            self._seconds += frame.samples / frame.sample_rate
        return frames

    def _fails(self) -> Unreadable:
        return damaged(f"its {self._codec.name} audio stops decoding after {self._seconds:.2f} s")

    def _skip(self, packet: Any, samples: int) -> None:
        """Count a packet of so many samples, or with an MP4 index all up to where decoding resumes.

        The index must have evenly spaced timestamps, which show that no edit lies between.
        """
        seconds = samples / self._codec.sample_rate
        count = 1
        if not self.skipped and self.format == "mov" and self._codec.name == "aac":
            index = self._stream.index_entries
            here = index.search_timestamp(packet.dts)
            jump = min(int((self._resume_seconds - self._seconds) / seconds), len(index) - 2 - here)
            if here >= 0 and jump > 1 and index[here].pos == packet.pos:
                target = index[here + jump]
                if target.timestamp - packet.dts == jump * packet.duration:
                    count = jump
                    self._target_byte = target.pos
                    self._container.seek(target.timestamp, stream=self._stream)
        self.skipped += count * samples
        self._seconds += count * seconds
        self._since_skip.clear()

    def compare_with_replay(self, blocks: list[Samples]) -> None:
        """Set `is_exact` by whether the last frames are the same when decoded with another past.

        They are not if the decoder has yet to settle, or if it draws noise from a generator that
        runs through the whole track, as AAC's does for some packets.
        """
        if self.skipped and blocks:
            again = [frame for packet in self._since_skip for frame in self._decode(packet)]
            pairs = zip(blocks, map(_as_float, again[-len(blocks) :]))
            self.is_exact &= all(np.array_equal(*pair) for pair in pairs)

    def _packets(self) -> Iterator[Any]:
        """The track's packets, checked for what is missing between them and after the last."""
        own_index = self._stream.index
        last = None
        stray = 0  # the longest run of bytes since then that belong to no packet
        others_end = 0.0
        for packet, passed_over in self._demuxed():
            stray = max(stray, passed_over)
            if packet.stream_index != own_index:
                others_end = max(others_end, _end_time(packet))
                continue
            if self._target_byte:
                if packet.pos < self._target_byte:
                    continue  # in an edited file a seek lands a packet or two early
                self.is_exact = packet.pos == self._target_byte
                self._target_byte = 0
            # A decoder's delay comes before its first sample.
            if self._seconds and self.format not in _MAY_PAUSE and packet.pts is not None:
                self._check_gap(packet, last, stray)
            last = packet
            stray = 0
            yield packet
        self._check_length(last, others_end)

    def _demuxed(self) -> Iterator[tuple[Any, int]]:
        """Every track's packets, each with the bytes before it that FFmpeg has passed over."""
        import av

        is_flac = self.format == "flac"
        byte = formats.flac_start(self._source) if is_flac else 0
        try:
            for packet in self._container.demux():
                if not (size := packet.size):
                    continue
                passed_over = max(0, (packet.pos or 0) - byte)  # a block's packets share a position
                if passed_over and is_flac:
                    raise damaged(f"the FLAC frame at byte {byte:,} fails its checksum")
                byte += passed_over + size
                yield packet, passed_over
        except IndexError:  # PyAV raises it after the last packet, if a new track has turned up
            pass
        except av.FFmpegError:
            raise self._fails() from None
        rest = is_flac and self._source.read_at(byte, 16)
        if rest and not rest.startswith(formats.TAGS):
            raise damaged(f"the bytes from {byte:,} on are not a whole FLAC frame")

    def _check_gap(self, packet: Any, last: Any, stray: int) -> None:
        """Raise once the timestamps have run ahead of the audio, other than in pauses."""
        time_base = packet.time_base
        lag = packet.pts * time_base.numerator / time_base.denominator - self._seconds
        step = 0 if self._lag is None else lag - self._lag
        self._lag = lag
        if abs(step) <= _GAP_SECONDS or (self.format == "matroska" and stray <= _BLOCK_OVERHEAD):
            return
        if self.format == "mov":
            # Here a pause is a packet that lasts longer than the others, and an edit trims some.
            if last.duration != packet.duration or _is_trimmed(last) or _is_trimmed(packet):
                return
            step = abs(step)
        # Steps back count too, so that uneven timestamps do not add up to a gap.
        self._missing = max(0, self._missing + step)
        if self._missing > _MOST_MISSING_SECONDS:
            raise Unreadable(
                f"it is damaged or was paused (its timestamps have gaps by {self._seconds:.1f} s). "
                "Copy or download it again, or fill the gaps with silence: "
                "ffmpeg -i in -af aresample=async=1 out.flac"
            )

    def _check_length(self, last: Any, others_end: float) -> None:
        stream = self._stream
        if self.format == "aiff":  # of which FFmpeg reads only what the header counts
            form_size = int.from_bytes(self._source.read_at(4, 4), "big")
            formats.audio_bytes(self._source, 0, 8 + form_size)
        # A recording that was paused lasts past its samples, and a video may outlast its sound.
        reached = self._seconds
        if last is not None:
            if last.is_corrupt and self.format in ("mov", "flv", "voc"):  # which give its size
                raise cut_short(f"it ends in the middle of a packet, after {reached:.2f} s")
            start = max(stream.start_time or 0, 0) * stream.time_base
            if not stream.duration:
                reached = max(reached, _end_time(last), others_end)
            elif self.format not in _MAY_PAUSE:
                reached = max(reached, _end_time(last) - start)
        if self.promised - reached > LEEWAY:
            raise cut_short(f"its header promises {self.promised:.2f} s, and it has {reached:.2f}")


def _opened_codec(stream: Any) -> Any:
    import av

    if (codec := stream.codec_context) is None:
        raise _unsupported("it has no decoder for the codec")
    codec.thread_count = 1
    if codec.name in _CHECKSUMMED:
        codec.options = {"err_detect": "crccheck+explode"}
    try:
        codec.open(strict=False)
    except av.FFmpegError as error:
        raise _unsupported(f"{codec.name}: {error.strerror}") from None
    return codec


def _unsupported(detail: str) -> Unreadable:
    return Unreadable(
        f"FFmpeg cannot decode its audio ({detail}). Export it as WAV or FLAC from a program that "
        "plays it"
    )


def _is_trimmed(packet: Any) -> bool:
    return bool(packet.is_discard or packet.has_sidedata("skip_samples"))


def _end_time(packet: Any) -> float:
    return float(((packet.pts or 0) + (packet.duration or 0)) * (packet.time_base or 0))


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
