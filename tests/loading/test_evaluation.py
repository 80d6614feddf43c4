"""An unshuffled loader gives each sample once, however few there are for its ranks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import padcollate as pc
from tests.oracles import flat


@st.composite
def setups(draw):
    lengths = draw(st.lists(st.integers(1, 20), max_size=40))
    keys = st.lists(st.integers(0, 2), min_size=len(lengths), max_size=len(lengths))
    kinds = [
        {"batch_size": draw(st.integers(1, 4))},
        {"lengths": lengths, "budget": draw(st.integers(20, 70))},
        {"lengths": lengths, "budget": 20, "boundaries": [8, 20]},
        {"lengths": lengths, "budget": 12, "oversized": "alone"},
        {"lengths": lengths, "budget": 30, "groups": draw(keys)},
        {"lengths": {"a": lengths, "b": lengths[::-1]}, "budget": {"a": 30, "b": 25}},
        {"lengths": lengths, "capacity": 25},
    ]
    return lengths, draw(st.sampled_from(kinds))


def on_ranks(ranks, count, options):
    places = [{"rank": rank, "world_size": ranks} for rank in range(ranks)]
    return [pc.make_loader(range(count), list, **options, **place) for place in places]


@given(setups(), st.integers(2, 5))
def test_each_sample_comes_once_within_the_limits(setup, ranks):
    lengths, options = setup
    loaders = on_ranks(ranks, len(lengths), options)
    shares = list(map(list, loaders))
    batches = [batch for share in shares for batch in share]
    assert sorted(flat(batches)) == list(range(len(lengths)))
    assert list(map(len, shares)) == list(map(len, loaders))
    assert len(shares[0]) - len(shares[-1]) in (0, 1)
    assert loaders[-1].stats()[:2] == (len(lengths), len(batches))
    if isinstance(budget := options.get("budget"), int):
        assert all(len(b) * max(lengths[i] for i in b) <= budget or len(b) == 1 for b in batches)


@given(setups(), st.integers(2, 5))
def test_filled_steps_gather_to_each_sample_once_when_cut_to_the_remainder(setup, ranks):
    lengths, options = setup
    loaders = on_ranks(ranks, len(lengths), options)
    for rank, loader in enumerate(loaders):
        schedule = loader._progress.schedule
        schedule.ranks.assign(rank, ranks, fills=True)  # as `prepare` does
    steps = list(zip(*loaders, strict=True))
    gathered = [flat(step) for step in steps]
    if (remainder := schedule.remainder(schedule.steps(0))) > 0:
        gathered[-1] = gathered[-1][:remainder]
    assert ("capacity" in options) or all(len(set(map(len, step))) == 1 for step in steps)
    order = flat(gathered)
    assert (sorted(order) if "lengths" in options else order) == list(range(len(lengths)))
    assert loaders[0].restore_order(order) == list(range(len(lengths)))


def test_one_process_also_has_the_size_of_its_last_batch_as_the_remainder():
    schedule = pc.make_loader(range(37), list, batch_size=8)._progress.schedule
    schedule.ranks.assign(0, 1, fills=True)
    assert schedule.remainder(schedule.steps(0)) == 5


def test_steps_are_equal_wherever_they_can_be():
    assert [len(loader) for loader in on_ranks(2, 37, {"batch_size": 2})] == [10, 10]
    assert [len(loader) for loader in on_ranks(2, 37, {"batch_size": 1})] == [19, 18]
    assert [list(loader) for loader in on_ranks(2, 1, {"batch_size": 4})] == [[[0]], []]


@given(st.integers(6, 60), st.integers(3, 7), st.integers(2, 3))
def test_shuffled_plain_batches_on_ranks_have_equal_steps_and_no_batch_of_one(count, size, ranks):
    shares = list(map(list, on_ranks(ranks, count, {"batch_size": size, "shuffle": True})))
    *steps, last = [list(map(len, step)) for step in zip(*shares, strict=True)]
    assert sorted(index for share in shares for b in share for index in b) == list(range(count))
    assert all(len(set(step)) == 1 for step in steps) and max(last) - min(last) <= 1
    sizes = sum(steps, last)
    assert max(sizes) <= size
    assert min(sizes) >= 2 or count < 4 * ranks


def test_training_on_uneven_steps_is_refused():
    with pytest.raises(ValueError, match="drop_last=True"):
        list(pc.accumulate(on_ranks(2, 37, {"batch_size": 1})[0]))
    with pytest.raises(ValueError, match="drop_last=True"):
        on_ranks(2, 37, {"batch_size": 1, "shuffle": True})


def test_an_evaluation_resumes_on_more_ranks_than_it_has_samples_left():
    loader = pc.make_loader(range(5), list, batch_size=3)
    next(batches := iter(loader))
    others = on_ranks(4, 5, {"batch_size": 3})
    for other in others:
        other.load_state_dict(loader.state_dict())
    assert (list(map(list, others)), list(batches)) == ([[[3]], [[4]], [], []], [[3, 4]])


def test_restore_order_needs_no_lengths_but_does_need_the_other_ranks():
    assert pc.make_loader(range(3), list, batch_size=2).restore_order(iter("abc")) == list("abc")
    with pytest.raises(ValueError, match="no process group"):
        on_ranks(2, 4, {"batch_size": 1})[0].restore_order([1, 2])
