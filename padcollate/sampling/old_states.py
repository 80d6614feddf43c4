"""Read sampler states of versions 1 and 2, by making again the plan that they are a place in.

Those states, of releases 0.1.0 to 0.3.0, hold only a position. So they depend on every step of the
arithmetic here, and of what it calls.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from padcollate._util.checks import check_int
from padcollate.sampling.cutting import best_cuts
from padcollate.sampling.lengths import Floats, Indices, Lengths, longest_first, product, total
from padcollate.sampling.orders import NoisySort, Strips, noisy_batches, pool_count, pooled_batches
from padcollate.sampling.packing import Packer, PackingLimits
from padcollate.sampling.plan import Plan, Random, random_for, shuffled
from padcollate.sampling.saved import plain
from padcollate.sampling.schedule import Schedule, Steps
from padcollate.sampling.sizes import Sizes, limits_by_field
from padcollate.sampling.weights import WeightedDraw

Epoch = Callable[[int], Plan]

_TRIALS = 8
_FULL_NOISE = 8
_BUCKETING = ("budget", "batch_size", "pool_batches", "multiple_of", "boundaries", "oversized")


def has_same_limits(state: dict[str, Any], schedule: Schedule) -> bool:
    """Whether the state's own batches suit this sampler."""
    rank, ranks = schedule.ranks.place()
    now = plain(schedule.layout.settings()) | {"world_size": ranks, "shard": rank is not None}
    options = schedule.options
    has_new_options = options.groups or options.distinct or options.drop_last
    return not has_new_options and all(state["settings"].get(key) == now[key] for key in now)


def steps_of(state: dict[str, Any], schedule: Schedule) -> Steps:
    """The steps that the state's position counts. `schedule` has its lengths, weights and seed."""
    settings, history = state["settings"], state.get("history", [])
    if not isinstance(history, list) or not all(type(s) is list and len(s) == 2 for s in history):
        raise ValueError(
            f"The state's history must list [ranks, steps] pairs, not {history!r:.60}."
        )
    # The parts of the epoch that ran on each number of ranks.
    stages = [
        (
            check_int("The state's world_size", ranks),
            check_int("The state's position", steps, least=0),
        )
        for ranks, steps in [*history, (settings.get("world_size"), state["position"])]
    ]
    old = _OldEpoch(_planner(settings, schedule), settings, state["epoch"])
    plan = old.plan(stages[0][0])
    for number, (ranks, taken) in enumerate(stages):
        if number:
            plan = old.evened(plan, ranks)
        numbers = old.dealt(plan, 1 if plan.batches % ranks else ranks, number)
        if not settings.get("shard"):
            numbers = numbers.reshape(-1, 1)
        if taken > len(numbers):
            raise ValueError(f"The state's position, {taken}, is past its epoch's end.")
        if number < len(history):
            plan = plan.reordered(np.sort(numbers[taken:], axis=None))
    return Steps(plan, numbers)


def _planner(settings: dict[str, Any], schedule: Schedule) -> OldPlanner:
    fields, is_tight = schedule.options.fields, settings.get("method") == "tight"
    planner: OldPlanner
    if "capacity" in settings:
        limits = PackingLimits(settings["capacity"], settings["rows"], settings["oversized"])
        planner = OldPacking(Packer(fields[None][0], limits), is_tight)
    else:
        options = {option: settings.get(option) for option in _BUCKETING}
        sizes = Sizes(fields, limits_by_field(fields, options))
        kind = OldTight if is_tight else OldPlanner
        planner = kind(sizes) if sizes.is_plain else OldSeveralLengths(sizes)
    if schedule.options.weights is not None:
        return OldWeighted(planner, schedule.options.weights, schedule.options.samples_per_epoch)
    planner.tune(shuffled(None, len(planner.layout.lengths), planner.layout.oversized))
    return planner


class _OldEpoch:
    """One epoch, as the old schedule planned it and dealt it to the ranks."""

    def __init__(self, planner: OldPlanner, settings: dict[str, Any], epoch: int) -> None:
        self._planner = planner
        self._settings = settings
        self._epoch = epoch
        self._pools = pools = planner.pools if settings["shuffle"] else 1
        trial = functools.cache(lambda epoch: planner.plan(self._random(epoch, 1), pools))
        self._count = planner.batch_count(trial, pools)

    def plan(self, ranks: int) -> Plan:
        total, pools = self._total(ranks), self._pools
        for draw in range(1, 65):
            if draw > 4:
                pools = max(1, pools // 2)
            plan = self._planner.plan(self._random(self._epoch, draw), pools)
            if plan.batches <= total:
                return self._planner.split(plan, total)
        return self._planner.split(self._planner.plan(None, 1), total)

    def dealt(self, plan: Plan, ranks: int, stage: int) -> Indices:
        random = self._random(self._epoch, 0, stage)
        largest_first = self._settings.get("largest_first")
        if ranks == 1 and not largest_first:
            return shuffled(random, plan.batches)[:, None]
        longest = plan.reduce(np.maximum, self._planner.layout.lengths)
        order = np.lexsort((-longest, -self._planner.work(plan)))
        steps = order.reshape(-1, ranks)
        turns = shuffled(random, len(steps))
        if largest_first and len(steps):
            front = list(dict.fromkeys([0, int(longest[order].argmax()) // ranks]))
            turns = np.concatenate([front, turns[~np.isin(turns, front)]])
        seats = (np.arange(ranks) + np.arange(len(steps))[:, None]) % ranks
        return np.take_along_axis(steps[turns], seats, 1)

    def evened(self, rest: Plan, ranks: int) -> Plan:
        most = min(len(rest.indices), self._total(ranks))
        if rest.batches + -rest.batches % ranks > most:
            is_alone = np.isin(rest.indices, self._planner.layout.alone)
            merged = self._planner.group(rest.indices[~is_alone], None, 1)
            rest = merged.with_singles(rest.indices[is_alone])
        if (total := rest.batches + -rest.batches % ranks) > most:
            raise ValueError("The state's history is damaged: no epoch can have had it.")
        return self._planner.split(rest, total)

    def _total(self, ranks: int) -> int:
        total = self._count + -self._count % ranks
        if total <= self._planner.samples:
            return total
        fits_fewer = self._planner.fewest_batches(self._count) <= total - ranks
        if fits_fewer:
            return total - ranks
        return self._count

    def _random(self, epoch: int, draw: int, stage: int = 0) -> Random | None:
        key = (self._settings["seed"], epoch, draw, *([stage] if stage else []))
        if self._settings["shuffle"]:
            return random_for(*key)
        return None


class OldPlanner:
    """`method="fast"` for one length, which the others vary."""

    # How much batches change between epochs. Lowering it gives fewer batches.
    pools = 1

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.layout: Sizes | Packer = sizes
        has_budget = any(field.limits.budget is not None for field in sizes.fields.values())
        self.batch_size = None if has_budget else sizes.limits.batch_size

    @property
    def samples(self) -> int:
        return len(self.layout.lengths) - len(self.layout.skipped)

    def tune(self, typical: Indices) -> None:
        self.pools = pool_count(self.sizes.room[typical], self.sizes.limits.pool_batches)

    def plan(self, random: Random | None, pools: int) -> Plan:
        indices = shuffled(random, len(self.layout.lengths), self.layout.oversized)
        return self.group(indices, random, pools).with_singles(self.layout.alone)

    def group(self, indices: Indices, random: Random | None, pools: int) -> Plan:
        return pooled_batches(self.sizes, indices, pools)

    def group_pool(self, indices: Indices, random: Random | None, pools: int) -> Plan:
        return self.group(indices, random, 1)

    def load(self, indices: Indices) -> float:
        return total(1 / self.sizes.room[indices])

    def work(self, plan: Plan) -> Lengths:
        return self.sizes.cells(plan)

    def batch_count(self, epoch: Epoch, pools: int) -> int:
        if pools == 1 or self.batch_size:
            return epoch(0).batches
        counts = self.trial_counts(epoch)
        slack = math.isqrt(2 * pools) if len(counts) < _TRIALS else 0
        return min(max(counts) + slack, self.samples)

    def trial_counts(self, epoch: Epoch, least: int = 1) -> list[int]:
        trials = min(_TRIALS, max(least, 16_000 // max(1, self.samples)))
        return [epoch(number).batches for number in range(trials)]

    def fewest_batches(self, usual: int) -> int:
        return self.plan(None, 1).batches

    def spare_batches(self, plan: Plan) -> int:
        return 0

    def split(self, plan: Plan, count: int) -> Plan:
        return plan.split_to(count)


class OldPacking(OldPlanner):
    def __init__(self, packer: Packer, is_tight: bool) -> None:
        self.layout = self._packer = packer
        self._is_tight = is_tight
        self.batch_size = None

    def tune(self, typical: Indices) -> None:
        self.pools = self._packer.pools_for(typical)
        if self._is_tight:
            self._packer.tune(typical)

    def group(self, indices: Indices, random: Random | None, pools: int) -> Plan:
        return self._packer.batches(indices, random, pools)

    def load(self, indices: Indices) -> float:
        return self._packer.load(indices)

    def work(self, plan: Plan) -> Lengths:
        return plan.reduce(np.add, self._packer.lengths)

    def batch_count(self, epoch: Epoch, pools: int) -> int:
        count = super().batch_count(epoch, pools)
        if pools == 1:
            return count
        return max(count, self.plan(None, 1).batches)


class OldNoisy(OldPlanner):
    """The planners that sort with noise, for which `pools` says how much."""

    pools = _FULL_NOISE
    _noise = 0.0
    _repeat = 1.0

    def group(self, indices: Indices, random: Random | None, pools: int) -> Plan:
        return self._group(indices, random, (pools - 1) / (_FULL_NOISE - 1))

    def group_pool(self, indices: Indices, random: Random | None, pools: int) -> Plan:
        return self._group(indices, random, max(0.0, 1 - 1.5 * (pools - 1) * self._repeat))

    def batch_count(self, epoch: Epoch, pools: int) -> int:
        count = epoch(0).batches
        if pools > 1 and not self.batch_size:
            counts = self.trial_counts(epoch)
            slack = 1 + (0 if self.sizes.is_plain else math.isqrt(max(counts)) // 4)
            count = max(max(counts) + slack * (len(counts) < _TRIALS), self.plan(None, 1).batches)
        return min(count + self.spare_batches(epoch(0)), self.samples)

    def _group(self, indices: Indices, random: Random | None, share: float) -> Plan:
        if not len(indices):
            return Plan.of_sizes(indices, [])
        return self._arrange(indices, random, share * self._noise)

    def _arrange(self, indices: Indices, random: Random | None, noise: float) -> Plan:
        raise NotImplementedError


class OldTight(OldNoisy):
    _most_splits = 0

    def tune(self, typical: Indices) -> None:
        if len(typical):
            typical = typical[longest_first(self.sizes.lengths[typical])]
            self._sort = NoisySort(self.sizes.widths[0][typical], self.sizes.room[typical])
            self._most_splits = 2 * self._sort.buckets // 5
            self._noise, self._repeat = self._sort.noise, self._sort.repeat or 1.0

    def plan(self, random: Random | None, pools: int) -> Plan:
        if pools < _FULL_NOISE or not self._noise:
            return super().plan(random, pools)
        indices = shuffled(None, len(self.sizes.lengths), self.sizes.oversized)
        return self._arrange(indices, random, self._noise).with_singles(self.sizes.alone)

    def spare_batches(self, plan: Plan) -> int:
        most = 0 if self.batch_size else min(self._most_splits, plan.batches // 8)
        return len(self._best_cuts(plan, most))

    def split(self, plan: Plan, count: int) -> Plan:
        return plan.with_cuts(self._best_cuts(plan, count - plan.batches)).split_to(count)

    def _arrange(self, indices: Indices, random: Random | None, noise: float) -> Plan:
        ranked = indices[longest_first(self.sizes.lengths[indices])]
        scale = self._sort.scale(self.sizes.widths[0][ranked])
        plan = noisy_batches(scale, self.sizes.room[ranked], random, noise).sorted_within()
        return Plan(ranked[plan.indices], plan.offsets)

    def _best_cuts(self, plan: Plan, most: int) -> list[int]:
        if not most:
            return []
        widths = self.sizes.widths[0][plan.indices]
        return best_cuts(widths, pairwise(plan.offsets.tolist()), most, least=1, unit=1)


class OldSeveralLengths(OldNoisy):
    def tune(self, typical: Indices) -> None:
        if len(typical):
            self._strips = Strips(self.sizes, typical)
            self._noise, self._repeat = self._strips.noise, self._strips.repeat

    def spare_batches(self, plan: Plan) -> int:
        fields = self.sizes.by_field(plan).values()
        is_padded = any(cells.sum() > sizes[plan.indices].sum() for sizes, cells in fields)
        if is_padded and not self.batch_size:
            return min(32, plan.batches // 32)
        return 0

    def split(self, plan: Plan, count: int) -> Plan:
        if count == plan.batches:
            return plan
        padding = self.sizes.cells(plan) - plan.reduce(np.add, self.sizes.lengths)
        worst = np.argsort(-padding, kind="stable")
        indices, cuts = plan.indices.copy(), []
        for number in worst[plan.sizes[worst] > 1][: count - plan.batches].tolist():
            members = indices[plan.offsets[number] : plan.offsets[number + 1]]
            orders = [members[longest_first(axis[members])] for axis in self.sizes.widths]
            costs = np.array([self._cells_if_cut(order) for order in orders])
            best, cut = divmod(int(costs.argmin()), len(members) - 1)
            members[:] = orders[best]
            cuts.append(plan.offsets[number] + cut + 1)
        return Plan(indices, plan.offsets).with_cuts(cuts).split_to(count)

    def _arrange(self, indices: Indices, random: Random | None, noise: float) -> Plan:
        plan = self._strips.batches(indices, random, noise)
        return Plan(indices[plan.indices], plan.offsets)

    def _cells_if_cut(self, members: Indices) -> Floats:
        counts, parts = np.arange(1.0, len(members)), []
        for part in (members[:-1], members[:0:-1]):
            areas = [
                product([np.maximum.accumulate(axis[part]) for axis in field.widths])
                for field in self.sizes.fields.values()
            ]
            parts.append(counts * self.sizes.combined(areas))
        return parts[0] + parts[1][::-1]


class OldWeighted(OldPlanner):
    """Draws an epoch's samples, and has another planner group them."""

    pools = 2

    def __init__(self, inner: OldPlanner, weights: Floats, samples: int) -> None:
        self._inner = inner
        self.layout = layout = inner.layout
        self._samples = samples
        weights = weights.copy()
        weights[layout.skipped] = 0
        self._draw = WeightedDraw(layout.lengths, weights, samples)
        counts = self._draw.counts(self._draw.picks(random_for(0)))
        counts[layout.alone] = 0
        typical = np.repeat(shuffled(None, len(counts)), counts)
        inner.tune(typical)
        self._least_pools = 1 if isinstance(inner, OldNoisy) else inner.pools
        self._most_pools, most = 0, self._draw.most_copies
        if inner.batch_size is None and most > inner.load(typical) / 2:
            self._most_pools = most if most <= 1.25 * self.plan(None, 1).batches + 1 else 0

    @property
    def samples(self) -> int:
        return self._samples

    def plan(self, random: Random | None, pools: int) -> Plan:
        random = random or random_for(0)
        return self._plan(self._draw.picks(random), random)

    def group(self, indices: Indices, random: Random | None, pools: int) -> Plan:
        return self._spread(np.bincount(indices, minlength=len(self.layout.lengths)), random, 1)

    def batch_count(self, epoch: Epoch, pools: int) -> int:
        if self._inner.batch_size and not len(self.layout.alone):
            return epoch(0).batches
        random = random_for(0)
        picks = np.sort(self._draw.picks(random))
        rare = np.setdiff1d(np.arange(min(3, len(picks))), picks)
        heavy = self._plan(np.concatenate([rare, picks])[: len(picks)], random)
        counts = [self.plan(None, 1).batches, *self.trial_counts(epoch, 2)]
        count = max(heavy.batches, *counts) + max(counts) - min(counts)
        return min(count + self._inner.spare_batches(epoch(0)), self._samples)

    def fewest_batches(self, usual: int) -> int:
        return usual

    def work(self, plan: Plan) -> Lengths:
        return self._inner.work(plan)

    def split(self, plan: Plan, count: int) -> Plan:
        return self._inner.split(plan, count)

    def _plan(self, picks: Indices, random: Random) -> Plan:
        counts = self._draw.counts(picks)
        alone = np.repeat(self.layout.alone, counts[self.layout.alone])
        counts[self.layout.alone] = 0
        return self._spread(counts, random, self._least_pools).with_singles(alone)

    def _spread(self, counts: Indices, random: Random | None, least_pools: int) -> Plan:
        present = np.flatnonzero(counts)
        present = present[shuffled(random, len(present))]
        copies = np.repeat(present, counts[present])
        size = self._inner.batch_size
        batches = -(-len(copies) // size) if size else math.ceil(self._inner.load(copies))
        pools = max(1, min(max(int(counts.max()), least_pools), max(batches, self._most_pools)))
        parts = [copies[pool::pools] for pool in range(pools)]
        rests = []
        if size and pools > 1 and len(copies) >= size * pools:
            taken = 0
            for number, part in enumerate(parts):
                rest = len(part) % size
                part = np.roll(part, -taken)
                rests.append(part[:rest])
                parts[number], taken = part[rest:], taken + rest
        plans = [
            self._inner.group_pool(part[shuffled(random, len(part))], random, pools)
            for part in parts
        ]
        if sum(map(len, rests)):
            left = np.bincount(np.concatenate(rests), minlength=len(counts))
            plans.append(self._spread(left, random, 1))
        return Plan.joined(plans)
