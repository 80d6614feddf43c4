"""Shared memory is reused, and a batch never changes in the user's hands."""

import copy
import io
import multiprocessing
import os
import pickle
import signal
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import padcollate as pc
from padcollate.memory import pool
from tests.memory.marked import LARGE, MEDIUM, Marked, buffer_of, is_intact, loader, mappings, soon
from tests.oracles import lists, loading_error

pytestmark = pytest.mark.linux


def buffers_used(batches, pick=lambda batch: batch):
    used = set()
    for number, batch in enumerate(batches):
        assert is_intact(pick(batch), number)
        used.add(buffer_of(pick(batch)))
    return len(used)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_few_buffers_carry_every_batch(method):
    assert buffers_used(loader(Marked(60), multiprocessing_context=method)) <= 5


@pytest.mark.parametrize(
    ("collate", "pick"),
    [
        (pc.default_collate, lambda batch: batch),
        (pc.Pad(), lambda batch: batch.data),
        (pc.Bucket([LARGE]), lambda batch: batch.data),
        (pc.Ragged(), lambda batch: batch.values),
        (pc.PackRows(LARGE), lambda batch: batch.data),
        (pc.Maybe(pc.Pad()), lambda batch: batch.data.data),
        (lambda samples: pc.Each(pc.Pad())([[s] for s in samples]), lambda batch: batch[0].data),
        (lambda samples: pc.Keep()([torch.stack(samples)]), lambda batch: batch[0]),
        (lambda samples: pc.Stack()(samples)[:, None, 5:].transpose(1, 2), lambda batch: batch),
    ],
)
@pytest.mark.integration
@pytest.mark.fork
def test_every_rule_and_a_wrappers_view_reuse_memory(collate, pick):
    assert buffers_used(loader(Marked(30), collate), pick) <= 5


@pytest.mark.fork
def test_the_environment_turns_it_off(monkeypatch):
    monkeypatch.setenv("PADCOLLATE_REUSE_MEMORY", "0")
    before = set(mappings())
    for number, batch in enumerate(loader(Marked(8, (LARGE, MEDIUM)))):
        assert is_intact(batch, number)
        assert set(mappings()) <= before


def saved_for_backward(batch):
    weight = torch.ones(batch.shape, requires_grad=True)
    loss = (batch * weight).sum()
    return lambda: torch.autograd.grad(loss, weight)[0]


def array_of_a_moved_storage(batch):
    array = batch.numpy()
    batch.untyped_storage()._share_fd_cpu_()
    return lambda: array


HOLDERS = {
    "batch": lambda batch: lambda: batch,
    "view": lambda batch: batch[:, -1].clone,
    "array": lambda batch: batch.numpy().copy,
    "saved for backward": saved_for_backward,
    "storage": lambda batch: lambda s=batch.untyped_storage(): torch.empty(0).set_(s),  # noqa: B008
    "dlpack": lambda batch: torch.from_dlpack(batch).clone,
    "parameter": lambda batch: torch.nn.Parameter(batch).clone,
    "array of a moved storage": array_of_a_moved_storage,
}


@pytest.mark.parametrize(("holder", "size"), [*[(h, LARGE) for h in HOLDERS], ("view", MEDIUM)])
@pytest.mark.fork
def test_what_is_kept_outlasts_batches_epochs_and_the_loader(holder, size):
    batches, kept = loader(Marked(30, (size,)), num_workers=2, persistent_workers=True), []
    for _ in range(3):
        kept += [(n, HOLDERS[holder](batch)) for n, batch in enumerate(batches) if n % 7 == 1]
    del batches
    assert [is_intact(read(), number) for number, read in kept] == [True] * 15


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.fork
def test_a_break_or_an_exception_harms_no_batch(persistent):
    batches, kept = loader(Marked(40), persistent_workers=persistent), []
    for stop in range(8):
        try:
            for number, batch in enumerate(batches):
                if number == stop:
                    kept.append(batch)
                    if stop % 2:
                        break
                    raise KeyError
        except KeyError:
            pass
    assert buffers_used(batches) <= 5
    assert [is_intact(batch, number) for number, batch in enumerate(kept)] == [True] * 8


def test_a_killed_worker_is_an_error_and_leaves_only_what_is_kept():
    before = set(mappings())
    batches = iter(loader(Marked(100)))
    kept = [batch for number, batch in zip(range(20), batches) if number == 17]
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        os.kill(batches._workers[0].pid, signal.SIGKILL)
        list(batches)
    assert soon(lambda: set(mappings()) - before == {buffer_of(kept[0])})
    assert is_intact(kept[0], 17)


def test_two_loaders_at_once_keep_their_batches_apart():
    pairs = zip(loader(Marked(40), num_workers=2), loader(Marked(40, first=1000), num_workers=2))
    previous = None
    for number, (first, second) in enumerate(pairs):
        assert is_intact(first, number) and is_intact(second, number, 1000)
        assert previous is None or is_intact(previous, number - 1)
        previous = first
    assert number == 39


def check_later(batch, number, go):
    go.wait(60)
    os._exit(0 if is_intact(batch, number) else 1)


@pytest.mark.fork
def test_a_batch_that_is_alive_at_a_fork_is_never_reused():
    go, child = multiprocessing.Event(), None
    for number, batch in enumerate(loader(Marked(40))):
        if number == 10:
            child = multiprocessing.Process(target=check_later, args=(batch, number, go))
            child.start()  # which drops the arguments
    go.set()
    child.join(60)
    assert child.exitcode == 0


@pytest.mark.fork
def test_a_child_that_drops_an_inherited_batch_does_not_release_it():
    batches = iter(loader(Marked(40)))
    kept = [next(batches)]
    child = multiprocessing.Process(target=kept.clear)
    child.start()
    child.join(60)
    assert sum(1 for _ in batches) == 39
    assert is_intact(kept[0], 0)


@pytest.mark.fork
def test_a_forked_child_maps_only_the_batches_that_it_inherits():
    before = set(mappings())
    batches = iter(loader(Marked(40)))
    for _ in range(20):
        batch = next(batches)
    wanted = {buffer_of(batch)}
    child = multiprocessing.Process(target=lambda: os._exit(set(mappings()) - before != wanted))
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert len(set(mappings()) - before) > 1


def check_all(queue, count, ended):
    torch.set_num_threads(1)
    kept = [queue.get(timeout=60) for _ in range(count)]
    assert ended.wait(60)
    assert all(is_intact(batch, number) for number, batch in kept)


@pytest.mark.parametrize("size", [LARGE, MEDIUM])
@pytest.mark.parametrize("sender", ["training process", "worker"])
@pytest.mark.fork
def test_a_batch_sent_on_to_another_process_stays_whole(sender, size):
    # Not a last item in the queue, which could overtake the worker's last batch.
    queue, ended = multiprocessing.Queue(), multiprocessing.Event()
    other = multiprocessing.Process(target=check_all, args=(queue, 15, ended), daemon=True)
    other.start()

    def collate(samples):
        batch, number = pc.Stack()(samples), int(samples[0][0]) // 2
        if sender == "worker" and number % 2:
            queue.put((number, batch))
        return batch

    batches = loader(Marked(30, (size,)), collate, persistent_workers=True)
    for number, batch in enumerate(batches):
        assert is_intact(batch, number)
        if sender != "worker" and number % 2:
            queue.put((number, batch))
    ended.set()
    other.join(60)
    assert other.exitcode == 0


def add_in_place(queue, replies):
    torch.set_num_threads(1)
    for batch in iter(queue.get, None):
        batch[0, 0] += 7
        replies.put(True)


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
@pytest.mark.fork
def test_a_batch_that_is_shared_or_sent_on_stays_in_its_memory(strategy, monkeypatch):
    monkeypatch.setattr(torch.multiprocessing, "_sharing_strategy", strategy)
    queue, replies = multiprocessing.Queue(), multiprocessing.Queue()
    other = multiprocessing.Process(target=add_in_place, args=(queue, replies), daemon=True)
    other.start()
    for number, batch in enumerate(loader(Marked(6))):
        address = batch.data_ptr()
        queue.put(batch.share_memory_())
        assert replies.get(timeout=60)
        assert (batch.data_ptr(), batch[0, 0]) == (address, 2 * number + 7)
    queue.put(None)
    other.join(60)


def test_with_few_descriptors_batches_are_kept_and_sent_without_them():
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    before = max(map(int, os.listdir("/proc/self/fd"))) + 1
    resource.setrlimit(resource.RLIMIT_NOFILE, (4 * before + 40, limits[1]))
    try:
        kept = list(loader(Marked(4 * before + 40)))
        sent = pickle.loads(ForkingPickler.dumps(kept[-1]))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert all(is_intact(batch, number) for number, batch in enumerate(kept))
    assert torch.equal(sent, kept[-1])


@pytest.mark.parametrize("size", [LARGE, MEDIUM])
@pytest.mark.integration
def test_a_compiled_function_can_read_a_loader(size):
    def total(batches):
        return sum(batch[:, 0].sum() for batch in batches)

    assert torch.compile(total, backend="eager")(loader(Marked(4, (size,)))) == sum(range(8))


@pytest.mark.fork
def test_outputs_that_a_wrapper_drops_are_reused():
    def collate(samples):
        pc.Pad()(samples)
        return pc.Stack()(samples)[:, :9] * 1, len(mappings()) - before

    before = len(mappings())
    found = list(loader(Marked(40), collate))
    assert all(is_intact(batch, number) for number, (batch, _) in enumerate(found))
    assert found[-1][1] <= 1


@pytest.mark.parametrize("size", [LARGE, MEDIUM])
@pytest.mark.fork
def test_outputs_that_a_wrapper_keeps_and_sends_again_stay_whole(size):
    cache = {}

    def collate(samples):
        number = int(samples[0][0]) // 2
        batch = cache.setdefault(number, pc.Stack()(samples))
        return batch, cache[number // 2]

    batches = loader(Marked(24, (size,)), collate, persistent_workers=True)
    for _ in range(3):
        found = [is_intact(a, n) and is_intact(b, n // 2) for n, (a, b) in enumerate(batches)]
        assert found == [True] * 24


@pytest.mark.fork
def test_a_fork_in_the_worker_keeps_its_output():
    state = {}

    def collate(samples):
        batch, number = pc.Stack()(samples), int(samples[0][0]) // 2
        if number == 3:
            wait, state["go"] = os.pipe()
            state["child"] = os.fork()
            if not state["child"]:
                pc.Stack()([sample + 1 for sample in samples])
                os.read(wait, 1)
                os._exit(0 if is_intact(batch, 3) else 1)
        if number == 29:
            os.write(state["go"], b"!")
            return batch, os.waitpid(state["child"], 0)[1]
        return batch, 0

    found = [(is_intact(b, n), status) for n, (b, status) in enumerate(loader(Marked(30), collate))]
    assert found == [(True, 0)] * 30


def saved(batch):
    file = io.BytesIO()
    torch.save(batch, file)
    return file.getvalue()


@pytest.mark.parametrize("size", [LARGE, MEDIUM])
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint16][: 1 + (torch.__version__ >= "2.6")])
@pytest.mark.fork
def test_saving_a_batch_on_either_side_stores_its_values_and_no_more(size, dtype):
    def collate(samples):
        batch = pc.Stack(dtype=dtype)([sample.repeat(2) for sample in samples])
        return batch, saved(batch), copy.deepcopy(batch), pickle.dumps(batch.float())

    found = list(loader(Marked(6, (size, size * 3 // 4)), collate))
    for number, (batch, there, copied, pickled) in enumerate(found):
        for file in (there, saved(batch)):
            assert len(file) < batch.nbytes + 4096
            assert is_intact(torch.load(io.BytesIO(file), weights_only=True).float(), number)
        assert is_intact(copied.float(), number) and is_intact(pickle.loads(pickled), number)


@pytest.mark.fork
def test_a_wrapper_can_change_and_share_its_output_in_place():
    def collate(samples):
        batch = pc.Stack()(samples).add_(500)
        return (batch.share_memory_() if samples[0][0] % 4 else batch).add_(500)

    found = [is_intact(batch, n, 1000) for n, batch in enumerate(loader(Marked(12), collate))]
    assert found == [True] * 12


def test_sizes_may_grow_and_shrink():
    sizes = (LARGE, 5, 9 * LARGE, MEDIUM, LARGE + 1, 3 * LARGE, 0, 2 * MEDIUM)
    kept = []
    for number, batch in enumerate(loader(Marked(64, sizes), num_workers=3)):
        assert batch.shape == (2, sizes[number % 8])
        assert not batch.numel() or is_intact(batch, number)
        kept += [(batch, number)] if number % 5 == 0 and batch.numel() else []
    assert all(is_intact(*pair) for pair in kept)


def test_a_medium_batch_arrives_as_an_ordinary_tensor():
    batches = iter(loader(Marked(4, (MEDIUM,))))
    batch = next(batches)
    assert (type(batch), batch.is_shared(), is_intact(batch.clone(), 0)) == (
        torch.Tensor,
        False,
        True,
    )
    assert batch.resize_(LARGE).shape == (LARGE,)


@pytest.mark.fork
def test_received_batches_can_be_another_loaders_samples():
    batches = list(loader(Marked(6)))
    again = [batch for pair in loader(batches, pc.Keep()) for batch in pair]
    assert lists(again) == lists(batches)


@pytest.mark.fork
def test_a_ticket_cannot_be_used_twice():
    batches = iter(loader(Marked(9), lambda s: bytes(ForkingPickler.dumps(pc.Stack()(s)))))
    first, second = next(batches), next(batches)
    assert is_intact(pickle.loads(first), 0)
    with pytest.raises(pc.CollateError, match="only once"):
        pickle.loads(first)
    list(batches)
    with pytest.raises(pc.CollateError, match="ended before the batch was received"):
        pickle.loads(second)


@pytest.mark.parametrize(
    "value", [torch.ones(2, 2).to_mkldnn(), pickle.PickleBuffer(b"ab")], ids=["mkldnn", "buffer"]
)
@pytest.mark.fork
def test_what_a_queue_cannot_send_is_an_error_not_a_hang(value):
    assert "cannot send it" in loading_error(loader([value] * 2, pc.Keep(), timeout=20))


@pytest.mark.parametrize(
    ("tensor", "size"),
    [
        (torch.ones(1).expand(10**7), 4),
        (torch.arange(2000.0)[1000:].unfold(0, 400, 1), 4000),
        (torch.tensor([1j, 2]).expand(10**5, 2).conj(), 16),
        (torch.full((10**5,), 1j).share_memory_().conj(), 800_000),
    ],
)
@pytest.mark.fork
def test_a_kept_view_is_sent_at_the_size_of_its_entries(tensor, size):
    ((found,),) = loader([tensor], pc.Keep())
    assert torch.equal(found, tensor)
    assert found.untyped_storage().nbytes() == size


def soon_idle(worker):
    pool._IDLE_SECONDS, pool._PAUSED_SECONDS = 0.3, 1.5


def buffers_of(batches):
    return set().union(*(mappings(worker.pid) for worker in batches._workers))


@pytest.mark.fork
def test_idle_workers_free_their_buffers_and_the_next_epoch_is_whole():
    before = set(mappings())
    options = {"num_workers": 2, "persistent_workers": True, "worker_init_fn": soon_idle}
    batches = loader(Marked(24, (LARGE, LARGE, MEDIUM, MEDIUM)), **options)
    for _ in range(2):
        kept = [batch for n, batch in enumerate(batches) if is_intact(batch, n) and n == 21]
        assert soon(lambda: buffers_of(batches._iterator) <= {*before, buffer_of(kept[0])})  # noqa: B023
        assert soon(lambda: set(mappings()) <= {*before, buffer_of(kept[0])})  # noqa: B023
        assert is_intact(kept[0], 21)


@pytest.mark.fork
def test_a_paused_worker_frees_its_spares_and_keeps_its_unread_batches():
    before = set(mappings())
    batches = iter(loader(Marked(20), worker_init_fn=soon_idle))
    burst = [next(batches) for _ in range(3)]
    assert soon(lambda: len(buffers_of(batches) - before) == 5)
    del burst
    assert soon(lambda: len(buffers_of(batches) - before) == 2)
    assert [is_intact(batch, n) for n, batch in enumerate(batches, 3)] == [True] * 17


def test_an_epoch_that_follows_at_once_starts_in_the_last_ones_buffers():
    batches = loader(Marked(20), persistent_workers=True)
    first = set(map(buffer_of, batches))
    assert buffer_of(next(iter(batches))) in first
