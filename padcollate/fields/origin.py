"""Say where a sample came from: its batch position, dataset index and file."""

import os
import sys
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

_FRAMES_SEARCHED = 100
# A collate function that calls one of these may have reordered the fetcher's list in place.
_REORDERING = frozenset(["sort", "shuffle", "reverse"])


def describe(samples: Sequence[Any], position: int) -> str:
    facts = []
    index = _dataset_index(samples, position)
    if index is not None:
        facts.append(f"dataset index {index}")
    file = file_of(samples[position])
    if file is not None:
        facts.append(printable(file))
    return f"batch position {position}" + (f" ({', '.join(facts)})" if facts else "")


def file_of(sample: Any) -> str | None:
    """The sample's `path` entry, if it has one."""
    # get() would do, but for mappings that make up an entry when asked for one.
    if isinstance(sample, (dict, Mapping)) and "path" in sample:
        path = sample["path"]
        if isinstance(path, (str, os.PathLike)):
            return os.fsdecode(path)
    return None


def printable(text: str) -> str:
    """`text` with control characters and undecodable bytes spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _dataset_index(samples: Sequence[Any], position: int) -> Any:
    """Read the index from the DataLoader's fetcher, further up the stack.

    torch does not pass indices to a collate function. Carrying them in a wrapper would replace
    `loader.dataset` and cost time on every batch; this runs only when there is an error to report,
    and gives None if the fetcher is absent or holds other samples.
    """
    frame: FrameType | None = sys._getframe()
    for _ in range(_FRAMES_SEARCHED):
        if frame is None:
            break
        if frame.f_code.co_name == "fetch":
            indices = frame.f_locals.get("possibly_batched_index")
            fetched = frame.f_locals.get("data")
            iterable = hasattr(frame.f_locals.get("self"), "dataset_iter")
            if indices is None or iterable or not isinstance(fetched, list):
                return None
            if not hasattr(indices, "__len__") or len(indices) != len(fetched):
                return None
            indices = indices.tolist() if hasattr(indices, "tolist") else list(indices)
            matches = [i for i, sample in enumerate(fetched) if sample is samples[position]]
            if len(matches) > 1 and len(samples) == len(fetched) and position in matches:
                return indices[position]
            return indices[matches[0]] if len(matches) == 1 else None
        ours = frame.f_globals.get("__name__", "").startswith("padcollate.")
        if not ours and _REORDERING.intersection(frame.f_code.co_names):
            return None
        frame = frame.f_back
    return None
