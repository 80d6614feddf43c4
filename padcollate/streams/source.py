"""A stream's source: how it is shared out and opened, and what tells it from another."""

import contextlib
import copy
import hashlib
import os
import sys
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sized
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from padcollate._compat import datasets_private
from padcollate._compat.torch_private import replaced_worker
from padcollate._util.checks import check_choice
from padcollate._util.generators import hashed
from padcollate.streams.fingerprints import content_digest
from padcollate.streams.passes import shared
from padcollate.streams.shares import SourceLayout
from padcollate.structure.kinds import Sample, inherits

START_ANEW = "leave the state out, and start an epoch with set_epoch."
# Kept on a source, which may outlive its loader, to tell our calls of `set_epoch` from others.
_GIVEN_EPOCH = "_padcollate_epoch"


class Source:
    """An iterable, a function that returns one, or a list of files with their reader."""

    def __init__(
        self,
        source: Any,
        length_fn: Callable[[Sample], float],
        reader: Callable[[Any], Iterable[Any]] | None = None,
        *,
        is_own: bool,
        forward_epoch: bool | None,
    ) -> None:
        """With `is_own`, each rank has a source of its own, or one that splits itself."""
        _check_source(source, length_fn, reader)
        check_choice("forward_epoch", forward_epoch, (None, True, False))
        self.has_files = reader is not None
        if self.has_files and not isinstance(source, list | tuple):
            source = sorted(source)  # each process may list a folder in its own way
        self.data = _in_one_order(source)
        self.length_fn = length_fn
        self._reader = reader
        # What has the `set_epoch`, if anything does.
        self._producer = reader if self.has_files else self.data
        self.is_own = is_own
        self.forward_epoch = forward_epoch
        self.is_table = is_table(self.data)
        # One that holds its samples, as a list does, cannot split itself.
        is_indexed = hasattr(self.data, "__getitem__") and isinstance(self.data, Sized)
        is_dataset = isinstance(self.data, IterableDataset)
        self.is_container = is_indexed and not is_dataset and not self.has_files
        self._is_one_shot = isinstance(self.data, Iterator) and not is_dataset
        # For each file, whether it has given samples in any process.
        self._was_read = shared(torch.zeros(len(source) if self.has_files else 1, device="cpu"))

    def layout(self, rank: int, ranks: int, workers: int) -> SourceLayout:
        """Who splits the source in an epoch that these readers begin."""
        if self._is_one_shot and workers > 1:
            raise self._read_twice_error()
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

    def is_shared(self, ranks: int) -> bool:
        """Whether so many ranks must all have the same source."""
        return self.layout(0, ranks, 0).owner is None

    def file_count(self, layout: SourceLayout) -> int:
        if self.has_files:
            return len(self.data)
        return max(1, layout.workers) * max(1, layout.nodes)

    def samples(self, layout: SourceLayout, file: int, state: Any) -> Any:
        """One file's samples, from a state of the source's own if that is not None."""
        if self._reader is not None:
            self._give_epoch(self._reader, layout.epoch)
            items: Any = self._reader(self.data[file])
        else:
            items = self._piece(layout, file)
            self._give_epoch(items, layout.epoch)
        if state is not None:
            # On a copy, since it may be wrong, or the source may start every later pass from it.
            items = datasets_private.copied(items) if is_table(items) else copy.deepcopy(items)
            items.load_state_dict(state)
        return _in_one_order(items)

    def shown_worker(
        self, layout: SourceLayout, file: int
    ) -> contextlib.AbstractContextManager[None]:
        """The context to read a file in. A source that we split must not split itself as well."""
        if not layout.workers:
            return replaced_worker(None)
        if layout.seed is None:
            return contextlib.nullcontext()
        worker = file // max(1, layout.nodes)
        dataset = getattr(get_worker_info(), "dataset", self.data)
        facts = {"id": worker, "num_workers": layout.workers, "seed": layout.seed + worker}
        return replaced_worker(SimpleNamespace(dataset=dataset, **facts))

    def epoch_for(self, epoch: int) -> int:
        """The epoch for the source's `set_epoch`: one that the program has given it, or this."""
        own = _own_epoch(self._producer)
        is_programs = own not in (0, getattr(self._producer, _GIVEN_EPOCH, 0))
        return own if is_programs and not self.forward_epoch else epoch

    def set_epoch(self, epoch: int) -> None:
        # Only a table's copies are read, and a function gives the epoch to what it returns.
        if not self.is_table and hasattr(self._producer, "set_epoch"):
            self._give_epoch(self._producer, epoch)

    def check_not_spent(self, file: int, is_empty: bool) -> None:
        """For each time that a file is read from its start."""
        if self._was_read[file] and (self._is_one_shot or is_empty):
            raise self._read_twice_error(file)
        self._was_read[file] = not is_empty

    def name(self, file: int) -> str:
        if self.has_files:
            return f"The file {self.data[file]!r:.200}"
        return "The source"

    def head(self, file: int, first: list[Sample]) -> str:
        """A digest of a file and its first samples, by which a resume knows that it is the same."""
        if not (self.has_files and _is_path(self.data[file]) and os.path.isfile(self.data[file])):
            return content_digest(first)
        with open(self.data[file], "rb") as opened:
            on_disk = os.path.getsize(self.data[file]), zlib.crc32(opened.read(4096))
        # The samples may hold the path of a file that has moved. Lengths that vary show the order.
        lengths = [float(self.length_fn(sample)) for sample in first]
        return hashed(on_disk, lengths if len(set(lengths)) > 2 else content_digest(first)).hex()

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

    def _table_layout(self, rank: int, ranks: int, workers: int) -> SourceLayout:
        nodes = datasets_private.node_count(self.data)
        counts_rows = datasets_private.counts_rows(self.data)
        workers = 0 if counts_rows else workers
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

    def _piece(self, layout: SourceLayout, file: int) -> Any:
        """What stands for this file in a source that is no list of files."""
        items = self.data if is_iterable(self.data) else self.data()
        if not is_table(items):
            # One reader may have several of its pieces open.
            return copy.copy(items) if layout.workers > 1 and items is self.data else items
        if layout.nodes:
            return datasets_private.as_node(items, file % layout.nodes, layout.nodes)
        if layout.owner is None and not layout.is_old and datasets_private.node_count(items) > 1:
            raise ValueError(
                "The function gave a table that split_dataset_by_node has split, and the stream "
                "would split it again. Pass the table itself, or shard=False."
            )
        return datasets_private.copied(items)

    def _give_epoch(self, items: Any, epoch: int | None) -> None:
        """Call `set_epoch` on the reader, or on what the source has given, if that is safe."""
        if self.forward_epoch and not hasattr(items, "set_epoch"):
            raise TypeError(
                "forward_epoch=True calls set_epoch on the source, or on the reader if there is "
                f"one, and a {type(items).__name__} has no such method. Leave forward_epoch out."
            )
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

    def _read_twice_error(self, file: int = 0) -> ValueError:
        return ValueError(
            f"{self.name(file)} gives its samples only once, to one process, as an open file or a "
            "generator does. Pass a function that makes it anew each time, without calling it."
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        shared(self._was_read)


def changed_error(what: str) -> ValueError:
    return ValueError(
        f"{what} gives other samples than when the state was saved. To resume, a source must give "
        "the same samples in the same order for the same epoch. Put it back as it was, seed any "
        "generator of its own, and let it keep nothing from one pass to the next, such as a list "
        f"that it shuffles in place. Or {START_ANEW}"
    )


def is_iterable(source: Any) -> bool:
    """Whether `iter` would take it, as it does anything with `__getitem__`."""
    return isinstance(source, Iterable) or hasattr(source, "__getitem__")


def is_table(source: Any) -> bool:
    return inherits(type(source), "datasets", "IterableDataset")


def can_restore_itself(items: Any) -> bool:
    """The state of a table leaves its shuffle buffer out, and an iterator could not start again."""
    is_stateful = hasattr(items, "state_dict") and hasattr(items, "load_state_dict")
    if not is_stateful or isinstance(items, Iterator):
        return False
    return not (is_table(items) and datasets_private.shuffle_seeds(items))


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
    return max(0, epoch) if type(epoch) is int else 0


def _in_one_order(items: Any) -> Any:
    """A set's order depends on hashes, which differ between processes."""
    if not isinstance(items, set | frozenset):
        return items
    try:
        return sorted(items)
    except TypeError:
        raise TypeError("The source is a set that cannot be sorted. Pass a list.") from None


def _is_path(file: Any) -> bool:
    return isinstance(file, str | bytes | os.PathLike)


def _check_source(source: Any, length_fn: Any, reader: Any) -> None:
    is_function = callable(source) and reader is None
    if _is_path(source) or not (is_iterable(source) or is_function):
        raise TypeError(
            "The source must be an iterable, a function that returns one, or a list of files with "
            "a function that yields one file's samples: source=[path], reader=read. It is a "
            f"{type(source).__name__}."
        )
    if not callable(length_fn):
        raise TypeError(f"length_fn must be a function of one sample, not {length_fn!r}.")
    if reader is not None and not callable(reader):
        raise TypeError(f"reader must be a function of one file, not {reader!r}.")
