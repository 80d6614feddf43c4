"""Log-mel batches, against torchaudio clip by clip."""

from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import soundfile
import torch
import torchaudio
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import padcollate as pc
from benchmarks import data, report
from benchmarks.measure import OURS, race
from benchmarks.report import LIMIT
from benchmarks.samples import DIGITS, SPEECH, digits, speech

PEERS = ("torchaudio",)


class HandWritten:
    """A dataset and collate function as users write them with soundfile and torchaudio."""

    def __init__(self, settings: dict[str, int], paths: list[Path]) -> None:
        self.mel = torchaudio.transforms.MelSpectrogram(**settings)
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return self.features(
            torch.from_numpy(soundfile.read(self.paths[index], dtype="float32")[0])
        )

    def features(self, clip: Tensor) -> Tensor:
        return self.mel(clip).clamp(min=1e-10).log().T

    @staticmethod
    def collate(features: list[Tensor]) -> tuple[Tensor, Tensor]:
        return pad_sequence(features, batch_first=True), torch.tensor([len(f) for f in features])


def _fft_alone(frames: int, n_fft: int) -> Callable[[], None]:
    block = torch.randn(512, n_fft)

    def transform() -> None:
        for start in range(0, frames, len(block)):
            torch.fft.rfft(block[: frames - start])

    return transform


def _in_process(
    work: str, batches: list[list[Tensor]], settings: dict[str, int], least: float
) -> None:
    collate = pc.Collate(pc.audio.PadFeatures(pc.audio.LogMel(**settings)))
    theirs = HandWritten(settings, [])
    for ours, clip in zip(collate(batches[0]).unbind(), batches[0]):
        torch.testing.assert_close(ours.T, theirs.features(clip), rtol=0, atol=1e-3)
    frames = sum(int(collate(batch).lengths.sum()) for batch in batches)
    times = race(
        {
            OURS: lambda: deque(map(collate, batches), maxlen=0),
            "torchaudio": lambda: deque(
                (theirs.collate([theirs.features(clip) for clip in batch]) for batch in batches),
                maxlen=0,
            ),
            LIMIT: _fft_alone(frames, settings["n_fft"]),
        }
    )
    times = {name: taken / len(batches) for name, taken in times.items()}
    report.speed_row(work, times, PEERS, report.faster(times, "torchaudio", least))


def _epoch(work: str, *, persistent: bool) -> None:
    files = pc.audio.AudioFiles(data.fsdd(), mono=True)
    transform = pc.audio.LogMel(**DIGITS)
    theirs = HandWritten(DIGITS, data.fsdd())
    options: Any = {
        "batch_size": 32,
        "shuffle": True,
        "num_workers": 2,
        "persistent_workers": persistent,
    }
    loaders = {
        OURS: DataLoader(files, collate_fn=pc.audio.PadFeatures(transform), **options),
        "torchaudio": DataLoader(theirs, collate_fn=theirs.collate, **options),
        # Workers that read nothing and send one number for each batch.
        LIMIT: DataLoader(range(len(files)), collate_fn=len, **options),
    }
    times = race({name: lambda it=it: deque(it, maxlen=0) for name, it in loaders.items()})
    report.speed_row(work, times, PEERS, report.faster(times, "torchaudio", 1.8))


def run() -> None:
    report.speed_table("Audio", PEERS)
    clips = digits()
    batches = [clips[start : start + 32] for start in range(0, len(clips), 32)]
    _in_process("LogMel, 32 FSDD clips", batches, DIGITS, 2.5)
    _in_process("LogMel, 32 LibriSpeech-length clips", [speech()], SPEECH, 1.7)
    _epoch("FSDD files to batches, 2 persistent workers", persistent=True)
    _epoch("The same, starting the workers each epoch", persistent=False)
