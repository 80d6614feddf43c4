"""Read one share, buffer by buffer.

A mark holds no samples. To go on from one, its buffer is read again, and planned again with the
same random numbers.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from padcollate._util.checks import check_choice, check_int
from padcollate._util.generators import KeptGenerators, hashed
from padcollate.sampling.lengths import Lengths, as_lengths, digest
from padcollate.sampling.plan import Random, random_for
from padcollate.sampling.ranks import LoaderRanks
from padcollate.sampling.saved import plain
from padcollate.streams.batchers import Batches, Buffer, sample_name
from padcollate.streams.files import Cursor
from padcollate.streams.fingerprints import SAMPLES_COMPARED, Fingerprint
from padcollate.streams.passes import Passes
from padcollate.streams.shares import Share, ShareMark, SourceLayout, Work
from padcollate.streams.source import Source, changed_error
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


@dataclass
class Recipe:
    """A stream's options, and how they deal an epoch to its readers."""

    source: Source
    # None for a plain iterable dataset, whose every buffer is one batch.
    batcher: Callable[[Buffer], Batches] | None
    # The batcher's options, as a state names them.
    limits: dict[str, Any]
    ranks: LoaderRanks
    buffer_size: int
    seed: int
    shuffle: bool = True
    interleave: int | None = None
    passes: Passes = field(default_factory=Passes)

    def __post_init__(self) -> None:
        self.buffer_size = check_int("buffer_size", self.buffer_size)
        self.seed = check_int("seed", self.seed, least=0)
        check_choice("shuffle", self.shuffle, (False, True))
        self.shuffle = bool(self.shuffle)
        if self.interleave is not None:
            self.interleave = check_int("interleave", self.interleave)
        if self.interleave not in (None, 1) and not self.source.has_files:
            raise ValueError(
                f"interleave={self.interleave} takes samples from several files in turn, so it "
                "needs a list of files and reader=. To mix streaming tables, use "
                "datasets.interleave_datasets."
            )

    @property
    def splits(self) -> bool:
        """Whether samples are cut across rows."""
        return bool(self.limits.get("split"))

    def settings(self, seat: Seat) -> dict[str, Any]:
        """With these and the source unchanged, the same batches follow a state."""
        names = ("buffer_size", "shuffle", "seed", "interleave")
        readers = {"world_size": seat.ranks, "workers": max(1, seat.workers)}
        return dict(plain(self.limits)) | {name: getattr(self, name) for name in names} | readers

    def layout(self, seat: Seat, epoch: int, base_seed: Any) -> SourceLayout:
        """Readers that share a file must give the same epoch and base seed."""
        layout = self.source.layout(seat.rank, seat.ranks, seat.workers)
        key = hashed(self.seed, base_seed, epoch if self.shuffle else 0)
        chunk = self.buffer_size if self.batcher is None else self.buffer_size // _TURNS
        return layout._replace(
            epoch=self.source.epoch_for(epoch) if self.shuffle else None,
            seed=int.from_bytes(key[:4], "little") >> 2,
            chunk=min(max(chunk, SAMPLES_COMPARED), _LONGEST_TURN),
            identity=self.source.identity(),
        )

    def first_mark(
        self,
        layout: SourceLayout,
        seat: Seat,
        epoch: int,
        work: Work | None = None,
        batches: int = 0,
    ) -> ShareMark:
        """Where this reader starts on its share of the work, which by default is a whole epoch's.

        `batches` have been given before it is dealt.
        """
        if work is None:
            work = Work([], range(self.source.file_count(layout)), {})
        rank, ranks = (seat.rank, seat.ranks) if layout.owner is None else (0, 1)
        readers = ranks * max(1, seat.workers)
        if layout.workers or layout.nodes:  # two workers would each make all of a piece's samples
            readers = min(readers, max(ranks, len(work.parts) + len(work.files)))
        parts, files, cuts = work.dealt_to(seat.worker * ranks + rank, readers)

        random = random_for(self.seed, epoch, rank, seat.worker, *[batches] * bool(batches))
        if self.shuffle:
            files = [files[number] for number in random.permutation(len(files))]
        interleave = self.interleave or (_INTERLEAVE if self.shuffle else 1)
        if not self.source.has_files:  # its pieces may never end
            interleave = len(parts) + len(files)
        phase = None
        if seat.ranks > 1 and not layout.is_old:
            phase = random_for(self.seed, epoch * self.shuffle, seat.worker).rand()
        share = Share(layout, interleave, parts, files, _saved(random), phase, batches, cuts)
        return ShareMark(share.text(), 0, (), cuts, is_last=not (parts or files))


class ShareReader:
    """Gives a share's batches from a mark on, and keeps `mark` at the last one given."""

    def __init__(self, recipe: Recipe, mark: ShareMark) -> None:
        self._recipe = recipe
        self.mark = mark
        self._share = Share.of_text(mark.share)
        self._cursor = Cursor(recipe.source, self._share)
        self._random = _restored(self._share.random)
        self.batches: Batches | None = None
        # The number of samples in this buffer's batches, and the number of those.
        self.planned = (0, 0)
        # Whether nothing will follow this buffer.
        self._is_source_done = False

    @property
    def batches_given(self) -> int:
        return self._share.batches + self.mark.batches

    def take_fingerprints(self) -> list[Fingerprint]:
        fingerprints = self._cursor.fingerprints.copy()
        self._cursor.fingerprints.clear()
        return fingerprints

    def next_batch(self) -> list[Sample] | None:
        """None at the end."""
        if self._recipe.batcher is None:
            return self._next_fixed()
        while not self.mark.is_last:
            if self.batches is None and self._share.lengths is not None:
                self._read_again()
            elif self.batches is None or self.mark.batches == self.planned[1]:
                self._read_on()
            else:
                share, number, done, cuts, _ = self.mark
                batch, places, cuts = self.batches.take(number, cuts)
                is_last = self._is_source_done and number + 1 == self.planned[1]
                self.mark = ShareMark(share, number + 1, (*done, places), cuts, is_last)
                return batch
        self.batches = None
        return None

    def _next_fixed(self) -> list[Sample] | None:
        """A plain dataset's next samples are its next batch, so it needs no buffer."""
        size = self._recipe.buffer_size
        with self._reading():
            samples, _, _ = self._cursor.take(size, size)
        left = self._cursor.left([], [])
        self._share = self._share._replace(batches=self._share.batches + 1, **left)
        self.mark = ShareMark(self._share.text(), 0, (), {}, self._is_source_done)
        is_dropped = len(samples) < size and self._recipe.limits["drop_last"]
        if is_dropped or not samples:
            return None
        self.planned = len(samples), 1
        return samples

    def _read_again(self) -> None:
        with self._reading():
            samples = self._cursor.take_again(self._share.files, self._share.indices)
            lengths = self._lengths(samples)
        if digest(lengths) != self._share.lengths:
            raise changed_error("The source")
        self._plan(samples, lengths)

    def _read_on(self) -> None:
        last, size = self._share, self._recipe.buffer_size
        waiting, samples = [], []
        if self.batches is not None:
            waiting = self.batches.waiting
            samples = [self.batches.buffer.samples[place] for place in waiting]
            self.batches = None  # free the others before the next are read

        wanted = size if self._recipe.splits else size - len(waiting)
        turn = 1 if last.layout.is_old else min(1 + size // _TURNS, _LONGEST_TURN)
        with self._reading():
            new, files, indices = self._cursor.take(wanted, turn)
            samples += new
            lengths = self._lengths(samples)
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
            cuts=self.mark.cuts,
            **self._cursor.left(files, indices),
        )
        batches = self._plan(samples, lengths)
        self._share = self._share._replace(fields=batches.fields)
        is_last = self._is_source_done and not batches.plan.batches
        self.mark = ShareMark(self._share.text(), 0, (), self.mark.cuts, is_last)

    def _lengths(self, samples: list[Sample]) -> Lengths:
        length_fn = self._recipe.source.length_fn
        lengths = [length_fn(sample) for sample in samples]
        return as_lengths(lengths, lambda index: sample_name(samples, index))

    def _plan(self, samples: list[Sample], lengths: Lengths) -> Batches:
        random = self._random if self._recipe.shuffle else None
        assert self._recipe.batcher is not None
        self.batches = self._recipe.batcher(Buffer(samples, lengths, self._share, random))
        self.planned = len(self.batches.plan.indices), self.batches.plan.batches
        self._is_source_done &= not self.batches.waiting
        return self.batches

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """The context to take samples in. At its end it looks whether any are left."""
        try:
            with contextlib.nullcontext() if self._share.layout.is_old else KeptGenerators():
                yield
                self._is_source_done = self._cursor.has_ended()
        except AttributeError as error:
            if error.obj is None and error.name in ("id", "num_workers", "seed"):
                raise AttributeError(
                    f"{error}. If that is get_worker_info(): it gives None inside a source that "
                    "is shared out for you. Allow for that, or pass shard=False if the source "
                    "splits itself between workers and ranks."
                ) from error
            raise


def _saved(random: Random) -> list[Any]:
    state: Any = random.get_state(legacy=False)
    return [state["state"], state["has_uint32"], state["uinteger"]]


def _restored(saved: list[Any]) -> Random:
    random = random_for(0)
    state: Any = random.get_state(legacy=False)
    random.set_state(state | dict(zip(("state", "has_uint32", "uinteger"), saved)))
    return random
