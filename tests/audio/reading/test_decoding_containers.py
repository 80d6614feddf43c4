"""Loss is told from pauses, tags and unfinished headers, in the less common containers too."""

import functools
import io
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile
import torch

from padcollate.audio import AudioError, AudioFiles, load
from tests.audio.encoders import RATE, SPEECH, by_ffmpeg, by_libsndfile, copied, decoded_by_ffmpeg

pytestmark = pytest.mark.filterwarnings("error")

_KINDS = {
    "opus.mp4": (RATE, "mp4", "libopus", {"compression_level": 0, "b": 96_000}),
    "wma": (RATE, "asf", "wmav2", {"b": 128_000}),
    "ts": (RATE, "mpegts", "aac", {"aac_coder": "fast"}),
    "flv": (22_050, "flv", "libmp3lame", {"b": 64_000}),
    "avi": (RATE, "avi", "libmp3lame", {"b": 64_000}),
    "pcm.avi": (RATE, "avi", "pcm_s16le", {}),
    "voc": (RATE, "voc", "pcm_s16le", {}),
    "wv": (RATE, "wv", "wavpack", {}),
    "tta": (RATE, "tta", "tta", {}),
    "ac3": (32_000, "ac3", "ac3", {}),
    "mp2": (RATE, "mp2", "mp2", {"b": 64_000}),
}
TAG = b"TAG" + b"title".ljust(125)


@functools.cache
def encoded(kind):
    rate, format, codec, options = _KINDS[kind]
    return by_ffmpeg(SPEECH, rate, format, codec, **options)


def samples(content, **options):
    return load(io.BytesIO(content), **options)[0]


def overwritten(content, filler):
    start = len(content) // 3
    return content[:start] + filler + content[start + len(filler) :]


@pytest.mark.parametrize("kind", _KINDS)
def test_a_whole_file_gives_what_ffmpeg_decodes(kind):
    assert np.array_equal(samples(encoded(kind)), decoded_by_ffmpeg(encoded(kind)))


@pytest.mark.parametrize("kind", ["opus.mp4", "ts", "wv", "tta", "ac3", "wma", "flv"])
@pytest.mark.parametrize("segment", [{}, {"offset": 1.7, "duration": 0.1}])
def test_damage_is_an_error_for_a_whole_read_and_for_a_segment_after_it(kind, segment):
    with pytest.raises(AudioError, match="damaged"):
        samples(overwritten(encoded(kind), bytes(4096)), **segment)


def test_audio_lost_from_an_avi_shows_in_its_length():
    with pytest.raises(AudioError, match=r"cut short.*4\.10 s"):
        samples(overwritten(encoded("avi"), bytes(4096)))


@pytest.mark.parametrize("kind", ["wv", "tta", "ac3"])
def test_one_wrong_bit_fails_a_checksum(kind):
    content = bytearray(encoded(kind))
    content[len(content) * 2 // 5] ^= 1
    with pytest.raises(AudioError, match="damaged"):
        samples(content)


def test_frames_lost_from_an_mp2_file_are_reported():
    with pytest.warns(UserWarning, match="between its frames"):
        samples(overwritten(encoded("mp2"), bytes(4096)))


@pytest.mark.parametrize("kind", ["avi", "pcm.avi", "voc"])
def test_half_of_a_file_is_cut_short(kind):
    with pytest.raises(AudioError, match="cut short"):
        samples(encoded(kind)[: len(encoded(kind)) // 2])


@pytest.mark.parametrize("kind", ["wv", "tta", "ac3", "mp2", "avi"])
def test_a_tag_at_the_end_does_not_matter(kind):
    assert torch.equal(samples(encoded(kind) + TAG), samples(encoded(kind)))


def test_the_headers_of_voc_blocks_are_not_taken_for_samples():
    whole = by_ffmpeg(SPEECH[:1000], RATE, "voc", "pcm_s16le")
    body = whole[whole.index(b"\x09", 26) + 16 : -1]
    two_blocks = whole[:-1] + b"\x02" + len(body).to_bytes(3, "little") + body + b"\0"
    assert np.array_equal(samples(two_blocks), np.tile(decoded_by_ffmpeg(whole), 2))


def paused(kind):
    return copied(encoded(kind), _KINDS[kind][1], keep=lambda time: not 0.5 < time < 1.5)


@pytest.mark.parametrize("kind", ["wma", "ts", "flv"])
def test_a_gap_that_may_be_lost_audio_is_an_error_for_what_follows_it(kind):
    content, rate = paused(kind), _KINDS[kind][0]
    for segment in ({}, {"offset": 1, "duration": 0.1}):
        with pytest.raises(AudioError, match=r"timestamps have gaps.*aresample"):
            samples(content, **segment)
    assert samples(content, duration=0.2).shape == (1, rate // 5)


def test_a_pause_in_mp4_is_not_damage():
    content = paused("opus.mp4")
    assert np.array_equal(samples(content), decoded_by_ffmpeg(content))


@pytest.mark.parametrize(("start", "pictures"), [(0, 60), (1, 20)])
def test_the_sound_of_a_wmv_may_be_shorter_than_the_file(start, pictures):
    file = io.BytesIO()
    with av.open(io.BytesIO(encoded("wma"))) as old, av.open(file, "w", "asf") as new:
        video = new.add_stream("wmv2", rate=10, width=16, height=16)
        sound = new.add_stream_from_template(old.streams.audio[0])
        for number in range(pictures):
            picture = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            picture.pts, picture.time_base = number, Fraction(1, 10)
            new.mux(video.encode(picture))
        for packet in old.demux():
            if packet.size:
                packet.pts = packet.dts = packet.pts + round(start / packet.time_base)
                packet.stream = sound
                new.mux(packet)
    assert torch.equal(samples(file.getvalue()), samples(encoded("wma")))


def test_a_piped_wma_is_whole():
    class Pipe(list):
        write = list.append

    pipe = Pipe()
    with av.open(io.BytesIO(encoded("wma"))) as old, av.open(pipe, "w", "asf") as new:
        stream = new.add_stream_from_template(old.streams.audio[0])
        stream.codec_context.bit_rate = 32_000  # from which FFmpeg guesses too long a duration
        for packet in old.demux():
            if packet.size:
                packet.stream = stream
                new.mux(packet)
    assert samples(b"".join(pipe)).shape == samples(encoded("wma")).shape


def test_a_track_that_turns_up_late_in_an_flv_is_no_failure():
    picture = b"\x09\0\0\x05" + bytes(7) + b"\x12" + bytes(4) + (16).to_bytes(4, "big")
    content = by_ffmpeg(np.tile(SPEECH, (4, 1)), 22_050, "flv", "libmp3lame")
    assert torch.equal(samples(content + picture), samples(content))


@pytest.mark.parametrize("seed", range(8))
def test_noise_in_an_flv_is_reported_by_the_scan(tmp_path, seed):
    noise = np.random.default_rng(seed).bytes(4096)
    (tmp_path / "a.flv").write_bytes(overwritten(encoded("flv"), noise))
    with pytest.raises(AudioError, match=r"(?s)a\.flv.*damaged"):
        AudioFiles([tmp_path / "a.flv"])


UNFINISHED = [
    ("RF64", "FILE"),
    ("WAV", "BIG"),
    ("AIFF", "FILE"),
    ("AU", "FILE"),
    ("AU", "LITTLE"),
    ("CAF", "FILE"),
]


@pytest.mark.parametrize("subtype", ["PCM_16", "FLOAT"])
@pytest.mark.parametrize(("format", "endian"), UNFINISHED)
def test_a_file_that_was_never_closed_gives_all_of_its_audio(tmp_path, format, endian, subtype):
    path = tmp_path / "clip"
    with soundfile.SoundFile(path, "w", RATE, 1, subtype, endian, format) as sound:
        sound.write(SPEECH)
        sound.flush()
        unclosed = path.read_bytes()
    wanted = load(path)[0]
    path.write_bytes(unclosed)
    assert torch.equal(load(path)[0], wanted)
    assert torch.equal(samples(unclosed, offset=3), wanted[:, 3 * RATE :])
    assert AudioFiles([path]).lengths.tolist() == [len(SPEECH)]


def test_a_compressed_aiff_that_was_never_closed_is_not_an_empty_clip(tmp_path):
    with soundfile.SoundFile(tmp_path / "a", "w", RATE, 1, "IMA_ADPCM", format="AIFF") as sound:
        sound.write(SPEECH)
        sound.flush()
        unclosed = (tmp_path / "a").read_bytes()
    with pytest.raises(AudioError, match="holds no audio"):
        samples(unclosed)


def test_wma_files_that_were_joined_are_refused():
    with pytest.raises(AudioError, match="several WMA files"):
        samples(2 * encoded("wma"))


@pytest.mark.parametrize("format", ["RF64", "AIFF", "AU", "CAF"])
def test_audio_after_a_stale_size_is_reported(format):
    first, whole = (by_libsndfile(part, RATE, format) for part in (SPEECH[:RATE], SPEECH))
    with pytest.raises(AudioError, match="32,000 bytes of audio, and 96,000 more follow"):
        samples(first + whole[len(first) :])
    with pytest.raises(AudioError, match="more follow"):
        samples(first + whole)


@pytest.mark.parametrize("frames", [0, 1001])
@pytest.mark.parametrize(
    ("format", "chunk"), [("AIFF", b"ANNO\0\0\0\x10"), ("CAF", b"free" + bytes(7) + b"\x10")]
)
def test_a_chunk_after_the_audio_is_not_audio(format, chunk, frames):
    content = by_libsndfile(SPEECH[:frames], RATE, format) + chunk + b"sixteen letters."
    assert samples(content).shape == (1, frames)


def loaded(data):
    return load(io.BytesIO(bytes(data)))[0].numpy()


@pytest.mark.parametrize("before", [1, 2, 5])
def test_an_mp3_whose_xing_header_libsndfile_refuses_is_read_whole(before):
    whole = by_libsndfile(SPEECH, RATE, "MP3")
    data = bytearray(whole)
    data[whole.index(b"Xing") - before] |= 1
    assert soundfile.info(io.BytesIO(data)).frames < 0.9 * len(SPEECH)
    np.testing.assert_allclose(loaded(data), loaded(whole), atol=1e-4)


def with_id3_footer():
    frame = b"TIT2\0\0\0\x02\0\0\x03a"
    header = b"\x04\0\x10\0\0\0" + bytes([len(frame)])
    return b"ID3" + header + frame + b"3DI" + header + by_libsndfile(SPEECH, RATE, "MP3")


@pytest.mark.parametrize(
    "make",
    [with_id3_footer, lambda: b"BW64" + by_libsndfile(SPEECH, RATE, "RF64")[4:]],
    ids=["ID3 footer", "BW64"],
)
def test_half_of_a_file_with_a_rarer_header_is_refused(make):
    data = make()
    np.testing.assert_allclose(loaded(data), decoded_by_ffmpeg(data), atol=1e-4)
    with pytest.raises(AudioError, match="cut short"):
        loaded(data[: len(data) // 2])


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_a_chunk_after_w64_data_is_not_audio(subtype):
    whole = by_libsndfile(SPEECH[:-1], RATE, "W64", subtype)
    name = b"list" + bytes.fromhex("2f91cf11a5d628db04c10000")
    data = bytearray(
        whole + bytes(-len(whole) % 8) + name + (824).to_bytes(8, "little") + b"z" * 800
    )
    data[16:24] = len(data).to_bytes(8, "little")
    np.testing.assert_array_equal(loaded(data), loaded(whole))


@pytest.mark.parametrize(("format", "mark", "after"), [("AU", b".snd", 4), ("AIFF", b"SSND", 8)])
def test_audio_that_starts_past_the_end_of_its_file_is_refused(format, mark, after):
    data = bytearray(by_libsndfile(SPEECH, RATE, format))
    field = data.index(mark) + after
    data[field : field + 4] = (len(data) + 100).to_bytes(4, "big")
    with pytest.raises(AudioError, match="its header puts the audio at byte"):
        loaded(data)
