"""One second from the end of an hour, against one from its start."""

import itertools
import tempfile
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
import soundfile
import soxr
import torch

import padcollate as pc
from benchmarks import data, report
from benchmarks.measure import footprint, race

HOUR = 3600
MOST_MEGABYTES = 10
# The rate, container, codec and encoder options of each mono recording.
RECORDINGS: dict[str, tuple[int, str, str, dict[str, str]]] = {
    "MP3": (44_100, "mp3", "libmp3lame", {"b": "64000", "reservoir": "0"}),
    "M4A": (44_100, "ipod", "aac", {"b": "64000", "aac_pns": "0"}),
    "M4A with noise substitution": (44_100, "ipod", "aac", {"b": "64000"}),
    "Opus": (48_000, "ogg", "libopus", {"b": "96000"}),
    "Opus in its speech mode": (16_000, "ogg", "libopus", {"b": "16000", "application": "voip"}),
    "FLAC": (16_000, "flac", "flac", {}),
}


def _speech(rate: int) -> Any:
    paths = sorted((data.DATA / "speech").glob("*.flac"))
    speech = np.concatenate([soundfile.read(path, dtype="float32")[0] for path in paths])
    return soxr.resample(speech, 16_000, rate)


def write_recording(
    path: Path, seconds: int, rate: int, format: str, codec: str, options: dict[str, str]
) -> None:
    """Encoding an hour takes minutes, so the packets of half a minute of speech are repeated."""
    speech = _speech(rate)
    if format == "flac":  # its frames are numbered, and it encodes quickly
        with soundfile.SoundFile(path, "w", rate, 1, format="FLAC") as sound:
            for start in range(0, seconds * rate, len(speech)):
                sound.write(speech[: seconds * rate - start])
        return
    with av.open(str(path), "w", format) as container:
        stream: Any = container.add_stream(codec, rate=rate, layout="mono", options=options)
        frame = av.AudioFrame.from_ndarray(speech[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        payloads, step = map(bytes, stream.encode(frame)), stream.codec_context.frame_size
        for start, payload in zip(range(0, (seconds + 1) * rate, step), itertools.cycle(payloads)):
            packet = av.Packet(payload)
            packet.stream, packet.time_base = stream, Fraction(1, rate)
            packet.pts, packet.dts, packet.duration = start, start, step
            container.mux(packet)


def _second(path: Path, offset: int) -> Callable[[], Any]:
    return lambda: pc.audio.load(path, offset=offset, duration=1)[0].numpy()


def _first_read(path: Path, short: Path) -> Callable[[], Any]:
    pc.audio.load(short)  # loads the decoder's code, which is not the segment's memory
    return _second(path, HOUR - 1)


def run() -> None:
    report.table(
        "A second from the end of an hour",
        *("Format", "Time", "Against the first second", "First read", "Memory", "Target"),
    )
    for name, recording in RECORDINGS.items():
        with tempfile.TemporaryDirectory() as folder:
            path, short = Path(folder, "hour"), Path(folder, "short")
            write_recording(path, HOUR, *recording)
            write_recording(short, 1, *recording)
            first, megabytes, segment = footprint(_first_read, path, short)
            whole, rate = pc.audio.load(path)
            wanted = whole[:, (HOUR - 1) * rate : HOUR * rate]
            difference = torch.from_numpy(segment) - wanted
            assert difference.square().sum() <= 10**-4.5 * wanted.square().sum()  # 45 dB
            del whole
            times = race({"start": _second(path, 0), "end": _second(path, HOUR - 1)}, rounds=3)
        report.row(
            name,
            report.seconds(times["end"]),
            report.ratio(times["end"] / times["start"]),
            report.seconds(first),
            f"{megabytes:.1f} MB",
            report.verdict(f"{MOST_MEGABYTES} MB", megabytes < MOST_MEGABYTES),
        )
