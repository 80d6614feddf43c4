"""One step of `even_steps`: the ranks that have run out get batches from those that have not.

Every rank works out who gives to whom from the same numbers, so nothing need be negotiated.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from padcollate.streams.even.exchange import Exchange, serialized
from padcollate.structure.kinds import Batch

NO_BATCH: Any = object()


@dataclass
class PassProgress:
    """How far this rank is in one pass."""

    steps: int = 0
    # Such a rank does not touch its loader again, which would start its next epoch.
    ran_out: bool = False


class Balancer:
    def __init__(
        self, batches: Iterator[Batch], progress: PassProgress, exchange: Exchange, drop_last: bool
    ) -> None:
        self._batches = batches
        self._progress = progress
        self._exchange = exchange
        self._drop_last = drop_last

    def step(self) -> Batch:
        """This rank's next batch, or `NO_BATCH` on every rank at once."""
        batch, having = self._collect(self._read)
        if not having:
            return NO_BATCH
        if len(having) < self._exchange.size:
            batch = self._fill(batch, having)
        self._progress.steps += 1
        return batch

    def _fill(self, batch: Batch, having: list[int]) -> Batch:
        """Serve the ranks that have no batch with spare ones, or else with copies."""
        needy = sorted(set(range(self._exchange.size)) - set(having))
        # The first donor changes with each step, so that no one loader does all the extra work.
        first = self._progress.steps % len(having)
        donors = having[first:] + having[:first]
        while needy and donors:
            asked = donors[: len(needy)]
            batch, giving = self._hand_over(self._read, asked, needy, batch)
            donors = donors[len(asked) :] + giving
            needy = needy[len(giving) :]
        if needy and self._drop_last:
            return NO_BATCH
        own = batch
        while needy:
            batch, giving = self._hand_over(lambda: own, having[: len(needy)], needy, batch)
            needy = needy[len(giving) :]
        return batch

    def _hand_over(
        self, find: Callable[[], Batch], asked: list[int], needy: list[int], batch: Batch
    ) -> tuple[Batch, list[int]]:
        """Each of `asked` that finds a batch sends it to the next of `needy`.

        Return this rank's batch for the step, and the ranks that gave one.
        """
        rank = self._exchange.rank

        def gift() -> Any:
            found = find() if rank in asked else NO_BATCH
            return NO_BATCH if found is NO_BATCH else serialized(found)

        data, giving = self._collect(gift)
        for donor, receiver in zip(giving, needy):
            if rank == donor:
                self._exchange.send(data, receiver)
            elif rank == receiver:
                batch = self._exchange.receive(donor)
        return batch, giving

    def _collect(self, find: Callable[[], Any]) -> tuple[Any, list[int]]:
        """Call `find` on every rank. Return what it found here, and where it found something."""
        step = self._progress.steps + 1
        try:
            found = find()
        except Exception as error:
            self._exchange.gather(step, error)  # raises it on every rank
            raise
        flags = self._exchange.gather(step, int(found is not NO_BATCH))
        return found, [rank for rank, flag in enumerate(flags) if flag]

    def _read(self) -> Batch:
        if self._progress.ran_out:
            return NO_BATCH
        batch = next(self._batches, NO_BATCH)
        self._progress.ran_out = batch is NO_BATCH
        return batch
