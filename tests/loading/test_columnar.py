"""Every batch from `Columnar(source)` is the one from `source`."""

import pickle
import re
import warnings
from collections.abc import Mapping, Sequence

import datasets
import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import padcollate as pc
from padcollate.loading.columnar import _torch_stacks_rows
from padcollate.structure.gathered import Gathered
from tests.loading.tables import formatted, tables
from tests.oracles import loading_error, paste

MANY = settings(max_examples=2 * settings().max_examples)


class Halved(pc.ArrayRule):
    def apply(self, field):
        return [value / 2 for value in field.values]


ARRAY_RULES = [
    "Stack()",
    "Stack(dtype='float32')",
    "Stack(dtype='uint8', shape=(2,))",
    "Pad()",
    "Pad(dim=0)",
    "Pad(dim=0, dtype='float64', side='left', value=-1)",
    "Pad(dim=0, dtype='int16', none='empty')",
    "Pad(dim=0, dtype='bfloat16', multiple_of=4)",
    "Pad(dim=-1, value='min')",
    "Pad(dim=(0, 1))",
    "Pad(shape=(None, 2), dtype='uint8')",
    "Pad(dim=0, size=2, truncate='keep_end')",
    "Bucket([2, 4], dim=0)",
    "Ragged()",
    "Ragged(dim=-1, dtype='int64')",
    "PackRows(4)",
    "PackSequence()",
    "Sparse()",
    "Halved()",
]
# The others are given ordinary values.
RULES = [*ARRAY_RULES, "Keep()", "Each(Pad(dim=0))", "Maybe(Pad(dim=0))", "default_collate", "len"]


def collates(names):
    rules, name = st.sampled_from(RULES), st.sampled_from(names)
    return st.one_of(
        st.sampled_from(["Collate()", "default_collate", "Collate('stack', max_bytes=40)", "list"]),
        rules.map("Collate({})".format),
        st.builds("Collate({{{!r}: {}}}, default='keep')".format, name, rules),
        st.builds(
            "Collate({{{!r}: {}, 'absent': Maybe(Keep())}}, default='auto')".format, name, rules
        ),
    )


def exactly(value):
    """Types, dtypes, shapes and values, in a form that == compares."""
    if isinstance(value, np.ndarray) and value.dtype == object:
        return "objects", list(map(exactly, value))
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return type(value), str(value.dtype), tuple(value.shape), repr(value.tolist())
    if isinstance(value, Mapping):
        return type(value), [(key, exactly(part)) for key, part in value.items()]
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return type(value), list(map(exactly, value))
    return type(value), repr(value)


def outcome(dataset, code, batches, workers=0):
    """Each batch or error, and the warnings."""
    collate, found = paste(code, Halved=Halved), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        # torch gives this once in a process, to whichever side comes first.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        loader = DataLoader(dataset, batch_sampler=batches, collate_fn=collate, num_workers=workers)
        steps = iter(loader)
        for _ in batches:
            try:
                found.append(exactly(next(steps)))
            except pc.CollateError as error:
                # A worker's error comes after its traceback.
                text = str(error).rpartition(f"{type(error).__qualname__}: ")[2]
                found.append((type(error), re.sub("0x[0-9a-f]+", "", text)))
        assert next(steps, None) is None
    return found, {str(w.message) for w in caught if "padcollate" in w.filename}


def batches_of(dataset):
    indices = st.integers(0, len(dataset) - 1)
    return st.lists(st.lists(indices, min_size=1, max_size=5), min_size=1, max_size=3)


def is_readable(table, batches):
    """datasets itself fails on a few layouts."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return all(table.__getitems__(batch) for batch in batches)
    except Exception:
        return False


def assert_same_table(data, workers):
    table = data.draw(tables().flatmap(formatted))
    batches = data.draw(batches_of(table))
    assume(is_readable(table, batches))
    columnar = pc.Columnar(table)
    names = [*table.column_names, "a.x"]
    for code in data.draw(st.lists(collates(names), min_size=1, max_size=1 if workers else 6)):
        assert outcome(columnar, code, batches, workers) == outcome(table, code, batches, workers)


@MANY
@given(st.data())
def test_a_table_gives_the_same_batches_errors_and_warnings(data):
    assert_same_table(data, 0)


@pytest.mark.integration
@settings(max_examples=settings().max_examples // 3)
@given(st.data())
def test_a_table_gives_the_same_through_workers(data):
    assert_same_table(data, 2)


@given(st.data())
def test_an_arrow_table_gives_what_its_python_rows_give(data):
    table = data.draw(tables()).data.table
    rows, batches = table.to_pylist(), data.draw(batches_of(table))
    assert exactly(list(pc.Columnar(table))) == exactly(rows)
    for code in data.draw(st.lists(collates(table.column_names), min_size=1, max_size=6)):
        assert outcome(pc.Columnar(table), code, batches) == outcome(rows, code, batches)


DTYPES = st.sampled_from(["bool", "uint8", "int32", "int64", "float16", "float32", "float64"])
SHAPES = st.sampled_from([(), (2,), (3, 2), (0,)])
COLUMNS = st.tuples(DTYPES, SHAPES).flatmap(lambda kind: arrays.arrays(kind[0], (4, *kind[1])))


@MANY
@given(st.data(), st.lists(COLUMNS, min_size=1, max_size=2), st.booleans())
def test_tensors_and_arrays_give_what_their_rows_give(data, columns, strided):
    if strided:
        columns = [np.stack([column, column], -1)[..., 0] for column in columns]
    tensors = TensorDataset(*map(torch.from_numpy, columns))
    rows = [dict(enumerate(column[index] for column in columns)) for index in range(4)]
    batches, code = data.draw(batches_of(rows)), data.draw(collates([0]))
    assert outcome(pc.Columnar(tensors), code, batches) == outcome(tensors, code, batches)
    assert outcome(pc.Columnar(dict(enumerate(columns))), code, batches) == outcome(
        rows, code, batches
    )


MATRIX = scipy.sparse.random(6, 5, 0.4, dtype="float32", random_state=0)


@pytest.mark.parametrize("code", ["default_collate", "list", *map("Collate({})".format, RULES)])
@pytest.mark.parametrize(
    "targets",
    [None, range(6), np.arange(6), torch.ones(6, 2), list("abcdef"), MATRIX.astype("float64")],
    ids=lambda targets: type(targets).__name__,
)
def test_sparse_rows_give_the_same(code, targets):
    source, batches = pc.SparseRows(MATRIX, targets), [[5, 0, 0], [2]]
    assert outcome(pc.Columnar(source), code, batches) == outcome(source, code, batches)
    assert type(source.__getitems__([0])) is list


def long_table():
    """Its rows are long enough to be padded straight from the column."""
    random = np.random.default_rng(0)
    sizes = [200, 0, 300, 20, 280, 1]
    columns = {
        "ids": [random.integers(0, 999, n, np.int32) for n in sizes],
        "mask": [random.random(n) < 0.5 for n in sizes],
        "points": [random.random((n, 2), np.float32).tolist() for n in sizes],
        "label": sizes,
        "text": list("abcdef"),
        "meta": [{"size": n, "tags": [n, 1]} for n in sizes],
    }
    return datasets.Dataset.from_dict(columns).shuffle(0)


@pytest.mark.parametrize("kind", [None, "torch", "numpy"])
@pytest.mark.parametrize("name", ["ids", "mask", "points"])
def test_long_rows_give_the_same(kind, name):
    long = [index for index, size in enumerate(long_table()["label"]) if size > 100]
    table = long_table().select_columns([name]).with_format(kind)
    rows = table.__getitems__(range(len(table)))  # once, since formatting them is slow
    for rule in ARRAY_RULES:
        code, batches = f"Collate({{{name!r}: {rule}}})", [[0, 1, 2, 3, 4, 5], long]
        assert outcome(pc.Columnar(table), code, batches) == outcome(rows, code, batches), rule


@pytest.mark.parametrize("kind", [None, "torch", "numpy"])
@pytest.mark.parametrize(
    ("values", "rule"),
    [
        ([[[1], [2, 3, 4]], [[5, 6], [7, 8]]], "Pad(dim=0)"),
        ([[1_700_000_001.0], [0.1, 2.0]], "Pad()"),
        ([[0.1], [1e300, 2.0]], "Pad()"),
        ([[0.1], [0.2, 0.3]], "Pad(dtype='float64')"),
        ([[[1, 2]], [], [[3, 4, 5]]], "Pad(dim=1)"),
        ([[], [[1.5, 2]]], "Pad(dim=0)"),
        ([[], []], "Pad()"),
        ([[1], [300, 2]], "Pad(dtype='uint8', size=1, truncate='keep_end')"),
    ],
)
def test_values_at_the_edge_of_the_fast_path_give_the_same(kind, values, rule):
    table = datasets.Dataset.from_dict({"x": values}).with_format(kind)
    code, batches = f"Collate({{'x': {rule}}})", [list(range(len(values)))]
    assert outcome(pc.Columnar(table), code, batches) == outcome(table, code, batches)


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (long_table, "Collate(Pad(dim=0))"),
        (lambda: long_table().data.table, "Collate(Ragged())"),
        (lambda: long_table().with_format("torch", ["ids", "label", "text"]), "Collate()"),
        (lambda: long_table().with_format("numpy", ["mask"]), "Collate(Halved())"),
        (lambda: long_table().select_columns(["label", "text"]), "default_collate"),
        (lambda: TensorDataset(torch.ones(6, 2), torch.arange(6)), "default_collate"),
        (lambda: {"x": np.ones((6, 2)), "y": np.arange(6)}, "default_collate"),
        (lambda: {"x": torch.ones(6, 2)}, "Collate({'x': Pad(size=3), 'y': Maybe(Keep())})"),
        (lambda: pc.SparseRows(MATRIX, np.arange(6)), "Collate('stack')"),
        # Where torch's own collate needs a list, bare rows are made as one.
        *([(lambda: pc.SparseRows(MATRIX), "default_collate")] if _torch_stacks_rows() else []),
    ],
)
def test_no_sample_is_made_for_our_own_collate_functions(make, code, monkeypatch):
    dataset = Subset(pc.Columnar(make()), [5, 4, 3, 2, 1, 0])
    wanted = outcome(dataset, f"lambda batch: {code}(list(batch))", [[0, 1, 2, 3]])
    monkeypatch.setattr(Gathered, "as_list", None)
    monkeypatch.setattr(datasets.Dataset, "__getitem__", None)
    assert outcome(dataset, code, [[0, 1, 2, 3]]) == wanted
    assert wanted[0][0][0] in (dict, list, tuple, torch.Tensor)


def test_a_change_that_a_users_function_makes_to_the_samples_is_collated():
    def collate(batch):
        for sample in batch:
            sample["ids"].append(9)
            sample["new"] = 1
        return pc.Collate()(batch)

    table = datasets.Dataset.from_dict({"ids": [[1], [2, 3]]})
    for _ in range(2):
        (batch,) = DataLoader(pc.Columnar(table), 2, collate_fn=collate)
        assert (batch["ids"].data.tolist(), batch["new"].tolist()) == (
            [[1, 9, 0], [2, 3, 9]],
            [1, 1],
        )


def spoil(value):
    if isinstance(value, torch.Tensor):
        value.zero_()
    elif isinstance(value, np.ndarray):
        value.flags.writeable and value.fill(0)
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            spoil(part)


@pytest.mark.parametrize(
    "code", ["list", "default_collate", "Collate(Keep())", "Collate(Ragged())", "Collate(Pad())"]
)
@pytest.mark.parametrize(
    "make",
    [
        lambda: {"x": np.ones((2, 300), np.float32), "y": torch.ones(2, 300)},
        lambda: TensorDataset(torch.ones(2, 300)),
        lambda: datasets.Dataset.from_dict({"x": [[1] * 300] * 2}).with_format("torch"),
        lambda: datasets.Dataset.from_dict({"x": [[1] * 300] * 2}).with_format("numpy"),
        lambda: pc.SparseRows(scipy.sparse.eye(2), torch.ones(2, 3)),
    ],
)
def test_changing_a_batch_never_changes_the_source(make, code):
    dataset = pc.Columnar(make())
    before = exactly(list(dataset))
    for size in (1, 2):
        spoil(list(DataLoader(dataset, size, collate_fn=paste(code))))
    spoil(list(dataset))
    assert exactly(list(dataset)) == before


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_names_the_index_in_the_loaders_own_dataset(workers):
    table = datasets.Dataset.from_dict({"x": [[1, 2]] * 7 + [[1]], "path": list("abcdefgh")})
    dataset = Subset(pc.Columnar(table), [0, 1, 2, 3, 4, 7, 5, 6])
    loader = pc.make_loader(dataset, "stack", batch_size=4, num_workers=workers)
    assert "batch position 1 (dataset index 5, h) has [1]" in loading_error(loader)


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.with_transform(lambda rows: {"x": [[len(x)] for x in rows["ids"]]}),
        lambda table: table.with_format("torch", ["ids"], dtype=torch.float16),
    ],
)
def test_a_transform_or_an_option_of_the_format_is_obeyed(change):
    table = change(long_table())
    assert outcome(pc.Columnar(table), "Collate()", [[0, 1]]) == outcome(
        table, "Collate()", [[0, 1]]
    )


def test_a_format_that_is_set_later_is_followed():
    table = long_table()
    dataset = pc.Columnar(table)
    first = outcome(dataset, "Collate(Pad(dim=0))", [[0, 1]])
    table.set_format("torch", ["label"])
    assert first != outcome(dataset, "Collate()", [[0, 1]]) == outcome(table, "Collate()", [[0, 1]])


def test_decoded_images_are_read_beside_the_columns_that_are_gathered():
    pictures = [np.full((4, 4), value, np.uint8) for value in (1, 2, 3)]
    features = datasets.Features({"image": datasets.Image(), "y": datasets.Value("int32")})
    table = datasets.Dataset.from_dict({"image": pictures, "y": [1, 2, 3]}, features).shuffle(0)
    code = "Collate({'image': Stack()})"
    assert outcome(pc.Columnar(table), code, [[2, 0]]) == outcome(table, code, [[2, 0]])


class Negated(TensorDataset):
    def __getitem__(self, index):
        return (-super().__getitem__(index)[0],)


class NegatedColumnar(pc.Columnar):
    def __getitem__(self, index):
        return (-super().__getitem__(index)[0],)


@pytest.mark.parametrize(
    "dataset",
    [
        pc.Columnar(Negated(torch.arange(3))),
        NegatedColumnar(TensorDataset(torch.arange(3))),
        ConcatDataset([pc.Columnar(TensorDataset(-torch.arange(3)))]),
    ],
)
def test_a_subclass_or_a_wrapper_that_reads_by_rows_is_obeyed(dataset):
    assert next(iter(pc.make_loader(dataset, batch_size=3)))[0].tolist() == [0, -1, -2]


@pytest.mark.fork
def test_any_other_collate_function_gets_a_sequence_of_ordinary_samples():
    dataset = pc.Columnar({"x": torch.arange(4)})
    assert next(iter(DataLoader(dataset, 3)))["x"].tolist() == [0, 1, 2]
    batch = dataset.__getitems__([3, -4])
    assert (isinstance(batch, list), len(batch), batch[1], batch[:1]) == (
        False,
        2,
        {"x": 0},
        [{"x": 3}],
    )
    sent = list(DataLoader(dataset, 4, collate_fn=lambda samples: samples, num_workers=1))
    assert sent == [[{"x": 0}, {"x": 1}, {"x": 2}, {"x": 3}]]


@pytest.mark.parametrize(
    ("indices", "kind"), [([0, 4], IndexError), ([-5], IndexError), ([1.5], TypeError)]
)
def test_an_index_that_is_no_row_is_refused(indices, kind):
    with pytest.raises(kind):
        pc.Columnar({"x": np.arange(4)}).__getitems__(indices)


@pytest.mark.parametrize(
    ("source", "kind", "words"),
    [
        ({"x": np.ones(3), "y": torch.ones(4)}, ValueError, "'x' has 3 rows, and 'y' has 4"),
        ({"x": np.ones(2), "y": [[1], [2, 3]]}, TypeError, "'y' is a list"),
        ({"x": torch.tensor(1)}, TypeError, "'x' is a Tensor"),
        ({}, ValueError, "no columns"),
        ([{"x": 1}], TypeError, "this is a list of dict"),
        (Subset([1], [0]), TypeError, "this is a Subset"),
        (datasets.DatasetDict(train=long_table()), TypeError, "the splits 'train'"),
        (long_table().to_iterable_dataset(), TypeError, "IterableDataset"),
        (pa.table([[1], [2]], ["x", "x"]), ValueError, "'x', 'x'"),
    ],
)
def test_a_source_that_is_not_columns_of_one_length_is_refused_by_name(source, kind, words):
    with pytest.raises(kind, match=words):
        pc.Columnar(source)


@pytest.fixture
def mapped(tmp_path):
    """Sources of 4 MB that lie in files."""
    rows = np.arange(10**6, dtype=np.int32).reshape(-1, 500)
    np.save(tmp_path / "ids.npy", rows)
    datasets.Dataset.from_dict({"ids": list(rows)}).save_to_disk(tmp_path / "table")
    table = datasets.load_from_disk(tmp_path / "table").shuffle(0)
    return table, {"ids": np.load(tmp_path / "ids.npy", mmap_mode="r")}


def test_a_mapped_source_is_not_copied_or_pickled(mapped):
    for source in mapped:
        before = pa.total_allocated_bytes()
        dataset = pc.Columnar(source)
        wanted = outcome(dataset, "Collate()", [[0, 1999, 1000]])
        assert pa.total_allocated_bytes() - before < 10_000
        assert len(sent := pickle.dumps(dataset)) < 50_000
        assert outcome(pickle.loads(sent), "Collate()", [[0, 1999, 1000]]) == wanted


@pytest.mark.parametrize("method", ["spawn"])
def test_a_spawned_worker_reads_a_mapped_table(mapped, method):
    options = {"batch_size": 500, "num_workers": 1, "multiprocessing_context": method}
    batches = pc.make_loader(pc.Columnar(mapped[0]), "stack", **options)
    assert torch.cat([batch["ids"] for batch in batches]).tolist() == list(mapped[0]["ids"])


def test_a_column_that_a_sparse_row_lists_twice_is_summed():
    matrix = scipy.sparse.csr_matrix(([1, 2, 4], [1, 1, 0], [0, 2, 2, 3]), (3, 2))
    (batch,) = pc.make_loader(pc.Columnar(pc.SparseRows(matrix)), "stack", batch_size=3)
    assert batch.tolist() == [[0, 3], [0, 0], [4, 0]]


@pytest.mark.parametrize("workers", [0, 1])
def test_torchs_own_collate_takes_sparse_rows_that_have_no_targets(workers):
    (batch,) = DataLoader(pc.Columnar(pc.SparseRows(MATRIX)), 6, num_workers=workers)
    assert batch.tolist() == MATRIX.toarray().tolist()


def test_a_function_that_needs_a_list_is_told_so():
    loader = DataLoader(pc.Columnar({"x": np.arange(4)}), 2, collate_fn=lambda batch: batch.sort())
    assert "list(batch)" in loading_error(loader, AttributeError)
    with pytest.raises(TypeError, match="batch_sampler"):
        loader.dataset[[0, 1]]


@pytest.mark.parametrize(
    "view", ["m[100:1800]", "m[::-2, 1:-1]", "m.reshape(-1, 200)", "m.T", "np.asarray(m)[5:]"]
)
def test_a_view_of_a_mapped_array_stays_mapped(mapped, view):
    array = eval(view, {"m": mapped[1]["ids"], "np": np})
    sent = pickle.dumps(pc.Columnar({"x": array}))
    again = pickle.dumps(pickle.loads(sent))
    assert len(again) < 1000
    batch = pc.default_collate(pickle.loads(again).__getitems__([0, -1, 7]))
    assert batch["x"].tolist() == array[[0, -1, 7]].tolist()


class Unit(pa.ExtensionType):
    def __init__(self):
        super().__init__(pa.int64(), "tests.unit")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type, serialized):
        return cls()


def test_a_column_of_a_type_defined_in_python_is_read_by_rows():
    table = pa.table({"x": pa.ExtensionArray.from_storage(Unit(), pa.array([4, 5]))})
    expected = outcome(table.to_pylist(), "Collate()", [[1, 0]])
    assert outcome(pc.Columnar(table), "Collate()", [[1, 0]]) == expected


@pytest.mark.parametrize("value", [2, 2j])
def test_complex_columns_are_cast_as_their_rows_are(value):
    rows, code = (
        TensorDataset(torch.full((2, 3), value, dtype=torch.complex64)),
        "Pad(size=4, dtype='float32')",
    )
    assert outcome(pc.Columnar(rows), code, [[1, 0]]) == outcome(rows, code, [[1, 0]])


def epoch_of(loader):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return list(map(exactly, loader))
        except pc.CollateError as error:
            return type(error), re.sub("0x[0-9a-f]+", "", str(error))


@given(st.data(), st.booleans())
def test_make_loader_gives_a_table_the_batches_that_its_rows_give(data, is_subset):
    table = data.draw(tables().flatmap(formatted))
    dataset = Subset(table, range(len(table) - 1, -1, -1)) if is_subset else table
    assume(is_readable(table, [[row] for row in range(len(table))] + [range(len(table))]))
    collate = paste(data.draw(collates(table.column_names)), Halved=Halved)
    by_rows = DataLoader(dataset, len(table), collate_fn=collate)
    assert epoch_of(pc.make_loader(dataset, collate, batch_size=len(table))) == epoch_of(by_rows)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.fork)])
def test_make_loader_reads_no_row_and_keeps_the_users_dataset(monkeypatch, workers):
    table = datasets.Dataset.from_dict({"x": [[1, 2], [3], [4]]})
    pairs = TensorDataset(torch.arange(6).view(3, 2), torch.arange(3))
    for dataset in (table, pairs):
        expected = exactly(list(DataLoader(dataset, 2, collate_fn=pc.Collate())))

        def start(worker, dataset=dataset):
            assert torch.utils.data.get_worker_info().dataset is dataset

        loader = pc.make_loader(dataset, batch_size=2, num_workers=workers, worker_init_fn=start)
        monkeypatch.setattr(type(dataset), "__getitem__", None)
        assert exactly(list(loader)) == expected
        assert loader.dataset is dataset


def test_make_loader_honours_a_subclass_a_later_change_and_a_random_transform():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)[0]

    assert next(iter(pc.make_loader(Doubled(torch.arange(3)), batch_size=3))).tolist() == [0, 2, 4]
    pairs = TensorDataset(torch.arange(3))
    loader = pc.make_loader(pairs, batch_size=3)
    list(loader)
    pairs.tensors = (torch.ones(3),)
    assert next(iter(loader))[0].tolist() == [1, 1, 1]

    table = datasets.Dataset.from_dict({"x": range(4)})
    loader = pc.make_loader(table, batch_size=2)
    table.set_transform(lambda rows: {"x": torch.rand(len(rows["x"]))})
    first = [batch["x"].tolist() for batch in loader]
    loader.set_epoch(0)
    assert [batch["x"].tolist() for batch in loader] == first
    assert first[0] != first[1]


def test_make_loader_gives_a_users_collate_a_list():
    class Own(pc.Collate):
        def __call__(self, samples):
            return type(samples)

    pairs = TensorDataset(torch.arange(3))
    for collate in (Own(), lambda samples: type(samples)):
        assert list(pc.make_loader(pairs, collate, batch_size=3)) == [list]


@pytest.mark.fork
def test_make_loader_reads_what_a_worker_init_fn_has_left():
    def start(worker):
        torch.utils.data.get_worker_info().dataset.tensors = (torch.arange(3) + 100,)

    pairs = TensorDataset(torch.arange(3))
    ((batch,),) = pc.make_loader(pairs, batch_size=3, num_workers=1, worker_init_fn=start)
    assert batch.tolist() == [100, 101, 102]


@pytest.mark.parametrize(
    "choose", [torch.nonzero, np.argwhere, lambda mask: mask.nonzero()[:, 0], list]
)
def test_make_loader_follows_any_indices_of_a_subset(choose):
    subset = Subset(
        TensorDataset(torch.arange(8).view(4, 2)), choose(torch.tensor([1, 1, 1, 1]) > 0)
    )
    by_rows = DataLoader(subset, 4, collate_fn=pc.Collate("stack"))
    assert epoch_of(pc.make_loader(subset, "stack", batch_size=4)) == epoch_of(by_rows)
