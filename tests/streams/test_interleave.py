"""`interleave` mixes a worker's files, and `rank` shards without a process group."""

import collections

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import padcollate as pc

KINDS = {
    "bucket": lambda *source, **options: pc.BucketStream(*source, batch_size=1, **options),
    "packing": lambda *source, **options: pc.PackingStream(*source, 1, **options),
}


def one(sample):
    return 1


def in_turn(files, width):
    """`width` slots, each of which gives a sample in turn, and is refilled when it is empty."""
    waiting = [list(file) for file in files]
    slots, found = [[] for _ in range(width)], []
    while waiting or any(slots):
        for slot in slots:
            while waiting and not slot:
                slot += waiting.pop(0)
            found += slot[:1]
            del slot[:1]
    return found


@given(st.lists(st.integers(1, 6), max_size=7), st.integers(1, 9))
def test_open_files_give_a_sample_each_in_turn(sizes, width):
    files = [[(file, row) for row in range(size)] for file, size in enumerate(sizes)]
    order = []
    list(KINDS["bucket"](files, one, reader=lambda file: order.append(file) or file))
    stream = KINDS["packing"](files, one, reader=iter, interleave=width, buffer_size=1)
    assert [sample for batch in stream for sample in batch] == in_turn(order, width)


def test_no_more_files_are_open_than_asked_for():
    open_now, counts = set(), []

    def read(size):
        open_now.add(size)
        counts.append(len(open_now))
        yield from range(size)
        open_now.remove(size)

    for options, most in ({"interleave": 3}, 3), ({}, 4), ({"shuffle": False}, 1):
        counts.clear()
        assert len(list(KINDS["bucket"](range(600, 609), one, reader=read, **options))) == 5436
        assert max(counts) == most
        assert not open_now


def documents(file):
    return ((file, 20 + number * 7 % 90) for number in range(20_000))


@pytest.mark.parametrize(("interleave", "least", "most"), [(1, 0.95, 1), (4, 0.25, 0.4)])
def test_batches_mix_large_files(interleave, least, most):
    stream = pc.BucketStream(
        range(4), lambda sample: sample[1], reader=documents, budget=4096, interleave=interleave
    )
    batches = list(stream)
    commonest = [collections.Counter(file for file, _ in b).most_common(1)[0][1] for b in batches]
    assert least <= sum(commonest) / 80_000 <= most
    assert collections.Counter(file for batch in batches for file, _ in batch) == dict.fromkeys(
        range(4), 20_000
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("files", "workers"), [(0, 0), (2, 0), pytest.param(14, 2, marks=pytest.mark.fork)]
)
def test_given_ranks_share_the_samples_out_as_a_launchers_do(kind, files, workers, monkeypatch):
    source = [range(start, 60, files) for start in range(files)] if files else range(60)
    options = {"reader": iter, "interleave": 2} if files else {}

    def share(**place):
        stream = KINDS[kind](source, one, **options, **place)
        loader = DataLoader(stream, None, num_workers=workers, collate_fn=list)
        return [sample for batch in loader for sample in batch]

    monkeypatch.setenv("WORLD_SIZE", "3")
    monkeypatch.setenv("RANK", "1")
    shares = [share(rank=rank, world_size=3) for rank in range(3)]
    assert sorted(sample for share in shares for sample in share) == list(range(60))
    assert all(shares)
    assert shares[1] == share(shard=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"interleave": 2}, "interleave=2 .* needs a list of files and reader="),
        ({"interleave": 0, "reader": iter}, "interleave must be"),
        ({"interleave": True, "reader": iter}, "interleave must be"),
        ({"rank": 1}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "rank must be from 0 to 1"),
    ],
)
def test_options_that_cannot_hold_are_refused_by_name(kind, options, words):
    with pytest.raises(ValueError, match=words):
        KINDS[kind]([[1]], one, **options)
