"""Read a stream buffer by buffer, and keep its position up to date.

The position says where the current buffer began and how many batches have come since. Resuming
reads that buffer again and plans it with the same random numbers, so no sample need be saved.
"""

import contextlib
import random as py_random
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from padcollate.sampling.lengths import digest
from padcollate.sampling.plan import Random, random_for
from padcollate.streams.batchers import Batcher, Buffer
from padcollate.streams.bookmarks import Bookmarks, Position, content_digest
from padcollate.streams.cursor import Cursor
from padcollate.streams.source import StreamSource, WorkerPass
from padcollate.structure.kinds import Sample

START_ANEW = "skip the state and start an epoch with set_epoch."

# What a buffer's saved start has in every version, and what each version adds to that.
_BUFFER_KEYS = ("batches", "random", "held", "lengths")
_CURSOR_KEYS = {1: ("position",), 2: ("open", "next_part", "bookmarks", "contents")}


class SourceChangedError(ValueError):
    """The source does not give what it gave when the state was saved."""


class Recipe(NamedTuple):
    """What a pass needs of its stream."""

    source: StreamSource
    length_fn: Callable[[Sample], float]
    batcher: Callable[[], Batcher]
    buffer_size: int
    seed: int
    limits: dict[str, Any]
    # Each worker's count of passes, then the chosen epoch and the pass that it is for.
    epochs: torch.Tensor


class PassReader:
    def __init__(
        self, recipe: Recipe, state: dict[str, Any], worker: int, workers: int, token: int
    ) -> None:
        """`state` says where to start, and is updated with each batch."""
        self._recipe, self._state, self._resumes = recipe, state, state["batches"] > 0
        self._worker, self._workers, self._token = worker, workers, token

    def batches(self) -> Iterator[list[Any]]:
        state, rank = self._state, self._recipe.source.place().rank or 0
        is_own, wanted, had_ended = state["rank"] == rank, state["batches"], state["ended"]
        if had_ended and (is_own or self._workers == 1):
            return
        # Trainers often save one rank's state for all. The ranks took equal steps, so another rank
        # finds its place by counting from the start.
        buffer = state["buffer"] if is_own else None
        try:
            batches = self._skipped(rank, wanted, buffer)
            if not is_own and self._workers > 1:
                _check_in_step(state["batches"] == wanted and not (had_ended and any(batches)))
        except BaseException:
            state.update(batches=wanted, buffer=buffer)
            raise
        yield from batches

    def _skipped(self, rank: int, count: int, saved: Any) -> Iterator[list[Any]]:
        """The batches after the first `count`. `saved` is the buffer that the last came from."""

        def skip(start: Any) -> Iterator[list[Any]]:
            self._state.update(rank=rank, ended=False, batches=0, buffer=None)
            batches = self._read(rank, start)
            deque(islice(batches, count - (start["batches"] if start else 0)), maxlen=0)
            return batches

        if saved is not None and saved["bookmarks"]:
            # The source's own state may fail in any way. A real fault will come up again.
            with _attempt(Exception):
                return skip(saved)
            saved = {**saved, "bookmarks": []}
        if saved is None or not self._token or not self._recipe.source.has_files:
            return skip(saved)
        # A restored worker has its old seed. So a reader that draws from the global generators
        # gives the same samples again, but only if it reads the finished files too.
        with _attempt(SourceChangedError):
            return skip(saved)
        batches = skip(None)
        reached = self._state["buffer"]
        _check_same_samples(all(reached[key] == saved[key] for key in _BUFFER_KEYS))
        return batches

    def _read(self, rank: int, saved: Any) -> Iterator[list[Any]]:
        state, recipe, batcher = self._state, self._recipe, self._recipe.batcher()
        random = random_for(recipe.seed, state["epoch"], rank, self._worker)
        epoch = state["source_epoch"]
        seed = int(random_for(recipe.seed, epoch or 0).randint(2**31 - 2**24))
        is_repeat = recipe.source.passes.is_repeat(self._token, self._worker) and not self._resumes
        worker_pass = WorkerPass(
            self._worker, self._workers, self._token, is_repeat, state["pass"], epoch, seed
        )
        bookmarks = Bookmarks(recipe.buffer_size)
        cursor = recipe.source.cursor(random, worker_pass, bookmarks)
        if saved is not None:
            state["batches"] = self._restore(saved, random, cursor, batcher)
        is_last = False
        while not is_last:
            start = {"batches": state["batches"], "random": _saved(random), **batcher.state()}
            wanted = recipe.buffer_size - len(batcher.waiting.samples)
            new = cursor.take(wanted, start["held"])
            is_last = len(new.samples) < wanted
            buffer = batcher.waiting.followed_by(self._measured(new.samples, new.positions))
            start |= new.start
            start |= _digests(buffer, has_bookmarks=bool(start["bookmarks"]))
            if saved is not None:
                _check_same_buffer(saved, start)
            state["buffer"], saved = start, None
            del new
            for batch in batcher.batches(buffer, random, is_last):
                state["batches"] += 1
                yield batch
            del buffer  # before the next is read
        bookmarks.hand_back()
        state["ended"] = True

    def _restore(self, saved: Any, random: Random, cursor: Cursor, batcher: Batcher) -> int:
        """Go to the start of the saved buffer. Gives the number of batches before it."""
        held: list[Position] = [(part, offset) for part, offset in saved["held"]]
        found = cursor.seek(saved, held)
        _check_same_samples(found.keys() == set(held))
        batcher.restore(saved, self._measured([found[position] for position in held], held))
        generator: Any = random.get_state(legacy=False)
        value, has_half, half = saved["random"]
        generator["state"]["state"] = int(value, 16)
        random.set_state(generator | {"has_uint32": has_half, "uinteger": half})
        return int(saved["batches"])

    def _measured(self, samples: list[Sample], positions: list[Position]) -> Buffer:
        return Buffer(samples, positions, [self._recipe.length_fn(sample) for sample in samples])


def checked_buffer(saved: Any, version: int) -> dict[str, Any] | None:
    """A state's `buffer`, in the newest version."""
    if saved is None:
        return None
    keys = {*_BUFFER_KEYS, *_CURSOR_KEYS[version]}
    if not isinstance(saved, dict) or not saved.keys() >= keys:
        raise ValueError(
            f"The state's buffer must be None or have the keys {sorted(keys)}. Pass the "
            "state as state_dict() gave it."
        )
    if version == 1:  # one file was open at a time
        part, offset = saved.pop("position")
        saved |= {"open": [[part, offset]], "next_part": part + 1}
        saved |= {"bookmarks": [], "contents": None}
    return saved


@contextlib.contextmanager
def _attempt(failure: type[Exception]) -> Iterator[None]:
    """Suppress this failure, and undo what was drawn from the global generators before it."""
    generators = py_random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    except failure:
        py_random.setstate(generators[0])
        np.random.set_state(generators[1])
        torch.set_rng_state(generators[2])


def _saved(random: Random) -> list[Any]:
    """In hexadecimal, because many JSON readers round large numbers."""
    state: Any = random.get_state(legacy=False)
    return [f"{state['state']['state']:x}", state["has_uint32"], state["uinteger"]]


def _digests(buffer: Buffer, *, has_bookmarks: bool) -> dict[str, Any]:
    """Where a source is read from its start, lengths that vary are proof enough of the order."""
    lengths = buffer.checked_lengths()
    needs_contents = has_bookmarks or bool((lengths == lengths[:1]).all())
    return {
        "lengths": digest(lengths),
        "contents": content_digest(buffer.samples) if needs_contents else None,
    }


def _check_same_buffer(saved: dict[str, Any], found: dict[str, Any]) -> None:
    _check_same_samples(saved["lengths"] == found["lengths"])
    if saved["bookmarks"]:
        _check_same_samples(saved["contents"] == found["contents"])
    elif saved["contents"] and found["contents"] not in (None, saved["contents"]):
        warnings.warn(
            "At the saved position the source now gives other samples of the same length. Unless "
            "it augments them at random, its order has changed, and samples will be lost or "
            "repeated. Seed its shuffling.",
            stacklevel=2,
        )


def _check_same_samples(are_same: bool) -> None:
    if not are_same:
        raise SourceChangedError(
            "The saved position belongs to another stream: the source now gives samples of other "
            "lengths there. To resume, a source must give the same samples in the same order for "
            "the same epoch. Seed its shuffling, and augment at random in the collate function, "
            f"or {START_ANEW}"
        )


def _check_in_step(is_in_step: bool) -> None:
    if not is_in_step:
        raise ValueError(
            "The state was saved by another rank, whose workers ran out of samples at other "
            f"steps. Save and load each rank's own state, or {START_ANEW}"
        )
