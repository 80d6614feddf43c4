import csv
import itertools
import tracemalloc

import datasets
import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import padcollate as pc
from tests.oracles import loading_error


def rows():
    return ([index] * (1 + index * 7 % 23) for index in range(300))


def ids(batches):
    return sorted(row[0] for batch in batches for row in batch)


def load(stream, workers, **options):
    return DataLoader(stream, batch_size=None, num_workers=workers, collate_fn=list, **options)


@given(st.lists(st.integers(0, 20), max_size=60), st.integers(1, 30))
def test_nothing_is_lost_limits_hold_and_the_buffer_is_bounded(lengths, buffer_size):
    pulled = 0

    def source():
        nonlocal pulled
        for pulled, length in enumerate(lengths, 1):
            yield pulled - 1, length

    for stream, fits in (
        (
            pc.BucketStream(
                source, lambda s: s[1], budget=40, batch_size=5, buffer_size=buffer_size
            ),
            lambda sizes: len(sizes) <= 5 and len(sizes) * max(sizes) <= 40,
        ),
        (
            pc.PackingStream(source, lambda s: s[1], 20, buffer_size=buffer_size),
            lambda sizes: sum(sizes) <= 20,
        ),
    ):
        seen = []
        for batch in stream:
            assert pulled - len(seen) <= buffer_size + 16  # what it has read ahead
            assert fits([length for _, length in batch])
            seen += batch
        assert sorted(seen) == list(enumerate(lengths))


def test_batches_are_full_until_the_end():
    assert [len(b) for b in pc.BucketStream(rows, len, batch_size=10, buffer_size=64)] == [10] * 30
    stream = pc.PackingStream(rows, len, 50, rows=2, buffer_size=64)
    packed = list(DataLoader(stream, batch_size=None, collate_fn=stream.rule()))
    assert torch.cat([batch.segment_ids for batch in packed]).bool().float().mean() > 0.95


@pytest.mark.parametrize(("split", "workers"), [(None, 2), (None, 0), (False, 0), (True, 0)])
def test_without_shuffle_every_pass_has_the_same_batches(split, workers):
    files = [list(rows())[start::5] for start in range(5)]
    options = {"reader": iter, "buffer_size": 40, "shuffle": False}
    stream = pc.BucketStream(files, len, budget=99, **options)
    if split is not None:
        stream = pc.PackingStream(files, len, 50, split=split, **options)
    first, second = list(load(stream, workers)), list(load(stream, workers))
    assert first == second
    assert sorted(n for batch in first for row in batch for n in row) == [*itertools.chain(*rows())]


def test_an_endless_stream_starts():
    assert len(next(iter(pc.BucketStream(lambda: itertools.repeat("a"), len, batch_size=4)))) == 4


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (rows, {"workers": 0}),
        pytest.param(list(rows()), {"workers": 3}, marks=pytest.mark.fork),
        (rows, {"workers": 2, "persistent_workers": True}),
    ],
)
def test_workers_share_out_the_samples_and_each_epoch_is_new(source, options):
    stream = pc.BucketStream(source, len, budget=100, buffer_size=50)
    loader = load(stream, **options)
    first, second = list(loader), list(loader)
    assert ids(first) == ids(second) == list(range(300))
    assert first != second
    stream.set_epoch(0)
    assert list(loader) == first


def read(path):
    with open(path, newline="") as file:
        for index, count in csv.reader(file):
            yield [int(index)] * int(count)


@pytest.mark.fork
@pytest.mark.parametrize(("files", "workers"), [(7, 3), (2, 3), (1, 2)])
def test_each_row_of_some_csv_files_comes_once_and_bucketed(tmp_path, files, workers):
    paths = [tmp_path / f"{number}.csv" for number in range(files)]
    for number, path in enumerate(paths):
        path.write_text("".join(f"{i},{1 + i * 7 % 97}\n" for i in range(number, 3000, files)))
    stream = pc.BucketStream(paths, len, budget=500, buffer_size=400, reader=read)
    batches = list(load(stream, workers))
    assert ids(batches) == list(range(3000))
    assert sum(len(b) * max(map(len, b)) for b in batches) < 1.1 * sum(
        len(r) for b in batches for r in b
    )


class SplitsItself(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return itertools.islice(rows(), info.id, None, info.num_workers) if info else rows()


@pytest.mark.parametrize("shard", [None, False])
def test_a_source_that_splits_itself_is_split_once(shard):
    stream = pc.BucketStream(SplitsItself(), len, budget=99, shard=shard)
    assert ids(load(stream, 2)) == list(range(300))


def wrapped():
    yield from TABLE


TABLE = datasets.Dataset.from_dict({"x": list(rows())}).to_iterable_dataset(num_shards=4)


@pytest.mark.parametrize(("source", "shard"), [(wrapped, None), (TABLE, True), (TABLE, False)])
def test_a_streaming_table_is_never_split_twice(source, shard):
    stream = pc.BucketStream(source, len, budget=99, shard=shard)
    assert sorted(row["x"][0] for batch in load(stream, 2) for row in batch) == list(range(300))


@pytest.mark.parametrize(
    "options", [{}, {"collate_fn": pc.Pad()}, {"batch_size": 4, "num_workers": 1}]
)
def test_forgetting_batch_size_none_is_an_error(options):
    assert "batch_size=None" in loading_error(
        DataLoader(pc.BucketStream(rows, len, budget=99), **options)
    )


def test_a_spent_generator_is_an_error_not_an_empty_epoch():
    stream = pc.BucketStream(rows(), len, budget=99)
    assert ids(stream) == list(range(300))
    with pytest.raises(ValueError, match="without calling it"):
        list(stream)


def test_bad_sources_and_lengths_are_named():
    with pytest.raises(TypeError, match="reader=read"):
        pc.BucketStream("data.csv", len, budget=9)
    with pytest.raises(ValueError, match="the sample 'abc' does not fit the budget"):
        list(pc.BucketStream(["a", "abc"], len, budget=2))
    with pytest.raises(ValueError, match="length of the sample 'a' is 'a'"):
        list(pc.PackingStream(["a"], str, 2))


@pytest.mark.parametrize("workers", [0, 2])
def test_sparse_rows_equal_the_dense_matrix(workers):
    matrix = scipy.sparse.random(30, 50, 0.1, "coo", np.float32, 0)
    tags = scipy.sparse.random(30, 4, 0.5, "csc", np.float32, 1)
    for targets, wanted in ((np.arange(30), np.arange(30)), (tags, tags.toarray())):
        loader = pc.make_loader(
            pc.SparseRows(matrix, targets), "stack", batch_size=8, num_workers=workers
        )
        features, labels = map(torch.cat, zip(*loader))
        assert np.array_equal(features, matrix.toarray())
        assert np.array_equal(labels, wanted)
    with pytest.raises(ValueError, match="30 rows and there are 2 targets"):
        pc.SparseRows(matrix, [0, 1])


def test_a_sparse_matrix_is_never_made_dense_whole():
    rows = pc.SparseRows(scipy.sparse.eye(4000, 20_000, dtype=np.float32))
    # By rows, so that the memory is SciPy's, which tracemalloc sees.
    loader = DataLoader(rows, 32, collate_fn=pc.Collate())
    tracemalloc.start()
    total = sum(batch.data.sum() for batch in loader)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 4000
    assert 32 * 80_000 <= peak < 4 * 32 * 80_000


@pytest.mark.parametrize(
    ("place", "options"),
    [
        ({}, {}),
        ({"rank": 1, "world_size": 2}, {}),
        pytest.param({}, {"num_workers": 2}, marks=pytest.mark.fork),
        pytest.param(
            {"rank": 1, "world_size": 2},
            {"num_workers": 2, "persistent_workers": True},
            marks=pytest.mark.fork,
        ),
    ],
    ids=str,
)
def test_epochs_count_on_after_set_epoch(place, options):
    stream = pc.BucketStream(range(200), lambda n: 1 + n % 9, budget=30, **place)
    loader, epochs = DataLoader(stream, None, collate_fn=list, **options), []
    for epoch in (3, 4, 5):
        stream.set_epoch(epoch)
        epochs.append(list(loader))
    stream.set_epoch(3)
    assert [list(loader) for _ in range(3)] == epochs
    assert epochs[0] != epochs[1] != epochs[2]


@pytest.mark.parametrize(("chosen", "following"), [(0, 3), (2, 3), (7, 7)])
def test_epochs_count_on_from_a_loaded_state_unless_a_later_one_was_chosen(chosen, following):
    def stream(epoch):
        made = pc.BucketStream(range(200), lambda n: 1 + n % 9, budget=30)
        made.set_epoch(epoch)
        return made

    saved, resumed = stream(0), stream(chosen)
    list(saved), list(saved), next(batches := iter(saved))
    (rest := iter(resumed)).load_state_dict(batches.state_dict())
    assert list(rest) == list(batches)
    assert list(resumed) == list(stream(following))
