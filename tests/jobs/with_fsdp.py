"""examples/pretrain.py. The first launch trains unbroken, then trains again and is killed."""

import json
import os
import signal
import sys
from pathlib import Path

import torch.distributed as dist

from examples import pretrain

folder, launch = Path(sys.argv[1]), sys.argv[2]
device = pretrain.start_ranks()
real_step, rank = pretrain.train_step, dist.get_rank()


def train(name, out, last=None):
    record = {"batches": [], "losses": []}

    def step(model, optimizer, batch):
        if len(record["batches"]) == last:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        record["batches"].append(batch["input_ids"][0].tolist())
        record["losses"].append(real_step(model, optimizer, batch))
        return record["losses"][-1]

    pretrain.train_step = step
    sys.argv[1:] = [
        str(folder / "shards"),
        f"--out={folder / out}",
        "--capacity=64",
        "--save-every=6",
    ]
    pretrain.train(pretrain.parse_options(), device)
    (folder / f"{name}{rank}.json").write_text(json.dumps(record))


if launch == "first":
    train("unbroken", "whole")
    train("killed", "broken", last=8)
train("resumed", "broken")
dist.destroy_process_group()
