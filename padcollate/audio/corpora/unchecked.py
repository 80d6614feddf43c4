"""Recordings as `padcollate check` reads them, with none left out or refused in advance."""

import numpy as np
import torch

from padcollate._util.explanation import Explanation, Offer
from padcollate.audio.corpora import survey
from padcollate.audio.corpora.discover import list_clips
from padcollate.audio.corpora.files import AudioFiles
from padcollate.audio.corpora.options import ManifestOptions
from padcollate.audio.reading import decode
from padcollate.audio.reading.limits import AudioLimits
from padcollate.audio.reading.segments import Window
from padcollate.errors import AudioError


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
        self._unreadable = "error"
        self._prober = survey.Prober(self._listing, limits, sample_rate)

    def _read(self, row: int, window: Window | None = None) -> tuple[decode.Samples, int]:
        if self._listing.has_segments and (overrun := self._prober.measure(row).overrun):
            raise AudioError(overrun)
        return super()._read(row, window)

    def _misstated(self, fact: str, offers: list[Offer]) -> None:
        headline = f"{fact} Fix the duration, or the offset."
        raise Explanation(headline, advice=offers).as_error(AudioError)
