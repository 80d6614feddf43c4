"""The options to try when a manifest does not load, for errors and warnings to show.

An option is offered only if the manifest's own text shows it. Nothing here looks at the disk.
"""

from collections.abc import Mapping
from typing import Any

from padcollate._util.explanation import Advice, Explanation
from padcollate._util.formatting import listed
from padcollate.audio.corpora.folders import is_audio
from padcollate.audio.corpora.options import offer

_MOST_COLUMNS = 12
_LONGEST_NAME = 60
_TEMPLATE = 'a template of column names, such as "wavs/{id}.wav"'
_NAME_THE_COLUMN = f"Give path the column that names each file, or {_TEMPLATE}."
_PASS_ROWS = (
    "Split the lines in Python, and pass them as rows: AudioFiles(rows, names=[...]). The manual "
    "has recipes for fairseq, AudioSet and VoxCeleb."
)


def for_no_path(row: Mapping[Any, Any]) -> Advice:
    """For a row none of whose columns has a known name for a path."""
    if column := _audio_column(row):
        return offer("To say where the audio is", path=column)
    return _NAME_THE_COLUMN


def for_no_header(lines: list[list[str]]) -> list[Advice]:
    """For a table with no known header, from the cells of its first two lines."""
    first = lines[0]
    if all(map(_is_spaced, lines)):
        return [f"Its columns seem to be separated by spaces. {_PASS_ROWS}"]
    if len(first) != len(lines[-1]):
        named = (
            f"If a line near the top names the columns, give path the right one, or {_TEMPLATE}."
        )
        return [named, f"Its first two lines have other numbers of cells. {_PASS_ROWS}"]
    names = [f"column{number}" for number in range(1, len(first) + 1)]
    if len(first) <= _MOST_COLUMNS and (column := _audio_column(dict(zip(names, first)))):
        return [offer("If it has no header", names=names, path=column)]
    if len(lines) > 1 and (column := _audio_column(dict(zip(first, lines[1])))):
        return [offer("To say where the audio is", path=column)]
    return [_NAME_THE_COLUMN, "If it has no header, also give names, with one for each column."]


def _is_spaced(cells: list[str]) -> bool:
    """Whether a line is like "1 a.wav b.wav", and not one path that has spaces in it."""
    words = cells[0].split() if len(cells) == 1 else []
    return len(words) > 1 and (words[0] in ("0", "1", "2", "3") or any(map(is_audio, words[:-1])))


def _audio_column(row: Mapping[Any, Any]) -> str | None:
    """The first column that holds the name of an audio file."""
    for key, value in row.items():
        is_name = isinstance(key, str) and 0 < len(key) <= _LONGEST_NAME
        if is_name and isinstance(value, str) and is_audio(value):
            return str(key)
    return None


def for_missing_files(first_path: str) -> str:
    """For a manifest whose first files are not where it says."""
    if "://" in first_path:
        return "The paths are URLs. Download the files, and list where they are."
    return (
        "The first files are all missing. If their paths start in another folder, give that as "
        f"root. If they lack a folder or an ending, give path {_TEMPLATE}."
    )


def for_segment(
    row: Mapping[Any, Any],
    pair: tuple[str, str | None],
    unit: str | None,
    source: str,
    *,
    cuts: bool,
) -> Explanation:
    """The warning for columns that look like a segment. `cuts` if an offset is applied already."""
    keys = [key for key in pair if key is not None]
    values = " and ".join(f"{key!r} is {row[key]!r:.30}" for key in keys)
    result = "read to the end of its file" if cuts else "read whole"
    if unit is None and any(_is_large_count(row[key]) for key in keys):
        offers = [
            offer("To cut them, if they count samples", segment=pair, unit="samples"),
            offer("If they count milliseconds", segment=pair, unit="ms"),
            offer("If they count seconds", segment=pair),
        ]
    elif unit in (None, "s"):
        offers = [offer("To cut them, if they count seconds", segment=pair)]
    else:
        offers = [offer("To cut them", segment=pair, unit=unit)]
    return Explanation(
        f"{source} seems to list segments ({values} in one row), but each clip is {result}.",
        advice=[*offers, offer("If the files are cut already", segment=False)],
    )


def no_such_column(option: str, name: str, keys: list[Any]) -> str:
    return f"{option} names the column {name!r:.60}, and the columns are {listed(keys, 20)}."


def _is_large_count(value: Any) -> bool:
    digits = str(value).removesuffix(".0")
    return digits.isdecimal() and len(digits) > 2
