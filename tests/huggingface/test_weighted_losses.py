"""Steps whose losses weigh every label, or every sample, the same."""

import numpy as np
import pytest
import torch

import padcollate as pc
from tests.huggingface.tiny_models import tiny_model, tiny_tokenizer

LENGTHS = np.random.default_rng(0).integers(2, 20, 30).tolist()
ROWS = [[4 + (start + i) % 50 for i in range(n)] for start, n in enumerate(LENGTHS)]
# The model, the collator's options, and a sample's labels.
JOBS = {
    "causal": (("llama",), {"labels": "causal"}, None),
    "own labels": (("llama",), {}, lambda row: row),
    "padding-free": (
        ("llama",),
        {"padding_free": True, "boundaries": [32, 64, 512]},
        lambda row: row,
    ),
    "some with no label": (("gpt2",), {}, lambda row: row if len(row) > 8 else [-100] * len(row)),
    "targets": (("t5", "ForSeq2SeqLM"), {"boundaries": [8, 20]}, lambda row: row[::2]),
    "tags": (("bert", "ForTokenClassification"), {}, lambda row: [n % 2 for n in row]),
    "classes": (("bert", "ForSequenceClassification"), {}, lambda row: len(row) % 2),
    "vectors": (("bert", "ForSequenceClassification"), {}, lambda row: [len(row) % 2.0, 1.0]),
}


def gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.filterwarnings("ignore:.*no token of this batch")
@pytest.mark.parametrize("job", JOBS)
def test_counted_labels_give_the_gradient_of_one_large_batch(job):
    kind, options, labels = JOBS[job]
    model = tiny_model(*kind).eval()
    collate = pc.TransformersCollate(tiny_tokenizer(), model=model, **options)
    samples = [{"input_ids": row} | ({"labels": labels(row)} if labels else {}) for row in ROWS]
    loader = pc.make_loader(samples, collate, lengths="input_ids", budget=60)
    (step,) = pc.accumulate(loader, len(loader), count=collate.count_labels)
    loader.set_epoch(0)
    (by_default,) = pc.accumulate(loader, len(loader))
    assert [weight for _, weight in by_default] == pytest.approx([weight for _, weight in step])
    assert len(step) > 4
    for batch, weight in step:
        (model(**batch).loss * weight).backward()
    accumulated = gradient(model)
    model.zero_grad()
    model(**collate(samples)).loss.backward()
    torch.testing.assert_close(accumulated, gradient(model), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("sample", "words"), [({}, "needs 'labels'"), ({"labels": [5, 6]}, "model=model")]
)
def test_labels_that_cannot_be_counted_are_refused(sample, words):
    collate = pc.TransformersCollate(tiny_tokenizer())
    with pytest.raises(ValueError, match=words):
        collate.count_labels(collate([{"input_ids": [5, 6]} | sample]))


@pytest.mark.parametrize("options", [{"multiple_of": 64}, {"boundaries": [8, 64]}], ids=str)
def test_the_budget_counts_the_collators_padding(options):
    collate = pc.TransformersCollate(tiny_tokenizer(), **options)
    samples = [{"input_ids": [5] * 9, "label": 0}] * 10
    loader = pc.make_loader(samples, collate, lengths=[9] * 10, budget=128)
    assert {batch[key].shape for batch in loader for key in ("input_ids", "attention_mask")} == {
        (2, 64)
    }


@pytest.mark.parametrize("padding_free", [False, True])
def test_boundaries_change_no_result_and_a_longer_row_is_refused(padding_free):
    model = tiny_model("llama").eval()
    options = {"model": model, "padding_free": padding_free, "labels": "causal"}
    rounding = pc.TransformersCollate(tiny_tokenizer(), boundaries=[4, 48], **options)
    samples = [{"input_ids": row} for row in ROWS[:2]]
    batch, plain = rounding(samples), pc.TransformersCollate(tiny_tokenizer(), **options)(samples)
    assert batch["input_ids"].shape[1] == 48
    torch.testing.assert_close(model(**batch).loss, model(**plain).loss)
    with pytest.raises(pc.CollateError, match=r"last boundary|at most 48 long"):
        rounding([{"input_ids": [5] * 49}])
