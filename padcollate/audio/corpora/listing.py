"""A corpus's clips as its source lists them: their files, times and other columns."""

import array
import math
import os
import re
from itertools import takewhile
from typing import Any, BinaryIO

from padcollate._util.formatting import literal, printable, shortened
from padcollate._util.packed import PackedValues, Strings
from padcollate.audio.reading.damage import Unreadable

# A path, or a file that a table holds.
File = str | BinaryIO

ENDINGS = (
    ".3gp .aac .ac3 .aif .aifc .aiff .amr .ape .au .avi .bwf .caf .flac .flv .m4a .m4b .m4v .mka "
    ".mkv .mov .mp2 .mp3 .mp4 .mpeg .mpg .nist .oga .ogg .opus .rf64 .snd .sph .tta .voc .w64 .wav "
    ".wave .weba .webm .wma .wmv .wv"
)
TEMPLATE = 'a template of column names, such as "wavs/{id}.wav"'
# A variable or a Windows drive, to which a manifest's own folder has been joined.
_FOREIGN_START = re.compile(r"\$\w+|\$?\{\w+\}|\b[A-Z]:/.*")
_SUFFIXES = frozenset(ENDINGS.split())
# The most files that a message names.
NAMED = 10


def is_audio(name: str) -> bool:
    # macOS leaves a "._" file of metadata beside each file that it copies.
    return os.path.splitext(name)[1].lower() in _SUFFIXES and not name.startswith("._")


def shown_path(path: str) -> str:
    return shortened(printable(path), 300)


class Listing:
    """Each clip's path, and for rows also its line, other columns and times (NaN if blank).

    All are packed, so that forked workers share them.
    """

    # How a message points to a row.
    place = "line {} of the manifest"
    # Whether a listed duration may stand in for reading the file's header.
    trusts_durations = True
    # The rate to which the source says that its clips are resampled, and if they are mixed down.
    stated_rate: int | None = None
    is_mono = False
    # Whether the times came from `segment`'s columns, and whether they count samples.
    has_segments = in_frames = False
    # Whether a duration cuts even where there is no offset, as in NeMo.
    always_cuts = False
    # Whether a "channel" column chooses one channel of the file, as in Kaldi's segments.
    picks_channels = False
    # The manifest's own names for the times, and the duration's units in a second.
    duration_column: tuple[str, int] | None = None
    offset_column: str | None = None

    def __init__(self) -> None:
        self.paths = Strings()
        # For clips with a file for each channel: the files after the first, each ended by a NUL.
        self._more_paths = Strings()
        self._values = PackedValues()
        self._offsets = array.array("d")
        self.lines = array.array("q")
        self.durations = array.array("d")
        self.column_names: dict[Any, None] = dict.fromkeys(["sample_rate", "path"])

    def __len__(self) -> int:
        return len(self.paths)

    def add_row(
        self, files: list[str], line: int, values: dict[Any, Any], offset: float, duration: float
    ) -> None:
        self._values.append(values)
        self.paths.append(files[0])
        self._more_paths.append("".join(f"{file}\0" for file in files[1:]))
        self.lines.append(line)
        self._offsets.append(offset)
        self.durations.append(duration)

    def files(self, row: int) -> list[File]:
        """The clip's file, or its file for each channel."""
        if not self.lines:
            return [self.paths[row]]
        return [self.paths[row], *self._more_paths[row].split("\0")[:-1]]

    def channel(self, row: int) -> int | None:
        """The one channel of its file that a clip is, or None for all."""
        return self._values[row].get("channel") if self.picks_channels else None

    def where(self, row: int) -> str:
        """The clip, as a message names it."""
        if not self.lines:
            return shown_path(self.paths[row])
        return f"{shown_path(self.paths[row])} ({self.place.format(self.lines[row])})"

    def duration(self, row: int) -> float | None:
        """The listed duration, if there is one."""
        if not self.lines or math.isnan(self.durations[row]):
            return None
        return self.durations[row]

    def segment(self, row: int) -> tuple[float, float | None]:
        """The offset and duration to read. A duration cuts only beside an offset."""
        if not self.lines or math.isnan(self._offsets[row]):
            return 0.0, self.duration(row) if self.always_cuts else None
        duration = self.duration(row)
        if self.has_segments and duration is not None and duration <= 0:
            raise Unreadable(
                "its segment does not end after it starts. To read to the end of the file, "
                "leave the end blank or write -1"
            )
        return self._offsets[row], duration

    def labels(self, row: int, length: int, rate: int) -> dict[str, Any]:
        """An item without its audio. `length`, in samples, stands in for a blank duration."""
        item = {"sample_rate": rate, "path": self.paths[row]}
        if self.lines:
            item.update(self._values[row])
        if self.duration_column:
            key, per_second = self.duration_column
            item[key] = per_second * (self.duration(row) or length / rate)
        if self.offset_column:
            item[self.offset_column] = self.segment(row)[0]
        return item

    def whole_column(self, name: str) -> list[Any] | None:
        """Every row's value, if that is quicker than asking for each row's labels."""
        return None

    def misplaced_files(self) -> str | None:
        """What to try, if the first files of a manifest are all missing."""
        first_paths = [self.paths[row] for row in range(min(len(self), NAMED))]
        if not self.lines or any(map(os.path.exists, first_paths)):
            return None
        if "://" in first_paths[0]:
            return "The paths are URLs. Download the files, and list where they are."
        folders = zip(*(path.replace("\\", "/").split("/")[:-1] for path in first_paths))
        folder = "/".join(names[0] for names in takewhile(lambda n: len(set(n)) == 1, folders))
        if foreign := _FOREIGN_START.search(folder):
            folder = foreign[0]
        mapping = f'root={{{literal(shown_path(folder or "/their/data"))}: "your/folder"}}'
        return (
            "The first files are all missing. If their paths are relative to another folder, give "
            f"that as root. If they start with a variable or another machine's folder, replace it: "
            f"{mapping}. If they lack a folder or an ending, give path {TEMPLATE}."
        )
