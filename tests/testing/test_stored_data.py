"""A `__getitem__` that changes what its dataset stores."""

import tempfile

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import Subset

import padcollate as pc
from padcollate import testing


class Stored:
    def __init__(self, rows, read):
        self.rows, self.read, self.reads, self.cache = rows, read, 0, {}

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.reads += 1
        self.cache[index] = self.rows[index]
        return self.read(self.rows[index])


def scaled(image):
    return image.div_(255)


def scaled_with_noise(image):
    return image.div_(255) + torch.randn(4)


def mirrored(image):
    image[:] = image[::-1].copy()
    return image


def ended(tokens):
    tokens.append(2)
    return tokens


def relabelled(row):
    row["label"] -= 1
    return row


def mapped():
    with tempfile.TemporaryFile() as file:
        rows = np.memmap(file, float, "w+", shape=(20, 4))
    rows[:] = np.arange(4)
    return rows


class Busy(Stored):
    """It writes a good deal, and none of that feeds into the next read."""

    def __init__(self):
        super().__init__([{"x": torch.rand(4)} for _ in range(40)], None)
        self.counts, self.scratch = np.zeros(40), torch.empty(4)

    def __getitem__(self, index):
        self.counts[index] += 1
        row = self.rows[index]
        self.last = row["noisy"] = self.scratch.copy_(honest(row["x"])).clone()
        return dict(row)


def honest(image):
    return image / 255 + torch.randn(4)


ASSERTIONS = [
    lambda dataset: testing.assert_collates(dataset, pc.Pad(), examples=5),
    pytest.param(
        lambda dataset: testing.assert_worker_safe(dataset, pc.Pad(), start_methods=["fork"]),
        marks=pytest.mark.fork,
    ),
]
FAULTY = {
    "scaled": lambda: Stored(torch.rand(20, 4) * 255, scaled),
    "with noise": lambda: Stored(list(torch.rand(20, 4) * 255), scaled_with_noise),
    "in a subset": lambda: Subset(Stored(torch.rand(20, 4), scaled), [1, 5, 7]),
    "mirrored": lambda: Stored(np.arange(80.0).reshape(20, 4), mirrored),
    "mapped": lambda: Stored(mapped(), mirrored),
    "pandas": lambda: Stored(pd.Series([np.arange(n) for n in range(2, 20)]), mirrored),
    "appended": lambda: Stored([[5] * n for n in range(1, 20)], ended),
    "relabelled": lambda: Stored([{"label": n} for n in range(20)], relabelled),
}


@pytest.mark.parametrize("assertion", ASSERTIONS, ids=["collates", "worker_safe"])
class TestReading:
    @pytest.mark.parametrize("name", FAULTY)
    def test_a_change_to_stored_data_is_named(self, assertion, name):
        with pytest.raises(AssertionError, match=r"changes the stored data: dataset\S*\.rows"):
            assertion(FAULTY[name]())

    def test_augmentation_a_counter_and_a_cache_are_no_change(self, assertion):
        dataset = Stored(torch.rand(40, 4), honest)
        before = dataset.rows.clone()
        assertion(dataset)
        assert torch.equal(dataset.rows, before)

    def test_scratch_space_is_no_change(self, assertion):
        assertion(Busy())


def test_the_callers_generators_are_left_as_they_were():
    np.random.seed(5)
    testing.assert_collates(Stored(torch.ones(9, 4), torch.clone), "stack", examples=1)
    assert np.random.rand() == np.random.RandomState(5).rand()
