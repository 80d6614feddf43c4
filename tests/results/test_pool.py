import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import padcollate as pc
from tests.rules.test_pad import fields

HOWS = ["mean", "sum", "max"]


def alone(sample, axes, how):
    rest = [size for axis, size in enumerate(sample.shape) if axis not in axes]
    if not sample.numel():
        return torch.zeros(rest, dtype=torch.float64)
    return {"mean": torch.mean, "sum": torch.sum, "max": torch.amax}[how](sample.double(), axes)


@pytest.mark.parametrize("how", HOWS)
@given(field=fields(), side=st.sampled_from(["left", "right"]))
def test_it_equals_reducing_each_sample_alone(how, field, side):
    axes, samples = field
    dtype = samples[0].dtype
    value = math.nan if dtype.is_floating_point else 1
    batches = [pc.Pad(dim=tuple(axes), side=side, value=value)(samples)]
    batches += [pc.Ragged(dim=axes[0])(samples)] if len(axes) == 1 else []
    wanted = torch.stack([alone(sample, axes, how) for sample in samples])
    if how != "max" and not dtype.is_floating_point:
        dtype = torch.float32 if how == "mean" else torch.int64
    for batch in batches:
        torch.testing.assert_close(batch.pool(how), wanted.to(dtype))


@pytest.mark.parametrize("rule", [pc.Pad(dim=0), pc.Ragged()], ids=repr)
@pytest.mark.parametrize("how", HOWS)
def test_gradients_are_right_and_finite_beside_an_empty_sample(rule, how):
    def pooled(first, second):
        return rule([first, first[:0], second]).pool(how)

    samples = [torch.randn(n, 2, dtype=torch.float64, requires_grad=True) for n in (3, 1)]
    assert torch.autograd.gradcheck(pooled, samples)


@pytest.mark.parametrize("rule", [pc.Pad(), pc.Ragged()], ids=repr)
def test_narrow_dtypes_neither_overflow_nor_drift(rule):
    halves = rule([torch.full((4000,), 6e4, dtype=torch.float16)]).pool("mean")
    assert (halves.dtype, halves.tolist()) == (torch.float16, [6e4])
    assert rule([torch.full((999,), 255, dtype=torch.uint8)]).pool("sum").tolist() == [999 * 255]
    assert rule([torch.tensor([40_000, 2]).to(torch.uint16)]).pool("max").tolist() == [40_000]
    assert rule([torch.full((10**6,), 0.1)]).pool("mean").item() == pytest.approx(0.1, rel=1e-6)
    assert rule([[2**62, 2**62]]).pool("mean").item() == 2**62


@pytest.mark.parametrize("rule", [pc.Pad(), pc.Ragged()], ids=repr)
def test_the_maximum_of_negatives_is_not_the_padding(rule):
    assert rule([[-3.0], [-math.inf, -math.inf], []]).pool("max").tolist() == [-3, -math.inf, 0]
    with pytest.raises(ValueError, match="how must be one of"):
        rule([[1]]).pool("median")


@pytest.mark.parametrize("rule", [pc.Pad(), pc.Ragged()], ids=repr)
@pytest.mark.parametrize("how", HOWS)
def test_it_reads_no_value_on_the_host(rule, how):
    assert rule([[1.0], [2.0, 3.0]]).to("meta").pool(how).shape == (2,)
