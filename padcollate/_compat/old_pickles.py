"""Keep saved batches, rules and transforms loading, although they name modules that have moved."""

import importlib
import sys
from types import ModuleType
from typing import Any

# For each old module: where its classes and functions are now. No module here may exist any more,
# so rename a module when a pickled name leaves it.
MOVED: dict[str, dict[str, str]] = {
    # From 0.1.0.
    "audio.augment": {"audio.features.augment": "SpecAugment"},
    "audio.framing": {"audio.features.framing": "Framing"},
    "audio.mel": {"audio.features.spectrogram": "LogMel MelSpectrogram MFCC"},
    "audio.pad_features": {"audio.features.pad_features": "PadFeatures"},
    "audio.spectrogram": {"audio.features.spectrogram": "Spectrogram"},
    "buffers.transport": {"memory.transport": "_from_bytes _from_sparse_parts"},
    "fields.kinds": {"structure.kinds": "StreamBatch"},
    # From 0.2.0.
    "collate.default": {"collate.drop_in": "default_collate"},
    "collate.each": {"collate.rules.each": "Each"},
    "collate.maybe": {"collate.rules.maybe": "Maybe"},
    "collate.nesting": {"collate.rules.nesting": "_unpickle"},
    # From 0.3.0.
    "audio.features.mel": {"audio.features.spectrogram": "LogMel MelSpectrogram MFCC"},
    "audio.features.whisper": {"audio.features.spectrogram": "WhisperFraming WhisperLogMel"},
    "collate.nested.each": {"collate.rules.each": "Each"},
    "collate.nested.maybe": {"collate.rules.maybe": "Maybe"},
    "collate.nesting_rule": {"collate.rules.nesting": "_unpickle"},
    "rules.base": {"collate.rules.base": "ArrayRule Rule"},
    "rules.bucket": {"collate.rules.dense": "Bucket"},
    "rules.function": {"collate.rules.function": "FunctionRule"},
    "rules.keep": {"collate.rules.function": "Keep"},
    "rules.pack_rows": {"collate.rules.joined": "PackRows"},
    "rules.pack_sequence": {"collate.rules.joined": "PackSequence"},
    "rules.pad": {"collate.rules.dense": "Pad"},
    "rules.ragged": {"collate.rules.joined": "Ragged"},
    "rules.sparse": {"collate.rules.sparse": "Sparse"},
    "rules.stack": {"collate.rules.dense": "Stack"},
    # Python imports these on the way to the modules that were in them.
    "buffers": {},
    "collate.nested": {},
    "rules": {},
}


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        for home, names in MOVED[self.__name__.removeprefix("padcollate.")].items():
            if name in names.split():
                return getattr(importlib.import_module(f"padcollate.{home}"), name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def add_old_modules() -> None:
    """`pickle` looks in `sys.modules` first, so no file and no import hook is needed."""
    for old in MOVED:
        sys.modules.setdefault(f"padcollate.{old}", _OldModule(f"padcollate.{old}"))
