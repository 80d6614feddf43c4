"""Make a listing of rows of any origin: find each one's files and times, and pack the rest."""

import functools
import math
import os
import pickle
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from padcollate._util.formatting import listed
from padcollate.audio.corpora import columns
from padcollate.audio.corpora.columns import BadCell, Roles, Time, is_blank, parse_time
from padcollate.audio.corpora.listing import TEMPLATE, Listing, is_audio
from padcollate.audio.corpora.manifests import BadRow, Rows
from padcollate.audio.corpora.options import ManifestOptions, offer
from padcollate.errors import Advice, AudioError, Explanation

_PER_SECOND = {"s": 1, "ms": 1000}
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "samples": "samples"}
_TO_THE_END = ("-1", "-1.0", "-1.00", "-1.000")
_LARGE_COUNT = re.compile(r"\d{3,}(\.0)?")
# How SpeechBrain's manifests write the corpus's folder.
_ROOT_VARIABLE = re.compile(r"\A(\$?\{data_(root|folder)\}|\$data_(root|folder))/+")


class Origin(NamedTuple):
    """Where rows come from."""

    name: str  # as a message begins with it
    counted: str  # what a row's number counts, such as "line"
    folders: list[str]  # where relative paths start
    options: ManifestOptions
    delimiter: str | None = None

    def locate(self, path: str) -> str:
        """Where a listed path leads: the first reading of it that exists, or else the first."""
        portable = path.replace("\\", "/")
        if self.options.replacements and (replaced := self.replaced(path)):
            return replaced
        if path[0] == "~":
            portable = os.path.expanduser(portable)
        elif path[0] in "${":
            portable = _ROOT_VARIABLE.sub("", portable)
        if portable == path and len(self.folders) == 1:
            return os.path.join(self.folders[0], path)
        spellings = dict.fromkeys([portable, path])
        places = [os.path.join(folder, name) for name in spellings for folder in self.folders]
        return next(filter(os.path.exists, places), places[0])

    def replaced(self, path: str) -> str | None:
        """The path with its start replaced, if a mapping as `root` names that."""
        portable = path.replace("\\", "/")
        for old, new in self.options.replacements:
            if portable.startswith(old):
                return os.path.join(new, portable.removeprefix(old))
        return None

    def audio_column(self, row: Mapping[Any, Any]) -> str | None:
        """The first column that names an audio file that exists."""
        for key, cell in row.items():
            is_name = isinstance(key, str) and isinstance(cell, str) and is_audio(cell)
            if is_name and key and os.path.isfile(self.locate(cell)):
                return str(key)
        return None

    def path_advice(self, row: Mapping[Any, Any]) -> Advice:
        """What to pass for a row none of whose columns has a known name for a path."""
        if column := self.audio_column(row):
            return offer("To say where the audio is", path=column)
        return f'Name the column of files, as in path="file", or give path {TEMPLATE}.'


def add_rows(listing: Listing, origin: Origin, rows: Rows) -> None:
    """Add each row's clip to a listing."""
    options, reader = origin.options, _RowReader(listing, origin)
    try:
        for number, row in rows:
            try:
                reader.add(number, row)
            except BadCell as fault:
                raise BadRow(number, *fault.args) from None
    except BadRow as fault:
        raise fault.at(f"{origin.name}, {origin.counted}") from None
    if not len(listing):
        raise AudioError(f"{origin.name} has no rows.")
    # Some rows may lack a column, but an option that matches none is a mistake.
    for name in options.other_columns():
        if columns.find_key(name, reader.keys) is None:
            option = "types" if name in options.types else "segment"
            raise AudioError(
                f"{origin.name}: {option} names the column {name!r:.60}, and the columns are "
                f"{listed(reader.keys, 20)}."
            )


class _RowReader:
    def __init__(self, listing: Listing, origin: Origin) -> None:
        self._listing = listing
        self._options = options = origin.options
        self._origin = origin
        self._roles = functools.lru_cache(maxsize=256)(self._assign_roles)
        self.keys: dict[Any, None] = {}
        listing.has_segments = isinstance(options.segment, tuple)
        if listing.has_segments:
            listing.trusts_durations = False  # measuring is what shows a wrong unit
        listing.in_frames = options.unit == "samples"
        listing.always_cuts = options.segment == "nemo"

    def _assign_roles(self, keys: tuple[Any, ...]) -> Roles:
        roles = Roles(keys, self._options)
        self.keys.update(dict.fromkeys(keys))
        self._listing.column_names.update(dict.fromkeys(roles.item_keys))
        return roles

    def add(self, number: int, row: dict[Any, Any]) -> None:
        listing = self._listing
        for key in self._roles(tuple(row)).paths:
            if type(row[key]) is dict:
                _flatten(row, key)
        roles = self._roles(tuple(row))
        if roles.suspected_segment:
            self._check_is_whole(row, roles.suspected_segment)
        # A template is filled in first, so that "007" stays so in a column of integers.
        paths = [_fill(template, row) for template in roles.templates]
        for key, kind in roles.types:
            row[key] = columns.convert(row[key], kind, key, self._origin.delimiter)
        if not paths:
            paths = self._pop_paths(row, roles.paths)
        if listing.has_segments:
            offset, duration = self._segment_times(row, roles)
        else:
            offset, duration = self._listed_times(row, roles)
        if roles.renamed:
            row = {roles.renamed.get(key, key): value for key, value in row.items()}
        files = list(map(self._origin.locate, paths))
        try:
            listing.add_row(files, number, row, offset, duration)
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise BadCell(
                f"it holds a value that cannot be pickled for workers ({error!s:.100}). "
                "Keep to text, numbers, arrays and shallow lists or dicts"
            ) from None

    def _check_is_whole(self, row: Mapping[Any, Any], pair: tuple[str, str | None]) -> None:
        """Raise if these columns hold times. Only the user knows whether the files are cut."""
        cells = {key: row[key] for key in pair if key}
        if not any(map(columns.looks_like_time, cells.values())):
            return
        values = " and ".join(f"{key!r} is {cell!r:.30}" for key, cell in cells.items())
        stated = columns.stated_unit(pair[0])
        units = [stated or "s"]
        if not stated and any(_LARGE_COUNT.fullmatch(str(cell)) for cell in cells.values()):
            units = ["samples", "ms", "s"]
        offers = [
            offer(f"To cut them, if they count {_UNIT_NAMES[unit]}", segment=pair, unit=unit)
            for unit in units
        ]
        raise Explanation(
            f"{self._origin.name} seems to list segments ({values} in one row). Say whether to "
            "cut them from their files.",
            advice=[*offers, offer("If the files are cut already", segment=False)],
        ).as_error(AudioError)

    def _pop_paths(self, row: dict[Any, Any], keys: list[str]) -> list[str]:
        if not keys:
            if len(self._listing):
                raise BadCell("it has no path. Add one as the rows above do, or delete it")
            advice = self._origin.path_advice(row)
            raise BadCell(f"it has no column of paths among {listed(row)}", advice)
        paths = [path for key in keys for path in self._paths_in(row[key], key)]
        for key in keys:
            row.pop(key, None)
        return paths

    def _paths_in(self, value: Any, key: str) -> list[str]:
        if type(value) is str and value:
            return [value]
        if is_blank(value):
            raise BadCell(f"it has no path. Put one under {key}, or delete it")
        paths = list(value) if isinstance(value, list | tuple) else [value]
        if not paths or not all(isinstance(p, str | bytes | os.PathLike) and p for p in paths):
            raise BadCell(
                f"{key} is {value!r:.60}, which is not a path or a list of a path for each "
                f"channel. To make one of it, give path {TEMPLATE}"
            )
        return [os.fsdecode(path) for path in paths]

    def _listed_times(self, row: dict[Any, Any], roles: Roles) -> tuple[float, float]:
        """Take out the offset and duration, in seconds. The item gets them from the listing."""
        offset = duration = math.nan
        if time := roles.duration:
            column = self._listing.duration_column or (time.key, _PER_SECOND[time.unit])
            self._listing.duration_column = column
            duration = parse_time(row[time.key], time, self._origin.delimiter)
            duration = duration / _PER_SECOND[time.unit] or math.nan  # as in NeMo, 0 is to the end
            # A row that has another name for it than the first keeps that column too.
            row.pop(column[0], None)
        if time := roles.offset:
            self._listing.offset_column = time.key
            offset = parse_time(row.pop(time.key), time, self._origin.delimiter)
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
        if not end.is_length:
            return first / per_second, (last - first) / per_second
        if (end.unit == "samples") != self._listing.in_frames:
            raise BadCell(
                f"only one of {end.key} and the start counts samples. Give both in one unit"
            )
        return first / per_second, last / _PER_SECOND.get(end.unit, 1) or math.nan

    def _store(self, row: dict[Any, Any], time: Time, blank: float = math.nan) -> float:
        """Replace a cell with its number, which is also returned."""
        number = parse_time(row[time.key], time, self._origin.delimiter)
        if math.isnan(number):
            number = blank
        kind = int if time.unit == "samples" else float
        row[time.key] = None if math.isnan(number) else kind(number)
        return number


def _flatten(row: dict[Any, Any], key: str) -> None:
    """Make columns of SpeechBrain's `{"file", "start", "stop"}` or of `{"path", "bytes"}`."""
    cell = dict(row[key])
    if cell.pop("bytes", None) is not None or "array" in cell:
        raise BadCell(
            f"{key} holds the audio itself, and AudioFiles reads files. Pass a datasets table "
            "with an Audio column as it is, and not its rows"
        )
    if inner := next((name for name in ("file", "files", "path") if name in cell), None):
        row[key] = cell.pop(inner)
        if "start" in cell or "stop" in cell:
            # SpeechBrain reads to the end unless the stop is past the start.
            start = cell.setdefault("start", 0)
            if cell.get("stop", start) == start:
                cell["stop"] = -1
        row.update({f"{key}_{k}" if k in row else k: value for k, value in cell.items()})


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
