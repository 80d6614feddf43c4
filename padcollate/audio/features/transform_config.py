"""The built-in transforms as plain values, for the config of a `Collate`."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from padcollate._util.checks import check_choice
from padcollate.audio.features.kaldi import KaldiFbank
from padcollate.audio.features.mel import MFCC, LogMel, MelSpectrogram
from padcollate.audio.features.spectrogram import FunctionName, Spectrogram
from padcollate.audio.features.transform import (
    FrameTransform,
    is_batchable,
)
from padcollate.audio.features.whisper import WhisperLogMel

_KINDS: dict[str, type[FrameTransform]] = {
    kind.__name__: kind
    for kind in (Spectrogram, MelSpectrogram, LogMel, MFCC, KaldiFbank, WhisperLogMel)
}


def describe(transform: Any) -> dict[str, Any] | None:
    """The name and options that `build` makes the same transform from, if there are any."""
    name = type(transform).__name__
    if _KINDS.get(name) is not type(transform) or not is_batchable(transform):
        return None
    description = {"name": name, **transform._shown}
    if isinstance(description.get("window_fn"), FunctionName):
        return None
    # A transform from an older pickle does not list its window among its options.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return description if torch.equal(transform._window, build(description)._window) else None


def build(description: Mapping[str, Any]) -> FrameTransform:
    """The transform that `describe` gave this for."""
    options = dict(description)
    name = options.pop("name", None)
    check_choice("The transform's name", name, tuple(_KINDS))
    return _KINDS[name](**options)
