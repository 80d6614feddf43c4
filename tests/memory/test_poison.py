"""Every byte of every output is written."""

import dataclasses

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import padcollate as pc
from padcollate import testing
from padcollate.memory.allocate import allocate, poisoned
from padcollate.testing.compare import digest

pytestmark = pytest.mark.filterwarnings("ignore:In field")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Unchanged(pc.ArrayRule):
    dim: int = 64

    def apply(self, field):
        return field.values


def array_rules(**options):
    return [
        pc.Stack(**options),
        pc.Pad(dim=0, **options),
        pc.Pad(dim=-1, side="left", value=1, multiple_of=4, **options),
        pc.Pad(dim=(0, 1), size=(3, 3), truncate="keep_end", **options),
        pc.Bucket(dim=0, **options),
        pc.Ragged(**options),
        pc.Ragged(dim=-1, **options),
        pc.PackSequence(**options),
        pc.PackRows(8, rows=6, **options),
        Unchanged(**options),
        Unchanged(dim=0, **options),
    ]


RULES = [
    None,
    *array_rules(),
    *array_rules(none="empty"),
    *array_rules(none="empty", shape=(None, 2), dtype=torch.float32),
    pc.Stack(none="empty", shape=(2, 2), dtype=torch.float32),
    pc.Keep(),
    pc.Pad(dim=0, value="min", none="empty"),
    pc.Pad(dim=(0, 1), value="edge", side="left", none="empty"),
    pc.Pad(dim=-1, value="wrap", multiple_of=8, none="empty"),
    pc.Each(),
    pc.Each(pc.Stack(shape=(2,), dtype=torch.float32)),
    pc.Each(pc.Pad(shape=(None,), dtype=torch.float32, size=4)),
    pc.Maybe(),
    pc.Maybe(pc.Stack(shape=(2, 2), dtype=torch.float32), fill=-1),
    pc.Maybe(pc.Pad(shape=(None, 2), dtype=torch.float32, size=4)),
    pc.Maybe(pc.Each(pc.Ragged(shape=(None,), dtype=torch.float32))),
    pc.Maybe(pc.Sparse(layout="dense")),
    pc.Sparse(layout="dense"),
    pc.audio.PadFeatures(pc.audio.Spectrogram(n_fft=4), multiple_of=4),
    pc.audio.PadFeatures(torch.nn.Tanh()),
]
FORMS = [lambda t: t, lambda t: t.numpy(), lambda t: t.tolist(), lambda t: t.to_sparse()]


@st.composite
def fields(draw):
    shape = draw(st.sampled_from([(None,), (2,), (None, 2), (2, 2), (2, None), (None, None)]))
    arrays = testing.arrays(shape, max_length=4).map(draw(st.sampled_from(FORMS)))
    return draw(st.lists(arrays | st.sampled_from([None, [], ()]), min_size=1, max_size=4))


def outcome(collate, values, byte):
    with poisoned(byte):
        try:
            return digest(collate([{"x": value} for value in values]))
        except pc.CollateError as error:
            return type(error)


@given(values=fields())
@example(values=[[[1.0, 2.0]], []])
@example(values=[torch.ones(2, 2), None])
@example(values=[[], []])
def test_no_poison_survives(values):
    for rule in RULES:
        collate = pc.Collate({"x": rule}) if rule else pc.Collate()
        assert outcome(collate, values, 0x01) == outcome(collate, values, 0x40), rule


def test_a_rule_that_leaves_memory_unwritten_shows():
    collate = pc.Collate({"x": lambda values: allocate((2,), torch.float32)})
    assert outcome(collate, [1], 0x01) != outcome(collate, [1], 0x40)


def test_no_built_in_rule_is_left_out():
    assert {rule._name() for rule in RULES if rule} >= set(pc.available())
