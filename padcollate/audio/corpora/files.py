"""`AudioFiles`: recordings as a dataset."""

import operator
import warnings
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from padcollate._util.checks import check_choice, check_int
from padcollate._util.explanation import Explanation, Offer
from padcollate._util.formatting import listed
from padcollate._util.progress import track
from padcollate.audio.corpora import survey
from padcollate.audio.corpora.column_roles import find_key
from padcollate.audio.corpora.discover import list_clips
from padcollate.audio.corpora.options import ManifestOptions, Segment, Types, Unit, offer
from padcollate.audio.features.waveform import expected_rate
from padcollate.audio.reading import decode
from padcollate.audio.reading.damage import Unreadable
from padcollate.audio.reading.limits import (
    DEFAULT_LIMITS,
    AudioLimits,
    check_format,
    check_limits,
    check_size,
)
from padcollate.errors import AudioError
from padcollate.fields import dtypes

# Lossy codecs and resampling overshoot full scale, but not by this factor.
_OVERSHOOT = 2.0


class AudioFiles(Dataset[dict[str, Any]]):
    """The recordings in a folder, a list of paths, a manifest, or rows made in Python.

    An item is `{"audio", "sample_rate", "path"}` and the row's other columns.

    Args:
        source: A folder; a list of paths; a CSV, TSV, JSON or JSONL manifest, which may be
            gzipped; Kaldi's `wav.scp`; a list of dicts, or of tuples with `names`; or a DataFrame.
        root: The folder where relative paths start. By default it is the manifest's own.
        path: The column of paths, or a template such as `"wavs/{id}.wav"`.
        names: The columns' names, for a manifest with no header or for rows that are tuples.
        types: Types or functions that convert columns, as in `{"label": int}`.
        encoding: The manifest's encoding, if it is not UTF-8, UTF-16 or UTF-32.
        segment: The columns where each clip starts and ends. False reads whole files whatever the
            columns are, and "nemo" cuts each file at its `duration` even with no `offset`.
        unit: What the columns of `segment` count. "samples" are at the file's own rate.
        sample_rate: Resample to this rate. Without it, all files must have one rate.
        mono: Average the channels, and give `[frames]` instead of `[channels, frames]`.
        dtype: torch.int16 gives 16-bit PCM as it is stored, and rounds any other audio.
        transform: Applied to each item's audio.
        unreadable: "skip" leaves out such files with a warning, and lists them in `skipped`.
        limits: An `AudioLimits`, to accept rates, channels or sizes beyond the usual ones.
        progress: Show a bar when reading the headers takes long.
    """

    _warned = _warned_of_clipping = False
    _dtype = torch.float32
    _limits = DEFAULT_LIMITS
    # Each listed clip's channels and frames by its header, or 0 channels if that was not read.
    _shapes: NDArray[np.int64] | None = None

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
        unreadable: Literal["error", "skip"] = "error",
        limits: AudioLimits | None = None,
        progress: bool = True,
    ) -> None:
        check_choice("unreadable", unreadable, ("error", "skip"))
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
        self._listing, doubt = list_clips(source, options)
        if doubt:
            warnings.warn(doubt.text(), stacklevel=2)
        self._measure(sample_rate, skips=unreadable == "skip", progress=progress)
        if expected_rate(transform) not in (None, self._rate):
            raise AudioError(
                f"The audio is at {self._rate} Hz and the transform expects "
                f"{expected_rate(transform)} Hz. Give both the same sample_rate."
            )

    def _measure(self, sample_rate: int | None, *, skips: bool, progress: bool) -> None:
        listing, trusts = self._listing, sample_rate is not None and not skips
        prober = survey.Prober(listing, self._limits, sample_rate)
        found = survey.survey(listing, prober, trust_durations=trusts, progress=progress)
        if found.unreadable:
            report = survey.unreadable_lines(listing, found)
            if len(found.unreadable) == len(listing):
                raise AudioError(report)
            if not skips:
                raise AudioError(f"{report}\n{offer('To leave them out', unreadable='skip')}")
            warnings.warn(f"{report}\nThey are left out, and listed in .skipped.", stacklevel=3)
        if found.overrun:
            warnings.warn(f"{found.overrun} Such clips stop at the file's end.", stacklevel=3)
        self._skipped = found.unreadable
        self._rate = sample_rate or survey.common_rate(listing, found)
        self._rows = np.delete(np.arange(len(listing)), list(found.unreadable))
        lengths = decode.resampled_length(found.frames, np.maximum(found.rates, 1), self._rate)
        self._shapes = np.stack([found.channels, lengths], 1)
        if listing.durations and not listing.has_segments:
            stated = np.rint(np.array(listing.durations) * self._rate)
            lengths = np.where(np.isnan(stated), lengths, stated).astype(np.int64)
        self._lengths: NDArray[np.int64] = lengths[self._rows]

    @property
    def lengths(self) -> NDArray[np.int64]:
        """Each clip's samples at the output rate, before `transform`.

        Where the manifest lists a `duration`, the length comes from that and is as exact as it is.
        """
        return self._lengths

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
        seen: dict[Any, None] = {}
        values, key = [], None
        for row, length in zip(self._rows.tolist(), self._lengths.tolist()):
            item = self._labels(row, length / self._rate, self._rate)
            if name in item:
                key = name
            elif key is None and not item.keys() <= seen.keys():
                seen.update(dict.fromkeys(item))
                key = find_key(name, list(item)) if isinstance(name, str) else None
            values.append(None if key is None else item.get(key))
        if key is None:
            raise AudioError(f"There is no column {name!r:.60}. There are {listed(seen, 20)}.")
        return values

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        listing, row = self._listing, int(self._rows[operator.index(index)])
        try:
            samples, rate = self._read(row)
        except Unreadable as cause:
            raise self._cannot_read(row, cause) from None
        if (duration := listing.duration(row)) is not None and not listing.has_segments:
            self._check_duration(row, duration, samples.shape[1] / rate)
            if listing.always_cuts:
                # Resampling may round the cut up, and a budget relies on the listed length.
                samples = np.ascontiguousarray(samples[:, : round(duration * rate)])
        is_int16 = self._dtype is torch.int16
        if is_int16 and samples.dtype.kind == "f":
            samples = self._rounded(samples, listing.where(row))
        result = audio = torch.from_numpy(samples[0] if self._mono else samples)
        if self._transform is not None:
            result = self._transform(audio)
            if is_int16 and _is_float_waveform(result, audio):
                raise AudioError(
                    "The transform made floats of int16 samples, which would be read as 32,768 "
                    "times too loud. Use dtype=torch.float32 with a transform that computes."
                )
        return {"audio": result, **self._labels(row, samples.shape[1] / rate, rate)}

    def _labels(self, row: int, seconds: float, rate: int) -> dict[str, Any]:
        listing = self._listing
        return {"sample_rate": rate, "path": listing.paths[row], **listing.columns_of(row, seconds)}

    def _path_at(self, index: int) -> str:
        """The path of an item, without reading it."""
        return self._listing.paths[int(self._rows[index])]

    def _labels_at(self, index: int) -> dict[str, Any]:
        """An item without its audio."""
        return self._labels(
            int(self._rows[index]), int(self._lengths[index]) / self._rate, self._rate
        )

    def _audio_shapes(self, indices: NDArray[np.int64]) -> NDArray[np.int64] | None:
        """These items' audio shapes by their headers, or None if a transform may change them."""
        if self._transform is not None:
            return None
        listing, rows = self._listing, self._rows[indices]
        shapes = np.zeros((len(rows), 2), np.int64) if self._shapes is None else self._shapes[rows]
        prober = survey.Prober(listing, self._limits, self._rate)
        unread = np.flatnonzero(shapes[:, 0] == 0).tolist()
        for position in track(unread, "Reading audio headers", len(unread)):
            try:
                rate, frames, channels, _ = prober.measure(rows[position])
            except Unreadable as cause:
                raise self._cannot_read(rows[position], cause) from None
            shapes[position] = channels, decode.resampled_length(frames, rate, self._rate)
        if listing.always_cuts:  # as __getitem__ does
            stated = np.rint(np.asarray(listing.durations)[rows] * self._rate)
            shapes[:, 1] = np.fmin(shapes[:, 1], stated)
        return shapes[:, 1:] if self._mono else shapes

    def _read(self, row: int) -> tuple[decode.Samples, int]:
        files, (offset, duration) = self._listing.files(row), self._listing.segment(row)
        is_single, channels = len(files) == 1, 0

        def read(file: str) -> tuple[decode.Samples, int]:
            return decode.read(
                file,
                self._rate or None,
                self._mono and is_single,
                offset,
                duration,
                keep_int16=self._dtype is torch.int16 and is_single,
                in_frames=self._listing.in_frames,
                limits=self._limits,
            )

        if is_single:
            return read(files[0])

        def read_within_limits(file: str) -> tuple[decode.Samples, int]:
            nonlocal channels
            samples, rate = read(file)
            channels += len(samples)
            # The limits are for the whole clip, however many files it has.
            check_format(self._limits, self._limits.min_sample_rate, channels)
            check_size(self._limits, samples.itemsize * samples.shape[1] * channels)
            return samples, rate

        parts = survey.each_file(files, read_within_limits)
        first, rate = parts[0]
        for other, other_rate in parts[1:]:
            survey.check_channels_match((first.shape[1], rate), (other.shape[1], other_rate))
        samples = np.concatenate([part for part, _ in parts])
        return samples.mean(0, keepdims=True) if self._mono else samples, rate

    def _rounded(self, samples: decode.Samples, where: str) -> NDArray[np.int16]:
        peak = float(np.abs(samples).max(initial=0))
        fact = f"{where} peaks at {peak:.3g}, and int16 holds -1 to 1."
        if not peak <= _OVERSHOOT:
            raise AudioError(f"{fact} Read it with dtype=torch.float32.")
        if peak > 1 and not self._warned_of_clipping:
            self._warned_of_clipping = True
            advice = "It is clipped, as others may be. dtype=torch.float32 keeps every value."
            warnings.warn(f"{fact} {advice}", stacklevel=3)
        rounded: NDArray[np.int16] = np.rint(samples * 2**15).clip(-(2**15), 2**15 - 1).astype("i2")
        return rounded

    def _cannot_read(self, row: int, cause: Unreadable) -> AudioError:
        return AudioError(f"Cannot read {self._listing.where(row)}: {cause}.")

    def _check_duration(self, row: int, stated: float, real: float) -> None:
        if survey.is_misstated(stated, real):
            fact = f"{self._listing.where(row)} lasts {real:.2f} s, and is listed as {stated:g} s."
            cut = offer("To cut each file at its duration, as NeMo does", segment="nemo")
            self._misstated(fact, [cut] if real > stated else [])

    def _misstated(self, fact: str, offers: list[Offer]) -> None:
        if not self._warned:
            self._warned = True
            advice = "Batch budgets rely on the durations. padcollate check lists all such rows."
            warnings.warn(Explanation(f"{fact} {advice}", advice=offers).text(), stacklevel=4)


def _is_float_waveform(result: Any, audio: torch.Tensor) -> bool:
    is_waveform = isinstance(result, torch.Tensor | np.ndarray) and result.ndim == audio.ndim
    return is_waveform and "float" in str(result.dtype)


class UncheckedFiles(AudioFiles):
    """Every listed file, readable or not, for a check to report on.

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
        self._listing, doubt = list_clips(source, options)
        self.notes = [doubt] if doubt else []
        if misplaced := survey.misplaced_files(self._listing):
            self.notes.append(Explanation(misplaced))
        self._rows = np.arange(len(self._listing))
        self._rate = sample_rate or 0
        self._mono = mono
        self._dtype = dtype
        self._limits = limits
        self._transform = None
        self._prober = survey.Prober(self._listing, limits, sample_rate)

    def _read(self, row: int) -> tuple[decode.Samples, int]:
        if self._listing.has_segments and (overrun := self._prober.measure(row).overrun):
            raise AudioError(overrun)
        return super()._read(row)

    def _misstated(self, fact: str, offers: list[Offer]) -> None:
        headline = f"{fact} Fix the duration, or the offset."
        raise Explanation(headline, advice=offers).as_error(AudioError)
