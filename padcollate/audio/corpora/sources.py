"""List the clips in a folder, a manifest, a Kaldi folder, or Python's own paths and rows."""

import contextlib
import copy
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch

from padcollate._util.formatting import printable, shortened
from padcollate.audio.corpora import columns, manifests
from padcollate.audio.corpora.listing import ENDINGS, Listing, is_audio, shown_path
from padcollate.audio.corpora.manifests import BadRow, Rows, read_text
from padcollate.audio.corpora.options import ManifestOptions, offer
from padcollate.audio.corpora.rows import Origin, add_rows
from padcollate.errors import Advice, AudioError, Explanation, Offer
from padcollate.structure.kinds import inherits

KaldiTable = dict[str, tuple[int, str]]  # each id's line number, and the rest of its line

_COLUMN_OPTIONS = ("path", "names", "types", "encoding", "segment")
_KALDI_LABELS = {"text": "text", "speaker": "utt2spk"}
# A channel of -1 is every channel.
_KALDI_SEGMENT = re.compile(r"(\S+)\s+(\S+)\s+(\S+)(?:\s+(?:-1|(\d{1,8})))?")
_LISTS = {"metadata.csv", "metadata.jsonl", "wav.scp"}
_NOTHING = object()
_FIRST_BYTES = 2**16
# Advice makes up names for at most this many columns.
_MOST_NAMES = 12
_DICT = Explanation(
    "The source is a dict, which may hold paths and their labels, or a corpus's splits.",
    advice=[
        Offer("For paths and labels", 'AudioFiles(source.items(), names=["path", "label"])'),
        Offer("For only the paths", "AudioFiles(list(source))"),
        Offer("For one split", 'AudioFiles(source["train"])'),
    ],
)


def list_clips(source: Any, options: ManifestOptions) -> Listing:
    """The clips in anything that `AudioFiles` takes as its source."""
    if inherits(type(source), "datasets", "Dataset"):
        from padcollate.audio.corpora.tables import TableListing  # datasets is optional

        return TableListing(source, options)
    if isinstance(source, Mapping):
        raise _DICT.as_error(AudioError)
    if inherits(type(source), "datasets", "IterableDataset"):
        raise AudioError(
            "A streaming table has no rows to index. Load it without streaming=True, or give it to "
            "BucketStream, with pc.audio.duration for its lengths."
        )
    listing = Listing()
    if isinstance(source, str | bytes | os.PathLike):
        _add_path(listing, os.path.expanduser(os.fsdecode(source)), options)
    elif hasattr(source, "itertuples"):
        options.refuse("A DataFrame names its own columns", "names")
        _add_entries(listing, _data_frame_rows(source), options)
    elif isinstance(source, Iterable):
        _add_entries(listing, source, options)
    else:
        raise AudioError(f"The source must be a folder, manifest or list, not {source!r:.60}.")
    return listing


def _add_entries(listing: Listing, source: Iterable[Any], options: ManifestOptions) -> None:
    entries = iter(sorted(source) if isinstance(source, set) else source)
    first = next(entries, _NOTHING)
    if first is _NOTHING:
        raise AudioError("The list of files is empty. Check the pattern that made it.")
    entries = chain([first], entries)
    origin = Origin("The list", "row", [options.root or ""], options)
    if isinstance(first, Mapping | tuple | list):
        options.refuse("The rows are not read from a file", "encoding")
        listing.place = "row {}"
        add_rows(listing, origin, _python_rows(entries, options))
        return
    for place, path in enumerate(entries):
        if not isinstance(path, str | bytes | os.PathLike):
            raise AudioError(f"Item {place} of the list is {path!r:.60}, not a path.")
        name = os.fsdecode(path)
        listing.paths.append(origin.replaced(name) or os.path.join(options.root or "", name))
    options.refuse("A list of paths has no columns", *_COLUMN_OPTIONS)


def _python_rows(entries: Iterable[Any], options: ManifestOptions) -> Rows:
    names = options.names
    for number, entry in enumerate(entries):
        if isinstance(entry, Mapping):
            options.refuse("Rows that are dicts name their own columns", "names")
            pairs: Iterable[tuple[Any, Any]] = entry.items()
        elif not isinstance(entry, tuple | list):
            raise BadRow(number, f"it is {entry!r:.60}. Give a dict or a tuple for every clip")
        elif keys := names or getattr(entry, "_fields", None):
            if len(entry) != len(keys):
                raise BadRow(number, f"it has {len(entry)} values, and names has {len(keys)}")
            pairs = zip(keys, entry)
        else:
            guess = ["path", *(f"column{n}" for n in range(2, min(len(entry), _MOST_NAMES) + 1))]
            cause = f"it is {entry!r:.60}, not a path or a dict"
            raise BadRow(number, cause, offer("To name its values", names=guess))
        # A row of a large tensor would otherwise be packed with the whole tensor's storage.
        yield number, {k: v.clone() if isinstance(v, torch.Tensor) else v for k, v in pairs}


def _data_frame_rows(frame: Any) -> Iterator[dict[Any, Any]]:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise AudioError(f"The DataFrame has the column {repeated!r:.60} twice. Rename one.")
    # NaN, NA and NaT all become None, which `Maybe` takes.
    values, keys = frame.astype(object).where(frame.notna(), None), list(frame.columns)
    return (dict(zip(keys, row)) for row in values.itertuples(index=False, name=None))


def _add_path(listing: Listing, path: str, options: ManifestOptions) -> None:
    shown = shown_path(path)
    if not os.path.exists(path):
        raise AudioError(f"{shown} does not exist. Pass a folder, a manifest or a list of paths.")
    if os.path.isdir(path):
        options.refuse(f"{shown} is a folder, not a manifest", "root", *_COLUMN_OPTIONS)
        _add_folder(listing, path)
    elif is_audio(os.path.basename(path)):
        options.refuse(f"{shown} is audio, not a manifest", "root", *_COLUMN_OPTIONS)
        listing.paths.append(path)
    elif _has_ending(path, ".scp"):
        _add_kaldi(listing, path, options)
    else:
        with manifests.long_cells():
            _add_manifest(listing, path, options)


def _has_ending(path: str, *endings: str) -> bool:
    return path.lower().removesuffix(".gz").endswith(endings)


def _add_folder(listing: Listing, folder: str) -> None:
    def refuse(error: OSError) -> None:
        raise AudioError(f"Cannot list {printable(str(error.filename))}: {error.strerror}.")

    files, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:  # a link back up the tree, or a second way into one folder
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        files += [os.path.join(parent, name) for name in names if is_audio(name)]
        for name in sorted(_LISTS.intersection(names)):
            _check_has_no_labels(folder, os.path.join(parent, name))
    for file in sorted(files):
        listing.paths.append(file)
    if not files:
        raise AudioError(
            f"There is no audio file under {printable(folder)}. These endings count: {ENDINGS}. "
            "For others, pass a list of paths."
        )


def _check_has_no_labels(folder: str, manifest: str) -> None:
    """Raise for Kaldi's list, or one with a file_name column, as `datasets` keeps labels."""
    with contextlib.suppress(OSError), open(manifest, "rb") as file:
        head = file.read(_FIRST_BYTES)
        text = head.decode(json.detect_encoding(head), "replace")
        if manifest.endswith(".scp") or "file_name" in text:
            offers = [
                Offer("To read that", f"AudioFiles({manifest!r})"),
                Offer(
                    "For whole files alone", f'AudioFiles(sorted(Path({folder!r}).rglob("*.wav")))'
                ),
            ]
            fact = (
                f"The folder would be read without the labels or segments of {printable(manifest)}."
            )
            raise Explanation(fact, advice=offers).as_error(AudioError)


def _add_manifest(listing: Listing, manifest: str, options: ManifestOptions) -> None:
    shown, text = printable(manifest), read_text(manifest, options.encoding)
    if not text.replace("\ufeff", "").strip():
        raise AudioError(f"{shown} is empty.")
    folders = [os.path.dirname(manifest) if options.root is None else options.root]
    # Common Voice keeps its clips in a folder that the manifest leaves out.
    if os.path.isdir(clips := os.path.join(folders[0], "clips")):
        folders.append(clips)
    origin = Origin(shown, "line", folders, options)
    try:
        rows, origin = _manifest_rows(text, origin)
    except BadRow as fault:
        raise fault.at(f"{shown}, line") from None
    del text  # a table's rows keep only the part below the header
    listing.place = f"{origin.counted} {{}} of the manifest"
    add_rows(listing, origin, rows)


def _manifest_rows(text: str, origin: Origin) -> tuple[Rows, Origin]:
    options = origin.options
    is_path = columns.path_test(options)
    if manifests.is_json(text) or _has_ending(origin.name, ".json", ".jsonl"):
        options.refuse(f"{origin.name} is JSON, which names its own columns", "names")
        rows, counted = manifests.read_json(text, is_path)
        return rows, origin._replace(counted=counted)
    if options.names:
        rows, delimiter = manifests.read_headless(text, options.names, is_path)
    elif table := manifests.read_table(text, is_path):
        rows, delimiter = table
    else:
        raise _no_header(origin, manifests.first_cells(text))
    return rows, origin._replace(delimiter=delimiter)


def _no_header(origin: Origin, lines: list[list[str]]) -> AudioError:
    """The error for a table in which no line names the paths, given its first two lines."""
    first, named = lines[0], origin.options.path_columns()
    wanted = f"column {named[0]!r:.60}" if named else "column of paths"
    fact = f"{origin.name} has no {wanted}: its first line is {shortened(repr(first), 200)}."
    unnamed = {f"column{number}": cell for number, cell in enumerate(first, 1)}
    advice: list[Advice]
    if len(first) <= _MOST_NAMES and (column := origin.audio_column(unnamed)):
        advice = [offer("If it has no header", names=list(unnamed), path=column)]
    else:
        # Lines of other widths are no header and row, so nothing is offered for them.
        row = dict(zip(first, lines[-1])) if len(first) == len(lines[-1]) else {}
        advice = [
            origin.path_advice(row),
            "If it has no header, also give names, with one for each column.",
            "If it is not CSV, TSV or JSON, split its lines in Python and pass them as rows. The "
            "manual has recipes for fairseq, AudioSet and VoxCeleb.",
        ]
    return Explanation(fact, advice=advice).as_error(AudioError)


def _add_kaldi(listing: Listing, scp: str, options: ManifestOptions) -> None:
    """Add the utterances of `wav.scp`, with the `segments`, `text` and `utt2spk` beside it."""
    options.refuse("Kaldi's files have fixed columns", "path", "names", "segment")
    source, is_whole = scp, options.segment is False
    utterances = recordings = _kaldi_table(scp, options.encoding)
    _check_are_files(scp, recordings)
    rows: Rows = ((line, {"path": path, "id": key}) for key, (line, path) in recordings.items())
    if not is_whole and (segments := _beside(scp, "segments")):
        source, utterances = segments, _kaldi_table(segments, options.encoding)
        rows = _kaldi_segments(utterances, recordings)
        options = copy.copy(options)
        options.segment = ("start", "end")
        listing.place = "line {} of segments"
        listing.picks_channels = True
    for column, name in _KALDI_LABELS.items():
        if file := _beside(scp, name):
            labels = _kaldi_table(file, options.encoding)
            if not is_whole and labels and utterances and labels.keys().isdisjoint(utterances):
                raise AudioError(
                    f"No id in {printable(file)}, such as {next(iter(labels))!r:.60}, is in "
                    f"{printable(source)}. Put the folder's segments file beside it, or pass "
                    "segment=False to read whole recordings with no labels."
                )
            rows = _labelled(rows, column, labels)
    # Kaldi's paths start where its scripts run, which is not the data folder.
    folders = ["", os.path.dirname(scp)] if options.root is None else [options.root]
    add_rows(listing, Origin(printable(source), "line", folders, options), rows)


def _beside(scp: str, name: str) -> str | None:
    path = os.path.join(os.path.dirname(scp), name)
    return next(filter(os.path.isfile, (path, f"{path}.gz")), None)


def _kaldi_table(path: str, encoding: str | None) -> KaldiTable:
    table: KaldiTable = {}
    for number, line in enumerate(manifests.split_lines(read_text(path, encoding)), 1):
        if words := line.lstrip("\ufeff").split(None, 1):
            key, *rest = words
            if key in table:
                raise AudioError(
                    f"{printable(path)}, line {number}: the id {key!r:.60} is also on line "
                    f"{table[key][0]}. Give each line its own id."
                )
            table[key] = number, "".join(rest).strip()
    return table


def _check_are_files(scp: str, recordings: KaldiTable) -> None:
    for line, path in recordings.values():
        is_in_archive = re.search(r"\.ark:\d+(\[.*\])?$", path)
        if path in ("", "-") or path.endswith("|") or is_in_archive:
            raise AudioError(
                f"{printable(scp)}, line {line}: {path!r:.120} is no path of a file. padcollate "
                "never runs a command, and reads no archive. Write the audio file's own path "
                "there: FLAC, MP3 and uncompressed SPHERE need no converting."
            )


def _kaldi_segments(segments: KaldiTable, recordings: KaldiTable) -> Rows:
    has_channels = any(len(rest.split()) == 4 for _, rest in segments.values())
    for key, (line, rest) in segments.items():
        if not (fields := _KALDI_SEGMENT.fullmatch(rest)):
            wanted = "utterance, recording, start, end, and if you need one a channel from 0"
            raise BadRow(line, f"it ends with {rest!r:.80}. Write {wanted}")
        recording, start, end, channel = fields.groups()
        if recording not in recordings:
            cause = f"the recording {recording!r:.60} is not in the .scp file. Add it there"
            raise BadRow(line, f"{cause}, or delete this line")
        path = recordings[recording][1]
        row: dict[str, Any] = {"path": path, "id": key, "recording": recording}
        row |= {"start": start, "end": end}
        if has_channels:
            row["channel"] = channel and int(channel)
        yield line, row


def _labelled(rows: Rows, column: str, labels: KaldiTable) -> Rows:
    for line, row in rows:
        row[column] = labels.get(row["id"], (0, None))[1]
        yield line, row
