"""The options that say how a corpus is laid out."""

import os
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, cast

from padcollate._util.checks import check_choice
from padcollate._util.formatting import call_code, printable
from padcollate.audio.reading.byte_source import FilePath
from padcollate.errors import AudioError, Offer

Segment = tuple[str, str | None] | Literal["nemo", False] | None
Unit = Literal["s", "ms", "samples"]
Root = FilePath | Mapping[Any, FilePath] | None
# Each piece of literal text, with the column that follows it.
Template = list[tuple[str, str | None]]
Types = Mapping[str, Callable[[Any], Any]]


class ManifestOptions:
    """The options of `AudioFiles` that describe a manifest, checked."""

    def __init__(
        self,
        *,
        root: Root = None,
        path: str | Sequence[str] | None = None,
        names: Iterable[str] | None = None,
        types: Types | None = None,
        encoding: str | None = None,
        segment: Segment = None,
        unit: Unit = "s",
    ) -> None:
        self.root: str | None = None
        # The starts of paths and what replaces each, longest first.
        self.replacements: list[tuple[str, str]] = []
        if isinstance(root, Mapping):
            pairs = [(_with_slashes(old), _check_root(new)) for old, new in root.items()]
            self.replacements = sorted(pairs, key=lambda pair: -len(pair[0]))
        elif root is not None:
            self.root = _check_root(root)
        # A column or a template for each of a clip's files.
        self.paths: list[str] = []
        if path is not None:
            self.paths = _check_names("path", [path] if isinstance(path, str) else path)
        self.names = None if names is None else _check_names("names", names)
        self.types = {} if types is None else types
        if not isinstance(self.types, Mapping) or not all(map(callable, self.types.values())):
            raise TypeError(
                'types must map names of columns to types or functions, as in {"label": int}, '
                f"not {types!r:.80}."
            )
        self.encoding = encoding
        self.segment = _check_segment(segment)
        self.unit = unit
        check_choice("unit", unit, ("s", "ms", "samples"))
        if unit != "s" and not isinstance(self.segment, tuple):
            raise ValueError(
                f"unit={unit!r} is the unit of the columns that segment names. "
                'Name them, as in segment=("start", "end").'
            )

    def path_columns(self) -> list[str]:
        """The columns that `path` names."""
        return [column for path in self.paths for _, column in parse_template(path) if column]

    def other_columns(self) -> list[str]:
        """The columns that `types` and `segment` name."""
        times = self.segment if isinstance(self.segment, tuple) else ()
        return [*self.types, *filter(None, times)]

    def refuse(self, source: str, *options: str) -> None:
        """Raise if any of these options was given, since `source` would ignore it."""
        values = vars(self) | {"path": self.paths, "root": self.root or self.replacements}
        if given := [option for option in options if values[option]]:
            raise AudioError(f"{source}, so {given[0]} has no meaning. Leave it out.")


def offer(purpose: str, **options: Any) -> Offer:
    """Options of `AudioFiles` to paste. `padcollate check` shows them as its flags."""
    return Offer(purpose, call_code("AudioFiles", options, "..."), options)


def _check_root(root: Any) -> str:
    if not isinstance(root, str | bytes | os.PathLike):
        raise TypeError(f"root must be the path of a folder, not {root!r:.60}.")
    folder = os.path.expanduser(os.fsdecode(root))
    if not os.path.isdir(folder or "."):
        start = "" if os.path.isabs(folder) else f" It is relative to {printable(os.getcwd())}."
        raise AudioError(f"The root, {printable(folder):.300}, is not a folder.{start}")
    return folder


def _with_slashes(start: Any) -> str:
    """The start of a path, as whole folders."""
    if not isinstance(start, str | bytes | os.PathLike) or not start:
        raise TypeError(f"Each key of root must be the start of some paths, not {start!r:.60}.")
    return os.fsdecode(start).replace("\\", "/").rstrip("/") + "/"


def is_template(path: str) -> bool:
    return "{" in path or "}" in path


def parse_template(path: str) -> Template:
    """The pieces of a template, or the one piece that a column's name is."""
    if not is_template(path):
        return [("", path)]
    try:
        parts = list(string.Formatter().parse(path))
    except ValueError:
        parts = []
    has_extras = any(column == "" or spec or conversion for _, column, spec, conversion in parts)
    if has_extras or not any(column for _, column, _, _ in parts):
        raise AudioError(
            f"path is {path!r:.100}, and a template holds only plain names of columns in braces, "
            'as in "wavs/{id}.wav". For any other path, pass a list of rows as the source.'
        )
    return [(text, column) for text, column, _, _ in parts]


def _check_names(option: str, names: Any) -> list[str]:
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else []
    are_names = listed and all(isinstance(name, str) and name for name in listed)
    if not are_names or len(set(listed)) < len(listed):
        raise TypeError(
            f'{option} must be a list of different names of columns, such as ["wav", "text"], '
            f"not {names!r:.100}."
        )
    return listed


def _check_segment(segment: Any) -> Segment:
    if isinstance(segment, tuple | list) and len(segment) == 2:
        start, end = segment
        if isinstance(start, str) and isinstance(end, str | None) and start != end:
            return start, end
    elif segment is None or segment is False or segment == "nemo":
        return cast(Segment, segment)
    raise ValueError(
        'segment must name two columns, as in ("start", "end"), or be "nemo" or False, '
        f"not {segment!r:.60}."
    )
