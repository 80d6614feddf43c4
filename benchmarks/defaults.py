"""The obvious code, with default settings: small batches, and epochs of `make_loader`."""

import tempfile
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import scipy.sparse
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, TensorDataset, default_collate

import padcollate as pc
from benchmarks import report
from benchmarks.columnar import on_disk, own_megabytes, token_table, transformers_collate
from benchmarks.measure import OURS, footprint, race
from benchmarks.samples import padding_tokenizer

_PEER = "the peer"


def _row(work: str, ours: Callable[[], Any], peer: Callable[[], Any], rounds: int) -> None:
    times = race({OURS: ours, _PEER: peer}, rounds)
    report.row(work, report.seconds(times[OURS]), report.ratio(times[_PEER] / times[OURS]))


def _epoch(loader: Iterable[Any]) -> Callable[[], Any]:
    return lambda: deque(loader, maxlen=0)


def token_dicts() -> list[dict[str, Any]]:
    sizes = np.random.default_rng(0).integers(20, 200, 8).tolist()
    ids = [torch.randint(30_000, (size,)) for size in sizes]
    return [{"input_ids": x, "attention_mask": torch.ones_like(x), "label": 1} for x in ids]


def by_hand(samples: list[dict[str, Any]]) -> dict[str, Any]:
    batch: dict[str, Any] = {}
    for key in ("input_ids", "attention_mask"):
        values = [sample[key] for sample in samples]
        lengths = torch.tensor([len(value) for value in values])
        batch[key] = pad_sequence(values, batch_first=True), lengths
    return batch | {"label": torch.tensor([sample["label"] for sample in samples])}


def _small_batches() -> None:
    dicts, collate = token_dicts(), pc.Collate()
    assert all(map(torch.equal, tree_leaves(collate(dicts)), tree_leaves(by_hand(dicts))))
    work = "`Collate()` on 8 dicts of two token tensors and a label, against `pad_sequence`"
    _row(work, lambda: collate(dicts), lambda: by_hand(dicts), 61)
    pairs = [(torch.randn(16), label) for label in range(8)]
    work = "`default_collate` on 8 `([16], int)`, against torch's"
    _row(work, lambda: pc.default_collate(pairs), lambda: default_collate(pairs), 61)


def _table(table: datasets.Dataset) -> None:
    stock = transformers.DataCollatorForSeq2Seq(padding_tokenizer())
    peer = _epoch(DataLoader(table, 32, shuffle=True, collate_fn=stock))
    for name, collate in (("Collate()", None), ("TransformersCollate", transformers_collate())):
        loader = pc.make_loader(table, collate, batch_size=32, shuffle=True)
        work = f"A table of 20-900 tokens a row with `{name}`, against `DataCollatorForSeq2Seq`"
        _row(work, _epoch(loader), peer, 5)


def _in_memory() -> None:
    pairs = TensorDataset(torch.randn(50_000, 16), torch.arange(50_000))
    ours = pc.make_loader(pairs, batch_size=256, shuffle=True)
    peer = DataLoader(pairs, 256, shuffle=True)
    _row("A `TensorDataset` in batches of 256, against `DataLoader`", _epoch(ours), _epoch(peer), 9)

    random = np.random.default_rng(0)
    matrix = scipy.sparse.random(5000, 25_000, 0.004, "csr", np.float32, random)
    ours = pc.make_loader(pc.SparseRows(matrix), "stack", batch_size=64, shuffle=True)

    def with_scipy() -> None:
        order = random.permutation(5000)
        for start in range(0, 5000, 64):
            torch.from_numpy(matrix[order[start : start + 64]].toarray())

    _row(
        "Sparse rows of 25,000 columns in batches of 64, against SciPy",
        _epoch(ours),
        with_scipy,
        15,
    )


def _reading(folder: Path) -> Callable[[], float]:
    table = datasets.load_from_disk(folder)
    next(iter(pc.make_loader(table.take(32), batch_size=32)))  # for the imports

    def work() -> float:
        before, loader = own_megabytes(), pc.make_loader(table, batch_size=32, shuffle=True)
        return max(own_megabytes() for _ in loader) - before

    return work


def run() -> None:
    datasets.disable_progress_bars()
    report.table("Default settings", "Work", "Time", "Speed / the peer's")
    _small_batches()
    _in_memory()
    with tempfile.TemporaryDirectory() as temporary:
        _table(on_disk(token_table(4000), Path(temporary, "timed")))
        report.table("An epoch of a larger table", "Rows", "Added memory")
        for rows in (10_000, 100_000):
            on_disk(token_table(rows), folder := Path(temporary, str(rows)))
            report.row(f"{rows:,}", f"{footprint(_reading, folder)[2]:.1f} MB")
