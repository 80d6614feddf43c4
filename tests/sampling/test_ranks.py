import json

import numpy as np
import pytest
import torch

import padcollate as pc
from tests.processes import ROOT, torchrun


def bucketed(lengths, **options):
    return pc.BucketBatchSampler(lengths, budget=60, **options)


def test_the_batches_of_a_step_cost_about_the_same():
    lengths = np.random.default_rng(0).integers(1, 1000, 4000)
    shares = [
        pc.BucketBatchSampler(lengths, batch_size=8, rank=rank, world_size=4) for rank in range(4)
    ]
    costs = np.array([[len(batch) * lengths[batch].max() for batch in share] for share in shares])
    assert costs.max(0).sum() < 1.02 * costs.mean(0).sum()
    assert costs.sum(1).max() < 1.002 * costs.sum(1).min()


@pytest.mark.parametrize(("lengths", "ranks"), [([5], 2), ([60] * 5, 2), ([1, 1], 3)])
def test_too_few_samples_are_reported(lengths, ranks):
    with pytest.raises(ValueError, match=f"too few samples for {ranks} ranks"):
        bucketed(lengths, rank=0, world_size=ranks)


def test_on_several_ranks_a_pass_after_an_unfinished_one_needs_its_epoch():
    sampler, twin = (bucketed(list(range(1, 31)) * 3, rank=0, world_size=2) for _ in "ab")
    next(iter(sampler))
    with pytest.raises(ValueError, match=r"did not reach its end.*set_epoch"):
        list(sampler)
    sampler.set_epoch(0)
    assert [list(sampler), list(sampler)] == [list(twin), list(twin)]


@pytest.mark.integration
def test_a_ddp_job_is_killed_and_resumes_to_the_same_weights(tmp_path):
    script = ROOT / "tests" / "jobs" / "ddp.py"
    killed = torchrun(script, tmp_path, "first", check=False)
    assert killed.returncode != 0
    assert not (tmp_path / "resumed.pt").exists()
    assert torch.load(tmp_path / "checkpoint0.pt")["epoch"] == 1, killed.stderr
    torchrun(script, tmp_path, "second")
    start, unbroken, resumed = (
        torch.load(tmp_path / f"{name}.pt") for name in ("start", "unbroken", "resumed")
    )
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert not torch.equal(start["weight"], unbroken["weight"])

    ranks = [json.loads((tmp_path / f"facts{rank}.json").read_text()) for rank in range(2)]
    assert "shard=True" in ranks[0]["refusal"]
    assert "shard=False" in ranks[0]["refusal"]
    for name, total in (("stream", 90), ("unbucketed", 91)):
        assert sorted(i for rank in ranks for batch in rank[name] for i in batch) == list(
            range(total)
        )
    assert len(ranks[0]["unbucketed"]) == len(ranks[1]["unbucketed"])
    assert len(ranks[0]["stream"]) != len(ranks[1]["stream"])
    assert ranks[0]["joined"] == ranks[1]["joined"]
