"""What rules return: named tuples that frameworks can move and rebuild."""

import torch

from padcollate.results.base import restore
from padcollate.results.nested import ListBatch, MaybeBatch
from padcollate.results.packed import PackedRows
from padcollate.results.padded import PaddedBatch, RaggedBatch

__all__ = ["ListBatch", "MaybeBatch", "PackedRows", "PaddedBatch", "RaggedBatch"]

# Saved batches name `padcollate.results._restore`.
_restore = restore

torch.serialization.add_safe_globals([_restore])
