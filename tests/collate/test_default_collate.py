"""`default_collate` against torch's own."""

import collections
import dataclasses
import pickle
import types
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.utils.data import DataLoader, default_collate
from torch.utils.data._utils.collate import default_collate_fn_map
from torchvision import tv_tensors

import padcollate as pc
from padcollate import testing
from tests.oracles import fixes, loading_error, outline, refusal

Point = collections.namedtuple("Point", "x y")


class Tagged(torch.Tensor):
    pass


class Row(list):
    pass


def arrays():
    shapes = st.sampled_from([(), (0,), (3,), (2, 2)])
    dtypes = st.sampled_from([torch.float32, torch.float64, torch.int64, torch.uint8, torch.bool])
    forms = st.sampled_from([torch.clone, torch.Tensor.numpy, lambda t: t.as_subclass(Tagged)])
    return st.builds(lambda s, d, form: testing.arrays(s, dtype=d).map(form), shapes, dtypes, forms)


# A template is a strategy for samples of one structure.
SCALARS = [
    st.integers(-(2**63), 2**63 - 1),
    st.floats(allow_nan=False),
    st.booleans(),
    st.text(max_size=3),
    st.binary(max_size=3),
    st.integers(0, 99).map(np.int32),
    st.floats(-9, 9, width=32).map(np.float32),
    st.floats(-9, 9).map(np.float64),
    st.booleans().map(np.bool_),
    st.integers(-9, 9) | st.sampled_from([0.5, -2.25]) | st.booleans(),
    st.integers(0, 9).map(lambda start: range(start, start + 2)),
]
MAPPINGS = [dict, collections.OrderedDict, collections.UserDict, types.MappingProxyType]
SEQUENCES = [list, tuple, Row, collections.deque, collections.UserList]


def containers(inner, mappings):
    def mapping(fields, make):
        return st.fixed_dictionaries(fields).map(make)

    def sequence(fields, make):
        return st.tuples(*fields).map(make)

    keyed = st.dictionaries(st.sampled_from(["a", "b", 0]), inner)
    return (
        st.builds(mapping, keyed, st.sampled_from(mappings))
        | st.builds(sequence, st.lists(inner, max_size=3), st.sampled_from(SEQUENCES))
        | st.builds(sequence, st.tuples(inner, inner), st.just(Point._make))
    )


def templates(mappings=MAPPINGS):
    leaves = st.sampled_from(SCALARS) | arrays()
    return st.recursive(leaves, lambda inner: containers(inner, mappings), max_leaves=5)


def batches(mappings=MAPPINGS):
    return templates(mappings).flatmap(lambda sample: st.lists(sample, min_size=1, max_size=4))


@settings(max_examples=3 * settings().max_examples)
@given(batches())
def test_samples_of_one_structure_give_torchs_result(samples):
    assert outline(pc.default_collate(samples)) == outline(default_collate(samples))


@pytest.mark.fork
@settings(max_examples=6)
@given(st.lists(batches(MAPPINGS[:3]), min_size=12, max_size=12))
def test_a_worker_gives_torchs_result(many):
    def through_a_worker(collate):
        return list(DataLoader(many, None, num_workers=1, timeout=60, collate_fn=collate))

    wanted = [outline(default_collate(samples)) for samples in many]
    assert list(map(outline, through_a_worker(pc.default_collate))) == wanted


@settings(max_examples=5 * settings().max_examples)
@given(st.lists(templates().flatmap(lambda sample: sample) | st.none(), min_size=2, max_size=3))
def test_unrelated_samples_give_torchs_result_or_an_error_that_its_handlers_catch(samples):
    try:
        ours = pc.default_collate(samples)
    except pc.CollateError as error:
        try:
            default_collate(samples)
        except Exception as theirs:
            assert isinstance(error, type(theirs))
        return
    assert outline(ours) == outline(default_collate(samples))


@pytest.mark.parametrize(
    "samples",
    [
        [[1, 20, 4.5], [2, 30, 3.0]],
        [["source", "target"], ["a", "b"]],
        [([torch.ones(2), torch.zeros(2)], 1), ([torch.ones(2), torch.ones(2)], 0)],
        [np.array([1, 2]), [3, 4]],
        [np.ones(2, np.float32), torch.ones(2)],
        [[1, 2], (3, 4), np.array([5, 6])],
        [{"a": 1, "b": 2}, collections.OrderedDict(b=3, a=4)],
        [Point(1, 2), (3, 4)],
        [1, torch.tensor(2)],
        [0.5, np.float32(2), 3],
        ["text", None],
        ("a", "b"),
        np.ones((2, 3)),
        [torch.Size([2, 3])] * 2,
        [torch.nn.Parameter(torch.ones(2))] * 2,
        [tv_tensors.Image(torch.ones(1, 2, 2))] * 2,
        [torch.ones(2, device="meta")] * 2,
    ],
)
def test_ordinary_and_mixed_samples_give_torchs_result(samples):
    assert outline(pc.default_collate(samples)) == outline(default_collate(samples))


@pytest.mark.parametrize(
    ("samples", "words"),
    [
        ([{"a": 1}, {"a": 1, "b": 2}, {"a": 1}], "batch position 1 also has 'b'"),
        ([collections.defaultdict(int, a=1), collections.defaultdict(int)], "lacks 'a'"),
        ([torch.ones(2, dtype=torch.uint8), torch.full((2,), 300)], "dtype differs"),
        ([np.ones(2, np.float32), np.ones(2)], "dtype differs"),
        ([2**24 + 1, 0.5], "would change some"),
        ([0.5, 2**53 + 1], "would change some"),
        ([1, 1700000001.0], "would change some"),
        ([Point(1, 2), (1, 2, 3)], "their number differs"),
        ([Point(1, 2), collections.namedtuple("Other", "y x")(1, 2)], "type differs"),
        ([["a", "b"], "cd"], "type differs"),
        ([[1, 2], {3: 0, 4: 0}], "type differs"),
        ([np.ma.array([1], mask=True)] * 2, "mask"),
    ],
)
def test_where_torch_is_silently_wrong_it_raises(samples, words):
    assert words in refusal(pc.default_collate, samples)
    assert default_collate(samples) is not None


@dataclasses.dataclass
class Example:
    x: int


@pytest.mark.parametrize(
    "samples",
    [
        [torch.ones(2), torch.ones(3)],
        [{"x": [1, 2]}, {"x": [1]}],
        [{"x": 1}, {}],
        [{"x": 1}, {"x": None}],
        [{"x": None}, {"x": 1}],
        [{"x": 1}, None],
        [{"x": {1}}] * 2,
        [{"x": 2**70}, {"x": 1}],
        [{"x": 1}, {"x": "1"}],
        [{"x": torch.ones(2)}, {"x": np.ones(2, np.float32)}],
        [{"x": np.arange(3)[::-1]}] * 2,
        [{"x": np.array(["a"])}] * 2,
        [{"x": torch.ones(2).to_sparse()}] * 2,
        [{"x": [torch.ones(2), torch.ones(2)]}, {"x": [torch.ones(2), torch.ones(3)]}],
        [{"x": [{"a": 1}]}, {"x": [{"a": 1}, {"a": 2}]}],
        [Example(1)] * 2,
    ],
)
def test_where_torch_crashes_the_error_offers_a_collate_that_works(samples):
    with pytest.raises((RuntimeError, TypeError, KeyError, ValueError, OverflowError)):
        default_collate(samples)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for fix in fixes(refusal(pc.default_collate, samples)):
            assert fix(samples) is not None


def test_an_offered_collate_leaves_the_other_fields_as_torch_has_them():
    samples = [{"x": torch.ones(n), "size": [n, 2], "pair": ["a", "b"], "y": 0.5} for n in (1, 2)]
    batch = fixes(refusal(pc.default_collate, samples))[0](samples)
    assert batch.pop("x").lengths.tolist() == [1, 2]
    others = [{key: sample[key] for key in batch} for sample in samples]
    assert outline(batch) == outline(default_collate(others))


def test_an_error_in_a_worker_names_the_dataset_index():
    clips = [torch.ones(3 if index == 5 else 4) for index in range(8)]
    message = loading_error(DataLoader(clips, 4, num_workers=1, collate_fn=pc.default_collate))
    assert "batch position 1 (dataset index 5) has [3]" in message
    assert "check_dataset(dataset, collate=padcollate.default_collate)" in message


@pytest.mark.parametrize("kind", [Example, torch.Tensor])
def test_entries_in_torchs_table_are_obeyed(kind, monkeypatch):
    monkeypatch.setitem(default_collate_fn_map, kind, lambda batch, *, collate_fn_map: len(batch))
    samples = [{"example": Example(1), "y": 1} if kind is Example else [np.ones(2), 1]] * 3
    assert outline(pc.default_collate(samples)) == outline(default_collate(samples))


@pytest.mark.parametrize("workers", [0, 1])
def test_tensordicts_are_batched_as_torch_batches_them(workers):
    samples = [TensorDict(x=torch.full((2,), i), inner={"y": torch.tensor(i)}) for i in range(3)]
    (ours,) = DataLoader(samples, 3, num_workers=workers, collate_fn=pc.default_collate)
    theirs = torch.stack(samples)  # what tensordict registers with torch, from 0.15
    assert (type(ours), ours.batch_size) == (type(theirs), theirs.batch_size)
    assert (ours == theirs).all()
    assert "dtype differs" in refusal(pc.default_collate, [samples[0], samples[1].float()])


REFUSED_BY_TORCH = {
    "lists of different lengths": [["x"], ["x", "x"]],
    "arrays of strings": [np.array(["a"]), np.array(["b"])],
    "shapes": [torch.ones(3), torch.ones(1)],
    "a missing key": [{"a": 1, "b": 2}, {"a": 1}],
    "None first": [None, torch.ones(1)],
    "None later": [torch.ones(1), None],
    "an unknown type": [object(), object()],
    "a huge int": [2**70, 1],
    "no samples": [],
    "a later field": [(torch.ones(1), None), (torch.ones(1).double(), None)],
}


def raised(collate, samples, workers=0):
    batches = iter(DataLoader([samples], None, num_workers=workers, collate_fn=collate))
    with pytest.raises(Exception) as caught:
        next(batches)
    getattr(batches, "_shutdown_workers", list)()
    return caught.value


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.fork)])
@pytest.mark.parametrize("name", REFUSED_BY_TORCH)
def test_an_error_is_also_of_the_type_that_torch_raises(name, workers):
    samples = REFUSED_BY_TORCH[name]
    error = raised(pc.default_collate, samples, workers)
    assert isinstance(error, pc.CollateError)
    assert isinstance(error, type(raised(default_collate, samples, workers)))
    assert "cannot " in str(error) and "\\n" not in str(error)
    assert type(pickle.loads(pickle.dumps(error))) is type(error)


def test_an_error_keeps_its_own_type_and_gains_none_where_torch_is_silent():
    assert isinstance(raised(pc.default_collate, REFUSED_BY_TORCH["shapes"]), pc.ShapeMismatchError)
    extra_key = [{"a": 1}, {"a": 1, "b": 2}]
    assert type(raised(pc.default_collate, extra_key)) is pc.StructureMismatchError


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_allocates_no_output(workers):
    huge = torch.zeros(1).expand(2**50)
    assert isinstance(raised(pc.default_collate, [huge] * 2, workers), RuntimeError)
    mixed = raised(pc.default_collate, [huge, torch.zeros(1).half().expand(2**50)], workers)
    assert type(mixed) is pc.DtypeMismatchError  # torch would run out of memory


class Record(collections.abc.MutableMapping):
    """A shallow copy of it shares its items."""

    def __init__(self, **items):
        self.stored = items

    def __getitem__(self, key):
        return self.stored[key]

    def __setitem__(self, key, value):
        self.stored[key] = value

    def __delitem__(self, key):
        del self.stored[key]

    def __iter__(self):
        return iter(self.stored)

    def __len__(self):
        return len(self.stored)


def test_an_error_changes_no_sample():
    samples = [(Record(y=number), torch.ones(number + 1)) for number in range(3)]
    assert isinstance(raised(pc.default_collate, samples), RuntimeError)
    assert [type(record["y"]) for record, _ in samples] == [int] * 3
