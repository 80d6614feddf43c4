"""Batches whose content shows any overwrite, and ways to see a process's shared memory."""

import os
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import padcollate as pc

# float32 entries in a sample. Two make a large batch, or one that is sent as a copy.
LARGE, MEDIUM = 100_000, 10_000
# How the two kinds of buffer are named in a process's memory map.
OUTPUTS, COPIES = "/dev/shm/#", "/memfd:padcollate"


class Marked:
    """Every entry of a sample is its index. A batch of two has one of `sizes`, in turn."""

    def __init__(self, batches, sizes=(LARGE,), first=0):
        self.batches, self.sizes, self.first = batches, sizes, first

    def __len__(self):
        return 2 * self.batches

    def __getitem__(self, index):
        size = self.sizes[index // 2 % len(self.sizes)]
        return torch.full((size,), float(self.first + index))


def loader(dataset, collate=None, **options):
    options = {"num_workers": 1, "timeout": 60, **options}
    return DataLoader(dataset, 2, collate_fn=collate or pc.Stack(), **options)


def is_intact(batch, number, first=0):
    # By NumPy, since torch's threads hang in a forked child.
    rows = torch.as_tensor(batch).detach().numpy().reshape(2, -1)
    return rows.size > 0 and bool((rows == [[first + 2 * number + i] for i in (0, 1)]).all())


def mappings(pid="self", kinds=(OUTPUTS, COPIES)):
    """The inode and address range of each nameless file in shared memory."""
    rows = [line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
    ours = [row for row in rows if row[5:] and row[5].startswith(kinds)]
    return {row[4]: range(*(int(end, 16) for end in row[0].split("-"))) for row in ours}


def buffer_of(tensor):
    (inode,) = [inode for inode, span in mappings().items() if tensor.data_ptr() in span]
    return inode


def descriptors(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))


def soon(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()
