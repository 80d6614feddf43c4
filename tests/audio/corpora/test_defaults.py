"""Obvious code on recordings gives the right result, or an error that names the cause."""

import io
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
import torch
from torch.utils.data import ConcatDataset, Subset

import padcollate as pc
from padcollate.audio import AudioError, AudioFiles, LogMel, PadFeatures, WhisperLogMel, load
from padcollate.structure import rates
from tests.audio.encoders import babble, by_ffmpeg, by_libsndfile
from tests.audio.recordings import assert_audio, offers, record

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

WHISPER = PadFeatures(WhisperLogMel())


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, text):
    Path(name).write_text(text, "utf-8")
    return name


@pytest.mark.parametrize(
    "function",
    [
        lambda clip: {"audio": clip["audio"]},
        lambda clip: (clip["audio"] * 0.5, 3),
        lambda clip: clip["audio"].numpy()[:9000],
        lambda clip: WhisperLogMel()(clip["audio"]),
        lambda clip: WhisperLogMel()(clip["audio"] * 2),
    ],
)
def test_features_never_run_at_another_rate_whatever_a_map_returns(function):
    record("a.wav", 44_100, 44_100)
    loader = pc.make_loader(AudioFiles(["a.wav"], mono=True).map(function), WHISPER, batch_size=1)
    with pytest.raises(AudioError, match=r"(?s)16000 Hz.*44100 Hz|44100 Hz.*16000 Hz"):
        list(loader)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.fork)])
@pytest.mark.parametrize("rule", [pc.Pad(multiple_of=64), pc.Ragged(), pc.Stack()], ids=repr)
@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_batch_of_waveforms_keeps_its_rate_for_features_that_come_later(rule, workers, is_mapped):
    for name in "ab":
        record(f"{name}.wav", 8000)
    clips = AudioFiles(["a.wav", "b.wav"], mono=True, dtype=torch.int16).crop(0.5)
    if is_mapped:
        clips = Subset(
            clips.map(lambda clip: {"audio": clip["audio"] // 2}) + clips.select([]), [1]
        )
    loader = pc.make_loader(clips, {"audio": rule}, batch_size=2, num_workers=workers)
    (batch,), (moved,) = loader, pc.prefetch(loader, "meta")
    found = [batch["audio"], moved["audio"]]
    if not isinstance(rule, pc.Stack):
        found.append(batch["audio"].to("meta"))
        with pytest.raises(AudioError, match="read at 8000 Hz"):
            WHISPER(batch["audio"])
    for waveforms in found:
        with pytest.raises(AudioError, match="read at 8000 Hz, and LogMel is for 16000"):
            LogMel(16_000, n_mels=9)(waveforms)
    assert LogMel(8000, n_mels=9)(batch["audio"]).data.shape[1] == 9


def test_a_batch_that_was_resampled_on_its_way_is_not_refused():
    def doubled(audio):
        return audio.repeat_interleave(2)

    record("a.wav", 8000)
    clips = AudioFiles(["a.wav"], mono=True)
    for dataset, collate in [
        (AudioFiles(["a.wav"], mono=True, transform=doubled), pc.Pad(multiple_of=999)),
        (clips.map(lambda clip: {"audio": doubled(clip["audio"])}), pc.Pad(multiple_of=999)),
        (clips, {"audio": PadFeatures(doubled)}),
    ]:
        (batch,) = pc.make_loader(dataset, collate, batch_size=1)
        assert LogMel(16_000, n_mels=9)(batch["audio"]).lengths.tolist() == [81]


def test_a_function_around_a_transform_is_checked_too():
    record("a.wav", 8000)
    mel = LogMel(16_000, n_mels=9)
    clips = AudioFiles(["a.wav"], mono=True)
    with pytest.raises(pc.CollateError, match="read at 8000 Hz"):
        PadFeatures(lambda audio: mel(audio).clamp(min=-8))(list(clips))
    with pytest.raises(AudioError, match="read at 8000 Hz"):
        AudioFiles(["a.wav"], transform=lambda audio: mel(audio.mean(0)))[0]


def test_a_second_recording_in_an_item_keeps_its_own_rate():
    record("low.wav", 8000, 8000)
    record("high.wav", 9000, 16_000)
    collate = pc.Collate({"other": PadFeatures(LogMel(16_000, n_mels=9))}, default="auto")

    def beside(corpus, other):
        clips = AudioFiles([corpus], mono=True)
        return list(clips.map(lambda clip: clip | {"other": load(other)[0][0]}))

    assert collate(beside("low.wav", "high.wav"))["other"].lengths.tolist() == [46]
    with pytest.raises(AudioError, match="is at 8000 Hz"):
        collate(beside("high.wav", "low.wav"))


def test_a_map_may_resample():
    record("a.wav", 44_100, 44_100)
    clips = AudioFiles(["a.wav"], mono=True)
    resampled = clips.map(lambda clip: soxr.resample(clip["audio"].numpy(), 44_100, 16_000))
    assert WHISPER(list(resampled)).lengths.tolist() == [100]
    stated = resampled.map(lambda audio: {"audio": audio[:8000], "sample_rate": 16_000})
    assert WHISPER(list(stated))["audio"].lengths.tolist() == [50]
    assert WhisperLogMel()(stated[0]["audio"]).shape == (80, 3000)


@pytest.mark.parametrize("sample", [lambda pair: pair, lambda pair: pair[0][0]])
def test_what_load_gives_keeps_its_rate(sample):
    record("a.wav", 44_100, 44_100)
    with pytest.raises(AudioError, match=r"(?s)16000 Hz.*44100 Hz"):
        WHISPER([sample(load("a.wav"))])
    WHISPER([sample(load("a.wav", sample_rate=16_000))])


def test_corpora_of_two_rates_are_not_mixed():
    record("a.wav", 800, 8000)
    record("b.wav", 800, 44_100)
    low, high = AudioFiles(["a.wav"]), AudioFiles(["b.wav"])
    with pytest.raises(AudioError, match="8000, 44100 Hz"):
        low + high
    joined = ConcatDataset([low + low, high])
    for dataset in (joined, Subset(joined, [0, 2])):
        with pytest.raises(AudioError, match="8000, 44100 Hz"):
            pc.make_loader(dataset, pc.Pad(dim=-1), batch_size=2)
    loader = pc.make_loader(joined, pc.Pad(dim=-1), batch_size=3, groups="sample_rate")
    assert sorted(batch["sample_rate"].tolist() for batch in loader) == [[8000, 8000], [44_100]]


def test_16_bit_samples_that_were_cast_are_refused_by_whisper():
    record("a.wav", 16_000, 16_000)
    batch = pc.Pad()([AudioFiles(["a.wav"], mono=True, dtype=torch.int16)[0]["audio"]])
    cast = batch.to(torch.float32)
    for compute, audio in [(WhisperLogMel(), batch), (WHISPER, batch), (WHISPER, batch.unbind())]:
        assert compute(audio).lengths.tolist() == [100]
    for compute in (WhisperLogMel(), WHISPER):
        for audio in (cast, cast.data):
            with pytest.raises(AudioError, match="divide them by 32768"):
                compute(audio)


def test_features_with_no_name_take_only_one_field():
    features = PadFeatures(LogMel(8000, n_fft=256, n_mels=9))
    samples = [{"audio": torch.zeros(900), "target": torch.ones(900), "label": 1}]
    with pytest.raises(pc.CollateError, match=r"'target': PadFeatures has no field's name"):
        features(samples)
    batch = pc.Collate({"audio": features, "target": features})(samples)
    assert batch["target"].data.shape == batch["audio"].data.shape


def test_words_under_from_and_to_are_no_segment():
    audio = record("a.wav")
    assert_audio(AudioFiles(save("list.csv", "path,from,to\na.wav,en,de\n")), [audio])


@pytest.mark.parametrize(
    ("name", "text"), [("wav.scp", "a corpus/a.wav\n"), ("metadata.csv", "file_name,y\na.wav,1\n")]
)
def test_a_folder_is_not_read_without_its_labels(name, text):
    audio = record("corpus/a.wav")
    save(f"corpus/{name}", text)
    with pytest.raises(AudioError, match="without the labels or segments") as caught:
        AudioFiles("corpus")
    for line in str(caught.value).splitlines()[1:]:
        assert_audio(eval(line.partition(":  ")[2].strip()), [audio])


def test_a_folder_gives_its_videos_and_broadcast_waves():
    speech = babble(1)
    Path("a.bwf").write_bytes(by_libsndfile(speech, 16_000, "WAV"))
    for name, format, codec in [("b.mkv", "matroska", "flac"), ("c.mov", "mov", "pcm_s16le")]:
        Path(name).write_bytes(by_ffmpeg(speech, 16_000, format, codec))
    assert AudioFiles(".").lengths.tolist() == [16_000] * 3


@pytest.mark.parametrize("silence", [0, 8000])
def test_a_wav_whose_header_states_a_third_of_it_is_refused(silence):
    data = bytearray(by_libsndfile(babble(3), 16_000, "WAV", "PCM_16"))
    data[40:44] = (32_000).to_bytes(4, "little")
    data[32_044 : 32_044 + silence] = bytes(silence)
    with pytest.raises(AudioError, match="32,000 bytes of audio, and 64,000 more follow"):
        load(io.BytesIO(data))


def test_a_segment_that_ends_far_past_its_file_is_refused():
    record("a.wav", 16_000)
    with pytest.raises(AudioError, match="ends at 1000 s, and the file ends at 2 s"):
        AudioFiles(save("list.csv", "path,start,end\na.wav,0,1000\n"), segment=("start", "end"))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_check_finds_what_reading_would_only_warn_of_or_crop_away(workers):
    record("long.wav", 80_000)
    record("damaged.flac", 400_000)
    with open("damaged.flac", "r+b") as file:
        file.seek(200_000)
        file.write(bytes(50))
    ogg = by_libsndfile(babble(8, 8000), 8000, "OGG")
    Path("cut.ogg").write_bytes(ogg[: ogg.rindex(b"OggS")])
    seconds = {"long.wav": 1, "damaged.flac": 50, "cut.ogg": 8}
    rows = [{"path": path, "duration": listed} for path, listed in seconds.items()]
    clips = Subset(AudioFiles(rows, sample_rate=8000).crop(0.1), range(3))
    (problem,) = pc.check_dataset(clips, num_workers=workers).problems
    assert problem.indices == [0, 1, 2]
    for cause in ("is listed as 1 s", "damaged (", "not marked as the end"):
        assert cause in problem.message


def test_measured_lengths_replace_listed_ones():
    record("a.wav", 11_200)
    clips = AudioFiles([{"path": "a.wav", "duration": 1}])
    assert clips.lengths.tolist() == [11_200]


@pytest.mark.parametrize("view", [lambda clips: clips, lambda clips: clips.crop(1.3)])
def test_a_file_that_is_longer_than_its_listed_length_is_an_error_each_time(view):
    record("a.wav", 11_200)
    rows = [{"path": "a.wav", "duration": 1}, {"path": "a.wav", "duration": 1.4}]
    clips = view(AudioFiles(rows, sample_rate=8000))
    for _ in range(2):
        with pytest.raises(AudioError, match=r"lasts 1\.40 s.*as 1 s.*budget") as caught:
            clips[0]
    fixed = [view(AudioFiles(rows, sample_rate=8000, **o)) for o in offers(caught.value)]
    assert len(fixed) == 2
    pc.measure_lengths(clips, "audio")
    for corpus in (*fixed, clips):
        assert corpus.lengths.tolist() == [item["audio"].shape[1] for item in corpus]


@pytest.mark.parametrize("listed", [1.49, 1.4, 1.5])
def test_a_rounded_duration_is_no_error(listed):
    audio = record("a.wav", 11_990)
    assert_audio(AudioFiles([{"path": "a.wav", "duration": listed}], sample_rate=8000), [audio])


def test_crops_come_from_all_of_an_m4a_that_is_listed_too_short():
    Path("a.m4a").write_bytes(by_ffmpeg(babble(10), 16_000, "mp4", "aac", aac_coder="fast"))
    clips = AudioFiles([{"path": "a.m4a", "duration": 2}], sample_rate=16_000).crop(1)
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="is listed as 2 s"):
        assert sum(clips[0]["crop_start"] > 32_000 for _ in range(10)) >= 5


def test_several_path_columns_are_aligned_channels():
    audio = [record(f"{name}/a.wav") for name in ("mix", "s1")]
    text = "id,mix_wav,mix_wav_format,s1_wav\na,mix/a.wav,wav,s1/a.wav\n"
    with pytest.raises(AudioError, match="path=") as caught:
        AudioFiles(save("list.csv", text))
    assert offers(caught.value) == [{"path": "mix_wav"}]
    for path in (["mix_wav", "s1_wav"], ["mix/{id}.wav", "s1_wav"]):
        assert_audio(AudioFiles("list.csv", path=path), [np.concatenate(audio)])


@pytest.mark.parametrize(("frames", "rate"), [(1601, 8000), (3200, 16_000)])
def test_channels_of_other_lengths_or_rates_are_refused(frames, rate):
    record("a.wav")
    record("b.wav", frames, rate)
    rows = [{"x": "a.wav", "y": "b.wav", "duration": 0.2}]
    with pytest.raises(AudioError, match=f"its channels differ.*{frames:,} at {rate} Hz"):
        AudioFiles(rows, path=["x", "y"], sample_rate=8000)


@pytest.mark.parametrize("start", ["/their/data", "$noise_folder", "{rirs}", "D:/their/data"])
def test_a_dict_as_root_replaces_the_start_of_each_path(start):
    audio = [record(f"here/{name}.wav") for name in "ab"]
    Path("lists").mkdir()
    manifest = save("lists/list.csv", f"path\n{start}/a.wav\n{start}/b.wav\n")
    with pytest.raises(AudioError) as caught:
        AudioFiles(manifest)
    assert f'root={{"{start}": "your/folder"}}' in str(caught.value)
    root = {start[:-1]: "lists", start: "here"}
    assert_audio(AudioFiles(manifest, root=root), audio)
    assert_audio(AudioFiles([f"{start}/a.wav"], root=root), audio[:1])


def test_an_rttm_file_is_read_with_names():
    audio = record("talk.wav", 16_000)
    save("talk.rttm", "SPEAKER talk 1   0.50  1.00 <NA> <NA> ann <NA> <NA>\n")
    names = ["type", "id", "channel", "start", "duration", "a", "b", "speaker", "c", "d"]
    clips = AudioFiles("talk.rttm", names=names, path="{id}.wav", segment=("start", "duration"))
    assert_audio(clips, [audio[:, 4000:12_000]])
    assert clips.column("speaker") == ["ann"]


@pytest.mark.parametrize(
    ("format", "codec", "muxing"),
    [("flac", "flac", None), ("mp3", "libmp3lame", {"write_xing": "0"}), ("flv", "aac", None)],
)
def test_duration_is_that_of_what_load_gives(format, codec, muxing):
    Path("a").write_bytes(data := by_ffmpeg(babble(2.3, 44_100), 44_100, format, codec, muxing))
    waveform, rate = load("a")
    assert pc.audio.duration("a") == pc.audio.duration(io.BytesIO(data)) == waveform.shape[1] / rate
    with pytest.raises(AudioError, match=r"Cannot read b: it does not exist"):
        pc.audio.duration("b")


def test_duration_does_not_trust_the_header_of_a_variable_rate_mp3():
    data = by_libsndfile(np.concatenate([babble(1), np.zeros_like(babble(3))]), 16_000, "MP3")
    data = data.replace(b"Xing", b"None", 1)
    assert abs(soundfile.info(io.BytesIO(data)).duration - 4) > 0.5
    assert pc.audio.duration(io.BytesIO(data)) == pytest.approx(4, abs=0.2)


def test_a_rate_is_forgotten_with_its_waveform():
    record("a.wav")
    before = len(rates._read_at)
    waveforms = [load("a.wav")[0] for _ in range(50)]
    assert len(rates._read_at) >= 50
    del waveforms
    assert len(rates._read_at) <= before
