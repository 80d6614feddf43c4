"""The one module that reads stack frames, for what a DataLoader tells nobody.

A frame counts only if its code object is the very one that is looked for.
"""

import dis
import sys
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import BatchSampler

from padcollate._compat import torch_private

_MOST_FRAMES = 200
# The instructions that may lie between loading an argument and the call.
_BEFORE_A_CALL = ("LOAD_", "PRECALL")
_DEALERS = ("BatchSamplerShard", "IterableDatasetShard", "DataLoaderDispatcher")
_COLLATING = ("padcollate.collate.", "padcollate.rules.")


class Fetch(NamedTuple):
    """The batch that a DataLoader has read from a map-style dataset."""

    dataset: Any
    indices: list[Any]
    samples: list[Any]
    # False if the user's own code may have reordered `samples` since they were read.
    in_order: bool


def current_fetch() -> Fetch | None:
    between: list[FrameType] = []
    for frame in _callers():
        if frame.f_code is torch_private.MAP_FETCH:
            names = frame.f_locals
            indices, samples = names["possibly_batched_index"], names.get("data")
            fetcher = names["self"]
            if not fetcher.auto_collation or not isinstance(samples, list):
                return None
            if not hasattr(indices, "__len__") or len(indices) != len(samples):
                return None
            listed = indices.tolist() if hasattr(indices, "tolist") else list(indices)
            in_order = all(_only_passes_on(user, samples) for user in between)
            return Fetch(fetcher.dataset, listed, samples, in_order)
        # Only what ran before the outermost collate function could reach the fetcher's list.
        is_ours = frame.f_globals.get("__name__", "").startswith(_COLLATING)
        between = [] if is_ours else [*between, frame]
    return None


def _only_passes_on(frame: FrameType, samples: list[Any]) -> bool:
    """Whether a function's one use of `samples` so far is as the argument of its current call."""
    code = frame.f_code
    names = [name for name, value in frame.f_locals.items() if value is samples]
    if len(names) != 1 or names[0] not in code.co_varnames[: code.co_argcount]:
        return False
    steps = list(dis.get_instructions(code))
    # The last of those that have begun is the call itself.
    *done, call = [step for step in steps if step.offset <= frame.f_lasti]
    if call.arg != 1:  # with more, it may be reduce() or map(), which leave no frame
        return False
    uses = [
        number
        for number, step in enumerate(done)
        if names[0] in (step.argval if isinstance(step.argval, tuple) else [step.argval])
    ]
    jumps = [step for step in steps if step.opcode in dis.hasjrel + dis.hasjabs]
    loops = any(jump.argval <= frame.f_lasti < jump.offset for jump in jumps)
    if len(uses) != 1 or loops or not done[uses[0]].opname.startswith("LOAD_FAST"):
        return False
    return all(step.opname.startswith(_BEFORE_A_CALL) for step in done[uses[0] :])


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


def _callers() -> Iterator[FrameType]:
    def outwards(frame: FrameType | None) -> Iterator[FrameType]:
        while frame is not None:
            yield frame
            frame = frame.f_back

    return islice(outwards(sys._getframe(1)), _MOST_FRAMES)
