"""Train one small model on spoken digits, fed by hand and by padcollate."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

import padcollate as pc
from benchmarks import data, report
from benchmarks.audio import HandWritten
from benchmarks.measure import OURS
from benchmarks.samples import DIGITS

_EPOCHS = 25
_SEEDS = (0, 1, 2)
_BATCH = 32
_TEST_TAKES = 5


class _Model(nn.Module):
    """Padding is masked after every layer, so that only the batches differ between pipelines."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Conv1d(width, 64, 5, padding=2 * step, dilation=step)
            for width, step in ((DIGITS["n_mels"], 1), (64, 2), (64, 4))
        )
        self.out = nn.Linear(64, 10)

    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        mask = (torch.arange(features.shape[-1]) < lengths[:, None])[:, None]
        hidden = features * mask
        hidden = (hidden - hidden.sum(-1, keepdim=True) / lengths[:, None, None]) * mask / 3
        for layer in self.layers:
            hidden = layer(hidden).relu() * mask
        return self.out(hidden.amax(-1))


def _digit(path: Path | str) -> int:
    return int(Path(path).name[0])


def _by_hand(paths: list[Path], seed: int) -> DataLoader[Any]:
    def collate(samples: list[tuple[Tensor, int]]) -> tuple[Tensor, Tensor, Tensor]:
        padded, lengths = HandWritten.collate([features for features, _ in samples])
        return padded.transpose(1, 2), lengths, torch.tensor([label for _, label in samples])

    dataset = torch.utils.data.StackDataset(HandWritten(DIGITS, paths), list(map(_digit, paths)))
    generator = torch.Generator().manual_seed(seed)
    return DataLoader(dataset, _BATCH, shuffle=True, collate_fn=collate, generator=generator)


def _by_padcollate(paths: list[Path], seed: int) -> DataLoader[Any]:
    files = pc.audio.AudioFiles(paths, mono=True)
    features = pc.Collate(pc.audio.PadFeatures(pc.audio.LogMel(**DIGITS)))

    def collate(samples: list[tuple[Any, int]]) -> tuple[Tensor, ...]:
        clips, labels = features(samples)
        return *clips["audio"], labels

    dataset = torch.utils.data.StackDataset(files, list(map(_digit, paths)))
    return pc.make_loader(
        dataset, collate, batch_size=_BATCH, lengths=files.lengths, shuffle=True, seed=seed
    )


class _Run:
    def __init__(self, feed: Callable[[list[Path], int], DataLoader[Any]], seed: int) -> None:
        held_out = {p for p in data.fsdd() if int(p.stem.rpartition("_")[2]) < _TEST_TAKES}
        self.train = feed([path for path in data.fsdd() if path not in held_out], seed)
        self.test = feed(sorted(held_out), seed)
        torch.manual_seed(seed)
        self.model = _Model()
        self.optimizer = torch.optim.Adam(self.model.parameters())
        steps = _EPOCHS * len(self.train)
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 3e-3, total_steps=steps)

    def epoch(self) -> float:
        start = time.perf_counter()
        for features, lengths, labels in self.train:
            self.optimizer.zero_grad()
            nn.functional.cross_entropy(self.model(features, lengths), labels).backward()
            self.optimizer.step()
            self.schedule.step()
        return time.perf_counter() - start

    @torch.no_grad()
    def accuracy(self) -> float:
        hits = [
            self.model(features, lengths).argmax(1) == labels
            for features, lengths, labels in self.test
        ]
        return float(torch.cat(hits).float().mean())


def run() -> None:
    feeds = {"by hand": _by_hand, OURS: _by_padcollate}
    times: dict[str, list[float]] = {name: [] for name in feeds}
    scores: dict[str, list[float]] = {name: [] for name in feeds}
    for seed in _SEEDS:
        runs = {name: _Run(feed, seed) for name, feed in feeds.items()}
        for _ in range(_EPOCHS):
            for name, training in runs.items():
                times[name].append(training.epoch())
        for name, training in runs.items():
            scores[name].append(training.accuracy())
    report.table("Training on FSDD", "Pipeline", "Epoch", "Test accuracy, three seeds", "Target")
    epoch = {name: statistics.median(taken) for name, taken in times.items()}
    speed = epoch["by hand"] / epoch[OURS]
    spread = max(max(found) - min(found) for found in scores.values())
    gap = abs(statistics.mean(scores[OURS]) - statistics.mean(scores["by hand"]))
    verdicts = [
        report.verdict("1.5x", speed >= 1.5),
        report.verdict("accuracy within the spread", gap <= spread),
    ]
    for name in feeds:
        ours = name == OURS
        taken = report.seconds(epoch[name]) + (f", {report.ratio(speed)} faster" if ours else "")
        accuracy = ", ".join(f"{score:.1%}" for score in scores[name])
        report.row(name, taken, accuracy, "; ".join(verdicts) if ours else "")
