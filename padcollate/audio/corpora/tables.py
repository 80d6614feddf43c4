"""Read CSV and TSV text as people save it."""

import contextlib
import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from padcollate.audio.corpora.folders import is_audio
from padcollate.audio.corpora.text import BadRow, split_lines

Rows = Iterator[tuple[int, dict[str, Any]]]  # each with its line number
Lines = Iterator[tuple[int, list[str]]]
IsKey = Callable[[str], bool]  # whether a column holds the path, or a part of it

_DELIMITERS = "\t,;|"
# Text seldom holds the first ones, so they are the likelier separators where several would fit.
_RAREST_FIRST = "\t|;,"
_HEADER_WITHIN = 50
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
_UNCLOSED = 'a quote opens there and is not closed. Write a quote inside a quoted cell as ""'


class NoHeader(Exception):
    """No line near the top names a column of paths."""


def column_name(cell: str) -> str:
    return "_".join(cell.replace("\ufeff", "").strip().strip('"').lower().split())


@contextlib.contextmanager
def long_cells() -> Iterator[None]:
    """Lift the csv module's limit of 131,072 characters, which a long transcript passes."""
    before = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def read(text: str, is_key: IsKey) -> tuple[Rows, str]:
    """The rows under the header, and the delimiter."""
    top = list(islice(split_lines(text), _HEADER_WITHIN))
    number, delimiter, cells = _find_header(top, is_key)
    names = [column_name(cell) for cell in cells]
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise BadRow(number, f"the column {repeated[0]!r:.60} appears twice. Rename one")
    body = text[sum(map(len, top[:number])) :]
    # Below a header, a bar is CSV's separator unless the file's quotes show that it is not.
    lines = _lines(body, delimiter, names, is_key, prefers_csv=delimiter == "|")
    return _records(lines, names, number), delimiter


class _Header(NamedTuple):
    number: int
    delimiter: str
    cells: list[str]

    def merit(self) -> tuple[int, int, int]:
        return sum(bool(cell.strip()) for cell in self.cells), -self.number, len(self.cells)


def _find_header(top: list[str], is_key: IsKey) -> _Header:
    headers = []
    for number, line in enumerate(top, 1):
        for delimiter in _DELIMITERS:
            if any(map(is_key, cells := _cells(line, delimiter))):
                headers.append(_Header(number, delimiter, cells))
    if not headers:
        raise NoHeader
    first = headers[0].number
    # A title may be one word such as "Audio", so then the widest candidate on a later line wins.
    may_be_title = _filled(top[first - 1]) == 1
    rivals = [h for h in headers if h.number == first or (may_be_title and len(h.cells) > 1)]
    return max(rivals, key=_Header.merit)


def read_headless(text: str, names: list[str], is_key: IsKey) -> tuple[Rows, str]:
    """The rows of a file that has no header, and the delimiter that gives a cell for each name."""
    text = re.sub(r"\Asep=.(?=\n)", "", text)  # a note to Excel
    top = [line for line in islice(split_lines(text), _HEADER_WITHIN) if line.strip()]

    def fit(delimiter: str) -> tuple[int, int, int]:
        splits = [(line.rstrip("\n").split(delimiter), _cells(line, delimiter)) for line in top]
        fitting = sum(any(_fits(cells, len(names)) for cells in both) for both in splits)
        # Labels such as "dog|cat" may fit too, but then no cell is a file's name.
        files = sum(any(is_audio(cell.strip()) for cell in cells[:-1]) for _, cells in splits)
        return fitting, files, sum(delimiter in line for line in top)

    delimiter = max(_RAREST_FIRST, key=fit)
    if top and list(map(column_name, _cells(top[0], delimiter))) == list(map(column_name, names)):
        raise BadRow(1, "it is a header, and names is for a file that has none. Leave names out")
    return _records(_lines(text, delimiter, names, is_key), names, 0), delimiter


def first_lines(text: str) -> list[list[str]]:
    """The cells of the first two lines, to suggest options for a file that has no known header."""
    top = list(islice(filter(str.strip, split_lines(text)), _HEADER_WITHIN))
    # A separator comes as often on every line, and punctuation does not.
    delimiter = max(_RAREST_FIRST, key=lambda d: _steady_lines([line.count(d) for line in top]))
    return [[cell.strip() for cell in _cells(line, delimiter)] for line in top[:2]]


def _steady_lines(counts: list[int]) -> int:
    return max(Counter(filter(None, counts)).values(), default=0)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter), [])


def _filled(line: str) -> int:
    return sum(bool(cell.strip()) for cell in re.split(f"[{_DELIMITERS}]", line))


def _fits(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not "".join(cells[width:]).strip()


def _lines(
    body: str, delimiter: str, names: list[str], is_key: IsKey, *, prefers_csv: bool = False
) -> Lines:
    if '"' in body and (
        delimiter in ",;" or _escapes_quotes(body, delimiter, names, is_key, prefers_csv)
    ):
        return _quoted(body, delimiter)
    return _unquoted(body, delimiter)


def _unquoted(body: str, delimiter: str) -> Lines:
    return enumerate((line.rstrip("\n").split(delimiter) for line in split_lines(body)), 1)


def _escapes_quotes(
    body: str, delimiter: str, names: list[str], is_key: IsKey, prefers_csv: bool
) -> bool:
    """Corpora leave quotes as they are. Spreadsheets and pandas escape them as CSV does."""
    width, all_enclosed, escaped = len(names), True, prefers_csv
    looks_like_audio = set()
    for _, cells in _unquoted(body, delimiter):
        if len(cells) != width and _needs_quoting(cells, delimiter, width):
            return True
        if prefers_csv and any(cells):
            # A line that fits but has no file's name, as others do, continues a quoted cell.
            looks_like_audio.add(any(is_audio(cell.strip(' "')) for cell in cells))
            if len(looks_like_audio) > 1:
                return True
        for name, cell in zip(names, cells):
            if '"' in cell and (not prefers_csv or cell.lstrip().startswith('"')):
                all_enclosed = all_enclosed and _QUOTED.fullmatch(cell.strip()) is not None
                escaped = escaped or '""' in cell or is_key(name)
    return all_enclosed and escaped


def _needs_quoting(cells: list[str], delimiter: str, width: int) -> bool:
    """Whether a line with the wrong number of cells may have quoted a separator or a newline."""
    if not _fits(cells, width):
        return bool("".join(cells).strip())
    try:
        (as_csv,) = csv.reader([delimiter.join(cells)], delimiter=delimiter, strict=True)
    except csv.Error:
        return False
    return width <= len(as_csv) < len(cells)


def _quoted(body: str, delimiter: str) -> Lines:
    record: list[str] = []

    def remembered() -> Iterator[str]:
        for line in split_lines(body):
            record.append(line)
            yield line

    number = 1
    try:
        for cells in csv.reader(remembered(), delimiter=delimiter, skipinitialspace=True):
            if '"' in record[0]:
                _check_closed("".join(record), delimiter)
            yield number, cells
            number += len(record)
            record.clear()
    except csv.Error:
        raise BadRow(number, _UNCLOSED) from None


def _check_closed(record: str, delimiter: str) -> None:
    """Raise `csv.Error` for a stray quote, which would vanish or swallow the rows after it."""
    tight = re.sub(f'" +(?=[{delimiter}\n]|$)', '"', record)
    list(csv.reader(io.StringIO(tight), delimiter=delimiter, skipinitialspace=True, strict=True))


def _records(lines: Lines, names: list[str], header_line: int) -> Rows:
    needed = max(place for place, name in enumerate(names) if name) + 1
    expected = f"the header has {needed}" if header_line else f"names has {needed}"
    try:
        for number, cells in lines:
            cells = list(map(str.strip, cells))
            if not any(cells):
                continue
            if len(cells) < needed or any(cells[needed:]):
                raise BadRow(
                    number,
                    f"it has {len(cells)} cell{'s' * (len(cells) > 1)}, and {expected}. "
                    "Fill in the row, or quote any cell that holds the separator",
                )
            row = dict(zip(names, cells))
            row.pop("", None)  # a spreadsheet's margin, or pandas' row number
            yield header_line + number, row
    except BadRow as fault:
        raise BadRow(header_line + fault.number, fault.cause) from None
