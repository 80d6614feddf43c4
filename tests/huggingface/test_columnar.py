"""`TransformersCollate` and `Trainer` on a `Columnar` table."""

import datasets
import pytest
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import padcollate as pc
from padcollate.structure.gathered import Gathered
from tests.huggingface.tiny_models import tiny_model, tiny_tokenizer
from tests.oracles import outline

LLAMA = tiny_model("llama")
COLLATES = [
    pc.TransformersCollate(tiny_tokenizer()),
    pc.TransformersCollate(tiny_tokenizer(), model=LLAMA, multiple_of=8),
    pc.TransformersCollate(tiny_tokenizer("left"), model=LLAMA),
    pc.TransformersCollate(tiny_tokenizer(), model=LLAMA, padding_free=True),
    pc.TransformersCollate(tiny_tokenizer(), model=LLAMA, padding_free=True, multiple_of=8),
    pc.TransformersCollate(tiny_tokenizer(), model=tiny_model("t5", "ForSeq2SeqLM")),
    pc.TransformersCollate(tiny_tokenizer(), model=tiny_model("bert", "ForMultipleChoice")),
]
FIELDS = [
    lambda ids: {"attention_mask": [1] * len(ids)},
    lambda ids: {"attention_mask": [token % 2 == 0 for token in ids]},
    lambda ids: {"attention_mask": [int(place != 200) for place in range(len(ids))]},
    lambda ids: {"labels": [-100, *ids[1:]][: len(ids)]},
    lambda ids: {"labels": ids[:2]},
    lambda ids: {"label": len(ids) / 2},
    lambda ids: {"label": [0.0, 1.0]},
    lambda ids: {"loss_mask": [0.5] * len(ids)},
    lambda ids: {"offset_mapping": [[0, 1]] * len(ids)},
    lambda ids: {"position_ids": list(range(len(ids)))},
    lambda ids: {"word_ids": [None, *ids[1:]], "text": str(len(ids))},
    lambda ids: {"input_ids": [ids]},
    lambda ids: {"input_ids": [ids, ids]},
]


def outcome(dataset, collate):
    try:
        return outline(next(iter(DataLoader(dataset, len(dataset), collate_fn=collate))))
    except pc.CollateError as error:
        return type(error), str(error)


def documents(sizes):
    return [[2 + (size + place) % 60 for place in range(size)] for size in sizes]


@given(
    st.lists(st.sampled_from([0, 1, 3, 7, 300]), min_size=1, max_size=4),
    st.lists(st.sampled_from(FIELDS), max_size=3),
    st.sampled_from([None, "torch", "numpy"]),
)
def test_every_batch_and_error_is_that_of_the_plain_table(sizes, fields, kind):
    rows = [{"input_ids": ids} for ids in documents(sizes)]
    for field in fields:
        rows = [row | field(ids) for row, ids in zip(rows, documents(sizes))]
    table = datasets.Dataset.from_list(rows).with_format(kind)
    for collate in COLLATES:
        assert outcome(pc.Columnar(table), collate) == outcome(table, collate)


def tokenized():
    texts = documents([5, 9, 2, 14, 7, 3, 11, 6])
    columns = {"input_ids": texts, "attention_mask": [[1] * len(ids) for ids in texts]}
    return datasets.Dataset.from_dict(columns | {"labels": texts}).shuffle(0)


@pytest.mark.parametrize("collate", COLLATES[:6], ids=repr)
def test_no_sample_is_made(collate, monkeypatch):
    wanted = outcome(tokenized(), collate)
    monkeypatch.setattr(Gathered, "as_list", None)
    assert outcome(pc.Columnar(tokenized()), collate) == wanted


@pytest.mark.parametrize(("padding_free", "remove_unused_columns"), [(False, True), (True, False)])
def test_a_trainer_has_the_same_losses(padding_free, remove_unused_columns, tmp_path):
    options = {"max_steps": 6, "per_device_train_batch_size": 3, "learning_rate": 0.01}
    options |= {"logging_steps": 1, "save_strategy": "no", "use_cpu": True, "report_to": []}

    def losses(dataset):
        model = tiny_model("llama")
        collate = pc.TransformersCollate(tiny_tokenizer(), model=model, padding_free=padding_free)
        arguments = hf.TrainingArguments(
            tmp_path, remove_unused_columns=remove_unused_columns, **options
        )
        trainer = hf.Trainer(model, arguments, collate, dataset)
        trainer.train()
        return [step["loss"] for step in trainer.state.log_history if "loss" in step]

    wanted = losses(tokenized())
    assert len(set(wanted)) == 6
    assert losses(pc.Columnar(tokenized())) == wanted
