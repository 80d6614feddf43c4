"""Turn one buffer of a stream's samples into batches, and hold what is left for the next."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

from padcollate.sampling.lengths import Lengths, Namer, as_lengths
from padcollate.sampling.planners.packing import PackingPlanner
from padcollate.sampling.planners.plan import Random
from padcollate.sampling.planners.pooled import BucketPlanner
from padcollate.streams.bookmarks import Position
from padcollate.structure.kinds import Sample, StreamBatch


class Buffer(NamedTuple):
    samples: list[Sample]
    positions: list[Position]
    lengths: list[float]

    def name(self, index: int) -> str:
        return f"the sample {self.samples[index]!r:.120}"

    def checked_lengths(self) -> Lengths:
        return as_lengths(self.lengths, self.name)

    def followed_by(self, other: "Buffer") -> "Buffer":
        return Buffer(*map(operator.add, self, other))

    def only(self, indices: list[int]) -> "Buffer":
        columns: list[Any] = list(self)
        return Buffer(*([values[index] for index in indices] for values in columns))


class Batcher(Protocol):
    # The samples that go into the next buffer.
    waiting: Buffer

    def batches(self, buffer: Buffer, random: Random, is_last: bool) -> Iterator[list[Any]]: ...

    def state(self) -> dict[str, Any]:
        """Between buffers, as JSON. `held` lists the positions of the samples that it holds."""

    def restore(self, state: dict[str, Any], held: Buffer) -> None: ...


class PlannedBatcher:
    def __init__(self, planner: Callable[[Lengths, Namer], BucketPlanner | PackingPlanner]) -> None:
        self._planner = planner
        self.waiting = Buffer([], [], [])

    def batches(self, buffer: Buffer, random: Random, is_last: bool) -> Iterator[list[Any]]:
        planner = self._planner(buffer.checked_lengths(), buffer.name)
        plan = planner.plan(random, planner.pools)
        # The emptiest batch waits for more samples.
        waits = int(planner.fullness(plan).argmin()) if plan.batches > 1 and not is_last else None
        self.waiting = buffer.only([] if waits is None else plan.batch(waits))
        for number in random.permutation(plan.batches).tolist():
            if number != waits:
                yield StreamBatch(buffer.samples[index] for index in plan.batch(number))

    def state(self) -> dict[str, Any]:
        return {"held": list(map(list, self.waiting.positions))}

    def restore(self, state: dict[str, Any], held: Buffer) -> None:
        self.waiting = held
