"""The one module that reads stack frames, for what a DataLoader tells nobody.

A frame counts only if its code object is the very one that is looked for.
"""

import sys
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler

from padcollate import _torch_compat

_MOST_FRAMES = 200
_COLLATING = ("padcollate.collate.", "padcollate.rules.")


class Fetch(NamedTuple):
    """The batch that a DataLoader has read from a map-style dataset."""

    dataset: Any
    indices: list[Any]
    samples: list[Any]
    # False if other code ran between the loader and padcollate, and may have reordered `samples`.
    direct: bool


def current_fetch() -> Fetch | None:
    direct = True
    for frame in _callers():
        if frame.f_code is _torch_compat.MAP_FETCH:
            names = frame.f_locals
            indices, samples = names["possibly_batched_index"], names.get("data")
            fetcher = names["self"]
            if not fetcher.auto_collation or not isinstance(samples, list):
                return None
            if not hasattr(indices, "__len__") or len(indices) != len(samples):
                return None
            listed = indices.tolist() if hasattr(indices, "tolist") else list(indices)
            return Fetch(fetcher.dataset, listed, samples, direct)
        # The last frame before the fetcher's is that of the collate function itself.
        direct = frame.f_globals.get("__name__", "").startswith(_COLLATING)
    return None


def read_by_batching_loader() -> bool:
    """Whether the caller is being iterated by a DataLoader that has a `batch_size`."""
    reader = sys._getframe(2)
    return reader.f_code is _torch_compat.ITERABLE_FETCH and reader.f_locals["self"].auto_collation


def read_by_batch_sampler() -> bool:
    """Whether the caller is being iterated by torch's `BatchSampler`."""
    return sys._getframe(2).f_code is BatchSampler.__iter__.__code__


def read_by_accelerate() -> bool:
    """Whether the caller is being iterated by Accelerate's wrapper that deals batches to ranks."""
    wrapper = getattr(sys.modules.get("accelerate.data_loader"), "BatchSamplerShard", object)
    reader = sys._getframe(2).f_code
    return any(getattr(member, "__code__", None) is reader for member in vars(wrapper).values())


def _callers() -> Iterator[FrameType]:
    def outwards(frame: FrameType | None) -> Iterator[FrameType]:
        while frame is not None:
            yield frame
            frame = frame.f_back

    return islice(outwards(sys._getframe(1)), _MOST_FRAMES)
