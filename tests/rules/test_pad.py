from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

import padcollate as pc
from padcollate import testing
from tests.oracles import lists, padded, refusal

FORMS = {
    "tensor": lambda t: t,
    "ndarray": lambda t: t.clone().numpy(),
    "transposed": lambda t: t.movedim(0, -1).contiguous().movedim(-1, 0),
}


@st.composite
def fields(draw):
    rank = draw(st.integers(1, 3))
    axes = draw(st.lists(st.integers(0, rank - 1), min_size=1, max_size=2, unique=True))
    shape = [None if axis in axes else draw(st.integers(1, 3)) for axis in range(rank)]
    dtype = draw(st.sampled_from([torch.float32, torch.int64, torch.uint8, torch.bool]))
    return axes, draw(testing.batches(testing.arrays(shape, dtype=dtype, max_length=5)))


@given(
    fields(),
    st.sampled_from(list(FORMS)),
    st.sampled_from(["left", "right"]),
    st.sampled_from([0, 1]),
)
def test_padding_equals_the_naive_way_and_unbinds_to_its_input(field, form, side, value):
    axes, tensors = field
    dim = axes[0] if len(axes) == 1 else tuple(axes)
    batch = pc.Pad(dim=dim, side=side, value=value)([FORMS[form](t) for t in tensors])
    assert batch.data.tolist() == padded(tensors, axes, value, side == "left")
    assert (batch.data.dtype, batch.lengths.dtype) == (tensors[0].dtype, torch.int64)
    assert batch.lengths.reshape(len(tensors), -1).tolist() == [
        [t.shape[a] for a in axes] for t in tensors
    ]
    assert all(map(torch.equal, batch.unbind(), tensors))
    real = [torch.ones([t.shape[a] for a in sorted(axes)], dtype=torch.bool) for t in tensors]
    assert batch.mask().tolist() == padded(real, range(len(axes)), False, side == "left")


# Each size takes another way of copying.
@pytest.mark.parametrize("longest", [3, 300, 3_000, 30_000, 150_000])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("pattern", [(None,), (None, 3), (1, None), (2, None)])
@pytest.mark.parametrize("value", [0.0, -1.5])
def test_every_size_of_sample_equals_pad_sequence(longest, side, form, pattern, value):
    axis = pattern.index(None)
    sizes = (longest // 2, longest, 0, longest - 1)
    tensors = [torch.randn([n if size is None else size for size in pattern]) for n in sizes]
    batch = pc.Pad(dim=axis, side=side, value=value)([FORMS[form](t) for t in tensors])
    turn = (lambda t, a: t.flip(a)) if side == "left" else (lambda t, a: t)
    wanted = pad_sequence([turn(t.movedim(axis, 0), 0) for t in tensors], True, value)
    assert torch.equal(batch.data, turn(wanted, 1).movedim(1, axis + 1))
    assert batch.data.is_contiguous()


@given(st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=6), min_size=1, max_size=5))
def test_python_lists_are_exact(rows):
    assert lists(pc.Pad()(rows).unbind()) == rows


@given(
    st.lists(st.lists(st.integers(-9, 9) | st.booleans() | st.just(0.5), max_size=3), min_size=1)
)
def test_the_shortcut_for_lists_equals_the_general_path(rows):
    general = pc.Pad().apply(pc.Field((), rows))
    torch.testing.assert_close(tuple(pc.Pad()(rows)), tuple(general), rtol=0, atol=0)


@given(fields(), st.sampled_from([pc.Pad, pc.Bucket]), st.sampled_from([None, 4]))
def test_the_shortcut_equals_the_general_path(field, kind, multiple_of):
    axes, tensors = field
    rule = kind(dim=axes[0] if len(axes) == 1 else tuple(axes), multiple_of=multiple_of, value=1)
    quick, general = rule(tensors), rule.apply(pc.Field((), tensors))
    assert type(quick) is type(general)
    torch.testing.assert_close(tuple(quick), tuple(general), rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [list, torch.tensor, np.array])
@pytest.mark.parametrize(
    ("options", "data", "lengths"),
    [
        ({"multiple_of": 4}, [[1, 2, 3, 0], [4, 0, 0, 0]], [3, 1]),
        ({"size": 4, "side": "left"}, [[0, 1, 2, 3], [0, 0, 0, 4]], [3, 1]),
        ({"size": 2, "truncate": "keep_start"}, [[1, 2], [4, 0]], [2, 1]),
        ({"size": 2, "truncate": "keep_end"}, [[2, 3], [4, 0]], [2, 1]),
    ],
)
def test_sizes_and_truncation(wrap, options, data, lengths):
    assert lists(pc.Pad(**options)([wrap([1, 2, 3]), wrap([4])])) == [data, lengths]


def test_batches_from_several_threads_do_not_share_memory():
    batches = [[torch.full((n,), number) for n in range(1, 200)] for number in range(200)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(pc.Pad(), batches))
    assert [result.data[result.mask()].unique().tolist() for result in results] == [
        [n] for n in range(200)
    ]


def test_a_long_sample_is_never_cut_unasked():
    assert "batch position 1 has length 3" in refusal(
        pc.Pad(size=2), [torch.ones(1), torch.ones(3)]
    )


def test_return_lengths_false_gives_a_bare_tensor():
    for samples in ([[1], [2, 3]], [torch.tensor([1]), torch.tensor([2, 3])]):
        assert pc.Pad(return_lengths=False)(samples).tolist() == [[1, 0], [2, 3]]


def test_an_axis_is_never_guessed_even_when_nothing_varies():
    assert "Pad(dim=-1)" in refusal(pc.Pad(), [torch.ones(2, 5)] * 2, pc.ShapeMismatchError)


def test_shape_implies_dim_and_enforces_the_rest():
    rule = pc.Pad(shape=(2, None))
    assert rule([torch.ones(2, 1), torch.ones(2, 3)]).lengths.tolist() == [1, 3]
    assert "batch position 0 has [1, 3]" in refusal(rule, [torch.ones(1, 3)])


@pytest.mark.parametrize(("longest", "width"), [(0, 4), (4, 4), (5, 8), (8, 8)])
def test_bucket_boundaries_are_inclusive(longest, width):
    assert pc.Bucket([8, 4])([[1] * longest]).data.shape == (1, width)


def test_the_default_ladder_has_few_shapes_and_adds_under_half():
    widths = {n: pc.Bucket()([torch.ones(n)]).data.shape[1] for n in range(8, 1025)}
    assert len(set(widths.values())) == 15
    assert all(n <= width < 1.5 * n for n, width in widths.items())


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("value", [0, -0.0, 3])
@pytest.mark.parametrize(
    "view", [lambda t: t, lambda t: t[1:], lambda t: t.T.contiguous().T, torch._neg_view]
)
def test_large_samples_are_padded_whatever_their_memory_layout(side, value, view):
    samples = [view(torch.randn(size, 40)) for size in (900, 1, 2000, 0)]
    data = pc.Pad(dim=0, side=side, value=value)(samples).data
    longest = max(map(len, samples))
    for row, sample in zip(data, samples, strict=True):
        parts = [sample, torch.full((longest - len(sample), 40), float(value))]
        assert torch.equal(row, torch.cat(parts[::-1] if side == "left" else parts))
