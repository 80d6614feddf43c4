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

# A hop is inferred only from a window that has this many frames for each that its edges add or
# take. With fewer, a neighbouring hop would explain the count too.
_FRAMES_TO_INFER = 200


def merged(views: Views, outputs: Iterable[Any], hop: float | None) -> list[Any]:
    """One `[frames, ...]` output for each clip, given one for each of its windows."""
    assert views.windowing is not None
    assert views.starts is not None
    parts = _checked(outputs, len(views.rows))
    clips = _windows_by_clip(views, views.windowing)
    if all(len(windows) == 1 for windows in clips):
        return [parts[window] for (window,) in clips]
    frames = np.array([len(part) for part in parts])
    if hop is None:
        hop = _inferred_hop(views.windowing, int(frames[views.lengths.argmax()]))
    _check_frames(views.lengths, frames, hop)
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


def _inferred_hop(windowing: Windowing, frames: int) -> int:
    """The samples from one of the model's frames to the next, given a whole window's frames."""
    size, step = windowing.size, windowing.step
    small = [n for n in range(1, math.isqrt(step) + 1) if not step % n]
    hop = min({*small, *(step // n for n in small)}, key=lambda hop: abs(frames - size / hop))
    if max(1, abs(frames - size / hop)) * _FRAMES_TO_INFER > frames:
        raise ValueError(
            f"A window of {size:,} samples has {frames:,} frames, which does not show exactly how "
            "far apart they are. Put each output's frames on its first axis, and give the samples "
            "from one to the next, as in merge(outputs, hop=320) for wav2vec2. That is the "
            "features' hop_length times the model's strides."
        )
    return hop


def _check_frames(lengths: NDArray[np.int64], frames: NDArray[np.int64], hop: float) -> None:
    """Every output has a frame for each hop, and the same few more or fewer at its edges."""
    full = int(lengths.argmax())
    at_edges = frames - lengths / hop
    misfits = np.flatnonzero((abs(at_edges - at_edges[full]) > 1) & (frames > 0))
    fact = f"A window of {lengths[full]:,} samples has {frames[full]:,} frames"
    if len(misfits):
        raise ValueError(
            f"{fact}, and window {misfits[0]}, of {lengths[misfits[0]]:,} samples, has "
            f"{frames[misfits[0]]:,}. That does not fit a hop of {hop:g}. Give the right hop=, "
            "and cut off each output's padding, as with_data(output, lengths).unbind() does."
        )
    if abs(at_edges[full]) > 1 + frames[full] / 4:
        raise ValueError(f"{fact}, which does not fit hop={hop:g}. Give it in samples.")


def _joined(parts: list[Any], starts: NDArray[np.int64], hop: float, half_overlap: float) -> Any:
    # Both count frames from the clip's start.
    firsts = np.rint(starts / hop).astype(np.int64).tolist()
    seams = np.rint((starts[1:] + half_overlap) / hop).astype(np.int64).tolist()
    pieces, reached = [], 0
    for part, first, seam in zip(parts, firsts, [*seams, sys.maxsize]):
        if reached < first:
            raise ValueError(
                f"The model gives no frame for the last {(first - reached) * hop:g} samples of a "
                "window, so those after them would come early. Give windows a longer overlap."
            )
        end = min(seam, first + len(part))
        pieces.append(part[reached - first : end - first])
        reached = end
    if isinstance(pieces[0], torch.Tensor):
        return torch.cat(pieces)
    return np.concatenate(pieces)
