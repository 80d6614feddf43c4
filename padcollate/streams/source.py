"""A stream's source: how it can be shared out, and what tells it from another."""

import hashlib
import json
import os
import sys
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import torch
from torch.utils.data import IterableDataset

from padcollate._compat import datasets_private
from padcollate._util.checks import check_choice
from padcollate.streams.passes import shared
from padcollate.streams.shares import SourceLayout, packed, unpacked
from padcollate.structure.kinds import inherits

START_ANEW = "leave the state out, and start an epoch with set_epoch."
# Kept on a source, which may outlive its loader, to tell our calls of `set_epoch` from others.
_GIVEN_EPOCH = "_padcollate_epoch"


class Source:
    """An iterable, a function that returns one, or a list of files with their reader."""

    def __init__(
        self,
        source: Any,
        reader: Callable[[Any], Iterable[Any]] | None = None,
        *,
        is_own: bool,
        forward_epoch: bool | None = None,
    ) -> None:
        """With `is_own`, each rank has a source of its own, or one that splits itself."""
        _check_source(source, reader)
        check_choice("forward_epoch", forward_epoch, (None, True, False))
        if reader is not None and not isinstance(source, list | tuple):
            source = sorted(source)  # each process may list a folder in its own way
        self.data = in_one_order(source)
        self.reader = reader
        # What has the `set_epoch`, if anything does.
        self._producer = self.data if reader is None else reader
        self.is_own = is_own
        self.forward_epoch = forward_epoch
        if forward_epoch and is_iterable(source):
            _check_takes_epoch(self._producer)
        # For each file, whether it has given samples in any process.
        self._was_read = shared(torch.zeros(len(source) if self.has_files else 1, device="cpu"))

    @property
    def has_files(self) -> bool:
        return self.reader is not None

    @property
    def is_table(self) -> bool:
        return is_table(self.data)

    @property
    def is_container(self) -> bool:
        """Whether it holds its samples, as a list does, and so cannot split itself."""
        is_indexed = hasattr(self.data, "__getitem__") and isinstance(self.data, Sized)
        return is_indexed and not self.has_files and not isinstance(self.data, IterableDataset)

    def layout(self, rank: int, ranks: int, workers: int) -> SourceLayout:
        """Who splits the source in an epoch that these readers begin."""
        if _is_one_shot(self.data) and workers > 1:
            raise _read_twice(self.data)
        if self.is_table:
            return self._table_layout(rank, ranks, workers)
        splits_by_node = ranks == 1 or _has_stage(self.data, "split_by_node")
        if splits_by_node and _has_stage(self.data, "split_by_worker"):
            return SourceLayout(rank, workers, 0)
        if not self.is_own:
            return SourceLayout(None, 0, 0)
        return SourceLayout(rank, 0 if self.has_files or self.is_container else workers, 0)

    def splits_itself(self, layout: SourceLayout) -> bool:
        """Whether that is the work of the user's own code."""
        is_known = self.has_files or self.is_container or self.is_table
        return layout.owner is not None and not is_known

    def epoch_for(self, epoch: int) -> int:
        """The epoch for the source's `set_epoch`: one that the program has given it, or this."""
        own = _own_epoch(self._producer)
        is_programs = own not in (0, getattr(self._producer, _GIVEN_EPOCH, 0))
        if is_programs and not self.forward_epoch:
            return own
        return epoch

    def is_shared(self, ranks: int) -> bool:
        """Whether so many ranks must all have the same source."""
        return self.layout(0, ranks, 0).owner is None

    def file_count(self, layout: SourceLayout) -> int:
        if self.has_files:
            return len(self.data)
        return max(1, layout.workers) * max(1, layout.nodes)

    def set_epoch(self, epoch: int) -> None:
        # Only a table's copies are read, and a function gives the epoch to what it returns.
        if not self.is_table and hasattr(self._producer, "set_epoch"):
            self.give_epoch(self._producer, epoch)

    def give_epoch(self, items: Any, epoch: int | None) -> None:
        """Call `set_epoch` on the reader, or on what the source has given, if that is safe."""
        if self.forward_epoch:
            _check_takes_epoch(items)
        if epoch is None or self.forward_epoch is False or not hasattr(items, "set_epoch"):
            return
        is_unasked_table = is_table(items) and not self.forward_epoch
        if is_unasked_table and datasets_private.rows_depend_on_epoch(items):
            if epoch != items.epoch and datasets_private.shuffle_seeds(items):
                warnings.warn(
                    "This table repeats its order, since in another epoch skip, take or "
                    "with_indices would choose other rows. Call shuffle() after skip and take, and "
                    "leave with_indices out.",
                    stacklevel=2,
                )
            return
        if _own_epoch(items) != epoch and hasattr(items, "__dict__"):
            vars(items)[_GIVEN_EPOCH] = epoch
        items.set_epoch(epoch)

    def check_not_spent(self, file: int, is_empty: bool) -> None:
        """For each time that a file is read from its start."""
        if self._was_read[file] and _is_one_shot(self.data):
            raise _read_twice(self.data)
        if self._was_read[file] and is_empty:
            raise ValueError(
                f"{self.name(file)} is empty now, and has given samples before. An open file or a "
                "generator can be read only once, by one process. Pass a function that opens it "
                "anew on each call."
            )
        self._was_read[file] = not is_empty

    def name(self, file: int) -> str:
        if self.has_files:
            return f"The file {self.data[file]!r:.200}"
        return "The source"

    def first_bytes(self, file: int) -> int | None:
        """A checksum of a file's start, if it is on a disk."""
        if not self.has_files or _size(self.data[file]) is None:
            return None
        with open(self.data[file], "rb") as opened:
            return zlib.crc32(opened.read(4096))

    def identity(self) -> dict[str, Any]:
        """What the numbers of its files depend on. All the files may move to another folder."""
        files = order = None
        if self.has_files:
            whole = [os.fsdecode(path) for path in self.data if _is_path(path)]
            # Not commonpath, which refuses relative paths beside absolute ones, and rewrites URLs.
            folder = os.path.commonprefix(whole).rfind(os.sep) + 1  # noqa: RUF071
            names = os.fsencode("\0".join(path[folder:] for path in whole))
            files = f"{len(self.data)}:{hashlib.sha256(names).hexdigest()[:16]}"
        if self.is_table:
            order = zlib.crc32(repr(datasets_private.shuffle_seeds(self.data)).encode())
        return {"files": files, "the seed of the table's shuffle()": order}

    def sizes(self) -> str:
        """Those of the files that are on a disk, for a saved state."""
        return packed(json.dumps(list(map(_size, self.data if self.has_files else []))).encode())

    def check_sizes(self, saved: Any) -> None:
        """A file may have gone, since one that is finished is not needed."""
        for file, size in enumerate(json.loads(unpacked(saved))):
            if size is not None and _size(self.data[file]) not in (None, size):
                raise ValueError(
                    f"{self.name(file)} has changed since the state was saved, when it had "
                    f"{size:,} bytes. Put it back, or {START_ANEW}"
                )

    def _table_layout(self, rank: int, ranks: int, workers: int) -> SourceLayout:
        nodes = datasets_private.node_count(self.data)
        counts_rows = datasets_private.counts_rows(self.data)
        if counts_rows:
            workers = 0
        if nodes == ranks:
            return SourceLayout(None, workers, nodes)
        if self.is_own or (nodes and ranks == 1):
            return SourceLayout(rank, workers, 0)
        if nodes > 1:
            raise ValueError(
                f"The table was split between {nodes} nodes, and there are {ranks} ranks. Leave "
                "split_dataset_by_node out, or give the stream the same rank and world_size."
            )
        # It deals its shards to as many workers as it is shown, so it is shown those of all ranks.
        pieces = min(self.data.n_shards, ranks * max(1, workers))
        return SourceLayout(None, 0 if pieces == 1 or counts_rows else pieces, 1)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        shared(self._was_read)


def is_iterable(source: Any) -> bool:
    """Whether `iter` would take it, as it does anything with `__getitem__`."""
    return isinstance(source, Iterable) or hasattr(source, "__getitem__")


def is_table(source: Any) -> bool:
    return inherits(type(source), "datasets", "IterableDataset")


def _has_stage(source: Any, name: str) -> bool:
    """Whether it is a WebDataset pipeline with this splitter, and no random stage before that."""
    if not inherits(type(source), "webdataset", "DataPipeline"):
        return False
    wds = sys.modules["webdataset"]
    for stage in source.pipeline[1:]:
        if stage is getattr(wds, name):
            return True
        is_splitter = stage in (wds.split_by_node, wds.split_by_worker, wds.single_node_only)
        if not is_splitter and not isinstance(stage, wds.detshuffle):
            break
    return False


def _own_epoch(source: Any) -> int:
    """What a source's `set_epoch` has stored, under either of its usual names."""
    epoch = getattr(source, "epoch", getattr(source, "_epoch", 0))
    if type(epoch) is int:
        return max(0, epoch)
    return 0


def _is_one_shot(source: Any) -> bool:
    return isinstance(source, Iterator) and not isinstance(source, IterableDataset)


def _read_twice(source: Any) -> ValueError:
    return ValueError(
        f"The source is a {type(source).__name__}, which only one process can read, once. Pass "
        "the function that makes it, without calling it."
    )


def in_one_order(items: Any) -> Any:
    """A set's order depends on hashes, which differ between processes."""
    if not isinstance(items, set | frozenset):
        return items
    try:
        return sorted(items)
    except TypeError:
        raise TypeError("The source is a set that cannot be sorted. Pass a list.") from None


def _is_path(file: Any) -> bool:
    return isinstance(file, str | bytes | os.PathLike)


def _size(file: Any) -> int | None:
    if _is_path(file) and os.path.isfile(file):
        return os.path.getsize(file)
    return None


def _check_source(source: Any, reader: Any) -> None:
    if _is_path(source):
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


def _check_takes_epoch(source: Any) -> None:
    if not hasattr(source, "set_epoch"):
        raise TypeError(
            f"forward_epoch=True calls set_epoch on the source, or on the reader if there is one, "
            f"and a {type(source).__name__} has no such method. Leave forward_epoch out."
        )
