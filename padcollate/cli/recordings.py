"""Open a folder or manifest of audio for `padcollate check`, with flags in place of options."""

import shlex
import sys
from collections.abc import Mapping
from typing import Any

import torch

from padcollate._util.explanation import Explanation, Offer
from padcollate.audio.corpora.files import UncheckedFiles
from padcollate.audio.corpora.options import ManifestOptions
from padcollate.audio.reading.damage import Unreadable
from padcollate.audio.reading.decode import Samples
from padcollate.audio.reading.limits import AudioLimits
from padcollate.audio.reading.segments import Window
from padcollate.errors import AudioError, CollateError

MANIFEST = ("root", "path", "names", "types", "encoding", "segment", "unit")
LIMITS = ("min_sample_rate", "max_sample_rate", "max_channels", "max_decoded_bytes")
AUDIO_OPTIONS = (*MANIFEST, "sample_rate", "mono", "dtype", *LIMITS)


class Recordings(UncheckedFiles):
    """Its errors offer flags in place of Python options."""

    def __getitem__(self, index: int) -> Any:
        try:
            return super().__getitem__(index)
        except AudioError as error:
            raise AudioError(_with_flags(Explanation.of(error))) from None

    def _read(self, row: int, window: Window | None = None) -> tuple[Samples, int]:
        try:
            return super()._read(row, window)
        except Unreadable as cause:
            if cause.limits is None:
                raise
            raise Unreadable(f"{cause.fact} {as_flags(cause.limits)}") from None


def _with_flags(explanation: Explanation) -> str:
    advice = []
    for line in explanation.advice:
        if isinstance(line, Offer) and line.options is not None:
            line = line._replace(code=as_flags(line.options))
        advice.append(line)
    return explanation._replace(advice=advice).text()


def open_recordings(target: str, flags: dict[str, Any]) -> Recordings:
    try:
        options = ManifestOptions(**{name: flags[name] for name in MANIFEST if name in flags})
        limits = AudioLimits(**{name: flags[name] for name in LIMITS if name in flags})
    except (TypeError, ValueError) as error:
        raise CollateError(str(error)) from None
    try:
        recordings = Recordings(
            target,
            options,
            sample_rate=flags.get("sample_rate"),
            mono=flags.get("mono", False),
            dtype=getattr(torch, flags.get("dtype", "float32")),
            limits=limits,
        )
    except AudioError as error:
        raise CollateError(_with_flags(Explanation.of(error))) from None
    for note in recordings.notes:
        print(f"padcollate: {_with_flags(note)}", file=sys.stderr)
    return recordings


def flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def as_flags(options: Mapping[str, Any]) -> str:
    """These options of `AudioFiles` or `AudioLimits`, as they are typed in a shell."""
    words = []
    for name, value in options.items():
        words += [flag(name), _argument(value)]
    return shlex.join(words)


def _argument(value: Any) -> str:
    if isinstance(value, tuple | list):
        return ",".join(part or "" for part in value)
    return "false" if value is False else str(value)
