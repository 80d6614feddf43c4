"""Record what the installed release stores: `python -m tests.release.record`.

It writes to `tests/stored/VERSION`, and never over a file that is there.
"""

import io
import itertools
import json
import pickle

import torch

import padcollate as pc
from tests.processes import ROOT, on_ranks
from tests.release import loaders, objects, samplers
from tests.test_docs import manual

FOLDER = ROOT / "tests" / "stored" / pc.__version__

BUCKETS = [
    "spread(700), budget=2000",
    "spread(700), budget=2000, shuffle=False",
    "spread(700), budget=2000, method='fast'",
    "spread(700), batch_size=8, largest_first=True, seed=3",
    "tailed(900), budget=350, batch_size=20, multiple_of=8, oversized='skip'",
    "tailed(900), budget=300, oversized='alone'",
    "zeros(500), budget=1600, boundaries=[50, 200, 400]",
    "fractions(9000), budget=2000.5",
    "spread(700), budget=2000, weights=squares(700)",
    "spread(700), batch_size=8, weights=rare(700), samples_per_epoch=1003",
    "tailed(900), budget=300, oversized='alone', samples_per_epoch=400",
    "spread(700), batch_size=8, groups=few(700), distinct=squares(700), drop_last=True",
    "bell(90_000), budget=20_000, weights=squares(90_000)",
]
OTHERS = [
    "pc.BucketBatchSampler(spread(700), budget=2000, pool_batches=7, **place)",
    "pc.BucketBatchSampler({'a': spread(700), 't': squares(700)}, budget={'a': 2000, 't': 400},"
    " multiple_of={'t': 4}, **place)",
    "pc.BucketBatchSampler({'a': spread(700), 't': squares(700)}, batch_size=8,"
    " weights=rare(700), **place)",
    "pc.BucketBatchSampler(list(zip(spread(700), squares(700))), budget=150_000, **place)",
    "pc.BucketBatchSampler(list(zip(spread(700), squares(700))), budget=150_000,"
    " weights=squares(700), largest_first=True, **place)",
    "pc.make_loader([[1] * n for n in squares(700)], pc.Pad(multiple_of=16), lengths=squares(700),"
    " budget=500, shuffle=True, **place).batch_sampler",
    "pc.make_loader([[1] * n for n in squares(700)], pc.Bucket([20, 50], truncate='keep_start'),"
    " lengths=squares(700), budget=500, shuffle=True, **place).batch_sampler",
]
PACKINGS = [
    "spread(700), 512",
    "few(900), 1200, rows=3, seed=5",
    "zeros(500), 380, oversized='alone', shuffle=False",
    "fractions(3000), 450.5, oversized='skip'",
    "spread(700), 512, rows=2, weights=rare(700)",
]
SAMPLERS = OTHERS + [
    f"pc.{kind}({arguments}, **place)"
    for kind, cases in (("BucketBatchSampler", BUCKETS), ("PackingBatchSampler", PACKINGS))
    for arguments in cases
]
# The number of ranks in each part of an epoch.
RUNS = [(1,), (3, 2)]


def sampler_state(code, run):
    """A state from part of the way through an epoch, and the samples that follow it."""
    first = samplers.on_ranks(code, run[0])[0]
    first.set_epoch(2)
    steps = len(first) // 4
    state = objects.state_after(iter(first), steps)
    for ranks in run[1:]:
        state = objects.state_after(samplers.resumed(code, ranks, state)[0], steps)
    left = samplers.samples_in(samplers.resumed(code, run[-1], state))
    return {"sampler": code, "ranks": run[-1], "state": state, "left": left}


def stream_checkpoint(name, workers):
    steps = len(list(objects.stream_loader(name, workers))) // 2
    loader = objects.stream_loader(name, workers)
    batches = iter(loader)
    list(itertools.islice(batches, steps))
    state = pickle.dumps(loader.state_dict())
    return {"stream": name, "workers": workers, "state": state, "rest": list(batches)}


def loader_state(name, ranks, workers):
    found = on_ranks(ranks, loaders.state_and_rest, name, workers)
    left = sorted(number for _, rest in found for number in rest)
    return {"loader": name, "ranks": ranks, "workers": workers, "state": found[0][0], "left": left}


def even_steps_states(rank):
    """From before any rank has run out, and from after."""
    steps = objects.even_steps_on_ranks()
    taken = [(batch, json.dumps(steps.state_dict())) for batch in steps]
    batches = [batch for batch, _ in taken]
    return [{"state": json.loads(taken[n][1]), "rest": batches[n + 1 :]} for n in (0, 5)]


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def pickled(make, use):
    return {"pickle": pickle.dumps(make()), "gives": json.dumps(use(make()))}


def lines(cases):
    return ("[\n" + ",\n".join(map(json.dumps, cases)) + "\n]\n").encode()


def main():
    streams = itertools.product(objects.STREAMS, (0, 2))
    files = {
        f"manual-{pc.__version__}.json": lambda: json.dumps(manual(), indent=1).encode(),
        "sampler-epochs.json": lambda: lines(
            sampler_state(code, run) for code in SAMPLERS for run in RUNS
        ),
        "loader-states.json": lambda: lines(
            loader_state(name, *readers) for name in loaders.LOADERS for readers in [(1, 0), (2, 2)]
        ),
        "stream-checkpoints.pkl": lambda: pickle.dumps([stream_checkpoint(*s) for s in streams]),
        "even-steps-states.json": lambda: lines(on_ranks(2, even_steps_states)),
        "config.json": lambda: lines([objects.every_rule().to_config()]),
        "batches.pt": lambda: saved(objects.every_batch()),
        "model.pt": lambda: saved(objects.model()),
        "rules.pkl": lambda: pickle.dumps({n: pickled(*o) for n, o in objects.RULES.items()}),
    }
    FOLDER.mkdir(exist_ok=True)
    for name, content in files.items():
        if not (FOLDER / name).exists():
            (FOLDER / name).write_bytes(content())


if __name__ == "__main__":
    main()
