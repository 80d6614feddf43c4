"""Decide what each column of a manifest is for."""

import re
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from padcollate._util.formatting import listed
from padcollate.audio.corpora.cells import BadCell
from padcollate.audio.corpora.options import ManifestOptions
from padcollate.audio.corpora.tables import column_name

# In order of preference. Case, spaces and underscores do not count.
PATH_COLUMNS = (
    "audio_filepath, audio_path, audio_file, path, filepath, filename, file, wav, wav_path, "
    "wav_filename, audio, clip, fname, audio_filename"
)
_DURATION_UNITS = {
    "duration": None,
    "durations": None,
    "durationsec": "s",
    "durationseconds": "s",
    "durationms": "ms",
}
_ITEM_KEYS = ("audio", "sample_rate", "path")

# These only decide whether to warn. No audio is cut because of them.
_PREFIX = "(?:seg|segment|utt|utterance|clip|event|audio|sample|time|t)?"
_SUFFIX = "(?:time)?(?P<unit>s|secs?|seconds|ms|msec|millis|milliseconds|samples?|frames?)?"
_START = re.compile(f"{_PREFIX}(?P<word>start|begin|onset|offset){_SUFFIX}")
_END = re.compile(f"{_PREFIX}(?P<word>end|stop|finish|offset){_SUFFIX}")
# As the second column of `segment`, such a name holds a length and not an end.
_LENGTH = re.compile(
    f"{_PREFIX}(?:durations?|dur|lengths?|len|(?:n|num)(?=samples|frames))(?:in)?{_SUFFIX}"
)


class Time(NamedTuple):
    """A column of times."""

    key: str
    unit: str


class Roles(NamedTuple):
    """The keys of a row that have a meaning. Most manifests have the same keys in every row."""

    path: str | None  # None with a template, or where no column holds the path
    template: list[tuple[str, str | None]]
    types: list[tuple[str, Callable[[Any], Any]]]
    duration: Time | None
    offset: str | None
    start: Time | None
    end: Time | None
    renamed: dict[str, str]
    looks_like_segment: tuple[str, str | None] | None


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


_PATH_RANKS = {plain(name): rank for rank, name in enumerate(PATH_COLUMNS.split())}


def path_test(options: ManifestOptions) -> Callable[[str], bool]:
    """A test of whether a column holds the path, or a part of it."""
    if named := set(map(column_name, options.path_columns())):
        return lambda name: column_name(name) in named
    return lambda name: plain(name) in _PATH_RANKS


def find_key(name: str, keys: Sequence[Any]) -> str | None:
    """The key that a user's name stands for, spelled as in the file's header or as in an item."""
    if name in keys:
        return name
    wanted = column_name(name)
    return next((k for k in keys if isinstance(k, str) and column_name(k) == wanted), None)


def assign_roles(keys: tuple[Any, ...], options: ManifestOptions) -> Roles:
    plains = {key: plain(key) for key in keys if isinstance(key, str)}
    template = [(text, name and _path_key(name, keys)) for text, name in options.template]
    path = None if template else _path_column(options.path, keys, plains)
    types = [(key, kind) for name, kind in options.types.items() if (key := find_key(name, keys))]
    duration, offset = _duration_column(plains), _offset_column(plains)
    start = end = suspected = None
    if isinstance(options.segment, tuple):
        start, end = _segment_times(options, options.segment, keys)
    elif options.segment is None:
        suspected = _suspected_segment(plains, offset, duration)
    # Beside an onset, "offset" is where a sound ends.
    if options.segment not in (None, "nemo") or (suspected and "onset" in plains[suspected[0]]):
        offset = None
    renamed = _renamed(keys, path)
    return Roles(path, template, types, duration, offset, start, end, renamed, suspected)


def _path_key(name: str, keys: tuple[Any, ...]) -> str:
    if (key := find_key(name, keys)) is None:
        raise BadCell(f"path names the column {name!r:.60}, and it has only {listed(keys)}")
    return key


def _path_column(named: str | None, keys: tuple[Any, ...], plains: dict[str, str]) -> str | None:
    if named is not None:
        return _path_key(named, keys)
    known = [key for key, name in plains.items() if name in _PATH_RANKS]
    return min(known, key=lambda key: _PATH_RANKS[plains[key]], default=None)


def _duration_column(plains: dict[str, str]) -> Time | None:
    for key, name in plains.items():
        if name in _DURATION_UNITS:
            return Time(key, _DURATION_UNITS[name] or "s")
    return None


def _offset_column(plains: dict[str, str]) -> str | None:
    return next((key for key, name in plains.items() if name == "offset"), None)


def is_duration(key: str) -> bool:
    return bool(_LENGTH.fullmatch(plain(key)))


def stated_unit(key: str) -> str | None:
    """The unit that a name such as `start_ms` states."""
    name = plain(key)
    found = _START.fullmatch(name) or _END.fullmatch(name) or _LENGTH.fullmatch(name)
    if found is None or not (found["unit"] or "sample" in found[0]):
        return None
    if "sample" in found[0] or "frame" in found[0]:
        return "samples"
    return "ms" if found["unit"].startswith("m") else "s"


def _segment_times(
    options: ManifestOptions, names: tuple[str, str | None], keys: tuple[Any, ...]
) -> tuple[Time | None, Time | None]:
    start, end = (name and find_key(name, keys) for name in names)
    unit: str = options.unit
    if end and is_duration(end):
        # Beside "offset_ms", a plain "duration" is in seconds, as it is when it stands alone.
        is_seconds = stated_unit(names[0]) and plain(end) in _DURATION_UNITS
        unit = stated_unit(end) or ("s" if is_seconds else unit)
    return Time(start, options.unit) if start else None, Time(end, unit) if end else None


class _TimeColumns(NamedTuple):
    """The columns whose names suggest a time. An offset may be either a start or an end."""

    starts: list[str]
    ends: list[str]
    offsets: list[str]
    onsets: list[str]

    @classmethod
    def of(cls, plains: dict[str, str]) -> "_TimeColumns":
        found = cls([], [], [], [])
        for key, name in plains.items():
            if _START.fullmatch(name):
                found.starts.append(key)
                if _END.fullmatch(name):
                    found.offsets.append(key)
                if "onset" in name:
                    found.onsets.append(key)
            elif _END.fullmatch(name):
                found.ends.append(key)
        return found


def _suspected_segment(
    plains: dict[str, str], offset: str | None, duration: Time | None
) -> tuple[str, str | None] | None:
    times = _TimeColumns.of(plains)
    if times.onsets and times.offsets:
        return times.onsets[0], times.offsets[0]
    if not times.starts or (offset and duration):
        return None
    start = offset or times.starts[0]
    if times.ends:
        return start, times.ends[0]
    length = duration.key if duration else next(filter(is_duration, plains), None)
    return (start, length) if length else _segment_with_no_end(times, offset)


def _segment_with_no_end(times: _TimeColumns, offset: str | None) -> tuple[str, str | None] | None:
    if offset is None:
        return (times.starts[0], None) if times.starts[0] in times.offsets else None
    # An offset beside a start may be where the sound ends.
    return next(((key, offset) for key in times.starts if key not in times.offsets), None)


def _renamed(columns: tuple[Any, ...], path: str | None) -> dict[str, str]:
    """New names for the columns that an item's own keys would hide."""
    keys = [key for key in columns if key != path]
    return {key: renamed_column(key, keys) for key in _ITEM_KEYS if key in keys}


def renamed_column(key: str, taken: Container[Any]) -> str:
    """`key` with the prefix "manifest_", as many times as it takes to find a free name."""
    while key in taken:
        key = f"manifest_{key}"
    return key
