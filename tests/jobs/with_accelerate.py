"""On two ranks: 0.3.0's recipe, evaluation, and what must never be sharded twice."""

import json
import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import gather_object
from torch.utils.data import DataLoader

import padcollate as pc
from tests.jobs import toy

config = DataLoaderConfiguration(even_batches=False, use_stateful_dataloader=True)
accelerator = Accelerator(cpu=True, dataloader_config=config)
samples = toy.samples()
lengths = list(map(toy.length, samples))
rule = pc.Pad(dim=0, side="left")
loader = pc.make_loader(samples, rule, lengths=lengths, budget=60, shuffle=True, shard=False)
all_batches = len(loader)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
assert all_batches == 2 * len(loader)
record = {"epochs": [], "losses": []}
for epoch in range(3):
    loader.set_epoch(epoch)
    record["epochs"].append([])
    for batch in loader:
        optimizer.zero_grad()
        loss = toy.loss(model, batch)
        accelerator.backward(loss)
        optimizer.step()
        record["epochs"][-1].append(batch["id"].tolist())
        record["losses"].append(loss.item())


def numbers(count, **options):
    return pc.make_loader(range(count), torch.tensor, **options)


# With even_batches=False there are no copies.
assert (
    sum(map(len, accelerator.prepare(numbers(37, batch_size=1)))) == 19 - accelerator.process_index
)

accelerator = Accelerator(cpu=True)
for count, options in [
    (41, {"lengths": lengths[:41], "budget": 120}),
    (41, {"lengths": lengths[:41], "budget": 120, "groups": [n % 3 for n in range(41)]}),
    (40, {"batch_size": 6}),
    (37, {"batch_size": 4, "shard": True}),
    (37, {"batch_size": 1, "shard": False}),
    (1, {"batch_size": 4}),
]:
    loader = accelerator.prepare(numbers(count, **options))
    gathered = torch.cat([accelerator.gather_for_metrics(batch) for batch in loader])
    assert ("lengths" in options) != (gathered.tolist() == list(range(count)))
    for outputs in (gathered, torch.cat(list(loader))):
        assert loader.restore_order(outputs).tolist() == list(range(count))
    assert len(accelerator.gather_for_metrics(torch.ones(3))) == 6  # nothing is cut after the loop

for count in (33, 37, 40):  # without lengths, the steps are those of Accelerate's own loader
    ours, theirs = accelerator.prepare(numbers(count, batch_size=4), DataLoader(range(count), 4))
    found = [
        [accelerator.gather_for_metrics(batch[0].repeat(4)).tolist() for batch in loader]
        for loader in (ours, theirs)
    ]
    assert found[0] == found[1]

loader = accelerator.prepare(numbers(37, batch_size=4))
rest = [accelerator.gather_for_metrics(b) for b in accelerator.skip_first_batches(loader, 2)]
assert torch.cat(rest).tolist() == list(range(16, 37))

# A length that was read before `prepare` must not mislead in silence.
unprepared = numbers(40, batch_size=4)
assert len(unprepared) == 10
with pytest.warns(UserWarning, match="Pass the loader to accelerator.prepare"):
    assert len(list(unprepared)) == len(unprepared) == 5
explicit = numbers(40, batch_size=4, shard=True)
assert len(explicit) == 5
with pytest.warns(UserWarning, match="ends too soon"):
    accelerator.prepare(explicit)


class Wrapping(pc.BucketBatchSampler):
    def __iter__(self):
        for batch in super().__iter__():
            yield sorted(batch)


with pytest.raises(ValueError, match="shard=False"):
    list(accelerator.prepare(numbers(91, batch_sampler=Wrapping(lengths, budget=60, shard=True))))
with pytest.raises(ValueError, match="shard=False"):
    list(prepare_data_loader(numbers(40, batch_size=4), even_batches=False))
with pytest.raises(ValueError, match="Give even_steps the loader unprepared"):
    pc.even_steps(loader)

del __file__  # or a worker that is not forked would run this script again
files = [samples[:70], samples[70:]]
stream = pc.BucketStream(files, toy.length, budget=60, reader=iter)
if accelerator.is_main_process:  # only it reads a plain loader, and the other would wait for it
    for options in ({}, {"num_workers": 1, "multiprocessing_context": "forkserver"}):
        with pytest.raises(ValueError, match="Prepare the loader from make_loader"):
            list(accelerator.prepare(DataLoader(stream, None, collate_fn=rule, **options)))

# A list is gathered, since the batches differ in their rows.
for count in (1, 2, 7, 30, 91):
    held_out = pc.BucketStream(samples[:count], toy.length, budget=60, shuffle=False)
    batches = accelerator.prepare(pc.make_loader(held_out, rule))
    gathered = [n for b in batches for n in accelerator.gather_for_metrics(b["id"].tolist())]
    assert sorted(gathered) == list(range(count)), gathered

options = {"num_workers": 1, "multiprocessing_context": "forkserver"}
shared = accelerator.prepare(pc.make_loader(stream, rule, **options))
own = [n for ((batch, weight),) in pc.accumulate(shared) if weight for n in batch["id"].tolist()]
assert sorted(gather_object(own)) == list(range(91))

Path(sys.argv[1], f"{accelerator.process_index}.json").write_text(json.dumps(record))
accelerator.end_training()
