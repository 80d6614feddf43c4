"""`windows`, `merge` and `speeds`, and how they compose with `select`, `map` and `crop`."""

import contextlib
import itertools
import pickle

import numpy as np
import pytest
import soundfile
import soxr
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import padcollate as pc
from padcollate.audio import AudioError, AudioFiles
from tests.audio.recordings import record
from tests.processes import on_ranks

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RATE = 8000
FRAMES = (26_001, 3000, 14_000, 8000)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recordings")
    for number, frames in enumerate(FRAMES):
        record(folder / f"{number}.{'wav' if number % 2 else 'flac'}", frames, RATE)
    return folder


def whole(path, rate=RATE, speed=1):
    samples = soundfile.read(path, dtype="float32")[0]
    return samples if (rate, speed) == (RATE, 1) else soxr.resample(samples, RATE * speed, rate)


def same(clip):
    return clip


STEPS = {
    "windows": lambda clips: clips.windows(0.7, overlap=0.2),
    "speeds": lambda clips: clips.speeds(0.9, 1.0, 1.1),
    "crop": lambda clips: clips.crop(0.3),
    "select": lambda clips: clips.select(range(len(clips) - 1, -1, -2)),
    "map": lambda clips: clips.map(same),
}


@settings(max_examples=settings().max_examples // 2)
@given(st.lists(st.sampled_from(list(STEPS)), unique=True), st.sampled_from([RATE, 11_025]))
def test_any_order_gives_slices_of_the_whole_clip_with_exact_lengths(folder, names, rate):
    clips = AudioFiles(folder, mono=True, sample_rate=rate)
    for name in names:
        if name == "windows" and "crop" in names[: names.index(name)]:
            with pytest.raises(ValueError, match="windows before crop"):
                STEPS[name](clips)
            return
        clips = STEPS[name](clips)
    items = list(pickle.loads(pickle.dumps(clips)))
    assert [len(item["audio"]) for item in items] == clips.lengths.tolist()
    assert pc.measure_lengths(clips, "audio").tolist() == clips.lengths.tolist()
    for column in {"speed", "window_start", "path"} & items[0].keys():
        assert clips.column(column) == [item[column] for item in items]
    for item in items:
        start = item.get("window_start", 0) + item.get("crop_start", 0)
        expected = whole(item["path"], rate, item.get("speed", 1))[start:][: len(item["audio"])]
        assert len(item["audio"]) - len(expected) <= 1
        np.testing.assert_allclose(item["audio"][: len(expected)], expected, atol=1e-4)


def test_speeds_give_each_clip_once_at_each_and_move_its_pitch(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.sin(2 * np.pi * 400 * np.arange(RATE) / RATE) / 2, RATE)
    rows = [{"path": tmp_path / "a.wav", "duration": 1.2, "speed": "fast"}]
    clips = AudioFiles(rows, mono=True, sample_rate=RATE).speeds(0.8, 1, 1.25)
    assert clips.lengths.tolist() == [10_000, 8000, 6400]
    assert clips.column("duration") == [1.25, 1, 0.8]
    assert clips.column("manifest_speed") == ["fast"] * 3
    pitches = [abs(np.fft.rfft(clip["audio"].numpy(), RATE)).argmax() for clip in clips]
    assert pitches == [320, 400, 500]


def test_windows_cover_a_segment_and_none_lies_inside_another(folder):
    rows = [{"path": folder / "0.flac", "start": 0.5, "end": end} for end in (2.5, 2.6, 0.6)]
    windows = AudioFiles(rows, segment=("start", "end"), mono=True).windows(1, overlap=0.5)
    assert windows.column("window_start") == [0, 4000, 8000, 0, 4000, 8000, 12_000, 0]
    assert windows.lengths.tolist() == [8000] * 6 + [4800, 800]
    np.testing.assert_array_equal(windows[6]["audio"], whole(folder / "0.flac")[16_000:20_800])


def convolution(width, stride, padding):
    torch.manual_seed(0)
    layer = torch.nn.Conv1d(1, 3, width, stride, padding).requires_grad_(False)
    return lambda audio: layer(audio[None]).T


# Each model's hop is in its name.
MODELS = {
    "80, centred": lambda audio: pc.audio.LogMel(RATE, n_fft=256, hop_length=80, n_mels=9)(audio).T,
    "80, unpadded": convolution(400, 80, 0),
    "40, padded": convolution(121, 40, 60),
    "1": lambda audio: audio.numpy(),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("seconds", "overlap"), [(1, 0.2), (1.5, 0.5), (2, 0.17)])
def test_merged_outputs_are_those_of_the_whole_clip(folder, name, seconds, overlap):
    model, hop = MODELS[name], int(name.partition(",")[0])
    clips = AudioFiles(folder, mono=True)
    windows = clips.windows(seconds, overlap=overlap)
    windows = windows.select(np.argsort(windows.lengths))
    merged = windows.merge((model(w["audio"]) for w in windows), hop=hop)
    for found, clip in zip(merged, clips, strict=True):
        torch.testing.assert_close(found, model(clip["audio"]), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def long_clip(tmp_path_factory):
    record(path := tmp_path_factory.mktemp("long") / "a.wav", 200 * 16_000, 16_000)
    return AudioFiles([path])


@pytest.mark.parametrize("hop", [80, 160, 256, 320, 441, 512, 640, 1024, 1280])
@pytest.mark.parametrize(("before", "after"), [(0, 0), (0, 1), (0, 400), (-1000, -999)])
def test_frames_never_drift_whether_or_not_the_hop_is_given(long_clip, hop, before, after):
    """A frame starts at each hop, and is there if the clip has `after` samples from then on."""
    inferred = 0
    for seconds, overlap in [(30, 5), (10, 1), (15, 2), (10, 10 / 3), (4, 1), (1, 0.25), (20, 4)]:
        windows = long_clip.windows(seconds, overlap=overlap)
        spans = zip(windows.column("window_start"), windows.lengths)
        times = [start + np.arange(before, length - after + 1, hop) for start, length in spans]
        expected = np.arange(before, 200 * 16_000 - after + 1, hop)
        results = windows.merge(times, hop=hop) if seconds > 1 or before == 0 else []
        with contextlib.suppress(ValueError):
            results += windows.merge(times)
            inferred += 1
        for merged in results:
            assert abs(len(merged) - len(expected)) <= 1
            assert abs(merged[: len(expected)] - expected[: len(merged)]).max() <= hop / 2
    assert inferred or hop not in (160, 320) or before


def transcribe(rank, folder):
    features = pc.audio.PadFeatures(pc.audio.LogMel(RATE, n_fft=256, hop_length=80, n_mels=9))
    torch.manual_seed(0)
    model = torch.nn.Conv1d(9, 5, 3).requires_grad_(False)
    clips = AudioFiles(folder, mono=True)
    windows = clips.windows(2.5, overlap=0.2)
    loader = pc.make_loader(windows, {"audio": features}, lengths="audio", budget=3 * RATE)
    outputs = []
    for batch in loader:
        audio = batch["audio"]
        outputs += audio.with_data(
            model(audio.data).transpose(1, 2), audio.lengths - 2, dim=0
        ).unbind()
    for found, clip in zip(windows.merge(loader.restore_order(outputs)), clips, strict=True):
        torch.testing.assert_close(
            found, model(features.transform(clip["audio"])).T, atol=1e-4, rtol=0
        )
    return len(outputs), len(windows)


def test_two_ranks_transcribe_a_folder_in_bucketed_windows(folder):
    (first, total), (second, _) = on_ranks(2, transcribe, folder)
    assert 0 < first < total == first + second


def test_merge_refuses_outputs_that_do_not_fit(folder):
    clips = AudioFiles(folder, mono=True)
    windows = clips.windows(1, overlap=0.2)
    outputs = [torch.zeros(length // 20, 5) for length in windows.lengths]
    padded = [torch.zeros(400, 5)] * len(windows)
    touching = clips.windows(1)
    for dataset, given_outputs, message in [
        (windows, outputs[1:], "7 outputs for 8 windows"),
        (windows, padded, "cut off each output's padding"),
        (windows, [output[::4] for output in outputs], "as in merge.outputs, hop=320"),
        (touching, [np.zeros(max(0, n // 20 - 1)) for n in touching.lengths], "longer overlap"),
        (windows, [output.T for output in outputs], "frames on its first axis"),
        (windows, ["text"] * len(windows), "is a str with no frames"),
        (windows.select(range(1, 8)), outputs[1:], "each of a clip's 4 windows once"),
        (windows.speeds(1.1), outputs, "no crop or speeds after it"),
        (windows.crop(0.5), outputs, "no crop or speeds after it"),
        (clips, outputs, "the dataset that windows gave"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            dataset.merge(given_outputs)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda clips: clips.windows(1, overlap=1), "shorter than the window"),
        (lambda clips: clips.windows(1e-9), "less than a sample"),
        (lambda clips: clips.windows(1).windows(0.5), "windows already"),
        (lambda clips: clips.speeds(), "different factors"),
        (lambda clips: clips.speeds(1, 1.0), "different factors"),
        (lambda clips: clips.speeds(1.1).speeds(0.9), "Call speeds once"),
        (lambda clips: clips.speeds(90, 110), "factor from 0.1 to 10"),
        (lambda clips: clips.speeds([0.9, 1.1]), "Each speed must be a finite number"),
        (lambda clips: clips.crop(16_000), "seconds, not samples"),
    ],
)
def test_bad_options_name_their_cause(folder, use, message):
    with pytest.raises(ValueError, match=message):
        use(AudioFiles(folder))


def test_a_file_that_has_shrunk_is_not_filled_with_silence(tmp_path):
    record(tmp_path / "a.wav", 16_000)
    windows = AudioFiles(tmp_path).windows(1)
    record(tmp_path / "a.wav", 12_000)
    with pytest.raises(AudioError, match="shorter than when it was measured"):
        windows[1]


@pytest.mark.parametrize(("own", "rate"), [(8000, 16_000), (44_100, 16_000)])
def test_a_resampled_segment_is_that_slice_of_a_whole_read(tmp_path, own, rate):
    record(path := tmp_path / "a.wav", own, own)
    everything, _ = pc.audio.load(path, sample_rate=rate)
    for offset, duration in itertools.product((0, 0.191, 0.30003), (0.5442, 0.01)):
        expected = everything[:, round(offset * rate) :][:, : round(duration * rate)]
        segment, _ = pc.audio.load(path, sample_rate=rate, offset=offset, duration=duration)
        torch.testing.assert_close(segment, expected, atol=1e-5, rtol=0)
        clips = AudioFiles(
            [{"path": path, "offset": offset, "duration": duration}], sample_rate=rate
        )
        assert torch.equal(clips[0]["audio"], segment)
        assert clips.lengths.tolist() == [segment.shape[1]]
