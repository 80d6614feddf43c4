"""The WebDataset audio recipe and a streaming table under Lightning, stopped and resumed."""

import json
import os
import signal
import sys
from pathlib import Path

import datasets
import lightning
import soundfile
import torch
import webdataset

import padcollate as pc
from tests.frameworks.manual import follow
from tests.jobs.with_lightning import new_trainer

STOP = 4


def audio_loader(workers):
    recipe = follow("WebDataset shards", result="loader", wds=webdataset, soundfile=soundfile)
    return pc.make_loader(recipe.dataset, recipe.collate_fn, num_workers=workers)


def table_loader(workers):
    files = sorted(map(str, Path().glob("*.jsonl")))
    table = datasets.load_dataset("json", data_files=files, streaming=True, cache_dir="cache")
    table = table["train"].shuffle(seed=0, buffer_size=20).map(lambda row: {"x": [1.0] * row["n"]})
    stream = pc.BucketStream(table, lambda row: row["n"], budget=60, buffer_size=30)
    collate = pc.Collate(pc.Pad())
    return pc.make_loader(
        stream, lambda rows: collate([(row["x"], row["text"]) for row in rows]), num_workers=workers
    )


class Recording(lightning.LightningModule):
    def __init__(self, record):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
        self.record, self.steps = record, []

    def training_step(self, batch):
        padded, texts = batch
        self.steps.append([self.current_epoch, list(texts)])
        Path(f"{self.record}{self.global_rank}.json").write_text(json.dumps(self.steps))
        return self.layer(padded.data.mean()[None]).sum()

    def on_train_batch_end(self, *_):
        if self.record.endswith("killed") and self.global_step == STOP:
            self.trainer.save_checkpoint(f"{self.record}.ckpt")
            self.trainer.should_stop = True
            if self.record.startswith("table"):  # the last job
                os.kill(os.getpid(), signal.SIGKILL)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    ranks = int(os.environ["WORLD_SIZE"])
    for name, new_loader in (("audio", audio_loader), ("table", table_loader)):
        trainer = new_trainer(".", devices=ranks, max_epochs=2, enable_checkpointing=False)
        if ranks == 3:
            trainer.fit(Recording(f"{name}-killed"), new_loader(1))
        else:
            trainer.fit(
                Recording(f"{name}-resumed"), new_loader(2), ckpt_path=f"{name}-killed.ckpt"
            )
