import base64
import json

import numpy as np
import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import padcollate as pc
from tests.sampling.test_promises import counted, pass_of

LENGTHS = np.random.default_rng(0).integers(1, 30, 36).tolist()
MAKERS = {
    "bucket": lambda: pc.BucketBatchSampler(LENGTHS, budget=150, seed=2),
    "packing": lambda: pc.PackingBatchSampler(LENGTHS, 60, rows=2, seed=2),
    "rank": lambda: pc.BucketBatchSampler(LENGTHS, budget=80, rank=1, world_size=2),
}
STATE = iter(MAKERS["bucket"]()).state_dict()
OLD_LIMITS = {"budget": 150, "pool_batches": 100, "oversized": "error", "world_size": 1}
OLD_STATE = {"version": 2, "epoch": 0, "position": 1, "settings": STATE["settings"] | OLD_LIMITS}


def stateful(kind, workers, state=None, **options):
    loader = StatefulDataLoader(
        range(36), batch_sampler=MAKERS[kind](), num_workers=workers, collate_fn=list, **options
    )
    if state:
        loader.load_state_dict(state)
    return loader


def run(loader, first, told):
    """Yield each batch of the first three epochs, then a None when its epoch has ended."""
    for epoch in range(first, 3):
        if told:
            loader.batch_sampler.set_epoch(epoch)
        for batch in loader:
            yield epoch, batch
        yield epoch + 1, None


@pytest.mark.parametrize(
    ("kind", "told", "workers", "options"),
    [
        ("bucket", False, 0, {}),
        ("bucket", True, 0, {}),
        pytest.param("bucket", False, 2, {}, marks=pytest.mark.integration),
        pytest.param(
            "bucket", True, 1, {"persistent_workers": True}, marks=pytest.mark.integration
        ),
        pytest.param(
            "bucket", False, 1, {"snapshot_every_n_steps": 3}, marks=pytest.mark.integration
        ),
        pytest.param("packing", False, 1, {}, marks=pytest.mark.integration),
        pytest.param("rank", True, 1, {}, marks=pytest.mark.integration),
    ],
)
def test_a_restore_at_any_step_continues_like_the_unbroken_run(kind, told, workers, options):
    loader = stateful(kind, workers, **options)
    unbroken = [(event, loader.state_dict()) for event in run(loader, 0, told)]
    events = [event for event, _ in unbroken]
    assert len({str(batch) for _, batch in events}) > len(events) // 2
    for step, ((epoch, _), state) in enumerate(unbroken[: len(loader) + 3]):
        assert (
            list(run(stateful(kind, workers, state, **options), epoch, told)) == events[step + 1 :]
        ), step


@pytest.mark.fork
def test_two_resumes_in_one_epoch_with_four_workers():
    wanted, got, state = list(stateful("bucket", 0)), [], None
    for steps in (1, 2):
        loader = stateful("bucket", 4, state)
        batches = iter(loader)
        got += [next(batches) for _ in range(steps)]
        state = loader.state_dict()
    assert got + list(stateful("bucket", 4, state)) == wanted


@pytest.mark.parametrize(("kind", "workers"), [("bucket", 0), ("bucket", 1), ("rank", 0)])
def test_a_plain_loader_resumes_from_an_epoch_and_a_count_and_counts_on(kind, workers):
    sampler = MAKERS[kind]()
    loader = DataLoader(range(36), batch_sampler=sampler, num_workers=workers, collate_fn=list)
    epochs = []
    for epoch in (3, 4, 5):
        sampler.set_epoch(epoch)
        epochs.append(list(loader))
    sampler.set_epoch(3, skip_batches=2)
    assert [list(loader) for _ in range(3)] == [epochs[0][2:], *epochs[1:]]
    assert epochs[0] != epochs[1] != epochs[2]
    with pytest.raises(ValueError, match="skip_batches=99"):
        sampler.set_epoch(4, skip_batches=99)


def test_the_state_is_strict_json_with_a_bit_for_each_sample():
    batches = iter(
        pc.BucketBatchSampler(
            np.arange(50_000), budget=np.int64(10**6), boundaries=np.array([9, 50_000])
        )
    )
    next(batches)
    text = json.dumps(batches.state_dict(), allow_nan=False)
    assert len(text) < 50_000 / 6 + 300
    wanted = next(batches)
    batches.load_state_dict(json.loads(text))
    assert next(batches) == wanted


@pytest.mark.parametrize(
    ("lengths", "options", "words"),
    [
        (LENGTHS[::-1], {}, "lengths was '36:"),
        (LENGTHS, {"seed": 3}, "seed was 2 and is now 3"),
        (LENGTHS, {"weights": LENGTHS}, "weights was None and is now '36:"),
        (LENGTHS, {"samples_per_epoch": 9}, "samples_per_epoch was None and is now 9"),
        ({"x": LENGTHS}, {}, "lengths was '36:"),
    ],
)
def test_a_state_from_other_data_is_refused_by_name(lengths, options, words):
    other = pc.BucketBatchSampler(lengths, **{"budget": 150, "seed": 2, **options})
    with pytest.raises(ValueError, match=words):
        iter(other).load_state_dict(iter(MAKERS["bucket"]()).state_dict())


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"version": 4}, "upgrade"),
        ({}, "not a sampler's state"),
        ([1], "not a sampler's state"),
        ({**STATE, "version": np.ones(2)}, "not a sampler's state"),
        ({**STATE, "settings": None}, "settings must be a dict"),
        ({**STATE, "settings": {"seed": np.ones(2)}}, "seed was"),
        ({**STATE, "settings": dict.fromkeys(range(10**5), 1)}, "another shuffle: .{,999}$"),
        ({**STATE, "position": 99}, "position, 99, is past"),
        ({**STATE, "plan": "", "left": ["AAAA"]}, "record of its samples is damaged"),
        ({**STATE, "planned": [7]}, "record of its samples is damaged"),
        ({**OLD_STATE, "history": [3]}, "history must list"),
        ({**OLD_STATE, "history": [[2, 99]]}, "position, 99, is past"),
        ({**OLD_STATE, "history": [[0, 1]]}, "world_size must be a whole number"),
        ({**STATE, "epoch": "1"}, "epoch must be a whole number"),
    ],
)
def test_a_foreign_state_is_refused(state, words):
    with pytest.raises(ValueError, match=words):
        iter(MAKERS["bucket"]()).load_state_dict(state)


@pytest.mark.parametrize(
    "options",
    [
        {"budget": 60},
        {"batch_size": 3},
        {"budget": 150, "groups": [0, 1] * 18},
        {"budget": 150, "method": "fast"},
    ],
    ids=str,
)
@pytest.mark.parametrize("weights", [None, [1, 1, 9] * 12])
def test_with_other_limits_the_rest_is_planned_again_and_resumes_exactly(options, weights):
    def sampler(**options):
        return pc.BucketBatchSampler(LENGTHS, seed=2, weights=weights, **options)

    whole = list(sampler(budget=150))
    done, state = pass_of(sampler(budget=150), steps=2)
    rest, _ = pass_of(sampler(**options), state)
    assert counted([done, rest]) == counted([whole])
    assert all(len(b) * max(LENGTHS[i] for i in b) <= options.get("budget", 90) for b in rest)
    first, again = pass_of(sampler(**options), state, steps=1)
    assert first + pass_of(sampler(**options), again)[0] == rest


def test_the_state_says_which_samples_are_left_without_any_plan():
    done, state = pass_of(MAKERS["bucket"](), steps=2)
    (text,) = state["left"]
    bits = "".join(f"{byte:08b}" for byte in base64.b64decode(text))
    assert {index for index in range(36) if bits[index] == "0"} == set(counted([done]))
