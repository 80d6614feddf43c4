import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import padcollate as pc
from tests.processes import on_ranks

LENGTHS = np.random.default_rng(0).integers(1, 30, 101)
ROWS = [
    torch.randn(n, 3, generator=torch.Generator().manual_seed(int(n) + i))
    for i, n in enumerate(LENGTHS)
]


def chance_learnt(steps):
    """Of the label 1, by a model that is only a bias."""
    bias = torch.zeros((), requires_grad=True)
    optimizer = torch.optim.SGD([bias], 0.02)
    for _ in range(25):
        for step in steps:
            optimizer.zero_grad()
            for (_, labels), weight in step:
                loss = binary_cross_entropy_with_logits(bias.expand(len(labels)), labels.float())
                (loss * weight).backward()
            optimizer.step()
    return bias.sigmoid().item()


def test_a_balanced_dataset_is_learnt_as_balanced():
    dataset = [([1] * 8, 0)] * 256 + [([1] * 64, 1)] * 256
    loader = pc.make_loader(dataset, lengths=0, budget=512, shuffle=True)
    for batches in (1, 4):
        steps = list(pc.accumulate(loader, batches))
        assert chance_learnt(steps) == pytest.approx(0.5, abs=0.02)
    assert chance_learnt([[(batch, 1)] for batch in loader]) > 0.7


def indices(**options):
    return pc.make_loader(range(101), list, shuffle=True, **options)


LOADERS = {
    "budget": lambda: [indices(lengths=LENGTHS, budget=90)],
    "workers": lambda: [indices(lengths=LENGTHS, budget=90, num_workers=1)],
    "ranks": lambda: [indices(lengths=LENGTHS, budget=90, rank=r, world_size=3) for r in range(3)],
    "packed": lambda: [indices(lengths=LENGTHS, capacity=60, rank=r, world_size=2) for r in (0, 1)],
    "no lengths": lambda: [indices(batch_size=8)],
    "prefetched": lambda: [pc.prefetch(indices(lengths=LENGTHS, budget=90), "cpu")],
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("batches", [1, 3, 99])
def test_every_sample_weighs_the_same_and_a_mean_step_weighs_one(kind, batches):
    shares = [pc.accumulate(loader, batches) for loader in LOADERS[kind]()]
    for _ in range(2):
        weights = np.zeros(101)
        for steps in shares:
            taken = list(steps)
            assert len(taken) == len(steps)
            assert all(len(step) == batches for step in taken[:-1])
            for batch, weight in (pair for step in taken for pair in step):
                weights[batch] += weight / len(batch) / len(shares)
        assert weights == pytest.approx(np.full(101, len(shares[0]) / 101))


def test_a_state_from_a_short_last_step_has_nothing_left_of_its_epoch():
    def loader():
        sampler = pc.BucketBatchSampler([1] * 20, batch_size=4)
        return StatefulDataLoader(range(20), batch_sampler=sampler, collate_fn=list)

    first, resumed = loader(), loader()
    states = [first.state_dict() for _ in pc.accumulate(first, 3, count=len)]
    resumed.load_state_dict(states[-1])
    assert [list(resumed), list(resumed)] == [[], list(first)]


def layer():
    torch.manual_seed(0)
    return torch.nn.Linear(3, 1)


def gradients_by_tokens(rank):
    """Each step's gradient, and this rank's samples in it."""
    model, found = torch.nn.parallel.DistributedDataParallel(layer()), []
    dataset = list(zip(ROWS, range(101)))
    options = {"lengths": LENGTHS, "budget": 90, "shuffle": True, "shard": True}
    loader = pc.make_loader(dataset, {0: pc.Pad(dim=0)}, **options)
    for step in pc.accumulate(loader, 2, count=lambda batch: batch[0].lengths.sum()):
        model.zero_grad()
        for (rows, _), weight in step:
            (model(rows.data)[rows.mask()].square().mean() * weight).backward()
        samples = torch.cat([numbers for (_, numbers), _ in step]).tolist()
        found.append((model.module.weight.grad.clone(), samples, len(step)))
    return found


def test_three_ranks_of_two_batches_give_the_gradient_of_one_large_batch():
    ranks = on_ranks(3, gradients_by_tokens)
    assert [size for _, _, size in ranks[0]][-2:] == [2, 1], "the last step is to be short"
    for step in zip(*ranks, strict=True):
        model = layer()
        tokens = torch.cat([ROWS[index] for _, samples, _ in step for index in samples])
        model(tokens).square().mean().backward()
        for gradient, _, _ in step:
            torch.testing.assert_close(gradient, model.weight.grad)


def failing(batch):
    return 1 // batch


def outcomes(rank):
    def outcome(batches, count=int):
        try:
            return [
                [weight for _, weight in step] for step in pc.accumulate(batches, 2, count=count)
            ]
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    return {
        "one rank counts nothing": outcome([[0, 0, 3], [1, 3, 1]][rank]),
        "no rank counts anything": outcome([1, 1, 0, 0]),
        "a batch short": outcome([1] * (3 + rank)),
        "a step short": outcome([1] * (2 + 2 * rank)),
        "one rank fails": outcome([1, rank], failing),
    }


def test_ranks_fail_together_and_none_waits():
    first, second = on_ranks(2, outcomes)
    assert first.pop("one rank counts nothing") == [[0, 0], [1.5]]
    assert second.pop("one rank counts nothing") == [[0.5, 1.5], [0.5]]
    assert first == second
    assert (
        "count gave 0 for every batch of step 1, on every rank" in first["no rank counts anything"]
    )
    assert "ranks have [1, 2] batches" in first["a batch short"]
    assert "ranks have [0, 2] batches" in first["a step short"]
    assert first["one rank fails"].startswith("ZeroDivisionError")


@pytest.mark.parametrize(
    ("loader", "options", "words"),
    [
        ([1], {"batches": 0}, "batches must be"),
        ([1], {"count": "labels"}, "count must be a function"),
        ([0], {"count": int}, "count gave 0"),
        ([-1], {"count": int}, "it gave -1"),
        ([0.5], {"count": float}, "it gave 0.5"),
        ([torch.tensor([3, 4])], {"count": abs}, r"lengths.sum\(\)"),
        ([1], {}, "cannot tell how many samples.* this list"),
        (DataLoader(ROWS), {}, "the loader from make_loader"),
        (
            indices(lengths=LENGTHS, budget=90, rank=0, world_size=2),
            {"count": len},
            "no process group",
        ),
    ],
)
def test_what_cannot_be_weighed_is_refused(loader, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        list(pc.accumulate(loader, **options))
