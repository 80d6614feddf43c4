"""Under `even_steps` all ranks take equal steps and lose nothing. These are real gloo ranks."""

import collections
import itertools
import threading
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Subset

import padcollate as pc
from padcollate.streams import exchange
from tests.oracles import lists
from tests.processes import on_ranks

# How many batches each rank has.
COUNTS = {
    2: list(itertools.product(range(4), repeat=2)),
    3: [*itertools.product(range(4), repeat=3), (5, 40, 9), (0, 0, 31)],
    5: [(0, 0, 0, 0, 1), (9, 0, 0, 0, 2), (1, 2, 3, 4, 50), (7, 7, 7, 7, 6), (0, 11, 0, 12, 0)],
}


def own(rank, count):
    return [(rank, number) for number in range(count)]


def every_count(rank, drop_last):
    found = []
    for counts in COUNTS[dist.get_world_size()]:
        steps = pc.even_steps(own(rank, counts[rank]), drop_last=drop_last)
        found.append(list(steps))
        assert list(steps) == found[-1]
    return found


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    "ranks", [2, *(pytest.param(count, marks=pytest.mark.integration) for count in (3, 5))]
)
def test_steps_are_equal_and_only_the_last_is_filled_or_dropped(ranks, drop_last):
    for counts, shares in zip(COUNTS[ranks], zip(*on_ranks(ranks, every_count, drop_last))):
        everything = {batch for rank in range(ranks) for batch in own(rank, counts[rank])}
        whole, left_over = divmod(sum(counts), ranks)
        assert {len(share) for share in shares} == {whole + (left_over > 0 and not drop_last)}
        before_last = [batch for share in shares for batch in share[:whole]]
        assert len(set(before_last)) == len(before_last) == whole * ranks
        last = {batch for share in shares for batch in share[whole:]}
        assert last == (set() if drop_last else everything - set(before_last))
        for rank, share in enumerate(shares):
            assert share[: min(counts)] == own(rank, min(counts))


def from_donors(rank):
    return list(pc.even_steps(own(rank, 400 if rank else 0)))


@pytest.mark.integration
def test_the_extra_loading_is_spread_over_the_ranks():
    received = on_ranks(4, from_donors)[0]
    assert collections.Counter(rank for rank, _ in received) == {1: 100, 2: 100, 3: 100}


def with_a_default_device(rank):
    batches = [torch.tensor([number]) for number in range(4 * rank)]
    with torch.device("meta"):
        return lists(list(pc.even_steps(batches)))


def test_torchs_default_device_plays_no_part():
    assert on_ranks(2, with_a_default_device) == [[[1], [3]], [[0], [2]]]


def in_step(rank):
    calls, alive = [], weakref.WeakSet()
    real = dist.all_to_all_single

    def batches():
        for _ in range(6):
            assert not alive
            calls.append("read")
            yield (lambda batch: alive.add(batch) or batch)(torch.ones(2))

    exchange.dist.all_to_all_single = lambda *a, **k: calls.append("gather") or real(*a, **k)
    for batch in pc.even_steps(batches()):
        calls.append("step")
        del batch
    return calls


def test_a_step_costs_one_collective_and_reads_nothing_ahead():
    step = ["read", "gather", "step"]
    first = ["gather", "read", "gather", "gather", "step"]  # with two checks of the loaders
    assert on_ranks(2, in_step)[0] == [*first, *step * 5, "gather"]


SAMPLES = [{"x": torch.full((1 + i % 7, 20_000), i), "id": i, "name": f"n{i}"} for i in range(24)]


def from_workers(rank):
    stream = pc.BucketStream(SAMPLES if rank else [], length, batch_size=3, shard=False)
    loader = pc.make_loader(stream, {"x": pc.Pad(dim=0, side="left")}, num_workers=2)
    found = []
    with torch.inference_mode():
        for batch in pc.even_steps(loader):
            assert batch["x"].side == "left"
            for x, number, name in zip(batch["x"].unbind(), batch["id"].tolist(), batch["name"]):
                assert torch.equal(x, SAMPLES[number]["x"])
                found.append(name)
    return found


def length(sample):
    return len(sample["x"])


def test_a_rank_with_no_data_gets_whole_batches_from_anothers_workers():
    first, second = on_ranks(2, from_workers)
    assert len(first) == 12
    assert sorted(first + second) == sorted(sample["name"] for sample in SAMPLES)


def from_the_gpu(rank):
    batches = [pc.Pad()([[1], [2, number]]) for number in range(4 * rank)]
    found = list(pc.even_steps(pc.prefetch(batches, "cuda")))
    return [(batch.data.device.type, lists(batch.unbind())) for batch in found]


@pytest.mark.gpu
def test_a_batch_on_a_gpu_arrives_on_a_gpu():
    received = on_ranks(2, from_the_gpu, start_method="spawn")[0]
    assert received == [("cuda", [[1], [2, 1]]), ("cuda", [[1], [2, 3]])]


class NeedsTwo(Exception):
    def __init__(self, file, line):
        super().__init__(f"{file}:{line}")


class Failing:
    def __init__(self, count, error, at_once=False):
        self.count, self.error, self.at_once = count, error, at_once

    def __iter__(self):
        if self.at_once:
            raise self.error
        return self.batches()

    def batches(self):
        yield from range(self.count)
        raise self.error


def caught(loader, **options):
    """The batches before the error, the error's type, and its text with that of its cause."""
    found = []
    try:
        found.extend(pc.even_steps(loader, **options))
    except Exception as error:
        return len(found), type(error), f"{error} {error.__cause__}"
    return len(found), None, ""


def failures(rank):
    gone = FileNotFoundError(2, "No such file", "part7.txt")
    loaders = {
        "own batch": [range(9), Failing(3, gone), range(9)],
        "spare batch": [[], Failing(1, gone), range(9)],
        "starting": [range(9), Failing(0, gone, at_once=True), []],
        "not picklable": [range(9), Failing(2, NeedsTwo("part7.txt", 4)), range(9)],
        "two ranks": [range(9), Failing(2, gone), Failing(2, KeyError("text"))],
        "unsendable": [[], [threading.Lock()] * 9, range(9)],
        "afterwards": [range(1), range(2), range(3)],
    }
    return {name: caught(each[rank]) for name, each in loaders.items()}


def test_one_ranks_error_is_raised_on_all_at_the_same_step():
    ranks = on_ranks(3, failures)
    for rank, found in enumerate(ranks):
        for name, steps in (("own batch", 3), ("spare batch", 0), ("starting", 0)):
            assert found[name][:2] == (steps, FileNotFoundError)
            assert "part7.txt" in found[name][2]
            assert rank == 1 or "The loader of rank 1 failed:\nTraceback" in found[name][2]
        assert found["not picklable"][:2] == (2, NeedsTwo if rank == 1 else RuntimeError)
        assert "part7.txt:4" in found["not picklable"][2]
        assert found["two ranks"][:2] == (2, KeyError if rank == 2 else FileNotFoundError)
        assert found["unsendable"][1] is pc.CollateError
        assert "cannot send a batch" in found["unsendable"][2]
        assert found["afterwards"] == (2, None, "")


def breaking(rank):
    steps = pc.even_steps(own(rank, 2 + 6 * rank))
    assert list(itertools.islice(steps, 4)) == list(steps)[:4]
    with pytest.raises(RuntimeError, match="must leave the loop at the same step"):
        for _ in range(2):
            for number, _ in enumerate(steps):
                if number == 2 and rank == 0:
                    break
    return True


def test_ranks_may_break_together_and_one_that_breaks_alone_is_an_error():
    assert on_ranks(2, breaking) == [True, True]


class OwnBatchSampler(BatchSampler):
    def __iter__(self):
        return itertools.islice(super().__iter__(), dist.get_rank(), None, 2)


def map_style(rank):
    data, lengths = list(range(20)), [1] * 20
    loaders = {
        "plain": DataLoader(data, 2),
        "shuffled": DataLoader(data, 2, shuffle=True),
        "unbatched": DataLoader(data, None),
        "prefetched": pc.prefetch(DataLoader(data, 2), "cpu"),
        "same subset": DataLoader(Subset(data, range(8)), 2),
        "ours": pc.make_loader(data, batch_size=2, shuffle=True, shard=False),
        "bucketed": pc.make_loader(data, batch_size=2, lengths=lengths, shard=False),
    }
    refused = {name: caught(loader) for name, loader in loaders.items()}
    loaders = {
        "torch's": DataLoader(data, 2, sampler=DistributedSampler(data)),
        "ours": pc.make_loader(data, batch_size=2, lengths=lengths, shard=True),
        "own subset": DataLoader(Subset(data, range(rank, 20, 2)), 2),
        "own dataset": DataLoader(data[:4] if rank else data[4:], 2),
        "own sampler": DataLoader(data, 2, sampler=range(rank, 20, 2)),
        "own batches": DataLoader(data, batch_sampler=OwnBatchSampler(range(20), 2, False)),
        "as advised": iter(DataLoader(data[rank::2], 2)),
    }
    return refused, {name: lists(list(pc.even_steps(each))) for name, each in loaders.items()}


def test_a_map_style_loader_must_be_sharded():
    (refused, first), (also_refused, second) = on_ranks(2, map_style)
    assert refused == also_refused
    for name, (steps, kind, text) in refused.items():
        assert (steps, kind) == (0, ValueError), name
        assert "not sharded: all 2 ranks would read the same" in text
    for name in first:
        assert sorted(itertools.chain(*first[name], *second[name])) == list(range(20)), name


def tensor_parallel(rank):
    """Ranks 0 and 1 hold the halves of one model, and ranks 2 and 3 those of another."""
    groups = [dist.new_group(ranks, backend="gloo") for ranks in ([0, 2], [1, 3])]
    files = [range(3), range(3, 20)]
    stream = pc.BucketStream(
        files, lambda n: 1, batch_size=1, reader=iter, rank=rank // 2, world_size=2
    )
    with pytest.raises(TypeError, match="a process group that this rank is in"):
        pc.even_steps(stream, group=groups[1 - rank % 2])
    failing = Failing(1, KeyError("text")) if rank > 1 else range(9)
    assert caught(failing, group=groups[rank % 2])[:2] == (1, KeyError)
    assert "sharded for 2 ranks, and even_steps would share batches between 4" in caught(stream)[2]
    first = pc.BucketStream(range(9), lambda n: 1, batch_size=1, rank=0, world_size=4)
    assert "the shares [0, 0, 0, 0] of the data" in caught(first)[2]
    return list(pc.even_steps(stream, group=groups[rank % 2]))


def test_ranks_that_hold_one_model_get_the_same_batches():
    shares = on_ranks(4, tensor_parallel)
    assert (shares[0], shares[2]) == (shares[1], shares[3])
    assert sorted(itertools.chain(*shares[0], *shares[2])) == list(range(20))
    assert len(shares[0]) == len(shares[2]) == 10


def many_loops(rank):
    made, real = [], dist.new_group
    exchange.dist.new_group = lambda **options: made.append(options) or real(**options)
    for _ in pc.even_steps(range(2 + 2 * rank)):
        assert len(list(pc.even_steps(range(4 * rank)))) == 2
    return made


def test_all_the_loops_of_a_job_share_one_group_with_the_jobs_timeout():
    options = {"backend": "gloo", "timeout": timedelta(seconds=60)}
    assert on_ranks(2, many_loops) == [[options]] * 2


def in_a_mesh(rank, folder):
    dist.barrier()  # the other rank may still be connecting to this one
    dist.destroy_process_group()
    dist.init_process_group(store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
    group = init_device_mesh("cpu", (2,)).get_group()
    return list(pc.even_steps(range(4 * rank), group=group))


def test_a_meshs_group_serves_in_a_job_that_named_no_backend(tmp_path):
    assert on_ranks(2, in_a_mesh, tmp_path) == [[1, 3], [0, 2]]


def test_without_a_process_group_nothing_changes():
    loader = DataLoader(range(5), 2)
    steps = pc.even_steps(loader, drop_last=True)
    assert lists(list(steps)) == lists(list(steps)) == [[0, 1], [2, 3], [4]]
    assert (steps.batch_size, steps.dataset) == (2, range(5))
    steps.collate_fn = list
    assert next(iter(loader)) == [0, 1]
    assert steps
    assert not hasattr(steps, "__len__")
    assert not hasattr(steps, "state_dict")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"loader": 3}, "a loader or other iterable, not a int"),
        ({"loader": [], "drop_last": "yes"}, "drop_last must be"),
        ({"loader": [], "group": [0, 1]}, "group must be a process group"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        pc.even_steps(**arguments)
