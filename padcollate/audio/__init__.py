"""From recordings to padded spectrogram batches."""

from padcollate.audio.augment import SpecAugment
from padcollate.audio.decode import load
from padcollate.audio.files import AudioFiles
from padcollate.audio.mel import MFCC, LogMel, MelSpectrogram
from padcollate.audio.pad_features import PadFeatures
from padcollate.audio.spectrogram import Spectrogram
from padcollate.errors import AudioError

__all__ = [
    "MFCC",
    "AudioError",
    "AudioFiles",
    "LogMel",
    "MelSpectrogram",
    "PadFeatures",
    "SpecAugment",
    "Spectrogram",
    "load",
]
