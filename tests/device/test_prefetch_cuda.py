"""Reading ahead and page-locking: on a simulated device, and on a real one where there is one."""

import gc
import itertools
import weakref

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import padcollate as pc
from tests.device.simulated_cuda import SimulatedCuda
from tests.memory.marked import LARGE, MEDIUM, Marked, is_intact, loader
from tests.oracles import lists, without_waiting


@pytest.fixture
def simulated(monkeypatch):
    yield SimulatedCuda(monkeypatch)
    gc.collect()  # so that buffers are unlocked while the stand-in is there


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def cuda(request):
    return request.getfixturevalue("simulated") if request.param == "simulated" else torch.cuda


def all_intact(cuda, batches):
    cuda.synchronize()
    return [is_intact(batch.cpu(), n) for n, batch in enumerate(batches)] == [True] * len(batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_no_buffer_is_reused_before_its_copy_has_ended(cuda, workers):
    options = {"persistent_workers": True} if workers else {"timeout": 0}
    sizes = (LARGE, MEDIUM, 3 * LARGE, 5)
    batches = pc.prefetch(loader(Marked(40, sizes), num_workers=workers, **options), "cuda")
    for stop in (40, 7, 40):
        found = list(itertools.islice(batches, stop))
        assert len(found) == stop and all_intact(cuda, found)


def test_a_batch_is_ready_for_the_current_stream_when_the_transform_runs(cuda):
    def transform(batch):
        (cuda.current if hasattr(cuda, "current") else cuda.current_stream()).synchronize()
        return batch.cpu().clone()

    assert all_intact(cuda, list(pc.prefetch(loader(Marked(9)), "cuda", transform=transform)))


@pytest.mark.linux
def test_each_buffer_is_locked_once_and_unlocked_at_the_end(simulated):
    batches = pc.prefetch(loader(Marked(40), persistent_workers=True), "cuda")
    found = [batch for _ in range(2) for batch in batches]
    assert all(batch.recorded is simulated.default for batch in found)
    assert simulated.pins == 0 and 1 <= len(simulated.locked) <= 5 and simulated.locks <= 8
    del batches
    assert not simulated.locked


def test_where_locking_fails_torch_pins(simulated):
    simulated.refuses_locks = True
    assert all_intact(simulated, list(pc.prefetch(loader(Marked(20)), "cuda")))
    assert simulated.pins == 20


class Box:
    def __init__(self, tensor):
        self.tensor = tensor


def with_a_box(samples):
    batch = pc.Stack()(samples)
    return batch, Box(batch) if samples[0][0] == 30 else None


@pytest.mark.linux
def test_the_buffers_of_make_loaders_workers_are_locked(simulated):
    batches = pc.make_loader(Marked(20), pc.Stack(), batch_size=2, num_workers=1)
    assert any(bool(simulated.locked) for _ in pc.prefetch(batches, "cuda"))


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.linux
def test_user_code_never_sees_locked_memory(simulated, method):
    def looking(batches):
        for batch in batches:
            seen.append(simulated.is_locked(batch[0]))
            yield batch

    class Looking(DataLoader):
        def __iter__(self):
            return looking(super().__iter__())

    seen = []
    options = {"multiprocessing_context": method, "persistent_workers": True}
    batches = loader(Marked(20), with_a_box, **options)
    for again in (looking(batches), pc.prefetch(looking(batches), "cuda")):
        list(itertools.islice(pc.prefetch(batches, "cuda"), 9))
        assert simulated.locked
        list(again)
    subclass = Looking(Marked(20), 2, num_workers=1, collate_fn=with_a_box, **options)
    list(pc.prefetch(subclass, "cuda"))
    seen += [simulated.is_locked(box.tensor) for _, box in pc.prefetch(batches, "cuda") if box]
    assert seen == [False] * 61


@pytest.mark.parametrize("stop", [3, 20])
def test_ending_or_leaving_an_epoch_waits_on_no_stream(simulated, stop):
    found = list(itertools.islice(pc.prefetch(loader(Marked(20), with_a_box), "cuda"), stop + 1))
    assert simulated.side.waits == 0
    assert all_intact(simulated, [batch for batch, _ in found])


def test_a_source_may_reuse_its_own_pinned_tensor(cuda):
    def source():
        staging = torch.zeros(2, LARGE).pin_memory()
        for number in range(9):
            yield staging.copy_(torch.tensor([[2 * number], [2 * number + 1]]))

    assert all_intact(cuda, list(pc.prefetch(source(), "cuda")))


def test_one_batch_is_read_ahead_and_an_iterator_loses_none(cuda):
    numbers = iter(range(6))
    batches = pc.prefetch(numbers, "cuda")
    assert next(iter(batches)) == 0
    assert numbers.__length_hint__() == 4
    assert list(itertools.islice(batches, 2)) == [1, 2]
    assert list(batches) == [3, 4, 5]


def test_an_error_comes_in_its_turn_and_the_epoch_can_go_on(cuda):
    rows = DataLoader([[1], [2], "text", [4]], collate_fn=lambda rows: torch.tensor(rows[0]))
    batches = iter(pc.prefetch(rows, "cuda"))
    found = [next(batches), next(batches)]
    with pytest.raises(TypeError):
        next(batches)
    found += batches
    cuda.synchronize()
    assert lists(found) == [[1], [2], [4]]


@pytest.mark.parametrize("stop", [1, 2, 3])
def test_a_loader_is_freed_without_the_garbage_collector(cuda, stop):
    gc.disable()
    try:
        rows = DataLoader(range(2))
        alive = weakref.ref(rows.sampler)
        assert len(list(itertools.islice(pc.prefetch(rows, "cuda"), stop))) == min(stop, 2)
        del rows
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.fork)])
def test_the_state_is_that_of_the_last_batch_handed_out(cuda, workers):
    def make():
        sampler = pc.BucketBatchSampler(range(1, 11), batch_size=2, shuffle=True)
        return StatefulDataLoader(range(10), batch_sampler=sampler, num_workers=workers)

    def read(batches):
        found = list(batches)
        cuda.synchronize()
        return lists(found)

    plain = make()
    first, second = read(plain), read(plain)
    batches = pc.prefetch(make(), "cuda")
    states = [batches.state_dict() for _ in batches]
    for done, state in enumerate([*states, batches.state_dict()], 1):
        resumed = pc.prefetch(make(), "cuda")
        resumed.load_state_dict(state)
        assert read(resumed) == (first[done:] if done <= 5 else second)
    for _ in zip(range(2), batches):
        pass
    plain.load_state_dict(batches.state_dict())
    assert read(plain) == second[2:]


def test_a_state_that_cannot_be_had_matters_only_when_it_is_asked_for(cuda):
    class Stateless(list):
        def state_dict(self):
            raise NotImplementedError("no state here")

    batches = pc.prefetch(Stateless([1, 2]), "cuda")
    for _ in batches:
        with pytest.raises(RuntimeError, match="no state here"):
            batches.state_dict()


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("stop", [50, None])
@pytest.mark.parametrize("pin_memory", [False, True])
def test_a_busy_gpu_is_not_waited_for(pin_memory, stop):
    work = torch.randn(4096, 4096, device="cuda")
    batches = pc.prefetch(loader(Marked(60, (30 * LARGE,)), pin_memory=pin_memory), "cuda")
    found = []
    with without_waiting():
        for batch in batches:
            work @ work
            found.append(batch[:, ::1000] + 0)
            if len(found) == stop:
                break
    assert all_intact(torch.cuda, found)


@pytest.mark.gpu
def test_a_failed_lock_leaves_no_error_behind():
    from padcollate.device.cuda import _unlock

    _unlock(torch.device("cuda", 0), torch.zeros(9).data_ptr())
    assert torch.ones(2, device="cuda").sum() == 2


@pytest.mark.parametrize(
    ("wrap", "size"),
    [
        (lambda loader: pc.prefetch(loader, "cuda"), 1),
        (lambda loader: pc.prefetch(iter(loader), "cuda"), 1),
        (lambda loader: pc.accumulate(pc.prefetch(loader, "cuda"), 3), 3),
        (lambda loader: pc.prefetch(pc.accumulate(loader, 3), "cuda"), 3),
    ],
)
def test_a_loaders_own_state_does_not_count_what_was_read_ahead(cuda, wrap, size):
    def new():
        return pc.make_loader(range(20), list, batch_size=2, shuffle=True)

    whole, loader = list(new()), new()
    for step, _ in enumerate(wrap(loader), 1):
        resumed = new()
        resumed.load_state_dict(loader.state_dict())
        resumed.set_epoch(0)
        assert list(resumed) == whole[step * size :]
    assert (step, loader.epoch) == (-(-10 // size), 1)


def test_a_peek_through_prefetch_uses_up_no_epoch(cuda):
    loader = pc.make_loader(range(20), list, batch_size=2, shuffle=True)
    assert next(iter(pc.prefetch(loader, "cuda"))) == next(iter(loader))
    assert loader.epoch == 0
