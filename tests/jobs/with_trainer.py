"""The manual's Trainer recipes, unbroken and resumed in the second epoch."""

import json
import sys
from pathlib import Path

import datasets
import torch
import transformers

import padcollate as pc
from tests.huggingface.tiny_models import tiny_model, tiny_tokenizer
from tests.processes import ROOT, recipe

for_table = recipe("transformers.md", "class PackingTrainer")
manual = json.loads((ROOT / "tests" / "stored" / "0.3.0" / "manual-0.3.0.json").read_text())
(released,) = [code for _, code in manual["transformers.md"] if "class SetEpoch" in code]
rows = [[4 + (start + i) % 60 for i in range(3 + start % 20)] for start in range(60)]
table = datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})


def train(code, checkpoint=None):
    model = tiny_model("gpt2")
    collate = pc.TransformersCollate(tiny_tokenizer(), model=model, padding_free=True)
    names = {"pc": pc, "transformers": transformers, "table": table, "collate": collate}
    exec(code, names)
    steps = names["loader"].stats().batches // int(sys.argv[2]) + 1
    arguments = transformers.TrainingArguments(
        sys.argv[1], use_cpu=True, save_steps=steps, learning_rate=0.01, report_to=[]
    )
    callbacks = [names["SetEpoch"]] if "SetEpoch" in names else []
    trainer = names["PackingTrainer"](model, arguments, train_dataset=table, callbacks=callbacks)
    trainer.train(checkpoint and str(Path(sys.argv[1], f"checkpoint-{steps}")))
    return model.state_dict()


unbroken = train(for_table)
assert not torch.equal(unbroken["lm_head.weight"], tiny_model("gpt2").lm_head.weight)
unprepared = for_table.replace("self.accelerator.prepare(loader)", "loader")
for code in (for_table, released, unprepared):
    torch.testing.assert_close(train(code, True), unbroken, rtol=0, atol=0)


def train_from_stream(checkpoint=None, workers=0):
    """The weights, and the documents of each batch. Rank 0 has all the long documents."""
    model = tiny_model("gpt2")
    collate = pc.TransformersCollate(tiny_tokenizer(), model=model, padding_free=True)
    uneven = [[4 + n] * (3 if n % 2 else 30) for n in range(24)]
    source = [{"input_ids": row, "labels": row} for row in uneven]
    names = {"pc": pc, "transformers": transformers, "table": source, "collate": collate}
    exec(recipe("transformers.md", "class StreamTrainer"), names)
    names["batches"].num_workers = workers
    seen = []
    model.register_forward_pre_hook(
        lambda _, __, batch: seen.append(batch["input_ids"].unique().tolist()), with_kwargs=True
    )
    folder = Path(sys.argv[1], "stream")
    options = {"max_steps": 9, "save_steps": 5, "gradient_accumulation_steps": 2}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, learning_rate=0.01, **options)
    names["StreamTrainer"](model, arguments).train(checkpoint and str(folder / "checkpoint-5"))
    return model.state_dict(), seen


(unbroken, seen), (resumed, rest) = train_from_stream(), train_from_stream(True)
torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
assert (len(seen), rest) == (18, seen[10:])
shares = [seen] * int(sys.argv[2])
if len(shares) > 1:
    torch.distributed.all_gather_object(shares, seen)
first_pass = [batch for step in zip(*shares) for batch in step][:7]
assert sorted(token for batch in first_pass for token in batch) == list(range(4, 28)), first_pass

_, with_workers = train_from_stream(True, workers=2)
shares = [seen[:10] + with_workers] * int(sys.argv[2])
if len(shares) > 1:
    torch.distributed.all_gather_object(shares, seen[:10] + with_workers)
batches = [batch for step in zip(*shares) for batch in step]
# The checkpoint is from the middle of an epoch. It has 7 batches, and on two ranks a copy.
start = 7 if len(shares) == 1 else 16
tokens = [token for batch in batches[start:] for token in batch]
assert sorted(tokens[:24]) == list(range(4, 28)), batches
