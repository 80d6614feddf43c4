"""Ordinary sources lose and repeat nothing, or say why they would."""

import random
import warnings

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import get_worker_info

import padcollate as pc
from tests.oracles import loading_error
from tests.processes import python
from tests.streams.test_streams import ids, load, rows

EVERY = list(range(300))


@pytest.fixture
def lines(tmp_path):
    (tmp_path / "lines").write_text("".join(f"{n} {'x' * (n % 50)}\n" for n in range(1000)))
    with open(tmp_path / "lines") as file:
        yield file


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "given",
    [
        lambda file: {"source": (line.strip() for line in file)},
        lambda file: {"source": lambda: file},
        lambda file: {"source": lambda: map(str.strip, file)},
        lambda file: {"source": [file], "reader": iter},
    ],
    ids=["generator", "function", "wrapped", "reader"],
)
def test_an_open_file_is_an_error_at_the_second_pass(lines, given, workers):
    loader = load(pc.BucketStream(length_fn=len, budget=500, **given(lines)), workers)
    assert sum(map(len, loader)) == 1000
    assert "once" in loading_error(loader, ValueError)


def test_workers_that_share_an_open_file_are_an_error_at_once(lines):
    loader = load(pc.BucketStream(lambda: lines, len, budget=500), 2)
    assert "opens it anew" in loading_error(loader, ValueError)


def test_a_function_that_rewinds_its_file_works(lines):
    def rewound():
        lines.seek(0)
        return lines

    stream = pc.BucketStream(rewound, len, budget=500)
    assert [sum(map(len, stream)) for _ in range(3)] == [1000] * 3


WORDS = {f"word{number}" for number in range(300)}


@pytest.mark.integration
def test_a_set_gives_each_sample_once_to_spawned_workers():
    loader = load(pc.BucketStream(WORDS, len, budget=99), 2, multiprocessing_context="spawn")
    assert sorted(word for batch in loader for word in batch) == sorted(WORDS)


@pytest.mark.integration
def test_a_set_gives_each_sample_once_to_ranks():
    code = """
import padcollate as pc
words = {f"word{number}" for number in range(300)}
for batch in pc.BucketStream(lambda: words, len, budget=99, shard=True):
    print(*batch)
for batch in pc.BucketStream({tuple(word.encode()) for word in words}, len, budget=99, shard=True):
    print(*(bytes(codes).decode() for codes in batch))
"""
    ranks = [python("-c", code, RANK=r, WORLD_SIZE="2", PYTHONHASHSEED=r).stdout for r in "01"]
    assert sorted("".join(ranks).split()) == sorted([*WORDS, *WORDS])


@pytest.mark.parametrize("make", [lambda _: object(), lambda n: frozenset([str(n), "other"])])
def test_a_set_with_no_order_is_refused_where_processes_may_differ(make):
    items = set(map(make, range(9)))
    assert sum(map(len, load(pc.BucketStream(items, lambda _: 1, budget=99), 2))) == 9
    stream = pc.BucketStream(lambda: items, lambda _: 1, budget=99)
    assert "Pass a list" in loading_error(load(stream, 2), ValueError)


def test_a_container_that_worker_init_fn_splits_is_not_split_again():
    source = list(rows())

    def split(worker):
        source[:] = source[worker::2]
        warnings.simplefilter("ignore")

    stream = pc.BucketStream(source, len, budget=99, shard=False)
    assert ids(load(stream, 2, worker_init_fn=split)) == EVERY


class Rewinding:
    def __iter__(self):
        self.rows = rows()
        return self

    def __next__(self):
        return next(self.rows)


def test_an_iterator_that_rewinds_serves_each_new_worker():
    loader = load(pc.BucketStream(Rewinding(), len, budget=99), 1)
    assert ids(loader) == ids(loader) == EVERY


@pytest.mark.parametrize(
    "source",
    [list(rows()), np.arange(300)[:, None], datasets.Dataset.from_dict({"x": list(rows())})["x"]],
    ids=["list", "array", "column"],
)
def test_a_container_cannot_split_itself_so_workers_share_it_out(source):
    assert ids(load(pc.BucketStream(source, len, budget=99, shard=False), 2)) == EVERY


def halved():
    return list(rows())[get_worker_info().id :: 2]


def strict(_):
    warnings.simplefilter("error", UserWarning)


def test_a_function_that_is_said_to_split_itself_and_does_not_is_warned_of():
    def loader(source):
        return load(pc.BucketStream(source, len, budget=99, shard=False), 2, worker_init_fn=strict)

    assert ids(loader(halved)) == EVERY
    assert "every worker gives the same" in loading_error(loader(rows), UserWarning)


def seeded():
    yield from random.Random(get_worker_info().seed).sample(list(rows()), 300)


@pytest.mark.parametrize(("workers", "shard"), [(1, None), (2, None), (3, True)])
def test_a_source_may_shuffle_by_the_workers_seed(workers, shard):
    stream = pc.BucketStream(seeded, len, batch_size=1, buffer_size=1, shard=shard)
    loader = load(stream, workers)
    first, second = list(loader), list(loader)
    assert ids(first) == ids(second) == EVERY
    assert first != second


def test_a_sources_own_attribute_error_is_not_hidden():
    stream = pc.BucketStream(lambda: [None.seed], len, budget=9)
    assert "no attribute 'seed'" in loading_error(load(stream, 1), AttributeError)


def shuffled_table():
    table = datasets.Dataset.from_dict({"x": list(range(60))}).to_iterable_dataset(num_shards=4)
    return table.shuffle(seed=0, buffer_size=20)


def in_order(source, **options):
    return pc.BucketStream(source, lambda _: 1, batch_size=1, buffer_size=1, **options)


def order_at(epoch):
    table = shuffled_table()
    table.set_epoch(epoch)
    return [[row] for row in table]


@pytest.mark.parametrize(
    "options", [{"workers": 0}, {"workers": 2}, {"workers": 2, "persistent_workers": True}]
)
def test_the_epoch_reaches_the_source_even_after_a_look_at_one_batch(options):
    stream = in_order(shuffled_table(), forward_epoch=True)
    loader = load(stream, **options)
    next(iter(stream))
    assert [list(loader), list(loader)] == [order_at(1), order_at(2)]
    stream.set_epoch(7)
    assert list(loader) == order_at(7) != order_at(1)


def test_a_second_pass_warns_unless_forward_epoch_is_set():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        unset, off = in_order(shuffled_table()), in_order(shuffled_table(), forward_epoch=False)
        assert list(unset) == list(off) == list(off)
    with pytest.warns(UserWarning, match="forward_epoch=True"):
        assert list(unset) == order_at(0)
    with pytest.raises(TypeError, match="a list has no such method"):
        in_order([1], forward_epoch=True)


def test_with_several_ranks_the_sources_epoch_waits_to_be_set(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    stream = in_order(shuffled_table(), forward_epoch=True, shard=True)
    assert list(stream) == order_at(0)[1::2]
    with pytest.warns(UserWarning, match="set_epoch"):
        assert list(stream) == order_at(0)[1::2]


def test_workers_with_the_same_seeds_in_each_pass_lose_nothing_and_warn():
    def reseeded(stream):
        return load(stream, 2, generator=torch.Generator().manual_seed(0), worker_init_fn=strict)

    stream = in_order(shuffled_table(), forward_epoch=True)
    assert list(reseeded(stream)) == order_at(0)
    assert "same seeds" in loading_error(reseeded(stream), UserWarning)
    stream.set_epoch(1)
    assert list(reseeded(stream)) == order_at(1)

    growing = []
    stream = in_order(lambda: iter(growing))
    for count in (20, 25):
        growing[:] = range(count)
        assert len(list(reseeded(stream))) == count
