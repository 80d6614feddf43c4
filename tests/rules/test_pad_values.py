"""Padding with a sample's own values."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import padcollate as pc
from tests.oracles import refusal
from tests.rules.test_pad import FORMS, fields


@given(
    fields(),
    st.sampled_from(list(FORMS)),
    st.sampled_from(["left", "right"]),
    st.sampled_from(["min", "edge", "wrap"]),
    st.sampled_from([None, 7]),
)
def test_it_equals_numpys_pad(field, form, side, mode, size):
    axes, tensors = field
    rule = pc.Pad(dim=tuple(axes), value=mode, side=side, size=size)
    batch = rule([FORMS[form](tensor) for tensor in tensors])
    for row, tensor in zip(batch.data, tensors):
        array = tensor.numpy()
        gaps = [width - own for width, own in zip(row.shape, array.shape)]
        margins = [(gap, 0) if side == "left" else (0, gap) for gap in gaps]
        if not array.size or mode == "min":
            wanted = np.pad(array, margins, constant_values=array.min() if array.size else 0)
        else:
            wanted = np.pad(array, margins, mode)
        assert row.tolist() == wanted.tolist()


@pytest.mark.parametrize(("mode", "last"), [("min", 2), ("edge", 3), ("wrap", 4)])
@pytest.mark.parametrize("dtype", [torch.uint16, torch.bfloat16])
def test_dtypes_that_numpy_or_torch_lack_in_part(mode, last, dtype):
    batch = pc.Bucket([4], value=mode)([torch.tensor([4, 2, 3]).to(dtype)])
    assert (batch.data.dtype, batch.data.tolist()) == (dtype, [[4, 2, 3, last]])


@pytest.mark.parametrize(("mode", "grad"), [("min", [4, 1]), ("edge", [1, 4]), ("wrap", [3, 2])])
def test_gradients_reach_the_values_that_are_repeated(mode, grad):
    sample = torch.tensor([1.0, 2.0], requires_grad=True)
    pc.Pad(size=5, value=mode)([sample]).data.sum().backward()
    assert sample.grad.tolist() == grad


def test_other_words_and_the_minimum_of_complex_numbers_are_refused():
    with pytest.raises(ValueError, match='"min", "edge" or "wrap"'):
        pc.Pad(value="reflect")
    assert "no minimum" in refusal(pc.Pad(value="min"), [[1j]])
