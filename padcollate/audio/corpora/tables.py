"""List the clips in a `datasets` table, whose audio is read from the table's own memory."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import datasets
import pyarrow as pa
from pyarrow import compute

from padcollate._compat.datasets_private import stored_rows
from padcollate._util.formatting import listed
from padcollate.audio.corpora import columns
from padcollate.audio.corpora.listing import File, Listing
from padcollate.audio.corpora.manifests import Rows
from padcollate.audio.corpora.options import ManifestOptions, offer
from padcollate.audio.corpora.rows import Origin, add_rows
from padcollate.audio.reading.damage import Unreadable
from padcollate.errors import AudioError, Explanation

_CHUNK = 1000


class _Cell(pa.BufferReader):  # type: ignore[misc]
    """A cell's bytes as a file, with no copy."""

    where: Callable[[], str]

    @property
    def name(self) -> str:
        """What a warning calls it."""
        return self.where()


class TableListing(Listing):
    """It holds only the columns that say where a clip is. The table keeps the others."""

    place = "row {} of the table"
    # A header in the table costs little to read.
    trusts_durations = False

    def __init__(self, table: Any, options: ManifestOptions) -> None:
        super().__init__()
        options.refuse("A table names its own columns", "names", "encoding")
        if table.format["type"] == "custom":
            raise AudioError(
                "The table has a transform, which AudioFiles would not run. Pass "
                "table.with_format(None), and give the function to the corpus's map."
            )
        table = table.with_format(None)
        options = copy.copy(options)
        options.paths = options.paths or [_audio_column(table)]
        keys = [_key(table, name) for name in options.path_columns()]
        self._audio_keys = [key for key in keys if _holds_audio(table, key)]
        if self._audio_keys and len(self._audio_keys) < len(keys):
            raise AudioError("path mixes audio columns with others. Name only one kind.")
        self._table = table
        self._stored_rows = stored_rows(table)
        packed = _packed_columns(table, options)
        origin = Origin("The table", "row", [options.root or ""], options)
        add_rows(self, origin, self._rows(packed))
        self._keep_in_table([key for key in table.column_names if key not in packed])

    def _keep_in_table(self, unpacked: list[str]) -> None:
        table = self._table
        taken = [*self.column_names, "audio"]
        # Each other column's name in an item, and in the table.
        self._others = {columns.renamed_column(key, taken): key for key in unpacked}
        self.column_names.update(dict.fromkeys(self._others))
        self._labels = _undecoded(table.select_columns(unpacked))
        rates = {getattr(table.features[key], "sampling_rate", None) for key in self._audio_keys}
        self.stated_rate = rates.pop() if len(rates) == 1 else None
        channels = [getattr(table.features[key], "num_channels", None) for key in self._audio_keys]
        self.is_mono = channels == [1]

    def _rows(self, keys: list[str]) -> Rows:
        chunks = self._table.select_columns(keys).with_format("arrow").iter(_CHUNK)
        for number, row in enumerate(row for chunk in chunks for row in self._named(chunk)):
            for key in self._audio_keys:
                row[key] = row[key] or f"row {number}"
            yield number, row

    def _named(self, chunk: Any) -> Any:
        """The rows, with each audio cell's path in place of the cell."""
        cells = {key: chunk.column(key) for key in chunk.column_names}
        for key in self._audio_keys:
            is_struct = pa.types.is_struct(cells[key].type)
            cells[key] = (
                compute.struct_field(cells[key], "path") if is_struct else pa.nulls(len(chunk))
            )
        return pa.table(cells).to_pylist()

    @functools.cached_property
    def _audio_columns(self) -> list[Any]:
        return [self._table.data.column(key) for key in self._audio_keys]

    def __getstate__(self) -> dict[str, Any]:
        # A table on disk is pickled as its path, and a column as all of its bytes.
        return {name: value for name, value in vars(self).items() if name != "_audio_columns"}

    def files(self, row: int) -> list[File]:
        files = super().files(row)
        stored = row if self._stored_rows is None else int(self._stored_rows[row])
        for channel, key in enumerate(self._audio_keys):
            cell = content = self._audio_columns[channel][stored]
            is_struct = isinstance(cell, pa.StructScalar) and cell.is_valid
            if is_struct:
                content = cell["bytes"]
            if content.is_valid and (data := content.as_buffer()).size:
                files[channel] = file = _Cell(data)
                file.where = functools.partial(self.where, row)
            elif not is_struct or not cell["path"].as_py():
                raise Unreadable(f"its {key!r:.60} has neither bytes nor a path. Leave the row out")
        return files

    def misplaced_files(self) -> str | None:
        with contextlib.suppress(Unreadable):
            if isinstance(self.files(0)[0], str):
                return super().misplaced_files()
        return None

    def labels(self, row: int, length: int, rate: int) -> dict[str, Any]:
        item = super().labels(row, length, rate)
        values = self._labels[row] if self._others else {}
        return item | {name: values[key] for name, key in self._others.items()}

    def whole_column(self, name: str) -> list[Any] | None:
        if name in self._others:
            return list(self._labels[self._others[name]][:])
        return None


def _key(table: Any, name: str) -> str:
    if (key := columns.find_key(name, table.column_names)) is None:
        known = listed(table.column_names, 20)
        raise AudioError(f"The table has no column {name!r:.60}. It has {known}.")
    return key


def _packed_columns(table: Any, options: ManifestOptions) -> list[str]:
    """Those that an option names, or that may hold times."""
    named = {_key(table, name) for name in (*options.path_columns(), *options.other_columns())}
    return [key for key in table.column_names if key in named or columns.is_time(key)]


def _holds_audio(table: Any, key: str) -> bool:
    """Whether its cells are files' bytes, or have "bytes" and "path" as an Audio column's do."""
    kind = table.data.schema.field(key).type
    if not pa.types.is_struct(kind):
        return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))
    is_picture = isinstance(table.features[key], datasets.Image)
    return {field.name for field in kind} == {"bytes", "path"} and not is_picture


def _audio_column(table: Any) -> str:
    found = [key for key in table.column_names if _holds_audio(table, key)]
    if len(found) == 1:
        return str(found[0])
    if column := columns.path_column(found or table.column_names):
        return column
    if not found:
        fact = (
            f"The table has no Audio column or column of paths among {listed(table.column_names)}."
        )
        raise AudioError(f'{fact} Name it, as in path="file".')
    offers = [offer("To read one", path=found[0]), offer("To read all as channels", path=found)]
    fact = f"The table has the audio columns {listed(found)}."
    raise Explanation(fact, advice=offers).as_error(AudioError)


def _undecoded(table: Any) -> Any:
    """Any further Audio column stays encoded, since `datasets` needs torchcodec for it."""
    for key, feature in table.features.items():
        if isinstance(feature, datasets.Audio):
            table = table.cast_column(key, datasets.Audio(decode=False))
    return table
