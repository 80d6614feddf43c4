"""Conversions run the same few operations however many samples there are."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence, unpack_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import padcollate as pc
from tests.oracles import lists, operations

CONVERSIONS = {
    "to_padded": (pc.Ragged(dim=1), lambda batch: batch.to_padded(side="left").data),
    "to_ragged": (pc.Pad(dim=1, side="left"), lambda batch: batch.to_ragged().values),
    "to_packed": (pc.Pad(dim=1), lambda batch: batch.to_packed().data),
    "to_dense": (pc.Each(pc.Pad()), lambda batch: batch.to_dense()[0]),
    "padded max": (pc.Pad(dim=1), lambda batch: batch.pool("max")),
    "ragged mean": (pc.Ragged(dim=1), lambda batch: batch.pool("mean")),
    "ragged max": (pc.Ragged(dim=1), lambda batch: batch.pool("max")),
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_no_conversion_visits_each_sample_forward_or_backward(name):
    rule, convert = CONVERSIONS[name]

    def count(samples):
        batch = rule([torch.randn(2, 1 + i % 3) for i in range(samples)])
        inner = batch.values if name == "to_dense" else batch
        inner[0].requires_grad_()
        names = operations(lambda: convert(batch).sum().backward())
        assert inner[0].grad.any()
        return names

    count(2)  # pad values are made once
    assert count(4) == count(64)


@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=5),
    st.integers(0, 2),
    st.sampled_from(["right", "left"]),
    st.sampled_from([torch.float32, torch.bool, torch.uint16, torch.complex64, torch.bfloat16]),
)
def test_to_ragged_equals_joining_the_samples(sizes, axis, side, dtype):
    samples = [(torch.rand(n, 2, 3) * 3).int().movedim(0, axis).to(dtype) for n in sizes]
    ragged = pc.Pad(dim=axis, side=side, value=1, multiple_of=4)(samples).to_ragged()
    assert (ragged.axes, ragged.values.dtype) == ((axis,), dtype)
    assert ragged.values.is_contiguous()
    assert ragged.values.tolist() == torch.cat(samples, axis).tolist()
    assert ragged.lengths.tolist() == sizes


def test_to_packed_has_torchs_values_and_gradients():
    samples = [torch.randn(n, 2, requires_grad=True) for n in (2, 5, 3)]
    ours = pc.Pad(dim=0, side="left")(samples).to_packed()
    theirs = pack_sequence(samples, enforce_sorted=False)
    assert lists(unpack_sequence(ours)) == lists(samples)
    weights = torch.randn(10, 2)
    found, wanted = (torch.autograd.grad((p.data * weights).sum(), samples) for p in (ours, theirs))
    assert lists(found) == lists(wanted)


@pytest.mark.parametrize("lengths", [[4, 1], [-1, 3], [2], [1, 1, 1]])
def test_lengths_that_do_not_fit_never_take_another_samples_entries(lengths):
    with pytest.raises(pc.CollateError, match="each of 2 samples 0 to 3"):
        pc.PaddedBatch(torch.ones(2, 3), torch.tensor(lengths)).to_ragged()


@pytest.mark.parametrize("lengths", [[4, 1], [-1, 7]])
def test_lengths_that_do_not_add_up_are_refused_on_any_device(lengths):
    with pytest.raises(pc.CollateError, match="add up to the 6 entries"):
        pc.RaggedBatch(torch.ones(6, device="meta"), torch.tensor(lengths)).to_padded()


@pytest.mark.parametrize("axis", [0, 1])
def test_padded_data_is_no_view_and_lengths_may_be_narrow(axis):
    lengths = torch.tensor([1, 2], dtype=torch.uint16)
    data = pc.RaggedBatch(torch.ones(3, 3), lengths, dim=axis).to_padded().data
    assert (data._base, data.is_contiguous(), data.sum()) == (None, True, 9)


def test_to_ragged_can_be_exported():
    class Join(torch.nn.Module):
        def forward(self, data, lengths):
            return pc.PaddedBatch(data, lengths).to_ragged().values

    data = torch.arange(6).view(2, 3)
    exported = torch.export.export(Join(), (data, torch.tensor([3, 1])), strict=False).module()
    assert exported(data, torch.tensor([1, 2])).tolist() == [0, 3, 4]


def test_values_on_a_device_with_lengths_on_the_cpu_are_never_read():
    ragged = pc.RaggedBatch(torch.ones(6, 2, device="meta"), torch.tensor([1, 2, 3]))
    padded = ragged.to_padded()
    assert (padded.data.shape, padded.to_ragged().values.shape) == ((3, 3, 2), (6, 2))
    assert padded.to_packed().data.shape == (6, 2)
    assert ragged.pool("mean").shape == padded.pool("max").shape == (3, 2)


def test_a_nested_tensor_is_padded_to_the_longest_sample():
    batch = pc.Ragged()([torch.ones(n, 2) for n in (5, 30, 9)])
    nested = batch.to_nested()
    if torch.__version__ < "2.6":  # it cannot pad a jagged tensor
        nested = torch.nested.nested_tensor(list(nested.unbind()))
    dense = torch.nested.to_padded_tensor(nested, 0.0)
    assert dense.shape == (3, 30, 2)
    assert torch.equal(dense, batch.to_padded().data)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_gpu_converts_as_the_cpu_does(name):
    rule, convert = CONVERSIONS[name]
    batch = rule([torch.randn(2, 1 + i % 3) for i in range(9)])
    torch.testing.assert_close(convert(batch.to("cuda")).cpu(), convert(batch))


@pytest.mark.parametrize("rule", [pc.Pad(), pc.PackRows(4), pc.Each(pc.Maybe(pc.Pad()))], ids=repr)
def test_a_positional_non_blocking_reaches_every_part(rule):
    waits = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._to_copy.default and args[0].numel():
                waits.append(not kwargs.get("non_blocking"))
            return function(*args, **(kwargs or {}))

    batch = rule([torch.ones(2, 2)] if isinstance(rule, pc.Each) else [torch.ones(2)])
    with Recorder():
        batch.to("meta", torch.float32, True)
    assert waits == [False] * len(tree_leaves(batch))
