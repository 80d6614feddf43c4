"""Reading and collating together, through a DataLoader with no workers."""

import math
import re
import tempfile
import timeit
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow
import scipy.sparse
import skimage.data
import torch
import transformers
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset, default_collate

import padcollate as pc
from benchmarks import report
from benchmarks.measure import OURS, footprint, race
from benchmarks.report import LIMIT
from benchmarks.samples import padding_tokenizer

_BASELINE = "the baseline"
_FORMATS = {f'`with_format("{name}")`': name for name in ("torch", "numpy")}
_PEERS = (_BASELINE, *_FORMATS)
# An epoch has at most this many batches, and for a slow contender only as many as take this long.
_BATCHES, _EPOCH_SECONDS = 200, 0.3
_TOKEN_ROWS = 10_000

# Makes the work of reading these batches.
Epoch = Callable[[list[list[int]]], Callable[[], Any]]


def _batches(rows: int, size: int, count: int = _BATCHES) -> list[list[int]]:
    return np.random.default_rng(1).integers(rows, size=(count, size)).tolist()


def _epoch(dataset: Any, collate: Any, batches: list[list[int]]) -> Callable[[], Any]:
    loader = DataLoader(dataset, batch_sampler=batches, collate_fn=collate)
    return lambda: deque(loader, maxlen=0)


def _tensors(batch: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)]


def _row(work: str, source: Any, collate: Any, size: int, baseline: Epoch, least: float) -> None:
    batches, dataset = _batches(len(source), size), pc.Columnar(source)
    output = _tensors(collate(dataset.__getitems__(batches[0])))
    plain = next(iter(DataLoader(source, batch_sampler=batches, collate_fn=collate)))
    assert all(torch.equal(*pair) for pair in zip(output, _tensors(plain), strict=True))
    output = [tensor.clone() for tensor in output]
    epochs: dict[str, Epoch] = {
        OURS: partial(_epoch, dataset, collate),
        _BASELINE: baseline,
        LIMIT: lambda some: lambda: deque(([t.clone() for t in output] for _ in some), maxlen=0),
    }
    if isinstance(source, datasets.Dataset):
        for peer, name in _FORMATS.items():
            epochs[peer] = partial(_epoch, source.with_format(name), collate)
    counts = {name: _batches_in_an_epoch(epoch, batches) for name, epoch in epochs.items()}
    works = {name: epoch(batches[: counts[name]]) for name, epoch in epochs.items()}
    times = {name: taken / counts[name] for name, taken in race(works, rounds=7).items()}
    report.speed_row(work, times, _PEERS, report.faster(times, _BASELINE, least))


def _batches_in_an_epoch(epoch: Epoch, batches: list[list[int]]) -> int:
    one = timeit.timeit(epoch(batches[:1]), number=1)
    return min(len(batches), math.ceil(_EPOCH_SECONDS / one))


def on_disk(table: datasets.Dataset, folder: Path) -> datasets.Dataset:
    table.save_to_disk(folder)
    return datasets.load_from_disk(folder).shuffle(0)


def token_table(rows: int) -> datasets.Dataset:
    """With the types that a tokenizer's `map` gives."""
    random = np.random.default_rng(0)
    ends = np.cumsum([0, *random.integers(20, 901, rows)], dtype=np.int32)
    ids = random.integers(30_000, size=ends[-1], dtype=np.int32)
    values = {"input_ids": ids, "attention_mask": np.ones_like(ids, np.int8)}
    values["labels"] = ids.astype(np.int64)
    columns = {name: pyarrow.ListArray.from_arrays(ends, flat) for name, flat in values.items()}
    return datasets.Dataset(pyarrow.table(columns), fingerprint="made-up")


def transformers_collate(**options: Any) -> pc.TransformersCollate:
    config = transformers.LlamaConfig(hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    model = transformers.AutoModelForCausalLM.from_config(config)
    return pc.TransformersCollate(padding_tokenizer(), model=model, **options)


def _tokens(table: datasets.Dataset) -> None:
    padding = transformers.DataCollatorForSeq2Seq(padding_tokenizer())
    flattening = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    for work, padding_free, stock, least in (
        ("32 rows of 20-900 tokens", False, padding, 25),
        ("The same, padding-free", True, flattening, 15),
    ):
        collate = transformers_collate(padding_free=padding_free)
        _row(work, table, collate, 32, partial(_epoch, table, stock), least)


def _orb(folder: Path) -> None:
    names = ("astronaut", "camera", "coffee", "chelsea", "rocket", "brick")
    pictures, orb = [getattr(skimage.data, name)() for name in names], pc.vision.OrbFeatures()

    def features(row: dict[str, int]) -> dict[str, Any]:
        number, shift = row["number"] % len(pictures), row["number"] // len(pictures)
        return orb(pictures[number][shift:, shift:])

    numbers = datasets.Dataset.from_dict({"number": range(240)})
    table = on_disk(numbers.map(features, remove_columns="number", new_fingerprint="orb"), folder)
    rules = {
        "descriptors": pc.Pad(shape=(None, 32), dtype=torch.uint8),
        "keypoints": pc.Pad(shape=(None, 2)),
    }
    collate = pc.Collate(rules)
    work = "32 images' ORB descriptors and keypoints"
    _row(work, table, collate, 32, partial(_epoch, table, collate), 60)


def _in_memory() -> None:
    pairs = TensorDataset(torch.randn(100_000, 16), torch.arange(100_000))
    work = "256 `([16], int)` from a `TensorDataset`"
    _row(work, pairs, pc.default_collate, 256, partial(_epoch, pairs, default_collate), 10)

    matrix = scipy.sparse.random(5000, 25_000, 0.004, "csr", np.float32, np.random.default_rng(0))

    def by_hand(batches: list[list[int]]) -> Callable[[], Any]:
        return lambda: deque((matrix[rows].toarray() for rows in batches), maxlen=0)

    work = "64 sparse rows of 25,000 columns"
    _row(work, pc.SparseRows(matrix), pc.Collate("stack"), 64, by_hand, 0.8)


def own_megabytes() -> float:
    """Without the pages of mapped files, which the system shares and can take back."""
    found = re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 / 1e6


def _reading(folder: Path) -> Callable[[], float]:
    table, collate = datasets.load_from_disk(folder).shuffle(0), transformers_collate()
    batches = _batches(len(table), 32, 2000)

    def work() -> float:
        before, dataset = own_megabytes(), pc.Columnar(table)
        _epoch(dataset, collate, batches)()
        return own_megabytes() - before

    return work


def _growth(small: Path, large: Path) -> None:
    collate, works = transformers_collate(), {}
    for folder in (small, large):
        table = datasets.load_from_disk(folder).shuffle(0)
        works[folder.name] = _epoch(pc.Columnar(table), collate, _batches(len(table), 32))
    times = race(works)
    report.table("A larger table", "Rows", "Time for a batch", "Added memory")
    for folder in (small, large):
        megabytes = footprint(_reading, folder)[2]
        report.row(
            folder.name, report.seconds(times[folder.name] / _BATCHES), f"{megabytes:.1f} MB"
        )


def run() -> None:
    datasets.disable_progress_bars()
    report.speed_table("Reading whole batches", _PEERS)
    with tempfile.TemporaryDirectory() as temporary:
        small, large = (Path(temporary, f"{rows:,}") for rows in (_TOKEN_ROWS, 10 * _TOKEN_ROWS))
        _tokens(on_disk(token_table(_TOKEN_ROWS), small))
        _orb(Path(temporary, "orb"))
        _in_memory()
        on_disk(token_table(10 * _TOKEN_ROWS), large)
        _growth(small, large)
