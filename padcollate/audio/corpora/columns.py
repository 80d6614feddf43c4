"""What a manifest's columns are for, and how their cells become times and typed values."""

import math
import numbers
import re
from collections.abc import Callable, Collection, Container
from decimal import Decimal
from typing import Any, NamedTuple

from padcollate._util.formatting import listed
from padcollate.audio.corpora.manifests import IsPath, column_name
from padcollate.audio.corpora.options import ManifestOptions, Template, is_template, parse_template

# In order of preference. Case, spaces and underscores do not count.
_PATH_COLUMNS = (
    "audio_filepath audio_path audio_file path filepath filename file wav wav_path wav_filename "
    "audio clip fname audio_filename"
)
_PATH_RANKS = {name: rank for rank, name in enumerate(_PATH_COLUMNS.replace("_", "").split())}
_DURATIONS = ("duration", "durations", "durationsec", "durationseconds", "durationms")
_ITEM_KEYS = ("audio", "sample_rate", "path")
# The names of times. They decide whether to ask for `segment`, and whether its second column is a
# length or an end. No other audio is cut because of them.
_TIME = re.compile(
    "(?:seg|segment|utt|utterance|clip|event|audio|sample|time|t)?"
    "(?:(?P<start>start|begin|onset|from|[tx]min)|(?P<offset>offset)"
    "|(?P<end>end|stop|finish|to|[tx]max)"
    "|(?P<length>durations?|dur|lengths?|len|(?:n|num)(?=samples|frames))(?:in)?)"
    "(?:time)?(?P<unit>s|secs?|seconds|ms|msec|millis|milliseconds|samples?|frames?)?"
)

# 1,250 is 1.25 in much of Europe and 1250 elsewhere, and 1.250 is the other way round.
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?")
# All three parts are needed, since 1:30 may be minutes or hours.
_CLOCK = re.compile(r"(\d{1,4}):([0-5]\d):([0-5]\d(?:\.\d+)?)")
# How R, pandas, databases and spreadsheets write a number that is missing.
_MISSING = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"])
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class BadCell(Exception):
    """What is wrong with a row, and any advice. Whoever catches it knows which row that is."""


class Time(NamedTuple):
    """A column of times."""

    key: str
    unit: str
    is_length: bool = False


class Roles:
    """The keys of a row that have a meaning. Most manifests have the same keys in every row."""

    def __init__(self, keys: tuple[Any, ...], options: ManifestOptions) -> None:
        self._find_paths(keys, options)
        types = options.types.items()
        self.types = [(key, kind) for name, kind in types if (key := find_key(name, keys))]
        others = [key for key in keys if key not in self.paths]
        # New names for the columns that an item's own keys would hide.
        self.renamed = {key: renamed_column(key, others) for key in _ITEM_KEYS if key in others}
        self.item_keys = [self.renamed.get(key, key) for key in others]
        self._find_times([key for key in keys if isinstance(key, str)], options)

    def _find_paths(self, keys: tuple[Any, ...], options: ManifestOptions) -> None:
        # The columns that hold a clip's files, or else the templates that name them.
        self.paths: list[str] = []
        self.templates: list[Template] = []
        if any(map(is_template, options.paths)):
            for path in options.paths:
                parts = parse_template(path)
                self.templates.append([(text, key and _path_key(key, keys)) for text, key in parts])
        elif options.paths:
            self.paths = [_path_key(name, keys) for name in options.paths]
        elif column := path_column(keys):
            self.paths = [column]

    def _find_times(self, keys: list[str], options: ManifestOptions) -> None:
        durations = [key for key in keys if _plain(key) in _DURATIONS]
        self.duration = next((Time(key, stated_unit(key) or "s") for key in durations), None)
        self.offset: Time | None = None
        if _reads_offset(keys, options):
            self.offset = next((Time(key, "s") for key in keys if _plain(key) == "offset"), None)
        self.start: Time | None = None
        self.end: Time | None = None
        self.suspected_segment: tuple[str, str | None] | None = None
        if isinstance(options.segment, tuple):
            self._find_segment(*options.segment, options.unit, keys)
        elif options.segment is None and not (self.offset and self.duration):
            self._suspect_segment(keys)

    def _find_segment(self, start: str, end: str | None, unit: str, keys: Collection[Any]) -> None:
        if key := find_key(start, keys):
            self.start = Time(key, unit)
        if end and (key := find_key(end, keys)):
            self.end = Time(key, unit)
            if _named_like("length", [key]):
                # Beside "offset_ms", a plain "duration" is in seconds, as it is when alone.
                if stated_unit(start) and _plain(key) in _DURATIONS:
                    unit = "s"
                self.end = Time(key, stated_unit(key) or unit, is_length=True)

    def _suspect_segment(self, keys: Collection[str]) -> None:
        # An offset may be either a start or an end.
        offsets = _named_like("offset", keys)
        if starts := _named_like("start", keys) + offsets:
            ends = _named_like("end", keys) + offsets + _named_like("length", keys)
            end = next((key for key in ends if key != starts[0]), None)
            is_read = self.offset is not None and starts[0] == self.offset.key
            if end or not is_read:
                self.suspected_segment = starts[0], end


def _reads_offset(keys: list[str], options: ManifestOptions) -> bool:
    # Beside an onset, "offset" is where a sound ends.
    has_onset = any("onset" in _plain(key) for key in _named_like("start", keys))
    return options.segment == "nemo" or (options.segment is None and not has_onset)


def path_column(keys: Collection[Any]) -> str | None:
    """The key that has the most usual name for a path, if any has one."""
    known = [key for key in keys if isinstance(key, str) and _plain(key) in _PATH_RANKS]
    return min(known, key=lambda key: _PATH_RANKS[_plain(key)], default=None)


def is_time(key: str) -> bool:
    return _TIME.fullmatch(_plain(key)) is not None or _plain(key) in _DURATIONS


def looks_like_time(cell: Any) -> bool:
    """False for a blank, and for a name or a date under a heading such as "from"."""
    return re.fullmatch(r"[\d.,:]*\d([eE][-+]?\d+)? ?m?s?", f"{cell}") is not None


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _named_like(role: str, keys: Collection[str]) -> list[str]:
    """The keys whose names suggest a "start", "offset", "end" or "length"."""
    return [key for key in keys if (found := _TIME.fullmatch(_plain(key))) and found[role]]


def stated_unit(key: str) -> str | None:
    """The unit that a name such as `start_ms` states."""
    if (found := _TIME.fullmatch(_plain(key))) is None:
        return None
    if "sample" in found[0] or "frame" in found[0]:
        return "samples"
    if found["unit"] is None:
        return None
    if found["unit"].startswith("m"):
        return "ms"
    return "s"


def path_test(options: ManifestOptions) -> IsPath:
    """A test of whether a column holds the path, or a part of it."""
    if named := set(map(column_name, options.path_columns())):
        return lambda name: column_name(name) in named
    return lambda name: _plain(name) in _PATH_RANKS


def find_key(name: str, keys: Collection[Any]) -> str | None:
    """The key that a user's name stands for, spelled as in the file's header or as in an item."""
    if name in keys:
        return name
    wanted = column_name(str(name))
    return next((k for k in keys if isinstance(k, str) and column_name(k) == wanted), None)


def _path_key(name: str, keys: Collection[Any]) -> str:
    if (key := find_key(name, keys)) is None:
        raise BadCell(f"path names the column {name!r:.60}, and it has only {listed(keys)}")
    return key


def renamed_column(key: str, taken: Container[Any]) -> str:
    """`key` with the prefix "manifest_", as many times as it takes to find a free name."""
    while key in taken:
        key = f"manifest_{key}"
    return key


def is_blank(value: Any) -> bool:
    """Whether it is None, empty text, or the NaN that pandas gives for an empty cell."""
    if isinstance(value, str):
        return not value
    return value is None or (isinstance(value, float) and math.isnan(value))


def _is_no_number(value: Any) -> bool:
    if isinstance(value, str):
        return value.lower() in _MISSING
    return is_blank(value)


def parse_time(value: Any, time: Time, delimiter: str | None) -> float:
    """A time in its own unit, or NaN for a blank."""
    if _is_no_number(value):
        return math.nan
    number = value
    if type(value) is not float:
        # Few clips last 1,250 s, so in seconds any separator but a comma shows a decimal comma.
        has_decimal_commas = delimiter == ";" or (time.unit == "s" and delimiter in ("\t", "|"))
        text = _with_point(f"{value}", time.key, time.unit == "samples", has_decimal_commas)
        try:
            number = float(text)
        except ValueError:
            number = math.nan
            if time.unit == "s" and (clock := _CLOCK.fullmatch(text)):
                number = 3600 * int(clock[1]) + 60 * int(clock[2]) + float(clock[3])
    if not 0 <= number < 1e12:
        raise BadCell(
            f"{time.key} is {value!r:.40}. Write a plain number that is not negative, such as 1.5"
        )
    if time.unit == "samples" and not number.is_integer():
        raise BadCell(f"{time.key} is {value!r:.40}, which is not a number of samples. Check unit")
    return float(number)


def convert(value: Any, kind: Callable[[Any], Any], column: str, delimiter: str | None) -> Any:
    """`kind(value)`, except where Python's own result would be wrong, as `bool("False")` is."""
    is_builtin = kind is int or kind is float or kind is bool
    if value is None or (is_builtin and _is_no_number(value)):
        return None
    try:
        if kind is bool:
            return _TRUTH[str(value).lower().removesuffix(".0")]
        if is_builtin:
            return _as_number(value, kind, column, delimiter)
        return kind(value)
    except BadCell:
        raise
    except Exception as error:
        raise BadCell(
            f"{column} is {value!r:.40}, which cannot be converted by "
            f"{getattr(kind, '__name__', 'its function')} ({type(error).__name__}: "
            f"{error!s:.100}). Fix the cell, or change types"
        ) from None


def _as_number(value: Any, kind: Callable[[Any], Any], column: str, delimiter: str | None) -> Any:
    """`kind` is int or float."""
    if isinstance(value, str) and not value.isdecimal():
        value = _with_point(value.strip(), column, kind is int, delimiter == ";")
        if kind is int:
            if not _NUMBER.fullmatch(value):
                raise ValueError("it is not a plain number")
            value = Decimal(value)
    result = kind(value)
    # pandas writes 3.0 for a column of integers that has a blank, so only a fraction is wrong.
    if kind is int and isinstance(value, (Decimal, numbers.Real)) and result != value:
        raise ValueError("it has a fraction")
    return result


def _with_point(text: str, column: str, is_count: bool, has_decimal_commas: bool) -> str:
    """A number's text with a point for its decimal comma. A mark that is unclear is refused."""
    if grouped := _GROUPED.fullmatch(text):
        is_unclear = is_count or (grouped[1] == "," and not has_decimal_commas)
        if is_unclear:
            raise BadCell(
                f"{column} is {text!r}, where {grouped[1]!r} may mark decimals or thousands. "
                "Write it with no thousands separator, and with a point before any decimals"
            )
    return text.replace(",", ".")
