"""Small trainers with the mixin, on one rank or on several."""

import os

import datasets
import numpy as np
import torch
import transformers as hf
from accelerate.state import AcceleratorState

import padcollate as pc
from tests.huggingface.tiny_models import tiny_model, tiny_tokenizer
from tests.processes import on_ranks

# Each row starts with a token of its own.
LENGTHS = np.random.default_rng(0).integers(3, 30, 37).tolist()
ROWS = [[4 + (start + 7 * i) % 60 for i in range(n)] for start, n in enumerate(LENGTHS)]
TOKENIZER = tiny_tokenizer(eos_token="3")
NO_DROPOUT = {
    "gpt2": dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
    "bert": dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], 0.0),
    "t5": {"dropout_rate": 0.0, "num_decoder_layers": 1},
}
# The model, and a sample's labels.
HEADS = {
    "causal": (("llama",), {}, lambda row: [-100, -100, *row[2:]]),
    "gpt2": (("gpt2",), {}, lambda row: row),
    "t5": (("t5", "ForSeq2SeqLM"), {}, lambda row: row[::2]),
    "tags": (("bert", "ForTokenClassification"), {}, lambda row: [n % 2 for n in row]),
    "classes": (("bert", "ForSequenceClassification"), {}, lambda row: row[0] % 2),
    "scores": (("llama", "ForSequenceClassification"), {"num_labels": 1}, lambda row: row[0] / 64),
}


class Trainer(pc.TrainerMixin, hf.Trainer): ...


def model_and_table(head):
    kind, options, labels = HEADS[head]
    model = tiny_model(*kind, num_hidden_layers=1, **options, **NO_DROPOUT.get(kind[0], {}))
    rows = [{"input_ids": row, "labels": labels(row), "text": "unused"} for row in ROWS]
    return model, datasets.Dataset.from_list(rows)


def arguments(folder, kind=hf.TrainingArguments, **options):
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "bf16": False}
    return kind(str(folder), **quiet | options)


def trainer_for(head, folder, batching, *, kind=Trainer, parts=None, **options):
    model, table = model_and_table(head)
    padding_free = "capacity" in str(batching)
    collate = pc.TransformersCollate(TOKENIZER, model=model, padding_free=padding_free)
    given = {"data_collator": collate, "train_dataset": table, "eval_dataset": table}
    return kind(model, arguments(folder, **options), batching=batching, **given | (parts or {}))


def mean_loss(head, model):
    """One sample at a time, with no collator."""
    total = count = 0
    for row in ROWS:
        labels = torch.tensor([HEADS[head][2](row)])
        counted = labels[:, 1:] if head in ("causal", "gpt2") else labels
        total += model(torch.tensor([row]), labels=labels).loss * (counted != -100).sum()
        count += (counted != -100).sum()
    return total / count


def watched(model):
    """A list that gets the input ids of each training batch."""
    seen = []

    def record(module, _, batch):
        if module.training:
            seen.append(batch["input_ids"].clone())

    model.register_forward_pre_hook(record, with_kwargs=True)
    return seen


def in_job(ranks, work, *given):
    """What `work(*given)` returns on each rank."""
    return [work(*given)] if ranks == 1 else on_ranks(ranks, _as_launched, ranks, work, given)


def _as_launched(rank, ranks, work, given):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks), OMP_NUM_THREADS="1")
    AcceleratorState._reset_state(reset_partial_state=True)
    return work(*given)
