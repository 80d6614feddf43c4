"""Group samples that have several lengths, such as audio and text, or height and width."""

import functools
import math
from typing import Any

import numpy as np

from padcollate.sampling.length_fields import SizedField
from padcollate.sampling.lengths import (
    Floats,
    Indices,
    Lengths,
    digest,
    longest_first,
    mean,
    product,
    total,
)
from padcollate.sampling.planners.noise import NoisyPlanner, can_mix, tailed_noise
from padcollate.sampling.planners.plan import Plan, Random, random_for
from padcollate.sampling.planners.pooled import find_oversized, room_for, rounded_up

# The repeat rate is this over the number of batches: a little below that of one length in pools.
_REPEAT_BATCHES = 60
_MOST_REPEAT = 0.25
_MOST_SPLITS = 32
# The noise that is needed does not depend on the size of the dataset, so a part of it will do.
_CALIBRATED_BATCHES = 3_000
_LAST_STEP = 2**24 - 1
# A spread below this, in multiples of the axis's mean, is rounding error.
_FLAT = 1e-9


class MultiBucketPlanner(NoisyPlanner):
    def __init__(self, fields: list[SizedField]) -> None:
        self._fields = fields
        self._widths = [[rounded_up(axis, f.limits) for axis in f.axes] for f in fields]
        self._limits = limits = fields[0].limits
        aside = [
            find_oversized(f.axes, w, f.limits, field=f.name) for f, w in zip(fields, self._widths)
        ]
        self._aside = np.unique(np.concatenate(aside))
        self.skipped = self._aside if limits.oversized == "skip" else self._aside[:0]
        rooms = [room_for(product(w), f.limits) for f, w in zip(fields, self._widths)]
        self._room: Indices = functools.reduce(np.minimum, rooms)
        # For these the room depends on the whole batch: a wide image and a tall one make a square.
        self._products = [
            (np.stack(widths, 1).astype(np.float64), field.limits.budget)
            for field, widths in zip(fields, self._widths)
            if len(widths) > 1 and field.limits.budget is not None
        ]
        # Fields differ in unit, so each counts in multiples of its mean.
        self._means = [mean(product(field.axes)) for field in fields]
        self.lengths = self._combined([product(field.axes) for field in fields])

    @property
    def fixed_batch_size(self) -> int | None:
        has_budget = any(field.limits.budget is not None for field in self._fields)
        return None if has_budget else self._limits.batch_size

    def load(self, indices: Indices) -> float:
        return total(1 / self._room[indices])

    def tune(self, typical: Indices) -> None:
        axes = [axis for widths in self._widths for axis in widths]
        self._strips = Strips(axes, typical)
        typical = typical[can_mix(self._room[typical])]
        if (batches := self.load(typical)) > _CALIBRATED_BATCHES:
            count = round(len(typical) * _CALIBRATED_BATCHES / batches)
            typical = typical[random_for(0).permutation(len(typical))[:count]]
        if len(typical):
            batches = max(1, self.load(typical))
            most = _MOST_REPEAT + (1 - _MOST_REPEAT) / batches
            arrange = functools.partial(self._positions, typical)
            self._calibrate(arrange, len(typical), min(_REPEAT_BATCHES / batches, most), 0.03)

    def cells(self, plan: Plan) -> Lengths:
        return self._combined([cells for _, cells in self.sizes(plan).values()])

    def sizes(self, plan: Plan) -> dict[str | None, tuple[Lengths, Lengths]]:
        return {
            field.name: (
                product(field.axes),
                product([plan.sizes, *(plan.reduce(np.maximum, axis) for axis in widths)]),
            )
            for field, widths in zip(self._fields, self._widths)
        }

    def fingerprint(self) -> dict[str, Any]:
        return {"lengths": [[f.name, *map(digest, f.axes)] for f in self._fields]}

    def spare_batches(self, plan: Plan) -> int:
        is_padded = any(
            cells.sum() > sizes[plan.indices].sum() for sizes, cells in self.sizes(plan).values()
        )
        has_spares = is_padded and not self.fixed_batch_count
        return min(_MOST_SPLITS, plan.batches // 32) if has_spares else 0

    def split(self, plan: Plan, count: int) -> Plan:
        """Split the batches with the most padding, each where that saves most."""
        if count == plan.batches:
            return plan
        padding = self.cells(plan) - plan.reduce(np.add, self.lengths)
        worst = np.argsort(-padding, kind="stable")
        indices, cuts = plan.indices.copy(), []
        for number in worst[plan.sizes[worst] > 1][: count - plan.batches].tolist():
            members = indices[plan.offsets[number] : plan.offsets[number + 1]]
            orders = [members[longest_first(w[members])] for ws in self._widths for w in ws]
            costs = np.array([self._cells_if_cut(order) for order in orders])
            best, cut = divmod(int(costs.argmin()), len(members) - 1)
            members[:] = orders[best]
            cuts.append(plan.offsets[number] + cut + 1)
        return Plan(indices, np.sort(np.array([*plan.offsets, *cuts]))).split_to(count)

    def _cells_if_cut(self, members: Indices) -> Floats:
        """The size of both parts together, for a cut after each member but the last."""
        counts, parts = np.arange(1.0, len(members)), []
        for part in (members[:-1], members[:0:-1]):
            longest = [[np.maximum.accumulate(w[part]) for w in ws] for ws in self._widths]
            parts.append(counts * self._combined([product(axes) for axes in longest]))
        return parts[0] + parts[1][::-1]

    def _slack(self, count: int) -> int:
        return 1 + math.isqrt(count) // 4

    def _arrange(self, indices: Indices, random: Random | None, noise: float) -> Plan:
        plan = self._positions(indices, random, noise)
        return Plan(indices[plan.indices], plan.offsets)

    def _positions(self, indices: Indices, random: Random | None, noise: float) -> Plan:
        order = self._strips.order(indices, self._room[indices], random, noise)
        ordered = indices[order]
        cut = self._cut_by_products if self._products else self._cut
        return Plan(order, np.array([*cut(ordered), len(order)]))

    def _cut(self, ordered: Indices) -> list[int]:
        """Where each batch starts. A batch holds as many as its tightest member allows."""
        starts, start, allowed = [], 0, 0
        for position, room in enumerate(self._room[ordered].data):
            if room < allowed:
                allowed = room
            if position - start >= allowed:
                starts.append(position)
                start, allowed = position, room
        return starts

    def _cut_by_products(self, ordered: Indices) -> list[int]:
        room, counts = self._room[ordered], np.arange(1, len(ordered) + 1)
        tables = [(widths[ordered], budget) for widths, budget in self._products]
        starts, start, window = [], 0, 16
        while start < len(ordered):
            rooms = np.minimum.accumulate(room[start : start + window])
            sizes = counts[: len(rooms)]
            fits = sizes <= rooms
            for widths, budget in tables:
                longest = np.maximum.accumulate(widths[start : start + window])
                fits &= functools.reduce(np.multiply, longest.T, sizes) <= budget
            if (size := max(1, int(np.count_nonzero(fits)))) == window:
                window *= 4
            else:
                starts.append(start)
                start, window = start + size, size + size // 2 + 8
        return starts

    def _combined(self, sizes: list[Lengths]) -> Floats:
        return functools.reduce(np.add, (size / mean for size, mean in zip(sizes, self._means)))


class Strips:
    """An order in which neighbours are close on several axes.

    The samples are cut into strips on the first axis, each strip into strips on the next, and so
    on. Every other strip is sorted backwards, so that neighbours stay close from one strip to the
    next.
    """

    def __init__(self, axes: list[Lengths], typical: Indices) -> None:
        self._axes = [axis / mean(axis[typical]) for axis in axes]
        self._spreads = _spreads([axis[typical] for axis in self._axes])

    def order(
        self, indices: Indices, room: Indices, random: Random | None, noise: float
    ) -> Indices:
        """Positions in `indices`. `room` is the batch size that each of those samples allows."""
        order, strips = np.arange(len(indices)), np.zeros(len(indices), np.int64)
        share = 1 / room
        counts = _strip_counts(self._spreads, total(share))
        for axis, count in counts.items():
            keys = self._axes[axis][indices[order]]
            if random is not None and noise:
                keys += noise * tailed_noise(random, len(keys))
            steps = (keys * (_LAST_STEP / (keys.max() or 1))).astype(np.int64)
            steps = np.where(strips % 2, _LAST_STEP - steps, steps)
            order = order[longest_first((strips[-1] - strips) * (_LAST_STEP + 1) + steps)]
            if axis != max(counts):
                strips = _subdivided(strips, share[order], count)
        return order


def _spreads(axes: list[Floats]) -> list[float]:
    """How much each axis varies among samples that are alike on the axes before it."""
    rests: list[Floats] = []
    for axis in axes:
        rest = axis - total(axis) / max(1, len(axis))
        for earlier in rests:
            if (square := total(earlier * earlier)) > _FLAT**2 * len(earlier):
                rest = rest - earlier * (total(rest * earlier) / square)
        rests.append(rest)
    return [math.sqrt(total(rest * rest) / max(1, len(rest))) for rest in rests]


def _strip_counts(spreads: list[float], batches: float) -> dict[int, int]:
    """The axes to sort on, with strips for each, so that a batch is about as wide on all."""
    axes = [axis for axis, spread in enumerate(spreads) if spread > _FLAT] or [0]
    while len(axes) > 1:
        width = (math.prod(spreads[axis] for axis in axes) / batches) ** (1 / len(axes))
        # Rounded off, so that the last bit of the power cannot matter.
        counts = {axis: round(spreads[axis] / width, 6) for axis in axes}
        if min(counts.values()) >= 1:
            return {axis: round(count) for axis, count in counts.items()}
        axes.remove(min(axes, key=counts.__getitem__))
    return {axes[0]: 1}


def _subdivided(strips: Indices, share: Floats, count: int) -> Indices:
    """Cut each strip into `count` that hold equal numbers of batches."""
    before = share.cumsum() - share
    firsts = np.flatnonzero(np.diff(strips, prepend=-1))
    sizes = np.diff(firsts, append=len(strips))
    loads = np.diff(before[firsts], append=before[-1] + share[-1])
    parts = (before - np.repeat(before[firsts], sizes)) * np.repeat(count / loads, sizes)
    subdivided: Indices = strips * count + np.minimum(parts.astype(np.int64), count - 1)
    return subdivided
