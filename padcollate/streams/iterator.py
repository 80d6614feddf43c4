"""One worker's pass over a stream that a plain DataLoader reads, and its saved position."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import get_worker_info

from padcollate._compat import callers
from padcollate._util.checks import check_int
from padcollate.errors import CollateError
from padcollate.sampling.saved import check_format, check_settings, plain
from padcollate.streams import old_states
from padcollate.streams.reading import Recipe, Seat, ShareReader
from padcollate.streams.shares import ShareMark
from padcollate.streams.sightings import Sightings
from padcollate.streams.source import START_ANEW
from padcollate.structure.kinds import StreamBatch

FORMAT_VERSION = 3

# The keys that every version has.
KEYS = {"version", "rank", "epoch", "batches", "ended", "settings"}


class StreamIterator:
    """One worker's pass over a stream, whose position can be saved."""

    def __init__(self, recipe: Recipe, *, is_old: bool = False) -> None:
        self._recipe = recipe
        self._is_old = is_old
        self._token = recipe.passes.new_token()
        # Set at the first batch: a loader may make an iterator that it never uses.
        self._reader: ShareReader | None = None
        self._epoch = 0
        # A loaded state, until a batch has followed it.
        self._loaded: dict[str, Any] | None = None
        self._is_closed = False
        self._has_ended = False

    def __iter__(self) -> StreamIterator:
        return self

    def __next__(self) -> list[Any]:
        if self._is_closed:
            raise StopIteration
        if self._reader is None:
            if callers.read_by_batching_loader():
                raise CollateError(StreamBatch.BATCHED_AGAIN)
            self._epoch = self._recipe.passes.epoch(self._token)
            self._recipe.passes.set_next(self._epoch + 1, self._token)
            mark = self._start(self._epoch, warns=True)
            self._reader = ShareReader(self._recipe, mark, self._seat, self._epoch)
        try:
            batch = self._reader.next_batch()
            self._compare_with_other_workers(self._reader)
            if self._loaded is not None:
                self._check_in_step(self._loaded, self._reader, batch)
        except StopIteration as error:  # it would silently end the epoch
            raise RuntimeError("The source or length_fn raised StopIteration.") from error
        except BaseException:
            self._is_closed = True  # part of a buffer is lost
            raise
        self._loaded = None
        if batch is None:
            self._has_ended = True
            raise StopIteration
        return batch

    def close(self) -> None:
        """End the pass, and let go of the source's open files."""
        self._loaded = self.state_dict()
        self._is_closed = True
        self._reader = None

    def state_dict(self) -> dict[str, Any]:
        """The position, as JSON-safe values. It holds no samples."""
        if self._loaded is not None:
            return dict(self._loaded)
        reader = self._reader
        epoch = self._epoch if reader else self._recipe.passes.epoch(self._token)
        return {
            "version": FORMAT_VERSION,
            "rank": self._seat.rank,
            "epoch": epoch,
            "batches": reader.batches_given if reader else 0,
            "ended": self._has_ended,
            "mark": (reader.mark if reader else self._start(epoch)).text(),
            "sizes": self._sizes,
            "settings": dict(self._settings),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a position that the same worker of the same stream saved."""
        check_format(state, "stream", FORMAT_VERSION, KEYS)
        saved = plain(state)
        mark = saved_mark(self._recipe, self._seat, saved)
        if saved["rank"] != self._seat.rank and not self._recipe.source.is_own:
            mark = self._counted_mark(saved)
        self._epoch, self._loaded, self._is_closed = saved["epoch"], saved, False
        self._reader = ShareReader(self._recipe, mark, self._seat, self._epoch)
        # Counting goes on from the state's epoch, unless a later one has been chosen.
        self._recipe.passes.set_next(max(self._epoch + 1, self._recipe.passes.chosen() or 0))

    @functools.cached_property
    def _seat(self) -> Seat:
        info = get_worker_info()
        rank, ranks = self._recipe.ranks.place()
        return Seat(rank or 0, ranks, *((info.id, info.num_workers) if info else (0, 0)))

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        return _settings(self._recipe, self._seat)

    @functools.cached_property
    def _sizes(self) -> str:
        return self._recipe.source.sizes()

    @functools.cached_property
    def _base_seed(self) -> int:
        """The same in all the workers of a pass."""
        if info := get_worker_info():
            return info.seed - info.id
        return int(torch.randint(2**62, (), device="cpu"))

    def _start(self, epoch: int, *, warns: bool = False) -> ShareMark:
        recipe, seat = self._recipe, self._seat
        if self._is_old:
            return old_states.first_mark(recipe, seat, epoch, {})
        layout = recipe.layout(seat, epoch, self._base_seed if recipe.shuffle else 0)
        is_dealt_whole = recipe.source.file_count(layout) >= seat.ranks * max(1, seat.workers)
        must_agree = seat.ranks > 1 and layout.owner is None
        if must_agree and not (recipe.source.has_files and is_dealt_whole):
            # These ranks cannot compare, and one may have made an extra pass.
            chosen = recipe.passes.chosen() or 0
            layout = recipe.layout(seat, chosen, 0)
            if warns and recipe.shuffle and epoch != chosen and not recipe.source.is_container:
                warnings.warn(
                    f"The source repeats the order and the random draws of epoch {chosen}. Use "
                    "make_loader, or call stream.set_epoch(epoch) before each pass.",
                    stacklevel=3,
                )
        return recipe.first_mark(layout, seat, epoch)

    def _counted_mark(self, saved: dict[str, Any]) -> ShareMark:
        """A trainer may save one rank's state for all. The others have given as many batches."""
        epoch, replay = saved["epoch"], [saved["batches"], None, None]
        if saved["version"] < FORMAT_VERSION:
            mark = old_states.first_mark(self._recipe, self._seat, epoch, saved, replay)
        else:
            layout = ShareMark.of_text(saved["mark"]).layout()
            mark = self._recipe.first_mark(layout, self._seat, epoch, replay=replay)
        if saved["ended"] and self._seat.workers < 2:
            return mark._replace(is_last=True)
        return mark

    def _check_in_step(self, saved: dict[str, Any], reader: ShareReader, batch: Any) -> None:
        has_extra = saved["ended"] and batch is not None
        if self._seat.workers > 1 and (has_extra or reader.batches_given < saved["batches"]):
            raise ValueError(
                "The state was saved by another rank, whose workers ran out of samples at other "
                f"steps. Use make_loader, or load each rank's own state, or {START_ANEW}"
            )

    def _compare_with_other_workers(self, reader: ShareReader) -> None:
        for sighting in reader.take_sightings():
            key = 1 + self._token + (self._epoch << 23)
            self._recipe.passes.post(key, self._seat.worker, sighting)
            if self._seat.workers > 1:
                Sightings().add(self._recipe.passes.posted(key))


def saved_mark(recipe: Recipe, seat: Seat, state: dict[str, Any]) -> ShareMark:
    """Where the worker was that saved this state, of any version."""
    settings, saved = _settings(recipe, seat), dict(state["settings"])
    is_old = state["version"] < FORMAT_VERSION
    if is_old:
        saved = old_states.comparable(saved, settings)
    advice = f"Build the stream and its loader as before, or {START_ANEW}"
    check_settings(saved, settings, "The saved position belongs to another stream", advice)
    for key in ("rank", "epoch", "batches"):
        check_int(f"The state's {key}", state[key], least=0)
    if is_old:
        return old_states.saved_mark(recipe, seat, state)
    recipe.source.check_sizes(state.get("sizes"))
    return ShareMark.of_text(state.get("mark"))


def _settings(recipe: Recipe, seat: Seat) -> dict[str, Any]:
    reader = {"world_size": seat.ranks, "worker": seat.worker, "workers": max(1, seat.workers)}
    source = recipe.source.identity() | {"splits_itself": recipe.source.is_own}
    return recipe.settings() | source | reader
