import copy
import functools
import gc
import itertools
import multiprocessing
import pickle
import re

import datasets
import pyarrow
import pytest
import soundfile
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, Subset

import padcollate as pc
from tests.oracles import flat, loading_error

ROWS = [[index] * (1 + index % 7) for index in range(50)]


def order(loader):
    return [batch.data[:, 0].tolist() for batch in loader]


def test_it_is_a_real_dataloader_over_the_users_own_dataset():
    loader = pc.make_loader(ROWS, batch_size=16, drop_last=True)
    assert isinstance(loader, DataLoader) and loader.dataset is ROWS
    assert order(loader) == [list(range(start, start + 16)) for start in (0, 16, 32)]


@pytest.mark.parametrize("options", [{}, {"lengths": list(map(len, ROWS))}, {"shard": True}])
def test_the_seed_alone_decides_the_order(options):
    def epochs(seed, **workers):
        loader = pc.make_loader(ROWS, batch_size=8, shuffle=True, seed=seed, **options, **workers)
        return order(loader), order(loader)

    first, second = epochs(1)
    assert first != second
    assert sorted(index for batch in first for index in batch) == list(range(50))
    assert epochs(1, num_workers=2, persistent_workers=True) == (first, second) != epochs(2)


@pytest.mark.parametrize("options", [{}, {"lengths": list(map(len, ROWS))}, {"shard": True}])
@pytest.mark.parametrize("shuffle", [True, False])
def test_one_line_chooses_the_epoch_of_any_loader(options, shuffle):
    loader = pc.make_loader(ROWS, batch_size=4, shuffle=shuffle, **options)
    epochs = [order(loader) for _ in range(3)]
    loader.batch_sampler.set_epoch(1)
    assert [order(loader), order(loader)] == epochs[1:]
    assert (epochs[1] != epochs[2]) == shuffle


@pytest.mark.parametrize("options", [{}, {"lengths": list(map(len, ROWS))}, {"drop_last": True}])
def test_stats_gives_the_mean_batch_size(options):
    loader = pc.make_loader(ROWS, batch_size=16, **options)
    sizes = list(map(len, order(loader)))
    assert loader.stats().mean_batch_size == sum(sizes) / len(sizes)


def test_it_packs_several_rows():
    lengths = list(map(len, ROWS))
    loader = pc.make_loader(ROWS, pc.PackRows(8, rows=4), lengths=lengths, capacity=8, rows=4)
    assert {batch.data.shape for batch in loader} == {(4, 8)}
    assert len(loader) == -(-sum(lengths) // 32)
    assert sorted(row.tolist() for batch in loader for row in batch.unbind()) == ROWS


@pytest.mark.parametrize(
    ("kind", "workers"),
    [("list", 0), ("list", 1), ("arrow", 0), ("table", 0), ("subset", 1), ("columnar", 0)],
)
def test_keys_may_be_named_fields(kind, workers):
    rows = [{"id": n, "language": "xyz"[n % 3], "topic": [n // 6, 0]} for n in range(60)]
    dataset = {
        "list": lambda: [row | {"topic": torch.tensor(row["topic"])} for row in rows],
        "arrow": lambda: pc.Columnar(pyarrow.Table.from_pylist(rows)),
        "table": lambda: datasets.Dataset.from_list(rows).shuffle(seed=0).with_format("torch"),
        "subset": lambda: Subset(datasets.Dataset.from_list(rows), list(range(59, -1, -1))),
        "columnar": lambda: pc.Columnar(datasets.Dataset.from_list(rows).shuffle(seed=0)),
    }[kind]()
    options = {"groups": "language", "distinct": "topic", "num_workers": workers}
    batches = [b["id"] for b in pc.make_loader(dataset, batch_size=5, shuffle=True, **options)]
    assert sorted(torch.cat(batches).tolist()) == list(range(60))
    assert all(len((ids % 3).unique()) == 1 and len((ids // 6).unique()) == 5 for ids in batches)


def test_a_manifest_gives_its_keys_with_no_clip_read(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", torch.zeros(99), 8000)
    clips = pc.audio.AudioFiles([{"path": path, "speaker": "ab"[n % 2]} for n in range(8)])
    path.unlink()
    loader = pc.make_loader(clips, batch_size=4, groups="speaker")
    assert sorted(loader.batch_sampler) == [[0, 2, 4, 6], [1, 3, 5, 7]]


def test_a_budget_holds():
    loader = pc.make_loader(ROWS, "pad", lengths=map(len, ROWS), budget=20)
    assert max(batch.data.numel() for batch in loader) <= 20


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{}, {"lengths": [1] * 50}])
def test_errors_name_the_dataset_index_after_a_shuffle(workers, options):
    rows = [[1, 2]] * 37 + [[1]] + [[1, 2]] * 12
    message = loading_error(
        pc.make_loader(rows, "stack", batch_size=10, shuffle=True, num_workers=workers, **options),
        pc.ShapeMismatchError,
    )
    assert re.search(r"\(dataset index 37\) has \[1\]", message)


def test_the_samplers_options_reach_it():
    options = {"budget": 8, "multiple_of": 4, "oversized": "skip"}
    loader = pc.make_loader(
        [*ROWS, [0] * 9], pc.Pad(multiple_of=4), lengths=[*map(len, ROWS), 9], **options
    )
    assert max(batch.data.numel() for batch in loader) == 8
    assert loader.batch_sampler.skipped == [50]


@given(st.integers(0, 30), st.integers(1, 9), st.booleans())
def test_without_lengths_the_batches_are_torchs(count, batch_size, drop_last):
    assume(count >= batch_size or not count or not drop_last)
    options = {"batch_size": batch_size, "drop_last": drop_last}
    torchs = list(DataLoader(range(count), collate_fn=list, **options))
    loader = pc.make_loader(range(count), list, **options)
    assert (list(loader), len(loader), loader.batch_size) == (torchs, len(torchs), batch_size)
    assert list(loader.sampler) == [index for batch in torchs for index in batch]
    shuffled = pc.make_loader(range(count), list, shuffle=True, **options)
    assert list(map(len, shuffled)) == list(map(len, torchs))


def test_a_dataset_that_grows_is_followed_or_refused():
    rows = list(ROWS)
    plain, bucketed = (pc.make_loader(rows, batch_size=8, lengths=n) for n in (None, [1] * 50))
    assert len(order(plain)) == 7
    rows += [[n] for n in range(50, 60)]
    assert (len(plain), flat(order(plain)), plain.epoch) == (8, list(range(60)), 2)
    with pytest.raises(ValueError, match="has 60 samples, and had 50"):
        next(iter(bucketed))


class Faulty:
    def __init__(self, error):
        self.error = error

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 2 and self.error:
            raise self.error
        return index


def test_a_batch_that_failed_is_not_done_and_the_pass_can_go_on():
    loader, mended = (pc.make_loader(d, list, batch_size=1) for d in (Faulty(OSError), range(4)))
    batches = iter(loader)
    assert [next(batches), next(batches)] == [[0], [1]]
    with pytest.raises(OSError):
        next(batches)
    mended.load_state_dict(loader.state_dict())
    assert (list(mended), list(batches)) == ([[2], [3]], [[3]])


def test_a_batch_that_was_interrupted_is_read_again():
    dataset = Faulty(KeyboardInterrupt)
    batches = iter(pc.make_loader(dataset, list, batch_size=2))
    assert next(batches) == [0, 1]
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    dataset.error = None
    assert list(batches) == [[2, 3]]


def test_a_datasets_stop_iteration_does_not_end_the_epoch_in_silence():
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(pc.make_loader(Faulty(StopIteration), list, batch_size=1))


def test_workers_end_with_the_loop_or_with_a_persistent_loader():
    gc.collect()
    before = set(multiprocessing.active_children())
    for persistent in (False, True):
        loader = pc.make_loader(ROWS, batch_size=4, num_workers=1, persistent_workers=persistent)
        list(itertools.islice(loader, 3))
        assert len(set(multiprocessing.active_children()) - before) == persistent
    del loader
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_loader_counts_its_own_epochs(clone):
    loader = pc.make_loader(ROWS, batch_size=8, shuffle=True, num_workers=1)
    order(loader)
    other = clone(loader)
    assert order(other) == order(loader)
    other.sampler.set_epoch(7)
    assert (other.epoch, loader.epoch) == (7, 2)


def sorts_in_place(samples):
    samples.sort(key=len)
    return pc.Stack()(samples)


def test_a_reordered_batch_never_gets_a_wrong_index():
    rows = [[1, 2], [3, 4], [5]]
    assert "batch position 0 has [1]" in loading_error(
        DataLoader(rows, 3, collate_fn=sorts_in_place)
    )
    copying = DataLoader(rows, 3, collate_fn=lambda samples: pc.Stack()(sorted(samples, key=len)))
    assert "batch position 0 has [1]" in loading_error(copying)


def by_length(samples):
    samples.sort(key=len)


class Counted:
    reads = 0

    def __len__(self):
        return 3

    def __getitem__(self, index):
        self.reads += 1
        return torch.full((1 if index == 2 else 2,), index)


STACK = pc.Stack()


def through_a_helper(samples):
    by_length(samples)
    return STACK(samples)


def in_place_and_returned(samples):
    return STACK(by_length(samples) or samples)


def in_a_closure(samples):
    def prepare():
        by_length(samples)

    prepare()
    return STACK(samples)


def on_a_second_turn(samples):
    for rule in (pc.Pad(), STACK):
        rule(samples)
        by_length(samples)


def passing_on(samples):
    return pc.Stack()(samples), len(samples)


@pytest.mark.parametrize(
    ("collate", "index"),
    [
        (through_a_helper, None),
        (in_place_and_returned, None),
        (in_a_closure, None),
        (on_a_second_turn, None),
        (lambda *arguments: by_length(*arguments) or STACK(*arguments), None),
        (
            lambda batch: functools.reduce(lambda b, step: step(b) or b, [by_length, STACK], batch),
            None,
        ),
        (passing_on, None),
        (STACK, "2"),
        (functools.partial(pc.default_collate), "2"),
    ],
)
def test_the_index_is_given_only_where_no_function_can_have_reordered_the_batch(collate, index):
    dataset = Counted()
    message = loading_error(DataLoader(dataset, 3, collate_fn=collate))
    assert re.search(r"position \d(?: \(dataset index (\d)\))? has \[1\]", message)[1] == index
    assert dataset.reads == 3


class Sorting(Counted):
    def __getitems__(self, indices):
        return [self[index] for index in sorted(indices)]


def test_a_dataset_that_reads_in_its_own_order_gets_no_index():
    assert "index" not in loading_error(
        DataLoader(Sorting(), 3, sampler=[2, 0, 1], collate_fn=STACK)
    )


def test_behind_a_function_that_rebuilds_samples_the_check_is_of_that_function():
    loader = DataLoader(Counted(), 3, collate_fn=lambda batch: STACK([2 * row for row in batch]))
    assert "collate=loader.collate_fn" in loading_error(loader)


def test_a_batch_sampler_needs_no_batch_size():
    assert order(pc.make_loader(ROWS, batch_sampler=[[3, 1], [2]])) == [[3, 1], [2]]
    with pytest.raises(ValueError, match="one or the other"):
        pc.make_loader(ROWS, batch_sampler=[[0]], shuffle=True)


def test_a_batch_sampler_passed_as_a_sampler_is_refused():
    with pytest.raises(ValueError, match="batch_sampler="):
        list(DataLoader(torch.ones(9), sampler=pc.BucketBatchSampler([1] * 9, batch_size=3)))


def test_errors_name_the_file(tmp_path):
    for number in range(4):
        soundfile.write(tmp_path / f"{number}.wav", torch.zeros(90 if number == 2 else 99), 8000)
    message = loading_error(
        pc.make_loader(pc.audio.AudioFiles(tmp_path), "stack", batch_size=4), pc.ShapeMismatchError
    )
    assert re.search(r"dataset index 2, \S*2\.wav", message)


class Counting(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def test_iterable_datasets_and_streams_load():
    assert order(pc.make_loader(Counting(), batch_size=25)) == [
        list(range(25)),
        list(range(25, 50)),
    ]
    assert sum(map(len, order(pc.make_loader(pc.BucketStream(ROWS, len, budget=20))))) == 50


@pytest.mark.parametrize(
    ("dataset", "options", "words"),
    [
        (ROWS, {}, "needs batch_size"),
        (ROWS, {"budget": 9}, "pass lengths="),
        (
            ROWS,
            {"capacity": 9, "lengths": [1] * 50, "drop_last": True},
            "drop_last does not apply with capacity",
        ),
        (ROWS, {"batch_size": 2, "lengths": [1] * 50, "rows": 2}, "pass capacity too"),
        (ROWS, {"batch_size": 2, "groups": "language"}, "Sample 0 has no field 'language'"),
        (ROWS, {"batch_size": 2, "lengths": [1]}, "lengths has 1 values for 50 samples"),
        (ROWS, {"batch_size": 2, "collate_fn": list}, "second argument"),
        (ROWS, {"batch_size": 2, "sampler": [0], "shuffle": True}, "one or the other"),
        (Counting(), {"batch_size": 2, "shuffle": True}, "BucketStream"),
        (Counting(), {}, "batch_size"),
    ],
)
def test_contradictory_options_are_refused_with_the_reason(dataset, options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        pc.make_loader(dataset, **options)
