"""Jobs that measure or fill /dev/shm. `test_bounds` runs each with an area of its own."""

import gc
import os
import signal
import socket
import sys
import threading
import time

import psutil
import torch

import padcollate as pc
from tests.memory.marked import (
    LARGE,
    MEDIUM,
    Marked,
    descriptors,
    is_intact,
    loader,
    mappings,
    soon,
)

MB = 2**20


def used():
    area = os.statvfs("/dev/shm")
    return (area.f_blocks - area.f_bfree) * area.f_frsize


def megabytes(size):
    """The sample size that makes a batch of this many."""
    return int(size * MB) // 8


def drain(batches):
    assert all(is_intact(batch, number) for number, batch in enumerate(batches))


def keeping_every_batch():
    sizes = [megabytes(size) for size in (4, 0.6, 1, 2.5, 0.7)]
    batches = loader(Marked(100, sizes), num_workers=2, persistent_workers=True)
    drain(batches)  # which leaves spare buffers of the largest size
    before = descriptors(batches._iterator._workers[0].pid)
    kept = list(batches)
    drain(kept)
    assert used() <= 1.2 * sum(batch.nbytes for batch in kept)
    assert descriptors(batches._iterator._workers[0].pid) <= before + 12


def keeping_the_small_batches():
    sizes = [megabytes(8), megabytes(0.6)]
    kept = [batch for number, batch in enumerate(loader(Marked(40, sizes))) if number % 2]
    assert all(is_intact(batch, 2 * number + 1) for number, batch in enumerate(kept))
    assert used() <= 1.1 * sum(batch.nbytes for batch in kept)


def shrinking():
    batches = iter(loader(Marked(150, [megabytes(8)] * 20 + [megabytes(1)] * 130)))
    peaks = [used() for _ in zip(range(149), batches)]
    assert peaks[19] > 16 * MB and peaks[-1] < 7 * MB


def shrinking_with_no_tensor_sent():
    sizes = [megabytes(8)] * 9 + [megabytes(1)] * 70
    batches = iter(loader(Marked(79, sizes), lambda samples: len(pc.Stack()(samples))))
    assert [used() for _ in zip(range(78), batches)][-1] < 3 * MB


def beside_a_paused_loader():
    paused = iter(loader(Marked(99, [megabytes(0.48)]), num_workers=2, prefetch_factor=8))
    assert all(is_intact(next(paused), number) for number in range(9))
    drain(list(loader(Marked(20, [megabytes(3)]))))


def nothing_is_left():
    socket.setdefaulttimeout(0.001)
    drain(loader(Marked(4), lambda samples: pc.Stack()(samples)))  # starts what Python starts once
    assert soon(lambda: threading.active_count() == 1)
    socket.setdefaulttimeout(None)
    gc.collect()
    gc.disable()
    before = used(), descriptors()
    for persistent, stop in ((False, None), (False, 9), (True, None), (True, 9)):
        batches = loader(Marked(30, (MEDIUM, LARGE)), num_workers=3, persistent_workers=persistent)
        for number, batch in enumerate(batches):  # noqa: B007
            if number == stop:
                break
        assert mappings()
        del batches, batch
        assert not mappings()
        assert soon(lambda: used() <= before[0])  # the queues' locks go with their threads
    assert soon(lambda: threading.active_count() == 1 and descriptors() <= before[1])


def killed():
    before = used()
    read, write = os.pipe()
    if not (child := os.fork()):
        batches = iter(loader(Marked(99), num_workers=2))
        kept = [next(batches) for _ in range(9)]
        os.write(write, str([worker.pid for worker in batches._workers]).encode())
        time.sleep(len(kept) * 60)
    workers = [int(pid) for pid in os.read(read, 99).strip(b"[]").split(b",")]
    assert used() > 9 * 8 * LARGE
    for pid in (child, *workers):
        os.kill(pid, signal.SIGKILL)
    assert soon(lambda: used() == before)
    assert os.listdir("/dev/shm") == []


def tight():
    """64 MB hold four batches of 15, and no slack."""
    sizes = [megabytes(size) for size in [2] * 12 + [3, 13, 15, 14, 15, 15, 15, 15]]
    drain(loader(Marked(60, sizes)))


def beside_an_idle_loader():
    idle = loader(Marked(20, [megabytes(3)]), persistent_workers=True)
    drain(idle)
    assert used() >= 6 * MB
    drain(loader(Marked(1, [megabytes(62)])))
    drain(idle)


def beside_another_user():
    idle = loader(Marked(20, [megabytes(3)]), persistent_workers=True)
    drain(idle)
    other = torch.zeros(64 * MB - used() - MB, dtype=torch.uint8).share_memory_()
    assert soon(lambda: used() < other.nbytes + MB)


def beside_torchs_collate():
    idle = loader(Marked(20, [megabytes(4)]), persistent_workers=True)
    drain(idle)
    drain(list(loader(Marked(30, [megabytes(2)]), torch.utils.data.default_collate)))


def idle_between_epochs():
    def three_fields(samples):
        return pc.Stack()([(sample,) * 3 for sample in samples])

    batches = loader(
        Marked(64, [megabytes(8)]), three_fields, num_workers=8, persistent_workers=True
    )
    assert all(is_intact(batch[2], number) for number, batch in enumerate(batches))
    assert used() > 8 * 3 * 8 * MB
    assert soon(lambda: used() < MB)


def too_large():
    try:
        drain(loader(Marked(2, [megabytes(65)])))
    except pc.CollateError as error:
        assert "--shm-size" in str(error)
    else:
        raise AssertionError("65 MB fitted in 64")


def soak():
    def measure():
        processes = [psutil.Process(), *psutil.Process().children()]
        private = sum(p.memory_info().rss - p.memory_info().shared for p in processes)
        return private, sum(p.num_fds() for p in processes), used()

    sizes = (70_000, 66_000, 90_000, MEDIUM, 67_000, 80_000, 5)
    for number, batch in enumerate(loader(Marked(20_010, sizes), num_workers=2)):
        assert batch[1, -1] == 2 * number + 1
        if number == 2000:
            early = measure()
        if number == 20_000:
            late = measure()
    # A buffer or two come and go. A leak of 200 bytes a batch would show.
    assert late[0] - early[0] < 3 * MB and late[1] - early[1] <= 4, (early, late)
    assert late[2] < 2 * 5 * MB, late


if __name__ == "__main__":
    torch.set_num_threads(1)
    globals()[sys.argv[1]]()
