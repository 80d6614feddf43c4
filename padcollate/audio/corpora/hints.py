"""Work out the options that would make a manifest load, for errors and warnings to show."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from padcollate._util.formatting import listed, printable
from padcollate.audio.corpora import folders
from padcollate.audio.corpora.options import offer

_USUAL_ENDINGS = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a")
_TRIED_COLUMNS = 12
_LONGEST_NAME = 255


class FirstRow(NamedTuple):
    """What is kept of a manifest to explain why its files are not found."""

    path: str  # as the manifest gives it
    template: str  # that gives that path
    cells: dict[str, str]
    folder: str


def text_cells(row: Mapping[Any, Any]) -> dict[str, str]:
    """The first few cells that could be part of a path."""
    pairs = [(k, str(v)) for k, v in row.items() if isinstance(k, str) and type(v) in (str, int)]
    usable = [(k, v) for k, v in pairs if 0 < len(v) <= _LONGEST_NAME and 0 < len(k) <= 60]
    usable.sort(key=lambda pair: not folders.is_audio(pair[1]))
    return dict(usable[:_TRIED_COLUMNS])


def for_no_path(row: Mapping[Any, Any], folder: str) -> str:
    """The option for a row none of whose columns has a known name for a path."""
    if options := _path_options(text_cells(row), folder):
        return offer("To say where the audio is", **options)
    return offer("Name the column, or give a template", path="wavs/{column}.wav")


def for_no_header(lines: list[list[str]], folder: str) -> str:
    """The options for a table, from the cells of its first two lines."""
    first = lines[0] if lines else []
    if 0 < len(first) <= _TRIED_COLUMNS:
        names = [f"column{number}" for number in range(1, len(first) + 1)]
        if options := _path_options(text_cells(dict(zip(names, first))), folder):
            return offer("If it has no header", names=names, **options)
    if len(lines) > 1 and (options := _path_options(text_cells(dict(zip(*lines))), folder)):
        return offer("To say where the audio is", **options)
    return "\n".join(
        [
            offer("To name the column of paths", path="column"),
            offer("If it has no header", names=["id", "text"], path="wavs/{id}.wav"),
        ]
    )


def for_missing_files(first: FirstRow) -> str:
    """The options for a manifest whose first file is not where it says."""
    path = folders.portable(first.path)
    if "://" in path:
        return "The paths are URLs. Download the files, and list where they are."
    found = None if os.path.isabs(path) else _search({first.template: path}, first.folder)
    if found and (options := _options_for(found, first.cells, first.folder)):
        return offer(f"The first file is in {printable(found[0] or '.')}", **options)
    return offer("The first files are missing. If their paths start elsewhere", root="folder")


def for_segment(
    row: Mapping[Any, Any],
    pair: tuple[str, str | None],
    unit: str | None,
    source: str,
    *,
    cuts: bool,
) -> str:
    """The warning for columns that look like a segment. `cuts` if an offset is applied already."""
    values = " and ".join(f"{key!r} is {row[key]!r:.30}" for key in pair if key is not None)
    result = "read to the end of its file" if cuts else "read whole"
    lines = [f"{source} seems to list segments ({values} in one row), but each clip is {result}."]
    if unit is None and any(_is_large_count(row[key]) for key in pair if key is not None):
        lines.append(offer("To cut them, if they count samples", segment=pair, unit="samples"))
        lines.append(offer("If they count milliseconds", segment=pair, unit="ms"))
        lines.append(offer("If they count seconds", segment=pair))
    elif unit in (None, "s"):
        lines.append(offer("To cut them, if they count seconds", segment=pair))
    else:
        lines.append(offer("To cut them", segment=pair, unit=unit))
    lines.append(offer("If the files are cut already", segment=False))
    return "\n".join(lines)


def no_such_column(option: str, name: str, keys: list[Any]) -> str:
    return f"{option} names the column {name!r:.60}, and the columns are {listed(keys, 20)}."


def _is_large_count(value: Any) -> bool:
    digits = str(value).removesuffix(".0")
    return digits.isdecimal() and len(digits) > 2


def _path_options(cells: dict[str, str], folder: str) -> dict[str, str]:
    if found := _search({f"{{{key}}}": folders.portable(v) for key, v in cells.items()}, folder):
        options = _options_for(found, cells, folder)
        return {"path": found[1][1:-1], **options}
    return next(({"path": key} for key, value in cells.items() if folders.is_audio(value)), {})


def _search(paths: dict[str, str], start: str) -> tuple[str, str, str] | None:
    """The folder, template and ending with which one of `paths` is an audio file near `start`."""
    for folder in folders.nearby(start):
        for template, path in paths.items():
            for ending in [""] if folders.is_audio(path) else _USUAL_ENDINGS:
                if os.path.isfile(os.path.join(folder, path + ending)):
                    return folder, template, ending
    return None


def _options_for(found: tuple[str, str, str], cells: dict[str, str], start: str) -> dict[str, str]:
    folder, template, ending = found
    parts = os.path.relpath(folder or ".", start or ".").split(os.sep)
    general = [_as_template(part, cells) for part in parts]
    if general != parts or ending:
        return {"path": "/".join([*(p for p in general if p != "."), template + ending])}
    return {} if parts == ["."] else {"root": folder or "."}


def _as_template(name: str, cells: dict[str, str]) -> str:
    """A folder's name, with the column that it stands for: "fold5" may be "fold{fold}"."""
    for key, value in cells.items():
        if name == value:
            return f"{{{key}}}"
        if name.lower() == (key + value).lower():
            return f"{name[: len(key)]}{{{key}}}"
    return name
