"""`ListBatch` and `MaybeBatch` go wherever the other results go."""

import collections

import pytest
import torch
from tensordict import TensorDict
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

import padcollate as pc
from tests.oracles import outline, plain
from tests.results.test_results import MOVES

Item = collections.namedtuple("Item", "x y")
ROWS = pc.Pad(shape=(2, None), dtype=torch.float32, side="left")
ONE, TWO = torch.rand(2, 1), torch.rand(2, 2)
LABEL = pc.Stack(shape=(), dtype=torch.int64)
FIELDS = {
    "padded items": (pc.Each(ROWS), [[ONE, TWO], [], [TWO]]),
    "dicts": (pc.Each({"x": ROWS, "y": LABEL}), [[{"x": ONE, "y": 4097}], [{"x": TWO, "y": 2}]]),
    "pairs": (pc.Each({0: ROWS}), [[(ONE, 1)], [(TWO, 2)]]),
    "labels": (pc.Maybe(LABEL, fill=-100), [1, None]),
    "optional lists": (pc.Maybe(pc.Each(ROWS)), [None, [ONE, TWO]]),
}


def batch_of(kind):
    rule, values = FIELDS[kind]
    return pc.Collate({0: rule})([(value,) for value in values])[0]


def through_a_worker(batch):
    (sent,) = DataLoader(
        [0], num_workers=1, collate_fn=lambda _: batch, multiprocessing_context="fork"
    )
    return sent


TRIPS = {
    **{name: move for name, move in MOVES.items() if name != "_replace"},
    "pinning": torch.utils.data._utils.pin_memory.pin_memory,
    "worker": through_a_worker,
}


@pytest.mark.parametrize(
    "trip", [*sorted(TRIPS.keys() - {"worker"}), pytest.param("worker", marks=pytest.mark.fork)]
)
@pytest.mark.parametrize("kind", FIELDS)
def test_it_arrives_whole(kind, trip, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.clone())
    batch = batch_of(kind)
    moved = TRIPS[trip](batch)
    assert outline(moved) == outline(batch)
    assert plain(moved.unbind()) == plain(FIELDS[kind][1])


@pytest.mark.parametrize("kind", FIELDS)
def test_a_move_reaches_every_tensor(kind):
    moved = batch_of(kind).to(torch.device("meta"))
    assert {tensor.device.type for tensor in tree_leaves(moved)} == {"meta"}


def test_a_float_cast_leaves_integer_fields_and_counts_alone():
    values, lengths = batch_of("dicts").to(torch.float16)
    assert (values["x"].data.dtype, values["y"].tolist()) == (torch.float16, [4097, 2])
    assert {lengths.dtype, values["x"].lengths.dtype} == {torch.int64}
    assert batch_of("labels").to(torch.float32).present.dtype == torch.bool


@pytest.mark.parametrize("make", [lambda **parts: parts, Item, lambda **parts: TensorDict(parts)])
def test_kept_items_move_too_and_keep_their_integers(make):
    batch = pc.Each("keep")([[make(x=ONE, y=torch.tensor(1))]]).to("meta", torch.float16)
    parts = batch.values[0] if make is Item else batch.values[0].values()
    assert [(part.is_meta, part.dtype) for part in parts] == [
        (True, torch.float16),
        (True, torch.int64),
    ]


def test_to_dense_masks_absent_items():
    data, mask = pc.Each(pc.Maybe(LABEL, fill=9))([[1, None], [2]]).to_dense(-1)
    assert (data.tolist(), mask.tolist()) == ([[1, -1], [2, -1]], [[True, False], [True, False]])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", FIELDS)
def test_pinning_and_moving_to_a_gpu(kind):
    batch = torch.utils.data._utils.pin_memory.pin_memory(batch_of(kind))
    assert plain(batch.to("cuda", non_blocking=True).unbind()) == plain(FIELDS[kind][1])
