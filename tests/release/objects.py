"""The rules, transforms, batches and streams that are on record, and how to see what each does.

A stored pickle names this module, so it cannot be renamed.
"""

import collections
import itertools

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import padcollate as pc
from tests.oracles import plain

LENGTHS = [1 + i * i % 97 for i in range(120)]
ROWS = [[index] * length for index, length in enumerate(LENGTHS)]
DOCUMENTS = [[([1, 2], 7), ([3], None)], [([4], 8)]]


def total(values):
    return [sum(value) for value in values]


def rows(batch):
    return [row.tolist() for row in batch.unbind()] if hasattr(batch, "unbind") else batch


def unbound(batch):
    return plain(batch.unbind())


def collated(collate):
    return rows(collate(ROWS[:3]))


def features(transform):
    found = transform(torch.arange(800.0).sin())
    return [list(found.shape), round(found.mean().item(), 2)]


def padded_features(rule):
    data, lengths = rule([torch.arange(800.0).sin(), torch.arange(500.0).cos()])
    return [list(data.shape), lengths.tolist(), round(data.abs().mean().item(), 2)]


def nested_rule():
    return pc.Each({0: pc.Pad(value=-1), 1: pc.Maybe(fill=-100)})


# How to make each, and what to do with it.
RULES = {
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
    "Each and Maybe": (nested_rule, lambda rule: unbound(rule(DOCUMENTS))),
    "a nested Collate": (
        lambda: pc.Collate({"items": nested_rule()}),
        lambda collate: unbound(collate([{"items": items} for items in DOCUMENTS])["items"]),
    ),
    "default_collate": (lambda: pc.default_collate, lambda found: found is pc.default_collate),
    "PaddedBatch": (lambda: pc.Pad(side="left")(ROWS[:3]), rows),
    "ListBatch": (lambda: nested_rule()(DOCUMENTS), unbound),
    "MaybeBatch": (lambda: pc.Maybe(pc.Pad(side="left"))([[1], None, [2, 3]]), unbound),
    "OrbFeatures": (lambda: pc.vision.OrbFeatures(7), repr),
    "OrbFeatures with options": (lambda: pc.vision.OrbFeatures(7, details=True, n_levels=3), repr),
    "Spectrogram": (lambda: pc.audio.Spectrogram(n_fft=64), features),
    "MelSpectrogram": (lambda: pc.audio.MelSpectrogram(8000, n_fft=64, n_mels=8), features),
    "LogMel": (lambda: pc.audio.LogMel(8000, n_fft=64, n_mels=8), features),
    "LogMel of a vocoder": (
        lambda: pc.audio.LogMel(8000, n_mels=20, center="same", floor=1e-5),
        features,
    ),
    "MFCC": (
        lambda: pc.audio.MFCC(8000, n_mfcc=4, melkwargs={"n_fft": 64, "n_mels": 8}),
        features,
    ),
    "KaldiFbank": (
        lambda: pc.audio.KaldiFbank(8000, snip_edges=False, use_energy=True, scale=32768),
        features,
    ),
    "WhisperLogMel": (lambda: pc.audio.WhisperLogMel(), features),
    "PadFeatures": (
        lambda: pc.audio.PadFeatures(pc.audio.Spectrogram(n_fft=64), boundaries=[40]),
        lambda rule: features(lambda clip: rule([clip]).data),
    ),
    "PadFeatures with its new options": (
        lambda: pc.audio.PadFeatures(
            pc.audio.KaldiFbank(8000), size=12, frames_first=True, normalize=True
        ),
        padded_features,
    ),
    "SpecAugment": (
        lambda: pc.audio.SpecAugment(1, 2, 1, 2),
        lambda augment: list(augment(torch.ones(4, 9)).shape),
    ),
    "SpecAugment, frames first": (
        lambda: pc.audio.SpecAugment(1, 2, 1, 2, frames_first=True),
        lambda augment: list(augment(torch.ones(9, 4)).shape),
    ),
}


def every_rule():
    log_mel = pc.audio.LogMel(8000, n_mels=20, center="same", floor=1e-5)
    rules = {
        "pad": pc.Pad(dim=(-2, -1), value="min", multiple_of=(2, 4)),
        "bucket": pc.Bucket([4, 8], truncate="keep_end"),
        "ragged": pc.Ragged(shape=(None, 4), none="empty"),
        "rows": pc.PackRows(16, rows=2),
        "steps": pc.PackSequence(),
        "sparse": pc.Sparse(layout="coo"),
        "meta": pc.Keep(),
        "items": nested_rule(),
        "mel": pc.audio.PadFeatures(log_mel, boundaries=[40, 80], frames_first=True),
        "kaldi": pc.audio.PadFeatures(pc.audio.KaldiFbank(8000), normalize=True),
    }
    return pc.Collate(rules, default="auto", skip_none=True)


def every_batch():
    rules = [pc.Pad(side="left"), pc.Ragged(), pc.PackRows(8), pc.Maybe(pc.Pad())]
    grids = pc.Pad(dim=(0, 1))([torch.ones(1, 2), torch.ones(2, 1)])
    return [*(rule(ROWS[:3]) for rule in rules), grids, nested_rule()(DOCUMENTS)]


def model():
    """A module that holds transforms, and a rule."""
    module = torch.nn.Sequential(pc.audio.LogMel(8000, n_fft=64, n_mels=8))
    module.augment = torch.nn.Identity()
    module.augment.masks = pc.audio.SpecAugment(1, 2, 1, 2)
    module.rule = pc.audio.PadFeatures(module[0], multiple_of=8)
    return module


class Resumable:
    """A source that keeps its own position."""

    def __init__(self, count):
        self.count, self.next = count, 0

    def __iter__(self):
        while self.next < self.count:
            self.next += 1
            yield [self.next] * (1 + self.next * self.count % 7)
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


FILES = [ROWS[:9], ROWS[9:14], ROWS[14:30]]
STREAMS = {
    "bucket": lambda: pc.BucketStream(range(120), LENGTHS.__getitem__, budget=300, buffer_size=25),
    "boundaries": lambda: pc.BucketStream(
        range(120), LENGTHS.__getitem__, batch_size=4, boundaries=[20, 60], oversized="alone"
    ),
    "packing": lambda: pc.PackingStream(
        range(120), LENGTHS.__getitem__, 128, rows=2, buffer_size=25, rank=1, world_size=2
    ),
    "split": lambda: pc.PackingStream(ROWS[:12], len, 64, rows=2, buffer_size=5, split=True),
    "interleaved": lambda: pc.BucketStream(
        FILES, len, budget=300, reader=iter, buffer_size=6, interleave=2
    ),
}


def stream_loader(name, workers):
    return StatefulDataLoader(STREAMS[name](), None, num_workers=workers, collate_fn=list)


def even_steps_on_ranks():
    files = [range(8), range(8, 120)]
    stream = pc.BucketStream(files, LENGTHS.__getitem__, budget=300, reader=iter, shard=True)
    return pc.even_steps(StatefulDataLoader(stream, None, collate_fn=list))


def state_after(batches, steps):
    collections.deque(itertools.islice(batches, steps), maxlen=0)
    return batches.state_dict()


def rest(batches, state):
    batches.load_state_dict(state)
    return list(batches)
