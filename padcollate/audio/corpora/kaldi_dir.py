"""Read a Kaldi data folder: `wav.scp`, with `segments`, `text` and `utt2spk` beside it."""

import os
import re
from collections.abc import Iterator
from typing import Any

from padcollate._util.formatting import printable
from padcollate.audio.corpora.tables import Rows
from padcollate.audio.corpora.text import BadRow, read_text, split_lines
from padcollate.errors import AudioError

Table = dict[str, tuple[int, str]]  # each id's line number, and the rest of its line

_LABELS = {"text": "text", "speaker": "utt2spk"}


def is_scp(path: str) -> bool:
    return path.lower().removesuffix(".gz").endswith(".scp")


def read(scp: str, encoding: str | None, *, whole: bool) -> tuple[Rows, str]:
    """The utterances, and the file whose lines they are. `whole` leaves out the segments."""
    recordings = _recordings(scp, encoding)
    files = {column: file for column, name in _LABELS.items() if (file := _beside(scp, name))}
    labels = {column: _table(file, encoding) for column, file in files.items()}
    segments = None if whole else _beside(scp, "segments")
    if segments is None:
        utterances = recordings
        rows: Rows = ((line, {"path": path, "id": key}) for key, (line, path) in recordings.items())
    else:
        utterances = _table(segments, encoding)
        rows = _segments(utterances, recordings)
    source = segments or scp
    if not whole:
        for column, table in labels.items():
            _check_ids_match(table, files[column], utterances, source)
    return _labelled(rows, labels), source


def _recordings(scp: str, encoding: str | None) -> Table:
    recordings = _table(scp, encoding)
    for line, source in recordings.values():
        if cause := _why_not_a_file(source):
            raise BadRow(line, cause).at(f"{printable(scp)}, line")
    return recordings


def _check_ids_match(labels: Table, file: str, utterances: Table, source: str) -> None:
    if labels and utterances and labels.keys().isdisjoint(utterances):
        raise AudioError(
            f"No id in {printable(file)}, such as {next(iter(labels))!r:.60}, is in "
            f"{printable(source)}. Put the folder's segments file beside it, or pass "
            "segment=False to read whole recordings with no labels."
        )


def _beside(scp: str, name: str) -> str | None:
    path = os.path.join(os.path.dirname(scp), name)
    return next(filter(os.path.isfile, (path, f"{path}.gz")), None)


def _table(path: str, encoding: str | None) -> Table:
    table: Table = {}
    for line, key, rest in _entries(read_text(path, encoding)):
        if key in table:
            raise AudioError(
                f"{printable(path)}, line {line}: the id {key!r:.60} is also on line "
                f"{table[key][0]}. Give each line its own id."
            )
        table[key] = line, rest
    return table


def _entries(text: str) -> Iterator[tuple[int, str, str]]:
    for number, line in enumerate(split_lines(text), 1):
        if words := line.lstrip("\ufeff").split(None, 1):
            yield number, words[0], words[1].strip() if len(words) > 1 else ""


def _why_not_a_file(source: str) -> str | None:
    if source.endswith("|") or source == "-":
        return (
            f"{source!r:.120} is a command or a pipe, and padcollate never runs one. Write the "
            "audio file's own path there: FLAC, MP3 and uncompressed SPHERE need no converting"
        )
    if re.search(r"\.ark:\d+(\[.*\])?$", source):
        return f"{source!r:.120} is a place in a Kaldi archive. List audio files instead"
    return None if source else "it has an id and no path. Add the path, or delete the line"


def _segments(segments: Table, recordings: Table) -> Rows:
    has_channels = any(len(rest.split()) == 4 for _, rest in segments.values())
    for key, (line, rest) in segments.items():
        words = rest.split()
        if len(words) not in (3, 4):
            wanted = "utterance, recording, start, end, and a channel if you need one"
            raise BadRow(line, f"it has {len(words) + 1} fields. Write {wanted}")
        recording, start, end, *channel = words
        if recording not in recordings:
            cause = f"the recording {recording!r:.60} is not in the .scp file. Add it there"
            raise BadRow(line, f"{cause}, or delete this line")
        path = recordings[recording][1]
        row: dict[str, Any] = {"path": path, "id": key, "recording": recording}
        row |= {"start": start, "end": end}
        if has_channels:
            row["channel"] = _channel(line, *channel)
        yield line, row


def _channel(line: int, word: str = "-1") -> int | None:
    """None is every channel, which Kaldi writes as -1."""
    if word != "-1" and not (word.isdecimal() and len(word) < 9):
        raise BadRow(line, f"its channel is {word!r:.20}. Write a number, with 0 for the first")
    return None if word == "-1" else int(word)


def _labelled(rows: Rows, labels: dict[str, Table]) -> Rows:
    for line, row in rows:
        for column, table in labels.items():
            row[column] = table.get(row["id"], (0, None))[1]
        yield line, row
