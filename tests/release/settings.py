"""The sampler and stream settings whose batches are on record, and how they are digested.

Lengths come from plain arithmetic, so that they depend on no library's generator.
"""

import hashlib
import json

import padcollate as pc

SHAPES = {
    "spread": lambda i: 1 + i * 7919 % 499,
    "squares": lambda i: 1 + i * i % 97,
    "tailed": lambda i: 5 + 4000 // (10 + i * 613 % 389),
    "humps": lambda i: (20 if i * 31 % 7 < 4 else 400) + i * 17 % 23,
    "fractions": lambda i: 0.5 + i * 104729 % 3989 / 8,
    "with zeros": lambda i: i * 37 % 11 * 40,
    "long": lambda i: 16_000 + i * 48271 % 200_003,
    "bell": lambda i: 300 + i * 7919 % 499 + i * 613 % 389 + i * i % 997,
    "few": lambda i: (1000, 640, 410, 390, 390, 410, 640)[i * i % 101 % 7],
}


def lengths(case):
    """A shape's name gives one length a sample, a list gives axes, and a dict gives fields."""

    def of(shape):
        if isinstance(shape, dict):
            return {name: of(own) for name, own in shape.items()}
        if isinstance(shape, list):
            return list(zip(*map(of, shape)))
        return [SHAPES[shape](index) for index in range(case["count"])]

    return of(case["lengths"])


def epochs(case):
    """Whole epochs of the case's sampler, stream or loader, as lists of indices."""
    sizes, options = lengths(case), case["options"]
    if "weights" in case:
        options = {**options, "weights": lengths({**case, "lengths": case["weights"]})}
    if case["make"] == "pack_lengths":
        return pc.pack_lengths(sizes, **options).tolist()
    if case["make"] == "make_loader":
        given = {"lengths": sizes} if "budget" in options else {}
        loader = pc.make_loader(range(len(sizes)), list, **given, **options)
        return [list(loader), list(loader)]
    if case["make"].endswith("Stream"):
        batches = getattr(pc, case["make"])(range(len(sizes)), sizes.__getitem__, **options)
    else:
        batches = getattr(pc, case["make"])(sizes, **options)
    found = [list(batches)]
    if options.get("world_size", 1) == 1:
        found.append(list(batches))
    for epoch in (1, 5):
        batches.set_epoch(epoch)
        found.append(list(batches))
    return found


def digest(case):
    return hashlib.sha256(json.dumps(epochs(case)).encode()).hexdigest()[:16]
