"""Read one worker's share of a stream's source."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from padcollate._torch_compat import hidden_worker
from padcollate.sampling.plan import Random
from padcollate.sampling.ranks import Ranks

_ADVICE = (
    "  shard=True   split the source between ranks and workers\n"
    "  shard=False  the source already splits itself"
)


class Source:
    """A share depends on the rank and worker alone, so disagreeing on the epoch loses nothing."""

    def __init__(
        self, source: Any, reader: Callable[[Any], Iterable[Any]] | None, shard: bool | None
    ) -> None:
        if isinstance(source, str | bytes | os.PathLike):
            raise TypeError(
                "The source is a single path. Pass a list of files and a function that yields one "
                "file's samples: source=[path], reader=read."
            )
        iterable = is_iterable(source)
        if not iterable and (reader is not None or not callable(source)):
            raise TypeError(
                "The source must be an iterable, a function that returns one, or a list of files "
                f"with reader=. It is a {type(source).__name__}."
            )
        if reader is not None:
            if not callable(reader):
                raise TypeError(f"reader must be a function of one file, not {reader!r}.")
            # Each process may order a set, or a folder's listing, in its own way.
            source = source if isinstance(source, list | tuple) else sorted(source)
        self._source = source
        self._is_function = not iterable
        self._reader = reader
        self._shard = shard
        self._ranks = Ranks(shard, advice=_ADVICE)
        self._spent = False

    def rank(self) -> int:
        return self._ranks.place().rank or 0

    def unsplit(self) -> contextlib.AbstractContextManager[None]:
        """Within this, `get_worker_info()` returns None, unless the source is to split itself.

        Otherwise a dataset that splits itself from inside some wrapper would be split twice.
        """
        return contextlib.nullcontext() if self._shard is False else hidden_worker()

    def read(self, random: Random, worker: int, workers: int) -> Iterator[Any]:
        self._check(workers)
        rank, ranks = self._ranks.place()
        if self._shard is False or rank is None:
            share, shares = 0, 1
        else:
            share, shares = worker * ranks + rank, workers * ranks
        if self._reader is None:
            items = self._source() if self._is_function else self._source
            yield from islice(items, share, None, shares)
        elif len(self._source) >= shares:
            files = self._source[share::shares]
            for number in random.permutation(len(files)):
                yield from self._reader(files[number])
        elif self._source:
            # Too few files to go round: those who share one take its samples in turn.
            turn, number = divmod(share, len(self._source))
            readers = len(range(number, shares, len(self._source)))
            yield from islice(self._reader(self._source[number]), turn, None, readers)

    def _check(self, workers: int) -> None:
        if isinstance(self._source, Iterator):
            # Forked copies of an iterator may share one file offset.
            if self._spent or workers > 1:
                raise ValueError(
                    f"The source is a {type(self._source).__name__}, which only one process can "
                    "read, once. Pass the function that makes it, without calling it."
                )
            self._spent = True
        if workers > 1 and self._shard is None and asks_for_worker(self._reader or self._source):
            raise ValueError(
                "The source calls get_worker_info(), so it may split itself between workers. "
                f"Say which holds:\n{_ADVICE}"
            )


def is_iterable(source: Any) -> bool:
    """Whether `iter` would take it, as it does anything with `__getitem__`."""
    return isinstance(source, Iterable) or hasattr(source, "__getitem__")


def asks_for_worker(source: Any) -> bool:
    """Whether this function, or this iterable's `__iter__`, calls `get_worker_info`."""
    code = getattr(getattr(source, "__iter__", source), "__code__", None)
    return code is not None and "get_worker_info" in code.co_names
