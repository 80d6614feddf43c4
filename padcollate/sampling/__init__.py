"""Choose which samples share a batch."""

from padcollate.sampling.boundaries import bucket_boundaries
from padcollate.sampling.bucket_sampler import BucketBatchSampler
from padcollate.sampling.packing_sampler import PackingBatchSampler
from padcollate.sampling.planners.packing import pack_lengths
from padcollate.sampling.resume import BatchIterator
from padcollate.sampling.schedule import Stats

__all__ = [
    "BatchIterator",
    "BucketBatchSampler",
    "PackingBatchSampler",
    "Stats",
    "bucket_boundaries",
    "pack_lengths",
]
