"""Feed a DataLoader: `make_loader`, `prefetch`, streams and sparse matrices."""

from padcollate.loading.loader import make_loader
from padcollate.loading.prefetching import prefetch
from padcollate.loading.sparse_rows import SparseRows
from padcollate.loading.streams import BucketStream, PackingStream

__all__ = ["BucketStream", "PackingStream", "SparseRows", "make_loader", "prefetch"]
