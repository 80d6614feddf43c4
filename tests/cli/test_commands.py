import json
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import soundfile

import padcollate as pc
from _padcollate_command import main
from tests.processes import python

SOURCE = """
import torch
print("loading")

class Clips:
    def __len__(self):
        return 30
    def __getitem__(self, index):
        return torch.zeros(9 if index == 21 else 10)

clean = [[1], [2, 3]]
number = 3
splits = clean, clean

def make():
    return Clips()

def failing():
    raise OSError("no disk")
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "mine.py").write_text(SOURCE)
    (tmp_path / "broken.py").write_text("import not_installed")
    (tmp_path / "clips").mkdir()
    for number in range(6):
        soundfile.write(tmp_path / "clips" / f"{number}.wav", np.zeros(900 + 50 * number), 8000)
    yield
    sys.modules.pop("mine", None)


@pytest.mark.parametrize(
    ("target", "workers"), [("mine:make", "2"), ("mine.py:make", "2"), ("mine.py:Clips", "0")]
)
def test_a_dataset_with_a_problem_exits_1_with_pure_json(capsys, target, workers):
    assert main(["check", target, "--json", "--workers", workers]) == 1
    assert json.loads(capsys.readouterr().out)["problems"][0]["indices"] == [21]


def test_clean_data_exits_0(capsys, tmp_path):
    (tmp_path / "list.csv").write_text("path,label\nclips/0.wav,a\nclips/1.wav,b\n")
    for arguments in (
        ["mine:clean"],
        ["mine:make", "--limit", "21"],
        ["list.csv"],
        ["clips", "--plot", "p.png"],
    ):
        assert main(["check", *arguments]) == 0
        assert "no problems" in capsys.readouterr().out
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")


def test_the_web_page_shows_a_files_name_as_text(tmp_path):
    (tmp_path / "clips" / "é&amp;.wav").touch()
    assert main(["check", "clips", "--html", "report.html"]) == 1
    assert "é&amp;amp;.wav" in (tmp_path / "report.html").read_text("utf-8")


def test_audio_gets_its_rates_channels_and_unreadable_files(capsys, tmp_path):
    soundfile.write(tmp_path / "clips" / "[red]stereo.wav", np.zeros((999, 2)), 16_000)
    (tmp_path / "clips" / "empty.wav").touch()
    assert main(["check", "clips"]) == 1
    out = capsys.readouterr().out
    assert "Rates: 6 at 8000 Hz, 1 at 16000 Hz. Channels: 6 with 1, 1 with 2. Unreadable: 1." in out
    assert "[red]stereo.wav" in out
    main(["check", "clips", "--json"])
    files = {
        problem["kind"]: problem["files"]
        for problem in json.loads(capsys.readouterr().out)["problems"]
    }
    stereo = ["clips/[red]stereo.wav"]
    assert files == {"exception": ["clips/empty.wav"], "size": stereo, "sample_rate": stereo}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["check", "nowhere"], "nowhere names no dataset"),
        (["check", "mine.py"], "file.py:name"),
        (["check", "mine:maek"], "no attribute 'maek'"),
        (["check", "mine:number"], "not a dataset"),
        (["check", "mine:splits"], "Name one of them"),
        (["check", "mine:failing"], "OSError: no disk"),
        (["check", "broken.py:x"], "No module named 'not_installed'"),
        (["check", "absent:x"], "No module named 'absent'"),
        (["check", "absent.py:x"], "No such file"),
        (["check", "clips", "--plot", "p.docx"], "--plot needs"),
        (["check", "clips", "--plot", "no/p.png"], "folder does not exist"),
        (["check", "clips", "--html", "list.csv"], "--html needs"),
        (["check", "clips", "--limit", "0"], "at least 1"),
        (["demo", "nowhere"], "not a folder"),
        ([], "required"),
    ],
)
def test_misuse_exits_2_with_no_traceback(capsys, arguments, words):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(arguments))
    error = capsys.readouterr().err
    assert words in error
    assert "Traceback" not in error


def test_list_shows_every_rule(capsys):
    assert main(["list"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == pc.available()


@pytest.mark.parametrize(("flag", "words"), [("--help", "demo"), ("--version", pc.__version__)])
def test_help_and_version_answer_without_torch(flag, words):
    done = python("-X", "importtime", Path(sysconfig.get_path("scripts"), "padcollate"), flag)
    assert words in done.stdout
    assert "_padcollate_command" in done.stderr
    assert " torch" not in done.stderr


@pytest.mark.integration
def test_the_module_is_the_same_command():
    assert python("-m", "padcollate", "--version").stdout.split() == ["padcollate", pc.__version__]


@pytest.mark.integration
def test_the_demo_shows_the_failure_the_diagnosis_and_an_epoch():
    out = python("-m", "padcollate", "demo").stdout
    order = [out.index(text) for text in ("not resizable", "dataset index", "Done: 320 clips")]
    assert order == sorted(order)
    assert "Traceback" not in out


def test_the_demo_runs_on_a_folder_of_mixed_and_broken_audio(data, capsys):
    assert main(["demo", str(data / "odd-audio")]) == 0
    out = capsys.readouterr().out
    assert "5 of 14 files cannot be read" in out
    assert "Done: 9 clips" in out
