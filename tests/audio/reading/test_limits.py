"""Input past a limit is refused quickly, with the option that would accept it."""

import io
import itertools
import json
import os
import pickle
import re
import struct

import numpy as np
import pytest

import padcollate as pc
from padcollate.audio import AudioError, AudioFiles, AudioLimits, load
from tests.audio.encoders import WRITERS, babble, by_ffmpeg, by_libsndfile
from tests.processes import python

# Each call may add 300 MB to what the imports took, and all of them together get 60 s.
CAPPED = """
import json, resource, signal, sys
import av
from padcollate.audio import AudioError, AudioFiles, load

with open("/proc/self/statm") as file:
    in_use = int(file.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 300 * 2**20,) * 2)
signal.alarm(60)

def message(read):
    try:
        read()
    except AudioError as error:
        return str(error)

found = {}
for path in sys.argv[1:]:
    found[path] = [
        message(lambda: load(path, sample_rate=16_000)),
        message(lambda: AudioFiles([path], sample_rate=16_000, progress=False)),
    ]
with open("long.flac", "rb") as file:
    found["bytes"] = [message(lambda: load(file.read()))]
print(json.dumps(found))
"""


def wav(rate=16_000, channels=1, tag=1, bits=16, size=2**20):
    block = channels * bits // 8 % 2**16
    form = struct.pack("<HHIIHH", tag, channels, rate, rate * block % 2**32, block, bits)
    body = b"WAVEfmt \x10\0\0\0" + form + b"data" + struct.pack("<I", size) + bytes(size)
    return b"RIFF" + struct.pack("<I", len(body)) + body


def patched(content, at, new):
    return content[:at] + new + content[at + len(new) :]


def flac_claiming(frames):
    content = WRITERS["flac"]()
    return patched(content, 21, (content[21] >> 4 << 36 | frames).to_bytes(5, "big"))


def mp3_claiming(frames):
    content = WRITERS["mp3"]()
    return patched(content, content.index(b"Info") + 8, struct.pack(">I", frames))


def webm_claiming(seconds):
    content = WRITERS["webm"]().replace(b"DURATION", b"DURATIOM")
    return patched(content, content.index(b"\x44\x89\x88") + 3, struct.pack(">d", seconds * 1e3))


AU = by_libsndfile(babble(1), 16_000, "AU")
HOSTILE = {
    "slow.wav": (wav(rate=1), "1 Hz, is under the limit of 100.*min_sample_rate=1"),
    "slow-float.wav": (wav(rate=1, tag=3, bits=32), "min_sample_rate=1"),
    "slow.flac": (by_libsndfile(babble(9), 1, "FLAC"), "min_sample_rate=1"),
    "slow.aiff": (by_libsndfile(babble(9), 1, "AIFF"), "min_sample_rate=1"),
    "fast.wav": (wav(rate=2**32 - 1), "over the limit of 4,000,000.*max_sample_rate="),
    "fast-float.wav": (wav(rate=2**32 - 1, tag=3, bits=32), "max_sample_rate=4_294_967_295"),
    "fast.au": (patched(AU, 16, b"\xff" * 4), "cut short or damaged"),
    "wide.wav": (wav(channels=32_767), "over the limit of 1,024.*max_channels=32_767"),
    "wide-24.wav": (wav(channels=32_767, bits=24), "max_channels=32_767"),
    "wide.au": (patched(AU, 20, b"\0\0\x7f\xff"), "FFmpeg cannot decode"),
    "no-rate.wav": (wav(rate=0), "damaged.*0 Hz"),
    "long.mp3": (mp3_claiming(2**32 - 1), "cut short.*4,294,967,295 MP3 frames"),
    "long.webm": (webm_claiming(1e9), "(max_decoded_bytes=|cut short)"),
    "longish.mp3": (mp3_claiming(2**21), "cut short"),
    "resampled.wav": (wav(rate=100, bits=8, size=2**25), "max_decoded_bytes="),
}


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    for name, (content, _) in HOSTILE.items():
        (folder / name).write_bytes(content)
    (folder / "long.flac").write_bytes(flac_claiming(2**36 - 1))
    (folder / "longish.flac").write_bytes(flac_claiming(2**31))
    os.mkfifo(folder / "pipe.wav")
    names = [*HOSTILE, "long.flac", "longish.flac", "pipe.wav"]
    return json.loads(python("-c", CAPPED, *names, cwd=folder).stdout)


@pytest.mark.linux
@pytest.mark.parametrize("name", HOSTILE)
def test_a_wild_header_is_refused_within_a_cap_on_memory_and_time(capped, name):
    for message in capped[name]:
        assert re.search(f"{name}.*{HOSTILE[name][1]}", message)


@pytest.mark.linux
def test_a_wrong_length_in_flac_allocates_only_what_is_there(capped):
    assert capped["long.flac"] == capped["longish.flac"] == [None, None]


@pytest.mark.linux
def test_a_named_pipe_is_refused_and_not_waited_for(capped):
    for message in capped["pipe.wav"]:
        assert re.search(r"pipe\.wav.*pipe.*regular file", message)


@pytest.mark.linux
def test_content_passed_as_a_path_gets_a_short_message(capped):
    (message,) = capped["bytes"]
    assert "io.BytesIO(data)" in message
    assert len(message) < 200


def test_a_very_long_name_gets_a_short_message():
    with pytest.raises(AudioError) as raised:
        load("a" * 200_000)
    assert len(str(raised.value)) < 700


def pasted(error):
    return eval(re.search(r"limits=(pc\.audio\.AudioLimits\(.*\))", str(error))[1], {"pc": pc})


@pytest.mark.parametrize("name", ["wav", "flac", "bare.mp3", "m4a"])
@pytest.mark.parametrize(
    "limits",
    [
        AudioLimits(min_sample_rate=96_000),
        AudioLimits(max_sample_rate=8000, max_channels=3),
        AudioLimits(max_decoded_bytes=100_000),
    ],
)
def test_the_offered_limits_accept_the_file_and_keep_the_other_settings(tmp_path, name, limits):
    (path := tmp_path / name).write_bytes(WRITERS[name]())
    for read in (load, lambda path, limits: AudioFiles([path], limits=limits)):
        with pytest.raises(AudioError, match="the limit of") as raised:
            read(path, limits=limits)
        offered = pasted(raised.value)
        assert offered.max_channels == limits.max_channels
        assert load(path, limits=offered)[0].equal(load(path)[0])


@pytest.mark.parametrize("name", WRITERS)
def test_the_size_limit_counts_the_segment_and_its_resampled_form(name):
    file = io.BytesIO(WRITERS[name]())
    rate = load(file)[1]
    options = {"offset": 2, "duration": 0.5, "limits": AudioLimits(max_decoded_bytes=2 * rate)}
    assert load(file, **options)[0].shape == (1, rate // 2)
    assert load(file, sample_rate=8000, **options)[0].shape == (1, 4000)
    with pytest.raises(AudioError, match=f"decode to {4 * rate:,} bytes"):
        load(file, sample_rate=2 * rate, **options)
    with pytest.raises(AudioError, match="max_decoded_bytes"):
        load(file, sample_rate=10**15)


@pytest.mark.parametrize(("rate", "channels"), [(250, 1), (768_000, 2), (48_000, 64)])
def test_the_defaults_accept_infrasound_ultrasound_and_ambisonics(rate, channels):
    content = by_libsndfile(np.zeros((100, channels), np.float32), rate, "WAV", "PCM_24")
    waveform, found = load(io.BytesIO(content))
    assert (found, waveform.shape) == (rate, (channels, 100))


def test_the_channel_limit_holds_for_ffmpeg_too():
    content = by_ffmpeg(babble(1, channels=2), 16_000, "ipod", "aac", aac_coder="fast")
    with pytest.raises(AudioError, match="max_channels=2"):
        load(io.BytesIO(content), limits=AudioLimits(max_channels=1))


def test_a_stream_that_never_ends_is_refused():
    class Endless:
        calls = itertools.count()

        def read(self, count):
            assert next(self.calls) < 100
            return bytes(count)

    with pytest.raises(AudioError, match="max_decoded_bytes=1_000"):
        load(Endless(), limits=AudioLimits(max_decoded_bytes=1000))


def test_a_huge_offset_or_duration_is_an_ordinary_one():
    file = io.BytesIO(WRITERS["flac"]())
    assert load(file, duration=1e308)[0].shape == (1, 64_000)
    with pytest.raises(AudioError, match="past its end") as raised:
        load(file, offset=1e308)
    assert len(str(raised.value)) < 200


def test_limits_are_checked_frozen_and_picklable():
    limits = AudioLimits(max_channels=np.int64(2))
    assert pickle.loads(pickle.dumps(limits)) == limits == AudioLimits(max_channels=2)
    with pytest.raises(AttributeError):
        limits.max_channels = 3
    with pytest.raises(ValueError, match="max_channels must be a whole number"):
        AudioLimits(max_channels=0)
    with pytest.raises(ValueError, match="must not be above"):
        AudioLimits(min_sample_rate=9000, max_sample_rate=8000)
    with pytest.raises(TypeError, match="AudioLimits"):
        load("a.wav", limits={"max_channels": 2})
