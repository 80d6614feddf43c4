"""examples/pretrain.py. Three ranks train unbroken, and then are killed. Two ranks resume."""

import json
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

from examples import pretrain

folder = Path(sys.argv[1])
device = pretrain.start_ranks()
real_step, rank = pretrain.train_step, dist.get_rank()


def train(name, out, workers, last=None):
    record = []

    def step(model, optimizer, batch, weight):
        if len(record) == last:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        loss = real_step(model, optimizer, batch, weight)
        record.append({"tokens": batch["input_ids"][0].tolist(), "weight": weight, "loss": loss})
        (folder / f"{name}{rank}.json").write_text(json.dumps(record))
        return loss

    pretrain.train_step = step
    options = [f"--out={folder / out}", f"--workers={workers}", "--capacity=64", "--save-every=6"]
    sys.argv[1:] = [str(folder / "shards"), *options]
    pretrain.train(pretrain.parse_options(), device)


if dist.get_world_size() == 3:
    train("unbroken", "whole", 1)
    if rank == 0:
        for metadata in sorted(folder.glob("whole/step-*/.metadata"))[1:]:
            metadata.unlink()
    dist.barrier()
    train("continued", "whole", 1)
    train("killed", "broken", 1, last=8)
train("resumed", "broken", 2)
dist.destroy_process_group()
