"""Batch variable-length data for PyTorch.

Most names load on first use.
"""

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

from padcollate._compat import old_pickles
from padcollate.errors import (
    CollateError,
    DtypeMismatchError,
    ShapeMismatchError,
    StructureMismatchError,
)

if TYPE_CHECKING:
    from padcollate import audio as audio
    from padcollate import testing as testing
    from padcollate import vision as vision
    from padcollate.check import Problem, Report, check_dataset
    from padcollate.collate import Collate, Each, Maybe, default_collate
    from padcollate.device.prefetcher import Prefetcher, prefetch
    from padcollate.fields.field import Field
    from padcollate.huggingface.model_inputs import to_transformers
    from padcollate.huggingface.transformers_collate import TransformersCollate
    from padcollate.loading.loader import make_loader
    from padcollate.loading.sparse_rows import SparseRows
    from padcollate.registry import available, register
    from padcollate.results import ListBatch, MaybeBatch, PackedRows, PaddedBatch, RaggedBatch
    from padcollate.rules import (
        ArrayRule,
        Bucket,
        Keep,
        PackRows,
        PackSequence,
        Pad,
        Ragged,
        Rule,
        Sparse,
        Stack,
    )
    from padcollate.sampling import (
        BatchIterator,
        BucketBatchSampler,
        PackingBatchSampler,
        Stats,
        bucket_boundaries,
        pack_lengths,
    )
    from padcollate.streams.datasets import BucketStream, PackingStream
    from padcollate.streams.iterator import StreamIterator

__version__ = "0.2.0"

__all__ = [
    "ArrayRule",
    "BatchIterator",
    "Bucket",
    "BucketBatchSampler",
    "BucketStream",
    "Collate",
    "CollateError",
    "DtypeMismatchError",
    "Each",
    "Field",
    "Keep",
    "ListBatch",
    "Maybe",
    "MaybeBatch",
    "PackRows",
    "PackSequence",
    "PackedRows",
    "PackingBatchSampler",
    "PackingStream",
    "Pad",
    "PaddedBatch",
    "Prefetcher",
    "Problem",
    "Ragged",
    "RaggedBatch",
    "Report",
    "Rule",
    "ShapeMismatchError",
    "Sparse",
    "SparseRows",
    "Stack",
    "Stats",
    "StreamIterator",
    "StructureMismatchError",
    "TransformersCollate",
    "available",
    "bucket_boundaries",
    "check_dataset",
    "default_collate",
    "make_loader",
    "pack_lengths",
    "prefetch",
    "register",
    "to_transformers",
]

_SUBMODULES = ("audio", "testing", "vision")
# Where the other names live.
_HOMES = (
    "rules",
    "fields.field",
    "results",
    "registry",
    "collate",
    "sampling",
    "loading.loader",
    "loading.sparse_rows",
    "streams.datasets",
    "device.prefetcher",
    "huggingface.model_inputs",
    "huggingface.transformers_collate",
    "check",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        for home in _HOMES if name in __all__ else ():
            module = importlib.import_module(f"{__name__}.{home}")
            if hasattr(module, name):
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBMODULES, "__version__"])


def _is_the_command() -> bool:
    """Whether this process is `padcollate ...` or `python -m padcollate ...`."""
    program: list[str] = getattr(sys, "argv", None) or [""]
    if program[0] == "-m":  # as it is until Python has found the module
        return sys.orig_argv[-len(program) :][0].removeprefix("-m") == __name__
    return os.path.basename(program[0]).removesuffix(".exe") == __name__


old_pickles.add_old_modules()
# This declares the result types to `torch.load`, and imports torch to do so. The command leaves it
# until it has work to do, so that its help comes at once.
if not _is_the_command():
    importlib.import_module(f"{__name__}.results")
