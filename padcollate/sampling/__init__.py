"""Choose which samples share a batch."""

from padcollate.sampling.boundaries import bucket_boundaries
from padcollate.sampling.bucket_sampler import BucketBatchSampler
from padcollate.sampling.packing import pack_lengths
from padcollate.sampling.packing_sampler import PackingBatchSampler

__all__ = ["BucketBatchSampler", "PackingBatchSampler", "bucket_boundaries", "pack_lengths"]
