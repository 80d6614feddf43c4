"""Choose which samples share a batch."""

from padcollate.sampling.bucketing import bucket_boundaries
from padcollate.sampling.packing import pack_lengths
from padcollate.sampling.samplers import BucketBatchSampler, PackingBatchSampler
from padcollate.sampling.schedule import Stats
from padcollate.sampling.states import BatchIterator

__all__ = [
    "BatchIterator",
    "BucketBatchSampler",
    "PackingBatchSampler",
    "Stats",
    "bucket_boundaries",
    "pack_lengths",
]
