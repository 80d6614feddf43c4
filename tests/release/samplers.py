"""The samplers whose states are on record, and how to read what is left of their epoch.

Lengths come from plain arithmetic, so that they depend on no library's generator.
"""

import hashlib
import json

import padcollate as pc

SHAPES = {
    "spread": lambda i: 1 + i * 7919 % 499,
    "squares": lambda i: 1 + i * i % 97,
    "tailed": lambda i: 5 + 4000 // (10 + i * 613 % 389),
    "fractions": lambda i: 0.5 + i * 104729 % 3989 / 8,
    "zeros": lambda i: i * 37 % 11 * 40,
    "long": lambda i: 16_000 + i * 48271 % 200_003,
    "bell": lambda i: 300 + i * 7919 % 499 + i * 613 % 389 + i * i % 997,
    "few": lambda i: (1000, 640, 410, 390, 390, 410, 640)[i * i % 101 % 7],
    "rare": lambda i: 40 if i % 50 == 0 else 1,
}
# In a stored expression, `spread(300)` is 300 lengths of that shape.
NAMES = {
    name: lambda count, shape=shape: list(map(shape, range(count)))
    for name, shape in SHAPES.items()
}


def on_ranks(code, ranks):
    """The sampler on each rank. `code` has `**place` where the rank goes."""
    places = [{"rank": rank, "world_size": ranks} for rank in range(ranks)] if ranks > 1 else [{}]
    return [eval(code, {"pc": pc, "place": place, **NAMES}) for place in places]


def resumed(code, ranks, state):
    """Each rank's iterator, with the state loaded."""
    iterators = [iter(sampler) for sampler in on_ranks(code, ranks)]
    for iterator in iterators:
        iterator.load_state_dict(state)
    return iterators


def samples_in(shares):
    """The number of samples in every rank's batches, and a digest of which they are."""
    samples = sorted(index for share in shares for batch in share for index in batch)
    return [len(samples), hashlib.sha256(json.dumps(samples).encode()).hexdigest()[:16]]
