"""`AudioFiles`: recordings as a dataset."""

import copy
import operator
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from padcollate._util.checks import check_choice, check_int
from padcollate._util.formatting import listed
from padcollate._util.progress import track
from padcollate.audio.corpora.clips import ClipReader, Survey, is_misstated
from padcollate.audio.corpora.columns import find_key, renamed_column
from padcollate.audio.corpora.options import ManifestOptions, Segment, Types, Unit, offer
from padcollate.audio.corpora.sources import list_clips
from padcollate.audio.corpora.subsets import Crop, chosen_indices
from padcollate.audio.features.waveform import expected_rate
from padcollate.audio.reading import decode
from padcollate.audio.reading.damage import Unreadable
from padcollate.audio.reading.limits import AudioLimits, check_limits
from padcollate.audio.reading.segments import Window
from padcollate.errors import AudioError, Explanation, Offer
from padcollate.fields import dtypes

# Lossy codecs and resampling overshoot full scale, but not by this factor.
_OVERSHOOT = 2.0
# Where measuring a file means decoding all of it, one crop in this many does so.
_CROPS_PER_MEASUREMENT = 50

Clips = TypeVar("Clips", bound="AudioFiles")


class AudioFiles(Dataset[dict[str, Any]]):
    """The recordings in a folder, a list of paths, a manifest, or rows made in Python.

    An item is `{"audio", "sample_rate", "path"}` and the row's other columns. `select`, `map` and
    `crop` each give a new dataset at once, in any order, which shares this one's listing.

    Making the dataset reads each file's header once, however many segments it has, and decodes the
    files whose header cannot be trusted. If the manifest has durations, `sample_rate` is given,
    `unreadable` is "error" and `segment` names no columns, it checks only that the files exist and
    are not empty. A damaged one then fails when it is read, so run `padcollate check` once. Paths
    and columns are packed, so forked workers share them.

    Args:
        source: A folder; a list of paths, which keeps its order; a CSV, TSV, JSON or JSONL
            manifest; Kaldi's `wav.scp`; rows; or a pandas DataFrame. The notes describe each.
        root: The folder where relative paths start. By default it is the manifest's own, or for
            rows the working directory. A `clips` folder there is searched too. It also stands for
            `$data_root`, `{data_root}` or `{data_folder}` at the start of a path.
        path: The column of paths, or a template of plain `{column}` names, such as
            `"wavs/{id}.wav"`, which uses the cells as they are written, before `types`. By default
            it is the first of `audio_filepath`, `audio_path`, `audio_file`, `path`, `filepath`,
            `filename`, `file`, `wav`, `wav_path`, `wav_filename`, `audio`, `clip`, `fname` and
            `audio_filename`, ignoring case, spaces and underscores. A cell with a list of paths
            gives one clip with each file's channels in turn, and the item's `path` is the first.
            Those files must have one length and rate.
        names: The columns' names, for a manifest with no header or for rows that are tuples.
        types: Types or functions that convert columns, as in `{"label": int}`. With `int`, `float`
            and `bool`, a blank or NA becomes None. `bool` reads true, false, yes, no, 1 and 0, and
            `int` refuses a fraction.
        encoding: The manifest's encoding, such as "cp1252", if it is not UTF-8, UTF-16 or UTF-32.
        segment: The columns where each clip starts and ends. False reads whole files whatever the
            columns are, and "nemo" cuts each file at its `duration` even with no `offset`.
            A segment that is empty or starts past the end of its file is unreadable. One that ends
            past it stops there, with a warning if it is over by more than half a second and 2%.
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
          case. Hidden folders and `._*` files are left out. A `metadata.csv` or `metadata.jsonl`
          with a `file_name` column is not read, and a warning says to pass it instead.
        - CSV and TSV have a row for each clip, below a header unless you give `names`. The
          separator may be a comma, semicolon, tab or bar. Titles above the header, blank rows,
          columns with no name, spaces around cells, decimal commas and backslashes in paths are
          all accepted. With a tab or bar, quotes are kept as they are unless the file escapes them
          as CSV does. Anything else is an error with its line.
        - JSON has an object on each line, a list of objects, or one object of them by id, which
          gives the column `id`.
        - Kaldi's `wav.scp` is read with `segments`, `text` and `utt2spk` if they are beside it. The
          columns are `id`, `text` and `speaker`, and with segments `recording`, `start` and `end`.
          A segment's fifth field chooses one `channel`, from 0. A missing label is None. Relative
          paths start in the working directory, or else beside the file. A command is never run: it
          is an error that names its line.
        - Rows are any iterable of dicts or named tuples, or of tuples with `names`. Values keep
          their types, and must pickle.
        - A DataFrame gives its rows, with a named index as a column, and None for missing values.

        Any manifest may be gzipped, with a name that ends in `.gz`. One that unpacks to over 256
        MiB and 200 times its size is refused. A column named `audio`, `sample_rate` or `path` that
        is not the path gets the prefix `manifest_`, twice if that name is taken.
    """

    _warned = _warned_of_clipping = False
    _crop: Crop | None = None
    _maps: tuple[Callable[[Any], Any], ...] = ()

    def __init__(
        self,
        source: decode.FilePath | Iterable[Any],
        *,
        root: decode.FilePath | None = None,
        path: str | None = None,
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
        self._unreadable = unreadable
        check_choice("mono", mono, (False, True))
        self._dtype = dtypes.parse(dtype)
        check_choice("dtype", self._dtype, (torch.float32, torch.int16))
        if sample_rate is not None:
            sample_rate = check_int("sample_rate", sample_rate)
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of a waveform, not {transform!r}.")
        self._limits = check_limits(limits)
        self._mono = mono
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
        if self._listing.warning:
            warnings.warn(self._listing.warning.text(), stacklevel=2)
        # 0 until it is known, which reads each file at its own rate.
        self._rate = sample_rate or 0
        self._measure(skips=unreadable != "error", progress=progress)
        if expected_rate(transform) not in (None, self._rate):
            raise AudioError(
                f"The audio is at {self._rate} Hz and the transform expects "
                f"{expected_rate(transform)} Hz. Give both the same sample_rate."
            )

    def _measure(self, *, skips: bool, progress: bool) -> None:
        listing, trusts = self._listing, self._rate > 0 and not skips
        found = Survey(self._reader(), trust_durations=trusts, progress=progress)
        if found.unreadable:
            report = found.unreadable_report()
            if len(found.unreadable) == len(listing):
                raise AudioError(report)
            if not skips:
                raise AudioError(f"{report}\n{offer('To leave them out', unreadable='skip')}")
            warnings.warn(f"{report}\nThey are left out, and listed in .skipped.", stacklevel=3)
        if found.first_overrun:
            warnings.warn(f"{found.first_overrun} Such clips stop at the file's end.", stacklevel=3)
        self._skipped = found.unreadable
        self._rate = self._rate or found.common_rate()
        self._rows = np.delete(np.arange(len(listing)), list(found.unreadable))
        # Each listed clip's channels and length by its header, or 0 channels if that was not read.
        self._shapes = found.shapes
        lengths = found.shapes[:, 1]
        if listing.durations and not listing.has_segments:
            stated = np.rint(np.array(listing.durations) * self._rate)
            lengths = np.where(np.isnan(stated), lengths, stated).astype(np.int64)
        self._lengths: NDArray[np.int64] = lengths[self._rows]

    @property
    def lengths(self) -> NDArray[np.int64]:
        """Each clip's samples at the output rate, after `crop` and before `transform` or `map`.

        Where the manifest lists a `duration`, the length comes from that and is as exact as it is.
        """
        return self._lengths if self._crop is None else self._lengths.clip(max=self._crop.length)

    @property
    def sample_rate(self) -> int:
        """The rate of every item."""
        return self._rate

    @property
    def skipped(self) -> dict[str, str]:
        """The files that `unreadable="skip"` left out, each with the cause."""
        return {self._listing.paths[row]: cause for row, cause in self._skipped.items()}

    def column(self, name: str) -> list[Any]:
        """Every item's value under `name`, with None where a row has none. No audio is read."""
        if name == "audio":
            raise AudioError('column() reads no audio. Use item["audio"] for each item.')
        listing = self._listing
        if (key := find_key(name, listing.column_names)) is None:
            known = listed(listing.column_names, 20)
            raise AudioError(f"There is no column {name!r:.60}. There are {known}.")
        clips = zip(self._rows.tolist(), self._lengths.tolist())
        return [listing.labels(row, length, self._rate).get(key) for row, length in clips]

    def select(self: Clips, indices_or_mask: Iterable[int] | Iterable[bool]) -> Clips:
        """The clips at these indices, in that order, or those for which this mask is True."""
        chosen = chosen_indices(indices_or_mask, len(self))
        clips = copy.copy(self)
        clips._rows, clips._lengths = self._rows[chosen], self._lengths[chosen]
        return clips

    def map(self: Clips, function: Callable[[Any], Any]) -> Clips:
        """The same clips, with each item replaced by what `function` returns for it.

        It runs each time that an item is read, after any `crop` and `transform`, and is not called
        for an item that is None. `column` and `lengths` go on describing the files.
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

        The stretch can lie anywhere in the file, whatever `duration` is listed. The exception is a
        file that FFmpeg reads, such as M4A, if it was not scanned. Its `duration` is then trusted,
        and one crop in 50 checks it.
        """
        clips = copy.copy(self)
        clips._crop = Crop.of(seconds, step, self._rate, self._crop)
        # By the manifest, and by the headers that have been read.
        longest = int(np.maximum(self._lengths, self._shapes[self._rows, 1]).max(initial=0))
        if 0 < longest <= clips._crop.length:
            warnings.warn(
                f"crop({seconds:g}) crops nothing: the longest clip lasts "
                f"{longest / self._rate:g} s. Give the length in seconds, not samples.",
                stacklevel=2,
            )
        return clips

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Any:
        row = int(self._rows[operator.index(index)])
        try:
            if self._crop is None:
                item = self._whole_item(row)
            else:
                item = self._cropped_item(index, self._crop)
        except Unreadable as cause:
            self._report(row, cause)
            return None
        for function in self._maps:
            if item is None:
                break
            try:
                item = function(item)
            except Exception as error:
                raise AudioError(
                    f"The function given to map raised {type(error).__name__} on "
                    f"{self._listing.where(row)}: {error}"
                ) from error
        return item

    def _whole_item(self, row: int) -> Any:
        samples, rate = self._read(row)
        length = samples.shape[1]
        if (duration := self._listing.duration(row)) is not None and not self._listing.has_segments:
            self._check_duration(row, duration, length / rate)
        return {"audio": self._as_audio(samples, row), **self._listing.labels(row, length, rate)}

    def _cropped_item(self, index: int, crop: Crop) -> Any:
        row, listed = int(self._rows[index]), int(self._lengths[index])
        total = self._length_to_crop(row, listed)
        window = crop.draw(total)
        samples, _ = self._read(row, window)
        if samples.shape[1] != min(total, crop.length):
            total = self._measured_length(row)
            window = crop.draw(total)
            samples, _ = self._read(row, window._replace(length=min(total, crop.length)))
        self._check_duration(row, listed / self._rate, total / self._rate)
        labels = self._listing.labels(row, total, self._rate)
        if "crop_start" in labels:
            labels[renamed_column("crop_start", labels)] = labels["crop_start"]
        return {"audio": self._as_audio(samples, row), **labels, "crop_start": window.start}

    def _length_to_crop(self, row: int, listed: int) -> int:
        """The clip's real length where that is cheap to find, and otherwise the listed one."""
        if self._shapes[row, 0] > 0:
            return self._measured_length(row)
        _, cut_at = self._listing.segment(row)
        if cut_at is not None:
            return listed
        if info := decode.probe_header(self._listing.paths[row], self._limits):
            return int(decode.resampled_length(info.frames, info.rate, self._rate))
        if torch.randint(_CROPS_PER_MEASUREMENT, (), device="cpu") == 0:
            return self._measured_length(row)
        return listed

    def _measured_length(self, row: int) -> int:
        channels, length = self._shapes[row].tolist()
        return int(length) if channels else self._reader().measure(row).length

    def _as_audio(self, samples: decode.Samples, row: int) -> Any:
        is_int16 = self._dtype is torch.int16
        if is_int16 and samples.dtype.kind == "f":
            samples = self._rounded(samples, self._listing.where(row))
        result = audio = torch.from_numpy(samples[0] if self._mono else samples)
        if self._transform is not None:
            result = self._transform(audio)
            if is_int16 and _is_float_waveform(result, audio):
                raise AudioError(
                    "The transform made floats of int16 samples, which would be read as 32,768 "
                    "times too loud. Use dtype=torch.float32 with a transform that computes."
                )
        return result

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
        return self._listing.labels(int(self._rows[index]), int(self._lengths[index]), self._rate)

    def audio_shapes(self, indices: NDArray[np.int64]) -> NDArray[np.int64] | None:
        """These items' audio shapes by their headers, or None if a transform may change them.

        :meta private:
        """
        if self._transform is not None:
            return None
        reader, rows = self._reader(), self._rows[indices]
        shapes = self._shapes[rows]
        unread = np.flatnonzero(shapes[:, 0] == 0).tolist()
        for position in track(unread, "Reading audio headers", len(unread)):
            try:
                found = reader.measure(rows[position])
            except Unreadable as cause:
                raise self._cannot_read(rows[position], cause) from None
            shapes[position] = found.channels, found.length
        if self._crop is not None:
            shapes[:, 1] = shapes[:, 1].clip(max=self._crop.length)
        return shapes[:, 1:] if self._mono else shapes

    def _reader(self) -> ClipReader:
        keep_int16 = self._dtype is torch.int16
        return ClipReader(self._listing, self._rate or None, self._mono, keep_int16, self._limits)

    def _read(self, row: int, window: Window | None = None) -> tuple[decode.Samples, int]:
        return self._reader().read(row, window)

    def _rounded(self, samples: decode.Samples, where: str) -> NDArray[np.int16]:
        peak = float(np.abs(samples).max(initial=0))
        fact = f"{where} peaks at {peak:.3g}, and int16 holds -1 to 1."
        if not peak <= _OVERSHOOT:
            raise AudioError(f"{fact} Read it with dtype=torch.float32.")
        if peak > 1 and not self._warned_of_clipping:
            self._warned_of_clipping = True
            advice = "It is clipped, as others may be. dtype=torch.float32 keeps every value."
            warnings.warn(f"{fact} {advice}", stacklevel=5)
        rounded: NDArray[np.int16] = np.rint(samples * 2**15).clip(-(2**15), 2**15 - 1).astype("i2")
        return rounded

    def _cannot_read(self, row: int, cause: Unreadable) -> AudioError:
        return AudioError(f"Cannot read {self._listing.where(row)}: {cause}.")

    def _report(self, row: int, cause: Unreadable) -> None:
        """Raise for a clip that failed as it was read, or only warn if the user allowed that."""
        error = self._cannot_read(row, cause)
        if self._unreadable == "none":
            warnings.warn(f"{error} Its item is None.", stacklevel=3)
            return
        if self._unreadable == "skip":
            purpose = "To get None for it, which Collate(skip_none=True) leaves out"
            error = Explanation(str(error), advice=[offer(purpose, unreadable="none")]).as_error(
                AudioError
            )
        raise error from None

    def _check_duration(self, row: int, stated: float, real: float) -> None:
        if is_misstated(stated, real):
            fact = f"{self._listing.where(row)} lasts {real:.2f} s, and is listed as {stated:g} s."
            cut = offer("To cut each file at its duration, as NeMo does", segment="nemo")
            self._misstated(fact, [cut] if real > stated else [])

    def _misstated(self, fact: str, offers: list[Offer]) -> None:
        if not self._warned:
            self._warned = True
            advice = "Batch budgets rely on the durations. padcollate check lists all such rows."
            warnings.warn(Explanation(f"{fact} {advice}", advice=offers).text(), stacklevel=5)


class UncheckedFiles(AudioFiles):
    """Every listed file, readable or not, for `padcollate check` to report on.

    Without `sample_rate`, each is read at its own rate. `notes` holds advice about the manifest.
    """

    def __init__(
        self,
        source: decode.FilePath,
        options: ManifestOptions,
        *,
        sample_rate: int | None,
        mono: bool,
        dtype: torch.dtype,
        limits: AudioLimits,
    ) -> None:
        self._listing = list_clips(source, options)
        self.notes = []
        if self._listing.warning:
            self.notes.append(self._listing.warning)
        if misplaced := self._listing.misplaced_files():
            self.notes.append(Explanation(misplaced))
        self._rows = np.arange(len(self._listing))
        self._rate = sample_rate or 0
        self._mono = mono
        self._dtype = dtype
        self._limits = limits
        self._transform = None
        self._unreadable = "error"
        self._measurer = self._reader()

    def _read(self, row: int, window: Window | None = None) -> tuple[decode.Samples, int]:
        if self._listing.has_segments and (overrun := self._measurer.measure(row).overrun):
            raise AudioError(overrun)
        return super()._read(row, window)

    def _misstated(self, fact: str, offers: list[Offer]) -> None:
        headline = f"{fact} Fix the duration, or the offset."
        raise Explanation(headline, advice=offers).as_error(AudioError)


def path_at(clips: AudioFiles, index: int) -> str:
    """The path of an item, without reading it."""
    return clips._listing.paths[int(clips._rows[index])]


def _is_float_waveform(result: Any, audio: torch.Tensor) -> bool:
    is_waveform = isinstance(result, torch.Tensor | np.ndarray) and result.ndim == audio.ndim
    return is_waveform and "float" in str(result.dtype)
