"""On three ranks: 0.3.0's recipe, a stream with uneven shards, and a resume from one rank."""

import json
import sys
from pathlib import Path

import lightning
import torch

import padcollate as pc
from tests.jobs import toy

SAMPLES = toy.samples()


class Noisy:
    def __len__(self):
        return len(SAMPLES)

    def __getitem__(self, index):
        return SAMPLES[index] | {"noise": torch.rand(())}


def new_loader(**options):
    options = {"lengths": map(toy.length, SAMPLES), "budget": 60, "shuffle": True, **options}
    return pc.make_loader(Noisy(), {"x": pc.Pad(dim=0, side="left")}, **options)


class Model(lightning.LightningModule):
    """It records the samples of each epoch's batches, and every random draw."""

    def __init__(self, reads_steps=False, **options):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.reads_steps, self.options = reads_steps, options
        self.epochs, self.losses, self.noise = {}, [], []

    def train_dataloader(self):
        return new_loader(**self.options)

    def training_step(self, batch):
        self.epochs.setdefault(self.current_epoch, []).append(batch["id"].tolist())
        self.noise.append(batch["noise"].tolist() if "noise" in batch else None)
        loss = toy.loss(self.layer, batch)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        assert not self.reads_steps or self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.05)

    def record(self):
        return {"epochs": list(self.epochs.values()), "losses": self.losses}


class Released(Model):
    def train_dataloader(self):
        loader = new_loader(shard=True)
        loader.batch_sampler.set_epoch(self.trainer.fit_loop.epoch_progress.current.processed)
        return loader


def with_noise(samples):
    return pc.Collate(pc.Pad(dim=0))([sample | {"noise": torch.rand(())} for sample in samples])


def stream_loader(budget=60, shuffle=True, **options):
    files = [SAMPLES[:5], SAMPLES[5:82], SAMPLES[82:]]
    limits = {"budget": budget, "buffer_size": 30, "shuffle": shuffle}
    stream = pc.BucketStream(files, toy.length, reader=iter, **limits)
    return pc.make_loader(stream, with_noise, **options)


class Streamed(Model):
    def train_dataloader(self):
        return stream_loader(**self.options)


def new_trainer(folder, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"accelerator": "cpu", "devices": 1, "max_epochs": 3, "default_root_dir": folder}
    return lightning.Trainer(**defaults | quiet | options)


def fit(model, folder, checkpoint=None, **options):
    new_trainer(folder, **options).fit(model, ckpt_path=checkpoint)
    return model


class ReleasedStream(Model):
    """As the manual of 0.3.0 has it, with `reload_dataloaders_every_n_epochs=1`."""

    def __init__(self):
        super().__init__()
        files = [SAMPLES[:5], SAMPLES[5:82], SAMPLES[82:]]
        self.stream = pc.BucketStream(files, toy.length, budget=60, reader=iter, shard=True)

    def train_dataloader(self):
        self.stream.set_epoch(self.trainer.fit_loop.epoch_progress.current.processed)
        return pc.even_steps(pc.make_loader(self.stream, pc.Pad(dim=0)))


class Mixed(Model):
    """It logs before and after Lightning first meets a `Loader`, whose ranks differ in samples."""

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(6))

    def training_step(self, batch):
        self.log("training", 1.0, sync_dist=True)
        return self.layer(torch.ones(4)).sum()

    def val_dataloader(self):
        return new_loader(shuffle=False)

    def validation_step(self, batch):
        self.log("accuracy", 1.0, batch_size=len(batch["id"]), sync_dist=True)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    models = {
        "released": fit(Released(), folder, devices=3, use_distributed_sampler=False),
        "stream": fit(ReleasedStream(), folder, devices=3, reload_dataloaders_every_n_epochs=1),
        "moved": fit(Model(), folder, folder / "one-rank.ckpt", devices=3),
    }
    mixed = fit(Mixed(), folder, devices=3, num_sanity_val_steps=0)
    assert abs(mixed.trainer.callback_metrics["accuracy"] - 1) < 1e-6
    records = {name: model.record() for name, model in models.items()}
    (folder / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(records))
