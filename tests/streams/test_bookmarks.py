"""A source with a state of its own resumes from it, and never to other batches."""

import copy
import json
import random
import threading

import datasets
import numpy as np
import pytest
import torch
from datasets.distributed import split_dataset_by_node
from hypothesis import given, settings
from hypothesis import strategies as st

import padcollate as pc
from tests.streams.test_stream_resume import STREAMS, length, state_after, stateful

pytestmark = pytest.mark.integration

TOKENIZED = []


def tokenize(row):
    TOKENIZED.append(row["id"])
    return {"ids": [row["id"]] * (1 + row["id"] * 7 % 23)}


def tokenize_many(rows):
    return {"ids": [tokenize({"id": number})["ids"] for number in rows["id"]]}


def chunk(row):
    return {"ids": [row["id"]] * 8}


def table(count, shards=4, first=0):
    rows = datasets.Dataset.from_dict({"id": range(first, first + count)})
    return rows.to_iterable_dataset(num_shards=shards)


class Counting:
    """The usual hand-written source."""

    def __init__(self, count=300, make=tokenize):
        self.count, self.make, self.next = count, make, 0

    def __iter__(self):
        while self.next < self.count:
            self.next += 1
            yield self.make({"id": self.next - 1})
        self.next = 0

    def state_dict(self):
        return {"next": np.int64(self.next)}

    def load_state_dict(self, state):
        self.next = state["next"]


def resumed(stream, state):
    batches = iter(stream)
    batches.load_state_dict(json.loads(json.dumps(state)))
    return batches


def assert_resumes_exactly(new_stream, every=1):
    batches = iter(new_stream())
    unbroken = [(batch, batches.state_dict()) for batch in batches]
    assert len(unbroken) > 10
    for step in range(0, len(unbroken), every):
        rest = list(resumed(new_stream(), unbroken[step][1]))
        assert rest == [batch for batch, _ in unbroken[step + 1 :]], step
    return [state for _, state in unbroken]


TABLES = {
    "mapped": lambda: table(900).map(tokenize),
    "mapped in batches": lambda: table(900).map(tokenize_many, batched=True, batch_size=17),
    "filtered": lambda: table(1200).filter(lambda row: row["id"] % 4).map(tokenize),
    "split by shards": lambda: split_dataset_by_node(table(1800), 1, 2).map(tokenize),
    "split by samples": lambda: split_dataset_by_node(table(1800, 3), 1, 2).map(tokenize),
    "skipped and taken": lambda: table(1200).skip(33).take(900).map(tokenize),
    "joined": lambda: datasets.concatenate_datasets([table(299), table(601, 2, 299)]).map(tokenize),
    "mixed": lambda: datasets.interleave_datasets(
        [table(750), table(300, 2, 750)], [0.7, 0.3], seed=0
    ).map(tokenize),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_streaming_table_resumes_exactly_without_tokenizing_from_its_start(name):
    def new_stream():
        return STREAMS["bucket"](TABLES[name](), buffer_size=24, shard=False)

    states = assert_resumes_exactly(new_stream, every=83)
    TOKENIZED.clear()
    next(resumed(new_stream(), states[-12]))
    assert 0 < len(TOKENIZED) < 500  # of about 880, or twice that where ranks share files


@pytest.mark.parametrize("limits", [{"budget": 230}, {"batch_size": 8}, {"batch_size": 7}], ids=str)
def test_the_cost_of_a_resume_does_not_grow_with_the_position(limits):
    def new_stream():
        return pc.BucketStream(Counting(60_000), length, buffer_size=2_000, **limits)

    TOKENIZED.clear()
    state = state_after(new_stream(), 2_500 if "budget" in limits else 6_500)
    assert len(TOKENIZED) > 40_000
    TOKENIZED.clear()
    next(resumed(new_stream(), state))
    assert len(TOKENIZED) < 5 * 2_000


@pytest.mark.parametrize("kind", STREAMS)
@settings(max_examples=5)
@given(st.integers(1, 40), st.integers(1, 3), st.sampled_from(["object", "function", "files"]))
def test_a_stream_rebuilt_before_every_batch_gives_the_same_batches(kind, size, shares, form):
    def new_stream():
        source = {
            "object": {"source": Counting(150)},
            "function": {"source": lambda: Counting(150)},
            "files": {"source": [9, 0, 150, 21], "reader": Counting, "interleave": 2},
        }
        return STREAMS[kind](buffer_size=size, rank=shares - 1, world_size=shares, **source[form])

    batches = iter(new_stream())
    state = batches.state_dict()
    for wanted in batches:
        again = resumed(new_stream(), state)
        assert next(again) == wanted
        state = again.state_dict()
        assert state["batches"] == batches.state_dict()["batches"]
    assert list(resumed(new_stream(), state)) == []


def shard_order(batches):
    return list(dict.fromkeys(row["id"] // 40 for batch in batches for row in batch))


@pytest.mark.parametrize("shard", [False, True])
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.fork)])
def test_the_pass_after_a_resumed_one_is_whole(workers, shard):
    def loader(state=None):
        source = table(200, 5).map(tokenize)
        stream = STREAMS["bucket"](source, buffer_size=20, shard=shard, forward_epoch=True)
        return stateful(stream, workers, state, persistent_workers=workers > 0)

    whole = loader()
    first = list(whole)
    second = [(batch, copy.deepcopy(whole.state_dict())) for batch in whole]
    assert shard_order(first) != shard_order(batch for batch, _ in second)
    again = loader(second[-9][1])
    assert list(again) == [batch for batch, _ in second[-8:]]
    assert list(again) == list(whole)


def test_the_users_table_is_left_as_it_was():
    source = table(200).map(tokenize)
    state = state_after(STREAMS["bucket"](source, buffer_size=20), 30)
    list(resumed(STREAMS["bucket"](source, buffer_size=20), state))
    assert len(list(source)) == 200


class Shuffling(Counting):
    """Its state leaves out the samples in its shuffle buffer."""

    def __iter__(self):
        order, held = random.Random(0), []
        for sample in super().__iter__():
            held.append(sample)
            if len(held) == 30:
                yield held.pop(order.randrange(30))
        yield from held


class Lagging(Counting):
    def state_dict(self):
        return {"next": max(0, self.next - 1)}


class WithArguments(Counting):
    def state_dict(self, samples_seen):
        return {"next": samples_seen}


class NotJson(Counting):
    def state_dict(self):
        return {"next": self.next, "seen": {1, 2}}


class Huge(Counting):
    def state_dict(self):
        return {"next": self.next, "buffer": "secret" * 20_000}


class Upgraded(Counting):
    def load_state_dict(self, state):
        self.next = state["position"]


class Locked(Counting):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.lock = threading.Lock()


class Drawing(Counting):
    def __iter__(self):
        return (sample for sample in super().__iter__() if random.random() > 0.02)


class OneShot(Counting):
    def __iter__(self):
        return self

    def __next__(self):
        if self.next == self.count:
            raise StopIteration
        self.next += 1
        return self.make({"id": self.next})

    def load_state_dict(self, state):
        self.next = 0


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "kind", [Shuffling, Lagging, WithArguments, NotJson, Huge, Upgraded, Locked, OneShot, Drawing]
)
def test_a_source_that_cannot_restore_itself_is_read_from_its_start(kind):
    """All the samples have one length, so that only their contents tell them apart."""
    states = assert_resumes_exactly(lambda: STREAMS["bucket"](kind(400, chunk), buffer_size=24), 7)
    assert len(json.dumps(states[-1])) < 1_500


@pytest.mark.parametrize(
    "make",
    [
        lambda number: torch.full((8, 100), number, dtype=torch.bfloat16),
        lambda number: {"ids": np.full(8, number), "image": object()},
        lambda number: (b"%8d" % number, torch.eye(2).to_sparse()),
    ],
    ids=["tensor", "array", "bytes"],
)
@pytest.mark.parametrize(("kind", "is_exact"), [(Counting, True), (Lagging, False)])
def test_samples_of_any_type_are_told_apart(make, kind, is_exact):
    def new_stream():
        TOKENIZED.clear()
        source = kind(600, lambda row: TOKENIZED.append(row) or make(row["id"]))
        return pc.BucketStream(source, lambda sample: 8, batch_size=4, buffer_size=20)

    state = state_after(new_stream(), 140)
    next(resumed(new_stream(), state))
    assert (len(TOKENIZED) < 300) == is_exact


def test_a_shuffle_buffer_is_found_in_a_table_that_is_seldom_drawn(caplog):
    def new_stream():
        rare = table(40, 2, 1000).shuffle(seed=0, buffer_size=20)
        mixed = datasets.interleave_datasets([table(300), rare], [0.98, 0.02], seed=0)
        return STREAMS["bucket"](mixed.map(chunk), buffer_size=12, shard=False)

    assert_resumes_exactly(new_stream, every=9)
    assert "shuffle buffer" not in caplog.text


class Sticky(Counting):
    """Like a wrapper around a streaming table, it starts every pass from a loaded state."""

    start = 0

    def __iter__(self):
        for self.next in range(self.start + 1, self.count + 1):  # noqa: B020
            yield self.make({"id": self.next - 1})

    def load_state_dict(self, state):
        self.start = state["next"]


@pytest.mark.parametrize("kind", [Sticky, Lagging, Shuffling])
def test_a_source_that_keeps_its_own_place_starts_the_next_pass_as_it_would_have(kind):
    for count in (40, 47, 48, 150):
        stream = STREAMS["bucket"](kind(count), buffer_size=12)
        batches = iter(stream)
        states = [batches.state_dict() for _ in batches]
        wanted = list(stream)
        for state in states if count < 50 else states[-12::2]:
            stream = STREAMS["bucket"](kind(count), buffer_size=12)
            list(resumed(stream, state))
            assert list(stream) == wanted
