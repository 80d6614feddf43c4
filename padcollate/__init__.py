"""Batch variable-length data for PyTorch.

Names load on first use, so that the command line can answer without importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from padcollate._after_torch import import_after_torch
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
    from padcollate.check import check_dataset
    from padcollate.collate import Collate
    from padcollate.fields.field import Field
    from padcollate.loader import make_loader
    from padcollate.model_inputs import to_transformers
    from padcollate.registry import available, register
    from padcollate.results import PackedRows, PaddedBatch, RaggedBatch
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
        BucketBatchSampler,
        BucketStream,
        PackingBatchSampler,
        PackingStream,
        SparseRows,
        bucket_boundaries,
        pack_lengths,
    )

__version__ = "0.1.0"

__all__ = [
    "ArrayRule",
    "Bucket",
    "BucketBatchSampler",
    "BucketStream",
    "Collate",
    "CollateError",
    "DtypeMismatchError",
    "Field",
    "Keep",
    "PackRows",
    "PackSequence",
    "PackedRows",
    "PackingBatchSampler",
    "PackingStream",
    "Pad",
    "PaddedBatch",
    "Ragged",
    "RaggedBatch",
    "Rule",
    "ShapeMismatchError",
    "Sparse",
    "SparseRows",
    "Stack",
    "StructureMismatchError",
    "available",
    "bucket_boundaries",
    "check_dataset",
    "make_loader",
    "pack_lengths",
    "register",
    "to_transformers",
]

_SUBMODULES = ("audio", "testing", "vision")
# Where the other names live. Importing the first also registers the built-in rules.
_HOMES = (
    "rules",
    "fields.field",
    "results",
    "registry",
    "collate",
    "sampling",
    "loader",
    "model_inputs",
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


import_after_torch("padcollate.results")
