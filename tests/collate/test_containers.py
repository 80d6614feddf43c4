"""Samples that are other libraries' containers, or that hold more than their fields."""

import array
import collections
import dataclasses
import functools
import threading

import attrs
import numpy as np
import pandas as pd
import PIL.Image
import pydantic
import pytest
import torch
from sortedcontainers import SortedDict
from tensordict import TensorDict, tensorclass
from torch.utils.data import DataLoader
from torchvision import tv_tensors

import padcollate as pc
from tests.oracles import fixes, plain, refusal


@attrs.frozen
class Slotted:
    tokens: list = attrs.field(validator=attrs.validators.instance_of(list))
    label: int


class Model(pydantic.BaseModel, frozen=True, extra="allow"):
    tokens: list[int] = pydantic.Field(alias="ids")


def model(tokens, label):
    return Model(ids=tokens, label=label)


@pytest.fixture(params=["attrs", "pydantic", "tensordict", "archive"])
def samples(request, tmp_path):
    def archive(tokens, label):
        np.savez(tmp_path / f"{label}.npz", tokens=tokens, label=label)
        return np.load(tmp_path / f"{label}.npz")

    def tensordict(tokens, label):
        return TensorDict(tokens=torch.tensor(tokens), label=torch.tensor(label))

    make = {"attrs": Slotted, "pydantic": model, "tensordict": tensordict, "archive": archive}
    return [make[request.param]([7] * (1 + label), label) for label in range(3)]


def get(batch, key):
    return getattr(batch, key) if isinstance(batch, Slotted | Model) else batch[key]


@pytest.mark.parametrize(
    ("rules", "workers"),
    [
        (None, 0),
        ({"tokens": "pad"}, 0),
        ("report", 0),
        pytest.param(None, 1, marks=pytest.mark.fork),
    ],
)
def test_it_is_a_container(samples, rules, workers):
    report = pc.check_dataset(samples)
    collate = report.collate() if rules == "report" else pc.Collate(rules)
    (batch,) = DataLoader(samples, 3, num_workers=workers, collate_fn=collate)
    assert report.ok
    assert type(batch) is (type(samples[0]) if isinstance(samples[0], Slotted | Model) else dict)
    assert plain(get(batch, "tokens").unbind()) == [[7], [7, 7], [7, 7, 7]]
    assert get(batch, "label").tolist() == [0, 1, 2]
    assert plain(get(samples[0], "tokens")) == [7]


@pytest.mark.parametrize("rules", [{"x": "keep"}, {"x": list}, "keep"])
def test_keep_and_functions_receive_it_whole(samples, rules):
    kept = pc.Collate(rules)([{"x": sample} for sample in samples])["x"]
    assert list(map(id, kept)) == list(map(id, samples))


def test_a_report_fits_the_fields_of_objects_and_knows_their_lengths():
    samples = [Slotted([7] * count, 0) for count in (1, 2, 3)]
    report = pc.check_dataset(samples)
    assert report.collate() == pc.Collate({"tokens": "pad"})
    assert report.lengths("tokens").tolist() == [1, 2, 3]


@pytest.mark.parametrize("size", [[], [2]])
def test_stacked_tensordicts_gain_a_batch_axis(size):
    samples = [TensorDict({"x": torch.rand(2), "in": {"y": torch.rand(2, 3)}}, size) for _ in "abc"]
    batch = pc.Collate("stack")(samples)
    assert (type(batch), batch.batch_size) == (TensorDict, torch.Size([3, *size]))
    assert (batch == torch.stack(samples)).all()


def test_a_named_tuple_that_is_defined_for_each_sample_is_one_type():
    samples = [collections.namedtuple("Pair", "a b")(number, 0) for number in range(2)]
    assert pc.Collate()(samples).a.tolist() == [0, 1]


PIXELS = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)


@pytest.mark.parametrize(
    ("value", "wanted"),
    [
        (PIL.Image.fromarray(PIXELS), torch.tensor(PIXELS)),
        (pd.Series([1.5, 2.5], index=[9, 3]), torch.tensor([1.5, 2.5], dtype=torch.float64)),
        (range(1, 6, 2), torch.tensor([1, 3, 5])),
        (array.array("h", [1, 2]), torch.tensor([1, 2], dtype=torch.int16)),
        (memoryview(b"ab"), torch.tensor([97, 98], dtype=torch.uint8)),
        (b"a\0", torch.tensor([97, 0], dtype=torch.uint8)),
        (bytearray(b"ab"), torch.tensor([97, 98], dtype=torch.uint8)),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize("rule", [pc.Stack(), pc.Pad(dim=0), pc.Ragged()], ids=repr)
def test_a_named_field_may_hold_any_array_like(rule, value, wanted):
    batch = pc.Collate({"x": rule})([{"x": value}] * 2)["x"]
    torch.testing.assert_close(list(batch.unbind()), [wanted] * 2, rtol=0, atol=0)


def test_an_unnamed_image_is_offered_a_rule():
    samples = [(PIL.Image.new("RGB", (width, 2)), 0) for width in (3, 4)]
    assert fixes(refusal(pc.Collate(), samples))[0](samples)[0].data.shape == (2, 2, 4, 3)


def boxes(form, canvas=(9, 9)):
    return tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format=form, canvas_size=canvas)


@pytest.mark.parametrize(
    "collate",
    [pc.Collate({"x": "ragged"}), pc.Collate({"x": pc.Each()}), pc.Collate(), pc.default_collate],
    ids=["ragged", "each", "auto", "drop-in"],
)
def test_boxes_in_two_formats_are_never_joined(collate):
    message = refusal(collate, [{"x": boxes(form)} for form in ("XYXY", "XYWH", "XYXY")])
    assert "batch position 1 has format=XYWH" in message
    assert collate([{"x": boxes("XYXY")}, {"x": boxes("XYXY", (20, 20))}])


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([PIL.Image.new(mode, (2, 2)) for mode in ("RGB", "YCbCr")], "mode=YCbCr"),
        ([pd.DataFrame({"a": [1], "b": [2]}), pd.DataFrame({"b": [2], "a": [1]})], "'b', 'a'"),
        ([pd.Series([2**60 + 1, None], dtype="Int64")], "missing entries"),
        ([pd.DataFrame({"a": pd.array([1, None], dtype="Int64")})], "missing entries"),
        ([pd.array([1, None], dtype="Int64")], "missing entries"),
        ([pd.DataFrame({"id": [2**60 + 1], "b": [0.5]})], "would round an integer"),
        ([pd.Series({"a": 1, "b": 2}), pd.Series({"b": 2, "a": 1})], "labels='b', 'a'"),
        ([range(10**12)], "max_bytes"),
    ],
)
def test_an_array_like_is_refused_where_its_numbers_would_mislead(values, words):
    assert words in refusal(pc.Collate({"x": "stack"}), [{"x": value} for value in values])


class Tagged(dict):
    def __init__(self, *items, source=None, **more):
        super().__init__(*items, **more)
        self.source = source


@pytest.mark.parametrize("collate", [pc.Collate(), pc.default_collate], ids=["rules", "drop-in"])
def test_a_dicts_attribute_is_kept_for_every_sample(collate):
    assert collate([Tagged(x=1, source="a"), Tagged(x=2, source="a")]).source == "a"
    samples = [Tagged(x=1, source="a"), Tagged(x=2, source="b")]
    with pytest.warns(UserWarning, match="'source' differs"):
        assert collate(samples).source == ["a", "b"]
    assert samples[0].source == "a"


@dataclasses.dataclass
class Derived:
    x: int

    def __post_init__(self):
        self.double = 2 * self.x

    @functools.cached_property
    def triple(self):
        return 3 * self.x


def test_a_dataclass_keeps_what_post_init_set():
    samples = [Derived(1), Derived(2)]
    assert samples[0].triple == 3
    batch = pc.Collate()(samples)
    assert (batch.double, batch.triple.tolist()) == ([2, 4], [3, 6])
    assert [item.double for (item,) in pc.Each()([[sample] for sample in samples]).unbind()] == [
        2,
        4,
    ]
    with pytest.warns(UserWarning, match="has no value"):
        assert pc.Collate({0: pc.Maybe()})([(None,), (samples[1],)])[0].data.double == [None, 4]


@pytest.mark.fork
@pytest.mark.parametrize("make", [threading.Lock, lambda: torch.ones(1).to_mkldnn()])
def test_an_attribute_that_cannot_leave_a_worker_does_not_stop_the_batch(make):
    sample = Derived(1)
    sample.lock = make()
    (batch,) = DataLoader([sample], 1, num_workers=1, timeout=60, collate_fn=pc.Collate())
    assert (batch.double, batch.lock) == ([2], None)


class Row(collections.abc.Mapping):
    def __init__(self, items):
        self.names, self.numbers = list(items), list(items.values())

    def __getitem__(self, key):
        return dict(zip(self.names, self.numbers))[key]

    def __iter__(self):
        return iter(self.names)

    def __len__(self):
        return len(self.names)


@pytest.mark.filterwarnings("error:In ")
@pytest.mark.parametrize("collate", [pc.Collate(), pc.default_collate], ids=["rules", "drop-in"])
@pytest.mark.parametrize("make", [Row, lambda items: collections.ChainMap({}, items)])
@pytest.mark.parametrize("second", [1, 10])
def test_a_mappings_inner_store_is_no_attribute(collate, make, second):
    batch = collate([make({"a": 1, "b": 2}), make({"a": second, "b": 2})])
    assert plain(batch) == {"a": [1, second], "b": [2, 2]}


class WithSlot(dict):
    __slots__ = ("__dict__", "slot")


@pytest.mark.parametrize("name", ["slot", "_meta", "x"])
def test_no_attribute_is_silently_the_first_samples(name):
    samples = [WithSlot(x=1), WithSlot(x=2)]
    for number, sample in enumerate(samples):
        setattr(sample, name, {"x": number})
    with pytest.warns(UserWarning, match="differs"):
        assert getattr(pc.Collate()(samples), name) == [{"x": 0}, {"x": 1}]


def test_a_list_that_all_items_share_is_not_dealt_out_among_them():
    batch = pc.Each()([[Tagged(x=number, source=["cat", "dog"])] for number in range(2)])
    assert [item.source for (item,) in batch.unbind()] == [["cat", "dog"]] * 2


@tensorclass
class Clip:
    x: torch.Tensor


@pytest.mark.parametrize("workers", [0, 1])
def test_a_tensorclass_comes_back_in_working_order(workers):
    samples = [Clip(x=torch.full((2,), number), batch_size=[]) for number in range(3)]
    (stacked,) = DataLoader(samples, 3, num_workers=workers, collate_fn=pc.Stack())
    assert (stacked.batch_size, stacked.to("cpu")[1].x.tolist()) == (torch.Size([3]), [1, 1])
    (padded,) = DataLoader(samples, 3, num_workers=workers, collate_fn=pc.Pad())
    assert (padded.batch_size, padded.x.lengths.tolist()) == (torch.Size([]), [2, 2, 2])


class Pair(tuple):
    def __init__(self, parts):
        self.first, self.second = self


@dataclasses.dataclass
class Cached:
    x: int
    _total = None

    @property
    def total(self):
        self._total = torch.as_tensor(self.x).sum() if self._total is None else self._total
        return self._total


@pytest.mark.filterwarnings("error:In ")
def test_what_a_container_derives_from_its_fields_is_derived_for_the_batch():
    assert pc.Stack()([Pair((1, 0)), Pair((2, 1))]).first.tolist() == [1, 2]
    assert plain(pc.Stack()([SortedDict(x=1), SortedDict(x=2)])) == {"x": [1, 2]}
    samples = [Cached(1), Cached(2)]
    assert (samples[0].total, pc.Stack()(samples).total) == (1, 3)


@pytest.mark.filterwarnings("error:In ")
@pytest.mark.parametrize("make", [lambda: float("nan"), lambda: pd.DataFrame([1]), object])
def test_an_attribute_that_is_alike_in_all_samples_stays_as_it_is(make):
    first = make()
    assert pc.Stack()([Tagged(x=1, source=first), Tagged(x=2, source=make())]).source is first
