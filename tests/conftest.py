import gc
import multiprocessing
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from padcollate.memory.allocate import poisoned
from tests.processes import ROOT, START_METHOD

# These import the trainers, which the core tests must do without.
WITH_FRAMEWORKS = {ROOT / "tests" / "frameworks", ROOT / "tests" / "huggingface"}

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("PADCOLLATE_EXAMPLES", 60)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

multiprocessing.set_start_method(START_METHOD, force=True)
if START_METHOD == "forkserver":
    # Everything is pickled as for spawn, but torch is imported only once.
    multiprocessing.set_forkserver_preload(["torch", "padcollate", "pytest", "hypothesis"])

if os.environ.get("PYTEST_XDIST_WORKER"):
    torch.set_num_threads(1)  # or each process's threads would spin on the others' cores

# If a process's first backward follows torch.compile, autograd starts a thread for a fake device,
# and no rank that is forked later can call backward. On a real GPU it starts one in any case.
if not torch.cuda.is_available():
    torch.ones(1, requires_grad=True).backward()


@pytest.fixture(scope="session")
def data():
    folder = Path(os.environ.get("PADCOLLATE_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"the real data is not at {folder}; set PADCOLLATE_DATA")
    return folder


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def poison():
    """Fresh pages hold zeros, which would pass for padding."""
    with poisoned(0xA5):
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if getattr(config.option, "dist", None) == "load":
        config.option.dist = "worksteal"  # a process that has finished takes over the other's tests


def is_core_run(config):
    """Plain `pytest`, with no path and no marker, leaves the integration tests out."""
    return not config.option.file_or_dir and not config.option.markexpr


def pytest_ignore_collect(collection_path, config):
    return True if collection_path in WITH_FRAMEWORKS and is_core_run(config) else None


def unwanted_markers(config):
    is_unwanted = {
        "integration": is_core_run(config),
        "fork": START_METHOD != "fork",
        "linux": sys.platform != "linux",
    }
    return {marker for marker in is_unwanted if is_unwanted[marker]}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        # Such workers each import torch anew, which takes seconds.
        is_spawning = item.name.endswith(("[spawn]", "[forkserver]"))
        if is_spawning or item.path.parent in WITH_FRAMEWORKS:
            item.add_marker("integration")
        if item.name.endswith("[fork]"):
            item.add_marker("fork")
    unwanted = unwanted_markers(config)
    left_out = {item for item in items if any(map(item.get_closest_marker, unwanted))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    gc.freeze()  # or each full collection would spend a second on the imported libraries


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"In CI only a GPU test may skip: {report.longrepr}"
    return report
