"""Choose which samples share a batch."""

from padcollate.sampling.boundaries import bucket_boundaries
from padcollate.sampling.bucket_sampler import BucketBatchSampler
from padcollate.sampling.packing import pack_lengths
from padcollate.sampling.packing_sampler import PackingBatchSampler
from padcollate.sampling.sparse_rows import SparseRows
from padcollate.sampling.streams import BucketStream, PackingStream

__all__ = [
    "BucketBatchSampler",
    "BucketStream",
    "PackingBatchSampler",
    "PackingStream",
    "SparseRows",
    "bucket_boundaries",
    "pack_lengths",
]
