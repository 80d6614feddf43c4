"""A trainer with the mixin goes on from its checkpoint, with each sample once."""

import collections
import json

import pytest
import torch
import transformers as hf

import padcollate as pc
from tests.huggingface.trainers import (
    ROWS,
    TOKENIZER,
    arguments,
    in_job,
    model_and_table,
    trainer_for,
    watched,
)
from tests.oracles import flat
from tests.processes import ROOT

BUDGET = {"budget": 60}
EVERY_SAMPLE = [row[0] for row in ROWS]


def run(folder, checkpoint=None, batching=BUDGET, streams=False, callbacks=(), **options):
    """The first token of each sample in each batch, and the trainer's weights and state."""
    parts = {"callbacks": list(callbacks)}
    if streams:
        parts["train_dataset"] = model_and_table("classes")[1].to_iterable_dataset(4)
    options = {"gradient_accumulation_steps": 2, "num_train_epochs": 2} | options
    options = {"save_strategy": "steps", "save_steps": 1, "learning_rate": 0.01} | options
    trainer = trainer_for("classes", folder, batching, parts=parts, **options)
    trainer.model.dropout.p = 0.3
    seen = watched(trainer.model)
    trainer.train(checkpoint and str(checkpoint))
    return [batch[:, 0].tolist() for batch in seen], trainer.model.state_dict(), trainer.state


def resume_at_three_steps(folder, streams):
    options = {"streams": streams, "eval_strategy": "steps", "eval_steps": 5, "logging_steps": 1}
    options |= {"max_steps": 10} if streams else {}
    seen, weights, state = run(folder, **options)
    torch.distributed.is_initialized() and torch.distributed.barrier()
    assert state.epoch > 1
    # The first step of all, the last of an epoch, and the first of the next.
    second = min(entry["step"] for entry in state.log_history if entry["epoch"] > 1)
    for step in (1, second - 1, second):
        checkpoint = folder / f"checkpoint-{step}"
        rest, resumed, last = run(folder / "again", checkpoint, **options, save_steps=99)
        assert rest == seen[-len(rest) :] and last.global_step == state.global_step
        torch.testing.assert_close(resumed, weights, rtol=0, atol=0)
        assert streams or last.epoch == 2


@pytest.mark.parametrize(("ranks", "streams"), [(1, False), (2, False), (2, True)])
def test_the_same_setup_resumes_to_the_same_weights(ranks, streams, tmp_path):
    in_job(ranks, resume_at_three_steps, tmp_path, streams)


def samples_and_state(folder, options):
    seen, _, state = run(folder, **options)
    return seen, state


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"batching": {"budget": 30}, "gradient_accumulation_steps": 3},
        {"batching": {"budget": 400}, "gradient_accumulation_steps": 1},
    ],
    ids=["ranks", "smaller", "larger"],
)
def test_other_ranks_and_limits_finish_the_epochs_with_each_sample_once(change, tmp_path):
    before = flat([seen[:4] for seen, _ in in_job(2, samples_and_state, tmp_path, {})])
    options = {"checkpoint": tmp_path / "checkpoint-2", "logging_steps": 1} | change
    after, state = samples_and_state(tmp_path / "after", options)
    samples = flat(before + after)
    assert sorted(samples[:37]) == sorted(samples[37:]) == EVERY_SAMPLE
    assert (state.epoch, state.global_step) == (2, state.max_steps)

    # A checkpoint from the epoch that was planned again resumes exactly too.
    options["checkpoint"] = tmp_path / "after" / "checkpoint-3"
    again, last = samples_and_state(tmp_path / "again", options)
    assert again == after[change.get("gradient_accumulation_steps", 2) :]
    assert last.global_step == state.global_step


def test_max_steps_holds_and_a_stream_resumes_on_other_ranks_and_workers(tmp_path):
    options = {"streams": True, "max_steps": 12}
    before = flat([seen[:2] for seen, _ in in_job(2, samples_and_state, tmp_path, options)])
    options |= {"checkpoint": tmp_path / "checkpoint-1", "dataloader_num_workers": 2}
    after, state = samples_and_state(tmp_path / "after", options)
    assert (sorted(flat(before + after)[:37]), state.global_step) == (EVERY_SAMPLE, 12)

    run(tmp_path, max_steps=12)
    *_, state = run(tmp_path / "after", tmp_path / "checkpoint-4", {"budget": 900}, max_steps=12)
    assert state.global_step == 12


@pytest.mark.parametrize("step", [0, 2])
def test_a_checkpoint_on_a_signal_in_the_middle_of_a_step_loses_no_sample(step, tmp_path):
    class Signal(hf.TrainerCallback):
        def on_substep_end(self, args, state, control, **others):
            if state.global_step == step:
                manager = trainer.callback_handler.callbacks
                (saver,) = [each for each in manager if hasattr(each, "jit_manager")]
                saver.jit_manager.is_checkpoint_requested = True

    options = {"gradient_accumulation_steps": 2, "num_train_epochs": 1}
    trainer = trainer_for("classes", tmp_path, BUDGET, enable_jit_checkpoint=True, **options)
    trainer.add_callback(Signal)
    seen = watched(trainer.model)
    trainer.train()
    rest, *_ = run(tmp_path / "after", tmp_path / f"checkpoint-{step}", **options)
    trained = [batch[:, 0].tolist() for batch in seen[: 2 * step]]
    assert collections.Counter(flat(trained + rest)) == collections.Counter(EVERY_SAMPLE)


def test_a_checkpoint_of_other_data_or_another_trainer_is_refused_and_the_advice_works(tmp_path):
    run(tmp_path, max_steps=2, save_steps=2)
    parts = {"train_dataset": model_and_table("classes")[1].select(range(36, -1, -1))}

    def resume(**options):
        return trainer_for("classes", tmp_path, BUDGET, parts=parts, **options).train(True)

    with pytest.raises(ValueError, match=r"(?s)checkpoint-2.*other data.*ignore_data_skip=True"):
        resume()
    (tmp_path / "checkpoint-2" / "loader_state.json").unlink()
    with pytest.raises(ValueError, match=r"without TrainerMixin.*ignore_data_skip=True"):
        resume()
    assert resume(ignore_data_skip=True, max_steps=3).global_step == 3


def follow_the_released_recipe(folder):
    manual = json.loads((ROOT / "tests" / "stored" / "0.3.0" / "manual-0.3.0.json").read_text())
    (recipe,) = [code for _, code in manual["transformers.md"] if "class SetEpoch" in code]
    results = []
    for code, checkpoint in (
        (recipe, None),
        (recipe, str(folder / "checkpoint-12")),
        (recipe.replace(', "shard": False', "").replace("self.accelerator.prepare", ""), None),
    ):
        model, table = model_and_table("gpt2")
        collate = pc.TransformersCollate(TOKENIZER, model=model, padding_free=True)
        names = {"pc": pc, "transformers": hf, "collate": collate}
        names["table"] = table.remove_columns("text")
        exec(code, names)
        args = arguments(folder, save_strategy="steps", save_steps=12, learning_rate=0.01)
        trainer = names["PackingTrainer"](model, args, callbacks=[names["SetEpoch"]])
        assert trainer.train(checkpoint).global_step > 12
        torch.distributed.barrier()
        results.append(model.state_dict())
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_a_trainer_that_is_given_the_loader_without_the_mixin_still_resumes(tmp_path):
    in_job(2, follow_the_released_recipe, tmp_path)
