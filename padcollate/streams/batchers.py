"""Turn one buffer of a stream's samples into batches, and hold what is left for the next."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from padcollate.sampling.lengths import Lengths, as_lengths
from padcollate.sampling.plan import Plan, Random, shuffled
from padcollate.sampling.planners.packing import Packer, PackingLimits
from padcollate.sampling.planners.pools import pool_count, pooled_batches
from padcollate.sampling.sizes import BucketLimits, Sizes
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


def bucketed(limits: BucketLimits, buffer: Buffer, random: Random) -> tuple[Plan, Lengths]:
    sizes = Sizes({None: [buffer.checked_lengths()]}, {None: limits}, buffer.name)
    indices = shuffled(random, len(sizes.lengths), sizes.oversized)
    pools = pool_count(np.delete(sizes.room, sizes.oversized), limits.pool_batches)
    plan = pooled_batches(sizes, indices, pools).with_singles(sizes.alone)
    return plan, plan.sizes / plan.reduce(np.minimum, limits.room(sizes.widths[0]))


def packed(limits: PackingLimits, buffer: Buffer, random: Random) -> tuple[Plan, Lengths]:
    packer = Packer(buffer.checked_lengths(), limits, buffer.name)
    indices = shuffled(random, len(packer.lengths), packer.oversized)
    plan = packer.batches(indices, random, packer.pools_for(np.sort(indices)))
    plan = plan.with_singles(packer.alone)
    return plan, plan.reduce(np.add, packer.lengths)


class PlannedBatcher:
    """`plan` gives a buffer's batches, and how full each is. Saved states depend on its result."""

    def __init__(self, plan: Callable[[Buffer, Random], tuple[Plan, Lengths]]) -> None:
        self._plan = plan
        self.waiting = Buffer([], [], [])

    def batches(self, buffer: Buffer, random: Random, is_last: bool) -> Iterator[list[Any]]:
        plan, fullness = self._plan(buffer, random)
        # The emptiest batch waits for more samples.
        waits = int(fullness.argmin()) if plan.batches > 1 and not is_last else None
        self.waiting = buffer.only([] if waits is None else plan.batch(waits))
        for number in random.permutation(plan.batches).tolist():
            if number != waits:
                yield StreamBatch(buffer.samples[index] for index in plan.batch(number))

    def state(self) -> dict[str, Any]:
        return {"held": list(map(list, self.waiting.positions))}

    def restore(self, state: dict[str, Any], held: Buffer) -> None:
        self.waiting = held
