"""The public names that need torch. The package copies them in on first use."""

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
from padcollate.sampling.boundaries import bucket_boundaries
from padcollate.sampling.bucket_sampler import BucketBatchSampler
from padcollate.sampling.packing import pack_lengths
from padcollate.sampling.packing_sampler import PackingBatchSampler
from padcollate.sampling.sparse_rows import SparseRows
from padcollate.sampling.streams import BucketStream, PackingStream
