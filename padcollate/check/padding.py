"""Estimate the padding that batching a field makes, and draw it beside the field's lengths."""

import functools
import importlib.util
import io
from typing import TYPE_CHECKING, Any

import numpy as np

from padcollate._util.checks import require
from padcollate._util.formatting import printable
from padcollate.check.profile import Profile
from padcollate.sampling.lengths import Indices
from padcollate.sampling.plan import Plan, random_for, shuffled
from padcollate.sampling.samplers import BucketBatchSampler
from padcollate.structure.walk import path_label

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DATA, _PADDING, _PROBLEM = "#3b6ea5", "#f2c078", "#c62828"
_POINTS = 20_000
_BATCHES = 10
_LABELLED = 5


def plans(profile: Profile, batch_size: int) -> dict[str, Plan]:
    """Random and bucketed batches, as positions in the profile."""
    sizes = profile.shapes[:, profile.length_axes()]
    total = len(sizes)
    offsets = np.append(np.arange(0, total, batch_size), total)
    lengths = sizes[:, 0] if sizes.shape[1] == 1 else sizes
    batches = list(BucketBatchSampler(lengths, batch_size=batch_size, rank=0, world_size=1))
    return {
        "random": Plan(shuffled(random_for(0), total), offsets),
        "bucketed": Plan.of_sizes(np.concatenate(batches), list(map(len, batches))),
    }


def padding_share(profile: Profile, plan: Plan) -> float:
    """The share of the batches' cells that would hold no data."""
    sizes = profile.shapes[:, profile.length_axes()]
    cells = plan.sizes.astype(np.float64)
    for column in sizes.T:
        cells *= plan.reduce(np.maximum, column)
    if cells.any():
        return float(1 - sizes.prod(1).sum() / cells.sum())
    return 0.0


def can_draw() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def draw(profile: Profile, odd: list[int], batch_size: int) -> "Figure":
    module = require("matplotlib.figure", extra="plot", purpose="Report.plot()")
    # Not a pyplot figure, since pyplot would pick a GUI backend and never free the figure.
    figure: Any = module.Figure(figsize=(12, 3.6), layout="constrained")
    figure._repr_png_ = functools.partial(png, figure)
    spread, *panels = figure.subplots(1, 3)
    lengths = profile.shapes[:, profile.length_axes()].prod(1)
    _spread(spread, profile, lengths, np.isin(profile.indices, odd))
    for axes, (name, plan) in zip(panels, plans(profile, batch_size).items()):
        _batches(axes, lengths, plan, batch_size)
        axes.set_title(f"{name.title()}: {padding_share(profile, plan):.1%} padding")
        axes.set_ylim(0, max(1, lengths.max()) * 1.3)
    panels[-1].legend(loc="upper right")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    drawn: Figure = figure
    return drawn


def _spread(axes: Any, profile: Profile, lengths: Indices, odd: Any) -> None:
    step = max(1, len(lengths) // _POINTS)
    axes.plot(profile.indices[::step], lengths[::step], ".", color=_DATA, markersize=3)
    # The axis does not start at zero, or a clip that is a few frames short would not stand out.
    low, high = lengths.min(), lengths.max()
    margin = max(1, high - low) * 0.3
    axes.set_ylim(max(low - margin, -margin / 6), high + margin)
    axes.yaxis.get_major_locator().set_params(integer=True)
    axes.ticklabel_format(useOffset=False, style="plain")
    if odd.any():
        places, sizes = profile.indices[odd][:_POINTS], lengths[odd][:_POINTS]
        label = f"{odd.sum():,} with a problem"
        axes.plot(places, sizes, "o", color=_PROBLEM, fillstyle="none", markersize=8, label=label)
        axes.legend(loc="upper right")
        where = {"xytext": (8, 8), "textcoords": "offset points", "backgroundcolor": "white"}
        for place, size in zip(places[:_LABELLED], sizes):
            axes.annotate(f"index {place}: {size}", (place, size), color=_PROBLEM, **where)
    axes.set_title(f"Length of {printable(path_label(profile.path)):.50}", parse_math=False)
    which = " x ".join(f"axis {axis}" for axis in profile.length_axes())
    axes.set(xlabel="dataset index", ylabel=which)


def _batches(axes: Any, lengths: Indices, plan: Plan, batch_size: int) -> None:
    """Draw a few batches from across the range, with a bar for each sample and its padding."""
    by_longest = np.argsort(-plan.reduce(np.maximum, lengths), kind="stable")
    picks = np.unique(np.linspace(0, plan.batches - 1, _BATCHES).round().astype(int))
    batches = [np.sort(lengths[plan.batch(number)])[::-1] for number in by_longest[picks]]
    gap = [0] * max(1, len(batches[0]) // 8)
    padded = [size for batch in batches for size in [batch[0]] * len(batch) + gap]
    real = [size for batch in batches for size in [*batch, *gap]]
    axes.stairs(padded, fill=True, color=_PADDING, label="padding")
    axes.stairs(real, fill=True, color=_DATA, label="data")
    axes.set(xticks=[], xlabel=f"{len(batches)} of {plan.batches:,} batches of {batch_size}")


def png(figure: "Figure") -> bytes:
    """Lets a notebook show the figure although pyplot was never imported."""
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=90)
    return picture.getvalue()
