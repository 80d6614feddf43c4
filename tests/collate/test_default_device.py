"""`torch.set_default_device` moves no batch, and breaks no conversion."""

import warnings

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import padcollate as pc
from padcollate.audio import MFCC, KaldiFbank, LogMel, PadFeatures
from tests.results.test_conversions import CONVERSIONS

DEFAULTS = ["meta", pytest.param("cuda", marks=pytest.mark.gpu)]
LOG_MEL = LogMel(8000, n_fft=64, n_mels=8)
CLIPS = [torch.arange(size).sin() for size in (300, 0, 200)]
SPARSE = torch.eye(2).to_sparse()
WORKS = {
    "lists": (pc.Pad(), [[1, 2], [3]]),
    "arrays": (pc.Pad(dtype="float32"), [np.ones(2), np.zeros(0, object)]),
    "packed rows": (pc.PackRows(4), [[1, 2], [3]]),
    "packed sequence": (lambda samples: pc.PackSequence()(samples).data, [[1], [2, 3]]),
    "sparse": (pc.Sparse(layout="coo"), [SPARSE, SPARSE]),
    "absent sparse": (pc.Maybe(pc.Stack(dtype="float32", shape=(2, 2))), [SPARSE, None]),
    "no items": (pc.Each(pc.Pad(dtype="int64", shape=(None,))), [[], []]),
    "features": (PadFeatures(KaldiFbank(8000)), CLIPS),
    "a function's features": (PadFeatures(lambda clip: LOG_MEL(clip)), CLIPS),
}


def dense(batch):
    return [part.to_dense() for part in tree_leaves(batch) if part is not None]


@pytest.mark.parametrize("default", DEFAULTS)
@pytest.mark.parametrize("name", WORKS)
def test_samples_on_the_cpu_give_a_batch_on_the_cpu(name, default):
    rule, samples = WORKS[name]
    with torch.device(default):
        found = rule(samples)
    torch.testing.assert_close(dense(found), dense(rule(samples)))


@pytest.mark.parametrize("default", DEFAULTS)
@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_conversion_stays_on_its_batchs_device(name, default):
    rule, convert = CONVERSIONS[name]
    batch = rule([torch.randn(2, 1 + i % 3) for i in range(9)])
    batch = batch.to("cpu" if default == "meta" else default)
    with torch.device(default):
        found = convert(batch)
    torch.testing.assert_close(found, convert(batch))


@pytest.mark.parametrize("default", DEFAULTS)
@pytest.mark.parametrize("kind", [LogMel, MFCC, KaldiFbank])
def test_a_transform_can_be_built_under_a_default_device(kind, default):
    clip = torch.randn(900)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the default number of mel bands
        with torch.device(default):
            transform = kind(16_000)
        assert torch.equal(transform(clip), kind(16_000)(clip))
