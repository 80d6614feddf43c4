"""A small speech model with random crops, on two ranks: in a plain loop, Lightning or Accelerate.

The first launch trains unbroken. It then trains again, saves at the end of epoch 0 and in the
middle of epoch 1, and is killed there. The second resumes from each checkpoint, and evaluates.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import padcollate as pc

EPOCHS = 3
MIDDLE = 3  # the batches of epoch 1 before the kill


def with_digit(clip):
    return clip["audio"], int(Path(clip["path"]).name[0])


def corpus(data):
    """101 clips to train on, and 37 to evaluate."""
    files = sorted(Path(data, "fsdd").glob("*.wav"))
    parts = files[::11][:101], files[1::22][:37]
    train, held_out = (pc.audio.AudioFiles(part, mono=True) for part in parts)
    return train.crop(0.4).map(with_digit), held_out.map(with_digit)


def loaders(data, seed):
    """A resumed job has another seed, so that only its checkpoint can make it draw the same."""
    torch.manual_seed(seed + int(os.environ.get("RANK", 0)))
    train, held_out = corpus(data)
    features = {0: pc.audio.PadFeatures(pc.audio.LogMel(8000, n_fft=256, n_mels=20, floor=1e-6))}
    return (
        pc.make_loader(train, features, lengths=train.lengths, budget=24_000, shuffle=True),
        pc.make_loader(held_out, features, lengths=held_out.lengths, budget=24_000),
    )


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.frames, self.head = nn.Conv1d(20, 16, 1), nn.Linear(16, 10)

    def forward(self, features, digits):
        """Each clip's loss."""
        means = features.with_data(self.frames(features.data / 5).relu()).pool("mean")
        return nn.functional.cross_entropy(self.head(means), digits, reduction="none")


def optimizer_for(model):
    return torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)


def falling(optimizer, steps):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)


def die():
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def plain(data, folder, *, is_killed=False, checkpoint=None):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    loader, held_out = loaders(data, 7 if checkpoint else 0)
    model = nn.parallel.DistributedDataParallel(Network())
    parts = {"model": model, "optimizer": (optimizer := optimizer_for(model)), "loader": loader}
    for name, state in torch.load(folder / checkpoint).items() if checkpoint else ():
        parts[name].load_state_dict(state)

    def save(name):
        if dist.get_rank() == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()}, folder / name)

    for epoch in range(loader.epoch, EPOCHS):
        for number, step in enumerate(pc.accumulate(loader), 1):
            optimizer.zero_grad()
            for batch, weight in step:
                (model(*batch).mean() * weight).backward()
            optimizer.step()
            if is_killed and (epoch, number) == (0, len(loader)):
                save("end")
            if is_killed and (epoch, number) == (1, MIDDLE):
                save("middle")
                die()
    with torch.no_grad():
        losses = held_out.restore_order(torch.cat([model.module(*batch) for batch in held_out]))
    return model.module, losses.mean().item(), losses


def with_lightning(data, folder, *, is_killed=False, checkpoint=None):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Network()

        def training_step(self, batch):
            return self.network(*batch).sum() / loader.stats().mean_batch_size

        def on_train_batch_end(self, outputs, batch, number):
            if is_killed and (self.current_epoch, number + 1) == (0, len(loader)):
                self.trainer.save_checkpoint(folder / "end")
            if is_killed and (self.current_epoch, number + 1) == (1, MIDDLE):
                self.trainer.save_checkpoint(folder / "middle")
                die()

        def validation_step(self, batch):
            losses = self.network(*batch)
            self.log("loss", losses.mean(), batch_size=len(losses), sync_dist=True)

        def predict_step(self, batch):
            return self.network(*batch)

        def configure_optimizers(self):
            optimizer = optimizer_for(self)
            scheduler = falling(optimizer, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=EPOCHS, **quiet)
    loader, held_out = loaders(data, 7 if checkpoint else 0)
    module = Module()
    trainer.fit(module, loader, held_out, ckpt_path=checkpoint and folder / checkpoint)
    (metrics,) = trainer.validate(module, held_out, verbose=False)
    losses = held_out.restore_order(torch.cat(trainer.predict(module, held_out)))
    return module.network, metrics["loss"], losses


def with_accelerate(data, folder, *, is_killed=False, checkpoint=None):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    loader, held_out = loaders(data, 7 if checkpoint else 0)
    optimizer = optimizer_for(model := Network())
    scheduler = falling(optimizer, steps := len(loader) * EPOCHS)
    prepared = accelerator.prepare(model, optimizer, scheduler, loader, held_out)
    model, optimizer, scheduler, loader, held_out = prepared
    assert steps == 2 * len(loader) * EPOCHS and len(loader) % 3
    if checkpoint:
        accelerator.load_state(folder / checkpoint)
    for epoch in range(loader.epoch, EPOCHS):
        # As Accelerate's own examples do. The loader would go on from its state without this.
        is_resumed = (checkpoint, epoch) == ("middle", 1)
        batches = accelerator.skip_first_batches(loader, MIDDLE) if is_resumed else loader
        for number, batch in enumerate(batches, 1):
            with accelerator.accumulate(model):
                accelerator.backward(model(*batch).sum() / loader.stats().mean_batch_size)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if is_killed and (epoch, number) == (0, len(loader)):
                accelerator.save_state(folder / "end")
            if is_killed and (epoch, number) == (1, MIDDLE):
                accelerator.save_state(folder / "middle")
                die()
        assert accelerator.sync_gradients
    with torch.no_grad():
        losses = torch.cat([accelerator.gather_for_metrics(model(*batch)) for batch in held_out])
    return accelerator.unwrap_model(model), losses.mean().item(), held_out.restore_order(losses)


if __name__ == "__main__":
    train, data, folder = globals()[sys.argv[1]], sys.argv[2], Path(sys.argv[3])
    rank = os.environ["RANK"]
    if not (folder / "middle").exists():
        torch.save(train(data, folder)[0].state_dict(), folder / f"unbroken{rank}.pt")
        train(data, folder, is_killed=True)
    for name in ("end", "middle"):
        network, metric, losses = train(data, folder, checkpoint=name)
        torch.save(network.state_dict(), folder / f"{name}{rank}.pt")
    (folder / f"evaluation{rank}.json").write_text(json.dumps([metric, losses.tolist()]))
    dist.barrier()
    dist.destroy_process_group()
