"""Bucket and pack data that does not fit in memory."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from padcollate._util.checks import check_choice, check_int
from padcollate.collate import PackRows
from padcollate.frameworks import torchdata
from padcollate.sampling.lengths import Oversized
from padcollate.sampling.packing import PackingLimits
from padcollate.sampling.ranks import LoaderRanks, refuse_second_sharding
from padcollate.sampling.sizes import BucketLimits
from padcollate.streams.batchers import Batches, Buffer, bucketed, packed
from padcollate.streams.iterator import StreamIterator
from padcollate.streams.old_states import ReplayedIterator
from padcollate.streams.passes import Passes
from padcollate.streams.reading import Recipe
from padcollate.streams.source import Source
from padcollate.streams.splitting import split_into_rows
from padcollate.structure.kinds import Sample

Samples = Iterable[Any] | Callable[[], Iterable[Any]]


class Stream(IterableDataset[list[Any]]):
    """What `BucketStream` and `PackingStream` share: all but how a buffer becomes batches."""

    def __init__(
        self,
        source: Source,
        length_fn: Callable[[Sample], float],
        batcher: Callable[[Buffer], Batches],
        limits: dict[str, Any],
        ranks: LoaderRanks,
        *,
        buffer_size: int,
        shuffle: bool,
        seed: int,
        interleave: int | None,
    ) -> None:
        if not callable(length_fn):
            raise TypeError(f"length_fn must be a function of one sample, not {length_fn!r}.")
        check_choice("shuffle", shuffle, (False, True))
        if interleave is not None:
            interleave = check_int("interleave", interleave)
        if interleave not in (None, 1) and not source.has_files:
            raise ValueError(
                f"interleave={interleave} takes samples from several files in turn, so it needs a "
                "list of files and reader=. To mix streaming tables, use "
                "datasets.interleave_datasets."
            )
        self.recipe = Recipe(
            source=source,
            length_fn=length_fn,
            batcher=batcher,
            limits=limits,
            buffer_size=check_int("buffer_size", buffer_size),
            shuffle=bool(shuffle),
            seed=check_int("seed", seed, least=0),
            interleave=interleave,
            ranks=ranks,
            passes=Passes(),
        )

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, from which counting goes on."""
        self.recipe.passes.choose(epoch)
        if self.recipe.shuffle:
            self.recipe.source.set_epoch(epoch)

    def __iter__(self) -> Iterator[list[Any]]:
        self._refuse_second_sharding()
        if torchdata.is_restoring_by_replay():
            return ReplayedIterator(StreamIterator(self.recipe, is_old=True))
        return StreamIterator(self.recipe)

    def __getstate__(self) -> dict[str, Any]:
        # A worker that is not forked cannot see who has started it.
        self._refuse_second_sharding()
        return vars(self)

    def _refuse_second_sharding(self) -> None:
        if not self.recipe.source.is_own and self.recipe.ranks.place().world_size > 1:
            refuse_second_sharding("stream", "Prepare the loader from make_loader instead.")


def _ranks(shard: bool | None, rank: int | None, world_size: int | None) -> LoaderRanks:
    """A source that splits itself is read on all the ranks too."""
    check_choice("shard", shard, (None, True, False))
    return LoaderRanks(shard or None, rank, world_size)


class BucketStream(Stream):
    """Batch a stream by length. Give it to `make_loader`.

    >>> sorted(BucketStream(["a", "bbbb", "ccc"], len, budget=4))
    [['a'], ['bbbb'], ['ccc']]

    Args:
        source: An iterable, or a function that returns one. With `reader`, a list of files.
        length_fn: Gives one sample's length.
        buffer_size: The samples that one worker batches together. It also reads up to a fortieth
            of that ahead in each open file, and at least 16 samples.
        shuffle: False is for evaluation. Every pass has the same batches, and none is repeated to
            fill a step.
        shard: False if each rank has a source of its own, or one that splits itself. True also
            shards before there is a process group, by torchrun's `RANK` and `WORLD_SIZE`.
        reader: Yields one file's samples. Workers and ranks then read different files. With fewer
            files than workers, those that share a file take its samples in turn.
        forward_epoch: Whether to call the source's or the reader's `set_epoch`. By default the
            stream does if there is one, unless its `epoch` shows that you have called it.
        interleave: How many of its files a worker keeps open, so that batches mix them. By default
            4, or 1 without `shuffle`. A worker mixes only its own files, and opens the next only
            when one ends.
        rank, world_size: This process's place in a data-parallel group that is not the whole job.

    The other options are those of `BucketBatchSampler`.

    **How a source is shared out**

    - A streaming `datasets` table deals its shards to the workers of all ranks. With fewer shards
      than ranks, ranks share a shard and each makes all of its rows. A table that
      `split_dataset_by_node` has split stays as it is.
    - `skip`, `take` and `with_indices` would choose other rows from a share of a table, so one
      worker of each rank reads all of such a table. If its epoch could change that choice, as
      after `shuffle().skip(n)`, its `set_epoch` is called only with `forward_epoch=True`.
    - A WebDataset pipeline splits itself, if it has `split_by_worker` and, on several ranks,
      `split_by_node`, with no shuffle before those but `detshuffle`.
    - With `shard=False`, files and containers such as lists are this rank's own, and are shared
      out between its workers. Any other source must then split itself between the workers too.
    - Every reader of any other source reads all of it, and keeps every n-th sample. Inside it,
      `get_worker_info()` returns None. A set is sorted first.

    Readers that share a source or a file must find the same first 16 samples in it, and at its end
    the same checksum of their number and order. With `shard=False` they must find different first
    samples. Anything else is an error, and so is a source that is empty after it has given samples.
    A plain `DataLoader` compares ranks only inside `even_steps`.

    While the source is read, the global generators of torch, NumPy and `random` are seeded from
    the epoch, the file, and a base seed that is drawn from torch's generator. So a
    source may shuffle or augment with those. Any generator of its own must be seeded by the epoch.
    The pieces of a source that splits itself draw alike until their first sample, so that they can
    shuffle one list of files, and apart after that.

    **Resuming**

    A state holds no samples, so those that are still to come are read again. The samples that are
    passed on the way are neither measured nor collated.

    - A file that has been begun is read from its start, and one that is finished is not opened.
    - A source with `state_dict` and `load_state_dict`, such as a streaming table, is read from
      shortly before the first sample that is needed. Its state must be JSON of at most 100 kB, and
      is loaded into a copy. If that fails, or gives other samples, it is read from its start.
    - Any other source is read from its start. So is a table after `shuffle()`, because its state
      leaves out its shuffle buffer, and a source that draws from the global generators.

    The source must give the same samples in the same order for the same epoch, which it should
    take from `set_epoch`. Other first samples are an error, and so are other file names or sizes,
    though the folder that holds all the files may move.

    Under torchdata's `StatefulDataLoader` a stream resumes at the exact batch, given the same
    workers, ranks and limits. Each rank has its own state there. Another rank's works until one of
    its workers has run out, by reading the epoch again up to the same count of batches.
    """

    def __init__(
        self,
        source: Samples,
        length_fn: Callable[[Sample], float],
        *,
        budget: float | None = None,
        batch_size: int | None = None,
        buffer_size: int = 10_000,
        shuffle: bool = True,
        seed: int = 0,
        shard: bool | None = None,
        reader: Callable[[Any], Iterable[Any]] | None = None,
        multiple_of: int | None = None,
        boundaries: Iterable[float] | None = None,
        oversized: Oversized = "error",
        forward_epoch: bool | None = None,
        interleave: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        limits = BucketLimits(
            budget, batch_size, multiple_of=multiple_of, boundaries=boundaries, oversized=oversized
        )
        super().__init__(
            Source(source, reader, is_own=shard is False, forward_epoch=forward_epoch),
            length_fn,
            partial(bucketed, limits),
            {"stream": "bucket", **dataclasses.asdict(limits)},
            _ranks(shard, rank, world_size),
            buffer_size=buffer_size,
            shuffle=shuffle,
            seed=seed,
            interleave=interleave,
        )


class PackingStream(Stream):
    """Choose batches from a stream that fill `rows` rows of `capacity`.

    >>> [sum(map(len, batch)) for batch in PackingStream(["ab", "c", "de", "f"], len, 3)]
    [3, 3]

    `split=True` fills every row but each worker's last, by cutting samples across rows. Each piece
    is a sample of its own. Fields whose first axis has the sample's length throughout the buffer
    are cut alike, and the others, text included, are copied to each piece.

    The other options are those of `BucketStream` and `PackingBatchSampler`.
    """

    def __init__(
        self,
        source: Samples,
        length_fn: Callable[[Sample], float],
        capacity: float,
        *,
        rows: int = 1,
        buffer_size: int = 10_000,
        shuffle: bool = True,
        seed: int = 0,
        shard: bool | None = None,
        reader: Callable[[Any], Iterable[Any]] | None = None,
        oversized: Oversized = "error",
        forward_epoch: bool | None = None,
        split: bool = False,
        interleave: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._limits = PackingLimits(capacity, rows, oversized)
        check_choice("split", split, (False, True))
        if split:
            check_int("With split=True, capacity", self._limits.capacity)
            if oversized != "error":
                raise ValueError("With split=True no sample is too long. Leave oversized out.")
        super().__init__(
            Source(source, reader, is_own=shard is False, forward_epoch=forward_epoch),
            length_fn,
            partial(split_into_rows if split else packed, self._limits),
            {"stream": "packing", **dataclasses.asdict(self._limits), "split": bool(split)},
            _ranks(shard, rank, world_size),
            buffer_size=buffer_size,
            shuffle=shuffle,
            seed=seed,
            interleave=interleave,
        )

    def rule(self, **options: Any) -> PackRows:
        """The `PackRows` that lays these batches out."""
        return self._limits.rule(options)
