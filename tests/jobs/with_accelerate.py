import copy
import json
import sys
import warnings
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration

import padcollate as pc
from tests.jobs import toy

accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(even_batches=False))
samples = toy.samples()
lengths = list(map(toy.length, samples))
loader = pc.make_loader(
    samples, pc.Pad(dim=0, side="left"), lengths=lengths, budget=60, shuffle=True, shard=False
)
model = torch.nn.Linear(4, 1)
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.SGD(model.parameters(), 0.05), loader
)
record = {"epochs": [], "losses": []}
for _ in range(3):
    record["epochs"].append([])
    for batch in loader:
        optimizer.zero_grad()
        loss = toy.loss(model, batch)
        accelerator.backward(loss)
        optimizer.step()
        record["epochs"][-1].append(batch["id"].tolist())
        record["losses"].append(loss.item())


class Wrapping(pc.BucketBatchSampler):
    def __iter__(self):
        for batch in super().__iter__():
            yield sorted(batch)


stream = pc.BucketStream(samples, toy.length, budget=60, shard=True)
sharded = {
    "sampler": pc.make_loader(samples, pc.Pad(dim=0), lengths=lengths, budget=60, shard=True),
    "drop_last": pc.make_loader(samples, pc.Pad(dim=0), batch_size=4, shard=True, drop_last=True),
    "subclass": pc.make_loader(samples, batch_sampler=Wrapping(lengths, budget=60, shard=True)),
    "stream": pc.make_loader(stream, pc.Pad(dim=0)),
}
record["refusals"] = {}
for name, twice in sharded.items() if accelerator.num_processes > 1 else ():
    if name == "stream" and not accelerator.is_main_process:
        continue  # only the first rank reads a stream, and the others would wait for it
    try:
        list(accelerator.prepare(twice))
    except ValueError as error:
        record["refusals"][name] = str(error)
try:
    pc.even_steps(loader)
except ValueError as error:
    record["refusals"]["even_steps"] = str(error)


def stateful(state=None):
    accelerator.dataloader_config.use_stateful_dataloader = True
    options = {"lengths": [1] * 40, "batch_size": 4, "shuffle": True, "shard": False}
    loader = accelerator.prepare(pc.make_loader(range(40), list, **options))
    if state:
        loader.load_state_dict(state)
    return loader


def epochs(loader, first, *, told):
    for epoch in range(first, 6):
        if told:
            loader.set_epoch(epoch)
        yield from loader


whole = stateful()
unbroken = [(batch, copy.deepcopy(whole.state_dict())) for batch in epochs(whole, 0, told=False)]
step = 2 * len(whole) + 1
for name, told in (("told", True), ("untold", False)):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        rest = list(epochs(stateful(unbroken[step][1]), 2, told=told))
    record[name] = {
        "is_exact": rest == [batch for batch, _ in unbroken[step + 1 :]],
        "warns": any("loader.set_epoch(epoch)" in str(warning.message) for warning in caught),
    }
Path(sys.argv[1], f"{accelerator.process_index}.json").write_text(json.dumps(record))
accelerator.end_training()
