"""Join a model's outputs for overlapping windows into one output for each clip."""

import math
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from padcollate.audio.corpora.views import Views, Windowing
from padcollate.results.base import Result
from padcollate.structure.kinds import type_name

# A model's edges add or take a few frames: at most this many, or this share of a window's.
_EDGE_FRAMES, _EDGE_SHARE = 8, 0.015


def merged(views: Views, outputs: Iterable[Any]) -> list[Any]:
    """One `[frames, ...]` output for each clip, given one for each of its windows."""
    assert views.windowing is not None
    assert views.starts is not None
    parts = _checked(outputs, len(views.rows))
    clips = _windows_by_clip(views, views.windowing)
    if all(len(windows) == 1 for windows in clips):
        return [parts[window] for (window,) in clips]
    hop = _hop(views, views.windowing, np.array([len(part) for part in parts]))
    half_overlap = (views.windowing.size - views.windowing.step) / 2
    return [
        _joined([parts[window] for window in windows], views.starts[windows], hop, half_overlap)
        for windows in clips
    ]


def _checked(outputs: Iterable[Any], count: int) -> list[Any]:
    parts = list(outputs.unbind() if isinstance(outputs, Result) else outputs)
    if len(parts) != count:
        raise ValueError(
            f"There are {len(parts):,} outputs for {count:,} windows. Give merge one for each "
            "window, in the dataset's order, as loader.restore_order(outputs) does."
        )
    for index, part in enumerate(parts):
        if not isinstance(part, torch.Tensor | np.ndarray) or not part.ndim:
            raise TypeError(
                f"merge takes a [frames, ...] tensor or array for each window, and output {index} "
                f"is a {type_name(part)} with no frames. Group texts by column('path') instead."
            )
        if part.shape[1:] != parts[0].shape[1:]:
            raise ValueError(
                f"Output 0 has shape {list(parts[0].shape)}, and output {index} has "
                f"{list(part.shape)}. Put each output's frames on its first axis."
            )
    return parts


def _windows_by_clip(views: Views, windowing: Windowing) -> list[NDArray[np.int64]]:
    """The indices of each clip's windows from its start, for the clips in their own order."""
    assert views.starts is not None
    assert views.clips is not None
    order = np.lexsort((views.starts, views.clips))
    clips, firsts = np.unique(views.clips[order], return_index=True)
    groups = np.split(order, firsts[1:]) if len(order) else []
    for count, windows in zip(windowing.counts[clips], groups):
        if not np.array_equal(views.starts[windows], np.arange(count) * windowing.step):
            raise ValueError(
                f"merge needs each of a clip's {count} windows once, and select has left "
                f"{len(windows)} of the clip that has window {windows[0]}. Select clips before "
                "calling windows."
            )
    return groups


def _hop(views: Views, windowing: Windowing, frames: NDArray[np.int64]) -> float:
    """The samples from one of the model's frames to the next, judged by the outputs' lengths.

    Every output has one frame for each hop, and the same few more or fewer at its edges. The
    likeliest hop is a round one that needs the fewest of those.
    """
    size, step = windowing.size, windowing.step
    full = max(1, int(frames[views.lengths.argmax()]))
    has_frames = (frames > 0) | (views.lengths == size)
    lengths, counts = np.unique([views.lengths[has_frames], frames[has_frames]], axis=1)
    small = [n for n in range(1, math.isqrt(step) + 1) if not step % n]
    round_hops = {*small, *(step // n for n in small), *(2**n for n in range(20))}
    most_at_edges = max(_EDGE_FRAMES, _EDGE_SHARE * full)
    for hop in sorted(round_hops, key=lambda hop: abs(full - size / hop)):
        if abs(full - size / hop) <= most_at_edges and np.ptp(counts - lengths / hop) < 1:
            return hop
    misfits = np.flatnonzero(
        abs(frames - views.lengths * full / size) > min(most_at_edges, full / 4)
    )
    if len(misfits):
        odd = misfits[0]
        raise ValueError(
            f"A window of {size:,} samples has {full:,} frames, and window {odd}, of "
            f"{views.lengths[odd]:,} samples, has {frames[odd]:,}. Put each output's frames on its "
            "first axis, and cut off its padding, as with_data(output, lengths).unbind() does."
        )
    return size / full


def _joined(parts: list[Any], starts: NDArray[np.int64], hop: float, half_overlap: float) -> Any:
    # Both count frames from the clip's start.
    firsts = np.rint(starts / hop).astype(np.int64).tolist()
    seams = np.rint((starts[1:] + half_overlap) / hop).astype(np.int64).tolist()
    pieces, reached = [], 0
    for part, first, seam in zip(parts, firsts, [*seams, sys.maxsize]):
        end = min(seam, first + len(part))
        pieces.append(part[max(0, reached - first) : end - first])
        reached = end
    if isinstance(pieces[0], torch.Tensor):
        return torch.cat(pieces)
    return np.concatenate(pieces)
