from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import padcollate as pc

RANDOM = np.random.default_rng(0)
LENGTHS, TEXT = RANDOM.integers(1, 100, (2, 600))
MAKERS = {
    "fast": lambda **options: pc.BucketBatchSampler(LENGTHS, budget=800, method="fast", **options),
    "by count": lambda **options: pc.BucketBatchSampler(LENGTHS, batch_size=16, **options),
    "tight": lambda **options: pc.BucketBatchSampler(
        LENGTHS, budget=800, method="tight", **options
    ),
    "fields": lambda **options: pc.BucketBatchSampler(
        {"a": LENGTHS, "t": TEXT}, budget={"a": 800}, **options
    ),
    "packing": lambda **options: pc.PackingBatchSampler(LENGTHS, 200, rows=3, **options),
    "tight packing": lambda **options: pc.PackingBatchSampler(
        LENGTHS, 300, method="tight", **options
    ),
}


def counts(sampler, total=600):
    return np.bincount([index for batch in sampler for index in batch], minlength=total)


@pytest.mark.parametrize("kind", MAKERS)
def test_classes_balance_and_copies_go_to_different_batches(kind):
    labels = np.repeat([0, 1, 2], [540, 50, 10])
    sampler = MAKERS[kind](weights=1 / np.bincount(labels)[labels])
    for _ in range(3):
        batches = list(sampler)
        assert len(batches) == len(sampler)
        assert np.bincount(labels[np.concatenate(batches)]).tolist() == [200, 200, 200]
        assert all(len(set(batch)) == len(batch) for batch in batches)


@pytest.mark.parametrize("kind", MAKERS)
def test_drawing_by_weight_costs_few_extra_batches(kind):
    assert len(MAKERS[kind](samples_per_epoch=1500)) <= 2.5 * 1.1 * len(MAKERS[kind]())


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 150))
def test_a_batch_size_alone_gives_the_fewest_batches(count, size, draws):
    sampler = pc.BucketBatchSampler(LENGTHS[:count], batch_size=size, samples_per_epoch=draws)
    assert len(list(sampler)) == len(sampler) == -(-draws // size)


@pytest.mark.parametrize("draws", [3, 25, 90])
def test_each_sample_comes_its_expected_number_of_times_on_average(draws):
    # Long samples need batches of their own, so a redrawn epoch would show as too few of them.
    lengths = np.array([100] * 6 + [50] * 4 + [2] * 30)
    weights, epochs = np.random.default_rng(1).random(40), 600
    sampler = pc.BucketBatchSampler(lengths, budget=100, weights=weights, samples_per_epoch=draws)
    mean = np.mean([counts(sampler, 40) for _ in range(epochs)], 0)
    expected = weights * draws / weights.sum()
    spread = np.sqrt(expected % 1 * (1 - expected % 1) / epochs)
    assert (abs(mean - expected) <= 4 * spread).all()


@pytest.mark.parametrize("weight", [0.1, 1 / 3, 1e-310, 1e308, True])
def test_equal_weights_of_any_size_give_every_sample_once(weight):
    assert set(counts(MAKERS["fast"](weights=[weight] * 600))) == {1}


def test_the_drawn_samples_change_each_epoch():
    sampler = MAKERS["fast"](samples_per_epoch=60)
    assert np.count_nonzero(sum(counts(sampler) for _ in range(10))) > 360


def test_oversized_samples_are_never_drawn_or_come_alone():
    lengths, weights = [3, 30, 4, 5], torch.tensor([1, 3, 1, 1])
    skipping = pc.BucketBatchSampler(lengths, budget=10, weights=weights, oversized="skip")
    assert (counts(skipping, 4).tolist(), skipping.skipped) == ([1, 0, 1, 1], [1])
    alone = pc.PackingBatchSampler(
        lengths, 12, weights=weights, samples_per_epoch=6, oversized="alone"
    )
    assert sorted(alone) == [[1], [1], [1], [3, 2, 0]]


@pytest.mark.parametrize("options", [{}, {"lengths": LENGTHS}])
def test_make_loader_draws_by_weight_with_or_without_lengths(options):
    weights = [3] * 100 + [0] * 500
    loader = pc.make_loader(
        range(600), list, batch_size=20, shuffle=True, weights=weights, **options
    )
    assert Counter(i for batch in loader for i in batch) == dict.fromkeys(range(100), 6)
    assert set(map(len, loader)) == {20}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weights": [1, -1, 1]}, "weight of sample 1 is -1"),
        ({"weights": [1, 1, float("nan")]}, "weight of sample 2 is nan"),
        ({"weights": np.array([np.inf, 1, 1])}, "weight of sample 0 is inf"),
        ({"weights": [0, 0, 0]}, "weights are all zero"),
        ({"weights": [1, 2]}, "weights has 2 values for 3 samples"),
        ({"weights": [1, "2", 3]}, "weight of sample 1 is '2'"),
        ({"weights": [1, None, 3]}, "weight of sample 1 is None"),
        ({"weights": np.ones((3, 2))}, "weight of sample 0 is array"),
        ({"weights": {0: 1, 1: 2, 2: 1}}, "weights must list .* is a dict"),
        ({"weights": torch.tensor(1.0)}, "weights must list"),
        ({"weights": [0, 0, 1], "oversized": "skip"}, "skipped as oversized"),
        ({"weights": [1, 1, 1], "shuffle": False}, "weights.*shuffle=True"),
        ({"samples_per_epoch": 2, "shuffle": False}, "samples_per_epoch.*shuffle=True"),
        ({"samples_per_epoch": 0}, "samples_per_epoch must be"),
        ({"samples_per_epoch": 10**12}, "samples_per_epoch must be below"),
    ],
)
def test_bad_weights_are_named(options, words):
    lengths = [1, 2, 30 if "oversized" in options else 3]
    with pytest.raises(ValueError, match=words):
        pc.BucketBatchSampler(lengths, budget=9, **options)
    with pytest.raises(ValueError, match=words):
        pc.PackingBatchSampler(lengths, 9, **options)


@pytest.mark.parametrize("method", ["fast", "tight"])
def test_copies_are_apart_where_only_padding_makes_enough_batches(method):
    lengths = np.random.default_rng(0).lognormal(4, 0.8, 2000).astype(int) + 1
    labels = np.repeat([0, 1], [1980, 20])
    weights = 1 / np.bincount(labels)[labels]
    sampler = pc.BucketBatchSampler(lengths, budget=4096, method=method, weights=weights)
    assert lengths @ weights * 1000 / 4096 < 50
    assert all(len(set(batch)) == len(batch) for batch in sampler)
