"""Keep pickles from earlier releases loading, although they name modules that have since moved."""

import importlib
import sys
from types import ModuleType
from typing import Any, NamedTuple

# For each old module: where its classes and functions are now. "Old:New" is a renamed class.
# No module here may exist any more, so rename a module when a pickled name leaves it.
MOVED: dict[str, dict[str, str]] = {
    # From 0.1.0.
    "audio.augment": {"audio.features.augment": "SpecAugment"},
    "audio.decode": {"audio.reading.decode": "load"},
    "audio.files": {"audio.corpora.files": "AudioFiles"},
    "audio.framing": {"audio.features.framing": "Framing"},
    "audio.listing": {"audio.corpora.listing": "Listing"},
    "audio.mel": {"audio.features.mel": "LogMel MelSpectrogram MFCC"},
    "audio.pad_features": {"audio.features.pad_features": "PadFeatures"},
    "audio.spectrogram": {"audio.features.spectrogram": "Spectrogram"},
    "buffers.transport": {"memory.transport": "_from_bytes _from_sparse_parts"},
    "check.ledger": {"check.record": "Group Ledger:ScanRecord"},
    "fields.kinds": {"structure.kinds": "Kind StreamBatch"},
    "loader": {"loading.loader": "make_loader _Shuffled"},
    "model_inputs": {"huggingface.model_inputs": "to_transformers"},
    "sampling.sources": {"streams.source": "Source:StreamSource"},
    "sampling.sparse_rows": {"loading.sparse_rows": "SparseRows"},
    "sampling.streams": {"streams.datasets": "BucketStream PackingStream"},
    # From 0.2.0, or from both.
    "_strings": {"_util.packed": "Strings"},
    "audio.corpora.advice": {"_compat.old_pickles": "FirstRow"},
    "check.fitting": {"check.suggest_collate": "Fitter"},
    "check.observe": {"check.observation": "Refusal", "check.signature": "Form:ValueSignature"},
    "collate.default": {"collate.drop_in": "default_collate"},
    "collate.each": {"collate.nested.each": "Each"},
    "collate.maybe": {"collate.nested.maybe": "Maybe"},
    "collate.nesting": {"collate.nesting_rule": "_unpickle"},
    "integrations.models": {"huggingface.model_facts": "ModelFacts Shift Task"},
    "integrations.transformers": {"huggingface.model_inputs": "to_transformers"},
    "integrations.transformers_collate": {
        "huggingface.transformers_collate": "TransformersCollate"
    },
    "loading.pass_reader": {"streams.pass_reader": "Recipe"},
    "loading.passes": {"streams.worker_state": "Passes"},
    "loading.prefetching": {"device.prefetcher": "prefetch Prefetcher _StatefulPrefetcher"},
    "loading.sources": {"streams.source": "Source:StreamSource"},
    "loading.stream_pass": {"streams.iterator": "StreamIterator"},
    "loading.streams": {"streams.datasets": "BucketStream PackingStream"},
    "sampling.bucket_sampler": {"sampling.samplers": "BucketBatchSampler"},
    "sampling.bucketing": {
        "sampling.planners.pooled": "BucketLimits BucketPlanner BucketCutter:BucketPlanner"
    },
    "sampling.fields": {"sampling.length_fields": "SizedField"},
    "sampling.multi_bucketing": {"sampling.planners.multi_length": "MultiBucketPlanner"},
    "sampling.packing": {
        "sampling.planners.packing": "pack_lengths PackingLimits PackingPlanner "
        "TightPackingPlanner RowCutter:PackingPlanner"
    },
    "sampling.packing_sampler": {"sampling.samplers": "PackingBatchSampler"},
    "sampling.patterns": {"sampling.planners.bin_packing": "Strategy"},
    "sampling.plan": {"sampling.planners.plan": "Plan"},
    "sampling.sampler": {"sampling.schedule": "Stats"},
    "sampling.strips": {"sampling.planners.multi_length": "Strips"},
    "sampling.tight_bucketing": {"sampling.planners.tight": "TightBucketPlanner"},
    "sampling.weighting": {"sampling.planners.weighted": "WeightedPlanner"},
    # Python imports these on the way to the modules that were in them.
    "buffers": {},
    "integrations": {},
}


class FirstRow(NamedTuple):
    """Part of 0.2.0's `AudioFiles`, which is dropped on loading."""

    path: str
    template: str
    cells: dict[str, str]
    folder: str


class _OldModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        for home, entries in MOVED[self.__name__.removeprefix("padcollate.")].items():
            for entry in entries.split():
                old, _, new = entry.partition(":")
                if old == name:
                    return getattr(importlib.import_module(f"padcollate.{home}"), new or old)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def add_old_modules() -> None:
    """`pickle` looks in `sys.modules` first, so no file and no import hook is needed."""
    for old in MOVED:
        sys.modules.setdefault(f"padcollate.{old}", _OldModule(f"padcollate.{old}"))
