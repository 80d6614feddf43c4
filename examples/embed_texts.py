"""Embed each line of a text file, in batches of similar length, and keep the file's order.

    python examples/embed_texts.py             # a few lines of its own
    python examples/embed_texts.py TEXTS.txt   # your own, in UTF-8

Row i of the saved array is line i, blank or not, and equals what sentence-transformers' `encode`
gives. It needs transformers, and downloads the model (90 MB).
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import padcollate as pc

# This model was trained to give the normalised mean over a text's first 256 tokens.
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 256

LINES = [
    "The cat is asleep.",
    "Shares fell sharply after the bank raised interest rates for the third time this year.",
    "Boil the pasta in plenty of salted water.",
    "A kitten has curled up on the sofa for a long nap in the afternoon sun.",
    "Markets dropped.",
]


def read_lines(path: Path) -> list[str]:
    try:
        # Not splitlines(), which also splits at form feeds and would shift every later row.
        with path.open(encoding="utf-8-sig") as file:
            return [line.removesuffix("\n") for line in file]
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"Cannot read {path} as UTF-8 text: {error}") from None


@torch.inference_mode()
def embed(texts: list[str], tokenizer: Any, model: Any, budget: int = 1024) -> np.ndarray:
    """A unit vector for each text. A batch holds at most `budget` tokens, with its padding."""
    ids = tokenizer(texts, truncation=True, max_length=MAX_TOKENS)["input_ids"]
    pad = pc.Pad(value=tokenizer.pad_token_id)
    loader = pc.make_loader(ids, pad, lengths=[len(row) for row in ids], budget=budget)
    means = []
    for tokens in pc.prefetch(loader, model.device):
        states = model(tokens.data, attention_mask=tokens.mask()).last_hidden_state
        means.append(tokens.with_data(states).pool("mean"))
    in_order = loader.restore_order(torch.cat(means))
    return torch.nn.functional.normalize(in_order).cpu().numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", nargs="?", type=Path, help="a file with one text on each line")
    parser.add_argument("--out", type=Path, default=Path("embed-out/embeddings.npy"))
    parser.add_argument("--budget", type=int, default=1024, help="tokens in a batch, at most")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    texts = read_lines(options.texts) if options.texts else LINES
    if not texts:
        raise SystemExit(f"{options.texts} is empty.")
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL).to(options.device)
    vectors = embed(texts, tokenizer, model, options.budget)

    options.out.parent.mkdir(parents=True, exist_ok=True)
    with options.out.open("wb") as file:
        np.save(file, vectors)
    print(f"Saved {list(vectors.shape)} to {options.out}. The first line, and those nearest to it:")
    similarities = vectors @ vectors[0]
    for row in np.argsort(-similarities, kind="stable")[:3]:
        print(f"{similarities[row]:5.2f}  line {row + 1}: {texts[row]:.80}")


if __name__ == "__main__":
    main()
