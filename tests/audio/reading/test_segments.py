"""A segment is that slice of a whole read, to within 45 dB, and costs memory only for itself."""

import functools
import io
import os
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from padcollate.audio import AudioError, AudioFiles, AudioLimits, load
from padcollate.audio.reading import decode, ffmpeg, libsndfile
from padcollate.audio.reading.segments import Request
from tests.audio.encoders import babble, by_ffmpeg, by_libsndfile, copied, repeated

pytestmark = pytest.mark.filterwarnings("error")


def mp3(rate=8000, channels=1, seconds=60, format="mp3", xing="1", **options):
    muxing = {"write_xing": xing} if format == "mp3" else {}
    samples = babble(seconds, rate, channels)
    return by_ffmpeg(samples, rate, format, "libmp3lame", muxing, compression_level=9, **options)


@functools.cache
def opus(format="ogg", application="lowdelay", seconds=24, b=16_000):
    samples = babble(seconds, 8000)
    return by_ffmpeg(
        samples, 8000, format, "libopus", b=b, application=application, compression_level=0
    )


@functools.cache
def aac(format="ipod", noise=0):
    return by_ffmpeg(babble(12), 16_000, format, "aac", aac_coder="fast", aac_pns=noise, b=24_000)


@functools.cache
def plain(format, subtype=None, seconds=3, channels=2):
    return by_libsndfile(babble(seconds, 8000, channels), 8000, format, subtype)


def vorbis():
    return plain("OGG", seconds=20)


def outside(start, stop):
    return lambda seconds: not start < seconds < stop


# The files in which decoding starts near the segment.
SEEKING = {
    "mp3": lambda: mp3(16_000, seconds=36),
    "mp3, variable rate": lambda: plain("MP3", seconds=75, channels=1),
    "mp3, 44.1 kHz stereo": lambda: mp3(44_100, 2, 15),
    "mp3, data far before its frame": lambda: mp3(24_000, 2, 24, b=8000),
    "mp3, cut": lambda: copied(mp3(16_000, seconds=39), "mp3", keep=outside(-1, 3)),
    "mp3 with no Xing header": lambda: mp3(24_000, 2, 20, xing="0", b=8000),
    "mp3 in wav": lambda: mp3(format="wav", seconds=20),
    "vorbis": vorbis,
    "vorbis, cut": lambda: copied(vorbis(), "ogg", keep=outside(-1, 3)),
    "opus": opus,
    "opus, cut": lambda: copied(opus(), "ogg", keep=outside(-1, 2.1), shift=-2),
    "opus for speech": lambda: opus(application="voip", b=10_000),
    "opus from webm": lambda: copied(opus("webm"), "ogg"),
    "opus with a gap": lambda: copied(opus(), "ogg", keep=outside(5, 8)),
    "webm": lambda: opus("webm"),
    "webm with a gap": lambda: copied(opus("webm"), "webm", keep=outside(5, 8)),
    "m4a": aac,
    "m4a with a gap": lambda: copied(aac(), "ipod", keep=outside(2, 4)),
    "m4a with an edit": lambda: copied(aac(), "ipod", shift=-1.3),
    "aac in matroska": lambda: aac("matroska"),
    "flac": lambda: plain("FLAC"),
    "flac, 24 bits": lambda: plain("FLAC", "PCM_24"),
    "wav": lambda: plain("WAV"),
    "wav, float": lambda: plain("WAV", "FLOAT"),
    "wav, mu-law": lambda: plain("WAV", "ULAW"),
    "aiff": lambda: plain("AIFF"),
}
FILES = {
    **SEEKING,
    "m4a with noise substitution": lambda: aac(noise=1),
    "webm for speech": lambda: opus("webm", "voip", b=10_000),
    "raw aac": lambda: aac("adts"),
    "vorbis from webm": lambda: copied(copied(vorbis(), "webm"), "ogg"),
    "vorbis in webm": lambda: copied(vorbis(), "webm"),
    "chained ogg": lambda: plain("OGG") + plain("OGG", seconds=2),
    "joined mp3": lambda: 2 * mp3(seconds=12),
    "flac without its start": lambda: copied(plain("FLAC"), "flac", keep=outside(-1, 1)),
    "flac without its end": lambda: copied(plain("FLAC"), "flac", keep=outside(2, 9)),
    "flac in ogg": lambda: copied(plain("FLAC"), "ogg"),
    "alac": lambda: by_ffmpeg(babble(3, 8000), 8000, "ipod", "alac"),
    "wma": lambda: by_ffmpeg(babble(3, 8000), 8000, "asf", "wmav2", b=24_000),
    "ac3": lambda: by_ffmpeg(babble(2, 32_000), 32_000, "ac3", "ac3"),
    "wav, adpcm": lambda: plain("WAV", "IMA_ADPCM"),
    "wav, gsm": lambda: plain("WAV", "GSM610", channels=1),
}


def assert_within_45_db(segment, wanted):
    assert segment.shape == wanted.shape
    assert ((segment - wanted) ** 2).sum() <= 10**-4.5 * (wanted**2).sum()


def assert_same_slice(name, segment, wanted):
    """Only MP3 and Opus may differ at all."""
    if name.startswith(("mp3", "opus")):
        assert_within_45_db(segment, wanted)
    else:
        assert np.array_equal(segment, wanted)


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    folder = tmp_path_factory.mktemp("segments")

    @functools.cache
    def make(name):
        (folder / name).write_bytes(FILES[name]())
        return folder / name, *load(folder / name)

    return make


@pytest.mark.parametrize("name", FILES)
@settings(max_examples=int(os.environ.get("PADCOLLATE_EXAMPLES", 60)) // 10)
@given(
    place=st.floats(0.85, 1) | st.floats(0, 1),
    count=st.integers(0, 12_000) | st.none(),
    as_object=st.booleans(),
)
@example(place=0.97, count=None, as_object=False)
@example(place=0.9, count=4000, as_object=True)
@example(place=1.0, count=1, as_object=False)
def test_a_segment_is_that_slice_of_a_whole_read(recording, name, place, count, as_object):
    path, whole, rate = recording(name)
    start = round(place * whole.shape[1])
    file = io.BytesIO(path.read_bytes()) if as_object else path
    segment = load(file, offset=start / rate, duration=None if count is None else count / rate)[0]
    assert_same_slice(name, segment, whole[:, start:][:, :count])


@pytest.mark.parametrize("name", FILES)
def test_the_scan_gives_the_shape_that_is_read_and_decoders_print_nothing(recording, name, capfd):
    path, whole, rate = recording(name)
    capfd.readouterr()
    if name == "mp3, cut":
        soundfile.read(path)  # its first frames may be incomplete, and libmpg123 always says so
    unavoidable = capfd.readouterr().err.splitlines()
    assert decode.probe(path) == (rate, *whole.shape)
    segment, _ = decode.read(
        path, Request(AudioLimits(), None, whole.shape[1] - 700, 9999, True), False
    )
    assert_same_slice(name, torch.from_numpy(segment), whole[:, -700:])
    for second in range(5, whole.shape[1] // rate, 9):
        load(path, offset=second, duration=0.01)
    with pytest.raises(AudioError, match=f"past its end at {whole.shape[1] / rate:.3f} s"):
        load(path, offset=whole.shape[1] / rate + 0.01)
    assert set(capfd.readouterr().err.splitlines()) <= set(unavoidable)


@pytest.mark.parametrize("name", SEEKING)
def test_decoding_starts_near_the_segment(recording, name, monkeypatch):
    path, whole, rate = recording(name)
    start, discarded, added = whole.shape[1] - rate // 2, [0], []
    discard, add = libsndfile._discard, ffmpeg._Track._decode

    def counting_discard(sound, count):
        discarded.append(count)
        discard(sound, count)

    def counting_add(self, packet):
        frames = add(self, packet)
        added.extend(frame.samples for frame in frames)
        return frames

    monkeypatch.setattr(libsndfile, "_discard", counting_discard)
    monkeypatch.setattr(ffmpeg._Track, "_decode", counting_add)
    assert_same_slice(name, load(path, offset=start / rate)[0], whole[:, start:])
    # After a skip, FFmpeg decodes its packets twice.
    assert max(*discarded, sum(added) / 2) < 0.7 * start


def test_an_mp3_gives_aligned_segments_wherever_it_was_cut():
    content = mp3(16_000, seconds=24, b=16_000)
    for cut in np.arange(1, 2, 0.1):
        file = io.BytesIO(copied(content, "mp3", keep=outside(-1, cut)))
        assert_within_45_db(load(file, offset=21)[0], load(file)[0][:, 21 * 16_000 :])


def with_edit_of(data, ticks):
    at = data.index(b"elst") + 12
    return data[:at] + ticks.to_bytes(4, "big") + data[at + 4 :]


def trimmed_in_a_player():
    """Its edit list ends the track at 9 s, and all its packets are still there."""
    at = aac().index(b"mvhd") + 16
    return with_edit_of(aac(), 9 * int.from_bytes(aac()[at : at + 4], "big"))


@pytest.mark.parametrize(
    "make",
    [
        aac,
        lambda: copied(aac(), "ipod", shift=-0.1),
        FILES["m4a with an edit"],
        FILES["m4a with a gap"],
        FILES["alac"],
        lambda: copied(mp3(16_000, seconds=3), "mp4"),
        lambda: copied(aac(), "ipod", shift=2),
        lambda: with_edit_of(aac(), 2**30),
        trimmed_in_a_player,
    ],
)
def test_the_last_second_of_an_mp4_is_exact_whatever_its_edit_list(make):
    file = io.BytesIO(make())
    whole, rate = load(file)
    assert torch.equal(load(file, offset=whole.shape[1] / rate - 1)[0], whole[:, -rate:])


def test_an_m4a_is_entered_through_its_index(recording, monkeypatch):
    path, whole, rate = recording("m4a")
    seen, check = [], ffmpeg._Track._check_gap
    monkeypatch.setattr(ffmpeg._Track, "_check_gap", lambda *a: seen.append(a) or check(*a))
    assert torch.equal(load(path, offset=11)[0], whole[:, 11 * rate :])
    assert 0 < len(seen) < 45  # of 189 packets, 32 are in the segment and its lead


def test_noise_substitution_would_make_a_seek_inexact(recording, monkeypatch):
    path, whole, rate = recording("m4a with noise substitution")
    monkeypatch.setattr(ffmpeg._Track, "compare_with_replay", lambda *_: None)
    assert not torch.equal(load(path, offset=10)[0], whole[:, 10 * rate :])


@pytest.mark.parametrize("format", ["ogg", "webm"])
@pytest.mark.parametrize(("pitch", "bits"), [(120, 14_000), (220, 12_000)])
def test_speech_over_a_hum_is_close_though_the_decoder_never_forgets(format, pitch, bits):
    times = np.arange(14 * 16_000)[:, None] / 16_000
    samples = (0.3 * np.sin(2 * np.pi * pitch * times)).astype(np.float32) + babble(14) / 50
    options = {"b": bits, "application": "voip", "compression_level": 2}
    file = io.BytesIO(by_ffmpeg(samples, 16_000, format, "libopus", **options))
    whole, rate = load(file)
    for offset in (3.5, 9, 12.25, 13.5):
        segment = load(file, offset=offset, duration=0.25)[0]
        assert_within_45_db(segment, whole[:, int(offset * rate) :][:, : rate // 4])


def peak_bytes(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_segments_from_the_end_of_an_hour_of_mp3_hold_only_themselves(tmp_path):
    (tmp_path / "hour.mp3").write_bytes(repeated(mp3(seconds=10, reservoir=0), "mp3", 361))
    rows = [f'{{"path": "hour.mp3", "offset": {3590 + i}, "duration": 1}}\n' for i in range(8)]
    (tmp_path / "segments.jsonl").write_text("".join(rows))
    items, peak = peak_bytes(lambda: list(AudioFiles(tmp_path / "segments.jsonl", mono=True)))
    assert [item["audio"].untyped_storage().nbytes() for item in items] == [32_000] * 8
    assert peak < 3e6  # the hour is 115 MB


@pytest.mark.parametrize(
    "make",
    [
        lambda: repeated(mp3(48_000, seconds=1), "mp3", 60, {"write_xing": "0"}),
        lambda: repeated(aac(noise=1), "ipod", 15),
        lambda: repeated(opus(seconds=2), "ogg", 180),
        lambda: repeated(opus("webm", seconds=2), "webm", 30),
        lambda: by_libsndfile(np.zeros((8000 * 360, 1), np.float32), 8000, "WAV", "IMA_ADPCM"),
    ],
    ids=["mp3", "m4a", "opus", "webm", "adpcm"],
)
def test_neither_the_scan_nor_a_segment_holds_what_came_before(tmp_path, make):
    (path := tmp_path / "long").write_bytes(make())
    info, peak = peak_bytes(lambda: decode.probe(path))
    assert peak < 2e6 < 4 * info.frames / 5
    (segment, _), peak = peak_bytes(lambda: load(path, offset=info.frames / info.rate - 1))
    assert segment.shape[1] == info.rate
    assert peak < 2e6


def test_a_file_that_is_rewritten_is_inspected_again(tmp_path):
    path = tmp_path / "a.mp3"
    for times in (31, 40):
        path.write_bytes(repeated(mp3(seconds=10, reservoir=0), "mp3", times))
        assert path.stat().st_size > 2**18
        whole, rate = load(io.BytesIO(path.read_bytes()))
        assert torch.equal(load(path, offset=290, duration=1)[0], whole[:, 290 * rate : 291 * rate])
        assert decode.probe(path).frames == whole.shape[1]
