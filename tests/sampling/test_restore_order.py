import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import padcollate as pc

SAMPLERS = [
    lambda lengths: pc.BucketBatchSampler(lengths, batch_size=3, shuffle=False),
    lambda lengths: pc.BucketBatchSampler(lengths, budget=40, method="tight", shuffle=False),
    lambda lengths: pc.BucketBatchSampler(lengths, budget=8, oversized="alone", shuffle=False),
    lambda lengths: pc.PackingBatchSampler(lengths, capacity=20, rows=2, shuffle=False),
    lambda lengths: pc.PackingBatchSampler(lengths, 20, rows=1, method="tight", shuffle=False),
]


def one_pass(sampler):
    return [index for batch in sampler for index in batch]


@pytest.mark.filterwarnings("ignore:.*budget")
@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=60),
    st.sampled_from(SAMPLERS),
    st.sampled_from([list, iter, np.array, torch.tensor]),
    st.integers(0, 3),
)
def test_the_indices_of_any_pass_come_back_sorted(lengths, make, container, epoch):
    sampler = make(lengths)
    sampler.set_epoch(epoch)
    assert list(sampler.restore_order(container(one_pass(sampler)))) == list(range(len(lengths)))


def test_gradients_reach_the_output_that_they_belong_to():
    sampler = SAMPLERS[0]([5, 1, 9, 3, 7])
    outputs = torch.ones(5, 2, requires_grad=True)
    (sampler.restore_order(outputs) * torch.arange(5)[:, None]).sum().backward()
    assert outputs.grad[:, 0].tolist() == one_pass(sampler)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_outputs_stay_on_their_device(device):
    assert SAMPLERS[0]([5, 1]).restore_order(torch.ones(2, device=device)).device.type == device


@pytest.mark.filterwarnings("ignore:.*budget")
def test_a_skipped_sample_is_none_in_a_list_and_an_error_for_a_tensor():
    sampler = pc.BucketBatchSampler([2, 99, 3], budget=9, oversized="skip", shuffle=False)
    assert sampler.restore_order(one_pass(sampler)) == [0, None, 2]
    with pytest.raises(ValueError, match="such as index 1"):
        sampler.restore_order(torch.ones(2))


@pytest.mark.parametrize(
    ("options", "outputs", "words"),
    [
        ({"shuffle": True}, [0] * 4, "shuffle=False"),
        ({"rank": 0, "world_size": 2}, [0] * 2, "one rank"),
        ({}, [torch.ones(2), torch.ones(2)], "2 outputs for 4 samples in 2 batches"),
        ({}, pc.Pad()([[1]] * 4), "unbind"),
        ({}, dict.fromkeys("abcd"), "not a dict"),
    ],
)
def test_what_cannot_be_restored_is_refused(options, outputs, words):
    sampler = pc.BucketBatchSampler([1, 2, 3, 4], batch_size=2, **{"shuffle": False, **options})
    with pytest.raises((ValueError, TypeError), match=words):
        sampler.restore_order(outputs)


def test_a_loader_that_gives_up_the_order_is_refused():
    def sampler(**options):
        return pc.make_loader([[1], [2]], lengths=[1, 1], batch_size=1, **options).batch_sampler

    assert sampler(num_workers=2).restore_order([7, 8]) == [7, 8]
    # The option is new in torch 2.6.
    with pytest.raises((ValueError, TypeError), match="in_order"):
        sampler(num_workers=2, in_order=False).restore_order([7, 8])
