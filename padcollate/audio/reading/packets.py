"""The packets of the track that FFmpeg decodes, with what is known about them before decoding."""

import re
from collections.abc import Iterator
from typing import Any

from padcollate.audio.reading.byte_source import ByteSource
from padcollate.audio.reading.damage import Unreadable, damaged
from padcollate.audio.reading.formats import headers, mpeg, ogg
from padcollate.audio.reading.timing import GAP_SECONDS

# Between two Matroska blocks lie only a few bytes of headers, unless FFmpeg has skipped damage.
_BLOCK_OVERHEAD = 96
# Files are padded to a whole block of a disk. More than that is room kept for a download.
_MOST_PADDING = 2**16
_MPEG_SYNC = re.compile(rb"\xff(?=[\xe2-\xff])")
_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")


class Packets:
    """Iterates over a track's packets, and notes how far the file's timestamps reach."""

    def __init__(self, container: Any, stream: Any, source: ByteSource) -> None:
        self.last: Any = None
        self.other_tracks_end = 0.0
        self.is_exact = True  # unless a jump lands on another packet than it aimed for
        self._target: tuple[int, int] | None = None
        self._container, self._stream, self._source = container, stream, source

    def __iter__(self) -> Iterator[Any]:
        name = self._container.format.name
        if name.startswith("matroska"):
            return self._matroska()
        if name in ("mp3", "wav") and self._stream.codec_context.name.startswith(("mp2", "mp3")):
            return self._mp3()
        if name == "flac":
            return self._flac()
        if name in ("ac3", "eac3"):
            return self._ac3()
        return self._asf() if name == "asf" else self._plain()

    def jump(self, count: int) -> int:
        """Pass over up to `count` packets, the last one given included, and say how many.

        An MP4 file has an index. It is used if its timestamps are evenly spaced over that stretch,
        which shows that no edit lies in it.
        """
        stream, last = self._stream, self.last
        index = getattr(stream, "index_entries", None)  # older versions of PyAV have none
        is_aac = stream.codec_context.name == "aac"  # whose packets are all of one length
        if index is None or not is_aac or not self._container.format.name.startswith("mov"):
            return 1
        here = index.search_timestamp(last.dts)
        count = min(count, len(index) - 2 - here)
        if here < 0 or count < 2 or index[here].pos != last.pos:
            return 1
        target, rate = index[here + count], stream.codec_context.sample_rate
        if (target.timestamp - last.dts) * stream.time_base * rate != count * 1024:
            return 1
        self._container.seek(target.timestamp, stream=stream)
        self._target = target.pos, target.timestamp
        return count

    def _demux(self, *streams: Any) -> Iterator[Any]:
        import av

        try:
            yield from self._container.demux(*streams)
        except IndexError:
            return  # PyAV raises it after the last packet, if a new track turned up on the way
        except av.InvalidDataError:
            # Some demuxers take a tag at the end for a damaged packet.
            last = self.last
            has_position = last is not None and last.pos is not None
            if not has_position or not self._source.read_at(last.pos + last.size, 16).startswith(
                _TAGS
            ):
                raise

    def _asf(self) -> Iterator[Any]:
        """Its header gives the length of the longest track as that of each."""
        for packet in self._demux():
            if packet.size and packet.stream_index == self._stream.index:
                self.last = packet
                yield packet
            elif packet.size:
                self.other_tracks_end = max(self.other_tracks_end, end_time(packet))

    def _plain(self) -> Iterator[Any]:
        for packet in self._demux(self._stream):
            if self._target is not None:
                position, timestamp = self._target
                if packet.size and packet.pos != position and packet.dts < timestamp:
                    continue  # in an edited file a seek lands a packet or two early
                self.is_exact, self._target = packet.pos == position, None
            if packet.size:
                self.last = packet
                yield packet

    def _ac3(self) -> Iterator[Any]:
        """FFmpeg joins an ID3v1 tag to the last frame, which then fails."""
        import av

        for packet in self._plain():
            is_last = packet.pos is not None and packet.pos + packet.size == self._source.size
            has_tag = is_last and packet.size > 128 and bytes(packet)[-128:-125] == b"TAG"
            yield av.Packet(bytes(packet)[:-128]) if has_tag else packet

    def _flac(self) -> Iterator[Any]:
        """FFmpeg leaves out a frame that fails its checksum, and reports no error."""
        expected = headers.flac_start(self._source)
        for packet in self._plain():
            if packet.pos is not None and packet.pos > expected:
                raise damaged(f"the FLAC frame at byte {expected:,} fails its checksum")
            expected += packet.size
            yield packet
        rest = self._source.read_at(expected, 16)
        if rest and not rest.startswith(_TAGS):
            raise Unreadable(
                f"it is cut short or damaged (the bytes from {expected:,} on are not a whole FLAC "
                "frame). Copy or download it again"
            )

    def _matroska(self) -> Iterator[Any]:
        """A pause in a recording and a damaged stretch both leave a gap in the timestamps.

        Only damage also leaves bytes that belong to no packet.
        """
        index, reached, block, skipped = self._stream.index, None, None, False
        for packet in self._demux():
            if not packet.size:
                continue
            position = packet.pos or 0
            if position != block:  # the packets of one block share its position
                skipped |= reached is not None and position - reached > _BLOCK_OVERHEAD
                block = reached = position
            reached += packet.size
            if packet.stream_index != index:
                reached += _additional_bytes(packet, self._source.size)
                self.other_tracks_end = max(self.other_tracks_end, end_time(packet))
                continue
            if skipped and self.last is not None and packet.pts is not None:
                end = end_time(self.last)
                if packet.pts * packet.time_base - end > GAP_SECONDS and self.last.duration:
                    raise damaged(f"some of its audio after {end:.2f} s cannot be found")
            self.last, skipped = packet, False
            yield packet

    def _mp3(self) -> Iterator[Any]:
        """FFmpeg joins whatever lies between two frames to the second, and then drops both."""
        import av

        tag_end, junk, previous, count = 0, 0, b"", 0
        for packet in self._plain():
            data, position = bytes(packet), packet.pos or 0
            if data[0] != 0xFF or position < tag_end or junk:
                is_tag = data.startswith(_TAGS)
                if is_tag and position >= tag_end:
                    tag_end = self._after_tags(position)
                in_tag = max(0, tag_end - position)
                # What looks like a frame in junk is one only if it is like the frame before it.
                start = _frame_start(data, in_tag, b"" if in_tag else previous)
                is_padding = in_tag and not any(data[in_tag:start])
                junk += 0 if is_tag or is_padding else start
                if start == len(data):
                    continue
                if junk and previous:
                    self._source.warn(
                        f"it has bytes that are not audio between its {self._mpeg_name} frames, so "
                        "frames may be lost. Copy or download it again"
                    )
                junk = 0
                if start:
                    data = data[start:]
                    packet = av.Packet(data)
            previous, count = data, count + 1
            yield packet
        self._check_mp3_end(previous, count, junk)

    @property
    def _mpeg_name(self) -> str:
        return str(self._stream.codec_context.name[:3].upper())

    def _check_mp3_end(self, last: bytes, count: int, junk: int) -> None:
        frame, header = mpeg.parse(last), mpeg.xing(self._source)
        # Some encoders count the header's own frame.
        if header is not None and count < header.frames - 1:
            fact = f"its header counts {header.frames:,} MP3 frames and it has {count:,}"
        elif frame is not None and len(last) < frame.length:
            fact = f"it ends in the middle of an {self._mpeg_name} frame"
        elif header is None and junk > _MOST_PADDING:
            fact = f"its last {junk:,} bytes are not audio"
        else:
            return
        self._source.warn(f"it may be cut short, since {fact}. Copy or download it again")

    def _after_tags(self, position: int) -> int:
        """A picture in a tag holds bytes that look like the start of a frame."""
        while True:
            head = self._source.read_at(position, 32)
            length = 128 if head[:3] == b"TAG" else headers.id3_length(head)
            if head[:8] == b"APETAGEX" and len(head) == 32:
                length = 32 + (int.from_bytes(head[12:16], "little") if head[23] & 0x20 else 0)
            if not length:
                return position
            position += length


def _additional_bytes(packet: Any, most: int) -> int:
    """What a Matroska block stores beside its packet, such as a picture's transparency."""
    if not hasattr(packet, "has_sidedata"):  # older versions of PyAV cannot tell
        return most
    kind = "matroska_block_additional"
    return int(packet.get_sidedata(kind).data_size) if packet.has_sidedata(kind) else 0


def _frame_start(data: bytes, first: int, like: bytes) -> int:
    """Where the frame that ends this packet starts, or the packet's length if there is none."""
    model = mpeg.parse(like)
    for found in _MPEG_SYNC.finditer(data, first):
        frame = mpeg.parse(data[found.start() : found.start() + 4])
        fits = frame is not None and found.start() + frame.length == len(data)
        if frame is not None and fits and (model is None or frame[1:4] == model[1:4]):
            return found.start()
    return len(data)


def end_time(packet: Any) -> float:
    return float(((packet.pts or 0) + (packet.duration or 0)) * packet.time_base)


def is_opus_speech(codec: Any, packet: Any) -> bool:
    return codec.name == "opus" and ogg.is_opus_speech(memoryview(packet)[0], packet.size)


def known_samples(codec: Any, packet: Any) -> int | None:
    """How many samples the packet decodes to at the decoder's present rate, if that is certain."""
    # Side data and the discard flag trim a packet. Older versions of PyAV cannot show side data.
    if not hasattr(packet, "has_sidedata") or packet.has_sidedata("skip_samples"):
        return None
    if packet.is_discard or packet.size < 4:
        return None
    name, data = codec.name, memoryview(packet)
    if name == "opus":
        return ogg.opus_samples(data)
    if name == "mp3float":
        frame = mpeg.parse(bytes(data[:4]))
        is_same = frame and (frame.rate, 2 - frame.is_mono) == (codec.sample_rate, codec.channels)
        return frame.samples if frame and is_same and frame.length == len(data) else None
    if name == "aac":
        # A raw stream has no extradata, and each of its packets may be of another format.
        return 1024 if codec.extradata_size and codec.profile == "LC" else None
    return None
