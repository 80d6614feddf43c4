"""A loader's epochs and its saved state, on simulated ranks."""

import itertools
import json
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchdata.stateful_dataloader import StatefulDataLoader

import padcollate as pc

LENGTHS = [1 + index * 37 % 23 for index in range(101)]
KINDS = {
    "plain": {"batch_size": 6},
    "bucketed": {"lengths": LENGTHS, "budget": 90},
    "packed": {"lengths": LENGTHS, "capacity": 60},
    "grouped": {"lengths": LENGTHS, "budget": 120, "groups": [n % 2 for n in range(101)]},
    "weighted": {"batch_size": 6, "weights": LENGTHS},
}


def new(kind="bucketed", **options):
    return pc.make_loader(range(101), list, **{"shuffle": True, **KINDS[kind], **options})


def resumed(state, *arguments, **options):
    loader = new(*arguments, **options)
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def on_ranks(ranks, make, *arguments, **options):
    return [make(*arguments, rank=rank, world_size=ranks, **options) for rank in range(ranks)]


def take(loader, count):
    """So many batches, and the state that the loop sees after the last."""
    batches = iter(loader)
    return list(itertools.islice(batches, count)), loader.state_dict()


def counted(shares):
    return Counter(index for share in shares for batch in share for index in batch)


def test_each_pass_is_the_next_epoch_also_after_a_break():
    unbroken, loader = new(), new()
    epochs = [list(unbroken) for _ in range(4)]
    assert len({str(epoch) for epoch in epochs}) == 4
    for step, _ in enumerate(loader):
        assert loader.epoch == 0
        if step == 1:
            break
    assert (loader.epoch, list(loader), loader.epoch) == (1, epochs[1], 2)
    loader.set_epoch(0)
    assert [list(loader), list(loader)] == epochs[:2]


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
def test_a_peek_changes_nothing_before_a_pass_or_inside_one(options):
    unpeeked, loader = new(), new(**options)
    epochs, before = [list(unpeeked), list(unpeeked)], loader.state_dict()
    assert next(iter(loader)) == epochs[0][0]
    assert (loader.epoch, loader.state_dict()) == (0, before)
    seen = []
    for batch in loader:
        seen.append(batch)
        if len(seen) in (1, 4):
            state = loader.state_dict()
            next(iter(loader))
            assert loader.state_dict() == state
    assert [seen, list(loader)] == epochs


def test_peeking_for_random_batches_gets_a_warning():
    loader = new()
    with pytest.warns(UserWarning, match="keep one iterator"):
        assert len({str(next(iter(loader))) for _ in range(20)}) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_from_any_step_gives_the_unbroken_runs_batches(kind):
    loader, batches, states = new(kind), [], []
    for _ in range(2):
        for batch in loader:
            batches.append(batch)
            states.append((len(batches), loader.state_dict()))
        states.append((len(batches), loader.state_dict()))
    for done, state in states:
        loader = resumed(state, kind)
        assert [batch for _ in range(loader.epoch, 2) for batch in loader] == batches[done:]


def test_a_state_after_a_break_is_that_of_the_break_until_an_epoch_is_chosen():
    whole, loader = list(new()), new()
    list(itertools.islice(loader, 3))
    assert list(resumed(loader.state_dict())) == whole[3:]
    loader.set_epoch(0)
    assert list(resumed(loader.state_dict())) == whole


def test_set_epoch_keeps_the_position_of_the_states_own_epoch_only():
    loader = new()
    epochs = [list(loader), list(loader)]
    middle, end = (take(new(), steps)[1] for steps in (3, len(loader)))
    for state, epoch, rest in [(middle, 0, epochs[0][3:]), (middle, 1, epochs[1]), (end, 0, [])]:
        loader = resumed(state)
        loader.set_epoch(epoch)
        assert (list(loader), loader.epoch) == (rest, epoch + 1)


def test_a_state_that_is_saved_again_before_any_batch_is_the_same():
    _, state = take(new(), 3)
    assert resumed(state).state_dict() == state
    smaller = resumed(state, budget=50)
    assert list(resumed(smaller.state_dict(), budget=50)) == list(smaller)


@settings(max_examples=settings().max_examples // 2)
@given(st.sampled_from(list(KINDS)), st.lists(st.integers(1, 4), min_size=3, max_size=3), st.data())
def test_with_other_ranks_and_limits_each_sample_comes_once(kind, sizes, data):
    limit = next(name for name in ("budget", "capacity", "batch_size") if name in KINDS[kind])
    smaller = {limit: KINDS[kind][limit] * 5 // 6}
    wanted = counted(on_ranks(sizes[0], new, kind))
    loaders, seen = on_ranks(sizes[0], new, kind), Counter()
    for ranks in sizes[1:]:
        steps = data.draw(st.integers(0, 1))
        shares, states = zip(*(take(loader, steps) for loader in loaders))
        seen += counted(shares)
        state = data.draw(st.sampled_from(states))
        loaders = on_ranks(ranks, resumed, state, kind, **smaller)
    shares = list(map(list, loaders))
    assert len(set(map(len, shares))) == 1
    assert seen + counted(shares) == wanted or kind == "weighted"
    assert (seen + counted(shares)).total() == 101


def test_skipping_batches_after_a_state_with_a_smaller_capacity_loses_nothing():
    before, state = take(new("packed"), 9)
    loader = resumed(state, "packed", capacity=30)
    loader.batch_sampler.set_epoch(0, skip_batches=9)
    after = list(loader)
    assert counted([before, after]) == Counter(range(101))
    assert max(sum(LENGTHS[index] for index in batch) for batch in after) <= 30


def test_workers_that_read_ahead_do_not_count():
    before, state = take(new(num_workers=2), 3)
    assert before + list(resumed(state, num_workers=1)) == list(new())


def test_a_state_beside_accumulate_counts_the_steps_that_were_given():
    whole, loader = list(pc.accumulate(new(), 4)), new()
    for number, _ in enumerate(pc.accumulate(loader, 4), 1):
        rest = resumed(loader.state_dict())
        rest.set_epoch(0)
        assert list(pc.accumulate(rest, 4)) == whole[number:]


def test_the_first_step_of_accumulate_may_be_a_peek():
    loader = new()
    first = next(iter(pc.accumulate(loader, 4)))
    assert (loader.epoch, next(iter(pc.accumulate(loader, 4)))) == (0, first)
    assert (len(list(pc.accumulate(loader, 99))), loader.epoch) == (1, 1)


def damaged_states():
    _, state = take(new(), 3)
    yield from ({k: v for k, v in state.items() if k != gone} for gone in state)
    yield json.dumps(state)[:-9]
    yield from (state | {"left": left} for left in ([], None, [state["left"][0][:8]], "AA"))
    yield from (state | {key: 1} for key in ("position", "samples_left", "base_seed"))
    yield {"_num_yielded": 3}
    yield take(new(lengths=LENGTHS[::-1]), 3)[1]
    yield take(new(seed=1), 3)[1]


def test_a_damaged_state_or_one_for_other_data_is_refused_and_changes_nothing():
    loader = resumed(take(new(), 5)[1])
    before = loader.state_dict()
    for state in damaged_states():
        with pytest.raises(ValueError, match=r"state|checkpoint"):
            loader.load_state_dict(state)
        assert loader.state_dict() == before
    assert list(loader) == list(new())[5:]


def test_a_loop_cannot_go_on_after_a_state_is_loaded():
    loader = new()
    with pytest.raises(RuntimeError, match="loop over the loader again"):
        for _ in loader:
            loader.load_state_dict(new().state_dict())


def test_a_state_survives_torchs_own_ways_to_save(tmp_path):
    import torch.distributed.checkpoint as dcp

    before, state = take(new(), 3)
    torch.save(state, tmp_path / "state.pt")
    assert torch.load(tmp_path / "state.pt", weights_only=True) == state
    loader = new()
    with pytest.warns(UserWarning):  # that there is no process group
        dcp.save({"loader": resumed(state)}, checkpoint_id=tmp_path / "sharded")
        dcp.load({"loader": loader}, checkpoint_id=tmp_path / "sharded")
    assert before + list(loader) == list(new())


@pytest.mark.parametrize(("workers", "every"), [(0, 1), (1, 1), (1, 2), (1, 5)])
def test_a_stateful_dataloaders_checkpoint_loads(workers, every):
    sampler = pc.BucketBatchSampler(LENGTHS, budget=90)
    options = {"num_workers": workers, "snapshot_every_n_steps": every, "collate_fn": list}
    before, checkpoint = take(StatefulDataLoader(range(101), batch_sampler=sampler, **options), 3)
    loader = new()
    loader.load_state_dict(checkpoint)
    assert before + list(loader) == list(new())


def test_a_checkpoint_that_only_counts_batches_loads_only_between_epochs():
    theirs, loader = StatefulDataLoader(range(101), batch_size=6), new("plain")
    with pytest.raises(ValueError, match="says only that 3 batches were read"):
        loader.load_state_dict(take(theirs, 3)[1])
    list(theirs)
    loader.load_state_dict(theirs.state_dict())
    assert list(loader) == list(new("plain"))


@pytest.mark.parametrize("options", [{"samples_per_epoch": 5}, {"drop_last": True}], ids=str)
def test_on_two_ranks_each_epoch_draws_other_samples(options):
    place = {"batch_size": 4, "shuffle": True, **options}
    loaders = on_ranks(2, pc.make_loader, range(15), list, **place)
    assert counted(list(loader) for _ in range(20) for loader in loaders).keys() == set(range(15))
