"""However a job is stopped, it ends as it does with torch's collate, and leaves nothing behind."""

import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from tests.memory.marked import soon
from tests.memory.test_bounds import in_own_area, needs_own_area
from tests.processes import ROOT, environment

pytestmark = [pytest.mark.integration, pytest.mark.linux]

ENDINGS = ["kill", "kill -9", "ctrl-c", "exception", "worker killed"]


class Outcome(NamedTuple):
    status: int | None
    error: str
    # Workers that did not leave when asked to, so that the job waited five seconds for each.
    terminated: int
    survivors: int
    shared_bytes: int
    shared_files: list[str]


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def is_writing(process):
    """Whether it is in the middle of a message, waiting for room in a pipe."""
    waits = Path(f"/proc/{process.pid}/task").glob("*/wchan")
    return any("pipe_write" in wait.read_text() for wait in waits)


def used_bytes(folder):
    usage = os.statvfs(folder)
    return (usage.f_blocks - usage.f_bfree) * usage.f_frsize


def stop(job, workers, ending):
    if ending == "ctrl-c":
        os.killpg(job.pid, signal.SIGINT)  # as a terminal does
    elif ending.startswith("kill"):
        job.send_signal(signal.SIGKILL if ending == "kill -9" else signal.SIGTERM)
    else:
        if ending == "worker killed":
            victim = max(workers, key=is_writing)  # the worst one to lose
            victim.kill()
            assert soon(lambda: has_ended(victim))
        print(file=job.stdin, flush=True)


def outcome(collate, batches, ending, *, workers=4, step=3, reuse="1"):
    script = [sys.executable, ROOT / "tests/jobs/stopping.py", collate, batches, workers, step]
    with tempfile.TemporaryFile("w+") as errors:
        job = subprocess.Popen(
            in_own_area(1024, *map(str, script), ending),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            env=environment(PADCOLLATE_REUSE_MEMORY=reuse),
            start_new_session=True,
        )
        try:
            pids = job.stdout.readline().split()
            assert len(pids) == workers, (errors.seek(0), errors.read())
            processes = [psutil.Process(int(pid)) for pid in pids]
            # This keeps the job's own /dev/shm in reach after the job has gone.
            area = os.open(f"/proc/{job.pid}/root/dev/shm", os.O_RDONLY)
            stop(job, processes, ending)
            if soon(lambda: job.poll() is not None and all(map(has_ended, processes))):
                soon(lambda: not used_bytes(area))  # a process's last thread may end a little later
            status, survivors = job.poll(), sum(not has_ended(worker) for worker in processes)
            used, files = used_bytes(area), os.listdir(area)
            os.close(area)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
            job.communicate()
        errors.seek(0)
        text = errors.read()
    raised = re.findall(r"^\w+(?:Error|Interrupt).*", text, re.MULTILINE)
    error = re.sub(r"\d+", "N", raised[-1]) if raised else ""
    return Outcome(status, error, text.count("a worker is terminated"), survivors, used, files)


def is_clean(found):
    return found.status is not None and found[2:] == (0, 0, 0, [])


@needs_own_area
@pytest.mark.parametrize("batches", ["small", "large", "mixed"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_a_job_ends_as_it_does_with_torchs_collate(ending, batches):
    runs = [("torch", "1"), ("ours", "1"), ("ours", "0")]
    with ThreadPoolExecutor(len(runs)) as threads:  # most of their time is spent waiting
        theirs, *ours = threads.map(lambda r: outcome(r[0], batches, ending, reuse=r[1]), runs)
    assert is_clean(theirs)
    assert ours == [theirs, theirs]


@needs_own_area
def test_an_epoch_of_recordings_that_is_interrupted_leaves_nothing_behind(data):
    def interrupted(seed):
        draw = random.Random(seed)
        return outcome("ours", data / "fsdd", ENDINGS[seed % 4], step=draw.randrange(37))

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(interrupted, range(8)))
    assert [is_clean(each) for each in found] == [True] * 8, found
