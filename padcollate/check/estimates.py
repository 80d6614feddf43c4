"""What batching this data would cost in padding and memory."""

from typing import NamedTuple

import numpy as np

from padcollate.check.profile import Profile
from padcollate.fields import dtypes
from padcollate.sampling.lengths import Indices
from padcollate.sampling.plan import Plan, random_for, shuffled
from padcollate.sampling.samplers import BucketBatchSampler


class Padding(NamedTuple):
    """The share of cells that would hold no data."""

    random: float
    bucketed: float


def lengths_of(profile: Profile) -> Indices:
    lengths: Indices = profile.shapes[:, profile.length_axes()].prod(1)
    return lengths


def plans(profile: Profile, batch_size: int) -> tuple[Plan, Plan]:
    """Random and bucketed batches, as positions in the profile."""
    sizes, random = profile.shapes[:, profile.length_axes()], random_for(0)
    total = len(sizes)
    offsets = np.append(np.arange(0, total, batch_size), total)
    lengths = sizes[:, 0] if sizes.shape[1] == 1 else sizes
    sampler = BucketBatchSampler(lengths, batch_size=batch_size, rank=0, world_size=1)
    batches = list(sampler)
    bucketed = Plan.of_sizes(np.concatenate(batches), list(map(len, batches)))
    return Plan(shuffled(random, total), offsets), bucketed


def padding(profile: Profile, planned: tuple[Plan, Plan]) -> Padding:
    def waste(plan: Plan) -> float:
        cells = plan.sizes.astype(np.float64)
        for axis in profile.length_axes():
            cells *= plan.reduce(np.maximum, profile.shapes[:, axis])
        return float(1 - lengths_of(profile).sum() / cells.sum()) if cells.any() else 0.0

    return Padding(*map(waste, planned))


def largest_bytes(profile: Profile, batch_size: int) -> int:
    """This field's part of a batch that holds its largest samples."""
    if profile.signature.dtype is None or "sparse" in profile.signature.type:
        return 0
    cells = int(profile.shapes.max(0).prod())
    return (
        cells
        * dtypes.parse(profile.signature.dtype).itemsize
        * min(batch_size, len(profile.shapes))
    )
