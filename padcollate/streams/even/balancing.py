"""One step on all ranks: those that have run out get batches from those that have not.

Every rank works out who gives to whom from the same messages, so nothing need be negotiated.
"""

from collections.abc import Callable
from typing import Any, Literal

from padcollate.streams.even.exchange import Exchange, serialized
from padcollate.structure.kinds import Batch

NO_BATCH: Any = object()

# What becomes of a last step with fewer batches than ranks.
Ending = Literal["fill", "drop", "uneven"]
# Gives this rank's next batch or `NO_BATCH`, and a note for all the ranks.
Read = Callable[[], tuple[Batch, Any]]


class BalancedStep:
    def __init__(self, read: Read, exchange: Exchange, number: int, ending: Ending) -> None:
        """`number` steps have come before it."""
        self._read = read
        self._exchange = exchange
        self._number = number
        # The rank and the note of every read.
        self.notes: list[tuple[int, Any]] = []

        self.batch, holders = self._collect(read)
        needy = sorted(set(range(exchange.size)) - set(holders))
        if holders and needy:
            needy = self._give_spare_batches(holders, needy)
        # Whether all ranks have run out, and whether this one's batch is also another's.
        self.is_last = bool(needy)
        self.is_copy = False
        if holders and needy and ending == "drop":
            self.batch = NO_BATCH
        elif holders and needy and ending == "fill":
            self._give_copies(needy)

    def _give_spare_batches(self, holders: list[int], needy: list[int]) -> list[int]:
        """Return the ranks that still have none."""
        # The first donor changes with each step, so that no one loader does all the extra work.
        first = self._number % len(holders)
        donors = holders[first:] + holders[:first]
        while needy and donors:
            asked = donors[: len(needy)]
            giving = self._hand_over(self._read, asked, needy)
            donors = donors[len(asked) :] + giving
            needy = needy[len(giving) :]
        return needy

    def _give_copies(self, needy: list[int]) -> None:
        """The highest ranks give to the lowest, so that the first ranks hold each batch once."""
        own = self.batch
        holders = sorted(set(range(self._exchange.size)) - set(needy), reverse=True)
        while needy:
            giving = self._hand_over(lambda: (own, None), holders[: len(needy)], needy)
            needy = needy[len(giving) :]
        self.is_copy = self._exchange.rank >= len(holders)

    def _hand_over(self, find: Read, asked: list[int], needy: list[int]) -> list[int]:
        """Each of `asked` that finds a batch sends it to the next of `needy`. Return those."""
        rank = self._exchange.rank

        def gift() -> tuple[Any, Any]:
            batch, note = find() if rank in asked else (NO_BATCH, None)
            return NO_BATCH if batch is NO_BATCH else serialized(batch), note

        data, giving = self._collect(gift)
        for donor, receiver in zip(giving, needy):
            if rank == donor:
                self._exchange.send(data, receiver)
            elif rank == receiver:
                self.batch = self._exchange.receive(donor)
        return giving

    def _collect(self, find: Read) -> tuple[Any, list[int]]:
        """Call `find` on every rank. Return what it found here, and where it found something."""
        found = NO_BATCH

        def message() -> tuple[bool, Any]:
            nonlocal found
            found, note = find()
            return found is not NO_BATCH, note

        messages = self._exchange.gather(self._number + 1, message)
        self.notes += [(rank, note) for rank, (_, note) in enumerate(messages) if note]
        return found, [rank for rank, (has_one, _) in enumerate(messages) if has_one]
