"""Sort random pools of samples by length, as a stream does with its buffers."""

from itertools import pairwise

import numpy as np

from padcollate.sampling.lengths import Indices, longest_first
from padcollate.sampling.plan import Plan
from padcollate.sampling.sizes import Sizes


def pool_count(room: Indices, pool_batches: int) -> int:
    """How many pools of about `pool_batches` batches these samples fill."""
    if not len(room) or len(room) <= room.min():
        return 1
    # A sample takes up 1/room of a batch. One pool would give the same batches each time.
    return max(2, round(float((1 / room).sum()) / pool_batches))


def pooled_batches(sizes: Sizes, shuffled: Indices, pools: int) -> Plan:
    """Each pool, sorted and cut into batches by itself."""
    # With no budget, pools of whole batches leave a single short batch in the pass.
    unit = (sizes.limits.batch_size if sizes.limits.budget is None else None) or 1
    units = -(-len(shuffled) // unit)
    edges = [units * pool // pools * unit for pool in range(pools + 1)]
    parts = [shuffled[start:end] for start, end in pairwise(edges)]
    parts = [part[longest_first(sizes.lengths[part])] for part in parts]
    counts = []
    for part in parts:
        # Each batch's first sample is its longest, and so sets how many it may hold.
        room = sizes.room[part].data
        first = 0
        while first < len(part):
            counts.append(min(room[first], len(part) - first))
            first += room[first]
    return Plan.of_sizes(np.concatenate(parts), counts)
