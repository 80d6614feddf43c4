"""List the clips in a folder, a manifest, a Kaldi folder, or Python's own paths and rows."""

import contextlib
import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import torch

from padcollate._util.explanation import Explanation, Offer
from padcollate._util.formatting import printable, shortened
from padcollate.audio.corpora import column_roles, folders, hints, json_rows, kaldi_dir, tables
from padcollate.audio.corpora.listing import Listing
from padcollate.audio.corpora.options import ManifestOptions, offer
from padcollate.audio.corpora.rows import Origin, RowReader
from padcollate.audio.corpora.text import BadRow, read_text
from padcollate.errors import AudioError

_COLUMN_OPTIONS = ("path", "names", "types", "encoding", "segment")
_NOTHING = object()
_FIRST_BYTES = 2**16
_DICT_VALUES = Explanation(
    "The source is a dict, and only its keys are read, as paths.",
    advice=[
        Offer(
            "To keep its values as labels", 'AudioFiles(source.items(), names=["path", "label"])'
        ),
        Offer("To read only the paths", "AudioFiles(list(source))"),
    ],
)


def list_clips(source: Any, options: ManifestOptions) -> tuple[Listing, Explanation | None]:
    """The clips, and a warning if they may not be the ones that were meant."""
    listing = Listing()
    if isinstance(source, str | bytes | os.PathLike):
        return listing, _add_path(listing, os.path.expanduser(os.fsdecode(source)), options)
    if hasattr(source, "itertuples"):
        options.refuse("A DataFrame names its own columns", "names")
        source = _data_frame_rows(source)
    if not isinstance(source, Iterable):
        raise AudioError(f"The source must be a folder, manifest or list, not {source!r:.60}.")
    entries = iter(sorted(source) if isinstance(source, set) else source)
    first = next(entries, _NOTHING)
    if first is _NOTHING:
        raise AudioError("The list of files is empty. Check the pattern that made it.")
    entries = chain([first], entries)
    if not isinstance(first, Mapping | tuple | list):
        _add_paths(listing, entries, options)
        return listing, _DICT_VALUES if isinstance(source, Mapping) else None
    options.refuse("The rows are not read from a file", "encoding")
    listing.place = "row {}"
    origin = Origin("The list", "row", [options.root or ""])
    return listing, _add_rows(listing, _python_rows(entries, options), options, origin)


def _add_rows(
    listing: Listing, rows: tables.Rows, options: ManifestOptions, origin: Origin
) -> Explanation | None:
    reader = RowReader(listing, options, origin)
    reader.add_all(rows)
    if not len(listing):
        raise AudioError(f"{origin.name} has no rows.")
    return reader.warning


def _add_paths(listing: Listing, paths: Iterable[Any], options: ManifestOptions) -> None:
    for place, path in enumerate(paths):
        if not isinstance(path, str | bytes | os.PathLike):
            raise AudioError(f"Item {place} of the list is {path!r:.60}, not a path.")
        listing.paths.append(os.path.join(options.root or "", os.fsdecode(path)))
    options.refuse("A list of paths has no columns", *_COLUMN_OPTIONS)


def _add_path(listing: Listing, path: str, options: ManifestOptions) -> Explanation | None:
    shown = shortened(printable(path), 300)
    if not os.path.exists(path):
        raise AudioError(f"{shown} does not exist. Pass a folder, a manifest or a list of paths.")
    if os.path.isdir(path):
        options.refuse(f"{shown} is a folder, not a manifest", "root", *_COLUMN_OPTIONS)
        return _add_folder(listing, path)
    if folders.is_audio(os.path.basename(path)):
        options.refuse(f"{shown} is audio, not a manifest", "root", *_COLUMN_OPTIONS)
        listing.paths.append(path)
        return None
    if kaldi_dir.is_scp(path):
        return _add_kaldi(listing, path, options)
    with tables.long_cells():
        return _add_manifest(listing, path, options)


def _add_folder(listing: Listing, folder: str) -> Explanation | None:
    files, manifests = folders.contents(folder)
    for file in files:
        listing.paths.append(file)
    if len(listing):
        return _unused_labels(manifests)
    fact = f"There is no audio file under {printable(folder)}."
    if os.path.isfile(scp := os.path.join(folder, "wav.scp")):
        raise AudioError(f"{fact} It is a Kaldi folder, so pass {printable(scp)} instead.")
    raise AudioError(
        f"{fact} These endings count: {folders.ENDINGS}. For others, pass a list of paths."
    )


def _unused_labels(manifests: list[str]) -> Explanation | None:
    """The `datasets` library keeps a folder's labels in a file with a file_name column."""
    for manifest in manifests:
        with contextlib.suppress(OSError), open(manifest, "rb") as file:
            if b"file_name" in file.read(_FIRST_BYTES):
                fact = f"The folder is read without the labels in {printable(manifest)}."
                return Explanation(
                    fact, advice=[Offer("To have them", f"AudioFiles({manifest!r})")]
                )
    return None


def _add_kaldi(listing: Listing, scp: str, options: ManifestOptions) -> Explanation | None:
    options.refuse("Kaldi's files have fixed columns", "path", "names", "segment")
    rows, file = kaldi_dir.read(scp, options.encoding, whole=options.segment is False)
    if file != scp:
        options = copy.copy(options)
        options.segment = ("start", "end")
        listing.place = "line {} of segments"
        listing.picks_channels = True
    # Kaldi's paths start where its scripts run, which is not the data folder.
    starts = ["", os.path.dirname(scp)] if options.root is None else [options.root]
    return _add_rows(listing, rows, options, Origin(printable(file), "line", starts))


def _add_manifest(listing: Listing, manifest: str, options: ManifestOptions) -> Explanation | None:
    shown, text = printable(manifest), read_text(manifest, options.encoding)
    if not text or text.isspace():
        raise AudioError(f"{shown} is empty.")
    folder = os.path.dirname(manifest) if options.root is None else options.root
    is_key, counted, delimiter = column_roles.path_test(options), "line", None
    try:
        if json_rows.is_json(text):
            options.refuse(f"{shown} is JSON, which names its own columns", "names")
            rows, counted = json_rows.read(text, is_key)
        elif options.names:
            rows, delimiter = tables.read_headless(text, options.names, is_key)
        else:
            rows, delimiter = tables.read(text, is_key)
    except BadRow as fault:
        raise fault.at(f"{shown}, line") from None
    except tables.NoHeader:
        if line := json_rows.late_start(text):
            cause = f"it is not JSON, which begins on line {line}. Delete what comes before that"
            raise BadRow(1, cause).at(f"{shown}, line") from None
        raise _no_header(shown, tables.first_lines(text), options) from None
    del text  # a table's rows keep only the part below the header
    listing.place = f"{counted} {{}} of the manifest"
    # Common Voice keeps its clips in a folder that the manifest leaves out.
    clips = os.path.join(folder, "clips")
    starts = [folder, clips] if os.path.isdir(clips) else [folder]
    return _add_rows(listing, rows, options, Origin(shown, counted, starts, delimiter))


def _no_header(shown: str, lines: list[list[str]], options: ManifestOptions) -> AudioError:
    named = options.path_columns()
    wanted = f"column {named[0]!r:.60}" if named else "column of paths"
    fact = f"{shown} has no {wanted}: its first line is {shortened(repr(lines[0]), 200)}."
    return Explanation(fact, advice=hints.for_no_header(lines)).as_error(AudioError)


def _python_rows(entries: Iterable[Any], options: ManifestOptions) -> tables.Rows:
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
            guess = ["path", *(f"column{n}" for n in range(2, min(len(entry), 12) + 1))]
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
