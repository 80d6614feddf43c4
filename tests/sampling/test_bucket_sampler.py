import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import padcollate as pc

LENGTHS = np.random.default_rng(0).integers(1, 100, 600).tolist()


def members(batches):
    return {frozenset(batch) for batch in batches}


def flat(batches):
    return sorted(index for batch in batches for index in batch)


@given(
    st.lists(st.integers(0, 40), max_size=80),
    st.sampled_from([(48, None), (None, 5), (100, 4), (1000, None)]),
    st.sampled_from(
        [
            {},
            {"multiple_of": 8},
            {"boundaries": [5, 20, 40]},
            {"boundaries": [9, 41], "multiple_of": 4},
        ]
    ),
    st.sampled_from([1, 3, None]),
    st.booleans(),
)
def test_limits_are_hard_and_every_epoch_has_every_sample_once(
    lengths, limits, rounding, pool, shuffle
):
    budget, size = limits
    sampler = pc.BucketBatchSampler(
        lengths, budget=budget, batch_size=size, pool_batches=pool, shuffle=shuffle, **rounding
    )
    rule = (pc.Bucket if "boundaries" in rounding else pc.Pad)(**rounding)
    count = len(sampler)
    for _ in range(12):
        stats, batches = sampler.stats(), list(sampler)
        assert flat(batches) == list(range(len(lengths)))
        assert len(batches) == count == len(sampler) == stats.batches
        assert all(0 < len(batch) <= (size or len(lengths)) for batch in batches)
        cells = [rule([[1] * lengths[i] for i in batch]).data.numel() for batch in batches]
        assert all(n <= (budget or n) for n in cells)
        assert (stats.padded, stats.real, stats.largest) == (
            sum(cells),
            sum(lengths),
            max(cells, default=0),
        )


@given(
    st.lists(st.sampled_from([0.0, 0.1, 0.3, 0.7, 1.1]), max_size=40),
    st.sampled_from([1.1, 2.1, 3.3]),
)
def test_seconds_never_exceed_the_budget_by_rounding(lengths, budget):
    batches = list(pc.BucketBatchSampler(lengths, budget=budget))
    assert flat(batches) == list(range(len(lengths)))
    assert all(len(batch) * max(lengths[i] for i in batch) <= budget for batch in batches)


def test_one_long_clip_among_short_ones():
    lengths = [1.0] * 5 + [20.0]
    sampler = pc.BucketBatchSampler(lengths, budget=50)
    assert all(len(b) * max(lengths[i] for i in b) <= 50 for _ in range(20) for b in sampler)


def test_a_batch_size_alone_leaves_one_short_batch():
    sizes = sorted(map(len, pc.BucketBatchSampler(LENGTHS, batch_size=32, pool_batches=3)))
    assert sizes == [600 % 32] + [32] * 18


@pytest.mark.parametrize(
    ("lengths", "workers"),
    [(LENGTHS, 0), (LENGTHS, 1), (list(range(1, 41)), 0), ([7] * 40, 0)],
    ids=["many", "workers", "few", "equal"],
)
def test_order_and_members_change_each_epoch_unasked_and_repeat_under_a_seed(lengths, workers):
    sampler = pc.BucketBatchSampler(lengths, budget=5 * max(lengths), seed=3)
    loader = DataLoader(
        range(len(lengths)), batch_sampler=sampler, num_workers=workers, collate_fn=list
    )
    first, second = list(loader), list(loader)
    assert len(members(first) & members(second)) < len(first) / 2
    twin = pc.BucketBatchSampler(torch.tensor(lengths), budget=5 * max(lengths), seed=3)
    assert [list(twin), list(twin)] == [first, second]
    twin.set_epoch(0)
    assert [list(twin), list(twin)] == [first, second]


def test_without_shuffling_every_epoch_is_the_same():
    sampler = pc.BucketBatchSampler(LENGTHS, budget=400, shuffle=False)
    assert list(sampler) == list(sampler)


def test_larger_pools_pad_less():
    wastes = [
        pc.BucketBatchSampler(LENGTHS, budget=400, pool_batches=n).stats().waste for n in (1, 5, 40)
    ]
    assert wastes == sorted(set(wastes), reverse=True)


def test_largest_first_starts_with_the_largest_batch_and_the_longest_sample():
    sampler = pc.BucketBatchSampler([*LENGTHS, 230], budget=400, largest_first=True)
    for _ in range(3):
        shapes = [(len(b), max([*LENGTHS, 230][i] for i in b)) for b in sampler]
        assert np.prod(shapes[0]) == max(np.prod(shapes, 1))
        assert shapes[1][1] == 230


@pytest.mark.parametrize(
    ("file", "rate", "waste", "repeat", "count"),
    [
        ("librispeech-train-clean-100.txt", 16_000, 0.0098, 0.048, 1941),
        ("ljspeech.txt", 22_050, 0.0089, 0.214, 479),
        ("ami-train-turns.txt", 1000, 0.0269, 0.088, 1509),
    ],
)
def test_real_corpora_pad_and_repeat_less_than_under_lhotse(data, file, rate, waste, repeat, count):
    lengths = np.loadtxt(data / "lengths" / file, np.int64)
    sampler = pc.BucketBatchSampler(lengths, budget=200 * rate, method="fast")
    first, second = list(sampler), list(sampler)
    assert len(first) < count
    assert 1 - lengths.sum() / sum(len(b) * lengths[b].max() for b in first) <= waste
    later = {index: number for number, batch in enumerate(second) for index in batch}
    assert (
        np.mean(
            [later[a] == later[b] for batch in first for a, b in itertools.combinations(batch, 2)]
        )
        <= repeat
    )


def test_an_oversized_sample_is_named_skipped_or_alone():
    lengths = [3, 30, 4, 9]
    with pytest.raises(
        ValueError, match=r'length 30, sample 1 does not fit the budget of 10.*oversized="skip"'
    ):
        pc.BucketBatchSampler(lengths, budget=10)
    with pytest.raises(
        ValueError, match="sample 3 does not fit the budget of 10 once it is rounded up"
    ):
        pc.BucketBatchSampler([3, 1, 4, 9], budget=10, multiple_of=8)
    skipping = pc.BucketBatchSampler(lengths, budget=10, oversized="skip")
    assert (flat(skipping), skipping.skipped, skipping.stats().skipped) == ([0, 2, 3], [1], 1)
    assert [1] in list(pc.BucketBatchSampler(lengths, budget=10, oversized="alone"))
    assert list(pc.BucketBatchSampler([30], budget=10, oversized="skip")) == []


@pytest.mark.parametrize(
    ("lengths", "words"),
    [
        ([1, -2], "sample 1 is -2"),
        ([1, float("nan")], "sample 1 is nan"),
        ([float("inf")], "sample 0 is inf"),
        ([1, "2"], "sample 1 is '2', a str"),
        ([1, None], "sample 1 is None"),
        ([[1, 2], [3]], r"sample 0 is \[1, 2\]"),
        ({0: 1}, "is a dict"),
        (7, "is a int"),
    ],
)
@pytest.mark.parametrize(
    "use",
    [
        lambda lengths: pc.BucketBatchSampler(lengths, budget=9),
        lambda lengths: pc.PackingBatchSampler(lengths, 9),
        lambda lengths: pc.pack_lengths(lengths, 9),
        lambda lengths: pc.bucket_boundaries(lengths, 2),
    ],
)
def test_bad_lengths_are_named(use, lengths, words):
    with pytest.raises(ValueError, match=words):
        use(lengths)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "Give budget"),
        ({"budget": 0}, "budget must be"),
        ({"batch_size": 2.5}, "batch_size must be"),
        ({"budget": 9, "rank": 2, "world_size": 2}, "rank must be from 0 to 1"),
        ({"budget": 9, "rank": 0}, "both rank and world_size"),
        ({"budget": 9, "oversized": "drop"}, "oversized must be"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        pc.BucketBatchSampler([1], **options)


@given(st.lists(st.integers(0, 30) | st.sampled_from([0.5, 7.25]), max_size=14), st.integers(1, 5))
def test_boundaries_are_the_exact_optimum(lengths, count):
    def cells(boundaries):
        return sum(min(b for b in boundaries if b >= length) for length in lengths)

    found = pc.bucket_boundaries(lengths, count)
    values = sorted(set(lengths) - {0} | ({1} if all(n == int(n) for n in lengths) else set()))
    choices = [
        c
        for n in range(1, count + 1)
        for c in itertools.combinations(values, n)
        if c[-1] >= max(lengths, default=0)
    ]
    assert len(found) <= count
    assert cells(found) == min(map(cells, choices))
