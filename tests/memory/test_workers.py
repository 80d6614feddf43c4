"""Batches leave a worker intact, and nothing that goes wrong there hangs the loader."""

import gc
import os
import re
import signal
import threading
import weakref

import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

import padcollate as pc
from padcollate._compat import torch_private
from tests.oracles import lists, loading_error


def dataset(count=10):
    generator = torch.Generator().manual_seed(0)
    return [
        {
            "large": torch.randn(40_000 + i, 2, generator=generator),
            "small": torch.randn(i % 4, 2, generator=generator).bfloat16(),
            "label": i,
            "name": str(i),
        }
        for i in range(count)
    ]


def loader(samples, collate=None, **options):
    options = {"batch_size": 4, "num_workers": 1, "timeout": 60, **options}
    return DataLoader(samples, collate_fn=collate or pc.Pad(dim=0), **options)


def start_worker(worker):
    torch.manual_seed(worker)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_give_what_the_main_process_gives_as_plain_tensors(method):
    options = {"shuffle": True, "drop_last": True, "pin_memory": torch.cuda.is_available()}
    wanted = list(
        loader(
            dataset(),
            num_workers=0,
            timeout=0,
            generator=torch.Generator().manual_seed(1),
            **options,
        )
    )
    workers = loader(
        dataset(),
        num_workers=2,
        multiprocessing_context=method,
        persistent_workers=True,
        worker_init_fn=start_worker,
        generator=torch.Generator().manual_seed(1),
        **options,
    )
    got = list(workers)
    assert len(got) == len(wanted) == len(list(workers)) == 2
    for ours, theirs in zip(got, wanted):
        assert ours.pop("name") == theirs.pop("name")
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert {type(t) for t in (*ours["large"], *ours["small"], ours["label"])} == {torch.Tensor}
        assert type(ours["large"]) is type(theirs["large"])


def test_large_fields_are_shared_and_small_ones_hold_nothing_else():
    batch = next(iter(loader(dataset())))
    assert batch["large"].data.is_shared()
    assert not batch["label"].is_shared()
    assert batch["label"].untyped_storage().nbytes() == 4 * 8
    assert batch["label"].resize_(100).shape == (100,)


@pytest.mark.linux
def test_small_batches_cost_no_file_descriptors():
    samples = [{str(key): [key] for key in range(50)}] * 40
    before = len(os.listdir("/dev/fd"))
    kept = list(loader(samples, batch_size=1))
    assert len(kept) == 40
    assert len(os.listdir("/dev/fd")) < before + 20


def wrapping(samples):
    batch = pc.Pad(dim=0)(samples)
    batch["label"] += 1
    small = batch["small"]
    return (
        batch["label"],
        (small.data * 2)[small.mask()],
        batch["label"].numpy(),
        batch["label"][1:],
    )


def test_a_function_around_collate_can_compute_inside_the_worker():
    labels, doubled, array, view = next(iter(loader(dataset(), wrapping)))
    assert labels.tolist() == array.tolist() == [1, 2, 3, 4]
    assert view.tolist() == [2, 3, 4]
    assert torch.equal(doubled, torch.cat([sample["small"] for sample in dataset(4)]) * 2)
    assert {type(labels), type(doubled), type(view)} == {torch.Tensor}


def as_parameter(samples):
    parameter = torch.nn.Parameter(pc.Pad()(samples).data)
    model = torch.nn.ParameterList([parameter])
    return next(model.parameters()), (model[0] * 2).grad_fn is not None


def test_an_output_can_become_a_parameter_inside_the_worker():
    parameter, tracked = next(iter(loader([[1.0], [2.0, 3.0]], as_parameter)))
    assert (type(parameter), parameter.requires_grad) == (torch.nn.Parameter, True)
    assert (parameter.tolist(), tracked) == ([[1, 0], [2, 3]], True)


def is_freed(samples):
    gc.disable()
    data = weakref.ref(pc.Pad(dim=0)(samples)["large"].data)
    return data() is None


def test_a_worker_frees_each_batch_without_waiting_for_the_garbage_collector():
    assert list(loader(dataset(4), is_freed)) == [True]


def frees_its_samples(samples):
    gc.disable()
    sample = torch.ones(2)
    alive = weakref.ref(sample)
    pc.Collate({"x": pc.Maybe(pc.Each(pc.Pad()))})([{"x": [sample]}])
    del sample
    return alive() is None


def test_collating_keeps_no_sample_alive():
    assert list(loader([0], frees_its_samples)) == [True]


@pytest.mark.fork
def test_an_unpicklable_kept_value_is_an_error_not_a_hang():
    samples = [{"x": 1, "handle": threading.Lock() if i == 2 else None} for i in range(4)]
    message = loading_error(loader(samples, pc.Collate({"handle": "keep"})))
    assert re.search(r"(?s)field 'handle'.*dataset index 2.*num_workers=0", message)


@pytest.mark.parametrize("rule", ["stack", "pad", "keep"])
@pytest.mark.fork
def test_gradients_in_a_worker_are_an_error_not_a_hang(rule):
    message = loading_error(loader([torch.ones(2, requires_grad=True) * 2] * 4, pc.Collate(rule)))
    assert "detach" in message


def starve(worker):
    """Shared memory is made of files, so this fails its allocation as a full area does."""
    import resource

    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))


def report_no_room(worker):
    os.statvfs = lambda path: os.statvfs_result((4096, 4096, 16, 1, 1, 0, 0, 0, 0, 255))


@pytest.mark.parametrize("fault", [starve, report_no_room])
@pytest.mark.parametrize(
    "rule", [pc.Stack(), pc.Pad(), pc.Ragged(), pc.Keep(), pc.PackSequence()], ids=repr
)
@pytest.mark.fork
@pytest.mark.linux
def test_full_shared_memory_is_an_error_not_a_hang(fault, rule):
    message = loading_error(loader([torch.ones(200_000)] * 4, rule, worker_init_fn=fault))
    assert "shm-size" in message


def few_descriptors(worker):
    import resource

    spare = max(map(int, os.listdir("/dev/fd"))) + 30
    resource.setrlimit(resource.RLIMIT_NOFILE, (spare, spare))


@pytest.mark.linux
def test_running_out_of_descriptors_is_an_error_not_a_hang():
    samples = [dict.fromkeys(range(300), torch.ones(140_000))]
    message = loading_error(loader(samples, worker_init_fn=few_descriptors))
    assert "ulimit -n" in message


def without_private_allocator(samples):
    assert get_worker_info() is not None
    torch_private._new_shared = None
    return pc.Pad(dim=0)(samples)


def test_shared_memory_has_a_public_fallback():
    batch = next(iter(loader(dataset(), without_private_allocator)))
    assert lists(batch["large"].unbind()) == lists(sample["large"] for sample in dataset(4))
