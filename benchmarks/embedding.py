"""examples/embed_texts.py against sentence-transformers' `encode`, on the same weights."""

import functools
from typing import Any

import numpy as np
import sentence_transformers

from benchmarks import data, report
from benchmarks.measure import OURS, race
from examples import embed_texts

_TEXTS = 128


def _texts(tokenizer: Any) -> list[str]:
    """Made-up lines of common words, with the lengths of SQuAD's samples divided by four."""
    random = np.random.default_rng(0)
    words = [word for word in tokenizer.convert_ids_to_tokens(range(2000, 6000)) if word.isalpha()]
    lengths = data.tokens(data.TOKEN_SETS["SQuAD"][0])[:_TEXTS] // 4
    return [" ".join(random.choice(words, length)) for length in lengths]


def run() -> None:
    peer = sentence_transformers.SentenceTransformer(embed_texts.MODEL, device="cpu").eval()
    texts = _texts(peer.tokenizer)
    ours = functools.partial(embed_texts.embed, texts, peer.tokenizer, peer[0].auto_model)
    # On a CPU a smaller batch than its default can suit encode better, since it pads less.
    encoders = {
        name: functools.partial(peer.encode, texts, batch_size=size, show_progress_bar=False)
        for name, size in (("`encode`", 32), ("`encode(batch_size=16)`", 16))
    }
    expected = ours()
    for encode in encoders.values():
        np.testing.assert_allclose(encode(), expected, atol=1e-5)
    times = race({OURS: ours, **encoders}, rounds=3)
    report.table("Embedding texts", "Work", "Time", *[f"vs {name}" for name in encoders])
    ratios = [report.ratio(times[name] / times[OURS]) for name in encoders]
    report.row(f"{_TEXTS} lines", report.seconds(times[OURS]), *ratios)
