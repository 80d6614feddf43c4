"""Whole files are read whatever their headers say, and damaged ones never pass in silence."""

import io
import re
import struct
import warnings

import av
import numpy as np
import pytest
import torch

from padcollate.audio import AudioError, AudioFiles, load
from padcollate.audio.reading import decode
from tests.audio.encoders import (
    RATE,
    SPEECH,
    WRITERS,
    babble,
    bare_mp3,
    by_libsndfile,
    copied,
    decoded_by_ffmpeg,
)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def save(tmp_path):
    def write(data):
        (tmp_path / "clip").write_bytes(data)
        return tmp_path / "clip"

    return write


def agreed(path, **options):
    """What `load` gives, once the scan has promised the same."""
    waveform, rate = load(path, **options)
    clips = AudioFiles([path], **options)
    assert clips.lengths.tolist() == [waveform.shape[1]]
    assert torch.equal(clips[0]["audio"], waveform)
    return waveform, rate


def refused(path, cause):
    for read in (load, lambda path: AudioFiles([path])):
        with pytest.raises(AudioError, match=f"{re.escape(path.name)}.*{cause}"):
            read(path)


def pitches(waveform, rate):
    peaks = np.abs(np.fft.rfft(waveform.numpy())).argmax(1) * rate / waveform.shape[1]
    return np.round(peaks, -1).tolist()


def tones(frequencies, rate=48_000, seconds=1):
    times = np.arange(rate * seconds)[:, None] / rate
    return (0.3 * np.sin(2 * np.pi * np.array(frequencies) * times)).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "seconds", "within"),
    [
        ("trimmed-by-copy.flac", 96_768 / 48_000, 0),
        ("mp3-inside.wav", 4, 0.1),
        ("trailing-zeros.mp3", 4, 0.1),
        ("second-track-default.mka", 4, 0.1),
        ("timestamp-gap.webm", 3, 0.1),
        ("segment-by-copy.opus", 2, 0.1),
    ],
)
def test_edited_files_are_read_whole_and_in_segments(data, name, seconds, within):
    waveform, rate = agreed(data / "edited-audio" / name)
    assert abs(waveform.shape[1] / rate - seconds) <= within
    for offset in (0.25, 1, 1.75):
        segment = load(data / "edited-audio" / name, offset=offset, duration=0.125)[0]
        assert torch.equal(segment, waveform[:, int(offset * rate) :][:, : rate // 8])


def test_the_frames_after_junk_are_kept(data):
    path = data / "edited-audio" / "junk-between-frames.mp3"
    with pytest.warns(UserWarning, match=r"junk-between-frames\.mp3.*frames may be lost"):
        waveform, _ = agreed(path)
    assert waveform.shape == (1, 33_408)


def test_junk_between_frames_changes_no_sample(save):
    content = WRITERS["bare.mp3"]()
    with av.open(io.BytesIO(content)) as container:
        frames = [bytes(packet) for packet in container.demux()]
    path = save(b"".join(f + b"junk" * 9 * (i % 10 == 9) for i, f in enumerate(frames)))
    with pytest.warns(UserWarning, match="between its frames"):
        assert np.array_equal(agreed(path)[0], decoded_by_ffmpeg(content))


@pytest.mark.parametrize("name", ["surround.flac", "surround.ogg"])
def test_surround_files_have_one_channel_order(data, name):
    assert pitches(*agreed(data / "edited-audio" / name)) == [200, 400, 600, 60, 1000, 1200]


def test_edited_files_that_are_cut_short_say_so(data):
    refused(data / "edited-audio" / "cut-short-video.webm", "cut short")
    for read in (load, lambda path: AudioFiles([path])):
        with pytest.warns(UserWarning, match=r"cut-at-a-page\.ogg.*cut short"):
            read(data / "edited-audio" / "cut-at-a-page.ogg")


def outcome(read):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            return read(), bool(caught)
        except (decode.Unreadable, AudioError):
            return None, False


@pytest.mark.parametrize("folder", ["edited-audio", "odd-audio", "formats"])
def test_the_scan_a_read_and_a_file_object_agree_on_every_shared_file(data, folder):
    def shape(file):
        waveform, rate = load(file)
        return rate, *waveform.shape

    paths = sorted((data / folder).iterdir())
    assert len(paths) > 10
    for path in paths:
        scanned = outcome(lambda path=path: decode.probe(path))
        assert outcome(lambda path=path: shape(path)) == scanned, path
        assert outcome(lambda path=path: shape(io.BytesIO(path.read_bytes()))) == scanned, path


@pytest.mark.parametrize("channels", range(3, 9))
@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_ogg_channels_come_in_the_order_that_ffmpeg_gives(save, channels, subtype):
    content = by_libsndfile(tones(20 * np.arange(2, 2 + channels)), 48_000, "OGG", subtype)
    with av.open(io.BytesIO(content)) as container:
        frames = [
            [
                np.frombuffer(av.audio.plane.AudioPlane(f, c), "f4", f.samples)
                for c in range(channels)
            ]
            for f in container.decode()
        ]
    wanted = pitches(torch.from_numpy(np.concatenate(frames, 1)), 48_000)
    assert len(set(wanted)) == channels
    assert pitches(*agreed(save(content))) == wanted


@pytest.mark.parametrize(("codec", "format"), [("aac", "ipod"), ("wavpack", "wv")])
def test_eight_channels_through_ffmpeg_keep_their_order(save, codec, format):
    file, wanted = io.BytesIO(), [40, 60, 80, 50, 100, 120, 140, 160]
    samples = np.sin(2 * np.pi * np.arange(48_000)[:, None] * wanted / 48_000) * 9000
    with av.open(file, "w", format) as container:
        stream = container.add_stream(codec, rate=48_000, layout="7.1")
        frame = av.AudioFrame.from_ndarray(samples.astype("i2").reshape(1, -1), "s16", "7.1")
        frame.sample_rate = 48_000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    waveform, rate = agreed(save(file.getvalue()))
    assert waveform[:, :rate].abs().amax(1).tolist() == pytest.approx([9000 / 2**15] * 8, rel=0.2)
    assert torch.fft.rfft(waveform[:, :rate]).abs().argmax(1).tolist() == wanted


@pytest.mark.parametrize(
    ("name", "format"), [("webm", "webm"), ("m4a", "ipod"), ("opus", "ogg"), ("flac", "flac")]
)
@pytest.mark.parametrize("gap", [(-1, 1), (1, 2), (3, 9)], ids=["start", "middle", "end"])
def test_a_file_cut_without_re_encoding_gives_the_packets_it_has(save, name, format, gap):
    if (name, gap) == ("flac", (1, 2)):
        gap = (1, 9)  # no tool leaves a hole in a FLAC file
    content = copied(WRITERS[name](), format, keep=lambda time: not gap[0] < time < gap[1])
    waveform, rate = agreed(save(content))
    wanted = decoded_by_ffmpeg(content).shape[1] / (48_000 if name in ("webm", "opus") else RATE)
    assert waveform.shape[1] / rate == pytest.approx(wanted, abs=0.01)
    assert wanted < 3.2


def test_flac_files_that_were_joined_are_read_past_the_first(save):
    first, second = WRITERS["flac"](), by_libsndfile(babble(9), RATE, "FLAC")
    joined = first + second[second.index(b"\xff\xf8") :]
    waveform, _ = agreed(save(joined))
    assert torch.equal(waveform, torch.cat([load(io.BytesIO(c))[0] for c in (first, second)], 1))


def id3(body):
    size = bytes(len(body) >> shift & 127 for shift in (21, 14, 7, 0))
    return b"ID3\x03\0\0" + size + body


def ape(body):
    def edge(flags):
        return b"APETAGEX" + struct.pack("<IIII8x", 2000, len(body) + 32, 1, flags)

    return edge(0xA0000000) + body + edge(0x80000000)


PICTURE = np.random.default_rng(0).bytes(60_000)
TRAILERS = {
    "id3v1": b"TAG" + b"title".ljust(125),
    "id3v2": id3(PICTURE),
    "ape": ape(PICTURE) + b"TAG" + bytes(125),
    "zeros": bytes(5000),
}


@pytest.mark.parametrize("trailer", TRAILERS)
@pytest.mark.parametrize("name", ["wav", "flac", "ogg", "mp3", "bare.mp3"])
def test_tags_and_padding_after_the_audio_do_not_matter(save, name, trailer):
    content = WRITERS[name]()
    wanted = load(io.BytesIO(content))[0]
    waveform, _ = agreed(save(content + TRAILERS[trailer]))
    # FFmpeg keeps an MP3's last silent samples if the file is larger than its header says.
    assert 0 <= waveform.shape[1] - wanted.shape[1] <= (1152 if name == "mp3" else 0)
    torch.testing.assert_close(waveform[:, : wanted.shape[1]], wanted, rtol=0, atol=1e-4)


@pytest.mark.parametrize("between", [b"", TRAILERS["id3v1"], TRAILERS["id3v1"] + id3(PICTURE)])
def test_no_frame_is_lost_to_the_tags_between_joined_mp3s(save, between):
    content = WRITERS["bare.mp3"]()
    waveform, _ = agreed(save(content + between + content))
    assert np.array_equal(waveform, decoded_by_ffmpeg(content + content))


def is_noticed(path):
    result, has_warned = outcome(lambda: load(path))
    return result is None or has_warned


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("kept", [0.3, 0.77, 0.985])
def test_a_file_that_is_cut_short_is_noticed_by_a_read_and_by_the_scan(save, name, kept):
    content = WRITERS[name]()
    path = save(content[: int(len(content) * kept)])
    assert is_noticed(path)
    scanned, has_warned = outcome(lambda: decode.probe(path))
    assert scanned is None or has_warned


@pytest.mark.parametrize("name", ["flac", "ogg", "opus", "mp3", "bare.mp3", "webm", "m4a"])
@pytest.mark.parametrize("filler", [bytes(3000), PICTURE[:3000]], ids=["zeros", "noise"])
@pytest.mark.parametrize("place", [0.45, 0.6])
def test_an_overwritten_stretch_is_noticed(save, name, filler, place):
    content = bytearray(WRITERS[name]())
    start = int(len(content) * place)
    content[start : start + len(filler)] = filler
    assert is_noticed(save(content))


@pytest.mark.parametrize(("name", "zeros"), [("mp3", 0), ("bare.mp3", 100_000), ("flac", 0)])
def test_a_download_that_stopped_in_the_room_kept_for_it_is_noticed(save, name, zeros):
    content = WRITERS[name]()
    assert is_noticed(save(content[:-400].ljust(len(content) + zeros, b"\0")))


def test_one_wrong_bit_in_flac_or_ogg_is_an_error(save):
    for name in ("flac", "ogg", "opus"):
        content = bytearray(WRITERS[name]())
        content[len(content) * 2 // 3] ^= 1
        with pytest.raises(AudioError, match="damaged"):
            load(save(content))


def test_a_flac_file_that_ends_before_its_first_frame_is_not_an_empty_clip(save):
    content = WRITERS["flac"]()
    for end in (50, content.index(b"\xff\xf8")):
        refused(save(content[:end]), "cut short")


def test_a_missing_ogg_page_is_an_error(save):
    pages = WRITERS["opus"]().split(b"OggS")
    refused(save(b"OggS".join(pages[:4] + pages[5:])), "page is missing")


def test_an_mp3_whose_rate_changes_is_resampled_part_by_part(save):
    # The second tone is above what the first part's rate can hold.
    parts = [bare_mp3(tones([440], 8000, 2), 8000), bare_mp3(tones([6000], 44_100, 2), 44_100)]
    path = save(b"".join(parts))
    waveform, rate = agreed(path, sample_rate=RATE)
    apart = torch.cat([load(io.BytesIO(part), sample_rate=RATE)[0] for part in parts], 1)
    assert waveform.shape[1] == pytest.approx(apart.shape[1], abs=2)
    torch.testing.assert_close(waveform[:, :64_000], apart[:, :64_000], rtol=0, atol=2e-2)
    assert pitches(waveform[:, 48_000:64_000], rate) == [6000]
    for offset in (0.5, 1.75, 3):
        segment = load(path, sample_rate=RATE, offset=offset, duration=1)[0]
        assert segment.shape == (1, RATE)
        assert pitches(segment, rate) == pitches(waveform[:, int(offset * rate) :][:, :rate], rate)
    refused(path, "rate changes from 8,000 to 44,100 Hz.*sample_rate=44100")


def test_a_change_of_channels_is_named(save):
    content = bare_mp3(SPEECH) + bare_mp3(babble(1, channels=2))
    refused(save(content), "channel count changes from 1 to 2")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (b"\x61\x01\x01\x00", b"\x62\x01\x01\x00", "FFmpeg cannot decode.*wmapro"),
        (b"\x61\x01\x01\x00", b"\x0a\x00\x01\x00", "FFmpeg cannot decode.*wmavoice"),
        (b"\x61\x01\x01\x00", b"\x99\x77\x01\x00", "FFmpeg cannot decode.*no decoder"),
        (bytes.fromhex("4052d1861d31d011"), bytes.fromhex("fbb3112223bdd211"), "copy-protected"),
    ],
)
def test_a_wma_that_cannot_be_decoded_gives_the_true_cause_and_prints_nothing(
    save, capfd, old, new, cause
):
    refused(save(WRITERS["wma"]().replace(old, new)), cause)
    assert capfd.readouterr().err == ""


def test_a_seek_before_the_start_of_a_file_prints_no_traceback(save, capfd):
    content = WRITERS["wma"]()
    for at in range(16, 400, 8):
        outcome(lambda at=at: load(save(content[:at] + b"\xff" * 8 + content[at + 8 :])))
    assert capfd.readouterr().err == ""


def test_a_video_with_no_sound_says_so(tmp_path):
    with av.open(str(tmp_path / "silent.mp4"), "w") as container:
        stream = container.add_stream("mpeg4", rate=1, width=16, height=16)
        picture = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
        container.mux([*stream.encode(picture), *stream.encode()])
    refused(tmp_path / "silent.mp4", "no audio track")


def wav_declaring(size, subtype):
    content = by_libsndfile(babble(10), RATE, "WAV", subtype)
    at = content.index(b"data") + 4
    return content[:at] + struct.pack("<I", size) + content[at + 4 :]


@pytest.mark.parametrize("subtype", ["PCM_16", "FLOAT"])
def test_a_large_size_is_a_placeholder_only_if_writers_use_it_as_one(save, subtype):
    for size in (2_500_000_000, 2_140_000_000, 4_000_000_000):
        refused(save(wav_declaring(size, subtype)), f"cut short.*{size:,} bytes")
    for size in (0, 0x7FFF0000, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFDB, 0xFFFFFFFF):
        assert agreed(save(wav_declaring(size, subtype)))[0].shape == (1, 10 * RATE)


def test_audio_after_the_size_that_a_wav_declares_is_reported(save):
    data = wav_declaring(32_000, "PCM_16")
    with pytest.raises(AudioError, match="32,000 bytes of audio, and 288,000 more follow"):
        agreed(save(data))
    with pytest.warns(UserWarning, match="32,000 bytes of audio, and 500 more follow"):
        assert agreed(save(data[: -288_000 + 500]))[0].shape == (1, RATE)


def screen_recording(pause):
    """Sound that pauses, beside video that does not."""
    file, random = io.BytesIO(), np.random.default_rng(0)
    with av.open(io.BytesIO(WRITERS["webm"]())) as old, av.open(file, "w", "webm") as new:
        video = new.add_stream("libvpx", rate=5, width=64, height=64, pix_fmt="yuv420p")
        sound = new.add_stream_from_template(old.streams.audio[0])
        for _ in range(25):
            pixels = random.integers(0, 256, (64, 64, 3), np.uint8)
            new.mux(video.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        new.mux(video.encode())
        for packet in old.demux():
            if packet.size and not pause[0] < packet.pts * packet.time_base <= pause[1]:
                packet.stream = sound
                new.mux(packet)
    return file.getvalue()


def test_a_pause_in_a_video_is_not_damage_and_a_hole_in_it_is(save):
    content = screen_recording(pause=(1, 2))
    waveform, rate = agreed(save(content))
    assert waveform.shape[1] / rate == pytest.approx(3, abs=0.05)
    middle = len(content) // 2
    with pytest.raises(AudioError, match="damaged"):
        agreed(save(content[:middle] + bytes(9000) + content[middle + 9000 :]))
