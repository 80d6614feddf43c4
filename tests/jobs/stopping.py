"""A training job that waits in one step to be stopped.

    python stopping.py COLLATE BATCHES WORKERS STEP ENDING

At that step it prints its workers' process ids.
"""

import multiprocessing
import signal
import sys
import threading
import time
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
from torch.utils.data import DataLoader, default_collate

import padcollate as pc

# The int64 entries in each field of a sample.
SIZES = {"small": [256] * 3, "large": [20_000] * 2, "mixed": [1, 256, 3000, 20_000, *[32] * 20]}


def make_loader(collate, batches, **options):
    if batches in SIZES:
        sample = [torch.arange(size) for size in SIZES[batches]]
        function = pc.default_collate if collate == "ours" else default_collate
        return DataLoader([sample] * 4000, 8, collate_fn=function, **options)
    clips = pc.audio.AudioFiles(Path(batches), mono=True, progress=False)
    features = pc.audio.PadFeatures(pc.audio.LogMel(8000, n_fft=256, hop_length=80, n_mels=40))
    return pc.make_loader(clips, features, batch_size=32, shuffle=True, **options)


def train(loader, last_step, ending):
    for step, _ in enumerate(loader):
        if step == last_step:
            time.sleep(0.5)  # so that the workers get as far ahead as they can
            print(*[worker.pid for worker in multiprocessing.active_children()], flush=True)
            try:
                sys.stdin.readline()
            finally:
                time.sleep(0.5)  # a real step is in C code, so the workers see Ctrl-C first
            if ending == "exception":
                raise ZeroDivisionError("in the loop")


def report_terminations():
    """A loader terminates a worker only after waiting in vain for it to exit."""
    terminate = BaseProcess.terminate

    def reporting(worker):
        print("a worker is terminated", file=sys.stderr, flush=True)
        terminate(worker)

    BaseProcess.terminate = reporting


def main(collate, batches, workers, step, ending):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    report_terminations()
    loader = make_loader(collate, batches, num_workers=int(workers))
    if ending == "worker killed":
        reader = threading.Thread(target=train, args=(loader, int(step), ending))
        reader.start()
        reader.join()
    else:
        train(loader, int(step), ending)


if __name__ == "__main__":
    main(*sys.argv[1:])
