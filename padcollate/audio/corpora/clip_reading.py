"""Decode one listed clip: its segment, its channel, or a file for each of its channels."""

from typing import NamedTuple

import numpy as np

from padcollate.audio.corpora import survey
from padcollate.audio.corpora.listing import Listing
from padcollate.audio.reading import decode
from padcollate.audio.reading.limits import AudioLimits, check_format, check_size
from padcollate.audio.reading.segments import Samples, Window


class ClipReader(NamedTuple):
    listing: Listing
    # None reads each file at its own rate.
    sample_rate: int | None
    mono: bool
    keep_int16: bool
    limits: AudioLimits

    def read(self, row: int, window: Window | None) -> tuple[Samples, int]:
        """`[channels, frames]`, and their rate."""
        files, channel = self.listing.files(row), self.listing.channel(row)
        if len(files) > 1:
            return self._joined(row, files, window)
        if channel is None:
            return self._file(row, files[0], window)
        samples, rate = self._replace(mono=False)._file(row, files[0], window)
        survey.check_has_channel(len(samples), channel)
        return samples[channel : channel + 1].copy(), rate

    def _file(self, row: int, file: str, window: Window | None) -> tuple[Samples, int]:
        offset, duration = self.listing.segment(row)
        return decode.read(
            file,
            self.sample_rate,
            self.mono,
            offset,
            duration,
            keep_int16=self.keep_int16,
            in_frames=self.listing.in_frames,
            limits=self.limits,
            window=window,
        )

    def _joined(self, row: int, files: list[str], window: Window | None) -> tuple[Samples, int]:
        plain, channels = self._replace(mono=False, keep_int16=False), 0

        def read_within_limits(file: str) -> tuple[Samples, int]:
            nonlocal channels
            samples, rate = plain._file(row, file, window)
            channels += len(samples)
            # The limits are for the whole clip, however many files it has.
            check_format(self.limits, self.limits.min_sample_rate, channels)
            check_size(self.limits, samples.itemsize * samples.shape[1] * channels)
            return samples, rate

        parts = survey.each_file(files, read_within_limits)
        first, rate = parts[0]
        for other, other_rate in parts[1:]:
            survey.check_channels_match((first.shape[1], rate), (other.shape[1], other_rate))
        samples = np.concatenate([part for part, _ in parts])
        return samples.mean(0, keepdims=True) if self.mono else samples, rate
