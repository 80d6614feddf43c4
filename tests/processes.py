"""Run Python in other processes, on loopback."""

import multiprocessing
import os
import pickle
import re
import socket
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

ROOT = Path(__file__).resolve().parent.parent
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# A forked worker or rank need not import torch again, which takes seconds.
USUAL_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
START_METHOD = os.environ.get("PADCOLLATE_START_METHOD", USUAL_START_METHOD)


def environment(**extra):
    paths = os.pathsep.join(filter(None, [str(ROOT), extra.pop("path", None)]))
    fixed = {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1"}
    return {**os.environ, **fixed, "CUDA_VISIBLE_DEVICES": "", **extra}


def python(*arguments, check=True, cwd=None, **extra):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=280,
        cwd=cwd,
        env=environment(**extra),
    )
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-5000:]
    return done


def torchrun(script, *arguments, ranks=2, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return python("-m", "torch.distributed.run", *launch, script, *arguments, **options)


def on_ranks(count, work, *arguments, start_method=START_METHOD):
    """What `work(rank, *arguments)` returns on each rank of a gloo group."""
    context = multiprocessing.get_context(start_method)
    with tempfile.TemporaryDirectory() as folder:
        shared = (count, folder, work, arguments)
        ranks = [context.Process(target=_as_rank, args=(rank, *shared)) for rank in range(count)]
        try:
            for process in ranks:
                process.start()
            for process in ranks:
                process.join(120)
        finally:
            for process in ranks:
                process.kill()
        results = [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]
    failures = [failure for _, failure in results if failure]
    assert not failures, "\n".join(failures)
    return [result for result, _ in results]


def _as_rank(rank, count, folder, work, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    store = dist.FileStore(str(Path(folder, "store")), count)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=count, timeout=timedelta(seconds=60)
    )
    try:
        outcome = work(rank, *arguments), None
        dist.barrier()
    except BaseException:
        outcome = None, f"Rank {rank}: {traceback.format_exc()}"
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))


def recipe(page, words):
    """The one example on a page of the manual that has these words."""
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"))
    (code,) = [block for block in blocks if words in block]
    return code
