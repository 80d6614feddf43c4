"""Before NumPy 2, Python's integers become int32 on Windows. That is simulated here."""

import functools

import numpy as np
import pytest
import torch

import padcollate as pc
from tests.oracles import outline

LENGTHS = np.random.default_rng(0).integers(1, 3000, 150_000)


def narrowed(function):
    @functools.wraps(function)
    def call(*arguments, **options):
        result = function(*arguments, **options)
        given = [*arguments, *options.values()]
        has_dtype = "dtype" in options or any(isinstance(g, type | np.dtype) for g in given)
        is_python = function.__name__ == "arange" or type(given[0]) in (int, list, tuple, range)
        if has_dtype or not is_python or result.dtype != np.int64:
            return result
        return result.astype(np.int32) if abs(result).max(initial=0) < 2**31 else result

    return call


def batches(**options):
    return lambda: list(pc.BucketBatchSampler(LENGTHS, budget=12_000, **options))


WORKS = {
    "tight": batches(method="tight"),
    "fast": batches(method="fast"),
    "ranks": batches(rank=1, world_size=3, largest_first=True),
    "boundaries": batches(boundaries=[500, 3000], distinct=np.arange(150_000) // 2),
    "weights": batches(weights=LENGTHS, groups=LENGTHS % 2),
    "fields": lambda: list(pc.BucketBatchSampler({"a": LENGTHS, "b": LENGTHS[::-1]}, batch_size=8)),
    "packing": lambda: list(pc.PackingBatchSampler(LENGTHS, 4096, rank=0, world_size=2)),
    "best boundaries": lambda: pc.bucket_boundaries(LENGTHS * 10_000, 5),
    "PackRows": lambda: outline(pc.PackRows(4)([torch.ones(3), torch.ones(2), torch.ones(2)])),
}


@pytest.mark.parametrize("name", WORKS)
def test_the_result_does_not_depend_on_numpys_default_integer(name, monkeypatch):
    wanted = WORKS[name]()
    for function in ("arange", "array", "asarray", "cumsum", "repeat"):
        monkeypatch.setattr(np, function, narrowed(getattr(np, function)))
    assert np.arange(3).dtype == np.int32
    is_same = WORKS[name]() == wanted
    assert is_same
