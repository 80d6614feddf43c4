import copy
import io
import pickle

import pytest
import torch
from torch.nn.utils.rnn import unpack_sequence
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

import padcollate as pc
from tests.oracles import lists
from tests.processes import python

SAMPLES = [torch.arange(2.0 * n).reshape(2, n) for n in (3, 1, 2)]
BATCHES = {
    "padded": lambda: pc.Pad(dim=-1, side="left")(SAMPLES),
    "ragged": lambda: pc.Ragged(dim=1)(SAMPLES),
    "images": lambda: pc.Pad(dim=(1, 0))(SAMPLES),
    "packed": lambda: pc.PackRows(4)([s[:, :1] for s in SAMPLES]),
}


def saved(batch):
    file = io.BytesIO()
    torch.save(batch, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


MOVES = {
    "pickle": lambda batch: pickle.loads(pickle.dumps(batch)),
    "deepcopy": copy.deepcopy,
    "to": lambda batch: batch.to("cpu", non_blocking=True),
    "tree_map": lambda batch: tree_map(torch.clone, batch),
    "rebuilt": lambda batch: type(batch)(*batch),
    "_replace": lambda batch: batch._replace(lengths=batch.lengths),
    "torch.save": saved,
    "ddp": lambda batch: torch.distributed.utils._recursive_to(batch, torch.device("cpu"), False)[
        0
    ],
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("kind", BATCHES)
def test_the_axis_and_side_survive(kind, move):
    batch = BATCHES[kind]()
    moved = MOVES[move](batch)
    assert type(moved) is type(batch)
    assert lists(moved.unbind()) == lists(batch.unbind())


def test_a_saved_batch_loads_once_padcollate_is_imported(tmp_path):
    torch.save(BATCHES["padded"](), tmp_path / "batch.pt")
    code = "import torch, padcollate; print(torch.load('batch.pt', weights_only=True).mask()[1])"
    assert python("-c", code, cwd=tmp_path).stdout.strip() == "tensor([False, False,  True])"


@pytest.mark.parametrize("kind", BATCHES)
def test_a_cast_leaves_the_integers_alone(kind):
    data, *integers = BATCHES[kind]().to(torch.float16)
    assert (data.dtype, {part.dtype for part in integers}) == (torch.float16, {torch.int64})
    assert {part.device.type for part in BATCHES[kind]().to("meta", torch.float16)} == {"meta"}


def test_conversions_keep_the_samples():
    padded, ragged = BATCHES["padded"](), BATCHES["ragged"]()
    assert lists(padded.to_ragged()) == lists(ragged)
    assert lists(ragged.to_padded(side="left")) == lists(padded)
    assert lists(unpack_sequence(padded.to_packed())) == lists(s.T for s in SAMPLES)
    assert lists(ragged.to_nested().unbind()) == lists(SAMPLES)
    assert ragged.to_nested().layout is torch.jagged


@pytest.mark.parametrize(
    "misuse",
    [
        lambda batch: batch.shape,
        lambda batch: batch.cuda(),
        lambda batch: batch * 2,
        lambda batch: batch[:, 0],
        torch.relu,
        torch.nn.Linear(3, 3),
        torch.nn.Conv1d(2, 2, 1),
    ],
)
def test_using_a_result_as_a_tensor_says_what_to_do(misuse):
    with pytest.raises((TypeError, AttributeError), match=r"batch\.data.*unpack"):
        misuse(BATCHES["padded"]())


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_pinning_and_moving_to_a_gpu_keep_the_layout(workers):
    rule = pc.Pad(dim=-1, side="left")
    (batch,) = DataLoader(SAMPLES, 3, num_workers=workers, pin_memory=True, collate_fn=rule)
    assert all(part.is_pinned() for part in batch)
    moved = batch.to("cuda", non_blocking=True)
    assert moved.mask().is_cuda
    assert lists(moved.unbind()) == lists(SAMPLES)
    assert lists(rule([sample.cuda() for sample in SAMPLES]).unbind()) == lists(SAMPLES)


@pytest.mark.parametrize("kind", BATCHES)
def test_torchs_pinning_walk_rebuilds_the_same_type(kind, monkeypatch):
    # Without CUDA nothing can be pinned, but the walk over the container is torch's own.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor + 0)
    batch = BATCHES[kind]()
    pinned = torch.utils.data._utils.pin_memory.pin_memory({"x": batch})["x"]
    assert type(pinned) is type(batch)
    assert all(a is not b and torch.equal(a, b) for a, b in zip(pinned, batch))


class Mine(pc.PaddedBatch):
    def total(self):
        return self.data.sum()


@pytest.mark.parametrize("layout", [{}, {"dim": -1, "side": "left"}])
def test_a_subclass_pickles_as_itself(layout):
    batch = Mine(torch.ones(2, 1, 3), torch.tensor([1, 1]), **layout)
    batch.note = "kept"
    again = pickle.loads(pickle.dumps(batch))
    assert (type(again), again.note, again.total()) == (type(batch), "kept", 6)
    assert (again.axes, again.side) == (((1,), "left") if layout else ((0,), "right"))


class Pooling(torch.nn.Module):
    def forward(self, batch):
        return batch.pool("sum")


@pytest.mark.parametrize("kind", ["padded", "ragged"])
@pytest.mark.integration
def test_an_exported_program_that_takes_a_batch_is_saved_and_loaded(kind, tmp_path):
    batch = BATCHES[kind]()
    torch.export.save(torch.export.export(Pooling(), (batch,)), tmp_path / "model.pt2")
    torch.save(batch, tmp_path / "batch.pt")
    code = """
import padcollate, torch
batch = torch.load("batch.pt", weights_only=True)
print(torch.export.load("model.pt2").module()(batch).tolist())
"""
    assert python("-c", code, cwd=tmp_path).stdout.strip() == str(
        [s.sum(1).tolist() for s in SAMPLES]
    )


def test_the_layout_of_a_batch_cannot_be_changed():
    batch = pc.Pad(side="left")([[1, 2], [3]])
    with pytest.raises(AttributeError, match="read-only"):
        batch.side = "right"
    assert (batch.axes, batch.side) == ((0,), "left")
