"""One of each object that is new in 0.3.0, as code, with a way to see what it does."""

import collections
import itertools

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import padcollate as pc
from tests.oracles import plain
from tests.release.objects import LENGTHS, ROWS, features, two_passes
from tests.release.objects_0_2 import TOKENS, corpus, transformers_collate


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


def interleaved_stream():
    files = [ROWS[:9], ROWS[9:14], ROWS[14:30]]
    return pc.BucketStream(files, len, budget=300, reader=iter, buffer_size=6, interleave=2)


def even_steps():
    stream = pc.BucketStream(range(120), LENGTHS.__getitem__, budget=300, buffer_size=25)
    return pc.even_steps(StatefulDataLoader(stream, batch_size=None, collate_fn=list))


def state_after_three(holder):
    collections.deque(itertools.islice(holder, 3), maxlen=0)
    return holder.state_dict()


def rest(holder, state):
    holder.load_state_dict(state)
    return list(holder)


def crops(files):
    return [files.lengths.tolist(), [list(item["audio"].shape) for item in files]]


def segments():
    return pc.audio.AudioFiles("clips.csv", path="file", segment=("start", "end"))


OBJECTS = {
    "Columnar": (
        lambda: pc.Columnar({"x": torch.arange(12).view(4, 3)}),
        lambda table: plain(list(pc.make_loader(table, "stack", batch_size=3))),
    ),
    "interleaved stream": (interleaved_stream, two_passes),
    "interleaved stream's state": (
        lambda: state_after_three(iter(interleaved_stream())),
        lambda state: rest(iter(interleaved_stream()), state),
    ),
    "state of even_steps": (
        lambda: state_after_three(even_steps()),
        lambda state: rest(even_steps(), state),
    ),
    "AudioFiles, selected and mapped": (lambda: segments().select([1]).map(dict), corpus),
    "AudioFiles, cropped": (lambda: segments().crop(0.25, step=8), crops),
    "LogMel of a vocoder": (
        lambda: pc.audio.LogMel(8000, n_mels=20, center="same", floor=1e-5),
        features,
    ),
    "OrbFeatures with options": (lambda: pc.vision.OrbFeatures(7, details=True, n_levels=3), repr),
    "TransformersCollate, with labels": (
        lambda: transformers_collate("llama", "ForCausalLM", labels="causal"),
        lambda collate: plain(collate([{"input_ids": row["input_ids"]} for row in TOKENS])),
    ),
}
