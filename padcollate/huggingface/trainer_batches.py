"""A trainer's batches: from its dataset, collator and arguments to its two kinds of loader."""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset

from padcollate.fields.column import shape_of
from padcollate.frameworks.accelerate import PassStatus
from padcollate.frameworks.private import private
from padcollate.huggingface.transformers_collate import TransformersCollate
from padcollate.loading.loader import Loader, progress_of, ranks_of
from padcollate.loading.make_loader import make_loader
from padcollate.loading.measuring import measure_fields
from padcollate.loading.meeting import meeting_for
from padcollate.sampling.ranks import Place
from padcollate.streams.datasets import BucketStream, PackingStream, Stream
from padcollate.structure.kinds import Sample, inherits

# Each rank's samples in each step.
Steps = list[list[Sequence[int]]]

LIMITS = ("batch_size", "budget", "capacity")
# The endings of the fields that a collator pads, in a batch and in a sample.
_PADDED = ("input_ids", "input_values")
_TOKENIZED = (*_PADDED, "prompt_ids", "chosen_ids", "rejected_ids")
_STREAM_OPTIONS = (*LIMITS, "rows", "multiple_of", "boundaries", "oversized", "shard")
_SAME_DATA = "Give every process the whole evaluation dataset. The trainer shares it out."


def is_from(trainer: Any, library: str) -> bool:
    return any(base.__module__.partition(".")[0] == library for base in type(trainer).__mro__)


class Feed:
    """One dataset of a trainer, with the collator that reads it."""

    def __init__(self, trainer: Any, dataset: Any, batching: Mapping[str, Any]) -> None:
        if isinstance(dataset, Mapping):
            raise TypeError(
                f"TrainerMixin takes one dataset, and this has several: {list(dataset)!r:.200}. "
                "Choose one, or join them with datasets.concatenate_datasets."
            )
        self.trainer = trainer
        self.dataset = dataset
        self.batching = batching
        self.collate = trainer.data_collator
        self.is_iterable = isinstance(dataset, IterableDataset)
        args = trainer.args
        self._seed = int(args.seed if args.data_seed is None else args.data_seed)
        self._workers = {
            "num_workers": args.dataloader_num_workers,
            "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
        }
        # The columns that the trainer would keep, or None for all.
        columns = None
        if args.remove_unused_columns and not is_from(trainer, "sentence_transformers"):
            private(trainer, "_set_signature_columns_if_needed")()
            columns = private(trainer, "_signature_columns")
        if isinstance(self.collate, TransformersCollate):
            # trl has made the labels, by the masks or, if it was told so, against them.
            checks_masks = not is_from(trainer, "trl")
            self.collate = self.collate._for_trainer(trainer.model, columns, checks_masks)
            columns = self.collate._columns
        elif columns is not None:
            self.collate = private(trainer, "_get_collator_with_removed_columns")(self.collate)
        if columns is not None:
            self._leave_out_all_but(columns)

    def training_loader(self) -> Loader:
        args, dataset = self.trainer.args, self.dataset
        options = {"seed": self._seed, **self.batching}
        if "capacity" not in options:
            options.setdefault("drop_last", args.dataloader_drop_last)
        if not isinstance(dataset, Stream):
            self._choose_limit(options)
            if not self.is_iterable:
                self._choose_order(options)
            elif any(options.get(key) is not None for key in ("budget", "capacity", "lengths")):
                dataset = self._as_stream(options)
        options["persistent_workers"] = args.dataloader_persistent_workers
        loader = self.loader(dataset, **options)
        self.trainer.accelerator.prepare(loader)
        if not self.is_iterable:
            ranks_of(loader).fills = False  # or unshuffled batches would be filled with copies
        return loader

    def loader(self, dataset: Any, **options: Any) -> Loader:
        """It reads as the arguments say. Its own generator leaves the model's draws alone."""
        args = self.trainer.args
        return make_loader(
            dataset,
            self.collate,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            prefetch_factor=args.dataloader_prefetch_factor,
            generator=torch.Generator().manual_seed(self._seed),
            **self._workers,
            **options,
        )

    def joins_samples(self) -> bool:
        """Whether the collator puts several samples in one row."""
        if isinstance(self.collate, TransformersCollate):
            return self.collate._setup.padding_free
        if "input_ids" not in self.first:
            return False
        one, two = (self.collate([dict(self.first) for _ in range(n)]) for n in (1, 2))
        rows = [len(batch.get("input_ids", ())) for batch in (one, two)]
        return 0 < rows[0] == rows[1]

    def evaluation_limit(self) -> tuple[NDArray[Any] | None, float]:
        """The lengths, unless they can only be the training samples', and the budget for them."""
        budget = self.batching.get("budget") or self.batching.get("capacity")
        name = self.batching.get("lengths", "input_ids")
        if not isinstance(budget, int | float) or not isinstance(name, str) or not self.first:
            return None, 0
        budget *= self.batching.get("rows", 1)
        if name == "input_ids":
            return self._collated_lengths(), budget
        if name.partition(".")[0] not in self.first:
            return None, 0
        return measure_fields(self.dataset, [name], self._workers)[name], budget

    @functools.cached_property
    def first(self) -> Mapping[str, Any]:
        """The first sample, if it is a dict."""
        if isinstance(self.dataset, Stream):
            return {}
        if self.is_iterable:
            sample = next(iter(self.dataset), None)
        else:
            sample = self.dataset[0] if len(self.dataset) else None
        if isinstance(sample, Mapping):
            return sample
        return {}

    def _leave_out_all_but(self, columns: Collection[str]) -> None:
        """The collator ignores the others, but a table would still read and decode them."""
        table = self.dataset
        if not inherits(type(table), "datasets", "Dataset") or table.format["type"] == "custom":
            return
        named = [self.batching.get(option) for option in ("lengths", "groups", "distinct")]
        if isinstance(named[0], Mapping):
            named += named[0].values()
        named.append(self.trainer.args.length_column_name)
        kept = {*columns, *(name.partition(".")[0] for name in named if isinstance(name, str))}
        if not kept.isdisjoint(table.column_names):
            self.dataset = table.select_columns([n for n in table.column_names if n in kept])

    def _choose_limit(self, options: dict[str, Any]) -> None:
        if not any(options.get(key) for key in LIMITS):
            options["batch_size"] = private(self.trainer, "_train_batch_size")
        if options.get("capacity") and not self.joins_samples():
            raise ValueError(
                "capacity packs samples of any length together, and this collator pads them to the "
                "longest. Use budget in its place, or TransformersCollate(..., padding_free=True)."
            )

    def _choose_order(self, options: dict[str, Any]) -> None:
        """Add the defaults for `shuffle` and `lengths`."""
        args = self.trainer.args
        is_sequential = args.train_sampling_strategy == "sequential"
        options.setdefault("shuffle", not is_sequential)
        counts_tokens = options.get("budget") or options.get("capacity")
        is_grouped = args.train_sampling_strategy in ("group_by_length", "batch_rebalance")
        if is_grouped and not counts_tokens and args.length_column_name in self.first:
            options.setdefault("lengths", args.length_column_name)
        may_bucket = self.batching and self._tokenized() and not is_sequential
        if "lengths" not in options and (counts_tokens or is_grouped or may_bucket):
            options["lengths"] = self._only_padded_field() or self._collated_lengths()
            if not isinstance(options["lengths"], str) and "capacity" not in options:
                options.setdefault("multiple_of", 1)  # they are rounded already

    def _as_stream(self, options: dict[str, Any]) -> Stream:
        """It takes the options that are a stream's own out of `options`."""
        limits = {key: options.pop(key) for key in _STREAM_OPTIONS if key in options}
        length = options.pop("lengths", None) or self._only_padded_field()
        if length is None:
            length = functools.partial(_cells_of_one, self.collate)
        elif isinstance(length, str):
            if isinstance(self.collate, TransformersCollate) and length.endswith(_PADDED):
                limits = self.collate._row_rounding() | limits
            length = functools.partial(_length_of, length)
        kind = PackingStream if "capacity" in limits else BucketStream
        return kind(self.dataset, length, **limits)

    def _tokenized(self) -> list[str]:
        return [key for key in self.first if str(key).endswith(_TOKENIZED)]

    def _only_padded_field(self) -> str | None:
        """Its own length will do if the collator is padcollate's, whose rounding is known."""
        if not isinstance(self.collate, TransformersCollate):
            return None
        columns = self.collate._columns
        keys = [key for key in self._tokenized() if columns is None or key in columns]
        keys = [key for key in keys if key != "decoder_input_ids"]
        if len(keys) == 1 and shape_of(self.first[keys[0]])[:-1] in ([], [1]):
            return keys[0]
        return None

    def _collated_lengths(self) -> NDArray[Any]:
        """Collate each sample alone. Of those whose tokens have the same lengths, one will do."""
        firsts = kinds = np.arange(len(self.dataset))
        if keys := self._tokenized():
            sizes = np.column_stack([*measure_fields(self.dataset, keys, self._workers).values()])
            _, firsts, kinds = np.unique(sizes, axis=0, return_index=True, return_inverse=True)
        cells = make_loader(
            self.dataset,
            functools.partial(_cells, self.collate),
            batch_sampler=firsts[:, None].tolist(),
            generator=torch.Generator(),
            **self._workers,
        )
        return np.array(list(cells))[kinds.reshape(-1)]


def _cells(collate: Any, samples: list[Sample]) -> int:
    """Each field counts as the largest, so that all together fit a budget however they vary."""
    batch = collate(samples)
    keys = [key for key in batch if str(key).endswith(_PADDED) and key != "decoder_input_ids"]
    if not keys:
        raise ValueError(
            f"The collator gives {list(batch)!r:.200}, and none is input_ids to count for the "
            'budget. Add "lengths" to batching: the name of a field, or a list.'
        )
    return len(keys) * max(int(batch[key].numel()) for key in keys)


def _cells_of_one(collate: Any, sample: Sample) -> int:
    return _cells(collate, [dict(sample)])


def _length_of(field: str, sample: Sample) -> Any:
    value = sample[field]
    if isinstance(value, str):
        return len(value)
    return max(shape_of(value), default=value)


class EvaluationLoader:
    """This process's batches. If it has none for the last step, it takes a copy of another's.

    They are not bucketed. So outputs of any shape, and metrics that are summed batch by batch, need
    no putting back in order.
    """

    # The samples in the latest batch, or 0 for a copy.
    samples = 0
    # What Accelerate reads: whether that batch is the last, and the rows to keep of its step.
    is_over = False
    remainder = -1

    def __init__(self, feed: Feed) -> None:
        self.dataset = feed.dataset
        accelerator = feed.trainer.accelerator
        self._place = Place(accelerator.process_index, accelerator.num_processes)
        most = feed.trainer.args.eval_batch_size
        # A sample that was packed beforehand cannot be padded.
        is_ours = isinstance(feed.collate, TransformersCollate)
        if is_ours and feed.joins_samples() and "position_ids" not in feed.first:
            feed.collate._pad_instead()
        if feed.is_iterable:
            self._steps = None
            size = None if isinstance(self.dataset, Stream) else most
            self._loader = feed.loader(self.dataset, batch_size=size, shuffle=False)
            accelerator.prepare(self._loader)
            ranks_of(self._loader).fills = True
        else:
            most = 1 if feed.joins_samples() else most  # so that each has a row of outputs
            self._steps = _apart(feed, self._place, most) or _in_order(feed, self._place, most)
            own = [list(step[accelerator.process_index] or step[0]) for step in self._steps]
            self._loader = feed.loader(self.dataset, batch_sampler=own)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        if self._steps is None:
            return self._of_stream()
        return self._of_steps(self._steps)

    def _of_stream(self) -> Iterator[Any]:
        for batch in self._loader:
            self.samples = progress_of(self._loader).reading.position.samples
            yield batch

    def _of_steps(self, steps: Steps) -> Iterator[Any]:
        if meeting := meeting_for(self._place):
            facts = {"the number of samples": len(self.dataset), "the steps": len(steps)}
            meeting.agree(facts, advice=_SAME_DATA)
        status = PassStatus(self)
        try:
            for step, batch in zip(steps, self._loader):
                self.samples = len(step[self._place.rank or 0])
                self.is_over = step is steps[-1]
                self.remainder = -1 if all(step) else sum(map(len, step))
                yield batch
        finally:
            status.close()


def _apart(feed: Feed, place: Place, most: int) -> Steps:
    """For in-batch negatives, whose loss depends on which samples meet. It has no outputs."""
    keys = {name: feed.batching[name] for name in ("distinct", "groups") if name in feed.batching}
    if not keys or not is_from(feed.trainer, "sentence_transformers"):
        return []
    if not all(isinstance(column, str) for column in keys.values()):
        raise ValueError(f"Evaluation needs {min(keys)!r} too, so give it as a column's name.")
    lengths, budget = feed.evaluation_limit()
    if lengths is not None:
        keys |= {"lengths": lengths, "budget": budget, "oversized": "alone"}
    loader = make_loader(feed.dataset, feed.collate, batch_size=most, **keys)
    ranks_of(loader).assign(*place, fills=True)
    planned = progress_of(loader).schedule.steps(0)
    return [[planned.plan.batch(n) if n >= 0 else [] for n in step] for step in planned.numbers]


def _in_order(feed: Feed, place: Place, most: int) -> Steps:
    """Runs of samples. Ranks have equal rows, as losses that gather need."""
    samples, ranks = len(feed.dataset), place.world_size
    lengths, budget = feed.evaluation_limit()
    steps: Steps = []
    start = 0
    while start < samples:
        rows = max(1, min(most, (samples - start) // ranks))
        while lengths is not None and rows > 1:
            if rows * np.prod(lengths[start : start + rows * ranks].max(0)) <= budget:
                break
            rows -= 1
        starts = range(start, start + rows * ranks, rows)
        steps.append([range(first, min(first + rows, samples)) for first in starts])
        start += rows * ranks
    return steps
