"""The manual's Trainer recipe, unbroken and resumed in its second epoch."""

import re
import sys
from pathlib import Path

import datasets
import pytest
import torch
import transformers

import padcollate as pc
from tests.huggingface.tiny_models import tiny_model, tiny_tokenizer
from tests.processes import ROOT

page = (ROOT / "docs" / "transformers.md").read_text()
(recipe,) = [code for code in re.findall(r"(?s)```python\n(.*?)```", page) if "class Set" in code]
assert len([line for line in recipe.splitlines() if line.strip()]) <= 10
rows = [[4 + (start + i) % 60 for i in range(3 + start % 20)] for start in range(60)]
table = datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})


def train(checkpoint=None, callback=True):
    model = tiny_model("gpt2")
    collate = pc.TransformersCollate(tiny_tokenizer(), model=model, padding_free=True)
    names = {"pc": pc, "transformers": transformers, "table": table, "collate": collate}
    exec(recipe, names)
    steps = len(names["loader"]) // int(sys.argv[2]) + 1
    arguments = transformers.TrainingArguments(
        sys.argv[1], use_cpu=True, save_steps=steps, learning_rate=0.01, report_to=[]
    )
    trainer = names["PackingTrainer"](
        model, arguments, train_dataset=table, callbacks=[names["SetEpoch"]] * callback
    )
    trainer.train(checkpoint and str(Path(sys.argv[1], f"checkpoint-{steps}")))
    return model.state_dict()


unbroken, resumed = train(), train(True)
torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
assert not torch.equal(unbroken["lm_head.weight"], tiny_model("gpt2").lm_head.weight)
if sys.argv[2] != "1":
    with pytest.warns(UserWarning, match="has not told this sampler its epoch"):
        train(True, callback=False)
