import pytest
import torch
import transformers

import padcollate as pc

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODERS = {
    "gpt2": lambda: transformers.GPT2Config(
        **SIZES, bos_token_id=0, eos_token_id=0, initializer_range=0.5
    ),
    "llama": lambda: transformers.LlamaConfig(**SIZES, intermediate_size=32, initializer_range=0.5),
}
DOCUMENTS = [[5, 6, 7], [8, 9, 10, 11, 12], [13, 14, 15, 16], [17, 18]]
SAMPLES = [{"input_ids": d, "attention_mask": [1] * len(d), "labels": d} for d in DOCUMENTS]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(
    "rule", [pc.PackRows(9), pc.PackRows(9, rows=3), pc.Pad(), pc.Pad(side="left")], ids=repr
)
@pytest.mark.parametrize("name", DECODERS)
@torch.no_grad()
def test_logits_and_loss_equal_each_document_alone(name, rule, attention):
    model = transformers.AutoModelForCausalLM.from_config(
        DECODERS[name](), attn_implementation=attention
    ).eval()
    batch = rule(SAMPLES)
    output = model(**pc.to_transformers(batch, model=model))
    alone = [model(input_ids=torch.tensor([d]), labels=torch.tensor([d])) for d in DOCUMENTS]
    for got, wanted in zip(batch["input_ids"]._replace(data=output.logits).unbind(), alone):
        torch.testing.assert_close(got, wanted.logits[0], rtol=1e-4, atol=1e-4)
    weights = torch.tensor([len(document) - 1 for document in DOCUMENTS])
    torch.testing.assert_close(
        output.loss, (torch.stack([a.loss for a in alone]) * weights).sum() / weights.sum()
    )
    naive = model(input_ids=batch["input_ids"].data, labels=batch["input_ids"].data)
    assert not torch.isclose(naive.loss, output.loss)


@pytest.mark.parametrize(
    ("config", "start"),
    [
        (transformers.BertConfig, 0),
        (transformers.RobertaConfig, 2),
        (transformers.RobertaConfig, 0),
    ],
)
@torch.no_grad()
def test_encoders_see_whole_documents(config, start):
    model = transformers.AutoModel.from_config(config(**SIZES, intermediate_size=32)).eval()
    batch = pc.PackRows(9, position_start=start)([{"input_ids": d} for d in DOCUMENTS])
    hidden = model(**pc.to_transformers(batch, model=model)).last_hidden_state
    for got, document in zip(batch["input_ids"]._replace(data=hidden).unbind(), DOCUMENTS):
        torch.testing.assert_close(got, model(torch.tensor([document])).last_hidden_state[0])


def test_targets_of_their_own_length_and_class_labels_pass_through():
    inputs = pc.to_transformers(
        pc.Collate()([{"input_ids": [1], "labels": [2, 3]}, {"input_ids": [1, 2], "labels": [4]}])
    )
    assert inputs["labels"].tolist() == [[2, 3], [4, -100]]
    assert pc.to_transformers(pc.Collate()([{"input_ids": [1], "labels": 7}]))[
        "labels"
    ].tolist() == [7]


@pytest.mark.parametrize(
    ("batch", "words"),
    [
        (pc.Pad()([[1]]), "dict of fields"),
        (pc.Pad()([{"tokens": [1]}]), "input_ids.*The fields are: 'tokens'"),
        (pc.Collate({"input_ids": pc.Pad(side="left")}, default="pad")(SAMPLES), "same rule"),
        (pc.Collate({"labels": pc.Pad(side="left")}, default="pad")(SAMPLES), "same rule"),
        (pc.Collate({"input_ids": pc.Pad(multiple_of=8)}, default="auto")(SAMPLES), "same rule"),
        (pc.Ragged()([{"input_ids": [1]}]), "is ragged"),
        (pc.PackRows(4)([{"input_ids": [1], "labels": 1}]), "do not line up"),
        (
            pc.Collate({"input_ids": "pad", "labels": pc.PackRows(4)})(
                [{"input_ids": [1], "labels": [1]}]
            ),
            "do not line up",
        ),
    ],
)
def test_what_a_model_would_misread_is_refused(batch, words):
    with pytest.raises(pc.CollateError, match=words):
        pc.to_transformers(batch)


def test_trainer_learns_from_a_datasets_table(tmp_path):
    import datasets

    rows = [[1 + (start + i) % 9 for i in range(3 + start % 11)] for start in range(60)]
    table = datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})
    sampler = pc.PackingBatchSampler(list(map(len, table["input_ids"])), 32, rows=2)
    seen = []

    def collate(samples):
        seen.append([sample["input_ids"] for sample in samples])
        return pc.to_transformers(sampler.rule()(samples), model=trainer.model)

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            loader = torch.utils.data.DataLoader(table, batch_sampler=sampler, collate_fn=collate)
            return self.accelerator.prepare(loader)

    options = {
        "num_train_epochs": 3,
        "learning_rate": 0.02,
        "logging_strategy": "epoch",
        "save_strategy": "no",
    }
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], **options)
    trainer = Trainer(
        transformers.GPT2LMHeadModel(DECODERS["gpt2"]()), arguments, train_dataset=table
    )
    trainer.train()
    epochs = [seen[start : start + len(sampler)] for start in range(0, len(seen), len(sampler))]
    assert [sorted(row for batch in epoch for row in batch) for epoch in epochs] == [
        sorted(rows)
    ] * 3
    assert epochs[0] != epochs[1] != epochs[2]
    assert trainer.state.log_history[2]["loss"] < 0.7 * trainer.state.log_history[0]["loss"]
