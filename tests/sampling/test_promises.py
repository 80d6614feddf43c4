"""What every sampler promises, whatever its options."""

import json
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import padcollate as pc

SIZES = st.tuples(st.integers(0, 30), st.integers(0, 12), st.sampled_from([0, 1, 1, 1, 2.5, 7]))


def cells(rows, *axes, step=1):
    return len(rows) * math.prod(-(-max(row[axis] for row in rows) // step) * step for axis in axes)


def rows_needed(rows, capacity):
    count, used = 1, 0
    for length, *_ in rows:
        count, used = (count + 1, length) if used + length > capacity else (count, used + length)
    return count


def bucket(lengths, **fixed):
    return lambda rows, **options: pc.BucketBatchSampler(lengths(rows), **fixed, **options)


def packing(capacity, scale=1, **fixed):
    return lambda rows, **options: pc.PackingBatchSampler(
        [row[0] * scale for row in rows], capacity * scale, **fixed, **options
    )


def first(rows):
    return [row[0] for row in rows]


def named(rows):
    return {"audio": first(rows), "text": [row[1] for row in rows]}


# How to make each sampler, and whether a batch is within its limits.
KINDS = {
    "fast": (bucket(first, budget=90, method="fast"), lambda b: cells(b, 0) <= 90),
    "tight": (
        bucket(first, budget=96, batch_size=9, multiple_of=4, method="tight"),
        lambda b: cells(b, 0, step=4) <= 96 and len(b) <= 9,
    ),
    "tight by count": (bucket(first, batch_size=4, method="tight"), lambda b: len(b) <= 4),
    "boundaries": (
        bucket(first, budget=96, boundaries=[8, 16, 32]),
        lambda b: len(b) * min(n for n in (8, 16, 32) if n >= max(first(b))) <= 96,
    ),
    "fields": (
        bucket(named, budget={"audio": 120, "text": 36}, multiple_of={"text": 3}),
        lambda b: cells(b, 0) <= 120 and cells(b, 1, step=3) <= 36,
    ),
    "fields by count": (bucket(named, batch_size=5), lambda b: len(b) <= 5),
    "axes": (
        bucket(lambda rows: [row[:2] for row in rows], budget=900),
        lambda b: cells(b, 0, 1) <= 900,
    ),
    "oversized alone": (
        bucket(named, budget={"audio": 25}, oversized="alone", largest_first=True),
        lambda b: cells(b, 0) <= 25 or len(b) == 1,
    ),
    "packing": (packing(30, rows=2, method="fast"), lambda b: rows_needed(b, 30) <= 2),
    "tight packing": (packing(40, rows=2, method="tight"), lambda b: rows_needed(b, 40) <= 2),
    "tight seconds": (packing(40.5, 0.125, method="tight"), lambda b: sum(first(b)) <= 40.5),
}


def pass_of(sampler, state=None, steps=None):
    batches = iter(sampler)
    if state:
        batches.load_state_dict(json.loads(json.dumps(state)))
    taken = list(batches) if steps is None else [next(batches) for _ in range(steps)]
    return taken, batches.state_dict()


def counted(shares):
    return Counter(index for share in shares for batch in share for index in batch)


def on_ranks(make, rows, ranks, epoch, **options):
    try:
        samplers = [make(rows, rank=rank, world_size=ranks, **options) for rank in range(ranks)]
    except ValueError as error:
        assume("too few samples" not in str(error))
        raise
    for sampler in samplers:
        sampler.set_epoch(epoch)
    return samplers


@pytest.mark.parametrize("draws", [None, 40], ids=["once each", "weighted"])
@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=settings().max_examples // 6)
@given(
    rows=st.lists(SIZES, min_size=8, max_size=60),
    ranks=st.tuples(st.integers(1, 3), st.integers(1, 4)),
    epoch=st.integers(0, 99),
    shuffle=st.booleans(),
    saved_at=st.floats(0, 1),
)
def test_the_promises_hold(kind, draws, rows, ranks, epoch, shuffle, saved_at):
    make, fits = KINDS[kind]
    options, expected = {"shuffle": shuffle}, np.ones(len(rows))
    if draws:
        weights = np.array([row[2] for row in rows])
        assume(weights.any())
        options = {"weights": weights, "samples_per_epoch": draws}
        expected = weights * draws / weights.sum()
    samplers = on_ranks(make, rows, ranks[0], epoch + 1, **options)
    length = len(samplers[0])
    assert len(list(samplers[0])) == length
    for sampler in samplers:
        sampler.set_epoch(epoch)
    shares = [list(sampler) for sampler in samplers]
    assert {*map(len, shares), *map(len, samplers)} == {length}
    assert all(b and fits([rows[i] for i in b]) for share in shares for b in share)
    seen = counted(shares)
    assert seen.total() == (draws or len(rows))
    assert all(abs(seen[index] - count) < 1 - 1e-9 for index, count in enumerate(expected))

    twin = make(rows, rank=ranks[0] - 1, world_size=ranks[0], **options)
    others = on_ranks(make, rows, ranks[1], 0, **options)
    for step in {0, int(saved_at * length), length - 1, length}:
        twin.set_epoch(epoch)
        before, state = pass_of(twin, steps=step)
        assert before + pass_of(samplers[-1], state)[0] == shares[-1]
        done = counted(share[:step] for share in shares)
        try:
            rest = [pass_of(sampler, state)[0] for sampler in others]
        except ValueError as error:
            # Only where each batch holds about one sample can none be split to even the steps.
            assert "start the next epoch" in str(error)
            assert (
                (seen - done).total() < ranks[1]
                or kind == "oversized alone"
                or "packing" in kind
                or kind == "tight seconds"
            )
            continue
        assert done + counted(rest) == seen
        assert len(set(map(len, rest))) == 1
        assert all(b and fits([rows[i] for i in b]) for share in rest for b in share)
