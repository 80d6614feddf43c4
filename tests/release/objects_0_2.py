"""One of each object that is new in 0.2.0, as code, with a way to see what it does."""

import collections
import functools
import itertools
import operator
from pathlib import Path

import numpy as np
import soundfile
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import padcollate as pc
from tests.oracles import plain
from tests.release.objects import LENGTHS, ROWS, advanced, begun, faulty, features, two_passes

WEIGHTS = [1 + index % 5 for index in range(len(LENGTHS))]
WIDTHS = [1 + index * 7 % 31 for index in range(len(LENGTHS))]
DOCUMENTS = [[([1, 2], 7), ([3], None)], [([4], 8)]]
TOKENS = [{"input_ids": ids, "labels": ids} for ids in ([5, 6, 7], [8, 9])]


def write_recordings():
    """The files that the stored corpora list, in the working directory."""
    soundfile.write("clip.wav", [0.0] * 80, 8000)
    soundfile.write("ramp.wav", np.arange(8000, dtype=np.int16), 8000)
    Path("clips.csv").write_text("file,start,end,label\nramp.wav,0.1,0.3,4\nramp.wav,0.5,1,9\n")


def corpus(files):
    items = [{**item, "audio": item["audio"].flatten()[:3].tolist()} for item in files]
    return [files.lengths.tolist(), files.column("label"), items]


def epochs_and_stats(sampler):
    return [two_passes(sampler), list(sampler.stats()), iter(sampler).state_dict()]


def nested_rule():
    return pc.Each({0: pc.Pad(value=-1), 1: pc.Maybe(fill=-100)})


def unbound(batch):
    return plain(batch.unbind())


def split_stream():
    return pc.PackingStream(ROWS[:12], len, 64, rows=2, buffer_size=5, split=True)


def continued(state):
    batches = iter(split_stream())
    batches.load_state_dict(state)
    return list(batches)


def stateful_loader():
    stream = pc.BucketStream(range(120), LENGTHS.__getitem__, budget=300, buffer_size=25)
    return StatefulDataLoader(stream, batch_size=None, num_workers=2, collate_fn=list)


def checkpoint():
    loader = stateful_loader()
    collections.deque(itertools.islice(loader, 5), maxlen=0)
    return loader.state_dict()


def resumed(state):
    loader = stateful_loader()
    loader.load_state_dict(state)
    return list(loader)


def checked_with_collate():
    return pc.check_dataset(faulty(), collate=pc.Collate({"x": pc.Pad(dim=-1)}))


def problem_fields(problem):
    return [problem.kind, problem.field, problem.indices, problem.files]


def rounded_features(rule):
    data, lengths = rule([torch.arange(800.0).sin(), torch.arange(500.0).cos()])
    return [list(data.shape), lengths.tolist(), round(data.abs().mean().item(), 2)]


def transformers_collate(family, head, **options):
    from tests.huggingface.tiny_models import tiny_model, tiny_tokenizer

    return pc.TransformersCollate(tiny_tokenizer(), model=tiny_model(family, head), **options)


OBJECTS = {
    "Each and Maybe": (nested_rule, lambda rule: unbound(rule(DOCUMENTS))),
    "a nested Collate": (
        lambda: pc.Collate({"items": nested_rule()}),
        lambda collate: unbound(collate([{"items": items} for items in DOCUMENTS])["items"]),
    ),
    "ListBatch": (lambda: nested_rule()(DOCUMENTS), unbound),
    "MaybeBatch": (lambda: pc.Maybe(pc.Pad(side="left"))([[1], None, [2, 3]]), unbound),
    "default_collate": (lambda: pc.default_collate, lambda found: found is pc.default_collate),
    "prefetch": (lambda: pc.prefetch, lambda found: found is pc.prefetch),
    "Prefetcher": (
        lambda: pc.prefetch([[torch.ones(2), 3]], "cpu", transform=operator.itemgetter(0)),
        lambda batches: plain(list(batches)),
    ),
    "Prefetcher with a state": (
        lambda: pc.prefetch(StatefulDataLoader(range(4), 2), "cpu"),
        lambda batches: [plain(list(batches)), hasattr(type(batches), "state_dict")],
    ),
    "tight sampler": (
        lambda: pc.BucketBatchSampler(LENGTHS, budget=400, method="tight"),
        epochs_and_stats,
    ),
    "tight packing sampler": (
        lambda: pc.PackingBatchSampler([30 + n // 2 for n in LENGTHS], 160, method="tight"),
        epochs_and_stats,
    ),
    "weighted sampler": (
        lambda: pc.BucketBatchSampler(LENGTHS, budget=400, weights=WEIGHTS, samples_per_epoch=90),
        epochs_and_stats,
    ),
    "weighted packing sampler": (
        lambda: pc.PackingBatchSampler(LENGTHS, 128, rows=2, weights=WEIGHTS),
        epochs_and_stats,
    ),
    "sampler of two fields": (
        lambda: pc.BucketBatchSampler({"a": LENGTHS, "b": WIDTHS}, budget={"a": 400, "b": 200}),
        epochs_and_stats,
    ),
    "sampler of two axes, in an epoch": (
        lambda: advanced(pc.BucketBatchSampler(list(zip(LENGTHS, WIDTHS)), budget=9000)),
        epochs_and_stats,
    ),
    "BatchIterator": (
        lambda: begun(pc.BucketBatchSampler(LENGTHS, budget=400, method="tight", weights=WEIGHTS)),
        lambda batches: [batches.state_dict(), list(batches)],
    ),
    "Stats": (
        lambda: pc.BucketBatchSampler({"a": LENGTHS, "b": WIDTHS}, batch_size=8).stats("b"),
        list,
    ),
    "loader of a tight sampler": (
        lambda: pc.make_loader(range(120), list, lengths=LENGTHS, budget=400, method="tight"),
        two_passes,
    ),
    "split stream": (split_stream, two_passes),
    "stream of files": (
        lambda: pc.BucketStream([3, 5, 4], int, budget=8, reader=functools.partial(range, 1)),
        two_passes,
    ),
    # A StreamIterator itself does not pickle.
    "split stream's state": (lambda: begun(split_stream()).state_dict(), continued),
    "stream checkpoint of two workers": (checkpoint, resumed),
    "Report": (
        checked_with_collate,
        lambda report: [list(map(problem_fields, report.problems)), report.lengths().tolist()],
    ),
    "Problem": (lambda: checked_with_collate().problems[0], problem_fields),
    "AudioLimits": (lambda: pc.audio.AudioLimits(max_channels=2), repr),
    "AudioFiles of a manifest": (
        lambda: pc.audio.AudioFiles(
            "clips.csv",
            path="file",
            segment=("start", "end"),
            types={"label": int},
            dtype=torch.int16,
            limits=pc.audio.AudioLimits(max_channels=2),
        ),
        corpus,
    ),
    "AudioFiles of rows": (
        lambda: pc.audio.AudioFiles([{"path": "ramp.wav", "label": "a"}], mono=True),
        corpus,
    ),
    "KaldiFbank": (
        lambda: pc.audio.KaldiFbank(8000, snip_edges=False, use_energy=True, scale=32768),
        features,
    ),
    "WhisperLogMel": (pc.audio.WhisperLogMel, features),
    "PadFeatures with its new options": (
        lambda: pc.audio.PadFeatures(
            pc.audio.KaldiFbank(8000), size=12, frames_first=True, normalize=True
        ),
        rounded_features,
    ),
    "SpecAugment, frames first": (
        lambda: pc.audio.SpecAugment(1, 2, 1, 2, frames_first=True),
        lambda augment: list(augment(torch.ones(9, 4)).shape),
    ),
    "TransformersCollate, padding-free": (
        lambda: transformers_collate("llama", "ForCausalLM", padding_free=True),
        lambda collate: plain(collate(TOKENS)),
    ),
    "TransformersCollate, with a decoder": (
        lambda: transformers_collate("t5", "ForSeq2SeqLM", multiple_of=4),
        lambda collate: plain(collate(TOKENS)),
    ),
}
