"""What a plug-in can do with a `Field`."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import padcollate as pc
from padcollate import testing
from tests.oracles import fixes, outline, refusal


@dataclasses.dataclass(frozen=True, kw_only=True)
class Using(pc.ArrayRule):
    work: object

    def apply(self, field):
        return self.work(field)


class Slow(torch.Tensor):
    """A subclass takes the check that assumes nothing."""


FORMS = [lambda t: t, lambda t: t.numpy(), lambda t: t.tolist() if t.numel() else t]
WORKS = [
    pc.Field.stack,
    pc.Field.join,
    lambda field: field.join(-1),
    pc.Field.pad,
    lambda field: field.pad(-1, value=1, side="left"),
    lambda field: field.truncate(0, 2, keep="end").pad(size=2),
    lambda field: [field.values, field.shapes, field.lengths(-1), field.varying_axes()],
    lambda field: [field.ndim, field.dtype, field.device],
]


def outcome(work, values):
    try:
        return outline(pc.Collate({0: Using(work=work)})([(value,) for value in values]))
    except pc.CollateError as error:
        return type(error)


@given(st.data())
def test_the_quick_checks_equal_the_one_that_assumes_nothing(data):
    shapes = st.sampled_from([(), (2,), (None,), (None, 2), (2, None), (None, 1, 2)])
    dtypes = st.sampled_from([torch.float32, torch.int64, torch.bool])
    kinds = st.builds(testing.arrays, shapes, dtype=dtypes, max_length=st.just(3))
    tensors = data.draw(testing.batches(data.draw(kinds), max_size=4))
    form = data.draw(st.sampled_from(FORMS if tensors[0].ndim else FORMS[:2]))
    if form is not FORMS[2] and data.draw(st.booleans()):
        tensors.insert(data.draw(st.integers(0, 1)), data.draw(data.draw(kinds)))
    slow = [tensor.as_subclass(Slow) for tensor in tensors]
    for work in WORKS:
        assert outcome(work, list(map(form, tensors))) == outcome(work, slow)


@pytest.mark.parametrize("work", [*WORKS, lambda field: None])
@pytest.mark.parametrize(
    "odd",
    [
        torch.ones(2, device="meta"),
        torch.ones(2).to_sparse(),
        torch.ones(2).to_mkldnn(),
        torch.ones(2).double(),
        torch.ones(2, 1),
        torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged),
    ],
    ids=["meta", "sparse", "mkldnn", "double", "rank", "nested"],
)
def test_no_array_rule_succeeds_on_values_that_do_not_belong_together(work, odd):
    assert "batch position 2" in refusal(Using(work=work), [torch.ones(2), torch.ones(2), odd])


def allocates(field):
    return field.allocate((300_000,), field.dtype, value=2)


def test_a_plug_in_gets_the_byte_limit_and_shared_memory():
    rule = Using(work=allocates)
    assert "max_bytes" in refusal(pc.Collate(rule, max_bytes=10**6), [torch.ones(2)])
    (batch,) = DataLoader([torch.ones(2)], 1, num_workers=1, collate_fn=rule)
    assert (batch.is_shared(), batch.unique().tolist()) == (True, [2])


def test_a_plug_in_that_pads_is_offered_fixes_like_any_rule():
    samples = [torch.ones(2, 3), torch.ones(2, 4)]
    message = refusal(Using(work=pc.Field.pad), samples, pc.ShapeMismatchError)
    assert fixes(message) == [pc.Collate(pc.Pad(dim=-1))]


def test_a_plug_ins_fixes_are_offered_only_if_they_work():
    def refuse(field):
        options = {"To join": pc.Ragged(), "To stack": "stack", "To do this": {"unknown": 1}}
        raise field.error([1], "no", detail=lambda i: f"is number {i}", advice="Hm.", fixes=options)

    assert refusal(Using(work=refuse), [[1], [2, 3]]).splitlines() == [
        "cannot collate the samples: no.",
        "  batch position 1 is number 1",
        "Hm.",
        "To join:                         Collate(Ragged())",
        "To stack, and to pad that axis:  Collate(Pad(dim=-1))",
    ]


def test_collating_something_else_midway_leaves_a_field_as_it_was():
    def interrupted(field):
        field.lengths()
        pc.Pad()([torch.full((9,), 7.0)] * 9)
        return field.pad()

    assert Using(work=interrupted)([torch.ones(2), torch.ones(1)]).data.tolist() == [[1, 1], [1, 0]]


def test_a_rule_can_hand_its_field_to_another():
    def halves(field):
        return pc.Pad(dtype="float64").apply(field.with_values([v / 2 for v in field.values]))

    assert outline(Using(work=halves)([[1], [2, 3]]).data) == outline(
        torch.tensor([[0.5, 0], [1, 1.5]], dtype=torch.float64)
    )


def test_rule_laws_find_memory_that_was_left_unwritten():
    with pytest.raises(AssertionError, match="unwritten"):
        testing.assert_rule_laws(Using(work=writes_no_padding))


def writes_no_padding(field):
    out = field.allocate((len(field.values), 13), field.dtype)
    for row, value in zip(out, field.values):
        row[: len(value)] = value
    return out


@pytest.mark.parametrize(
    "rule", ["stack", "pad", "ragged", pc.PackRows(2**20), pc.Each()], ids=repr
)
@pytest.mark.parametrize("form", [torch.ones, np.ones, lambda size: [1] * size])
@pytest.mark.parametrize("size", [2, 2**20])
def test_outputs_are_ordinary_tensors_that_can_be_resized(rule, form, size):
    if isinstance(rule, pc.Each) and size > 2:
        size = 3
    batch = pc.Collate(rule)([(form(size), 1)] * 2)
    for tensor in torch.utils._pytree.tree_leaves(batch):
        assert tensor.resize_(tensor.numel() + 9).ndim == 1


def test_a_fault_in_the_values_is_reported_even_if_the_rule_catches_it():
    def catching(field):
        try:
            return torch.stack(field.values)
        except ValueError:
            raise field.error(0, "cannot stack") from None

    refusal(Using(work=catching), [torch.ones(1), torch.ones(1).long()], pc.DtypeMismatchError)
