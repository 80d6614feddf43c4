"""A stream's loader under Lightning, which reads it one batch ahead and before its epoch is set."""

import contextlib

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

import padcollate as pc
from tests.frameworks import test_lightning
from tests.frameworks.test_lightning import Killed, batches, interrupted, unbroken
from tests.jobs.with_lightning import ReleasedStream, Streamed, fit, new_trainer, stream_loader
from tests.loading.streaming.test_one_process import Span, numbers
from tests.oracles import flat

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

_loader = stream_loader()
EPOCHS = [[batch["id"].tolist() for batch in _loader] for _ in range(3)]
STEPS = len(EPOCHS[0])
ALL_STEPS = len(flat(EPOCHS))


@pytest.mark.parametrize(
    ("reads_steps", "options"),
    [(False, {}), (True, {}), (True, {"reload_dataloaders_every_n_epochs": 1})],
    ids=str,
)
@pytest.mark.parametrize("steps", [1, STEPS - 1, STEPS, STEPS + 1])
def test_a_resume_gives_the_unbroken_runs_batches_and_draws(tmp_path, steps, reads_steps, options):
    whole = unbroken(tmp_path, Streamed, **options)
    assert list(whole.epochs.values()) == EPOCHS
    interrupted(Streamed(reads_steps), tmp_path / "saved", steps, **options)
    resumed = fit(Streamed(reads_steps), tmp_path, tmp_path / "saved", **options)
    assert (batches(resumed), resumed.noise) == (batches(whole)[steps:], whole.noise[steps:])


def test_the_recipe_of_an_earlier_release_now_resumes_in_the_middle_of_an_epoch(tmp_path):
    options = {"reload_dataloaders_every_n_epochs": 1}
    whole = unbroken(tmp_path, ReleasedStream, **options)
    for steps in (7, len(whole.epochs[0]), len(whole.epochs[0]) + 7):
        interrupted(ReleasedStream(), tmp_path / "saved", steps, **options)
        resumed = fit(ReleasedStream(), tmp_path, tmp_path / "saved", **options)
        assert batches(resumed) == batches(whole)[steps:]


class Validated(Streamed, test_lightning.Validated):
    def val_dataloader(self):
        return stream_loader(shuffle=False)


@pytest.mark.parametrize(
    ("options", "saving"),
    [
        ({}, {}),
        ({}, {"save_on_train_epoch_end": False}),
        ({}, {"every_n_train_steps": STEPS}),
        ({"val_check_interval": 9}, {}),
        ({"val_check_interval": STEPS}, {}),
        ({"limit_train_batches": 5}, {}),
        ({"limit_train_batches": 5}, {"every_n_train_steps": 5}),
        ({"limit_train_batches": 1}, {}),
        ({"limit_train_batches": 999}, {"every_n_train_steps": STEPS}),
        ({"max_steps": ALL_STEPS, "max_epochs": None}, {}),
    ],
    ids=str,
)
def test_every_checkpoint_of_lightnings_own_resumes_exactly(tmp_path, options, saving):
    saver = ModelCheckpoint(tmp_path, "{step:03}", save_top_k=-1, **saving)
    whole = fit(Validated(), tmp_path, callbacks=[saver], **options)
    limit = options.get("limit_train_batches")
    assert list(whole.epochs.values()) == [epoch[:limit] for epoch in EPOCHS]
    assert whole.validations % 91 == 0
    for path in sorted(tmp_path.glob("*.ckpt"))[:-1]:
        resumed = fit(Validated(), tmp_path / "resumed", path, **options)
        assert resumed.noise == whole.noise[torch.load(path)["global_step"] :], path


@pytest.mark.parametrize(
    ("saved", "limit"),
    [("after fit", {}), ("last", {"max_steps": ALL_STEPS, "max_epochs": None})],
    ids=["after fit", "last"],
)
@pytest.mark.parametrize("steps", [1, STEPS - 1, STEPS, STEPS + 7])
def test_a_job_that_max_steps_ended_goes_on_where_it_stopped(tmp_path, steps, saved, limit):
    whole = unbroken(tmp_path, Streamed)
    saver = ModelCheckpoint(tmp_path, save_last=True)
    stopped = fit(Streamed(), tmp_path, max_steps=steps, callbacks=[saver])
    stopped.trainer.save_checkpoint(tmp_path / "after fit.ckpt")
    resumed = fit(Streamed(), tmp_path, tmp_path / f"{saved}.ckpt", **limit)
    assert resumed.noise == whole.noise[steps:]


@pytest.mark.parametrize("steps", [0, 7, STEPS - 1])
def test_a_step_that_failed_comes_again_with_another_budget_and_workers(tmp_path, steps):
    class Failing(Validated):
        def training_step(self, batch):
            if self.global_step == steps:
                raise Killed
            return super().training_step(batch)

    with contextlib.suppress(Killed):
        fit(before := Failing(), tmp_path, callbacks=[OnExceptionCheckpoint(tmp_path, "saved")])
    resumed = fit(Validated(budget=30, num_workers=2), tmp_path, tmp_path / "saved.ckpt")
    rest, *later = resumed.epochs.values()
    assert [sorted(flat(e)) for e in (batches(before) + rest, *later)] == [list(range(91))] * 3
    assert resumed.validations == 3 * 91


def test_a_checkpoint_with_no_state_starts_its_epoch_again(tmp_path):
    interrupted(Streamed(), tmp_path / "saved", STEPS + 7)
    checkpoint = torch.load(tmp_path / "saved")
    del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    torch.save(checkpoint, tmp_path / "saved")
    with pytest.warns(UserWarning, match="that epoch starts again"):
        assert batches(fit(Streamed(), tmp_path, tmp_path / "saved")) == flat(EPOCHS[1:])


def test_predict_gives_each_sample_once_whatever_a_datasets_len_says(tmp_path):
    class Predicting(Streamed):
        def predict_step(self, batch, batch_idx, dataloader_idx):
            return batch if isinstance(batch, list) else batch["id"].tolist()

    class Guessed(Span):
        def __len__(self):
            return 50

    plain = pc.make_loader(Guessed(), numbers, batch_size=7, num_workers=2)
    found = new_trainer(tmp_path).predict(Predicting(), [stream_loader(shuffle=False), plain])
    assert [sorted(flat(each)) for each in found] == [list(range(91)), list(range(300))]
