"""`select`, `map` and `crop`, and what a clip that fails as it is read becomes."""

import itertools
import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Subset

import padcollate as pc
from padcollate.audio import AudioError, AudioFiles
from padcollate.audio.reading import decode
from tests.audio.encoders import RATE, WRITERS, babble
from tests.audio.recordings import assert_audio, offers, record

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:This DataLoader")
SIZES = [400, 8000, 1600, 3001, 2400]


@pytest.fixture(autouse=True)
def audio(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return [record(f"{number}.wav", size)[0] for number, size in enumerate(SIZES)]


def corpus(**options):
    return AudioFiles([{"path": f"{n}.wav", "label": n} for n in range(5)], mono=True, **options)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ([3, 0, 3, -1], [3, 0, 3, 4]),
        (range(1, 5, 2), [1, 3]),
        ({4, 1}, [1, 4]),
        (np.array([2], np.uint8), [2]),
        (torch.tensor([1, 0]), [1, 0]),
        ([], []),
        ([False, True, True, False, False], [1, 2]),
        (torch.arange(5) > 2, [3, 4]),
        (pd.Series(SIZES, index=list("edcba")) > 2000, [1, 3, 4]),
    ],
)
def test_select_keeps_items_lengths_and_columns_in_step(given, wanted, audio):
    clips = corpus()
    chosen = clips.select(given)
    assert_audio(chosen, [audio[index] for index in wanted])
    assert chosen.column("label") == wanted
    assert chosen.lengths.tolist() == [SIZES[index] for index in wanted]
    assert pc.measure_lengths(chosen, "audio").tolist() == chosen.lengths.tolist()
    assert (len(clips), chosen.sample_rate) == (5, 8000)
    assert chosen._listing is clips._listing


def test_select_counts_the_clips_that_are_left():
    Path("1.wav").write_text("not audio")
    with pytest.warns(UserWarning, match="left out"):
        clips = corpus(unreadable="skip")
    assert clips.select(n > 0 for n in range(4)).select([1, 0]).column("label") == [3, 2]


@pytest.mark.parametrize(
    ("use", "kind", "words"),
    [
        (lambda c: c.select([True] * 4), ValueError, "4 entries for 5 clips"),
        (lambda c: c.select([0, 5]), IndexError, "index 5 is out of range for 5 clips"),
        (lambda c: c.select([-6]), IndexError, "index -6 is out of range"),
        (lambda c: c.select([0, 1, 1, 0, 1]), ValueError, "For a mask, give bools"),
        (lambda c: c.select([0.5]), TypeError, "a list of indices, or a bool for each"),
        (lambda c: c.select(pd.Series([1.0, None])), TypeError, "not float64 values"),
        (lambda c: c.select(["1"]), TypeError, "a list of indices"),
        (lambda c: c.select(np.ones((5, 1), bool)), TypeError, r"values of shape \[5, 1\]"),
        (lambda c: c.select(c.column("label") == 1), TypeError, r"not bool values of shape \[\]"),
        (lambda c: c.select(lambda item: True), TypeError, "a list of indices"),
        (lambda c: c.crop(0), ValueError, "seconds must be a finite number above zero"),
        (lambda c: c.crop(-1), ValueError, "seconds must be"),
        (lambda c: c.crop(1e-6), ValueError, "less than a sample"),
        (lambda c: c.crop(1, step=0), ValueError, "step must be"),
        (lambda c: c.map("label"), TypeError, "a function of an item"),
        (
            lambda c: c.map(lambda i: i["text"])[2],
            AudioError,
            r"KeyError on 2.wav \(row 2\): 'text'",
        ),
        (lambda c: list(c.map(lambda i: [][0])), AudioError, "IndexError on 0.wav"),
    ],
)
def test_bad_input_is_refused_by_name(use, kind, words):
    with pytest.raises(kind, match=words):
        use(corpus())


def halved(item):
    return {**item, "audio": item["audio"][::2], "label": [0] * item["label"]}


def test_select_map_and_crop_give_the_same_in_any_order():
    steps = [lambda c: c.select([4, 1, 0]), lambda c: c.map(halved), lambda c: c.crop(0.1, step=7)]
    found = []
    for order in itertools.permutations(steps):
        clips = corpus(transform=torch.neg)
        for step in order:
            clips = step(clips)
        clips = pickle.loads(pickle.dumps(clips))
        assert (clips.lengths.tolist(), clips.column("label")) == ([800, 800, 400], [4, 1, 0])
        torch.manual_seed(0)
        found.append([(item["crop_start"], item["audio"].tolist()) for item in clips])
    assert all(items == found[0] for items in found)
    whole = corpus()[1]["audio"]
    assert found[0][1][1] == (-whole[found[0][1][0] :][:800:2]).tolist()


def test_lengths_are_measured_through_a_map_and_without_reading_through_a_crop(monkeypatch):
    mapped = corpus().map(halved)
    assert pc.measure_lengths(mapped, "audio").tolist() == [(size + 1) // 2 for size in SIZES]
    assert pc.measure_lengths(mapped.map(lambda i: i["label"] + [1]), ()).tolist() == [
        1,
        2,
        3,
        4,
        5,
    ]
    assert pc.measure_lengths(corpus().map(lambda i: {"label": 7}), "label").tolist() == [7] * 5
    cropped = Subset(corpus().crop(0.25), [0, 1])
    monkeypatch.setattr(decode, "read", None)
    assert pc.measure_lengths(cropped, "audio").tolist() == [400, 2000]


class Halved(AudioFiles):
    def __getitem__(self, index):
        return halved(super().__getitem__(index))


class Wrapper:
    def __init__(self, clips):
        self.clips = clips

    def __getattr__(self, name):
        return getattr(self.clips, name)

    def __len__(self):
        return len(self.clips)

    def __getitem__(self, index):
        return halved(self.clips[index])


def test_a_subclass_or_wrapper_that_changes_the_items_is_measured_by_reading_them():
    subclass = Halved([{"path": f"{n}.wav", "label": n} for n in range(5)], mono=True)
    for clips in (subclass, Wrapper(corpus())):
        assert pc.measure_lengths(clips, "audio").tolist() == [(size + 1) // 2 for size in SIZES]


def test_every_start_is_drawn_and_workers_and_epochs_differ():
    clips = corpus().select([2] * 200).crop(0.1, step=200)
    assert {item["crop_start"] for item in clips} == {0, 200, 400, 600, 800}
    twice = clips.crop(0.15, step=300)
    assert {(item["crop_start"], len(item["audio"])) for item in twice} == {(0, 800), (600, 800)}
    loader = DataLoader(corpus().select([1] * 8).crop(0.1), 4, num_workers=2)
    starts = [tuple(batch["crop_start"].tolist()) for _ in range(2) for batch in loader]
    assert len(set(starts)) == 4


@pytest.mark.parametrize("start_method", ["spawn"])
def test_they_reach_spawned_workers(start_method, audio):
    clips = corpus().crop(0.5).select([0]).map(halved)
    (item,) = DataLoader(clips, None, num_workers=1, multiprocessing_context=start_method)
    assert item["audio"].tolist() == audio[0][::2].tolist()


def assert_crops_are_slices(clips, seconds, step=1, tolerance=0):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*crops nothing")
        cropped = clips.crop(seconds, step=step)
    for index, whole in enumerate(clips):
        item = cropped[index]
        start, size = item.pop("crop_start"), round(seconds * clips.sample_rate)
        wanted = whole.pop("audio")
        assert start % step == 0
        assert item["audio"].shape[-1] == min(size, wanted.shape[-1])
        assert item["audio"].is_contiguous()
        found = item.pop("audio")
        torch.testing.assert_close(found, wanted[..., start : start + size], rtol=0, atol=tolerance)
        assert item == pytest.approx(whole, abs=1e-3)


@settings(max_examples=settings().max_examples // 2)
@given(
    st.sampled_from([8000, 11_025, 16_000, 44_100, 44_101]),
    st.sampled_from([None, 8000, 16_000, 22_050]),
    st.floats(0.001, 1.2),
    st.sampled_from([1, 160, 30_000]),
    st.sampled_from([{}, {"offset": 0.123}, {"offset": 0.2, "duration": 0.7}]),
    st.booleans(),
)
def test_a_crop_is_that_slice_of_the_clip(rate, output_rate, seconds, step, times, mono):
    soundfile.write("a.flac", babble(1.1, rate, 2), rate)
    clips = AudioFiles([{"path": "a.flac", **times}] * 2, sample_rate=output_rate, mono=mono)
    assert_crops_are_slices(clips, seconds, step, 0 if clips.sample_rate == rate else 1e-4)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("rate", [None, 22_050])
def test_every_format_can_be_cropped(name, rate):
    Path(f"speech.{name}").write_bytes(WRITERS[name]())
    clips = AudioFiles([f"speech.{name}"] * 2, sample_rate=rate)
    assert_crops_are_slices(clips, 0.5, tolerance=1e-4 if rate else 0)


def test_segments_channels_and_int16_are_cropped_alike():
    record("left.wav", 4000), record("right.wav", 4000)
    rows = [{"path": ["left.wav", "right.wav"], "start": 1000, "stop": 3500}] * 5
    options = {"segment": ("start", "stop"), "unit": "samples", "dtype": torch.int16}
    assert_crops_are_slices(AudioFiles(rows, **options), 0.1)
    assert_crops_are_slices(corpus(dtype=torch.int16), 0.1)
    nemo = AudioFiles([{"path": "1.wav", "duration": 0.3}] * 9, segment="nemo", sample_rate=8000)
    assert_crops_are_slices(nemo, 0.25)
    assert_crops_are_slices(nemo, 0.5)


@pytest.mark.parametrize("listed", [0.22, 0.31, 9])
@pytest.mark.parametrize("seconds", [0.25, 2])
def test_a_wrong_duration_never_shortens_a_crop(listed, seconds):
    rows = [{"path": "4.wav", "duration": listed}] * 10
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is listed as")
        assert_crops_are_slices(AudioFiles(rows, sample_rate=8000), seconds)


@pytest.mark.parametrize("rate", [None, 8000, 16_000])
@pytest.mark.parametrize("path", ["a.wav", "a.flac", "a.ogg"])
def test_crops_cover_a_file_whatever_duration_is_listed(path, rate):
    record(path, 8000)
    clips = AudioFiles([{"path": path, "duration": 0.2}] * 20, sample_rate=rate).crop(0.1)
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match=r"lasts 1\.00 s, and is listed as 0\.2 s"):
        starts = [item["crop_start"] / clips.sample_rate for item in clips]
    assert max(starts) > 0.75
    assert np.median(starts) > 0.2


def test_a_file_is_measured_once_for_all_its_crops(monkeypatch):
    Path("a.m4a").write_bytes(WRITERS["m4a"]())
    clips = AudioFiles([{"path": "a.m4a", "duration": 0.2}] * 2, sample_rate=RATE).crop(0.1)
    probes, probe = [], decode.probe
    monkeypatch.setattr(decode, "probe", lambda *a, **k: probes.append(a) or probe(*a, **k))
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match=r"is listed as 0\.2 s"):
        list(clips.select([0, 1, -1, 0]))
    assert len(probes) == 1


def test_a_crop_that_no_clip_is_longer_than_warns_and_reads_nothing(monkeypatch):
    scanned = AudioFiles([{"path": "1.wav", "duration": 0.2}])
    trusted = AudioFiles([{"path": "1.wav", "duration": 1}], sample_rate=8000)
    monkeypatch.setattr(decode, "opened", None)
    for clips in (scanned, trusted):
        with pytest.warns(UserWarning, match=r"crop\(5\) crops nothing"):
            clips.crop(5)
        with pytest.raises(ValueError, match=r"crop\(8192\) crops nothing.* 1 s.* in seconds"):
            clips.crop(8192, step=256)
        clips.crop(0.9)
        clips.select([]).crop(8192)


def test_a_crop_keeps_a_column_named_crop_start():
    clips = AudioFiles([{"path": "1.wav", "crop_start": 7}])
    item = clips.crop(0.1, step=8000)[0]
    assert (item["crop_start"], item["manifest_crop_start"], clips[0]["crop_start"]) == (0, 7, 7)


def test_measuring_an_item_that_is_none_offers_the_listed_lengths():
    clips, collate = corpus(unreadable="none").map(dict), pc.Collate(pc.Pad(), skip_none=True)
    Path("1.wav").write_text("not audio")
    with pytest.warns(UserWarning, match="Its item is None"):
        with pytest.raises(ValueError, match=r"Sample 1 .*None.*(pass a list|lengths=)"):
            pc.make_loader(clips, collate, lengths="audio", batch_size=5)
        (batch,) = pc.make_loader(clips, collate, lengths=clips.lengths, batch_size=5)
    assert sorted(batch["label"].tolist()) == [0, 2, 3, 4]


def test_a_crop_decodes_only_its_stretch(monkeypatch):
    soundfile.write("long.flac", babble(60), RATE)
    clips, counts, read = AudioFiles(["long.flac"]).crop(1), [], soundfile.SoundFile.read
    monkeypatch.setattr(
        soundfile.SoundFile, "read", lambda s, n, *a, **k: counts.append(n) or read(s, n, *a, **k)
    )
    assert clips[0]["audio"].shape == (1, RATE)
    assert counts == [RATE]


def test_a_file_that_fails_in_mid_epoch_is_offered_none_which_goes_on():
    data = bytearray(WRITERS["flac"]())
    Path("good.flac").write_bytes(data)
    data[len(data) // 2 : len(data) // 2 + 400] = bytes(400)
    Path("bad.flac").write_bytes(data)
    paths = ["good.flac", "bad.flac", "good.flac"]
    with pytest.raises(AudioError, match=r"Cannot read bad\.flac") as caught:
        AudioFiles(paths, unreadable="skip")[1]
    (options,) = offers(caught.value)
    clips = AudioFiles(paths, **options).map(lambda item: item["path"])
    with pytest.warns(UserWarning, match=r"bad\.flac.*Its item is None"):
        batches = list(pc.make_loader(clips, pc.Collate(skip_none=True), batch_size=3))
    assert batches == [["good.flac"] * 2]
    Path("empty.flac").touch()
    with pytest.warns(UserWarning, match="left out"):
        assert list(AudioFiles(["good.flac", "empty.flac"], **options).skipped) == ["empty.flac"]
