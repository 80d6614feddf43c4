"""One epoch of a small Llama, under transformers' trainers and in a plain loop."""

import contextlib
import io
import tempfile
from collections.abc import Callable
from typing import Any

import datasets
import numpy as np
import torch
import transformers
import trl

import padcollate as pc
from benchmarks import data, report
from benchmarks.measure import race
from benchmarks.samples import padding_tokenizer

_SAMPLES = 384
_BATCH = 16
_VOCABULARY = 2048
_STOCK, _STOCK_LOOP = "`Trainer`, stock padding", "A plain loop, stock padding"


class _Mixed(pc.TrainerMixin, transformers.Trainer): ...


def _model() -> Any:
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=_VOCABULARY, num_hidden_layers=4, **sizes)
    return transformers.AutoModelForCausalLM.from_config(config)


def _epochs(table: Any, tokens: int, folder: str) -> dict[str, Callable[[], Any]]:
    """Each makes its model, trainer and batches anew, so that setting them up counts too."""
    tokenizer = padding_tokenizer()
    stock = transformers.DataCollatorForSeq2Seq(tokenizer)
    common = {"num_train_epochs": 1, "per_device_train_batch_size": _BATCH, "use_cpu": True}
    common |= {"output_dir": folder, "save_strategy": "no", "disable_tqdm": True}

    def by_trainer(**options: Any) -> None:
        arguments = transformers.TrainingArguments(**common | options)
        transformers.Trainer(_model(), arguments, stock, table).train()

    def by_trl() -> None:
        packing = {"packing": True, "max_length": tokens, "per_device_train_batch_size": 1}
        # As in the others: float32, and no activations computed twice.
        config = trl.SFTConfig(**common | packing, bf16=False, activation_checkpointing=False)
        trl.SFTTrainer(_model(), config, train_dataset=table, processing_class=tokenizer).train()

    def by_mixin(limit: str) -> None:
        model, arguments = _model(), transformers.TrainingArguments(**common)
        collate = pc.TransformersCollate(tokenizer, model=model, padding_free=limit == "capacity")
        _Mixed(model, arguments, collate, table, batching={limit: tokens}).train()

    def by_loop(is_ours: bool) -> None:
        model = _model()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        loader: Any = torch.utils.data.DataLoader(table, _BATCH, shuffle=True, collate_fn=stock)
        if is_ours:
            collate = pc.TransformersCollate(tokenizer, model=model)
            options = {"lengths": "input_ids", "budget": tokens, "shuffle": True}
            loader = pc.make_loader(table, collate, **options)
        for batch in loader:
            optimizer.zero_grad()
            model(**batch, use_cache=False).loss.backward()
            optimizer.step()

    return {
        _STOCK: by_trainer,
        "`group_by_length`": lambda: by_trainer(train_sampling_strategy="group_by_length"),
        "trl's packing": by_trl,
        "`budget`": lambda: by_mixin("budget"),
        "`capacity`": lambda: by_mixin("capacity"),
        _STOCK_LOOP: lambda: by_loop(False),
        "A plain loop, `budget`": lambda: by_loop(True),
    }


def run() -> None:
    lengths = data.tokens(data.TOKEN_SETS["SQuAD"][0])[:_SAMPLES]
    random = np.random.default_rng(0)
    rows = [random.integers(3, _VOCABULARY, length).tolist() for length in lengths]
    table = datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})
    datasets.disable_progress_bars()
    # So many real tokens are in a stock batch, so all take about as many steps.
    tokens = int(round(_BATCH * lengths.mean(), -2))
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        times = race(_epochs(table, tokens, folder), rounds=3)

    title = f"An epoch of a small Llama, at {tokens:,} tokens a step"
    report.table(title, "Batches", "Time", "Share of stock padding's", "Target")
    for name, taken in times.items():
        is_loop = name.startswith("A plain loop")
        share, most = taken / times[_STOCK_LOOP if is_loop else _STOCK], 0.5 if is_loop else 0.6
        target = report.verdict(f"{most}", share <= most) if name.endswith("`budget`") else ""
        report.row(name, report.seconds(taken), f"{share:.2f}", target)
