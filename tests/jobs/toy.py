"""A small task on sequences. Each sample knows its index, so that a job can say what it saw."""

import torch


def samples(count=91):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(1, 20, (count,), generator=generator).tolist()
    return [{"x": torch.randn(n, 4, generator=generator), "id": i} for i, n in enumerate(lengths)]


def length(sample):
    return len(sample["x"])


def loss(model, batch):
    padded = batch["x"]
    return (model(padded.data)[..., 0] - padded.data.sum(-1))[padded.mask()].square().mean()
