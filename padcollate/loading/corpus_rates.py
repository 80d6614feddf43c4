"""The sample rate of a dataset of recordings, which its batches do not hold."""

import contextlib
from collections.abc import Iterable
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from padcollate._util.generators import KeptGenerators
from padcollate.collate.collator import may_draw
from padcollate.loading.measuring import is_corpus
from padcollate.loading.sample_shapes import WORKER_OPTIONS, probe
from padcollate.structure.rates import rates_as_read


def batch_rate(loader: Any) -> int | None:
    """The rate of the waveforms in every batch, if that is certain.

    A `map` or a transform may resample, so one item is read to see.
    """
    # A collate function that draws nothing has only the plain rules, which do not resample.
    if may_draw(loader.collate_fn):
        return None
    listed = set(_listed_rates(loader.dataset))
    if len(listed) != 1 or None in listed:
        return None
    workers = {name: getattr(loader, name) for name in WORKER_OPTIONS}
    # If that item cannot be read, its own batch will say so.
    with KeptGenerators(), contextlib.suppress(Exception):
        if probe(loader.dataset, [0], rates_as_read, workers) == [listed]:
            return listed.pop()
    return None


def _listed_rates(dataset: Any) -> Iterable[int | None]:
    """One for each innermost dataset, which is None if that is no corpus."""
    if isinstance(dataset, Subset):
        return _listed_rates(dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        return [rate for part in dataset.datasets for rate in _listed_rates(part)]
    if not is_corpus(dataset):
        return [None]
    if len(dataset):
        return [dataset.listed_item(0)["sample_rate"]]
    return []
