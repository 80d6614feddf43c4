"""What `even_steps` adds to a step, and what it costs to resume a streaming table."""

import functools
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
import torch.distributed as dist
import transformers

import padcollate as pc
from benchmarks import data, report
from benchmarks.measure import race

_STEPS, _ROUNDS = 300, 31
_BUFFER = 2_000


def _time_steps(rank: int, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    store = dist.FileStore(str(Path(folder, "store")), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    flag, batch = torch.zeros(1), pc.Pad()([torch.ones(512, dtype=torch.int64)] * 8)
    works = {
        "all_reduce": lambda: [dist.all_reduce(flag) for _ in range(_STEPS)],
        "even": lambda: list(pc.even_steps([batch] * _STEPS)),
        "uneven": lambda: list(pc.even_steps([batch] * 2 * _STEPS * rank)),
    }
    stream = pc.BucketStream(range(2 * 32 * _STEPS), lambda _: 1, batch_size=32)
    works["stream"] = lambda: list(pc.make_loader(stream, len))
    # Not `race`, which would choose other numbers of calls on each rank.
    times: dict[str, list[float]] = {name: [] for name in works}
    for _, (name, work) in itertools.product(range(_ROUNDS), works.items()):
        start = time.perf_counter()
        work()
        times[name].append((time.perf_counter() - start) / _STEPS)
    medians = {name: statistics.median(taken) for name, taken in times.items()}
    Path(folder, f"{rank}.json").write_text(json.dumps(medians))
    dist.destroy_process_group()


def _steps() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        multiprocessing.get_context("spawn").Pool(2) as pool,
    ):
        pool.map(functools.partial(_time_steps, folder=folder), range(2), chunksize=1)
        times = json.loads(Path(folder, "0.json").read_text())
    report.table("even_steps on 2 ranks", "A step", "Time", "Time / one `all_reduce`", "Target")
    works = {"even": "Both ranks have data", "uneven": "One gets a batch of 32 kB"}
    for name, work in (works | {"stream": "A stream's loader, with its batching"}).items():
        share = times[name] / times["all_reduce"]
        target = report.verdict("1.5x", share <= 1.5) if name == "even" else ""
        report.row(work, report.seconds(times[name]), report.ratio(share), target)


def _write_shards(folder: str) -> list[str]:
    """60,000 documents of made-up words, with the lengths of Wikipedia's."""
    random = np.random.default_rng(0)
    words = np.array(["the", "of", "river", "built", "in", "1907", "and", "northern", "was"])
    lengths = data.tokens(data.TOKEN_SETS["Wikipedia"][0])[:60_000]
    files = [str(Path(folder, f"{number}.jsonl")) for number in range(8)]
    for file, part in zip(files, np.array_split(lengths, 8)):
        rows = [json.dumps({"text": " ".join(random.choice(words, n))}) for n in part]
        Path(file).write_text("\n".join(rows))
    return files


def _resume(stream: Any, state: dict[str, Any]) -> None:
    batches = iter(stream)
    batches.load_state_dict(state)
    next(batches)


def _states(stream: Any) -> list[dict[str, Any]]:
    batches, states, documents = iter(stream), [], set()
    for wanted in (5_000, 50_000):
        while len(documents) < wanted:
            documents.update(row["number"] for row in next(batches))
        states.append(batches.state_dict())
    return states


def _resume_row(work: str, stream: Any, states: list[dict[str, Any]]) -> None:
    resumes = {str(n): functools.partial(_resume, stream, state) for n, state in enumerate(states)}
    early, late = race(resumes, rounds=3).values()
    target = report.verdict("2x", late <= 2 * early)
    report.row(
        work, report.seconds(early), report.seconds(late), report.ratio(late / early), target
    )


def _resuming() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    kinds = {
        "`BucketStream`": functools.partial(pc.BucketStream, budget=8192),
        "`PackingStream`": functools.partial(pc.PackingStream, capacity=2048),
        "With `split=True`": functools.partial(pc.PackingStream, capacity=2048, split=True),
    }
    report.table("Resuming", "Stream", "After 5,000", "After 50,000", "Ratio", "Target")
    with tempfile.TemporaryDirectory() as folder:
        options = {"split": "train", "streaming": True, "cache_dir": folder}
        texts = datasets.load_dataset("json", data_files=_write_shards(folder), **options)
        known = tokenizer(list(texts["text"])).input_ids

        def tokenize(rows: Any, number: Any) -> dict[str, Any]:
            return {"ids": tokenizer(rows["text"]).input_ids, "number": number}

        def look_up(rows: Any, number: Any) -> dict[str, Any]:
            """The same at no cost, for reaching the states."""
            ids = [known[n] for n in number] if isinstance(number, list) else known[number]
            return {"ids": ids, "number": number}

        for batched, (name, kind) in itertools.product((False, True), kinds.items()):
            real, quick = (
                kind(
                    texts.map(function, with_indices=True, batched=batched),
                    lambda row: len(row["ids"]),
                    buffer_size=_BUFFER,
                    shard=False,
                )
                for function in (tokenize, look_up)
            )
            _resume_row(name + ", mapped in batches" * batched, real, _states(quick))


def run() -> None:
    _steps()
    _resuming()
