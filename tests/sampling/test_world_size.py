"""Resuming on another number of ranks."""

import json
import traceback

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torchdata.stateful_dataloader import StatefulDataLoader

import padcollate as pc
from padcollate.sampling import ranks as ranks_module
from tests.processes import ROOT, torchrun
from tests.sampling.test_promises import counted, pass_of

LENGTHS = np.random.default_rng(0).integers(1, 30, 400)


def samplers(ranks, **options):
    return [
        pc.BucketBatchSampler(LENGTHS, budget=120, rank=rank, world_size=ranks, **options)
        for rank in range(ranks)
    ]


@settings(max_examples=settings().max_examples // 4)
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 2)), max_size=4), st.booleans())
def test_an_epoch_moves_any_number_of_times(stages, largest_first):
    state, shares = None, []
    for ranks, steps in [*stages, (3, None)]:
        found = [pass_of(s, state, steps) for s in samplers(ranks, largest_first=largest_first)]
        assert all(saved == found[0][1] for _, saved in found)
        assert len({len(share) for share, _ in found}) == 1
        state, shares = found[0][1], shares + [share for share, _ in found]
    assert sorted(counted(shares).elements()) == list(range(400))


def test_the_epoch_after_is_the_new_world_sizes_own():
    moved, plain = samplers(2)[1], samplers(2)[1]
    rest, _ = pass_of(moved, pass_of(samplers(3)[0], steps=5)[1])
    assert len(rest) < len(moved) == len(plain)
    moved.set_epoch(1)
    plain.set_epoch(1)
    assert list(moved) == list(plain)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.fork)])
def test_a_stateful_loader_moves_twice(workers):
    state, seen = None, []
    for ranks, steps in ((3, 4), (1, 7), (2, 999)):
        for sampler in samplers(ranks):
            loader = StatefulDataLoader(
                range(400), batch_sampler=sampler, num_workers=workers, collate_fn=list
            )
            loader.load_state_dict(state or {})
            seen += [index for _, batch in zip(range(steps), loader) for index in batch]
        state = loader.state_dict()
    assert sorted(seen) == list(range(400))


def test_fewer_samples_left_than_ranks_says_to_start_the_next_epoch():
    _, state = pass_of(pc.BucketBatchSampler([5] * 12, batch_size=3), steps=3)
    with pytest.raises(ValueError, match=r"3 samples left.* 4 ranks.*set_epoch\(1\)"):
        pass_of(pc.BucketBatchSampler([5] * 12, batch_size=3, rank=0, world_size=4), state)


def test_a_sampler_that_does_not_shard_itself_gives_every_ranks_batches_step_by_step(monkeypatch):
    monkeypatch.setattr(ranks_module, "process_group", lambda: ranks_module.Place(0, 2))
    dealt = pc.BucketBatchSampler(LENGTHS, budget=120, shard=False)
    assert list(dealt) == [batch for step in zip(*samplers(2)) for batch in step]
    done, state = pass_of(dealt, steps=6)
    rest = [pass_of(sampler, state)[0] for sampler in samplers(3)]
    assert sorted(counted([done, *rest]).elements()) == list(range(400))


@pytest.mark.integration
def test_a_job_killed_on_three_ranks_resumes_on_two_and_sees_each_sample_once(tmp_path):
    script = ROOT / "tests" / "jobs" / "elastic.py"
    killed = torchrun(script, tmp_path, ranks=3, check=False)
    assert killed.returncode != 0
    assert (tmp_path / "checkpoint.pt").exists(), killed.stderr
    torchrun(script, tmp_path)
    logs = {p.stem: list(map(json.loads, p.read_text().splitlines())) for p in tmp_path.glob("*l")}
    assert [epoch for epoch, _ in logs["2-of-3"]][-5:] == [0, 1, 1, 1, 1]
    assert logs["1-of-2"][0][0] == 1
    for epoch in range(3):
        seen = [i for log in logs.values() for at, batch in log for i in batch if at == epoch]
        assert sorted(seen) == list(range(201))


def test_a_checkpoint_between_two_snapshots_cannot_move():
    def loader(ranks):
        options = {"num_workers": 1, "snapshot_every_n_steps": 3, "collate_fn": list}
        return StatefulDataLoader(range(400), batch_sampler=samplers(ranks)[0], **options)

    before, after = loader(3), loader(2)
    list(zip(range(4), before))
    after.load_state_dict(before.state_dict())
    with pytest.raises(ValueError, match="snapshot_every_n_steps") as caught:
        iter(after)
    traceback.clear_frames(caught.tb)  # left to the collector, the worker takes 5 s to stop
    del caught  # it refers to this frame, which holds the loaders
