"""Go on from a stream state of release 0.3.0 or an earlier one.

Those count batches, and do not say which samples are done. So the epoch is read again from its
start, as that release read it, and that many batches are passed over. Where it read differently,
the readers ask `SourceLayout.is_old`.
"""

from collections.abc import Mapping
from typing import Any

from padcollate.sampling.saved import DAMAGED
from padcollate.streams.reading import Recipe, Seat
from padcollate.streams.shares import ShareMark, SourceLayout, Work


def first_mark(
    recipe: Recipe, seat: Seat, epoch: int, state: Mapping[str, Any], replay: Any = None
) -> ShareMark:
    """The mark at the epoch's start. Release 0.1.0 saved nothing, so `state` may be empty."""
    source, settings = recipe.source, state.get("settings", {})
    splits_itself = source.is_own and not source.is_container
    forwards_epoch = settings.get("forward_epoch", source.forward_epoch)
    layout = SourceLayout(
        owner=seat.rank if source.is_own else None,
        workers=seat.workers if splits_itself else 0,
        nodes=0,
        epoch=(state.get("source_epoch", epoch) or 0) if forwards_epoch else None,
    )
    work = None
    if splits_itself and source.has_files:  # every worker read every file
        files = [file for file in range(len(source.data)) for _ in range(max(1, seat.workers))]
        work = Work([], files, {})
    recipe = recipe._replace(interleave=settings.get("interleave", 1))
    return recipe.first_mark(layout, seat, epoch, work, replay=replay)


def saved_mark(recipe: Recipe, seat: Seat, state: Mapping[str, Any]) -> ShareMark:
    """Where the worker was that saved this state."""
    mark = first_mark(recipe, seat, state["epoch"], state, [state["batches"], *_digests(state)])
    return mark._replace(is_last=bool(mark.is_last or state["ended"]))


def _digests(state: Mapping[str, Any]) -> list[str | None]:
    """Those of the lengths and the contents of the buffer that its last batch came from."""
    if state["buffer"] is None or state["ended"]:
        return [None, None]
    if not isinstance(state["buffer"], dict) or "lengths" not in state["buffer"]:
        raise ValueError(DAMAGED)
    # With bookmarks, the contents were only there to test those, and may differ.
    contents = None if state["buffer"].get("bookmarks") else state["buffer"].get("contents")
    return [state["buffer"]["lengths"], contents]


def comparable(saved: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """An old state's settings, with those that it lacks, or whose defaults have changed."""
    kept = {name: value for name, value in saved.items() if name != "forward_epoch"}
    return current | {"shuffle": True} | kept | {"interleave": current["interleave"]}


class ReplayedIterator:
    """A pass that has no `state_dict` until it starts, so that torchdata skips to its position.

    A checkpoint of release 0.1.0 holds only torchdata's own count of batches.
    """

    def __init__(self, batches: Any) -> None:
        self._batches = batches

    def __iter__(self) -> "ReplayedIterator":
        return self

    def __next__(self) -> list[Any]:
        self.state_dict = self._batches.state_dict
        self.load_state_dict = self._batches.load_state_dict
        batch: list[Any] = next(self._batches)
        return batch
