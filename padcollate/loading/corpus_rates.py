"""The sample rate of a dataset of recordings, which its batches do not hold."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from padcollate._util.generators import KeptGenerators
from padcollate.collate.collator import may_draw
from padcollate.loading.measuring import is_corpus
from padcollate.structure.rates import rates_as_read


def batch_rate(loader: Any) -> int | None:
    """The rate of the waveforms in every batch, if that is certain.

    A `map` or a transform may resample, so one item is read to see. That is done in a worker if the
    loader has any, since the user's function may work only there.
    """
    listed = set(_listed_rates(loader.dataset))
    # A collate function that draws nothing has only the plain rules, which do not resample.
    if len(listed) != 1 or None in listed or may_draw(loader.collate_fn):
        return None
    probe = DataLoader(
        loader.dataset,
        collate_fn=rates_as_read,
        num_workers=min(1, loader.num_workers),
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        generator=torch.Generator(),
        sampler=[0],
    )
    # If that item cannot be read, its own batch will say so.
    with KeptGenerators(), contextlib.suppress(Exception):
        if list(probe) == [listed]:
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
