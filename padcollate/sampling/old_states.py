"""Read sampler states of versions 1 and 2, by making again the plan that they are a place in."""

import functools
from typing import Any

import numpy as np

from padcollate._util.checks import check_int
from padcollate.sampling import old_planners
from padcollate.sampling.lengths import Indices
from padcollate.sampling.plan import Plan, Random, random_for, shuffled
from padcollate.sampling.planners.packing import Packer, PackingLimits
from padcollate.sampling.saved import plain
from padcollate.sampling.schedule import Schedule, Steps
from padcollate.sampling.sizes import Sizes, limits_by_field

_BUCKETING = ("budget", "batch_size", "pool_batches", "multiple_of", "boundaries", "oversized")


def has_same_limits(state: dict[str, Any], schedule: Schedule) -> bool:
    """Whether the state's own batches suit this sampler."""
    rank, ranks = schedule.ranks.place()
    now = plain(schedule.layout.settings()) | {"world_size": ranks, "shard": rank is not None}
    has_new_options = schedule.data.groups or schedule.data.distinct or schedule.shuffling.drop_last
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


def _planner(settings: dict[str, Any], schedule: Schedule) -> old_planners.OldPlanner:
    fields, is_tight = schedule.data.fields, settings.get("method") == "tight"
    planner: old_planners.OldPlanner
    if "capacity" in settings:
        limits = PackingLimits(settings["capacity"], settings["rows"], settings["oversized"])
        planner = old_planners.OldPacking(Packer(fields[None][0], limits), is_tight)
    else:
        options = {option: settings.get(option) for option in _BUCKETING}
        sizes = Sizes(fields, limits_by_field(fields, options))
        kind = old_planners.OldTight if is_tight else old_planners.OldPlanner
        planner = kind(sizes) if sizes.is_plain else old_planners.OldSeveralLengths(sizes)
    if schedule.data.weights is not None:
        return old_planners.OldWeighted(planner, schedule.data.weights)
    planner.tune(shuffled(None, len(planner.layout.lengths), planner.layout.oversized))
    return planner


class _OldEpoch:
    def __init__(
        self, planner: old_planners.OldPlanner, settings: dict[str, Any], epoch: int
    ) -> None:
        self._planner = planner
        self._settings = settings
        self._epoch = epoch
        self._pools = pools = planner.pools if settings["shuffle"] else 1
        trial = functools.cache(lambda epoch: planner.plan(self._random(epoch, 1), pools))
        self._count = planner.batch_count(trial, pools)

    def plan(self, ranks: int) -> Plan:
        total, pools = self._total(ranks), self._pools
        for draw in range(1, 65):
            pools = max(1, pools // 2) if draw > 4 else pools
            if (
                plan := self._planner.plan(self._random(self._epoch, draw), pools)
            ).batches <= total:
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
        return total - ranks if fits_fewer else self._count

    def _random(self, epoch: int, draw: int, stage: int = 0) -> Random | None:
        key = (self._settings["seed"], epoch, draw, *([stage] if stage else []))
        return random_for(*key) if self._settings["shuffle"] else None
