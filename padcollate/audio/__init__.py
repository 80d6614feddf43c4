"""From recordings to padded spectrogram batches."""

from padcollate.audio.corpora.files import AudioFiles
from padcollate.audio.features.augment import SpecAugment
from padcollate.audio.features.kaldi import KaldiFbank
from padcollate.audio.features.pad_features import PadFeatures
from padcollate.audio.features.spectrogram import (
    MFCC,
    LogMel,
    MelSpectrogram,
    Spectrogram,
    WhisperLogMel,
)
from padcollate.audio.reading.decode import duration, load
from padcollate.audio.reading.limits import AudioLimits
from padcollate.errors import AudioError

__all__ = [
    "MFCC",
    "AudioError",
    "AudioFiles",
    "AudioLimits",
    "KaldiFbank",
    "LogMel",
    "MelSpectrogram",
    "PadFeatures",
    "SpecAugment",
    "Spectrogram",
    "WhisperLogMel",
    "duration",
    "load",
]
