"""A PEFT adapter is judged as well as the model inside it."""

import peft
import pytest
import torch

import padcollate as pc
from padcollate.testing import assert_isolated
from tests.huggingface.test_transformers_collate import LABELLED, PLAIN, TINY
from tests.huggingface.tiny_models import tiny_model, tiny_tokenizer

TASK = {"task_type": "CAUSAL_LM"}
PROMPTS = {
    "prompt tuning": lambda: peft.PromptTuningConfig(num_virtual_tokens=3, **TASK),
    "prefix tuning": lambda: peft.PrefixTuningConfig(num_virtual_tokens=3, **TASK),
    "p-tuning": lambda: peft.PromptEncoderConfig(
        num_virtual_tokens=3, encoder_hidden_size=8, **TASK
    ),
}
WEIGHTS = {
    "LoRA": lambda: peft.LoraConfig(**TASK),
    "DoRA": lambda: peft.LoraConfig(use_dora=True, **TASK),
    "IA3": lambda: peft.IA3Config(**TASK),
}


def adapted(config):
    model = peft.get_peft_model(tiny_model("llama"), config).eval()
    for weight in model.parameters():
        if weight.requires_grad:  # a new adapter changes nothing
            torch.nn.init.normal_(weight, std=0.3)
    return model


@pytest.mark.parametrize("name", WEIGHTS)
def test_adapters_of_weights_stay_exact_in_every_layout(name):
    model = adapted(WEIGHTS[name]())
    left = pc.TransformersCollate(tiny_tokenizer("left"), model=model)
    assert left(PLAIN)["attention_mask"][0, 0] == 0
    for collate in (left, pc.TransformersCollate(TINY, model=model, padding_free=True)):
        assert_isolated(model, collate, PLAIN)


@pytest.mark.parametrize("name", [*PROMPTS, "activated LoRA"])
def test_adapters_that_act_once_in_a_row_are_refused_without_padding(name):
    config = PROMPTS.get(name, lambda: peft.LoraConfig(alora_invocation_tokens=[6], **TASK))
    model = adapted(config())
    unchecked = pc.TransformersCollate(TINY, model=tiny_model("llama"), padding_free=True)
    with pytest.raises(AssertionError):
        assert_isolated(model, unchecked, PLAIN)
    for given in (model, torch.compile(model, backend="eager")):
        with pytest.raises(ValueError, match=r"and not .* each document"):
            pc.TransformersCollate(TINY, model=given, padding_free=True)


@pytest.mark.parametrize("name", PROMPTS)
def test_virtual_tokens_are_padded_on_the_right(name):
    model = adapted(PROMPTS[name]())
    with pytest.warns(UserWarning, match="padded on the right"):
        collate = pc.TransformersCollate(tiny_tokenizer("left"), model=model)
    assert_isolated(model, collate, LABELLED)
    assert "position_ids" not in collate(LABELLED)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_virtual_tokens_predict_the_first_label_only_if_they_are_embeddings(family, kind):
    config = kind(task_type="CAUSAL_LM", num_virtual_tokens=2)
    model = peft.get_peft_model(tiny_model(family), config).eval()
    collate = pc.TransformersCollate(TINY, model=model)
    batches = [collate([sample]) for sample in LABELLED[:2]]
    ids = [torch.tensor([sample["labels"]]) for sample in LABELLED[:2]]
    losses = [model(input_ids=row, attention_mask=row > 0, labels=row).loss for row in ids]
    counts = list(map(collate.count_labels, batches))
    wanted = sum(loss * count for loss, count in zip(losses, counts)) / sum(counts)
    torch.testing.assert_close(model(**collate(LABELLED[:2])).loss, wanted)


def test_a_prompt_tuned_classifier_that_would_score_the_padding_is_refused():
    def collate_and_model(kind):
        model = tiny_model("llama", "ForSequenceClassification")
        model = peft.get_peft_model(model, kind(task_type="SEQ_CLS", num_virtual_tokens=2))
        return model, pc.TransformersCollate(TINY, model=model)

    _, collate = collate_and_model(peft.PromptTuningConfig)
    with pytest.raises(pc.CollateError, match="scores the padding"):
        collate(PLAIN)
    assert collate(PLAIN[:1])["input_ids"].shape == (1, 3)
    assert_isolated(*collate_and_model(peft.PrefixTuningConfig), PLAIN)
