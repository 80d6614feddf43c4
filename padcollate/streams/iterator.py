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
from padcollate.streams import fingerprints, old_states
from padcollate.streams.reading import Recipe, Seat, ShareReader
from padcollate.streams.shares import ShareMark
from padcollate.streams.source import START_ANEW
from padcollate.structure.kinds import StreamBatch

FORMAT_VERSION = 3

# The keys that every version has.
_KEYS = {"version", "rank", "epoch", "batches", "ended", "settings"}


class StreamIterator:
    """One worker's pass over a stream, whose position can be saved."""

    def __init__(self, recipe: Recipe, *, is_old: bool = False) -> None:
        self._recipe = recipe
        self._is_old = is_old
        self._token = recipe.passes.new_token()
        info = get_worker_info()
        rank, ranks = recipe.ranks.place()
        self._seat = Seat(rank or 0, ranks, *((info.id, info.num_workers) if info else (0, 0)))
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
            self._reader = ShareReader(self._recipe, self._start(self._epoch, warns=True))
        try:
            if self._loaded is None:
                batch = self._reader.next_batch()
            else:
                batch = self._batch_after(self._loaded, self._reader)
            if found := self._reader.take_fingerprints():
                others = self._recipe.passes.post(found, self._token, self._epoch)
                fingerprints.compare(found + others, {})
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
            "settings": dict(self._settings),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a position that the same worker of the same stream saved."""
        check_format(state, "stream", FORMAT_VERSION, _KEYS)
        saved, recipe, seat = plain(state), self._recipe, self._seat
        settings, is_old = saved["settings"], saved["version"] < FORMAT_VERSION
        if is_old:
            settings = old_states.comparable(settings, self._settings)
        problem = "The saved position belongs to another stream"
        advice = f"Build the stream and its loader as before, or {START_ANEW}"
        check_settings(settings, self._settings, problem, advice)
        for key in ("rank", "epoch", "batches"):
            check_int(f"The state's {key}", saved[key], least=0)

        if is_old:
            mark = old_states.first_mark(recipe, seat, saved["epoch"], saved)
        else:
            mark = ShareMark.of_text(saved.get("mark"))
        if not is_old and not self._is_own(saved):
            mark = recipe.first_mark(mark.layout(), seat, saved["epoch"])
        if saved["ended"] and (self._is_own(saved) or seat.workers < 2):
            mark = mark._replace(is_last=True)
        self._reader = ShareReader(recipe, mark)
        self._epoch = saved["epoch"]
        self._loaded = saved
        self._is_closed = False
        # Counting goes on from the state's epoch, unless a later one has been chosen.
        recipe.passes.set_next(max(self._epoch + 1, recipe.passes.chosen() or 0))

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        source = self._recipe.source
        own = {"splits_itself": source.is_own, "worker": self._seat.worker}
        return self._recipe.settings(self._seat) | source.identity() | own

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

    def _is_own(self, saved: dict[str, Any]) -> bool:
        """Whether the state is this rank's. A trainer may save one rank's for all."""
        return bool(saved["rank"] == self._seat.rank or self._recipe.source.is_own)

    def _batch_after(self, saved: dict[str, Any], reader: ShareReader) -> list[Any] | None:
        """Another rank's state, or an earlier release's, only counts the batches to pass over."""
        for _ in range(saved["batches"] - reader.batches_given):
            reader.next_batch()
        if self._is_own(saved):
            if saved["version"] < FORMAT_VERSION:
                old_states.check_buffer(self._recipe, reader, saved)
            return reader.next_batch()
        batch = reader.next_batch()
        has_extra = saved["ended"] and batch is not None
        if self._seat.workers > 1 and (has_extra or reader.batches_given < saved["batches"]):
            raise ValueError(
                "The state was saved by another rank, whose workers ran out of samples at other "
                f"steps. Use make_loader, or load each rank's own state, or {START_ANEW}"
            )
        return batch
