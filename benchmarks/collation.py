"""Collating in the main process."""

from collections.abc import Callable
from typing import Any

import torch
from lhotse.dataset.collation import collate_matrices, collate_vectors
from speechbrain.dataio.batch import PaddedBatch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate
from transformers import DataCollatorWithPadding, SequenceFeatureExtractor

import padcollate as pc
from benchmarks import report
from benchmarks.measure import OURS, race
from benchmarks.report import LIMIT
from benchmarks.samples import padding_tokenizer, to_pad, to_stack

PEERS = ("torch", "speechbrain", "lhotse", "transformers")


def by_hand(samples: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    tensors = [torch.tensor(s) for s in samples] if isinstance(samples[0], list) else samples
    return pad_sequence(tensors, batch_first=True), torch.tensor([len(s) for s in samples])


def _peers(samples: list[Any]) -> dict[str, Callable[[], Any]]:
    def tensors() -> list[torch.Tensor]:
        return [torch.tensor(s) for s in samples] if isinstance(samples[0], list) else samples

    first = tensors()[0]
    join = collate_vectors if first.ndim == 1 else collate_matrices
    if first.is_floating_point():
        extractor = SequenceFeatureExtractor(first[0].numel(), 16_000, 0.0)
        extractor.model_input_names = ["input_values"]
        arrays = [sample.clone().numpy() for sample in samples]

        def transformers() -> Any:
            return extractor.pad({"input_values": arrays}, return_tensors="pt")
    else:
        collator = DataCollatorWithPadding(padding_tokenizer())

        def transformers() -> Any:
            return collator([{"input_ids": sample} for sample in samples])

    return {
        "torch": lambda: by_hand(samples),
        "speechbrain": lambda: PaddedBatch([{"x": tensor} for tensor in tensors()]),
        "lhotse": lambda: (
            join(tensors(), padding_value=0),
            torch.tensor([len(s) for s in samples]),
        ),
        "transformers": transformers,
    }


def _padding(work: str, samples: list[Any], least: float | None) -> None:
    collate = pc.Collate(pc.Pad(dim=0))
    data, lengths = collate(samples)
    assert all(map(torch.equal, (data, lengths), by_hand(samples)))
    # Cloned from torch's own memory, so that it gains nothing from padcollate's allocation.
    output = data.clone()
    times = race({OURS: lambda: collate(samples), **_peers(samples), LIMIT: output.clone})
    if least is None:
        target = report.verdict("1.2x the limit", times[OURS] <= 1.2 * times[LIMIT])
    else:
        target = report.faster(times, "torch", least)
    report.speed_row(work, times, PEERS, target)


def _stacking(
    work: str, samples: list[Any], collate: Callable[[list[Any]], Any], least: float = 0.8
) -> None:
    output = default_collate(samples)
    assert all(map(torch.equal, collate(samples), output))
    contenders = {OURS: lambda: collate(samples), "torch": lambda: default_collate(samples)}
    times = race({**contenders, LIMIT: lambda: [part.clone() for part in output]})
    report.speed_row(work, times, PEERS, report.faster(times, "torch", least))


def run() -> None:
    report.speed_table("Collating in process", PEERS)
    for (work, batch), least in zip(to_pad().items(), (2, 5, None, None)):
        _padding(work, batch, least)
    for work, batch in to_stack().items():
        _stacking(work, batch, pc.Collate("stack"))
    for (work, batch), least in zip(to_stack().items(), (0.95, 0.8, 0.8)):
        _stacking(work.replace("Stack", "`default_collate`,"), batch, pc.default_collate, least)
