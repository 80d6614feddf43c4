import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import padcollate as pc

RANDOM = np.random.default_rng(0)
SHAPES = {
    "log-normal": RANDOM.lognormal(5, 0.7, 12_000).astype(int).clip(1, 3000),
    "humps": np.r_[RANDOM.normal(40, 5, 6000), RANDOM.normal(500, 40, 6000)].astype(int),
    "seconds": RANDOM.gamma(6, 30.5, 12_000),
    "mostly the longest": np.minimum(RANDOM.integers(1, 700, 12_000), 512),
}


def waste(lengths, batches):
    return 1 - lengths.sum() / sum(len(batch) * lengths[batch].max() for batch in batches)


def repeat(first, second):
    later = {index: number for number, batch in enumerate(second) for index in batch}
    pairs = (pair for batch in first for pair in itertools.combinations(batch, 2))
    return np.mean([later[a] == later[b] for a, b in pairs])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("limit", [{"budget": 4000}, {"batch_size": 16}])
def test_tight_bucketing_pads_less_and_still_mixes(shape, limit):
    lengths = SHAPES[shape]
    fast, tight = (pc.BucketBatchSampler(lengths, method=m, **limit) for m in ("fast", "tight"))
    stats, first = tight.stats(), list(tight)
    assert stats.waste == pytest.approx(waste(lengths, first))
    assert stats.waste < 0.7 * fast.stats().waste
    assert len(tight) <= (1.07 if "budget" in limit else 1) * len(fast)
    assert repeat(first, list(tight)) < 110 / len(tight)
    assert all((np.diff(lengths[batch]) <= 0).all() for batch in first)


@pytest.mark.parametrize("lengths", [list(range(1, 41)), [7] * 40], ids=["few", "equal"])
def test_small_datasets_are_reshuffled_too(lengths):
    sampler = pc.BucketBatchSampler(lengths, budget=5 * max(lengths), method="tight")
    assert repeat(list(sampler), list(sampler)) < 0.6


def test_without_shuffling_it_is_sorted():
    lengths = SHAPES["humps"]
    batches = list(pc.BucketBatchSampler(lengths, budget=4000, method="tight", shuffle=False))
    assert (np.diff(lengths[np.concatenate(batches)]) <= 0).all()


@pytest.mark.parametrize(
    ("file", "rate", "lhotse"),
    [
        ("librispeech-train-clean-100.txt", 16_000, (0.0090, 0.051, 1942)),
        ("ljspeech.txt", 22_050, (0.0088, 0.215, 472)),
        ("ami-train-turns.txt", 1000, (0.0305, 0.065, 1509)),
    ],
)
def test_real_corpora_pad_half_as_much_as_under_lhotse(data, file, rate, lhotse):
    lengths = np.loadtxt(data / "lengths" / file, np.int64)
    sampler = pc.BucketBatchSampler(lengths, budget=200 * rate)
    first = list(sampler)
    found = (2 * waste(lengths, first), repeat(first, list(sampler)), len(first))
    assert all(ours <= theirs for ours, theirs in zip(found, lhotse))


@given(
    st.lists(st.integers(0, 50) | st.integers(12, 24), max_size=80),
    st.sampled_from([1, 0.013, 977, 10**12]),
)
def test_tight_packing_fits_and_never_takes_more_rows(sizes, scale):
    lengths, capacity = [size * scale for size in sizes], 50 * scale
    rows, plain = (pc.pack_lengths(lengths, capacity, method=m) for m in ("tight", "fast"))
    assert np.bincount(rows, lengths).max(initial=0) <= capacity
    assert sorted(set(rows)) == list(range(len(set(rows))))
    assert len(set(rows)) <= len(set(plain))
    samplers = [pc.PackingBatchSampler(lengths, capacity, method=m) for m in ("tight", "fast")]
    assert len(samplers[0]) <= len(samplers[1])


@pytest.mark.parametrize("scale", [1, 0.25, 1024])
def test_tight_packing_finds_rows_that_best_fit_misses(scale):
    lengths = np.array([44, 28, 28] * 100) * scale
    assert pc.pack_lengths(lengths, 101 * scale, method="fast").max() + 1 == 117
    assert pc.pack_lengths(lengths, 101 * scale).max() + 1 == 100
    assert len(pc.PackingBatchSampler(lengths, 101 * scale)) == 100


def test_many_distinct_lengths_fill_their_rows():
    lengths = np.random.default_rng(0).random(100_000)
    used = np.bincount(pc.pack_lengths(lengths, 1, method="fast"), lengths)
    assert used.mean() > 0.99
    assert used.max() <= 1


def test_bad_methods_are_named():
    for use in (
        lambda: pc.BucketBatchSampler([1], budget=9, method="best"),
        lambda: pc.PackingBatchSampler([1], 9, method="best"),
        lambda: pc.pack_lengths([1], 9, method="best"),
    ):
        with pytest.raises(ValueError, match="method must be one of 'tight', 'fast'"):
            use()
    with pytest.raises(ValueError, match="pool_batches applies only to"):
        pc.BucketBatchSampler([1], budget=9, method="tight", pool_batches=5)


@pytest.mark.parametrize(("empty", "options"), [(0, {"multiple_of": 64}), (0, {}), (1, {})])
@pytest.mark.parametrize("share", [0.1, 0.5])
def test_many_empty_samples_do_not_make_it_pad_more_than_fast(share, empty, options):
    lengths = SHAPES["log-normal"].copy()
    lengths[: int(share * len(lengths))] = empty
    fast, tight = (
        pc.BucketBatchSampler(lengths, budget=4096, method=method, **options).stats().waste
        for method in ("fast", "tight")
    )
    # With rounding, both are within a point of the least possible, and vary by epoch.
    assert tight < (1.02 if options else 1) * fast
