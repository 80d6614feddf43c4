"""Pre-train a tiny Llama on text shards, packed and padding-free, with FSDP and checkpoints.

    python examples/pretrain.py                               # on shards that it makes
    torchrun --nproc-per-node=2 examples/pretrain.py FOLDER   # on your own

FOLDER holds UTF-8 .txt files with one document on each line. Run it again to resume from the last
checkpoint, on any number of ranks and workers. It needs transformers, and torch 2.6 or later.
"""

import argparse
import functools
import os
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import padcollate as pc


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="a folder of .txt files")
    parser.add_argument("--out", type=Path, default="pretrain-out", help="for checkpoints")
    parser.add_argument("--tokenizer", help="a name or folder; by default a token is a byte")
    parser.add_argument("--capacity", type=int, default=256, help="a rank's tokens in a step")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    options = parser.parse_args()
    if options.folder and not any(options.folder.glob("*.txt")):
        parser.error(f"there is no .txt file in {options.folder}")
    return options


def make_shards(folder: Path) -> Path:
    """Files of very different sizes, so that some ranks run out long before others."""
    if dist.get_rank() == 0:
        folder.mkdir(parents=True, exist_ok=True)
        choose = random.Random(0).randrange
        for number, documents in enumerate([20, 300, 60, 10, 150, 40]):
            counts = (range(start := choose(50), start + choose(3, 30)) for _ in range(documents))
            lines = [" ".join(map(str, count)) + "\n" for count in counts]
            (folder / f"part{number}.txt").write_text("".join(lines), "utf-8")
    dist.barrier()
    return folder


def read(tokenizer: Any, file: Path) -> Iterator[dict[str, list[int]]]:
    with open(file, encoding="utf-8-sig") as lines:
        for text in filter(None, map(str.strip, lines)):
            tokens = [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id]
            yield {"input_ids": tokens, "labels": tokens}


def token_count(sample: dict[str, list[int]]) -> int:
    return len(sample["input_ids"])


def new_model(vocabulary: int, device: torch.device) -> Any:
    torch.manual_seed(0)  # each rank keeps its slice of the same weights
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=vocabulary, num_attention_heads=4, **sizes)
    model = transformers.LlamaForCausalLM(config)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def train_step(model: Any, optimizer: Any, batch: dict[str, Any], weight: float) -> float:
    loss = model(**batch).loss
    optimizer.zero_grad()
    (loss * weight).backward()
    optimizer.step()
    return loss.item()


def checkpoint(model: Any, optimizer: Any, loader: pc.Loader, step: int) -> dict[str, Any]:
    weights, moments = get_state_dict(model, optimizer)
    return {"weights": weights, "moments": moments, "loader": loader, "step": step}


def resume(out: Path, model: Any, optimizer: Any, loader: pc.Loader) -> int:
    """Load the last whole checkpoint, if there is one, and return its step."""
    saved = checkpoint(model, optimizer, loader, 0)
    for last in sorted(out.glob("step-*/.metadata"))[-1:]:  # dcp.save writes this file last
        dcp.load(saved, checkpoint_id=last.parent)
        weights, moments = saved["weights"], saved["moments"]
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return saved["step"]


def train(options: argparse.Namespace, device: torch.device) -> None:
    tokenizer = transformers.ByT5Tokenizer()
    if options.tokenizer:
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer)
    model = new_model(len(tokenizer), device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    files = (options.folder or make_shards(options.out / "shards")).glob("*.txt")
    reader = functools.partial(read, tokenizer)
    stream = pc.PackingStream(files, token_count, options.capacity, reader=reader, split=True)
    collate = pc.TransformersCollate(tokenizer, model=model, padding_free=True)
    loader = pc.make_loader(stream, collate, num_workers=options.workers)
    # With these weights every label counts the same, whichever rank has it.
    steps = pc.accumulate(pc.prefetch(loader, device))

    def save() -> None:
        folder = options.out / f"step-{step:09}"
        dcp.save(checkpoint(model, optimizer, loader, step), checkpoint_id=folder)

    step = resume(options.out, model, optimizer, loader)
    for epoch in range(loader.epoch, options.epochs):
        for ((batch, weight),) in steps:
            loss = train_step(model, optimizer, batch, weight)
            step += 1
            if step % 10 == 1 and dist.get_rank() == 0:
                print(f"epoch {epoch}, step {step}: loss {loss:.3f}", flush=True)
            if step % options.save_every == 0:
                save()
        if step % options.save_every:
            save()


def start_ranks() -> torch.device:
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), "nccl"
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:  # not under torchrun
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return device


if __name__ == "__main__":
    train(parse_options(), start_ranks())
    dist.destroy_process_group()
