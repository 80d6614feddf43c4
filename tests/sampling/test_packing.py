import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import padcollate as pc


def best_fit_rows(lengths, capacity):
    spaces = []
    for length in sorted(lengths, reverse=True):
        fitting = [space for space in spaces if space >= length]
        if fitting:
            spaces.remove(min(fitting))
        spaces.append(min(fitting, default=capacity) - length)
    return len(spaces)


@given(st.lists(st.integers(0, 20), max_size=60), st.sampled_from([1, 3000, 10**12]))
def test_packing_fits_and_equals_best_fit_one_by_one(lengths, scale):
    rows = pc.pack_lengths([length * scale for length in lengths], 20 * scale, method="fast")
    assert np.bincount(rows, lengths).max(initial=0) <= 20
    assert sorted(set(rows)) == list(range(best_fit_rows(lengths, 20)))


@given(st.lists(st.floats(0, 0.7), max_size=40))
def test_seconds_fit(lengths):
    assert np.bincount(pc.pack_lengths(lengths, 0.7), lengths).max(initial=0) <= 0.7


@given(st.lists(st.integers(0, 30), max_size=60), st.integers(1, 3), st.booleans())
def test_every_batch_fits_its_rule_and_every_sample_comes_once(lengths, rows, shuffle):
    sampler = pc.PackingBatchSampler(lengths, 30, rows=rows, shuffle=shuffle)
    for _ in range(6):
        batches = list(sampler)
        assert len(batches) == len(sampler)
        assert sorted(i for batch in batches for i in batch) == list(range(len(lengths)))
        for batch in batches:
            assert sampler.rule(value=-1)([[1] * lengths[i] for i in batch]).data.shape == (
                rows,
                30,
            )


@pytest.mark.parametrize(
    "lengths", [list(range(1, 200)), [20, 30, 150] * 70], ids=["distinct", "tied"]
)
def test_the_members_of_a_row_change_each_epoch(lengths):
    sampler = pc.PackingBatchSampler(lengths, 200)
    first, second = ({frozenset(batch) for batch in sampler} for _ in range(2))
    assert len(first & second) < 0.6 * len(first)


def test_an_oversized_sample_is_named_skipped_or_alone():
    for pack in (pc.pack_lengths, pc.PackingBatchSampler):
        with pytest.raises(ValueError, match="length 9, sample 1 does not fit the capacity of 8"):
            pack([3, 9, 4], 8)
    assert list(pc.PackingBatchSampler([3, 9, 4], 8, oversized="skip")) == [[2, 0]]
    assert sorted(pc.PackingBatchSampler([3, 9, 4], 8, oversized="alone")) == [[1], [2, 0]]


@pytest.mark.parametrize(
    ("file", "capacity", "method", "share"),
    [
        ("squad-1.1-384.txt", 384, "fast", 0.9773),
        ("squad-1.1-384.txt", 384, "tight", 0.986),
        ("openchat-v1-2048.txt", 2048, "fast", 0.9948),
        ("openchat-v1-2048.txt", 2048, "tight", 0.9965),
    ],
)
def test_real_lengths_fill_their_rows(data, file, capacity, method, share):
    lengths = np.repeat(*np.loadtxt(data / "tokens" / file, np.int64).T)
    sampler = pc.PackingBatchSampler(lengths, capacity, method=method)
    assert lengths.sum() / (len(list(sampler)) * capacity) >= share
    assert lengths.sum() / (len(sampler) * capacity) == pytest.approx(1 - sampler.stats().waste)
    assert 1 - sampler.stats().waste >= share
