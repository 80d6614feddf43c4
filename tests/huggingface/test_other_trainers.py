"""The mixin on trl's and sentence-transformers' trainers, against those trainers alone."""

import datasets
import pytest
import sentence_transformers as st
import torch
import trl
from sentence_transformers.sentence_transformer import losses, modules

import padcollate as pc
from tests.huggingface.test_trainer_mixin import ONE_STEP
from tests.huggingface.tiny_models import tiny_model
from tests.huggingface.trainers import NO_DROPOUT, ROWS, TOKENIZER, arguments, in_job, watched

TEXTS = [" ".join(map(str, row)) for row in ROWS]
PAIRS = {"prompt": ["5 6 "] * 37, "chosen": TEXTS, "rejected": TEXTS[::-1]}
TRL = {
    "SFT": (("llama",), {}, {"prompt": PAIRS["prompt"], "completion": TEXTS}),
    "DPO": (("llama",), {}, PAIRS),
    "Reward": (("llama", "ForSequenceClassification"), {"num_labels": 1}, PAIRS),
}


def trl_trainer(name, folder, batching, form=lambda table: table, collator=None, **options):
    """With no `batching`, trl's own, which takes all the samples as one batch."""
    kind, settings, columns = TRL[name]
    model = tiny_model(*kind, num_hidden_layers=1, **settings)
    table = form(datasets.Dataset.from_dict(columns))
    parts = {"train_dataset": table, "eval_dataset": table, "processing_class": TOKENIZER}
    if name == "DPO":
        parts["ref_model"] = tiny_model("llama", num_hidden_layers=2)
    if collator is not None:
        parts["data_collator"] = pc.TransformersCollate(TOKENIZER, model=model, **collator)
    trainer = getattr(trl, f"{name}Trainer")
    if batching is None:
        options |= {f"per_device_{use}_batch_size": 37 for use in ("train", "eval")}
    else:
        trainer = type("Mixed", (pc.TrainerMixin, trainer), {})
        parts["batching"] = batching
    args = arguments(folder, getattr(trl, f"{name}Config"), **ONE_STEP | options)
    return trainer(model=model, args=args, **parts)


def outcome(name, folder, batching, options):
    trainer = trl_trainer(name, folder, batching, **options)
    loss, seen = trainer.evaluate()["eval_loss"], watched(trainer.model)
    trainer.train()
    return loss, trainer.model.state_dict(), [batch.numel() for batch in seen]


def streaming(table):
    return table.to_iterable_dataset(2)


@pytest.mark.parametrize(
    ("name", "batching", "options"),
    [
        ("SFT", {"budget": 140}, {}),
        ("SFT", {"capacity": 140}, {"collator": {"padding_free": True}}),
        ("SFT", {"capacity": 140}, {"padding_free": True, "max_length": None}),
        ("DPO", {"budget": 140}, {"pad_to_multiple_of": 4}),
        ("DPO", {"budget": 140}, {"form": streaming}),
        ("Reward", {"budget": 140}, {}),
    ],
)
def test_trl_on_two_ranks_equals_one_batch_and_keeps_its_budget(name, batching, options, tmp_path):
    loss, weights, _ = outcome(name, tmp_path, None, {})
    for found, trained, sizes in in_job(2, outcome, name, tmp_path, batching, options):
        assert found == pytest.approx(loss, rel=1e-4)
        assert len(sizes) > 2 and 100 < max(sizes) <= 140
        if "form" not in options:  # a stream's mean batch size is an estimate
            torch.testing.assert_close(trained, weights, rtol=1e-3, atol=1e-4)


def scores_and_accuracy(folder, batching):
    trainer = trl_trainer("Reward", folder, batching)
    scores = trainer.predict(trainer.eval_dataset).predictions
    sides = [row[f"{side}_ids"] for row in trainer.eval_dataset for side in ("chosen", "rejected")]
    alone = torch.cat([trainer.model(torch.tensor([ids])).logits for ids in sides]).detach()
    torch.testing.assert_close(torch.tensor(scores), alone, rtol=1e-4, atol=1e-5)
    # One pair has the same text on both sides.
    others = trainer.eval_dataset.select([n for n in range(37) if n != 18] + [0])
    wins = (alone[::2] > alone[1::2]).flatten().float()
    wanted = (wins.sum() - wins[18] + wins[0]) / 37
    trainer.eval_dataset = others
    assert trainer.evaluate()["eval_accuracy"] == pytest.approx(wanted.item())


def test_a_reward_models_scores_come_in_pairs_and_its_accuracy_is_over_all_of_them(tmp_path):
    in_job(2, scores_and_accuracy, tmp_path, {"budget": 170})


def test_trl_may_choose_to_train_on_the_prompts(tmp_path):
    found = [
        trl_trainer("SFT", tmp_path, batching, collator=collator, completion_only_loss=False)
        for batching, collator in ((None, None), ({"budget": 140}, {}))
    ]
    assert found[1].evaluate()["eval_loss"] == pytest.approx(found[0].evaluate()["eval_loss"])


def sentence_trainer(folder, batching, loss=losses.CosineSimilarityLoss, **options):
    model = st.SentenceTransformer(
        modules=[modules.Transformer(str(folder / "bert")), modules.Pooling(32)], device="cpu"
    )
    columns = {"anchor": TEXTS[:10] * 3 + TEXTS[:7], "positive": TEXTS[::-1]}
    table = datasets.Dataset.from_dict(columns | {"score": [n / 37 for n in range(37)]})
    kind, parts = st.SentenceTransformerTrainer, {}
    if batching is not None:
        kind, parts = type("Mixed", (pc.TrainerMixin, kind), {}), {"batching": batching}
    args = arguments(folder, st.SentenceTransformerTrainingArguments, **options)
    return kind(model, args, table, table, loss(model), **parts)


@pytest.fixture
def folder(tmp_path):
    tiny_model("bert", "", num_hidden_layers=1, **NO_DROPOUT["bert"]).save_pretrained(
        tmp_path / "bert"
    )
    TOKENIZER.save_pretrained(tmp_path / "bert")
    return tmp_path


def embed(folder, batching, options):
    trainer = sentence_trainer(folder, batching, **ONE_STEP, **options)
    trainer.args.dataloader_drop_last = False  # which it turns on for several ranks
    loss = trainer.evaluate()["eval_loss"]
    trainer.train()
    sizes = [
        batch["anchor_input_ids"].numel() + batch["positive_input_ids"].numel()
        for batch in trainer.get_train_dataloader()
    ]
    return loss, trainer.model.state_dict(), sizes


def test_sentence_transformers_on_two_ranks_equals_one_batch(folder):
    whole = {f"per_device_{use}_batch_size": 37 for use in ("train", "eval")}
    loss, weights, _ = embed(folder, None, whole)
    for found, trained, sizes in in_job(2, embed, folder, {"budget": 200}, {}):
        assert found == pytest.approx(loss, rel=1e-4)
        assert 100 < max(sizes) <= 200
        torch.testing.assert_close(trained, weights, rtol=1e-3, atol=1e-4)


def contrast(folder):
    def loss(model):
        return losses.MultipleNegativesRankingLoss(model, gather_across_devices=True)

    batching = {"batch_size": 4, "distinct": "anchor"}
    trainer = sentence_trainer(folder, batching, loss, learning_rate=0.01, eval_strategy="epoch")
    trainer.train()
    trainer.eval_dataset = trainer.eval_dataset.sort("anchor")
    for batch in (*trainer.get_train_dataloader(), *trainer.get_eval_dataloader()):
        assert len(batch["anchor_input_ids"][:, 0].unique()) == len(batch["label"])
    assert trainer.evaluation_loop(trainer.get_eval_dataloader(), "Evaluation").num_samples == 37
    return [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]


def test_in_batch_negatives_are_distinct_and_may_be_gathered_across_ranks(folder):
    for found in in_job(2, contrast, folder):
        assert found[-1] < found[0]
    with pytest.raises(ValueError, match='"distinct"'):
        sentence_trainer(folder, {}, batch_sampler="no_duplicates")
