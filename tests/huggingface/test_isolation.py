"""Which route keeps samples apart in which family of models."""

import json
import re
import sys

import pytest
import torch
import transformers

import padcollate as pc
from padcollate.huggingface.model_facts import PADDING_FREE_ENCODERS, PADDING_FREE_FAMILIES
from padcollate.testing import assert_isolated
from tests.huggingface.tiny_models import PAD, tiny_model, tiny_tokenizer
from tests.processes import ROOT

DOCUMENTS = [[5, 6, 7], [8, 9, 10, 11, 12, 13, 14, 15, 16], [20], [17, 18, 19, 21, 22, 23]]
SAMPLES = [{"input_ids": ids, "labels": ids} for ids in DOCUMENTS]
TOKENIZER = tiny_tokenizer()
ROUTES = [pc.Pad(value=PAD), pc.Pad(value=PAD, side="left"), pc.PackRows(20), pc.Ragged()]
HEADS = {"bert": "ForMaskedLM", "t5": "ForSeq2SeqLM"}
TABLE = re.findall(
    r"^\| [^|]*`(\w+)`[^|]* \|((?: (?:exact|refused) \|){4})$",
    (ROOT / "docs" / "transformers.md").read_text(),
    re.MULTILINE,
)


def route(rule, model):
    attention = "varlen" if isinstance(rule, pc.Ragged) else "mask"
    return lambda samples: pc.to_transformers(rule(samples), model=model, attention=attention)


def unchecked_rows(samples):
    """Packed by hand, with a mask over each row."""
    rows = pc.PackRows(20)(samples)["input_ids"]
    mask = rows.attention_mask()
    return {"input_ids": rows.data, "position_ids": rows.position_ids, "attention_mask": mask}


def outcome(model, collate):
    try:
        collate(SAMPLES)
    except pc.CollateError:
        return "refused"
    assert_isolated(model, collate, SAMPLES)
    return "exact"


def test_the_table_has_every_family():
    assert len(TABLE) == 9


@pytest.mark.parametrize(("family", "cells"), TABLE, ids=[row[0] for row in TABLE])
def test_the_manuals_table_is_true(family, cells):
    model = tiny_model(family, HEADS.get(family, "ForCausalLM"))
    found = [outcome(model, route(rule, model)) for rule in ROUTES]
    assert found == cells.replace("|", " ").split()
    if found[-1] != "exact":
        with pytest.raises(ValueError, match=r"(?s)Pad the samples instead.*assert_isolated"):
            pc.TransformersCollate(TOKENIZER, model=model, padding_free=True)


def by_document(module, query, key, value, attention_mask, *, cu_seq_lens_q, **options):
    """Like flash attention, it has no mask, and only `cu_seq_lens` to go by."""
    sizes = cu_seq_lens_q.diff().tolist()
    parts = zip(*(tensor.split(sizes, 2) for tensor in (query, key, value)))
    attend = torch.nn.functional.scaled_dot_product_attention
    found = torch.cat([attend(*part, is_causal=module.is_causal) for part in parts], 2)
    return found.transpose(1, 2).contiguous(), None


@pytest.mark.parametrize("family", PADDING_FREE_FAMILIES)
def test_each_accepted_family_is_isolated_by_masks_and_by_a_kernel(family):
    model = tiny_model(family)
    collate = pc.TransformersCollate(TOKENIZER, model=model, padding_free=True)
    assert_isolated(model, collate, SAMPLES)
    assert_isolated(model, route(pc.PackRows(12, rows=3), model), SAMPLES)
    transformers.AttentionInterface.register("by_document", by_document)
    model = tiny_model(family, attention="by_document")
    with torch.no_grad():
        alone = torch.cat([model(**collate([sample])).logits for sample in SAMPLES], 1)
        torch.testing.assert_close(model(**collate(SAMPLES)).logits, alone, rtol=1e-3, atol=1e-3)
    with pytest.raises(ValueError, match="not one of transformers' own"):
        pc.TransformersCollate(TOKENIZER, model=model, padding_free=True)


@pytest.mark.parametrize("family", PADDING_FREE_ENCODERS)
def test_each_accepted_encoder_is_isolated_in_a_row_longer_than_its_positions(family):
    model, samples = tiny_model(family, "ForMaskedLM"), SAMPLES * 5
    collate = pc.TransformersCollate(TOKENIZER, model=model, padding_free=True, multiple_of=8)
    assert_isolated(model, collate, samples)
    transformers.AttentionInterface.register("by_document", by_document)
    with torch.no_grad():
        alone = torch.cat([model(torch.tensor([s["input_ids"]])).logits for s in samples], 1)
        found = tiny_model(family, "ForMaskedLM", "by_document")(**collate(samples)).logits
    torch.testing.assert_close(found[:, :95], alone, rtol=1e-3, atol=1e-3)


def test_another_encoder_is_refused():
    with pytest.raises(ValueError, match="not among the families"):
        model = tiny_model("modernbert", "ForMaskedLM")
        pc.TransformersCollate(TOKENIZER, model=model, padding_free=True)


@pytest.mark.parametrize("family", ["lfm2", "qwen3_next"])
def test_a_leak_shows_with_the_usual_small_weights(family):
    with pytest.raises(AssertionError, match="sample 1 differ"):
        assert_isolated(tiny_model(family, initializer_range=0.02), unchecked_rows, SAMPLES)


def test_any_order_is_followed_and_the_model_is_left_as_it_was():
    model = tiny_model("gpt2").train()
    assert_isolated(model, lambda samples: unchecked_rows(samples[::-1]), SAMPLES)
    assert all(module.training for module in model.modules())


def test_faults_that_a_batch_of_one_would_share_are_found():
    stock = transformers.DataCollatorWithPadding(tiny_tokenizer("left"), "max_length", 12)
    samples = [{"input_ids": ids} for ids in DOCUMENTS]
    with pytest.raises(AssertionError, match="sample 0 differ"):
        assert_isolated(tiny_model("gpt2"), stock, samples)
    with pytest.raises(AssertionError, match="each row as one sample"):
        joined = route(ROUTES[3], tiny_model("llama"))
        assert_isolated(tiny_model("llama", "ForSequenceClassification"), joined, samples)
    with pytest.raises(ValueError, match="at least two"):
        assert_isolated(tiny_model("gpt2"), stock, samples[:1])


@pytest.mark.parametrize("form", [list, lambda ids: {"input_ids": ids}, json.dumps])
def test_the_collators_own_mask_is_not_trusted(form):
    def rows(samples):
        found = [json.loads(s) if isinstance(s, str) else s for s in samples]
        return [ids if isinstance(ids, dict) else {"input_ids": ids} for ids in found]

    def unmasked(samples):
        ids = pc.Pad(size=12, value=PAD)(rows(samples))["input_ids"].data
        return {"input_ids": ids, "attention_mask": (ids != 0).long()}

    samples, llama = list(map(form, DOCUMENTS)), tiny_model("llama")
    with pytest.raises(AssertionError, match="sample 0 differ"):
        assert_isolated(tiny_model("bert", "ForSequenceClassification"), unmasked, samples)
    right = pc.TransformersCollate(TOKENIZER, model=llama, padding_free=True, multiple_of=8)
    assert_isolated(llama, lambda samples: right(rows(samples)), samples)
    assert_isolated(llama, lambda samples: route(ROUTES[2], llama)(rows(samples)), samples)


@pytest.mark.parametrize(
    ("family", "version", "options"),
    [
        ("opt", "5.6.0", {"padding_free": True}),
        ("ministral3", "5.3.0", {"padding_free": True}),
        ("gpt2", "4.57.1", {"tokenizer": tiny_tokenizer("left")}),
    ],
)
def test_a_transformers_that_may_be_wrong_is_refused(family, version, options, monkeypatch):
    model = tiny_model(family)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    with pytest.raises(ValueError, match=rf"transformers 5\.\d+ or later, and this is {version}"):
        pc.TransformersCollate(**{"tokenizer": TOKENIZER, "model": model} | options)
    assert_isolated(model, pc.TransformersCollate(TOKENIZER, model=model), SAMPLES)
