"""Reused memory stays bounded, gives way when it is short, and leaves nothing behind."""

import shutil
import subprocess
import sys

import pytest

import padcollate as pc
from tests.memory.marked import LARGE, Marked, is_intact, loader, mappings
from tests.processes import ROOT, environment

pytestmark = pytest.mark.linux


def in_own_area(megabytes, *command):
    """The command, run with a /dev/shm of its own."""
    mount = f'mount -t tmpfs -o size={megabytes}m tmpfs /dev/shm && exec "$@"'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh", *command]


needs_own_area = pytest.mark.skipif(
    not shutil.which("unshare") or subprocess.run(in_own_area(1, "true")).returncode != 0,
    reason="needs unshare, to mount a /dev/shm of its own",
)


@needs_own_area
@pytest.mark.parametrize(
    ("scenario", "megabytes"),
    [
        ("keeping_every_batch", 1024),
        ("keeping_the_small_batches", 1024),
        ("shrinking", 1024),
        ("shrinking_with_no_tensor_sent", 1024),
        ("nothing_is_left", 1024),
        ("killed", 1024),
        ("idle_between_epochs", 4096),
        ("soak", 1024),
        ("tight", 64),
        ("beside_an_idle_loader", 64),
        ("beside_another_user", 64),
        ("beside_a_paused_loader", 64),
        ("beside_torchs_collate", 64),
        ("too_large", 64),
    ],
)
@pytest.mark.integration
def test_in_a_shared_memory_area_of_known_size(scenario, megabytes):
    done = subprocess.run(
        in_own_area(megabytes, sys.executable, "-m", "tests.memory.scenarios", scenario),
        capture_output=True,
        text=True,
        timeout=280,
        cwd=ROOT,
        env=environment(),
    )
    assert done.returncode == 0, done.stderr[-3000:]


def two_fields(samples):
    return pc.Stack()([{"a": sample, "b": sample.double()} for sample in samples])


@pytest.mark.parametrize("prefetch_factor", [1, 2, 6])
@pytest.mark.parametrize("sizes", [[1], [1, 30, 2, 9, 1, 1, 17]], ids=["fixed", "varying"])
@pytest.mark.integration
def test_a_worker_holds_three_buffers_a_field_more_than_it_prefetches(prefetch_factor, sizes):
    before = set(mappings())
    dataset = Marked(90, [size * LARGE for size in sizes])
    batches = iter(loader(dataset, two_fields, prefetch_factor=prefetch_factor))
    burst = [next(batches) for _ in range(12)]
    del burst
    counts = []
    for number, batch in zip(range(12, 80), batches):
        assert is_intact(batch["b"][:, ::999], number)
        # Twice, since one reading is not atomic and may show a buffer and its replacement.
        first, second = (set(mappings(batches._workers[0].pid)) for _ in range(2))
        counts.append(len(first & second - before))
    assert 2 <= max(counts[25:]) <= 2 * (prefetch_factor + 3)
