"""Say where a sample came from: its batch position, dataset index and file."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.data import Subset

from padcollate._compat.callers import current_fetch
from padcollate._util.formatting import printable, shortened
from padcollate.structure.kinds import Sample

_IN_ORDER = ("padcollate.", "datasets.", "torch.")


def describe_sample(samples: Sequence[Sample], position: int) -> str:
    facts = []
    index = _dataset_index(samples, position)
    if index is not None:
        facts.append(f"dataset index {shortened(printable(str(index)), 80)}")
    file = file_of(samples[position])
    if file is not None:
        facts.append(printable(shortened(file, 300)))
    name = f"batch position {position}"
    if facts:
        return f"{name} ({', '.join(facts)})"
    return name


def file_of(sample: Sample) -> str | None:
    """The sample's `path` entry, if it has one."""
    if type(sample) is not dict and not isinstance(sample, Mapping):
        return None
    # Not get(), since some mappings create an entry when asked for a missing key.
    if "path" in sample:
        path = sample["path"]
        if isinstance(path, (str, os.PathLike)):
            return os.fsdecode(path)
    return None


def _dataset_index(samples: Sequence[Sample], position: int) -> Any:
    """The index from the DataLoader's fetcher, further up the stack, if it is certain.

    torch does not pass indices to a collate function. Carrying them in a wrapper would replace
    `loader.dataset` and cost time on every batch, and this runs only when there is an error.
    """
    fetch = current_fetch()
    if fetch is None or not fetch.is_direct or not reads_in_order(fetch.dataset):
        return None
    sample = samples[position]
    matches = [i for i, fetched in enumerate(fetch.samples) if fetched is sample]
    if len(matches) > 1 and len(samples) == len(fetch.samples) and position in matches:
        matches = [position]
    if len(matches) == 1:
        return fetch.indices[matches[0]]
    return None


def are_rebuilt(samples: Sequence[Sample]) -> bool:
    """Whether a user's function has made these from the samples that a DataLoader read."""
    fetch = current_fetch()
    return fetch is not None and not set(map(id, samples)) <= set(map(id, fetch.samples))


def reads_in_order(dataset: Any) -> bool:
    """Whether samples come in index order. A user's `__getitems__` may sort them, as for HDF5."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    reader = getattr(dataset, "__getitems__", None)
    return not reader or str(getattr(reader, "__module__", "")).startswith(_IN_ORDER)
