"""`Feed`: from a trainer's dataset, collator and arguments to the options of a loader."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset

from padcollate.fields.column import shape_of
from padcollate.frameworks.private import private
from padcollate.huggingface.trainer import settings
from padcollate.huggingface.transformers_collate import TransformersCollate
from padcollate.loading.loader import Loader, ranks_of
from padcollate.loading.make_loader import make_loader
from padcollate.loading.measuring import measure_fields
from padcollate.streams.datasets import BucketStream, PackingStream, Stream
from padcollate.structure.kinds import Sample, inherits

# The endings of the fields that a collator pads, in a batch and in a sample.
_PADDED = ("input_ids", "input_values")
_TOKENIZED = (*_PADDED, "prompt_ids", "chosen_ids", "rejected_ids")
_STREAM_OPTIONS = (*settings.LIMITS, "rows", "multiple_of", "boundaries", "oversized", "shard")


class Feed:
    """One dataset of a trainer, with the collator that reads it."""

    def __init__(
        self, trainer: Any, dataset: Any, batching: Mapping[str, Any], *, evaluates: bool = False
    ) -> None:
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
        columns = self._model_columns()
        if isinstance(self.collate, TransformersCollate):
            # trl has made the labels, by the masks or, if it was told so, against them.
            checks_masks = not settings.is_from(trainer, "trl")
            self.collate = self.collate._for_trainer(trainer.model, columns, checks_masks)
            columns = self.collate._columns
        elif columns is not None:
            self.collate = private(trainer, "_get_collator_with_removed_columns")(self.collate)
        if columns is not None:
            self._leave_out_all_but(columns)
        # A sample that was packed beforehand cannot be padded.
        is_ours = isinstance(self.collate, TransformersCollate)
        if evaluates and is_ours and self.joins_samples() and "position_ids" not in self._first:
            self.collate._pad_instead()

    def training_loader(self) -> Loader:
        args, dataset = self.trainer.args, self.dataset
        options = {"seed": self.seed, **self.batching}
        if "capacity" not in options:
            options.setdefault("drop_last", args.dataloader_drop_last)
        if not isinstance(dataset, Stream):
            dataset, options = self._limited(options)
        loader = make_loader(
            dataset,
            self.collate,
            persistent_workers=args.dataloader_persistent_workers,
            **self.reading(),
            **options,
        )
        self.trainer.accelerator.prepare(loader)
        if not self.is_iterable:
            ranks_of(loader).fills = False  # or unshuffled batches would be filled with copies
        return loader

    @property
    def seed(self) -> int:
        args = self.trainer.args
        return int(args.seed if args.data_seed is None else args.data_seed)

    def reading(self) -> dict[str, Any]:
        """The options of a DataLoader. Its own generator leaves the model's draws alone."""
        args = self.trainer.args
        return self._workers() | {
            "pin_memory": args.dataloader_pin_memory and args.device.type != "cpu",
            "prefetch_factor": args.dataloader_prefetch_factor,
            "generator": torch.Generator().manual_seed(self.seed),
        }

    def joins_samples(self) -> bool:
        """Whether the collator puts several samples in one row."""
        if isinstance(self.collate, TransformersCollate):
            return self.collate._setup.padding_free
        if "input_ids" not in self._first:
            return False
        one, two = (self.collate([dict(self._first) for _ in range(n)]) for n in (1, 2))
        rows = [len(batch.get("input_ids", ())) for batch in (one, two)]
        return 0 < rows[0] == rows[1]

    def evaluation_lengths(self) -> NDArray[Any] | None:
        """None if the lengths in `batching` can only be those of the training samples."""
        lengths = self.batching.get("lengths", "input_ids")
        if not isinstance(lengths, str):
            return self._measured(_each(lengths)) if callable(lengths) else None
        if lengths == "input_ids":
            return self._collated_lengths()
        if lengths.partition(".")[0] not in self._first:
            return None
        return measure_fields(self.dataset, [lengths], self._workers())[lengths]

    @functools.cached_property
    def _first(self) -> Mapping[str, Any]:
        """The first sample, if it is a dict."""
        if isinstance(self.dataset, Stream):
            return {}
        if self.is_iterable:
            sample = next(iter(self.dataset), None)
        else:
            sample = self.dataset[0] if len(self.dataset) else None
        return sample if isinstance(sample, Mapping) else {}

    def _workers(self) -> dict[str, Any]:
        args = self.trainer.args
        context = getattr(args, "dataloader_multiprocessing_context", None)
        return {"num_workers": args.dataloader_num_workers, "multiprocessing_context": context}

    def _model_columns(self) -> list[str] | None:
        """Those that the trainer would keep, or None for all."""
        trainer = self.trainer
        if not trainer.args.remove_unused_columns or settings.is_from(
            trainer, "sentence_transformers"
        ):
            return None
        private(trainer, "_set_signature_columns_if_needed")()
        return list(private(trainer, "_signature_columns"))

    def _leave_out_all_but(self, columns: Any) -> None:
        """The collator ignores the others, but a table would still read and decode them."""
        table = self.dataset
        if not inherits(type(table), "datasets", "Dataset") or table.format["type"] == "custom":
            return
        named = [self.batching.get(option) for option in ("lengths", "groups", "distinct")]
        named += list(named[0].values()) if isinstance(named[0], Mapping) else []
        named.append(self.trainer.args.length_column_name)
        if any(map(callable, named)):
            return
        kept = {*columns, *(name.partition(".")[0] for name in named if isinstance(name, str))}
        if not kept.isdisjoint(table.column_names):
            self.dataset = table.select_columns([n for n in table.column_names if n in kept])

    def _limited(self, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The dataset and options for `make_loader`, with the defaults for limit and lengths."""
        trainer = self.trainer
        counts_tokens = bool(options.get("budget") or options.get("capacity"))
        if not counts_tokens and not options.get("batch_size"):
            options["batch_size"] = private(trainer, "_train_batch_size")
        if options.get("capacity") and not self.joins_samples():
            raise ValueError(
                "capacity packs samples of any length together, and this collator pads them to the "
                "longest. Use budget in its place, or TransformersCollate(..., padding_free=True)."
            )
        if self.is_iterable:
            needs_stream = counts_tokens or options.get("lengths") is not None
            if needs_stream:
                return self._as_stream(options)
            return (self.dataset, options)
        return self._with_lengths(options, counts_tokens)

    def _with_lengths(
        self, options: dict[str, Any], counts_tokens: bool
    ) -> tuple[Any, dict[str, Any]]:
        """The same for a map-style dataset, whose limit has been settled."""
        trainer = self.trainer
        is_sequential = settings.is_sequential(trainer.args)
        options.setdefault("shuffle", not is_sequential)
        may_bucket = self.batching and self._tokenized() and not is_sequential
        if settings.groups_by_length(trainer.args) and not counts_tokens:
            may_bucket = True
            if trainer.args.length_column_name in self._first:
                options.setdefault("lengths", trainer.args.length_column_name)
        if "lengths" not in options and (counts_tokens or may_bucket):
            options["lengths"] = self._only_padded_field() or self._collated_lengths()
            if not isinstance(options["lengths"], str) and "capacity" not in options:
                options.setdefault("multiple_of", 1)  # they are rounded already
        elif callable(options.get("lengths")):
            options["lengths"] = self._measured(_each(options["lengths"]))
        return self.dataset, options

    def _as_stream(self, options: dict[str, Any]) -> tuple[Stream, dict[str, Any]]:
        limits = {key: options.pop(key) for key in _STREAM_OPTIONS if key in options}
        length = options.pop("lengths", None) or self._only_padded_field()
        if length is None:
            length = functools.partial(_cells_of_one, self.collate)
        elif isinstance(length, str):
            if isinstance(self.collate, TransformersCollate) and length.endswith(_PADDED):
                limits = self.collate._row_rounding() | limits
            length = functools.partial(_length_of, length)
        kind = PackingStream if "capacity" in limits else BucketStream
        return kind(self.dataset, length, **limits), options

    def _tokenized(self) -> list[str]:
        return [key for key in self._first if str(key).endswith(_TOKENIZED)]

    def _only_padded_field(self) -> str | None:
        """Its own length will do if the collator is padcollate's, whose rounding is known."""
        if not isinstance(self.collate, TransformersCollate):
            return None
        columns = self.collate._columns
        keys = [key for key in self._tokenized() if columns is None or key in columns]
        keys = [key for key in keys if key != "decoder_input_ids"]
        if len(keys) == 1 and shape_of(self._first[keys[0]])[:-1] in ([], [1]):
            return keys[0]
        return None

    def _collated_lengths(self) -> NDArray[Any]:
        """Of samples whose tokens have the same lengths, only one is collated."""
        cells = functools.partial(_cells, self.collate)
        if not (keys := self._tokenized()):
            return self._measured(cells)
        sizes = np.column_stack(list(measure_fields(self.dataset, keys, self._workers()).values()))
        _, firsts, kinds = np.unique(sizes, axis=0, return_index=True, return_inverse=True)
        return self._measured(cells, firsts.tolist())[kinds.reshape(-1)]

    def _measured(self, length: Callable[[list[Sample]], Any], indices: Any = None) -> NDArray[Any]:
        """`length` is given a batch of each sample alone."""
        batches = [[index] for index in indices or range(len(self.dataset))]
        options: dict[str, Any] = {"generator": torch.Generator(), "batch_sampler": batches}
        options |= self._workers()
        return np.array(list(make_loader(self.dataset, length, **options)))


def _cells(collate: Any, samples: list[Sample]) -> int:
    """Each field counts as the largest, so that all together fit a budget however they vary."""
    batch = collate(samples)
    keys = [key for key in batch if str(key).endswith(_PADDED) and key != "decoder_input_ids"]
    if not keys:
        raise ValueError(
            f"The collator gives {list(batch)!r:.200}, and none is input_ids to count for the "
            'budget. Add "lengths" to batching: a field\'s name, or a function of a sample.'
        )
    return len(keys) * max(int(batch[key].numel()) for key in keys)


def _cells_of_one(collate: Any, sample: Sample) -> int:
    return _cells(collate, [dict(sample)])


def _length_of(field: str, sample: Sample) -> Any:
    value = sample[field]
    if isinstance(value, str):
        return len(value)
    return max(shape_of(value), default=value)


def _each(length: Callable[[Sample], Any]) -> Callable[[list[Sample]], Any]:
    return functools.partial(_of_only_sample, length)


def _of_only_sample(length: Callable[[Sample], Any], samples: list[Sample]) -> Any:
    return length(samples[0])
