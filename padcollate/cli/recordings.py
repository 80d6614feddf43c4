"""Open a folder or manifest of audio for `padcollate check`."""

import sys
from typing import Any

import torch

from padcollate.audio.corpora.files import UncheckedFiles
from padcollate.audio.corpora.options import ManifestOptions
from padcollate.audio.reading.limits import AudioLimits
from padcollate.cli.audio_flags import LIMITS, MANIFEST, as_flags
from padcollate.cli.usage import Misuse
from padcollate.errors import AudioError


class Recordings(UncheckedFiles):
    """Its errors offer flags in place of Python options."""

    def __getitem__(self, index: int) -> dict[str, Any]:
        try:
            return super().__getitem__(index)
        except AudioError as error:
            raise AudioError(as_flags(str(error)).replace("\n", " ")) from None


def open_recordings(target: str, flags: dict[str, Any]) -> Recordings:
    try:
        options = ManifestOptions(**{name: flags[name] for name in MANIFEST if name in flags})
        limits = AudioLimits(**{name: flags[name] for name in LIMITS if name in flags})
    except (TypeError, ValueError) as error:
        raise Misuse(str(error)) from None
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
        raise Misuse(as_flags(str(error))) from None
    for note in recordings.notes:
        print(f"padcollate: {as_flags(note)}", file=sys.stderr)
    return recordings
