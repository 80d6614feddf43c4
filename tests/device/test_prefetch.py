"""`prefetch` moves every tensor and nothing else, and stands in for its loader."""

import copy
import dataclasses
import pickle
from collections import OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from collections.abc import Mapping
from types import MappingProxyType, SimpleNamespace

import attrs
import numpy as np
import pydantic
import pytest
import torch
from tensordict import TensorDict, tensorclass
from torch.distributed.checkpoint.stateful import Stateful
from torchdata.stateful_dataloader import StatefulDataLoader

import padcollate as pc
from tests.oracles import lists

DEVICES = ["meta", pytest.param("cuda", marks=pytest.mark.gpu)]
Pair = namedtuple("Pair", "x name")


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: object
    name: object


@attrs.define
class Slotted:
    x: object
    name: object


class Model(pydantic.BaseModel):
    x: object
    name: object


@tensorclass
class Tensors:
    x: torch.Tensor
    name: str


class ReadOnly(Mapping):
    def __init__(self, items, note=None):
        self.store, self.note = dict(items), note

    def __getitem__(self, key):
        return self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return len(self.store)


def encoding(**items):
    from transformers import BatchEncoding

    return BatchEncoding(items)


CONTAINERS = {
    **{kind.__name__: kind for kind in (dict, OrderedDict, UserDict, Pair, Frozen, Slotted, Model)},
    "defaultdict": lambda **items: defaultdict(list, items),
    "proxy": lambda **items: MappingProxyType(items),
    "own mapping": lambda **items: ReadOnly(items),
    "encoding": encoding,
    "tensordict": lambda **items: TensorDict(items, batch_size=[]),
    "tensorclass": lambda **items: Tensors(**items, batch_size=[]),
}


def moved(batch, device="meta"):
    (found,) = pc.prefetch([batch], device)
    return found


def field(batch, name):
    return batch[name] if isinstance(batch, Mapping) else getattr(batch, name)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "kind",
    [pytest.param(k, marks=pytest.mark.integration if k == "encoding" else ()) for k in CONTAINERS],
)
@pytest.mark.parametrize("rule", [pc.Stack(), pc.Pad(side="left")], ids=repr)
def test_every_container_is_moved_and_left_as_it_was(device, kind, rule):
    batch = rule([CONTAINERS[kind](x=torch.ones(3), name=name) for name in "ab"])
    found = moved(batch, device)
    assert (type(found), type(field(found, "x"))) == (type(batch), type(field(batch, "x")))
    assert list(field(found, "name")) == ["a", "b"]
    assert getattr(found, "batch_size", None) == getattr(batch, "batch_size", None)
    for container, place in ((found, device), (batch, "cpu")):
        x = field(container, "x")
        assert {part.device.type for part in (x if isinstance(x, tuple) else [x])} == {place}


@pytest.mark.parametrize("device", DEVICES)
def test_every_result_is_moved(device):
    rules = {
        "ragged": pc.Ragged(),
        "rows": pc.PackRows(4),
        "packed": pc.PackSequence(),
        "items": pc.Each({0: pc.Maybe(pc.Pad(dim=0)), 1: "keep"}),
        "kept": "keep",
        "sparse": pc.Sparse(layout="coo"),
    }
    x = torch.ones(2)
    sample = dict.fromkeys(rules, x) | {"items": [(x, x)], "sparse": x.to_sparse()}
    batch = pc.Collate(rules)([sample, sample | {"kept": {"deep": [deque([x, "a"])]}}])
    found = moved(batch, device)
    packed, items = found["packed"], found["items"]
    tensors = [*found["ragged"], *found["rows"], packed.data, *packed[2:], found["sparse"]]
    tensors += [items.lengths, items.values[0].present, *items.values[0].data, *items.values[1]]
    tensors += [found["kept"][0], found["kept"][1]["deep"][0][0]]
    assert {tensor.device.type for tensor in tensors} == {device}
    assert packed.batch_sizes.is_cpu
    assert [type(found[key]) for key in rules] == [type(batch[key]) for key in rules]


def test_attributes_come_along_and_are_moved():
    batch = Frozen(torch.ones(1), "a")
    object.__setattr__(batch, "extra", [torch.ones(1)])
    assert moved(batch).extra[0].is_meta
    found = moved(ReadOnly({"x": torch.ones(1)}, note={"a": 1}))
    assert (found["x"].is_meta, found.note) == (True, {"a": 1})


def test_what_holds_no_tensor_is_the_same_object():
    class Quantity:
        def to(self, unit):
            raise AssertionError

    loop = []
    loop.append(loop)
    values = [np.ones(2), Frozen(1, "a"), torch.Size([2]), Quantity(), loop, {1}, range(2), dict]
    _, *found = moved([torch.ones(1), *values])
    assert all(ours is theirs for ours, theirs in zip(found, values, strict=True))


def test_no_constructor_is_called_and_no_attribute_is_lost():
    class Items(list):
        def __init__(self, *items):
            super().__init__(items)
            self.ids = []

    class Two(tuple):
        def __new__(cls, first, second):
            return super().__new__(cls, (first, second))

    class Tagged(ReadOnly):
        def __init__(self, items):
            super().__init__(items, note=[])

    @dataclasses.dataclass
    class Masked:
        __slots__ = ("__dict__", "slot")
        x: object
        _mask = None

    x = torch.ones(2)
    items, tagged, masked = Items(x, x), Tagged({"x": x}), Masked(x)
    items.ids = tagged.note = ["a"]
    masked._mask = masked.slot = x
    others = [Two(x, 1), x.max(0), SimpleNamespace(x=x), UserList([x])]
    items, tagged, masked, two, top, space, listed = moved([items, tagged, masked, *others])
    tensors = [*items, tagged["x"], masked.x, masked._mask, masked.slot, two[0], top.values]
    assert all(tensor.is_meta for tensor in [*tensors, space.x, listed[0]])
    assert (items.ids, tagged.note, len(items), type(two)) == (["a"], ["a"], 2, Two)


@pytest.mark.parametrize(
    "to",
    [
        lambda self, device: device,
        lambda self, dev: dev,
        lambda self, *given, **options: given[0],
        lambda self, dtype=None, device=None: device,
        lambda self, *, device: device,
    ],
)
def test_an_object_with_a_to_method_moves_itself(to):
    assert moved({"graph": type("Graph", (), {"to": to})()}) == {"graph": torch.device("meta")}


def test_it_stands_in_for_its_loader_every_epoch():
    loader = pc.make_loader([[n] for n in range(6)], "stack", batch_size=2, shuffle=True)
    same = pc.make_loader([[n] for n in range(6)], "stack", batch_size=2, shuffle=True)
    batches = pc.prefetch(loader, "cpu", transform=lambda batch: -batch)
    for _ in range(2):
        assert lists(batches) == lists(-batch for batch in same)
    assert (len(batches), batches.dataset, batches.sampler) == (3, loader.dataset, loader.sampler)
    batches.collate_fn = len
    assert list(batches) == [-2] * 3
    assert pc.prefetch(iter([]), "cpu")
    assert not hasattr(pc.prefetch([], "cpu"), "state_dict")
    assert isinstance(pc.prefetch(StatefulDataLoader([1]), "cpu"), Stateful)


def test_it_can_be_copied_and_pickled():
    batches = pc.prefetch([1, 2], "cpu")
    assert list(copy.copy(batches)) == list(pickle.loads(pickle.dumps(batches))) == [1, 2]


def test_other_devices_read_nothing_ahead():
    numbers = iter(range(5))
    assert (next(iter(pc.prefetch(numbers, "cpu"))), next(numbers)) == (0, 1)


def test_a_transform_cannot_end_the_epoch_quietly():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(pc.prefetch([[]], "cpu", transform=lambda batch: next(iter(batch))))


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((3, "cpu"), {}, "loader or other iterable"),
        (([], "gpu"), {}, "device must be"),
        (([], None), {}, "device must be"),
        (([], "cuda:99"), {}, "no device 'cuda:99'"),
        (([], "cpu"), {"transform": pc.audio.LogMel}, "function of a batch"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        pc.prefetch(*arguments, **options)
