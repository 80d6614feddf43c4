"""Which clips `select` keeps, and which stretch of a clip `crop` reads."""

import math
from collections.abc import Iterable, Set
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from padcollate._util.checks import check_int, check_positive
from padcollate.audio.reading.segments import Window
from padcollate.structure.kinds import type_name


def chosen_indices(given: Any, count: int) -> NDArray[np.int64]:
    """`given` is a mask or a list of indices, for a dataset of `count` clips."""
    chosen = _as_array(given)
    if chosen.dtype.kind == "b":
        if len(chosen) != count:
            raise ValueError(
                f"The mask has {len(chosen):,} entries for {count:,} clips. Give one for each, as "
                "column() and lengths of this same dataset do."
            )
        return np.flatnonzero(chosen)
    if not len(chosen):
        return np.zeros(0, np.int64)
    lowest, highest = int(chosen.min()), int(chosen.max())
    if lowest < -count or highest >= count:
        index = highest if highest >= count else lowest
        raise IndexError(f"The index {index:,} is out of range for {count:,} clips.")
    if len(chosen) == count > 2 and lowest >= 0 and highest <= 1:
        raise ValueError(
            "There is a 0 or 1 for each clip, and as indices those would repeat the first two "
            "clips. For a mask, give bools, as in np.array(mask, bool)."
        )
    return chosen.astype(np.int64, copy=False)


def _as_array(given: Any) -> NDArray[Any]:
    values = given.cpu() if isinstance(given, torch.Tensor) else given
    if isinstance(values, Set):
        values = sorted(values)
    elif isinstance(values, Iterable) and not hasattr(values, "__len__"):
        values = list(values)
    chosen = np.asarray(values)
    if chosen.ndim != 1 or (len(chosen) and chosen.dtype.kind not in "biu"):
        fault = f"a {type_name(given)}"
        if chosen.ndim > 1:
            fault = f"values of shape {list(chosen.shape)}"
        elif chosen.ndim == 1:
            fault = f"values of dtype {'str' if chosen.dtype.kind == 'U' else chosen.dtype}"
        raise TypeError(
            f"select takes a list of indices, or a bool for each clip, not {fault}. "
            'For example: clips.select([fold != 1 for fold in clips.column("fold")]).'
        )
    return chosen


class Crop(NamedTuple):
    """In samples at the output rate."""

    length: int
    step: int

    @classmethod
    def of(cls, seconds: float, step: int, rate: int, earlier: "Crop | None") -> "Crop":
        length = round(check_positive("seconds", seconds) * rate)
        if not length:
            raise ValueError(f"A crop of {seconds!r} seconds is less than a sample at {rate} Hz.")
        step = check_int("step", step)
        if earlier is None:
            return cls(length, step)
        return cls(min(length, earlier.length), math.lcm(step, earlier.step))

    def draw(self, total: int) -> Window:
        """A random stretch of a clip of `total` samples."""
        starts = max(0, total - self.length) // self.step + 1
        return Window(self.step * int(torch.randint(starts, (), device="cpu")), self.length)
