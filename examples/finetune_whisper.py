"""Fine-tune Whisper on a manifest of recordings and their texts, with transformers' Trainer.

    python examples/finetune_whisper.py             # on beeps that it makes
    python examples/finetune_whisper.py train.csv   # on your own

The manifest has a column of paths, such as path or file_name, and one named text, transcript,
transcription or sentence. A folder stands for the one manifest in it, such as metadata.csv.
It needs transformers and accelerate, and downloads the model (150 MB).
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import transformers

import padcollate as pc
from padcollate.audio import AudioFiles, PadFeatures, WhisperLogMel

RATE = 16_000
TEXT_COLUMNS = ("text", "transcript", "transcription", "sentence")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifest", nargs="?", type=Path)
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
    if source.is_dir():
        found = [path for path in source.iterdir() if path.suffix in (".csv", ".tsv", ".jsonl")]
        if len(found) != 1:
            raise SystemExit(f"{source} has {len(found)} manifests. Name the one to use.")
        source = found[0]
    clips = AudioFiles(source, sample_rate=RATE, mono=True, unreadable="none")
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


def main() -> None:
    options = parse_options()
    clips, column = open_corpus(options.manifest or make_beeps(options.out / "beeps"))
    processor = transformers.AutoProcessor.from_pretrained(options.model)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(options.model)
    if model.generation_config.is_multilingual:
        processor.tokenizer.set_prefix_tokens(language=options.language, task="transcribe")
        model.generation_config.language = options.language
        model.generation_config.task = "transcribe"

    samples = clips.map(functools.partial(to_sample, processor.tokenizer, column))
    features = PadFeatures(WhisperLogMel(model.config.num_mel_bins))
    collate = pc.TransformersCollate(processor, model=model, fields={"input_features": features})
    arguments = transformers.TrainingArguments(
        options.out,
        num_train_epochs=options.epochs,
        per_device_train_batch_size=options.batch_size,
        learning_rate=options.learning_rate,
        dataloader_num_workers=options.workers,
        logging_strategy="epoch",
        save_strategy="no",
    )
    trainer = transformers.Trainer(model, arguments, collate, samples, processing_class=processor)
    trainer.train()
    trainer.save_model()
    for entry in trainer.state.log_history[:-1]:
        print(f"epoch {entry['epoch']:.0f}: loss {entry['loss']:.3f}")
    print(f"The model is in {options.out}")


if __name__ == "__main__":
    main()
