import itertools
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, default_collate, get_worker_info

import padcollate as pc
from padcollate import testing

FORK = {"start_methods": ["fork"]}


class Noisy:
    """Draws from the global generator, and also from one of its own if given."""

    def __init__(self, own=None):
        self.own = own

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {
            "x": torch.randn(3 + index % 4) + (self.own.random() if self.own else 0),
            "label": index,
        }


def reseed(worker):
    info = get_worker_info()
    info.dataset.own = np.random.default_rng(info.seed)


def seed_by_worker(worker):
    torch.manual_seed(worker)


def seed_alike(worker):
    torch.manual_seed(0)


@pytest.mark.integration
def test_a_sound_dataset_passes_under_every_default_start_method():
    testing.assert_worker_safe(Noisy())


@pytest.mark.parametrize(
    "own", [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]
)
@pytest.mark.fork
def test_a_stored_generator_is_reported_by_name(own):
    with pytest.raises(AssertionError, match=r"duplicated between workers.*dataset\.own"):
        testing.assert_worker_safe(Noisy(own), pc.Collate(), **FORK)
    testing.assert_worker_safe(Noisy(own), worker_init_fn=reseed, **FORK)


@pytest.mark.parametrize(
    ("start", "words"), [(seed_alike, "between workers"), (seed_by_worker, "between epochs")]
)
@pytest.mark.fork
def test_fixed_seeds_are_reported(start, words):
    with pytest.raises(AssertionError, match=f"duplicated {words} under fork: field 'x'"):
        testing.assert_worker_safe(Noisy(), num_workers=3, worker_init_fn=start, **FORK)


def test_what_does_not_pickle_is_named():
    with pytest.raises(AssertionError, match="collate function does not pickle"):
        testing.assert_worker_safe(Noisy(), lambda samples: samples)


@pytest.mark.fork
def test_default_collates_cast_in_workers_is_caught():
    dataset = [
        torch.tensor([300]) if i % 2 else torch.tensor([1], dtype=torch.uint8) for i in range(32)
    ]
    with pytest.raises(AssertionError, match="differs between 0 and 2 workers"):
        testing.assert_worker_safe(dataset, default_collate, **FORK)


def slow_in_workers(samples):
    time.sleep(0.5 if get_worker_info() else 0)


@pytest.mark.fork
def test_a_hang_is_reported_within_the_time_limit():
    with pytest.raises(AssertionError, match="hangs"):
        testing.assert_worker_safe([1], slow_in_workers, timeout=0.2, **FORK)


class Stream(IterableDataset):
    def __init__(self, count, step):
        self.count, self.step = count, step

    def __iter__(self):
        info = get_worker_info()
        start, step = (info.id, self.step) if info and self.step else (0, 1)
        return itertools.islice(itertools.count(), start, self.count, step)


@pytest.mark.parametrize(
    ("stream", "words"),
    [(Stream(50, None), "duplicated"), (Stream(None, None), "duplicated"), (Stream(50, 3), "lost")],
)
@pytest.mark.fork
def test_a_stream_that_splits_wrongly_is_reported(stream, words):
    with pytest.raises(AssertionError, match=f"Stream items are {words}"):
        testing.assert_worker_safe(stream, **FORK)


@pytest.mark.parametrize(
    "stream", [Stream(50, 2), Stream(None, 2), pc.BucketStream([[1], [2, 3], [4]], len, budget=4)]
)
@pytest.mark.fork
def test_a_stream_that_splits_rightly_passes(stream):
    testing.assert_worker_safe(stream, **FORK)
