"""Add rows of any origin to a listing: find each one's files and times, and pack the rest."""

import functools
import math
import os
import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

from padcollate._util.explanation import Explanation
from padcollate._util.formatting import listed
from padcollate.audio.corpora import column_roles, folders, hints
from padcollate.audio.corpora.cells import BadCell, convert, is_blank, parse_time
from padcollate.audio.corpora.column_roles import Roles, Time
from padcollate.audio.corpora.listing import Listing
from padcollate.audio.corpora.options import ManifestOptions
from padcollate.audio.corpora.tables import Rows
from padcollate.audio.corpora.text import BadRow
from padcollate.errors import AudioError

_PER_SECOND = {"s": 1, "ms": 1000}
_TO_THE_END = ("-1", "-1.0", "-1.00", "-1.000")


class Origin(NamedTuple):
    """Where rows come from."""

    name: str  # as a message begins with it
    counted: str  # what a row's number counts, such as "line"
    folders: list[str]  # where relative paths start
    delimiter: str | None = None


class RowReader:
    def __init__(self, listing: Listing, options: ManifestOptions, origin: Origin) -> None:
        self._listing = listing
        self._options = options
        self._origin = origin
        self._roles = functools.lru_cache(maxsize=256)(self._assign_roles)
        self._keys: dict[Any, None] = {}
        self._known_unit: str | None = None
        self.warning: Explanation | None = None
        listing.has_segments = isinstance(options.segment, tuple)
        listing.in_frames = options.unit == "samples"
        listing.always_cuts = options.segment == "nemo"

    def add_all(self, rows: Rows) -> None:
        try:
            for number, row in rows:
                try:
                    self._add(number, row)
                except BadCell as fault:
                    raise BadRow(number, *fault.args) from None
        except BadRow as fault:
            raise fault.at(f"{self._origin.name}, {self._origin.counted}") from None
        if len(self._listing):
            self._check_named_columns()

    def _assign_roles(self, keys: tuple[Any, ...]) -> Roles:
        self._keys.update(dict.fromkeys(keys))
        return column_roles.assign_roles(keys, self._options)

    def _check_named_columns(self) -> None:
        """Some rows may lack a column, but an option that matches none is a mistake."""
        segment, keys = self._options.segment, list(self._keys)
        named = [("types", name) for name in self._options.types]
        named += [("segment", n) for n in segment if n] if isinstance(segment, tuple) else []
        for option, name in named:
            if column_roles.find_key(name, keys) is None:
                raise AudioError(f"{self._origin.name}: {hints.no_such_column(option, name, keys)}")

    def _add(self, number: int, row: dict[Any, Any]) -> None:
        listing, roles = self._listing, self._roles(tuple(row))
        if roles.path is not None and type(row[roles.path]) is dict:
            row, roles = self._flatten(row, roles.path)
        if roles.looks_like_segment and self.warning is None:
            self._consider_warning(row, roles)
        # A template is filled in first, so that "007" stays so in a column of integers.
        path = _fill(roles.template, row) if roles.template else None
        for key, kind in roles.types:
            row[key] = convert(row[key], kind, key, self._origin.delimiter)
        paths = [path] if path else self._pop_paths(row, roles.path)
        read_times = self._segment_times if listing.has_segments else self._listed_times
        offset, duration = read_times(row, roles)
        if roles.renamed:
            row = {roles.renamed.get(key, key): value for key, value in row.items()}
        try:
            listing.values.append(row)
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise BadCell(
                f"it holds a value that cannot be pickled for workers ({error!s:.100}). "
                "Keep to text, numbers, arrays and shallow lists or dicts"
            ) from None
        listing.add_files([folders.locate(path, self._origin.folders) for path in paths])
        listing.lines.append(number)
        listing.durations.append(duration)
        listing.offsets.append(offset)

    def _flatten(self, row: dict[Any, Any], key: str) -> tuple[dict[Any, Any], Roles]:
        """Make columns of SpeechBrain's `{"file", "start", "stop"}` or of `{"path", "bytes"}`."""
        cell = dict(row[key])
        if cell.pop("bytes", None) is not None or "array" in cell:
            raise BadCell(
                f"{key} holds the audio itself, and AudioFiles reads files. "
                'Decode it with pc.audio.load(io.BytesIO(cell["bytes"]))'
            )
        inner = next((name for name in ("file", "files", "path") if name in cell), None)
        if inner is None:
            return row, self._roles(tuple(row))
        row[key] = cell.pop(inner)
        if "start" in cell or "stop" in cell:
            # SpeechBrain counts samples, and reads to the end unless the stop is past the start.
            self._known_unit, start = "samples", cell.setdefault("start", 0)
            if cell.get("stop", start) == start:
                cell["stop"] = -1
        row.update({f"{key}_{k}" if k in row else k: value for k, value in cell.items()})
        return row, self._roles(tuple(row))

    def _consider_warning(self, row: Mapping[Any, Any], roles: Roles) -> None:
        if (pair := roles.looks_like_segment) and not all(is_blank(row.get(key)) for key in pair):
            unit, cuts = (
                self._known_unit or column_roles.stated_unit(pair[0]),
                roles.offset is not None,
            )
            self.warning = hints.for_segment(row, pair, unit, self._origin.name, cuts=cuts)

    def _pop_paths(self, row: dict[Any, Any], key: str | None) -> list[str]:
        if key is None:
            if self._listing.lines:
                names = f"one of {column_roles.PATH_COLUMNS}"
                raise BadCell(f"it has no path. Put one under {names}, or delete it")
            raise BadCell(
                f"it has no column of paths among {listed(row)}",
                hints.for_no_path(row),
            )
        value = row.pop(key)
        if type(value) is str and value:
            return [value]
        if is_blank(value):
            raise BadCell(f"it has no path. Put one under {key}, or delete it")
        paths = list(value) if isinstance(value, list | tuple) else [value]
        if not paths or not all(isinstance(p, str | bytes | os.PathLike) and p for p in paths):
            raise BadCell(
                f"{key} is {value!r:.60}, which is not a path or a list of a path for each "
                'channel. To make one of it, give a template such as path="wavs/{id}.wav"'
            )
        return [os.fsdecode(path) for path in paths]

    def _listed_times(self, row: dict[Any, Any], roles: Roles) -> tuple[float, float]:
        """Take out the offset and duration, in seconds. The item gets them from the listing."""
        offset = duration = math.nan
        if time := roles.duration:
            column = self._listing.duration_column or (time.key, _PER_SECOND[time.unit])
            self._listing.duration_column = column
            # A row that has another name for it than the first keeps that column too.
            cell = row.pop(time.key) if time.key == column[0] else row[time.key]
            duration = parse_time(cell, time.key, time.unit, self._origin.delimiter)
            duration = duration / _PER_SECOND[time.unit] or math.nan  # as in NeMo, 0 is to the end
        if roles.offset:
            self._listing.offset_column = roles.offset
            offset = parse_time(row.pop(roles.offset), roles.offset, "s", self._origin.delimiter)
        return offset, duration

    def _segment_times(self, row: dict[Any, Any], roles: Roles) -> tuple[float, float]:
        """The offset and duration, in seconds or frames. Their columns become numbers."""
        start, end = roles.start, roles.end
        first = self._store(row, start, blank=0.0) if start else 0.0
        per_second = _PER_SECOND.get(self._options.unit, 1)
        # This may be the whole recording's duration, as in SpeechBrain's VoxCeleb, so it is unused.
        if roles.duration and roles.duration.key not in (start and start.key, end and end.key):
            self._store(row, roles.duration)
        if end is None:
            return first / per_second, math.nan
        if str(row[end.key]) in _TO_THE_END:
            row[end.key] = -1 if end.unit == "samples" else -1.0
            return first / per_second, math.nan
        last = self._store(row, end)
        if not column_roles.is_duration(end.key):
            return first / per_second, (last - first) / per_second
        if (end.unit == "samples") != self._listing.in_frames:
            raise BadCell(
                f"only one of {end.key} and the start counts samples. Give both in one unit"
            )
        return first / per_second, last / _PER_SECOND.get(end.unit, 1) or math.nan

    def _store(self, row: dict[Any, Any], time: Time, blank: float = math.nan) -> float:
        # A segment's times choose the audio, so only a semicolon proves that 1,250 ms is 1.25 ms.
        is_unclear = time.unit == "ms" and self._origin.delimiter != ";"
        delimiter = None if is_unclear else self._origin.delimiter
        number = parse_time(row[time.key], time.key, time.unit, delimiter)
        number = blank if math.isnan(number) else number
        kind = int if time.unit == "samples" else float
        row[time.key] = None if math.isnan(number) else kind(number)
        return number


def _fill(template: list[tuple[str, str | None]], row: Mapping[Any, Any]) -> str:
    path = ""
    for text, key in template:
        path += text
        if key is not None:
            if is_blank(value := row[key]):
                raise BadCell(
                    f"{key} is blank, and the path needs it. Fill it in, or delete the row"
                )
            # pandas makes floats of a column of integers that has a blank.
            path += str(int(value) if isinstance(value, float) and value.is_integer() else value)
    return path
