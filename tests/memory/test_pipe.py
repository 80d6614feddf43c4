"""A worker writes no more to the loader's pipe than it would for torch's own batches."""

import io
import os
import pickle
import sys
from multiprocessing import connection
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import padcollate as pc
from padcollate.memory import segment
from tests.memory import marked
from tests.memory.marked import descriptors, mappings, soon
from tests.memory.test_workers import few_descriptors, report_no_room, starve
from tests.oracles import outline


def turn_reuse_off(worker):
    os.environ["PADCOLLATE_REUSE_MEMORY"] = "0"


def as_another_system(worker):
    """macOS has neither reuse nor /dev/shm, and torch shares memory there by name."""
    sys.platform, segment._libc, segment.SHARED_FOLDER = "darwin", None, "/no such folder"
    torch.multiprocessing.set_sharing_strategy("file_system")


ROUTES = {"reused": None, "off": turn_reuse_off, "other system": as_another_system}


def loader(samples, collate, start=None, **options):
    options = {"num_workers": 1, "timeout": 60, "worker_init_fn": start, **options}
    return DataLoader(samples, 8, collate_fn=collate, **options)


def fields(count, size):
    return [{f"f{key}": torch.full((size,), i + key) for key in range(count)} for i in range(24)]


def received(batches):
    """The batches, and the size of the longest message in which one came."""
    sizes, receive = [], connection.Connection.recv_bytes

    def measured(self, *arguments):
        message = receive(self, *arguments)
        sizes.append(len(message))
        return message

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(connection.Connection, "recv_bytes", measured)
        return list(batches), max(sizes)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("count", "size"),
    [(1, 1), (1, 2), (40, 1), (3, 256), (150, 2), (40, 600), (5, 8192), (2, 9000)],
)
@pytest.mark.fork
@pytest.mark.integration
def test_the_drop_in_writes_about_as_little_as_torch(route, count, size):
    samples = fields(count, size)[:8]
    found, ours = received(loader(samples, pc.default_collate, ROUTES[route]))
    wanted, theirs = received(loader(samples, default_collate, ROUTES[route]))
    assert ours <= 1.5 * theirs
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def field_by_field(samples):
    return {key: pc.Pad()([sample[key] for sample in samples]) for key in samples[0]}


def sample_by_sample(samples):
    return [pc.Stack()([sample])["f0"] for sample in samples]


def detached(samples):
    return [part.detach() for part in pc.Pad()([sample["f0"] for sample in samples])]


def sparse_rows(samples):
    return pc.Sparse()([sample["f0"].to_sparse() for sample in samples])


COLLATES = {
    "Pad": pc.Pad(),
    "Ragged": pc.Ragged(),
    "PackRows": pc.PackRows(256),
    "PackSequence": pc.PackSequence(),
    "Keep": pc.Collate(dict.fromkeys(["f0", "f1", "f2"], "keep")),
    "Maybe": pc.Maybe(pc.Pad()),
    "a rule that calls a rule": pc.Collate({"f0": lambda values: pc.Pad()(values)}),
    "field by field": field_by_field,
    "sample by sample": sample_by_sample,
    "detached": detached,
    "sparse": sparse_rows,
}


@pytest.mark.parametrize("route", ["reused", "off"])
@pytest.mark.parametrize("name", COLLATES)
@pytest.mark.fork
@pytest.mark.integration
def test_every_rule_writes_about_as_little_as_torch_would_for_its_tensors(name, route):
    samples, collate = fields(3, 256)[:8], COLLATES[name]
    wanted = [collate(samples)]
    found, ours = received(loader(samples, collate, ROUTES[route]))
    _, theirs = received(DataLoader(wanted, None, num_workers=1, collate_fn=lambda batch: batch))
    assert ours <= 1.5 * theirs
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.linux
def test_a_kept_label_holds_no_shared_memory_or_descriptor(route):
    def shared():
        return len(mappings(kinds=("/dev/shm", marked.COPIES)))

    before = descriptors(), shared()
    labels = [batch["f0"] for batch in loader(fields(3, 256) * 20, pc.Stack(), ROUTES[route])]
    assert len(labels) == 60 and not any(label.is_shared() for label in labels)
    assert {label.untyped_storage().nbytes() for label in labels} == {8 * 256 * 8}
    assert soon(lambda: descriptors() <= before[0] + 1 and shared() <= before[1])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.fork
def test_a_copy_keeps_every_dtype_shape_and_late_change(route):
    def collate(samples):
        batch = pc.Keep()(samples)
        del batch[1]
        batch[0].requires_grad_()
        batch[1].add_(1)
        batch[2].resize_(500).fill_(3)
        return batch

    def samples():
        return [
            torch.randn(300, generator=torch.Generator().manual_seed(0)),
            torch.ones(7),
            torch.arange(3, dtype=torch.uint8),
            torch.ones(5, dtype=torch.float64),
            torch.tensor(True),
            torch.ones(0, 2).bfloat16(),
            torch.tensor([1j, 2]).conj(),
            torch.arange(6).view(2, 3).T,
        ]

    (found,) = loader(samples(), collate, ROUTES[route])
    assert outline(found) == outline(collate(samples()))
    assert [tensor.requires_grad for tensor in found] == [True] + [False] * 6


@pytest.mark.parametrize("reuse", ["1", "0"])
@pytest.mark.parametrize("fault", [starve, report_no_room, few_descriptors])
@pytest.mark.fork
@pytest.mark.linux
def test_small_batches_arrive_even_with_no_shared_memory_to_be_had(fault, reuse, monkeypatch):
    monkeypatch.setenv("PADCOLLATE_REUSE_MEMORY", reuse)
    samples = fields(60, 256)
    found = list(loader(samples, field_by_field, fault))
    torch.testing.assert_close(found[-1], field_by_field(samples[-8:]), rtol=0, atol=0)


class KeepingPartOfTheLast:
    """It goes on changing, and then drops, a field that it did not return."""

    kept = None

    def __call__(self, samples):
        if self.kept is not None:
            self.kept[0].resize_(3)
        batch = pc.default_collate(samples)
        self.kept = batch["f0"], batch["f1"][0]
        return batch["f2"]


@pytest.mark.parametrize("route", ["reused", "off"])
def test_a_field_that_a_wrapper_holds_back_does_not_affect_those_that_it_sends(route):
    samples = fields(3, 256)[:8]
    wanted = default_collate(samples)["f2"]
    batches = loader(samples * 200, KeepingPartOfTheLast(), ROUTES[route], prefetch_factor=8)
    assert sum(torch.equal(batch, wanted) for batch in batches) == 200


class Nested:
    """It pickles its tensor with a queue's pickler of its own."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __reduce__(self):
        return pickle.loads, (bytes(ForkingPickler.dumps(self.tensor)),)


def with_a_pickler_inside(samples):
    batch = pc.Stack()(samples)
    return batch["f0"], Nested(batch["f1"]), batch["f2"]


def after_an_unfinished_message(samples):
    batch = pc.Stack()(samples)
    unfinished = ForkingPickler(io.BytesIO())
    unfinished.dump(batch["f0"])
    return pickle.loads(ForkingPickler.dumps(tuple(batch.values())))


@pytest.mark.parametrize("route", ["reused", "off"])
@pytest.mark.parametrize("collate", [with_a_pickler_inside, after_an_unfinished_message])
def test_two_picklers_at_once_keep_their_tensors_apart(collate, route):
    samples = fields(3, 256)
    wanted = [list(batch.values()) for batch in DataLoader(samples, 8)]
    found = [list(batch) for batch in loader(samples, collate, ROUTES[route])]
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
