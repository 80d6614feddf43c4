"""Read a manifest as people save it: its bytes as text, and that as CSV, TSV or JSON rows."""

import contextlib
import csv
import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any

from padcollate._util.formatting import printable
from padcollate.audio.corpora.listing import is_audio
from padcollate.audio.corpora.options import offer
from padcollate.errors import AudioError, Explanation

Rows = Iterator[tuple[int, dict[str, Any]]]  # each with its line number
Lines = Iterator[tuple[int, list[str]]]
IsPath = Callable[[str], bool]  # whether a column holds the path, or a part of it

# Real manifests shrink by a factor of 5 to 50. A small file must not be able to fill the memory.
_MAX_EXPANSION = 200
_ALWAYS_UNPACKED = 256 * 2**20
# Text seldom holds the first ones, so they are the likelier separators where several would fit.
_DELIMITERS = "\t|;,"
_HEADER_WITHIN = 50
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
_UNCLOSED = 'a quote opens there and is not closed. Write a quote inside a quoted cell as ""'
# Files that were joined with `cat` may have a byte-order mark on any line.
_SPACE = re.compile(r"[\s\ufeff]*")


class BadRow(Exception):
    """A row's or line's number, its fault, and any advice. Its catcher adds the file's name."""

    def at(self, place: str) -> AudioError:
        """`place` is what comes before the number, such as "list.csv, line"."""
        number, cause, *advice = self.args
        return Explanation(f"{place} {number}: {cause}.", advice=advice).as_error(AudioError)


def read_text(path: str, encoding: str | None) -> str:
    """A file's text, with every kind of line ending made a newline."""
    data = _read_bytes(path)
    encoding = encoding or json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except LookupError:
        fact = f'encoding must name a text encoding, such as "cp1252", not {encoding!r:.60}.'
        raise AudioError(fact) from None
    except UnicodeDecodeError as error:
        raise BadRow(
            error.object.count(b"\n", 0, error.start) + 1,
            f"the byte {error.object[error.start]:#04x} is not {encoding} text. Save the manifest "
            'as UTF-8 ("CSV UTF-8" in Excel), or name its encoding. If it is gzipped, end its name '
            'with ".gz"',
            offer("If it was saved on Windows in a Western European language", encoding="cp1252"),
        ).at(f"{printable(path)}, line") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").removeprefix("\ufeff")


def _read_bytes(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read()
        if not path.lower().endswith(".gz"):
            return data
        limit = max(_ALWAYS_UNPACKED, _MAX_EXPANSION * len(data))
        # A seek unpacks the file and keeps none of it.
        if gzip.GzipFile(fileobj=io.BytesIO(data)).seek(limit + 1) <= limit:
            return gzip.decompress(data)
        cause = f"it unpacks to over {_MAX_EXPANSION} times its size. Unpack it with gunzip first"
    except (gzip.BadGzipFile, EOFError, zlib.error):
        cause = "it is not a whole gzip file. Copy it again, or take .gz off its name if it is text"
    except OSError as error:
        cause = str(error.strerror)
    raise AudioError(f"Cannot read {printable(path)}: {cause}.")


def split_lines(text: str) -> Iterator[str]:
    """Each line with its newline. Unlike `splitlines`, it leaves U+2028 and the like in a cell."""
    return (line[0] for line in re.finditer(r".*\n|.+", text))


def is_json(text: str) -> bool:
    return re.match(r"\s*(\{|\[\s*[{\]])", text) is not None


def read_json(text: str, is_path: IsPath) -> tuple[Rows, str]:
    """The rows, and what their numbers count: "line" or "entry"."""
    values = _json_values(text)
    line, first = next(values)
    if second := next(values, None):
        return _objects(chain([(line, first), second], values)), "line"
    if isinstance(first, list):
        return _objects(enumerate(first, 1)), "entry"
    is_keyed = isinstance(first, dict) and all(isinstance(row, dict) for row in first.values())
    if not is_keyed or any(map(is_path, first)):
        return _objects(iter([(line, first)])), "line"
    # `json` keeps only the last of two equal keys, which would drop a clip.
    ids = json.loads(text, object_pairs_hook=lambda pairs: [key for key, _ in pairs])
    if repeated := _repeated(ids):
        raise BadRow(line, f"its object has the id {repeated[0]!r:.60} twice. Rename one")
    return _keyed(first), "entry"


def _json_values(text: str) -> Iterator[tuple[int, Any]]:
    """Each JSON value in the text, with the line on which it starts."""
    decode = json.JSONDecoder().raw_decode
    line, start, end = 1, 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line += text.count("\n", start, space.end())
        start = space.end()
        try:
            value, end = decode(text, start)
        except (ValueError, RecursionError) as error:
            raise BadRow(line, f"it is not JSON from there on ({error}). Fix it") from None
        yield line, value


def _objects(values: Iterator[tuple[int, Any]]) -> Rows:
    for number, row in values:
        if not isinstance(row, dict):
            raise BadRow(number, "it is not a JSON object. Write one object for each clip")
        yield number, row


def _keyed(rows: dict[str, dict[str, Any]]) -> Rows:
    for number, (key, row) in enumerate(rows.items(), 1):
        # A row's own "id" wins, and its key is kept beside it.
        yield number, {"id" if row.get("id", key) == key else "manifest_id": key, **row}


def _repeated(names: list[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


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


def read_table(text: str, is_path: IsPath) -> tuple[Rows, str] | None:
    """The rows under the header, and the delimiter. None if no line names a column of paths."""
    top = list(islice(split_lines(text), _HEADER_WITHIN))
    headers = []
    for number, line in enumerate(top, 1):
        for delimiter in _DELIMITERS:
            cells = _cells(line, delimiter)
            # A row may have a cell such as "wav" too, but then it also names a file.
            if any(map(is_path, cells)) and not any(map(_names_a_file, cells)):
                filled = sum(bool(cell.strip()) for cell in cells)
                # A title may be one word such as "Audio", so a later line with more columns wins.
                rank = (filled == 1, number, -filled, -len(cells))
                headers.append((rank, number, delimiter, cells))
    if not headers:
        return None
    _, number, delimiter, cells = min(headers)
    names = list(map(column_name, cells))
    if repeated := _repeated([name for name in names if name]):
        raise BadRow(number, f"the column {repeated[0]!r:.60} appears twice. Rename one")
    # The lines down to the header are left blank, so that rows keep their numbers.
    body = "\n" * number + text[sum(map(len, top[:number])) :]
    # Below a header, a bar is CSV's separator unless the file's quotes show that it is not.
    lines = _lines(body, delimiter, names, is_path, prefers_csv=delimiter == "|")
    return _records(lines, names, "the header"), delimiter


def _names_a_file(cell: str) -> bool:
    return is_audio(cell.strip(' "')) and not re.search("[\t|;,]", cell)


def read_headless(text: str, names: list[str], is_path: IsPath) -> tuple[Rows, str]:
    """The rows of a file that has no header, and the delimiter that gives a cell for each name."""
    text = re.sub(r"\Asep=.(?=\n)", "", text)  # a note to Excel
    top = _first_lines(text)

    def fit(delimiter: str) -> tuple[int, int, int]:
        splits = [(line.rstrip("\n").split(delimiter), _cells(line, delimiter)) for line in top]
        fitting = sum(any(_fits(cells, len(names)) for cells in both) for both in splits)
        # Labels such as "dog|cat" may fit too, but then no cell is a file's name.
        files = sum(any(is_audio(cell.strip()) for cell in cells[:-1]) for _, cells in splits)
        return fitting, files, sum(delimiter in line for line in top)

    delimiter = max(_DELIMITERS, key=fit)
    if top and not fit(delimiter)[0] and all(len(line.split()) == len(names) for line in top):
        return _records(enumerate(map(str.split, split_lines(text)), 1), names, "names"), " "
    if top and list(map(column_name, _cells(top[0], delimiter))) == list(map(column_name, names)):
        raise BadRow(1, "it is a header, and names is for a file that has none. Leave names out")
    lines = _lines(text, delimiter, names, is_path, prefers_csv=False)
    return _records(lines, names, "names"), delimiter


def first_cells(text: str) -> list[list[str]]:
    """The cells of the first two lines, to suggest options for a file that has no known header."""
    top = _first_lines(text)
    delimiter = max(_DELIMITERS, key=lambda mark: sum(mark in line for line in top))
    return [[cell.strip() for cell in _cells(line, delimiter)] for line in top[:2]]


def _first_lines(text: str) -> list[str]:
    return list(islice(filter(str.strip, split_lines(text)), _HEADER_WITHIN))


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter), [])
    except csv.Error:  # Python 3.10 refuses a NUL
        return [line]


def _fits(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not "".join(cells[width:]).strip()


def _lines(
    body: str, delimiter: str, names: list[str], is_path: IsPath, *, prefers_csv: bool
) -> Lines:
    if '"' in body and (
        delimiter in ",;" or _escapes_quotes(body, delimiter, names, is_path, prefers_csv)
    ):
        return _quoted(body, delimiter)
    return _unquoted(body, delimiter)


def _unquoted(body: str, delimiter: str) -> Lines:
    return enumerate((line.rstrip("\n").split(delimiter) for line in split_lines(body)), 1)


def _escapes_quotes(
    body: str, delimiter: str, names: list[str], is_path: IsPath, prefers_csv: bool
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
                escaped = escaped or '""' in cell or is_path(name)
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
    # Only a strict reader refuses a stray quote, which would vanish or swallow the rows after it.
    # It refuses spaces after a quoted cell too, so those go first.
    quoted_cell = f"(?<![^{delimiter}\n]) *({_QUOTED.pattern})(?: +(?![^{delimiter}\n]))?"
    lines = split_lines(re.sub(quoted_cell, r"\1", body))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error:
        raise BadRow(number, _UNCLOSED) from None


def _records(lines: Lines, names: list[str], named_by: str) -> Rows:
    needed = max(place for place, name in enumerate(names) if name) + 1
    for number, cells in lines:
        cells = list(map(str.strip, cells))
        if not any(cells):
            continue
        if len(cells) < needed or any(cells[needed:]):
            raise BadRow(
                number,
                f"it has {len(cells)} cell{'s' * (len(cells) > 1)}, and {named_by} has {needed}. "
                "Fill in the row, or quote any cell that holds the separator",
            )
        row = dict(zip(names, cells))
        row.pop("", None)  # a spreadsheet's margin, or pandas' row number
        yield number, row
