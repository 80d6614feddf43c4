"""A corpus's clips, packed so that forked workers share them."""

import array
import bisect
import math
from typing import Any

from padcollate._util.formatting import printable, shortened
from padcollate._util.packed import PackedValues, Strings
from padcollate.audio.reading.damage import Unreadable

_WIDEST_PATH = 300


class Listing:
    """Each clip's path. From a manifest also its line, other columns, and times (NaN if blank)."""

    # How a message points to a row.
    place = "line {} of the manifest"
    # Whether the times came from `segment`'s columns, and whether they count samples.
    has_segments = in_frames = False
    # Whether a duration cuts even where there is no offset, as in NeMo.
    always_cuts = False
    # Whether a "channel" column chooses one channel of the file, as in Kaldi's segments.
    picks_channels = False

    def __init__(self) -> None:
        self.paths = Strings()
        # For a clip with a file for each channel, the files after the first.
        self.other_channels = PackedValues()
        self.channel_rows = array.array("q")
        self.values = PackedValues()
        self.lines = array.array("q")
        self.durations = array.array("d")
        self.offsets = array.array("d")
        # The manifest's own names for those two, and the duration's units in a second.
        self.duration_column: tuple[str, int] | None = None
        self.offset_column: str | None = None

    def __len__(self) -> int:
        return len(self.paths)

    def add_files(self, files: list[str]) -> None:
        if len(files) > 1:
            self.channel_rows.append(len(self))
            self.other_channels.append(files[1:])
        self.paths.append(files[0])

    def files(self, row: int) -> list[str]:
        """The clip's file, or its file for each channel."""
        at = bisect.bisect_left(self.channel_rows, row)
        has_more = at < len(self.channel_rows) and self.channel_rows[at] == row
        return [self.paths[row], *(self.other_channels[at] if has_more else ())]

    def channel(self, row: int) -> int | None:
        """The one channel of its file that a clip is, or None for all."""
        return self.values[row].get("channel") if self.picks_channels else None

    def where(self, row: int) -> str:
        line = f" ({self.place.format(self.lines[row])})" if self.lines else ""
        return shortened(printable(self.paths[row]), _WIDEST_PATH) + line

    def duration(self, row: int) -> float | None:
        """The listed duration, if there is one."""
        return None if not self.lines or math.isnan(self.durations[row]) else self.durations[row]

    def segment(self, row: int) -> tuple[float, float | None]:
        """The offset and duration to read. A duration cuts only beside an offset."""
        if not self.lines or math.isnan(self.offsets[row]):
            return 0.0, self.duration(row) if self.always_cuts else None
        duration = self.duration(row)
        if self.has_segments and duration is not None and duration <= 0:
            raise Unreadable(
                "its segment does not end after it starts. To read to the end of the file, "
                "leave the end blank or write -1"
            )
        return self.offsets[row], duration

    def columns_of(self, row: int, seconds: float) -> dict[str, Any]:
        """The columns that an item gets. `seconds` stands in for a blank duration."""
        if not self.lines:
            return {}
        columns: dict[str, Any] = self.values[row]
        if self.duration_column:
            key, per_second = self.duration_column
            columns[key] = per_second * (self.duration(row) or seconds)
        if self.offset_column:
            columns[self.offset_column] = self.segment(row)[0]
        return columns
