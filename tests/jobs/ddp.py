"""The first launch trains unbroken, then trains again and is killed. The second resumes."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import padcollate as pc
from tests.jobs import toy


def new_model():
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(4, 1))
    return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def step(model, optimizer, batch):
    optimizer.zero_grad()
    toy.loss(model, batch).backward()
    optimizer.step()


def save(model, path):
    if dist.get_rank() == 0:
        torch.save(model.module.state_dict(), path)


def train(folder, *, die=False, resume=False):
    samples, (model, optimizer) = toy.samples(), new_model()
    save(model, folder / "start.pt")
    sampler = pc.BucketBatchSampler(map(toy.length, samples), budget=60, shard=True)
    loader = StatefulDataLoader(
        samples, batch_sampler=sampler, collate_fn=pc.Pad(dim=0), num_workers=1
    )
    checkpoint, first = folder / f"checkpoint{dist.get_rank()}.pt", 0
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if resume:
        saved = torch.load(checkpoint, weights_only=False)
        first = saved["epoch"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    for epoch in range(first, 3):
        sampler.set_epoch(epoch)
        for number, batch in enumerate(loader):
            step(model, optimizer, batch)
            if die and (epoch, number) == (1, 3):
                torch.save(
                    {"epoch": epoch} | {k: v.state_dict() for k, v in parts.items()}, checkpoint
                )
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    return model


def other_loaders(folder):
    facts = {}
    try:
        pc.BucketBatchSampler([1, 2], budget=9)
    except ValueError as error:
        facts["refusal"] = str(error)
    loader = pc.make_loader(toy.samples(), pc.Pad(dim=0), batch_size=9, shuffle=True, shard=True)
    facts["unbucketed"] = [batch["id"].tolist() for batch in loader]

    # One file is far longer than the other, so the ranks end at different steps.
    samples, (model, optimizer) = toy.samples(90), new_model()
    stream = pc.BucketStream(
        [samples[:70], samples[70:]], toy.length, budget=60, reader=iter, shard=True
    )
    options = {"num_workers": 1, "multiprocessing_context": "spawn", "collate_fn": pc.Pad(dim=0)}
    facts["stream"] = []
    with model.join():
        for batch in DataLoader(stream, batch_size=None, **options):
            step(model, optimizer, batch)
            facts["stream"].append(batch["id"].tolist())
    facts["joined"] = model.module.weight.tolist()
    (folder / f"facts{dist.get_rank()}.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    if sys.argv[2] == "first":
        save(train(folder), folder / "unbroken.pt")
        train(folder, die=True)
    save(train(folder, resume=True), folder / "resumed.pt")
    other_loaders(folder)
    dist.destroy_process_group()
