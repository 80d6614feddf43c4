"""Ordinary sources lose and repeat nothing, or say why they would."""

import os
import random
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
import webdataset as wds
from datasets.distributed import split_dataset_by_node
from torch.utils.data import DataLoader, get_worker_info

import padcollate as pc
from padcollate._compat import torch_private
from tests.oracles import loading_error
from tests.processes import python
from tests.streams.test_streams import ids, load, rows

EVERY = list(range(300))


@pytest.fixture
def lines(tmp_path):
    (tmp_path / "lines").write_text("".join(f"{n} {'x' * (n % 50)}\n" for n in range(1000)))
    with open(tmp_path / "lines") as file:
        yield file


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.fork)])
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


@pytest.mark.fork
def test_workers_that_share_an_open_file_are_an_error_at_once(lines):
    loader = load(pc.BucketStream(lambda: lines, len, budget=500), 2)
    assert " anew " in loading_error(loader, ValueError)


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


def test_a_set_that_cannot_be_sorted_is_refused():
    with pytest.raises(TypeError, match="Pass a list"):
        pc.BucketStream({object(), object()}, lambda _: 1, budget=99)


@pytest.mark.fork
@pytest.mark.parametrize(
    "source",
    [list(rows()), np.arange(300)[:, None], datasets.Dataset.from_dict({"x": list(rows())})["x"]],
    ids=["list", "array", "column"],
)
def test_a_container_cannot_split_itself_so_workers_share_it_out(source):
    assert ids(load(pc.BucketStream(source, len, budget=99, shard=False), 2)) == EVERY


def halved():
    return list(rows())[get_worker_info().id :: 2]


def test_a_function_that_is_said_to_split_itself_must():
    def loader(source):
        return load(pc.BucketStream(source, len, budget=99, shard=False), 2)

    assert ids(loader(halved)) == EVERY
    assert "two workers the same first samples" in loading_error(loader(rows), ValueError)


def test_a_source_that_cannot_do_without_a_worker_is_told_of_shard_false():
    loader = load(pc.BucketStream(halved, len, budget=99), 2)
    assert "pass shard=False" in loading_error(loader, AttributeError)


SHUFFLES = {
    "random": lambda: random.sample(list(rows()), 300),
    "numpy": lambda: ([n] for n in np.random.permutation(300).tolist()),
    "torch": lambda: ([n] for n in torch.randperm(300).tolist()),
}


@pytest.mark.fork
@pytest.mark.parametrize("name", SHUFFLES)
def test_a_source_may_shuffle_with_the_global_generators(name):
    def stream(**options):
        return pc.BucketStream(SHUFFLES[name], len, batch_size=20, buffer_size=20, **options)

    loader = load(stream(), 2)
    first, second = list(loader), list(loader)
    assert ids(first) == ids(second) == EVERY
    assert list(map(sorted, first)) != list(map(sorted, second))
    assert ids(batch for rank in range(3) for batch in stream(rank=rank, world_size=3)) == EVERY


def test_a_sources_draws_leave_the_programs_alone_and_follow_torchs_seed():
    def noise():
        return ([random.random(), np.random.rand(), torch.rand(()).item()] for _ in range(50))

    def values():
        return {v for batch in pc.BucketStream(noise, len, budget=9) for row in batch for v in row}

    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    first, other = values(), values()
    assert (len(first), first & other) == (150, set())
    assert (random.random(), np.random.rand()) == (
        random.Random(0).random(),
        np.random.RandomState(0).rand(),
    )
    torch.manual_seed(0)
    assert values() == first


@pytest.mark.fork
def test_a_source_that_shuffles_with_a_generator_of_its_own_is_an_error():
    stream = pc.BucketStream(lambda: random.Random().sample(EVERY, 300), lambda _: 1, budget=9)
    message = loading_error(load(stream, 2), ValueError)
    assert "different first samples" in message
    assert "Seed any generator" in message and "pass shard=False" in message


@pytest.mark.fork
@pytest.mark.parametrize(
    "source",
    [
        lambda: range(100 + os.getpid() % 50),
        lambda: [*range(50), *random.Random().sample(range(50, 300), 250)],
    ],
    ids=["more of them", "another order"],
)
def test_a_source_whose_readers_only_begin_alike_is_an_error(source):
    stream = pc.BucketStream(source, lambda _: 1, budget=9)
    assert "different later samples" in loading_error(load(stream, 2), ValueError)


@pytest.mark.fork
def test_a_pipeline_that_shuffles_and_splits_itself_gives_each_sample_once(tmp_path):
    urls = write_tars(tmp_path, shards=8, each=100)
    pipeline = wds.WebDataset(urls, shardshuffle=100).shuffle(200)
    stream = pc.BucketStream(pipeline, lambda sample: len(sample["txt"]), budget=500)
    keys = [int(sample["__key__"]) for batch in load(stream, 2) for sample in batch]
    assert sorted(keys) == list(range(800))


@pytest.mark.fork
def test_a_pipeline_that_shuffles_before_it_splits_must_do_that_alike(tmp_path):
    def loader(shuffle):
        shards = wds.SimpleShardList(write_tars(tmp_path, shards=30, each=4))
        pipeline = wds.DataPipeline(shards, shuffle, wds.split_by_worker, wds.tarfile_to_samples())
        return load(pc.BucketStream(pipeline, lambda _: 1, budget=9), 2)

    assert "its readers different" in loading_error(loader(wds.shuffle(100)), ValueError)
    keys = [int(sample["__key__"]) for batch in loader(wds.detshuffle(100)) for sample in batch]
    assert sorted(keys) == list(range(120))


def write_tars(folder, shards, each):
    urls = [str(folder / f"{shard}.tar") for shard in range(shards)]
    for shard, url in enumerate(urls):
        with wds.TarWriter(url) as tar:
            for number in range(shard * each, (shard + 1) * each):
                tar.write({"__key__": str(number), "txt": "x" * (1 + number * 7 % 23)})
    return urls


def one(sample):
    return 1


def table(count=400, shards=4):
    return datasets.Dataset.from_dict({"x": range(count)}).to_iterable_dataset(num_shards=shards)


def values(batches):
    return [row["x"] for batch in batches for row in batch]


@pytest.mark.fork
@pytest.mark.parametrize("shards", [1, 2, 5])
def test_workers_map_each_row_of_a_table_once(shards):
    mapped = torch.zeros(400).share_memory_()

    def count(row):
        mapped[row["x"]] += 1
        return row

    stream = pc.BucketStream(table(shards=shards).map(count), lambda _: 1, budget=9)
    assert sorted(values(load(stream, 2))) == list(range(400))
    assert mapped.tolist() == [1] * 400


@pytest.mark.parametrize("shards", [1, 2, 3, pytest.param(7, marks=pytest.mark.fork)])
@pytest.mark.parametrize("is_split", [False, True])
def test_a_table_is_split_between_ranks_once(shards, is_split):
    found = []
    for rank in range(3):
        source = table(100, shards).shuffle(seed=0, buffer_size=20)
        source = split_dataset_by_node(source, rank, 3) if is_split else source
        found += values(load(in_order(source, rank=rank, world_size=3), 2 * (shards == 7)))
    assert sorted(found) == list(range(100))


def test_a_table_that_is_split_in_another_way_is_refused():
    half = split_dataset_by_node(table(), 0, 2)
    with pytest.raises(ValueError, match="between 2 nodes, and there are 3 ranks"):
        list(in_order(half, rank=0, world_size=3))
    with pytest.raises(ValueError, match="would split it again"):
        list(in_order(lambda: half, rank=0, world_size=2))
    assert len(list(in_order(half))) == 200


SPLITS = {
    "take": lambda t: (t.skip(50), t.take(50)),
    "shuffled first": lambda t: (
        t.shuffle(0, buffer_size=30).skip(50),
        t.shuffle(0, buffer_size=30).take(50),
    ),
    "shuffled after": lambda t: (t.skip(50).shuffle(0, buffer_size=30), t.take(50)),
    "indices": lambda t: (
        t.filter(lambda _, n: n % 8 > 0, with_indices=True),
        t.filter(lambda _, n: n % 8 == 0, with_indices=True),
    ),
}


@pytest.mark.fork
@pytest.mark.filterwarnings("ignore:This table repeats its order")
@pytest.mark.parametrize("name", SPLITS)
def test_rows_that_a_table_holds_out_are_never_trained_on(name):
    training, held_out = SPLITS[name](table(120, shards=7))
    held = values(in_order(held_out, shuffle=False))
    loader = load(in_order(training), 2)
    epochs = [values(loader) for _ in range(3)]
    assert [sorted(epoch + held) for epoch in epochs] == [list(range(120))] * 3
    assert name != "shuffled after" or epochs[0] != epochs[1]


@pytest.mark.parametrize(
    ("seed", "draw"),
    [
        (random.seed, random.random),
        (np.random.seed, np.random.randn),
        (torch.manual_seed, lambda: torch.rand(())),
    ],
    ids=["random", "numpy", "torch"],
)
def test_a_source_that_seeds_the_global_generators_gets_the_draws_that_it_asked_for(seed, draw):
    def read(file):
        seed(file)
        return (100 * file + n for n in range(99) if draw() > 0.5)

    wanted = [n for file in range(5) for n in read(file)]
    stream = pc.BucketStream(range(5), lambda _: 1, reader=read, budget=9, buffer_size=20)
    assert sorted(n for batch in stream for n in batch) == wanted


@pytest.mark.fork
def test_if_torch_keeps_its_worker_elsewhere_that_is_an_error(monkeypatch):
    monkeypatch.setattr(torch_private, "worker", SimpleNamespace())
    loader = load(in_order(lambda: iter(table())), 2)
    assert "needs torch's _worker_info" in loading_error(loader, RuntimeError)


def test_if_datasets_renames_a_private_name_that_is_an_error():
    source = table()
    del source._distributed
    with pytest.raises(RuntimeError, match=r"needs IterableDataset\._distributed"):
        list(in_order(source))


@pytest.mark.fork
def test_a_sources_own_attribute_error_is_not_hidden():
    stream = pc.BucketStream(lambda: [None.seed], len, budget=9)
    assert "no attribute 'seed'" in loading_error(load(stream, 1), AttributeError)


def shuffled_table():
    return table(30).shuffle(seed=0, buffer_size=10)


def in_order(source, **options):
    return pc.BucketStream(source, one, batch_size=1, buffer_size=1, **options)


def order_at(epoch, workers=0):
    source = shuffled_table()
    source.set_epoch(epoch)
    return list(DataLoader(source, collate_fn=list, num_workers=workers))


@pytest.mark.parametrize(
    "options",
    [
        {"workers": 0},
        pytest.param({"workers": 2}, marks=pytest.mark.fork),
        pytest.param({"workers": 2, "persistent_workers": True}, marks=pytest.mark.fork),
    ],
)
def test_the_epoch_reaches_the_source_even_after_a_look_at_one_batch(options):
    stream, workers = in_order(shuffled_table()), options["workers"]
    loader = load(stream, **options)
    next(iter(stream))
    assert [list(loader), list(loader)] == [order_at(1, workers), order_at(2, workers)]
    stream.set_epoch(7)
    assert list(loader) == order_at(7, workers) != order_at(1, workers)


@pytest.mark.parametrize("options", [{"forward_epoch": False}, {"shuffle": False}], ids=str)
def test_the_sources_epoch_can_be_left_alone(options):
    source = shuffled_table()
    source.set_epoch(4)
    stream = in_order(source, **options)
    stream.set_epoch(2)
    assert list(stream) == list(stream) == order_at(4)


def test_forward_epoch_insists_on_a_set_epoch():
    with pytest.raises(TypeError, match="a list has no such method"):
        in_order([1], forward_epoch=True)


def test_ranks_that_cannot_compare_lose_nothing_after_an_extra_pass():
    streams = [in_order(shuffled_table(), rank=rank, world_size=2) for rank in range(2)]
    next(iter(streams[0]))
    with pytest.warns(UserWarning, match="set_epoch"):
        assert sorted(values([*streams[0], *streams[1]])) == list(range(30))
