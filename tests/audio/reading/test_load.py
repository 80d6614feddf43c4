import csv
import os
import struct

import av
import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from padcollate.audio import AudioError, AudioFiles, load


def tone(seconds=2.0, rate=16_000, channels=1):
    times = np.arange(int(seconds * rate)) / rate
    waves = [0.5 * np.sin(2 * np.pi * 440 * (channel + 1) * times) for channel in range(channels)]
    return np.stack(waves, 1).astype(np.float32)


def encode(path, codec, samples, rate=16_000, options=None):
    with av.open(str(path), "w", options=options or {}) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples.T.copy(), format="flt", layout="mono")
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode()])


def test_every_ordinary_format_gives_its_stated_shape(data):
    with open(data / "formats" / "expected.tsv") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert len(rows) > 20
    for row in rows:
        path = data / "formats" / row["file"]
        if not row["rate"]:
            with pytest.raises(AudioError, match=rf"{row['file']}.*no header"):
                load(path)
            continue
        waveform, rate = load(path)
        assert (rate, len(waveform), waveform.dtype) == (
            int(row["rate"]),
            int(row["channels"]),
            torch.float32,
        )
        lossy = path.suffix in (".mp3", ".opus", ".ogg", ".m4a") and "alac" not in path.name
        assert abs(waveform.shape[1] - int(row["frames"])) <= (4000 if lossy else 0), path
        assert AudioFiles([path]).lengths.tolist() == [waveform.shape[1]], path
        if not lossy and row["decoder"] == "libsndfile":
            assert np.array_equal(
                waveform.T, soundfile.read(path, dtype="float32", always_2d=True)[0]
            )


@pytest.mark.parametrize(
    "name", ["reference.wav", "piped.wav", "data-size-zero.wav", "unknown-length.flac"]
)
def test_files_with_no_true_size_in_their_header_are_read_whole(data, name):
    wanted = soundfile.read(data / "odd-audio" / "reference.wav", dtype="float32")[0]
    assert np.array_equal(load(data / "odd-audio" / name)[0], wanted[None])
    assert AudioFiles(data / "odd-audio" / name).lengths.tolist() == [48_000]


@pytest.mark.parametrize(
    "name",
    [
        "vbr-without-xing-header.mp3",
        "mp3-named-wav.wav",
        "phone-recording.m4a",
        "browser-recording.webm",
    ],
)
def test_lossy_recordings_last_three_seconds(data, name):
    waveform, rate = load(data / "odd-audio" / name)
    assert waveform.shape[1] / rate == pytest.approx(3, abs=0.15)
    assert AudioFiles([data / "odd-audio" / name]).lengths.tolist() == [waveform.shape[1]]


def test_a_file_with_no_frames_is_an_empty_clip(data):
    for options in ({}, {"sample_rate": 8000, "mono": True}):
        assert load(data / "odd-audio" / "no-frames.wav", **options)[0].shape == (1, 0)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("cut-short.wav", "cut short"),
        ("cut-short.flac", "cut short"),
        ("cut-short.ogg", "cut short"),
        ("zero-bytes.wav", "0 bytes"),
        ("text-named.mp3", "text, not audio"),
        ("absent.wav", "does not exist"),
    ],
)
def test_a_broken_file_is_named_with_the_true_cause(data, name, cause):
    for read in (load, lambda path: AudioFiles([path])):
        with pytest.raises(AudioError, match=f"{name}.*{cause}"):
            read(data / "odd-audio" / name)


WRITERS = {
    **{
        name: lambda path, samples, how=how: soundfile.write(path, samples, 16_000, *how)
        for name, how in {
            "a.wav": (),
            "float.wav": ("FLOAT",),
            "24.wav": ("PCM_24",),
            "big.wav": ("PCM_16", "BIG"),
            "a.aiff": (),
            "a.au": (),
            "a.w64": (),
            "a.rf64": (),
            "a.caf": (),
            "a.nist": (),
            "a.flac": (),
            "a.ogg": (),
            "a.mp3": (),
        }.items()
    },
    "lavc.mp3": lambda path, samples: encode(path, "libmp3lame", samples),
    "a.m4a": lambda path, samples: encode(path, "aac", samples),
    "faststart.m4a": lambda path, samples: encode(
        path, "aac", samples, options={"movflags": "faststart"}
    ),
    "a.webm": lambda path, samples: encode(path, "libopus", samples),
}


@pytest.mark.parametrize("name", WRITERS)
def test_any_format_reads_whole_in_parts_and_never_cut_short(tmp_path, name):
    path, samples = tmp_path / name, tone(4)
    WRITERS[name](path, samples)
    whole, rate = load(path)
    assert whole.shape[1] / rate == pytest.approx(4, abs=0.15)
    assert whole.square().mean().sqrt() == pytest.approx(0.354, abs=0.03)
    part = load(path, offset=1.25, duration=0.5)[0]
    torch.testing.assert_close(part, whole[:, int(1.25 * rate) : int(1.75 * rate)])
    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 3 // 4])
    with pytest.raises(AudioError, match="cut short"):
        load(path)


@pytest.mark.parametrize("name", ["a.ogg", "a.mp3", "lavc.mp3"])
def test_two_files_joined_with_cat_are_both_read(tmp_path, name):
    parts = []
    for _ in range(2):
        WRITERS[name](tmp_path / name, tone())
        parts.append((tmp_path / name).read_bytes())
    (tmp_path / name).write_bytes(b"".join(parts))
    assert load(tmp_path / name)[0].shape[1] / 16_000 == pytest.approx(4, abs=0.3)


@given(st.integers(0, 300), st.integers(1, 3), st.sampled_from([0, 3, 5000]), st.booleans())
def test_plain_wav_equals_libsndfile(tmp_path_factory, frames, channels, padding, trailer):
    path = tmp_path_factory.getbasetemp() / "plain.wav"
    samples = np.random.default_rng(frames).integers(-(2**15), 2**15, (frames, channels), np.int16)
    soundfile.write(path, samples, 8000)
    content = path.read_bytes()
    extra = b"JUNK" + struct.pack("<I", padding) + bytes(padding + padding % 2)
    body = content[8:36] + extra + content[36:] + (extra if trailer else b"")
    path.write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    assert np.array_equal(load(path)[0].T, soundfile.read(path, dtype="float32", always_2d=True)[0])


def test_resampling_keeps_the_tone_and_mono_averages(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(1, 44_100, 2), 44_100, "FLOAT")
    waveform, rate = load(tmp_path / "a.wav", sample_rate=16_000, mono=True)
    assert (waveform.shape, rate) == ((1, 16_000), 16_000)
    np.testing.assert_allclose(
        waveform[0, 200:-200], tone(1, 16_000, 2).mean(1)[200:-200], atol=1e-3
    )


@pytest.mark.linux
@pytest.mark.parametrize("name", ["a.flac", "a.m4a"])
def test_any_file_name_opens_and_leaves_nothing_open(tmp_path, name):
    WRITERS[name](tmp_path / name, tone())
    odd = os.fsencode(tmp_path) + b"/http:caf\xe9.raw"
    os.rename(tmp_path / name, odd)
    before = os.listdir("/dev/fd")
    assert load(odd)[1] == load(os.fsdecode(odd))[1] == 16_000
    assert os.listdir("/dev/fd") == before


def test_a_tag_that_is_not_utf8_does_not_matter(tmp_path):
    WRITERS["a.m4a"](tmp_path / "a.m4a", tone())
    content = (tmp_path / "a.m4a").read_bytes()
    assert b"SoundHandler" in content
    (tmp_path / "a.m4a").write_bytes(content.replace(b"SoundHandler", b"Sound\xe9\xffndler"))
    assert load(tmp_path / "a.m4a")[1] == 16_000


def test_bad_arguments_are_refused(tmp_path):
    WRITERS["a.wav"](tmp_path / "a.wav", tone())
    assert load(tmp_path / "a.wav", offset=1.5, duration=9)[0].shape == (1, 8000)
    with pytest.raises(AudioError, match="past its end"):
        load(tmp_path / "a.wav", offset=16_000)
    with pytest.raises(ValueError, match="duration must be"):
        load(tmp_path / "a.wav", duration=-1)
    with pytest.raises(AudioError, match="is a folder"):
        load(tmp_path)
