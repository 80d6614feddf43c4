"""Go on from a state of release 0.3.0 or an earlier one.

Those count batches, and do not say which samples are done. So the epoch is read again from its
start, as that release read it, and that many batches are passed over.
"""

from collections.abc import Mapping
from typing import Any

from padcollate.sampling.saved import DAMAGED
from padcollate.streams.dealing import Work
from padcollate.streams.reading import Recipe, Seat
from padcollate.streams.shares import Share, SourceLayout


def old_share(recipe: Recipe, seat: Seat, epoch: int, state: Mapping[str, Any]) -> Share:
    """The share at the epoch's start. Release 0.1.0 saved nothing, so `state` may be empty."""
    source, settings = recipe.source, state.get("settings", {})
    splits_itself = source.is_own and not source.is_container
    forwards_epoch = settings.get("forward_epoch", source.forward_epoch)
    layout = SourceLayout(
        owner=seat.rank if source.is_own else None,
        workers=seat.workers if splits_itself else 0,
        nodes=0,
        epoch=(state.get("source_epoch", epoch) or 0) if forwards_epoch else None,
    )
    work = recipe.whole_work(layout)
    if splits_itself and source.has_files:  # every worker read every file
        files = [file for file in work.files for _ in range(max(1, seat.workers))]
        work = Work([], files, {})
    recipe = recipe._replace(interleave=settings.get("interleave", 1))
    return recipe.share(layout, work, seat, epoch)


def old_digests(state: Mapping[str, Any]) -> list[str | None]:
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
    return current | {"shuffle": True} | saved | {"interleave": current["interleave"]}
