"""What needs a process group: finding the ranks, comparing them, and gathering their outputs."""

import time
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import Subset

import padcollate as pc
from padcollate.loading import meeting
from tests.loading.test_draws import Noise, with_noise
from tests.loading.test_loader import Faulty
from tests.processes import on_ranks

LENGTHS = [1 + index * 37 % 23 for index in range(100)]


def new(dataset=range(100), **options):
    defaults = {"lengths": LENGTHS, "budget": 90, "shuffle": True}
    return pc.make_loader(dataset, list, **defaults | options)


def samples(*passes):
    return sorted(index for batches in passes for batch in batches for index in batch)


def error_of(work):
    with pytest.raises((ValueError, TypeError, RuntimeError)) as caught:
        work()
    return str(caught.value)


def sharing(rank, early, state):
    if rank == 0:
        next(iter(early))
    early.load_state_dict(state)
    whole = list(new(shard=False)) if rank == 0 else None
    return [list(early), list(early)], whole


def test_a_loader_made_before_the_group_shards_itself_and_one_rank_may_peek():
    alone, early = new(), new()
    done = [batch for _, batch in zip(range(3), alone)]
    early.load_state_dict(state := alone.state_dict())
    (first, whole), (second, _) = on_ranks(2, sharing, early, state)
    assert samples(done, first[0], second[0]) == samples(first[1], second[1]) == list(range(100))
    assert whole == list(new())


def differing(rank):
    later = new()
    later.set_epoch(rank)
    loaders = {
        "seed is 0 on rank 0, and 1 on rank 2": new(seed=rank // 2),
        "lengths is": new(lengths=LENGTHS[::-1] if rank else LENGTHS),
        "samples is 100 on rank 0, and 99": new(range(100 - rank), lengths=LENGTHS[rank:]),
        "budget is 90 on rank 0, and 91": new(budget=90 + rank),
        "the epoch is 0 on rank 0, and 1": later,
        "Subset's indices": new(Subset(range(300), range(rank, 300, 3))),
        "digest of the batches": new(largest_first=rank == 1),
    }
    errors = {words: error_of(lambda each=each: list(each)) for words, each in loaders.items()}
    return errors, list(new())


def test_ranks_that_differ_all_raise_and_can_go_on():
    errors, shares = zip(*on_ranks(3, differing))
    assert errors[0] == errors[1] == errors[2]
    assert all(words in message for words, message in errors[0].items())
    assert samples(*shares) == list(range(100))


def coming_late(rank):
    meeting.PATIENCE = 0.05
    time.sleep(rank / 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return list(new()), [str(warning.message) for warning in caught]


def test_a_rank_that_waits_says_why():
    (first, said), (second, _) = on_ranks(2, coming_late)
    assert samples(first, second) == list(range(100))
    assert len(said) == 1 and "shard=False" in said[0]


def reading_alone(rank, reader):
    if rank != reader:
        return None
    store = dist.distributed_c10d._get_default_store()
    timeout = store.timeout
    store.set_timeout(timeout / 600)
    message = error_of(lambda: list(new(range(2), lengths=[1, 1])))
    store.set_timeout(timeout)
    return message


@pytest.mark.parametrize("reader", [0, 1])
def test_a_pass_on_one_rank_alone_never_ends_with_part_of_the_data(reader):
    assert "shard=False" in on_ranks(2, reading_alone, reader)[reader]


def drawing(rank, state):
    torch.manual_seed(rank + (10 if state else 0))
    loader = pc.make_loader(Noise(), with_noise, batch_size=1, num_workers=0 if state else 1)
    if state:
        loader.load_state_dict(state)
    return [(batch, loader.state_dict()) for batch in loader]


@pytest.mark.fork
def test_ranks_with_their_own_torch_seeds_resume_from_one_state():
    unbroken = on_ranks(2, drawing, None)
    for rank, step in [(0, 0), (1, 2)]:
        rests = on_ranks(2, drawing, unbroken[rank][step][1])
        assert rests == [steps[step + 1 :] for steps in unbroken]


def counting_calls(rank):
    batches = iter(loader := new())
    next(batches), next(batches)
    batches._meeting._store = None  # so that any use of it fails
    with torch.profiler.profile() as profile:
        steps = [loader.state_dict() for _ in batches]
    return len(steps), [event.name for event in profile.events() if "c10d" in event.name]


def test_no_later_step_communicates():
    steps, collectives = on_ranks(2, counting_calls)[0]
    assert steps > 3 and collectives == []


def in_halves(rank):
    """Ranks 0 and 1 hold the halves of one model, and ranks 2 and 3 those of another."""
    place = {"rank": rank // 2, "world_size": 2}
    assert "seed is" in error_of(lambda: list(new(seed=rank // 2, **place)))
    simulated = [list(new(rank=other, world_size=4)) for other in range(4)]
    loader = new(shuffle=False, **place)
    restored = loader.restore_order(index for batch in loader for index in batch)
    return list(new(**place)), simulated, restored


def test_a_smaller_data_parallel_group():
    shares, simulated, restored = zip(*on_ranks(4, in_halves))
    assert (shares[0], shares[2]) == (shares[1], shares[3])
    assert samples(shares[0], shares[2]) == samples(*simulated[0]) == list(range(100))
    assert restored == (list(range(100)),) * 4


@torch.inference_mode()
def restoring(rank):
    results = []
    for count, options in [(37, {"lengths": LENGTHS[:37], "budget": 60}), (37, {}), (1, {})]:
        loader = pc.make_loader(range(count), list, **options or {"batch_size": 1})
        own = [index for batch in loader for index in batch]
        for convert in (list, torch.tensor, np.array):
            result = loader.restore_order(convert(own))
            results.append((type(result) is type(convert(own)), list(map(int, result)), count))
    loader = pc.make_loader(range(4), list, batch_size=2)
    wrong = [[1] * (2 + rank), {"a": 1} if rank else [1, 2], torch.ones(2, 1 + rank)]
    return results, [error_of(lambda given=given: loader.restore_order(given)) for given in wrong]


def test_restore_order_gives_every_rank_all_outputs_or_the_same_error():
    for results, (count, kind, shape) in on_ranks(2, restoring):
        assert all(same and values == list(range(n)) for same, values, n in results)
        assert "On rank 1: There are 3 outputs for 2 samples" in count
        assert "On rank 1: restore_order takes a list" in kind
        assert "[(1,), (2,)]" in shape


def failing(rank):
    loader = pc.make_loader(Faulty(ValueError("no such file")), list, batch_size=2)
    message = error_of(lambda: list(loader))
    dist.barrier()
    next(iter(new()))
    dist.barrier()
    return message, list(new())


def test_an_error_on_one_rank_reaches_those_that_wait_for_it():
    (waited, first), (own, second) = on_ranks(2, failing)
    assert waited == f"Rank 1 could not read a batch: ValueError: {own}"
    assert samples(first, second) == list(range(100))
