"""The options and sources of AudioFiles."""

import json
import pickle
import sys
import warnings
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch

import padcollate as pc
from padcollate.audio import AudioError, AudioFiles, AudioLimits
from padcollate.audio.reading import decode
from tests.audio.recordings import assert_audio, labels, offers, record

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def talk(tmp_path, monkeypatch):
    """Three seconds at 8 kHz."""
    monkeypatch.chdir(tmp_path)
    return record("talk.wav", 24_000)


def save(text, name="list.csv"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, "utf-8")
    return name


def jsonl(*rows):
    return save("".join(json.dumps(row) + "\n" for row in rows), "list.json")


@pytest.mark.parametrize(
    ("header", "cells", "choice"),
    [
        ("start,end", "1,1.5", 0),
        ("Start Time,End Time", "0:00:01,0:00:01.5", 0),
        ("begin,end,duration", "1,1.5,0.5", 0),
        ("onset,offset", "1,1.5", 0),
        ("from,to", "1,1.5", 0),
        ("tmin,tmax", "1,1.5", 0),
        ("start,duration", "1,0.5", 0),
        ("start,stop", "8000,12000", 0),
        ("start,stop", "1000,1500", 1),
        ("start_sample,end_sample", "8000,12000", 0),
        ("start_ms,end_ms", "1000,1500", 0),
        ("offset_ms,duration_ms", "1000,500", 0),
        ("offset_ms,duration", "1000,0.5", 0),
    ],
)
def test_columns_that_look_like_a_segment_are_an_error_with_both_choices(
    talk, header, cells, choice
):
    manifest = save(f"path,{header}\ntalk.wav,{cells}\n")
    with pytest.raises(AudioError, match="seems to list segments") as caught:
        AudioFiles(manifest)
    choices = offers(caught.value)
    clips = AudioFiles(manifest, **choices[choice])
    assert_audio(clips, [talk[:, 8000:12_000]])
    assert clips.lengths.tolist() == [4000]
    assert choices[-1] == {"segment": False}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is listed as 0.5 s")
        assert_audio(AudioFiles(manifest, segment=False), [talk])


def test_a_lone_start_is_an_error_too(talk):
    with pytest.raises(AudioError, match="seems to list segments") as caught:
        AudioFiles(save("path,start\ntalk.wav,1\n"))
    assert_audio(AudioFiles("list.csv", **offers(caught.value)[0]), [talk[:, 8000:]])


@pytest.mark.parametrize(
    ("text", "stop"), [("offset_ms\ntalk.wav,1000", 24_000), ("offset,end\ntalk.wav,1,2", 16_000)]
)
def test_an_offset_in_another_unit_or_beside_an_end_is_an_error(talk, text, stop):
    with pytest.raises(AudioError, match="seems to list segments") as caught:
        AudioFiles(save(f"path,{text}"))
    assert_audio(AudioFiles("list.csv", **offers(caught.value)[0]), [talk[:, 8000:stop]])


def test_speechbrains_nested_segments_count_samples(talk):
    cells = [{"start": 8, "stop": 880}, {"start": 800}, {"start": 16, "stop": 16}]
    rows = {f"u{n}": {"wav": {"file": "talk.wav", **cell}} for n, cell in enumerate(cells)}
    with pytest.raises(AudioError, match="seems to list segments") as caught:
        AudioFiles(save(json.dumps(rows)))
    clips = AudioFiles("list.csv", **offers(caught.value)[0])
    assert_audio(clips, [talk[:, 8:880], talk[:, 800:], talk[:, 16:]])


@pytest.mark.parametrize("offset", [{}, {"offset": ""}, {"offset": None}])
def test_a_duration_with_no_offset_cuts_only_as_nemo_which_the_warning_names(talk, offset):
    manifest = jsonl({"audio_filepath": "talk.wav", "duration": 1.0, **offset})
    with pytest.warns(UserWarning, match="lasts 3.00 s, and is listed as 1 s") as caught:
        item = AudioFiles(manifest)[0]
    assert caught[0].filename == __file__
    assert_audio([item], [talk])
    assert offers(caught[0].message) == [{"segment": "nemo"}]
    assert_audio(AudioFiles(manifest, segment="nemo"), [talk[:, :8000]])


@pytest.mark.parametrize("options", [{}, {"segment": "nemo"}, {"sample_rate": 8000}])
def test_a_duration_of_0_reads_to_the_end(talk, options):
    rows = [{"path": "talk.wav", "duration": 0, "offset": offset} for offset in (1, None)]
    clips = AudioFiles(jsonl(*rows), **options)
    assert_audio(clips, [talk[:, 8000:], talk])
    assert (clips.lengths.tolist(), clips.column("duration")) == ([16_000, 24_000], [2.0, 3.0])


@pytest.mark.parametrize("rate", [8000, 11_025, 16_000])
@pytest.mark.parametrize(("unit", "scale"), [("s", 1 / 8000), ("ms", 1 / 8), ("samples", 1)])
def test_a_segments_length_is_exact_at_any_rate(unit, scale, rate):
    ends = np.random.default_rng(0).integers(1, 12_000, (20, 2)).cumsum(1)
    rows = [{"path": "talk.wav", "a": a * scale, "b": b * scale} for a, b in ends.tolist()]
    clips = AudioFiles(rows, segment=("a", "b"), unit=unit, sample_rate=rate, mono=True)
    assert [len(item["audio"]) for item in clips] == clips.lengths.tolist()
    assert clips.lengths == pytest.approx(np.diff(ends)[:, 0] * rate / 8000, abs=0.5)


def test_a_blank_start_or_end_is_the_files_own(talk):
    manifest = save("path,from,to\ntalk.wav,,1\ntalk.wav,2,\ntalk.wav,2.5,-1\ntalk.wav,2,3.2\n")
    clips = AudioFiles(manifest, segment=["from", "to"])
    assert_audio(clips, [talk[:, :8000], talk[:, 16_000:], talk[:, 20_000:], talk[:, 16_000:]])
    assert (clips.column("from"), clips.column("to")) == ([0, 2, 2.5, 2], [1, None, -1, 3.2])


def test_segments_outside_their_file_or_backwards_are_named_or_skipped(talk):
    manifest = save("path,a,b\ntalk.wav,0,1\ntalk.wav,2,1\ntalk.wav,1,1\ntalk.wav,8000,9000\n")
    words = r"(?s)3 of 4.*line 3.*end after it starts.*line 4.*line 5.*8000 s.*Check unit"
    with pytest.raises(AudioError, match=words):
        AudioFiles(manifest, segment=("a", "b"), sample_rate=8000)
    with pytest.warns(UserWarning, match=words):
        clips = AudioFiles(manifest, segment=("a", "b"), unreadable="skip")
    assert_audio(clips, [talk[:, :8000]])
    assert clips.column("b") == [1]
    with pytest.raises(AudioError, match=r"line 2.*ends at 8000 s, and the file ends at 3 s"):
        AudioFiles(save("path,a,b\ntalk.wav,0,8000\n"), segment=("a", "b"))


@pytest.mark.parametrize("segment", [("offset", "end"), "nemo"])
def test_a_recording_is_probed_once_for_all_its_segments_in_any_order(monkeypatch, segment):
    record("other.wav")
    probed, probe = [], decode.probe
    monkeypatch.setattr(decode, "probe", lambda p, *a: probed.append(p) or probe(p, *a))
    paths = ["talk.wav", "other.wav", "gone.wav"]
    rows = [{"path": path, "offset": n / 100, "end": 0.2} for n in range(10) for path in paths]
    with pytest.warns(UserWarning, match="10 of 30"):
        AudioFiles(rows, segment=segment, unreadable="skip")
    assert probed == paths


@pytest.mark.parametrize("rate", [8000, 44_100])
def test_a_clip_cut_as_in_nemo_is_never_longer_than_its_length(rate):
    rows = [{"path": "talk.wav", "duration": 0.1 + n / 997} for n in range(40)]
    clips = AudioFiles(rows, segment="nemo", sample_rate=rate, mono=True)
    spare = clips.lengths - [len(item["audio"]) for item in clips]
    assert 0 <= spare.min() <= spare.max() <= 3


def test_rounded_durations_pass_a_budget_unless_the_lengths_allow_for_them():
    for number in range(8):
        record(f"{number}.wav", 8390)
    rows = [{"path": f"{number}.wav", "duration": 1.0} for number in range(8)]
    clips = AudioFiles(rows, sample_rate=8000)

    def largest(lengths):
        loader = pc.make_loader(clips, lengths=lengths, budget=32_000)
        return max(batch["audio"].data.numel() for batch in loader)

    assert largest(clips.lengths + 0.05 * clips.sample_rate) <= 32_000 < largest(clips.lengths)
    assert largest(AudioFiles(rows).lengths) <= 32_000


@pytest.mark.parametrize("options", [{}, {"sample_rate": 8000}])
def test_a_list_of_paths_gives_channels(talk, options):
    pair, short = record("pair.wav", 24_000, channels=2), record("short.wav")
    both = {"audio_filename": ["talk.wav", "pair.wav"], "offset": 1, "duration": 2}
    manifest = jsonl({"audio_filename": "short.wav"}, both, {"audio_filename": ["talk.wav"]})
    three = np.concatenate([talk, pair])[:, 8000:]
    assert_audio(AudioFiles(manifest, **options), [short, three, talk])
    assert_audio([AudioFiles(manifest, mono=True)[1]], [three.mean(0)])
    assert_audio([AudioFiles(manifest, dtype=torch.int16)[1]], [three * 2**15])
    with pytest.raises(AudioError, match="max_channels=3"):
        AudioFiles(manifest, limits=AudioLimits(max_channels=2))[1]
    for other, words in ("short.wav", "channels differ"), ("no.wav", r"no\.wav.*not exist"):
        with pytest.raises(AudioError, match=words):
            AudioFiles(jsonl({"path": ["talk.wav", other], "duration": 3}), **options)[0]


@pytest.mark.parametrize("second", [{"speaker": None}, {}])
def test_null_and_absent_keys_load_and_the_batchs_error_offers_maybe(second):
    clips = AudioFiles(jsonl({"path": "talk.wav", "speaker": 4}, {"path": "talk.wav", **second}))
    assert clips.column("speaker") == [4, None]
    with pytest.raises(pc.CollateError, match="Maybe"):
        pc.Collate()(list(clips))


@pytest.mark.parametrize("variable", ["$data_root", "{data_root}", "${data_root}", "$data_folder"])
def test_speechbrains_variable_stands_for_the_root(variable):
    near, far = record("save/a/b.wav"), record("data/a/b.wav")
    manifest = save(f"ID,wav\nx,{variable}/a/b.wav\n", "save/train.csv")
    assert_audio(AudioFiles(manifest), [near])
    assert_audio(AudioFiles(manifest, root="data"), [far])


def test_root_starts_relative_paths_in_lists_and_rows_and_leaves_absolute_ones(talk):
    inner, absolute = record("data/talk.wav"), Path("talk.wav").resolve()
    for source in ["talk.wav", absolute], [{"path": "talk.wav"}, {"path": absolute}]:
        assert_audio(AudioFiles(source, root=Path("data")), [inner, talk])


def test_a_template_uses_cells_as_written_and_keeps_its_columns():
    audio = record("{x}/007.wav")
    manifest = save("Title\n\nClip ID,Path\n007,elsewhere\n")
    clips = AudioFiles(manifest, path="{{x}}/{Clip ID}.wav", types={"clip_id": int})
    assert_audio(clips, [audio])
    assert labels(clips) == [{"clip_id": 7, "manifest_path": "elsewhere"}]


def test_a_file_that_is_not_there_is_not_offered_as_the_path():
    with pytest.raises(AudioError, match="Name the column of files") as caught:
        AudioFiles(save("sound,label\ngone.wav,dog\n"))
    assert offers(caught.value) == []


def test_path_chooses_among_several_columns_of_paths():
    clean = record("clean.wav")
    clips = AudioFiles(save("file,target\ntalk.wav,clean.wav\n"), path="target")
    assert_audio(clips, [clean])
    assert labels(clips) == [{"file": "talk.wav"}]


@pytest.mark.parametrize(
    ("text", "audio"),
    [
        ("sound,label\n1-A.wav,dog\n", "meta/1-A.wav"),
        ("dog\t1-A.wav\n", "meta/1-A.wav"),
        ('{"key": "k1", "source": "1-A.wav"}\n', "meta/1-A.wav"),
    ],
)
def test_a_manifest_that_is_refused_loads_with_the_option_that_the_error_shows(text, audio):
    wanted = record(f"corpus/{audio}")
    with pytest.raises(AudioError) as caught:
        AudioFiles(manifest := save(text, "corpus/meta/list.txt"))
    assert_audio([AudioFiles(manifest, **offers(caught.value)[0])[0]], [wanted])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("filename,fold,target\n1-A.wav,1,0\n", "give that as root"),
        ("name,label\nclip1,dog\n", "Name the column of files"),
        ("LJ1|Printing, in the, only|x\nLJ1|and more|y\n", "also give names"),
        ("/data/corpus\n1-A.wav\t8000\n", "pass them as rows"),
        ("# Made today\n# a=1, b=2\n# YTID, start, end\nx, 0, 10\n", "pass them as rows"),
        ("1 id1/a.wav id1/b.wav\n0 id1/a.wav id2/c.wav\n", "pass them as rows"),
        ("3 id1/a.wav\n1 id1/b.wav\n", "pass them as rows"),
        ("path\nhttps://example.org/1-A.wav\n", "are URLs"),
    ],
)
def test_an_option_that_the_manifest_does_not_show_is_named_and_not_guessed(text, words):
    with pytest.raises(AudioError, match=words) as caught:
        AudioFiles(save(text, "corpus/meta/list.txt"))
    assert offers(caught.value) == []


@pytest.mark.parametrize(
    ("kind", "cells", "values"),
    [
        (int, ["007", "-3", "3.0", "1e3", "", "NA"], [7, -3, 3, 1000, None, None]),
        (int, [str(2**53 + 1), f"{2**53 + 1}.0", 3.0, None], [2**53 + 1, 2**53 + 1, 3, None]),
        (float, ["1.5", "1,5", "-2", 3, "NaN"], [1.5, 1.5, -2.0, 3.0, None]),
        (bool, ["False", "TRUE", "0", "yes", 1, False], [False, True, False, True, True, False]),
        (str, [7, "", None], ["7", "", None]),
        (str.split, ["a b", ""], [["a", "b"], []]),
    ],
)
def test_types_convert_a_column(kind, cells, values):
    clips = AudioFiles([{"path": "talk.wav", "x": cell} for cell in cells], types={"x": kind})
    assert repr(clips.column("x")) == repr(values)


@pytest.mark.parametrize(
    ("kind", "cell"),
    [
        (int, "1.5"),
        (int, 1.5),
        (int, "1,200"),
        (int, "1.200"),
        (int, "1e999999999"),
        (int, "inf"),
        (int, "1_2"),
        (int, "1 200"),
        (float, "\N{MINUS SIGN}2"),
        (float, "1,250"),
        (bool, "maybe"),
        (bool, 2),
        ({"dog": 0}.__getitem__, "cat"),
    ],
)
def test_types_refuse_a_value_that_they_would_change(kind, cell):
    with pytest.raises(AudioError, match=f"row 0: x is {cell!r}"):
        AudioFiles([{"path": "talk.wav", "x": cell}], types={"x": kind})


def test_rows_keep_their_values_and_are_not_changed_by_reading(talk):
    values = {"pair": (1, 2), "array": np.arange(3, dtype="int8"), 5: Path("x"), "set": {1}}
    row = {"path": Path("talk.wav"), "offset": np.float32(1), "duration": np.int64(1), **values}
    clips = AudioFiles(iter([row]))
    clips[0]["set"].add(2)
    assert repr(labels(clips)) == repr([{**values, "duration": 1.0, "offset": 1.0}])
    assert "path" in row
    assert_audio(clips, [talk[:, 8000:16_000]])
    named = AudioFiles([namedtuple("Row", "file text")("talk.wav", "hi")])
    assert labels(named) == labels(AudioFiles([("talk.wav", "hi")], names=["path", "text"]))


def test_many_rows_of_one_tensor_are_packed_small_and_with_no_python_objects():
    targets = torch.arange(200_000).reshape(2000, 100)
    rows = [{"path": ["talk.wav"] * 2, "target": target} for target in targets]
    AudioFiles(rows)  # fills Python's own caches
    before = sys.getallocatedblocks()
    clips = AudioFiles(rows)
    assert sys.getallocatedblocks() - before < 1500
    saved = pickle.dumps(clips)
    assert len(saved) < 2 * targets.nbytes
    assert torch.equal(pickle.loads(saved)[1999]["target"], targets[1999])


def test_column_gives_what_the_items_hold_without_reading_audio(monkeypatch):
    manifest = save("path,duration_ms,offset,classID\ntalk.wav,500,1,a\ntalk.wav,,,b\n")
    clips = AudioFiles(manifest)
    items = list(clips)
    monkeypatch.setattr(decode, "read", None)
    for key in items[0].keys() - {"audio"}:
        assert clips.column(key) == [item[key] for item in items]
    assert clips.column("classID") == ["a", "b"]
    with pytest.raises(AudioError, match=r"no column 'lable'.*'classid'"):
        clips.column("lable")
    with pytest.raises(AudioError, match="reads no audio"):
        clips.column("audio")


def kaldi(**files):
    for name, text in files.items():
        save(text, f"data/{name.replace('_', '.')}")
    return "data/wav.scp"


def test_kaldi_reads_whole_recordings_or_segments_with_their_labels(talk):
    spaced = record("data/my talk.wav")
    scp = kaldi(wav_scp="a talk.wav\nb\tmy talk.wav\n", text='a "Hi,  you\nu1\nu2 two\n')
    assert_audio(AudioFiles(scp), [talk, spaced])
    assert labels(AudioFiles(scp)) == [{"id": "a", "text": '"Hi,  you'}, {"id": "b", "text": None}]
    kaldi(segments="u1 a 0.5 1\nu2 a 2 -1\n", utt2spk="u2 s2\nu1 s1\n")
    assert_audio(AudioFiles(scp), [talk[:, 4000:8000], talk[:, 16_000:]])
    assert labels(AudioFiles(scp)) == [
        {"id": "u1", "recording": "a", "start": 0.5, "end": 1, "text": "", "speaker": "s1"},
        {"id": "u2", "recording": "a", "start": 2, "end": -1, "text": "two", "speaker": "s2"},
    ]
    assert_audio(AudioFiles(scp, segment=False), [talk, spaced])


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"wav_scp": "a talk.wav\nb touch ran |\n"}, r"wav\.scp, line 2.*never runs"),
        ({"wav_scp": "a raw.ark:12\n"}, "line 1.*archive"),
        ({"wav_scp": "a talk.wav\n\na talk.wav\n"}, "line 3.*also on line 1"),
        ({"wav_scp": "a\n"}, "line 1.*no path"),
        ({"segments": "u a 0 1\nv b 0 1\n"}, "segments, line 2: the recording 'b'"),
        ({"segments": "u a 0 1 0 0\n"}, "segments, line 1: it ends with 'a 0 1 0 0'"),
        ({"segments": "u a 0 1 A\n"}, "segments, line 1: it ends with 'a 0 1 A'"),
        ({"segments": "u a 0 1 1\n"}, r"line 1 of segments\): .* of channel 1, and it has 1"),
        ({"segments": "u a 0 soon\n"}, "segments, line 1: end is 'soon'"),
        ({"segments": "u a 7 8\n"}, "line 1 of segments.*starts at 7 s"),
    ],
)
def test_a_fault_in_a_kaldi_folder_names_its_file_and_line_and_runs_nothing(files, words):
    with pytest.raises(AudioError, match=words):
        AudioFiles(kaldi(**{"wav_scp": "a talk.wav\n", **files}))
    assert not Path("ran").exists()
    with pytest.raises(AudioError, match=r"AudioFiles..data.wav\.scp"):
        AudioFiles("data")


@pytest.mark.parametrize("options", [{}, {"sample_rate": 100}])
def test_limits_reach_both_the_scan_and_the_read(options):
    record("slow.wav", 50, rate=50)
    rows = [{"path": "slow.wav", "duration": 1}]
    with pytest.raises(AudioError, match="min_sample_rate=50"):
        AudioFiles(rows, **options)[0]
    clips = AudioFiles(rows, limits=AudioLimits(min_sample_rate=50), **options)
    assert pickle.loads(pickle.dumps(clips))[0]["audio"].shape == (1, clips.sample_rate)


@pytest.mark.parametrize(
    ("source", "options", "words"),
    [
        ("list.csv", {"root": "nowhere"}, "nowhere, is not a folder"),
        ("list.csv", {"path": "wav"}, "no column 'wav'"),
        ("list.csv", {"path": "{path}/{id}"}, "line 2: path names the column 'id'"),
        ("list.csv", {"path": "{path.__class__}"}, "no column 'path.__class__'"),
        ("list.csv", {"path": "{a:>999999999}"}, "only plain names"),
        ("list.csv", {"path": "{a"}, "only plain names"),
        ("list.csv", {"types": {"c": int}}, "types names the column 'c'"),
        ("list.csv", {"types": {"a": "int"}}, "types must map"),
        ("list.csv", {"segment": ("a", "c")}, "segment names the column 'c'"),
        ("list.csv", {"segment": True}, "segment must name two columns"),
        ("list.csv", {"segment": ("a", "b"), "unit": "samples"}, "not a number of samples"),
        ("list.csv", {"segment": ("a", "b"), "unit": "frames"}, "unit must be one of"),
        ("list.csv", {"unit": "ms"}, "Name them"),
        ("list.csv", {"names": ["path", "a", "b"]}, "line 1: it is a header"),
        ("list.csv", {"names": ["path", "x"]}, "line 1: it has 3 cells, and names has 2"),
        ("list.csv", {"names": "path"}, "names must be a list"),
        ("list.csv", {"encoding": "hex"}, "must name a text encoding"),
        ("list.csv", {"limits": {}}, "AudioLimits"),
        (".", {"segment": ("a", "b")}, "segment has no meaning"),
        (["talk.wav"], {"types": {"a": int}}, "types has no meaning"),
        ([{"path": "talk.wav"}], {"names": ["a"]}, "names has no meaning"),
        ([{"path": "talk.wav"}, "talk.wav"], {}, "row 1: it is 'talk.wav'"),
        ([{"path": 7}], {}, "row 0: path is 7.*template"),
        ([{"path": "talk.wav", "f": lambda: 0}], {}, "row 0.*cannot be pickled"),
        ([{"id": None}], {"path": "{id}.wav"}, "row 0: id is blank"),
        ([("talk.wav", "hi")], {}, r'names=\["path", "column2"\]'),
        ([("talk.wav",)], {"names": ["path", "text"]}, "row 0: it has 1 value"),
    ],
)
def test_an_option_that_cannot_apply_is_refused_with_its_name(source, options, words):
    save("path,a,b\ntalk.wav,0,1.5\n")
    with pytest.raises((ValueError, TypeError), match=words):
        AudioFiles(source, **options)


@pytest.mark.parametrize(
    ("name", "cells", "unit"),
    [
        ("duration_secs", "0.5,2", "s"),
        ("duration_in_seconds", "0.5,2", "s"),
        ("dur", "0.5,2", "s"),
        ("length", "500,2000", "ms"),
        ("length_ms", "0.5,2000", "s"),
        ("duration_samples", "4000,16000", "samples"),
        ("num_frames", "4000,16000", "samples"),
    ],
)
def test_a_length_is_never_taken_for_an_end(talk, name, cells, unit):
    manifest = save(f"path,start,{name}\ntalk.wav,{cells}\n")
    clips = AudioFiles(manifest, segment=("start", name), unit=unit)
    assert torch.equal(clips[0]["audio"], pc.audio.load("talk.wav")[0][:, 4000:20_000])
    with pytest.raises(AudioError, match=f'segment=."start", "{name}"'):
        AudioFiles(manifest)


@pytest.mark.parametrize("header", ["offset,duration_secs", "start,offset"])
def test_an_offset_that_may_not_run_to_the_end_is_an_error(header):
    with pytest.raises(AudioError, match='"{}", "{}"'.format(*header.split(","))):
        AudioFiles(save(f"path,{header}\ntalk.wav,1,2\n"))


def test_a_segment_of_no_samples_is_unreadable():
    with pytest.raises(AudioError, match="shorter than one sample"):
        AudioFiles(save("path,start,end\ntalk.wav,1,1.00001\n"), segment=("start", "end"))


def test_a_dicts_values_are_not_dropped_in_silence():
    source = {"talk.wav": "cat"}
    with pytest.raises(AudioError, match="The source is a dict") as caught:
        AudioFiles(source)
    offered = str(caught.value).splitlines()[1].partition(":  ")[2]
    assert eval(offered)[0]["label"] == "cat"


def test_rows_keep_their_own_name_for_the_duration():
    rows = [{"path": "talk.wav", "duration": 3}, {"path": "talk.wav", "duration_ms": 3000}]
    clips = AudioFiles(rows)
    assert (clips.column("duration"), clips.column("duration_ms")) == ([3, 3], [None, 3000])


def test_kaldi_labels_that_match_no_utterance_are_an_error():
    save("talk-001 hello\n", "data/text")
    scp = save("talk talk.wav\n", "data/wav.scp")
    with pytest.raises(AudioError, match=r"No id in data/text, such as 'talk-001'.*segments"):
        AudioFiles(scp)
    assert len(AudioFiles(scp, segment=False)) == 1


@pytest.mark.parametrize("label", ["dog|cat", "dog;cat"])
def test_labels_that_hold_another_separator_stay_whole(label):
    clips = AudioFiles(save(f"talk.wav,{label}\n" * 2), names=["path", "label"])
    assert clips.column("label") == [label] * 2


@pytest.mark.parametrize("mono", [False, True])
def test_a_kaldi_segments_fifth_field_is_its_channel(mono):
    call = record("call.wav", 16_000, channels=2)
    save("call call.wav\n", "wav.scp")
    save("b call 0.5 1 1\na call 0 1 0\nboth call 1 2\n", "segments")
    clips = AudioFiles("wav.scp", mono=mono)
    wanted = [call[1:, 4000:8000], call[:1, :8000], call[:, 8000:]]
    assert_audio(clips, [audio.mean(0) if mono else audio for audio in wanted])
    assert clips.column("channel") == [1, 0, None]
    assert clips.audio_shapes(np.arange(3)).tolist() == [list(c["audio"].shape) for c in clips]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,label\ndata/a.wav,dog\n"),
        ("metadata.jsonl", '{"file_name": "data/a.wav", "label": "dog"}\n'),
    ],
)
def test_a_folder_whose_labels_would_be_ignored_names_their_file(name, text):
    record("corpus/train/data/a.wav")
    save(text, f"corpus/train/{name}")
    with pytest.raises(AudioError, match="segments of corpus/train/metadata") as caught:
        AudioFiles("corpus")
    assert eval(str(caught.value).splitlines()[1].split()[-1]).column("label") == ["dog"]
    save("LJ1|a text\n", f"corpus/train/{name}")
    assert len(AudioFiles("corpus")) == 1
