"""The programs in examples/, run as a user would."""

import collections
import itertools
import json
import re
from pathlib import Path

import datasets
import numpy as np
import pytest
import torchaudio
import transformers

from examples import chat_finetune, finetune_whisper, speaker_id
from tests.audio.recordings import record
from tests.huggingface.tiny_models import tiny_model
from tests.processes import ROOT, python, torchrun

EXAMPLES = ROOT / "examples"


def losses(output):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]


def test_pretraining_runs_with_no_arguments_and_learns(tmp_path):
    found = losses(python(EXAMPLES / "pretrain.py", cwd=tmp_path).stdout)
    assert found[-1] < found[0] / 10


def test_pretraining_killed_on_three_ranks_and_resumed_on_two_sees_every_token_once(tmp_path):
    # Each document is one character of its own, repeated, so that its pieces can be counted.
    lengths = {chr(40 + number): 5 + number * 7 % 50 for number in range(70)}
    documents = [letter * length for letter, length in lengths.items()]
    (tmp_path / "shards").mkdir()
    for name, shard in zip("abc", (documents[:3], documents[3:55], documents[55:])):
        (tmp_path / "shards" / f"{name}.txt").write_text("\r\n\r\n".join(shard), "utf-8-sig")
    job = ROOT / "tests" / "jobs" / "with_fsdp.py"
    killed = torchrun(job, tmp_path, ranks=3, check=False)
    assert "SIGKILL" in killed.stderr, killed.stderr[-3000:]
    torchrun(job, tmp_path, ranks=2)

    def steps(name):
        files = sorted(tmp_path.glob(f"{name}?.json"))
        return list(zip(*[json.loads(file.read_text()) for file in files], strict=True))

    assert steps("continued") == steps("unbroken")[6:]
    # A byte's token is its value plus 3, and 1 ends a document.
    epoch = collections.Counter({1: 70} | {ord(c) + 3: n for c, n in lengths.items()})
    for run in (steps("unbroken"), steps("killed")[:6] + steps("resumed")):
        seen, totals = collections.Counter(), []
        for step in run:
            seen.update(token for own in step if own["weight"] for token in own["tokens"])
            totals.append(seen.copy())
        assert epoch in totals
        assert seen == epoch + epoch


def test_chat_finetuning_runs_with_no_arguments_and_learns_the_answers(tmp_path):
    output = python(EXAMPLES / "chat_finetune.py", cwd=tmp_path).stdout
    before, after = re.findall(r"^(?:Before|After): (.*)", output, re.MULTILINE)
    assert "Beep!" not in before
    assert after.startswith("'Beep!")
    assert (tmp_path / "chat-out" / "adapter_model.safetensors").exists()


def test_chat_finetuning_killed_on_two_ranks_resumes_to_the_unbroken_runs_loss(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.save_pretrained(tmp_path / "model")
    model = tiny_model("llama", vocab_size=len(tokenizer), attention_dropout=0.1)
    model.save_pretrained(tmp_path / "model")
    options = ["--model=model", "--epochs=2"]
    killed = torchrun(ROOT / "tests" / "jobs" / "chats.py", *options, cwd=tmp_path, check=False)
    assert "SIGKILL" in killed.stderr, killed.stderr[-3000:]
    assert not (tmp_path / "chat-out" / "adapter_model.safetensors").exists()
    resumed = torchrun(EXAMPLES / "chat_finetune.py", *options, "--resume", cwd=tmp_path)

    (unbroken,) = re.findall(r"The held-out loss is .*", killed.stdout)
    assert unbroken in resumed.stdout
    assert (
        0 < resumed.stdout.count("grad_norm") < killed.stdout.split(unbroken)[0].count("grad_norm")
    )
    adapters = [tmp_path / out / "adapter_model.safetensors" for out in ("unbroken", "chat-out")]
    assert adapters[0].read_bytes() == adapters[1].read_bytes()


def test_chat_finetuning_marks_exactly_the_assistants_turns():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    turns = {"system": "Be brief.", "user": "Où?", "assistant": "Là 🙂"}
    chat = [{"role": role, "content": text} for role, text in turns.items()]
    found = chat_finetune.tokenize(chat + chat[1:], tokenizer)
    answers = list(itertools.compress(found["input_ids"], found["assistant_masks"]))
    assert tokenizer.decode(answers) == "Là 🙂<|im_end|>\n" * 2


@pytest.mark.parametrize("corpus", [None, "speech"])
def test_whisper_finetuning_lowers_its_loss(corpus, data, tmp_path):
    arguments = ["--epochs=2"]
    if corpus:
        clips, column = finetune_whisper.open_corpus(data.resolve() / corpus)
        cells = [{"bytes": Path(path).read_bytes(), "path": None} for path in clips.column("path")]
        table = datasets.Dataset.from_dict({"audio": cells, "text": clips.column(column)})
        table.cast_column("audio", datasets.Audio()).save_to_disk(tmp_path / "table")
        arguments = ["table"]
    output = python(EXAMPLES / "finetune_whisper.py", *arguments, cwd=tmp_path).stdout
    first, second, *_ = losses(output)
    assert second < 0.8 * first
    before, after = map(float, re.findall(r"([\d.]+)% (?:before|after)", output))
    # The model transcribes the real speech well from the start, and the beeps not at all.
    assert after <= before < 10 if corpus else after < before, output
    assert (tmp_path / "whisper-out" / "model.safetensors").exists()
    saved = transformers.GenerationConfig.from_pretrained(tmp_path / "whisper-out")
    assert (saved.language, saved.task) == ("en", "transcribe")


@pytest.mark.parametrize(
    ("corpus", "held_out", "run"),
    [(None, 24, python), ("fsdd", 240, python), ("fsdd", 240, torchrun)],
)
def test_speaker_id_names_the_speakers_of_held_out_clips(corpus, held_out, run, data, tmp_path):
    arguments = [data.resolve() / corpus] if corpus else []
    output = run(EXAMPLES / "speaker_id.py", *arguments, cwd=tmp_path).stdout
    percent, count = re.findall(r"([\d.]+)% of (\d+)", output)[-1]
    assert (float(percent) >= 90, int(count)) == (True, held_out), output


@pytest.mark.parametrize("names", [("7_ann_0", "7_bob_0"), ("ann/0", "bob/0")])
def test_speaker_id_looks_inside_a_folder_that_wraps_the_corpus(names, tmp_path):
    for name in names:
        record(tmp_path / "recordings" / f"{name}.wav")
    assert speaker_id.open_corpus(tmp_path).column("speaker") == ["ann", "bob"]


def test_speaker_id_does_not_take_splits_for_speakers(tmp_path):
    for name in ("train/ann/0", "train/bob/0", "test/ann/1"):
        record(tmp_path / f"{name}.wav")
    with pytest.raises(SystemExit, match="test looks like a split"):
        speaker_id.open_corpus(tmp_path)
    assert speaker_id.open_corpus(tmp_path / "train").column("speaker") == ["ann", "bob"]


def test_speaker_id_refuses_a_clip_with_no_speaker(tmp_path, monkeypatch):
    record(tmp_path / "a.wav")
    (tmp_path / "clips.csv").write_text("path,speaker\na.wav,ann\na.wav,bob\na.wav,\n")
    monkeypatch.setattr("sys.argv", ["speaker_id.py", str(tmp_path / "clips.csv")])
    with pytest.raises(SystemExit, match="every clip's"):
        speaker_id.main()


def test_speaker_id_refuses_a_single_speaker(tmp_path, monkeypatch, capsys):
    for take in range(2):
        record(tmp_path / f"7_ann_{take}.wav")
    monkeypatch.setattr("sys.argv", ["speaker_id.py", str(tmp_path)])
    with pytest.raises(SystemExit, match="at least two"):
        speaker_id.main()
    assert "2 clips of 1 speakers" in capsys.readouterr().out


@pytest.mark.parametrize("column", ["transcription", "sentence"])
def test_whisper_finetuning_reads_metadata_csv_and_leaves_out_a_damaged_file(column, tmp_path):
    for name in ("bad", "good"):
        record(tmp_path / f"{name}.flac", 48_000, 16_000)
    with open(tmp_path / "bad.flac", "r+b") as file:
        file.seek(40_000)
        file.write(bytes(400))
    (tmp_path / "metadata.csv").write_text(f"file_name,{column}\nbad.flac,No\ngood.flac,Yes\n")
    with pytest.warns(UserWarning, match=r"bad\.flac.*Its item is None"):
        clips, found = finetune_whisper.open_corpus(tmp_path)
    assert [clip[found] for clip in clips] == ["Yes"]


def test_whisper_finetuning_counts_word_errors_as_torchaudio_does():
    for first, second in np.random.default_rng(0).integers(3, size=(50, 2, 7)).tolist():
        expected = torchaudio.functional.edit_distance(first[:5], second)
        assert finetune_whisper.word_errors(first[:5], second) == expected


def test_whisper_finetuning_keeps_a_text_that_is_the_number_zero(tmp_path):
    record(tmp_path / "a.wav")
    rows = [json.dumps({"path": "a.wav", "text": text}) for text in (0, "", None, 1)]
    (tmp_path / "clips.jsonl").write_text("\n".join(rows))
    clips, _ = finetune_whisper.open_corpus(tmp_path)
    assert clips.column("text") == [0, 1]
