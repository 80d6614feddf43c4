"""Datasets that are broken on purpose, and some that only look odd."""

import numpy as np
import scipy.sparse
import torch


def spoiled(make, changes, count=100):
    return [changes[index] if index in changes else make(index) for index in range(count)]


def clip(index):
    return torch.zeros(1, 8, 501), 0.5


def mono(index):
    return {"audio": torch.zeros(1, 100 + 7 * index), "sample_rate": 8000, "path": f"{index}.wav"}


def image(index):
    return {"image": np.zeros((32, 32, 3), np.uint8), "label": index % 3}


def tokens(index):
    return {"ids": list(range(index % 17)), "text": "some text"}


class Raising:
    def __len__(self):
        return 100

    def __getitem__(self, index):
        if index in (4, 61):
            raise StopIteration("bad file")
        return clip(index)


def endless():
    sample = {}
    sample["again"] = sample
    return sample


def stereo(index):
    return {**mono(index), "audio": torch.zeros(2, 300)}


# Each has one problem: its kind, field and indices.
BROKEN = {
    "short clip": (spoiled(clip, {61: (torch.zeros(1, 8, 498), 0.5)}), "size", 0, [61]),
    "long clip first": (spoiled(clip, {0: (torch.zeros(1, 8, 502), 0.5)}), "size", 0, [0]),
    "one stereo": (spoiled(mono, {9: stereo(9)}), "size", "audio", [9]),
    "a third stereo": (
        spoiled(mono, {i: stereo(i) for i in range(33)}),
        "size",
        "audio",
        list(range(33)),
    ),
    "other mel count": (
        [torch.zeros(64 if i < 20 else 80, 30 + i) for i in range(100)],
        "size",
        None,
        list(range(20)),
    ),
    "narrow image": (
        spoiled(image, {5: {**image(5), "image": np.zeros((32, 31, 3), np.uint8)}}),
        "size",
        "image",
        [5],
    ),
    "rgba": (
        spoiled(image, {6: {**image(6), "image": np.zeros((32, 32, 4), np.uint8)}}),
        "size",
        "image",
        [6],
    ),
    "grey": (
        spoiled(image, {7: {**image(7), "image": np.zeros((32, 32), np.uint8)}}),
        "rank",
        "image",
        [7],
    ),
    "float64": (spoiled(clip, {0: (torch.zeros(1, 8, 501).double(), 0.5)}), "dtype", 0, [0]),
    "float label": (spoiled(image, {8: {**image(8), "label": 1.0}}), "dtype", "label", [8]),
    "text label": (spoiled(image, {8: {**image(8), "label": "1"}}), "type", "label", [8]),
    "missing key": (spoiled(tokens, {3: {"ids": [1]}, 40: {"ids": [2]}}), "keys", None, [3, 40]),
    "extra key first": (spoiled(tokens, {0: {**tokens(2), "boxes": [[1.0]]}}), "keys", None, [0]),
    "short tuple": (spoiled(clip, {2: clip(2)[:1]}), "keys", None, [2]),
    "tuple among dicts": (spoiled(tokens, {2: ([1], "a")}), "type", None, [2]),
    "none field": (spoiled(tokens, {11: {"ids": None, "text": ""}}), "none", "ids", [11]),
    "none sample": (spoiled(clip, {99: None}), "none", None, [99]),
    "none in a list": (spoiled(tokens, {12: {"ids": [1, None], "text": ""}}), "type", "ids", [12]),
    "nan": (spoiled(clip, {13: (torch.full((1, 8, 501), torch.nan), 0.5)}), "nonfinite", 0, [13]),
    "infinite label": (spoiled(clip, {14: (clip(0)[0], float("inf"))}), "nonfinite", 1, [14]),
    "nested": (
        spoiled(lambda i: {"a": {"b": np.ones(4)}}, {15: {"a": {"b": np.full(4, -np.inf)}}}),
        "nonfinite",
        "a.b",
        [15],
    ),
    "device": (
        spoiled(clip, {16: (torch.zeros(1, 8, 501, device="meta"), 0.5)}),
        "device",
        0,
        [16],
    ),
    "rate": (
        spoiled(mono, {17: {**mono(17), "sample_rate": 44_100}}),
        "sample_rate",
        "sample_rate",
        [17],
    ),
    "transposed": (
        [torch.zeros(80, 99 + i) if i % 10 else torch.zeros(99 + i, 80) for i in range(100)],
        "size",
        None,
        list(range(0, 100, 10)),
    ),
    "channels last": (
        [torch.zeros((3, 64, 64) if i % 4 else (64, 64, 3)) for i in range(100)],
        "size",
        None,
        list(range(0, 100, 4)),
    ),
    "one in four": ([torch.zeros(80, n) for n in (501, 501, 498, 501)], "size", None, [2]),
    "exception": (Raising(), "exception", None, [4, 61]),
    "contains itself": (spoiled(tokens, {18: endless()}), "exception", None, [18]),
}

_random = np.random.default_rng(0)
CLEAN = {
    "token lists": spoiled(tokens, {}),
    "tokens mostly cut at a maximum": [[1] * min(64, 20 + 9 * i) for i in range(200)],
    "random crops": [(torch.zeros(3, *_random.integers(20, 40, 2)), i) for i in range(100)],
    "portrait and landscape": [
        torch.zeros((3, 24, 32) if i % 3 else (3, 32, 24)) for i in range(100)
    ],
    "boxes": [{"boxes": [[0.5, 1, 2, 3]] * (i % 4), "names": ["a"] * (i % 4)} for i in range(100)],
    "scores from json": [
        {"score": 1 if i % 2 else 0.5, "vector": [i % 2 or 0.5] * 3} for i in range(100)
    ],
    "large halves": [torch.full((300,), 6e4, dtype=torch.float16)] * 10,
    "objects": [
        {"tags": {i}, "spans": [[1]] + [[1, 2]] * (i % 9), "x": np.float32(i)} for i in range(100)
    ],
    "sparse": [(row, torch.ones(3).to_sparse()) for row in scipy.sparse.identity(9, format="csr")],
    "token tuples": [{"ids": tuple(range(i % 9)), "size": (4, 3)} for i in range(50)],
    "hashes": [{"id": 2**63 + i} for i in range(9)],
    "square tables": [torch.zeros(n, n) for n in range(9, 40)],
    "numbers": list(range(10)),
    "one sample": [clip(0)],
}
