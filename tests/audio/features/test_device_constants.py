"""A transform's constants stay on each device, and torch's settings do not change its values."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import padcollate as pc
from padcollate.audio import MFCC, LogMel, PadFeatures
from padcollate.audio.features.kernels import product
from tests.audio.features.test_batches import MEL, TRANSFORMS, assert_same, clips
from tests.oracles import recorded, without_waiting
from tests.processes import python

DEVICES = ["meta", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=TRANSFORMS, ids=repr)
def transform(request):
    """One that has not been on any device."""
    torch.compiler.reset()
    return copy.deepcopy(request.param)


# Between them they have every kind of constant.
with_each_constant = pytest.mark.parametrize(
    "transform", [TRANSFORMS[5], *TRANSFORMS[7:9]], ids=repr, indirect=True
)


def cpu_inputs(work):
    """The operations of `work` that read a CPU tensor."""
    return [name for name, tensors in recorded(work) if any(t.is_cpu for t in tensors)]


@pytest.mark.parametrize("device", DEVICES)
def test_only_the_first_call_copies_to_the_device(transform, device):
    batch = pc.Pad()(clips()).to(device)
    assert cpu_inputs(lambda: transform(batch))
    assert cpu_inputs(lambda: transform(batch)) == []


@with_each_constant
@pytest.mark.parametrize("device", DEVICES)
def test_a_compiled_transform_copies_nothing_and_compiles_once(transform, device):
    graphs = []

    def backend(graph, inputs):
        graphs.append({tensor.device.type for tensor in inputs})
        return graph

    batch = pc.Pad()(clips()).to(device)
    compiled = torch.compile(transform, backend=backend, dynamic=False)
    compiled(batch)
    count = len(graphs)
    compiled(batch)
    assert len(graphs) == count and set().union(*graphs) == {device}


@pytest.mark.gpu
def test_transforms_that_share_compiled_code_keep_their_own_constants():
    samples = clips()
    for f_max in (4000, 3000, 4000):
        transform = LogMel(8000, f_max=f_max, **MEL)
        found = torch.compile(transform, backend="eager")(pc.Pad()(samples).to("cuda"))
        assert_same(found, PadFeatures(transform)(samples), atol=2e-2)


def test_a_pickle_holds_nothing_from_a_device(transform):
    transform(pc.Pad()(clips()).to("meta"))
    assert b"meta" not in pickle.dumps(transform)


FIRST_CALLS = {
    "inference": lambda transform, clip: torch.inference_mode()(transform)(clip),
    "export": lambda transform, clip: torch.export.export(transform, (clip,), strict=False),
    "func": lambda transform, clip: torch.func.grad(lambda x: transform(x).abs().sum())(clip),
}


@with_each_constant
@pytest.mark.parametrize("first", FIRST_CALLS)
def test_an_unusual_first_call_leaves_nothing_that_a_later_one_cannot_use(transform, first):
    FIRST_CALLS[first](transform, torch.zeros(900, device="meta"))
    clip = torch.zeros(900, device="meta", requires_grad=True)
    transform(clip).abs().sum().backward()
    assert type(clip.grad) is torch.Tensor


@pytest.mark.gpu
def test_a_cuda_graph_can_capture_a_transform(transform):
    samples = clips()
    batch = pc.Pad()([torch.zeros(4000)] * len(samples)).to("cuda")
    transform(batch)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = transform(batch)
    for static, given in zip(batch, pc.Pad()(samples)):
        static.copy_(given)
    graph.replay()
    assert_same(found, PadFeatures(transform)(samples), atol=2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_transform_that_inductor_compiled_does_not_wait_for_the_gpu(mode):
    torch.compiler.reset()
    samples, transform = clips(), MFCC(8000, n_mfcc=13, melkwargs=MEL)
    batch, compiled = pc.Pad()(samples).to("cuda"), torch.compile(transform, mode=mode)
    for _ in range(3):
        compiled(batch)
    with without_waiting():
        found = compiled(batch)
    assert_same(found, PadFeatures(transform)(samples), atol=2e-2)


@contextlib.contextmanager
def matmul_precision(setting):
    torch.set_float32_matmul_precision(setting)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("setting", ["high", "medium"])
def test_a_lower_precision_for_products_changes_no_feature(transform, setting, device):
    batch = pc.Pad()(clips()).to(device)
    wanted = transform(batch).to("cpu")
    with matmul_precision(setting):
        assert_same(transform(batch), wanted, atol=2e-4)


@pytest.mark.parametrize(
    ("device", "setting", "dtype"),
    [
        ("cuda", "highest", torch.float32),
        ("cuda", "high", torch.float64),
        ("cpu", "high", torch.float32),
        ("cpu", "medium", torch.float64),
    ],
)
def test_products_are_widened_only_where_torch_may_round_them(device, setting, dtype):
    """Most CPUs ignore the setting, so this looks at the operations and not at their results."""
    with matmul_precision(setting), FakeTensorMode():
        factor = torch.empty(4, 4, device=device)
        found = recorded(lambda: product(factor, factor))
    assert [tensors[0].dtype for name, tensors in found if name == "aten.mm.default"] == [dtype]


@pytest.mark.integration
def test_tf32_is_noticed_when_it_is_set_as_trainer_sets_it():
    # In another process, since torch's older getters raise from then on.
    code = """
import torch
from padcollate.audio.features.kernels import rounds_products
before = rounds_products("cuda")
if hasattr(torch.backends, "fp32_precision"):  # from torch 2.9
    torch.backends.fp32_precision = "tf32"
else:
    torch.backends.cuda.matmul.allow_tf32 = True
print(before, rounds_products("cuda"), rounds_products("cpu"))
"""
    assert python("-c", code).stdout == "False True False\n"
