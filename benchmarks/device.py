"""From workers, or from files, to tensors on a GPU."""

import functools
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import soundfile
import torch
import torchaudio
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

import padcollate as pc
from benchmarks import report
from benchmarks.measure import OURS, race
from benchmarks.samples import SPEECH, large_batches, speech

_BATCH = 32
_THEIRS = "by hand"


def _padded(samples: list[Tensor]) -> tuple[Tensor, Tensor]:
    return pad_sequence(samples, batch_first=True), torch.tensor([len(s) for s in samples])


def _loader(dataset: Any, workers: int, collate: Any, **options: Any) -> DataLoader:
    options |= {"num_workers": workers, "persistent_workers": True, "collate_fn": collate}
    return DataLoader(dataset, _BATCH, **options)


def _wait(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def _epoch(batches: Iterable[Any], step: Callable[[Any], Tensor], device: str) -> None:
    for batch in batches:
        step(batch).sum()
    _wait(device)


def _row(work: str, times: dict[str, float], batches: int, target: str) -> None:
    ratio = report.ratio(times[_THEIRS] / times[OURS])
    report.row(work, report.seconds(times[OURS] / batches), ratio, target)


def _race_epochs(
    ours: Any, theirs: Any, step: Callable[[Any], Tensor], device: str
) -> dict[str, float]:
    epochs = {
        OURS: functools.partial(_epoch, ours, lambda batch: batch[0], device),
        _THEIRS: functools.partial(_epoch, theirs, step, device),
    }
    return race(epochs, rounds=5)


def _large(work: str, dataset: list[Any], rule: pc.Rule, theirs: Any, device: str) -> None:
    times = _race_epochs(
        pc.prefetch(_loader(dataset, 4, rule), device),
        _loader(dataset, 4, theirs, pin_memory=device == "cuda"),
        lambda batch: [part.to(device, non_blocking=True) for part in batch][0],  # noqa: RUF015
        device,
    )
    _row(f"{work}, 4 workers", times, len(dataset) // _BATCH, report.faster(times, _THEIRS, 8))


class _Files:
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        return torch.from_numpy(soundfile.read(self.paths[index], dtype="float32")[0])


def _log_mel(kind: str, batches: int, device: str, least: float | None) -> None:
    mel = torchaudio.transforms.MelSpectrogram(**SPEECH).to(device)
    log_mel = pc.audio.LogMel(**SPEECH)

    def by_hand(batch: Any) -> Tensor:
        waveforms, _ = (part.to(device, non_blocking=True) for part in batch)
        return mel(waveforms).clamp(min=1e-10).log()

    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.{kind.lower()}") for number in range(_BATCH)]
        for path, clip in zip(paths, speech()):
            soundfile.write(path, clip.numpy(), SPEECH["sample_rate"], "PCM_16")
        files = pc.audio.AudioFiles(paths * batches, mono=True, dtype=torch.int16, progress=False)
        loader = _loader(files, 2, pc.Collate({"audio": pc.Pad()}))
        ours = pc.prefetch(loader, device, transform=lambda batch: log_mel(batch["audio"]))
        theirs = _loader(_Files(paths * batches), 2, _padded, pin_memory=device == "cuda")
        # Only the last frames of each clip differ, where the padding reaches theirs.
        found, wanted = next(iter(ours)).data, by_hand(next(iter(theirs)))
        torch.testing.assert_close(found[..., :50], wanted[..., :50], rtol=0, atol=1e-2)
        times = _race_epochs(ours, theirs, by_hand, device)
    target = report.faster(times, _THEIRS, least) if least else ""
    _row(f"LibriSpeech-length {kind} to log-mel, 2 workers", times, batches, target)


def _to_padded(device: str) -> None:
    batch = pc.Ragged()([torch.randn(n, 256) for n in torch.randint(20, 401, (512,))]).to(device)

    def gather() -> Tensor:
        values, lengths = batch
        steps = torch.arange(int(lengths.max()), device=device)
        places = ((lengths.cumsum(0) - lengths)[:, None] + steps).clamp(max=len(values) - 1)
        return torch.where((steps < lengths[:, None])[..., None], values[places], 0)

    assert torch.equal(batch.to_padded().data, gather())
    works = {OURS: batch.to_padded, _THEIRS: gather}
    times = race({name: lambda w=work: (w(), _wait(device)) for name, work in works.items()})
    _row(
        "`to_padded` of 512 samples, against one gather",
        times,
        1,
        report.faster(times, _THEIRS, 0.5),
    )


def measure(device: str, batches: int) -> None:
    report.table(f"Onto the device ({device}), per batch", "Work", "Time", "vs by hand", "Target")
    ways = ((pc.Stack(), default_collate), (pc.Pad(dim=0), _padded))
    for (work, samples), (rule, theirs) in zip(large_batches().items(), ways):
        _large(work, samples * (batches // 2), rule, theirs, device)
    _log_mel("WAV", batches, device, 6)
    _log_mel("FLAC", max(2, batches // 5), device, None)
    _to_padded(device)


def run() -> None:
    if torch.cuda.is_available():
        print(f"\nOn one {torch.cuda.get_device_name()}.")
        measure("cuda", 200)
    else:
        print("\nThe device section is skipped: it needs a CUDA GPU, and torch sees none.")
