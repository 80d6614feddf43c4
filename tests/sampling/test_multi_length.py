"""Lengths with several fields or axes."""

import numpy as np
import pytest
import torch

import padcollate as pc
from tests.sampling.test_tight import repeat, waste

RANDOM = np.random.default_rng(0)
AUDIO = RANDOM.integers(100, 1600, 8000)
TEXT = np.maximum(AUDIO * RANDOM.lognormal(0, 0.2, 8000) // 8, 1).astype(int)
SIDES = RANDOM.lognormal(np.log(400), 0.3, (8000, 1)) * RANDOM.lognormal(0, 0.15, (8000, 3))
SIDES = SIDES.astype(int)


def test_both_fields_pad_little_and_stats_gives_each():
    lengths = {"audio": AUDIO, "text": TEXT}
    sampler = pc.BucketBatchSampler(lengths, budget={"audio": 12_000, "text": 1800})
    mean, stats = sampler.stats(), {name: sampler.stats(name) for name in lengths}
    first, single = list(sampler), pc.BucketBatchSampler(AUDIO, budget=12_000)
    for name, sizes in lengths.items():
        cells = [len(batch) * sizes[batch].max() for batch in first]
        assert stats[name][3:6] == (sizes.sum(), sum(cells), max(cells))
    assert mean.waste == pytest.approx((waste(AUDIO, first) + waste(TEXT, first)) / 2)
    assert mean.waste < 0.4 * np.mean([waste(sizes, list(single)) for sizes in lengths.values()])
    assert repeat(first, list(sampler)) <= repeat(list(single), list(single))
    with pytest.raises(ValueError, match="no field 'txt': the lengths have the fields 'audio'"):
        sampler.stats("txt")


@pytest.mark.parametrize(("axes", "most"), [(2, 0.13), (3, 0.3)])
@pytest.mark.parametrize("convert", [np.array, torch.tensor, lambda a: map(tuple, a.tolist())])
def test_a_budget_covers_the_product_of_each_axiss_longest(axes, most, convert):
    sides, budget = SIDES[:, :axes], 24 * 600**axes
    sampler = pc.BucketBatchSampler(convert(sides), budget=budget)
    stats = sampler.stats()
    cells = [len(batch) * sides[batch].max(0).prod() for batch in sampler]
    assert (stats.real, stats.padded) == (sides.prod(1).sum(), sum(cells))
    assert max(cells) <= budget
    assert stats.waste < most


def test_the_loader_holds_each_budget_after_the_rules_round_up():
    dataset = [
        {"image": torch.ones(*sides // 40), "ids": [1] * (1 + text // 10)}
        for sides, text in zip(SIDES[:300, :2], TEXT)
    ]
    loader = pc.make_loader(
        dataset,
        {"image": pc.Pad(dim=(0, 1), multiple_of=4), "ids": pc.Bucket([8, 16, 48])},
        lengths={"image": [sample["image"].shape for sample in dataset], "ids": "ids"},
        budget={"image": 3000, "ids": 200},
        multiple_of={"image": 4},
        boundaries={"ids": [8, 16, 48]},
        shuffle=True,
    )
    padded = [loader.batch_sampler.stats(name).padded for name in ("image", "ids")]
    cells = np.array([[batch[name].data.numel() for name in ("image", "ids")] for batch in loader])
    assert (cells <= [3000, 200]).all()
    assert cells.sum(0).tolist() == padded


def test_sizes_whose_product_overflows_are_not_taken_for_small():
    with pytest.raises(ValueError, match="sample 1 does not fit"):
        pc.BucketBatchSampler([[1, 1], [2**32, 2**32]], budget=100)


def test_no_samples_give_no_batches():
    assert list(pc.BucketBatchSampler({"a": [], "t": []}, budget={"a": 9})) == []
    assert list(pc.BucketBatchSampler([[5, 5]], budget=9, oversized="skip")) == []


TWO = {"a": [1, 2], "t": [3, 40]}


@pytest.mark.parametrize(
    ("lengths", "options", "words"),
    [
        (TWO, {"budget": {"text": 50}}, "budget is {'text': 50}, .* the fields 'a', 't'"),
        (TWO, {"budget": 50}, "budget is 50, .* as a dict by field"),
        (TWO, {"batch_size": 2, "multiple_of": 8}, "multiple_of is 8, .* as a dict by field"),
        (TWO, {"budget": {}}, "Give budget"),
        (TWO, {"budget": {"a": None}}, "Give budget"),
        (TWO, {"budget": {"t": -1}}, "For 't': budget must be"),
        (TWO, {"budget": {"t": 9}}, "length 40, sample 1 does not fit the budget of 9 for 't'"),
        (TWO, {"batch_size": 2, "boundaries": {"t": [9]}}, "last boundary for 't', 9"),
        ({"a": [1, 2], "t": [3]}, {"batch_size": 2}, "'a' has 2, 't' has 1"),
        ({"a": [1, 2], "t": [3, -1]}, {"batch_size": 2}, "sample 1 in 't' is -1"),
        ([1, 2], {"budget": {"a": 9}}, "the lengths have no fields"),
        ([[1, 2], [3, None]], {"budget": 9}, "sample 1 is None"),
        ((AUDIO, TEXT), {"budget": 9}, r"shape \[2, 8000\]. Give one row for each sample"),
    ],
)
def test_bad_fields_are_named(lengths, options, words):
    with pytest.raises(ValueError, match=words):
        pc.BucketBatchSampler(lengths, **options)
