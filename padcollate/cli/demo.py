"""`padcollate demo`: the crash, the diagnosis and the cure, on real files."""

import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soundfile
from rich.console import Console
from torch.utils.data import DataLoader, Subset

import padcollate as pc
from padcollate.audio import AudioFiles, LogMel, PadFeatures
from padcollate.structure.kinds import Batch, Sample

_RATE = 16_000
_CLIPS = 320
_BATCH_SIZE = 16
_WORKERS = 2


def demo(folder: str | None) -> int:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    console = Console(soft_wrap=True, markup=False, highlight=False, emoji=False)
    if folder is not None:
        if not Path(folder).is_dir():
            raise pc.CollateError(
                f"{folder} is not a folder. Give a folder of audio files, or nothing."
            )
        return _show(console, folder)
    with tempfile.TemporaryDirectory(prefix="padcollate-") as temporary:
        _write_clips(Path(temporary))
        console.print(f"Wrote {_CLIPS} WAV clips of different lengths to a temporary folder.")
        return _show(console, temporary)


def _write_clips(folder: Path) -> None:
    random = np.random.default_rng(0)
    seconds = random.uniform(0.4, 3.0, _CLIPS)
    # torch gives its resize error when a batch's first sample is longer than the average.
    seconds[0] = 3.0
    for number, length in enumerate(seconds):
        times = np.arange(int(length * _RATE)) / _RATE
        tone = 0.3 * np.sin(2 * np.pi * random.uniform(150, 900) * times * (1 + times / 4))
        noise = random.normal(0, 0.01, len(times))
        soundfile.write(folder / f"clip_{number:03}.wav", tone + noise, _RATE)


def _show(console: Console, folder: str) -> int:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        clips = AudioFiles(folder, sample_rate=_RATE, mono=True, unreadable="skip")
    for warning in caught:
        console.print(str(warning.message), style="yellow")

    console.print("\n1. torch's default collate, with 2 workers", style="bold")
    console.print(_first_failure(clips, None), style="red")
    console.print("\n2. The same loader with collate_fn=padcollate.default_collate", style="bold")
    console.print(_first_failure(clips, pc.default_collate), style="yellow")

    console.print("\n3. An epoch of padded log-mel batches, bucketed by length", style="bold")
    console.print(f'collate = {{"audio": PadFeatures(LogMel({_RATE}, hop_length=160, n_mels=80))}}')
    console.print(
        f"loader = make_loader(clips, collate, batch_size={_BATCH_SIZE}, lengths=clips.lengths, "
        f"shuffle=True, num_workers={_WORKERS})"
    )
    features = PadFeatures(LogMel(_RATE, hop_length=160, n_mels=80))
    loader = pc.make_loader(
        clips,
        {"audio": features},
        batch_size=_BATCH_SIZE,
        lengths=clips.lengths,
        shuffle=True,
        num_workers=_WORKERS,
    )
    seen = real = cells = 0
    started = time.perf_counter()
    for number, batch in enumerate(loader):
        data, frames = batch["audio"]
        seen, real = seen + len(data), real + int(frames.sum())
        cells += len(data) * data.shape[-1]
        if number < 3:
            span = f"{int(frames.min())} to {int(frames.max())} real frames"
            console.print(f"  batch {number}: {list(data.shape)}, {span}")
    waste = 1 - real / cells if cells else 0
    console.print(
        f"Done: {seen:,} clips in {len(loader):,} batches, {waste:.0%} padding, "
        f"{time.perf_counter() - started:.1f} s.",
        style="green",
    )
    return 0


def _first_failure(clips: AudioFiles, collate: Callable[[list[Sample]], Batch] | None) -> str:
    some = Subset(clips, range(min(len(clips), 20 * _BATCH_SIZE)))
    batches = iter(DataLoader(some, _BATCH_SIZE, num_workers=_WORKERS, collate_fn=collate))
    failures = []
    # To the end, because workers that are abandoned after an error take seconds to stop.
    for _ in range(len(batches) + 1):
        try:
            next(batches, None)
        except (RuntimeError, pc.CollateError) as error:
            # A worker's error comes wrapped in its traceback.
            message = str(error).rpartition(f"{type(error).__qualname__}: ")[2].strip()
            failures.append(f"{type(error).__name__}: {message}")
    if not failures:
        return f"No failure: the first {len(some):,} clips have one length within each batch."
    return failures[0]
