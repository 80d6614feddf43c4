"""Fine-tune Whisper on recordings and their texts, and report its word error rate before and after.

    python examples/finetune_whisper.py             # on beeps that it makes
    python examples/finetune_whisper.py train.csv   # on your own

Give it a manifest, a folder with one manifest in it, or a datasets table that was saved to disk.
The texts are in a column named text, transcript, transcription or sentence. It needs transformers
and accelerate, downloads the model (150 MB), and saves the result in whisper-out/.
"""

import argparse
import functools
import operator
import re
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import transformers

import padcollate as pc
from padcollate.audio import AudioFiles, PadFeatures, WhisperLogMel

RATE = 16_000
TEXT_COLUMNS = ("text", "transcript", "transcription", "sentence")


class WeightedTrainer(pc.TrainerMixin, transformers.Trainer): ...  # each token counts the same


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", nargs="?", type=Path)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--language", default="en")
    parser.add_argument("--out", type=Path, default=Path("whisper-out"))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    parser.add_argument("--workers", type=int, default=0)
    return parser.parse_args()


def make_beeps(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    beep = np.concatenate([0.3 * np.sin(np.arange(4000) / 5), np.zeros(4000)])
    lines = ["path,text"]
    for count, word in enumerate(["Two", "Three", "Four", "Five"], 2):
        soundfile.write(folder / f"{count}.wav", np.tile(beep, count), RATE)
        lines.append(f"{count}.wav,{word} beeps.")
    (folder / "beeps.csv").write_text("\n".join(lines))
    return folder


def open_corpus(source: Path) -> tuple[AudioFiles, str]:
    """The clips that Whisper can take, and the name of their column of texts."""
    corpus: Any = source
    if (source / "dataset_info.json").exists():
        import datasets

        corpus = datasets.load_from_disk(source)
    elif source.is_dir():
        found = [path for path in source.iterdir() if path.suffix in (".csv", ".tsv", ".jsonl")]
        if len(found) != 1:
            raise SystemExit(f"{source} has {len(found)} manifests. Name the one to use.")
        corpus = found[0]
    clips = AudioFiles(corpus, sample_rate=RATE, mono=True, unreadable="none")
    first = next(filter(None, clips), {})
    column = next((name for name in TEXT_COLUMNS if name in first), None)
    if column is None:
        raise SystemExit(f"{source} has no readable clip with a column among {TEXT_COLUMNS}.")
    # Every clip is decoded once, since damage in the middle of a file shows only then.
    usable = clips.select(
        bool(clip) and clip.get(column) not in (None, "") and len(clip["audio"]) <= 30 * RATE
        for clip in clips
    )
    print(f"{len(usable)} of {len(clips)} clips can be read, have a text and last at most 30 s.")
    return usable, column


def to_sample(tokenizer: Any, column: str, clip: dict[str, Any]) -> dict[str, Any]:
    # Whisper's texts start with a space.
    return {"input_features": clip["audio"], "labels": tokenizer(f" {clip[column]}").input_ids}


def word_errors(reference: list[str], guess: list[str]) -> int:
    """The fewest words to insert, delete or replace."""
    costs = list(range(len(guess) + 1))
    for word in reference:
        above, costs = costs, [costs[0] + 1]
        for at, other in enumerate(guess):
            costs.append(min(above[at] + (word != other), above[at + 1] + 1, costs[at] + 1))
    return costs[-1]


def word_error_rate(model: Any, processor: Any, clips: AudioFiles, column: str) -> float:
    features = PadFeatures(WhisperLogMel(model.config.num_mel_bins))
    loader = pc.make_loader(clips.map(operator.itemgetter("audio")), features, batch_size=8)
    texts = []
    for audio in pc.prefetch(loader, model.device):
        ids = model.eval().generate(audio.data, attention_mask=audio.mask(), max_new_tokens=128)
        texts += processor.batch_decode(ids, skip_special_tokens=True)
    references, guesses = (
        [re.findall(r"[\w']+", str(text).lower()) for text in each]
        for each in (clips.column(column), loader.restore_order(texts))
    )
    return sum(map(word_errors, references, guesses)) / max(1, sum(map(len, references)))


def main() -> None:
    options = parse_options()
    clips, column = open_corpus(options.corpus or make_beeps(options.out / "beeps"))
    processor = transformers.AutoProcessor.from_pretrained(options.model)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(options.model)
    if model.generation_config.is_multilingual:
        processor.tokenizer.set_prefix_tokens(language=options.language, task="transcribe")
        model.generation_config.language = options.language
        model.generation_config.task = "transcribe"

    train, test = clips, clips
    if len(clips) >= 20:
        is_held_out = np.arange(len(clips)) % 10 == 0
        train, test = clips.select(~is_held_out), clips.select(is_held_out)
    samples = train.map(functools.partial(to_sample, processor.tokenizer, column))
    fields = {"input_features": PadFeatures(WhisperLogMel(model.config.num_mel_bins))}
    collate = pc.TransformersCollate(processor, model=model, fields=fields)
    arguments = transformers.TrainingArguments(
        options.out,
        num_train_epochs=options.epochs,
        per_device_train_batch_size=options.batch_size,
        learning_rate=options.learning_rate,
        dataloader_num_workers=options.workers,
        logging_strategy="epoch",
        save_strategy="no",
    )
    trainer = WeightedTrainer(model, arguments, collate, samples, processing_class=processor)
    before = word_error_rate(model, processor, test, column)
    trainer.train()
    after = word_error_rate(model, processor, test, column)
    trainer.save_model()
    for entry in trainer.state.log_history[:-1]:
        print(f"epoch {entry['epoch']:.0f}: loss {entry['loss']:.3f}")
    kind = "training" if test is train else "held-out"
    print(f"Word error rate on {len(test)} {kind} clips: {before:.1%} before, {after:.1%} after")


if __name__ == "__main__":
    main()
