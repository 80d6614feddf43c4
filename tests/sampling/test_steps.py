"""What the batches of one step have in common, and what no batch holds."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import padcollate as pc

RANDOM = np.random.default_rng(0)
LENGTHS = RANDOM.lognormal(3.5, 0.7, 1003).astype(int).clip(1, 256)
BOUNDARIES = [32, 64, 128, 256]


def epochs_of(ranks, lengths, count=1, kind=pc.BucketBatchSampler, **options):
    """`[epoch][step][rank]`."""
    samplers = [kind(lengths, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
    return [list(zip(*samplers, strict=True)) for _ in range(count)]


def samples_in(steps):
    return sorted(index for step in steps for batch in step for index in batch)


def rows_of(steps):
    return np.array([list(map(len, step)) for step in steps])


@given(
    st.lists(st.integers(0, 30), min_size=16, max_size=120),
    st.integers(1, 4),
    st.sampled_from([{"budget": 96}, {"batch_size": 3}, {"budget": 200, "batch_size": 8}]),
    st.sampled_from(
        [
            {},
            {"method": "fast"},
            {"shuffle": False},
            {"boundaries": [4, 16, 32]},
            {"largest_first": True},
        ]
    ),
)
def test_ranks_have_equal_rows_but_for_the_last_step_and_none_is_alone(
    lengths, ranks, limits, options
):
    for steps in epochs_of(ranks, lengths, 3, **limits, **options):
        rows = rows_of(steps)
        assert samples_in(steps) == list(range(len(lengths)))
        assert np.ptp(rows, axis=1).tolist() == [0] * (len(rows) - 1) + [len(lengths) % ranks > 0]
        assert rows.min() > 1


def test_one_sample_over_a_full_batch_makes_two_halves():
    assert sorted(map(len, pc.BucketBatchSampler(LENGTHS[:33], batch_size=32))) == [16, 17]


def test_no_epoch_of_real_lengths_has_a_batch_of_one(data):
    samples = np.loadtxt(data / "lengths" / "librispeech-train-clean-100.txt", np.int64)
    sampler = pc.BucketBatchSampler(samples // 160, budget=10_000)
    assert min(len(batch) for _ in range(30) for batch in sampler) > 1


def test_only_a_sample_that_nothing_fits_beside_is_alone():
    sampler = pc.BucketBatchSampler([90, 80, *range(1, 30)], budget=100)
    for _ in range(20):
        assert sorted(batch for batch in sampler if len(batch) == 1) == [[0], [1]]


@pytest.mark.parametrize(
    "options",
    [{}, {"boundaries": [4, 60]}, {"distinct": range(5)}],
    ids=lambda options: "".join(options),
)
def test_samples_that_must_be_alone_are_shared_out_if_two_others_can_pair(options):
    (steps,) = epochs_of(2, [60, 60, 60, 1, 1], budget=60, **options)
    assert sorted(map(len, steps[-1])) == [1, 2]
    assert samples_in(steps) == list(range(5))
    assert all(len(batch) == 1 or min(batch) > 2 for step in steps for batch in step)


@pytest.mark.parametrize("is_packed", [False, True], ids=["bucketed", "packed"])
def test_ranks_finish_together_where_cost_is_quadratic(data, is_packed):
    turns = np.loadtxt(data / "lengths" / "ami-train-turns.txt", np.int64)
    lengths = np.ceil(turns * (32_768 / turns.max()))
    cost = 24_576 * lengths + 2 * lengths**2
    if is_packed:
        (steps,) = epochs_of(8, lengths, kind=pc.PackingBatchSampler, capacity=32_768)
        slowest = [max(cost[batch].sum() for batch in step) for step in steps]
    else:
        (steps,) = epochs_of(8, lengths, budget=32_768)
        slowest = [max(len(batch) * cost[batch].max() for batch in step) for step in steps]
    assert cost.sum() / (8 * sum(slowest)) >= 0.97


def test_batch_mates_change_on_many_ranks_as_they_do_on_one():
    lengths = np.random.default_rng(0).lognormal(5, 0.7, 12_000)
    first, second = (
        {
            index: (number, rank)
            for number, step in enumerate(steps)
            for rank, batch in enumerate(step)
            for index in batch
        }
        for steps in epochs_of(16, lengths, 2, batch_size=8)
    )
    assert len({(first[index], second[index]) for index in first}) > 0.7 * len(first)


@pytest.mark.parametrize("ranks", [1, 2, 5])
@pytest.mark.parametrize("limit", [{"batch_size": 16}, {"budget": 1024}], ids=str)
@pytest.mark.parametrize(
    "options",
    [{}, {"drop_last": True}, {"distinct": np.arange(1003) // 2}],
    ids=lambda options: "".join(options),
)
def test_a_rank_sees_two_more_shapes_than_boundaries_at_most(ranks, limit, options):
    epochs = epochs_of(ranks, LENGTHS, 10, boundaries=BOUNDARIES, **limit, **options)
    widths = np.array([min(step for step in BOUNDARIES if step >= n) for n in LENGTHS])
    for rank in range(ranks):
        shapes = {(len(s[rank]), widths[s[rank]].max()) for steps in epochs for s in steps}
        assert len(shapes) <= len(BOUNDARIES) + 2
        assert all(rows * width <= limit.get("budget", 16 * 256) for rows, width in shapes)
    assert "drop_last" in options or samples_in(epochs[9]) == list(range(1003))
    assert len({frozenset(s[0]) for steps in epochs for s in steps}) > 7 * len(epochs[0])


@pytest.mark.parametrize("ranks", [1, 3])
def test_drop_last_leaves_out_another_remainder_each_epoch(ranks):
    epochs = epochs_of(ranks, LENGTHS, 6, batch_size=16, drop_last=True)
    assert all((rows_of(steps) == 16).all() for steps in epochs)
    dropped = [set(range(1003)) - set(samples_in(steps)) for steps in epochs]
    assert set(map(len, dropped)) == {1003 % (16 * ranks)}
    assert not set.intersection(*dropped)
    # The remainder is no shorter or longer than the rest.
    assert 0.7 < LENGTHS[list(set.union(*dropped))].mean() / LENGTHS.mean() < 1.3


def test_drop_last_under_a_budget_leaves_out_only_what_makes_rows_unequal():
    (steps,) = epochs_of(4, LENGTHS, budget=1024, drop_last=True)
    assert not np.ptp(rows_of(steps), axis=1).any()
    assert len(set(samples_in(steps))) == 1000


def test_without_shuffling_drop_last_leaves_out_the_last_samples_as_torch_does():
    (steps,) = epochs_of(1, LENGTHS, batch_size=10, drop_last=True, shuffle=False)
    assert samples_in(steps) == list(range(1000))


KINDS = {
    "by count": {"batch_size": 8},
    "budget": {"budget": 512},
    "boundaries": {"budget": 512, "boundaries": BOUNDARIES},
    "weighted": {"budget": 512, "weights": 1 + np.arange(1003) % 4},
    "packing": {"kind": pc.PackingBatchSampler, "capacity": 256, "rows": 2},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_step_holds_one_group_and_a_batch_no_key_twice(kind, ranks):
    random = np.random.default_rng(1)
    groups, keys = (
        random.choice(["de", "en", "sw"], 1003, p=[0.3, 0.6, 0.1]),
        random.integers(0, 90, 1003),
    )
    for steps in epochs_of(ranks, LENGTHS, 3, groups=groups, distinct=keys, **KINDS[kind]):
        order = [set(groups[np.concatenate(step)]) for step in steps]
        assert set(map(len, order)) == {1}
        assert sum(one != other for one, other in pairwise(order)) > len(steps) / 4
        assert all(len(set(keys[batch])) == len(batch) for step in steps for batch in step)
        assert kind == "weighted" or samples_in(steps) == list(range(1003))
        assert kind == "packing" or not np.ptp(rows_of(steps)[:-3], axis=1).any()


def test_no_question_has_its_own_passage_as_a_negative():
    passages = np.arange(2000).repeat(3)
    lengths = np.random.default_rng(0).lognormal(4.5, 0.5, 2000).astype(int)[passages]
    sampler = pc.BucketBatchSampler(lengths, batch_size=32, distinct=passages)
    assert sampler.stats().waste < 0.1
    for _ in range(3):
        batches = list(sampler)
        assert len(batches) == -(-6000 // 32)
        assert all(len(set(passages[batch])) == len(batch) for batch in batches)


def test_groups_keep_their_share_of_the_weights():
    groups = np.arange(1003) % 10 == 0
    sampler = pc.BucketBatchSampler(
        LENGTHS,
        budget=512,
        groups=groups,
        weights=1 / np.bincount(groups)[groups * 1],
        samples_per_epoch=800,
    )
    assert np.bincount(groups[np.concatenate(list(sampler))]).tolist() == [400, 400]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"groups": [0, 1]}, "groups has 2 values for 12 samples"),
        ({"distinct": range(13)}, "distinct has 13 values for 12 samples"),
        ({"groups": "language"}, "Only make_loader takes a field's name"),
        ({"groups": [1.0] * 11 + [float("nan")]}, "the key of sample 11 is nan"),
        ({"distinct": [{}] * 12}, "the key of sample 0 is {}"),
        (
            {"distinct": ["cat"] * 5 + list(range(7))},
            "5 samples with the key 'cat'.* only 3 batches",
        ),
        ({"groups": ["en"] * 11 + ["sw"], "rank": 0, "world_size": 2}, "2 ranks.* the group 'sw'"),
        ({"groups": [0] * 11 + [1], "weights": [1] * 11 + [1e-9]}, "group 1 less than one sample"),
    ],
)
def test_keys_that_cannot_be_honoured_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        pc.BucketBatchSampler([5] * 12, batch_size=4, **options)
    with pytest.raises(ValueError, match=words):
        pc.PackingBatchSampler([5] * 12, 20, **options)


def test_drop_last_never_drops_a_whole_group():
    with pytest.raises(ValueError, match="leave out all 3 samples of the group 'sw'"):
        pc.BucketBatchSampler(
            [5] * 12, batch_size=4, groups=["en"] * 9 + ["sw"] * 3, drop_last=True
        )


def test_a_small_group_gets_smaller_batches_to_part_its_keys():
    groups, keys = ["en"] * 96 + ["sw"] * 12, np.arange(108) // 3
    batches = list(pc.BucketBatchSampler([5] * 108, batch_size=32, groups=groups, distinct=keys))
    assert sorted(map(len, batches)) == [4, 4, 4, 32, 32, 32]
    assert all(len(set(keys[batch])) == len(batch) for batch in batches)


def test_drop_last_keeps_batches_full_or_names_the_key():
    options = {"batch_size": 32, "drop_last": True}
    sampler = pc.BucketBatchSampler([5] * 100, distinct=np.arange(100) // 3, **options)
    assert [len(batch) for _ in range(10) for batch in sampler] == [32] * 30
    with pytest.raises(ValueError, match="4 samples with the key 0, since there are only 3"):
        pc.BucketBatchSampler([5] * 100, distinct=np.arange(100) // 4, **options)
