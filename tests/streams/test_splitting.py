"""`PackingStream(split=True)`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import padcollate as pc


def length(sample):
    return len(sample["ids"])


def documents(sizes):
    for number, size in enumerate(sizes):
        ids = [100 * number + place for place in range(size)]
        yield {"ids": ids, "labels": -torch.tensor(ids), "pair": [number, 0], "text": "x" * size}


@given(st.lists(st.integers(0, 30), max_size=12), st.integers(1, 9), st.integers(1, 3))
def test_every_row_but_the_last_is_full_and_no_token_is_lost(sizes, capacity, rows):
    samples = list(documents([5, 7, 9, *sizes]))
    stream = pc.PackingStream(samples, length, capacity, rows=rows, split=True, buffer_size=4)
    batches = list(stream)
    for batch in batches[:-1]:
        assert stream.rule()([piece["ids"] for piece in batch]).segment_ids.all()
    pieces = [piece for batch in batches for piece in batch]
    assert all(piece["labels"].tolist() == [-i for i in piece["ids"]] for piece in pieces)
    for sample in samples:
        own = [piece for piece in pieces if piece["pair"] == sample["pair"]]
        assert [i for piece in own for i in piece["ids"]] == sample["ids"]
        assert {piece["text"] for piece in own} == {sample["text"]}


def test_each_worker_splits_its_own_share():
    stream = pc.PackingStream([list(range(n, 2 * n)) for n in range(1, 30)], len, 16, split=True)
    batches = list(DataLoader(stream, None, num_workers=2, collate_fn=stream.rule()))
    assert sum(not batch.segment_ids.all() for batch in batches) <= 2
    assert sum(int(batch.lengths.sum()) for batch in batches) == 435


def test_what_cannot_be_cut_alike_is_refused():
    samples = list(documents([5, 6, 7, 8]))
    with pytest.raises(pc.CollateError, match="no field's first axis"):
        list(pc.PackingStream([{"ids": [1]}], lambda sample: 20, 4, split=True))
    samples[2]["labels"] = samples[2]["labels"][1:]
    with pytest.raises(pc.CollateError, match=r"'labels' has 6 entries for 7 tokens in .*200"):
        list(pc.PackingStream(samples, length, 4, split=True))
    with pytest.raises(ValueError, match="whole number"):
        pc.PackingStream(samples, length, 4.5, split=True)


@pytest.mark.parametrize("key", ["labels", "tags"])
def test_a_misaligned_field_is_refused_even_alone_in_the_last_buffer(key):
    samples = [{"ids": [1] * n, key: [1] * (n - (n == 10))} for n in range(2, 11)]
    with pytest.raises(pc.CollateError, match="9 entries for 10 tokens"):
        list(pc.PackingStream(samples, length, 4, split=True, buffer_size=8))


def test_ranges_and_tuples_are_cut_too():
    sample = {"ids": (1, 2, 3), "places": range(3), "words": ("a", "b", "c")}
    (_,), (last,) = pc.PackingStream([sample], length, 2, split=True)
    assert last == {"ids": (3,), "places": range(2, 3), "words": ("c",)}
