"""Fine-tune a small chat model with LoRA, on the assistant's turns only, in batches with a budget.

    python examples/chat_finetune.py               # on chats that it makes
    python examples/chat_finetune.py CHATS.jsonl   # on your own
    torchrun --nproc-per-node=2 examples/chat_finetune.py CHATS.jsonl --resume

Each line of the file is {"messages": [{"role": "user", "content": "..."}, ...]}. It needs
transformers, accelerate, datasets and peft, and downloads the model (270 MB).
"""

import argparse
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers

import padcollate as pc

Chat = list[dict[str, str]]


class BucketTrainer(pc.TrainerMixin, transformers.Trainer): ...


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("chats", nargs="?", type=Path, help="a JSONL file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("chat-out"))
    parser.add_argument("--budget", type=int, default=160, help="tokens in a batch, at least")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--resume", action="store_true", help="from the last checkpoint in --out")
    return parser.parse_args()


def made_up_chats() -> datasets.Dataset:
    """An assistant with a habit that is quick to learn and easy to see."""
    chats = [
        [
            {"role": "user", "content": f"What comes after {number}?"},
            {"role": "assistant", "content": f"Beep! {number + 1}. Boop!"},
        ]
        for number in range(44)
    ]
    return datasets.Dataset.from_dict({"messages": chats})


def tokenize(chat: Chat, tokenizer: Any) -> dict[str, list[int]]:
    """Mark the assistant's turns. return_assistant_tokens_mask works with few templates."""
    for message in chat:
        has_others = any(message[key] is not None for key in message.keys() - {"role", "content"})
        if has_others or not isinstance(message.get("content"), str):
            raise ValueError(f"A message needs just a role and a text as content: {message!r:.200}")
    text = tokenizer.apply_chat_template(chat, tokenize=False)
    answers = []
    for turn, message in enumerate(chat):
        if turn and message["role"] == "assistant":
            start = prompt(chat[:turn], tokenizer)
            end = tokenizer.apply_chat_template(chat[: turn + 1], tokenize=False)
            if not (text.startswith(end) and end.startswith(start)):
                raise ValueError("This chat template rewrites earlier turns. Use another model.")
            answers.append(range(len(start), len(end)))
    if not answers:
        raise ValueError(f"This chat has no turn with the role 'assistant': {chat!r:.200}")
    tokens = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    mask = [int(any(end - 1 in answer for answer in answers)) for _, end in tokens.offset_mapping]
    return {"input_ids": tokens.input_ids, "assistant_masks": mask}


def prompt(chat: Chat, tokenizer: Any) -> str:
    return tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)


def reply(chat: Chat, model: Any, tokenizer: Any) -> str:
    inputs = tokenizer(prompt(chat, tokenizer), add_special_tokens=False, return_tensors="pt")
    ids = model.eval().generate(**inputs.to(model.device), max_new_tokens=16, do_sample=False)
    return tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def main() -> None:
    options = parse_options()
    chats = datasets.Dataset.from_json(str(options.chats)) if options.chats else made_up_chats()
    if "messages" not in chats.column_names:
        raise SystemExit(f'Each line needs "messages". These have: {chats.column_names}')
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    table = chats.map(
        lambda row: tokenize(row["messages"], tokenizer), remove_columns=chats.column_names
    )

    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=16)
    model = peft.get_peft_model(model, adapter)

    collate = pc.TransformersCollate(tokenizer, model=model, labels="assistant_masks")
    batching = {"budget": max(options.budget, int(pc.measure_lengths(table, "input_ids").max()))}
    train, held_out = table.train_test_split(0.1, seed=0).values()
    arguments = transformers.TrainingArguments(
        options.out,
        num_train_epochs=options.epochs,
        learning_rate=options.learning_rate,
        logging_steps=0.1,
        eval_strategy="epoch",
        save_steps=0.25,
        save_total_limit=2,
        use_cpu=not torch.accelerator.is_available(),
    )
    trainer = BucketTrainer(model, arguments, collate, train, held_out, batching=batching)

    first = chats[0]["messages"]
    question = first[: max(i for i, turn in enumerate(first) if turn["role"] == "assistant")]
    say = trainer.accelerator.print
    say("Before:", repr(reply(question, model, tokenizer)))
    trainer.train(resume_from_checkpoint=options.resume)
    trainer.save_model()
    say("After:", repr(reply(question, model, tokenizer)))
    say(f"The held-out loss is {trainer.evaluate()['eval_loss']:.6f}.")
    say(f"The adapter is in {options.out}")


if __name__ == "__main__":
    main()
