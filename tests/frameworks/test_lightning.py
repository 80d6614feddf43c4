"""A loader under Lightning, in one process."""

import contextlib

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint, OnExceptionCheckpoint

import padcollate as pc
from padcollate.frameworks.private import private
from tests.jobs.with_lightning import Model, Released, fit, new_loader, new_trainer
from tests.oracles import flat

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning")

STEPS = len(new_loader())


class Killed(Exception):
    pass


def interrupted(model, path, steps, **options):
    """The model, having been saved and stopped as that step ended."""

    class Stop(lightning.Callback):
        def on_train_batch_end(self, trainer, *others):
            if trainer.global_step == steps:
                trainer.save_checkpoint(path)
                raise Killed

    with pytest.raises(Killed):
        fit(model, path.parent, callbacks=[Stop()], **options)
    return model


def unbroken(folder, kind=Model, **options):
    torch.manual_seed(0)
    model = fit(kind(), folder / "unbroken", **options)
    torch.manual_seed(0)
    return model


def batches(model):
    return flat(model.epochs.values())


@pytest.mark.parametrize("steps", [1, STEPS, STEPS + 7])
@pytest.mark.parametrize("reads_steps", [False, True])
@pytest.mark.parametrize("kind", [Model, Released])
def test_a_resume_gives_the_unbroken_runs_batches_and_draws(tmp_path, kind, steps, reads_steps):
    whole = unbroken(tmp_path)
    interrupted(kind(reads_steps), tmp_path / "saved", steps)
    resumed = fit(kind(reads_steps), tmp_path, tmp_path / "saved")
    assert (batches(resumed), resumed.noise) == (batches(whole)[steps:], whole.noise[steps:])
    assert all(sorted(flat(epoch)) == list(range(91)) for epoch in whole.epochs.values())


class Validated(Model):
    validations = 0

    def val_dataloader(self):
        return new_loader(shuffle=False)

    def validation_step(self, batch):
        self.validations += len(batch["id"]) * (not self.trainer.sanity_checking)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"val_check_interval": 0.5},
        {"limit_train_batches": 5},
        {"max_steps": 3 * STEPS, "max_epochs": None},
    ],
    ids=str,
)
def test_every_checkpoint_of_lightnings_own_resumes_exactly(tmp_path, options):
    saver = ModelCheckpoint(tmp_path, "{step:03}", save_top_k=-1)
    whole = fit(Validated(), tmp_path, callbacks=[saver], **options)
    assert whole.validations % 91 == 0
    for path in sorted(tmp_path.glob("*.ckpt"))[:-1]:
        resumed = fit(Validated(num_workers=1), tmp_path / "resumed", path, **options)
        assert resumed.noise == whole.noise[torch.load(path)["global_step"] :]


@pytest.mark.parametrize(
    ("saved", "limit"),
    [("after fit", {}), ("last", {"max_steps": 3 * STEPS, "max_epochs": None})],
    ids=["after fit", "last"],
)
@pytest.mark.parametrize("steps", [1, STEPS, STEPS + 7])
def test_a_job_that_max_steps_ended_goes_on_where_it_stopped(tmp_path, steps, saved, limit):
    whole = unbroken(tmp_path)
    saver = ModelCheckpoint(tmp_path, save_last=True)
    stopped = fit(Model(), tmp_path, max_steps=steps, callbacks=[saver])
    stopped.trainer.save_checkpoint(tmp_path / "after fit.ckpt")
    resumed = fit(Model(), tmp_path, tmp_path / f"{saved}.ckpt", **limit)
    assert resumed.noise == whole.noise[steps:]


@pytest.mark.parametrize("budget", [30, 200])
@pytest.mark.parametrize("steps", [0, 7, STEPS - 1])
def test_a_step_that_ran_out_of_memory_comes_again_within_another_budget(tmp_path, steps, budget):
    class Failing(Validated):
        def training_step(self, batch):
            if self.global_step == steps:
                raise Killed
            return super().training_step(batch)

    with contextlib.suppress(Killed):
        fit(before := Failing(), tmp_path, callbacks=[OnExceptionCheckpoint(tmp_path, "saved")])
    resumed = fit(Validated(budget=budget), tmp_path, tmp_path / "saved.ckpt")
    rest, *later = resumed.epochs.values()
    assert [sorted(flat(e)) for e in (batches(before) + rest, *later)] == [list(range(91))] * 3
    assert resumed.validations == 3 * 91


@pytest.mark.parametrize("budget", [30, 200])
@pytest.mark.parametrize("steps", [7, STEPS])
def test_another_budget_loses_no_sample_of_this_epoch_or_the_next(tmp_path, steps, budget):
    before = interrupted(Model(), tmp_path / "saved", steps)
    resumed = fit(Model(True, budget=budget), tmp_path, tmp_path / "saved")
    samples = flat(batches(before) + batches(resumed))
    assert len(samples) == 3 * 91
    assert all(sorted(samples[at : at + 91]) == list(range(91)) for at in (0, 91, 182))


def test_a_checkpoint_with_no_state_starts_its_epoch_again(tmp_path):
    whole = unbroken(tmp_path)
    interrupted(Model(), tmp_path / "saved", STEPS + 7)
    checkpoint = torch.load(tmp_path / "saved")
    del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]
    torch.save(checkpoint, tmp_path / "saved")
    with pytest.warns(UserWarning, match="that epoch starts again"):
        assert batches(fit(Model(), tmp_path, tmp_path / "saved")) == batches(whole)[STEPS:]


def test_a_new_loader_in_each_epoch_still_has_that_epoch(tmp_path):
    options = {"reload_dataloaders_every_n_epochs": 1}
    for steps in (7, STEPS, STEPS + 7):
        whole = unbroken(tmp_path)
        interrupted(Model(), tmp_path / "saved", steps, **options)
        resumed = fit(Model(), tmp_path, tmp_path / "saved", **options)
        assert (batches(resumed), resumed.noise) == (batches(whole)[steps:], whole.noise[steps:])


def test_epochs_of_one_batch_differ_unless_overfitting(tmp_path):
    first, second, third = batches(fit(Model(), tmp_path, limit_train_batches=1))
    assert first != second != third
    first, second, third = fit(Model(), tmp_path, overfit_batches=2).epochs.values()
    assert first == second == third


def test_two_loaders_each_resume_though_the_shorter_starts_again(tmp_path):
    class Paired(Model):
        def train_dataloader(self):
            return new_loader(budget=200), new_loader()

        def training_step(self, batch):
            return sum(map(super().training_step, batch))

    whole = unbroken(tmp_path, Paired)
    interrupted(Paired(True), tmp_path / "saved", STEPS + 9)
    assert fit(Paired(True), tmp_path, tmp_path / "saved").noise == whole.noise[2 * STEPS + 18 :]


@pytest.mark.parametrize("is_made_inside", [False, True])
def test_predict_tells_writers_the_indices(tmp_path, is_made_inside):
    class Predicting(Model):
        def predict_dataloader(self):
            return new_loader(shuffle=False)

        def predict_step(self, batch):
            return batch["id"].tolist()

    class Writer(BasePredictionWriter):
        def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
            self.indices = batch_indices[0]

    loader, writer = new_loader(shuffle=False), Writer("epoch")
    trainer = new_trainer(tmp_path, callbacks=[writer])
    predictions = trainer.predict(Predicting(), None if is_made_inside else loader)
    assert writer.indices == predictions
    assert loader.restore_order(flat(predictions)) == list(range(91))


def test_the_package_under_its_other_name(tmp_path):
    class Other(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(1, 1), []

        def training_step(self, batch):
            self.seen.append(batch["noise"].tolist())
            return self.layer.bias.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def run(epochs, checkpoint=None):
        trainer = pytorch_lightning.Trainer(
            max_epochs=epochs, default_root_dir=tmp_path, accelerator="cpu", logger=False
        )
        trainer.fit(module := Other(), new_loader(), ckpt_path=checkpoint)
        return module.seen, trainer.checkpoint_callback.best_model_path

    whole, _ = run(2)
    torch.manual_seed(0)
    assert run(2, run(1)[1])[0] == whole[STEPS:]


def test_fabric_does_not_send_a_resumed_loader_back_to_epoch_0():
    def new():
        return pc.make_loader(range(20), list, batch_size=3, shuffle=True)

    whole, loader = new(), new()
    list(whole)
    loader.load_state_dict(whole.state_dict())
    wrapped = lightning.Fabric(accelerator="cpu").setup_dataloaders(loader)
    assert [list(wrapped), list(wrapped)] == [list(whole), list(whole)]


def test_what_would_hang_or_split_a_model_wrongly_is_refused(tmp_path, monkeypatch):
    uneven = Model(shuffle=False, batch_size=1, rank=0, world_size=2)
    with pytest.raises(ValueError, match="drop_last=True"):
        fit(uneven, tmp_path)
    monkeypatch.setattr(lightning.Trainer, "distributed_sampler_kwargs", {"num_replicas": 1})
    with pytest.raises(ValueError, match="1 data-parallel ranks"):
        fit(Model(rank=0, world_size=2), tmp_path)


def test_a_private_name_that_has_gone_is_an_error(tmp_path):
    with pytest.raises(RuntimeError, match=r"needs Trainer\._gone, .* of lightning"):
        private(new_trainer(tmp_path), "_gone")
