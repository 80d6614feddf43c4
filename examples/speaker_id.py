"""Train a small network to name speakers, from random crops and their log-mel features.

    python examples/speaker_id.py                               # on voices that it makes
    torchrun --nproc-per-node=2 examples/speaker_id.py SOURCE   # on your own, on any ranks

SOURCE is a manifest with a speaker column, a folder that has a folder for each speaker, or a folder
of files with names like 7_SPEAKER_12.wav. A fifth of the clips is held out.
"""

import argparse
import functools
import os
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import torch.distributed as dist
from torch import nn

import padcollate as pc
from padcollate.audio import AudioFiles, LogMel, PadFeatures


def make_voices(folder: Path) -> Path:
    """Buzzes whose pitch and brightness depend on the speaker."""
    random, times = np.random.default_rng(0), np.arange(32_000) / 16_000
    for speaker, take in np.ndindex(4, 30):
        pitch = (110 + 35 * speaker) * random.uniform(0.95, 1.05)
        buzz = sum(
            np.sin(2 * np.pi * k * pitch * times) / k ** (1 + speaker % 2) for k in range(1, 9)
        )
        voice = 0.2 * buzz + random.normal(0, 0.02, len(times))
        (own := folder / f"speaker{speaker}").mkdir(parents=True, exist_ok=True)
        soundfile.write(own / f"{take}.wav", voice[: random.integers(8_000, 32_000)], 16_000)
    return folder


def speaker_of(path: Path) -> str:
    parts = path.parts if len(path.parts) > 1 else path.stem.split("_")[1:-1]
    if not parts:
        raise SystemExit(f"Cannot tell who speaks in {path}. List the speakers in a manifest.")
    if parts[0].lower().startswith(("train", "test")):
        raise SystemExit(f"{parts[0]} looks like a split, not a speaker. Pass one split's folder.")
    return parts[0]


def open_corpus(source: Path) -> AudioFiles:
    options = {"sample_rate": 16_000, "mono": True, "unreadable": "none"}
    if not source.is_dir():
        return AudioFiles(source, **options)
    paths = [Path(path) for path in AudioFiles(source, **options).column("path")]
    # A folder that holds every file, such as recordings/, does not name a speaker.
    top = os.path.commonpath([path.parent for path in paths])
    rows = [{"path": path, "speaker": speaker_of(path.relative_to(top))} for path in paths]
    return AudioFiles(rows, **options)


def to_pair(speakers: dict[str, int], clip: dict[str, Any]) -> tuple[torch.Tensor, int]:
    return clip["audio"], speakers[clip["speaker"]]


class Network(nn.Module):
    def __init__(self, speakers: int) -> None:
        super().__init__()
        self.frames = nn.Sequential(nn.Conv1d(40, 96, 5, padding=2), nn.ReLU())
        self.frames.extend([nn.Conv1d(96, 96, 1), nn.ReLU()])
        self.head = nn.Linear(96, speakers)

    def forward(self, features: pc.PaddedBatch) -> torch.Tensor:
        real = features.mask()[:, None]
        # Zeros on the padding are what the convolution would see beyond a clip that came alone.
        frames = self.frames((features.data / 5 + 1) * real) * real
        return self.head(frames.sum(-1) / features.lengths.clamp(min=1)[:, None])


def train_epoch(model: nn.Module, optimizer: Any, loader: Any) -> None:
    # A batch of unreadable files is None. Its rank must still join in, with a loss of zero.
    nothing = loader.collate_fn([(torch.zeros(1600), 0)]), 0
    for step in pc.accumulate(loader):
        optimizer.zero_grad()
        for pair in step:
            (features, labels), weight = nothing if pair[0] is None else pair
            (nn.functional.cross_entropy(model(features), labels) * weight).backward()
        optimizer.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", nargs="?", type=Path)
    parser.add_argument("--seconds", type=float, default=0.4, help="the length of a crop")
    parser.add_argument("--epochs", type=int, default=12)
    options = parser.parse_args()
    torch.manual_seed(0)

    rank = dist.get_rank() if dist.is_initialized() else 0
    clips = open_corpus(options.source or make_voices(Path(f"speaker-out/rank{rank}")))
    speakers = {name: n for n, name in enumerate(dict.fromkeys(clips.column("speaker")))}
    if rank == 0:
        print(f"{len(clips)} clips of {len(speakers)} speakers, such as {list(speakers)[:6]}")
    if len(speakers) < 2 or speakers.keys() & {"", None}:
        raise SystemExit("Naming speakers needs at least two. List every clip's in a manifest.")
    pairs = clips.map(functools.partial(to_pair, speakers))
    is_held_out = torch.randperm(len(clips)) % 5 == 0
    train, test = pairs.select(~is_held_out).crop(options.seconds), pairs.select(is_held_out)

    features = PadFeatures(LogMel(16_000, hop_length=160, n_mels=40, floor=1e-6))
    collate = pc.Collate({0: features}, skip_none=True)
    budget = 32 * options.seconds * 16_000  # a batch holds 32 whole crops, or more short clips
    loader = pc.make_loader(train, collate, lengths=train.lengths, budget=budget, shuffle=True)
    held_out = pc.make_loader(test, collate, lengths=test.lengths, batch_size=32, shard=False)
    model = Network(len(speakers))
    shared = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for epoch in range(1, options.epochs + 1):
        train_epoch(shared, optimizer, loader)
        if rank > 0:
            continue
        with torch.no_grad():
            hits = torch.cat([model(x).argmax(1) == y for x, y in filter(None, held_out)])
        print(f"epoch {epoch}: {hits.float().mean():.1%} of {len(hits)} held-out clips named right")


if __name__ == "__main__":
    if "RANK" in os.environ:  # under torchrun
        dist.init_process_group("gloo")
    main()
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
