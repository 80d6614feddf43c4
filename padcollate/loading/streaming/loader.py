"""The `Loader` of a stream, or of any other iterable dataset."""

import copy
import math
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple, NoReturn

from torch.utils.data import DataLoader

from padcollate._compat.datasets_private import shuffle_seeds
from padcollate._util.checks import check_int
from padcollate.frameworks import accelerate, lightning
from padcollate.loading.iterator import Reader
from padcollate.loading.loader import Loader
from padcollate.loading.progress import BaseSeed
from padcollate.loading.streaming import positions
from padcollate.loading.streaming.iterator import StreamLoaderIterator
from padcollate.loading.streaming.positions import Position, SavedPosition, StreamProgress
from padcollate.sampling.ranks import LoaderRanks
from padcollate.streams.datasets import Stream
from padcollate.streams.even import EvenLoader
from padcollate.streams.exchange import place_in
from padcollate.streams.passes import Passes
from padcollate.streams.reading import Recipe, Seat
from padcollate.streams.source import Source, is_table


class StreamStats(NamedTuple):
    """What is known of a stream's epoch before its end."""

    # Over all the readers' first buffers.
    mean_batch_size: float


class StreamLoader(Loader, EvenLoader):
    """The `Loader` of an iterable dataset. `Loader`'s docstring says how it differs."""

    _progress: StreamProgress = None  # type: ignore[assignment]
    # The process group that `even_steps` was given.
    _group: Any = None

    def __init__(
        self, dataset: Any, *, recipe: Recipe, trains: bool | None, **options: Any
    ) -> None:
        """To predict, Lightning builds a second loader from the first one's public attributes."""
        drop_last = options.pop("drop_last", False)
        DataLoader.__init__(self, dataset, **options)
        self.recipe = recipe
        # Whether its last step is filled with copies. None does that while gradients are on.
        self.trains = trains
        self._reader = Reader()
        self._progress = StreamProgress(self.recipe.passes, BaseSeed(self.generator))
        # DataLoader refuses to have these set.
        vars(self).update(sampler=self._progress, drop_last=drop_last)

    def state_dict(self) -> dict[str, Any]:
        progress = self._progress
        running = self._pass_to_save()
        base_seed = progress.base_seed.value
        latest = running or (None if progress.is_chosen else progress.latest)
        if latest is not None and (trained := latest.trained()):
            return positions.saved(trained, latest.settings, base_seed)
        if running is not None:
            return positions.saved(running.position, running.settings, base_seed)
        if (loaded := progress.upcoming()) is not None:
            return loaded.state(base_seed)
        settings = positions.settings_of(self.recipe, self._seat())
        return positions.saved(Position(progress.epoch, 0), settings, base_seed)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        loaded = SavedPosition(state, self.recipe, self._seat())
        self._progress.go_on_from(loaded, loaded.base_seed)

    def restore_order(self, outputs: Any) -> NoReturn:
        raise TypeError(
            "restore_order needs a map-style dataset. Give each of a stream's samples an id, and "
            "keep that with its output."
        )

    def stats(self, field: str | None = None) -> Any:
        if self._progress.mean_batch_size is None:
            raise ValueError("A stream's batches are not known yet. Call stats() inside the loop.")
        return StreamStats(self._progress.mean_batch_size)

    def __iter__(self) -> Any:
        return StreamLoaderIterator(self)

    def __len__(self) -> int:
        """As for torch's DataLoader, a plain dataset's own `len()` gives an estimate."""
        # Lightning would end each epoch at that estimate.
        if not isinstance(self.dataset, Sized) or lightning.is_calling():
            raise TypeError("A stream's loader has no len().")
        seat, count = self._seat(), len(self.dataset)
        is_shared = self._is_prepared or accelerate.processes() == 1
        ranks = seat.ranks if is_shared and not self.recipe.source.is_own else 1
        readers = ranks * max(1, seat.workers)
        sizes = [len(range(n, count, readers)) / self.recipe.buffer_size for n in range(readers)]
        whole: Any = math.floor if self.drop_last else math.ceil
        return int(whole(sum(map(whole, sizes)) / ranks))

    @property
    def _ranks(self) -> LoaderRanks:
        return self.recipe.ranks

    @property
    def _shuffles(self) -> bool:
        return self.trains is not False

    def _shares_ranks(self) -> bool:
        """An evaluation of each rank's own source needs no other rank, unless it is gathered."""
        is_alone = self.recipe.source.is_own and self.trains is False
        return not self._ranks.is_whole and not (is_alone and not self._is_prepared)

    def _seat(self) -> Seat:
        rank, ranks = self._ranks.place() if self._shares_ranks() else (0, 1)
        if self._group is not None and self.recipe.source.is_own:
            rank, ranks = place_in(self._group)
        return Seat(rank or 0, ranks, 0, self.num_workers)

    def _with_even_steps(self, drop_last: bool, group: Any) -> "StreamLoader":
        even = copy.copy(self)
        vars(even).update(trains=True, _group=group, drop_last=drop_last or self.drop_last)
        return even


def stream_loader(
    dataset: Any, ranks: LoaderRanks, shuffle: bool | None, seed: int, options: dict[str, Any]
) -> StreamLoader:
    """`options` are those of `DataLoader`."""
    if isinstance(dataset, Stream):
        recipe = dataset.recipe
        if shuffle not in (None, recipe.shuffle):  # its passes are not the stream's epochs
            recipe = recipe._replace(shuffle=bool(shuffle), passes=Passes())
        if ranks.is_default:
            ranks = copy.copy(recipe.ranks)
        recipe = recipe._replace(seed=seed or recipe.seed, ranks=ranks)
        shuffle = recipe.shuffle
    else:
        batch_size = check_int("batch_size", options["batch_size"])
        # In any epoch but the first, a table would reorder its shards.
        keeps_order = shuffle is False or (is_table(dataset) and not shuffle_seeds(dataset))
        forward_epoch = False if keeps_order else None
        source = Source(dataset, is_own=ranks.is_whole, forward_epoch=forward_epoch)
        limits = {"stream": "plain", "batch_size": batch_size, "drop_last": options["drop_last"]}
        if ranks.is_whole:
            ranks = LoaderRanks(None)
        recipe = Recipe(source, _one, None, limits, batch_size, True, seed, None, ranks, Passes())
    return StreamLoader(dataset, recipe=recipe, trains=shuffle, **options)


def _one(sample: Any) -> int:
    return 1
