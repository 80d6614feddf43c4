"""A model's output, put back in its batch, equals the model's output for each sample alone."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import padcollate as pc
from tests.processes import python

LENGTHS = st.lists(st.integers(0, 9), min_size=1, max_size=5)
RULES = [pc.Pad(dim=0), pc.Pad(dim=0, side="left"), pc.Ragged(dim=0), pc.PackRows(12)]


def sequences(lengths):
    return [torch.randn(length, 3, dtype=torch.float64) for length in lengths]


@given(LENGTHS, st.sampled_from(RULES), st.booleans())
def test_outputs_and_gradients_are_those_of_each_sample_alone(lengths, rule, moves_axis):
    samples, layer = sequences(lengths), torch.nn.Linear(3, 5).double()
    batch = rule(samples)
    output = layer(batch[0]).tanh()
    result = batch.with_data(output.mT, dim=-1) if moves_axis else batch.with_data(output)
    assert isinstance(result, batch._plain)
    found = result.unbind()
    if moves_axis and not isinstance(rule, pc.PackRows):
        found = [sample.T for sample in found]
    wanted = [layer(sample).tanh() for sample in samples]
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(
        *(torch.autograd.grad(torch.cat(each).sum(), layer.bias) for each in (found, wanted))
    )


@given(st.lists(st.integers(1, 12), min_size=1, max_size=5), st.integers(1, 4))
def test_a_strided_convolution_with_its_new_lengths(lengths, stride):
    samples = [sample.T for sample in sequences(lengths)]
    layer = torch.nn.Conv1d(3, 2, 3, stride, padding=1).double()
    batch = pc.Pad(dim=-1)(samples)
    result = batch.with_data(layer(batch.data), (batch.lengths - 1) // stride + 1)
    torch.testing.assert_close(
        result.pool("mean"), torch.stack([layer(x).mean(1) for x in samples])
    )


def test_channels_that_a_convolution_puts_before_the_time_are_not_taken_for_it():
    batch = pc.Pad(dim=-1)([torch.randn(length) for length in (900, 400, 600)])
    output, lengths = torch.nn.Conv1d(1, 512, 10, 5)(batch.data[:, None]), batch.lengths // 5 - 1
    with pytest.raises(pc.ShapeMismatchError, match="dim=1"):
        batch.with_data(output, lengths)
    assert batch.with_data(output, lengths, dim=1).pool("mean").shape == (3, 512)
    assert batch.with_data(output.mT, lengths).pool("mean").shape == (3, 512)


def test_images_take_a_row_of_new_sizes():
    images = [torch.rand(3, 8, 4), torch.rand(3, 2, 6)]
    batch, halve = pc.Pad(dim=(-2, -1))(images), torch.nn.AvgPool2d(2)
    result = batch.with_data(halve(batch.data), batch.lengths // 2)
    torch.testing.assert_close(result.unbind(), [halve(image) for image in images])


def test_a_ragged_batch_takes_new_lengths_as_a_list():
    batch = pc.Ragged()([[1, 2, 3, 4], [5, 6]])
    assert batch.with_data(batch.values[::2], [2, 1]).pool("sum").tolist() == [4, 5]


@pytest.mark.parametrize(
    "use", [lambda b: b.pool("mean"), lambda b: b.mask(), lambda b: b.unbind()]
)
def test_replacing_the_data_by_something_shorter_is_an_error(use):
    batch = pc.Pad()([[1.0, 1, 1, 1], [1.0, 1]])
    with pytest.raises(pc.ShapeMismatchError, match="with_data"):
        use(batch._replace(data=batch.data[:, ::2]))


@pytest.mark.parametrize(
    ("rule", "change", "words"),
    [
        (pc.Pad(), lambda b: b.with_data(b.data[:, ::2]), "pass the new lengths"),
        (pc.Pad(), lambda b: b.with_data(b.data[:, ::2], b.lengths), "run from 2 to 4"),
        (pc.Pad(), lambda b: b.with_data(b.data[:, ::2], b.lengths / 2), "whole numbers"),
        (pc.Pad(), lambda b: b.with_data(b.data, b.lengths - 3), "run from -1"),
        (pc.Pad(), lambda b: b.with_data(b.data, [1]), "lengths has shape"),
        (pc.Pad(), lambda b: b.with_data(b.data.T), "batch_first"),
        (pc.Pad(), lambda b: b.with_data(b.data.sum(1)), "already pooled"),
        (pc.Pad(), lambda b: b.with_data((b.data, None)), "not a tuple"),
        (pc.Pad(side="left"), lambda b: b.with_data(b.data[:, ::2], [2, 1]), "pad on the right"),
        (pc.Ragged(), lambda b: b.with_data(b.values[::2]), "pass the new lengths"),
        (pc.Ragged(), lambda b: b.with_data(b.values[::2], [2, 2]), "add up to 4"),
        (pc.Ragged(), lambda b: b._replace(values=b.values[::2]).pool("sum"), "add up to 6"),
        (pc.PackRows(8), lambda b: b.with_data(b.data[:, ::2], [2, 1]), "instead of packing"),
    ],
)
def test_an_output_that_does_not_fit_is_refused(rule, change, words):
    with pytest.raises((pc.CollateError, TypeError), match=words):
        change(rule([[1.0, 1, 1, 1], [1.0, 1]]))


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_it_stays_on_its_device(rule, device):
    # A tensor on meta has no values, so code that would wait for a GPU fails there.
    batch = rule(sequences([3, 2])).to(device)
    result = batch.with_data(batch[0][..., :2])
    assert {tensor.device.type for tensor in result} == {device}
    assert result[0].shape[-1] == 2


COMPILED = """
import torch, padcollate as pc

def strided(batch):
    output = batch.data[:, ::2].transpose(1, 2)
    return batch.with_data(output, (batch.lengths + 1) // 2, dim=-1).pool("mean")

def doubled(batch):
    return batch.with_data(batch[0] * 2)

for function, rule in [(strided, pc.Pad(dim=0)), (doubled, pc.Ragged()), (doubled, pc.PackRows(9))]:
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for lengths in [(5, 2), (7, 1, 4), (3, 8)]:
        batch = rule([torch.randn(length, 3) for length in lengths])
        found, wanted = compiled(batch), function(batch)
        assert type(found) is type(wanted)
        torch.testing.assert_close(found, wanted)
print("equal")
"""


@pytest.mark.integration
def test_it_compiles_whole_in_a_process_that_has_not_seen_the_new_axis():
    assert python("-c", COMPILED).stdout == "equal\n"


def test_waveforms_that_gain_channels_need_dim():
    batch = pc.Pad()([torch.ones(8), torch.ones(4)])
    convolved = torch.nn.Conv1d(1, 8, 2, stride=2)(batch.data[:, None])
    with pytest.raises(pc.ShapeMismatchError, match="dim=-1 after a convolution"):
        batch.with_data(convolved)
    shapes = [clip.shape for clip in batch.with_data(convolved, [4, 2], dim=-1).unbind()]
    assert shapes == [(8, 4), (8, 2)]
    ids = pc.Pad()([[1] * 8, [1] * 4])
    assert ids.with_data(torch.nn.Embedding(2, 4)(ids.data)).unbind()[1].shape == (4, 4)


@pytest.mark.parametrize(("rule", "classes"), [(pc.Pad(dim=-1), 1), (pc.Ragged(dim=-1), 0)])
def test_an_output_that_has_lost_an_axis_asks_for_dim(rule, classes):
    logits = rule([torch.randn(5, 7), torch.randn(5, 3)])
    with pytest.raises(pc.ShapeMismatchError, match="Say where it is now, as in dim=-1"):
        logits.with_data(logits[0].argmax(classes))
    assert list(map(len, logits.with_data(logits[0].argmax(classes), dim=-1).unbind())) == [7, 3]
