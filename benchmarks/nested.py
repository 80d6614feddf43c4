"""Lists of items and optional fields, and a plug-in beside the built-in rule that it copies."""

import re
from typing import Any

import numpy as np
import torch
from torch import Tensor

import padcollate as pc
from benchmarks import data, report
from benchmarks.measure import OURS, race
from benchmarks.samples import to_pad


def _nested_loop(documents: list[list[Any]]) -> tuple[Tensor, Tensor]:
    longest = max(len(sentence) for document in documents for sentence in document)
    shape = (len(documents), max(map(len, documents)), longest)
    tokens, mask = torch.zeros(shape, dtype=torch.int64), torch.zeros(shape, dtype=torch.bool)
    for row, document in enumerate(documents):
        for number, sentence in enumerate(document):
            tokens[row, number, : len(sentence)] = torch.as_tensor(sentence)
            mask[row, number, : len(sentence)] = True
    return tokens, mask


def _documents(work: str, documents: list[list[Any]]) -> None:
    collate = pc.Collate(pc.Each(pc.Pad()))
    assert all(map(torch.equal, collate(documents).to_dense(), _nested_loop(documents)))
    times = race(
        {
            OURS: lambda: collate(documents),
            "dense": lambda: collate(documents).to_dense(),
            "loop": lambda: _nested_loop(documents),
        }
    )
    ratios = [times["loop"] / times[name] for name in (OURS, "dense")]
    verdict = report.verdict("3x", min(ratios) >= 3)
    report.row(work, report.seconds(times[OURS]), *map(report.ratio, ratios), verdict)


def _documented_pad() -> Any:
    """The plug-in in docs/writing-rules.md, run from that page's own text."""
    page = (data.ROOT / "docs" / "writing-rules.md").read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (block,) = [code for code in blocks if "class MyPad" in code]
    names: dict[str, Any] = {"__name__": __name__}
    exec(
        "from dataclasses import dataclass\nimport padcollate as pc\n"
        + block.partition("\nprint(")[0],
        names,
    )
    return names["MyPad"]


def _plug_in(work: str, samples: list[Any], rule: Any) -> None:
    theirs, ours = pc.Collate(rule), pc.Collate(pc.Pad(dim=0))
    assert all(map(torch.equal, theirs(samples), ours(samples)))
    times = race({"plug-in": lambda: theirs(samples), OURS: lambda: ours(samples)})
    share = times["plug-in"] / times[OURS]
    verdict = report.verdict("1.2x", share <= 1.2)
    report.row(work, report.seconds(times["plug-in"]), report.ratio(share), verdict)


def run() -> None:
    random = np.random.default_rng(0)
    documents = [
        [torch.randint(30_000, (n,)) for n in random.integers(5, 41, count)]
        for count in random.integers(5, 41, 32)
    ]
    title = "`Each(Pad())` on 32 documents of 5-40 sentences"
    report.table(title, "Sentences", "Time", "vs a nested loop", "With `to_dense()`", "Target")
    _documents("Tensors", documents)
    _documents("Lists", [[sentence.tolist() for sentence in found] for found in documents])

    report.table("A plug-in `Pad`", "Work", "Time", "Time / the built-in rule's", "Target")
    rule = _documented_pad()()
    for work, samples in to_pad().items():
        _plug_in(work, samples, rule)
