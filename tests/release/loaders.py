"""The loaders whose states are on record. A sample is its own index, or holds it."""

import itertools
import json

import datasets
import torch

import padcollate as pc
from tests.release.objects import LENGTHS, ROWS, STREAMS, Resumable


class Plain(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(120))


def table():
    rows = datasets.Dataset.from_dict({"ids": ROWS}).to_iterable_dataset(num_shards=6)
    return pc.BucketStream(rows, length_of_row, budget=300, buffer_size=10)


def length_of_row(row):
    return len(row["ids"])


def files():
    parts = [ROWS[start : start + 20] for start in range(0, 120, 20)]
    return pc.PackingStream(parts, len, 128, reader=iter, buffer_size=8, interleave=2)


BUCKETS = {"lengths": LENGTHS, "shuffle": True, "budget": 300}
# How to make each dataset, and the loader's options.
LOADERS = {
    "in order": (lambda: range(120), {"batch_size": 7}),
    "shuffled": (lambda: range(120), {"batch_size": 7, "shuffle": True}),
    "without a remainder": (
        lambda: range(120),
        {"batch_size": 7, "shuffle": True, "drop_last": True},
    ),
    "bucketed": (lambda: range(120), BUCKETS),
    "weighted": (lambda: range(120), BUCKETS | {"weights": LENGTHS, "samples_per_epoch": 150}),
    "packed": (lambda: range(120), {"lengths": LENGTHS, "shuffle": True, "capacity": 128}),
    "stream": (STREAMS["bucket"], {}),
    "split stream": (lambda: pc.PackingStream(ROWS, len, 64, buffer_size=5, split=True), {}),
    "stream of files": (files, {}),
    "stream of a table": (table, {}),
    "stream of a source with a state": (
        lambda: pc.BucketStream(Resumable(90), len, budget=30, buffer_size=10),
        {},
    ),
    "plain iterable": (Plain, {"batch_size": 7}),
}


def make(name, workers=0):
    dataset, options = LOADERS[name]
    return pc.make_loader(dataset(), list, num_workers=workers, **options)


def contents(batches):
    """Every number in these batches, sorted. A split stream's samples may be cut anywhere."""
    samples = [sample for batch in batches for sample in batch]
    samples = [sample["ids"] if isinstance(sample, dict) else sample for sample in samples]
    return sorted(n for sample in samples for n in torch.tensor(sample).flatten().tolist())


def state_and_rest(rank, name, workers):
    """This rank's state after two steps of epoch 1, and what the rest of that epoch holds."""
    loader = make(name, workers)
    loader.set_epoch(1)
    batches = (batch for step in pc.accumulate(loader) for batch, weight in step if weight)
    list(itertools.islice(batches, 2))
    return json.loads(json.dumps(loader.state_dict())), contents(batches)
