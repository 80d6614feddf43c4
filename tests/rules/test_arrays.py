"""What every array rule does with awkward arrays and with casts."""

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import padcollate as pc
from tests.oracles import lists, refusal

RULES = [pc.Stack(), pc.Pad(dim=0), pc.Pad(dim=1), pc.Ragged(), pc.PackRows(8)]


def read_only(array):
    array.flags.writeable = False
    return array


def unaligned(array):
    record = np.zeros(array.shape, [("pad", "u1"), ("value", array.dtype)])
    record["value"] = array
    return record["value"]


AWKWARD = {
    "strided": lambda a: np.repeat(a, 2, 1)[:, ::2],
    "negative stride": lambda a: a[::-1].copy()[::-1],
    "read-only": read_only,
    "big-endian": lambda a: a.astype(">f4"),
    "unaligned": unaligned,
    "uint16": lambda a: a.astype(np.uint16),
    "bfloat16": lambda a: torch.tensor(a).bfloat16(),
    "float16": lambda a: torch.tensor(a).half(),
    "bool": lambda a: torch.tensor(a) > 2,
    "complex": lambda a: torch.tensor(a) * 1j,
    "conjugated": lambda a: (torch.tensor(a) * 1j).conj(),
    "negated view": lambda a: (torch.tensor(a) * 1j).conj().imag,
    "expanded": lambda a: torch.tensor(a)[:1].expand(a.shape),
    "parameter": lambda a: torch.nn.Parameter(torch.tensor(a), requires_grad=False),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize("form", AWKWARD)
@pytest.mark.parametrize(("count", "width"), [(1, 2), (3, 2), (2, 17_000)])
def test_awkward_arrays_keep_their_values(rule, form, count, width):
    samples = [
        AWKWARD[form](np.arange(3 * width, dtype=np.float32).reshape(3, -1) + i)
        for i in range(count)
    ]
    wanted = [
        (s.resolve_conj().resolve_neg() if isinstance(s, torch.Tensor) else s).tolist()
        for s in samples
    ]
    batch = rule(samples)
    assert lists(batch.unbind()) == wanted
    assert type(batch if isinstance(batch, torch.Tensor) else batch[0]) is torch.Tensor


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_a_memory_map_beside_a_tensor_and_a_list(rule, tmp_path):
    values = np.arange(6, dtype=np.float32).reshape(3, 2)
    np.save(tmp_path / "a.npy", values)
    samples = [np.load(tmp_path / "a.npy", mmap_mode="r"), torch.tensor(values), values.tolist()]
    assert lists(rule(samples).unbind()) == [values.tolist()] * 3


@pytest.mark.parametrize("rule", [*RULES, pc.PackSequence()], ids=repr)
@pytest.mark.parametrize("wrap", [torch.ones, np.ones])
def test_the_output_never_aliases_a_lone_input(rule, wrap):
    sample = wrap((3, 2))
    batch = rule([sample])
    (batch if isinstance(batch, torch.Tensor) else batch[0]).zero_()
    assert sample.sum() == 6


@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize("width", [2, 40_000])
def test_inputs_stay_resizable(rule, width):
    sample = torch.ones(3, width)
    rule([sample, sample])
    assert sample.untyped_storage().resizable()


@pytest.mark.parametrize("rule", RULES, ids=repr)
@pytest.mark.parametrize("width", [2, 400_000])
def test_gradients_reach_the_samples(rule, width):
    samples = [torch.ones(3, width), torch.ones(3, width, requires_grad=True)]
    (rule(samples).unbind()[1] * 2).sum().backward()
    assert torch.equal(samples[1].grad, torch.full((3, width), 2.0))


@pytest.mark.parametrize(
    ("values", "source", "target", "fits"),
    [
        ([255], torch.int64, torch.uint8, True),
        ([256], torch.int64, torch.uint8, False),
        ([-1], torch.int8, torch.uint8, False),
        ([2.0], torch.float32, torch.int64, True),
        ([2.5], torch.float32, torch.int64, False),
        ([float("nan")], torch.float32, torch.int64, False),
        ([2.0**63], torch.float64, torch.int64, False),
        ([0.1], torch.float64, torch.float16, True),
        ([1e6], torch.float32, torch.float16, False),
        ([float("inf")], torch.float32, torch.float16, True),
        ([2], torch.int64, torch.bool, False),
        ([1j], torch.complex64, torch.float32, False),
    ],
)
def test_a_cast_allows_rounding_and_nothing_else(values, source, target, fits):
    sample, rule = torch.tensor(values, dtype=source), pc.Pad(dtype=target)
    for given in (sample, sample.numpy(), values):
        if fits:
            assert torch.equal(rule([given]).data[0], sample.to(target))
        else:
            assert "batch position 0" in refusal(rule, [given], pc.DtypeMismatchError)


def test_torch_func_and_forward_mode_follow_the_rules():
    ones = torch.ones(3)
    for rule in (pc.Pad(), pc.Ragged()):
        gradient = torch.func.grad(lambda v, rule=rule: rule([v, v[:2]])[0].sum())(ones)
        assert gradient.tolist() == [2, 2, 1]
    assert torch.vmap(lambda v: pc.Stack()([(v, 1), (v, 2)])[0])(torch.ones(5, 3)).shape == (
        5,
        2,
        3,
    )
    with forward_ad.dual_level():
        stacked = pc.Stack()([forward_ad.make_dual(ones, ones * 2), ones])
        assert forward_ad.unpack_dual(stacked).tangent.tolist() == [[2] * 3, [0] * 3]


def test_a_sparse_subclass_is_stacked_and_eight_bit_floats_are_padded():
    assert pc.Collate()([torch.nn.Parameter(torch.eye(2).to_sparse())] * 2).shape == (2, 2, 2)
    ragged = pc.Ragged()([torch.ones(n).to(torch.float8_e4m3fn) for n in (1, 2)])
    assert ragged.to_padded(2).data.float().tolist() == [[1, 2], [1, 1]]
