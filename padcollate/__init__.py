"""Batch variable-length data for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

# Importing the results declares them to `torch.load` and to pytrees.
from padcollate import results as results
from padcollate._compat import old_pickles

__version__ = "0.4.0"

# Each public name's module, which is imported when the name is first used.
_HOMES = {
    "ArrayRule": "collate",
    "BatchIterator": "sampling",
    "Bucket": "collate",
    "BucketBatchSampler": "sampling",
    "BucketStream": "streams.datasets",
    "Collate": "collate",
    "CollateError": "errors",
    "Columnar": "loading.columnar",
    "DtypeMismatchError": "errors",
    "Each": "collate",
    "Field": "fields.field",
    "Keep": "collate",
    "ListBatch": "results",
    "Maybe": "collate",
    "MaybeBatch": "results",
    "PackRows": "collate",
    "PackSequence": "collate",
    "PackedRows": "results",
    "PackingBatchSampler": "sampling",
    "PackingStream": "streams.datasets",
    "Pad": "collate",
    "PaddedBatch": "results",
    "Prefetcher": "device.prefetcher",
    "Problem": "check",
    "Ragged": "collate",
    "RaggedBatch": "results",
    "Report": "check",
    "Rule": "collate",
    "ShapeMismatchError": "errors",
    "Sparse": "collate",
    "SparseRows": "loading.array_columns",
    "Stack": "collate",
    "Stats": "sampling",
    "StreamIterator": "streams.iterator",
    "StructureMismatchError": "errors",
    "TrainerMixin": "huggingface.trainer_mixin",
    "TransformersCollate": "huggingface.transformers_collate",
    "accumulate": "loading.accumulation",
    "available": "collate.registry",
    "bucket_boundaries": "sampling",
    "check_dataset": "check",
    "default_collate": "collate",
    "even_steps": "streams.even",
    "Loader": "loading.loader",
    "make_loader": "loading.make_loader",
    "measure_lengths": "loading.measuring",
    "pack_lengths": "sampling",
    "prefetch": "device.prefetcher",
    "register": "collate.registry",
    "to_transformers": "huggingface.to_transformers",
}
_SUBMODULES = ("audio", "testing", "vision")

if TYPE_CHECKING:
    # isort: off
    from padcollate import audio as audio, testing as testing, vision as vision
    from padcollate.check import (
        Problem as Problem,
        Report as Report,
        check_dataset as check_dataset,
    )
    from padcollate.collate import (
        Collate as Collate,
        Each as Each,
        Maybe as Maybe,
        default_collate as default_collate,
    )
    from padcollate.device.prefetcher import Prefetcher as Prefetcher, prefetch as prefetch
    from padcollate.errors import (
        CollateError as CollateError,
        DtypeMismatchError as DtypeMismatchError,
        ShapeMismatchError as ShapeMismatchError,
        StructureMismatchError as StructureMismatchError,
    )
    from padcollate.fields.field import Field as Field
    from padcollate.huggingface.to_transformers import to_transformers as to_transformers
    from padcollate.huggingface.trainer_mixin import TrainerMixin as TrainerMixin
    from padcollate.huggingface.transformers_collate import (
        TransformersCollate as TransformersCollate,
    )
    from padcollate.loading.accumulation import accumulate as accumulate
    from padcollate.loading.columnar import Columnar as Columnar
    from padcollate.loading.loader import Loader as Loader
    from padcollate.loading.make_loader import make_loader as make_loader
    from padcollate.loading.measuring import measure_lengths as measure_lengths
    from padcollate.loading.array_columns import SparseRows as SparseRows
    from padcollate.collate.registry import available as available, register as register
    from padcollate.results import (
        ListBatch as ListBatch,
        MaybeBatch as MaybeBatch,
        PackedRows as PackedRows,
        PaddedBatch as PaddedBatch,
        RaggedBatch as RaggedBatch,
    )
    from padcollate.collate import (
        ArrayRule as ArrayRule,
        Bucket as Bucket,
        Keep as Keep,
        PackRows as PackRows,
        PackSequence as PackSequence,
        Pad as Pad,
        Ragged as Ragged,
        Rule as Rule,
        Sparse as Sparse,
        Stack as Stack,
    )
    from padcollate.sampling import (
        BatchIterator as BatchIterator,
        BucketBatchSampler as BucketBatchSampler,
        PackingBatchSampler as PackingBatchSampler,
        Stats as Stats,
        bucket_boundaries as bucket_boundaries,
        pack_lengths as pack_lengths,
    )
    from padcollate.streams.datasets import (
        BucketStream as BucketStream,
        PackingStream as PackingStream,
    )
    from padcollate.streams.even import even_steps as even_steps
    from padcollate.streams.iterator import StreamIterator as StreamIterator
else:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = importlib.import_module(f"{__name__}.{_HOMES[name]}")
        return globals().setdefault(name, getattr(home, name))


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_SUBMODULES, "__version__"])


old_pickles.add_old_modules()
