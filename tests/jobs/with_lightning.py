import json
import sys
from pathlib import Path

import lightning
import torch

import padcollate as pc
from tests.jobs import toy
from tests.processes import recipe


class Model(lightning.LightningModule):
    def __init__(self, workers):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)
        self.workers = workers
        self.epochs, self.losses = {}, []

    def train_dataloader(self):
        samples = toy.samples()
        sampler = pc.BucketBatchSampler(map(toy.length, samples), budget=60, shard=True)
        sampler.set_epoch(self.trainer.fit_loop.epoch_progress.current.processed)
        collate = pc.Pad(dim=0, side="left")
        return torch.utils.data.DataLoader(
            samples, batch_sampler=sampler, collate_fn=collate, num_workers=self.workers
        )

    def training_step(self, batch):
        self.epochs.setdefault(self.current_epoch, []).append(batch["id"].tolist())
        loss = toy.loss(self.layer, batch)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05)


def fit(folder, devices, epochs, workers=0, checkpoint=None, kind=Model, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"use_distributed_sampler": False, **quiet, **options}
    trainer = lightning.Trainer(
        accelerator="cpu", devices=devices, max_epochs=epochs, default_root_dir=folder, **options
    )
    model = kind(workers)
    trainer.fit(model, ckpt_path=checkpoint)
    return trainer, {"epochs": list(model.epochs.values()), "losses": model.losses}


def fit_stream(*arguments, **options):
    """The manual's recipe, with files of 5, 77 and 9 samples in place of its data."""
    *_, code, _ = recipe("frameworks.md", "class StreamModel").split("\n\n\n")
    samples = toy.samples()
    files = [samples[:5], samples[5:82], samples[82:]]
    stream = pc.BucketStream(files, toy.length, budget=60, reader=iter, shard=True)
    names = {"pc": pc, "Model": Model, "stream": stream}
    exec(code, names)
    return fit(*arguments, kind=names["StreamModel"], **options)


if __name__ == "__main__":
    trainer, record = fit(sys.argv[1], 3, 3, strategy="ddp")
    _, record["stream"] = fit_stream(sys.argv[1], 3, 3, strategy="ddp")
    Path(sys.argv[1], f"{trainer.global_rank}.json").write_text(json.dumps(record))
