"""Whole jobs on several ranks."""

import io
import json

import pytest
import soundfile
import torch
import webdataset

from tests.frameworks.test_lightning import interrupted
from tests.jobs import speech
from tests.jobs.with_lightning import Model
from tests.oracles import flat
from tests.processes import ROOT, torchrun

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

JOBS = ROOT / "tests" / "jobs"


@pytest.mark.parametrize("loop", ["plain", "with_lightning", "with_accelerate"])
def test_a_killed_speech_job_resumes_to_the_same_weights_and_evaluates_exactly(
    tmp_path, data, loop
):
    killed = torchrun(JOBS / "speech.py", loop, data, tmp_path, check=False)
    assert "SIGKILL" in killed.stderr and (tmp_path / "middle").exists(), killed.stderr[-5000:]
    torchrun(JOBS / "speech.py", loop, data, tmp_path)

    network, unbroken = speech.Network(), torch.load(tmp_path / "unbroken0.pt")
    assert not torch.equal(network.head.weight, unbroken["head.weight"])
    for name in ("end0", "end1", "middle0", "middle1"):
        torch.testing.assert_close(torch.load(tmp_path / f"{name}.pt"), unbroken, rtol=0, atol=0)

    network.load_state_dict(unbroken)
    _, held_out = speech.loaders(data, 0)
    alone = [network(*held_out.collate_fn([clip])).item() for clip in held_out.dataset]
    for rank in range(2):
        metric, losses = json.loads((tmp_path / f"evaluation{rank}.json").read_text())
        assert losses == pytest.approx(alone, abs=1e-5)
        assert metric == pytest.approx(sum(alone) / 37, abs=1e-5)


def assert_trained_on_everything(ranks):
    for epoch in zip(*[rank["epochs"] for rank in ranks]):
        assert sorted(flat(flat(epoch))) == list(range(91))
        assert len({len(share) for share in epoch}) == 1
    for rank in ranks:
        first, second, third = ({frozenset(batch) for batch in epoch} for epoch in rank["epochs"])
        assert first != second != third
        assert rank["losses"][-1] < rank["losses"][0] / 10


def on_processes(count, script, folder):
    torchrun(JOBS / script, folder, ranks=count)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]


def test_lightning_on_three_processes(tmp_path):
    done = interrupted(Model(), tmp_path / "one-rank.ckpt", 12).epochs[0]
    ranks = on_processes(3, "with_lightning.py", tmp_path)
    assert_trained_on_everything([rank["released"] for rank in ranks])

    rest, *later = zip(*[rank["moved"]["epochs"] for rank in ranks])
    assert len(done) > len(later[0][0])  # so Lightning's own count is past the new epoch's end
    for batches in (done + flat(rest), *map(flat, later)):
        assert sorted(flat(batches)) == list(range(91))

    epochs = list(zip(*[rank["stream"]["epochs"] for rank in ranks]))
    assert len(epochs) == len(later) + 1 == 3
    assert epochs[0] != epochs[1] != epochs[2]
    for shares in epochs:
        assert len({len(share) for share in shares}) == 1
        *steps, last = zip(*shares)
        assert sorted(flat([*flat(steps), *{*map(tuple, last)}])) == list(range(91))


def test_streams_killed_on_three_ranks_resume_on_two_with_other_workers(tmp_path):
    texts = [f"text {number}" for number in range(150)]
    with webdataset.ShardWriter(str(tmp_path / "train-%03d.tar"), maxcount=22, verbose=0) as shards:
        for number, text in enumerate(texts):
            soundfile.write(
                flac := io.BytesIO(), [0.0] * (4 + number % 9) * 100, 100, format="FLAC"
            )
            shards.write({"__key__": f"clip{number}", "flac": flac.getvalue(), "txt": text})
    rows = [json.dumps({"text": text, "n": 4 + n % 9}) for n, text in enumerate(texts)]
    for shard in range(5):
        (tmp_path / f"{shard}.jsonl").write_text("\n".join(rows[shard::5]))
    killed = torchrun(JOBS / "streams.py", tmp_path, ranks=3, check=False)
    assert "SIGKILL" in killed.stderr, killed.stderr[-5000:]
    torchrun(JOBS / "streams.py", tmp_path)

    def steps(name):
        files = sorted(tmp_path.glob(f"{name}?.json"))
        return list(zip(*[json.loads(file.read_text()) for file in files], strict=True))

    for name in ("audio", "table"):
        run = steps(f"{name}-killed") + steps(f"{name}-resumed")
        assert len(steps(f"{name}-killed")) == 4
        for epoch in (0, 1):
            *full, last = [[tuple(b) for _, b in step] for step in run if step[0][0] == epoch]
            assert sorted(flat([*flat(full), *set(last)])) == sorted(texts), name


def test_accelerate_on_two_processes_and_never_sharded_twice(tmp_path):
    assert_trained_on_everything(on_processes(2, "with_accelerate.py", tmp_path))
