"""A stream's loader on real gloo ranks."""

import collections
import json
import random
import time
from itertools import chain

import pytest
import torch
import torch.distributed as dist
import webdataset as wds
from datasets.distributed import split_dataset_by_node

import padcollate as pc
from padcollate.loading import meeting
from tests.loading.streaming.test_one_process import (
    EVERY,
    FILES,
    LOADERS,
    ROWS,
    Plain,
    as_json,
    bucketed,
    flat,
    numbers,
    resumed,
    table,
    taken,
)
from tests.processes import on_ranks
from tests.release import objects, test_stored
from tests.streams.test_stream_sources import write_tars


def weighed(loader):
    """The batches that count, and the number of steps."""
    steps = [step for (step,) in pc.accumulate(loader)]
    return [batch for batch, weight in steps if weight], len(steps)


def split_table(**options):
    mine = split_dataset_by_node(table(6), dist.get_rank(), dist.get_world_size())
    return pc.make_loader(bucketed(mine, shard=False), numbers, **options)


def in_tokens(**options):
    stream = pc.PackingStream([EVERY[:7], EVERY[7:200], EVERY[200:]], len, 4, split=True)
    return pc.make_loader(stream, flat, **options)


SHARED = {name: LOADERS[name] for name in ("files", "list", "table", "plain", "packed")}
SHARED |= {"split table": split_table, "tokens": in_tokens}


def some_steps(rank, states, workers, steps):
    found = {}
    for name, new in SHARED.items():
        loader = new(num_workers=workers)
        if states:
            resumed(loader, states[name])
        found[name] = taken(loader, steps) if steps else weighed(loader)
    return found


@pytest.mark.parametrize(
    "setups",
    [
        [(3, 0), (2, 0), (1, 0)],
        pytest.param([(1, 0), (2, 0), (3, 0)], marks=pytest.mark.fork),
        pytest.param([(3, 2), (2, 1), (2, 3)], marks=pytest.mark.integration),
    ],
    ids=str,
)
def test_each_sample_comes_once_through_two_changes_of_ranks_and_workers(setups):
    seen, states = collections.defaultdict(list), None
    for (ranks, workers), steps in zip(setups, (4, 5, None)):
        found = on_ranks(ranks, some_steps, states, workers, steps)
        states = {name: found[-1][name][1] for name in SHARED}
        for name in SHARED:
            seen[name] += [batch for rank in found for batch in rank[name][0]]
            assert all(rank[name][1] == states[name] for rank in found), name
    assert {name: flat(seen[name]) for name in SHARED} == dict.fromkeys(SHARED, EVERY)


def uneven(**options):
    """One rank has no data at all."""
    return pc.make_loader(bucketed([ROWS[:30], [], ROWS[30:]], reader=iter), numbers, **options)


def at_several_steps(rank):
    loader = uneven()
    steps = [(batch, loader.state_dict()) for batch in loader]
    batches = [batch for batch, _ in steps]
    for step in (0, 1, len(steps) // 2, len(steps) - 3, len(steps) - 2):
        assert list(resumed(uneven(), steps[step][1])) == batches[step + 1 :], step
    assert resumed(uneven(), steps[-1][1]).epoch == loader.epoch == 1
    loader.set_epoch(0)
    by_count = [step for (step,) in pc.accumulate(loader, count=len)]
    return batches, weighed(uneven())[0], list(uneven(drop_last=True)), by_count


def test_steps_are_equal_and_a_state_gives_the_same_batches():
    filled, counted, dropped, by_count = zip(*on_ranks(3, at_several_steps))
    assert len(set(map(len, filled))) == 1
    assert flat(chain(*counted)) == EVERY != flat(chain(*filled))
    assert list(dropped) == [batches[:-1] for batches in filled]
    assert [[batch for batch, weight in own if weight] for own in by_count] == list(counted)
    assert sum(own[-1][1] for own in by_count) == pytest.approx(3)


class Three(Plain):
    def __iter__(self):
        return iter([[0], [1], [2]])


def evaluated(rank):
    stream = pc.BucketStream(Three(), len, batch_size=1, shuffle=False)
    found = {
        "stream": list(pc.make_loader(stream, numbers)),
        "plain": list(pc.make_loader(Three(), numbers, batch_size=1, shuffle=False)),
        "training": list(pc.make_loader(Three(), numbers, batch_size=1)),
    }
    with torch.no_grad():
        found["no_grad"] = list(pc.make_loader(Three(), numbers, batch_size=1))
    if rank == 0:
        whole = bucketed(ROWS, shuffle=False, shard=False)
        assert flat(pc.make_loader(whole, numbers)) == EVERY
        assert flat(pc.make_loader(bucketed(ROWS), numbers, shard=False)) == EVERY
    return found


def test_evaluation_has_no_copies_and_with_shard_false_needs_no_other_rank():
    first, second = on_ranks(2, evaluated)
    assert flat(first.pop("training") + second["training"]) == [0, 1, 2, 2]
    for name in first:
        assert flat(first[name] + second[name]) == [0, 1, 2], name


def first_error(loader):
    """It must come before the first batch."""
    with pytest.raises((ValueError, KeyError)) as caught:
        next(iter(loader))
    return str(caught.value)


def failing(rank):
    def read(file):
        if rank == 1:
            raise KeyError("no such column")
        return iter(file)

    unseeded = table().shuffle(seed=rank)
    streams = {
        "different first samples": bucketed(lambda: random.Random(rank).sample(ROWS, 300)),
        "pass shard=False": bucketed(ROWS[rank::2]),
        "two ranks the same first samples": bucketed(ROWS, shard=False),
        "Leave out shard=False": bucketed(table(), shard=False),
        "split the source yourself": bucketed(FILES, reader=iter, shard=False),
        "files is '2:": bucketed(["a", "b"][:: 1 - 2 * rank], reader=lambda _: ROWS),
        "the seed of the table's shuffle() is": bucketed(unseeded),
        "budget is 90 on rank 0, and 91": bucketed(ROWS, 90 + rank),
        "no such column": bucketed(FILES, reader=read),
    }
    for words, stream in streams.items():
        assert words in first_error(pc.make_loader(stream, numbers))
        if words.startswith(("different", "two ranks", "files", "the seed")):
            first_error(pc.even_steps(stream))
    assert "two ranks" in first_error(pc.make_loader(Plain(), batch_size=4, shard=False))
    assert "workers is 1 on rank 0" in first_error(LOADERS["list"](num_workers=2 * rank))
    loader = LOADERS["list"]()
    loader.set_epoch(rank)
    assert "the epoch is 0 on rank 0" in first_error(loader)
    return weighed(LOADERS["plain"]())[0]


def test_a_source_that_cannot_be_shared_is_an_error_on_all_ranks_before_the_first_batch():
    assert flat(chain(*on_ranks(2, failing))) == EVERY


def own_files(rank, state, workers):
    files = [FILES[:2], FILES[2:], []][rank]
    loader = pc.make_loader(bucketed(files, reader=iter, shard=False), numbers, num_workers=workers)
    if state is None:
        return taken(loader, 5)
    if dist.get_world_size() == 3:
        return first_error(resumed(loader, state))
    return weighed(resumed(loader, state))[0]


@pytest.mark.fork
def test_each_ranks_own_files_resume_with_other_workers_and_not_with_other_ranks():
    (first, state), (second, _) = on_ranks(2, own_files, None, 0)
    assert flat([*first, *second, *chain(*on_ranks(2, own_files, state, 2))]) == EVERY
    assert all("saved on 2 ranks" in text for text in on_ranks(3, own_files, state, 0))


def from_tars(rank, urls):
    def keys(pipeline):
        stream = pc.BucketStream(pipeline, lambda s: len(s["txt"]), budget=500, shard=True)
        return pc.make_loader(stream, lambda b: [int(s["__key__"]) for s in b], num_workers=2)

    unsplit = wds.WebDataset(urls, shardshuffle=100, nodesplitter=None).shuffle(200)
    assert "different first samples" in first_error(keys(unsplit))
    split = wds.WebDataset(urls, shardshuffle=100, nodesplitter=wds.split_by_node).shuffle(200)
    return weighed(keys(split))[0]


@pytest.mark.fork
def test_a_pipeline_that_splits_by_node_is_not_split_again(tmp_path):
    found = on_ranks(2, from_tars, write_tars(tmp_path, shards=8, each=100))
    assert flat(chain(*found)) == list(range(800))


def in_pairs(rank):
    """Ranks 0 and 1 hold the halves of one model, and ranks 2 and 3 those of another."""
    torch.manual_seed(rank)
    stream = bucketed([ROWS[:20], ROWS[20:]], reader=iter, rank=rank // 2, world_size=2)
    loader = pc.make_loader(stream, lambda rows: (numbers(rows), random.random()))
    group = [dist.new_group(ranks, backend="gloo") for ranks in ([0, 2], [1, 3])][rank % 2]
    return weighed(loader)[0], list(pc.even_steps(loader, group=group, drop_last=True))


def test_ranks_that_hold_one_model_get_the_same_batches_and_draws():
    found = on_ranks(4, in_pairs)
    assert (found[0], found[2]) == (found[1], found[3])
    assert flat(batch for batch, _ in found[0][0] + found[2][0]) == EVERY
    assert len(found[0][1]) == len(found[2][1])


def counted_epochs(rank, stream):
    time.sleep(0.2 * rank)
    list(stream)
    dist.barrier()
    return pc.make_loader(stream).epoch


def test_ranks_that_were_started_with_one_stream_each_count_its_epochs():
    assert on_ranks(2, counted_epochs, bucketed(ROWS)) == [1, 1]


def alone(rank):
    meeting.PATIENCE = 0.2
    if rank == 0:
        with pytest.warns(UserWarning, match="waiting for the other ranks.*shard=False"):
            return weighed(LOADERS["list"]())[0]
    time.sleep(1)
    return weighed(LOADERS["list"]())[0]


def test_a_rank_that_reads_alone_waits_and_says_why():
    assert flat(chain(*on_ranks(2, alone))) == EVERY


def test_a_rank_with_no_process_group_resumes_only_its_own_place():
    def new(rank, ranks=2):
        return pc.make_loader(bucketed(ROWS), numbers, rank=rank, world_size=ranks)

    first, state = taken(new(1), 4)
    assert flat([*new(0), *first, *resumed(new(1), as_json(state))]) == EVERY
    for other in new(0), new(1, 3):
        assert "only its own rank's place" in first_error(resumed(other, state))


def after_even_steps(rank, saved):
    found = []
    for case in saved[rank]:
        loader = pc.make_loader(objects.even_steps_on_ranks().dataset, list)
        found.append(list(resumed(loader, case["state"])))
    return found


def test_a_state_of_even_steps_from_an_earlier_release_finishes_its_epoch():
    saved = json.loads((test_stored.STORED / "0.3.0/even-steps-states.json").read_text())
    assert on_ranks(2, after_even_steps, saved) == [[c["rest"] for c in own] for own in saved]
