"""Read one share, buffer by buffer.

A mark holds no samples. To go on from one, its buffer is read again, and planned again with the
same random numbers.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from padcollate._util.generators import KeptGenerators, hashed
from padcollate.sampling.lengths import Lengths, as_lengths, digest
from padcollate.sampling.plan import Random, random_for
from padcollate.sampling.ranks import LoaderRanks
from padcollate.streams.batchers import Batches, Buffer, sample_name
from padcollate.streams.files import Cursor, changed_error
from padcollate.streams.passes import Passes
from padcollate.streams.shares import Share, ShareMark, SourceLayout, Work, listed_cuts
from padcollate.streams.sightings import SAMPLES_COMPARED, Sighting, content_digest
from padcollate.streams.source import Source
from padcollate.structure.kinds import Sample

_INTERLEAVE = 4
# A buffer is filled in about so many turns, of at most so many samples.
_TURNS, _LONGEST_TURN = 40, 256


class Seat(NamedTuple):
    """Which reader this is. `workers` is 0 where the training process reads."""

    rank: int
    ranks: int
    worker: int
    workers: int

    def of_workers(self) -> list["Seat"]:
        """Those of all this rank's readers."""
        return [self._replace(worker=worker) for worker in range(max(1, self.workers))]


class Recipe(NamedTuple):
    """A stream's options."""

    source: Source
    length_fn: Callable[[Sample], float]
    # None for a plain iterable dataset, whose every buffer is one batch.
    batcher: Callable[[Buffer], Batches] | None
    # The batcher's options, as a state names them.
    limits: dict[str, Any]
    buffer_size: int
    shuffle: bool
    seed: int
    interleave: int | None
    ranks: LoaderRanks
    passes: Passes

    @property
    def counts_waiting(self) -> bool:
        """Whether the samples that wait from the last buffer count towards `buffer_size`."""
        return not self.limits.get("split")

    def settings(self) -> dict[str, Any]:
        """What the batches depend on, besides the source and the readers."""
        names = ("buffer_size", "shuffle", "seed", "interleave")
        return self.limits | {name: getattr(self, name) for name in names}

    def layout(self, seat: Seat, epoch: int, base_seed: Any) -> SourceLayout:
        """Readers that share a file must give the same epoch and base seed."""
        layout = self.source.layout(seat.rank, seat.ranks, seat.workers)
        key = hashed(self.seed, base_seed, epoch if self.shuffle else 0)
        chunk = self.buffer_size if self.batcher is None else self.buffer_size // _TURNS
        return layout._replace(
            epoch=self.source.epoch_for(epoch) if self.shuffle else None,
            seed=int.from_bytes(key[:4], "little") >> 2,
            chunk=min(max(chunk, SAMPLES_COMPARED), _LONGEST_TURN),
        )

    def first_mark(
        self,
        layout: SourceLayout,
        seat: Seat,
        epoch: int,
        work: Work | None = None,
        batches: int = 0,
        replay: Any = None,
    ) -> ShareMark:
        """Where this reader starts on its share of the work, which by default is a whole epoch's.

        `batches` have been given before it is dealt. For `replay`, see `Share`.
        """
        if work is None:
            work = Work([], range(self.source.file_count(layout)), {})
        rank, ranks = (seat.rank, seat.ranks) if layout.owner is None else (0, 1)
        readers = ranks * max(1, seat.workers)
        if layout.workers or layout.nodes:  # two workers would each make all of a piece's samples
            readers = min(readers, max(ranks, len(work.parts) + len(work.files)))
        parts, files, cuts = work.dealt_to(seat.worker * ranks + rank, readers)

        random = random_for(self.seed, epoch, rank, seat.worker, *[batches] * bool(batches))
        queue = list(files)
        if self.shuffle:
            queue = [files[number] for number in random.permutation(len(files))]
        interleave = self.interleave or (_INTERLEAVE if self.shuffle else 1)
        if not self.source.has_files:  # its pieces may never end
            interleave = len(parts) + len(files)
        share = Share(layout, interleave, parts, queue, _saved(random), batches)
        return ShareMark.before(share._replace(cuts=listed_cuts(cuts), replay=replay))


class ShareReader:
    """Gives a share's batches from a mark on, and keeps `mark` at the last one given."""

    def __init__(self, recipe: Recipe, mark: ShareMark, seat: Seat, epoch: int) -> None:
        self._recipe = recipe
        self.mark = mark
        self._share = Share.of_text(mark.share)
        self._cursor = Cursor(recipe.source, self._share, recipe.length_fn)
        self._random = _restored(self._share.random)
        self._phase = None
        if seat.ranks > 1 and not self._share.layout.is_old:
            self._phase = random_for(recipe.seed, epoch * recipe.shuffle, seat.worker).rand()
        self._batches: Batches | None = None
        # The number of samples in this buffer's batches, and the number of those.
        self.planned = (0, 0)
        self._finishing: dict[int, list[Any]] = {}
        # Whether nothing will follow this buffer.
        self._is_source_done = False

    @property
    def batches_given(self) -> int:
        return self._share.batches + self.mark.batches

    def take_sightings(self) -> list[Sighting]:
        sightings = self._cursor.sightings.copy()
        self._cursor.sightings.clear()
        return sightings

    def next_batch(self) -> list[Sample] | None:
        """None at the end."""
        if self._recipe.batcher is None:
            return self._next_fixed()
        if self._share.replay:
            self._replay(*self._share.replay)
        while not self.mark.is_last:
            if self._batches is None and self._share.lengths is not None:
                self._read_again()
            elif self._batches is None or self.mark.batches == self.planned[1]:
                self._read_on()
            else:
                return self._take(self._batches)
        self._batches = None
        return None

    def _next_fixed(self) -> list[Sample] | None:
        """A plain dataset's next samples are its next batch, so it needs no buffer."""
        size = self._recipe.buffer_size
        with self._reading():
            samples, _, _ = self._cursor.take(size, size)
            is_last = self._cursor.has_ended()
        left = self._cursor.left([], [])
        self._share = self._share._replace(batches=self._share.batches + 1, **left)
        self.mark = ShareMark(self._share.text(), 0, (), (), {}, is_last)
        is_dropped = len(samples) < size and self._recipe.limits["drop_last"]
        if is_dropped or not samples:
            return None
        self.planned = len(samples), 1
        return samples

    def _take(self, batches: Batches) -> list[Sample]:
        share, number, done, finished, cuts, _ = self.mark
        batch, places, cuts = batches.take(number, cuts)
        finished += tuple(self._finishing.get(number, ()))
        is_last = self._is_source_done and number + 1 == self.planned[1]
        self.mark = ShareMark(share, number + 1, (*done, places), finished, cuts, is_last)
        return batch

    def _plan(self, samples: list[Sample], lengths: Lengths) -> Batches:
        random = self._random if self._recipe.shuffle else None
        assert self._recipe.batcher is not None
        batches = self._recipe.batcher(Buffer(samples, lengths, self._share, random, self._phase))
        self._batches = batches
        self.planned = len(batches.plan.indices), batches.plan.batches
        self._is_source_done &= not batches.waiting
        self._finishing = batches.finishing() if self._recipe.source.has_files else {}
        return batches

    def _read_again(self) -> None:
        share, length_fn = self._share, self._recipe.length_fn
        finished = {file: iter(lengths) for file, lengths in self.mark.finished}
        with self._reading():
            samples = self._cursor.take_again(share.files, share.indices, finished.keys())
            lengths = [
                next(finished[file]) if file in finished else length_fn(sample)
                for file, sample in zip(share.files, samples)
            ]
            self._is_source_done = self._cursor.has_ended()
        checked = _checked(lengths, samples)
        if digest(checked) != share.lengths:
            raise changed_error("The source")
        self._plan(samples, checked)

    def _read_on(self) -> None:
        last, recipe = self._share, self._recipe
        waiting, samples = [], []
        if self._batches is not None:
            waiting = self._batches.waiting
            samples = [self._batches.buffer.samples[place] for place in waiting]
            self._batches = None  # free the others before the next are read

        wanted = recipe.buffer_size - len(waiting) * recipe.counts_waiting
        turn = 1 if last.layout.is_old else min(1 + recipe.buffer_size // _TURNS, _LONGEST_TURN)
        with self._reading():
            new, files, indices = self._cursor.take(wanted, turn)
            samples += new
            length_fn = recipe.length_fn
            lengths = _checked([length_fn(sample) for sample in samples], samples)
            self._is_source_done = self._cursor.has_ended()
        files[:0] = [last.files[place] for place in waiting]
        indices[:0] = [last.indices[place] for place in waiting]
        self._share = last._replace(
            random=_saved(self._random),
            batches=self.batches_given,
            buffers=last.buffers + 1,
            files=files,
            indices=indices,
            held=len(waiting),
            lengths=digest(lengths),
            is_last_buffer=len(new) < wanted,
            cuts=listed_cuts(self.mark.cuts),
            **self._cursor.left(files, indices),
        )
        batches = self._plan(samples, lengths)
        self._share = self._share._replace(fields=batches.fields)
        is_last = self._is_source_done and not batches.plan.batches
        self.mark = ShareMark(self._share.text(), 0, (), (), self.mark.cuts, is_last)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with contextlib.nullcontext() if self._share.layout.is_old else KeptGenerators():
                yield
        except AttributeError as error:
            if error.obj is None and error.name in ("id", "num_workers", "seed"):
                raise AttributeError(
                    f"{error}. If that is get_worker_info(): it gives None inside a source that "
                    "is shared out for you. Allow for that, or pass shard=False if the source "
                    "splits itself between workers and ranks."
                ) from error
            raise

    def _replay(self, batches: int, lengths: str | None, contents: str | None) -> None:
        """Pass over so many batches. The digests are those of the buffer that the last is from."""
        self._share = self._share._replace(replay=None)
        given = sum(self.next_batch() is not None for _ in range(batches))
        if lengths is None:
            return
        if given < batches or self._batches is None:
            raise changed_error("The source")
        buffer = self._batches.buffer
        first = 0 if self._recipe.counts_waiting else self._share.held
        has_contents = contents in (None, content_digest(buffer.samples[first:]))
        if digest(buffer.lengths[first:]) != lengths or not has_contents:
            raise changed_error("The source")


def _checked(lengths: list[float], samples: list[Sample]) -> Lengths:
    return as_lengths(lengths, lambda index: sample_name(samples, index))


def _saved(random: Random) -> list[Any]:
    state: Any = random.get_state(legacy=False)
    return [state["state"], state["has_uint32"], state["uinteger"]]


def _restored(saved: list[Any]) -> Random:
    random = random_for(0)
    state: Any = random.get_state(legacy=False)
    random.set_state(state | dict(zip(("state", "has_uint32", "uinteger"), saved)))
    return random
