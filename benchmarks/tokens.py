"""`TransformersCollate` against the stock collators."""

import time
from typing import Any

import datasets
import numpy as np
import pyarrow
import torch
import transformers

import padcollate as pc
from benchmarks import report
from benchmarks.measure import OURS, race
from benchmarks.samples import padding_tokenizer

_STOCK = "stock"


def _row(work: str, times: dict[str, float], least: float) -> None:
    ratio = report.ratio(times[_STOCK] / times[OURS])
    report.row(work, report.seconds(times[OURS]), ratio, report.faster(times, _STOCK, least))


def _varlen(module: Any, *tensors: Any, cu_seq_lens_q: Any, max_length_q: int, **_: Any) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = (tensor[0].transpose(0, 1) for tensor in tensors[:3])
    bounds = (cu_seq_lens_q, cu_seq_lens_q, max_length_q, max_length_q)
    return varlen_attn(query, key, value, *bounds, window_size=(-1, 0))[None], None


def _training(collates: dict[str, Any], samples: list[Any]) -> None:
    transformers.AttentionInterface.register("varlen", _varlen)
    config = transformers.LlamaConfig(
        hidden_size=768, intermediate_size=2048, num_hidden_layers=12, num_attention_heads=12
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="varlen")
    model = model.to("cuda", torch.bfloat16)

    def steps(collate: Any) -> None:
        for batch in pc.prefetch(map(collate, [samples] * 10), "cuda"):
            model(**{**batch, "use_cache": False}).loss.backward()
        torch.cuda.synchronize()

    times = race({name: lambda c=c: steps(c) for name, c in collates.items()}, rounds=5)
    _row("Ten training steps of a 12-layer Llama on a GPU", times, 1)


def run() -> None:
    report.table("transformers", "Work", "Time", "vs the stock collator", "Target")
    random, tokenizer = np.random.default_rng(0), padding_tokenizer()
    rows = [random.integers(30_000, size=n).tolist() for n in random.integers(20, 901, 32)]
    samples = [{"input_ids": r, "attention_mask": [1] * len(r), "labels": r[:]} for r in rows]
    config = transformers.LlamaConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    model = transformers.AutoModelForCausalLM.from_config(config)
    flattening = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    for work, padding_free, stock, least in (
        ("Padding 32 samples", False, transformers.DataCollatorForSeq2Seq(tokenizer), 9),
        ("The same, padding-free", True, flattening, 5),
    ):
        ours = pc.TransformersCollate(tokenizer, model=model, padding_free=padding_free)
        collates = {OURS: ours, _STOCK: stock}
        _row(work, race({name: lambda c=c: c(samples) for name, c in collates.items()}), least)

    bert = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    unlabelled = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in rows]
    masking = {
        OURS: pc.TransformersCollate(bert, labels="mlm"),
        _STOCK: transformers.DataCollatorForLanguageModeling(bert),
    }
    times = race({name: lambda c=c: c(unlabelled) for name, c in masking.items()})
    _row("The same, masked for BERT", times, 5)

    arrays = [{key: np.array(row) for key, row in sample.items()} for sample in samples]
    padding, plain = pc.TransformersCollate(tokenizer, model=model), pc.Collate()
    times = race({OURS: lambda: padding(arrays), "plain": lambda: plain(arrays)})
    share = report.ratio(times[OURS] / times["plain"])
    work = f"Padding NumPy rows, in {share} the time of `Collate()`"
    report.row(work, report.seconds(times[OURS]), "", "")

    ends = np.cumsum([0, *random.integers(20, 100, 10**6)], dtype=np.int32)
    ids = pyarrow.ListArray.from_arrays(ends, np.ones(ends[-1], np.int32))
    table = datasets.Dataset(pyarrow.table({"input_ids": ids}), fingerprint="made-up").shuffle(0)
    start = time.perf_counter()
    pc.make_loader(table, lengths="input_ids", capacity=4096)
    taken = time.perf_counter() - start
    work = "Measuring a shuffled table of a million rows, and making its loader"
    report.row(work, report.seconds(taken), "", report.verdict("1 s", taken < 1))
    if torch.cuda.is_available():
        _training(collates, samples)
    else:
        print("\nTraining is skipped: it needs a CUDA GPU, and torch sees none.")
