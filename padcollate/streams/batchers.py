"""Turn one buffer of a stream's samples into batches, and choose what waits for the next."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from padcollate.sampling.lengths import Indices, Lengths, positions
from padcollate.sampling.orders import pool_count, pooled_batches
from padcollate.sampling.packing import Packer, PackingLimits
from padcollate.sampling.plan import Plan, Random, shuffled
from padcollate.sampling.sizes import BucketLimits, Sizes
from padcollate.streams.shares import Cuts, Share
from padcollate.structure.kinds import Sample, StreamBatch

# Multiples of this have fractions that are spread evenly, in any run of them.
_GOLDEN_RATIO = 0.6180339887498949
# Packing leaves the same few short samples over for ever, and a resume must read back to them.
_MOST_BUFFERS_WAITED = 4


class Buffer(NamedTuple):
    """The samples that one reader batches together."""

    samples: list[Sample]
    lengths: Lengths
    share: Share
    # None without shuffling.
    random: Random | None
    # On several ranks: a fraction that they all have, from which the order of costs is made.
    phase: float | None

    def name(self, index: int) -> str:
        return sample_name(self.samples, index)

    def cost_order(self, costs: Any, first: int = 0) -> Indices:
        """An order for these batches in which each step has about the same cost on every rank.

        A reader's n-th batch is to have the same rank among its costs as any other reader's, even
        if their buffers begin at other steps. `first` counts the buffer's batches before these.
        """
        if self.phase is None:
            return positions(len(costs))
        numbers = self.share.batches + first + positions(len(costs))
        order = np.empty(len(costs), np.int64)
        order[np.argsort((self.phase + numbers * _GOLDEN_RATIO) % 1)] = costs.argsort(kind="stable")
        return order


def sample_name(samples: Sequence[Sample], index: int) -> str:
    return f"the sample {samples[index]!r:.120}"


class Batches:
    """A buffer's batches, in their order, and its samples that wait for the next buffer."""

    # What the share is to remember of the samples' fields.
    fields: Any = None

    def __init__(self, buffer: Buffer, plan: Plan, waiting: list[int]) -> None:
        self.buffer = buffer
        self._samples = buffer.samples
        self.plan = plan
        self.waiting = waiting
        self._places = plan.indices.astype(np.int32)

    def take(self, number: int, cuts: Cuts) -> tuple[list[Sample], bytes, Cuts]:
        """A batch, the places of the samples that it finishes, and the cuts after it."""
        offsets = self.plan.offsets
        places = self._places[offsets.item(number) : offsets.item(number + 1)]
        return StreamBatch(map(self._samples.__getitem__, places.tolist())), places.tobytes(), cuts

    def finishing(self) -> dict[int, list[Any]]:
        """For each batch, the files that it finishes, with the lengths of their samples here."""
        share = self.buffer.share
        ended = {p.file for p in (*share.parts, *share.closed) if p.is_at_end and not p.earlier}
        ended -= {share.files[place] for place in self.waiting}
        finishing: dict[int, list[Any]] = {}
        if not ended:
            return finishing
        last_batches = np.zeros(len(self._samples), np.int64)
        np.maximum.at(last_batches, self.plan.indices, self.plan.batch_numbers())
        files = np.array(share.files, np.int64)
        order = files.argsort(kind="stable")
        names, starts = np.unique(files[order], return_index=True)
        for file, places in zip(names.tolist(), np.split(order, starts[1:])):
            if file in ended:
                entry = [file, self.buffer.lengths[places].tolist()]
                finishing.setdefault(int(last_batches[places].max()), []).append(entry)
        return finishing


def bucketed(limits: BucketLimits, buffer: Buffer) -> Batches:
    sizes = Sizes({None: [buffer.lengths]}, {None: limits}, buffer.name)
    indices = shuffled(buffer.random, len(sizes.lengths), sizes.oversized)
    pools = pool_count(np.delete(sizes.room, sizes.oversized), limits.pool_batches)
    plan = pooled_batches(sizes, indices, pools if buffer.random else 1)
    plan = plan.with_singles(sizes.alone)
    fullness = plan.sizes / plan.reduce(np.minimum, limits.room(sizes.widths[0]))
    costs = plan.sizes * np.square(plan.reduce(np.maximum, sizes.widths[0]), dtype=float)
    return _ordered(buffer, plan, fullness, costs, may_wait=True)


def packed(limits: PackingLimits, buffer: Buffer) -> Batches:
    packer = Packer(buffer.lengths, limits, buffer.name)
    indices = shuffled(buffer.random, len(packer.lengths), packer.oversized)
    pools = packer.pools_for(np.sort(indices)) if buffer.random else 1
    plan = packer.batches(indices, buffer.random, pools).with_singles(packer.alone)
    may_wait = buffer.share.buffers % _MOST_BUFFERS_WAITED > 0 or buffer.share.layout.is_old
    fullness = plan.reduce(np.add, packer.lengths)
    return _ordered(buffer, plan, fullness, packer.attention(plan), may_wait=may_wait)


def _ordered(buffer: Buffer, plan: Plan, fullness: Any, costs: Any, *, may_wait: bool) -> Batches:
    """The emptiest batch waits for more samples. Old states depend on the draws made here."""
    order, waiting = shuffled(buffer.random, plan.batches), []
    if may_wait and plan.batches > 1 and not buffer.share.is_last_buffer:
        emptiest = int(fullness.argmin())
        order, waiting = order[order != emptiest], plan.batch(emptiest)
    return Batches(buffer, plan.reordered(order[buffer.cost_order(costs[order])]), waiting)
