"""Find audio files on disk."""

import os
import re

from padcollate._util.formatting import printable
from padcollate.errors import AudioError

ENDINGS = (
    ".3gp .aac .ac3 .aif .aifc .aiff .amr .ape .au .caf .flac .m4a .m4b .mka .mp2 .mp3 .mp4 .nist "
    ".oga .ogg .opus .rf64 .snd .sph .w64 .wav .wave .weba .webm .wma .wv"
)
_SUFFIXES = frozenset(ENDINGS.split())
_METADATA = ("metadata.csv", "metadata.jsonl")
# How SpeechBrain's manifests write the corpus's folder.
_ROOT_VARIABLE = re.compile(r"(\$?\{data_(root|folder)\}|\$data_(root|folder))/+")


def is_audio(name: str) -> bool:
    # macOS leaves a "._" file of metadata beside each file that it copies.
    return os.path.splitext(name)[1].lower() in _SUFFIXES and not name.startswith("._")


def contents(folder: str) -> tuple[list[str], list[str]]:
    """The audio files at every depth, and the files that may hold their labels."""

    def refuse(error: OSError) -> None:
        raise AudioError(f"Cannot list {printable(str(error.filename))}: {error.strerror}.")

    found, manifests, seen = [], [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:  # a link back up the tree, or a second way into one folder
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [os.path.join(parent, name) for name in names if is_audio(name)]
        manifests += [os.path.join(parent, name) for name in _METADATA if name in names]
    return sorted(found), manifests


def locate(path: str, folders: list[str]) -> str:
    """Where a manifest's path leads: the first reading of it that exists, or else the first."""
    usual = _portable(path)
    if usual == path and len(folders) == 1:
        return os.path.join(folders[0], path)
    spellings = dict.fromkeys([usual, path])
    options = [os.path.join(folder, spelling) for spelling in spellings for folder in folders]
    return next(filter(os.path.exists, options), options[0])


def _portable(path: str) -> str:
    path = path.replace("\\", "/")
    if path[0] == "~":
        return os.path.expanduser(path)
    variable = _ROOT_VARIABLE.match(path)
    return path[variable.end() :] if variable else path
