"""The random numbers that a dataset and a collate function draw."""

import itertools
import json
import random

import numpy as np
import pytest
import soundfile
import torch
from torch.utils.data import get_worker_info

import padcollate as pc
from padcollate.loading import progress
from tests.oracles import flat


def draw():
    return torch.rand(()).item(), np.random.rand(), np.random.randn(), random.gauss(0, 1)


class Noise:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return draw()


def with_noise(samples):
    return [number for sample in [*samples, draw()] for number in sample]


def new(seed=0, **options):
    torch.manual_seed(seed)
    return pc.make_loader(Noise(), with_noise, batch_size=3, **options)


def test_no_number_comes_twice_over_steps_epochs_ranks_loaders_and_generators():
    loaders = [new(rank=rank, world_size=2) for rank in range(2)]
    loaders += [pc.make_loader(Noise(), with_noise, batch_size=3) for _ in range(2)]
    numbers = [n for loader in loaders for _ in range(2) for batch in loader for n in batch]
    assert len(set(numbers)) == len(numbers) == 384


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_draw_what_the_training_process_would(start):
    loader = new(num_workers=2, persistent_workers=True, multiprocessing_context=start)
    alone = new()
    assert [list(loader), list(loader)] == [list(alone), list(alone)]


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_a_resume_draws_the_same_whatever_its_seed_and_workers():
    loader, batches = new(), []
    for batch in loader:
        batches.append(batch)
        if len(batches) == 2:
            state = json.dumps(loader.state_dict())
    batches += loader
    for options in ({"num_workers": 1}, {"pin_memory": True}):
        resumed = new(seed=1, **options)
        resumed.load_state_dict(json.loads(state))
        assert [*resumed, *resumed] == batches[2:]


@pytest.mark.parametrize("workers", [0, 1])
def test_the_training_loops_generators_are_left_as_they_were(workers):
    def drawn_beside(batches):
        np.random.seed(0)
        random.seed(0)
        # One normal value a step, so that NumPy and `random` each keep a second one.
        return [draw() for _ in batches]

    beside_loader = drawn_beside(new(num_workers=workers))
    assert beside_loader == drawn_beside(range(len(new())))


def test_torchs_seed_or_a_generator_decides_the_draws():
    first, again, other = new(1), new(1), new(2)
    assert list(first) == list(again) != list(other)
    own = [new(seed, generator=torch.Generator().manual_seed(5)) for seed in (1, 2)]
    assert list(own[0]) == list(own[1])


def test_a_script_that_seeds_torch_only_after_make_loader_is_repeatable(monkeypatch):
    def script(seed_at_start):
        monkeypatch.setattr(progress, "_loaders", itertools.count())
        torch.manual_seed(seed_at_start)  # of 64 bits, as in a new process
        loaders = [pc.make_loader(Noise(), with_noise, batch_size=3) for _ in range(2)]
        torch.manual_seed(9)
        return list(map(list, loaders))

    first, again = script(2**50), script(2**51)
    assert first == again and first[0] != first[1]


class Reseeding(Noise):
    def __getitem__(self, index):
        np.random.seed(index)
        info = get_worker_info()
        return np.random.rand(), info is None or info.dataset is self


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_may_seed_numpy_itself_and_is_its_workers_dataset(workers):
    (batch,) = pc.make_loader(Reseeding(), list, batch_size=12, num_workers=workers)
    assert batch == [(np.random.RandomState(index).rand(), True) for index in range(12)]


def test_crops_differ_between_ranks_with_one_seed_and_survive_a_resume(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", torch.zeros(16_000), 8000)
    clips = pc.audio.AudioFiles([path] * 12).crop(0.1)

    def starts(rank):
        torch.manual_seed(0)
        place = {"rank": rank, "world_size": 2, "batch_size": 2}
        return pc.make_loader(clips, lambda rows: [row["crop_start"] for row in rows], **place)

    first, second = list(starts(0)), list(starts(1))
    assert not set(flat(first)) & set(flat(second))
    loader, resumed = starts(0), starts(1)
    next(batches := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert (list(resumed), list(batches)) == (second[1:], first[1:])
