"""The one module that reads stack frames, for what a DataLoader tells nobody.

A frame counts only if its code object is the very one that is looked for.
"""

import sys
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler

from padcollate._compat import torch_private

_MOST_FRAMES = 200
_DEALERS = ("BatchSamplerShard", "IterableDatasetShard", "DataLoaderDispatcher")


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


def read_by_accelerate() -> bool:
    """Whether one of Accelerate's wrappers that deal data out to ranks is reading the caller."""
    module = sys.modules.get("accelerate.data_loader")
    wrappers = [vars(getattr(module, name)) for name in _DEALERS if hasattr(module, name)]
    codes = {id(getattr(member, "__code__", None)) for own in wrappers for member in own.values()}
    return any(id(frame.f_code) in codes for frame in _callers())


def accelerate_is_resuming() -> bool:
    """Whether a loader that Accelerate prepared is starting a pass from a loaded state."""
    prepared = getattr(sys.modules.get("accelerate.data_loader"), "DataLoaderShard", None)
    if prepared is None:
        return False
    for frame in _callers():
        if frame.f_code is prepared.__iter__.__code__:
            return getattr(frame.f_locals["self"], "next_iter_state", None) is not None
    return False


def restoring_by_replay() -> bool:
    """Whether torchdata, with no workers, is restoring a state that holds only a count of batches.

    It skips that many only if the iterator has no `state_dict`, and otherwise starts again.
    """
    state = _torchdata_state(
        "_StatefulSingleProcessDataLoaderIter", "load_state_dict", "state_dict"
    )
    return bool(
        state and state["_num_yielded"] and not state["fetcher_state"]["dataset_iter_state"]
    )


def steps_since_snapshot() -> int:
    """How many batches torchdata, with workers, will skip after the state that it is restoring."""
    state = _torchdata_state(
        "_StatefulMultiProcessingDataLoaderIter", "__init__", "next_iter_state"
    )
    return int(state["_steps_since_snapshot"]) if state else 0


def _torchdata_state(kind: str, method: str, argument: str) -> Any:
    """The loader's state, if the caller runs inside this method of torchdata's."""
    owner = getattr(
        sys.modules.get("torchdata.stateful_dataloader.stateful_dataloader"), kind, None
    )
    code = getattr(getattr(owner, method, None), "__code__", None)
    return next((frame.f_locals[argument] for frame in _callers() if frame.f_code is code), None)


def names_used_by(source: Any) -> set[str]:
    """The global and attribute names in a function, or in an iterable's `__iter__`."""
    code = getattr(getattr(source, "__iter__", source), "__code__", None)
    return set() if code is None else set(code.co_names)


def _callers() -> Iterator[FrameType]:
    def outwards(frame: FrameType | None) -> Iterator[FrameType]:
        while frame is not None:
            yield frame
            frame = frame.f_back

    return islice(outwards(sys._getframe(1)), _MOST_FRAMES)
