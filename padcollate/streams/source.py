"""Share a stream's source out between ranks and workers."""

import copy
import functools
import hashlib
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from operator import itemgetter
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from padcollate._compat.callers import names_used_by
from padcollate._compat.datasets_private import node_count
from padcollate._util.checks import check_choice, check_int
from padcollate.frameworks import accelerate
from padcollate.sampling.plan import Random
from padcollate.sampling.ranks import Place, Ranks, refuse_second_sharding
from padcollate.streams.bookmarks import (
    Bookmark,
    Bookmarks,
    can_restore_itself,
)
from padcollate.streams.cursor import Cursor
from padcollate.streams.parts import OpenPart, Part
from padcollate.streams.set_order import has_fixed_hash, in_one_order
from padcollate.streams.worker_state import Passes
from padcollate.streams.worker_view import WorkerView
from padcollate.structure.kinds import Sample, inherits

_ADVICE = (
    "  shard=True   split the source between ranks and workers\n"
    "  shard=False  the source already splits itself"
)
_UNPREPARED = (
    "Do not prepare this loader: iterate over prefetch(even_steps(loader), accelerator.device). "
    "For transformers' Trainer, return it from get_train_dataloader, as the manual's recipe does."
)
_REOPEN = "Pass a function that opens it anew on each call."


class WorkerPass(NamedTuple):
    """One worker's part in one pass."""

    worker: int
    workers: int
    token: int
    # Whether the workers have the same seeds as in the last pass, and so cannot tell it has ended.
    is_repeat: bool
    # How many passes came before, and the epoch for the source: None if none is known.
    number: int
    epoch: int | None
    seed: int


class StreamSource:
    """A share depends on the rank and worker alone, so disagreeing on the epoch loses nothing."""

    def __init__(
        self,
        source: Any,
        reader: Callable[[Any], Iterable[Any]] | None,
        *,
        interleave: int,
        forward_epoch: bool | None,
        shard: bool | None,
        rank: int | None,
        world_size: int | None,
    ) -> None:
        _check_source(source, reader, interleave)
        iterable = is_iterable(source)
        if reader is not None and not isinstance(source, list | tuple):
            # Each process may order a set, or a folder's listing, in its own way.
            source = sorted(source)
        check_choice("forward_epoch", forward_epoch, (None, True, False))
        if forward_epoch and iterable:
            _check_takes_epoch(source if reader is None else reader)
        self._source = source
        self._is_function = not iterable
        self._reader = reader
        self._interleave = int(interleave)
        self._shard = shard if rank is None else True
        self._forward_epoch = forward_epoch
        self._spent = False
        self._size = _size(source) if shard is False else 0
        self._ranks = Ranks(shard, rank, world_size, _ADVICE)
        self.passes = Passes(1 if reader is None else len(source))

    def place(self) -> Place:
        return self._ranks.place()

    def settings(self) -> dict[str, Any]:
        """What a saved position depends on. Files may move to another folder."""
        files = None
        if self._reader is not None:
            paths = [file for file in self._source if isinstance(file, str | bytes | os.PathLike)]
            whole = [os.fsdecode(path) for path in paths]
            # Not commonpath, which refuses relative paths beside absolute ones, and rewrites URLs.
            folder = os.path.commonprefix(whole).rfind(os.sep) + 1  # noqa: RUF071
            names = os.fsencode("\0".join(path[folder:] for path in whole))
            files = f"{len(self._source)}:{hashlib.sha256(names).hexdigest()[:16]}"
        return {
            "files": files,
            "interleave": self._interleave,
            "splits_itself": self._shard is False,
            "forward_epoch": bool(self._forward_epoch),
            "world_size": self.place().world_size,
        }

    @property
    def has_files(self) -> bool:
        return self._reader is not None

    def set_epoch(self, epoch: int) -> None:
        if self._forward_epoch and not self._is_function:
            self._producer().set_epoch(epoch)

    def cursor(self, random: Random, worker_pass: WorkerPass, bookmarks: Bookmarks) -> Cursor:
        self._check(worker_pass.workers)
        rank, ranks = self.place()
        splits_itself = self._shard is False and not self._is_container()
        if splits_itself:
            share, shares = 0, 1
        elif self._shard is False or rank is None:
            share, shares = worker_pass.worker, worker_pass.workers
        else:
            share, shares = worker_pass.worker * ranks + rank, worker_pass.workers * ranks
        if self._reader is None:
            files = [0]
        elif len(self._source) >= shares:
            own = range(share, len(self._source), shares)
            files, share, shares = [own[number] for number in random.permutation(len(own))], 0, 1
        elif self._source:
            # Fewer files than workers: those who share one take its samples in turn.
            share, file = divmod(share, len(self._source))
            files, shares = [file], len(range(file, shares, len(self._source)))
        else:
            files = []
        if self._reader is not None:
            self._with_epoch(self._reader, worker_pass)
        open_file = functools.partial(self._open, share, shares, worker_pass, bookmarks)
        parts = [
            Part(number, functools.partial(open_file, file), worker_pass.seed + file)
            for number, file in enumerate(files)
        ]
        return Cursor(parts, WorkerView(splits_itself=splits_itself), self._interleave, bookmarks)

    def _open(
        self,
        share: int,
        shares: int,
        worker_pass: WorkerPass,
        bookmarks: Bookmarks,
        file: int,
        bookmark: Bookmark | None,
    ) -> OpenPart:
        """One of every `shares` samples of a file, from its start or from a bookmark."""
        if self._reader is not None:
            items = self._reader(self._source[file])
        else:
            items = self._source() if self._is_function else self._source
            items = self._with_epoch(items, worker_pass)
            self._check_table(items, worker_pass.worker)
        if bookmark is not None or (bookmarks.are_being_tried and self._reader is None):
            hands_back = items is self._source and not _is_streaming_table(items)
            items = bookmarks.copy_at(items, bookmark, hands_back=hands_back)
            # A bookmark is left just after one of this worker's samples.
            first = share if bookmark is None else shares - 1
            return OpenPart(itertools.islice(items, first, None, shares), items)
        if isinstance(items, set | frozenset):
            # Workers get copies of a set that is given, in one order. Others build their own.
            is_given = items is self._source and self.place().world_size == 1
            items = in_one_order(items, must_agree=shares > 1 and not is_given)
        # An iterator could not be read from its start if its state led to other samples.
        is_stateful = can_restore_itself(items) and not isinstance(self._source, Iterator)
        samples = self._counted(items, file, share, shares, worker_pass)
        return OpenPart(samples, items if is_stateful else None)

    def _counted(
        self, items: Iterable[Sample], file: int, share: int, shares: int, worker_pass: WorkerPass
    ) -> Iterator[Sample]:
        """The worker's share of `items`, whose number is checked at their end."""
        counter = itertools.count()
        own = itertools.islice(map(itemgetter(0), zip(items, counter)), share, None, shares)
        for sample in itertools.islice(own, 1):
            self.passes.note_samples(file)
            yield sample
        yield from own
        # A source that splits itself may give a worker more samples in one pass than in the next.
        is_whole = self._shard is not False or worker_pass.workers == self.place().world_size == 1
        if is_whole and not isinstance(items, Sized):
            self._check_total(file, next(counter), worker_pass)

    def _check_total(self, file: int, total: int, worker_pass: WorkerPass) -> None:
        what = "The source" if self._reader is None else f"The file {self._source[file]!r:.200}"
        if not total and self.passes.had_samples(file):
            raise ValueError(
                f"{what} is empty now, and has given samples before. An open file or a generator "
                f"can be read only once, by one process. {_REOPEN}"
            )
        is_shared = self._reader is None and worker_pass.workers > 1 and not worker_pass.is_repeat
        if is_shared and (other := self.passes.other_total(worker_pass.token, total)) != total:
            raise ValueError(
                f"{what} gave one worker {other:,} samples and another {total:,}. Each keeps every "
                "n-th sample, so some were lost or repeated. Workers cannot share an open file, "
                f"and a source may not drop samples at random. {_REOPEN}"
            )

    def _with_epoch(self, items: Any, worker_pass: WorkerPass) -> Any:
        """`items`, at this pass's epoch if that is to be forwarded."""
        if self._forward_epoch:
            _check_takes_epoch(items)
            if worker_pass.token and _is_streaming_table(items):
                # Its epoch is in shared memory, and two workers that set it at once add it twice.
                items = copy.deepcopy(items)
            items.set_epoch(worker_pass.epoch or 0)
        if not worker_pass.worker and (warning := self._why_order_repeats(items, worker_pass)):
            warnings.warn(warning, stacklevel=2)
        return items

    def _why_order_repeats(self, items: Any, worker_pass: WorkerPass) -> str | None:
        number, epoch, is_repeat = worker_pass.number, worker_pass.epoch, worker_pass.is_repeat
        if self._forward_epoch and is_repeat and epoch == number:
            return (
                f"The source repeats epoch {epoch}, because the loader's workers have the same "
                "seeds as in the last pass. Call stream.set_epoch(epoch) before each pass."
            )
        if self._forward_epoch and epoch is None and number:
            return (
                "The source repeats epoch 0. With several ranks its epoch never advances by "
                "itself: call stream.set_epoch(epoch) before each pass."
            )
        is_later = bool(number or epoch or is_repeat)
        if self._forward_epoch is None and is_later and hasattr(items, "set_epoch"):
            return (
                "The source has set_epoch, and the stream does not call it, so the source may "
                "repeat its order. Pass forward_epoch=True to give it the stream's epoch, or "
                "forward_epoch=False if you set that yourself."
            )
        return None

    def _check_table(self, items: Any, worker: int) -> None:
        """A streaming table must be split between the ranks once: by its owner, or here."""
        rank, ranks = self.place()
        nodes = node_count(items) if ranks > 1 and _is_streaming_table(items) else None
        if rank is not None and nodes and nodes > 1:
            raise ValueError(
                "The table was split by split_dataset_by_node, and the stream would split it "
                f"again, which loses all but 1 in {ranks} samples. Pass shard=False, and no rank "
                "or world_size."
            )
        if rank is None and nodes == 0 and not worker and not accelerate.is_dealing():
            warnings.warn(
                "With shard=False, a streaming table splits itself between workers but not between "
                f"ranks. Unless each has a table of its own, all {ranks} ranks get the same "
                "samples. Split it first: "
                "table = datasets.distributed.split_dataset_by_node(table, rank, world_size).",
                stacklevel=2,
            )

    def _producer(self) -> Any:
        return self._source if self._reader is None else self._reader

    def _is_container(self) -> bool:
        """Whether the source holds its samples, as a list does, and so cannot split itself."""
        source = self._source
        is_indexed = hasattr(source, "__getitem__") or isinstance(source, set | frozenset)
        if self._reader is not None or isinstance(source, IterableDataset):
            return False
        if not is_indexed or not isinstance(source, Sized) or asks_for_worker(source):
            return False
        return len(source) >= self._size  # or else a worker_init_fn has split it

    def _check(self, workers: int) -> None:
        if self._shard and self.place().world_size > 1:
            refuse_second_sharding("stream", _UNPREPARED)
        if isinstance(self._source, Iterator):
            # One with an __iter__ of its own may rewind there, and so serve each new worker.
            is_spent = self._spent or (self.passes.spend() and not names_used_by(self._source))
            # Forked copies of an iterator may share one file offset.
            if is_spent or workers > 1:
                raise ValueError(
                    f"The source is a {type(self._source).__name__}, which only one process can "
                    "read, once. Pass the function that makes it, without calling it."
                )
            self._spent = True
        names = names_used_by(self._producer())
        if workers > 1 and self._shard is None and {"get_worker_info", "num_workers"} <= names:
            raise ValueError(
                "The source calls get_worker_info(), so it may split itself between workers. "
                f"Say which holds:\n{_ADVICE}"
            )

    def __getstate__(self) -> dict[str, Any]:
        source = self._source
        if isinstance(source, set | frozenset) and not all(map(has_fixed_hash, source)):
            source = list(in_one_order(source, must_agree=False))
        return {**vars(self), "_source": source}


def is_iterable(source: Any) -> bool:
    """Whether `iter` would take it, as it does anything with `__getitem__`."""
    return isinstance(source, Iterable) or hasattr(source, "__getitem__")


def asks_for_worker(source: Any) -> bool:
    """Whether this function, or this iterable's `__iter__`, calls `get_worker_info`."""
    return "get_worker_info" in names_used_by(source)


def _check_source(source: Any, reader: Any, interleave: int) -> None:
    if isinstance(source, str | bytes | os.PathLike):
        raise TypeError(
            "The source is a single path. Pass a list of files and a function that yields one "
            "file's samples: source=[path], reader=read."
        )
    if not is_iterable(source) and (reader is not None or not callable(source)):
        raise TypeError(
            "The source must be an iterable, a function that returns one, or a list of files "
            f"with reader=. It is a {type(source).__name__}."
        )
    if reader is not None and not callable(reader):
        raise TypeError(f"reader must be a function of one file, not {reader!r}.")
    if check_int("interleave", interleave) > 1 and reader is None:
        raise ValueError(
            f"interleave={interleave} takes samples from several files in turn, so it needs a list "
            "of files and reader=. To mix streaming tables, use datasets.interleave_datasets."
        )


def _is_streaming_table(source: Any) -> bool:
    return inherits(type(source), "datasets", "IterableDataset")


def _size(source: Any) -> int:
    is_sized = isinstance(source, Sized) and not isinstance(source, IterableDataset)
    return len(source) if is_sized else 0


def _check_takes_epoch(source: Any) -> None:
    if not hasattr(source, "set_epoch"):
        raise TypeError(
            f"forward_epoch=True calls set_epoch on the source, or on the reader if there is one, "
            f"and a {type(source).__name__} has no such method. Leave forward_epoch out."
        )
