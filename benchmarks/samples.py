"""The samples that more than one section times."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import padcollate as pc
from benchmarks import data

DIGITS = {"sample_rate": 8000, "n_fft": 256, "hop_length": 80, "n_mels": 40}
SPEECH = {"sample_rate": 16_000, "n_fft": 400, "hop_length": 160, "n_mels": 80}


def to_pad() -> dict[str, list[Any]]:
    random = np.random.default_rng(0)
    tokens = [torch.randint(30_000, (n,)) for n in random.integers(8, 257, 256)]
    return {
        "256 tensors of 8-256 tokens": tokens,
        "The same as lists": [sample.tolist() for sample in tokens],
        "32 waveforms of 32k-256k": [torch.randn(n) for n in random.integers(32_000, 256_001, 32)],
        "32 of `[200-1600, 80]`": [torch.randn(n, 80) for n in random.integers(200, 1601, 32)],
    }


def to_stack() -> dict[str, list[Any]]:
    return {
        f"Stack {count} `({shape}, int)`": [(torch.randn(shape), label) for label in range(count)]
        for count, shape in ((32, [3, 224, 224]), (64, [3, 32, 32]), (256, [16]))
    }


def padding_tokenizer() -> Any:
    """A transformers tokenizer that knows only its pad token."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"[PAD]": 0}, unk_token="[PAD]"))
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")


def dicts_to_pad() -> dict[str, list[Any]]:
    random = np.random.default_rng(0)
    tokens = [
        {
            "input_ids": torch.randint(30_000, (n,)),
            "labels": torch.randint(30_000, (n,)),
            "label": 1,
        }
        for n in random.integers(8, 257, 320)
    ]
    orb = [
        {
            "descriptors": torch.randint(256, (n, 32), dtype=torch.uint8),
            "keypoints": torch.rand(n, 2),
            "label": 1,
        }
        for n in random.integers(50, 501, 320)
    ]
    return {
        "32 dicts: two token fields, a label": tokens,
        "32 dicts: ORB descriptors, keypoints, a label": orb,
    }


def pairs_to_stack() -> dict[str, tuple[list[Any], int]]:
    """Samples, and how many batches of them make an epoch."""
    return {
        f"Stack 32 `({shape}, int)`": (
            [(torch.randn(shape), label) for label in range(64)],
            batches,
        )
        for shape, batches in (([3, 224, 224], 20), ([3, 32, 32], 200), ([16], 200))
    }


def large_batches() -> dict[str, list[Any]]:
    """Two batches' worth of each."""
    lengths = np.random.default_rng(0).integers(200, 1601, 64)
    return {
        "Stack 32 `([3, 224, 224], int)`": [(torch.randn(3, 224, 224), i) for i in range(64)],
        "Pad 32 `[200-1600, 80]`": [torch.randn(n, 80) for n in lengths],
    }


def digits() -> list[Tensor]:
    paths = np.random.default_rng(0).permutation(data.fsdd())[:320]
    return [pc.audio.load(path)[0][0] for path in paths]


def speech() -> list[Tensor]:
    """32 clips with lengths from LibriSpeech."""
    joined = torch.cat([pc.audio.load(p)[0][0] for p in sorted(data.DATA.glob("speech/*.flac"))])
    lengths = np.random.default_rng(0).choice(data.corpus("LibriSpeech")[0], 32)
    return [joined[:length].clone() for length in lengths]


class Small:
    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"tokens": torch.ones(5 + index % 40), "label": index % 7, "id": str(index)}
