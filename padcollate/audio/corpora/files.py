"""`AudioFiles`: recordings as a dataset."""

import copy
import operator
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from padcollate._util.checks import check_choice, check_int, check_positive, checking_dataset
from padcollate._util.formatting import listed
from padcollate.audio.corpora.clips import ClipReader
from padcollate.audio.corpora.columns import find_key, renamed_column
from padcollate.audio.corpora.merging import merged
from padcollate.audio.corpora.options import ManifestOptions, Root, Segment, Types, Unit, offer
from padcollate.audio.corpora.sources import list_clips
from padcollate.audio.corpora.views import Crop, Views, chosen_indices
from padcollate.audio.features.waveform import expected_rate
from padcollate.audio.reading.byte_source import FilePath
from padcollate.audio.reading.damage import Unreadable
from padcollate.audio.reading.limits import AudioLimits, check_limits
from padcollate.audio.reading.segments import Samples, Window
from padcollate.errors import AudioError, Explanation
from padcollate.fields import dtypes
from padcollate.loading.measuring import check_one_rate
from padcollate.structure.rates import clip_being_read, note_rate, note_rates

# A crop of more seconds than this that crops nothing was given in another unit.
_LONGEST_CROP = 600

Clips = TypeVar("Clips", bound="AudioFiles")


class AudioFiles(Dataset[dict[str, Any]]):
    """The recordings in a folder, a list of paths, a manifest, a `datasets` table, or rows.

    An item is `{"audio", "sample_rate", "path"}` and the row's other columns. `select`, `map`,
    `crop`, `windows` and `speeds` each give a new dataset, which shares this one's listing.

    Making the dataset reads each file's header once, however many segments it has, and decodes the
    files whose header cannot be trusted. If the manifest has durations, `sample_rate` is given,
    `unreadable` is "error" and `segment` names no columns, it checks only that the files exist and
    are not empty. One that is damaged, or longer than listed by over 0.1 s and 1%, then fails when
    it is read, so run `padcollate check` once. Paths and columns are packed, so forked workers
    share them.

    Args:
        source: A folder; a list of paths, which keeps its order; a CSV, TSV, JSON or JSONL
            manifest; Kaldi's `wav.scp`; a `datasets` table; rows; or a pandas DataFrame. The notes
            describe each.
        root: The folder where relative paths start. By default it is the manifest's own, or for
            rows the working directory. A `clips` folder there is searched too. It also stands for
            `$data_root`, `{data_root}` or `{data_folder}` at the start of a path. A dict replaces
            the start of each path, as in `{"/their/data": "data", "$noise_folder": "noise"}`.
        path: The column of paths, or a template of plain `{column}` names, such as
            `"wavs/{id}.wav"`, which uses the cells as they are written, before `types`. By default
            it is the first of `audio_filepath`, `audio_path`, `audio_file`, `path`, `filepath`,
            `filename`, `file`, `wav`, `wav_path`, `wav_filename`, `audio`, `clip`, `fname` and
            `audio_filename`, ignoring case, spaces and underscores. A list of columns or templates,
            or a cell with a list of paths, gives one clip with each file's channels in turn, and
            the item's `path` is the first. Those files must have one length and rate.
        names: The columns' names, for a manifest with no header or for rows that are tuples.
        types: Types or functions that convert columns, as in `{"label": int}`. With `int`, `float`
            and `bool`, a blank or NA becomes None. `bool` reads true, false, yes, no, 1 and 0, and
            `int` refuses a fraction.
        encoding: The manifest's encoding, such as "cp1252", if it is not UTF-8, UTF-16 or UTF-32.
        segment: The columns where each clip starts and ends. False reads whole files whatever the
            columns are, and "nemo" cuts each file at its `duration` even with no `offset`.
            It must be given if columns look like a segment's. One that is empty, starts past the
            end of its file, or ends past it by over half a second and 2% is unreadable.
        unit: What the columns of `segment` count: "s", "ms", or "samples" at the file's own rate.
            Seconds may be written as `0:01:02.5`. A `duration_ms` is always in milliseconds, and a
            `duration` beside a name such as `offset_ms` is in seconds.
        sample_rate: Resample to this rate. Without it, all files must have one rate.
        mono: Average the channels, and give `[frames]` instead of `[channels, frames]`.
        dtype: torch.int16 gives 16-bit PCM as it is stored, for features on a GPU. Any other audio,
            and any that is resampled or mixed down, is rounded to 16 bits. Peaks over full scale
            are clipped, with one warning, and peaks over twice that are an error. So is a
            `transform` that makes a float waveform of it.
        transform: Applied to each item's audio. `PadFeatures` is faster for features.
        unreadable: "skip" leaves out such files with a warning, and lists them in `skipped`.
            "none" does too, and gives None, with a warning, for one that fails as it is read.
        limits: An `AudioLimits`, to accept rates, channels or sizes beyond the usual ones.
        progress: Show a bar when reading the headers takes over a second.

    Notes:
        Each kind of source is read as follows:

        - A folder gives its audio files at every depth, in sorted order, by file ending in any
          case. Hidden folders and `._*` files are left out. One that holds `wav.scp`, or a
          `metadata.csv` or `metadata.jsonl` with a `file_name` column, is an error: pass that file.
        - CSV and TSV have a row for each clip, below a header unless you give `names`. The
          separator may be a comma, semicolon, tab or bar, and with `names` also spaces, as in RTTM.
          Titles above the header, blank rows, columns with no name, spaces around cells, decimal
          commas and backslashes in paths are all accepted. With a tab or bar, quotes are kept as
          they are unless the file escapes them as CSV does. Anything else is an error with its
          line.
        - JSON has an object on each line, a list of objects, or one object of them by id, which
          gives the column `id`.
        - Kaldi's `wav.scp` is read with `segments`, `text` and `utt2spk` if they are beside it. The
          columns are `id`, `text` and `speaker`, and with segments `recording`, `start` and `end`.
          A segment's fifth field chooses one `channel`, from 0. A missing label is None. Relative
          paths start in the working directory, or else beside the file. A command is never run: it
          is an error that names its line.
        - A table's clips are in its `Audio` column, as bytes or paths, or in a column of either.
          They are read where they lie, with no torchcodec, and keep their rate unless the column or
          `sample_rate` states one. A clip with no path has one such as "row 7".
        - Rows are any iterable of dicts or named tuples, or of tuples with `names`. Values keep
          their types, and must pickle.
        - A DataFrame gives its rows, with a named index as a column, and None for missing values.

        Any manifest may be gzipped, with a name that ends in `.gz`. One that unpacks to over 256
        MiB and 200 times its size is refused. A column named `audio`, `sample_rate` or `path` that
        is not the path gets the prefix `manifest_`, twice if that name is taken.
    """

    _unreadable = "error"
    _transform: Callable[[torch.Tensor], Any] | None = None
    _crop: Crop | None = None
    _maps: tuple[Callable[[Any], Any], ...] = ()

    def __init__(
        self,
        source: FilePath | Iterable[Any],
        *,
        root: Root = None,
        path: str | Sequence[str] | None = None,
        names: Iterable[str] | None = None,
        types: Types | None = None,
        encoding: str | None = None,
        segment: Segment = None,
        unit: Unit = "s",
        sample_rate: int | None = None,
        mono: bool = False,
        dtype: torch.dtype = torch.float32,
        transform: Callable[[torch.Tensor], Any] | None = None,
        unreadable: Literal["error", "skip", "none"] = "error",
        limits: AudioLimits | None = None,
        progress: bool = True,
    ) -> None:
        check_choice("unreadable", unreadable, ("error", "skip", "none"))
        check_choice("mono", mono, (False, True))
        dtype = dtypes.parse(dtype)
        check_choice("dtype", dtype, (torch.float32, torch.int16))
        if sample_rate is not None:
            sample_rate = check_int("sample_rate", sample_rate)
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of a waveform, not {transform!r}.")
        self._unreadable = unreadable
        self._transform = transform
        options = ManifestOptions(
            root=root,
            path=path,
            names=names,
            types=types,
            encoding=encoding,
            segment=segment,
            unit=unit,
        )
        self._listing = list_clips(source, options)
        rate = sample_rate or self._listing.stated_rate
        self._reader = ClipReader(self._listing, rate, mono, dtype, check_limits(limits))
        self._skipped = self._reader.survey(skips=unreadable != "error", progress=progress)
        rows = np.delete(np.arange(len(self._listing)), list(self._skipped))
        self._views = Views(rows, self._reader.lengths()[rows])
        if expected_rate(transform) not in (None, self.sample_rate):
            raise AudioError(
                f"The audio is at {self.sample_rate} Hz and the transform expects "
                f"{expected_rate(transform)} Hz. Give both the same sample_rate."
            )

    @property
    def lengths(self) -> NDArray[np.int64]:
        """Each item's samples at the output rate, after `crop` and before `transform` or `map`.

        Where no header was read, the length is the listed `duration`, which may be rounded.
        """
        lengths = self._views.lengths
        if self._crop is None:
            return lengths
        return lengths.clip(max=self._crop.length)

    @property
    def sample_rate(self) -> int:
        """The rate of every item."""
        return self._reader.rate or 0

    @property
    def skipped(self) -> dict[str, str]:
        """The files that `unreadable="skip"` left out, each with the cause."""
        return {self._listing.paths[row]: cause for row, cause in self._skipped.items()}

    def column(self, name: str) -> list[Any]:
        """Every item's value under `name`, with None where a row has none. No audio is read."""
        if name == "audio":
            raise AudioError('column() reads no audio. Use item["audio"] for each item.')
        listing, added = self._listing, self._views.fields(0) if len(self) else {}
        names = [*listing.column_names, *added]
        names += [renamed_column(key, names) for key in added if key in listing.column_names]
        if (key := find_key(name, names)) is None:
            raise AudioError(f"There is no column {name!r:.60}. There are {listed(names, 20)}.")
        if key not in added and (values := listing.whole_column(key)) is not None:
            return [values[row] for row in self._views.rows.tolist()]
        return [self.listed_item(index).get(key) for index in range(len(self))]

    def select(self: Clips, indices_or_mask: Iterable[int] | Iterable[bool]) -> Clips:
        """The clips at these indices, in that order, or those for which this mask is True."""
        return self._with_views(self._views.select(chosen_indices(indices_or_mask, len(self))))

    def speeds(self: Clips, *factors: float) -> Clips:
        """Each clip once at each of these speeds, as in `speeds(0.9, 1.0, 1.1)`.

        The audio is resampled, so its pitch changes too. Each item gains `speed`. Any header that
        has not been read is read now, so `lengths` are exact. A `crop` applies after the speed.
        """
        return self._with_views(self._measured_views().at_speeds(factors))

    def windows(self: Clips, seconds: float, *, overlap: float = 0) -> Clips:
        """Each clip cut into windows of this length, which share `overlap` seconds with the next.

        A clip's last window may be shorter, and a short clip is one window. Each item gains
        `window_start`, in samples at the output rate, and is that slice of its whole clip. Any
        header that has not been read is read now, so `lengths` are exact.
        """
        if self._crop is not None:
            raise ValueError("A random crop has no fixed windows. Call windows before crop.")
        views = self._measured_views().in_windows(seconds, overlap, self.sample_rate)
        return self._with_views(views)

    def merge(self, outputs: Iterable[Any], *, hop: float | None = None) -> list[Any]:
        """Join one `[frames, ...]` output for each window into one for each clip.

        `outputs` are tensors or arrays with no padding, in this dataset's order. The result is in
        the order of the clips that `windows` was called on. Half of every overlap is cut from each
        side. If windows start a whole number of the model's frames apart, and half the overlap
        covers its receptive field, that gives the frames of the whole clip. If they start between
        two frames, each is placed at the nearest.

        `hop` is the samples from one frame to the next. It is inferred if the windows start a whole
        number of frames apart and have 200 or more, and otherwise an error asks for it.
        """
        if self._views.windowing is None or self._crop is not None:
            raise ValueError(
                "merge is for the dataset that windows gave, with no crop or speeds after it."
            )
        return merged(self._views, outputs, None if hop is None else check_positive("hop", hop))

    def _with_views(self: Clips, views: Views) -> Clips:
        clips = copy.copy(self)
        clips._views = views
        return clips

    def _measured_views(self) -> Views:
        views = self._views
        if not views.are_whole_clips:
            return views
        return views._replace(lengths=self._reader.measured_shapes(views.rows)[:, 1])

    def map(self: Clips, function: Callable[[Any], Any]) -> Clips:
        """The same clips, with each item replaced by what `function` returns for it.

        It runs each time that an item is read, after any `crop` and `transform`, and is not called
        for an item that is None. `column` and `lengths` go on describing the files. Features
        are still checked against the corpus's rate, so if it resamples, return the "sample_rate".
        """
        if not callable(function):
            raise TypeError(f"map takes a function of an item, not {function!r:.80}.")
        clips = copy.copy(self)
        clips._maps = (*self._maps, function)
        return clips

    def crop(self: Clips, seconds: float, *, step: int = 1) -> Clips:
        """The same clips, of which only a random stretch is read, a new one each time.

        The stretch is drawn from torch's global generator, which a `Loader` seeds for each batch
        and rank. It is taken before `transform` and any `map`, and a resampled crop is that slice
        of the resampled clip. A shorter clip comes whole, and there is a warning if no clip is
        longer than the crop. Of two crops, the shorter holds.

        Each item gains `crop_start`, in samples at the output rate from the clip's start, and a
        multiple of `step`. A column of that name becomes `manifest_crop_start` in the item.

        The stretch can lie anywhere in the file, whatever `duration` is listed.
        """
        clips = copy.copy(self)
        clips._crop = Crop.of(seconds, step, self.sample_rate, self._crop)
        longest = int(self._views.lengths.max(initial=0))
        if 0 < longest <= clips._crop.length:
            message = (
                f"crop({seconds:g}) crops nothing: the longest clip lasts "
                f"{longest / self.sample_rate:g} s. Give the length in seconds, not samples."
            )
            if seconds > _LONGEST_CROP:
                raise ValueError(message)
            warnings.warn(message, stacklevel=2)
        return clips

    def __add__(self, other: Any) -> Any:
        if isinstance(other, AudioFiles):
            check_one_rate([self.sample_rate, other.sample_rate])
        return super().__add__(other)

    def __len__(self) -> int:
        return len(self._views.rows)

    def __getitem__(self, index: int) -> Any:
        index = operator.index(index)
        row = int(self._views.rows[index])
        try:
            samples, labels = self._read(index, row)
        except Unreadable as cause:
            self._report(row, cause)
            return None
        token = clip_being_read.set((labels["sample_rate"], samples.shape[1]))
        try:
            return self._item(samples, labels, row)
        finally:
            clip_being_read.reset(token)

    def _item(self, samples: Samples, labels: dict[str, Any], row: int) -> Any:
        """What the user's functions make of a clip."""
        audio = torch.from_numpy(samples[0] if self._reader.mono else samples)
        item = {"audio": self._transformed(audio), **labels}
        rate, length = labels["sample_rate"], samples.shape[1]
        if new_rate := getattr(self._transform, "new_freq", None):  # torchaudio's Resample
            item["sample_rate"] = rate = new_rate
            length = item["audio"].shape[-1]
        if isinstance(item["audio"], torch.Tensor):
            note_rate(item["audio"], rate, length)
        for function in self._maps:
            try:
                item = function(item)
            except Exception as error:
                raise AudioError(
                    f"The function given to map raised {type(error).__name__} on "
                    f"{self._listing.where(row)}: {error}"
                ) from error
            if item is None:
                break
            note_rates(item, rate, length)
        return item

    def _transformed(self, audio: torch.Tensor) -> Any:
        if self._transform is None:
            return audio
        result = self._transform(audio)
        is_waveform = isinstance(result, torch.Tensor | np.ndarray) and result.ndim == audio.ndim
        if audio.dtype is torch.int16 and is_waveform and "float" in str(result.dtype):
            raise AudioError(
                "The transform made floats of int16 samples, which would be read as 32,768 "
                "times too loud. Use dtype=torch.float32 with a transform that computes."
            )
        return result

    def _read(self, index: int, row: int) -> tuple[Samples, dict[str, Any]]:
        """An item's samples and other fields."""
        reader, views, crop = self._reader, self._views, self._crop
        whole = views.window(index)
        if views.are_whole_clips and crop is None:
            samples, rate = reader.read(row)
            reader.check_duration(row, samples.shape[1] / rate, whole.length / rate)
            return samples, self._listing.labels(row, samples.shape[1], rate)
        if views.are_whole_clips and crop is not None:
            # The crop may lie past the listed duration, but must not be longer than that.
            promised = whole.length if whole.length < crop.length else 0
            whole = Window(0, reader.measured_length(row))
            rate = self.sample_rate
            reader.check_duration(row, whole.length / rate, promised / rate, crop.length / rate)
        labels = self._labels(index, whole.length)
        speed = views.speed(index)
        if crop is None:
            return reader.read_window(row, whole, speed, is_whole=views.starts is None), labels
        if checking_dataset.get():
            reader.read_window(row, whole, speed)
        window = crop.draw(whole)
        _add_fields(labels, {"crop_start": window.start - whole.start})
        return reader.read_window(row, window, speed), labels

    def _labels(self, index: int, length: int) -> dict[str, Any]:
        labels = self._listing.labels(int(self._views.rows[index]), length, self.sample_rate)
        if fields := self._views.fields(index):
            _add_fields(labels, fields)
            if self._listing.duration_column:
                key, per_second = self._listing.duration_column
                labels[key] = per_second * length / self.sample_rate
        return labels

    def _report(self, row: int, cause: Unreadable) -> None:
        """Raise for a clip that failed as it was read, or only warn if the user allowed that."""
        fact = f"Cannot read {self._listing.where(row)}: {cause}."
        if self._unreadable == "none":
            warnings.warn(f"{fact} Its item is None.", stacklevel=3)
            return
        advice = []
        if self._unreadable == "skip":
            purpose = "To get None for it, which Collate(skip_none=True) leaves out"
            advice.append(offer(purpose, unreadable="none"))
        raise Explanation(fact, advice=advice).as_error(AudioError) from None

    # The next three are what `measure_lengths` asks of a corpus, so that it reads no audio.

    def is_as_listed(self) -> bool:
        """Whether items are as `listed_item` says, with no `map` or subclass to change them.

        :meta private:
        """
        readers = ("__getitem__", "__getitems__", "__len__")
        is_stock = all(
            getattr(type(self), name, None) is vars(AudioFiles).get(name) for name in readers
        )
        return is_stock and not self._maps

    def listed_item(self, index: int) -> dict[str, Any]:
        """An item without its audio.

        :meta private:
        """
        return self._labels(index, int(self._views.lengths[index]))

    def audio_shapes(self, indices: NDArray[np.int64]) -> NDArray[np.int64] | None:
        """These items' audio shapes by their headers, or None if a transform may change them.

        :meta private:
        """
        if self._transform is not None:
            return None
        shapes = self._reader.measured_shapes(self._views.rows[indices])
        if self._views.are_whole_clips:
            self._views.lengths[indices] = shapes[:, 1]  # in place of any listed durations
        shapes[:, 1] = self.lengths[indices]
        if self._reader.mono:
            return shapes[:, 1:]
        return shapes


class UncheckedFiles(AudioFiles):
    """Every listed file, readable or not, for `padcollate check` to report on.

    Without `sample_rate`, each is read at its own rate. `notes` holds advice about the manifest.
    """

    def __init__(
        self,
        source: FilePath,
        options: ManifestOptions,
        *,
        sample_rate: int | None,
        mono: bool,
        dtype: torch.dtype,
        limits: AudioLimits,
    ) -> None:
        self._listing = list_clips(source, options)
        self.notes = []
        if misplaced := self._listing.misplaced_files():
            self.notes.append(Explanation(misplaced))
        self._reader = ClipReader(self._listing, sample_rate, mono, dtype, limits)
        self._views = Views(np.arange(len(self._listing)), self._reader.lengths())

    def _read(self, index: int, row: int) -> tuple[Samples, dict[str, Any]]:
        if self._listing.has_segments or len(self._listing.files(row)) > 1:
            self._reader.measure(row)
        return super()._read(index, row)


def _add_fields(labels: dict[str, Any], fields: dict[str, Any]) -> None:
    """A column that has one of these names is kept under another."""
    for name, value in fields.items():
        if name in labels:
            labels[renamed_column(name, labels)] = labels[name]
        labels[name] = value


def path_at(clips: AudioFiles, index: int) -> str:
    """The path of an item, without reading it."""
    return clips._listing.paths[int(clips._views.rows[index])]
