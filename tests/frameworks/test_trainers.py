import json

import pytest

from tests.jobs.with_lightning import fit, fit_stream
from tests.processes import ROOT, python, torchrun

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def assert_trained_on_everything(ranks):
    for epoch in zip(*[rank["epochs"] for rank in ranks]):
        assert sorted(index for share in epoch for batch in share for index in batch) == list(
            range(91)
        )
        assert len({len(share) for share in epoch}) == 1
    for rank in ranks:
        first, second, third = ({frozenset(batch) for batch in epoch} for epoch in rank["epochs"])
        assert first != second != third
        assert rank["losses"][-1] < rank["losses"][0] / 10


def on_processes(count, script, folder):
    torchrun(ROOT / "tests" / "jobs" / script, folder, ranks=count)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]


@pytest.mark.parametrize("workers", [0, 2])
def test_lightning_on_one_process_and_resumed(tmp_path, workers):
    _, unbroken = fit(tmp_path / "unbroken", 1, 3, workers)
    assert_trained_on_everything([unbroken])
    trainer, _ = fit(tmp_path, 1, 1, workers)
    _, resumed = fit(tmp_path, 1, 3, workers, trainer.checkpoint_callback.best_model_path)
    assert resumed["epochs"] == unbroken["epochs"][1:]


def test_lightning_resumes_a_stream_with_the_next_epochs_shuffle(tmp_path):
    _, unbroken = fit_stream(tmp_path / "unbroken", 1, 3)
    assert_trained_on_everything([unbroken])
    trainer, _ = fit_stream(tmp_path, 1, 1)
    _, resumed = fit_stream(tmp_path, 1, 3, 0, trainer.checkpoint_callback.best_model_path)
    assert resumed["epochs"] == unbroken["epochs"][1:]


def test_lightning_on_three_processes_with_a_sampler_and_with_uneven_shards(tmp_path):
    ranks = on_processes(3, "with_lightning.py", tmp_path)
    assert_trained_on_everything(ranks)
    epochs = list(zip(*[rank["stream"]["epochs"] for rank in ranks]))
    assert len(epochs) == 3
    assert epochs[0] != epochs[1] != epochs[2]
    for shares in epochs:
        assert len({len(share) for share in shares}) == 1
        *steps, last = zip(*shares)
        batches = [batch for step in steps for batch in step] + [*{*map(tuple, last)}]
        assert sorted(index for batch in batches for index in batch) == list(range(91))


def assert_resumes_only_if_told_the_epoch(record):
    assert record["told"] == {"is_exact": True, "warns": False}
    assert record["untold"] == {"is_exact": False, "warns": True}


def test_accelerate_on_one_process_resumes_with_the_right_shuffles(tmp_path):
    python(ROOT / "tests" / "jobs" / "with_accelerate.py", tmp_path)
    assert_resumes_only_if_told_the_epoch(json.loads((tmp_path / "0.json").read_text()))


def test_accelerate_on_two_processes_and_never_sharded_twice(tmp_path):
    ranks = on_processes(2, "with_accelerate.py", tmp_path)
    assert_trained_on_everything(ranks)
    assert_resumes_only_if_told_the_epoch(ranks[1])
    refusals = ranks[0]["refusals"]
    assert all("shard=False" in refusals[name] for name in ("sampler", "drop_last", "subclass"))
    assert "Do not prepare this loader" in refusals["stream"]
    assert "Give even_steps the loader unprepared" in refusals["even_steps"]


@pytest.mark.parametrize(("launch", "ranks"), [(python, 1), (torchrun, 2)])
def test_the_trainer_recipes_resume_to_the_same_weights(tmp_path, launch, ranks):
    assert launch(ROOT / "tests" / "jobs" / "with_trainer.py", tmp_path, ranks).returncode == 0
