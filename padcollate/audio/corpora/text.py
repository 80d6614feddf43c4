"""Turn a manifest's bytes into text."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator

from padcollate._util.explanation import Advice, Explanation
from padcollate._util.formatting import printable
from padcollate.audio.corpora.options import offer
from padcollate.errors import AudioError

# Real manifests shrink by a factor of 5 to 50. A small file must not be able to fill the memory.
_MAX_EXPANSION = 200
_ALWAYS_UNPACKED = 256 * 2**20


class BadRow(Exception):
    """A fault in a row, or in a line of text. Whoever catches it adds the file's name."""

    def __init__(self, number: int, cause: str, *advice: Advice) -> None:
        self.number = number
        self.cause = cause
        self.advice = advice

    def at(self, place: str) -> AudioError:
        """`place` is what comes before the number, such as "list.csv, line"."""
        headline = f"{place} {self.number}: {self.cause}."
        return Explanation(headline, advice=self.advice).as_error(AudioError)


def read_text(path: str, encoding: str | None) -> str:
    """The text of a file that may be gzipped, with every kind of line ending made a newline."""
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError as error:
        raise AudioError(f"Cannot read {printable(path)}: {error.strerror}.") from None
    if data.startswith(b"\x1f\x8b"):
        data = _unpack(data, path)
    try:
        text = _decode(data, encoding or json.detect_encoding(data))
    except BadRow as fault:
        raise fault.at(f"{printable(path)}, line") from None
    return text.replace("\r\n", "\n").replace("\r", "\n").removeprefix("\ufeff").rstrip("\x1a")


def split_lines(text: str, start: int = 0) -> Iterator[str]:
    """Each line with its newline. Unlike `splitlines`, it leaves U+2028 and the like in a cell."""
    while start < len(text):
        end = text.find("\n", start) + 1 or len(text)
        yield text[start:end]
        start = end


def _unpack(data: bytes, path: str) -> bytes:
    limit = max(_ALWAYS_UNPACKED, _MAX_EXPANSION * len(data))
    unpacked = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(data)) as file:
            while unpacked.tell() <= limit and (block := file.read(2**20)):
                unpacked.write(block)
    except (OSError, EOFError, zlib.error):
        raise AudioError(
            f"{printable(path)} is a gzip file that is damaged or cut short. Copy it again."
        ) from None
    if unpacked.tell() > limit:
        raise AudioError(
            f"{printable(path)} unpacks to over {_MAX_EXPANSION} times its size, which is the "
            "limit for a gzipped manifest. If it is one, unpack it with gunzip first."
        )
    return unpacked.getvalue()


def _decode(data: bytes, encoding: str) -> str:
    not_text = "it holds a NUL byte, so it is not text. Save the manifest as CSV, TSV or JSON"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        if b"\0" in data[:4096] and encoding == "utf-8":
            raise BadRow(1, not_text) from None
        raise BadRow(
            line,
            f"the byte {error.object[error.start]:#04x} is not {encoding.removesuffix('-sig')} "
            'text. Save the manifest as UTF-8 ("CSV UTF-8" in Excel), or name its encoding',
            offer("If it was saved on Windows in a Western European language", encoding="cp1252"),
        ) from None
    if "\0" in text:
        raise BadRow(text.count("\n", 0, text.index("\0")) + 1, not_text)
    return text
