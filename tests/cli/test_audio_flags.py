"""`padcollate check` takes the options of AudioFiles."""

import dataclasses
import inspect
import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from _padcollate_command import main
from padcollate.audio import AudioFiles, AudioLimits
from tests.audio.recordings import record


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record("my audio/a.wav", 24_000, channels=2)


def check(capsys, text, *flags):
    Path("list.txt").write_bytes(text.encode("cp1252"))
    status = main(["check", "list.txt", "--json", *flags])
    out, error = capsys.readouterr()
    # A slow start shows a progress bar, which leaves a blank line.
    return status, out and json.loads(out), error.strip()


def fields(report):
    return {field["field"]: field for field in report["fields"]}


def offered(message):
    return shlex.split(re.search(r"(?:: +|pass )(--.*?)\.?$", message, re.MULTILINE)[1])


def test_every_option_that_changes_what_is_read_has_a_flag(capsys):
    with pytest.raises(SystemExit):
        main(["check", "--help"])
    flags = {flag.replace("-", "_") for flag in re.findall(r"--([\w-]+)", capsys.readouterr().out)}
    options = {*inspect.signature(AudioFiles).parameters, *dataclasses.asdict(AudioLimits())}
    assert options - flags == {"source", "transform", "unreadable", "progress", "limits"}


@pytest.mark.parametrize("workers", ["0", "2"])
def test_the_flags_give_the_clips_that_the_options_would(capsys, workers):
    flags = "--root 'my audio' --path {id}.wav --names id,a,b,n,text --types n=int --mono "
    flags += "--encoding cp1252 --segment a,b --unit samples --sample-rate 16000 --dtype int16"
    text = "a|0|4000|1|café\na|4000|12000|2|thé\n"
    status, report, error = check(capsys, text, *shlex.split(flags), "--workers", workers)
    audio = fields(report)["audio"]
    assert (status, error, audio["axes"], audio["dtype"]) == (0, "", [[8000, 16_000]], "int16")
    assert fields(report)["n"]["type"] == "number"


@pytest.mark.parametrize(
    ("text", "frames"),
    [
        ("sound\nmy audio/a.wav\n", 24_000),
        ("my audio/a.wav|some text\n", 24_000),
        ("path,text\nmy audio/a.wav,café\n", 24_000),
        ("path,start,stop\nmy audio/a.wav,8000,12000\n", 4000),
        ("path,offset_ms\nmy audio/a.wav,1000\n", 16_000),
        ("path,duration\nmy audio/a.wav,1\n", 8000),
    ],
)
def test_a_message_offers_flags_that_work_when_pasted(capsys, text, frames):
    _, report, error = check(capsys, text)
    message = error or report["problems"][0]["message"]
    assert "AudioFiles(" not in message
    status, report, error = check(capsys, text, *offered(message))
    assert (status, error, fields(report)["audio"]["axes"][1]) == (0, "", [frames, frames])


def test_a_limit_is_raised_by_the_flag_that_its_message_shows(capsys):
    record("slow.wav", rate=50)
    status, report, _ = check(capsys, "path\nslow.wav\n")
    assert status == 1
    assert check(capsys, "path\nslow.wav\n", *offered(report["problems"][0]["message"]))[0] == 0


def test_every_segment_outside_its_file_is_a_problem(capsys):
    text = "path,a,b\n" + "".join(
        f"a.wav,{times}\n" for times in ("0,1", "2,9", "1,2", "5,6", "2,1")
    )
    status, report, _ = check(capsys, text, "--root", "my audio", "--segment", "a,b")
    assert status == 1
    assert sorted(i for problem in report["problems"] for i in problem["indices"]) == [1, 3, 4]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["list.txt", "--segment", "start"], "two columns"),
        (["list.txt", "--types", "n=eval"], "int, float, bool or str"),
        (["list.txt", "--unit", "ms"], "segment"),
        (["list.txt", "--encoding", "nope"], "text encoding"),
        (["list.txt", "--root", "nowhere"], "not a folder"),
        (["list.txt", "--max-sample-rate", "5"], "must not be above"),
        (["my audio", "--path", "id"], "path has no meaning"),
        (["mine:make", "--mono"], "--mono is for a folder or manifest"),
    ],
)
def test_a_flag_that_cannot_apply_exits_2(capsys, arguments, words):
    Path("list.txt").write_text("path\nmy audio/a.wav\n")
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(["check", *arguments]))
    assert words in capsys.readouterr().err
