"""Random crops and subsets of a corpus, against soundfile and lhotse."""

import random
import tempfile
import time
import tracemalloc
from collections import deque
from pathlib import Path
from typing import Any

import lhotse
import numpy as np
import soundfile
from lhotse.dataset import OnTheFlyFeatures

import padcollate as pc
from benchmarks import report
from benchmarks.measure import OURS, race
from benchmarks.samples import SPEECH, speech
from benchmarks.seeking import RECORDINGS, write_recording

_RATE, _SECONDS, _BATCH = 16_000, 3, 32


def _one_crop(name: str, path: Path, most: float | None) -> None:
    clips = pc.audio.AudioFiles([path], mono=True).crop(_SECONDS)
    count, frames = _SECONDS * clips.sample_rate, soundfile.info(path).frames

    def by_hand() -> Any:
        with soundfile.SoundFile(path) as sound:
            sound.seek(random.randrange(frames - count))
            return sound.read(count, "float32")

    times = race({OURS: lambda: clips[0], "soundfile": by_hand})
    share = times[OURS] / times["soundfile"]
    target = report.verdict(f"{most}x", share <= most) if most else ""
    report.row(name, report.seconds(times[OURS]), report.ratio(share), target)


def _long_files(folder: Path) -> None:
    report.table("A 3 s crop of 5 minutes", "Format", "Time", "Time / soundfile's", "Target")
    for name in ("FLAC", "MP3", "Opus"):
        write_recording(folder / name, 300, *RECORDINGS[name])
    soundfile.write(folder / "WAV", *soundfile.read(folder / "FLAC"), format="WAV")
    for name, most in (("WAV", 1.3), ("FLAC", 1.3), ("MP3", None), ("Opus", None)):
        _one_crop(name, folder / name, most)


def _to_batches(kind: str, folder: Path) -> None:
    paths = [folder / f"{number}.{kind.lower()}" for number in range(_BATCH)]
    for path, clip in zip(paths, speech()):
        soundfile.write(path, clip.numpy(), _RATE)
    clips = pc.audio.AudioFiles(paths, mono=True).crop(_SECONDS)
    features = pc.audio.PadFeatures(pc.audio.LogMel(**SPEECH))
    loader = pc.make_loader(clips, {"audio": features}, batch_size=_BATCH)
    cuts = lhotse.CutSet.from_cuts(lhotse.Recording.from_file(path).to_cut() for path in paths)
    extract = OnTheFlyFeatures(lhotse.Fbank(lhotse.FbankConfig(num_mel_bins=80)))

    def with_lhotse() -> Any:
        return extract(cuts.truncate(max_duration=_SECONDS, offset_type="random").to_eager())

    assert with_lhotse()[0].shape == (_BATCH, 300, 80)
    times = race({OURS: lambda: deque(loader, 0), "lhotse": with_lhotse})
    ratio = report.ratio(times["lhotse"] / times[OURS])
    report.row(kind, report.seconds(times[OURS]), ratio, report.faster(times, "lhotse", 2))


def _select(folder: Path) -> None:
    rows = (f"WAV,300,speaker{number % 999}\n" for number in range(10**6))
    (folder / "list.csv").write_text("path,duration,speaker\n" + "".join(rows))
    start = time.perf_counter()
    clips = pc.audio.AudioFiles(folder / "list.csv", sample_rate=_RATE, progress=False)
    loading = time.perf_counter() - start
    mask = (np.arange(10**6) % 2 == 0).tolist()
    taken = race({OURS: lambda: clips.select(mask)})[OURS]
    tracemalloc.start()
    half = clips.select(mask)
    added = tracemalloc.get_traced_memory()[0] / len(half)
    tracemalloc.stop()
    report.table("select", "Work", "Time", "Loading / time", "Bytes for each row", "Target")
    cells = report.seconds(taken), report.ratio(loading / taken), f"{added:.0f}"
    report.row("Half of a million rows", *cells, report.verdict("20x", loading > 20 * taken))


def run() -> None:
    with tempfile.TemporaryDirectory() as name:
        _long_files(Path(name))
        report.table("32 files to log-mel of 3 s crops", "Format", "Time", "vs lhotse", "Target")
        _to_batches("WAV", Path(name))
        _to_batches("FLAC", Path(name))
        _select(Path(name))
