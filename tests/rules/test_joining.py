import numpy as np
import pytest
import scipy.sparse
import torch
from hypothesis import given
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

import padcollate as pc
from padcollate import testing
from tests.oracles import lists, refusal


@given(testing.batches(testing.arrays((2, None))))
def test_ragged_equals_cat(samples):
    batch = pc.Ragged(dim=-1)(samples)
    assert torch.equal(batch.values, torch.cat(samples, 1))
    assert batch.offsets.tolist() == [0, *np.cumsum([s.shape[1] for s in samples])]
    assert batch.batch_index.tolist() == [i for i, s in enumerate(samples) for _ in s.T]
    assert lists(batch.unbind()) == lists(samples)


@given(testing.batches(testing.arrays((None, 2), min_length=1)))
def test_a_recurrent_layer_sees_what_torchs_own_packing_gives(samples):
    layer = torch.nn.GRU(2, 3)
    ours = pc.PackSequence()(samples)
    assert lists(unpack_sequence(ours)) == lists(samples)
    torch.testing.assert_close(
        layer(ours)[1], layer(pack_sequence(samples, enforce_sorted=False))[1]
    )


def test_packed_rows_keep_order_and_never_split():
    batch = pc.PackRows(4, rows=3, value=-1, position_start=2)([[1, 2, 3], [4, 5], [6], [7]])
    assert batch.data.tolist() == [[1, 2, 3, -1], [4, 5, 6, 7], [-1] * 4]
    assert batch.segment_ids.tolist() == [[1, 1, 1, 0], [1, 1, 2, 3], [0] * 4]
    assert batch.position_ids[batch.segment_ids > 0].tolist() == [2, 3, 4, 2, 3, 2, 2]
    assert (batch.cu_seqlens.tolist(), batch.cu_seqlens.dtype) == ([0, 3, 5, 6, 7], torch.int32)


@given(testing.batches(testing.arrays((None, 3), max_length=6)))
@pytest.mark.parametrize("causal", [True, False])
def test_attention_over_packed_frames_equals_each_sample_alone(causal, samples):
    attend = torch.nn.functional.scaled_dot_product_attention
    batch = pc.PackRows(8)(samples)
    rows = batch.data[:, None]
    out = attend(rows, rows, rows, batch.attention_mask(causal=causal))[:, 0]
    assert out.isfinite().all()
    for got, sample in zip(batch._replace(data=out).unbind(), samples):
        if len(sample):
            alone = attend(sample[None], sample[None], sample[None], is_causal=causal)[0]
            torch.testing.assert_close(got, alone)


def test_fields_packed_together_must_have_equal_lengths():
    samples = [{"ids": [1, 2], "labels": [1, 2]}, {"ids": [1, 2], "labels": [1]}]
    assert "batch position 1 has length 1 here and 2 there" in refusal(pc.PackRows(4), samples)


@pytest.mark.parametrize("layout", ["csr", "coo", "dense"])
@pytest.mark.parametrize(
    "convert",
    [
        lambda row: row.to_sparse(),
        lambda row: row[None].to_sparse_csr(),
        lambda row: scipy.sparse.csr_matrix(row[None].numpy()),
        lambda row: scipy.sparse.coo_array(row[None].numpy()),
    ],
)
def test_sparse_rows_become_one_matrix(layout, convert):
    dense = torch.randn(4, 7).relu()
    dense[2] = 0
    batch = pc.Sparse(layout=layout)([convert(row) for row in dense])
    assert str(batch.layout).endswith("strided" if layout == "dense" else layout)
    assert torch.equal(batch.to_dense(), dense)


def test_repeated_sparse_entries_add_up():
    row = scipy.sparse.csr_matrix(([1.0, 2.0], [1, 1], [0, 2]), shape=(1, 3))
    assert pc.Sparse(layout="dense")([row]).tolist() == [[0, 3, 0]]
