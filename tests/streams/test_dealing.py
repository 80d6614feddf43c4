"""An epoch may pass from any readers to any others, at any step, with each token once."""

import collections
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import padcollate as pc
from padcollate.streams.reading import Seat, ShareReader
from padcollate.streams.shares import ShareMark, work_left


def new_stream(kind, source, limit, **options):
    if kind == "bucket":
        return pc.BucketStream(source, len, budget=limit, **options)
    return pc.PackingStream(source, len, limit, split=kind == "split", **options)


def readers(stream, layout, work, ranks, workers):
    """Every worker of every rank, all in this process."""
    seats = [each for rank in range(ranks) for each in Seat(rank, ranks, 0, workers).of_workers()]
    marks = [stream.recipe.first_mark(layout, seat, 0, work) for seat in seats]
    return [ShareReader(stream.recipe, mark, seat, 0) for mark, seat in zip(marks, seats)]


def tokens(reader, most):
    batches = (reader.next_batch() for _ in range(most))
    return [token for batch in batches for row in batch or () for token in row]


SETUPS = st.fixed_dictionaries(
    {
        "ranks": st.integers(1, 3),
        "workers": st.integers(0, 2),
        "limit": st.integers(12, 40),
        "buffer_size": st.integers(1, 50),
        "batches": st.lists(st.integers(0, 9), min_size=6, max_size=6),
    }
)


@pytest.mark.parametrize("kind", ["bucket", "packing", "split"])
@settings(max_examples=settings().max_examples // 2)
@given(st.lists(st.integers(0, 70), max_size=7), st.lists(SETUPS, min_size=2, max_size=4))
@pytest.mark.integration
def test_each_token_comes_once_and_no_finished_file_is_opened(kind, sizes, setups):
    longest = 60 if kind == "split" else 12
    files = [
        [
            [10_000 * file + 100 * row + n for n in range(1 + row * 7 % longest)]
            for row in range(size)
        ]
        for file, size in enumerate(sizes)
    ]
    left = collections.Counter(token for file in files for row in file for token in row)
    layout = work = None
    for setup in setups:
        unfinished = {token // 10_000 for token in +left}

        def read(file, unfinished=unfinished):
            assert file in unfinished or not files[file]
            return iter(files[file])

        options = {"reader": read, "buffer_size": setup["buffer_size"]}
        stream = new_stream(kind, range(len(files)), setup["limit"], **options)
        if layout is None:
            layout = stream.recipe.layout(Seat(0, setup["ranks"], 0, setup["workers"]), 0, 0)
        running = readers(stream, layout, work, setup["ranks"], setup["workers"])
        for reader, count in zip(running, setup["batches"]):
            left.subtract(tokens(reader, 2000 if setup is setups[-1] else count))
        work = work_left(ShareMark.of_text(reader.mark.text()) for reader in running)
    assert set(left.values()) <= {0}
    assert not (work.parts or work.files or work.cuts)


@pytest.mark.parametrize("kind", ["bucket", "packing", "split"])
def test_ranks_have_batches_of_like_cost_in_a_step(kind):
    lengths = np.random.default_rng(0).lognormal(4.5, 1, 24_000).clip(1, 2000).astype(int).tolist()

    def costs(rank):
        samples = list(map(range, lengths))
        stream = new_stream(kind, samples, 4096, buffer_size=2500, rank=rank, world_size=4)
        return [sum(len(row) ** 2 for row in batch) for batch in stream]

    steps = np.array(list(zip(*map(costs, range(4)))))
    at_random = np.random.default_rng(0).permuted(steps, axis=0)
    assert at_random.mean() / at_random.max(1).mean() < 0.7
    assert steps.mean() / steps.max(1).mean() > 0.8
    # The costs are in no rising or falling order, which would bias training.
    assert abs(np.corrcoef(steps[:50, 0], range(50))[0, 1]) < 0.3


def test_a_readers_mark_is_small_even_half_way_through_a_full_buffer():
    stream = pc.BucketStream(range(40), abs, reader=lambda _: range(1, 3000), budget=100_000)
    layout = stream.recipe.layout(Seat(0, 1, 0, 0), 0, 0)
    (reader,) = readers(stream, layout, None, 1, 0)
    while sum(map(len, reader.mark.done)) < 4 * 5000 or reader.batches_given < 400:
        reader.next_batch()
    assert len(json.dumps(reader.mark.text())) < 5e6 / (64 * 8)


@pytest.mark.parametrize("kind", ["bucket", "packing", "split"])
@settings(max_examples=settings().max_examples // 2)
@given(st.lists(st.integers(0, 9), max_size=12), st.integers(1, 50))
@pytest.mark.integration
def test_with_the_same_batches_too_no_finished_file_is_opened(kind, sizes, buffer_size):
    opened = set()

    def read(file):
        opened.add(file)
        return ([file] * (1 + (file + row * 7) % 12) for row in range(sizes[file]))

    options = {"reader": read, "buffer_size": buffer_size, "rank": 0, "world_size": 2}
    stream = new_stream(kind, range(len(sizes)), 12, **options)
    batches = iter(stream)
    steps = [(batch, batches.state_dict()) for batch in batches]
    for step, (_, state) in enumerate(steps):
        opened.clear()
        (batches := iter(stream)).load_state_dict(state)
        rest = list(batches)
        assert rest == [batch for batch, _ in steps[step + 1 :]]
        assert {file for file in opened if sizes[file]} == {r[0] for batch in rest for r in batch}
