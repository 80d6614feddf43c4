"""One of each object that users of 0.1.0 pickle, as code, with a way to see what it does.

A stored pickle names this module, so it cannot be renamed.
"""

import scipy.sparse
import torch

import padcollate as pc

LENGTHS = [1 + i * i % 97 for i in range(120)]
ROWS = [[index] * length for index, length in enumerate(LENGTHS)]


def total(values):
    return [sum(value) for value in values]


def advanced(sampler):
    sampler.set_epoch(3, skip_batches=2)
    return sampler


def as_version_1(sampler):
    state = iter(sampler).state_dict()
    assert state.pop("history") == []
    return {**state, "version": 1}


def begun(sampler):
    batches = iter(sampler)
    next(batches)
    return batches


def rows(batch):
    return [row.tolist() for row in batch.unbind()] if hasattr(batch, "unbind") else batch


def collated(collate):
    return rows(collate(ROWS[:3]))


def two_passes(batches):
    return [[list(batch) for batch in batches] for _ in range(2)]


def loaded(loader):
    return [rows(batch) for batch in loader]


def features(transform):
    found = transform(torch.arange(800.0).sin())
    return [list(found.shape), round(found.mean().item(), 2)]


def reported(report):
    problems = [[problem.kind, problem.field, problem.indices] for problem in report.problems]
    return [
        problems,
        repr(report.collate()),
        report.lengths().tolist(),
        "2 problems" in str(report),
    ]


def faulty():
    samples = [{"x": torch.zeros(2, 9 + index), "y": 1.0} for index in range(40)]
    samples[7]["x"], samples[9]["y"] = torch.zeros(2, 9).double(), float("nan")
    return samples


OBJECTS = {
    "Collate": (lambda: pc.Collate({(): pc.Pad(side="left")}, skip_none=True), collated),
    "Collate of a function": (lambda: pc.Collate(total), collated),
    "Pad": (lambda: pc.Pad(value=-1, multiple_of=4), collated),
    "Bucket": (lambda: pc.Bucket([4, 8]), collated),
    "Ragged": (lambda: pc.Ragged(dtype="float32"), collated),
    "PackRows": (lambda: pc.PackRows(8), collated),
    "PackSequence": (pc.PackSequence, lambda rule: rule(ROWS[:3]).data.tolist()),
    "Stack": (pc.Stack, lambda rule: rule([[1], [2]]).tolist()),
    "Keep": (pc.Keep, collated),
    "Sparse": (
        lambda: pc.Sparse(layout="dense"),
        lambda rule: rule([torch.ones(2).to_sparse()]).tolist(),
    ),
    "PaddedBatch": (lambda: pc.Pad(side="left")(ROWS[:3]), rows),
    "CollateError": (lambda: pc.CollateError("text"), str),
    "BucketBatchSampler": (lambda: pc.BucketBatchSampler(LENGTHS, budget=400), two_passes),
    "sampler in an epoch": (
        lambda: advanced(pc.BucketBatchSampler(LENGTHS, batch_size=8, rank=1, world_size=2)),
        lambda sampler: [list(sampler), list(sampler.stats()), as_version_1(sampler)],
    ),
    "PackingBatchSampler": (
        lambda: pc.PackingBatchSampler(LENGTHS, 128, rows=2),
        lambda sampler: [two_passes(sampler), repr(sampler.rule())],
    ),
    "iterator": (lambda: begun(pc.BucketBatchSampler(LENGTHS, budget=400, seed=1)), list),
    "stats": (lambda: pc.BucketBatchSampler(LENGTHS, budget=400).stats(), list),
    "BucketStream": (lambda: pc.BucketStream(ROWS[:12], len, budget=200), two_passes),
    "PackingStream": (lambda: pc.PackingStream(ROWS[:12], len, 128), two_passes),
    "a stream's batch": (lambda: next(iter(pc.BucketStream(ROWS[:3], len, budget=99))), list),
    "loader": (lambda: pc.make_loader(ROWS[:6], batch_size=4, shuffle=True), loaded),
    "SparseRows": (
        lambda: pc.SparseRows(scipy.sparse.identity(2)),
        lambda dataset: dataset[1].tolist(),
    ),
    "make_loader": (lambda: pc.make_loader, lambda function: function is pc.make_loader),
    "to_transformers": (lambda: pc.to_transformers, lambda found: found is pc.to_transformers),
    "report": (lambda: pc.check_dataset(faulty()), reported),
    "OrbFeatures": (lambda: pc.vision.OrbFeatures(7), repr),
    "LogMel": (lambda: pc.audio.LogMel(8000, n_fft=64, n_mels=8), features),
    "MFCC": (
        lambda: pc.audio.MFCC(8000, n_mfcc=4, melkwargs={"n_fft": 64, "n_mels": 8}),
        features,
    ),
    "PadFeatures": (
        lambda: pc.audio.PadFeatures(pc.audio.Spectrogram(n_fft=64), boundaries=[40]),
        lambda rule: features(lambda clip: rule([clip]).data),
    ),
    "SpecAugment": (
        lambda: pc.audio.SpecAugment(1, 2, 1, 2),
        lambda a: list(a(torch.ones(4, 9)).shape),
    ),
    "AudioFiles": (
        lambda: pc.audio.AudioFiles(["clip.wav"]),
        lambda files: [files.lengths.tolist(), list(files[0]["audio"].shape)],
    ),
}
