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
    from padcollate._api import *  # noqa: F403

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

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"{__name__}._api"), name)
        return value


def __dir__() -> list[str]:
    return sorted([*__all__, *_SUBMODULES, "__version__"])


import_after_torch("padcollate.results")
