"""A stream's loader counts epochs, and resumes with any workers and limits."""

import copy
import itertools
import json
import pickle
import random

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils.pin_memory import pin_memory

import padcollate as pc
from padcollate.loading.streaming.workers import BatchServer
from tests.oracles import loading_error, paste
from tests.release import objects, test_stored

ROWS = [[index] * (1 + index * 7 % 23) for index in range(300)]
FILES = [ROWS[:90], ROWS[90:91], [], ROWS[91:200], ROWS[200:]]
EVERY = list(range(300))


class Plain(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class SplitsItself(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return iter(ROWS[info.id :: info.num_workers] if info else ROWS)


class Reshuffled(IterableDataset):
    def __iter__(self):
        return iter(random.sample(ROWS, len(ROWS)))


def table(shards=5):
    return datasets.Dataset.from_dict({"x": ROWS}).to_iterable_dataset(num_shards=shards)


def row_of(sample):
    return sample["x"] if isinstance(sample, dict) else sample


def length(sample):
    return len(row_of(sample))


def numbers(samples):
    return [row_of(sample)[0] for sample in samples]


def bucketed(source, budget=90, **options):
    return pc.BucketStream(source, length, budget=budget, **{"buffer_size": 40, **options})


LOADERS = {
    "files": lambda **o: pc.make_loader(bucketed(FILES, reader=iter), numbers, **o),
    "list": lambda **o: pc.make_loader(bucketed(ROWS), numbers, **o),
    "table": lambda **o: pc.make_loader(bucketed(table().shuffle(1, buffer_size=9)), numbers, **o),
    "own": lambda **o: pc.make_loader(bucketed(SplitsItself(), shard=False), numbers, **o),
    "plain": lambda **o: pc.make_loader(Reshuffled(), numbers, batch_size=7, **o),
    "packed": lambda **o: pc.make_loader(pc.PackingStream(ROWS, len, 99), numbers, **o),
}


def flat(batches):
    return sorted(number for batch in batches for number in batch)


def as_json(state):
    return json.loads(json.dumps(state, allow_nan=False))


def resumed(loader, state):
    loader.load_state_dict(as_json(state))
    return loader


def taken(loader, steps):
    """The next batches, and the state after them."""
    batches = iter(loader)
    return list(itertools.islice(batches, steps)), loader.state_dict()


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.fork)])
def test_the_same_batches_follow_a_state_and_so_does_the_next_epoch(name, workers):
    loader = LOADERS[name](num_workers=workers)
    assert isinstance(loader, pc.Loader)
    steps = [(batch, loader.state_dict()) for batch in loader]
    first, second = [batch for batch, _ in steps], list(loader)
    assert flat(first) == flat(second) == EVERY
    assert first != second
    # Workers are slow to start, so the first and last steps with those are tried for files alone.
    chosen = [*range(0, len(steps) - 2, 7), len(steps) - 2]
    if workers:
        chosen = [0, 7, len(steps) - 2] if name == "files" else [14]
    for step in chosen:
        again = resumed(LOADERS[name](num_workers=workers), steps[step][1])
        assert (again.epoch, again.state_dict()) == (0, as_json(steps[step][1]))
        assert list(again) == first[step + 1 :], step
    assert list(again) == second
    if not workers or name == "files":
        again = resumed(LOADERS[name](num_workers=workers), steps[-1][1])
        assert (again.epoch, list(again)) == (1, second)


@pytest.mark.fork
@pytest.mark.parametrize(
    ("name", "workers"),
    [
        *[(name, (3, 0, 2)) for name in ("files", "table", "own", "plain")],
        *[(name, (0, 3, 1)) for name in ("list", "table", "own", "packed")],
    ],
    ids=str,
)
def test_each_sample_comes_once_through_two_changes_of_workers(name, workers):
    first, state = taken(LOADERS[name](num_workers=workers[0]), 11)
    second, state = taken(resumed(LOADERS[name](num_workers=workers[1]), state), 9)
    last = resumed(LOADERS[name](num_workers=workers[2]), state)
    assert flat([*first, *second, *last]) == EVERY
    assert last.epoch == 1


def test_a_state_resumes_with_a_smaller_budget_and_buffer():
    first, state = taken(LOADERS["files"](), 11)
    smaller = pc.make_loader(bucketed(FILES, 40, reader=iter, buffer_size=9), list)
    rest = list(resumed(smaller, state))
    assert flat([*first, *map(numbers, rest)]) == EVERY
    assert all(len(batch) * max(map(len, batch)) <= 40 for batch in rest)


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"num_workers": 2, "persistent_workers": True}, marks=pytest.mark.fork)],
    ids=str,
)
def test_a_peek_uses_up_no_epoch_and_a_break_does(options):
    loader = LOADERS["files"](**options)
    epochs = [list(loader) for _ in range(4)]
    loader.set_epoch(0)
    state = loader.state_dict()
    assert next(iter(loader)) == next(iter(loader)) == epochs[0][0]
    assert loader.state_dict() == state
    with_peeks = [(batch, step == 3 and next(iter(loader))) for step, batch in enumerate(loader)]
    assert [batch for batch, _ in with_peeks] == epochs[0]
    taken(loader, 2)
    assert list(loader) == epochs[2]
    loader.dataset.set_epoch(1)
    assert (loader.epoch, list(loader)) == (1, epochs[1])
    assert list(pc.make_loader(loader.dataset, numbers, **options)) == epochs[2]


def test_set_epoch_keeps_a_states_position_only_for_its_own_epoch():
    loader = LOADERS["files"]()
    whole, following = list(loader), list(loader)
    loader.set_epoch(0)
    _, state = taken(loader, 5)
    for epoch, wanted in ((0, whole[5:]), (1, following)):
        again = resumed(LOADERS["files"](), state)
        again.set_epoch(epoch)
        assert list(again) == wanted


def test_the_rest_of_a_finished_epoch_is_empty_once():
    loader = LOADERS["files"]()
    *_, state = (loader.state_dict() for _ in loader)
    again = resumed(LOADERS["files"](), state)
    again.set_epoch(0)
    assert [list(again), list(again)] == [[], list(loader)]


def noisy(samples):
    return [random.random() for _ in samples]


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.fork)])
def test_the_collate_functions_draws_never_repeat_and_survive_a_resume(workers):
    def new():
        return pc.make_loader(bucketed(ROWS), noisy, num_workers=workers)

    loader = new()
    random.seed(0)
    steps = [(batch, loader.state_dict()) for batch in loader]
    assert random.random() == random.Random(0).random()
    batches = [batch for batch, _ in steps]
    assert len(set(flat([*batches, *loader, *new()]))) == 900
    assert list(resumed(new(), steps[20][1])) == batches[21:]


@pytest.mark.parametrize("dataset", [Plain(), SplitsItself()], ids=["plain", "splits itself"])
def test_a_plain_dataset_gives_each_sample_once_to_two_workers(dataset):
    assert flat(pc.make_loader(dataset, numbers, batch_size=7, num_workers=2)) == EVERY
    dropped = list(pc.make_loader(dataset, numbers, batch_size=7, drop_last=True))
    assert dropped == [EVERY[start : start + 7] for start in range(0, 294, 7)]


class ShufflesThenSplits(IterableDataset):
    def __init__(self, shuffled, draw):
        self.shuffled, self.draw = shuffled, draw

    def __iter__(self):
        info = get_worker_info()
        for file in self.shuffled()[info.id :: info.num_workers]:
            yield from ((number, float(self.draw())) for number in range(file, 300, 20))


@pytest.mark.fork
@pytest.mark.parametrize(
    ("shuffled", "draw"),
    [
        (lambda: random.sample(range(20), 20), random.random),
        (lambda: np.random.permutation(20), np.random.rand),
        (lambda: torch.randperm(20), lambda: torch.rand((), dtype=torch.float64)),
    ],
    ids=["random", "numpy", "torch"],
)
def test_workers_that_split_a_shuffled_list_agree_on_it_and_augment_apart(shuffled, draw):
    dataset = ShufflesThenSplits(shuffled, draw)
    loader = pc.make_loader(dataset, list, batch_size=7, num_workers=2, shard=False)
    first, second = flat(loader), flat(loader)
    assert [number for number, _ in first] == [number for number, _ in second] == EVERY
    assert len({noise for _, noise in first + second}) == 2 * 299


@pytest.mark.fork
@pytest.mark.parametrize(
    ("seed", "draw"),
    [
        (random.seed, random.random),
        (np.random.seed, np.random.rand),
        (torch.manual_seed, lambda: torch.rand(())),
    ],
    ids=["random", "numpy", "torch"],
)
def test_workers_may_split_a_source_by_a_sequence_that_they_seed(seed, draw):
    def source():
        seed(0)
        return (row for row in ROWS if int(2 * draw()) == get_worker_info().id)

    assert flat(pc.make_loader(bucketed(source, shard=False), numbers, num_workers=2)) == EVERY


class WithEpoch(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter([self.epoch] * 2)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.fork)])
def test_a_datasets_epoch_is_the_one_that_the_program_gave_it_or_else_the_loaders(workers):
    def new():
        return pc.make_loader(dataset, max, batch_size=1, num_workers=workers)

    dataset = WithEpoch()
    loader = new()
    assert [max(loader) for _ in range(3)] == [0, 1, 2]
    (loader := new()).set_epoch(7)
    assert [max(loader), max(loader)] == [7, 8]
    for epoch in (3, 4):
        dataset.set_epoch(epoch)
        assert next(iter(loader := new())) == max(loader) == epoch


def test_a_plain_table_changes_its_order_only_if_it_is_shuffled_and_not_for_evaluation():
    def is_stable(source, **options):
        loader = pc.make_loader(source, numbers, batch_size=50, **options)
        return list(loader) == list(loader)

    assert is_stable(table())
    assert is_stable(table().shuffle(0), shuffle=False)
    assert not is_stable(table().skip(9).shuffle(0))
    with pytest.warns(UserWarning, match=r"Call shuffle\(\) after skip"):
        assert is_stable(table().shuffle(0).skip(9))


class Span(IterableDataset):
    start, end = 0, 300

    def __iter__(self):
        return iter(ROWS[self.start : self.end])

    def __len__(self):
        return self.end - self.start


def halve(worker):
    dataset = get_worker_info().dataset
    dataset.start, dataset.end = 150 * worker, 150 * (worker + 1)


def test_a_dataset_that_worker_init_fn_splits_needs_shard_false():
    options = {"batch_size": 7, "num_workers": 2, "worker_init_fn": halve}
    with pytest.raises(ValueError, match="pass shard=False"):
        next(iter(pc.make_loader(Span(), numbers, **options)))
    assert flat(pc.make_loader(Span(), numbers, shard=False, **options)) == EVERY
    with pytest.raises(ValueError, match="two workers the same first samples"):
        next(iter(pc.make_loader(Span(), numbers, shard=False, batch_size=7, num_workers=2)))


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"drop_last": True}], ids=str)
def test_only_a_plain_dataset_with_a_length_gives_its_loader_one(options):
    loader = pc.make_loader(Span(), numbers, batch_size=7, **options)
    assert len(loader) == sum(1 for _ in loader)
    with pytest.raises(TypeError, match="no len"):
        len(LOADERS["files"]())


def test_shuffle_false_can_be_given_to_the_loader():
    stream = bucketed(FILES, reader=iter)
    loader = pc.make_loader(stream, numbers, shuffle=False)
    assert list(loader) == list(loader)
    assert pc.make_loader(stream).epoch == 0


def read(path):
    with open(path) as lines:
        yield from ({"x": json.loads(line), "path": str(path)} for line in lines)


def write(folder, files=FILES):
    folder.mkdir(exist_ok=True)
    for number, rows in enumerate(files):
        (folder / f"{number}.txt").write_text("".join(f"{row}\n" for row in rows))


def from_disk(folder, **options):
    return pc.make_loader(bucketed(folder.glob("*.txt"), reader=read), numbers, **options)


@pytest.mark.parametrize("workers", [0, 2])
def test_files_may_move_and_may_not_change(tmp_path, workers):
    write(tmp_path / "old")
    first, state = taken(from_disk(tmp_path / "old"), 11)
    folder = (tmp_path / "old").rename(tmp_path / "new")
    assert flat([*first, *resumed(from_disk(folder, num_workers=workers), state)]) == EVERY

    write(folder, [rows[::-1] for rows in FILES])
    loader = resumed(from_disk(folder, num_workers=workers), state)
    assert "other samples than when the state was saved" in loading_error(loader, ValueError)
    write(folder, [*FILES[:4], ROWS[199:]])
    with pytest.raises(ValueError, match=r"4\.txt.* has changed"):
        resumed(from_disk(folder), state)
    write(folder, [*FILES, []])
    with pytest.raises(ValueError, match="files was '5:"):
        resumed(from_disk(folder), state)


@pytest.mark.parametrize("order", [EVERY[::-1], EVERY[:50] + EVERY[:49:-1]], ids=["all", "later"])
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.fork)])
def test_a_source_in_another_order_is_an_error_also_with_other_workers(order, workers):
    _, state = taken(pc.make_loader(bucketed([[n] for n in EVERY]), numbers), 3)
    other = pc.make_loader(bucketed([[n] for n in order]), numbers, num_workers=workers)
    assert "other samples" in loading_error(resumed(other, state), ValueError)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda s: s.update(version=4), "upgrade"),
        (lambda s: s.pop("readers"), "not a stream loader's state"),
        (lambda s: s.update(readers=[[s["readers"][0][0][:-9]]]), "damaged"),
        (lambda s: s.update(readers=[]), "damaged"),
        (lambda s: s.update(turns=[7]), "damaged"),
        (lambda s: s.update(sources=[None]), "damaged"),
        (lambda s: s.update(epoch=-1), "epoch must be"),
        (lambda s: s["settings"].update(seed=3), "seed was 3 and is now 0"),
        (lambda s: s.clear() or s.update(pc.make_loader([1], batch_size=1).state_dict()), "not a"),
    ],
)
def test_a_bad_state_is_refused_and_leaves_the_loader_as_it_was(change, words):
    loader = LOADERS["files"]()
    _, state = taken(loader, 4)
    bad = copy.deepcopy(state)
    change(bad)
    with pytest.raises(ValueError, match=words):
        loader.load_state_dict(bad)
    assert loader.state_dict() == state


def test_a_pass_does_not_go_on_after_an_error_and_its_state_is_from_before_it():
    def collate(samples):
        if 150 in numbers(samples):
            raise KeyError("text")
        return numbers(samples)

    loader, first = pc.make_loader(bucketed(FILES, reader=iter), collate), []
    batches = iter(loader)
    with pytest.raises(KeyError):
        first.extend(batches)
    with pytest.raises(RuntimeError, match="cannot go on"):
        next(batches)
    assert flat([*first, *resumed(LOADERS["files"](), loader.state_dict())]) == EVERY


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.fork)])
def test_a_stop_iteration_in_collate_does_not_end_the_epoch(workers):
    loader = pc.make_loader(bucketed(ROWS), lambda _: next(iter([])), num_workers=workers)
    with pytest.raises(RuntimeError, match="raised StopIteration"):
        list(loader)


def test_accumulate_weighs_every_sample_the_same_and_its_state_counts_whole_steps():
    loader = LOADERS["files"]()
    steps = [(step, loader.state_dict()) for step in pc.accumulate(loader, 3)]
    weights = [weight / len(batch) for step, _ in steps for batch, weight in step]
    assert weights == pytest.approx([1 / (3 * loader.stats().mean_batch_size)] * len(weights))
    assert sum(weight for step, _ in steps for _, weight in step) == pytest.approx(len(steps), 0.2)
    rest = [batch for step, _ in steps[4:] for batch, _ in step]
    assert list(resumed(LOADERS["files"](), steps[3][1])) == rest
    assert steps[-1][1]["epoch"] == 0


def test_a_loader_can_be_copied_in_the_middle_of_a_pass():
    loader = LOADERS["list"]()
    taken(loader, 3)
    assert flat(pickle.loads(pickle.dumps(loader))) == EVERY


def test_a_state_is_the_same_if_replies_have_passed_through_torchs_pinning(monkeypatch):
    def states():
        torch.manual_seed(0)
        loader = pc.make_loader(pc.PackingStream(FILES, len, 50, reader=iter, split=True), flat)
        return [loader.state_dict() for _ in loader]

    wanted, answer = states(), BatchServer.__getitems__
    monkeypatch.setattr(BatchServer, "__getitems__", lambda *given: pin_memory(answer(*given)))
    assert states() == wanted


@pytest.mark.fork
@pytest.mark.parametrize(
    "saved",
    test_stored.unpickled("0.3.0/stream-checkpoints.pkl"),
    ids=lambda saved: f"{saved['stream']}-{saved['workers']}",
)
def test_a_stateful_data_loaders_checkpoint_from_an_earlier_release_finishes_its_epoch(saved):
    def new(state, workers=saved["workers"]):
        loader = pc.make_loader(objects.STREAMS[saved["stream"]](), list, num_workers=workers)
        loader.load_state_dict(state)
        return loader

    assert list(new(pickle.loads(saved["state"]))) == saved["rest"]
    first, state = taken(new(pickle.loads(saved["state"])), 2)
    if saved["stream"] != "packing" and state["readers"]:  # that is one of two ranks
        rest = [*first, *new(state, 1)]
        tokens = [sorted(flat(b) if isinstance(b[0], list) else b) for b in rest]
        wanted = [sorted(flat(b) if isinstance(b[0], list) else b) for b in saved["rest"]]
        assert flat(tokens) == flat(wanted)
    with pytest.raises(ValueError, match="workers was"):
        list(new(pickle.loads(saved["state"]), 3))


@pytest.mark.parametrize("case", test_stored.cases("*/stream-states-*.json"))
def test_a_streams_own_state_from_any_release_finishes_its_epoch(case):
    loader = pc.make_loader(paste(case["stream"], Resumable=objects.Resumable), list)
    assert list(resumed(loader, case["state"])) == case["rest"]
