"""One pass over a sampler, and its saved position.

The position lives on the iterator. On the sampler it would run ahead of training by whatever the
workers have prefetched.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from padcollate._options import whole
from padcollate.sampling.lengths import Indices
from padcollate.sampling.plan import Plan

if TYPE_CHECKING:
    from padcollate.sampling.sampler import EpochSampler

FORMAT_VERSION = 1


class BatchIterator:
    def __init__(self, sampler: EpochSampler) -> None:
        self._sampler = sampler
        # Set at the first batch: a DataLoader with workers makes an iterator that it never uses.
        self._epoch: int | None = None
        self._position = 0
        self._schedule: tuple[Plan, Indices] | None = None

    def __iter__(self) -> BatchIterator:
        return self

    def __next__(self) -> list[int]:
        if self._schedule is None:
            if self._epoch is None:
                self._epoch, self._position = self._sampler._begin()
            self._schedule = self._sampler._schedule(self._epoch)
        plan, order = self._schedule
        if self._position >= len(order):
            raise StopIteration
        self._position += 1
        return plan.batch(order[self._position - 1])

    def state_dict(self) -> dict[str, Any]:
        sampler, waiting = self._sampler, self._epoch is None
        return {
            "version": FORMAT_VERSION,
            "epoch": sampler._epoch if waiting else self._epoch,
            "position": sampler._skip if waiting else self._position,
            "settings": sampler._settings(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        keys = {"version", "epoch", "position", "settings"}
        if isinstance(state, Mapping) and state.get("version", FORMAT_VERSION) != FORMAT_VERSION:
            raise ValueError(
                f"The sampler state has version {state['version']!r}, and this padcollate reads "
                f"version {FORMAT_VERSION}. If a newer padcollate wrote it, upgrade."
            )
        if not isinstance(state, Mapping) or not keys <= state.keys():
            raise ValueError(f"This is not a sampler's state, which has the keys {sorted(keys)}.")
        saved, current = state["settings"], self._sampler._settings()
        changes = [
            f"{key} was {saved.get(key)!r} and is now {current.get(key)!r}"
            for key in {**current, **saved}
            if saved.get(key) != current.get(key)
        ]
        if changes:
            raise ValueError(
                f"The saved position belongs to other batches: {'; '.join(changes)}. Build the "
                "sampler as before, or skip the state and start an epoch with set_epoch."
            )
        epoch = whole("The state's epoch", state["epoch"], least=0)
        position = whole("The state's position", state["position"], least=0)
        if position > len(self._sampler):
            raise ValueError(f"The state's position, {position}, is past the end of an epoch.")
        self._sampler._begin(epoch)
        self._epoch, self._position, self._schedule = epoch, position, None
