"""The recipes in docs/corpora.md, run as they are written on small corpora in each true layout."""

import csv
import json
import re
from pathlib import Path

import datasets
import lhotse
import numpy as np
import pandas as pd
import pytest
import soundfile
import soxr
import torch
import transformers
import webdataset
from torch.utils.data import DataLoader

import padcollate as pc
from padcollate.audio import AudioError, AudioFiles
from tests.audio.recordings import assert_audio, labels, record
from tests.frameworks.manual import MANUAL, follow, recipes
from tests.huggingface.tiny_models import tiny_model


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, "utf-8")


def resampled(audio, rate, new_rate):
    return soxr.resample(audio.T, rate, new_rate).T


def test_every_row_of_the_table_has_a_recipe_that_this_file_runs():
    table = MANUAL.read_text("utf-8").split("| Corpus | Recipe |\n|---|---|\n")[1].split("\n\n")[0]
    corpora = re.findall(r"^\| (.*?) \|", table, re.MULTILINE)
    followed = re.findall(r'follow\(\s*"(.*?)"', Path(__file__).read_text("utf-8"))
    assert len(corpora) == 16
    assert all(recipes(corpus) and corpus in followed for corpus in corpora)


def test_esc_50():
    audio = [record(f"audio/{name}.wav", rate=44_100) for name in ("1-100032-A-0", "2-1001-B-14")]
    write(
        "meta/esc50.csv",
        "filename,fold,target,category,esc10,src_file,take\n"
        "1-100032-A-0.wav,1,0,dog,True,100032,A\n2-1001-B-14.wav,2,14,chirping_birds,False,1001,B\n",
    )
    clips = follow("ESC-50")
    assert_audio(clips, audio)
    batch = pc.Collate()(list(clips))
    assert (batch["target"].tolist(), batch["fold"].tolist()) == ([0, 14], [1, 2])
    assert batch["category"] == ["dog", "chirping_birds"]


def test_urbansound8k():
    stereo = record("audio/fold5/100032-3-0-0.wav", 4410, 44_100, channels=2)
    mono = record("audio/fold10/100263-2-0-117.wav", 4800, 48_000)
    write(
        "metadata/UrbanSound8K.csv",
        "slice_file_name,fsID,start,end,salience,fold,classID,class\n"
        "100032-3-0-0.wav,100032,0.0,0.1,1,5,3,dog_bark\n"
        "100263-2-0-117.wav,100263,58.5,58.6,1,10,2,children_playing\n",
    )
    clips = follow("UrbanSound8K")
    wanted = [resampled(stereo, 44_100, 22_050).mean(0), resampled(mono, 48_000, 22_050)[0]]
    for item, audio in zip(clips, wanted, strict=True):
        np.testing.assert_allclose(item["audio"], audio, atol=1e-5)
    assert clips.column("classID") == [item["classid"] for item in clips] == [3, 2]


def test_lj_speech():
    rows = [
        ("LJ001-0001", "Printing, in the only sense, of 1455", "Printing, in fourteen fifty-five"),
        ("LJ001-0002", '"forty-two line Bible" of Müller', '"forty-two line Bible" of Müller'),
        ("LJ001-0003", '"He began', '"He began'),
        ("LJ001-0004", 'and ended."', 'and ended."'),
    ]
    audio = [record(f"wavs/{row[0]}.wav", rate=22_050) for row in rows]
    write("metadata.csv", "".join("|".join(row) + "\n" for row in rows))
    clips = follow("LJ Speech")
    assert_audio(clips, audio)
    assert [(item["id"], item["text"], item["normalized"]) for item in clips] == rows


def test_librispeech():
    texts = {"174-50561-0000": "FORGOTTEN TOO", "174-50561-0001": "I'M  HERE", "84-121-0000": "GO"}
    audio = []
    for key, text in texts.items():
        speaker, chapter, _ = key.split("-")
        folder = Path("LibriSpeech/dev-clean", speaker, chapter)
        audio.append(record(folder / f"{key}.flac", rate=16_000))
        with open(folder / f"{speaker}-{chapter}.trans.txt", "a") as file:
            print(key, text, file=file)
    clips = follow("LibriSpeech")
    assert_audio(clips, audio)
    assert dict(zip(clips.column("id"), pc.Collate()(list(clips))["text"])) == texts


def test_common_voice():
    header = "client_id path sentence_id sentence sentence_domain up_votes down_votes age gender "
    lines = ["\t".join(f"{header} accents variant locale segment".split())]
    sentences, wanted = ['"Stop, he said.', 'It ends here."'], []
    for number, rate in enumerate([48_000, 32_000]):
        name = f"common_voice_en_{number}.mp3"
        record(f"en/clips/{name}", rate // 2, rate)
        decoded = soundfile.read(f"en/clips/{name}", dtype="float32")[0]
        wanted.append(resampled(decoded, rate, 16_000))
        lines.append(f"c{number}\t{name}\ts{number}\t{sentences[number]}\t\t2\t0\t\t\t\t\ten\t")
    write("en/train.tsv", "\n".join(lines) + "\n")
    clips = follow("Common Voice")
    for item, audio in zip(clips, wanted, strict=True):
        np.testing.assert_allclose(item["audio"][0], audio, atol=1e-4)
    assert clips.column("sentence") == sentences


def test_nemo():
    long = record("wav/long.wav", 24_000)
    path = str(Path("wav/long.wav").resolve())
    rows = [
        {"audio_filepath": path, "duration": 3.0, "text": "all"},
        {"audio_filepath": path, "duration": 1.0, "text": "the start"},
        {"audio_filepath": "wav/long.wav", "offset": 1.5, "duration": 0.5, "text": "a part"},
    ]
    write("train_manifest.json", "".join(json.dumps(row) + "\n" for row in rows))
    clips = follow("NeMo")
    assert_audio(clips, [long, long[:, :8000], long[:, 12_000:16_000]])
    assert clips.column("text") == ["all", "the start", "a part"]


def test_speechbrain():
    long = record("data/id10001/00001.wav", 96_000, 16_000)
    Path("save").mkdir()
    with open("save/train.csv", "w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["ID", "duration", "wav", "start", "stop", "spk_id"])
        for start in (0, 48_000):
            path = "$data_root/id10001/00001.wav"
            table.writerow([f"a_{start}", 6.0, path, start, start + 48_000, "id10001"])
    clips = follow("SpeechBrain")
    assert_audio(clips, [long[:, :48_000], long[:, 48_000:]])
    assert (clips.lengths.tolist(), clips.column("spk_id")) == ([48_000] * 2, ["id10001"] * 2)

    row = {"wav": "{data_root}/id10001/00001.wav", "length": 6.0, "words": "HELLO"}
    write("save/train.json", json.dumps({"a": row}, indent=2))
    clips = follow("SpeechBrain", 1)
    assert_audio(clips, [long])
    assert labels(clips) == [{"id": "a", "length": 6.0, "words": "HELLO"}]


@pytest.fixture
def talks():
    """lhotse's recordings and supervisions, and the audio and text of each supervision."""
    audio = {name: record(f"audio/{name}.wav", 24_000) for name in ("a", "b")}
    spoken = [("a", 0.25, 1.0, "one two"), ("a", 1.5, 1.5, "é three"), ("b", 0.0, 0.5, "four")]
    recordings = [lhotse.Recording.from_file(f"audio/{name}.wav") for name in audio]
    supervisions = [
        lhotse.SupervisionSegment(f"u{n}", name, start, length, text=text, speaker=f"s{name}")
        for n, (name, start, length, text) in enumerate(spoken)
    ]
    return (
        lhotse.RecordingSet.from_recordings(recordings),
        lhotse.SupervisionSet.from_segments(supervisions),
        [audio[name][:, int(at * 8000) : int((at + n) * 8000)] for name, at, n, _ in spoken],
        [text for *_, text in spoken],
    )


def test_kaldi(talks):
    recordings, supervisions, audio, texts = talks
    lhotse.kaldi.export_to_kaldi(recordings, supervisions, "data/train")
    clips = follow("Kaldi")
    assert_audio(clips, audio)
    assert (clips.column("text"), clips.column("speaker")) == (texts, ["sa", "sa", "sb"])


def test_lhotse_cuts(talks):
    recordings, supervisions, audio, texts = talks
    cuts = lhotse.CutSet.from_manifests(recordings, supervisions).trim_to_supervisions().to_eager()
    cuts.to_file("cuts.jsonl.gz")
    clips = follow("lhotse cuts", lhotse=lhotse)
    assert_audio(clips, audio)
    assert_audio(clips, [cut.load_audio() for cut in cuts])
    assert clips.column("text") == texts

    cuts.perturb_speed(1.1).to_file("cuts.jsonl.gz")
    with pytest.raises(AssertionError):
        follow("lhotse cuts", lhotse=lhotse)


def test_lhotse_cuts_of_speakers_who_overlap_keep_their_own_text():
    audio = record("a.wav", 80_000)
    recordings = lhotse.RecordingSet.from_recordings([lhotse.Recording.from_file("a.wav")])
    spoken = [("first", 0, 5), ("second", 4.5, 4)]
    segments = [lhotse.SupervisionSegment(n, "a", at, length, text=n) for n, at, length in spoken]
    cuts = lhotse.CutSet.from_manifests(recordings, lhotse.SupervisionSet.from_segments(segments))
    for saved in (cuts, cuts.trim_to_supervisions()):
        saved.to_eager().to_file("cuts.jsonl.gz")
        clips = follow("lhotse cuts", lhotse=lhotse)
        assert clips.column("text") == ["first", "second"]
        assert_audio(clips, [audio[:, :40_000], audio[:, 36_000:68_000]])


def test_a_folder_for_each_class():
    audio = [record(f"sounds/{name}.wav") for name in ("cat/1", "dog/1", "dog/2")]
    write("sounds/cat/._1.wav", "metadata from macOS")
    clips = follow("A folder for each class")
    assert_audio(clips, audio)
    assert pc.Collate()(list(clips))["label"].tolist() == [0, 1, 1]


def test_a_datasets_audio_column():
    audio = [record(name, 900 + n, 16_000) for n, name in enumerate(["a.flac", "b.wav"])]
    cells = [{"bytes": Path(name).read_bytes(), "path": name} for name in ("a.flac", "b.wav")]
    table = datasets.Dataset.from_dict({"audio": cells, "text": ["one", "two"]})
    table.cast_column("audio", datasets.Audio(decode=False)).save_to_disk("table")
    Path("a.flac").unlink()
    clips = follow("A `datasets` audio column", datasets=datasets)
    assert_audio(clips, audio)
    (batch,) = pc.make_loader(clips, pc.Pad(dim=-1), batch_size=2, shuffle=False)
    assert (batch["audio"].lengths.tolist(), batch["text"]) == ([900, 901], ["one", "two"])


@pytest.mark.parametrize("workers", [0, 2])
def test_webdataset_shards(workers):
    audio = {}
    with webdataset.ShardWriter("train-%03d.tar", maxcount=3, verbose=0) as shards:
        for n in range(6):
            audio[f"text {n}"] = record(f"{n}.flac", 1000 + 100 * n, 16_000)
            data = Path(f"{n}.flac").read_bytes()
            shards.write({"__key__": f"clip{n}", "flac": data, "txt": f"text {n}"})
    recipe = follow("WebDataset shards", result="loader", wds=webdataset)
    batches = iter(recipe.dataset)
    first, state = next(batches), batches.state_dict()
    assert len({clip["__url__"] for clip in first}) == 2
    assert state["settings"]["files"].startswith("2:")  # so it resumes as any list of files does
    buffered = [value for batch in recipe.dataset for clip in batch for value in clip.values()]
    assert {type(value) for value in buffered} == {bytes, str}
    start = {"multiprocessing_context": "fork"} if workers else {}
    loader = DataLoader(
        recipe.dataset, None, num_workers=workers, collate_fn=recipe.collate_fn, **start
    )
    found = [pair for clips, texts in loader for pair in zip(texts, clips.unbind())]
    assert sorted(text for text, _ in found) == sorted(audio)
    assert all(np.array_equal(clip, audio[text]) for text, clip in found)


def test_fairseq():
    audio = [record(f"corpus/{name}") for name in ("1/a.flac", "2/b c.flac")]
    write("train.tsv", f"{Path('corpus').resolve()}\n1/a.flac\t1600\n2/b c.flac\t1600\n")
    clips = follow("fairseq")
    assert_audio(clips, audio)
    assert clips.column("frames") == [1600, 1600]


def test_audioset():
    audio = record("audio/--4gqARaEJE.wav")
    write(
        "eval_segments.csv",
        "# Segments csv created Sun Mar  5 10:54:25 2017\n"
        "# num_ytids=2, num_segs=2, num_unique_labels=3, num_positive_labels=3\n"
        "# YTID, start_seconds, end_seconds, positive_labels\n"
        '--4gqARaEJE, 0.000, 10.000, "/m/068hy,/m/07q6cd_"\n'
        '--BfvyPmVMo, 20.000, 30.000, "/m/03l9g"\n',
    )
    with pytest.raises(UserWarning, match="1 of 2 files cannot be read"):
        follow("AudioSet", csv=csv)
    other = record("audio/--BfvyPmVMo.wav")
    clips = follow("AudioSet", csv=csv)
    assert_audio(clips, [audio, other])
    assert clips.column("labels") == [["/m/068hy", "/m/07q6cd_"], ["/m/03l9g"]]


def test_voxceleb_trials():
    a, b, c = (record(f"wav/{name}.wav") for name in ("id1/x/1", "id1/y/1", "id2/z/1"))
    write("veri_test.txt", "1 id1/y/1.wav id1/x/1.wav\n0 id1/y/1.wav id2/z/1.wav\n")
    assert_audio(follow("VoxCeleb trials"), [a, b, c])
    assert follow("VoxCeleb trials", result="trials") == [(1, 1, 0), (0, 1, 2)]

    def skipping(*source, **options):
        with pytest.warns(UserWarning, match="left out"):
            return AudioFiles(*source, **options, unreadable="skip")

    write("wav/id1/x/1.wav", "not audio")
    assert_audio(follow("VoxCeleb trials", AudioFiles=skipping), [b, c])
    assert follow("VoxCeleb trials", result="trials", AudioFiles=skipping) == [(0, 0, 1)]


@pytest.mark.parametrize("knows_transformers", [False, True])
def test_trainer_removing_a_corpus_fields_is_named(knows_transformers):
    record("a.wav", rate=16_000)
    collate = pc.Collate({"audio": pc.Pad(dim=-1)})
    if knows_transformers:
        collate = pc.TransformersCollate(transformers.WhisperFeatureExtractor())
    arguments = transformers.TrainingArguments("out", use_cpu=True)
    trainer = transformers.Trainer(tiny_model("llama"), arguments, collate, AudioFiles(["a.wav"]))
    with pytest.raises(pc.CollateError, match="remove_unused_columns=False"):
        trainer.train()


def test_overlapping_chunks():
    seconds = {"a": 61.5, "b": 0.5, "c": 55}
    a, b, c = (record(f"recordings/{k}.wav", int(s * 16_000), 16_000) for k, s in seconds.items())
    clips = follow("Overlapping chunks")
    chunks = [(a, 0), (a, 25), (a, 50), (b, 0), (c, 0), (c, 25)]
    wanted = [audio[0, start * 16_000 : (start + 30) * 16_000] for audio, start in chunks]
    assert_audio(clips, wanted)
    assert clips.lengths.tolist() == [len(chunk) for chunk in wanted]
    whisper = pc.Collate({"audio": pc.audio.PadFeatures(pc.audio.WhisperLogMel())})
    assert whisper([clips[0], clips[3]])["audio"].data.shape == (2, 80, 3000)
    assert clips.column("window_start") == [16_000 * start for _, start in chunks]


def test_a_data_frame_keeps_its_types_its_named_index_and_its_gaps():
    audio = [record(f"fold{n}/{name}.wav") for n, name in enumerate("ab")]
    frame = pd.DataFrame(
        {
            "name": ["a", "b"],
            "fold": [0, 1],
            "label": pd.array([2**53 + 1, None], "Int64"),
            "text": ["yes", None],
            "duration": [0.2, np.nan],
        }
    ).set_index("name")
    clips = AudioFiles(frame, path="fold{fold}/{name}.wav")
    assert_audio(clips, audio)
    assert labels(clips) == [
        {"name": "a", "fold": 0, "label": 2**53 + 1, "text": "yes", "duration": 0.2},
        {"name": "b", "fold": 1, "label": None, "text": None, "duration": 0.2},
    ]
    label = pc.Maybe(pc.Stack(shape=(), dtype=torch.int64), fill=-1)
    batch = pc.Collate({"label": label, "text": "keep"}, default="auto")(list(clips))
    assert batch["label"].data.tolist() == [2**53 + 1, -1]
    with pytest.raises(AudioError, match="'path' twice"):
        AudioFiles(pd.DataFrame([["a", "b"]], columns=["path", "path"]))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("list.csv", {}),
        ("list.tsv.gz", {"sep": "\t", "index": False}),
        ("list.txt", {"sep": "|", "index": False}),
        ("list.csv", {"sep": ";", "decimal": ",", "encoding": "utf-16"}),
        ("list.json", {"orient": "records", "indent": 1}),
        ("list.json", {"orient": "records", "lines": True}),
    ],
)
def test_what_pandas_writes_reads_back_as_the_frame(name, options):
    record("a.wav")
    texts = ['"quoted", he said', "a\ttab|a bar;\na line", "plain"]
    frame = pd.DataFrame({"path": "a.wav", "text": texts, "label": [1, None, 3], "score": 0.125})
    save = frame.to_json if "orient" in options else frame.to_csv
    save(name, **options)
    types = {"label": int, "score": float}
    assert labels(AudioFiles(name, types=types)) == labels(AudioFiles(frame, types=types))
    assert AudioFiles(name, types=types).column("label") == [1, None, 3]
