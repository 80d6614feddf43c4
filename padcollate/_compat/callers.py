"""The one module that reads stack frames, for what a DataLoader tells nobody.

A frame counts only if its code object is the very one that is looked for.
"""

import inspect
import sys
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler

from padcollate._compat import torch_private

_MOST_FRAMES = 200


class Fetch(NamedTuple):
    """The batch that a DataLoader has read from a map-style dataset."""

    dataset: Any
    indices: list[Any]
    samples: Sequence[Any]
    # Whether the loader calls padcollate itself. A user's function may have reordered `samples`.
    is_direct: bool


def current_fetch() -> Fetch | None:
    for called, frame in pairwise(_callers()):
        if frame.f_code is not torch_private.MAP_FETCH:
            continue
        names = frame.f_locals
        fetcher, indices, samples = (
            names["self"],
            names["possibly_batched_index"],
            names.get("data"),
        )
        if not fetcher.auto_collation or not isinstance(samples, Sequence):
            return None
        if not hasattr(indices, "__len__") or len(indices) != len(samples):
            return None
        listed = indices.tolist() if hasattr(indices, "tolist") else list(indices)
        is_direct = called.f_globals.get("__name__", "").startswith("padcollate.")
        return Fetch(fetcher.dataset, listed, samples, is_direct)
    return None


def read_by_batching_loader() -> bool:
    """Whether the caller is being iterated by a DataLoader that has a `batch_size`."""
    reader = sys._getframe(2)
    return reader.f_code is torch_private.ITERABLE_FETCH and reader.f_locals["self"].auto_collation


def read_by_batch_sampler() -> bool:
    """Whether the caller is being iterated by torch's `BatchSampler`."""
    return sys._getframe(2).f_code is BatchSampler.__iter__.__code__


def locals_of(function: Any) -> Mapping[str, Any] | None:
    """The variables of the nearest running call of this function, if there is one."""
    if function is None:
        return None
    code = inspect.unwrap(function).__code__
    return next((frame.f_locals for frame in _callers() if frame.f_code is code), None)


def is_inside(kind: type | None) -> bool:
    """Whether one of this class's own methods is running."""
    if kind is None:
        return False
    codes = {id(getattr(member, "__code__", None)) for member in vars(kind).values()}
    return any(id(frame.f_code) in codes for frame in _callers())


def calling_package() -> str | None:
    """The package whose code has called padcollate."""
    packages = map(_package, _callers())
    return next((package for package in packages if package != "padcollate"), None)


def instances_in(packages: Container[str]) -> Iterator[Any]:
    """The `self` of each running method of these packages, from the nearest."""
    return (frame.f_locals.get("self") for frame in _callers() if _package(frame) in packages)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _callers() -> Iterator[FrameType]:
    def outwards(frame: FrameType | None) -> Iterator[FrameType]:
        while frame is not None:
            yield frame
            frame = frame.f_back

    return islice(outwards(sys._getframe(1)), _MOST_FRAMES)
