"""What rules return: named tuples that hold only tensors."""

from typing import Any

import torch

from padcollate.results.base import FORMAT_VERSION, with_layout
from padcollate.results.packed import PackedRows
from padcollate.results.padded import PaddedBatch, RaggedBatch

__all__ = ["PackedRows", "PaddedBatch", "RaggedBatch"]

_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (PaddedBatch, RaggedBatch, PackedRows)}


# Saved batches name this function, so it can be neither moved nor renamed.
def _restore(version: int, kind: str, axes: tuple[int, ...], side: str, *tensors: Any) -> Any:
    if version != FORMAT_VERSION:
        raise ValueError(
            f"This {kind} was saved in format {version}, and this padcollate reads format "
            f"{FORMAT_VERSION}. Upgrade padcollate."
        )
    return with_layout(_TYPES[kind], tuple(axes), side)(*tensors)


torch.serialization.add_safe_globals([_restore])
