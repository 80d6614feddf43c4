"""What a corpus's items are: each is a stretch of a listed clip, at some speed."""

import functools
import math
from collections.abc import Iterable, Sequence, Set
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from padcollate._util.checks import check_int, check_positive
from padcollate.audio.reading.segments import Window

Numbers = NDArray[np.int64]

_SLOWEST, _FASTEST = 0.1, 10


class Windowing(NamedTuple):
    """How clips were cut into windows, in samples at the output rate."""

    size: int
    step: int
    # How many windows each of those clips has.
    counts: Numbers


class Views(NamedTuple):
    """Arrays with an entry for each item. Starts and lengths count samples at the item's speed."""

    rows: Numbers
    lengths: Numbers
    speeds: NDArray[np.float64] | None = None
    # For windows: where each starts in its clip, and that clip's place before it was cut.
    starts: Numbers | None = None
    clips: Numbers | None = None
    # None unless the items are windows that can be merged.
    windowing: Windowing | None = None

    @property
    def are_whole_clips(self) -> bool:
        """Whether the items are the listed clips, with no windows and no change of speed."""
        return self.speeds is None and self.starts is None

    def select(self, chosen: Numbers) -> "Views":
        fields = self._asdict().items()
        arrays: Any = {name: v[chosen] for name, v in fields if isinstance(v, np.ndarray)}
        return self._replace(**arrays)

    def at_speeds(self, given: Sequence[Any]) -> "Views":
        """Each item once at each of these speeds."""
        speeds = [check_positive("Each speed", speed) for speed in given]
        if not speeds or len(set(speeds)) < len(speeds) or self.speeds is not None:
            raise ValueError("Call speeds once, with different factors, as in speeds(0.9, 1, 1.1).")
        if not _SLOWEST <= min(speeds) <= max(speeds) <= _FASTEST:
            raise ValueError(f"A speed is a factor from 0.1 to 10, such as 1.1, not in {speeds}.")
        count = len(self.rows)
        views = self.select(np.arange(count).repeat(len(speeds)))
        ratios = np.tile([up / down for up, down in map(_as_ratio, speeds)], count)
        starts = 0 if views.starts is None else views.starts
        firsts, ends = (
            np.rint(n / ratios).astype(np.int64) for n in (starts, starts + views.lengths)
        )
        views = views._replace(
            lengths=ends - firsts, speeds=np.tile(np.array(speeds, float), count)
        )
        if views.starts is None:
            return views
        return views._replace(starts=firsts, windowing=None)

    def in_windows(self, seconds: float, overlap: float, rate: int) -> "Views":
        """Each item in windows, of which none lies wholly inside another."""
        if self.starts is not None:
            raise ValueError("These clips are windows already. Call windows on the whole clips.")
        size = _samples("A window", seconds, rate)
        step = size - round(check_positive("overlap", overlap, or_zero=True) * rate)
        if step < 1:
            raise ValueError(
                f"An overlap of {overlap:g} s must be shorter than the window of {seconds:g} s."
            )
        counts = 1 + np.maximum(0, -((size - self.lengths) // step))
        clips = np.arange(len(counts)).repeat(counts)
        starts = (np.arange(len(clips)) - (counts.cumsum() - counts)[clips]) * step
        views = self.select(clips)
        return views._replace(
            lengths=np.minimum(size, views.lengths - starts),
            starts=starts,
            clips=clips,
            windowing=Windowing(size, step, counts),
        )

    def window(self, index: int) -> Window:
        """The stretch of its clip that an item is."""
        start = 0 if self.starts is None else int(self.starts[index])
        return Window(start, int(self.lengths[index]))

    def speed(self, index: int) -> tuple[int, int]:
        """An item's speed, as a numerator and a denominator."""
        if self.speeds is None:
            return 1, 1
        return _as_ratio(float(self.speeds[index]))

    def fields(self, index: int) -> dict[str, Any]:
        """What an item gains from being a window, or at another speed."""
        fields = {"speed": self.speeds, "window_start": self.starts}
        return {name: values[index].item() for name, values in fields.items() if values is not None}


@functools.lru_cache(maxsize=64)
def _as_ratio(speed: float) -> tuple[int, int]:
    return Fraction(speed).limit_denominator(1000).as_integer_ratio()


def _samples(what: str, seconds: float, rate: int) -> int:
    length = round(min(check_positive("seconds", seconds) * rate, 2**62))
    if not length:
        raise ValueError(f"{what} of {seconds!r} seconds is less than a sample at {rate} Hz.")
    return length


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
        found = f"{chosen.dtype} values of shape {list(chosen.shape)}"
        raise TypeError(
            f"select takes a list of indices, or a bool for each clip, not {found}. "
            'For example: clips.select([fold != 1 for fold in clips.column("fold")]).'
        )
    return chosen


class Crop(NamedTuple):
    """In samples at the output rate."""

    length: int
    step: int

    @classmethod
    def of(cls, seconds: float, step: int, rate: int, earlier: "Crop | None") -> "Crop":
        length = _samples("A crop", seconds, rate)
        step = check_int("step", step)
        if earlier is None:
            return cls(length, step)
        return cls(min(length, earlier.length), math.lcm(step, earlier.step))

    def draw(self, whole: Window) -> Window:
        """A random stretch of `whole`, or all of it if it is shorter."""
        starts = max(0, whole.length - self.length) // self.step + 1
        start = self.step * int(torch.randint(starts, (), device="cpu"))
        return Window(whole.start + start, min(whole.length, self.length))
