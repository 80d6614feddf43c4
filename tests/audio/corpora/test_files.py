import json
import pickle
import re
import sys

import numpy as np
import pytest
import soundfile

import padcollate as pc
from _padcollate_command import main
from padcollate._util import progress
from padcollate.audio import AudioError, AudioFiles, LogMel


def write(path, frames=800, rate=8000, channels=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.full((frames, channels), 0.25), rate, format="WAV")
    return path


def test_a_folder_is_searched_deeply_in_order_and_only_for_audio(tmp_path):
    wanted = [write(tmp_path / name) for name in ("a/deep/1.WAV", "b.wav", "c/2.Wav")]
    for name in ("._b.wav", "notes.txt", "c/cover.jpg"):
        (tmp_path / name).write_text("junk")
    (tmp_path / "c" / "loop").symlink_to(tmp_path)
    files = AudioFiles(tmp_path)
    assert [item["path"] for item in files] == list(map(str, wanted))
    assert list(files[-1]) == ["audio", "sample_rate", "path"]
    assert (files[0]["audio"].shape, files[0]["sample_rate"]) == ((1, 800), 8000)


def test_mixed_rates_are_refused_by_name_or_resampled(tmp_path):
    for number in range(3):
        write(tmp_path / f"low{number}.wav", 801 + number)
    write(tmp_path / "high.wav", 1601, 16_000, channels=2)
    with pytest.raises(AudioError, match=r"(?s)16000 Hz, 1 file: \S*high\.wav.*sample_rate=8000"):
        AudioFiles(tmp_path)
    for rate in (8000, 16_000, 22_050):
        files = AudioFiles(tmp_path, sample_rate=rate, mono=True)
        assert [item["audio"].shape for item in files] == [(n,) for n in files.lengths]
        assert {item["sample_rate"] for item in files} == {rate}
        assert files.lengths[1] == pytest.approx(801 * rate / 8000, abs=0.5)


def test_unreadable_files_are_listed_or_skipped(tmp_path):
    write(tmp_path / "b.wav")
    (tmp_path / "a.wav").touch()
    (tmp_path / "c.mp3").write_text("<html>")
    with pytest.raises(AudioError, match=r'(?s)2 of 3 files.*a\.wav.*c\.mp3.*unreadable="skip"'):
        AudioFiles(tmp_path)
    with pytest.warns(UserWarning, match="2 of 3 files"):
        files = AudioFiles(tmp_path, unreadable="skip")
    assert (len(files), files.lengths.tolist()) == (1, [800])
    assert files[0]["path"].endswith("b.wav")
    assert list(files.skipped) == [str(tmp_path / "a.wav"), str(tmp_path / "c.mp3")]


def test_lengths_come_before_the_transform_whose_rate_is_checked(tmp_path):
    write(tmp_path / "a.wav")
    files = AudioFiles(tmp_path, mono=True, transform=LogMel(8000, n_mels=20))
    assert (files.lengths.tolist(), files[0]["audio"].shape) == ([800], (20, 5))
    with pytest.raises(AudioError, match="8000 Hz and the transform expects 16000"):
        AudioFiles(tmp_path, transform=LogMel(16_000, n_mels=20))


def test_a_slow_scan_shows_a_bar(tmp_path, monkeypatch, capsys):
    write(tmp_path / "a.wav")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    AudioFiles(tmp_path)
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    AudioFiles(tmp_path)
    assert "Reading audio headers" in capsys.readouterr().err


def test_many_rows_make_no_python_objects_for_a_fork_to_copy(tmp_path):
    write(tmp_path / "a.wav")
    (tmp_path / "list.csv").write_text("path,label\n" + "a.wav,word\n" * 8000)
    AudioFiles(tmp_path / "list.csv")
    before = sys.getallocatedblocks()
    files = AudioFiles(tmp_path / "list.csv")
    assert sys.getallocatedblocks() - before < 2000
    assert pickle.loads(pickle.dumps(files))[7999]["label"] == "word"


@pytest.mark.parametrize(
    ("source", "words"), [([], "empty"), ([3], "not a path"), ("/no/such", "not exist")]
)
def test_a_bad_source_is_refused(source, words):
    with pytest.raises(AudioError, match=words):
        AudioFiles(source)


def test_a_folder_without_audio_is_refused(tmp_path):
    with pytest.raises(AudioError, match="no audio file"):
        AudioFiles(tmp_path)


CLEAN = 'path,duration,label,text\nsub/a.wav,0.1,007,"Café, ""yes"""\nb.wav,0.25,1.50,no\n'
TSV = 'path\tduration\tlabel\ttext\nsub/a.wav\t0.1\t007\tCafé, "yes"\nb.wav\t0.25\t1.50\tno\n'
ROWS = [
    {"path": "sub/a.wav", "duration": 0.1, "label": "007", "text": 'Café, "yes"'},
    {"path": "b.wav", "duration": 0.25, "label": "1.50", "text": "no"},
]
SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": TSV.encode("utf-16"),
    "utf-16 with no mark": TSV.encode("utf-16-be"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "semicolons": (
        'path;duration;label;text\nsub/a.wav;0,1;007;"Café, ""yes"""\nb.wav;0,25;1.50;no\n'
    ),
    "blank rows": "\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "title": "My clips, 2024\nExported today\n\n" + CLEAN,
    "title that is a column's name": "Audio\n" + CLEAN,
    "sep line": "sep=,\n" + CLEAN,
    "header case": CLEAN.replace("path,duration,label,text", "Path,DURATION,Label,Text"),
    "spaces": (
        "path , duration , label , text\n"
        ' sub/a.wav , 0.1 , 007 , "Café, ""yes""" \nb.wav, 0.25, 1.50, no'
    ),
    "backslashes": CLEAN.replace("sub/", "sub\\"),
    "margins": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "tsv": TSV,
    "tsv from a spreadsheet": TSV.replace('Café, "yes"', '"Café, ""yes"""'),
    "jsonl": "\n".join(map(json.dumps, ROWS)) + "\n\n",
}


@pytest.fixture
def manifest(tmp_path):
    write(tmp_path / "sub" / "a.wav")
    write(tmp_path / "b.wav", 1600)

    def save(content):
        (tmp_path / "list.txt").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return tmp_path / "list.txt"

    return save


@pytest.mark.parametrize("name", SAVED)
def test_a_manifest_gives_the_same_items_however_it_was_saved(manifest, tmp_path, name):
    files = AudioFiles(manifest(SAVED[name]))
    wanted = [{**row, "path": str(tmp_path / row["path"]), "sample_rate": 8000} for row in ROWS]
    assert [{k: v for k, v in item.items() if k != "audio"} for item in files] == wanted
    assert files.lengths.tolist() == [800, 1600]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.encode("cp1252"), "line 2.*UTF-8"),
        (CLEAN.replace("0.25", "soon"), "line 3: duration is 'soon'"),
        (CLEAN.replace("0.25", '"1,250"'), "line 3.*decimals or thousands"),
        (CLEAN.replace(",no", ",no, thanks"), "line 3: it has 5 cells"),
        ("title\n" + CLEAN.replace(",no", ""), "line 4: it has 3 cells"),
        ('path,text\nb.wav,"open\nb.wav,closed\n', "line 2: a quote opens"),
        (CLEAN.replace("b.wav", ""), "line 3: it has no path"),
        (CLEAN.replace("b.wav", "c.wav"), r"c\.wav \(line 3 of the manifest\): it does not exist"),
        (CLEAN.replace("path", "where"), "no column of paths"),
        (CLEAN.replace("text", "Label"), "'label' appears twice"),
        ("path\n", "no rows"),
        ('{"path": "b.wav"}\n{"path": \n', "line 2: it is not JSON"),
        (b"PK\x03\x04\x14\x00\xff\xfe", "not utf-8 text.*CSV UTF-8"),
    ],
)
@pytest.mark.parametrize("rate", [None, 8000])
def test_a_faulty_manifest_gets_the_cause_and_line(manifest, content, words, rate):
    with pytest.raises(AudioError, match=words):
        AudioFiles(manifest(content), sample_rate=rate)


def test_common_voice_keeps_its_quotes_and_finds_its_clips(tmp_path):
    sentences = ['"Stop, he said.', 'It ends here."', '"All of it."']
    rows = [
        f"x\t{write(tmp_path / 'clips' / f'{i}.mp3').name}\t{text}"
        for i, text in enumerate(sentences)
    ]
    (tmp_path / "train.tsv").write_text("\n".join(["client_id\tpath\tsentence", *rows]))
    assert [item["sentence"] for item in AudioFiles(tmp_path / "train.tsv")] == sentences


def test_a_spreadsheets_tsv_may_quote_tabs_and_line_breaks(manifest):
    for text in ("a\tb", "a\nb"):
        (item,) = AudioFiles(manifest(f'File Name\tSpoken Text\nb.wav\t"{text}"\n'))
        assert item["spoken_text"] == text


def test_a_wrong_duration_is_a_warning_and_a_problem_for_the_command(manifest, capsys):
    path = manifest("path,duration\nsub/a.wav,0.1\nb.wav,200\n")
    fact = r"b\.wav \(line 3 of the manifest\) lasts 0.20 s, and is listed as 200 s"
    with pytest.warns(UserWarning, match=fact):
        list(AudioFiles(path))
    assert main(["check", str(path)]) == 1
    assert re.search(fact, capsys.readouterr().out)


def test_nemo_offsets_cut_segments_and_other_keys_are_kept(manifest):
    rows = [
        {"audio_filepath": "b.wav", "offset": 0.05, "duration": 0.1, "sample_rate": 44_100, "n": 3},
        {
            "audio_filepath": "b.wav",
            "offset": 0.15,
            "duration": None,
            "sample_rate": 44_100,
            "n": 4,
        },
    ]
    files = AudioFiles(manifest("\n".join(map(json.dumps, rows))), sample_rate=16_000, mono=True)
    batch = pc.Collate()(list(files))
    assert batch["audio"].lengths.tolist() == files.lengths.tolist() == [1600, 800]
    assert (batch["n"].tolist(), batch["duration"].tolist()) == ([3, 4], [0.1, 0.05])
    assert (batch["sample_rate"][0], batch["manifest_sample_rate"][0]) == (16_000, 44_100)
