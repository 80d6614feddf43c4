"""Streams resume at the exact batch."""

import copy
import gc
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torchdata.stateful_dataloader import StatefulDataLoader

import padcollate as pc
from tests.oracles import loading_error
from tests.release import objects, test_stored

ROWS = [{"ids": [index] * (1 + index * 7 % 23), "pair": [index, 0]} for index in range(44)]
FILES = [ROWS[:9], ROWS[9:10], [], ROWS[10:30], ROWS[30:]]


def length(row):
    return len(row["ids"])


STREAMS = {
    "bucket": lambda source=ROWS, **options: pc.BucketStream(source, length, budget=90, **options),
    "packing": lambda source=ROWS, **options: pc.PackingStream(source, length, 70, **options),
    "split": lambda source=ROWS, **options: pc.PackingStream(
        source, length, 19, rows=3, split=True, **options
    ),
}


def stateful(stream, workers, state=None, **options):
    loader = StatefulDataLoader(
        stream, batch_size=None, num_workers=workers, collate_fn=list, **options
    )
    loader.load_state_dict(json.loads(json.dumps(state or {})))
    return loader


def run(loader, first, told):
    """Yield each batch of the first three epochs, then a None when its epoch has ended."""
    for epoch in range(first, 3):
        if told:
            loader.dataset.set_epoch(epoch + 5)
        for batch in loader:
            yield epoch, batch
        yield epoch + 1, None


class Reshuffled:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(ROWS, len(ROWS)))


@pytest.mark.parametrize(
    ("kind", "source", "told", "workers", "options"),
    [
        *[(kind, "list", False, 0, {}) for kind in STREAMS],
        ("bucket", "files", True, 0, {}),
        ("packing", "interleaved", False, 0, {}),
        ("bucket", "reshuffled", False, 0, {}),
        pytest.param("bucket", "reshuffled", False, 2, {}, marks=pytest.mark.integration),
        pytest.param("split", "interleaved", True, 2, {}, marks=pytest.mark.integration),
        pytest.param(
            "packing",
            "files",
            False,
            2,
            {"persistent_workers": True, "snapshot_every_n_steps": 3},
            marks=pytest.mark.integration,
        ),
    ],
)
def test_a_restore_at_any_step_of_two_epochs_equals_the_unbroken_run(
    kind, source, told, workers, options
):
    def loader(state=None):
        given = {
            "list": {},
            "files": {"source": FILES, "reader": iter},
            "interleaved": {"source": FILES, "reader": iter, "interleave": 2},
            "reshuffled": {"source": Reshuffled(), "forward_epoch": True},
        }
        return stateful(STREAMS[kind](buffer_size=12, **given[source]), workers, state, **options)

    whole = loader()
    unbroken = [(event, copy.deepcopy(whole.state_dict())) for event in run(whole, 0, told)]
    events = [event for event, _ in unbroken]
    assert len({str(batch) for _, batch in events}) > len(events) // 2
    for step, ((epoch, _), state) in enumerate(unbroken):
        # Workers are slow to start, so they take every third step, and each epoch's end.
        if epoch < 2 and (not workers or step % 3 == 0 or events[step + 1][1] is None):
            assert list(run(loader(state), epoch, told)) == events[step + 1 :], step


@pytest.mark.parametrize("kind", STREAMS)
@settings(max_examples=settings().max_examples // 3)
@given(
    st.lists(st.lists(st.integers(0, 40), max_size=9), max_size=6),
    st.integers(1, 12),
    st.integers(1, 4),
)
def test_a_stream_rebuilt_before_every_batch_gives_the_same_batches(
    kind, sizes, buffer_size, interleave
):
    files = [
        [{"ids": [f"{file}.{row}.{token}" for token in range(n)]} for row, n in enumerate(rows)]
        for file, rows in enumerate(sizes)
    ]

    def start():
        return iter(
            STREAMS[kind](files, reader=iter, buffer_size=buffer_size, interleave=interleave)
        )

    state, found = start().state_dict(), []
    for _ in range(len(wanted := list(start())) + 2):
        batches = start()
        batches.load_state_dict(json.loads(json.dumps(state)))
        assert batches.state_dict() == state
        found.append(next(batches, None))
        state = batches.state_dict()
    assert found == [*wanted, None, None]


@pytest.mark.parametrize("interleave", [1, 2])
@pytest.mark.parametrize("kind", STREAMS)
def test_finished_files_are_not_read_again_and_the_state_is_small(kind, interleave):
    opened = []

    def read(name):
        opened.append(name)
        return ({"ids": [name] * (1 + index * 7 % 23)} for index in range(100))

    def start():
        opened.clear()
        names = [f"secret{number}" for number in range(30)]
        return iter(STREAMS[kind](names, reader=read, buffer_size=100, interleave=interleave))

    batches = start()
    while len(opened) < 25:
        next(batches)
    text = json.dumps(batches.state_dict(), allow_nan=False)
    wanted, resumed = list(batches), start()
    resumed.load_state_dict(json.loads(text))
    assert list(resumed) == wanted
    assert set(opened) == {row["ids"][0] for batch in wanted for row in batch}
    assert len(opened) < 12
    assert len(text) < 1500


def state_after(stream, steps):
    batches = iter(stream)
    for _ in range(steps):
        next(batches)
    return batches.state_dict()


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda: STREAMS["packing"](), "stream was 'bucket' and is now 'packing'"),
        (lambda: STREAMS["bucket"](seed=1), "seed was 0 and is now 1"),
        (lambda: STREAMS["bucket"](buffer_size=5), "buffer_size was 10000 and is now 5"),
        (lambda: STREAMS["bucket"](FILES, reader=iter), "files was None and is now '5:"),
        (
            lambda: STREAMS["bucket"](FILES, reader=iter, interleave=2),
            "interleave was None and is now 2",
        ),
    ],
)
def test_a_state_from_another_stream_is_refused_by_name(other, words):
    batches = iter(other())
    with pytest.raises(ValueError, match=f"belongs to another stream: .*{words}"):
        batches.load_state_dict(state_after(STREAMS["bucket"](), 2))
        next(batches)


EQUAL = [{"ids": [number] * 8} for number in range(99)]


@pytest.mark.parametrize(
    ("source", "other"),
    [(ROWS, ROWS[::-1]), (ROWS, []), (ROWS, ROWS[:30]), (EQUAL, EQUAL[::-1])],
    ids=["reordered", "empty", "shorter", "equal lengths"],
)
def test_a_source_that_has_changed_is_refused(source, other):
    batches = iter(STREAMS["bucket"](other))
    batches.load_state_dict(state_after(STREAMS["bucket"](source), 2))
    with pytest.raises(ValueError, match="other samples than when the state was saved"):
        next(batches)


def test_a_source_that_has_changed_since_an_earlier_releases_state_is_refused():
    case = test_stored.cases("0.3.0/stream-states-v2.json")[0]
    batches = iter(
        pc.BucketStream(list(objects.Resumable(60))[::-1], len, budget=16, buffer_size=10)
    )
    batches.load_state_dict(case["state"])
    with pytest.raises(ValueError, match="other samples than when the state was saved"):
        next(batches)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"version": 4}, "upgrade"),
        ({"batches": -1}, "batches must be a whole number"),
        ({"mark": "eJw= eJw="}, "damaged"),
    ],
)
def test_a_damaged_state_is_refused(change, words):
    with pytest.raises(ValueError, match=words):
        iter(STREAMS["bucket"]()).load_state_dict(state_after(STREAMS["bucket"](), 2) | change)


def test_a_samplers_state_is_not_a_streams():
    sampler, stream = pc.BucketBatchSampler([1], budget=9), STREAMS["bucket"]()
    for one, other, words in ((sampler, stream, "a stream's"), (stream, sampler, "a sampler's")):
        with pytest.raises(ValueError, match=f"not {words} state"):
            iter(other).load_state_dict(iter(one).state_dict())


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.fork)])
def test_one_ranks_state_serves_another_until_a_worker_runs_out(monkeypatch, workers):
    def loader(rank, state=None, ranks=2):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        files = [ROWS[:2], ROWS, ROWS, ROWS]
        stream = STREAMS["bucket"](files, reader=iter, shard=True, buffer_size=9)
        return stateful(stream, workers, state)

    wanted, first = list(loader(1)), loader(0)
    states = [copy.deepcopy(first.state_dict()) for _ in first]
    assert list(loader(1, states[1])) == wanted[2:]
    if workers:
        assert "each rank's own state" in loading_error(loader(1, states[4]), ValueError)
    else:
        with pytest.raises(ValueError, match="world_size was 2 and is now 3"):
            list(loader(1, states[1], 3))


@pytest.mark.parametrize("saved", test_stored.CHECKPOINTS[:2], ids=lambda c: str(c["workers"]))
def test_a_run_resumed_from_a_released_checkpoint_saves_exact_ones(saved):
    def loader(state):
        stream = pc.BucketStream(range(120), objects.LENGTHS.__getitem__, **saved["options"])
        return stateful(stream, saved["workers"], state)

    first = loader(saved["state"])
    assert next(iter(first)) == saved["rest"][0]
    assert list(loader(first.state_dict())) == saved["rest"][1:]


def test_an_abandoned_pass_closes_its_source_at_once():
    closed = []

    def source():
        try:
            yield from ROWS
        finally:
            closed.append(True)

    gc.disable()
    try:
        next(iter(STREAMS["bucket"](source, buffer_size=9)))
        assert closed
    finally:
        gc.enable()


def test_files_may_move_together_but_not_change_places():
    def stream(*folders):
        paths = [f"{folder}/train.jsonl" for folder in folders]
        return STREAMS["bucket"](paths, reader=lambda _: ROWS)

    state = state_after(stream("/old/en", "/old/de"), 2)
    iter(stream("new/en", "new/de")).load_state_dict(state)
    with pytest.raises(ValueError, match="files was"):
        iter(stream("/old/de", "/old/en")).load_state_dict(state)


def cropped(rows):
    return ({"ids": row["ids"][: random.randint(1, 23)]} for row in rows)


def test_a_reader_that_draws_from_its_global_generators_resumes():
    def loader(state=None, reader=cropped):
        return stateful(STREAMS["bucket"]([ROWS] * 4, reader=reader, buffer_size=12), 1, state)

    whole = loader()
    unbroken = [(batch, copy.deepcopy(whole.state_dict())) for batch in whole]
    batches, states = zip(*unbroken)
    assert tuple(loader(states[-5])) == batches[-4:]
    assert "other samples" in loading_error(loader(states[-5], iter), ValueError)
