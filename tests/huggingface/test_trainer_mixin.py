"""`TrainerMixin` gives the losses and outputs of one sample at a time, on any number of ranks."""

import functools

import datasets
import numpy as np
import pytest
import torch
import transformers as hf

import padcollate as pc
from tests.huggingface.tiny_models import tiny_model
from tests.huggingface.trainers import (
    HEADS,
    ROWS,
    TOKENIZER,
    Trainer,
    arguments,
    in_job,
    mean_loss,
    model_and_table,
    trainer_for,
    watched,
)

BUDGET, CAPACITY = {"budget": 90}, {"capacity": 64}
JOBS = [(head, BUDGET) for head in HEADS] + [("causal", CAPACITY), ("gpt2", None)]
# The whole epoch is one step of plain gradient descent.
ONE_STEP = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "max_steps": 1}
ONE_STEP |= {"gradient_accumulation_steps": 100, "logging_steps": 1}


@functools.cache
def reference(head):
    """The untrained model with its gradients, and its mean loss."""
    model, _ = model_and_table(head)
    loss = mean_loss(head, model)
    loss.backward()
    return model, loss.item()


def assert_took_the_mean_gradient(trainer, head):
    result = trainer.train()
    model, loss = reference(head)
    for found, before in zip(trainer.model.parameters(), model.parameters()):
        if before.grad is not None:
            torch.testing.assert_close(before - found, before.grad, rtol=1e-3, atol=1e-5)
    assert result.training_loss == pytest.approx(loss, rel=1e-5)


def train_and_evaluate_each_head(folder):
    """Evaluating first also checks that the ranks' gradients are still averaged afterwards."""
    for head, batching in JOBS:
        trainer = trainer_for(head, folder, batching, **ONE_STEP)
        _, wanted = reference(head)
        assert trainer.evaluate()["eval_loss"] == pytest.approx(wanted, rel=1e-5), head
        assert_took_the_mean_gradient(trainer, head)


def test_every_head_has_the_mean_loss_and_gradient_of_its_37_samples(tmp_path):
    in_job(2, train_and_evaluate_each_head, tmp_path)


def train_and_evaluate_from_streams(folder):
    _, table = model_and_table("causal")
    stream = table.to_iterable_dataset(3)
    own = pc.PackingStream(table, lambda row: len(row["input_ids"]), 64)
    for head, batching, data in [
        ("causal", BUDGET, stream),
        ("causal", CAPACITY, stream),
        ("causal", None, stream),
        ("causal", None, own),
    ]:
        parts = {"train_dataset": data, "eval_dataset": data}
        trainer = trainer_for(head, folder, batching, parts=parts, **ONE_STEP)
        output = trainer.evaluation_loop(trainer.get_eval_dataloader(), "Evaluation")
        assert output.num_samples == len(output.label_ids) == 37
        _, wanted = reference(head)
        assert output.metrics["eval_loss"] == pytest.approx(wanted, rel=1e-5)
        assert_took_the_mean_gradient(trainer, head)


def test_a_stream_has_the_same_loss_and_gradient(tmp_path):
    in_job(3, train_and_evaluate_from_streams, tmp_path)


def predict(folder):
    def compute_metrics(found):
        return {"rows": len(found.predictions), "first": found.label_ids[:9].tolist()}

    parts = {"compute_metrics": compute_metrics}
    trainer = trainer_for("classes", folder, BUDGET, parts=parts)
    table, model, shapes = trainer.eval_dataset, trainer.model, []
    alone = torch.cat([model(torch.tensor([row])).logits for row in ROWS]).detach()
    model.register_forward_pre_hook(
        lambda _, __, batch: shapes.append(batch["input_ids"].numel()), with_kwargs=True
    )
    for data in (table, table.to_iterable_dataset(2), list(table), table.select([0])):
        found = trainer.predict(data)
        np.testing.assert_allclose(found.predictions, alone[: len(found.predictions)], atol=1e-5)
        assert found.metrics["test_rows"] == len(list(data))
    assert 60 < max(shapes) <= 90
    assert trainer.evaluate()["eval_first"] == table["labels"][:9]
    assert "test_loss" not in trainer.predict(table.remove_columns("labels")).metrics

    trainer = trainer_for("causal", folder, CAPACITY)
    found = trainer.predict(trainer.eval_dataset)
    assert len(found.predictions) == 37
    for logits, row in zip(found.predictions, ROWS):
        wanted = trainer.model(torch.tensor([row])).logits[0].detach()
        np.testing.assert_allclose(logits[: len(row)], wanted, atol=1e-4)


@pytest.mark.parametrize("ranks", [1, 3])
def test_predict_equals_one_sample_at_a_time_in_order(ranks, tmp_path):
    in_job(ranks, predict, tmp_path)


def generate(folder):
    class Seq2Seq(pc.TrainerMixin, hf.Seq2SeqTrainer): ...

    model, table = model_and_table("t5")
    options = {"predict_with_generate": True, "generation_max_length": 5}
    args = arguments(folder, hf.Seq2SeqTrainingArguments, **options)
    collate = pc.TransformersCollate(TOKENIZER, model=model)
    found = Seq2Seq(model, args, collate, batching=BUDGET).predict(table)
    assert found.metrics["test_loss"] == pytest.approx(mean_loss("t5", model).item(), rel=1e-5)
    assert len(found.predictions) == 37
    for tokens, labels, row in zip(found.predictions, found.label_ids, ROWS):
        (alone,) = model.generate(torch.tensor([row]), max_length=5).tolist()
        assert (tokens[: len(alone)].tolist(), labels[0]) == (alone, row[0])


def test_seq2seq_generates_for_each_sample_once(tmp_path):
    in_job(2, generate, tmp_path)


def sum_metrics_batch_by_batch(folder):
    firsts = []

    def compute_metrics(found, compute_result):
        firsts.extend(found.label_ids[:, 0].tolist())
        return {"firsts": firsts} if compute_result else None

    parts = {"compute_metrics": compute_metrics}
    trainer = trainer_for("t5", folder, BUDGET, parts=parts, batch_eval_metrics=True)
    return trainer.evaluate()["eval_firsts"]


def test_metrics_may_be_summed_batch_by_batch(tmp_path):
    assert in_job(2, sum_metrics_batch_by_batch, tmp_path) == [[row[0] for row in ROWS]] * 2


def summed(outputs, labels, num_items_in_batch):
    logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return torch.nn.functional.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        return (outputs.loss, outputs) if return_outputs else outputs.loss


def train_with_the_users_code(folder):
    for options in (
        {"kind": OwnLoss},
        {"parts": {"compute_loss_func": summed}},
        {"parts": {"data_collator": hf.DataCollatorForSeq2Seq(TOKENIZER)}},
        {"parts": {"data_collator": pc.TransformersCollate(TOKENIZER)}},
    ):
        trainer = trainer_for("gpt2", folder, BUDGET, **ONE_STEP, **options)
        _, wanted = reference("gpt2")
        assert trainer.evaluate()["eval_loss"] == pytest.approx(wanted, rel=1e-5)
        assert_took_the_mean_gradient(trainer, "gpt2")
        assert trainer.args.average_tokens_across_devices


def test_the_users_own_loss_and_collator_are_weighed_too(tmp_path):
    in_job(2, train_with_the_users_code, tmp_path)


class Bias(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.zeros(2))

    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = self.bias.expand(*labels.shape, 2).reshape(-1, 2)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels.flatten())}


def test_short_and_long_samples_weigh_the_same_across_steps(tmp_path):
    samples = [{"input_ids": [5] * length, "label": int(length > 8)} for length in [8, 64] * 256]
    options = {"optim": "sgd", "learning_rate": 0.05, "max_grad_norm": 0, "num_train_epochs": 10}
    collate, model = pc.TransformersCollate(TOKENIZER), Bias()
    args = arguments(tmp_path, logging_steps=1, **options)
    trainer = Trainer(model, args, collate, samples, batching={"budget": 512})
    trainer.train()
    assert model.bias.softmax(0)[1].item() == pytest.approx(0.5, abs=0.03)
    logged = [entry["loss"] for entry in trainer.state.log_history[:-1]]
    assert logged == pytest.approx([np.log(2)] * len(logged), abs=0.25)


def test_a_loss_that_is_not_known_is_refused_with_a_method_that_works(tmp_path):
    samples = [{"input_ids": row, "labels": [n % 2 for n in row]} for row in ROWS]
    given = (arguments(tmp_path), pc.TransformersCollate(TOKENIZER), samples)
    with pytest.raises(ValueError, match="shifts its labels") as caught:
        Trainer(Bias(), *given).train()
    names = {"Trainer": Trainer}
    exec("class Fixed(Trainer):\n" + str(caught.value).split("samples:\n")[1], names)
    assert names["Fixed"](Bias(), *given).train().training_loss < 0.7


def test_a_ctc_loss_that_is_a_sum_counts_each_clip_once(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.Wav2Vec2Config(**sizes, conv_dim=[8] * 7, feat_extract_norm="layer")
    model = hf.Wav2Vec2ForCTC(config).eval()
    clips = [
        {"input_values": torch.randn(900 * n), "labels": [5, 6][: n % 2 + 1]} for n in (4, 9, 5)
    ]
    collate = pc.TransformersCollate(hf.Wav2Vec2FeatureExtractor(return_attention_mask=True))
    trainer = Trainer(model, arguments(tmp_path), collate, clips, batching={"budget": 17_000})
    alone = [model(**collate([clip])).loss.item() for clip in clips]
    assert trainer.evaluate(clips)["eval_loss"] == pytest.approx(np.mean(alone), rel=1e-4)
    assert len(trainer.get_train_dataloader()) == 2


def epoch_of(folder, batching, **options):
    trainer = trainer_for("causal", folder, batching, num_train_epochs=1, **options)
    seen = watched(trainer.model)
    trainer.train()
    return seen


def test_the_seed_workers_and_batch_size_come_from_the_arguments(tmp_path):
    def firsts(batching=BUDGET, **options):
        return [batch[:, 0].tolist() for batch in epoch_of(tmp_path, batching, **options)]

    assert firsts(data_seed=1) == firsts(data_seed=1, seed=5, dataloader_num_workers=1)
    assert firsts(data_seed=1) != firsts(data_seed=2)
    options = {"per_device_train_batch_size": 5, "train_sampling_strategy": "sequential"}
    assert firsts(None, **options)[:2] == [[4, 5, 6, 7, 8], [9, 10, 11, 12, 13]]
    assert list(map(len, firsts(None, dataloader_drop_last=True))) == [8] * 4
    grouped = epoch_of(tmp_path, None, train_sampling_strategy="group_by_length")
    assert sum(map(torch.numel, grouped)) < 0.85 * sum(map(torch.numel, epoch_of(tmp_path, None)))


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    "collate",
    [
        pc.TransformersCollate(TOKENIZER, multiple_of=16),
        pc.TransformersCollate(TOKENIZER, boundaries=[12, 32]),
        hf.DataCollatorForSeq2Seq(TOKENIZER, pad_to_multiple_of=16),
        hf.DataCollatorForSeq2Seq(TOKENIZER, padding="max_length", max_length=40),
    ],
    ids=["multiple", "boundaries", "stock", "fixed"],
)
def test_the_budget_counts_what_the_collator_makes(collate, streams, tmp_path):
    _, table = model_and_table("causal")
    parts = {"data_collator": collate}
    parts["train_dataset"] = table.to_iterable_dataset() if streams else table
    trainer = trainer_for("causal", tmp_path, BUDGET, parts=parts, max_steps=1)
    for loader in (trainer.get_train_dataloader(), trainer.get_eval_dataloader()):
        batches = [batch["input_ids"] for batch in loader]
        assert 60 < max(batch.numel() for batch in batches) <= 90
        assert sorted(torch.cat([batch[:, 0] for batch in batches]).tolist()) == [*range(4, 41)]


def test_a_budget_counts_every_choice_and_lengths_may_be_a_field(tmp_path):
    rows = [{"input_ids": [row] * 3, "label": 0, "cost": len(row) * 3} for row in ROWS]
    model = tiny_model("bert", "ForMultipleChoice")
    given = (model, arguments(tmp_path), pc.TransformersCollate(TOKENIZER))
    for lengths in ({}, {"lengths": "cost"}):
        trainer = Trainer(*given, datasets.Dataset.from_list(rows), batching=BUDGET | lengths)
        for loader in (trainer.get_train_dataloader(), trainer.get_eval_dataloader(rows)):
            assert 60 < max(batch["input_ids"].numel() for batch in loader) <= 90
            assert "cost" not in next(iter(loader))
    trainer = Trainer(*given, rows, batching=BUDGET | {"lengths": "cost"})
    assert len(trainer.predict([{"input_ids": row["input_ids"]} for row in rows]).predictions) == 37


def test_the_collators_columns_are_kept_and_a_sample_with_no_answer_weighs_nothing(tmp_path):
    def trainer(masks):
        rows = [{"input_ids": r, "assistant_masks": m, "text": ""} for r, m in zip(ROWS, masks)]
        model, _ = model_and_table("causal")
        collate = pc.TransformersCollate(TOKENIZER, model=model, labels="assistant_masks")
        table, args = datasets.Dataset.from_list(rows), arguments(tmp_path, **ONE_STEP)
        return Trainer(model, args, collate, table, table, batching={"batch_size": 1})

    answers = [[0, 0] + [1] * (len(row) - 2) for row in ROWS]
    assert_took_the_mean_gradient(trainer(answers), "causal")
    nothing = [[0] * len(row) for row in ROWS]
    some = trainer(answers[:1] + nothing[1:])
    wanted = some.evaluate(some.train_dataset.select([0]))["eval_loss"]
    assert some.evaluate()["eval_loss"] == pytest.approx(wanted, rel=1e-5)
    assert some.train().training_loss == pytest.approx(wanted, rel=1e-5)
    assert all(parameter.isfinite().all() for parameter in some.model.parameters())
    with pytest.raises(ValueError, match=r"No token of the first step.*generation"):
        trainer(nothing).train()


def test_samples_that_were_packed_before_stay_apart_in_evaluation(tmp_path):
    _, table = model_and_table("causal")
    rows = [
        {key: a[key] + b[key] for key in ("input_ids", "labels")}
        | {"position_ids": [*range(len(a["labels"])), *range(len(b["labels"]))]}
        for a, b in zip(table, [*list(table)[19:], {"input_ids": [], "labels": []}])
    ]
    trainer = trainer_for("causal", tmp_path, CAPACITY)
    _, wanted = reference("causal")
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize(
    ("batching", "options", "words"),
    [
        ({"buget": 90}, {}, "no option 'buget'. It takes .*budget"),
        ({"num_workers": 2}, {}, "dataloader_num_workers"),
        (90, {}, "batching is a dict"),
        (BUDGET | {"lengths": len}, {}, "lengths"),
        ({"budget": 20}, {}, "sample 14 does not fit the budget"),
        (CAPACITY, {"parts": {"data_collator": pc.TransformersCollate(TOKENIZER)}}, "Use budget"),
        (
            CAPACITY,
            {"parts": {"data_collator": hf.DataCollatorForSeq2Seq(TOKENIZER)}},
            "Use budget",
        ),
        (BUDGET, {"accelerator_config": {"split_batches": True}}, "split_batches"),
        (CAPACITY, {"accelerator_config": {"dispatch_batches": True}}, "dispatch_batches"),
        (BUDGET, {"auto_find_batch_size": True}, "auto_find_batch_size"),
        (BUDGET, {"train_sampling_strategy": "sequential"}, "keeps the order"),
        (BUDGET, {"include_for_metrics": ["loss"]}, "mean of its batch"),
        (BUDGET, {"parts": {"train_dataset": {"train": [], "test": []}}}, "one dataset"),
    ],
)
def test_bad_settings_are_refused_before_the_first_step(batching, options, words, tmp_path):
    class NoStep(Trainer):
        def training_step(self, *_):
            pytest.fail("A step was taken.")

    with pytest.raises((ValueError, TypeError), match=words):
        trainer_for("causal", tmp_path, batching, kind=NoStep, **options).train()


def test_data_parallel_and_classes_that_would_be_ignored_are_refused(tmp_path, monkeypatch):
    sampling = type("Sampling", (Trainer,), {"_get_train_sampler": None})
    loading = type("Loading", (hf.Trainer,), {"get_train_dataloader": None})
    for kind in (sampling, type("Mixed", (pc.TrainerMixin, loading), {})):
        with pytest.raises(TypeError, match=r"would ignore \w+ing\.\w*get_train"):
            trainer_for("causal", tmp_path, None, kind=kind)
    with pytest.raises(TypeError, match="must come before"):

        class Backwards(hf.Trainer, pc.TrainerMixin): ...

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=r"Trainer\._run_epoch"):
        patch.delattr(hf.Trainer, "_run_epoch")
        trainer_for("causal", tmp_path, None)
    monkeypatch.setattr(hf.TrainingArguments, "n_gpu", 2)
    with pytest.raises(ValueError, match=r"DataParallel.*torchrun --nproc-per-node=2"):
        trainer_for("causal", tmp_path, CAPACITY)


def test_an_error_in_a_batch_names_the_row_of_the_table(tmp_path):
    rows = [
        {"input_ids": row, "labels": row[: 2 if n == 20 else None]} for n, row in enumerate(ROWS)
    ]
    trainer = trainer_for("causal", tmp_path, BUDGET, parts={"train_dataset": rows})
    with pytest.raises(pc.CollateError, match="dataset index 20"):
        trainer.train()
