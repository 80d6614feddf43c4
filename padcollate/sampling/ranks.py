"""Which part of the data is this process's."""

import os
from typing import Any, NamedTuple

import torch.distributed as dist

from padcollate._util.checks import check_choice, check_int
from padcollate.frameworks import accelerate


class Place(NamedTuple):
    """`rank` is None where this process sees every rank's batches."""

    rank: int | None
    world_size: int


class Ranks:
    """A sampler's place among the ranks.

    It looks at the process group on each use, since trainers often start that after the loader.
    """

    # Whether an unshuffled epoch may give the ranks different numbers of steps, where it must.
    may_be_uneven = False
    # Whether such an epoch has equal rows in every step, and copies in the last one's empty seats.
    fills = False

    def __init__(
        self, shard: bool | None, rank: int | None = None, world_size: int | None = None
    ) -> None:
        check_choice("shard", shard, (None, True, False))
        self.shard = shard
        self._given: Place | None = None
        self._seen: Place | None = None
        if (rank is None) != (world_size is None):
            raise ValueError("Give both rank and world_size, or neither and shard=True.")
        if rank is not None:
            if shard is False:
                raise ValueError("shard=False contradicts rank and world_size. Give one or other.")
            rank, world_size = check_int("rank", rank, least=0), check_int("world_size", world_size)
            if rank >= world_size:
                raise ValueError(f"rank must be from 0 to {world_size - 1}, not {rank}.")
            self._given = Place(rank, world_size)
        self.place()

    @property
    def is_default(self) -> bool:
        return self.shard is None and self._given is None

    @property
    def is_whole(self) -> bool:
        """Whether every process gets every sample."""
        return self.shard is False and self._given is None

    def place(self) -> Place:
        if self._given:
            return self._given
        group = process_group() or self._seen
        if self.shard:
            return group or _launcher() or Place(0, 1)
        if group is None or group.world_size == 1:
            return Place(0, 1)
        if self.shard is None:
            raise ValueError(
                f"This process is one of {group.world_size} ranks, so shard must be given:\n"
                "  shard=True   each rank takes its own batches (torchrun, Lightning)\n"
                "  shard=False  something else deals the batches out (Accelerate)\n"
                "The loader from make_loader needs neither."
            )
        return Place(None, group.world_size)

    def key(self) -> tuple[Place, bool]:
        """All that a plan depends on."""
        return self.place(), self.fills

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to look at.
        return {**vars(self), "_seen": process_group() or self._seen}


class LoaderRanks(Ranks):
    """A loader's ranks. It shards unless it is told not to, and Accelerate may place it."""

    may_be_uneven = True

    def assign(self, rank: int, world_size: int, fills: bool) -> None:
        self._given = self._given or Place(rank, world_size)
        self.fills = fills

    def place(self) -> Place:
        if self._given or self.shard:
            return super().place()
        if self.shard is None:
            return process_group() or self._seen or Place(0, 1)
        # Accelerate may yet share these batches out, and a scheduler may be sized by them first.
        processes = accelerate.processes()
        if processes > 1:
            return Place(None, processes)
        return Place(0, 1)


def refuse_second_sharding(owner: str, advice: str) -> None:
    """For something that gives only this rank's share, as it is being read."""
    if accelerate.is_dealing():
        raise ValueError(
            f"Accelerate is sharding a {owner} that already shards itself, which would lose most "
            f"of the data. {advice}"
        )


def process_group() -> Place | None:
    if dist.is_available() and dist.is_initialized():
        return Place(dist.get_rank(), dist.get_world_size())
    return None


def _launcher() -> Place | None:
    """What torchrun tells a process before it has joined the group."""
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size):
        return Place(int(rank), int(world_size))
    return None
