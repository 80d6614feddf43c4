"""`measure_lengths`, and a field's name as `lengths`."""

import dataclasses
import os
import pickle
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, Subset, TensorDataset, get_worker_info

import padcollate as pc
from padcollate.audio import AudioFiles
from padcollate.audio.reading import decode
from tests.audio.recordings import record
from tests.loading.tables import tables

SIZES = [3, 9, 1, 4, 7, 2, 8, 5]
COLUMNS = {
    "ids": [[1] * n for n in SIZES],
    "wrapped": [[[1] * n] for n in SIZES],
    "frames": [[[0.0] * 20] * n for n in SIZES],
    "text": ["é" * n for n in SIZES],
    "length": SIZES,
}


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("limit", [{"budget": 12}, {"capacity": 12}], ids=str)
@pytest.mark.parametrize(
    "change",
    [
        list,
        lambda table: table,
        lambda table: table.shuffle(0).select([5, 0, 3, 3]),
        lambda table: table.with_format("torch"),
    ],
)
def test_a_fields_name_gives_the_batches_of_its_lengths(name, limit, change):
    data = change(datasets.Dataset.from_dict(COLUMNS))
    lengths = [int(row["length"]) for row in data]
    named, given = (pc.make_loader(data, lengths=way, **limit) for way in (name, lengths))
    assert list(named.batch_sampler) == list(given.batch_sampler)
    assert all(sum(lengths[i] for i in batch) <= 12 for batch in named.batch_sampler)


def test_a_table_is_measured_without_reading_rows_unless_it_has_a_transform(monkeypatch):
    table = datasets.Dataset.from_dict(COLUMNS)
    longer = table.with_transform(lambda rows: {"ids": [[1] * 10 for _ in rows["ids"]]})
    assert len(pc.make_loader(longer, lengths="ids", budget=12)) == 8
    shuffled = table.shuffle(0)
    monkeypatch.setattr(datasets.Dataset, "__getitem__", None)
    assert len(pc.make_loader(shuffled, lengths="ids", budget=12)) < 8


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (datasets.Dataset.from_dict({"y": [1]}), "no field 'x'.*'y'"),
        (datasets.Dataset.from_dict({"x": [[1], None]}), "Sample 1 has a None"),
        ([{"x": [1]}, {"y": [1]}], "Sample 1 has no field"),
        (
            ConcatDataset([pc.Columnar({"x": torch.ones(1, *size)}) for size in ([2], [2, 3])]),
            "axes",
        ),
        ([{"x": [[1], [1, 2]]}], "no single length"),
        ([{"x": torch.ones(2)}, {"x": torch.ones(2, 3)}], r"\[2, 3\] in sample 1"),
    ],
)
def test_a_field_that_cannot_be_measured_is_named(data, words):
    with pytest.raises(ValueError, match=words):
        pc.make_loader(data, lengths="x", budget=12)


def measured(dataset, name, **options):
    try:
        return pc.measure_lengths(dataset, name, **options).tolist()
    except ValueError:
        return "refused"


@given(tables(), st.sampled_from(["a", "a.x", ("a", "y")]))
def test_a_table_has_the_lengths_of_its_rows(table, name):
    try:
        rows = list(table)
    except Exception:  # datasets itself fails on a few layouts
        assume(False)
    wanted = np.array(measured(rows, name))
    for dataset in (table, pc.Columnar(table)):
        found = np.array(measured(dataset, name))
        assert np.array_equal(found, wanted, equal_nan=wanted.dtype.kind == found.dtype.kind == "f")


@dataclasses.dataclass
class Pair:
    source: list
    target: dict


@pytest.mark.parametrize(
    ("sample", "name"),
    [
        (lambda n: (torch.ones(80, n), 1), 0),
        (lambda n: [7, "x" * n], -1),
        (lambda n: {"target": {"boxes": np.ones((n, 4))}}, "target.boxes"),
        (lambda n: {"a.b": [1] * n, "a": {"b": 1}}, "a.b"),
        (lambda n: {"pair": ([1], [1] * n)}, ("pair", 1)),
        (lambda n: Pair([], {"ids": [1] * n}), "target.ids"),
        (lambda n: torch.ones(n, 20), ()),
    ],
)
def test_every_name_that_collate_takes_is_measured(sample, name):
    dataset = list(map(sample, SIZES))
    assert pc.measure_lengths(dataset, name).tolist() == SIZES
    named, given = (pc.make_loader(dataset, lengths=way, budget=12) for way in (name, SIZES))
    assert list(named.batch_sampler) == list(given.batch_sampler)


def test_a_tuple_of_numbers_is_still_the_lengths_themselves():
    loader = pc.make_loader([[[1] * 9, [1]]] * 2, lengths=(0, 1), budget=2)
    assert len(loader) == 1


@pytest.mark.parametrize("make", [list, datasets.Dataset.from_list])
def test_a_field_that_varies_on_several_axes_gives_a_row_of_sizes(make):
    sizes = [[2, 5], [4, 1], [3, 3]]
    dataset = make([{"image": np.ones((3, *size)).tolist()} for size in sizes])
    assert pc.measure_lengths(dataset, "image").tolist() == sizes
    named, given = (pc.make_loader(dataset, lengths=way, budget=30) for way in ("image", sizes))
    assert list(named.batch_sampler) == list(given.batch_sampler)


@pytest.mark.parametrize("make", [list, datasets.Dataset.from_list])
def test_an_empty_list_among_lists_of_lists_has_length_0(make):
    dataset = make([{"boxes": [[1, 2, 3, 4]] * count} for count in (0, 2, 1)])
    assert pc.measure_lengths(dataset, "boxes").tolist() == [0, 2, 1]


def test_tables_are_measured_through_any_wrappers_without_reading_a_row(monkeypatch):
    table = datasets.Dataset.from_dict({"x": [{"frames": rows} for rows in COLUMNS["frames"]]})
    parts = [pc.Columnar(table.shuffle(0)), Subset(table, [-1, 0]), pc.Columnar(table.data.table)]
    dataset = Subset(ConcatDataset(parts), [17, 9, 8, 2, 2, 10])
    wanted = [len(dataset[index]["x"]["frames"]) for index in range(6)]
    for kind in (datasets.Dataset, pc.Columnar):
        monkeypatch.setattr(kind, "__getitem__", None)
    assert pc.measure_lengths(dataset, "x.frames").tolist() == wanted


def test_the_axis_that_varies_is_judged_over_the_samples_that_are_chosen():
    table = datasets.Dataset.from_dict(
        {"x": [np.ones(s).tolist() for s in [(1, 2), (1, 3), (4, 9)]]}
    )
    assert pc.measure_lengths(Subset(table, [0, 1]), "x").tolist() == [2, 3]


def test_floats_that_a_format_rounds_are_measured_as_in_the_last_release():
    table = datasets.Dataset.from_dict({"seconds": [1.3, 0.1]}).with_format("torch")
    assert measured(table, "seconds") == [1.3, 0.1]
    assert measured(Subset(table, [0, 1]), "seconds") == table["seconds"][:].tolist() != [1.3, 0.1]


def test_a_bare_arrow_table_is_read_by_its_rows_where_that_is_needed():
    table = pa.table({"v": [[{"a": 1}] * count for count in (2, 1, 3)], "w": [1, 2, 3]})
    assert pc.measure_lengths(table, "v").tolist() == [2, 1, 3]


def test_a_dict_of_arrays_is_measured_without_reading_a_row(monkeypatch):
    dataset = pc.Columnar({"x": torch.ones(3, 2, 5), "n": np.array([4, 9, 1]), "s": torch.rand(3)})
    wanted = {name: measured(list(dataset), name) for name in "xns"}
    monkeypatch.setattr(pc.Columnar, "__getitem__", None)
    assert {name: measured(dataset, name) for name in "xns"} == wanted


class Logged:
    """Notes each read in a file, which a `worker_init_fn` may change."""

    def __init__(self, log):
        self.log = log

    def __len__(self):
        return len(SIZES)

    def __getitem__(self, index):
        with open(self.log, "a") as file:
            print(os.getpid(), file=file)
        return {"x": [1] * SIZES[index], "y": "y" * index}


def log_elsewhere(worker):
    inner = get_worker_info().dataset.dataset
    inner.log = inner.log.with_name("elsewhere")


def test_several_fields_take_one_pass_in_the_loaders_own_workers(tmp_path):
    dataset = Subset(Logged(tmp_path / "log"), [7, 0, 3, 1, 2])
    state = torch.get_rng_state()
    options = {"num_workers": 2, "worker_init_fn": log_elsewhere, "generator": torch.Generator()}
    budget = {"a": 12, "b": 9}
    loader = pc.make_loader(dataset, lengths={"a": "x", "b": "y"}, budget=budget, **options)
    readers = (tmp_path / "elsewhere").read_text().split()
    # Under a budget, a few samples are read again: here all five.
    assert (len(readers), len(set(readers) - {str(os.getpid())})) == (5 + 5, 2 + 2)
    assert torch.equal(state, torch.get_rng_state())
    lengths = {"a": [5, 3, 4, 9, 1], "b": [7, 0, 3, 1, 2]}
    assert list(loader.batch_sampler) == list(
        pc.BucketBatchSampler(lengths, budget=budget, shuffle=False)
    )


class Sorting(Logged):
    def __getitems__(self, indices):
        return [self[index] for index in sorted(indices)]


def test_a_dataset_that_reads_in_its_own_order_gets_its_own_lengths(tmp_path):
    order = [7, 0, 3, 1, 2, 6, 5, 4] * 3
    dataset = Subset(Sorting(tmp_path / "log"), order)
    assert measured(dataset, "x", num_workers=2) == [SIZES[index] for index in order]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_bad_sample_is_named_by_its_index_in_the_outer_dataset(workers):
    dataset = ConcatDataset([TensorDataset(torch.ones(3, 2)), [([1],), (None,)]])
    with pytest.raises(ValueError, match="Sample 4 has a None"):
        pc.measure_lengths(dataset, 0, num_workers=workers)


def test_a_stream_is_refused():
    with pytest.raises(TypeError, match="BucketStream measures"):
        pc.measure_lengths(datasets.Dataset.from_dict(COLUMNS).to_iterable_dataset(), "ids")


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record("a.wav", 8001)
    record("b.flac", 12_345, rate=11_025)
    record("c.wav", 4000, channels=2)
    return tmp_path


@pytest.mark.parametrize("mono", [True, False])
@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("path,text\na.wav,one\nb.flac,three\n", {}),
        ("path,text\na.wav,one\nb.flac,three\nc.wav,\n", {}),
        ("path,duration,text\na.wav,1.1,one\nb.flac,,three\nc.wav,0.4,x\n", {}),
        (
            "path,duration,text\na.wav,0.33333,one\nb.flac,0.77777,x\nc.wav,0.6,\n",
            {"segment": "nemo"},
        ),
        ("path,offset,duration,text\na.wav,0.5,0.7,one\nb.flac,0.1,0.25,x\n", {}),
        ("path,s,e,text\na.wav,0.5,0.7,one\nb.flac,0.1,-1,x\n", {"segment": ("s", "e")}),
        ('{"path": ["a.wav", "a.wav"], "text": "x"}\n{"path": "c.wav", "text": ""}', {}),
    ],
)
def test_a_corpus_has_the_lengths_of_its_items_and_none_is_decoded(
    corpus, text, options, mono, monkeypatch
):
    Path("list.txt").write_text(text)
    clips = AudioFiles("list.txt", sample_rate=16_000, mono=mono, **options)
    items = [clips[index] for index in range(len(clips))]
    stored = pickle.loads(pickle.dumps(clips))
    monkeypatch.setattr(decode, "read", None)
    for name in items[0]:
        assert measured(clips, name) == measured(stored, name) == measured(items, name) != "refused"
        joined = Subset(clips + clips, [len(clips) + 1, 0])
        assert measured(joined, name) == measured([items[1], items[0]], name)


def test_audio_is_read_after_a_transform_and_its_columns_are_not(corpus, monkeypatch):
    rows = [{"path": "a.wav", "text": "one"}, {"path": "c.wav", "text": "three"}]
    clips = AudioFiles(rows, mono=True, transform=lambda audio: audio[::2])
    assert measured(clips, "audio") == [4001, 2000]
    monkeypatch.setattr(decode, "read", None)
    assert measured(clips, "text") == [3, 5]


@pytest.mark.filterwarnings("ignore")
def test_real_files_of_every_format_have_the_lengths_that_are_decoded(data):
    clips = AudioFiles(data / "odd-audio", sample_rate=16_000, mono=True, unreadable="skip")
    assert measured(clips, "audio") == [len(clip["audio"]) for clip in clips]


class RandomCrops:
    def __len__(self):
        return 200

    def __getitem__(self, index):
        return {"ids": [1] * (10 if index < 100 else int(torch.randint(5, 50, ())))}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("limit", ["budget", "capacity"])
def test_lengths_that_change_at_random_cannot_keep_a_limit(limit, workers):
    with pytest.raises(ValueError, match=r"(?s)sample 1\d\d had shape.*the most that each"):
        pc.make_loader(RandomCrops(), lengths="ids", num_workers=workers, **{limit: 100})
    assert len(pc.make_loader(RandomCrops(), lengths="ids", batch_size=8)) == 25
    loader = pc.make_loader(RandomCrops(), lengths=[49] * 200, **{limit: 100})
    assert max(batch["ids"].data.numel() for batch in loader) <= 100
