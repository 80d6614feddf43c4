"""Each numeric field's range of values, and the samples that lie far outside the others'."""

import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from padcollate.sampling.lengths import Indices

# A value's lowest and highest number.
Extent = tuple[float, float]

# A sample is far out if the gap to the others is this many times their whole range.
_FAR = 10
_RARE = 0.05
_FEWEST_OTHERS = 7
_IGNORED_LABEL = -100


class Extents:
    """One field's extent in each sample that has finite numbers there."""

    def __init__(self) -> None:
        self._numbers = array.array("d")  # the index, lowest and highest of each

    def add(self, index: int, extent: Extent) -> None:
        self._numbers.extend((index, *extent))

    def whole(self, without: Indices | None = None) -> Extent:
        indices, lows, highs = self._columns()
        kept = ~np.isin(indices, [] if without is None else without)
        return float(lows[kept].min()), float(highs[kept].max())

    def at(self, index: int) -> Extent:
        indices, lows, highs = self._columns()
        row = np.searchsorted(indices, index)
        return float(lows[row]), float(highs[row])

    def far_out(self, *, are_integers: bool) -> Indices:
        """The indices of the few samples that a wide gap parts from all the others."""
        indices, lows, highs = self._columns()
        rare = min(max(1, int(_RARE * len(indices))), len(indices) - _FEWEST_OTHERS)
        if rare < 1:
            return np.zeros(0, np.int64)
        if are_integers:
            lows = np.where(lows == _IGNORED_LABEL, np.maximum(highs, 0), lows)
            highs = np.maximum(lows, highs)
        # Whole numbers that are all equal, as rare labels are, still differ by steps of 1.
        least = 1.0 if are_integers else 0.0
        is_far = _above(highs, lows, rare, least) | _above(-lows, -highs, rare, least)
        found: Indices = indices[is_far].astype(np.int64)
        return found

    def _columns(self) -> NDArray[np.float64]:
        return np.frombuffer(self._numbers).reshape(-1, 3).T


def _above(highs: NDArray[Any], lows: NDArray[Any], rare: int, least: float) -> NDArray[np.bool_]:
    """Which `highs`, of at most `rare`, lie above a wide gap."""
    tops, bottom = np.sort(highs)[-rare - 1 :], np.sort(lows)[rare]
    spans = np.maximum.reduce([tops[:-1] - bottom, np.abs(tops[:-1]), np.full(rare, least)])
    (gaps,) = np.nonzero((np.diff(tops) > _FAR * spans) & (spans > 0))
    is_above: NDArray[np.bool_] = highs > (tops[gaps[0]] if len(gaps) else np.inf)
    return is_above


def as_text(extent: Extent) -> str:
    low, high = (f"{n:.0f}" if n % 1 == 0 and abs(n) < 1e15 else f"{n:.3g}" for n in extent)
    return low if low == high else f"{low}..{high}"
