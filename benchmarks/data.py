"""Real recordings and lengths, read in place."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parent.parent
DATA = Path(os.environ.get("PADCOLLATE_DATA", ROOT.parent / "shared" / "data"))

_CORPORA = {
    "LibriSpeech": ("librispeech-train-clean-100.txt", 16_000),
    "LJSpeech": ("ljspeech.txt", 22_050),
    "AMI": ("ami-train-turns.txt", 1_000),
}


def corpus(name: str) -> tuple[NDArray[np.int64], int]:
    """The lengths, and their units in a second."""
    file, rate = _CORPORA[name]
    return np.loadtxt(DATA / "lengths" / file, np.int64), rate


def many_lengths(count: int) -> NDArray[np.int64]:
    """LibriSpeech's lengths, drawn again and jittered."""
    random = np.random.default_rng(0)
    return random.choice(corpus("LibriSpeech")[0], count) + random.integers(0, 80, count)


def tokens(file: str) -> NDArray[np.int64]:
    """A histogram's lengths, in random order."""
    lengths, counts = np.loadtxt(DATA / "tokens" / file, np.int64).T
    return np.random.default_rng(0).permutation(np.repeat(lengths, counts))


def fsdd() -> list[Path]:
    return sorted((DATA / "fsdd").glob("*.wav"))
