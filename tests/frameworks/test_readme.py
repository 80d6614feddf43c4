"""The README's jobs, as they are written, stopped and resumed on two ranks."""

import re

import numpy as np
import soundfile
import torch

from tests.processes import ROOT, torchrun

BLOCKS = re.findall(r"(?s)```py(?:thon)?\n(.*?)```", (ROOT / "README.md").read_text("utf-8"))
_, ONE_LINE, JOB, SPEECH, TEXT = BLOCKS

# One pair of processes runs a job whole, then stops it in its second epoch, then resumes it.
THRICE = """
import os, sys, torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

class Stop(Exception): ...

def count(*_):
    global steps
    if steps == stop_at:
        raise Stop
    steps += 1

register_optimizer_step_pre_hook(count)
torch.distributed.init_process_group("gloo")
torch.distributed.init_process_group = lambda *_, **__: None
job, start = open("job.py").read(), os.getcwd()
for folder, stop_at in [("whole", None), ("resumed", int(sys.argv[1])), ("resumed", None)]:
    os.chdir(os.path.join(start, folder))
    steps, names = 0, {"__name__": "__main__"}
    try:
        exec(job, names)
        torch.save((steps, names["model"].state_dict()), f"rank{os.environ['RANK']}.pt")
    except Stop:
        pass
    torch.distributed.barrier()
"""

TEXT_DATA = """
from pathlib import Path
import datasets, torch, transformers
import padcollate as pc
from tests.huggingface.tiny_models import tiny_model, tiny_tokenizer

tokenizer, model = tiny_tokenizer(), tiny_model("llama")
rows = [[5 + (n + i) % 20 for i in range(10 + n % 40)] for n in range(837)]
table, held_out = (datasets.Dataset.from_dict({"input_ids": r}) for r in (rows[37:], rows[:37]))
"""


def run_thrice(job, folder, stop_at):
    """What the job printed. Stopped and resumed, it must end with the same weights."""
    (folder / "job.py").write_text(job)
    (folder / "thrice.py").write_text(THRICE)
    for name in ("whole", "resumed"):
        (folder / name).mkdir()
    printed = torchrun("thrice.py", stop_at, cwd=folder).stdout
    all_steps, wanted = torch.load(folder / "whole/rank0.pt")
    later_steps, found = torch.load(folder / "resumed/rank1.pt")
    assert later_steps == all_steps - stop_at > 0
    torch.testing.assert_close(found, wanted)
    return printed


def replaced(text, changes):
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    return text


def test_the_first_job(tmp_path):
    assert ONE_LINE in JOB
    assert run_thrice(JOB, tmp_path, 7).count("50 of 50 right") == 4


def test_the_speech_job(tmp_path):
    for n in range(60):
        tone = np.sin(np.arange(16_000 + 1600 * n) * (0.1 + n % 2))
        soundfile.write(tmp_path / f"{n}.wav", 0.3 * tone, 16_000)
    rows = [f"{n}.wav,{n % 2}\n" for n in range(60)]
    (tmp_path / "train.csv").write_text("path,label\n" + "".join(rows))
    pairs = '((batch["audio"], batch["label"]) for batch in test_loader)'
    changes = {
        ONE_LINE: SPEECH.replace("train.csv", "../train.csv"),
        "for (clips, labels), weight in step:": "for batch, weight in step:",
        "clips), labels) * weight": 'batch["audio"]), batch["label"]) * weight',
        "held_out, pc.Pad(dim=-1)": "corpus.select(range(37)), rules",
        "in test_loader:": f"in {pairs}:",
    }
    assert run_thrice(replaced(JOB, changes), tmp_path, 4).count("37 of 37 right") == 4


def test_the_text_job(tmp_path):
    losses = re.findall(r"'eval_loss': ([\d.]+)", run_thrice(TEXT_DATA + TEXT, tmp_path, 10))
    assert len(losses) == 4
    np.testing.assert_allclose(list(map(float, losses)), float(losses[0]), rtol=1e-5)
