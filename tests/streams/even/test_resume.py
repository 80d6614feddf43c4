"""A job under `even_steps` resumes to the same batches, even after a rank has run out."""

import copy
import json

import pytest
import torch.distributed as dist
from torch.distributed.checkpoint.stateful import Stateful
from torchdata.stateful_dataloader import StatefulDataLoader

import padcollate as pc
from tests.processes import on_ranks

FILES = [range(2), range(2, 24), range(24, 30), [], range(30, 37), range(37, 38)]


def streamed(**options):
    stream = pc.BucketStream(
        FILES, lambda n: 1 + n % 3, budget=5, reader=iter, shard=True, buffer_size=6
    )
    return StatefulDataLoader(stream, batch_size=None, collate_fn=list, **options)


class StopsAtItsEnd:
    """Unlike torchdata's, this loader gives an empty pass when it is restored at its end."""

    def __init__(self):
        self.batches = [list(range(n, n + 1)) for n in FILES[dist.get_rank()]]
        self.done, self.start = 0, 0

    def __iter__(self):
        self.done, self.start = self.start, 0
        while self.done < len(self.batches):
            self.done += 1
            yield self.batches[self.done - 1]

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = self.start = state["done"]


LOADERS = {
    "stream": streamed,
    "workers": lambda: streamed(num_workers=2),
    "persistent": lambda: streamed(num_workers=1, persistent_workers=True),
    "stops at its end": StopsAtItsEnd,
}


def run(steps, first):
    """Yield the epoch to resume in, with each batch, and with None when an epoch has ended."""
    for epoch in range(first, 3):
        for batch in steps:
            yield epoch, batch
        yield epoch + 1, None


def restores(rank, name, drop_last):
    def new(state=None):
        steps = pc.even_steps(LOADERS[name](), drop_last=drop_last)
        if state:
            steps.load_state_dict(json.loads(json.dumps(state)))
        return steps

    whole = new()
    unbroken = [(event, copy.deepcopy(whole.state_dict())) for event in run(whole, 0)]
    events = [event for event, _ in unbroken]
    for step, ((epoch, batch), state) in enumerate(unbroken):
        if epoch != 1 or (batch is None and name == "stops at its end"):
            continue
        again = new(state)
        rest = run(again, epoch)
        assert next(rest) == events[step + 1], step
        if step % 3 == 0 and events[step + 1][1]:  # as when a job is stopped twice in a row
            assert list(run(new(again.state_dict()), epoch)) == events[step + 2 :], step
        assert list(rest) == events[step + 2 :], step
    return [state["ran_out"] for _, state in unbroken]


@pytest.mark.parametrize(
    ("name", "drop_last"),
    [
        ("stream", False),
        pytest.param("stream", True, marks=pytest.mark.integration),
        pytest.param("stops at its end", False, marks=pytest.mark.integration),
        pytest.param("workers", False, marks=pytest.mark.integration),
        pytest.param("persistent", True, marks=pytest.mark.integration),
    ],
)
def test_a_restore_at_any_step_of_an_epoch_equals_the_unbroken_run(name, drop_last):
    ran_out = on_ranks(3, restores, name, drop_last)
    assert ran_out[0][:4] == [False, *ran_out[0][1:3], True]
    assert not any(ran_out[1][:4])


def wrong_states(rank):
    steps = pc.even_steps(streamed())
    states = [copy.deepcopy(steps.state_dict()) for _ in steps]
    everyones = [None] * 2
    dist.all_gather_object(everyones, states[1])
    with pytest.raises(ValueError, match=f"another rank: rank was {1 - rank} and is now {rank}"):
        steps.load_state_dict(everyones[1 - rank])
    steps.load_state_dict(states[1 + rank])
    with pytest.raises(RuntimeError, match="states that were saved at the same step"):
        list(steps)
    return states[1]


def test_a_state_from_another_rank_step_or_job_is_refused_by_name():
    state = on_ranks(2, wrong_states)[0]
    alone = pc.even_steps(streamed())
    assert isinstance(alone, Stateful)
    with pytest.raises(ValueError, match="world_size was 2 and is now 1"):
        alone.load_state_dict(state)
    with pytest.raises(ValueError, match=r"not a balanced loader's state.*ran_out"):
        alone.load_state_dict(state["loader"])
    with pytest.raises(ValueError, match="steps must be a whole number"):
        alone.load_state_dict(alone.state_dict() | {"steps": -1})


def test_one_process_resumes_as_its_loader_does():
    steps, again = pc.even_steps(streamed()), pc.even_steps(streamed())
    batches = iter(steps)
    next(batches)
    again.load_state_dict(copy.deepcopy(steps.state_dict()))
    assert list(again) == list(batches) == list(streamed())[1:]
