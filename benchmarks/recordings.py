"""Tables of recordings, windows of long files, and speed perturbation."""

import io
import tempfile
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import lhotse
import soundfile

import padcollate as pc
from benchmarks import report
from benchmarks.columnar import own_megabytes
from benchmarks.measure import OURS, footprint, race
from benchmarks.samples import speech
from benchmarks.seeking import RECORDINGS, write_recording

_RATE, _ROWS = 16_000, 300
_SPEEDS = (0.9, 1.0, 1.1)


def _saved_table(kind: str, rows: int, folder: Path) -> Path:
    cells = []
    for clip in speech():
        soundfile.write(file := io.BytesIO(), clip.numpy(), _RATE, format=kind)
        cells.append({"bytes": file.getvalue(), "path": None})
    table = datasets.Dataset.from_dict({"audio": cells, "text": ["some words"] * len(cells)})
    table = table.cast_column("audio", datasets.Audio())
    table.select([row % len(cells) for row in range(rows)]).save_to_disk(folder)
    return folder


def _measuring(folder: Path) -> Callable[[], float]:
    table = datasets.load_from_disk(folder)
    pc.audio.AudioFiles(table.take(2))  # for the imports

    def work() -> float:
        before = own_megabytes()
        clips = pc.audio.AudioFiles(table, progress=False)
        return own_megabytes() - before if len(clips) else 0

    return work


def _table(kind: str, folder: Path) -> None:
    small, large = (_saved_table(kind, n, folder / f"{kind}{n}") for n in (_ROWS, 10 * _ROWS))
    table = datasets.load_from_disk(small).cast_column("audio", datasets.Audio(decode=False))

    def decoding() -> list[int]:
        return [
            len(soundfile.read(io.BytesIO(row["audio"]["bytes"]), dtype="float32")[0])
            for row in table
        ]

    assert pc.audio.AudioFiles(table).lengths.tolist() == decoding()
    times = race({OURS: lambda: pc.audio.AudioFiles(table), "decoding": decoding}, rounds=7)
    megabytes = [f"{footprint(_measuring, saved)[2]:.1f} MB" for saved in (small, large)]
    speed = report.ratio(times["decoding"] / times[OURS])
    report.row(kind, report.seconds(times[OURS] / _ROWS), speed, *megabytes)


def _all_windows(path: Path) -> Callable[[], Any]:
    return lambda: deque(pc.audio.AudioFiles([path]).windows(30, overlap=5), maxlen=0)


def _windows(name: str, path: Path) -> None:
    times = race({OURS: _all_windows(path), "whole": lambda: pc.audio.load(path)}, rounds=3)
    window = 30 * soundfile.info(path).samplerate * soundfile.info(path).channels * 4 / 1e6
    held = footprint(_all_windows, path)[1] / window
    share = report.ratio(times[OURS] / times["whole"])
    report.row(name, report.seconds(times[OURS]), share, f"{held:.1f}")


def _speeds(kind: str, folder: Path) -> None:
    paths = [folder / f"{number}.{kind.lower()}" for number in range(len(speech()))]
    for path, clip in zip(paths, speech()):
        soundfile.write(path, clip.numpy(), _RATE)
    clips = pc.audio.AudioFiles(paths).speeds(*_SPEEDS)
    whole = [lhotse.Recording.from_file(path) for path in paths]
    perturbed = [r if speed == 1 else r.perturb_speed(speed) for r in whole for speed in _SPEEDS]
    works = {OURS: lambda: deque(clips, 0), "lhotse": lambda: [r.load_audio() for r in perturbed]}
    times = race(works, rounds=7)
    report.row(kind, report.seconds(times[OURS]), report.ratio(times["lhotse"] / times[OURS]))


def run() -> None:
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        memory = (f"Memory, {rows:,} rows" for rows in (_ROWS, 10 * _ROWS))
        report.table("Measuring a table", "Format", "Time for a row", "Speed / decoding's", *memory)
        for kind in ("WAV", "FLAC"):
            _table(kind, folder)
        report.table("32 clips at three speeds", "Format", "Time", "Speed / lhotse's")
        for kind in ("WAV", "FLAC"):
            _speeds(kind, folder)
        columns = ("Format", "Time", "Time / a whole read's", "Peak memory, in windows")
        report.table("An hour in 30 s windows that overlap by 5 s", *columns)
        for kind in ("FLAC", "MP3"):
            write_recording(folder / kind, 3600, *RECORDINGS[kind])
        soundfile.write(
            folder / "WAV", *soundfile.read(folder / "FLAC", dtype="int16"), format="WAV"
        )
        for kind in ("WAV", "FLAC", "MP3"):
            _windows(kind, folder / kind)
